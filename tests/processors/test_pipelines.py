"""Warm-up steps in diffusers' pipeline classes, including those that a new release adds to these families."""

import diffusers
import pytest

import attnproc
from attnproc import SparseProcessor
from tests.matrix import mark_matrix_values
from tests.models import tiny
from tests.models.tiny import SpyGenerator, get_call_counts, make_sla_processor
from tests.processors import pipelines
from tests.processors.pipelines import NUM_STEPS

pytestmark = pytest.mark.filterwarnings("error:attnproc")
NO_DENOISER_SUFFIXES = ("LatentUpsamplePipeline", "DiffusionDecodePipeline", "PriorReduxPipeline")
PIPELINE_NAMES = [
    name
    for name, module in diffusers._class_to_module.items()
    if module == "pipelines" and name.startswith(tuple(pipelines.BUILDERS))
    if name.endswith("Pipeline") and not name.endswith(NO_DENOISER_SUFFIXES)
]
# `make test` runs all of Wan's pipelines, those with unusual loops, and the base pipeline of each other family.
DEFAULT_PIPELINE_NAMES = [
    name
    for name in PIPELINE_NAMES
    if name.startswith("Wan")
    or name.removesuffix("Pipeline") in pipelines.BUILDERS
    or name.endswith(("ForcingPipeline", "FramepackPipeline", "ControlNetPipeline", "LongMultiPromptPipeline"))
]


def check_warmup_steps(pipeline_case):
    """Check that in each schedule, every model is dense for the first two of five steps and sparse afterwards."""
    spy, forwards = SpyGenerator(rectangular=True), {}
    attnproc.apply(pipeline_case.pipe, SparseProcessor(spy, dense_steps=0.4, dense_layers=0, min_tokens=0))
    for name in ("transformer", "transformer_ref", "controlnet"):
        if (model := getattr(pipeline_case.pipe, name, None)) is not None:
            sparse_steps = forwards[name] = []
            model.register_forward_pre_hook(lambda *_: spy.calls.clear())
            model.register_forward_hook(
                lambda *_, sparse_steps=sparse_steps: sparse_steps.append({x.step for _, x in spy.calls})
            )
    pipeline_case()
    rows = attnproc.report(pipeline_case.pipe)
    for name, sparse_steps in forwards.items():
        branch_count = len(sparse_steps) // (NUM_STEPS * pipeline_case.schedule_count)
        expected = [{step} if step >= 2 else set() for step in range(NUM_STEPS) for _ in range(branch_count)]
        assert sparse_steps == pipeline_case.schedule_count * expected != []
        row = max((row for key, row in rows.items() if key.startswith(f"{name}.")), key=lambda row: row.sparse_calls)
        assert row.sparse_calls == 3 * branch_count * pipeline_case.schedule_count
        assert getattr(pipeline_case.pipe, name)._attnproc_tracker.latest_forward.step_info.num_steps == NUM_STEPS


@pytest.mark.parametrize(
    "name",
    DEFAULT_PIPELINE_NAMES
    + mark_matrix_values(*(name for name in PIPELINE_NAMES if name not in DEFAULT_PIPELINE_NAMES)),
)
def test_pipeline_has_warmup_steps(name):
    check_warmup_steps(pipelines.build_pipeline_case(name))


@pytest.mark.parametrize("name", pipelines.MODULAR_BUILDERS)
def test_modular_pipeline_has_warmup_steps(name):
    check_warmup_steps(pipelines.MODULAR_BUILDERS[name]())


def test_dense_step_count_starts_at_first_executed_step():
    pipeline_case = pipelines.build_pipeline_case("WanVideoToVideoPipeline")
    attnproc.apply(pipeline_case.pipe, make_sla_processor(dense_steps=5))
    pipeline_case(num_inference_steps=20, guidance_scale=1)
    assert get_call_counts(pipeline_case.pipe.transformer) == (5, 5)


@pytest.mark.parametrize(("ar_step", "expected"), [(0, (2, 8)), (3, (3, 13))])
def test_diffusion_forcing_steps_are_detected_without_scheduler_index(ar_step, expected):
    pipeline_case = pipelines.build_pipeline_case("SkyReelsV2DiffusionForcingPipeline")
    attnproc.apply(pipeline_case.pipe, make_sla_processor())
    pipeline_case(num_inference_steps=10, num_frames=9, guidance_scale=1, ar_step=ar_step)
    assert get_call_counts(pipeline_case.pipe.transformer) == expected


@pytest.mark.parametrize(("scheduler", "expected"), [("DDIMScheduler", (2, 8)), ("HeunDiscreteScheduler", (4, 15))])
def test_apply_covers_every_controlnet_of_multi_controlnet(scheduler, expected):
    """Heun calls the models twice in every step but the last."""
    case = tiny.build_sd_unet()
    controlnets = [diffusers.ControlNetModel.from_unet(case.model) for _ in range(2)]
    components = dict(
        vae=pipelines.build_image_vae(), unet=case.model, controlnet=controlnets, requires_safety_checker=False
    )
    components["scheduler"] = getattr(diffusers, scheduler)()
    pipeline_case = pipelines.build_case("StableDiffusionControlNetPipeline", components, image=[pipelines.IMAGE] * 2)
    attnproc.apply(pipeline_case.pipe, make_sla_processor())
    pipeline_case(num_inference_steps=10)
    for name in ("unet", "controlnet.nets.0", "controlnet.nets.1"):
        assert get_call_counts(pipeline_case.pipe, f"{name}.{case.layer}") == expected
    attnproc.remove(pipeline_case.pipe)
    assert not any(attnproc.report(controlnet) or controlnet._forward_pre_hooks for controlnet in controlnets)
