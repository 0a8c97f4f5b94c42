"""Reads the grid of the target tokens, or a whole `TokenSpec`, from the shapes of a model's inputs.

The `read_*` functions are values of `Family.grid`. torch.compile may trace them, so they read no tensor values.
"""

import math
from typing import Any

from torch import Tensor

from attnproc.models.token_spec import Grid, Inputs, TokenSpec


def _patchify_size(model: Any, frames: int, height: int, width: int) -> Grid:
    """Convert a latent's size to a token grid, using the patch size in `model.config`."""
    patch = model.config.patch_size
    if isinstance(patch, int):
        patch = (getattr(model.config, "patch_size_t", None) or 1, patch, patch)
    return frames // (patch[0] if len(patch) == 3 else 1), height // patch[-2], width // patch[-1]


def _count_tokens(grid: Grid) -> int:
    """Return the number of tokens in a `grid` of (frames, rows, columns)."""
    return grid[0] * grid[1] * grid[2]


def read_no_grid(model: Any, inputs: Inputs) -> None:
    """Return None, for a model whose input shapes do not give the grid."""


def read_no_target(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec under which no attention call is over the target tokens."""
    return TokenSpec(key_length=-1)


def read_stream_length(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec with only the latent stream's length, which counts the target and its references together."""
    return TokenSpec(stream_length=inputs["hidden_states"].shape[1])


def read_video_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the grid from `hidden_states` of shape [batch, channels, frames, height, width]."""
    _, _, frames, height, width = inputs["hidden_states"].shape
    return _patchify_size(model, frames, height, width)


def read_frames_first_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the grid from `hidden_states` of shape [batch, frames, channels, height, width]."""
    _, frames, _, height, width = inputs["hidden_states"].shape
    return _patchify_size(model, frames, height, width)


def read_channels_last_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the grid from `hidden_states` of shape [batch, frames, height, width, channels]."""
    _, frames, height, width, _ = inputs["hidden_states"].shape
    return _patchify_size(model, frames, height, width)


def read_image_grid(model: Any, inputs: Inputs) -> Grid:
    """Read a one-frame grid from `hidden_states`, for an image model or a video model that attends frame by frame."""
    return _patchify_size(model, 1, *inputs["hidden_states"].shape[-2:])


def read_image_or_video_grid(model: Any, inputs: Inputs) -> Grid:
    """Read a video grid if `hidden_states` has five axes, and otherwise an image grid."""
    return read_video_grid(model, inputs) if inputs["hidden_states"].ndim == 5 else read_image_grid(model, inputs)


def read_unet_grid(model: Any, inputs: Inputs) -> Grid:
    """Return the grid of the highest resolution level, which has one token for each pixel of `sample`."""
    height, width = inputs["sample"].shape[-2:]
    return 1, height, width


def read_uvit_grid(model: Any, inputs: Inputs) -> Grid:
    """Read aMUSEd's grid from `input_ids`, halved if the model downsamples."""
    _, height, width = inputs["input_ids"].shape
    return (1, height // 2, width // 2) if model.config.downsample else (1, height, width)


def read_sd3_controlnet_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the grid from `controlnet_cond`, because `hidden_states` may already be a token sequence."""
    return _patchify_size(model, 1, *inputs["controlnet_cond"].shape[-2:])


def read_cosmos_controlnet_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the grid from `controls_latents` of shape [batch, channels, frames, height, width]."""
    return _patchify_size(model, *inputs["controls_latents"].shape[2:])


def read_wan_animate_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose target is every frame but the first, which is the reference."""
    frames, rows, columns = read_video_grid(model, inputs)
    return TokenSpec((frames - 1, rows, columns), start=rows * columns) if frames > 1 else TokenSpec(key_length=-1)


def read_framepack_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose target follows the earlier frames, which are patchified at strides of 1, 2 and 4."""
    start = 0
    for name, stride in (("latents_clean", 1), ("latents_history_2x", 2), ("latents_history_4x", 4)):
        if inputs.get(name) is not None and inputs.get(f"indices_{name}") is not None:
            _, _, frames, height, width = inputs[name].shape
            start += -(-frames // stride) * -(-height // (2 * stride)) * -(-width // (2 * stride))
    return TokenSpec(read_video_grid(model, inputs), start=start)


def read_ltx_grid(model: Any, inputs: Inputs) -> Grid | None:
    """Read the grid from the size arguments, unless `video_coords` is given: the sizes may then be placeholders."""
    return read_ltx2_grid(model, inputs) if inputs.get("video_coords") is None else None


def read_ltx2_grid(model: Any, inputs: Inputs) -> Grid | None:
    """Read the grid from the size arguments, which exclude the key frames and references that follow the video."""
    return None if inputs.get("num_frames") is None else (inputs["num_frames"], inputs["height"], inputs["width"])


def read_cosmos3_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose target is the last clip with noisy frames. Each layer's other call is over the text."""
    shapes, noisy_indices = inputs["vision_token_shapes"], inputs["vision_noisy_frame_indexes"]
    target_index = max([0] + [i for i, frames in enumerate(noisy_indices) if len(frames)])
    return TokenSpec(
        shapes[target_index],
        start=sum([_count_tokens(x) for x in shapes[:target_index]]),
        key_length=inputs["sequence_length"],
    )


def read_flux_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Identify the target's call by its key count while Flux 2 fills its cache, because references attend apart."""
    if inputs.get("kv_cache_mode") != "extract":
        return TokenSpec()
    return TokenSpec(key_length=inputs["encoder_hidden_states"].shape[1] + inputs["hidden_states"].shape[1])


def read_flux3_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose latent stream is `hidden_states` followed by `image_cond_hidden_states`."""
    target_length, references = inputs["hidden_states"].shape[1], inputs.get("image_cond_hidden_states")
    return TokenSpec(
        target_length=target_length, stream_length=target_length + (0 if references is None else references.shape[1])
    )


def read_qwen_image_grid(model: Any, inputs: Inputs) -> Grid:
    """Read the first sample's grid from `img_shapes`. Qwen-Image-Layered's output layers count as frames."""
    shapes = inputs["img_shapes"]
    shapes = shapes if isinstance(shapes[0], int) else shapes[0]  # The first sample has one shape per image.
    frames, rows, columns = shapes if isinstance(shapes[0], int) else shapes[0]
    if getattr(model.config, "use_layer3d_rope", False) and not isinstance(shapes[0], int):
        frames *= max(len(shapes) - 1, 1)  # All images but the last are output layers.
    return frames, rows, columns


def read_qwen_image_21_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Identify the target's call by its key count, because text and references attend in separate calls.

    Each image element of `img_mask` stands for four tokens.
    """
    key_length = inputs["img_mask"].shape[1] + inputs["hidden_states"].shape[1] // 4 * 3
    return TokenSpec(inputs["img_shapes"][0][-1], key_length=key_length)


def read_glm_image_spec(model: Any, inputs: Inputs) -> Grid | TokenSpec:
    """Read the image grid, except in a forward that writes the cache: that one runs on a reference image."""
    caches = inputs.get("kv_caches")
    return (
        read_no_target(model, inputs)
        if caches is not None and caches[0].mode == "write"
        else read_image_grid(model, inputs)
    )


def read_hidream_spec(model: Any, inputs: Inputs) -> Grid | TokenSpec:
    """Read the image grid, or only the token count if `hidden_states` is already a token sequence."""
    latents = inputs["hidden_states"]
    return read_image_grid(model, inputs) if latents.ndim == 4 else TokenSpec(target_length=latents.shape[1])


def read_joy_image_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose target is the last of the stacked images, which the model moves to the front."""
    latents = inputs["hidden_states"]
    grid = _patchify_size(model, *latents.shape[-3:])
    return TokenSpec(grid, stream_length=_count_tokens(grid) * (latents.shape[1] if latents.ndim == 6 else 1))


def read_joy_image_plus_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Read the target from `shape_list`. A batch of mixed sizes has no grid, and uses the smallest token count."""
    grids = [tuple(shapes[0]) for shapes in inputs["shape_list"]]
    has_one_grid = all(grid == grids[0] for grid in grids)
    target_length, stream_length = min([_count_tokens(grid) for grid in grids]), inputs["hidden_states"].shape[1]
    return TokenSpec(grids[0] if has_one_grid else None, target_length=target_length, stream_length=stream_length)


def read_bria_fibo_2_spec(model: Any, inputs: Inputs) -> TokenSpec:
    """Return a spec whose latent stream is the image followed by its `context_latents`."""
    grid = read_image_grid(model, inputs)
    reference_lengths = [
        _count_tokens(_patchify_size(model, 1, *x.shape[-2:])) for x in inputs.get("context_latents") or []
    ]
    return TokenSpec(grid, stream_length=_count_tokens(grid) + sum(reference_lengths))


def read_lumina2_spec(model: Any, inputs: Inputs) -> Grid | TokenSpec:
    """Read the grid for a batch of one. A larger batch has none, because each image follows its unpadded text."""
    grid = read_image_grid(model, inputs)
    return grid if inputs["hidden_states"].shape[0] == 1 else TokenSpec(target_length=_count_tokens(grid))


def read_z_image_spec(model: Any, inputs: Inputs) -> Grid | TokenSpec | None:
    """Read the grid from the list of samples `x`, or return None if their sizes differ."""
    samples, patch, frame_patch = inputs["x"], inputs.get("patch_size", 2), inputs.get("f_patch_size", 1)
    is_omni = not isinstance(samples[0], Tensor)
    grids = [
        [
            (1, 1, 1) if x is None else (x.shape[1] // frame_patch, x.shape[2] // patch, x.shape[3] // patch)
            for x in images
        ]
        for images in (samples if is_omni else [[x] for x in samples])
    ]
    if any(x != grids[0] for x in grids):
        return None
    return _read_z_image_omni_spec(grids[0], inputs) if is_omni else grids[0][0]


def _read_z_image_omni_spec(grids: list[Grid], inputs: Inputs) -> TokenSpec:
    """Return the spec of a sequence of captions, references, the target and the references' SigLIP features.

    Each of those is padded to a multiple of 32 tokens, separately for each sample.
    """

    def sum_padded(lengths: list[int]) -> int:
        """Sum the lengths after rounding each up to a multiple of 32."""
        return sum([-(-n // 32) * 32 for n in lengths])

    caption_lengths = [sum_padded([len(x) for x in sample]) for sample in inputs["cap_feats"]]
    feature_lengths = [
        sum_padded([1 if x is None else math.prod(x.shape[:2]) for x in sample or []])
        for sample in inputs["siglip_feats"]
    ]
    image_lengths, caption_spread = [_count_tokens(grid) for grid in grids], max(caption_lengths) - min(caption_lengths)
    trailing_length = max([a + b for a, b in zip(caption_lengths, feature_lengths, strict=True)]) - max(caption_lengths)
    return TokenSpec(
        None if caption_spread else grids[-1],
        start=sum_padded(image_lengths[:-1]),
        stream_length=sum_padded(image_lengths),
        target_length=max(image_lengths[-1] - caption_spread, 0),
        is_text_flipped=True,
        trailing_length=trailing_length,
    )
