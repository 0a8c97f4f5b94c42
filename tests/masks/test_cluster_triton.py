"""Each Triton stage of Cluster against its PyTorch implementation, in the interpreter or on a GPU."""

import json

import pytest
import torch

from attnproc.kernels import cluster
from attnproc.kernels.torch import cluster as torch_stages
from tests.reference import make_qkv, randn

pytest.importorskip("triton")
from attnproc.kernels.triton import cluster as triton_stages
from tests.kernels.triton_compile import compile_launched_kernels, run_without_interpreter
from tests.masks.test_triton import DEVICE, patched_interpreter, pytestmark, to_device  # noqa: F401


def make_inputs(batch_size, seq_len, head_dim, has_key_mask, num_keys):
    """Return q, k, v and a key mask, with GQA, unequal channel scales, a key offset, and NaN in masked keys."""
    q, k, v = make_qkv(batch_size, seq_len, 2, head_dim, kv_seq_len=num_keys, num_kv_heads=1)
    q, k = q * 0.9 ** torch.arange(head_dim).bfloat16() + 0.5, k + 20 * (torch.arange(head_dim) < 4)
    if not has_key_mask:
        return q, k, v, None
    key_mask = torch.arange(num_keys) % torch.arange(3, 3 + batch_size)[:, None] > 0
    return q, *(x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)), key_mask


def compute_group_variance(features, orders):
    """Return the mean variance of the features within each whole group of 32 sorted tokens."""
    x = features.float().gather(-2, orders.long()[..., None].expand_as(features))
    return x[..., : x.shape[-2] // 32 * 32, :].unflatten(-2, (-1, 32)).var(-2).mean()


parametrize_shapes = pytest.mark.parametrize(
    ("batch_size", "seq_len", "head_dim", "has_key_mask", "num_keys"),
    [
        (1, 300, 128, False, 300),
        (2, 141, 40 if DEVICE == "cpu" else 128, True, 141),
        (2, 70, 64, True, 270),
        (1, 270, 64, False, 100),
    ],
)


@parametrize_shapes
def test_embedding_matches_torch(batch_size, seq_len, head_dim, has_key_mask, num_keys):
    q, k, _, key_mask = make_inputs(batch_size, seq_len, head_dim, has_key_mask, num_keys)
    features, center, variance_scales = triton_stages.embed_tokens(*to_device(q, k, key_mask), 1.0, None)[:3]
    expected, expected_center, expected_scales = torch_stages.embed_tokens(q, k, key_mask, 1.0, None)[:3]
    torch.testing.assert_close(center.cpu(), expected_center, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(variance_scales.cpu(), expected_scales, atol=0, rtol=0.02)
    features, expected = (torch.cat(list(pair), 2).cpu().float() for pair in (features, expected))
    assert (features - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("grid", "has_key_mask"), [((3, 9, 20), False), ((1, 18, 17), True)])
def test_positional_features_and_diagonal_logits_match_torch(grid, has_key_mask):
    """The keys, and the queries of the first head, include a sinusoidal encoding of the grid position."""
    coordinates = torch.cartesian_prod(*map(torch.arange, grid))
    q, k, _, key_mask = make_inputs(2, len(coordinates), 64, has_key_mask, len(coordinates))
    angles = (coordinates[:, :, None] * 0.6 ** torch.arange(8)).flatten(1)
    waves = (2 * torch.cat([angles.cos(), angles.sin()], 1)).bfloat16()
    q[:, :, 0, -48:] += waves
    k[:, :, 0, -48:] += waves

    def compute_positional_features(stages, *tensors):
        with_grid, without_grid = (stages.embed_tokens(*tensors, 0.125, x) for x in (grid, None))
        assert without_grid.diagonal_logits is None
        return with_grid.features.cpu().float() - without_grid.features.cpu().float(), with_grid.diagonal_logits.cpu()

    (actual, diagonal_logits), (expected, expected_diagonal) = (
        compute_positional_features(triton_stages, *to_device(q, k, key_mask)),
        compute_positional_features(torch_stages, q, k, key_mask),
    )
    torch.testing.assert_close(diagonal_logits, expected_diagonal, atol=1e-3, rtol=1e-4)
    assert (expected[:, :, 0, :, -2:].amax(2) > 0.4).all() and expected[:, :, 1].abs().max() < 0.1
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("seq_len", [1, 33, 65, 2100, *[20001] * (DEVICE == "cuda")])
def test_sort_returns_permutations_with_the_group_variance_of_torch(seq_len):
    features = (randn(2, 1, seq_len, cluster.NUM_FEATURES) * 0.6 ** torch.arange(cluster.NUM_FEATURES)).half()
    orders = triton_stages.sort_tokens(features.to(DEVICE), False).cpu()
    assert (orders.sort().values == torch.arange(seq_len)).all()
    if seq_len > 1000:
        torch_orders = torch_stages.sort_tokens(features.float(), False)
        assert compute_group_variance(features, orders) < 1.05 * compute_group_variance(features, torch_orders)


@pytest.mark.parametrize("value", [0.0, *[torch.nan] * (DEVICE == "cuda")])  # The interpreter's argmax rejects NaN.
def test_sort_returns_permutations_for_constant_or_nan_features(value):
    orders = triton_stages.sort_tokens(
        torch.full((2, 1, 270, cluster.NUM_FEATURES), value, dtype=torch.float16, device=DEVICE), True
    )
    assert (orders.cpu().sort().values == torch.arange(270)).all()


@parametrize_shapes
def test_group_stats_match_torch(batch_size, seq_len, head_dim, has_key_mask, num_keys):
    q, k, v, key_mask = make_inputs(batch_size, seq_len, head_dim, has_key_mask, num_keys)
    features, *rest, _ = torch_stages.embed_tokens(q, k, key_mask, 1.0, None)
    orders, features = [torch_stages.sort_tokens(x, False) for x in features], [x.half() for x in features]
    diagonal_logits = torch.zeros(1) if has_key_mask else None  # Only sets `has_positions`.
    embedding = cluster.TokenEmbedding(to_device(*features), *to_device(*rest), diagonal_logits)
    stats = triton_stages.compute_group_stats(*to_device(q, k, v, key_mask), -0.3, embedding, to_device(*orders))
    expected_stats = torch_stages.compute_group_stats(
        q, k, v, key_mask, -0.3, cluster.TokenEmbedding(features, *rest, diagonal_logits), orders
    )
    for actual, expected in zip(stats, expected_stats, strict=True):
        actual = actual[..., :head_dim] if actual.ndim == 4 else actual
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("block_size", [(128, 64), (64, 256)])
def test_block_errors_match_torch(block_size):
    logit_bias = torch.tensor([32, 0, 7]).log2().repeat(1, 2, 95)
    logit_bias[0, 1] = -torch.inf  # A head whose keys are all masked.
    variance_product = randn(1, 2, 285).float() ** 2 * logit_bias.isfinite()
    variance_product[0, 0, 9] = torch.nan
    stats = cluster.GroupStats(randn(1, 2, 121, 128) / 4, randn(1, 2, 285, 128, seed=1), logit_bias, variance_product)
    expected = torch_stages.estimate_block_errors(cluster.GroupStats(*(x.float() for x in stats)), block_size, None, ())
    actual = triton_stages.estimate_block_errors(cluster.GroupStats(*to_device(*stats)), block_size, None, ())
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-6, atol=0)


@pytest.mark.parametrize(
    ("block_size", "num_key_groups"), [((128, 64), 35), ((64, 256), 35), ((256, 128), 35), ((128, 64), 72)]
)
def test_diagonal_errors_match_torch(block_size, num_key_groups):
    """With 72 key groups, those of another ring rank follow the 35 that hold the diagonal."""
    key_shape = 1, 2, num_key_groups
    variance_product, diagonal_logits = randn(*key_shape).float() ** 2, randn(1, 2, 1100, seed=2).float() * 4
    diagonal_logits[0, 0, :9], diagonal_logits[0, 1, 5] = -torch.inf, torch.nan
    stats = cluster.GroupStats(
        randn(1, 2, 35, 64) / 4, randn(*key_shape, 64, seed=1), torch.full(key_shape, 5.0), variance_product
    )
    orders, fp32_stats = randn(2, 1, 2, 1100, seed=3).argsort(-1).int(), cluster.GroupStats(*(x.float() for x in stats))
    expected = torch_stages.estimate_block_errors(fp32_stats, block_size, diagonal_logits, orders)
    assert (expected > 2 * torch_stages.estimate_block_errors(fp32_stats, block_size, None, orders)).any()
    actual = triton_stages.estimate_block_errors(
        cluster.GroupStats(*to_device(*stats)), block_size, *to_device(diagonal_logits, orders)
    )
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-6, atol=0)


