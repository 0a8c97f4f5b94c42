"""Measure the cost of `attnproc.calibrate`, and compare its per-layer settings with one setting for all layers.

It calibrates MiniWan on one prompt and computes the PSNR of eight other prompts against their dense outputs. The
baselines are the methods that take a sparsity, with and without a dense first layer, each at the calibrated mean
density or just above it. It is slow without a GPU.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import miniwan
import torch

import attnproc
from attnproc.cli.bench.timing import measure_seconds_per_call
from attnproc.tools.table import Table

PROCESSOR_CLASSES = (
    attnproc.SparseClusterProcessor,
    attnproc.SparseSVGProcessor,
    attnproc.SparseSLAProcessor,
    attnproc.SparseRainFusionProcessor,
)
CALIBRATION_PROMPT = ("day", 2, 100)  # The scene, the number of balls and the seed.
TEST_PROMPTS = [(miniwan.SCENES[seed % 4], seed // 2 % 4 + 1, seed) for seed in range(8)]
MAX_PSNR_GAP = 3  # A baseline that is this many dB below the best on the first prompt is not run on the others.


def list_baselines(density: float, grid: tuple[int, int, int], device: torch.device) -> Iterator[attnproc.Processor]:
    """Yield each method, with 0 and 1 dense layers, at the top sparsity whose mean density is at least `density`."""
    num_layers, layout = miniwan.CONFIG["num_layers"], attnproc.TokenLayout(grid)
    x = torch.randn(1, math.prod(grid), 4, 64, device=device, dtype=torch.bfloat16)
    for dense_layers in (0, 1):
        min_density = (density * num_layers - dense_layers) / (num_layers - dense_layers)
        for processor_class in PROCESSOR_CLASSES if min_density > 0 else ():
            low, high = 0, 1000  # Bisect the sparsity in thousandths.
            while high - low > 1:
                middle = (low + high) // 2
                plan = processor_class.method(sparsity=middle / 1000).plan(x, x, x, layout)
                low, high = (middle, high) if plan.density >= min_density else (low, middle)
            yield processor_class(sparsity=low / 1000, dense_layers=dense_layers, min_tokens=0)


def main(argv: Sequence[str] | None = None) -> None:
    """Print the time of `calibrate`, and a table of density and PSNR for each `--max-error`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-error", type=float, nargs="+", default=[0.03])
    parser.add_argument("--grid", type=int, nargs=3, default=(20, 24, 40), metavar=("FRAMES", "ROWS", "COLUMNS"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, choices=range(1, len(TEST_PROMPTS) + 1), default=len(TEST_PROMPTS))
    options = parser.parse_args(argv)
    pipe = miniwan.load("cuda", torch.bfloat16) if torch.cuda.is_available() else miniwan.load()
    pipe.set_progress_bar_config(disable=True)
    grid, test_prompts = tuple(options.grid), TEST_PROMPTS[: options.prompts]

    def generate_clip(prompt: tuple = CALIBRATION_PROMPT) -> torch.Tensor:
        return miniwan.generate(pipe, *prompt, grid, options.steps)

    def run_calibration() -> Any:
        kwargs = miniwan.make_pipeline_kwargs(pipe, *CALIBRATION_PROMPT, grid, options.steps)
        return attnproc.calibrate(pipe, min_tokens=0, **kwargs)

    def evaluate_processors(processors: Any, prompts: Sequence[tuple]) -> tuple[float, list[float]]:
        """Return the mean density of the self-attention layers, dense ones included, and the PSNR of each prompt."""
        with attnproc.apply(pipe, processors):
            psnr_values = [miniwan.compute_psnr(generate_clip(prompt), dense_clips[prompt]) for prompt in prompts]
            layers = [layer for name, layer in attnproc.report(pipe).items() if name.endswith("attn1")]
        return statistics.mean(layer.density or 1 for layer in layers), psnr_values

    # These first calls also compile the kernels, so the timed rounds below exclude compilation.
    dense_clips, calibration = {prompt: generate_clip(prompt) for prompt in test_prompts}, run_calibration()
    rounds = [[measure_seconds_per_call(x, 1, pipe.device) for x in (generate_clip, run_calibration)] for _ in range(3)]
    dense_seconds, calibration_seconds = map(statistics.median, zip(*rounds, strict=True))
    ratio = calibration_seconds / dense_seconds
    print(f"dense generation {dense_seconds:.2f} s, calibrate {calibration_seconds:.2f} s: {ratio:.2f}x", flush=True)

    for max_error in options.max_error:
        calibrated = calibration.within(max_error)
        results = {"calibrated": evaluate_processors(calibrated, test_prompts)}
        baselines = list_baselines(results["calibrated"][0], grid, pipe.device)
        first_prompt_results = {baseline: evaluate_processors(baseline, test_prompts[:1]) for baseline in baselines}
        best_psnr = max(psnr_values[0] for _, psnr_values in first_prompt_results.values())
        for baseline, (density, psnr_values) in first_prompt_results.items():
            if psnr_values[0] > best_psnr - MAX_PSNR_GAP:
                psnr_values += evaluate_processors(baseline, test_prompts[1:])[1]
            results[repr(baseline)] = (density, psnr_values)
        rows = [
            [name, f"{density:.1%}", str(len(values)), f"{statistics.mean(values):.2f}", f"{values[0]:.2f}"]
            for name, (density, values) in results.items()
        ]
        print(f"\nmax_error={max_error}: densities", *(f"{x.density:.0%}" for x in calibrated.options.values()))
        headers = ["setting", "mean density", "prompts", "mean PSNR", "first prompt's PSNR"]
        print(Table(headers, rows).to_text(), flush=True)


if __name__ == "__main__":
    main()
