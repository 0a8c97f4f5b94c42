"""Compare Cluster's attention error over a ring with its error in a single process, on MiniWan's activations.

torchrun --standalone --nproc-per-node 4 examples/parallel_error.py --ring 4
"""

import argparse
import math
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
from parallel_setup import init_sequence_mesh
from torch import Tensor

import attnproc
from attnproc.backends.dispatch import dispatch_attention
from attnproc.call import Call, Result
from attnproc.parallel import SequenceGroups, groups_from_mesh
from attnproc.parallel.collectives import all_gather_cat, all_reduce_sum
from attnproc.parallel.exchange import split_evenly
from attnproc.parallel.sparse import attend_sparse
from attnproc.parallel.usp import ShardLengths


def capture_activations(grid: tuple[int, int, int], noise_levels: list[float]) -> list[Tensor]:
    """Return the stacked q, k and v of each self-attention layer of MiniWan, for one noisy clip per noise level."""
    import miniwan  # Only rank 0 needs diffusers.

    torch.manual_seed(0)
    model, sigmas, indices = miniwan.load().transformer, torch.tensor(noise_levels), torch.arange(len(noise_levels))
    scenes, balls = indices % len(miniwan.SCENES), 1 + (indices + 1) % 4
    latents = miniwan.encode(miniwan.draw_clips(scenes, balls, grid[0], 4 * grid[1], 4 * grid[2]))
    latents = latents.lerp(torch.randn_like(latents), sigmas.view(-1, 1, 1, 1, 1))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with mock.patch.object(torch.nn.functional, sdpa.__name__, wraps=sdpa) as spy:
        model(latents, 1000 * sigmas, miniwan.embed_prompt(scenes, balls))
    calls = [[call.kwargs[name] for name in ("query", "key", "value")] for call in spy.call_args_list]
    return [torch.stack(qkv).transpose(2, 3) for qkv in calls if qkv[1].shape[2] == math.prod(grid)]


def run_attention(call: Call) -> Result:
    """Return the output and the LSE of `call` at full precision."""
    return dispatch_attention(call, "auto", "full")[:2]


def attend_over_ranks(
    call: Call, generator: attnproc.masks.Cluster, layout: attnproc.TokenLayout, groups: SequenceGroups
) -> tuple[Tensor, float]:
    """Shard the whole sequence's `call`, and return the gathered output and the mean density of the ranks."""
    lengths = split_evenly(call.q.shape[1], groups.sp.size())
    q, k, v = (x.split(list(lengths), 1)[groups.sp.rank()] for x in (call.q, call.k, call.v))
    out, plan = attend_sparse(
        replace(call, q=q, k=k, v=v), ShardLengths(groups=groups, query_lengths=lengths, key_lengths=lengths), None,
        generator, layout, lambda _, create_plan: create_plan(attnproc.PlanContext()), run_attention,
    )  # fmt: skip
    density_sum = all_reduce_sum(torch.tensor(plan.density, device=out.device), groups.sp)
    return all_gather_cat(out, 1, lengths, groups.sp), density_sum.item() / groups.sp.size()


def compute_mean_error(out: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of `out`, averaged over the samples."""
    out, expected = out.flatten(1).float(), expected.flatten(1).float()
    return ((out - expected).norm(dim=1) / expected.norm(dim=1)).mean().item()


@torch.no_grad()
def main() -> None:
    """Print each layer's two errors and densities from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ring", type=int, default=2, help="ring degree; the Ulysses degree is world size / ring")
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--grid", type=int, nargs=3, default=(12, 16, 24), metavar=("FRAMES", "ROWS", "COLUMNS"))
    parser.add_argument("--noise", type=float, nargs="+", default=[0.8, 0.4], help="one clip's noise level, 0 to 1")
    args = parser.parse_args()
    generator, layout = attnproc.masks.Cluster(args.sparsity), attnproc.TokenLayout(args.grid)
    with init_sequence_mesh(parser, args.ring) as (mesh, device):
        groups, is_first_rank, errors = groups_from_mesh(mesh), dist.get_rank() == 0, []
        broadcast = [capture_activations(layout.grid, args.noise) if is_first_rank else None]
        dist.broadcast_object_list(broadcast)
        for index, qkv in enumerate(broadcast[0]):
            q, k, v = qkv.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
            call = Call(q=q, k=k, v=v, scale=q.shape[3] ** -0.5)
            ring_out, ring_density = attend_over_ranks(call, generator, layout, groups)
            if not is_first_rank:
                continue
            plan, expected = generator.plan(q, k, v, layout), run_attention(call)[0]
            single_out, _ = run_attention(replace(call, plan=plan))
            single, ring = (compute_mean_error(out, expected) for out in (single_out, ring_out))
            errors.append((single, ring))
            print(
                f"layer {index}: one process {single:.4f} at density {plan.density:.3f}, "
                f"ring {ring:.4f} at density {ring_density:.3f}, ratio {ring / single:.2f}",
                flush=True,
            )
        if is_first_rank:
            single, ring = torch.tensor(errors).mean(0).tolist()
            print(f"mean: one process {single:.4f}, ring {ring:.4f}, ratio {ring / single:.2f}")


if __name__ == "__main__":
    main()
