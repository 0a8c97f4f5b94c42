"""Every denoiser class that diffusers exports, as a tiny model compared with its unmodified output."""

import inspect
import math
import re

import diffusers
import pytest
import torch
import torch.nn.functional as F

import attnproc
from attnproc import (
    DenseProcessor,
    Plan,
    SparseClusterProcessor,
    SparseProcessor,
    SparseSLAProcessor,
    SparseSVGProcessor,
    masks,
)
from attnproc.models import families
from tests.matrix import mark_matrix_values
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, TEXT_LENGTH
from tests.models.zoo import FRAME_LENGTH, IMAGE_LENGTH

NOT_COVERED = {
    "linear self-attention": "SanaTransformer2DModel SanaControlNetModel SanaVideoTransformer3DModel",
    "linear self-attention, and softmax layers that take no processor": "SanaWMTransformer3DModel",
    "no attention that takes a processor": "UNet1DModel T2IAdapter MultiAdapter",
    "uses its own FlexAttention mask": "Kandinsky6SRTransformer3DModel WanAnimate2Transformer3DModel",
    "audio, not images or video": "AceStepTransformer1DModel LongCatAudioDiTTransformer MiniMaxMusic3RVQDepthDecoder "
    "MiniMaxMusic3Transformer1DModel StableAudio3DiTModel StableAudioDiTModel T5FilmDecoder "
    "AudioLDM2UNet2DConditionModel",
    "embeddings or atoms, not images or video": "PriorTransformer RFD4ProteinaTransformer",
    "a part of other models": "Transformer2DModel TransformerTemporalModel DreamLiteTransformer2DModel MotionAdapter "
    "ControlNetXSAdapter",
    "a list of ControlNets, each of which is covered": "MultiControlNetModel FluxMultiControlNetModel "
    "HunyuanDiT2DMultiControlNetModel QwenImageMultiControlNetModel SD3MultiControlNetModel",
}
NON_DENOISER_MODULES = r"\.(autoencoders|condition_embedders|latent_upscaler|modeling_utils|deprecated)\b"
LATENT_INPUTS = ("conditioning_mask", "hidden_states", "sample", "x", "vision_tokens", "controls_latents", "input_ids")
# The cases with each number of reference tokens that are queries and keys, and then of those that are only keys.
REFERENCE_TOKEN_COUNTS = {
    60: "flux_kontext flux2 qwen_image bria chroma bria_fibo longcat ovis flux_controlnet flux_visualcloze bria_fibo_2 "
    "bria_fibo_2_unequal_prompts qwen_image_controlnet joy_image_plus ideogram46",
    40: "ideogram46_padded_references",
    64: "z_image_omni",
    132: "framepack helios",
    FRAME_LENGTH: "ltx_condition kandinsky6 ltx2_key_frame wan_animate qwen_image_layered cosmos3",
    2 * FRAME_LENGTH: "wan_vace_references kandinsky_s2v",
    IMAGE_LENGTH: "flux3 joy_image minimax_h3_image",
}
REFERENCE_KEY_COUNTS = {
    2 * FRAME_LENGTH: "minimax_h3",
    IMAGE_LENGTH: "glm_image_cached qwen_image_21",
    TEXT_LENGTH + IMAGE_LENGTH: "flux2_extract flux2_cached",
}
TEXT_AND_AUDIO = ("encoder_hidden_states", "cap_feats", "audio_hidden_states", "sound_tokens")
COMMON = [build_case for build_case in tiny.CASE_BUILDERS if build_case is not tiny.build_unregistered]
CASES = COMMON + zoo.CASE_BUILDERS
parametrize_all_models = pytest.mark.parametrize("build_case", COMMON + mark_matrix_values(*zoo.CASE_BUILDERS))


def iter_exported_models():
    """Yield diffusers' model classes, selected by name and module so that no pipeline is imported."""
    for name, module in diffusers._class_to_module.items():
        if module == "models" or (re.search("UNet|Transformer", name) and "Pipeline" not in name):
            model_class = getattr(diffusers, name)
            if inspect.isclass(model_class) and issubclass(model_class, diffusers.ModelMixin):
                yield model_class


