"""Generate one clip with stock attention and then with sparse attention, and write the two side by side as a GIF.

python examples/demo.py
python examples/demo.py --checkpoint Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt "A cat walks on the grass"
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import miniwan
import torch
from diffusers import AutoencoderKLWan, WanPipeline

import attnproc

METHODS = {
    "svg": attnproc.SparseSVGProcessor,
    "cluster": attnproc.SparseClusterProcessor,
    "sla": attnproc.SparseSLAProcessor,
    "rainfusion": attnproc.SparseRainFusionProcessor,
}
ON_GPU = torch.cuda.is_available()


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--method", choices=METHODS, default="svg")
    parser.add_argument(
        "--sparsity", type=float, help="the fraction of attention blocks to skip (default: the method's)"
    )
    parser.add_argument("--steps", type=parse_positive_int, help="denoising steps")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("demo.gif"))
    group = parser.add_argument_group("MiniWan, the small model in this directory")
    group.add_argument("--scene", choices=miniwan.SCENES, default="day")
    group.add_argument(
        "--grid", type=parse_positive_int, nargs=3, metavar=("FRAMES", "ROWS", "COLUMNS"), help="in tokens"
    )
    group = parser.add_argument_group("a released Wan text-to-video model")
    group.add_argument("--checkpoint", help="its name on the Hugging Face Hub, or its directory")
    group.add_argument("--prompt", default="A cat walks on the grass, realistic")
    group.add_argument(
        "--size", type=parse_positive_int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"), default=(81, 480, 832)
    )
    group.add_argument("--offload", action="store_true", help="keep idle models in host memory")
    return parser


def load_miniwan(options: argparse.Namespace) -> tuple[WanPipeline, dict[str, Any]]:
    """Return MiniWan's pipeline and the keyword arguments for `attnproc.compare`."""
    pipe = miniwan.load("cuda", torch.bfloat16) if ON_GPU else miniwan.load()
    grid, num_steps = ((20, 24, 40), 20) if ON_GPU else ((12, 16, 24), 10)
    kwargs = miniwan.make_pipeline_kwargs(
        pipe, options.scene, 2, options.seed, options.grid or grid, options.steps or num_steps
    )
    return pipe, {**kwargs, "decode": miniwan.decode}


def load_checkpoint(options: argparse.Namespace) -> tuple[WanPipeline, dict[str, Any]]:
    """Return the Wan pipeline `options.checkpoint` and the keyword arguments for `attnproc.compare`."""
    vae = AutoencoderKLWan.from_pretrained(options.checkpoint, subfolder="vae", torch_dtype=torch.float32)
    pipe = WanPipeline.from_pretrained(options.checkpoint, vae=vae, torch_dtype=torch.bfloat16)
    if ON_GPU and options.offload:
        pipe.enable_model_cpu_offload()
    elif ON_GPU:
        pipe.to("cuda")
    kwargs = dict(zip(("num_frames", "height", "width"), options.size, strict=True))
    generator = torch.Generator().manual_seed(options.seed)
    return pipe, dict(kwargs, prompt=options.prompt, num_inference_steps=options.steps or 50, generator=generator)


def main(argv: Sequence[str] | None = None) -> None:
    """Compare stock attention with `--method`, print the table, and write the GIF to `--output`."""
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.output.suffix != ".gif" or not options.output.parent.is_dir():
        parser.error(f"--output must be a .gif file in an existing directory, got {options.output}")
    sparsity = {} if options.sparsity is None else {"sparsity": options.sparsity}
    try:
        # The default `min_tokens` would keep a deliberately small clip dense.
        processor = METHODS[options.method](**sparsity, min_tokens=0)
        pipe, kwargs = load_checkpoint(options) if options.checkpoint else load_miniwan(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    print(f"{options.checkpoint or 'MiniWan'} on {'the GPU' if ON_GPU else 'the CPU'}: stock, then {processor!r}")
    # On a CPU nothing is compiled, so the untimed run is unnecessary.
    comparison = attnproc.compare(pipe, {options.method: processor}, rehearse=ON_GPU, **kwargs)
    comparison.save(options.output, fps=16 if options.checkpoint else 8)
    print(f"\n{comparison}\n\nWrote {options.output}.")
    if not comparison[options.method].sparse_calls:
        parser.exit(1, "No call was sparse: the clip needs more than one frame of tokens.\n")
    if not options.checkpoint:
        print("MiniWan is too small to show the speed-up of a real model: see docs/performance.md.")


if __name__ == "__main__":
    main()
