"""diffusers' pipeline classes with tiny models, each with the call arguments for `NUM_STEPS` steps."""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import ones, randn

from tests.models import tiny, zoo
from tests.models.tiny import TEXT_LENGTH, build_model
from tests.models.zoo import build_tiny_model

NUM_STEPS, SIZE, NUM_FRAMES = 5, 32, 9
IMAGE, WHITE_MASK = Image.effect_noise((SIZE, SIZE), 50).convert("RGB"), Image.new("RGB", (SIZE, SIZE), "white")
VIDEO = [IMAGE] * NUM_FRAMES
HALF_STRENGTH = dict(num_inference_steps=2 * NUM_STEPS, strength=0.5)
SIGMAS = [1.0, 0.8, 0.6, 0.4, 0.2]


@dataclass
class PipelineCase:
    """A pipeline and its call arguments. One call runs through the schedule `schedule_count` times."""

    pipe: object
    arguments: dict
    schedule_count: int = 1

    def __call__(self, **changes):
        return self.pipe(**{**self.arguments, **changes})


def get_diffusers_class(name):
    if not hasattr(diffusers, name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    return getattr(diffusers, name)


def build_case(name, components, schedules=1, **arguments):
    """Build the pipeline class `name`, with None for missing components and the default arguments that it accepts."""
    cls = get_diffusers_class(name)
    accepted = inspect.signature(cls.__init__).parameters
    required = [key for key, x in accepted.items() if x.default is x.empty and key != "self"]
    components = {**dict.fromkeys(required), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **components}
    pipe = cls(**{key: x for key, x in components.items() if key in accepted})
    pipe.set_progress_bar_config(disable=True)
    text = dict(
        prompt_embeds=randn(1, TEXT_LENGTH, 8),
        pooled_prompt_embeds=randn(1, 8),
        prompt_embeds_2=randn(1, TEXT_LENGTH, 8),
    )
    for key in ("prompt_attention_mask", "prompt_embeds_mask", "prompt_embeds_mask_2"):
        text[key] = ones(1, TEXT_LENGTH, dtype=torch.long)
    defaults = dict(
        **text, **{f"negative_{key}": x for key, x in text.items()}, height=SIZE, width=SIZE, num_frames=NUM_FRAMES,
        num_inference_steps=NUM_STEPS, output_type="latent", image=IMAGE, mask_image=WHITE_MASK, control_image=IMAGE,
        prompt=None, max_area=SIZE**2, _auto_resize=False, generator=torch.Generator().manual_seed(0),
    )  # fmt: skip
    accepted = inspect.signature(pipe.__call__).parameters
    return PipelineCase(pipe, {key: x for key, x in {**defaults, **arguments}.items() if key in accepted}, schedules)


def build_image_encoder(kind="CLIP"):
    config = getattr(transformers, f"{kind}VisionConfig")(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=8, patch_size=4
    )
    processor = getattr(transformers, f"{kind}ImageProcessor")(size=dict(height=8, width=8), do_center_crop=False)
    return getattr(transformers, f"{kind}VisionModel")(config).eval(), processor


def build_wan_vae(name="AutoencoderKLWan", **config):
    sizes = dict(base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    return build_model(name, **{**sizes, **config})


def build_wan(name):
    components, arguments, config = dict(vae=build_wan_vae()), {}, {}
    is_skyreels = name.startswith("Sky")
    if is_skyreels:
        components["scheduler"] = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        )
    if name in ("WanImageToVideoPipeline", "SkyReelsV2ImageToVideoPipeline"):
        config["in_channels"] = 12
    if name in ("WanAnimatePipeline", "SkyReelsV2ImageToVideoPipeline"):
        components["image_encoder"], components["image_processor"] = build_image_encoder()
        config.update(image_dim=8, added_kv_proj_dim=32)
        arguments = dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), randn(1, 512, 8))
    if name == "WanVideoToVideoPipeline":
        arguments = dict(video=VIDEO, **HALF_STRENGTH)
    if name == "SkyReelsV2DiffusionForcingPipeline":
        arguments = dict(num_frames=13, base_num_frames=9, overlap_history=1, schedules=2)
    if name == "SkyReelsV2DiffusionForcingVideoToVideoPipeline":
        arguments = dict(video=VIDEO, base_num_frames=9, overlap_history=1)
    if name == "WanVACEPipeline":
        model = tiny.build_wan(name="WanVACETransformer3DModel", vace_layers=[0], vace_in_channels=2 * 4 + 64).model
    elif name == "WanAnimatePipeline":
        model = zoo.build_wan_animate(**config).model
        arguments.update(pose_video=VIDEO, face_video=VIDEO, segment_frame_length=5, schedules=2)
    else:
        model = build_tiny_model("SkyReelsV2Transformer3DModel" if is_skyreels else "WanTransformer3DModel", **config)
    return build_case(name, dict(components, transformer=model), **arguments)


