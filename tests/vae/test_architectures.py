"""Each fused encoder and decoder except Wan's, against its diffusers class in float64."""

import copy

import pytest
import torch

from attnproc.cli.bench.accuracy import compute_relative_error
from attnproc.patching import PatchStatus
from tests.matrix import mark_matrix_values
from tests.vae.helpers import KL_CONFIG, apply_vae_patches, build_vae, find_vae_patches, get_vae_status, make_noise

pytestmark = pytest.mark.filterwarnings("error:attnproc")
HUNYUAN_CONFIG = dict(
    latent_channels=4, block_out_channels=(8, 16, 16), layers_per_block=1, spatial_compression_ratio=4,
    temporal_compression_ratio=2,
)  # fmt: skip
LTX2_CONFIG = dict(
    latent_channels=4, block_out_channels=(8,), down_block_types=("LTX2VideoDownBlock3D",), layers_per_block=(1, 1),
    spatio_temporal_scaling=(True,), downsample_type=("spatiotemporal",), decoder_block_out_channels=(16,),
    decoder_layers_per_block=(1, 1), decoder_spatio_temporal_scaling=(True,), decoder_inject_noise=(False, False),
    upsample_type=("spatiotemporal",), upsample_residual=(True,), upsample_factor=(2,), patch_size=2,
    decoder_causal=False,
)  # fmt: skip
LTX2_VARIANT = dict(
    decoder_block_out_channels=(8, 16), decoder_layers_per_block=(1, 1, 1), decoder_spatio_temporal_scaling=True,
    decoder_inject_noise=False, upsample_type=("spatial", "temporal"), upsample_residual=False, upsample_factor=(1, 1),
    decoder_spatial_padding_mode="zeros", decoder_causal=True,
)  # fmt: skip
QWEN_CONFIG = dict(
    base_dim=8, decoder_base_dim=8, z_dim=4, dim_mult=[1, 2, 2], num_res_blocks=1, temperal_downsample=[False, True],
    scale_factor_spatial=4,
)  # fmt: skip
CASES = {  # The class, its arguments and the size of the latents.
    "AutoencoderKL": ("AutoencoderKL", KL_CONFIG, (2, 4, 2, 3)),
    "HunyuanVideo 1.5": ("AutoencoderKLHunyuanVideo15", HUNYUAN_CONFIG, (1, 4, 2, 1, 2)),
    "LTX-2": ("AutoencoderKLLTX2Video", LTX2_CONFIG, (1, 4, 2, 2, 3)),
    "Qwen-Image 2.1": ("AutoencoderKLQwenImage21", QWEN_CONFIG, (1, 4, 1, 2, 3)),
    "Flux 2": ("AutoencoderKLFlux2", KL_CONFIG | dict(decoder_block_out_channels=(8, 12)), (1, 4, 3, 2)),
    "no attention": ("AutoencoderKL", KL_CONFIG | dict(mid_block_add_attention=False), (1, 4, 2, 3)),
    "HunyuanVideo 1.5 image": ("AutoencoderKLHunyuanVideo15", HUNYUAN_CONFIG, (1, 4, 1, 2, 1)),
    "LTX-2 variant": ("AutoencoderKLLTX2Video", LTX2_CONFIG | LTX2_VARIANT, (2, 4, 2, 2, 2)),
}


@pytest.mark.parametrize("name", [*list(CASES)[:4], *mark_matrix_values(*list(CASES)[4:])])
def test_fused_network_matches_float64(device, monkeypatch, name):
    class_name, config, size = CASES[name]
    monkeypatch.setattr("attnproc.vae.patch._CHECK_CROP_SIZE", 4 if device == "cuda" else 2)
    vae, z = build_vae(class_name, **config).to(device), make_noise(device, *size)
    exact = copy.deepcopy(vae).double()
    pixels = exact.decode(z.double()).sample
    decoded = apply_vae_patches(vae).decode(z).sample
    assert decoded.dtype == torch.float32 and decoded.is_contiguous() and decoded.shape == pixels.shape
    assert 1e-5 < compute_relative_error(decoded, pixels) < 0.003
    if len(find_vae_patches(vae)) == 2:
        encoded, expected = (x.encode(pixels.to(x.dtype)).latent_dist.parameters for x in (vae, exact))
        assert encoded.shape == expected.shape and 1e-5 < compute_relative_error(encoded, expected) < 0.003
    assert get_vae_status(vae) == PatchStatus("active")


def test_ltx2_follows_the_causal_argument(device, monkeypatch):
    monkeypatch.setattr("attnproc.vae.patch._CHECK_CROP_SIZE", 2)
    vae, z = build_vae("AutoencoderKLLTX2Video", **LTX2_CONFIG).to(device), make_noise(device, 1, 4, 2, 2, 2)
    expected = vae.decode(z, causal=True).sample
    assert compute_relative_error(vae.decode(z).sample, expected) > 0.1
    assert 0 < compute_relative_error(apply_vae_patches(vae).decode(z, causal=True).sample, expected) < 0.003


def test_ltx2_with_timestep_conditioning_falls_back_to_stock(device):
    vae = build_vae("AutoencoderKLLTX2Video", **LTX2_CONFIG, timestep_conditioning=True).to(device)
    arguments = make_noise(device, 1, 4, 2, 2, 2), torch.full((1,), 0.05, device=device)
    stock = vae.decode(*arguments).sample
    assert torch.equal(apply_vae_patches(vae).decode(*arguments).sample, stock)
    assert "LTX2VideoDecoder3d layer has no fused implementation" in get_vae_status(vae).fallback_reason
