"""Processors under torch.compile: no graph breaks, no recompilation per layer or step, and the eager output."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import attnproc
from attnproc import DenseProcessor, SparseSLAProcessor, SparseSVGProcessor
from attnproc.runtime import intercept
from tests.matrix import mark_matrix_rows, mark_matrix_values
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, build_wan_pipeline, generate


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_svg_processor(**changes):
    return SparseSVGProcessor(**{"min_tokens": 0, **SMALL_BLOCKS, **changes})


def test_wan_blocks_compile_once_for_all_layers_steps_and_processors():
    pipe, compiler = build_wan_pipeline(two=True), CompileCounterWithBackend("aot_eager")
    attnproc.apply(pipe, make_svg_processor())
    eager_output, eager_report = generate(pipe, 5, 2), attnproc.report(pipe)
    for model in (pipe.transformer, pipe.transformer_2):
        model.compile_repeated_blocks(fullgraph=True, backend=compiler)
    torch.testing.assert_close(generate(pipe, 5, 2), eager_output)
    assert attnproc.report(pipe) == eager_report
    attnproc.apply(pipe, {"*": DenseProcessor(), "*1.attn1": SparseSLAProcessor(**ALWAYS_SPARSE)})
    generate(pipe, 2)
    assert compiler.frame_count == 1


@pytest.mark.parametrize(
    ("build_case", "graph_count"),
    [
        (tiny.build_hunyuan_video, 2),
        *mark_matrix_rows((tiny.build_hunyuan_video_15, 1), (tiny.build_cogvideox, 2), (tiny.build_flux, 2)),
    ],
)
def test_blocks_compile_without_prior_eager_call(build_case, graph_count):
    """`graph_count` is as for stock. CogVideoX needs two because its first block has other input strides."""
    case, eager_case, compiler = build_case(), build_case(), CompileCounterWithBackend("eager")
    for model in (case.model, eager_case.model):
        model.set_attn_processor(SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    for block in [*case.model.transformer_blocks, *getattr(case.model, "single_transformer_blocks", [])]:
        block.compile(fullgraph=True, backend=compiler)
    torch.testing.assert_close(case(), eager_case())
    assert attnproc.report(case.model) == attnproc.report(eager_case.model)
    assert compiler.frame_count == graph_count


def test_hunyuan_video_15_builds_no_square_mask_when_compiled():
    case, masks = tiny.build_hunyuan_video_15(), []

    def record_mask_shapes(graph, inputs):
        masks.extend(
            n.args[3].meta["example_value"].shape for n in graph.graph.nodes if "attend_layer" in str(n.target)
        )
        return graph

    case.model.set_attn_processor(make_svg_processor())
    case.model.transformer_blocks[0].compile(fullgraph=True, backend=record_mask_shapes)
    case()
    assert masks == [(2, 1, 1, 592)]


def test_fully_compiled_model_keeps_warmup_steps():
    pipe, compiler = build_wan_pipeline(), CompileCounterWithBackend("aot_eager")
    pipe.transformer.set_attn_processor(make_svg_processor())
    eager_output, eager_report = generate(pipe, 5), attnproc.report(pipe)
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=compiler)
    torch.testing.assert_close(generate(pipe, 5), eager_output)
    assert attnproc.report(pipe) == eager_report
    assert compiler.frame_count <= 2  # The hook may be compiled as a separate graph.


@pytest.mark.parametrize("build_case", [tiny.build_wan, *mark_matrix_values(tiny.build_flux_kontext)])
def test_fully_compiled_model_reads_layout_with_dynamic_shapes(build_case):
    case = build_case()
    case.model.set_attn_processor(SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    case.model.compile(fullgraph=True, backend="eager", dynamic=True)
    case()
    assert attnproc.report(case.model)[case.layer].layout == case.layout


def test_single_layer_finds_its_model_from_compiled_block():
    case = tiny.build_wan()
    case.model.blocks[1].attn1.set_processor(make_svg_processor(dense_steps=0))
    case.model.blocks[1].compile(fullgraph=True, backend="eager")
    assert torch.equal(case(), case())
    assert attnproc.report(case.model)[case.layer].sparse_calls == 1


def test_attend_layer_passes_opcheck():
    case = tiny.build_wan()
    case.model.set_attn_processor(make_svg_processor(dense_steps=0))
    case()
    runner, q = case.model.blocks[1].attn1.processor.site, torch.randn(1, 576, 2, 16)
    arguments = (q, q + 1, q + 2, None, False, None, runner.handle, runner.model_state.forward_handle)
    with runner.model_state.use_forward(runner.model_state.latest_forward):
        torch.library.opcheck(intercept.attend_layer, arguments, test_utils=("test_schema", "test_faketensor"))
    assert attnproc.report(case.model)[case.layer].sparse_calls > 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("processor", [make_svg_processor(), *mark_matrix_values(DenseProcessor())])
def test_export_raises_with_processors_and_succeeds_without(processor, strict):
    case = tiny.build_wan()
    inputs, stock_output = {**case.inputs, "return_dict": False}, case()
    attnproc.apply(case.model, processor)
    processor_output = case()
    with pytest.raises(RuntimeError, match=r"cannot be exported.*attnproc\.remove"), torch.no_grad():
        torch.export.export(case.model, (), inputs, strict=strict)
    with attnproc.remove(case.model), torch.no_grad():
        program = torch.export.export(case.model, (), inputs, strict=strict)
    assert not [node for node in program.graph.nodes if "attnproc" in str(node.target)]
    torch.testing.assert_close(program.module()(**inputs)[0], stock_output)
    assert torch.equal(case(), processor_output)
