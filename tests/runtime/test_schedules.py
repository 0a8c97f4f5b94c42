"""Settings that vary with the step, and the default of `min_tokens`."""

from dataclasses import dataclass, field
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import attnproc
from attnproc import SparseClusterProcessor, SparseProcessor, SparseSLAProcessor, masks
from attnproc.backends import dispatch
from attnproc.runtime.run_state import StepInfo
from tests.models import tiny
from tests.models.tiny import SMALL_BLOCKS, SpyGenerator, build_wan_pipeline, generate

LAYER = "blocks.1.attn1"


@dataclass(frozen=True)
class RecordingGenerator:
    sparsity: float = 0.5
    calls: list = field(default_factory=list, compare=False)

    def plan(self, q, k, v, layout, context):
        self.calls.append((context.step, context.steps, self.sparsity))


def test_sparsity_schedule_spans_sparse_steps_of_both_transformers():
    pipe, generator = build_wan_pipeline(two=True), RecordingGenerator()
    attnproc.apply(pipe, SparseProcessor(generator, sparsity=(0.2, 0.8, 0.6), dense_last_steps=3, min_tokens=0))
    with pytest.warns(UserWarning, match="no plan"):
        generate(pipe, 10)
    assert generator.calls == [(2, 10, 0.2), (3, 10, 0.5), (4, 10, 0.8), (5, 10, 0.7), (6, 10, 0.6)]


@pytest.mark.parametrize("name", ["SVG", "SLA", "RainFusion", "Cluster"])
def test_scheduled_output_equals_output_at_each_steps_sparsity(name):
    processor_class, case = getattr(attnproc, f"Sparse{name}Processor"), tiny.build_wan()
    common = {**tiny.ALWAYS_SPARSE, **SMALL_BLOCKS}
    scheduled = processor_class(sparsity=[0.3, 0.9], **common)
    assert scheduled.sparsity == (0.3, 0.9) and eval(repr(scheduled), vars(attnproc)) == scheduled
    assert scheduled != processor_class(sparsity=0.3, **common)
    attnproc.apply(case.model, scheduled)
    outputs = [case() for _ in attnproc.steps(case.model, range(3))]
    for output, sparsity in zip(outputs, (0.3, 0.6, 0.9), strict=True):
        attnproc.apply(case.model, processor_class(sparsity=sparsity, **common))
        assert torch.equal(output, case())
    assert not torch.equal(outputs[0], outputs[2])


@given(st.lists(st.integers(0, 100), min_size=2, max_size=5), st.integers(1, 60), st.integers(0, 5))
def test_increasing_schedule_is_monotonic_and_reaches_both_endpoints(percentages, num_steps, dense_last_steps):
    values = tuple(sorted(x / 100 for x in percentages))
    settings = SparseSLAProcessor(sparsity=values, dense_last_steps=dense_last_steps).settings
    step_infos = [
        StepInfo(step, num_steps)
        for step in range(num_steps)
        if settings.get_dense_reason(1, StepInfo(step, num_steps)) is None
    ]
    sparsities = [settings.get_generator(tick).sparsity for tick in step_infos]
    assert len(sparsities) == max(num_steps - max(num_steps // 5, 1) - dense_last_steps, 0) and all(
        a <= b for a, b in pairwise(sparsities)
    )
    assert len(sparsities) < 2 or (sparsities[0], sparsities[-1]) == (values[0], values[-1])


@pytest.mark.parametrize(
    ("settings", "num_steps", "sparse_steps"),
    [
        (dict(dense_last_steps=0.3), 10, [2, 3, 4, 5, 6]),
        (dict(dense_last_steps=1), 4, [1, 2]),
        (dict(), 4, [1, 2, 3]),
        (dict(dense_steps=0.0), 2, [0, 1]),
        (dict(min_dense_steps=2), 4, [2, 3]),
        (dict(min_dense_steps=1), 10, list(range(2, 10))),
    ],
)
def test_first_and_last_steps_stay_dense(settings, num_steps, sparse_steps):
    pipe, spy = build_wan_pipeline(), SpyGenerator()
    attnproc.apply(pipe, SparseProcessor(spy, min_tokens=0, **settings))
    generate(pipe, num_steps)
    assert [context.step for _, context in spy.calls] == sparse_steps


def test_dense_steps_use_warmup_precision(monkeypatch):
    pipe, dispatched, original = build_wan_pipeline(), [], dispatch.dispatch_attention

    def record_dispatch(call, backend, precision, **options):
        if call.q.shape[1] == call.k.shape[1]:
            dispatched.append((call.plan is not None, precision))
        return original(call, backend, precision, **options)

    monkeypatch.setattr(dispatch, "dispatch_attention", record_dispatch)
    for warmup_precision, dense_precision in (("full", "full"), (None, "int8")):
        dispatched.clear()
        settings = dict(backend="torch", precision="int8", warmup_precision=warmup_precision, dense_last_steps=1)
        attnproc.apply(pipe, SparseSLAProcessor(min_tokens=0, **settings))
        generate(pipe, 5)
        assert sorted(dispatched) == [(False, dense_precision)] * 7 + [(True, "int8")] * 3


def test_schedule_causes_no_recompilation():
    torch.compiler.reset()
    pipe, compiler = build_wan_pipeline(), CompileCounterWithBackend("eager")
    settings = dict(sparsity=(0.1, 0.9), dense_last_steps=1, warmup_precision="full", min_tokens=0, **SMALL_BLOCKS)
    attnproc.apply(pipe, SparseSLAProcessor(**settings))
    eager = generate(pipe, 6)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=compiler)
    torch.testing.assert_close(generate(pipe, 6), eager)
    assert compiler.frame_count == 1


