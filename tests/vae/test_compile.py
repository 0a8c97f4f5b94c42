"""The VAE kernels compile for a GPU, and a new size needs no new kernel. Compilation runs without a GPU."""

import json
import sys

import pytest
import torch

pytest.importorskip("triton")

from attnproc.kernels.triton.activation import add_norm_silu
from attnproc.kernels.triton.group_norm import GroupNormParams, add_group_norm
from attnproc.kernels.triton.softmax import exponentiate_logits
from tests.kernels.triton_compile import compile_launched_kernels, run_without_interpreter
from tests.matrix import mark_matrix_values

SIZES = [(1, 1, 2, 2), (2, 16, 16, 32), (3, 5, 7, 11)]  # Triton specializes on 1 and on multiples of 16 by default.


def launch_kernels(batch_size, num_frames, height, width):
    video = torch.zeros(batch_size, num_frames, height, width, 128, dtype=torch.bfloat16)
    image, bias = video[:, :1].contiguous(), video.new_zeros(128)
    padded = video.new_zeros(batch_size, num_frames + 2, height + 2, width + 2, 128)
    add_norm_silu(video, bias, video, bias.float(), padded, True, num_leading_frames=2, border_mode="reflect")
    add_norm_silu(video, bias, None, bias.float(), padded[:, 2:, 2:, 1:-1], False)
    norm = GroupNormParams(32, bias, bias, 1e-6)
    add_group_norm(image, bias, image, norm, return_sum=True)
    add_group_norm(image, bias, None, norm)
    add_group_norm(image.tile(4), bias, None, norm, has_phases=True, return_sum=True)
    exponentiate_logits(torch.zeros(height, 16 * width), 0.1, batch_size - 1, num_frames, video.dtype)


@pytest.mark.parametrize("capability", [90, *mark_matrix_values(80, 120)])
def test_every_size_launches_the_same_compiled_kernels(capability):
    first, *others = run_without_interpreter("tests.vae.test_compile", str(capability))
    assert len(first) == 12 and others == [first, first]


if __name__ == "__main__":
    kernels = [compile_launched_kernels(int(sys.argv[1]), lambda size=size: launch_kernels(*size)) for size in SIZES]
    print(json.dumps([[kernel.hash for kernel in launched] for launched in kernels]))
