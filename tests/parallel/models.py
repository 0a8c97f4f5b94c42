"""Tiny models whose sequences span several blocks and whose shards end inside a block.

Each `build_*` function returns (model, inputs, cp_plan).
"""

import diffusers
import torch
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

from tests import reference
from tests.models import zoo

SPLIT_DIM_1, SPLIT_DIM_0 = ContextParallelInput(split_dim=1), ContextParallelInput(split_dim=0)
SPLIT_JOINT = {"hidden_states": SPLIT_DIM_1, "encoder_hidden_states": SPLIT_DIM_1}
GATHER = ContextParallelOutput(gather_dim=1)
BLOCK_CONFIG = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}


def randn(*shape):
    return reference.randn(*shape, seed=sum(shape), dtype=torch.float32)


def make_padding_mask(text_len):
    return torch.arange(text_len) < torch.tensor([[text_len - 3], [2]])


def build_wan(grid=(6, 9, 14), num_heads=4, head_dim=16):
    model = diffusers.WanTransformer3DModel(
        patch_size=(1, 1, 1), num_attention_heads=num_heads, attention_head_dim=head_dim, in_channels=4, out_channels=4,
        text_dim=8, freq_dim=8, ffn_dim=16, num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    inputs = {"hidden_states": randn(1, 4, *grid), "encoder_hidden_states": randn(1, 12, 8)}
    return model, inputs | {"timestep": torch.tensor([500])}, None


def build_wan_with_split_text():
    model, inputs, _ = build_wan()
    return model, inputs, model._cp_plan | {"blocks.*": {"encoder_hidden_states": SPLIT_DIM_1}}


def build_flux(height=20, width=29, text_len=44):
    model = diffusers.FluxTransformer2DModel(
        **BLOCK_CONFIG, in_channels=4, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    inputs = {
        "hidden_states": randn(1, height * width, 4),
        "encoder_hidden_states": randn(1, text_len, 8),
        "pooled_projections": randn(1, 8),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(height) * 1.0, torch.arange(width) * 1.0),
        "txt_ids": torch.zeros(text_len, 3),
    }
    return model, inputs, None


def build_ltx():
    """The text is sharded too, and its padding is an additive mask."""
    model = diffusers.LTXVideoTransformer3DModel(
        **BLOCK_CONFIG, in_channels=4, out_channels=4, cross_attention_dim=32, caption_channels=8
    )
    inputs = {"hidden_states": randn(2, 600, 4), "encoder_hidden_states": randn(2, 12, 8)}
    inputs |= {"timestep": torch.tensor([500, 500]), "encoder_attention_mask": make_padding_mask(12)}
    return model, inputs | {"num_frames": 6, "height": 10, "width": 10}, None


def build_hunyuan():
    """The text comes last, and the mask is built before the sequence is sharded."""
    model = diffusers.HunyuanVideoTransformer3DModel(
        **BLOCK_CONFIG, in_channels=4, out_channels=4, num_single_layers=1, num_refiner_layers=1, patch_size=1,
        guidance_embeds=False, text_embed_dim=8, pooled_projection_dim=8, rope_axes_dim=(4, 6, 6),
    )  # fmt: skip
    inputs = {"hidden_states": randn(2, 4, 6, 10, 10), "encoder_hidden_states": randn(2, 12, 8)}
    inputs |= {"timestep": torch.tensor([500, 500]), "encoder_attention_mask": make_padding_mask(12)}
    rope = ContextParallelInput(split_dim=0, split_output=True)
    plan = {"rope": {0: rope, 1: rope}, "transformer_blocks.0": SPLIT_JOINT, "proj_out": GATHER}
    return model, inputs | {"pooled_projections": randn(2, 8)}, plan


def build_cogvideox():
    """The text comes first, and the stock processor does not support context parallelism."""
    model = diffusers.CogVideoXTransformer3DModel(
        **BLOCK_CONFIG, in_channels=4, out_channels=4, time_embed_dim=8, text_embed_dim=8, patch_size=1,
        sample_width=10, sample_height=10, sample_frames=21, max_text_seq_length=12,
        use_rotary_positional_embeddings=True,
    )  # fmt: skip
    angles = randn(600, 8).repeat_interleave(2, 1)
    inputs = {"hidden_states": randn(1, 6, 4, 10, 10), "encoder_hidden_states": randn(1, 12, 8)}
    plan = {
        "": {"image_rotary_emb": [SPLIT_DIM_0, SPLIT_DIM_0]},
        "transformer_blocks.0": SPLIT_JOINT,
        "proj_out": GATHER,
    }
    return model, inputs | {"timestep": torch.tensor([500]), "image_rotary_emb": (angles.cos(), angles.sin())}, plan


def build_minimax_h3():
    """Text, key frames, audio and video are sharded as one sequence."""
    case = zoo.build_minimax_h3(text=8)
    return case.model, case.inputs, None


def build_helios():
    """Each layer shards its own input, including the history frames."""
    case = zoo.build_helios()
    absent_blocks = tuple(f"blocks.{i}." for i in range(2, 40))  # The model's plan lists 40 blocks.
    return (
        case.model,
        case.inputs,
        {name: x for name, x in case.model._cp_plan.items() if not name.startswith(absent_blocks)},
    )


def build_pan2():
    case = zoo.build_pan2()
    return case.model, case.inputs | {"encoder_hidden_states": randn(2, 12, 8)}, None
