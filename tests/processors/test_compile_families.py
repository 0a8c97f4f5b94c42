"""A block that compiles without a graph break also does so with attnproc's processors."""

import pytest
import torch

import attnproc
from attnproc.recipes.compiling import find_repeated_blocks
from tests.models import tiny, zoo


def build_compiled_case(build_case, processor):
    """Return a case whose target layer's block (or else the layer itself) is compiled, and its eager output."""
    torch.compiler.reset()
    case = build_case()
    layer = attnproc.attention_layers(case.model)[case.layer]
    if processor is not None:
        attnproc.apply(case.model, processor)
    expected = case()
    block = next((x for x in find_repeated_blocks(case.model) if layer in x.modules()), layer)
    block.compile(fullgraph=True, backend="eager")
    return case, expected


@pytest.mark.matrix
@pytest.mark.parametrize(
    "build_case", [*(x for x in tiny.CASE_BUILDERS if x is not tiny.build_unregistered), *zoo.CASE_BUILDERS]
)
def test_block_of_every_family_compiles_without_graph_break(build_case):
    case, expected = build_compiled_case(
        build_case, attnproc.SparseSLAProcessor(**tiny.ALWAYS_SPARSE, **tiny.SMALL_BLOCKS)
    )
    try:
        output = case()
    except torch._dynamo.exc.TorchDynamoException as error:
        try:
            build_compiled_case(build_case, None)[0]()
        except torch._dynamo.exc.TorchDynamoException:
            pytest.skip("the stock block has a graph break on this torch version")
        raise error
    torch.testing.assert_close(output, expected)
    report = attnproc.report(case.model)
    assert report[case.layer].sparse_calls and report.steps[-1].compiled
