"""Inferring the position of the target tokens in models that are not in `FAMILIES`."""

import pytest
import torch

import attnproc
from attnproc import SparseClusterProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor, TokenLayout
from attnproc.models import families, layout_inference
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, TEXT_LENGTH, VIDEO_GRID, SpyGenerator, make_unregistered


def drop_grid(layout):
    return TokenLayout(None, layout.prefix, layout.suffix)


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize(
    "build_case",
    [
        tiny.build_wan,
        tiny.build_hunyuan_video,
        tiny.build_cogvideox_15,
        tiny.build_mochi,
        tiny.build_sd3,
        tiny.build_sd_unet,
        zoo.build_auraflow,
        zoo.build_framepack,
        zoo.build_helios,
        zoo.build_kandinsky5,
        zoo.build_kandinsky_s2v,
        zoo.build_prx,
        zoo.build_cogview4,
        zoo.build_bria_fibo_2,
    ],
)
def test_inferred_layout_equals_that_of_the_registered_family(build_case):
    case = build_case()
    if build_case is tiny.build_sd_unet:
        case.inputs["sample"] = torch.randn(2, 4, 40, 48)
    attnproc.apply(case.model, SparseSLAProcessor(**SMALL_BLOCKS, **ALWAYS_SPARSE), layers=case.layer)
    expected = case()
    attnproc.remove(case.model)
    attnproc.apply(
        make_unregistered(case).model, SparseSLAProcessor(**SMALL_BLOCKS, **ALWAYS_SPARSE), layers=case.layer
    )
    for _ in ("traced", "cached"):
        assert torch.equal(case(), expected)
        assert attnproc.report(case.model)[case.layer].layout == case.layout
    assert len(case.model._forward_hooks) == 1 and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.filterwarnings("error:attnproc")
def test_reference_of_the_target_size_is_distinguished_from_it():
    case = make_unregistered(zoo.build_flux3())
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    case()
    assert attnproc.report(case.model)[case.layer].layout == drop_grid(case.layout)


@pytest.mark.filterwarnings("error:attnproc")
def test_svg_follows_the_input_sizes_of_an_unregistered_model():
    case = make_unregistered(tiny.build_hunyuan_video())
    attnproc.apply(case.model, SparseSVGProcessor(**SMALL_BLOCKS, **ALWAYS_SPARSE))
    for grid, text in (
        (VIDEO_GRID, TEXT_LENGTH),
        ((4, 12, 12), TEXT_LENGTH),
        (VIDEO_GRID, 5),
        (VIDEO_GRID, TEXT_LENGTH),
    ):
        prompt = dict(
            encoder_hidden_states=torch.randn(2, text, 8), encoder_attention_mask=tiny.make_padding_mask(text)
        )
        case(hidden_states=tiny.make_video_latents(grid), **prompt)
        assert attnproc.report(case.model)[case.layer].layout == TokenLayout(grid, suffix=text)


def test_failed_inference_warns_once():
    case = make_unregistered(zoo.build_lumina2())  # It fills its sequence by indexed assignment.
    attnproc.apply(case.model, SparseClusterProcessor(**ALWAYS_SPARSE))
    with pytest.warns(UserWarning, match=r"cannot find the latent tokens.*register_model\(UnregisteredModel") as caught:
        case(), case()
    assert len(caught) == 1
    assert attnproc.report(case.model)[case.layer].layout == TokenLayout()


def test_a_method_that_needs_the_grid_warns_once_and_goes_sparse_once_the_model_is_registered(monkeypatch):
    case = make_unregistered(tiny.build_flux())
    monkeypatch.setitem(families.FAMILIES, type(case.model), families.UNKNOWN_FAMILY)
    stock, spy = case(), SpyGenerator(needs_grid=True)
    attnproc.apply(case.model, SparseProcessor(spy, **ALWAYS_SPARSE))
    with pytest.warns(UserWarning, match=r"register_model\(UnregisteredModel") as caught:
        assert torch.equal(case(), stock)
        case()
    assert len(caught) == 1

    attnproc.register_model(type(case.model), grid=lambda model, inputs: tiny.IMAGE_GRID, text="first")
    case()
    assert [layout for layout, _ in spy.calls] == [case.layout] * 2


def test_text_is_never_mistaken_for_the_latent():
    text, video = torch.zeros(1, 7, 8), torch.zeros(1, 4, 3, 8, 8)
    assert layout_inference.find_latents(dict(hidden_states=torch.zeros(1, 64), context=text)) == []
    assert layout_inference.find_latents(dict(prompt_embeds=text, noisy=video))[0] is video
    inferred_layout = layout_inference.InferredLayout.from_signature(
        "Mine", layout_inference.encode_shape_signature(None, dict(x=list(video), context=text))
    )
    assert inferred_layout.get_layouts(48, 48)[0] == TokenLayout((3, 4, 4)) and not inferred_layout.is_target_attention(
        7, 7
    )


def test_conflicting_concatenations_give_no_layout():
    inferred_layout = layout_inference.InferredLayout.from_signature("Mine", [1, 2, 2, 4, 16, 3, 8, 8])
    inferred_layout.record_concatenation([7, 48], [False, True])
    assert inferred_layout.get_layouts(55, 55)[0] == TokenLayout((3, 4, 4), 7)
    inferred_layout.record_concatenation([48, 7], [True, False])
    inferred_layout.record_concatenation([7, 48], [False, True])
    assert inferred_layout.get_layouts(55, 55) is None


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failed_forward_is_traced_again(error):
    def raise_error(*args):
        raise error

    case = make_unregistered(tiny.build_hunyuan_video())
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    with case.model.x_embedder.register_forward_hook(raise_error), pytest.raises(error):
        case()
    case()
    assert attnproc.report(case.model)[case.layer].layout == case.layout
    assert len(case.model._forward_hooks) == 1 and not torch.overrides._get_current_function_mode_stack()


@pytest.mark.filterwarnings("error:attnproc")
def test_inferred_layout_is_reused_after_compiling():
    case = make_unregistered(tiny.build_hunyuan_video())
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    out = case()
    torch.compiler.reset()
    case.model.single_transformer_blocks[0].compile(backend="eager")
    torch.testing.assert_close(case(), out)
    assert attnproc.report(case.model)[case.layer].layout == case.layout
