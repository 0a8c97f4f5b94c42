"""The fused `AutoencoderKL`: released weights, the range of fp16, the self-check and modified layers."""

import copy
import warnings

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D

from attnproc.cli.bench.accuracy import compute_relative_error
from attnproc.patching import PatchStatus
from attnproc.vae import patch
from attnproc.vae.autoencoder_kl import FusedAutoencoderKL
from tests.matrix import mark_matrix_values
from tests.vae.helpers import KL_CONFIG, SCALE, apply_vae_patches, build_vae, get_vae_status, make_noise

pytestmark = pytest.mark.filterwarnings("error:attnproc", "ignore::RuntimeWarning")


@pytest.fixture
def vae(device):
    return build_vae("AutoencoderKL", **KL_CONFIG, sample_size=4 * SCALE[device]).to(device)


@pytest.fixture
def latents(device):
    return make_noise(device, 1, 4, 2, 3)


def load_released_vae():
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    except OSError as error:
        pytest.skip(f"stabilityai/sd-vae-ft-mse cannot be downloaded: {type(error).__name__}")


@pytest.mark.parametrize("direction", ["decode", *mark_matrix_values("encode")])
def test_released_vae_in_bf16_is_as_close_to_fp32_as_stock(device, monkeypatch, direction):
    monkeypatch.setattr(patch, "_CHECK_CROP_SIZE", 2 if device == "cpu" else 16)
    if device == "cpu":  # The interpreter's time grows with the number of programs.
        monkeypatch.setattr("attnproc.kernels.triton.group_norm._ELEMENTS_PER_TILE", 1 << 15)
        monkeypatch.setattr("attnproc.kernels.triton.group_norm._MAX_CHUNKS", 2)
    pixels = torch.tensor(pytest.importorskip("skimage.data").astronaut()).permute(2, 0, 1)[None] / 127.5 - 1
    x, vae = F.interpolate(pixels, 32 if device == "cpu" else 512, mode="area").to(device), load_released_vae()

    def run_vae(direction, x):
        return vae.decode(x).sample if direction == "decode" else vae.encode(x).latent_dist.mode()

    vae.to(device)
    x = run_vae("encode", x) if direction == "decode" else x
    released_output, x = run_vae(direction, x), x.bfloat16()
    vae.bfloat16().float()
    rounded_output = run_vae(direction, x.float())  # fp32 arithmetic on the weights and the input that bf16 holds
    vae.bfloat16()
    stock = run_vae(direction, x)
    apply_vae_patches(vae)
    fused = run_vae(direction, x)
    assert compute_relative_error(fused, rounded_output) < compute_relative_error(stock, rounded_output)
    # Both share the rounding of the weights. In the 64 latents of a 32 px image, stock's own error can cancel it.
    if fused.numel() > 1000:
        assert compute_relative_error(fused, released_output) <= compute_relative_error(stock, released_output)
    assert get_vae_status(vae) == PatchStatus("active")


def test_activations_beyond_the_fp16_range_stay_fused_and_accurate(vae, latents):
    for weight in vae.decoder.up_blocks[0].upsamplers[0].parameters():
        weight *= 1e4
    for weight in vae.decoder.up_blocks[0].resnets[-1].conv2.parameters():
        weight *= 100
    expected = vae.decode(latents).sample
    assert not copy.deepcopy(vae).half().decode(latents.half()).sample.isfinite().any()
    assert 0 < compute_relative_error(apply_vae_patches(vae).decode(latents).sample, expected) < 0.003
    assert get_vae_status(vae) == PatchStatus("active")


def inject_overflow(vae, latents):
    latents[..., -1, -1] = 1e9  # The crop of the self-check does not contain this pixel.


def inject_underflow(vae, latents):
    block = vae.decoder.up_blocks[-1].resnets[-1]
    block.norm2.eps = 1e-20
    for weight in block.conv1.parameters():
        weight *= 1e-6


