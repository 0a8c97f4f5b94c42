"""The table of known model classes: how each orders its tokens, and which of its layers attend over the target."""

from dataclasses import replace
from typing import Any

from attnproc.models import grids, positions, references
from attnproc.models.token_spec import Family

_JOINT_LAYERS = ("*transformer_blocks.*.attn",)  # Matches double-stream and single-stream blocks.
_TRANSFORMER_BLOCK_LAYERS = ("transformer_blocks.*.attn1",)
_BLOCK_LAYERS = ("blocks.*.attn1",)
_ALL_LAYERS = ("layers.*",)
# Earlier frames and references take the position that text has in other models.
_NO_TEXT: dict[str, Any] = {"text": "first", "text_inputs": (), "count_references": references.count_all_non_target}

_WAN = Family(grid=grids.read_video_grid, layers=_BLOCK_LAYERS)
_HUNYUAN = Family(grid=grids.read_video_grid, text="last", layers=_JOINT_LAYERS)
_COGVIDEO = Family(grid=grids.read_frames_first_grid, text="first", layers=_TRANSFORMER_BLOCK_LAYERS)
_LTX = Family(
    grid=grids.read_ltx_grid,
    position_input="video_coords",
    locate_target=positions.locate_in_video_coords,
    layers=_TRANSFORMER_BLOCK_LAYERS,
    is_packed=True,
)
_KANDINSKY = Family(grid=grids.read_channels_last_grid, layers=("visual_transformer_blocks.*.self_attention",))
_MINIMAX = Family(
    grid=grids.read_stream_length,
    position_input="position_ids",
    locate_target=positions.locate_last_image,
    text="first",
    text_inputs=(),
    layers=("transformer_blocks.*",),
    rising_timestep_limit=1,
    count_references=references.count_packed_before,
)
_IDEOGRAM = replace(_MINIMAX, grid=grids.read_no_grid, layers=_ALL_LAYERS, has_shared_mask=True)
_FLUX = Family(
    grid=grids.read_flux_spec,
    position_input="img_ids",
    locate_target=positions.locate_in_image_ids,
    text="first",
    layers=_JOINT_LAYERS,
    is_packed=True,
)
_QWEN = Family(grid=grids.read_qwen_image_grid, text="first", layers=_JOINT_LAYERS, is_packed=True)
_Z_IMAGE = Family(
    grid=grids.read_z_image_spec,
    text="last",
    text_inputs=(),
    layers=("noise_refiner.*", *_ALL_LAYERS),
    rising_timestep_limit=1,
    count_references=references.count_before_in_stream,
)
_SD3 = Family(grid=grids.read_image_grid, text="last", layers=("transformer_blocks.*",))
_COGVIEW = Family(grid=grids.read_image_grid, text="first", layers=_TRANSFORMER_BLOCK_LAYERS)
_DIT = Family(grid=grids.read_image_grid, layers=_TRANSFORMER_BLOCK_LAYERS)
_HUNYUAN_DIT = Family(grid=grids.read_image_grid, layers=_BLOCK_LAYERS)
_UNET = Family(grid=grids.read_unet_grid, layers=("*.attn1",), is_multiscale=True)
_VIDEO_UNET = replace(_UNET, layers=("*.attentions.*.transformer_blocks.*.attn1",))  # Excludes temporal layers.

