"""Benchmark candidates for one attention call: other libraries called directly, and attnproc's backends by name."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnproc
from attnproc import processors
from attnproc.backends import CallRequirements, dispatch
from attnproc.call import Call
from attnproc.cli.bench.accuracy import compute_sampled_error
from attnproc.cli.bench.timing import BenchmarkCandidate, OutputCheck, ResultRow, TimedCall
from attnproc.internals.torch import torch_sdpa

SPARSE_PROCESSORS: dict[str, Any] = {
    "svg": processors.SparseSVGProcessor,
    "sla": processors.SparseSLAProcessor,
    "neighborhood": processors.SparseNeighborhoodProcessor,
    "rainfusion": processors.SparseRainFusionProcessor,
    "radial": processors.SparseRadialProcessor,
    "cluster": processors.SparseClusterProcessor,
}


def count_input_bytes(call: Call) -> int:
    """Return the combined size of q, k and v in bytes."""
    return call.q.nbytes + call.k.nbytes + call.v.nbytes


def is_gpu_package_available(package: str, device: torch.device) -> bool:
    """Return whether `package`, which has only CUDA kernels, is installed and `device` is a CUDA device."""
    return device.type == "cuda" and importlib.util.find_spec(package) is not None


def make_output_check(call: Call, note: str = "") -> OutputCheck:
    """Return a function that stores in a row the output's error against float64, the density of `call`, and `note`."""

    def check_output(row: ResultRow, out: Tensor) -> None:
        """Store the error of `out`, the density and `note` in `row`."""
        row.error, row.note = compute_sampled_error(call, out), note
        row.density = 1.0 if call.plan is None else call.plan.density

    return check_output


def describe_selected_backend(call: Call, backend: str, precision: str | None) -> str | None:
    """Return "<backend> <precision>" as the dispatcher would select them for `call`, or None if it is unsupported."""
    selection = dispatch.select_backend(CallRequirements.from_call(call), backend, precision)
    return None if selection.backend is None else f"{selection.backend.name} {selection.precision}"


def make_sdpa_candidate(
    name: str, call: Call, kernel: SDPBackend | None = None, function: Callable = torch_sdpa
) -> BenchmarkCandidate:
    """Return a candidate for `function`, which has SDPA's signature. `kernel` restricts SDPA to that backend."""
    mask = None if call.key_mask is None else call.key_mask[:, None, None]

    def compute_attention() -> Tensor:
        """Run `function` on `call`, and return its output as [batch, seq_len, num_heads, head_dim]."""
        with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
            q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
            return function(q, k, v, mask).transpose(1, 2)

    return BenchmarkCandidate(name, lambda: compute_attention, make_output_check(call))


def make_dense_baseline(call: Call) -> BenchmarkCandidate:
    """Return a candidate for cuDNN, PyTorch's fastest dense kernel, on NVIDIA sm80+, and for default SDPA elsewhere."""
    if call.q.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(call.q.device) >= (8, 0):
        return make_sdpa_candidate("dense cudnn", call, SDPBackend.CUDNN_ATTENTION)
    return make_sdpa_candidate("dense sdpa", call)


def make_attnproc_candidate(
    name: str, call: Call, backend: str, precision: str | None, compare_with: str | None = None
) -> BenchmarkCandidate:
    """Return a candidate for attnproc's public API, so its time includes validation, dispatch and quantization."""
    options: dict[str, Any] = {"backend": backend, "precision": precision}

    def compute_attention() -> Any:
        """Run `call` through `attention`, or through `block_sparse_attention` if it has a plan."""
        if call.plan is None:
            return attnproc.attention(call.q, call.k, call.v, call.key_mask, **options)
        return attnproc.block_sparse_attention(call.q, call.k, call.v, call.plan.block_mask, **options)

    note = describe_selected_backend(call, backend, precision) if backend == "auto" or precision is None else ""
    return BenchmarkCandidate(name, lambda: compute_attention, make_output_check(call, note or ""), compare_with)


def make_sage_candidate(name: str, call: Call, backend: str) -> BenchmarkCandidate:
    """Return a candidate that calls SageAttention ("sage" or "sage3") directly, without the overhead of the adapter."""

    def build() -> TimedCall:
        """Import SageAttention, and return the call to time."""
        k = call.k.clone()  # SageAttention may subtract the mean from k in place.
        if backend == "sage":
            from sageattention import sageattn

            return lambda: sageattn(call.q, k, call.v, tensor_layout="NHD")
        from sageattn3 import sageattn3_blackwell

        return lambda: sageattn3_blackwell(*(x.transpose(1, 2) for x in (call.q, k, call.v))).transpose(1, 2)

    return BenchmarkCandidate(name, build, make_output_check(call, "called directly"))


