"""Locates the target tokens from the values of an input, for models whose input shapes are not enough.

The `locate_*` functions are values of `Family.locate_target`. Each takes the `TokenSpec` that shapes gave and returns a
refined one. Reading a tensor's values synchronizes with its device.
"""

import math

import torch
from torch import Tensor

from attnproc.models.token_spec import Grid, Spans, TokenSpec


def locate_in_image_ids(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Locate the target in Flux-style [seq_len, axes] ids. Axis 0 is the image index, and the target's is lowest."""
    ids = _get_first_sample(ids)
    start = int(ids[:, 0].argmin())
    return _locate_image_range(spec, ids, start, _count_leading_equal(ids[start:, 0]))


def locate_in_flux_ids(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Like `locate_in_image_ids`, but also for VisualCloze, which indexes images from 1 and puts the target last."""
    ids = _get_first_sample(ids)
    return (locate_in_image_ids if ids[:, 0].min() == 0 else locate_last_image)(spec, ids)


def locate_last_image(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Locate the target as the last image in `ids`, which cover the whole sequence."""
    ids = _get_first_sample(ids)
    target_length = _count_leading_equal(ids[:, 0].flip(0))
    return _locate_image_range(spec, ids, len(ids) - target_length, target_length)


def locate_in_ideogram_ids(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Locate the target in Ideogram 4.6's [batch, seq_len, 3] ids of padding, text, references and target.

    The first axis is 0 for padding, increments with each text token, and is constant within a reference image.
    Samples are right-aligned, so the smallest reference count of the batch includes no sample's text.
    """
    spec = locate_last_image(spec, ids)
    reference_counts = []
    for times in ids[:, : spec.start, 0].cpu():
        values, lengths = times.flip(0).unique_consecutive(return_counts=True)
        reference_counts.append(int((lengths * ((lengths > 1) & (values > 0)).cumprod(0)).sum()))
    return spec._replace(stream_length=spec.target_length + min(reference_counts))


def locate_in_krea_ids(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Locate the target in Krea 2's ids, skipping the leading text ids, which have the target's image index."""
    return locate_in_image_ids(spec, ids[spec.text_length :])


def locate_in_video_coords(spec: TokenSpec, coords: Tensor) -> TokenSpec:
    """Locate the target in LTX's `video_coords`, unless the size arguments already gave the grid."""
    if spec.grid is not None or (result := find_video_grid(coords)) is None:
        return spec
    return spec._replace(grid=result[0], start=result[1])


def locate_last_video(spec: TokenSpec, ids: Tensor) -> TokenSpec:
    """Locate the video that ends MiniMax-H3's sequence, and its reference frames.

    `ids` holds the (time, row, column) of every token. Text and audio tokens have row 0.
    """
    ids = _get_first_sample(ids)
    if (grid := _infer_leading_grid(-ids.flip(0))) is None:
        return spec
    # A frame is a group of tokens with one time, up to its last token outside row 0. Audio may follow at that time.
    index, time_group = torch.arange(len(ids)), ids[:, 0].unique_consecutive(return_inverse=True)[1]
    last_video_index = torch.full_like(index, -1).scatter_reduce(0, time_group, index.where(ids[:, 1] != 0, -1), "amax")
    is_frame_token = index <= last_video_index[time_group]
    is_consistent = int(is_frame_token.sum()) == spec.segment_lengths[1]  # Segment 1 is `hidden_states`.
    return spec._replace(
        grid=grid, reference_spans=_find_true_spans(is_frame_token[: -math.prod(grid)]) if is_consistent else ()
    )


def locate_in_image_slots(spec: TokenSpec, slots: Tensor) -> TokenSpec:
    """Locate the references in Qwen-Image 2.1's `img_mask`, a [batch, text_length] mask.

    Each true element stands for four tokens of an image, and the last image is the target.
    """
    assert spec.grid is not None
    slots = slots[0].cpu().bool()
    return spec._replace(
        reference_spans=_find_true_spans(slots.repeat_interleave(1 + 3 * slots)[: -math.prod(spec.grid)])
    )


def locate_after_vace_references(spec: TokenSpec, control: Tensor, channels: int) -> TokenSpec:
    """Exclude VACE's references: the leading frames whose `control` is zero after its first `channels` channels."""
    has_control = control[:, channels:].any((0, 1, 3, 4)).tolist()
    return _exclude_frames(spec, leading_count=has_control.index(True) if True in has_control else 0)


def locate_before_typed_frames(spec: TokenSpec, types: Tensor) -> TokenSpec:
    """Exclude Kandinsky 6's references: the trailing frames whose entry in `types` is not 0."""
    is_reference = types.any(0).tolist()[::-1]
    return _exclude_frames(spec, trailing_count=is_reference.index(False) if False in is_reference else 0)


def locate_beside_gist(spec: TokenSpec, text_mask: Tensor, *limits: int) -> TokenSpec:
    """Determine on which side of the target Fibo 2 puts its gist, which is a compressed form of the text.

    The gist comes last if its length differs between samples. `limits` are the gist settings from `model.config`.
    """
    from diffusers.models.transformers.transformer_bria_fibo2 import compute_gist_count

    if len(text_mask) == 1:
        return spec
    counts = compute_gist_count(text_mask.sum(1).tolist(), *limits)
    return spec._replace(is_text_flipped=len(set(counts)) > 1)


def find_video_grid(coords: Tensor) -> tuple[Grid, int] | None:
    """Return the video's grid and first token index, or None if its tokens are not in raster order.

    `coords` is LTX's [batch, 3, seq_len] or [batch, 3, seq_len, 2] tensor. Key frames may precede or follow the video.
    """
    coords = coords[0].cpu()
    positions = (coords if coords.ndim == 2 else coords[..., 0]).T
    start = int(positions[:, 0].argmin())
    if (grid := _infer_leading_grid(positions[start:])) is None:
        return None
    if coords.ndim == 3:  # Each video frame starts at the previous one's end time, but an appended key frame does not.
        start_times, end_times = coords[0, start :: grid[1] * grid[2]][: grid[0]].float().T
        grid = (1 + int(torch.isclose(start_times[1:], end_times[:-1]).cumprod(0).sum()), grid[1], grid[2])
    return grid, start


def _get_first_sample(ids: Tensor) -> Tensor:
    """Return the first sample's first three position axes as a [seq_len, 3] tensor on the CPU."""
    return (ids if ids.ndim == 2 else ids[0])[:, :3].cpu()


def _locate_image_range(spec: TokenSpec, ids: Tensor, start: int, target_length: int) -> TokenSpec:
    """Set the target to `target_length` tokens from `start`. It has a grid only if they are in raster order."""
    return spec._replace(
        grid=_infer_leading_grid(ids[start : start + target_length]), start=start, target_length=target_length
    )


def _exclude_frames(spec: TokenSpec, leading_count: int = 0, trailing_count: int = 0) -> TokenSpec:
    """Remove leading and trailing reference frames from the target's grid, unless no frame would remain."""
    assert spec.grid is not None
    frames, rows, columns = spec.grid
    if leading_count + trailing_count >= frames:
        return spec
    grid = (frames - leading_count - trailing_count, rows, columns)
    return spec._replace(grid=grid, start=leading_count * rows * columns, stream_length=frames * rows * columns)


def _infer_leading_grid(positions: Tensor) -> Grid | None:
    """Return the grid of the frames at the start of [seq_len, 3] `positions`, or None if the first is not a raster.

    The grid ends at the first frame that has other rows or columns, or that is not later than the previous frame.
    """
    frame_length = _count_leading_equal(positions[:, 0])
    columns = _count_leading_equal(positions[:frame_length, 1])
    frames = positions[: len(positions) // frame_length * frame_length].unflatten(0, (-1, frame_length))
    frame_positions = torch.cartesian_prod(frames[0, ::columns, 1], frames[0, :columns, 2])
    if not torch.equal(frames[0, :, 1:], frame_positions):
        return None
    is_same_raster = (frames[1:, :, 1:] == frame_positions).all((1, 2)) & (frames[1:, :, 0] == frames[1:, :1, 0]).all(1)
    is_later = frames[1:, 0, 0] > frames[:-1, 0, 0]
    return 1 + int((is_same_raster & is_later).cumprod(0).sum()), frame_length // columns, columns


def _find_true_spans(flags: Tensor) -> Spans:
    """Return the (start, end) range of each sequence of consecutive true values in a 1-D tensor."""
    edges = torch.nn.functional.pad(flags, (1, 1)).diff().nonzero()[:, 0].tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _count_leading_equal(values: Tensor) -> int:
    """Count the leading elements of a 1-D tensor that equal its first element."""
    return int(values.unique_consecutive(return_counts=True)[1][0])