def test_schedule_warns_and_uses_lowest_sparsity_when_step_count_is_unknown():
    case, generator = tiny.build_wan(), RecordingGenerator()
    attnproc.apply(case.model, SparseSLAProcessor(sparsity=(0.9, 0.4), dense_last_steps=1, **tiny.ALWAYS_SPARSE))
    with pytest.warns(UserWarning, match="dense_last_steps=1 has no effect and sparsity=.* lowest.*attnproc.steps"):
        for timestep in (900.0, 800.0):
            case(timestep=torch.full((2,), timestep))
    assert SparseProcessor(generator, sparsity=(0.9, 0.4)).settings.get_generator(StepInfo(3)).sparsity == 0.4


@pytest.mark.parametrize(
    ("create_processor", "message"),
    [
        (lambda: SparseSLAProcessor(sparsity=(0.5,)), "two or more"),
        (lambda: SparseSLAProcessor(sparsity=(0.5, 90)), "from 0 to 1"),
        (lambda: SparseProcessor(masks.Radial(), sparsity=(0.5, 0.9)), "dataclass with that field"),
        (lambda: SparseSLAProcessor(dense_last_steps=1.5), "dense_last_steps as a float"),
        (lambda: SparseSLAProcessor(dense_last_steps=-1), "dense_last_steps"),
        (lambda: SparseSLAProcessor(warmup_precision="half"), "warmup_precision"),
        (lambda: SparseSLAProcessor(backend="flex", warmup_precision="int8"), "no dense attention at warmup_precision"),
    ],
)
def test_invalid_schedule_raises_in_constructor(create_processor, message):
    with pytest.raises(ValueError, match=message):
        create_processor()


def test_negative_block_indices_count_from_end_of_each_model():
    case = tiny.build_flux()
    attnproc.apply(case.model, SparseSLAProcessor(), layers=[-1])
    assert list(attnproc.report(case.model)) == ["single_transformer_blocks.0.attn"]
    pipe = build_wan_pipeline(two=True)
    attnproc.apply(pipe, SparseSLAProcessor(), layers=-2)
    assert set(attnproc.report(pipe)) == {f"transformer{x}.blocks.0.attn{y}" for x in ("", "_2") for y in (1, 2)}
    with pytest.raises(ValueError, match="-3 matches no attention layer"):
        attnproc.apply(pipe, SparseSLAProcessor(), layers=[-3])


@pytest.mark.parametrize(
    ("major", "inner_dim", "expected"),
    [(8, 1536, 4096), (9, 5120, 7168), (9, 1536, 9216), (9, 256, 55296), (10, 3072, 7168), (12, 1536, 4096)],
)
def test_default_min_tokens_depends_on_gpu_and_inner_dim(monkeypatch, major, inner_dim, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert SparseClusterProcessor().settings.resolve_min_tokens(torch.device("cuda"), inner_dim) == expected
    assert SparseClusterProcessor().settings.resolve_min_tokens(torch.device("cpu"), inner_dim) == 4096
    assert SparseClusterProcessor(min_tokens=4000).settings.resolve_min_tokens(torch.device("cuda"), inner_dim) == 4000
