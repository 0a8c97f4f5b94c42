"""The `caches` study, at tiny sizes."""

import re

import diffusers
import pytest
import torch
from benchmarks import cifar
from benchmarks.cli import main


def run_study(capsys, flags):
    """Run the study on the CPU, and return (computed steps, PSNR) for each row name."""
    main(["caches", "--device", "cpu", *flags.split()])
    rows = re.findall(r"^(\S.*?) {2,}([\d.]+) +([\d.]+) +[\d.]+$", capsys.readouterr().out, re.MULTILINE)
    return {name.partition(",")[0]: (float(num_steps), float(psnr)) for name, num_steps, psnr in rows}


def test_external_caches_compute_at_least_as_many_steps_as_balanced(capsys):
    rows = run_study(capsys, "--model miniwan --grid 1 4 4 --sampler euler --steps 20 --prompts 1")
    num_steps, psnr = rows["the cache of balanced"]
    assert num_steps == rows["stock at 13 steps"][0] == 13 and psnr > rows["stock at 13 steps"][1]
    assert all(num_steps <= rows[name][0] < 20 for name in ("FirstBlockCache", "MagCache"))


def test_flow_samplers_and_ddim_converge_to_the_same_images(monkeypatch):
    """The exact denoiser of Gaussian data replaces the pretrained model, so every sampler must just scale the noise."""
    alphas_cumprod, data_std = diffusers.DDIMScheduler().alphas_cumprod, 0.3

    class GaussianDenoiser(diffusers.UNet2DModel):
        def forward(self, sample, timestep):
            alpha = alphas_cumprod[timestep.round().long()]
            return ((1 - alpha).sqrt() * sample / (alpha * data_std**2 + 1 - alpha),)

    config = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32])
    monkeypatch.setattr(diffusers.UNet2DModel, "from_pretrained", lambda name: GaussianDenoiser(8, **config))
    for name in cifar.SAMPLERS:
        sampler = cifar.CifarSampler(name, range(2), torch.device("cpu"))
        expected = (data_std * sampler.noise / 2 + 0.5).clamp(0, 1)
        torch.testing.assert_close(sampler(200), expected, atol=0.02, rtol=0)


def test_ddim_is_rejected_for_miniwan(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_study(capsys, "--model miniwan --sampler ddim")
    assert "--sampler ddim cannot be used" in capsys.readouterr().err


def test_samplers_study_reports_a_gain_or_the_stock_output(capsys):
    flags = "--model miniwan --grid 1 4 4 --steps 20 --prompts 1 --device cpu --sampler euler-sdxl edm-dpm"
    main(["samplers", *flags.split()])
    rows = {name: list(map(float, cells)) for name, *cells in map(str.split, capsys.readouterr().out.splitlines()[-2:])}
    num_calls, psnr, fewer_steps_psnr = rows["euler-sdxl"][:3]
    assert num_calls == 13 and psnr > fewer_steps_psnr + 3
    assert rows["edm-dpm"] == [20, float("inf"), float("inf")] * 2
