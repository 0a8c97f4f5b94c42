"""The step cache on diffusers' models and pipelines."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref

import diffusers
import diffusers.hooks
import miniwan
import pytest
import torch
from diffusers.callbacks import IPAdapterScaleCutoffCallback
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0

import attnproc
from attnproc import Recipe, StepCache
from attnproc.caching import controller
from attnproc.caching.forecast import Forecaster
from attnproc.recipes.cache import has_other_cache
from attnproc.recipes.model_signature import is_controlnet
from attnproc.recipes.presets import build_presets
from tests.caching.mixture import FLOW, SD_BETAS
from tests.matrix import mark_matrix_rows, mark_matrix_values
from tests.models import tiny
from tests.models.test_every_model import parametrize_all_models
from tests.models.tiny import TEXT_LENGTH, build_wan_pipeline, generate
from tests.processors import pipelines

pytestmark = pytest.mark.filterwarnings("error:attnproc")
EVERY_THIRD = Recipe(cache=StepCache(interval=3))
BALANCED = Recipe(cache=build_presets()["balanced"].cache)


def record_computed_steps(pipe, num_steps, **kwargs):
    """Generate, and return the step of each forward in which the blocks ran."""
    steps = []
    with contextlib.ExitStack() as stack:
        for model in filter(None, (pipe.transformer, pipe.transformer_2)):
            hook = model.blocks[0].register_forward_hook(lambda *_: steps.append(pipe.scheduler.step_index or 0))
            stack.enter_context(hook)
        generate(pipe, num_steps, grid=(1, 4, 4), **kwargs)
    return steps


def compute_psnr(first, second):
    return miniwan.compute_psnr(miniwan.decode(first), miniwan.decode(second))


def get_skipped_steps(target):
    return [step.step for step in attnproc.report(target).steps if step.kind == "skipped"]


@torch.no_grad()
def sample_miniwan(model, scheduler, num_steps, get_windows=lambda step: [slice(None)], num_frames=2, is_named=False):
    """Run a user's own loop, which averages the predictions of its windows."""
    scheduler.set_timesteps(num_steps)
    torch.manual_seed(0)
    latents, prompt = torch.randn(1, 12, num_frames, 8, 8), miniwan.embed_prompt(torch.tensor([0]), torch.tensor([2]))
    for step, timestep in enumerate(
        attnproc.steps(model, scheduler.timesteps, scheduler=scheduler if is_named else None)
    ):
        total, count = torch.zeros_like(latents), torch.zeros_like(latents)
        for window in get_windows(step):
            total[:, :, window] += model(latents[:, :, window], timestep[None], prompt).sample
            count[:, :, window] += 1
        latents = scheduler.step(total / count, timestep, latents).prev_sample
    return latents


def build_sd_case(scheduler, name="StableDiffusionPipeline"):
    components = dict(vae=pipelines.build_image_vae(), unet=tiny.build_sd_unet().model, scheduler=scheduler)
    return pipelines.build_case(name, components | {"requires_safety_checker": False}, num_inference_steps=25)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.UniPCMultistepScheduler(**FLOW),
        *mark_matrix_values(diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)),
    ],
)
def test_on_a_trained_model_the_cache_beats_fewer_steps_and_uncorrected_forecasts(scheduler, monkeypatch):
    model = miniwan.load().transformer
    stock, fewer = sample_miniwan(model, scheduler, 50), sample_miniwan(model, scheduler, 17)
    attnproc.optimize(model, BALANCED)
    cached = sample_miniwan(model, scheduler, 50)
    assert len(get_skipped_steps(model)) == 50 - 17
    add_prediction = Forecaster.add_prediction
    monkeypatch.setattr(Forecaster, "add_prediction", lambda *args: add_prediction(*args[:-1], None))
    uncorrected = sample_miniwan(model, scheduler, 50)
    assert compute_psnr(cached, stock) > max(compute_psnr(fewer, stock), compute_psnr(uncorrected, stock)) + 3


@pytest.mark.parametrize(
    ("order", "shift", "dtype"),
    [(2, 3.0, torch.bfloat16), (3, 5.0, torch.float32), *mark_matrix_rows((2, 5.0, torch.float32))],
)
def test_random_weights_take_17_of_50_model_calls(order, shift, dtype):
    """The benchmarks rely on this. The prediction oscillates with the timestep, so the corrections are large."""
    pipe = build_wan_pipeline(diffusers.UniPCMultistepScheduler(**FLOW | {"flow_shift": shift}, solver_order=order))
    pipe.transformer = tiny.build_wan(dim=64, freq_dim=256).model.to(dtype)
    attnproc.optimize(pipe, BALANCED)
    generate(pipe, 50, grid=(2, 8, 8), guidance=5.0)
    assert len(get_skipped_steps(pipe)) == 50 - 17


