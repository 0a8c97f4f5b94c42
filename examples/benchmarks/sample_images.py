"""The inputs of the pretrained vision transformers: a collage, a clip of it and an edited copy, all RGB in [0, 1]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The 2 x 2 collage. All four are in scikit-image's wheel, and are in the public domain or under CC0.
PHOTOGRAPHS = (("astronaut", "coffee"), ("chelsea", "rocket"))


def make_collage(size: Sequence[int]) -> Tensor:
    """Return an image [1, 3, *size] in which each of `PHOTOGRAPHS` is resized to fill one quadrant."""
    from skimage import data

    def load_quadrant(name: str) -> Tensor:
        pixels = torch.tensor(getattr(data, name)()).permute(2, 0, 1)[None] / 255
        return F.interpolate(pixels, [n // 2 for n in size], mode="bilinear", antialias=True)

    return torch.cat([torch.cat([load_quadrant(name) for name in row], 3) for row in PHOTOGRAPHS], 2)


def make_clip(num_frames: int, size: int) -> Tensor:
    """Return a clip [num_frames, 3, size, size] that pans from the collage's top left to bottom right and zooms in."""
    collage, frames = make_collage((4 * size, 4 * size)), []
    for progress in torch.linspace(0, 1, num_frames).tolist():
        crop_size = round(size * (2.8 - 0.8 * progress))
        start = round(progress * (4 * size - crop_size))
        crop = collage[:, :, start : start + crop_size, start : start + crop_size]
        frames.append(F.interpolate(crop, (size, size), mode="bilinear", antialias=True))
    return torch.cat(frames)


def make_edited_copy(image: Tensor) -> Tensor:
    """Return a slightly darker and noisier copy of `image`, with red and blue swapped in its central sixteenth."""
    rows, columns = (slice(3 * n // 8, 5 * n // 8) for n in image.shape[2:])
    edited = image.clone()
    edited[:, :, rows, columns] = image[:, :, rows, columns].flip(1)
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    return (0.9 * edited + 0.02 * noise).clamp(0, 1)
