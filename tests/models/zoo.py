"""A tiny model of every denoiser class that tiny.py lacks, with its inputs and its expected token layouts."""

import inspect
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import arange, ones, randn, zeros

from attnproc import TokenLayout
from tests.models import tiny
from tests.models.tiny import (
    COLUMNS,
    IMAGE_GRID,
    ROWS,
    TEXT_LENGTH,
    VIDEO_GRID,
    ModelCase,
    make_inputs,
    make_padding_mask,
    make_position_ids,
    make_video_latents,
)

IMAGE_LENGTH, FRAME_LENGTH = IMAGE_GRID[1] * IMAGE_GRID[2], ROWS * COLUMNS
ROPE = (4, 6, 6)
SIZES = {
    2: "num_attention_heads num_heads n_heads n_kv_heads num_layers num_hidden_layers n_layers depth patch_size "
    "num_visual_blocks n_controlnet_blocks",
    1: "num_single_layers num_refiner_layers n_refiner_layers num_key_value_heads num_kv_heads layers_per_block "
    "num_text_blocks num_audio_blocks",
    4: "in_channels out_channels in_visual_dim out_visual_dim audio_in_channels norm_num_groups adaln_lora_dim",
    8: "text_dim text_embed_dim joint_attention_dim caption_channels pooled_projection_dim cap_feat_dim freq_dim "
    "in_text_dim in_text_dim2 time_dim time_embed_dim condition_dim text_in_dim context_in_dim multiple_of",
    16: "attention_head_dim head_dim ffn_dim ff_dim ffn_hidden_size intermediate_size",
    32: "hidden_size dim model_dim cross_attention_dim caption_projection_dim rope_max_seq_len",
    ROPE: "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim rope_dim_list",
}
"""Maps each value to the names of the constructor arguments that receive it."""


def build_tiny_model(name, **config):
    """Build the diffusers class `name` with the small sizes of `SIZES`, overridden by `config`."""
    if not hasattr(diffusers, name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in parameters}
    if "patch_size" in parameters and parameters["patch_size"].default is not None:
        del sizes["patch_size"]
    model = tiny.build_model(name, **{**sizes, **config})
    for weight in model.parameters():  # Some are zero, which would hide attention, and some are uninitialized.
        if not weight.any() or not weight.abs().max() < 100:
            torch.nn.init.normal_(weight, std=0.2)
    return model


def make_image_latents(grid=IMAGE_GRID, patch=2):
    return make_video_latents(grid, patch)[:, :, 0]


def make_tokens(count):
    return randn(2, count, 4)


def make_image_ids(grid, number=0):
    return make_position_ids(grid) + torch.tensor([number, 0, 0])


def make_pooled_inputs():
    return dict(pooled_projections=randn(2, 8))


def take_first_sample(inputs):
    return {name: x[:1] for name, x in inputs.items()}


# Video


def build_allegro():
    inputs = dict(
        make_inputs(make_video_latents()), attention_mask=ones(2, 6, 16, 24), encoder_attention_mask=make_padding_mask()
    )
    return ModelCase(
        build_tiny_model("AllegroTransformer3DModel"), inputs, TokenLayout(VIDEO_GRID), "transformer_blocks.1.attn1"
    )


def build_anyflow():
    inputs = dict(make_inputs(make_video_latents().transpose(1, 2)), timestep=ones(2, 6), r_timestep=zeros(2, 6))
    return ModelCase(build_tiny_model("AnyFlowTransformer3DModel"), inputs, TokenLayout(VIDEO_GRID), "blocks.1.attn1")


def build_anyflow_far():
    """Three frames over a cache of three. The processor pads queries and keys with 96 zeros."""
    cache = {
        i: dict(full_cache=randn(2, 2, 2, 9 * FRAME_LENGTH, 16), compressed_cache=zeros(2, 2, 2, 1, 16)) for i in (0, 1)
    }
    inputs = dict(
        make_inputs(make_video_latents((3, ROWS, COLUMNS)).transpose(1, 2)), timestep=ones(2, 3), r_timestep=zeros(2, 3)
    )
    inputs.update(chunk_partition=[3, 3], kv_cache=cache, kv_cache_flag=dict(num_cached_chunks=1, is_cache_step=False))
    layout, keys = TokenLayout((3, ROWS, COLUMNS), suffix=96), TokenLayout(suffix=96)
    return ModelCase(
        build_tiny_model("AnyFlowFARTransformer3DModel"), inputs, layout, "blocks.1.attn1", key_layout=keys
    )


def build_chronoedit():
    return ModelCase(
        build_tiny_model("ChronoEditTransformer3DModel"),
        make_inputs(make_video_latents()),
        TokenLayout(VIDEO_GRID),
        "blocks.1.attn1",
    )


def build_consisid():
    model = build_tiny_model("ConsisIDTransformer3DModel", use_rotary_positional_embeddings=True)
    return ModelCase(
        model,
        make_inputs(make_video_latents().transpose(1, 2)),
        TokenLayout(VIDEO_GRID, TEXT_LENGTH),
        "transformer_blocks.1.attn1",
    )


def build_cosmos3():
    """A control clip, the video and sound, after text that attends in a separate call."""
    config = dict(latent_channel=4, patch_latent_dim=16, vocab_size=8, sound_gen=True, sound_dim=4, dtype="float32")
    model = build_tiny_model("Cosmos3OmniTransformer", **config)
    shapes = [(1, ROWS, COLUMNS), VIDEO_GRID]
    end = TEXT_LENGTH + 7 * FRAME_LENGTH
    inputs = dict(
        input_ids=arange(TEXT_LENGTH),
        text_indexes=arange(TEXT_LENGTH),
        position_ids=arange(end + 9).expand(3, -1),
        und_len=TEXT_LENGTH,
        sequence_length=end + 9,
        vision_tokens=[make_video_latents(x)[:1] for x in shapes],
        vision_token_shapes=shapes,
        vision_sequence_indexes=arange(TEXT_LENGTH, end),
        vision_mse_loss_indexes=arange(TEXT_LENGTH + FRAME_LENGTH, end),
        vision_timesteps=ones(6 * FRAME_LENGTH),
        vision_noisy_frame_indexes=[arange(0), arange(6)],
        sound_tokens=[randn(4, 9)],
        sound_token_shapes=[(9, 1, 1)],
        sound_sequence_indexes=arange(end, end + 9),
        sound_mse_loss_indexes=arange(end, end + 9),
        sound_timesteps=ones(9),
        sound_noisy_frame_indexes=[arange(9)],
    )
    layout, keys = TokenLayout(VIDEO_GRID, FRAME_LENGTH, 9), TokenLayout(VIDEO_GRID, TEXT_LENGTH + FRAME_LENGTH, 9)
    return ModelCase(model, inputs, layout, "layers.1.self_attn", key_layout=keys)


