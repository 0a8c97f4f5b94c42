"""Block-causal masks, and calls with more keys than queries."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import attnproc
from attnproc import SparseClusterProcessor, SparseProcessor, SparseSLAProcessor, TokenLayout, masks
from attnproc.backends import padding
from attnproc.models import families
from attnproc.runtime import chunks
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, SpyGenerator

for_rectangular_methods = pytest.mark.parametrize("method", [SparseClusterProcessor, SparseSLAProcessor])


def build_causal_case():
    """Return a block-causal SkyReels case with three chunks of two frames."""
    return zoo.build_skyreels(num_frame_per_block=2)


@for_rectangular_methods
def test_block_causal_output_matches_stock_at_zero_sparsity(method):
    case = build_causal_case()
    stock_output = case()
    attnproc.apply(case.model, method(sparsity=0, precision="full", **ALWAYS_SPARSE))
    torch.testing.assert_close(case(), stock_output, atol=2e-5, rtol=1e-5)
    assert attnproc.report(case.model)[case.layer].sparse_calls == 3


@for_rectangular_methods
def test_later_frames_do_not_affect_earlier_frames_through_summaries(method):
    case = build_causal_case()
    stock_output = case()
    attnproc.apply(case.model, method(sparsity=0.7, **SMALL_BLOCKS, **ALWAYS_SPARSE))
    output, latents = case(), case.inputs["hidden_states"].clone()
    assert not torch.allclose(output, stock_output) and attnproc.report(case.model)[case.layer].density < 0.35
    latents[:, :, 4:] = torch.nan
    assert torch.equal(case(hidden_states=latents)[:, :, :4], output[:, :, :4])


def test_each_chunk_is_planned_with_layout_of_its_unmasked_frames():
    case, spy = build_causal_case(), SpyGenerator(rectangular=True, needs_grid=True)
    attnproc.apply(case.model, SparseProcessor(spy, **ALWAYS_SPARSE), layers=case.layer)
    case()
    two_frames, four_frames, six_frames = (TokenLayout((n, 8, 12)) for n in (2, 4, 6))
    assert [(layout, context.key_layout) for layout, context in spy.calls] == [
        (two_frames, None),
        (two_frames, four_frames),
        (two_frames, six_frames),
    ]
    assert all(context.key_mask is None for _, context in spy.calls)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_mask_is_analyzed_once_per_forward(mode, monkeypatch):
    analysis_calls = []
    for module, name in ((chunks, "find_chunks"), (padding, "_analyze_mask")):
        analyze = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, analyze=analyze: analysis_calls.append(analyze) or analyze(*args)
        )
    case = zoo.build_skyreels(num_frame_per_block=2, num_layers=4)
    attnproc.apply(case.model, SparseSLAProcessor(**ALWAYS_SPARSE))
    with mode():
        case(), case()
    assert len(analysis_calls) == 4 and len(set(analysis_calls)) == 2


def test_find_chunks_allocates_at_most_one_slice(monkeypatch):
    sizes, mask = [], torch.arange(576)[:, None] // 192 >= torch.arange(576) // 192

    class OutputSizeMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            if isinstance(output, torch.Tensor) and output.data_ptr() and not func.is_view:
                sizes.append(output.numel())
            return output

    monkeypatch.setattr(chunks, "_MAX_SLICE_NUMEL", 5000)
    with OutputSizeMode():
        assert len(chunks.find_chunks(mask[None, None], slice(0, 576))) == 3
    assert max(sizes) <= 5000


@given(seed=st.integers(0, 999), chunk_count=st.integers(1, 4), is_additive=st.booleans(), has_holes=st.booleans())
def test_chunks_reconstruct_mask(seed, chunk_count, is_additive, has_holes):
    generator = torch.Generator().manual_seed(seed)
    key_bounds = torch.randint(90, (2, chunk_count, 1), generator=generator).sort(0).values
    unmasked = ((torch.arange(90) >= key_bounds[0]) & (torch.arange(90) <= key_bounds[1])).expand(2, 1, -1, -1)
    if has_holes:
        unmasked = unmasked & (
            (torch.rand(2, 1, chunk_count, 90, generator=generator) < 0.7) | (torch.arange(90) == key_bounds[0])
        )
    unmasked = unmasked.repeat_interleave(torch.randint(64, 99, (chunk_count,), generator=generator), 2)
    unmasked = torch.cat([torch.rand(2, 1, 5, 90, generator=generator) < 0.5, unmasked], 2)
    mask = torch.zeros(unmasked.shape).masked_fill(~unmasked, torch.finfo().min) if is_additive else unmasked
    reconstructed = torch.zeros_like(unmasked)
    for chunk in chunks.find_chunks(mask, slice(5, mask.shape[2])):
        reconstructed[:, :, chunk.queries, chunk.keys] = (
            True if chunk.key_mask is None else chunk.key_mask[:, None, None]
        )
    assert torch.equal(reconstructed[:, :, 5:], unmasked[:, :, 5:])


@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(1, 1, 256, 256, dtype=torch.bool).tril(),
        torch.ones(1, 1, 256, 256),  # A bias.
        torch.full((1, 1, 256, 256), -1e4),  # Softmax ignores a shift of all keys.
        torch.zeros(1, 1, 256, 256).index_fill(3, torch.tensor([3]), -2.0),
        torch.zeros(1, 1, 256, 256).index_fill(3, torch.tensor([3]), torch.nan),
        torch.zeros(1, 1, 256, 256, dtype=torch.bool),
        (torch.arange(256) < torch.tensor([[[100]], [[200]]])).expand(1, 2, 256, 256),  # Heads differ.
    ],
)
def test_find_chunks_rejects_masks_that_are_not_chunked(mask):
    assert chunks.find_chunks(mask, slice(0, 256)) is None


def test_mask_modified_between_layers_is_analyzed_again():
    case = tiny.make_unregistered(build_causal_case())

    def unmask_all(block, args):
        args[4].fill_(True)

    case.model.blocks[1].register_forward_pre_hook(unmask_all)
    stock_output = case()
    attnproc.apply(case.model, SparseSLAProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE))
    for mode in (contextlib.nullcontext, torch.inference_mode):
        with mode():
            torch.testing.assert_close(case(), stock_output, atol=2e-5, rtol=1e-5)


class SubclassedSLA(masks.SLA):
    def plan(self, q, k, v, layout, context=None):
        raise AssertionError("plan was called although the generator does not declare `rectangular`")


@pytest.mark.filterwarnings("ignore:attnproc")
@pytest.mark.parametrize("build_case", [build_causal_case, zoo.build_prx, zoo.build_flux2_cached, zoo.build_omnigen])
@pytest.mark.parametrize("generator", [SpyGenerator(SubclassedSLA()), SubclassedSLA()], ids=["custom", "subclass"])
def test_rectangular_calls_stay_dense_unless_generator_opts_in(build_case, generator):
    case = build_case()
    stock_output = case()
    attnproc.apply(case.model, SparseProcessor(generator, **ALWAYS_SPARSE))
    torch.testing.assert_close(case(), stock_output)
    assert "SLA and Cluster" in attnproc.report(case.model)[case.layer].reason


def test_growing_kv_cache_becomes_sparse_at_min_tokens(monkeypatch):
    case = tiny.make_unregistered(zoo.build_sana_wm_refiner())
    monkeypatch.setitem(families.FAMILIES, type(case.model), families.UNKNOWN_FAMILY)
    attnproc.register_model(type(case.model), grid=lambda model, inputs: (3, 8, 12), extra_keys="past")
    attnproc.apply(case.model, SparseClusterProcessor(**{**ALWAYS_SPARSE, "min_tokens": 400}, **SMALL_BLOCKS))
    for cached_len, is_sparse in ((96, 0), (96, 0), (576, 1)):
        for layer in case.inputs["kv_cache"].layer_caches:
            layer.store_history(*torch.randn(2, 2, cached_len, 32))
        case()
        row = attnproc.report(case.model)[case.layer]
        assert (row.sparse_calls > 0) == is_sparse
    assert row.density < 0.2


def test_chunked_gradients_match_stock():
    case = build_causal_case()
    latents = case.inputs["hidden_states"].requires_grad_()
    (stock_output,) = torch.autograd.grad(case.model(**case.inputs).sample.square().sum(), latents)
    attnproc.apply(case.model, SparseSLAProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE))
    (actual,) = torch.autograd.grad(case.model(**case.inputs).sample.square().sum(), latents)
    torch.testing.assert_close(actual, stock_output, atol=1e-4, rtol=1e-4)
    assert attnproc.report(case.model)[case.layer].sparse_calls == 3


@pytest.mark.gpu
@for_rectangular_methods
@pytest.mark.parametrize("precision", ["full", "auto"])
def test_block_causal_attention_on_gpu(method, precision):
    case = zoo.build_skyreels(num_frame_per_block=2, attention_head_dim=128).to("cuda", torch.bfloat16)
    latents, stock_output = case.inputs["hidden_states"].clone(), case().float()
    with attnproc.apply(case.model, method(sparsity=0, precision=precision, **ALWAYS_SPARSE)):
        assert (case() - stock_output).norm() < 0.03 * stock_output.norm()
    attnproc.apply(case.model, method(sparsity=0.7, precision=precision, **ALWAYS_SPARSE))
    output = case()
    latents[:, :, 4:] *= -3
    assert torch.equal(case(hidden_states=latents)[:, :, :4], output[:, :, :4])
    assert attnproc.report(case.model)[case.layer].sparse_calls >= 3
