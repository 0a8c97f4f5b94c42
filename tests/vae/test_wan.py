"""The fused encoder and decoder of Wan's VAE, and the patch's fallbacks, offloading and pickling."""

import copy
import pickle

import pytest
import torch

import attnproc
from attnproc.patching import PatchStatus
from tests.matrix import mark_matrix_values
from tests.models.tiny import TEXT_LENGTH, build_model, build_wan_pipeline
from tests.processors.pipelines import build_wan_vae
from tests.vae.helpers import SCALE, VAE_RECIPE, find_vae_patches

pytestmark = pytest.mark.filterwarnings("error:attnproc")
SIZES = dict(base_dim=8, dim_mult=[1, 1, 2, 2])
VAE_BUILDERS = {
    "Wan 2.1": lambda: build_wan_vae(**SIZES),
    "Wan 2.2": lambda: build_wan_vae(
        **SIZES, is_residual=True, in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=16
    ),
    "Qwen-Image": lambda: build_wan_vae("AutoencoderKLQwenImage", **SIZES),
}


def build_pipeline(device, kind="Wan 2.1"):
    pipe = build_wan_pipeline()
    pipe.register_modules(vae=VAE_BUILDERS[kind]())
    for weight in pipe.vae.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return pipe.to(device)


def make_latents(device, *size):
    *others, height, width = size or (1, 4, 2, 1, 2)
    return torch.randn(
        *others, height * SCALE[device], width * SCALE[device], generator=torch.Generator().manual_seed(0)
    ).to(device)


@pytest.mark.parametrize("kind", [next(iter(VAE_BUILDERS)), *mark_matrix_values(*list(VAE_BUILDERS)[1:])])
def test_both_directions_match_float64(device, kind):
    pipe = build_pipeline(device, kind)
    exact, z = copy.deepcopy(pipe.vae).double(), make_latents(device, 1, 4, 3, 1, 3)
    video = exact.decode(z.double()).sample
    setup = attnproc.optimize(pipe, VAE_RECIPE)
    decoded, encoded = pipe.vae.decode(z).sample, pipe.vae.encode(video.float()).latent_dist.parameters
    assert [x.status for x in find_vae_patches(pipe.vae)] == [PatchStatus("active")] * 2 and "vae: faster" in repr(
        setup
    )
    assert decoded.dtype == encoded.dtype == torch.float32 and decoded.is_contiguous()
    torch.testing.assert_close(decoded.double(), video, atol=0.02, rtol=0)
    torch.testing.assert_close(encoded.double(), exact.encode(video).latent_dist.parameters, atol=0.02, rtol=0)


def test_tiling_and_slicing_keep_working_and_remove_gives_stock(device):
    pipe, z = build_pipeline(device), make_latents(device, 2, 4, 1, 1, 3)
    pipe.vae.enable_tiling(*(SCALE[device] * pixels for pixels in (16, 16, 8, 8)))
    pipe.vae.enable_slicing()
    stock, weights = pipe.vae.decode(z).sample, copy.deepcopy(pipe.vae.state_dict())
    attnproc.optimize(pipe, VAE_RECIPE)
    assert 0 < (pipe.vae.decode(z).sample - stock).abs().max() < 0.02
    torch.testing.assert_close(pipe.vae.state_dict(), weights, atol=0, rtol=0)
    attnproc.remove(pipe)
    assert torch.equal(pipe.vae.decode(z).sample, stock) and not find_vae_patches(pipe.vae)


def inject_overflow(vae, z):
    z[..., -1, :, -1] = 1e6


def inject_underflow(vae, z):
    for weight in vae.decoder.up_blocks[-1].resnets[-1].conv1.parameters():
        weight *= 1e-7


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("corrupt", "message"), [(inject_overflow, "overflowed"), (inject_underflow, "had an error of")]
)
def test_values_outside_the_fp16_range_fall_back_to_stock(device, corrupt, message):
    pipe, z = build_pipeline(device), make_latents(device, 1, 4, 1, 1, 3)
    corrupt(pipe.vae, z)
    stock = pipe.vae.decode(z).sample
    setup = attnproc.optimize(pipe, VAE_RECIPE)
    with pytest.warns(UserWarning, match=message):
        assert torch.equal(pipe.vae.decode(z).sample, stock) and stock.isfinite().all()
    assert message in repr(setup)


@pytest.mark.parametrize("offload", ["models", "leaves"])
def test_model_offloading_stays_fused_and_leaf_offloading_falls_back(device, offload):
    pipe = build_pipeline("cpu")
    pipe.transformer.to(device)
    if offload == "models":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.vae.enable_group_offload(torch.device(device), offload_type="leaf_level")

    def video():
        prompt = torch.ones(1, TEXT_LENGTH, 8, device=device)
        size = dict(num_frames=1, height=16, width=16, num_inference_steps=1, guidance_scale=1.0)
        return pipe(prompt_embeds=prompt, generator=torch.manual_seed(0), output_type="pt", **size).frames

    stock = video()
    setup = attnproc.optimize(pipe, VAE_RECIPE)
    error = (video() - stock).abs().max()
    assert (0 < error < 0.02) if offload == "models" else (error == 0 and "offloaded" in repr(setup))


def test_call_with_gradients_falls_back_to_stock(device):
    pipe = build_pipeline(device)
    setup = attnproc.optimize(pipe, VAE_RECIPE)
    with torch.enable_grad():
        assert pipe.vae.decode(make_latents(device)).sample.requires_grad
    assert "no faster VAE: the call needs gradients" in repr(setup)


def test_unsupported_vae_or_device_is_unchanged_and_reported():
    pipe, z = build_pipeline("cpu"), make_latents("cpu")
    stock, setup = pipe.vae.decode(z).sample, attnproc.optimize(pipe, VAE_RECIPE)
    assert torch.equal(pipe.vae.decode(z).sample, stock) and "only on an NVIDIA GPU" in repr(setup)
    pipe.register_modules(vae=build_model("AutoencoderTiny"))
    assert "AutoencoderTiny has no fused implementation" in repr(attnproc.optimize(pipe, VAE_RECIPE))


def test_copies_and_saved_recipes_keep_the_vae_patch(tmp_path):
    pipe = build_pipeline("cpu")
    attnproc.optimize(pipe, VAE_RECIPE)
    for duplicate in (copy.deepcopy(pipe.vae), pickle.loads(pickle.dumps(pipe.vae))):
        assert [x.module for x in find_vae_patches(duplicate)] == [duplicate, duplicate]
    attnproc.save(pipe, tmp_path / "recipe.json")
    assert attnproc.load(tmp_path / "recipe.json").vae
    with attnproc.remove(pipe):
        assert not find_vae_patches(pipe.vae)
    assert find_vae_patches(pipe.vae)