def build_cosmos_controlnet():
    model = build_tiny_model(
        "CosmosControlNetModel", in_channels=6, latent_channels=6, model_channels=32, max_size=(8, 32, 32)
    )
    # Without torchvision the module lacks `transforms`, which only resizes a mask that has the right size here.
    resize = SimpleNamespace(resize=lambda x, *args, **kwargs: x, NEAREST=None)
    vars(inspect.getmodule(model)).setdefault(
        "transforms", SimpleNamespace(functional=resize, InterpolationMode=resize)
    )
    inputs = dict(
        make_inputs(None),
        controls_latents=make_video_latents(),
        latents=make_video_latents(),
        condition_mask=make_video_latents()[:, :1],
    )
    del inputs["hidden_states"]
    return ModelCase(
        model, dict(inputs, padding_mask=zeros(1, 1, 16, 24)), TokenLayout(VIDEO_GRID), "control_blocks.1.attn1"
    )


def build_easyanimate():
    model = build_tiny_model("EasyAnimateTransformer3DModel", mmdit_layers=1, text_embed_dim_t5=8)
    inputs = dict(make_inputs(make_video_latents()), encoder_hidden_states_t5=randn(2, 5, 8))
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, TEXT_LENGTH + 5), "transformer_blocks.1.attn1")


def make_history_inputs(*names):
    """Earlier frames at three strides, which are 96 + 24 + 12 tokens."""
    inputs = {}
    for name, frames in zip(names, (1, 2, 5), strict=True):
        inputs |= {name: make_video_latents((frames, ROWS, COLUMNS)), f"indices_{name}": arange(frames).expand(2, -1)}
    return inputs


def build_framepack():
    config = dict(num_layers=1, guidance_embeds=False, has_image_proj=True, image_proj_dim=8, has_clean_x_embedder=True)
    inputs = make_history_inputs("latents_clean", "latents_history_2x", "latents_history_4x")
    inputs = {name: x[0] if name.startswith("indices") else x for name, x in inputs.items()}
    inputs.update(
        make_inputs(make_video_latents()),
        **make_pooled_inputs(),
        encoder_attention_mask=make_padding_mask(),
        image_embeds=randn(2, 5, 8),
    )
    model = build_tiny_model("HunyuanVideoFramepackTransformer3DModel", **config)
    layout = TokenLayout(VIDEO_GRID, 132, 5 + TEXT_LENGTH)
    return ModelCase(model, dict(inputs, indices_latents=arange(6)), layout, "single_transformer_blocks.0.attn")


def build_helios():
    inputs = make_inputs(make_video_latents()) | make_history_inputs(
        "latents_history_short", "latents_history_mid", "latents_history_long"
    )
    return ModelCase(
        build_tiny_model("HeliosTransformer3DModel"), inputs, TokenLayout(VIDEO_GRID, 132), "blocks.1.attn1"
    )


def make_channels_last_latents(grid=VIDEO_GRID):
    return make_video_latents(grid).movedim(1, -1).contiguous()


def build_kandinsky5():
    inputs = dict(
        make_inputs(make_channels_last_latents()),
        **make_pooled_inputs(),
        visual_rope_pos=[*map(arange, VIDEO_GRID)],
        text_rope_pos=arange(TEXT_LENGTH),
    )
    layer = "visual_transformer_blocks.1.self_attention"
    return ModelCase(build_tiny_model("Kandinsky5Transformer3DModel"), inputs, TokenLayout(VIDEO_GRID), layer)


def build_kandinsky6():
    """An appended reference frame, and audio as long as the video."""
    config = dict(visual_cond=False, in_audio_dim=4, out_audio_dim=4, visual_token_type_num_embeddings=2)
    inputs = dict(
        make_inputs(make_channels_last_latents((7, ROWS, COLUMNS))),
        **make_pooled_inputs(),
        audio_hidden_states=make_tokens(7 * FRAME_LENGTH),
    )
    inputs["visual_token_type_ids"] = (arange(7) == 6).long().expand(2, -1)
    layer = "visual_transformer_blocks.1.video_dec_block.self_attention"
    return ModelCase(
        build_tiny_model("Kandinsky6Transformer3DModel", **config),
        inputs,
        TokenLayout(VIDEO_GRID, suffix=FRAME_LENGTH),
        layer,
    )


def build_kandinsky_s2v():
    model = build_tiny_model(
        "KandinskyS2VTransformer3DModel", in_audio_dim=8, enable_framepack=False, audio_inject_layers=(0,)
    )
    frame, frame_positions = make_channels_last_latents((1, ROWS, COLUMNS))[:1], [*map(arange, (1, ROWS, COLUMNS))]
    inputs = dict(
        take_first_sample(make_inputs(make_channels_last_latents()) | make_pooled_inputs()),
        audio_hidden_states=randn(1, 12, 8),
        reference_hidden_states=frame,
        memory_hidden_states=(-frame,) * 3,
        visual_rope_pos=[*map(arange, VIDEO_GRID)],
        reference_rope_pos=frame_positions,
        memory_rope_pos=[frame_positions] * 3,
        text_rope_pos=arange(TEXT_LENGTH),
        audio_rope_pos=arange(12),
    )
    return ModelCase(
        model, inputs, TokenLayout(VIDEO_GRID, 2 * FRAME_LENGTH), "visual_transformer_blocks.1.self_attention"
    )


