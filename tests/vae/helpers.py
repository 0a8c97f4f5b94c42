"""Tiny VAEs and the functions that the VAE tests share."""

import torch

from attnproc import Recipe
from attnproc.patching import find_patches, merge_statuses
from attnproc.vae import patch
from tests.models.tiny import build_model

VAE_RECIPE = Recipe(processors=None, vae=True)
SCALE = {"cpu": 1, "cuda": 4}  # The interpreter is slow, and on a GPU the VAE's attention rejects a single pixel.
KL_CONFIG = dict(
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
    block_out_channels=(6, 16),
    layers_per_block=1,
    norm_num_groups=2,
    latent_channels=4,
)


def build_vae(class_name, **config):
    """Build a VAE whose norms and biases are random too, so that omitting any of them changes the output."""
    vae = build_model(class_name, **config)
    for weight in vae.parameters():
        weight.data += (0.2 if weight.squeeze().ndim == 1 else 0.02) * torch.randn_like(weight)
    return vae


def make_noise(device, *size):
    """Return seeded noise of `size`, with the height and width multiplied by the device's `SCALE`."""
    *others, height, width = size
    generator = torch.Generator().manual_seed(0)
    return torch.randn(*others, height * SCALE[device], width * SCALE[device], generator=generator).to(device)


def apply_vae_patches(vae):
    for module, vae_patch in patch.build_vae_patches(vae):
        vae_patch.apply(module)
    return vae


def find_vae_patches(vae):
    return find_patches([vae], patch.FastVAEMethod)


def get_vae_status(vae):
    return merge_statuses(x.status for x in find_vae_patches(vae))