def build_cogvideox(name):
    vae = build_model(
        "AutoencoderKLCogVideoX", block_out_channels=(2,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=1
    )
    channels = 8 if "ImageTo" in name or "Control" in name else 4
    model = build_tiny_model("CogVideoXTransformer3DModel", in_channels=channels, use_rotary_positional_embeddings=True)
    scheduler = diffusers.CogVideoXDPMScheduler() if "ImageTo" in name else diffusers.CogVideoXDDIMScheduler()
    components = dict(vae=vae, transformer=model, scheduler=scheduler)
    return build_case(
        name, components, video=VIDEO, control_video=VIDEO, **(HALF_STRENGTH if "VideoToVideo" in name else {})
    )


def build_hunyuan_video(name):
    vae = build_model(
        "AutoencoderKLHunyuanVideo", block_out_channels=(2,) * 4, latent_channels=4, layers_per_block=1,
        norm_num_groups=1, mid_block_add_attention=False,
    )  # fmt: skip
    if "Framepack" in name:
        config = dict(has_image_proj=True, image_proj_dim=8, has_clean_x_embedder=True)
        encoder, extractor = build_image_encoder("Siglip")
        components = dict(image_encoder=encoder, feature_extractor=extractor, vae=vae)
        model = build_tiny_model("HunyuanVideoFramepackTransformer3DModel", num_layers=1, **config)
        return build_case(name, dict(components, transformer=model), 2, latent_window_size=2, num_frames=9)
    config = {
        "HunyuanSkyreelsImageToVideoPipeline": dict(in_channels=8),
        "HunyuanVideoImageToVideoPipeline": dict(image_condition_type="token_replace"),
    }.get(name, {})
    return build_case(
        name, dict(vae=vae, transformer=build_tiny_model("HunyuanVideoTransformer3DModel", num_layers=1, **config))
    )


def build_hunyuan_video_15(name):
    vae = build_model("AutoencoderKLHunyuanVideo15", block_out_channels=(8,) * 5, latent_channels=4, layers_per_block=1)
    config = dict(in_channels=9, text_embed_2_dim=8, image_embed_dim=8, target_size=SIZE)
    model, (encoder, extractor) = (
        build_tiny_model("HunyuanVideo15Transformer3DModel", **config),
        build_image_encoder("Siglip"),
    )
    components = dict(vae=vae, transformer=model, image_encoder=encoder, feature_extractor=extractor)
    return build_case(name, dict(components, guider=diffusers.ClassifierFreeGuidance()))


def build_ltx(name):
    vae = build_model(
        "AutoencoderKLLTXVideo", latent_channels=4, block_out_channels=(4,) * 4, decoder_block_out_channels=(4,) * 4,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5,
    )  # fmt: skip
    components, size = dict(vae=vae, transformer=tiny.build_ltx().model), dict(height=64, width=64)
    if "Condition" in name:
        return build_case(
            name, components, **size, image=None, video=VIDEO, denoise_strength=0.5, num_inference_steps=2 * NUM_STEPS
        )
    if "Long" in name:
        components.update(scheduler=get_diffusers_class("LTXEulerAncestralRFScheduler")(), **build_t5_components())
        windows = dict(num_frames=33, temporal_tile_size=24, temporal_overlap=8)
        return build_case(name, components, 2, **size, **windows, prompt="a", prompt_embeds=None, sigmas=[*SIGMAS, 0.0])
    return build_case(name, components, **size)


def build_t5_components():
    import tokenizers

    word_level = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1}, "_"))
    config = transformers.T5Config(vocab_size=2, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_level, pad_token="_")
    return dict(tokenizer=tokenizer, text_encoder=transformers.T5EncoderModel(config).eval())


