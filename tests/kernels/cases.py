"""Builders of calls, plans and key masks for kernel tests."""

import torch
from hypothesis import strategies as st

from attnproc.call import Call
from attnproc.plan import BLOCK_SIZES, Plan
from tests.reference import make_qkv


def make_call(q, k, v, **options):
    """Return a `Call` that has the default softmax scale and returns the LSE, unless `options` say otherwise."""
    return Call(q=q, k=k, v=v, **{"scale": q.shape[-1] ** -0.5, "return_lse": True, **options})


def make_random_plan(q, k, block_size=(128, 128), *, density=0.5, ordered=False, shared=False, summary=0, seed=0):
    """Return a plan for q and k that keeps each block with probability `density`.

    With `ordered` it has a random int64 query order and a random int32 key order. With `shared` one mask and one pair
    of orders are broadcast over all samples and heads.
    """
    generator = torch.Generator().manual_seed(seed)
    leading_shape = (1, 1) if shared else (q.shape[0], q.shape[2])
    block_counts = [-(-x.shape[1] // size) for x, size in zip((q, k), block_size, strict=True)]
    mask = torch.rand(*leading_shape, *block_counts, generator=generator) < density
    orders = [torch.rand(*leading_shape, x.shape[1], generator=generator).argsort(-1).to(q.device) for x in (q, k)]
    query_order, key_order = (orders[0], orders[1].int()) if ordered else (None, None)
    return Plan(
        block_mask=mask.to(q.device),
        block_size=block_size,
        query_order=query_order,
        key_order=key_order,
        summary=summary,
    )


def make_random_key_mask(k, seed=0):
    """Return a bool mask [batch, key_len] for k that keeps each key with probability 0.7."""
    return (torch.rand(*k.shape[:2], generator=torch.Generator().manual_seed(seed)) < 0.7).to(k.device)


@st.composite
def call_strategy(draw, *, dims, dtypes, precisions, max_tokens):
    """Draw a dense or sparse call on the CPU, with a head dimension from `dims` and lengths up to `max_tokens`."""
    seed = draw(st.integers(0, 99))
    precision = draw(st.sampled_from(precisions))
    # The 8-bit tolerance is statistical, so it needs more than a few tokens.
    lengths = st.integers(1 if precision == "full" else 48, max_tokens)
    num_heads, num_kv_heads = draw(st.sampled_from([(1, 1), (2, 1), (2, 2)]))
    shape = draw(st.integers(1, 2)), draw(lengths), num_heads, draw(st.sampled_from(dims))
    q, k, v = make_qkv(
        *shape, kv_seq_len=draw(lengths), num_kv_heads=num_kv_heads, seed=seed, dtype=draw(st.sampled_from(dtypes))
    )
    plan = None
    if draw(st.integers(0, 3)):
        block_size = draw(st.sampled_from(BLOCK_SIZES)), draw(st.sampled_from(BLOCK_SIZES))
        summary = draw(st.sampled_from([0, 0, 16, 32, block_size[1]]))
        ordered, shared = draw(st.booleans()), draw(st.booleans())
        plan = make_random_plan(q, k, block_size, ordered=ordered, shared=shared, summary=summary, seed=seed)
    key_mask = make_random_key_mask(k, seed) if draw(st.booleans()) else None
    return make_call(q, k, v, plan=plan, key_mask=key_mask, precision=precision, return_lse=draw(st.booleans()))
