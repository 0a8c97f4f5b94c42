"""The `kernels` suite: every backend and installed attention library, dense and on random block masks."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attnproc.backends import CallRequirements, get_registered_backends
from attnproc.call import Call, Precision
from attnproc.cli.bench import accuracy, candidates, comfy_kitchen, cudnn_frontend
from attnproc.cli.bench.shapes import BenchmarkShape, make_random_qkv
from attnproc.cli.bench.timing import BenchmarkCandidate, ResultTable, TimingConfig, benchmark_candidates
from attnproc.masks.blocks import count_blocks
from attnproc.masks.pooling import top_blocks
from attnproc.plan import Plan

BUILTIN_CUDA_BACKENDS: dict[str, tuple[Precision, ...]] = {
    "hopper": ("full", "int8_qk", "int8", "fp8"),
    "mma": ("int8",),
    "triton": ("full", "int8_qk", "int8"),
}
BUILTIN_PORTABLE_BACKENDS: dict[str, tuple[Precision, ...]] = {"torch": ("full",)}
EXTERNAL_DENSE_BACKENDS = ("flash", "_flash_3", "flash_4", "sage", "sage3", "mlu_sage", "mps_flash", "_native_npu")
EXTERNAL_SPARSE_BACKENDS = ("npu_block_sparse",)


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield one table with every kernel at each of `config.densities`."""
    q, k, v = make_random_qkv(shape, config.device)
    dense = Call(q=q, k=k, v=v, scale=shape.head_dim**-0.5)
    entries = [candidates.make_dense_baseline(dense)]
    for density in config.densities:
        entries += _list_dense_candidates(dense) if density == 1 else _list_sparse_candidates(dense, density)
    rows = benchmark_candidates(entries, config, candidates.count_input_bytes(dense))
    yield ResultTable(f"Kernels, {shape}", f"Whole calls on Gaussian inputs; {accuracy.CAPTION}", rows)


def add_random_block_mask(call: Call, density: float) -> Call:
    """Return a copy of `call` with a random mask of 128 x 128 blocks in which each row keeps the fraction `density`."""
    batch_size, seq_len, num_heads, _ = call.q.shape
    num_blocks = count_blocks(seq_len, 128)
    scores = torch.rand(batch_size, num_heads, num_blocks, num_blocks, device=call.q.device)
    return replace(call, plan=Plan(block_mask=top_blocks(scores, max(round(density * num_blocks), 1))))


def _list_dense_candidates(call: Call) -> Iterator[BenchmarkCandidate]:
    """Yield a candidate for each available dense kernel other than the baseline."""
    if comfy_kitchen.is_available(call.q.device):
        yield candidates.make_comfy_kitchen_candidate("dense comfy-kitchen", call)
    yield from _list_backend_candidates("dense", call, EXTERNAL_DENSE_BACKENDS, "dense comfy-kitchen")


def _list_sparse_candidates(dense: Call, density: float) -> Iterator[BenchmarkCandidate]:
    """Yield a candidate for each available block-sparse kernel, all on the same random mask of `density`."""
    call, label, device = add_random_block_mask(dense, density), f"{100 * density:g}%", dense.q.device
    flex_name = f"{label} flex"
    yield candidates.make_flex_candidate(flex_name, call)
    if candidates.describe_selected_backend(dense, "flash_4", None):
        yield candidates.make_flash_4_sparse_candidate(f"{label} flash_4", call, flex_name)
    if cudnn_frontend.is_available(device):
        for name, block_size in cudnn_frontend.BLOCK_SIZES.items():
            yield cudnn_frontend.make_forward_candidate(f"{label} {name}", call, block_size, flex_name)
        if call.q.shape[3] == cudnn_frontend.HEAD_DIM:
            yield cudnn_frontend.make_fp8_candidate(f"{label} cudnn-fe fp8", call, flex_name)
    if candidates.is_gpu_package_available("spas_sage_attn", device):
        yield candidates.make_sparge_candidate(f"{label} sparge", call)
    yield from _list_backend_candidates(label, call, EXTERNAL_SPARSE_BACKENDS, flex_name)


def _list_backend_candidates(
    label: str, call: Call, external_backends: tuple[str, ...], compare_with: str | None
) -> Iterator[BenchmarkCandidate]:
    """Yield candidates for the `external_backends` that can run `call`, and the built-in ones that declare support.

    A built-in backend is listed even if it fails to load, so that its row shows the failure.
    """
    for name in external_backends:
        if not candidates.describe_selected_backend(call, name, None):
            continue
        if name in ("sage", "sage3"):
            yield candidates.make_sage_candidate(f"{label} {name}", call, name)
        else:
            yield candidates.make_attnproc_candidate(f"{label} {name}", call, name, None, compare_with)
    backends, requirements = get_registered_backends(), CallRequirements.from_call(call)
    for name, precisions in (BUILTIN_CUDA_BACKENDS if call.q.is_cuda else BUILTIN_PORTABLE_BACKENDS).items():
        for precision in precisions:
            if name in backends and backends[name].get_unsupported_reason(requirements, precision) is None:
                row_name = f"{label} {name} {precision}"
                yield candidates.make_attnproc_candidate(row_name, call, name, precision, compare_with)
