"""Times a sparse step of the ComfyUI node beside ComfyUI's default attention and comfy-kitchen's Sol-Attn.

    PYTHONPATH=path/to/ComfyUI python examples/comfyui_speed.py

The model is two blocks of Wan 14B with random weights. Without a GPU a tiny model replaces it, and the times
are meaningless.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from comfy.cli_args import args
from torch import Tensor

from attnproc.integrations.comfyui import AttnprocAttention

ON_GPU = torch.cuda.is_available()
MODEL_CONFIG = dict(dim=5120, ffn_dim=13824, num_heads=40) if ON_GPU else dict(dim=256, ffn_dim=64, num_heads=2)
LATENT_SHAPES = {"480p": (21, 60, 104), "720p": (21, 90, 160)} if ON_GPU else {"tiny": (3, 32, 32)}
DENSITY, NUM_ROUNDS = 0.15, 5


def build_model() -> Any:
    """Return a ComfyUI `ModelPatcher` for a two-block Wan model with random weights."""
    args.cpu = not ON_GPU  # ComfyUI selects its device at import time.
    from comfy import model_management, model_patcher, supported_models

    device, config_class = model_management.get_torch_device(), supported_models.WAN21_T2V
    config = config_class(config_class.unet_config | MODEL_CONFIG | dict(in_dim=16, num_layers=2))
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model({}, device=device)
    for name, weight in model.diffusion_model.named_parameters():
        is_norm_scale = weight.ndim == 1 and "norm" in name and not name.endswith("bias")
        values = torch.randn(weight.shape, device=device) * 0.5 / max(weight[0].numel(), 256) ** 0.5
        weight.data = (values + is_norm_scale).to(weight.dtype)
    return model_patcher.ModelPatcher(model, device, device)


def run_sol_attn(default: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    """A ComfyUI attention override that runs Sol-Attn on self-attention, and `default` on cross-attention.

    It keeps 256 individual keys in addition to its blocks, as ComfyUI's Sol-Attn node does by default.
    """
    import comfy_kitchen

    if q.shape != k.shape:
        return default(q, k, v, heads, **options)
    q, k, v = (x.unflatten(2, (heads, -1)).bfloat16() for x in (q, k, v))
    out = comfy_kitchen.sol_attn(q, k, v, tau=1.3, sink_blocks=[0, 0], sink_q=[0, 0], topk_ratio=DENSITY, token_aug=256)
    return out.flatten(2)


@torch.inference_mode()
def time_steps(model: Any, backend: str, noise: Tensor) -> tuple[list[float], int]:
    """Sample 3 steps with `backend`. Return the seconds of each step but the first, and the peak GPU bytes."""
    from comfy.sample import sample

    def record_timestamp(*_: object) -> None:
        (torch.cuda if ON_GPU else torch.cpu).synchronize()
        timestamps.append(time.perf_counter())

    timestamps: list[float] = []
    os.environ["ATTNPROC_BACKEND"], conditioning = backend, [[torch.randn(1, 512, 4096), {}]]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    options = {"callback": record_timestamp, "disable_pbar": True, "seed": 0}
    sample(model, noise, 3, 1.0, "euler", "simple", conditioning, conditioning, 0 * noise, **options)
    step_seconds = [end - start for start, end in itertools.pairwise(timestamps)]
    return step_seconds, torch.cuda.max_memory_allocated() if ON_GPU else 0


def main() -> None:
    """Print the median step time, speed-up and peak memory of each attention implementation at each size."""
    torch.manual_seed(0)
    stock = build_model()
    with_sol_attn = stock.clone()
    with_sol_attn.model_options["transformer_options"]["optimized_attention_override"] = run_sol_attn
    (with_attnproc,) = AttnprocAttention().patch(stock, sparsity=1 - DENSITY, start=0.0, dense_layers=0, min_tokens=0)
    candidates = {"ComfyUI": (stock, "auto"), "Sol-Attn": (with_sol_attn, "auto"), "the node": (with_attnproc, "auto")}
    if ON_GPU:
        candidates["the node on mma"] = with_attnproc, "mma"
    for title, shape in LATENT_SHAPES.items():
        noise = torch.randn(1, 16, *shape)
        # The first round is discarded: it compiles the kernels and warms up the GPU.
        rounds = [{name: time_steps(*x, noise) for name, x in candidates.items()} for _ in range(1 + NUM_ROUNDS)][1:]
        seconds = {name: statistics.median(x for results in rounds for x in results[name][0]) for name in candidates}
        for name, median_seconds in seconds.items():
            speedup, peak_gb = seconds["ComfyUI"] / median_seconds, rounds[-1][name][1] / 1e9
            print(f"{title}  {name:16}{1e3 * median_seconds:7.1f} ms  {speedup:.2f}x  {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
