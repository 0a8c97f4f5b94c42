import math

import numpy as np
import pytest
import torch
from PIL import Image

import attnproc
from attnproc import DenseProcessor, SparseSLAProcessor, SparseSVGProcessor, compare
from attnproc.tools.frames import compute_psnr, convert_to_frames
from tests.models import tiny
from tests.models.tiny import SMALL_BLOCKS, SpyGenerator

SLA = SparseSLAProcessor(sparsity=0.75, min_tokens=0, **SMALL_BLOCKS)


def with_new_generator(arguments):
    return {**arguments, "generator": torch.Generator().manual_seed(0)}


def test_each_result_equals_a_direct_pipeline_call(pipe, arguments):
    attnproc.apply(pipe, SparseSVGProcessor(min_tokens=0, dense_layers=0))  # Must reach neither run.
    runs = compare(pipe, {"sla": {"blocks.1.attn1": SLA}}, **arguments)
    attnproc.remove(pipe)
    stock = pipe(**with_new_generator(arguments)).frames
    attnproc.apply(pipe, SLA)
    sparse = pipe(**with_new_generator(arguments)).frames
    assert list(runs) == ["stock", "sla"]
    assert torch.equal(runs["stock"].frames, stock)
    torch.testing.assert_close(runs["sla"].frames, sparse)
    span = (stock.max() - stock.min()).item()
    assert runs["sla"].psnr == pytest.approx(10 * math.log10(span**2 / (sparse - stock).square().mean()), abs=0.1)
    assert (runs["sla"].sparse_calls, runs["sla"].density, runs["stock"].density) == (4, 0.25, None)
    assert runs["sla"].speedup == runs["stock"].seconds / runs["sla"].seconds


@pytest.mark.parametrize(("dtype", "low", "high"), [("float32", 120, 200), ("float16", 60, 110), ("bfloat16", 40, 90)])
def test_rounding_psnr_is_measured_and_displayed(dtype, low, high):
    case, dtype = tiny.build_wan(), getattr(torch, dtype)
    model, inputs = case.model.to(dtype), {name: x.to(dtype) for name, x in case.inputs.items()}
    runs, again = (compare(model, {"same": None, "too": None}, rehearse=False, **inputs) for _ in range(2))
    assert low < runs.rounding_psnr == runs["same"].rounding_psnr == again.rounding_psnr < high
    assert runs["same"].psnr == math.inf and not any(x._forward_hooks for x in model.modules())
    assert all(text.count(f"{runs.rounding_psnr:.1f} dB") == 2 for text in (repr(runs), runs._repr_html_()))


def test_rounding_reaches_blocks_that_the_user_has_compiled():
    case = tiny.build_wan()
    eager = compare(case.model, {"same": None}, rehearse=False, **case.inputs).rounding_psnr
    case.model.compile_repeated_blocks(backend="eager")
    assert compare(case.model, {"same": None}, rehearse=False, **case.inputs).rounding_psnr == eager < math.inf


@pytest.mark.parametrize("generator", [None, torch.Generator(), [torch.Generator()]])
def test_all_runs_use_the_same_noise_and_advance_no_generator(pipe, arguments, generator):
    def get_rng_states():
        own = generator[0] if isinstance(generator, list) else generator or torch.default_generator
        return torch.cat([own.get_state(), torch.get_rng_state()])

    before = get_rng_states()
    assert compare(pipe, {"same": None}, **{**arguments, "generator": generator})["same"].psnr == math.inf
    assert torch.equal(get_rng_states(), before)


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_pipeline_is_restored_even_after_an_error(pipe, arguments, error):
    class Failing(SpyGenerator):
        def plan(self, *inputs):
            if error:
                raise error

    attnproc.apply(pipe, SLA, layers=[1])
    before, hooks = pipe.transformer.attn_processors, len(pipe.transformer._forward_pre_hooks)
    candidates = {"failing": attnproc.SparseProcessor(Failing(), min_tokens=0)}
    if error:
        with pytest.raises(error):
            compare(pipe, candidates, **arguments)
    else:
        compare(pipe, candidates, **arguments)
    assert all(now is before[name] for name, now in pipe.transformer.attn_processors.items())
    assert (pipe._progress_bar_config, len(pipe.transformer._forward_pre_hooks)) == ({"disable": True}, hooks)
    pipe(**arguments)
    assert attnproc.report(pipe).sparse_calls == 4


@pytest.mark.parametrize(
    ("dense_steps", "rehearse", "lengths"), [(0.2, True, [5, 7]), (6, True, [5, 7, 7]), (6, False, [7])]
)
def test_no_path_runs_for_the_first_time_in_a_timed_run(pipe, arguments, dense_steps, rehearse, lengths):
    seen = []

    def record_num_steps(pipe, step, timestep, tensors):
        seen.extend([pipe.num_timesteps] * (step == 0 and bool(attnproc.report(pipe))))
        return {}

    arguments.update(num_inference_steps=7, callback_on_step_end=record_num_steps)
    compare(pipe, {"sla": SparseSLAProcessor(min_tokens=0, dense_steps=dense_steps)}, rehearse=rehearse, **arguments)
    assert seen == lengths