def build_ltx2_key_frame():
    """No sizes, and a key frame appended at the video's very last moment."""
    case = tiny.build_ltx2()
    coords = case.model.rope.prepare_video_coords(2, *VIDEO_GRID, "cpu")
    key_frame = coords[:, :, -FRAME_LENGTH:].clone()
    key_frame[:, 0, :, 0] = key_frame[:, 0, :, 1] - 1 / 24
    case.inputs.update(num_frames=None, height=None, width=None, video_coords=torch.cat([coords, key_frame], 2))
    case.inputs["hidden_states"] = make_tokens(7 * FRAME_LENGTH)
    case.layout = TokenLayout(VIDEO_GRID, suffix=FRAME_LENGTH)
    return case


_MINIMAX = dict(time_embed_hidden_dim=8, rope_freq_dim=2)


def build_minimax_h3(text=TEXT_LENGTH):
    """Text, two key frames, stereo audio and the video, as the pipeline packs them."""
    model = build_tiny_model("MiniMaxH3Transformer3DModel", **_MINIMAX)
    from diffusers.modular_pipelines.minimax_h3 import before_denoise

    pack = next(x.build_packed_sequence for x in vars(before_denoise).values() if hasattr(x, "build_packed_sequence"))
    packed = pack(ones(text), 6, 2 * ROWS, 2 * COLUMNS, 35, (1, 2, 2), 2, 2, 0, ("first", "last"))
    inputs = dict(
        zip(("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"), packed, strict=False)
    )
    inputs.update(
        make_inputs(randn(2, 8 * FRAME_LENGTH, 16)), audio_hidden_states=make_tokens(70), timestep=torch.tensor([0.5])
    )
    inputs.update(timestep_indices=zeros(len(packed[0]), dtype=torch.long), encoder_hidden_states=randn(2, text, 8))
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, text + 2 * FRAME_LENGTH + 70), "transformer_blocks.1.attn")


def build_motif():
    model = build_tiny_model(
        "MotifVideoTransformer3DModel", num_layers=1, image_embed_dim=8, enable_text_cross_attention_dual=True
    )
    inputs = dict(
        make_inputs(make_video_latents()), encoder_attention_mask=make_padding_mask(), image_embeds=randn(2, 5, 8)
    )
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, suffix=5 + TEXT_LENGTH), "single_transformer_blocks.0.attn")


def build_motif_decoder():
    model = build_tiny_model("MotifVideoTransformer3DModel", num_layers=1, num_decoder_layers=1)
    return ModelCase(
        model,
        make_inputs(make_video_latents((3, ROWS, COLUMNS))),
        TokenLayout(VIDEO_GRID),
        "single_transformer_blocks.0.attn",
    )


def build_pan2():
    layout = TokenLayout(VIDEO_GRID, suffix=TEXT_LENGTH)
    return ModelCase(
        build_tiny_model("PAN2Transformer3DModel"),
        make_inputs(make_video_latents()),
        layout,
        "transformer_blocks.1.attn",
    )


def build_sana_wm_refiner():
    """Three frames that attend over a cache of six."""
    audio = dict(out_channels=4, num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16)
    model = build_tiny_model("SanaWMLTX2RefinerTransformer3DModel", **{f"audio_{name}": x for name, x in audio.items()})
    cache = inspect.getmodule(model).SanaWMRefinerKVCache(2)
    for layer in cache.layer_caches:
        layer.store_history(randn(2, 6 * FRAME_LENGTH, 32), randn(2, 6 * FRAME_LENGTH, 32))
    rope = model.build_rotary_emb_for_absolute_positions(2, [6, 7, 8], ROWS, COLUMNS, "cpu", 24.0)
    inputs = dict(
        make_inputs(make_tokens(3 * FRAME_LENGTH)), video_rotary_emb=rope, kv_cache=cache, kv_cache_mode="inject"
    )
    return ModelCase(model, inputs, TokenLayout(), "transformer_blocks.1.attn1", key_layout=TokenLayout())


def build_skyreels(**config):
    return ModelCase(
        build_tiny_model("SkyReelsV2Transformer3DModel", **config),
        make_inputs(make_video_latents()),
        TokenLayout(VIDEO_GRID),
        "blocks.1.attn1",
    )


def build_wan_animate(**changes):
    config = dict(
        motion_encoder_size=8, motion_encoder_channel_sizes={"4": 4, "8": 4}, motion_style_dim=4, motion_dim=2
    )
    config.update({"in_channels": 12, "image_dim": None, **changes})
    model = build_tiny_model(
        "WanAnimateTransformer3DModel",
        **config,
        latent_channels=4,
        motion_encoder_dim=4,
        face_encoder_hidden_dim=4,
        inject_face_latents_blocks=2,
    )
    inputs = dict(
        make_inputs(randn(2, 12, 7, 16, 24)),
        pose_hidden_states=make_video_latents(),
        face_pixel_values=randn(2, 3, 21, 8, 8),
    )
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, FRAME_LENGTH), "blocks.1.attn1")


def build_wan_vace_references():
    """Two references, then a frame that is kept: its mask is zero too, but its second latent is not."""
    case = tiny.build_wan(name="WanVACETransformer3DModel", vace_layers=[0, 1], vace_in_channels=12)
    control = randn(2, 12, 8, 2 * ROWS, 2 * COLUMNS)
    control[:, 4:, :2] = control[:, 8:, 2] = 0
    case.inputs.update(hidden_states=make_video_latents((8, ROWS, COLUMNS)), control_hidden_states=control)
    case.layout, case.target_layer_count = TokenLayout(VIDEO_GRID, 2 * FRAME_LENGTH), 4
    return case


# UNets, and video models that attend one frame at a time

_MID = "mid_block.attentions.0.transformer_blocks.0.attn1"


def build_unet_case(name, kind="2D", sample=None, layers=4, inputs=(), **config):
    """Two levels, with attention on the lower."""
    config = dict(down_block_types=(f"DownBlock{kind}", f"CrossAttnDownBlock{kind}"), **config)
    if layers > 2:
        config["up_block_types"] = (f"CrossAttnUpBlock{kind}", f"UpBlock{kind}")
    if "attention_head_dim" in inspect.signature(getattr(diffusers, name).__init__).parameters:
        config = {"attention_head_dim": 2, "num_attention_heads": None, **config}
    model = build_tiny_model(name, **{"block_out_channels": (16, 16), "cross_attention_dim": 8, **config})
    sample = make_image_latents()[:1] if sample is None else sample
    inputs = {"sample": sample, "timestep": 500, "encoder_hidden_states": randn(1, TEXT_LENGTH, 8), **dict(inputs)}
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), _MID, layers)