def build_ltx2_components():
    vae = build_model(
        "AutoencoderKLLTX2Video", latent_channels=4, block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 3,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4, spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )  # fmt: skip
    audio = build_model("AutoencoderKLLTX2Audio", base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8)
    from diffusers.pipelines.ltx2 import LTX2TextConnectors

    sizes = dict(num_attention_heads=1, attention_head_dim=8, num_layers=1, num_learnable_registers=None)
    sizes = {f"{kind}_connector_{key}": x for kind in ("video", "audio") for key, x in sizes.items()}
    connectors = LTX2TextConnectors(caption_channels=8, text_proj_in_factor=1, **sizes)
    model = tiny.build_ltx2(use_keyframes_abs_pos_embedding=True).model
    return dict(vae=vae, audio_vae=audio, connectors=connectors, transformer=model)


def build_ltx2(name):
    get_diffusers_class(name)
    components, arguments = (
        build_ltx2_components(),
        dict(height=64, width=64, spatio_temporal_guidance_blocks=[0], image_crf=0),
    )
    if "DFR" in name:
        arguments.update(sigmas=SIGMAS, num_frames=49)
    if "Refine" in name:
        from diffusers.pipelines.ltx2 import LTX2LatentUpsamplerModel

        base_output = build_ltx2("LTX2DFRPipeline")()
        config = dict(in_channels=4, mid_channels=32, num_blocks_per_stage=1, spatial_upsample=False)
        components["temporal_latent_upsampler"] = LTX2LatentUpsamplerModel(**config, temporal_upsample=True)
        components["scheduler"] = diffusers.LTXEulerAncestralRFScheduler()
        arguments.update(
            latents=base_output.frames, audio_latents=base_output.audio, keyframes_latents=base_output.keyframes
        )
        arguments.update(keyframe_positions=base_output.keyframe_positions, schedules=2)
    return build_case(name, components, **arguments)


def build_image_vae():
    return build_model(
        "AutoencoderKL", block_out_channels=(2,) * 4, down_block_types=("DownEncoderBlock2D",) * 4, latent_channels=1,
        up_block_types=("UpDecoderBlock2D",) * 4, norm_num_groups=1, shift_factor=0.1,
    )  # fmt: skip


def build_flux(name):
    channels = 264 if "Fill" in name else 8 if "Control" in name and "ControlNet" not in name else 4
    components = dict(
        vae=build_image_vae(),
        transformer=build_tiny_model("FluxTransformer2DModel", in_channels=channels, num_layers=1),
    )
    if "ControlNet" in name:
        components["controlnet"] = build_tiny_model("FluxControlNetModel", num_layers=1)
    return build_case(name, components, **get_strength_arguments(name))


def get_strength_arguments(name):
    return HALF_STRENGTH if "strength" in inspect.signature(get_diffusers_class(name).__call__).parameters else {}


def build_flux2(name):
    vae = build_model("AutoencoderKLFlux2", block_out_channels=(2,) * 4, latent_channels=1, norm_num_groups=1)
    config = dict(num_layers=1, timestep_guidance_channels=8, axes_dims_rope=(4,) * 4)
    model = build_tiny_model(
        "Flux2Transformer2DModel", **config, **(dict(guidance_embeds=False) if "Klein" in name else {})
    )
    large_inputs = dict(image=IMAGE.resize((64, 64)), mask_image=WHITE_MASK.resize((64, 64)), height=64, width=64)
    return build_case(name, dict(vae=vae, transformer=model), **large_inputs, **get_strength_arguments(name))


def build_qwen_image(name):
    """The editing pipelines enlarge their reference to a megapixel, so their VAE shrinks it further, by pooling."""
    level_count, config = 6 if "Edit" in name or "Layered" in name else 3, {}
    sizes = dict(dim_mult=[1] * (level_count + 1), temperal_downsample=[False] * level_count, base_dim=1, z_dim=2)
    sizes.update(latents_mean=[0.0] * 2, latents_std=[1.0] * 2)
    channels = dict(in_channels=8, out_channels=2)
    arguments = dict(height=4 * 2**level_count, width=4 * 2**level_count, **get_strength_arguments(name))
    if "Layered" in name:
        config = dict(use_layer3d_rope=True, use_additional_t_cond=True)
        sizes["input_channels"] = 4
        arguments.update(image=IMAGE.convert("RGBA"), layers=1, prompt="a", output_type="pt")
    components = dict(vae=build_wan_vae("AutoencoderKLQwenImage", **sizes))
    components["vae"]._encode = lambda x: F.avg_pool3d(x[:, :1], (1, 2**level_count, 2**level_count)).repeat(
        1, 4, 1, 1, 1
    )
    if "Layered" in name:
        components.update(build_t5_components())
        components["vae"]._decode = lambda z, **_: SimpleNamespace(sample=z.repeat(1, 2, 1, 1, 1))
    components["transformer"] = build_tiny_model("QwenImageTransformer2DModel", **channels, **config)
    if "ControlNet" in name:
        extra = dict(extra_condition_channels=4) if "Inpaint" in name else {}
        components["controlnet"] = build_tiny_model("QwenImageControlNetModel", **channels, **extra)
        arguments["control_mask"] = WHITE_MASK
    return build_case(name, components, **arguments)