@pytest.mark.parametrize(("corrupt", "message"), [(inject_overflow, "overflowed"), (inject_underflow, "had an error")])
def test_values_outside_the_extended_range_fall_back_to_stock(vae, latents, monkeypatch, corrupt, message):
    monkeypatch.setattr(patch, "_CHECK_CROP_SIZE", latents.shape[-1] // 3 + 1)
    corrupt(vae, latents)
    stock = vae.decode(latents).sample
    with pytest.warns(UserWarning, match=message):
        assert torch.equal(apply_vae_patches(vae).decode(latents).sample, stock) and stock.isfinite().all()


def test_self_check_runs_again_only_after_a_change(vae, latents, monkeypatch):
    original_forward, calls = ResnetBlock2D.forward, []

    def record_forward(*args, **kwargs):
        calls.append(None)
        return original_forward(*args, **kwargs)

    def runs_self_check():
        calls.clear()
        vae.decode(latents)
        return bool(calls)

    monkeypatch.setattr(ResnetBlock2D, "forward", record_forward)
    apply_vae_patches(vae)
    assert runs_self_check() and not runs_self_check()
    vae.decoder.conv_in.weight *= 2
    assert runs_self_check()
    vae.decoder.mid_block.resnets[0].output_scale_factor = 0.1  # The fused code assumes 1.
    with pytest.warns(UserWarning, match="had an error"):
        assert runs_self_check()


def test_encoder_is_checked_on_the_same_noise_for_every_image_and_leaves_the_global_seed(vae, device, monkeypatch):
    original_forward, inputs = type(vae.encoder).forward, []

    def record_forward(encoder, x):
        inputs.append(x)
        return original_forward(encoder, x)

    monkeypatch.setattr(type(vae.encoder), "forward", record_forward)
    rng_state, image = torch.get_rng_state(), make_noise(device, 1, 3, 2, 2)
    for x in (image, torch.zeros_like(image)):
        apply_vae_patches(copy.deepcopy(vae)).encode(x)
    first, second = inputs
    assert torch.equal(first, second) and first.std() > 0.3 and torch.equal(torch.get_rng_state(), rng_state)


class NegatedProcessor(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return -super().__call__(*args, **kwargs)


def add_lora(vae):
    peft = pytest.importorskip("peft")
    vae.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))


MODIFICATIONS = {
    "circular padding": lambda vae: setattr(vae.decoder.conv_out, "padding_mode", "circular"),
    "replaced _conv_forward": lambda vae: setattr(vae.decoder.conv_out, "_conv_forward", lambda x, *_: x[:, :3]),
    "hook": lambda vae: vae.decoder.conv_in.register_forward_hook(lambda module, args, output: -output),
    "processor": lambda vae: vae.set_attn_processor(NegatedProcessor()),
    "activation": lambda vae: setattr(vae.decoder, "conv_act", torch.nn.GELU()),
    "LoRA": add_lora,
    "layerwise casting": lambda vae: vae.enable_layerwise_casting(torch.float16, torch.float32),
    "fp64": lambda vae: vae.double(),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modified_vae_runs_the_stock_code(vae, latents, name):
    MODIFICATIONS[name](vae)
    latents = latents.to(vae.dtype)
    stock = vae.decode(latents).sample
    assert torch.equal(apply_vae_patches(vae).decode(latents).sample, stock)
    assert get_vae_status(vae).state == "fallback"


def test_tiling_and_autocast_stay_fused_and_leave_the_inputs_unchanged(vae, device):
    latents = make_noise(device, 1, 4, 2, 3)
    vae.enable_tiling()
    vae.tile_overlap_factor = 0.0
    stock, before = vae.decode(latents).sample, copy.deepcopy([latents, vae.state_dict()])
    with torch.autocast(device, torch.bfloat16):
        assert 0 < compute_relative_error(apply_vae_patches(vae).decode(latents).sample, stock) < 0.03
    assert get_vae_status(vae) == PatchStatus("active")
    torch.testing.assert_close([latents, vae.state_dict()], before, atol=0, rtol=0)


@pytest.mark.parametrize("subject", ["the call", "each tile"])
def test_small_call_or_tile_runs_the_stock_code(vae, latents, monkeypatch, subject):
    vae.use_tiling = subject == "each tile"
    stock = vae.decode(latents).sample
    min_pixels = (vae.tile_sample_min_size**2 if vae.use_tiling else latents[:, 0].numel() * 4) + 1
    monkeypatch.setattr(FusedAutoencoderKL, "min_tile_pixels" if vae.use_tiling else "min_pixels", min_pixels)
    assert torch.equal(apply_vae_patches(vae).decode(latents).sample, stock)
    assert get_vae_status(vae).fallback_reason == f"{subject} has fewer than {min_pixels} pixels"
