"""Whole generations and training steps on two and four ranks: with gloo on the CPU, and with NCCL on one GPU.

The ranks return measurements and the test process checks them, so that a failed check does not restart the ranks.
"""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import miniwan
import parallel_draft as draft
import pytest
import torch
import torch.distributed as dist

import attnproc
from attnproc.kernels import fused_dispatch
from attnproc.parallel import LocalAdapter, SampleShard, usp_attention
from tests.parallel.ranks import MESHES, get_groups, get_mesh, get_rank_device, parametrize_devices
from tests.parallel.test_cluster import compute_relative_error
from tests.parallel.test_processors import enable_parallelism, get_call_counts
from tests.parallel.test_steps import compute_reference_attention

GENERATION = {"grid": (4, 8, 16), "steps": 14, "guidance": 1.0}


class Generation(NamedTuple):
    """A clip, and what `optimize` and `report` say about its generation."""

    clip: list
    active_fields: list[str]
    step_kinds: list[str]
    call_counts: dict


@contextlib.contextmanager
def allow_fusion(device):
    """On the CPU, let fused blocks run on the PyTorch references of their kernels."""
    with contextlib.ExitStack() as stack:
        for name in ("get_unsupported_reason", "load_triton_ops") if device.type == "cpu" else ():
            stack.enter_context(mock.patch.object(fused_dispatch, name, return_value=None))
        yield


def generate_clip(shape, preset, is_sparse):
    """Generate with MiniWan on a mesh of `shape`, or on this rank alone if that is None."""
    device = get_rank_device()
    pipe = miniwan.load(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    pipe.set_progress_bar_config(disable=True)
    if shape is not None:
        enable_parallelism(pipe.transformer, shape, mesh=get_mesh(*shape))
    changes = {"min_tokens": 0} if is_sparse else {"processors": attnproc.DenseProcessor()}
    with allow_fusion(device):  # A block that could not be fused would otherwise be compiled, which takes a minute.
        setup = attnproc.optimize(pipe, preset, fuse=True, compile=False, **changes)
        clip = miniwan.generate(pipe, **GENERATION)
    active_fields = [name for name in ("fuse", "cache") if setup.acted(name)]
    return Generation(
        clip.tolist(), active_fields, [x.kind for x in attnproc.report(pipe).steps], get_call_counts(pipe.transformer)
    )


def generate_on_first_rank(preset, is_sparse):
    return generate_clip(None, preset, is_sparse) if dist.get_rank() == 0 else None


@pytest.fixture(scope="module")
def generate(run_on_ranks):
    """Return a cached function that returns the `Generation` on a mesh, or in a single process if `shape` is None."""

    @functools.cache
    def run(device, shape, preset, is_sparse):
        if shape is None:
            return run_on_ranks(2, generate_on_first_rank, preset, is_sparse, device=device)[0]
        first, *others = run_on_ranks(math.prod(shape), generate_clip, shape, preset, is_sparse, device=device)
        ranks_agree = all(other == first for other in others)
        assert ranks_agree
        return first

    return run


def compute_psnr(first, second):
    return miniwan.compute_psnr(torch.tensor(first.clip), torch.tensor(second.clip))


def list_cases(*cases):
    """Return each case on the GPU and on the CPU, where all but the first are `matrix` cases."""
    cpu_cases = [pytest.param("cpu", *x, marks=[pytest.mark.matrix] * bool(index)) for index, x in enumerate(cases)]
    return cpu_cases + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cases]


@pytest.mark.parametrize(("device", "ring", "ulysses"), list_cases((2, 1), (1, 2), (2, 2)))
def test_step_cache_and_fused_blocks_match_single_process(generate, device, ring, ulysses):
    actual, expected = (generate(device, shape, "balanced", False) for shape in ((ring, ulysses), None))
    assert actual.active_fields == ["fuse", "cache"] and "skipped" in actual.step_kinds
    assert actual[1:] == expected[1:]
    assert compute_psnr(actual, expected) > (90 if device == "cpu" else 35)


@pytest.mark.parametrize(
    ("device", "preset", "ring", "ulysses"),
    list_cases(("balanced", 2, 1), ("balanced", 1, 2), ("balanced", 4, 1), ("faithful", 2, 1), ("fast", 2, 2)),
)
def test_preset_is_about_as_accurate_as_in_single_process(generate, device, preset, ring, ulysses):
    actual, expected = (generate(device, shape, preset, True) for shape in ((ring, ulysses), None))
    assert "fuse" in actual.active_fields and actual.call_counts["blocks.1.attn1"][0] > 0
    assert actual[1:] == expected[1:]
    dense = generate(device, None, preset, False)
    assert compute_psnr(actual, dense) > compute_psnr(expected, dense) - 6  # At most twice the error.


@mock.patch.object(draft, "NUM_HEADS", 2)  # This gives MiniWan's head dimension, whose kernels are compiled already.
def measure_training_errors(shape):
    """Return the relative errors of the draft model's losses and parameter gradients, with attention in bf16."""
    device, groups, seq_len = get_rank_device(), get_groups(*shape), 509

    def attend_in_bfloat16(q, k, v, **options):
        out, lse = usp_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), groups, **options)
        return out.float(), lse

    sample = draft.make_teacher_sample(seq_len, seed=1, device=device)
    torch.manual_seed(0)
    reference, model = (draft.DraftModel(x).to(device) for x in (compute_reference_attention, attend_in_bfloat16))
    model.load_state_dict(reference.state_dict())
    losses, _ = draft.backward_on_ranks(model, groups, sample)

    sample["loss_mask"][:, -1] = 0
    positions = torch.arange(seq_len, device=device)[None]
    unsharded = SampleShard(**sample, attention_mask=torch.ones_like(positions), position_ids=positions)
    expected_losses, _ = draft.compute_unrolled_losses(reference, LocalAdapter(), unsharded)
    expected_losses.mean().backward()
    grads = [(x.grad, y.grad) for x, y in zip(model.parameters(), reference.parameters(), strict=True)]
    return [compute_relative_error(*pair) for pair in [(losses, expected_losses), *grads]]


@parametrize_devices
@pytest.mark.parametrize(("ring", "ulysses"), MESHES)
def test_step_adapter_losses_and_gradients_match_single_process(run_on_ranks, device, ring, ulysses):
    errors = torch.tensor(run_on_ranks(ring * ulysses, measure_training_errors, (ring, ulysses), device=device))
    assert errors.max() < 0.01, errors
