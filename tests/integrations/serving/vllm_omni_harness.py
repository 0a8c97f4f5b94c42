"""Runs vLLM-Omni's denoising loops on tiny models, on a CPU. No server, loader, text encoder or VAE takes part.

vLLM-Omni has no CPU platform, so the platform's backend lookup and its choice of the SDPA method are mocked.
"""

import contextlib
from unittest import mock

import torch
import vllm_omni.platforms
from diffusers import FlowMatchEulerDiscreteScheduler
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm_omni.diffusion import forward_context, registry
from vllm_omni.diffusion.attention import selector
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig, TransformerConfig
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.diffusion.models.minimax_h3 import denoise_loop, minimax_h3_transformer, packed_sequence
from vllm_omni.diffusion.models.wan2_2.pipeline_wan2_2 import Wan22Pipeline
from vllm_omni.diffusion.models.wan2_2.wan2_2_transformer import WanTransformer3DModel
from vllm_omni.plugins import load_omni_general_plugins

from tests.integrations.serving import common

MASKS_H3_PADDING = True
# Keyword arguments of `generate_wan`, each with a grid and the padding that two ranks add to it.
ULYSSES_CASES = [({}, (3, 9, 15), 1), ({}, (4, 7, 15), 0)]


def initialize(rank, world_size, store_path):
    """Load the installed plug-ins and create the process groups, as a worker of vLLM-Omni does."""
    load_omni_general_plugins()
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=world_size)
    with _configure_engine(False):
        parallel_state.init_distributed_environment(world_size, rank, f"file://{store_path}", rank, "gloo")
        parallel_state.initialize_model_parallel(
            sequence_parallel_size=world_size, ulysses_degree=world_size, backend="gloo"
        )


@contextlib.contextmanager
def _configure_engine(is_selected, model_config=None):
    """Activate a configuration that selects TORCH_SDPA. Unless `is_selected`, the plug-in's override is ignored."""

    def get_backend_path(selected_backend, **_):
        member = DiffusionAttentionBackendEnum[selected_backend]
        return member.get_path() if is_selected else member.value

    config = OmniDiffusionConfig(
        parallel_config=DiffusionParallelConfig(ulysses_degree=torch.distributed.get_world_size()),
        diffusion_attention_config={"default": {"backend": "TORCH_SDPA"}},
        tf_model_config=TransformerConfig.from_dict(model_config or {}),
    )
    vllm_config = VllmConfig(device_config=DeviceConfig("cpu"))
    selector._cached_get_backend_cls.cache_clear()
    with (
        mock.patch.object(
            vllm_omni.platforms.current_omni_platform, "get_diffusion_attn_backend_cls", get_backend_path
        ),
        mock.patch.object(SDPAImpl, "forward", SDPAImpl.forward_cuda),
        set_current_vllm_config(vllm_config),
        set_current_diffusion_config(config),
        forward_context.set_forward_context(vllm_config=vllm_config, omni_diffusion_config=config),
        torch.no_grad(),
    ):
        yield config


def generate_wan(is_selected, grid, compile_backend=None, **sizes):
    """Denoise with classifier-free guidance, on attnproc if `is_selected` and otherwise on vLLM-Omni's SDPA."""
    with _configure_engine(is_selected) as config:
        pipeline = Wan22Pipeline.__new__(Wan22Pipeline)
        torch.nn.Module.__init__(pipeline)
        pipeline.od_config, pipeline.expand_timesteps, pipeline.is_dmd = config, False, False
        pipeline.transformer = common.initialize_weights(WanTransformer3DModel(**common.WAN_CONFIG | sizes))
        pipeline.transformer_2, pipeline.scheduler = None, FlowMatchEulerDiscreteScheduler(shift=5.0)
        pipeline.scheduler.set_timesteps(common.NUM_STEPS)
        pipeline._num_timesteps = common.NUM_STEPS  # The pipeline's forward sets this before it calls `diffuse`.
        registry._apply_sequence_parallel_if_enabled(pipeline, config)
        if compile_backend is not None:
            for block in pipeline.transformer.blocks:
                block.compile(backend=compile_backend)
        latents = common.create_noise(1, 4, grid[0], 2 * grid[1], 2 * grid[2])
        prompts = [common.create_noise(1, 8, common.TEXT_DIM, seed=seed) for seed in (1, 2)]
        return pipeline.diffuse(latents, pipeline.scheduler.timesteps, *prompts, 2.0, 2.0, None, torch.float32, {})


def generate_h3(is_selected, grid):
    """Run MiniMax-H3's loop, and return the video tokens."""
    with _configure_engine(is_selected, common.H3_CONFIG) as config:
        model = common.initialize_weights(minimax_h3_transformer.MiniMaxH3DiTModel(config))
        registry._apply_sequence_parallel_if_enabled(torch.nn.ModuleDict({"transformer": model}), config)
        inputs = common.create_h3_inputs(
            denoise_loop.MiniMaxH3DenoiseBranch, packed_sequence.minimax_h3_packed_sequence, grid
        )
        return denoise_loop.minimax_h3_denoise_loop(model=model, **inputs)[0]


def hide_steps():
    """Return a context in which Wan's pipeline publishes no step, as most other pipelines do."""
    return mock.patch.object(Wan22Pipeline, "record_denoise_step")


def run_layer(is_selected, q, k, v, is_causal):
    """Call an attention layer that belongs to no transformer block."""
    with _configure_engine(is_selected):
        return Attention(q.shape[2], q.shape[3], is_causal, 0.3, k.shape[2])(q, k, v)


def build_ring_layer():
    """Build an attention layer on attnproc, with a configuration for a ring of two ranks."""
    with _configure_engine(True) as config, mock.patch.object(config.parallel_config, "ring_degree", 2):
        return Attention(common.NUM_HEADS, common.HEAD_DIM, False, 1.0)
