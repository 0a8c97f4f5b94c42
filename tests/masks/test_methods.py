"""Each method against upstream's outputs, and against a naive implementation of its definition."""

import itertools
import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnproc import PlanContext, TokenLayout
from attnproc.masks import SLA, SVG, Neighborhood, Radial, RainFusion, svg
from attnproc.masks.blocks import kept_count
from tests.reference import make_qkv

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())  # golden.md gives its source.


def make_plan(generator, grid, prefix=0, suffix=0):
    tensors = make_qkv(1, prefix + math.prod(grid) + suffix, 1, 8)
    return generator.plan(*tensors, TokenLayout(grid, prefix, suffix))


def assert_golden_mask(generator, case):
    mask = make_plan(generator, (case["num_frames"], 1, case["seq_len"] // case["num_frames"])).block_mask
    assert mask.tolist() == [[[list(map(int, row)) for row in case["mask"]]]]


@pytest.mark.parametrize("case", GOLDEN["neighbourhood"])
def test_neighborhood_matches_upstream(case):
    assert_golden_mask(Neighborhood(case["coefficients"], case["min_width"], (case["block_size"],) * 2), case)


@pytest.mark.parametrize("case", GOLDEN["svg_band"])
def test_svg_band_matches_upstream(case):
    assert_golden_mask(SVG(case["sparsity"], (case["block_size"],) * 2), case)


@pytest.mark.parametrize("case", GOLDEN["rainfusion_permutation"])
def test_rainfusion_order_matches_upstream(case):
    plan = make_plan(RainFusion(), (case["t"], case["h"], case["w"]), prefix=case["text_len"])
    assert plan.query_order.tolist() == plan.key_order.tolist() == [[case["source_index"]]]


@given(
    num_frames=st.integers(2, 7),
    frame_size=st.integers(1, 400) | st.sampled_from([64, 96, 128, 320]),
    coefficients=st.lists(st.sampled_from([0, 0.056, 0.25, 0.3, 0.5, 1.0, 2.0]), max_size=9),
    min_width=st.sampled_from([0, 0.5, 1.0, 2.0]),
)
def test_neighborhood_matches_its_definition(num_frames, frame_size, coefficients, min_width):
    blocks_per_frame, minimum = Fraction(frame_size, 64), Fraction(str(min_width))
    blocks = range(-(-num_frames * frame_size // 64))
    widths = [max(minimum, Fraction(str(c)) * blocks_per_frame) for c in coefficients] + [minimum] * num_frames

    def is_in_window(i, j):
        return any(
            (i // blocks_per_frame + d) * blocks_per_frame <= j <= (i // blocks_per_frame + d + 1) * blocks_per_frame
            and abs(j - i - d * blocks_per_frame) <= widths[d]
            for d in range(num_frames)
        )

    expected = [[j <= blocks_per_frame or is_in_window(i, j) or is_in_window(j, i) for j in blocks] for i in blocks]
    mask = make_plan(Neighborhood(coefficients, min_width, (64, 64)), (num_frames, 1, frame_size)).block_mask
    assert mask[0, 0].bool().tolist() == expected


def build_radial_mask_from_tokens(num_frames, frame_size, block_size, decay, variant):
    """Return Radial's block mask, computed from the token-level mask of each pair of frames."""
    num_blocks, positions = -(-num_frames * frame_size // block_size), torch.arange(frame_size)
    mask = torch.eye(num_blocks, dtype=torch.bool)
    for query_frame, key_frame in itertools.product(range(num_frames), repeat=2):
        distance = abs(query_frame - key_frame)
        base_width = Fraction(2) ** (frame_size.bit_length() - distance.bit_length())
        adjacent_window = frame_size // 2 if variant == "wan" else frame_size
        window = {0: frame_size, 1: adjacent_window}.get(distance, max(decay * base_width, block_size))
        is_frame_kept = base_width >= 128 or distance % (128 / base_width) == 0
        allowed = ((positions[:, None] - positions).abs() <= window) & is_frame_kept
        allowed |= variant == "wan" and key_frame == 0
        query_blocks, key_blocks = ((x * frame_size + positions) // block_size for x in (query_frame, key_frame))
        query_counts = torch.zeros(num_blocks, frame_size).index_add_(0, query_blocks, allowed.float())
        num_attended, num_well_attended = (
            torch.zeros(num_blocks, num_blocks).index_add_(1, key_blocks, (query_counts > threshold).float())
            for threshold in (0, block_size / 3)
        )
        mask |= 10 * num_well_attended > 6 * num_attended
    mask[num_frames * frame_size // block_size :] = mask[:, num_frames * frame_size // block_size :] = True
    return mask


@pytest.mark.parametrize("variant", ["wan", "hunyuan"])
@pytest.mark.parametrize(
    ("num_frames", "frame_size", "block_size", "decay"),
    [
        (9, 100, 128, 0.2),
        (12, 40, 64, 0.5),
        (6, 512, 128, 0.2),
        (10, 390, 64, 0.2),
        (5, 700, 64, 0.5),
        (9, 300, 256, 1),
    ],
)
def test_radial_matches_its_definition(num_frames, frame_size, block_size, decay, variant):
    mask = make_plan(Radial(decay, (block_size, block_size), variant), (num_frames, 1, frame_size)).block_mask
    expected = build_radial_mask_from_tokens(num_frames, frame_size, block_size, decay, variant)
    assert torch.equal(mask[0, 0].bool(), expected)


def compute_exact_scores(q, k, block_size):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    q, k = (
        torch.stack([b.mean(1) for b in x.double().split(n, 1)], 2) for x, n in zip((q, k), block_size, strict=True)
    )
    return q @ k.mT


@pytest.mark.parametrize("scale", [None, -0.2])
@pytest.mark.parametrize(("block_size", "num_kept"), [((128, 128), 2), ((256, 64), 3), ((64, 256), 1)])
def test_sla_keeps_exactly_the_top_k_blocks(block_size, num_kept, scale):
    q, k, v = make_qkv(2, 1200, 4, 16, num_kv_heads=2)
    scores = compute_exact_scores(q, k, block_size) * (scale or 1)
    plan = SLA(0.8, block_size).plan(q, k, v, TokenLayout(), PlanContext(scale=scale))
    assert plan.query_order is None and plan.key_order is None
    assert torch.equal(plan.block_mask.bool(), scores >= scores.topk(num_kept).values[..., -1:])


@pytest.mark.parametrize(("key_block", "num_kept"), [(128, 4), (256, 2)])
def test_rainfusion_adds_first_frame_and_text_to_the_top_k_blocks(key_block, num_kept):
    q, k, v = make_qkv(2, 1300, 4, 16, num_kv_heads=2)
    plan = RainFusion(0.7, (128, key_block)).plan(q, k, v, TokenLayout((6, 10, 20), prefix=100))
    order = plan.query_order[0, 0].long()
    assert order[1200:].tolist() == list(range(100))
    scores = compute_exact_scores(q[:, order], k[:, order], (128, key_block))
    expected = scores >= scores.topk(num_kept).values[..., -1:]
    expected[:, :, :2] = expected[:, :, 9:] = True
    expected[..., : -(-200 // key_block)] = expected[..., 1200 // key_block :] = True
    assert torch.equal(plan.block_mask.bool(), expected)


def test_rainfusion_keeps_all_ties_and_sla_keeps_exactly_k():
    x, layout = torch.zeros(1, 1280, 1, 8), TokenLayout((5, 16, 16))
    assert RainFusion(0.8).plan(x, x, x, layout).density == 1
    assert SLA(0.8).plan(x, x, x, layout).density == 0.2


def test_kept_count_ignores_floating_point_error():
    assert kept_count(0.8, 10) == 2
    assert kept_count(0.7, 10, round_up=True) == 3
    assert kept_count(1, 10) == kept_count(1, 10, round_up=True) == 1


def test_svg_radius_rounds_halves_to_even():
    # 10 * (1 - 0.7) / 2 is 1.5 and 10 * (1 - 0.5) / 2 is 2.5: both give 2.
    for sparsity in (0.7, 0.5):
        assert make_plan(SVG(sparsity), (10, 8, 16)).block_mask[0, 0, -1].tolist() == [1, 1, 0, 0, 0, 0, 0, 1, 1, 1]


def test_svg_errors_match_their_definition():
    num_frames, frame_size, prefix, suffix = 8, 150, 5, 9
    layout, num_targets = TokenLayout((num_frames, 10, 15), prefix, suffix), num_frames * frame_size
    q, k, v = make_qkv(2, prefix + num_targets + suffix, 4, 16, num_kv_heads=2)
    key_mask = torch.arange(q.shape[1]) % torch.tensor([[7], [3]]) != 0
    query_indices = torch.tensor([0, 149, 700, 1199]) + prefix
    errors = svg.compute_candidate_errors(q, k, v, query_indices, svg.build_profile_blocks(layout), 2, key_mask, 0.3)

    k, v = (x.double().repeat_interleave(2, 2).transpose(1, 2) for x in (k, v))
    logits = (q[:, query_indices].double().transpose(1, 2) @ k.mT * 0.3).masked_fill(
        ~key_mask[:, None, None], -torch.inf
    )
    tokens = torch.arange(q.shape[1]) - prefix
    for candidate, positions in enumerate((tokens, tokens % frame_size * num_frames + tokens // frame_size)):
        allowed = (
            (tokens < 0)
            | (tokens >= num_targets)
            | (positions < frame_size)
            | ((positions[query_indices, None] // 128 - positions // 128).abs() < 2)
        )
        difference = (logits.masked_fill(~allowed, -torch.inf).softmax(-1) - logits.softmax(-1)) @ v
        torch.testing.assert_close(errors[..., candidate].double(), difference.square().sum((2, 3)), rtol=1e-4, atol=0)


def test_svg_classifies_heads_as_spatial_or_temporal_per_sample():
    num_frames, frame_size = 12, 128
    tokens = torch.arange(num_frames * frame_size)
    same_frame, same_position = 12 * torch.eye(128)[tokens // frame_size], 12 * torch.eye(128)[tokens % frame_size]
    x = torch.stack([torch.stack([same_frame, same_position], 1), torch.stack([same_position, same_frame], 1)])
    v = make_qkv(2, len(tokens), 2, 128, dtype=torch.float32)[2]
    plan = SVG().plan(x, x, v, TokenLayout((num_frames, 8, 16)))
    position_major = (tokens % frame_size * num_frames + tokens // frame_size).argsort().tolist()
    assert (
        plan.query_order.tolist()
        == plan.key_order.tolist()
        == [[tokens.tolist(), position_major], [position_major, tokens.tolist()]]
    )


def test_svg_uses_spatial_order_on_a_tie():
    x = torch.zeros(1, 1024, 1, 8)
    assert SVG().plan(x, x, x, TokenLayout((8, 8, 16))).query_order.tolist() == [[list(range(1024))]]


def test_svg_order_of_a_head_is_independent_of_other_heads():
    tensors, layout = make_qkv(1, 1536, 8, 16), TokenLayout((12, 8, 16))
    expected = SVG().plan(*tensors, layout).query_order
    assert len(expected[0].unique(dim=0)) == 2
    shards = [SVG().plan(*(x[:, :, h : h + 2] for x in tensors), layout).query_order for h in range(0, 8, 2)]
    assert torch.equal(torch.cat(shards, 1), expected)