def make_two_frame_latents():
    return make_video_latents((2, *IMAGE_GRID[1:]))[:1]


def build_latte():
    model = build_tiny_model("LatteTransformer3DModel", norm_type="ada_norm_single", sample_size=32, video_length=2)
    return ModelCase(
        model,
        make_inputs(make_video_latents((2, *IMAGE_GRID[1:]))),
        TokenLayout(IMAGE_GRID),
        "transformer_blocks.1.attn1",
    )


def build_unet_3d():
    return build_unet_case("UNet3DConditionModel", "3D", sample=make_two_frame_latents(), attention_head_dim=8)


def build_i2vgen():
    inputs = dict(fps=ones(1), image_latents=make_two_frame_latents(), image_embeddings=randn(1, 8))
    return build_unet_case("I2VGenXLUNet", "3D", sample=make_two_frame_latents(), inputs=inputs, attention_head_dim=8)


def build_animatediff():
    inputs = dict(encoder_hidden_states=randn(2, TEXT_LENGTH, 8))
    return build_unet_case(
        "UNetMotionModel", "Motion", sample=make_two_frame_latents(), inputs=inputs, motion_num_attention_heads=2
    )


def build_stable_video():
    inputs = dict(added_time_ids=ones(1, 3), encoder_hidden_states=randn(1, 1, 8))
    config = dict(addition_time_embed_dim=4, projection_class_embeddings_input_dim=12, block_out_channels=(32, 32))
    return build_unet_case(
        "UNetSpatioTemporalConditionModel",
        "SpatioTemporal",
        sample=make_two_frame_latents().transpose(1, 2),
        inputs=inputs,
        **config,
    )


def build_sparse_controlnet():
    inputs = dict(
        controlnet_cond=make_two_frame_latents(),
        conditioning_mask=make_two_frame_latents()[:, :1],
        encoder_hidden_states=randn(2, TEXT_LENGTH, 8),
    )
    return build_unet_case(
        "SparseControlNetModel",
        "Motion",
        sample=make_two_frame_latents(),
        layers=2,
        inputs=inputs,
        motion_num_attention_heads=2,
    )


def build_controlnet():
    inputs = dict(controlnet_cond=randn(1, 3, 40, 48))
    return build_unet_case("ControlNetModel", layers=2, inputs=inputs, conditioning_embedding_out_channels=(4,))


def build_controlnet_union():
    inputs = dict(controlnet_cond=[randn(1, 3, 40, 48)], control_type=ones(1, 6), control_type_idx=[0])
    config = dict(num_trans_channel=16, num_proj_channel=16, addition_time_embed_dim=4)
    return build_unet_case(
        "ControlNetUnionModel", layers=2, inputs=inputs, conditioning_embedding_out_channels=(4,), **config
    )


def build_controlnet_xs():
    config = dict(
        ctrl_block_out_channels=(4, 8), ctrl_conditioning_embedding_out_channels=(4,), ctrl_num_attention_heads=1
    )
    case = build_unet_case(
        "UNetControlNetXSModel", layers=9, inputs=dict(controlnet_cond=randn(1, 3, 40, 48)), **config
    )
    case.layer = _MID.replace("mid_block", "mid_block.base_midblock")
    return case


def build_dreamlite():
    blocks = dict(
        down_block_types=("DreamLiteCrossAttnNoSelfAttnDownBlock2D", "DreamLiteCrossAttnDownBlock2D"),
        up_block_types=("DreamLiteCrossAttnUpBlock2D", "DreamLiteUpBlock2D"),
    )
    config = dict(cross_attention_dim=8, attention_head_dim=2, num_attention_heads=None, addition_embed_type=None)
    model = build_tiny_model(
        "DreamLiteUNetModel",
        **blocks,
        **config,
        block_out_channels=(16, 16),
        transformer_layers_per_block=1,
        encoder_hid_dim=None,
        encoder_hid_dim_type=None,
    )
    inputs = dict(sample=make_image_latents(), timestep=500, encoder_hidden_states=randn(2, TEXT_LENGTH, 8))
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), _MID, 4)


def build_deepfloyd():
    blocks = dict(
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    )
    config = dict(block_out_channels=(16, 16), cross_attention_dim=8, attention_head_dim=8, num_attention_heads=None)
    inputs = dict(sample=make_image_latents(), timestep=500, encoder_hidden_states=randn(2, TEXT_LENGTH, 8))
    model = build_tiny_model("UNet2DConditionModel", **blocks, **config)
    return ModelCase(
        model,
        inputs,
        TokenLayout(IMAGE_GRID),
        "mid_block.attentions.0",
        4,
        key_layout=TokenLayout(IMAGE_GRID, TEXT_LENGTH),
    )


def build_kandinsky3():
    config = dict(time_embedding_dim=8, groups=2, encoder_hid_dim=8, cross_attention_dim=8, attention_head_dim=8)
    model = build_tiny_model("Kandinsky3UNet", **config, block_out_channels=(16, 16), layers_per_block=2)
    inputs = dict(sample=make_image_latents()[:1], timestep=500, encoder_hidden_states=randn(1, TEXT_LENGTH, 8))
    inputs["encoder_attention_mask"] = make_padding_mask()[1:]
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "up_blocks.0.attentions.0.attention", 3)


def build_stable_cascade():
    model = build_tiny_model(
        "StableCascadeUNet",
        conditioning_dim=8,
        block_out_channels=(16, 16),
        num_attention_heads=(2, 2),
        down_num_layers_per_block=(1, 1),
        up_num_layers_per_block=(1, 1),
        clip_text_pooled_in_channels=8,
        switch_level=(False,),
    )
    inputs = dict(sample=make_image_latents(patch=1), timestep_ratio=ones(2), clip_text_pooled=randn(2, 1, 8))
    return ModelCase(model, inputs, TokenLayout(), "down_blocks.1.2.attention", 4, key_layout=TokenLayout(suffix=4))


