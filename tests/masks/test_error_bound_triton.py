"""The stages of the error bound against float64, and Triton's against PyTorch's, in the interpreter or on a GPU."""

import json
from dataclasses import replace

import pytest
import torch

from attnproc import Call, Plan
from attnproc.kernels import error_bound, replay
from attnproc.kernels.error_bound import BoundInputs
from attnproc.kernels.torch import error_bound as torch_stages
from attnproc.masks.error_bound import run_stages
from tests.reference import compute_reference, make_qkv, randn

pytest.importorskip("triton")
from attnproc.kernels.triton import error_bound as triton_stages
from tests.kernels.triton_compile import compile_launched_kernels, run_without_interpreter
from tests.masks.test_triton import DEVICE, patched_interpreter, pytestmark, to_device  # noqa: F401

SCALE = 0.1


@pytest.fixture(autouse=True)
def use_few_probe_rows(monkeypatch):
    """The interpreter runs one program for each probe row."""
    monkeypatch.setattr(error_bound, "MIN_PROBE_ROWS", 128)


def make_inputs(batch_size, num_queries, num_keys, num_heads, dims, block_size, has_key_mask, dtype=torch.bfloat16):
    """Return inputs with random orders and scores, and a last row and column of blocks that have no scores."""
    q, k, _ = make_qkv(batch_size, num_queries, num_heads, dims[0], kv_seq_len=num_keys, num_kv_heads=1, dtype=dtype)
    v, key_mask = randn(batch_size, num_keys, 1, dims[1], seed=5, dtype=dtype) + 0.5, None
    orders = [randn(batch_size, num_heads, n, seed=n).argsort(-1).int() for n in (num_queries, num_keys)]
    if has_key_mask:
        key_mask = randn(batch_size, num_keys, seed=6) > -1
        key_mask[0, orders[1][0, 0, :96].long()] = False  # A whole tile, and one group of the next.
        k, v = (x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v))
    block_counts = [-(-n // size) for n, size in zip((num_queries, num_keys), block_size, strict=True)]
    scores = randn(batch_size, num_heads, *(n - 1 for n in block_counts), seed=7).exp()
    mask = torch.nn.functional.pad(scores > 3, (0, 1, 0, 1), value=True).to(torch.int8)
    return BoundInputs(q, k, v, key_mask, *orders, mask, scores)


def compute_reference_row_errors(inputs, thresholds, block_size, level):
    """Return the probe rows' float64 squared errors at `level`, and their squared norms, without any sketch."""
    mask = inputs.block_mask.clone()
    mask[..., :-1, :-1] |= inputs.scores.view(torch.int16) >= thresholds[:, level, None, None, None]
    orders = {"query_order": inputs.query_order, "key_order": inputs.key_order}
    call = Call(q=inputs.q, k=inputs.k, v=inputs.v, key_mask=inputs.key_mask, scale=SCALE)
    plan = Plan(block_mask=mask, block_size=block_size, summary=32, **orders)
    exact, sparse = (compute_reference(x)[0].transpose(1, 2) for x in (call, replace(call, plan=plan)))
    tokens = inputs.query_order.long().take_along_dim(torch_stages._get_probe_positions(inputs.q)[None], 2)
    return [x.square().sum(3).gather(2, tokens) for x in (sparse - exact, exact)]


@pytest.mark.parametrize("block_size", [(64, 64), (128, 256)])
def test_torch_row_errors_match_float64_for_values_that_fit_the_sketch(block_size):
    inputs = make_inputs(2, 400, 1100, 2, (16, error_bound.SKETCH_SIZE), block_size, True)
    thresholds = torch_stages.compute_thresholds(inputs.scores, 1)
    errors = torch_stages.measure_rows(inputs, torch_stages.probe_tiles(inputs, SCALE), thresholds, block_size)
    for level in (0, 30, 55):
        expected, norms = compute_reference_row_errors(inputs, thresholds, block_size, level)
        torch.testing.assert_close(errors[..., level].double(), expected, rtol=1e-3, atol=1e-8)
    torch.testing.assert_close(errors[..., -1].double(), norms, rtol=1e-4, atol=0)


def test_sketch_preserves_the_norm_of_values_whose_channels_are_all_equal():
    inputs = make_inputs(1, 400, 500, 12, (16, 128), (64, 64), False)
    inputs = inputs._replace(v=inputs.v[..., :1].expand_as(inputs.v))
    thresholds = torch_stages.compute_thresholds(inputs.scores, 1)
    errors = torch_stages.measure_rows(inputs, torch_stages.probe_tiles(inputs, SCALE), thresholds, (64, 64))
    expected = [x.sum().item() for x in compute_reference_row_errors(inputs, thresholds, (64, 64), 0)]
    assert errors[..., [0, -1]].sum((0, 1, 2)).tolist() == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    "arguments",
    [
        (1, 300, 600, 1, (128, 128), (128, 64), False),
        (2, 70, 400, 2, (40, 20), (64, 128), True, torch.float16),
        *[(1, 4500, 4500, 12, (128, 128), (128, 64), True)] * (DEVICE == "cuda"),
    ],
)
def test_triton_stages_match_torch(arguments):
    inputs, block_size = make_inputs(*arguments), arguments[5]
    device_inputs, num_kept = BoundInputs(*to_device(*inputs)), inputs.scores[0].numel() // 5
    thresholds = triton_stages.compute_thresholds(device_inputs.scores, num_kept)
    assert torch.equal(thresholds.cpu(), torch_stages.compute_thresholds(inputs.scores, num_kept))

    probes, expected_probes = triton_stages.probe_tiles(device_inputs, SCALE), torch_stages.probe_tiles(inputs, SCALE)
    torch.testing.assert_close(probes.lse.cpu(), expected_probes.lse, atol=0.01, rtol=0)
    torch.testing.assert_close(probes.outputs.cpu().float(), expected_probes.outputs, atol=0.02, rtol=0.01)

    row_errors = triton_stages.measure_rows(device_inputs, probes, thresholds, block_size)
    expected_row_errors = torch_stages.measure_rows(inputs, expected_probes, thresholds.cpu(), block_size)
    torch.testing.assert_close(row_errors.cpu().sqrt(), expected_row_errors.sqrt(), atol=0.02, rtol=0.01)

    level_errors = torch_stages.select_level(inputs, expected_row_errors, thresholds.cpu(), 0)[1]
    max_error = 0.7 * level_errors[0, 0].item()
    mask, errors = triton_stages.select_level(device_inputs, row_errors, thresholds, max_error)
    torch.testing.assert_close(errors.cpu(), level_errors, atol=0.002, rtol=0.02)
    assert torch.equal(mask.cpu(), torch_stages.select_level(inputs, row_errors.cpu(), thresholds.cpu(), max_error)[0])
    assert inputs.block_mask.sum() < mask.sum().item() < mask.numel()


def test_nan_errors_select_all_blocks_and_zero_norms_select_none():
    inputs = BoundInputs(*to_device(*make_inputs(2, 200, 200, 1, (16, 16), (64, 64), False)))
    row_errors = torch.zeros(2, 1, 300, error_bound.NUM_LEVELS, device=DEVICE)
    row_errors[0, 0, 299] = torch.nan
    for stages in (torch_stages, triton_stages):
        mask, _ = stages.select_level(inputs, row_errors, stages.compute_thresholds(inputs.scores, 1), 0.1)
        assert mask[0].all() and torch.equal(mask[1], inputs.block_mask[1])


@pytest.mark.gpu
def test_launches_are_recorded_in_a_launch_list():
    inputs = BoundInputs(*to_device(*make_inputs(1, 300, 600, 1, (128, 128), (128, 64), False)))
    addresses = [0 if x is None else x.data_ptr() for x in inputs]
    expected, launch_list = replay.record_launches(
        lambda: run_stages(triton_stages, inputs, SCALE, (128, 64), 3, 0.1), addresses
    )
    assert all(map(torch.equal, launch_list.replay(addresses, inputs.q.device), expected))


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_kernels_compile_once_for_all_lengths_and_fit_the_smallest_shared_memory():
    short, long = run_without_interpreter("tests.masks.test_error_bound_triton")
    assert short == long and max(short.values()) <= 99 * 1024


if __name__ == "__main__":
    all_inputs = (make_inputs(1, *lengths, 2, (128, 128), (128, 64), True) for lengths in ((300, 300), (2048, 4097)))
    compiled = (
        compile_launched_kernels(86, lambda x=x: run_stages(triton_stages, x, SCALE, (128, 64), 1, 0.1))
        for x in all_inputs
    )
    print(json.dumps([{kernel.hash: kernel.metadata.shared for kernel in kernels} for kernels in compiled]))