@pytest.mark.parametrize("is_batched", [False, True])
def test_loop_with_guidance_needs_no_scheduler(is_batched):
    model, scheduler = miniwan.load().transformer, diffusers.UniPCMultistepScheduler(**FLOW)

    def predict_guided(latents, timestep, prompt):
        prompts = torch.cat([prompt, 0 * prompt])
        batches = [(latents.repeat(2, 1, 1, 1, 1), timestep.repeat(2), prompts)]
        batches = batches if is_batched else [(latents, timestep, x[None]) for x in prompts]
        conditional, unconditional = torch.cat([model(*x).sample for x in batches])
        return (unconditional + 3 * (conditional - unconditional))[None]

    attnproc.optimize(model, BALANCED)
    scheduler.set_timesteps(28)
    latents, prompt = torch.randn(1, 12, 1, 8, 8), miniwan.embed_prompt(torch.tensor([0]), torch.tensor([2]))
    with torch.no_grad():
        for timestep in attnproc.steps(model, scheduler.timesteps):
            latents = scheduler.step(predict_guided(latents, timestep[None], prompt), timestep, latents).prev_sample
    assert len(get_skipped_steps(model)) == 14


@pytest.mark.parametrize("is_moving", [False, True])
@pytest.mark.parametrize("is_named", [False, *mark_matrix_values(True)])
def test_context_windows_are_cached_unless_they_move(is_moving, is_named):
    def get_windows(step):
        return (torch.arange(4).view(2, 2) + step * is_moving) % 4

    model, scheduler = miniwan.load().transformer, diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    stock = sample_miniwan(model, scheduler, 30, get_windows, 4)
    attnproc.optimize(model, BALANCED)
    with pytest.warns(UserWarning, match="windows") if is_moving else contextlib.nullcontext():
        cached = sample_miniwan(model, scheduler, 30, get_windows, 4, is_named)
    assert compute_psnr(cached, stock) > 40 and bool(get_skipped_steps(model)) != is_moving


@pytest.mark.parametrize("has_generator", [True, False])
@pytest.mark.parametrize(
    ("scheduler", "kwargs"),
    [
        (diffusers.DDIMScheduler(**SD_BETAS, clip_sample=False, steps_offset=1), {"eta": 1.0}),
        *mark_matrix_rows(
            (diffusers.EulerAncestralDiscreteScheduler(**SD_BETAS, steps_offset=1), {}),
            (diffusers.LCMScheduler(steps_offset=1), {}),
        ),
    ],
)
def test_stable_diffusion_with_fresh_noise_gives_stock_output(scheduler, kwargs, has_generator):
    case = build_sd_case(scheduler)

    def run_case():
        torch.manual_seed(0)
        return case(generator=torch.Generator().manual_seed(0) if has_generator else None, **kwargs).images

    stock = run_case()
    attnproc.optimize(case.pipe, BALANCED)
    with pytest.warns(UserWarning, match="fresh noise"):
        assert torch.equal(run_case(), stock)


@pytest.mark.parametrize("name", ["FluxImg2ImgPipeline", "FluxInpaintPipeline"])
def test_run_that_starts_in_mid_schedule_beats_fewer_steps(name):
    case = pipelines.build_flux(name)

    def run_case(num_steps):
        return case(num_inference_steps=2 * num_steps, strength=0.5, generator=torch.Generator().manual_seed(0)).images

    stock, fewer = run_case(28), run_case(14)
    attnproc.optimize(case.pipe, BALANCED)
    assert (run_case(28) - stock).norm() < (fewer - stock).norm() and len(get_skipped_steps(case.pipe)) == 14


def test_control_that_ends_acts_at_once_and_adds_no_error():
    case, errors = pipelines.build_flux("FluxControlNetPipeline"), []

    def run_case(end):
        return case(num_inference_steps=50, control_guidance_end=end, generator=torch.manual_seed(0)).images

    for end in (1.0, 0.4):
        stock = run_case(end)
        with pytest.warns(UserWarning, match="ControlNet"), attnproc.optimize(case.pipe, BALANCED):
            errors.append((run_case(end) - stock).norm())
            assert len(get_skipped_steps(case.pipe)) > 20 and (20 in get_skipped_steps(case.pipe)) == (end == 1)
    assert errors[1] < 1.5 * errors[0]