def build_uvit():
    model = build_tiny_model(
        "UVit2DModel",
        cond_embed_dim=8,
        micro_cond_encode_dim=2,
        micro_cond_embed_dim=10,
        encoder_hidden_size=8,
        vocab_size=8,
        codebook_size=8,
        block_out_channels=8,
        num_res_blocks=1,
        block_num_heads=1,
        downsample=True,
        upsample=True,
    )
    inputs = dict(input_ids=torch.randint(8, (2, 40, 48)), encoder_hidden_states=randn(2, TEXT_LENGTH, 8))
    inputs.update(pooled_text_emb=randn(2, 8), micro_conds=ones(2, 5))
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "transformer_layers.1.attn1")


# Images

_SINGLE = "single_transformer_blocks.0.attn"


def build_auraflow():
    model = build_tiny_model("AuraFlowTransformer2DModel", num_mmdit_layers=1, num_single_dit_layers=1)
    return ModelCase(model, make_inputs(make_image_latents()), TokenLayout(IMAGE_GRID, 8 + TEXT_LENGTH), _SINGLE)


def build_flux_like(name, number=0, inputs=(), **config):
    """The target, then a reference of 60 tokens."""
    own = dict(
        img_ids=torch.cat([make_image_ids(IMAGE_GRID, number), make_image_ids((1, 6, 10), number + 1)]),
        txt_ids=zeros(TEXT_LENGTH, 3),
    )
    inputs = {**make_inputs(make_tokens(IMAGE_LENGTH + 60)), "timestep": ones(2) / 2, **own, **dict(inputs)}
    return ModelCase(
        build_tiny_model(name, num_layers=1, **config), inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH, 60), _SINGLE
    )


def build_bria():
    return build_flux_like("BriaTransformer2DModel")


def build_bria_fibo():
    inputs = dict(text_encoder_layers=[randn(2, TEXT_LENGTH, 8)] * 2)
    return build_flux_like("BriaFiboTransformer2DModel", inputs=inputs, text_encoder_dim=8)


def build_chroma():
    """A bool mask, which the model expands to [seq_len, seq_len]."""
    config = dict(approximator_num_channels=8, approximator_hidden_dim=8, approximator_layers=1)
    mask = torch.cat([make_padding_mask(), ones(2, IMAGE_LENGTH + 60, dtype=torch.bool)], 1)
    return build_flux_like("ChromaTransformer2DModel", inputs=dict(attention_mask=mask), **config)


def build_longcat():
    return build_flux_like("LongCatImageTransformer2DModel", number=1)


def build_ovis():
    return build_flux_like("OvisImageTransformer2DModel")


def build_flux_controlnet():
    inputs = dict(
        make_pooled_inputs(),
        controlnet_cond=make_tokens(IMAGE_LENGTH + 60),
        controlnet_mode=zeros(2, 1, dtype=torch.long),
    )
    case = build_flux_like("FluxControlNetModel", inputs=inputs, num_mode=2)
    case.layout = TokenLayout(IMAGE_GRID, 1 + TEXT_LENGTH, 60)
    return case


def build_flux_visualcloze():
    case = build_flux_like("FluxTransformer2DModel", inputs=make_pooled_inputs())
    case.inputs["img_ids"] = torch.cat([make_image_ids((1, 6, 10), 1), make_image_ids(IMAGE_GRID, 2)])
    case.layout = TokenLayout(IMAGE_GRID, TEXT_LENGTH + 60)
    return case


def build_flux2_extract():
    """The references come first, in a separate call with as many queries as the other call."""
    case, count = tiny.build_flux2(), TEXT_LENGTH + IMAGE_LENGTH
    module = inspect.getmodule(case.model)
    if not hasattr(module, "Flux2KVAttnProcessor"):
        pytest.skip(f"diffusers {diffusers.__version__} does not cache Flux 2's references")
    case.model.transformer_blocks[0].attn.set_processor(module.Flux2KVAttnProcessor())
    case.model.single_transformer_blocks[0].attn.set_processor(module.Flux2KVParallelSelfAttnProcessor())
    both = torch.cat(
        [make_position_ids((1, 1, count, 1)) + torch.tensor([10, 0, 0, 0]), make_position_ids((*IMAGE_GRID, 1))]
    )
    case.inputs.update(
        hidden_states=make_tokens(len(both)), img_ids=both, kv_cache_mode="extract", num_ref_tokens=count
    )
    case.layout, case.key_layout = TokenLayout(IMAGE_GRID, TEXT_LENGTH), TokenLayout(IMAGE_GRID, TEXT_LENGTH + count)
    return case


def build_flux2_cached():
    case = build_flux2_extract()
    with torch.no_grad():
        cache = case.model(**case.inputs).kv_cache
    case.inputs.update(
        hidden_states=make_tokens(IMAGE_LENGTH), img_ids=make_position_ids((*IMAGE_GRID, 1)), num_ref_tokens=0
    )
    case.inputs.update(kv_cache=cache, kv_cache_mode="cached")
    return case


def build_flux3():
    """A reference as large as the target, which has a stack of blocks of its own."""
    model = build_tiny_model(
        "Flux3Transformer2DModel", num_layers=1, cond_in_channels=4, timestep_channels=8, axes_dims_rope=(4,) * 4
    )
    frame_positions = make_position_ids((*IMAGE_GRID, 1))
    inputs = dict(
        make_inputs(make_tokens(IMAGE_LENGTH)),
        img_ids=frame_positions,
        txt_ids=zeros(TEXT_LENGTH, 4),
        timestep=ones(2) / 2,
    )
    inputs.update(
        image_cond_hidden_states=make_tokens(IMAGE_LENGTH), image_cond_ids=frame_positions + torch.tensor([10, 0, 0, 0])
    )
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH, IMAGE_LENGTH), _SINGLE)


def build_bria_fibo_2(lengths=(TEXT_LENGTH, TEXT_LENGTH)):
    config = dict(
        min_num_gist_tokens=4, max_num_gist_tokens=8, gist_step=4, gist_min_text_len=3, gist_max_text_len=TEXT_LENGTH
    )
    model = build_tiny_model("BriaFibo2Transformer2DModel", **config, injection_layer_ids=(1,), perceiver_num_layers=1)
    inputs = dict(
        make_inputs(make_image_latents()),
        encoder_hidden_states=randn(2, 2, TEXT_LENGTH, 8),
        context_latents=[make_image_latents((1, 6, 10))],
    )
    inputs.update(timestep=ones(2) / 2, encoder_attention_mask=arange(TEXT_LENGTH) < torch.tensor(lengths)[:, None])
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, 8, 60), "layers.1.attention", 3)