def test_every_denoiser_is_covered_or_listed_with_a_reason():
    denoisers = {
        cls.__name__: cls for cls in iter_exported_models() if not re.search(NON_DENOISER_MODULES, cls.__module__)
    }
    listed = {name for names in NOT_COVERED.values() for name in names.split()}
    built = set()
    for build_case in CASES:
        try:
            model = build_case().model
        except pytest.skip.Exception:
            continue
        assert families.get_family(model) is not families.UNKNOWN_FAMILY
        built.add(type(model).__name__)
    assert set(denoisers) - listed == built


class LayerSpy:
    """A mask generator that records the last call of one layer."""

    rectangular = True

    def __init__(self, layer, inner=None):
        self.layer, self.inner = layer, inner

    def plan(self, q, k, v, layout, context):
        if self.inner is None:  # An empty mask makes attention return zeros, so tokens do not mix.
            plan = Plan(block_mask=torch.zeros(1, 1, -(-q.shape[1] // 128), -(-k.shape[1] // 128), dtype=torch.bool))
        else:
            plan = self.inner.plan(q, k, v, layout, context)
        if context.layer == self.layer:
            self.q, self.k, self.v, self.layout, self.context, self.last_plan = q, k, v, layout, context, plan
        return plan


def make_non_target_mask(layout, seq_len):
    index = torch.arange(seq_len)
    return (index < layout.prefix) | (index >= seq_len - layout.suffix)


def count_sparse_layers(model):
    return sum(row.sparse_calls > 0 for row in attnproc.report(model).values())


def perturb_input(x):
    if isinstance(x, list):
        return [perturb_input(part) for part in x]
    return x + torch.randn_like(x) if x.is_floating_point() else (x + 1) % 8


@pytest.mark.filterwarnings("error:attnproc")
@parametrize_all_models
def test_model_matches_stock_and_only_target_tokens_are_sparse(build_case):
    case = build_case()
    model, stock = case.model, case()
    with attnproc.apply(model, DenseProcessor()):
        torch.testing.assert_close(case(), stock, atol=1e-6, rtol=1e-6)
    with attnproc.apply(model, SparseClusterProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE)):
        torch.testing.assert_close(case(), stock, atol=2e-5, rtol=1e-5)
        assert count_sparse_layers(model) == case.target_layer_count

    spy = LayerSpy(case.layer, masks.Cluster(0.9, (64, 64)))
    with attnproc.apply(model, SparseProcessor(spy, precision="full", **ALWAYS_SPARSE), layers=case.layer):
        assert 1e-6 < (case() - stock).abs().max() < torch.inf
    assert (spy.layout, spy.context.key_layout) == (case.layout, case.key_layout)
    q, k, v, key_mask, scale = spy.q, spy.k, spy.v, spy.context.key_mask, spy.context.scale
    assert spy.last_plan.density < 0.9
    out = attnproc.sparse_attention(q, k, v, spy.last_plan, key_mask=key_mask, scale=scale, precision="full")
    mask = None if key_mask is None else key_mask[:, None, None]
    exact = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=scale, enable_gqa=True)
    is_non_target = make_non_target_mask(case.layout, q.shape[1])
    torch.testing.assert_close(out[:, is_non_target], exact.transpose(1, 2)[:, is_non_target], atol=2e-5, rtol=1e-5)

    # Independently of `FAMILIES`: every query that counts as a target token must depend on the latent.
    spy = LayerSpy(case.layer)
    latent = next(name for name in LATENT_INPUTS if name in case.inputs)
    with attnproc.apply(model, SparseProcessor(spy, **ALWAYS_SPARSE)):
        case()
        before = spy.q
        case(**{latent: perturb_input(case.inputs[latent])})
    assert (spy.q != before)[0, ~is_non_target].flatten(1).any(1).all()

    if case.layout.grid is not None and case.layout.grid[0] > 1 and (case.key_layout or case.layout).grid:
        with attnproc.apply(model, SparseSVGProcessor(sparsity=0.9, **SMALL_BLOCKS, **ALWAYS_SPARSE)):
            assert 1e-6 < (case() - stock).abs().max() < torch.inf
            assert count_sparse_layers(model) == case.target_layer_count
            assert attnproc.report(model)[case.layer].density < 0.9


def get_reference_count(build_case, table):
    return sum(count for count, names in table.items() if build_case.__name__.removeprefix("build_") in names.split())


@parametrize_all_models
def test_sparse_references_extend_the_target_but_never_include_text(build_case):
    case, query_count = build_case(), get_reference_count(build_case, REFERENCE_TOKEN_COUNTS)
    # Qwen-Image 2.1's references attend to the text in a dense call, so only its first block's do not depend on it.
    layer = case.layer.replace(".1.", ".0.") if build_case is zoo.build_qwen_image_21 else case.layer
    spy, counts = LayerSpy(layer), (query_count, query_count + get_reference_count(build_case, REFERENCE_KEY_COUNTS))
    with attnproc.apply(case.model, SparseProcessor(spy, references="sparse", **ALWAYS_SPARSE)):
        case()
        before, layouts = (spy.q, spy.k), (spy.layout, spy.context.key_layout or spy.layout)
        for tensor, old, new, count in zip(
            before, (case.layout, case.key_layout or case.layout), layouts, counts, strict=True
        ):
            if old.grid is None or not count:
                assert old.prefix + old.suffix - new.prefix - new.suffix == count and (count or old == new)
            else:  # Under a mask, the references also enlarge the chunk of queries that the generator receives.
                assert new.count_target_tokens(tensor.shape[1]) == math.prod(old.grid) + count
        if not any(counts):
            return
        # Where the text is not among the keys, it reaches every token by cross-attention.
        if layouts[1].prefix + layouts[1].suffix:
            case(**{name: perturb_input(case.inputs[name]) for name in TEXT_AND_AUDIO if name in case.inputs})
            for old, new, layout in zip(before, (spy.q, spy.k), layouts, strict=True):
                sparse = ~make_non_target_mask(layout, old.shape[1])
                assert torch.equal(new[:, sparse], old[:, sparse])
            assert not torch.equal(spy.k, before[1])


@pytest.mark.parametrize("processor", [SparseClusterProcessor, SparseSLAProcessor])
@pytest.mark.parametrize(
    "build_case",
    [
        zoo.build_minimax_h3,
        zoo.build_qwen_image_21,
        *mark_matrix_values(zoo.build_flux2_cached, zoo.build_glm_image_cached),
    ],
)
def test_reference_keys_are_reordered_with_their_values_and_mask(build_case, processor):
    case, densities = build_case(), {}
    if build_case is zoo.build_qwen_image_21:
        case.inputs["encoder_hidden_states_mask"] = mask = torch.ones(
            2, TEXT_LENGTH + IMAGE_LENGTH // 4, dtype=torch.bool
        )
        mask[1, -2:] = False
    stock = case()
    with attnproc.apply(case.model, processor(sparsity=0, references="sparse", precision="full", **ALWAYS_SPARSE)):
        torch.testing.assert_close(case(), stock, atol=2e-5, rtol=1e-5)
    for references in ("exact", "sparse"):
        with attnproc.apply(
            case.model, processor(sparsity=0.9, references=references, block_size=(64, 64), **ALWAYS_SPARSE)
        ):
            assert case().isfinite().all()
            densities[references] = attnproc.report(case.model)[case.layer].density
    assert densities["sparse"] < densities["exact"] - 0.05


def test_sparse_references_need_a_method_without_a_grid():
    with pytest.raises(ValueError, match="such as Cluster or SLA"):
        SparseSVGProcessor(references="sparse")
