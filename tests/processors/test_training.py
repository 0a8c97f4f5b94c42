"""In training with compilation, checkpointing or LoRA, attention stays sparse and gradients match eager mode."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnproc
from attnproc import Plan, SparseClusterProcessor, SparseProcessor
from attnproc.ops import tape
from attnproc.runtime import records
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, SpyGenerator, get_call_counts
from tests.runtime.test_step_iterator import backward_on_another_thread, make_inputs


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    if torch.cuda.is_available():  # Dynamo would initialize CUDA inside a checkpoint, which raises.
        torch.cuda.init()


class NondeterministicGenerator:
    """Returns a different plan on each call, so that replanning during a recomputation changes the gradients."""

    def __init__(self):
        self.call_count = 0

    def plan(self, q, k, v, layout, context=None):
        self.call_count += 1
        blocks = torch.arange(-(-q.shape[1] // 64), device=q.device)
        return Plan(
            block_mask=((blocks[:, None] + blocks + self.call_count) % 3 == 0)[None, None], **SMALL_BLOCKS, summary=32
        )


def build_training_case(processor):
    case = tiny.build_wan()
    attnproc.apply(case.model.train(), processor)
    return case.model, [{**case.inputs, **make_inputs(timestep, (2, 8, 12))} for timestep in (300, 700)]


def compute_gradients(model, forwards, run=None):
    """Run all `forwards`, then one backward pass, and return the block parameters' gradients."""
    model.zero_grad()
    backward_on_another_thread(sum((run or model)(**inputs).sample.square().mean() for inputs in forwards))
    return [x.grad for x in model.blocks.parameters() if x.requires_grad]


@pytest.mark.parametrize("compile_scope", ["nothing", "blocks", "model"])
def test_forward_recomputation_and_backward_share_one_plan(compile_scope):
    expected = compute_gradients(*build_training_case(SparseProcessor(NondeterministicGenerator(), **ALWAYS_SPARSE)))
    model, forwards = build_training_case(SparseProcessor(generator := NondeterministicGenerator(), **ALWAYS_SPARSE))
    model.enable_gradient_checkpointing()
    if compile_scope != "nothing":
        (model.compile if compile_scope == "model" else model.compile_repeated_blocks)(
            fullgraph=True, backend="aot_eager"
        )
    torch.testing.assert_close(compute_gradients(model, forwards), expected)
    assert generator.call_count == 4 and get_call_counts(model) == (0, 1)


def test_reentrant_checkpointing_reuses_plan():
    reference, forwards = build_training_case(SparseProcessor(NondeterministicGenerator(), **ALWAYS_SPARSE))
    model, _ = build_training_case(SparseProcessor(NondeterministicGenerator(), **ALWAYS_SPARSE))
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=True))
    torch.testing.assert_close(compute_gradients(model, forwards), compute_gradients(reference, forwards))


def test_backward_raises_if_saved_handle_was_copied():
    q = torch.randn(1, 64, 1, 16, requires_grad=True)
    attend = torch.compile(attnproc.attention, fullgraph=True, backend="eager")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        output = attend(q, q, q, backend="torch")
    with pytest.raises(RuntimeError, match="saved tensors were copied"):
        output.sum().backward()


def test_lora_gradients_match_under_autocast_and_accelerate():
    accelerate, peft = map(pytest.importorskip, ("accelerate", "peft"))
    model, forwards = build_training_case(SparseClusterProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    model.requires_grad_(False).add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    model_copy = copy.deepcopy(model)
    with torch.autocast("cpu"):
        expected = compute_gradients(model_copy, forwards[:1])
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    try:
        actual = compute_gradients(
            model, forwards[:1], accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        )
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(actual) == 16 and get_call_counts(model) == (0, 1)
    assert all((x - y).norm() < 0.02 * y.norm() for x, y in zip(actual, expected, strict=True))


def test_layer_called_twice_is_recomputed_with_each_calls_plan():
    model, forwards = build_training_case(SparseProcessor(SpyGenerator(), **ALWAYS_SPARSE))
    model.blocks[1] = model.blocks[0]
    expected = compute_gradients(model, forwards[:1])
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(compute_gradients(model, forwards[:1]), expected)


@pytest.mark.parametrize("dense_steps", [0.2, 3])
def test_training_has_no_warmup_outside_steps_loop(dense_steps):
    model, forwards = build_training_case(tiny.make_sla_processor(dense_steps=dense_steps))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for inputs in forwards * 2:
            model(**inputs)
            assert get_call_counts(model) == (0, 1) and get_call_counts(model, "blocks.0.attn1") == (1, 0)
    for step in attnproc.steps(model, range(5)):
        model(**forwards[step % 2])
    assert get_call_counts(model) == ((1, 4) if dense_steps == 0.2 else (3, 2))


def test_checkpointed_model_ignores_warmup_of_earlier_run():
    model, forwards = build_training_case(tiny.make_sla_processor(dense_steps=3))
    expected = compute_gradients(model, forwards)
    with torch.no_grad():
        model(**forwards[0])
    assert get_call_counts(model) == (1, 0)
    actual = compute_gradients(model, forwards, lambda **inputs: checkpoint(model, **inputs, use_reentrant=False))
    torch.testing.assert_close(actual, expected)


def test_plans_and_saved_graphs_are_freed_after_backward(monkeypatch):
    monkeypatch.setattr(records, "_MAX_UNSLICED_PLAN_BYTES", 0)  # Otherwise the record references the plan itself.
    model, forwards = build_training_case(SparseProcessor(spy := SpyGenerator(), **ALWAYS_SPARSE))
    model.enable_gradient_checkpointing()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    compute_gradients(model, forwards[:1])
    spy.plans.clear()
    gc.collect()
    gc.disable()
    try:
        handle_count, output = len(tape._handle_values), model(**forwards[0]).sample
        plan = weakref.ref(spy.plans.pop())
        assert len(tape._handle_values) == handle_count and plan() is not None
        output.sum().backward()
        del output
        assert len(tape._handle_values) == handle_count and plan() is None
    finally:
        gc.enable()