def build_qwen_image_21(name):
    tokenizer = build_t5_components()["tokenizer"]
    tokenizer.tokenizer, tokenizer.apply_chat_template = tokenizer, lambda *args, **kwargs: [[0]]
    components = dict(transformer=build_tiny_model("QwenImage21Transformer2DModel"), processor=tokenizer)
    return build_case(name, components, image=None, height=64, width=64)


BUILDERS = {
    "Wan": build_wan, "SkyReels": build_wan, "CogVideoX": build_cogvideox, "HunyuanVideo15": build_hunyuan_video_15,
    "HunyuanVideo": build_hunyuan_video, "HunyuanSkyreels": build_hunyuan_video, "LTX2": build_ltx2,
    "LTX": build_ltx, "Flux2": build_flux2, "Flux": build_flux,
    "QwenImage21": build_qwen_image_21, "QwenImage": build_qwen_image,
}  # fmt: skip
"""Pipeline case builders, by class name prefix."""


def build_pipeline_case(name):
    return next(builder for prefix, builder in BUILDERS.items() if name.startswith(prefix))(name)


def build_modular_case(blocks, components, workflow=None, **arguments):
    """Build a modular pipeline from only its denoising blocks, without the encoders and decoders."""
    blocks = get_diffusers_class(blocks)().sub_blocks["denoise"]
    pipe = (blocks if workflow is None else blocks.sub_blocks[workflow]).init_pipeline()
    pipe.update_components(**{"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **components})
    accepted = {x.name for x in pipe.blocks.inputs}
    text = dict(
        prompt_embeds=randn(1, TEXT_LENGTH, 8),
        pooled_prompt_embeds=randn(1, 8),
        prompt_embeds_2=randn(1, TEXT_LENGTH, 8),
    )
    text |= dict.fromkeys(
        ("prompt_attention_mask", "prompt_embeds_mask", "prompt_embeds_mask_2"), ones(1, TEXT_LENGTH).long()
    )
    defaults = dict(
        **text, **{f"negative_{key}": x for key, x in text.items()}, batch_size=1, num_inference_steps=NUM_STEPS
    )
    defaults.update(height=64, width=64, num_frames=NUM_FRAMES)
    return PipelineCase(pipe, {key: x for key, x in {**defaults, **arguments}.items() if key in accepted})


def build_minimax_h3(workflow):
    scheduler = get_diffusers_class("MiniMaxH3Scheduler")
    model = build_tiny_model("MiniMaxH3Transformer3DModel", **zoo._MINIMAX, in_channels=24, audio_in_channels=32)
    components = {"transformer_ref" if workflow == "ref2va" else "transformer": model}
    arguments = dict(
        text_token_tags=ones(TEXT_LENGTH).long(), num_frames=124, num_inference_steps=NUM_STEPS + 1
    )  # This count includes the final sigma.
    if workflow != "t2va":
        arguments["condition_latents"] = [randn(1, 24, 1, 4, 4)]
    if workflow == "fl2va":
        arguments["keyframe_anchors"] = ("first",)
    if workflow == "ref2va":
        from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

        arguments.update(normalized_references=[MiniMaxH3ImageReference(IMAGE)], audio_condition_latents=[])
    components.update(scheduler=scheduler(), audio_scheduler=scheduler())
    return build_modular_case("MiniMaxH3Blocks", components, workflow, **arguments)


def build_modular_ltx2(blocks):
    components, text = build_ltx2_components(), {}
    del components["connectors"]
    for name, x in dict(prompt_embeds=randn(1, TEXT_LENGTH, 8), audio_prompt_embeds=randn(1, TEXT_LENGTH, 8)).items():
        text |= {f"connector_{name}": x, f"negative_connector_{name}": -x}
    text |= dict.fromkeys(
        ("connector_attention_mask", "negative_connector_attention_mask"), ones(1, TEXT_LENGTH).long()
    )
    return build_modular_case(blocks, components, **text, dtype=torch.float32)


def build_modular_wan(blocks="WanBlocks", config=(), **arguments):
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    model = build_tiny_model("WanTransformer3DModel", **{"in_channels": 16, "out_channels": 16, **dict(config)})
    return build_modular_case(blocks, dict(transformer=model, scheduler=scheduler), **arguments)


_HUNYUAN_15 = dict(in_channels=65, out_channels=32, text_embed_2_dim=8, image_embed_dim=8)
_FLUX_2 = dict(num_layers=1, axes_dims_rope=(4,) * 4)
MODULAR_BUILDERS = {
    "MiniMax-H3 t2va": lambda: build_minimax_h3("t2va"),
    "MiniMax-H3 fl2va": lambda: build_minimax_h3("fl2va"),
    "MiniMax-H3 ref2va": lambda: build_minimax_h3("ref2va"),
    "Wan": build_modular_wan,
    "Wan image to video": lambda: build_modular_wan(
        "WanImage2VideoAutoBlocks",
        dict(in_channels=36, image_dim=8, added_kv_proj_dim=32),
        image_condition_latents=randn(1, 20, 3, 8, 8),
        image_embeds=randn(1, 5, 8),
        **dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), randn(1, 512, 8)),
    ),
    "LTX": lambda: build_modular_case("LTXAutoBlocks", dict(transformer=tiny.build_ltx().model)),
    "LTX-2": lambda: build_modular_ltx2("LTX2AutoBlocks"),
    "LTX-2.5": lambda: build_modular_ltx2("LTX25AutoBlocks"),
    "HunyuanVideo 1.5": lambda: build_modular_case(
        "HunyuanVideo15AutoBlocks",
        dict(transformer=build_tiny_model("HunyuanVideo15Transformer3DModel", **_HUNYUAN_15)),
    ),
    "Flux image to image": lambda: build_modular_case(
        "FluxAutoBlocks",
        dict(transformer=build_tiny_model("FluxTransformer2DModel", in_channels=64, out_channels=64, num_layers=1)),
        image_latents=randn(1, 16, 8, 8),
        **HALF_STRENGTH,
    ),
    "Flux Kontext": lambda: build_modular_case(
        "FluxKontextAutoBlocks",
        dict(transformer=build_tiny_model("FluxTransformer2DModel", in_channels=64, out_channels=64, num_layers=1)),
        image_latents=randn(1, 16, 8, 8),
        max_area=64**2,
    ),
    "Flux 2 editing": lambda: build_modular_case(
        "Flux2AutoBlocks",
        dict(transformer=build_tiny_model("Flux2Transformer2DModel", **_FLUX_2, timestep_guidance_channels=8)),
        image_latents=[randn(1, 4, 4, 4)],
    ),
    "Flux 3 editing": lambda: build_modular_case(
        "Flux3AutoBlocks",
        dict(
            transformer=build_tiny_model("Flux3Transformer2DModel", **_FLUX_2, cond_in_channels=4, timestep_channels=8)
        ),
        image_cond_latents=[randn(1, 4, 4, 4)],
    ),
    "Qwen-Image editing": lambda: build_modular_case(
        "QwenImageEditAutoBlocks",
        dict(transformer=build_tiny_model("QwenImageTransformer2DModel", in_channels=16)),
        image_latents=randn(1, 4, 1, 8, 8),
    ),
    "Qwen-Image 2.1": lambda: build_modular_case(
        "QwenImage21AutoBlocks",
        dict(transformer=build_tiny_model("QwenImage21Transformer2DModel")),
        **dict.fromkeys(("image_pad_mask", "negative_image_pad_mask"), torch.zeros(1, TEXT_LENGTH, dtype=torch.bool)),
    ),
    "Qwen-Image image to image": lambda: build_modular_case(
        "QwenImageAutoBlocks",
        dict(transformer=build_tiny_model("QwenImageTransformer2DModel", in_channels=16)),
        image_latents=randn(1, 4, 1, 8, 8),
        **HALF_STRENGTH,
    ),
}
