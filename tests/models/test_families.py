"""The common families in `FAMILIES`, as tiny models compared with their unmodified output."""

import warnings

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import attnproc
from attnproc import DenseProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor, TokenLayout
from attnproc.models import positions
from attnproc.models.token_spec import TokenSpec
from tests.matrix import mark_matrix_values
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, SpyGenerator


def set_processor(model, processor):
    """Use `set_attn_processor` if the model has it, and otherwise `attnproc.apply`."""
    if hasattr(model, "set_attn_processor"):
        model.set_attn_processor(processor)
    else:
        attnproc.apply(model, processor)


def get_sparse_layer_names(model):
    return [name for name, row in attnproc.report(model).items() if row.sparse_calls]


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize("build_case", tiny.CASE_BUILDERS)
def test_family_matches_stock_and_reports_its_layout(build_case):
    case = build_case()
    stock = case()

    set_processor(case.model, DenseProcessor())
    torch.testing.assert_close(case(), stock, atol=1e-6, rtol=1e-6)
    assert attnproc.report(case.model)[case.layer].dense_calls > 0

    is_video = case.layout.grid == tiny.VIDEO_GRID
    methods = [attnproc.SparseSVGProcessor] if is_video else [SparseSLAProcessor, attnproc.SparseClusterProcessor]
    for method in methods:
        set_processor(case.model, method(sparsity=0, precision="full", **ALWAYS_SPARSE))
        torch.testing.assert_close(case(), stock, atol=2e-5, rtol=1e-5)
        assert len(get_sparse_layer_names(case.model)) == case.target_layer_count

        set_processor(case.model, method(sparsity=0.75, **SMALL_BLOCKS, **ALWAYS_SPARSE))
        assert 1e-4 < (case() - stock).abs().max() < torch.inf
        row = attnproc.report(case.model)[case.layer]
        assert row.density < 0.8
        assert row.layout == case.layout

    attnproc.remove(case.model)
    assert torch.equal(case(), stock)


@pytest.mark.parametrize(
    ("build_case", "dense"),
    [
        (tiny.build_wan_vace, ["blocks.0.attn1", "vace_blocks.0.attn1"]),
        (tiny.build_hunyuan_video, ["transformer_blocks.0.attn"]),
        (zoo.build_kandinsky5, ["visual_transformer_blocks.0.self_attention"]),
        (zoo.build_omnigen, ["layers.0.self_attn"]),
        (tiny.build_sd3, ["transformer_blocks.0.attn", "transformer_blocks.0.attn2"]),
    ],
)
def test_dense_layers_counts_blocks_in_the_order_that_they_run(build_case, dense):
    case = build_case()
    set_processor(case.model, SparseSLAProcessor(min_tokens=0))
    case()
    assert [name for name, row in attnproc.report(case.model).items() if "dense_layers" in str(row.reason)] == dense


