"""A run with no sparse call emits one warning that gives the reason."""

import warnings

import diffusers
import pytest
import torch

import attnproc
from attnproc import DenseProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, build_wan_pipeline, generate, make_sla_processor


class NoPlanGenerator:
    def plan(self, q, k, v, layout, context):
        return None


def collect_warnings(run):
    """Call `run` twice and return the messages of attnproc's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(), run()
    return [str(x.message) for x in caught if "attnproc" in x.filename or "attnproc" in str(x.message)]


def run_steps_loop(pipe):
    case = tiny.build_wan()
    for timestep in attnproc.steps(pipe, [900.0, 500.0]):
        case(pipe.transformer, hidden_states=tiny.make_video_latents((3, 8, 8)), timestep=torch.full((2,), timestep))


@pytest.mark.parametrize("run", [lambda pipe: generate(pipe, 2), run_steps_loop], ids=["pipeline", "steps"])
@pytest.mark.parametrize(
    ("processor", "layers", "reason"),
    [
        (SparseSLAProcessor(), None, "shorter than min_tokens=4096"),
        (make_sla_processor(dense_steps=2), None, "dense_steps=2"),
        (make_sla_processor(dense_layers=2), None, "dense_layers=2"),
        (make_sla_processor(), "*.attn2", "cross-attention"),
        (SparseProcessor(NoPlanGenerator(), **ALWAYS_SPARSE), None, "returned no plan"),
    ],
    ids=["min_tokens", "dense_steps", "dense_layers", "layers", "generator"],
)
def test_all_dense_warning_names_processor_and_reason(run, processor, layers, reason):
    pipe = build_wan_pipeline()
    attnproc.apply(pipe, processor, layers)
    (message,) = collect_warnings(lambda: run(pipe))
    assert f"{processor!r} made no sparse call" in message and reason in message


@pytest.mark.parametrize("is_compiled", [False, True])
def test_all_dense_warning_is_emitted_outside_a_pipeline(is_compiled):
    case = tiny.build_wan()
    case.model.set_attn_processor(SparseSVGProcessor())
    model = torch.compile(case.model, backend="eager", fullgraph=True) if is_compiled else case.model
    (message,) = collect_warnings(lambda: case(model))
    assert "min_tokens" in message


def test_inferred_run_that_ends_in_warmup_warns_when_next_run_starts():
    case = tiny.build_wan()
    case.model.set_attn_processor(make_sla_processor(dense_steps=5))
    (message,) = collect_warnings(lambda: [case(timestep=torch.full((2,), timestep)) for timestep in (900.0, 500.0)])
    assert "dense_steps=5" in message and "attnproc.steps" in message


def test_specific_warning_suppresses_all_dense_warning():
    case = tiny.build_pixart()
    attnproc.apply(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    (message,) = collect_warnings(case)
    assert "first frame" in message


def test_new_reason_emits_new_warning():
    pipe = build_wan_pipeline()
    attnproc.apply(pipe, SparseSLAProcessor(min_tokens=150, dense_steps=1))
    (short_message,), (warmup_message,) = (
        collect_warnings(lambda: generate(pipe, 2, grid=(1, 8, 8))),
        collect_warnings(lambda: generate(pipe, 1)),
    )
    assert "shorter than" in short_message and "warm-up steps" in warmup_message


def test_dense_only_processor_warns_beside_a_sparse_one():
    pipe = build_wan_pipeline()
    attnproc.apply(pipe, {"*0.attn1": SparseSVGProcessor(), "*1.attn1": make_sla_processor()})
    (message,) = collect_warnings(lambda: generate(pipe, 2))
    assert "SparseSVGProcessor" in message


def test_chroma_pipeline_warns_about_its_bias_mask():
    transformer = zoo.build_chroma().model
    pipe = diffusers.ChromaPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, transformer)
    pipe.set_progress_bar_config(disable=True)
    attnproc.apply(pipe, make_sla_processor())
    text = dict(prompt_embeds=torch.randn(1, 7, 8), prompt_attention_mask=tiny.make_padding_mask()[1:].float())
    size = dict(height=128, width=128, num_inference_steps=2, guidance_scale=1, output_type="latent")
    (message,) = collect_warnings(lambda: pipe(**text, **size))
    assert "a mask other than key padding" in message


@pytest.mark.parametrize(
    "processor", [make_sla_processor(), DenseProcessor(), {"*": make_sla_processor(), "*.attn2": make_sla_processor()}]
)
def test_no_warning_for_sparse_dense_or_interrupted_runs(processor):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    def run():
        with pytest.raises(KeyboardInterrupt):
            generate(pipe, 10, callback_on_step_end=raise_interrupt)
        generate(pipe, 2)

    pipe = build_wan_pipeline()
    attnproc.apply(pipe, processor)
    assert not collect_warnings(run)
