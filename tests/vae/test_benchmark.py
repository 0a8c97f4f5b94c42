"""`attnproc bench vae`, at tiny sizes."""

import json

import pytest
import torch
from PIL import Image

from attnproc.cli.bench import vae as benchmark
from attnproc.cli.main import main
from tests.vae.helpers import KL_CONFIG, build_vae


@pytest.fixture
def run_benchmark(tmp_path):
    """A function that runs the command on a tiny saved VAE with the given flags, and returns its JSON results."""
    build_vae("AutoencoderKL", **KL_CONFIG).save_pretrained(tmp_path / "vae")
    path = tmp_path / "out.json"

    def run(*flags):
        main(["bench", "vae", "--checkpoint", str(tmp_path / "vae"), "--rounds", "1", "--json", str(path), *flags])
        return json.loads(path.read_text())["results"]

    return run


def test_rows_have_times_and_errors_against_fp32(device, run_benchmark, tmp_path):
    Image.effect_noise((8, 8), 50).save(image := tmp_path / "image.png")
    (result,) = run_benchmark("--size", "2x4", "--dtype", "fp16", "--error", "--image", str(image), "--device", device)
    stock, fused = result["rows"]
    assert result["title"] == "AutoencoderKL in fp16, decode 1 x 2 x 4" and fused["note"] == ""
    assert fused["speedups"]["stock"] == stock["ms"] / fused["ms"]
    assert 0 < fused["error"] < 0.01 and 0 < stock["error"] < 0.01 and fused["error"] != stock["error"]


def test_fallback_is_named_in_the_note(run_benchmark, capsys):
    assert len(run_benchmark("--size", "4", "--direction", "encode", "decode", "--device", "cpu")) == 2
    assert capsys.readouterr().out.count("ran the stock code: it is faster only on an NVIDIA GPU") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 4x", "--size takes SIDE"),
        ("--size 5", "multiples of 2"),
        ("--size 3x4x4", "takes one frame"),
        ("--size 4 --image missing.png", "--image"),
        ("--rounds 0", "--rounds"),
    ],
)
def test_invalid_flag_is_named_in_the_error(run_benchmark, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_benchmark(*flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.matrix
@pytest.mark.parametrize("name", benchmark.MODELS)
def test_default_size_is_the_size_that_the_latents_decode_to(name):
    architecture = benchmark.MODELS[name]
    with torch.device("meta"), torch.no_grad():
        vae = build_vae(architecture.class_name, **architecture.config)
        num_frames, *_ = size = (benchmark._parse_size(architecture.size)[0], 96, 64)
        decoded = vae.decode(benchmark._make_input(vae, "decode", size, None)).sample
    assert decoded.shape[-2:] == (96, 64) and decoded[0, 0].numel() == num_frames * 96 * 64