@pytest.mark.parametrize(("shape", "num_kept"), [((1, 1, 1, 1), 1), ((2, 2, 9, 7), 100), ((2, 3, 61, 102), 1900)])
def test_block_selection_equals_torch(shape, num_kept):
    errors = (3 * randn(*shape)).exp().round()  # With many ties.
    actual = triton_stages.select_blocks(errors.to(DEVICE), num_kept)
    assert torch.equal(actual.cpu(), torch_stages.select_blocks(errors, num_kept))


def launch_all_stages(seq_len, num_keys):
    q, k, v = make_qkv(1, seq_len, 2, 128, kv_seq_len=num_keys)
    key_mask = torch.ones(1, num_keys + 3, dtype=torch.bool)[:, num_keys % 3 :][:, :num_keys]
    embedding = triton_stages.embed_tokens(q, k, key_mask, 1.0, (1, 1, seq_len) if seq_len == num_keys else None)
    features, has_positions = embedding.features, embedding.has_positions
    orders = (
        triton_stages.sort_tokens(features, has_positions)
        if seq_len == num_keys
        else [triton_stages.sort_tokens(x, has_positions) for x in features]
    )
    stats = triton_stages.compute_group_stats(q, k, v, key_mask, 1.0, embedding, orders)
    errors = triton_stages.estimate_block_errors(stats, (128, 64), embedding.diagonal_logits, orders)
    triton_stages.select_blocks(errors, seq_len)


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_kernels_compile_once_for_all_lengths_and_fit_the_smallest_shared_memory():
    short, long, more_keys, more_queries = run_without_interpreter("tests.masks.test_cluster_triton")
    assert short == long and more_keys == more_queries and max((short | more_keys).values()) <= 99 * 1024


if __name__ == "__main__":
    compiled = (
        compile_launched_kernels(86, lambda n=n: launch_all_stages(*n))
        for n in ((300, 300), (9217, 9217), (333, 2049), (1024, 400))
    )
    print(json.dumps([{kernel.hash: kernel.metadata.shared for kernel in kernels} for kernels in compiled]))