UNKNOWN_FAMILY = Family()
FAMILIES: dict[type | str, Family] = {
    # Video
    "AllegroTransformer3DModel": Family(grid=grids.read_video_grid, layers=_TRANSFORMER_BLOCK_LAYERS),
    "AnyFlowFARTransformer3DModel": Family(
        grid=grids.read_frames_first_grid, text="last", text_inputs=(), extra_keys="past", layers=_BLOCK_LAYERS
    ),
    "AnyFlowTransformer3DModel": replace(_WAN, grid=grids.read_frames_first_grid),
    "ChronoEditTransformer3DModel": _WAN,
    "CogVideoXTransformer3DModel": _COGVIDEO,
    "ConsisIDTransformer3DModel": _COGVIDEO,
    "Cosmos3OmniTransformer": Family(
        grid=grids.read_cosmos3_spec, text="last", text_inputs=(), extra_keys="first", layers=_ALL_LAYERS
    ),
    "CosmosControlNetModel": Family(grid=grids.read_cosmos_controlnet_grid, layers=("control_blocks.*.attn1",)),
    "CosmosTransformer3DModel": Family(grid=grids.read_video_grid, layers=_TRANSFORMER_BLOCK_LAYERS),
    "EasyAnimateTransformer3DModel": Family(
        grid=grids.read_video_grid,
        text="first",
        text_inputs=("encoder_hidden_states", "encoder_hidden_states_t5"),
        layers=_TRANSFORMER_BLOCK_LAYERS,
    ),
    "HeliosTransformer3DModel": replace(_WAN, **_NO_TEXT),
    "HunyuanVideo15Transformer3DModel": replace(
        _HUNYUAN, text_inputs=("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds")
    ),
    "HunyuanVideoFramepackTransformer3DModel": replace(
        _HUNYUAN, grid=grids.read_framepack_spec, text_inputs=("encoder_hidden_states", "image_embeds")
    ),
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "Kandinsky5Transformer3DModel": _KANDINSKY,
    "Kandinsky6Transformer3DModel": replace(
        _KANDINSKY,
        position_input="visual_token_type_ids",
        locate_target=positions.locate_before_typed_frames,
        layers=("visual_transformer_blocks.*.video_dec_block.self_attention",),
    ),
    "KandinskyS2VTransformer3DModel": replace(_KANDINSKY, **_NO_TEXT),
    "LTX2VideoTransformer3DModel": replace(_LTX, grid=grids.read_ltx2_grid),
    "LTXVideoTransformer3DModel": _LTX,
    "MiniMaxH3Transformer3DModel": replace(
        _MINIMAX,
        grid=grids.read_no_grid,
        locate_target=positions.locate_last_video,
        segment_inputs=("encoder_hidden_states", "hidden_states", "audio_hidden_states"),
        find_reference_keys=references.get_located_spans,
    ),
    "MochiTransformer3DModel": Family(
        grid=grids.read_video_grid, text="last", layers=_TRANSFORMER_BLOCK_LAYERS, rising_timestep_limit=1000
    ),
    "MotifVideoTransformer3DModel": replace(
        _HUNYUAN, text_inputs=("encoder_hidden_states", "image_embeds"), has_doubled_layers=True
    ),
    "PAN2Transformer3DModel": _HUNYUAN,
    "SanaWMLTX2RefinerTransformer3DModel": Family(
        grid=grids.read_no_grid, extra_keys="past", layers=_TRANSFORMER_BLOCK_LAYERS, is_packed=True
    ),
    "SkyReelsV2Transformer3DModel": replace(_WAN, has_shared_mask=True),
    "WanAnimate2Transformer3DModel": Family(grid=grids.read_no_target),  # Its video uses FlexAttention.
    "WanAnimateTransformer3DModel": replace(_WAN, grid=grids.read_wan_animate_spec),
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": Family(
        grid=grids.read_video_grid,
        position_input="control_hidden_states",
        locate_target=positions.locate_after_vace_references,
        config_keys=("in_channels",),
        layers=(*_BLOCK_LAYERS, "vace_blocks.*.attn1"),
    ),
    # Video, one frame at a time
    "I2VGenXLUNet": _VIDEO_UNET,
    "LatteTransformer3DModel": _DIT,
    "SparseControlNetModel": _VIDEO_UNET,
    "UNet3DConditionModel": _VIDEO_UNET,
    "UNetMotionModel": _VIDEO_UNET,
    "UNetSpatioTemporalConditionModel": _VIDEO_UNET,
    # Images
    "AuraFlowTransformer2DModel": Family(
        grid=grids.read_image_grid, text="first", text_inputs=(), layers=_JOINT_LAYERS
    ),
    "BriaFibo2Transformer2DModel": Family(
        grid=grids.read_bria_fibo_2_spec,
        position_input="encoder_attention_mask",
        locate_target=positions.locate_beside_gist,
        config_keys=(
            "min_num_gist_tokens",
            "max_num_gist_tokens",
            "gist_step",
            "gist_min_text_len",
            "gist_max_text_len",
        ),
        text="first",
        text_inputs=(),
        layers=("noise_refiner.*", "layers.*.attention"),
    ),
    "BriaFiboTransformer2DModel": _FLUX,
    "BriaTransformer2DModel": _FLUX,
    "ChromaTransformer2DModel": _FLUX,
    "CogView3PlusTransformer2DModel": _COGVIEW,
    "CogView4Transformer2DModel": _COGVIEW,
    "DiTTransformer2DModel": _DIT,
    "ErnieImageTransformer2DModel": Family(
        grid=grids.read_image_grid, text="last", text_inputs=("text_bth",), layers=_ALL_LAYERS
    ),
    "Flux2Transformer2DModel": replace(_FLUX, extra_keys="first", find_reference_keys=references.find_keys_after_text),
    "Flux3Transformer2DModel": replace(
        _FLUX,
        grid=grids.read_flux3_spec,
        is_packed=False,
        layers=("mode_blocks.image.*", "single_transformer_blocks.*"),
    ),
    "FluxControlNetModel": replace(_FLUX, text_inputs=()),  # A union model adds a token for the mode.
    "FluxTransformer2DModel": replace(_FLUX, locate_target=positions.locate_in_flux_ids),
    "GlmImageTransformer2DModel": replace(
        _COGVIEW,
        grid=grids.read_glm_image_spec,
        extra_keys="first",
        find_reference_keys=references.find_keys_before_text,
    ),
    "HiDreamImageTransformer2DModel": Family(grid=grids.read_hidream_spec, text="last", text_inputs=(), layers=("*",)),
    "HunyuanDiT2DControlNetModel": _HUNYUAN_DIT,
    "HunyuanDiT2DModel": _HUNYUAN_DIT,
    "HunyuanImageTransformer2DModel": replace(
        _HUNYUAN, grid=grids.read_image_or_video_grid, text_inputs=("encoder_hidden_states", "encoder_hidden_states_2")
    ),
    "Ideogram46Transformer2DModel": replace(_IDEOGRAM, locate_target=positions.locate_in_ideogram_ids),
    "Ideogram4Transformer2DModel": _IDEOGRAM,
    "JoyImageEditPlusTransformer3DModel": Family(
        grid=grids.read_joy_image_plus_spec, text="last", text_inputs=(), layers=("*",)
    ),
    "JoyImageEditTransformer3DModel": Family(
        grid=grids.read_joy_image_spec, text="last", text_inputs=(), layers=("*",)
    ),
    "Krea2Transformer2DModel": replace(
        _FLUX,
        position_input="position_ids",
        locate_target=positions.locate_in_krea_ids,
        layers=("transformer_blocks.*",),
    ),
    "LongCatImageTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": replace(_Z_IMAGE, grid=grids.read_lumina2_spec, text="first"),
    "LuminaNextDiT2DModel": Family(grid=grids.read_image_grid, layers=("layers.*.attn1",), rising_timestep_limit=1),
    "MiniMaxH3ImageTransformer2DModel": _MINIMAX,
    "NucleusMoEImageTransformer2DModel": replace(_QWEN, text="cross", extra_keys="last"),
    "OmniGenTransformer2DModel": Family(
        grid=grids.read_image_grid,
        text="first",
        text_inputs=(),
        layers=_ALL_LAYERS,
        has_shared_mask=True,
        rising_timestep_limit=1,
    ),
    "OvisImageTransformer2DModel": _FLUX,
    "PixArtTransformer2DModel": _DIT,
    "PRXTransformer2DModel": Family(grid=grids.read_image_grid, extra_keys="first", layers=("blocks.*",)),
    "QwenImage21Transformer2DModel": Family(
        grid=grids.read_qwen_image_21_spec,
        position_input="img_mask",
        locate_target=positions.locate_in_image_slots,
        text="first",
        extra_keys="first",
        find_reference_keys=references.get_located_spans,
        layers=_JOINT_LAYERS,
    ),
    "QwenImageControlNetModel": _QWEN,
    "QwenImageTransformer2DModel": _QWEN,
    "SD3ControlNetModel": replace(_SD3, grid=grids.read_sd3_controlnet_grid),
    "SD3Transformer2DModel": _SD3,
    "UVit2DModel": Family(grid=grids.read_uvit_grid, layers=("transformer_layers.*.attn1",)),
    "ZImageControlNetModel": replace(
        _Z_IMAGE, layers=("noise_refiner.*", "control_noise_refiner.*", "control_layers.*")
    ),
    "ZImageTransformer2DModel": _Z_IMAGE,
    # UNets
    "ControlNetModel": _UNET,
    "ControlNetUnionModel": _UNET,
    "Kandinsky3UNet": replace(_UNET, layers=("*.attentions.0.attention",)),
    "StableCascadeUNet": Family(grid=grids.read_no_grid, extra_keys="last", layers=("*",)),
    # The second glob is for DeepFloyd IF and Kandinsky 2, whose keys begin with the text.
    "UNet2DConditionModel": replace(_UNET, extra_keys="first", layers=("*.attn1", "*.attentions.[0-9]")),
    "UNet2DModel": replace(_UNET, layers=("*",)),
    "UNetControlNetXSModel": _UNET,
}

SQUARE_PADDING_PROCESSORS = {"HunyuanVideo15AttnProcessor2_0"}
"""Stock processors that expand a key padding mask into a [seq_len, seq_len] mask."""
FLEX_MASK_PROCESSORS = {"AnyFlowCausalAttnProcessor"}
"""Stock processors that request FlexAttention, but need it only when they receive a `BlockMask`."""


def get_family(model: object) -> Family:
    """Return the entry of the model's class or of its nearest listed base class, or else `UNKNOWN_FAMILY`."""
    keys = (key for cls in type(model).__mro__ for key in (cls, cls.__name__))
    return next((FAMILIES[key] for key in keys if key in FAMILIES), UNKNOWN_FAMILY)


def get_family_by_class_names(class_names: tuple[str, ...]) -> Family:
    """Like `get_family`, given only the names of the model's class and of its bases, in method resolution order."""
    families_by_name = {key if isinstance(key, str) else key.__name__: family for key, family in FAMILIES.items()}
    return next((families_by_name[name] for name in class_names if name in families_by_name), UNKNOWN_FAMILY)
