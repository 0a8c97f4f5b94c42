"""The `bound` study: Cluster's true error under `max_error`, and its density against the best fixed sparsity."""

import argparse
import dataclasses
import itertools
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from attnproc.call import Call
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import write_json
from attnproc.cli.bench.prompts import check_integer_flags
from attnproc.kernels.torch import cluster as stages
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import kept_count
from attnproc.masks.cluster import Cluster, extend_mask
from attnproc.plan import Plan, PlanContext
from attnproc.tools.table import Table
from benchmarks.captured_calls import DEFAULT_GRIDS, CapturedCall, iterate_calls
from benchmarks.miniwan_prompts import add_miniwan_arguments

DEFAULT_BOUNDS = (0.01, 0.02, 0.05, 0.1, 0.2)
NUM_FIXED_SPARSITIES = 20
"""The fixed sparsities that are measured. Their densities are spaced geometrically, and interpolated."""
ERROR_TOLERANCE = 1.25


@dataclasses.dataclass
class BoundResult:
    """One call under one bound. The field names are the keys in the `--json` file.

    Attributes:
        call: The call's name.
        max_error: The bound.
        error: The relative L2 error over all rows, in fp32.
        density: The fraction of blocks that the bounded plan keeps.
        fixed_density: The density of the highest fixed sparsity, up to `--sparsity`, whose error is within the bound.
    """

    call: str
    max_error: float
    error: float
    density: float
    fixed_density: float


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `bound` subcommand."""
    parser = commands.add_parser("bound", help="Cluster's true error and density under max_error")
    add = parser.add_argument
    add("--model", choices=DEFAULT_GRIDS, default="miniwan", help="the source of the attention calls")
    add("--max-error", type=float, nargs="+", default=DEFAULT_BOUNDS, help="the bounds")
    add("--sparsity", type=float, default=0.95, help="the highest sparsity, with a bound and without")
    add("--steps", type=int, default=4, help="MiniWan's denoising steps")
    add("--seed", type=int, default=0, help="the seed of MiniWan's first prompt, or of the Gaussian inputs")
    add("--every", type=int, default=1, metavar="N", help="measure only every Nth call")
    add("--activations", type=Path, metavar="DIRECTORY", help="keep the captured calls here, and reuse them")
    add("--json", type=Path, metavar="FILE", help="also write each call's results to this file")
    add_device_argument(parser)
    add_miniwan_arguments(parser)
    parser.set_defaults(run=run_study)


def run_study(options: argparse.Namespace) -> None:
    """Measure every captured call at every bound, and print one row for each bound."""
    device = resolve_device(options.device)
    check_integer_flags(options, "steps", "prompts", "grid", "every")
    if not all(0 < x < 1 for x in (options.sparsity, *options.max_error)):
        raise ValueError("--sparsity and --max-error must be above 0 and below 1")
    options.grid, options.prompts = options.grid or DEFAULT_GRIDS[options.model], options.prompts or 1
    title, results = f"{options.model}, grid {'x'.join(map(str, options.grid))}", list[BoundResult]()
    record = {"machine": describe_machine(device), "model": title}
    with tempfile.TemporaryDirectory() as temporary_directory:
        calls = iterate_calls(options, options.activations or Path(temporary_directory), device)
        for captured in tqdm(itertools.islice(calls, 0, None, options.every), "calls", leave=False, disable=None):
            results += measure_call(captured, options.sparsity, options.max_error)
            write_json(options.json, record | {"results": [dataclasses.asdict(x) for x in results]})
    print(f"{title}, {len(results) // len(options.max_error)} calls\n{build_table(results).to_text()}")


def measure_call(captured: CapturedCall, sparsity: float, bounds: Sequence[float]) -> list[BoundResult]:
    """Return the result of Cluster at `sparsity` under each of `bounds`."""
    name, call, layout = captured
    densities = np.geomspace(1 - sparsity, 1, NUM_FIXED_SPARSITIES, endpoint=False)
    plans = plan_fixed_sparsities(call, layout, 1 - densities)
    context = PlanContext(scale=call.scale, orders=(plans[0].query_order, plans[0].key_order))
    plans += [Cluster(sparsity, max_error=bound).plan(call.q, call.k, call.v, layout, context) for bound in bounds]
    row_errors, row_norms = compute_row_errors(call, plans)
    errors = (row_errors.sum((1, 2)) / row_norms.sum()).sqrt().tolist()
    fixed_errors = np.minimum.accumulate([*errors[:NUM_FIXED_SPARSITIES], 0])[::-1]
    fixed_densities = [*(plan.density for plan in plans[:NUM_FIXED_SPARSITIES]), 1][::-1]
    bounded = zip(bounds, errors[NUM_FIXED_SPARSITIES:], plans[NUM_FIXED_SPARSITIES:], strict=True)
    return [
        BoundResult(name, bound, error, plan.density, np.interp(bound, fixed_errors, fixed_densities))
        for bound, error, plan in bounded
    ]


def plan_fixed_sparsities(call: Call, layout: TokenLayout, sparsities: Iterable[float]) -> list[Plan]:
    """Return Cluster's plan at each sparsity. The orders and the estimated errors are computed once for all."""
    plan = Cluster().plan(call.q, call.k, call.v, layout, PlanContext(scale=call.scale))
    assert plan.query_order is not None and plan.key_order is not None
    seq_len, num_text = call.q.shape[1], layout.prefix + layout.suffix
    q, k, v = (x[:, layout.prefix : seq_len - layout.suffix] for x in (call.q, call.k, call.v))
    orders = tuple(x[..., : q.shape[1]] - layout.prefix for x in (plan.query_order, plan.key_order))
    embedding = stages.embed_tokens(q, k, None, call.scale, layout.grid)
    stats = stages.compute_group_stats(q, k, v, None, call.scale, embedding, orders)
    scores = stages.estimate_block_errors(stats, plan.block_size, embedding.diagonal_logits, orders)
    masks = (stages.select_blocks(scores, kept_count(sparsity, scores.numel())) for sparsity in sparsities)
    masks = (extend_mask(mask, plan.block_size, (seq_len, seq_len), (num_text, num_text)) for mask in masks)
    return [dataclasses.replace(plan, block_mask=mask, trusted=True) for mask in masks]


