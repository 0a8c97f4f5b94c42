import pytest
import torch

from tests.models.tiny import TEXT_LENGTH


@pytest.fixture
def arguments():
    """A tiny Wan generation of 4 x 8 x 16 tokens: eight blocks of 64."""
    prompt = torch.randn(1, TEXT_LENGTH, 8, generator=torch.Generator().manual_seed(1))
    return dict(
        prompt_embeds=prompt, guidance_scale=1.0, num_inference_steps=5, num_frames=13, height=128, width=256,
        output_type="latent", generator=torch.Generator().manual_seed(0),
    )  # fmt: skip
