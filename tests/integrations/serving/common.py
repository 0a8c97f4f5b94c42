"""The sizes, recipes and call recording that the tests of both engines share."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import attnproc
from attnproc.runtime.runner import LayerRunner

NUM_STEPS, NUM_BLOCKS, NUM_HEADS, HEAD_DIM, TEXT_DIM = 4, 3, 2, 32, 16
WAN_CONFIG = {
    "num_attention_heads": NUM_HEADS,
    "attention_head_dim": HEAD_DIM,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": TEXT_DIM,
    "freq_dim": 16,
    "ffn_dim": 32,
    "num_layers": NUM_BLOCKS,
}
# As in the released model, the hidden size differs from the total size of the heads.
H3_CONFIG = {
    "num_layers": NUM_BLOCKS,
    "token_refiner_num_layers": 1,
    "hidden_size": 48,
    "num_attention_heads": NUM_HEADS,
    "attention_head_dim": HEAD_DIM,
    "ffn_hidden_size": 32,
    "text_dim": TEXT_DIM,
    "timestep_input_dim": 16,
    "time_embed_hidden_size": 16,
    "time_embed_dim": 16,
    "adaln_out_features": 18 * 48,
    "final_adaln_out_features": 2 * 48,
    "rope_inv_freq_len": 4,
}
H3_TEXT_LEN, H3_AUDIO_FRAMES = 7, 5
H3_SIGMAS = torch.linspace(1, 0, NUM_STEPS + 1).tolist()
# The engines must neither look up this host's address nor contact a hub or a statistics server.
OFFLINE_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class SparseCall(NamedTuple):
    step: int
    block: int
    branch: int
    layout: attnproc.TokenLayout


@contextlib.contextmanager
def record_sparse_calls():
    """Yield a list that receives a `SparseCall` for each sparse call inside the context."""
    calls, record_call = [], LayerRunner.record_call

    def append_call(runner, context, route, plan):
        record_call(runner, context, route, plan)
        if plan is not None:
            info = context.forward.step_info
            calls.append(SparseCall(info.step, context.layer_info.block_index, info.branch, route.layout))

    with mock.patch.object(LayerRunner, "record_call", append_call):
        yield calls


@contextlib.contextmanager
def use_recipe(recipe):
    """Save a recipe or processor to a new file, and point ATTNPROC_RECIPE to it inside the context."""
    with tempfile.TemporaryDirectory() as directory:
        attnproc.save(recipe, path := Path(directory, "recipe.json"))
        with mock.patch.dict(os.environ, ATTNPROC_RECIPE=str(path)):
            yield


def create_processor(sparsity, **arguments):
    """Return a Cluster processor that is sparse at any length, after half of the steps and the first block."""
    return attnproc.SparseClusterProcessor(sparsity=sparsity, **{"dense_steps": 0.5, "min_tokens": 0} | arguments)


def create_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def initialize_weights(model):
    """Fill the parameters, which the engines leave uninitialized, with seeded values of a useful scale."""
    for seed, (name, x) in enumerate(model.state_dict().items()):
        noise = create_noise(*x.shape, seed=seed)
        if name.endswith(("norm_q.weight", "q_norm.weight")):
            x.fill_(3)  # Peaked attention makes the output sensitive to which blocks are computed.
        elif "norm" in name and x.ndim == 1 and name.endswith("weight"):
            x.fill_(1)
        else:
            x.copy_(noise / (x.numel() / len(x)) ** 0.5)
    return model.eval()


def create_h3_inputs(branch_class, create_packing, grid):
    """Return the arguments of either engine's MiniMax-H3 loop, for a video of `grid` tokens with text and audio."""
    frames, rows, columns = grid
    packing = create_packing(
        text_len=H3_TEXT_LEN,
        latent_t=frames,
        latent_h=2 * rows,
        latent_w=2 * columns,
        audio_t=H3_AUDIO_FRAMES,
        include_keyframe_cond=False,
    )
    text, device = create_noise(H3_TEXT_LEN, TEXT_DIM).bfloat16(), torch.device("cpu")
    return {
        "positive": branch_class(packed=packing, text_embeddings=text, token_tags=packing["token_tags"], device=device),
        "initial_video_rows": create_noise(frames * rows * columns, 96),
        "initial_audio_rows": create_noise(2 * H3_AUDIO_FRAMES, 32),
        "keyframe_cond_rows": None,
        "sigmas_video": H3_SIGMAS,
        "sigmas_audio": H3_SIGMAS,
        "device": device,
    }
