"""Distinguishes reference tokens from text and audio, so that `references="sparse"` can treat them as target tokens.

The `count_*` functions are values of `Family.count_references`. Each returns the numbers of reference tokens directly
before and directly after the target tokens. The others are values of `Family.find_reference_keys`.
"""

import math

from attnproc.layout import TokenLayout
from attnproc.models.token_spec import Spans, TokenSpec


def count_in_stream(spec: TokenSpec, layout: TokenLayout) -> tuple[int, int]:
    """Return the numbers of reference tokens before and after the target, or (0, 0) if they exceed `layout`.

    Every non-target token of the latent stream counts as a reference.
    """
    suffix_count = max(spec.stream_length - spec.start - _count_target_tokens(spec), 0)
    return (spec.start, suffix_count) if spec.start <= layout.prefix and suffix_count <= layout.suffix else (0, 0)


def count_before_in_stream(spec: TokenSpec, layout: TokenLayout) -> tuple[int, int]:
    """Return (the number of reference tokens before the target, 0).

    After the target comes padding, or the text of a sample with a shorter caption.
    """
    return count_in_stream(spec, layout)[0], 0


def count_packed_before(spec: TokenSpec, layout: TokenLayout) -> tuple[int, int]:
    """Return (the number of reference tokens, 0) for a latent stream that ends with the target.

    `spec.start` does not give that number, because it also includes text.
    """
    return min(max(spec.stream_length - _count_target_tokens(spec), 0), layout.prefix), 0


def count_all_non_target(spec: TokenSpec, layout: TokenLayout) -> tuple[int, int]:
    """Return the numbers of all tokens before and after the target, for a sequence without text or audio."""
    return layout.prefix, layout.suffix


def find_keys_before_text(spec: TokenSpec, layout: TokenLayout, key_layout: TokenLayout) -> Spans:
    """Return the index range of the reference keys, for keys in the order [references, text, target].

    The queries, which `layout` describes, do not include the references.
    """
    return ((0, key_layout.prefix - layout.prefix),)


def find_keys_after_text(spec: TokenSpec, layout: TokenLayout, key_layout: TokenLayout) -> Spans:
    """Return the index range of the reference keys, for keys in the order [text, references, target].

    The queries, which `layout` describes, do not include the references.
    """
    return ((layout.prefix, key_layout.prefix),)


def get_located_spans(spec: TokenSpec, layout: TokenLayout, key_layout: TokenLayout) -> Spans:
    """Return the reference ranges that `Family.locate_target` found."""
    return spec.reference_spans


def _count_target_tokens(spec: TokenSpec) -> int:
    """Return the number of target tokens: the size of `spec.grid`, or `spec.target_length` without a grid."""
    return math.prod(spec.grid) if spec.grid else spec.target_length