def compute_row_errors(call: Call, plans: Sequence[Plan]) -> tuple[Tensor, Tensor]:
    """Compute every row of an unmasked call with one sample under all `plans`, which may differ only in their masks.

    The sums over each block's keys are shared, so this is several times faster than a call for each plan.

    Returns:
        The squared errors [plans, num_heads, sorted queries], and the exact output's squared norms without that first
        axis.
    """
    plan, masks = plans[0], torch.stack([x.block_mask[0] for x in plans], 2).float()
    assert plan.query_order is not None and plan.key_order is not None
    (block_q, block_k), num_keys = plan.block_size, call.k.shape[1]
    errors, norms, padding = [], [], (0, 0, 0, -num_keys % block_k)
    for head, (query_order, key_order) in enumerate(zip(plan.query_order[0], plan.key_order[0], strict=True)):
        keys = call.k[0, key_order, head]
        # A last channel of ones gives the softmax's denominator, and zeros in the padding exclude it.
        values = F.pad(F.pad(call.v[0, key_order, head], (0, 1), value=1), padding)
        key_sums, value_sums = (x.unflatten(0, (-1, plan.summary)).sum(1) for x in (F.pad(keys, padding), values))
        key_means = (key_sums / value_sums[:, -1:]).where(value_sums[:, -1:] > 0, keys[0])
        keys = torch.cat([keys, keys[:1].expand(padding[3], -1)])
        for queries, mask in zip((call.q[0, query_order, head] * call.scale).split(block_q), masks[head], strict=True):
            logits = keys @ queries.T
            max_logits = logits.amax(0)
            weights = logits.sub_(max_logits).clamp_(min=-60).exp_()  # Subnormal numbers would be slow.
            block_sums = values.unflatten(0, (-1, block_k)).mT @ weights.unflatten(0, (-1, block_k))
            group_weights = (key_means @ queries.T - max_logits).clamp_(min=-60).exp_()
            is_skipped = (1 - mask).repeat_interleave(block_k // plan.summary, 1)
            sums = torch.tensordot(mask, block_sums, 1) + (value_sums.T * is_skipped[:, None]) @ group_weights
            exact_sums = block_sums.sum(0)
            exact = exact_sums[:-1] / exact_sums[-1]
            errors.append((sums[:, :-1] / sums[:, -1:] - exact).square().sum(1))
            norms.append(exact.square().sum(0))
    return torch.cat(errors, 1).unflatten(1, (len(masks), -1)), torch.cat(norms).view(len(masks), -1)


def build_table(results: Sequence[BoundResult]) -> Table:
    """Return one row for each bound, with the errors as multiples of it and the densities as multiples of the best."""
    rows = []
    for bound in dict.fromkeys(x.max_error for x in results):
        group = [x for x in results if x.max_error == bound]
        error_ratios, density_ratios = [x.error / bound for x in group], [x.density / x.fixed_density for x in group]
        rows.append([
            f"{bound:g}", f"{statistics.fmean(x <= ERROR_TOLERANCE for x in error_ratios):.0%}",
            f"{max(error_ratios):.2f}", f"{statistics.fmean(x.density for x in group):.0%}",
            f"{max(x.density for x in group):.0%}", f"{statistics.fmean(density_ratios):.2f}",
            f"{max(density_ratios):.2f}",
        ])  # fmt: skip
    headers = "max_error", f"within {ERROR_TOLERANCE}x", "max error/bound", "density", "max", "density/best", "max"
    return Table(headers, rows)
