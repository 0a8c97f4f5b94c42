"""Tiny video models on the real kernels."""

import pytest
import torch

import attnproc
from attnproc import SparseProcessor, SparseSVGProcessor
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE

pytestmark = pytest.mark.gpu


class DiagonalGenerator:
    def plan(self, q, k, v, layout, context=None):
        blocks = torch.arange(-(-q.shape[1] // 128), device=q.device)
        return attnproc.Plan(block_mask=(blocks[:, None] == blocks)[None, None])


def build_gpu_case(build_case, head_dim):
    """Return a bf16 CUDA case whose scaled weights make attention peaked and a large part of the output."""
    case = build_case(head_dim)
    with torch.no_grad():
        for name, weight in case.model.named_parameters():
            weight *= 3 if name.endswith(("norm_q.weight", "to_v.weight")) else 1
    return case.to("cuda", torch.bfloat16)


def compute_relative_error(output, expected):
    return ((output.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize(
    ("build_case", "head_dim"), [(tiny.build_wan, 128), (tiny.build_hunyuan_video, 128), (tiny.build_cogvideox, 64)]
)
def test_eager_output_matches_stock_and_reference_kernel(build_case, head_dim):
    case = build_gpu_case(build_case, head_dim)
    stock_output = case()
    case.model.set_attn_processor(SparseSVGProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE))
    assert compute_relative_error(case(), stock_output) < 0.01
    assert attnproc.report(case.model)[case.layer].backend in ("hopper", "triton")

    case.model.set_attn_processor(
        SparseProcessor(DiagonalGenerator(), backend="torch", precision="full", **ALWAYS_SPARSE)
    )
    reference = case()
    assert compute_relative_error(reference, stock_output) > 0.035
    for precision, max_error in (("full", 0.01), ("int8", 0.02)):
        case.model.set_attn_processor(SparseProcessor(DiagonalGenerator(), precision=precision, **ALWAYS_SPARSE))
        assert compute_relative_error(case(), reference) < max_error
        row = attnproc.report(case.model)[case.layer]
        assert (row.sparse_calls, row.precision) == (1, precision)


@pytest.mark.parametrize(
    ("build_case", "first_block", "generator"),
    [
        (tiny.build_wan, "blocks.0", attnproc.masks.SVG()),
        (tiny.build_hunyuan_video, "transformer_blocks.0", DiagonalGenerator()),
    ],
)
def test_layers_do_not_synchronize_with_device(build_case, first_block, generator):
    case = build_gpu_case(build_case, 128)
    case.model.set_attn_processor(SparseProcessor(generator, min_tokens=0, dense_steps=0))
    case()
    case.model.get_submodule(first_block).register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    try:
        with attnproc.record(time=True):
            case()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    row = attnproc.report(case.model)[case.layer]
    assert row.sparse_calls == 1
    assert row.time_ms > 0


def test_inductor_compiled_blocks_match_eager():
    torch.compiler.reset()
    case = build_gpu_case(tiny.build_wan, 128)
    case.model.set_attn_processor(SparseProcessor(DiagonalGenerator(), min_tokens=0, dense_steps=0))
    eager = case()
    case.model.compile_repeated_blocks(fullgraph=True)
    assert compute_relative_error(case(), eager) < 0.03
    assert attnproc.report(case.model)[case.layer].sparse_calls == 1


def test_checkpointed_inductor_gradients_match_reference_kernel():
    case = build_gpu_case(tiny.build_wan, 128)
    weights = [block.attn1.to_k.weight for block in case.model.train().blocks]

    def compute_gradients(**options):
        case.model.set_attn_processor(SparseProcessor(DiagonalGenerator(), **options, **ALWAYS_SPARSE))
        return torch.stack(torch.autograd.grad(case.model(**case.inputs).sample.float().square().sum(), weights))

    reference = compute_gradients(backend="torch")
    torch.compiler.reset()
    case.model.enable_gradient_checkpointing()
    case.model.compile_repeated_blocks(fullgraph=True)
    assert compute_relative_error(compute_gradients(), reference) < 0.03
    row = attnproc.report(case.model)[case.layer]
    assert row.sparse_calls == 1 and row.backend in ("hopper", "triton")