def build_bria_fibo_2_unequal_prompts():
    case = build_bria_fibo_2((TEXT_LENGTH, 3))
    case.layout = TokenLayout(IMAGE_GRID, 0, 60 + 8)
    return case


def build_cogview(name, sizes=("original_size", "target_size", "crop_coords"), **config):
    inputs = make_inputs(make_image_latents()) | dict.fromkeys(sizes, ones(2, 2))
    return ModelCase(
        build_tiny_model(name, **config), inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH), "transformer_blocks.1.attn1"
    )


def build_cogview3():
    return build_cogview("CogView3PlusTransformer2DModel")


def build_cogview4():
    return build_cogview("CogView4Transformer2DModel", rope_axes_dim=(64, 64))


def build_glm_image():
    case = build_cogview(
        "GlmImageTransformer2DModel", ("target_size", "crop_coords"), prior_vq_quantizer_codebook_size=8
    )
    case.inputs.update(
        prior_token_id=torch.randint(8, (2, IMAGE_LENGTH)), prior_token_drop=zeros(2, IMAGE_LENGTH, dtype=torch.bool)
    )
    return case


def build_glm_image_cached():
    case = build_glm_image()
    case.inputs["kv_caches"] = cache = inspect.getmodule(case.model).GlmImageKVCache(2)
    cache.set_mode("write")
    reference = take_first_sample({name: x for name, x in case.inputs.items() if x is not cache})
    case(**reference | dict(encoder_hidden_states=zeros(1, 0, 8)))  # Without text, as in the pipeline.
    cache.set_mode("read")
    case.key_layout = TokenLayout(IMAGE_GRID, IMAGE_LENGTH + TEXT_LENGTH)
    return case


def build_dit():
    model = build_tiny_model("DiTTransformer2DModel", sample_size=48, num_embeds_ada_norm=8)
    inputs = dict(hidden_states=make_image_latents((1, 24, 24)), timestep=torch.full((2,), 5), class_labels=arange(2))
    return ModelCase(model, inputs, TokenLayout((1, 24, 24)), "transformer_blocks.1.attn1")


def build_ernie():
    inputs = dict(
        hidden_states=make_image_latents(patch=1),
        timestep=ones(2),
        text_bth=randn(2, TEXT_LENGTH, 8),
        text_lens=make_padding_mask().sum(1),
    )
    layout = TokenLayout(IMAGE_GRID, suffix=TEXT_LENGTH)
    return ModelCase(build_tiny_model("ErnieImageTransformer2DModel"), inputs, layout, "layers.1.self_attention")


def build_hidream():
    """An image that is not square is padded to the largest square."""
    config = dict(caption_channels=[8, 8], text_emb_dim=8, llama_layers=[0, 1], max_resolution=(44, 44))
    model = build_tiny_model("HiDreamImageTransformer2DModel", **config, num_layers=1, num_routed_experts=0)
    inputs = dict(hidden_states=make_image_latents(), timesteps=ones(2), pooled_embeds=randn(2, 8))
    inputs.update(encoder_hidden_states_t5=randn(2, TEXT_LENGTH, 8), encoder_hidden_states_llama3=randn(2, 2, 5, 8))
    return ModelCase(
        model, inputs, TokenLayout(IMAGE_GRID, suffix=4 + TEXT_LENGTH + 5 + 5), "single_stream_blocks.0.block.attn1"
    )


def build_hunyuan_dit(name="HunyuanDiT2DModel", **config):
    sizes = dict(cross_attention_dim=8, cross_attention_dim_t5=8, text_len=TEXT_LENGTH, text_len_t5=TEXT_LENGTH)
    model = build_tiny_model(name, **sizes, **config, use_style_cond_and_image_meta_size=False)
    inputs = dict(make_inputs(make_image_latents()), encoder_hidden_states_t5=randn(2, TEXT_LENGTH, 8))
    inputs.update(text_embedding_mask=make_padding_mask(), text_embedding_mask_t5=make_padding_mask())
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "blocks.1.attn1")


def build_hunyuan_dit_controlnet():
    case = build_hunyuan_dit("HunyuanDiT2DControlNetModel", transformer_num_layers=6)
    case.inputs["controlnet_cond"] = make_image_latents()
    return case


def build_hunyuan_image():
    model = build_tiny_model("HunyuanImageTransformer2DModel", num_layers=1, rope_axes_dim=(8, 8), text_embed_2_dim=8)
    inputs = dict(make_inputs(make_image_latents(patch=1)), encoder_attention_mask=make_padding_mask())
    inputs.update(encoder_hidden_states_2=randn(2, 5, 8), encoder_attention_mask_2=make_padding_mask(5))
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, suffix=TEXT_LENGTH + 5), _SINGLE)


def build_ideogram4():
    """Padding on the left, which attends to itself."""
    model = build_tiny_model("Ideogram4Transformer2DModel", adaln_dim=8, llm_features_dim=8, mrope_section=(4, 2, 2))
    packed = diffusers.Ideogram4Pipeline._prepare_ids([TEXT_LENGTH, 3], *IMAGE_GRID[1:], TEXT_LENGTH, "cpu")
    inputs = dict(zip(("position_ids", "segment_ids", "indicator"), packed, strict=True), timestep=ones(2) / 2)
    inputs.update(
        hidden_states=make_tokens(TEXT_LENGTH + IMAGE_LENGTH),
        encoder_hidden_states=randn(2, TEXT_LENGTH + IMAGE_LENGTH, 8),
    )
    return ModelCase(
        model, inputs, TokenLayout(IMAGE_GRID), "layers.1.attention", key_layout=TokenLayout(IMAGE_GRID, TEXT_LENGTH)
    )