def test_names_are_escaped_in_html_and_frames_are_saved(pipe, arguments, tmp_path, capsys):
    pipe.set_progress_bar_config(disable=False)
    runs = compare(pipe, {"<i>x</i>": SLA}, decode=lambda latents: latents[:, :3].sigmoid(), **arguments)
    assert "2/2 <i>x</i>" in capsys.readouterr().err
    page = runs._repr_html_()
    assert "<i>" not in page and page.count("&lt;i&gt;x") == 2 and page.count("<img") == 2
    assert "25.0%" in repr(runs)
    runs.save(tmp_path / "runs.gif")
    runs.save(tmp_path / "runs.png")
    with Image.open(tmp_path / "runs.gif") as clip, Image.open(tmp_path / "runs.png") as still:
        assert (clip.n_frames, clip.size) == (4, still.size)


@pytest.mark.parametrize(
    "candidates", [{}, [SLA], {1: SLA}, {"stock": SLA}, {"a": SLA, "b": DenseProcessor}, {"a": {"nothing": SLA}}]
)
def test_invalid_candidates_raise_before_any_run(pipe, candidates):
    pipe.transformer.register_forward_pre_hook(lambda *inputs: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=r"candidate|expected a processor|matches no"):
        compare(pipe, candidates)
    assert not attnproc.report(pipe)


@pytest.mark.parametrize("invalid", ["wan", torch.nn.Linear, lambda: torch.nn.Linear(2, 2)(torch.ones(2))])
def test_target_that_runs_no_model_raises(invalid):
    with pytest.raises(ValueError, match=r"expected a diffusers pipeline|called no model"):
        compare(invalid, {"sla": SLA})


@pytest.mark.parametrize("output_arguments", [{}, dict(output="latents"), dict(output=["latents"])])
def test_modular_pipeline_is_compared(output_arguments):
    pipe, arguments = tiny.build_modular_wan()
    runs = compare(pipe, {"sla": SLA}, rehearse=False, **arguments, **output_arguments)
    assert torch.equal(runs["stock"].frames, convert_to_frames(pipe(**arguments, output="latents")))
    assert runs["sla"].sparse_calls == 8 and 10 < runs["sla"].psnr < math.inf


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_callable_that_runs_a_model_is_compared(named, declared):
    case, vae = tiny.build_wan(), tiny.build_model("AutoencoderKL", block_out_channels=(4,), norm_num_groups=1)
    sample = tiny.make_sampling_loop(case, declared)

    def run(steps):
        return vae.decode(sample(steps)[:, :, 0]).sample

    candidates = {"same": None, "sla": {"*": SparseSLAProcessor(min_tokens=0, dense_steps=1, **SMALL_BLOCKS)}}
    runs = compare(run, candidates, models=case.model if named else None, steps=3)
    assert runs["same"].psnr == math.inf > runs["sla"].psnr
    assert runs["sla"].sparse_calls == 2
    assert not attnproc.report(case.model) and not torch.nn.modules.module._global_forward_pre_hooks


def test_both_transformers_are_found_in_a_callable():
    pipe = tiny.build_wan_pipeline(two=True)
    assert compare(lambda: tiny.generate(pipe, 5), {"sla": SLA}, rehearse=False)["sla"].sparse_calls == 4


def test_a_model_is_called_with_the_arguments():
    case = tiny.build_wan()
    runs = compare(case.model, {"sla": SparseSLAProcessor(**tiny.ALWAYS_SPARSE)}, **case.inputs)
    assert torch.equal(runs["stock"].frames, case())
    assert runs["sla"].sparse_calls == 2


def test_a_function_that_draws_new_noise_gets_a_warning():
    case, generator = tiny.build_wan(), torch.Generator()
    with pytest.warns(UserWarning, match="two stock runs"):
        compare(lambda: case(hidden_states=torch.randn(2, 4, 2, 8, 8, generator=generator)), {"same": None})


def test_every_output_type_gives_the_same_frames():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 8, 3), dtype=np.uint8)
    video = torch.tensor(pixels).movedim(-1, 2) / 255
    pil = [[Image.fromarray(frame) for frame in clip] for clip in pixels]
    for output in (pil, pixels / 255, video, video.transpose(1, 2)):
        torch.testing.assert_close(convert_to_frames(output), video)
    for output in ([clip[0] for clip in pil], pixels[:, 0] / 255, video[:, 0]):
        torch.testing.assert_close(convert_to_frames(output), video[:, :1])
    assert compute_psnr(video + 0.1, video) == pytest.approx(20, abs=1e-3)


@pytest.mark.gpu
def test_memory_is_counted_on_a_gpu(pipe, arguments):
    arguments.update(prompt_embeds=arguments["prompt_embeds"].cuda(), generator=None)
    runs = compare(pipe.to("cuda"), {"same": None}, **arguments)
    assert runs["same"].psnr == math.inf
    assert runs["same"].peak_memory == runs["stock"].peak_memory > 0


def test_recipe_is_a_candidate_and_stock_excludes_the_earlier_setup(pipe, arguments, tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    recipe = attnproc.Recipe(cache=attnproc.StepCache(interval=2))
    attnproc.optimize(pipe, recipe)
    runs = attnproc.compare(pipe, {"cached": recipe, "exact": attnproc.DenseProcessor()}, rehearse=False, **arguments)
    assert runs["cached"].psnr < 80 < runs["exact"].psnr
    runs.save(tmp_path / "-a:b.MP4", fps=2)
    runs.save(tmp_path / "a.png")
    metadata, *frames = ffmpeg.read_frames(str(tmp_path / "-a:b.MP4"))
    assert (len(frames), metadata["fps"]) == (runs["stock"].frames.shape[1], 2)
    assert metadata["size"] == Image.open(tmp_path / "a.png").size
    with pytest.raises(FileNotFoundError):
        runs.save(tmp_path / "missing" / "a.mp4")
