"""Adds blocks to a Cluster plan until its error, measured on a few rows of the same call, is within a bound."""

from types import ModuleType

import torch
from torch import Tensor

from attnproc.kernels import replay
from attnproc.kernels.error_bound import BoundInputs
from attnproc.kernels.torch import error_bound as torch_stages
from attnproc.kernels.triton_support import run_with_torch_fallback

# The tolerance of the first-use check, in which the Triton stages' errors are compared with those of PyTorch.
_CHECK_RTOL, _CHECK_ATOL = 0.25, 0.01


def enforce_error_bound(
    inputs: BoundInputs, scale: float, block_size: tuple[int, int], num_kept: int, max_error: float
) -> Tensor:
    """Return `inputs.block_mask` with as many further blocks as `max_error` needs, in the order of their scores.

    The result is a new tensor, and nothing synchronizes with the device.

    Args:
        inputs: The call and its plan.
        scale: The softmax scale.
        block_size: The (queries, keys) per block.
        num_kept: The number of blocks of `inputs.scores` that the mask keeps in each sample.
        max_error: The bound on each sample's relative L2 error over all heads.
    """
    settings, device = (scale, block_size, num_kept, max_error), inputs.q.device

    def run_torch() -> tuple[Tensor, ...]:
        return run_stages(torch_stages, inputs, *settings)

    def run_triton() -> tuple[Tensor, ...]:
        from attnproc.kernels.triton import error_bound as triton_stages

        return replay.run_with_replay(
            lambda: run_stages(triton_stages, inputs, *settings), inputs, BoundInputs, *settings
        )

    def check_result(result: tuple[Tensor, ...]) -> Tensor:
        actual, expected = (errors.nan_to_num(1).clamp(max=1) for _, errors in (result, run_torch()))
        return actual.isclose(expected, _CHECK_RTOL, _CHECK_ATOL).all()

    with torch.no_grad(), torch.cuda.device_of(inputs.q), torch.autocast(device.type, enabled=False):
        return run_with_torch_fallback("Cluster's error bound", device, run_triton, run_torch, check_result)[0]


def run_stages(
    stages: ModuleType, inputs: BoundInputs, scale: float, block_size: tuple[int, int], num_kept: int, max_error: float
) -> tuple[Tensor, Tensor]:
    """Return the mask of `enforce_error_bound` and each level's error, from the PyTorch or the Triton `stages`."""
    thresholds = stages.compute_thresholds(inputs.scores, num_kept)
    row_errors = stages.measure_rows(inputs, stages.probe_tiles(inputs, scale), thresholds, block_size)
    return stages.select_level(inputs, row_errors, thresholds, max_error)