def build_ideogram46(text_lengths=(TEXT_LENGTH, TEXT_LENGTH), reference_grids=([(4, 6), (6, 6)], [(6, 10)])):
    """The sequence is left padding, text, references and target. The pipeline passes no mask without padding."""
    config = dict(ref_in_channels=4, adaln_dim=8, llm_features_dim=8, mrope_section=(4, 2, 2))
    model, prefix = build_tiny_model("Ideogram46Transformer2DModel", **config), TEXT_LENGTH + 60
    packed = diffusers.Ideogram46Pipeline._prepare_ids(text_lengths, reference_grids, *IMAGE_GRID[1:], prefix, "cpu")
    inputs = dict(zip(("position_ids", "segment_ids", "indicator"), packed, strict=True), timestep=ones(2) / 2)
    inputs.update(hidden_states=make_tokens(prefix + IMAGE_LENGTH), reference_hidden_states=make_tokens(prefix))
    inputs.update(encoder_hidden_states=randn(2, prefix, 8))
    if (inputs["segment_ids"] < 0).any():
        return ModelCase(
            model, inputs, TokenLayout(IMAGE_GRID), "layers.1.attention", key_layout=TokenLayout(IMAGE_GRID, prefix)
        )
    return ModelCase(model, dict(inputs, segment_ids=None), TokenLayout(IMAGE_GRID, prefix), "layers.1.attention")


def build_ideogram46_padded():
    return build_ideogram46((TEXT_LENGTH, 3), ([(6, 10)], []))


def build_ideogram46_padded_references():
    """The second sample has fewer text and reference tokens, so only its 40 references are sparse in both."""
    return build_ideogram46((TEXT_LENGTH, 3), ([(6, 10)], [(5, 8)]))


def build_joy_image():
    inputs = make_inputs(torch.stack([make_video_latents(IMAGE_GRID), make_video_latents(IMAGE_GRID)], 1))
    layout = TokenLayout(IMAGE_GRID, suffix=IMAGE_LENGTH + TEXT_LENGTH)
    return ModelCase(build_tiny_model("JoyImageEditTransformer3DModel"), inputs, layout, "double_blocks.1.attn")


def build_joy_image_plus():
    inputs = dict(make_inputs(randn(2, IMAGE_LENGTH + 60, 4, 1, 2, 2)), shape_list=[[IMAGE_GRID, (1, 6, 10)]] * 2)
    inputs["encoder_hidden_states_mask"] = make_padding_mask()
    layout = TokenLayout(IMAGE_GRID, suffix=60 + TEXT_LENGTH)
    return ModelCase(build_tiny_model("JoyImageEditPlusTransformer3DModel"), inputs, layout, "double_blocks.1.attn")


def build_krea2():
    text = dict(hidden_dim=8, num_attention_heads=1, num_key_value_heads=1, intermediate_size=8)
    model = build_tiny_model(
        "Krea2Transformer2DModel", num_text_layers=2, **{f"text_{name}": x for name, x in text.items()}
    )
    inputs = dict(
        make_inputs(make_tokens(IMAGE_LENGTH)),
        encoder_hidden_states=randn(2, TEXT_LENGTH, 2, 8),
        encoder_attention_mask=make_padding_mask(),
    )
    inputs["position_ids"] = torch.cat([zeros(TEXT_LENGTH, 3), make_image_ids(IMAGE_GRID)])
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH), "transformer_blocks.1.attn")


def build_lumina():
    model = build_tiny_model("LuminaNextDiT2DModel", cross_attention_dim=8, num_kv_heads=2)
    rope = torch.polar(ones(32, 32, 8), randn(32, 32, 8))
    inputs = dict(
        make_inputs(make_image_latents()),
        encoder_mask=make_padding_mask(),
        image_rotary_emb=rope,
        cross_attention_kwargs={},
    )
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "layers.1.attn1")


def build_lumina2():
    inputs = dict(make_inputs(make_image_latents()), encoder_attention_mask=make_padding_mask())
    return ModelCase(
        build_tiny_model("Lumina2Transformer2DModel"), inputs, TokenLayout(prefix=TEXT_LENGTH), "layers.1.attn", 3
    )


def build_lumina2_alone():
    case = build_lumina2()
    case.inputs, case.layout = {name: x[1:] for name, x in case.inputs.items()}, TokenLayout(IMAGE_GRID, 3)
    return case


def build_minimax_h3_image():
    model = build_tiny_model("MiniMaxH3ImageTransformer2DModel", **_MINIMAX)
    from diffusers.modular_pipelines.minimax_h3_image.before_denoise import build_image_packed_sequence

    packed = build_image_packed_sequence(ones(TEXT_LENGTH), [(40, 48)], 40, 48, (1, 2, 2), 0)
    inputs = dict(zip(("position_ids", "token_tags", "image_indices", "text_indices"), packed, strict=False))
    inputs.update(make_inputs(randn(2, 2 * IMAGE_LENGTH, 16)), timestep=torch.tensor([0.5]), pdd_step_index=0)
    inputs["timestep_indices"] = zeros(len(packed[0]), dtype=torch.long)
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH + IMAGE_LENGTH), "transformer_blocks.1.attn")


def build_nucleus():
    model = build_tiny_model("NucleusMoEImageTransformer2DModel", moe_enabled=False)
    inputs = dict(
        make_inputs(make_tokens(IMAGE_LENGTH)),
        img_shapes=[IMAGE_GRID] * 2,
        encoder_hidden_states_mask=make_padding_mask(),
    )
    return ModelCase(
        model,
        inputs,
        TokenLayout(IMAGE_GRID),
        "transformer_blocks.1.attn",
        key_layout=TokenLayout(IMAGE_GRID, 0, TEXT_LENGTH),
    )


def build_omnigen():
    """Text and a timestep token are causal, and the target attends to all tokens."""
    scaling = dict(short_factor=[1.0] * 8, long_factor=[1.0] * 8)
    model = build_tiny_model(
        "OmniGenTransformer2DModel", vocab_size=8, pad_token_id=0, rope_scaling=scaling, num_key_value_heads=2
    )
    length = TEXT_LENGTH + 1 + IMAGE_LENGTH
    mask = ones(2, length, length).tril()
    mask[:, -IMAGE_LENGTH:], mask[1, 4:, :4] = 1, 0
    inputs = dict(
        hidden_states=make_image_latents(),
        timestep=ones(2),
        input_ids=arange(TEXT_LENGTH).expand(2, -1),
        input_img_latents=[],
    )
    inputs.update(input_image_sizes={}, attention_mask=mask, position_ids=arange(length).repeat(2, 1))
    return ModelCase(
        model,
        inputs,
        TokenLayout(IMAGE_GRID),
        "layers.1.self_attn",
        key_layout=TokenLayout(IMAGE_GRID, TEXT_LENGTH + 1),
    )


