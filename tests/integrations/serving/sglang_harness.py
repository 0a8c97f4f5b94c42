"""Runs SGLang's denoising loops on tiny models, on a CPU. No server, loader, text encoder or VAE takes part.

SGLang's runtime is imported inside the functions, so that the plug-ins load first, as they do in a worker.
"""

import dataclasses
import functools
import os
from unittest import mock

import torch
from sglang.multimodal_gen.runtime.platforms import plugins

from tests.integrations.serving import common

MASKS_H3_PADDING = False  # SGLang packs MiniMax-H3's padding as a separate sequence.
# Keyword arguments of `generate_wan`, each with a grid and the padding that two ranks add to it.
ULYSSES_CASES = [({}, (3, 9, 15), 1), ({"shard_frames": True}, (4, 7, 15), 0)]


def initialize(rank, world_size, store_path):
    """Load the installed plug-ins and create the process groups, as a worker of SGLang does."""
    plugins.apply_plugin_hooks()
    from sglang.multimodal_gen.runtime.distributed import parallel_state

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    parallel_state.maybe_init_distributed_environment_and_model_parallel(
        tp_size=1, sp_size=world_size, ulysses_degree=world_size, distributed_init_method=f"file://{store_path}"
    )


def _set_server_args(pipeline_config, is_selected):
    from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

    backend = "sparge_attn" if is_selected else "torch_sdpa"
    server_args = ServerArgs(model_path="", pipeline_config=pipeline_config, attention_backend=backend)
    set_global_server_args(server_args)
    return server_args


def generate_wan(is_selected, grid, shard_frames=False, compile_backend=None, **sizes):
    """Denoise with classifier-free guidance, on attnproc if `is_selected` and otherwise on SGLang's SDPA."""
    from sglang.multimodal_gen.configs.pipeline_configs.wan import WanT2V480PConfig
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.runtime.models.dits.wanvideo import WanTransformer3DModel
    from sglang.multimodal_gen.runtime.models.schedulers import scheduling_flow_match_euler_discrete as schedulers
    from sglang.multimodal_gen.runtime.pipelines_core import Req
    from sglang.multimodal_gen.runtime.pipelines_core.stages.denoising import DenoisingStage

    config = WanT2V480PConfig(dit_precision="fp32")
    config.dit_config.arch_config = dataclasses.replace(config.dit_config.arch_config, **common.WAN_CONFIG | sizes)
    server_args = _set_server_args(config, is_selected)
    model = common.initialize_weights(WanTransformer3DModel(config.dit_config, {}))
    if compile_backend is not None:
        for block in model.blocks:
            block.compile(backend=compile_backend)
    scheduler = schedulers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    scheduler.set_timesteps(common.NUM_STEPS)
    latents = common.create_noise(1, 4, grid[0], 2 * grid[1], 2 * grid[2])
    request = Req(sampling_params=SamplingParams(num_inference_steps=common.NUM_STEPS, guidance_scale=2.0))
    request.prompt_embeds = [common.create_noise(1, 8, common.TEXT_DIM, seed=1)]
    request.negative_prompt_embeds = [common.create_noise(1, 8, common.TEXT_DIM, seed=2)]
    request.latents, request.raw_latent_shape = latents, latents.shape
    request.scheduler, request.timesteps = scheduler, scheduler.timesteps
    request.do_classifier_free_guidance, request.enable_sequence_shard = True, not shard_frames
    stage = DenoisingStage(model, scheduler)
    with mock.patch.object(stage, "_manage_dit_use_site"):  # This offloading needs a whole pipeline.
        return stage.forward(request, server_args).latents


def generate_h3(is_selected, grid):
    """Run MiniMax-H3's loop through its stage's forward method, and return the video tokens."""
    from sglang.multimodal_gen.configs.pipeline_configs.minimax_h3 import MiniMaxH3PipelineConfig
    from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
    from sglang.multimodal_gen.runtime.layers import usp
    from sglang.multimodal_gen.runtime.models.dits.minimax_h3 import MiniMaxH3DiTModel
    from sglang.multimodal_gen.runtime.pipelines_core import Req
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.minimax_h3 import (
        denoise_loop,
        packed_sequence,
    )
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.minimax_h3.stages import denoising

    config = MiniMaxH3PipelineConfig()
    config.dit_config.arch_config = dataclasses.replace(config.dit_config.arch_config, **common.H3_CONFIG)
    _set_server_args(config, is_selected)
    model = common.initialize_weights(MiniMaxH3DiTModel(config.dit_config, {}))
    stage, request = denoising.MiniMaxH3DenoisingStage(model), Req(sampling_params=SamplingParams())
    inputs = common.create_h3_inputs(
        denoise_loop.MiniMaxH3DenoiseBranch, packed_sequence.minimax_h3_packed_sequence, grid
    )
    forward = functools.partial(stage._forward_dit, batch=request, num_steps=common.NUM_STEPS)
    # On a CPU platform, the Ulysses exchange would call a compiled kernel from a package that is not installed.
    platform = mock.Mock(wraps=usp.current_platform, is_cpu=lambda: False)
    with torch.no_grad(), mock.patch.object(usp, "current_platform", platform):
        return denoise_loop.minimax_h3_denoise_loop(model=model, model_forward=forward, **inputs)[0]


def hide_steps():
    """Return a context in which the standard stage runs without the plug-in's wrapper, as other stages do."""
    from sglang.multimodal_gen.runtime.pipelines_core.stages.denoising import DenoisingStage

    return mock.patch.object(DenoisingStage, "_run_denoising_step", DenoisingStage._run_denoising_step.__wrapped__)


def run_layer(is_selected, q, k, v, is_causal):
    """Call an attention layer that belongs to no transformer block."""
    from sglang.multimodal_gen.configs.pipeline_configs.wan import WanT2V480PConfig
    from sglang.multimodal_gen.runtime.layers.attention import LocalAttention
    from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context

    _set_server_args(WanT2V480PConfig(), is_selected)
    with set_forward_context(0, None):
        return LocalAttention(q.shape[2], q.shape[3], k.shape[2], softmax_scale=0.3, causal=is_causal)(q, k, v)


def build_ring_layer():
    """Build an attention layer on attnproc, with a mocked ring of two ranks."""
    from sglang.multimodal_gen.configs.pipeline_configs.wan import WanT2V480PConfig
    from sglang.multimodal_gen.runtime.layers.attention import layer

    _set_server_args(WanT2V480PConfig(), True)
    with mock.patch.object(layer, "get_ring_parallel_world_size", return_value=2):
        return layer.USPAttention(common.NUM_HEADS, common.HEAD_DIM)