def test_cross_attention_as_long_as_the_video_stays_dense():
    case = tiny.build_wan()
    set_processor(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    case(encoder_hidden_states=torch.randn(2, 6 * 8 * 12, 8))
    assert get_sparse_layer_names(case.model) == ["blocks.0.attn1", "blocks.1.attn1"]


@pytest.mark.parametrize("build_case", [tiny.build_hunyuan_video, tiny.build_hunyuan_video_15, tiny.build_qwen_image])
def test_padded_prompts_stay_sparse_and_padding_is_masked(build_case):
    case, spy = build_case(), SpyGenerator()
    set_processor(case.model, SparseProcessor(spy, **ALWAYS_SPARSE))
    out = case()
    key_mask = spy.calls[0][1].key_mask
    if key_mask is None and diffusers.__version__.startswith("0.36"):
        pytest.skip("this diffusers does not hide Qwen-Image's padding")
    assert key_mask[0].sum() > key_mask[1].sum()
    text = case.inputs["encoder_hidden_states"].masked_fill(~tiny.make_padding_mask()[..., None], 50)
    torch.testing.assert_close(case(encoder_hidden_states=text), out)


def test_hunyuan_video_15_never_builds_its_square_mask():
    bool_sizes = []

    class BoolSizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dtype == torch.bool:
                bool_sizes.append(out.numel())
            return out

    case = tiny.build_hunyuan_video_15()
    set_processor(case.model, SparseSLAProcessor(**SMALL_BLOCKS, **ALWAYS_SPARSE))
    with BoolSizeRecorder():
        case()
    assert 0 < max(bool_sizes) < (6 * 8 * 12) ** 2


def test_additive_padding_goes_sparse_and_a_real_bias_stays_dense():
    case = tiny.build_pixart()
    padding, bias = torch.arange(480) < torch.tensor([[480], [400]]), torch.randn(2, 1, 480)
    stock = [case(attention_mask=mask) for mask in (padding, bias)]
    set_processor(case.model, SparseSLAProcessor(sparsity=0, **ALWAYS_SPARSE))
    for mask, expected, sparse in zip((padding, bias), stock, (1, 0), strict=True):
        torch.testing.assert_close(case(attention_mask=mask), expected, atol=2e-5, rtol=1e-5)
        assert attnproc.report(case.model)[case.layer].sparse_calls == sparse
    assert "mask other than key padding" in attnproc.report(case.model)[case.layer].reason


def test_method_that_protects_the_first_frame_stays_dense_on_images():
    case = tiny.build_flux()
    set_processor(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    with pytest.warns(UserWarning, match="SLA or Cluster") as caught:
        case(), case()
    assert len(caught) == 1
    assert get_sparse_layer_names(case.model) == []


@pytest.mark.parametrize(
    "invalid_argument",
    [dict(model_class=3), dict(grid=(1, 2, 3)), dict(text="middle"), dict(layers=[0]), dict(extra_keys="middle")],
)
def test_register_model_rejects_invalid_arguments(invalid_argument):
    with pytest.raises(ValueError, match=next(iter(invalid_argument))):
        attnproc.register_model(**{"model_class": "Mine", "grid": print, **invalid_argument})


@pytest.mark.parametrize("build_case", [tiny.build_wan, tiny.build_hunyuan_video])
def test_calling_forward_directly_never_uses_a_grid_of_another_length(build_case):
    case = build_case()
    larger = {**case.inputs, "hidden_states": tiny.make_video_latents((7, 8, 12))}
    stock = case(**larger)
    set_processor(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    case()
    with pytest.warns(UserWarning, match=r"outside its model's forward.*Call model"):
        assert torch.equal(case(case.model.forward, **larger), stock)


def test_a_subclass_that_forwards_its_arguments_keeps_its_family():
    class WanSubclass(diffusers.WanTransformer3DModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    case = tiny.build_wan()
    case.model.__class__ = WanSubclass
    set_processor(case.model, SparseSVGProcessor(**ALWAYS_SPARSE))
    with torch.no_grad():
        case.model(*(case.inputs[name] for name in ("hidden_states", "timestep", "encoder_hidden_states")))
    assert attnproc.report(case.model)[case.layer].layout == case.layout


def test_positions_out_of_raster_order_give_no_grid():
    def locate_grid(ids):
        spec = positions.locate_in_image_ids(TokenSpec(), ids)
        return spec.grid, spec.start

    ids = tiny.make_position_ids((1, 4, 6))
    assert locate_grid(ids) == ((1, 4, 6), 0)
    assert locate_grid(torch.cat([ids[:5] + 1, ids])) == ((1, 4, 6), 5)
    assert locate_grid(ids[[*range(22), 23, 22]]) == (None, 0)
    assert locate_grid(ids[:-1]) == (None, 0)


IDEOGRAM_SAMPLE = st.tuples(st.integers(1, 9), st.lists(st.tuples(st.integers(2, 4), st.integers(1, 4)), max_size=3))


@pytest.mark.skipif(not hasattr(diffusers, "Ideogram46Pipeline"), reason="needs diffusers 0.44")
@given(samples=st.lists(IDEOGRAM_SAMPLE, min_size=1, max_size=3))
def test_ideogram_reference_count_is_the_smallest_in_the_batch(samples):
    text_lengths, reference_grids = zip(*samples, strict=True)
    reference_counts = [sum(rows * columns for rows, columns in grids) for grids in reference_grids]
    prefix = max(map(sum, zip(text_lengths, reference_counts, strict=True)))
    ids = diffusers.Ideogram46Pipeline._prepare_ids(text_lengths, reference_grids, 3, 5, prefix, "cpu")[0]
    spec = positions.locate_in_ideogram_ids(TokenSpec(), ids)
    assert (spec.grid, spec.start, spec.stream_length) == ((1, 3, 5), prefix, 15 + min(reference_counts))


def test_images_that_are_not_in_raster_order_still_keep_their_references_exact():
    case = tiny.build_flux_kontext()
    case.inputs["img_ids"][:480] = case.inputs["img_ids"][torch.randperm(480)]
    set_processor(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    case()
    assert attnproc.report(case.model)[case.layer].layout == TokenLayout(None, tiny.TEXT_LENGTH, 60)


def test_positions_are_read_once_until_they_change(monkeypatch):
    case, reads = tiny.build_flux_kontext(), []
    first_sample = positions._get_first_sample
    monkeypatch.setattr(positions, "_get_first_sample", lambda ids: reads.append(1) or first_sample(ids))
    set_processor(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    case()
    reads.clear()
    case(encoder_hidden_states=torch.randn(2, 3, 8), txt_ids=torch.zeros(3, 3))
    assert not reads and attnproc.report(case.model)[case.layer].layout == TokenLayout(tiny.IMAGE_GRID, 3, 60)
    case.inputs["img_ids"].copy_(case.inputs["img_ids"].roll(60, 0))
    case()
    assert attnproc.report(case.model)[case.layer].layout == TokenLayout(tiny.IMAGE_GRID, tiny.TEXT_LENGTH + 60)


@pytest.mark.parametrize("references", [0, 2])
def test_vace_pipeline_keeps_references_exact_but_not_unmasked_frames(references):
    vae = tiny.build_model(
        "AutoencoderKLWan", base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )  # fmt: skip
    case = tiny.build_wan(name="WanVACETransformer3DModel", vace_layers=[0], vace_in_channels=2 * 4 + 64)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanVACEPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=case.model
    )
    pipe.set_progress_bar_config(disable=True)
    grey, black, white = (Image.new("RGB", (64, 64), (x, x, x)) for x in (99, 0, 255))
    attnproc.apply(pipe, SparseSLAProcessor(**ALWAYS_SPARSE))
    vace_inputs = dict(video=[grey] * 9, mask=[black] * 5 + [white] * 4, reference_images=[grey] * references or None)
    tiny.generate(pipe, 1, grid=(3, 4, 4), **vace_inputs)
    assert attnproc.report(case.model)[case.layer].layout == TokenLayout((3, 4, 4), 16 * references)


def test_output_layers_of_qwen_image_layered_are_target_tokens():
    case = zoo.build_qwen_image_layered()
    set_processor(case.model, attnproc.SparseClusterProcessor(sparsity=0.9, **SMALL_BLOCKS, **ALWAYS_SPARSE))
    case(hidden_states=torch.randn(2, 6 * 256, 4), img_shapes=[[(1, 16, 16)] * 6] * 2)
    assert attnproc.report(case.model)[case.layer].density == pytest.approx(1 - 0.9 * (20 / 25) ** 2, abs=0.01)


@pytest.mark.filterwarnings("error:attnproc")
def test_a_forward_that_only_fills_a_cache_with_a_reference_is_exact():
    case = zoo.build_glm_image_cached()
    case.inputs["kv_caches"].clear()
    case.inputs["kv_caches"].set_mode("write")
    stock = case()
    set_processor(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    assert torch.equal(case(), stock)
    assert "references" in attnproc.report(case.model)[case.layer].reason


@pytest.mark.parametrize(
    "build_case",
    [
        zoo.build_minimax_h3,
        tiny.build_unregistered,
        *mark_matrix_values(zoo.build_framepack, zoo.build_wan_vace_references, zoo.build_prx),
    ],
)
def test_fully_compiled_model_has_the_same_layout(build_case):
    case = build_case()
    set_processor(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    torch.compiler.reset()
    case(torch.compile(case.model, backend="eager", fullgraph=build_case is not zoo.build_framepack))
    assert attnproc.report(case.model)[case.layer].layout == case.layout


def test_pretrained_ddpm_agrees_with_stock():
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    except OSError as error:
        pytest.skip(f"google/ddpm-cifar10-32 cannot be downloaded: {type(error).__name__}")
    case = tiny.ModelCase(model, dict(sample=torch.randn(1, 3, 32, 32), timestep=500), TokenLayout(), "")
    stock = case()
    with attnproc.apply(model, DenseProcessor()):
        assert torch.equal(case(), stock)
    with attnproc.apply(model, SparseSLAProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE)):
        torch.testing.assert_close(case(), stock, atol=1e-4, rtol=1e-4)
        assert len(get_sparse_layer_names(model)) == 6
