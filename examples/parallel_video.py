"""Generate one MiniWan clip with its tokens split across ranks.

torchrun --standalone --nproc-per-node 2 examples/parallel_video.py --check
torchrun --standalone --nproc-per-node 4 examples/parallel_video.py --ring 2 --method sla
"""

import argparse
import math
import time
from pathlib import Path
from unittest import mock

import miniwan
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, WanPipeline
from diffusers.utils import export_to_gif, numpy_to_pil
from parallel_setup import init_sequence_mesh

import attnproc

METHODS = {
    "dense": attnproc.DenseProcessor(),
    "svg": attnproc.SparseSVGProcessor(min_tokens=0),
    "cluster": attnproc.SparseClusterProcessor(min_tokens=0),
    "sla": attnproc.SparseSLAProcessor(min_tokens=0),
    "radial": attnproc.SparseRadialProcessor(min_tokens=0),
}


def load_pipeline(method: str, device: torch.device) -> WanPipeline:
    """Load MiniWan on `device` with the processor `METHODS[method]`."""
    pipe = miniwan.load(str(device), torch.bfloat16 if device.type == "cuda" else torch.float32)
    pipe.set_progress_bar_config(disable=dist.get_rank() > 0)
    pipe.transformer.set_attn_processor(METHODS[method])
    return pipe


def main() -> None:
    """Generate one clip with context parallelism, and write it from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ring", type=int, default=1, help="ring degree; the Ulysses degree is world size / ring")
    parser.add_argument("--method", choices=METHODS, default="svg", help="svg needs --ring 1")
    parser.add_argument("--grid", type=int, nargs=3, default=(12, 16, 24), metavar=("FRAMES", "ROWS", "COLUMNS"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--check", action="store_true", help="also generate in one process, and compare")
    parser.add_argument("--output", type=Path, default=Path("parallel.gif"))
    args = parser.parse_args()
    with init_sequence_mesh(parser, args.ring) as (mesh, device):
        if mesh.size() < 2 or math.prod(args.grid) % mesh.size():
            parser.error("the world size must be at least 2 and must divide the number of tokens in --grid")
        ring, ulysses = mesh.shape
        pipe = load_pipeline(args.method, device)
        if device.type == "cuda":
            pipe.transformer.enable_parallelism(config=ContextParallelConfig(ring, ulysses))
        else:  # diffusers would build a mesh of GPUs and divide by the GPU count, which is 0.
            with mock.patch.object(torch.accelerator, "device_count", return_value=1):
                pipe.transformer.enable_parallelism(config=ContextParallelConfig(ring, ulysses, mesh=mesh))

        start = time.perf_counter()
        video = miniwan.generate(pipe, grid=args.grid, steps=args.steps).cpu()  # The same seed on every rank.
        if dist.get_rank() > 0:
            return
        sparse_calls = sum(row.sparse_calls for row in attnproc.report(pipe).values())
        print(f"ring {ring} x Ulysses {ulysses}: {time.perf_counter() - start:.1f} s, {sparse_calls} sparse calls")
        export_to_gif(numpy_to_pil(video.permute(1, 2, 3, 0).numpy()), str(args.output))
        print(f"wrote {args.output}")
        if args.check:
            expected = miniwan.generate(load_pipeline(args.method, device), grid=args.grid, steps=args.steps).cpu()
            print(f"PSNR against one process: {miniwan.compute_psnr(video, expected):.1f} dB")


if __name__ == "__main__":
    main()