def test_new_text_in_a_list_under_another_name_acts_at_the_next_step():
    components = dict(vae=pipelines.build_image_vae(), transformer=tiny.build_z_image().model)
    components["vae"].register_to_config(shift_factor=0.0)
    text = dict(prompt_embeds=[torch.randn(TEXT_LENGTH, 8)], negative_prompt_embeds=None, guidance_scale=0.0)
    case = pipelines.build_case("ZImagePipeline", components, **text)

    def swap_text(pipe, step, timestep, tensors):
        return {"prompt_embeds": [-x for x in tensors["prompt_embeds"]]} if step == 23 else {}

    attnproc.optimize(case.pipe, BALANCED)
    case(num_inference_steps=50, callback_on_step_end=swap_text, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert {23, 24} & set(get_skipped_steps(case.pipe)) == {23} and 24 not in BALANCED.cache.get_computed_steps(50)


def test_new_prompt_acts_at_the_next_step(pipe):
    def change_prompt(pipe, step, timestep, tensors):
        return {"prompt_embeds": torch.ones(1, TEXT_LENGTH, 8)} if step == 4 else {}

    attnproc.optimize(pipe, EVERY_THIRD)
    assert record_computed_steps(pipe, 15) == [0, 1, 2, 4, 7, 10, 13, 14]
    assert record_computed_steps(pipe, 15, callback_on_step_end=change_prompt) == [0, 1, 2, 4, 5, 6, 7, 10, 13, 14]


@pytest.mark.parametrize("is_hot_swappable", [False, True])
def test_new_lora_strength_acts_at_the_next_step(pipe, is_hot_swappable):
    peft = pytest.importorskip("peft")
    pipe.transformer.add_adapter(peft.LoraConfig(r=4, lora_alpha=3, target_modules=["to_q"], init_lora_weights=False))
    layer = pipe.transformer.blocks[0].attn1.to_q
    if is_hot_swappable:
        pytest.importorskip("peft.utils.hotswap").prepare_model_for_compiled_hotswap(pipe.transformer)

    def change_strength(pipe, step, timestep, tensors):
        if step == 7 and is_hot_swappable:
            layer.scaling["default"].data.zero_()
        elif step == 7:
            pipe.set_adapters("default", 0.1)
        return {}

    attnproc.optimize(pipe, EVERY_THIRD)
    steps = record_computed_steps(pipe, 15, callback_on_step_end=change_strength, attention_kwargs={"scale": 0.7})
    assert steps == [0, 1, 2, 4, 7, 8, 9, 10, 13, 14]


def cut_off_ip_adapter(pipe, step, timestep, tensors):
    return IPAdapterScaleCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=13)(pipe, step, timestep, tensors)


def enable_freeu(pipe, step, timestep, tensors):
    if step == 13:
        pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    return {}


def register_hook(pipe, step, timestep, tensors):
    if step == 13:
        pipe.unet.conv_in.register_forward_hook(lambda module, inputs, output: 1.1 * output)
    return {}


@pytest.mark.parametrize("callback", [cut_off_ip_adapter, *mark_matrix_values(enable_freeu, register_hook)])
def test_change_of_module_state_acts_at_the_next_step(callback):
    case = build_sd_case(diffusers.EulerDiscreteScheduler(**SD_BETAS, steps_offset=1))
    unet = case.pipe.unet
    for layer in (x for name, x in unet.named_modules() if name.endswith("attn2")):
        layer.set_processor(IPAdapterAttnProcessor2_0(layer.query_dim, 8, num_tokens=[2]))
    unet.process_encoder_hidden_states = lambda encoder_hidden_states, **_: (
        encoder_hidden_states,
        [encoder_hidden_states[:, :2]],
    )
    with pytest.warns(UserWarning, match="owns weights"):
        attnproc.optimize(case.pipe, BALANCED)
    case(num_inference_steps=30, callback_on_step_end=callback)
    assert not {14, 15} & BALANCED.cache.get_computed_steps(30)
    skipped_steps = get_skipped_steps(case.pipe)
    assert not {14, 15} & set(skipped_steps) and min(skipped_steps) < 13 < max(skipped_steps)


def test_first_step_with_different_inputs_does_not_prevent_skipping():
    case = pipelines.build_flux2("Flux2KleinKVPipeline")
    attnproc.optimize(case.pipe, BALANCED)
    case(num_inference_steps=28)
    assert len(get_skipped_steps(case.pipe)) == 14