def build_prx():
    model = build_tiny_model("PRXTransformer2DModel", axes_dim=[8, 8])
    inputs = dict(make_inputs(make_image_latents()), attention_mask=make_padding_mask())
    return ModelCase(
        model, inputs, TokenLayout(IMAGE_GRID), "blocks.1.attention", key_layout=TokenLayout(IMAGE_GRID, TEXT_LENGTH)
    )


def build_qwen_image_21():
    """A reference as large as the target, in the middle of the text."""
    slots = torch.tensor(
        [False] * 4 + [True] * (IMAGE_LENGTH // 4) + [False] * 3 + [True] * (IMAGE_LENGTH // 4)
    ).expand(2, -1)
    inputs = dict(
        make_inputs(make_tokens(2 * IMAGE_LENGTH)),
        img_shapes=[[IMAGE_GRID, IMAGE_GRID]] * 2,
        img_mask=slots,
        timestep=ones(2) / 2,
    )
    inputs["encoder_hidden_states"] = randn(2, TEXT_LENGTH + IMAGE_LENGTH // 4, 8)
    model, keys = build_tiny_model("QwenImage21Transformer2DModel"), TokenLayout(IMAGE_GRID, TEXT_LENGTH + IMAGE_LENGTH)
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "transformer_blocks.1.attn", key_layout=keys)


def build_qwen_image_layered():
    """Five outputs and one reference."""
    if "use_layer3d_rope" not in inspect.signature(diffusers.QwenImageTransformer2DModel.__init__).parameters:
        pytest.skip(f"diffusers {diffusers.__version__} has no Qwen-Image-Layered")
    inputs = dict(
        make_inputs(make_tokens(6 * FRAME_LENGTH)), img_shapes=[[(1, ROWS, COLUMNS)] * 6] * 2, timestep=ones(2) / 2
    )
    model = build_tiny_model("QwenImageTransformer2DModel", use_layer3d_rope=True)
    return ModelCase(
        model, inputs, TokenLayout((5, ROWS, COLUMNS), TEXT_LENGTH, FRAME_LENGTH), "transformer_blocks.1.attn"
    )


def build_qwen_image_controlnet():
    case = tiny.build_qwen_image()
    case.model = build_tiny_model("QwenImageControlNetModel")
    case.inputs["controlnet_cond"] = make_tokens(IMAGE_LENGTH + 60)
    return case


def build_sd3_controlnet():
    inputs = dict(make_inputs(make_image_latents()), **make_pooled_inputs(), controlnet_cond=make_image_latents())
    return ModelCase(
        build_tiny_model("SD3ControlNetModel"),
        inputs,
        TokenLayout(IMAGE_GRID, suffix=TEXT_LENGTH),
        "transformer_blocks.1.attn",
    )


def build_z_image_controlnet():
    case = tiny.build_z_image()
    config = dict(control_layers_places=[0, 1], control_refiner_layers_places=[0], control_in_dim=4)
    control = build_tiny_model("ZImageControlNetModel", **config)
    case.model = type(control).from_transformer(control, case.model)
    case.inputs["control_context"] = case.inputs["x"]
    case.layer = "control_layers.1.attention"
    case.target_layer_count = 4
    return case


def build_z_image_omni():
    """Captions of 64 and of 96 tokens, a reference padded to 64, the target, and features padded to 2 x 32."""
    if "siglip_feat_dim" not in inspect.signature(diffusers.ZImageTransformer2DModel.__init__).parameters:
        pytest.skip(f"diffusers {diffusers.__version__} has no Z-Image Omni")
    model = build_tiny_model("ZImageTransformer2DModel", siglip_feat_dim=8)
    inputs = dict(
        x=[[*x] for x in zip(make_video_latents((1, 6, 10)), make_video_latents(IMAGE_GRID), strict=True)],
        t=ones(2) / 2,
    )
    inputs.update(cap_feats=[[randn(n, 8), randn(3, 8)] for n in (5, 40)], siglip_feats=[[randn(3, 4, 8), None]] * 2)
    layout = TokenLayout(None, 96 + 64, 32 + 64)
    return ModelCase(model, dict(inputs, image_noise_mask=[[0, 1]] * 2), layout, "layers.1.attention", 3)


CASE_BUILDERS = [
    build_allegro, build_anyflow, build_anyflow_far, build_chronoedit, build_consisid, build_cosmos3,
    build_cosmos_controlnet, build_easyanimate, build_framepack, build_helios, build_kandinsky5, build_kandinsky6,
    build_kandinsky_s2v, build_ltx2_key_frame, build_minimax_h3, build_motif, build_motif_decoder, build_pan2,
    build_sana_wm_refiner, build_skyreels, build_wan_animate, build_wan_vace_references, build_latte, build_unet_3d,
    build_i2vgen, build_animatediff, build_stable_video, build_sparse_controlnet, build_controlnet,
    build_controlnet_union, build_controlnet_xs, build_dreamlite, build_deepfloyd, build_kandinsky3,
    build_stable_cascade, build_uvit, build_auraflow, build_bria, build_bria_fibo, build_chroma, build_longcat,
    build_ovis, build_flux_controlnet, build_flux_visualcloze, build_flux2_extract, build_flux2_cached, build_flux3,
    build_bria_fibo_2, build_bria_fibo_2_unequal_prompts, build_cogview3, build_cogview4, build_glm_image,
    build_glm_image_cached, build_dit, build_ernie, build_hidream, build_hunyuan_dit, build_hunyuan_dit_controlnet,
    build_hunyuan_image, build_ideogram4, build_ideogram46, build_ideogram46_padded, build_ideogram46_padded_references,
    build_joy_image, build_joy_image_plus, build_krea2, build_lumina, build_lumina2, build_lumina2_alone,
    build_minimax_h3_image, build_nucleus, build_omnigen, build_prx, build_qwen_image_21, build_qwen_image_layered,
    build_qwen_image_controlnet, build_sd3_controlnet, build_z_image_controlnet, build_z_image_omni,
]  # fmt: skip