def make_comfy_kitchen_candidate(name: str, call: Call) -> BenchmarkCandidate:
    """Return a candidate for comfy-kitchen's dense INT8 attention. Converting the inputs to its layout is not timed."""

    def build() -> TimedCall:
        """Convert q, k and v to comfy-kitchen's layout, and return the call to time."""
        from comfy_kitchen import int8_attention

        q, k, v = (x.transpose(1, 2).contiguous() for x in (call.q, call.k, call.v))
        return lambda: int8_attention(q, k, v).transpose(1, 2)

    return BenchmarkCandidate(name, build, make_output_check(call))


def build_block_indices(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a bool block mask [..., rows, columns] to int32 index lists.

    Returns:
        The number of kept blocks in each row, and each row's column indices with the kept ones first, ascending.
    """
    return mask.sum(-1, dtype=torch.int32), mask.argsort(dim=-1, descending=True, stable=True).int()


def _build_partial_and_full_indices(call: Call) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the counts and indices of the partially masked blocks, which are empty, and then of the kept blocks."""
    assert call.plan is not None
    counts, indices = build_block_indices(call.plan.block_mask)
    return torch.zeros_like(counts), torch.zeros_like(indices), counts, indices


def make_flash_4_sparse_candidate(name: str, call: Call, compare_with: str) -> BenchmarkCandidate:
    """Return a candidate for block-sparse FlashAttention-4. Building its index lists is not timed.

    The indices must ascend, because it checks only the last block of a row's list for keys past the sequence's end.
    """

    def build() -> TimedCall:
        """Convert the block mask to FlashAttention-4's index lists, and return the call to time."""
        from flash_attn.cute import flash_attn_func
        from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

        assert call.plan is not None
        blocks = BlockSparseTensorsTorch(*_build_partial_and_full_indices(call), block_size=call.plan.block_size)
        return lambda: flash_attn_func(call.q, call.k, call.v, softmax_scale=call.scale, block_sparse_tensors=blocks)[0]

    return BenchmarkCandidate(name, build, make_output_check(call), compare_with)


def make_flex_candidate(name: str, call: Call) -> BenchmarkCandidate:
    """Return a candidate for FlexAttention, autotuned for this shape, with a prebuilt `BlockMask` of full blocks."""

    def build() -> TimedCall:
        """Convert the block mask to a `BlockMask`, and return the call to time."""
        from torch.nn.attention.flex_attention import BlockMask

        assert call.plan is not None
        lengths, indices = (call.q.shape[1], call.k.shape[1]), _build_partial_and_full_indices(call)
        blocks = BlockMask.from_kv_blocks(*indices, BLOCK_SIZE=call.plan.block_size, seq_lengths=lengths)
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        return lambda: _compile_flex_attention(q.shape, q.is_cuda)(q, k, v, block_mask=blocks).transpose(1, 2)

    return BenchmarkCandidate(name, build, make_output_check(call))


@functools.lru_cache(maxsize=1)
def _compile_flex_attention(shape: torch.Size, autotune: bool) -> Callable[..., Any]:
    """Return `flex_attention` compiled with static shapes. `shape` is only the cache key: a new one resets Dynamo."""
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # Earlier shapes must not count towards Dynamo's recompile limit.
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)


def make_sparge_candidate(name: str, call: Call) -> BenchmarkCandidate:
    """Return a candidate for SpargeAttn on the mask of `call`. Converting the mask to its block size is not timed."""

    def build() -> TimedCall:
        """Convert the block mask to SpargeAttn's block size on this GPU, and return the call to time."""
        from spas_sage_attn import block_sparse_sage2_attn_cuda

        assert call.plan is not None
        q_block, k_block = (64, 128) if torch.cuda.get_device_capability(call.q.device) == (9, 0) else (128, 64)
        mask = call.plan.with_block_size((q_block, k_block)).block_mask
        mask = mask[:, :, : -(-call.q.shape[1] // q_block), : -(-call.k.shape[1] // k_block)].contiguous()
        return lambda: block_sparse_sage2_attn_cuda(call.q, call.k, call.v, mask_id=mask, tensor_layout="NHD")

    return BenchmarkCandidate(name, build, make_output_check(call))