@pytest.mark.parametrize("uses_wraps", [False, True])
def test_forward_replaced_on_the_class_is_called_at_every_step(pipe, monkeypatch, uses_wraps):
    attnproc.optimize(pipe, EVERY_THIRD)
    original_forward, calls = type(pipe.transformer).forward, []

    def forward(*args, **kwargs):
        calls.append(None)
        return original_forward(*args, **kwargs)

    replacement = functools.wraps(original_forward)(forward) if uses_wraps else forward
    monkeypatch.setattr(type(pipe.transformer), "forward", replacement)
    with pytest.warns(UserWarning, match="replaced the model's forward"):
        generate(pipe, 10)
    attnproc.remove(pipe)
    generate(pipe, 2)
    assert len(calls) == 12 and "forward" not in vars(pipe.transformer)


@pytest.mark.parametrize("is_pipeline", [True, False])
def test_each_forward_makes_one_transfer_to_the_host(pipe, is_pipeline):
    transfers = []

    class CountTransfers(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            transfers.extend([func] * (func is torch.Tensor.cpu))
            return func(*args, **(kwargs or {}))

    case = tiny.build_wan()
    attnproc.optimize(target := pipe if is_pipeline else case.model, EVERY_THIRD)
    with CountTransfers():
        generate(pipe, 10) if is_pipeline else tiny.make_sampling_loop(case, declared=True)(10)
    assert len(transfers) == 10 and get_skipped_steps(target)


def test_schedule_follows_the_length_of_each_run(pipe):
    attnproc.optimize(pipe, Recipe(cache=StepCache(interval=0.1)))
    assert record_computed_steps(pipe, 30) == [*range(6), 7, 10, 13, 16, 20, 23, 25, 28, 29]
    assert record_computed_steps(pipe, 20, guidance=2) == sorted(2 * [*StepCache(interval=0.1).get_computed_steps(20)])
    with pytest.warns(UserWarning, match="too few steps"):
        assert record_computed_steps(pipe, 8) == list(range(8))


def test_second_transformer_computes_only_two_extra_steps():
    pipe = build_wan_pipeline(two=True)
    attnproc.optimize(pipe, EVERY_THIRD)
    steps, boundary_step = record_computed_steps(pipe, 30), int((pipe.scheduler.timesteps >= 875).sum())
    assert boundary_step == 13 and steps == [*range(6), 7, 10, 13, 14, 16, 19, 22, 25, 28, 29]


def test_three_predictions_are_held_and_freed_after_a_run_or_an_interrupt(pipe, monkeypatch):
    attnproc.optimize(pipe, EVERY_THIRD)
    expected, references, add_prediction = generate(pipe, 12), [], Forecaster.add_prediction

    def add_and_record(self, *args):
        corrected = add_prediction(self, *args)
        references.append(weakref.ref(self._history[-1].tensors[0]))
        return corrected

    def interrupt(pipe, step, *_):
        if step == 8:
            assert len(references) > 3 == sum(x() is not None for x in references)
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(Forecaster, "add_prediction", add_and_record)
    with pytest.raises(KeyboardInterrupt):
        generate(pipe, 12, callback_on_step_end=interrupt)
    gc.collect()
    gc.disable()
    try:
        assert torch.equal(generate(pipe, 12), expected)
        assert not any(x() is not None for x in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("enable", [lambda x, config: x.enable_cache(config), diffusers.hooks.apply_first_block_cache])
@pytest.mark.parametrize("is_enabled_first", [True, False])
def test_cache_of_diffusers_takes_precedence(pipe, is_enabled_first, enable):
    reference, config = build_wan_pipeline(), diffusers.FirstBlockCacheConfig(threshold=0.3)
    enable(reference.transformer, config)
    actions = [lambda: enable(pipe.transformer, config), lambda: attnproc.optimize(pipe, EVERY_THIRD)]
    with pytest.warns(UserWarning, match="cache of its own"):
        for action in actions if is_enabled_first else reversed(actions):
            action()
        assert torch.equal(generate(pipe, 10), generate(reference, 10))
    attnproc.remove(pipe)
    assert has_other_cache(pipe.transformer)


def test_loop_without_declared_steps_computes_all_and_warns():
    case, calls = tiny.build_wan(), []
    case.model.blocks[0].register_forward_hook(lambda *_: calls.append(None))
    processor = attnproc.SparseSLAProcessor(**tiny.ALWAYS_SPARSE)
    attnproc.optimize(case.model, Recipe(processors=processor, cache=StepCache()))
    with pytest.warns(UserWarning, match="attnproc.steps"):
        for timestep in (900.0, 800.0, 700.0):
            case(timestep=torch.full((2,), timestep))
    assert len(calls) == 3


def test_step_that_requires_gradients_is_computed():
    case = tiny.build_wan()
    attnproc.optimize(case.model, EVERY_THIRD)
    with pytest.warns(UserWarning, match="no gradients"):
        for step in attnproc.steps(case.model, range(10)):
            with torch.set_grad_enabled(step == 7):
                assert case.model(**case.inputs).sample.requires_grad == (step == 7)
    assert 7 not in EVERY_THIRD.cache.get_computed_steps(10) and get_skipped_steps(case.model) == [2, 4, 5]


def test_forwards_beyond_the_branch_limit_are_computed(monkeypatch):
    monkeypatch.setattr(controller, "MAX_BRANCHES", 1)
    case = tiny.build_wan()
    attnproc.optimize(case.model, EVERY_THIRD)
    with pytest.warns(UserWarning, match="beyond the first 1"):
        for _ in attnproc.steps(case.model, range(4)):
            case(), case()
    assert attnproc.report(case.model)[case.layer].dense_calls == 3 + 4


def test_compiling_the_whole_model_afterwards_changes_no_result(pipe):
    torch.compiler.reset()
    attnproc.optimize(pipe, Recipe(processors=attnproc.SparseSLAProcessor(min_tokens=0), cache=StepCache(interval=3)))
    expected = generate(pipe, 10)
    pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    with pytest.warns(UserWarning, match="torch.compile has no effect"):
        assert torch.equal(generate(pipe, 10), expected)
    with pytest.warns(UserWarning, match="no step cache: the model is compiled as a whole"):
        attnproc.optimize(pipe, EVERY_THIRD)


def test_compilation_in_another_thread_causes_no_warning(pipe):
    attnproc.optimize(pipe, EVERY_THIRD)
    expected, is_compiling, may_finish = generate(pipe, 10), threading.Event(), threading.Event()

    def blocking_backend(graph, inputs):
        is_compiling.set()
        may_finish.wait(60)
        return graph

    thread = threading.Thread(target=torch.compile(lambda x: x + 1, backend=blocking_backend), args=[torch.ones(1)])
    thread.start()
    try:
        assert is_compiling.wait(60) and torch.equal(generate(pipe, 10), expected)
    finally:
        may_finish.set()
        thread.join()


@parametrize_all_models
def test_every_model_skips_a_step_or_gives_a_reason(build_case):
    case, calls, scheduler = build_case(), [], diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(4)
    attnproc.attention_layers(case.model)[case.layer].register_forward_pre_hook(lambda *_: calls.append(None))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        setup = attnproc.optimize(case.model, Recipe(cache=StepCache(interval=2, first_steps=3, last_steps=0)))
        results = [(case(), len(calls)) for _ in attnproc.steps(case.model, range(4), scheduler=scheduler)]
    outputs, call_counts = zip(*results, strict=True)
    is_unsupported = "no step cache" in repr(setup)
    assert is_unsupported == (
        is_controlnet(case.model) or build_case.__name__.endswith(("flux2_extract", "anyflow_far"))
    )
    assert call_counts[1] < call_counts[2] and (call_counts[2] < call_counts[3]) == is_unsupported
    torch.testing.assert_close(outputs[3], outputs[0])


@pytest.mark.gpu
@pytest.mark.parametrize("is_named", [False, True])
def test_on_a_gpu_each_forward_synchronizes_once(is_named):
    case, scheduler = tiny.build_wan(64).to("cuda", torch.bfloat16), diffusers.UniPCMultistepScheduler(**FLOW)
    attnproc.optimize(case.model, EVERY_THIRD)
    case()
    scheduler.set_timesteps(10)
    latents, timesteps = case.inputs["hidden_states"].float(), scheduler.timesteps.cuda()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, t in enumerate(
            attnproc.steps(case.model, scheduler.timesteps, scheduler=scheduler if is_named else None)
        ):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                prediction = case(hidden_states=latents.bfloat16(), timestep=timesteps[step].expand(2))
            finally:
                torch.cuda.set_sync_debug_mode("default")
            latents = scheduler.step(prediction.float().view_as(latents), t, latents).prev_sample
    assert sum("called a synchronizing" in str(x.message) for x in caught) == 10
    assert get_skipped_steps(case.model) == [2, 4, 5, 7, 8]
