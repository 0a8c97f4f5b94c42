"""Train a small EAGLE-3 style draft model on one sequence that is split across ranks.

torchrun --standalone --nproc-per-node 4 examples/parallel_draft.py --ring 2
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel_setup import init_sequence_mesh
from torch import Tensor, nn

from attnproc import parallel

VOCAB_SIZE, HIDDEN_SIZE, NUM_HEADS = 32, 128, 4
NUM_UNROLL_STEPS = 3


def make_teacher_sample(seq_len: int, seed: int, device: torch.device) -> dict[str, Tensor]:
    """Return random tokens with the features and logits of a mock teacher that depends on the last two tokens."""
    current, previous, head = torch.randn(3, VOCAB_SIZE, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    ids = torch.randint(VOCAB_SIZE, (1, seq_len), generator=torch.Generator().manual_seed(seed))
    hidden = torch.tanh(current[ids] + 0.5 * previous[ids.roll(1, 1)])
    loss_mask = (torch.arange(seq_len) >= seq_len // 5).float().view(1, -1, 1)  # No loss on the prompt.
    sample = {"input_ids": ids, "hidden_states": hidden, "target": hidden @ head.T / 2, "loss_mask": loss_mask}
    return {name: x.to(device) for name, x in sample.items()}


def apply_rotary_emb(x: Tensor, positions: Tensor) -> Tensor:
    """Apply RoPE to x [batch, seq_len, num_heads, head_dim] at the token `positions` [batch, seq_len]."""
    angles = positions[..., None, None] * torch.logspace(0, -4, x.shape[-1] // 2, device=x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class DraftModel(nn.Module):
    """One decoder layer. A query attends causally to step 0's keys, and to later steps' keys at its position."""

    def __init__(self, attention: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.attention = attention
        self.embed = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.qkv = nn.Sequential(nn.RMSNorm(2 * HIDDEN_SIZE), nn.Linear(2 * HIDDEN_SIZE, 3 * HIDDEN_SIZE))
        self.out = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, VOCAB_SIZE))

    def forward(self, state: parallel.StepState, positions: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Run one unrolled step, append its (k, v) to `cache`, and return the next hidden states."""
        token = self.embed(state.input_ids)
        q, k, v = self.qkv(torch.cat([token, state.hidden_states], -1)).unflatten(-1, (3, NUM_HEADS, -1)).unbind(2)
        q = apply_rotary_emb(q, positions)
        cache.append((apply_rotary_emb(k, positions), v))
        out, lse = self.attention(q, *cache[0], key_mask=state.attention_mask, is_causal=True, return_lse=True)
        for k, v in cache[1:]:
            out, lse = parallel.merge_attention(out, lse, v, (q * k).sum(-1).mT * q.shape[-1] ** -0.5)
        return state.hidden_states + self.out(torch.cat([token, out.flatten(2)], -1))


def shift_left(x: Tensor) -> Tensor:
    """Shift x [batch, seq_len, ...] one token to the left, and pad its end with zeros."""
    return torch.cat([x[:, 1:], torch.zeros_like(x[:, :1])], 1)


def compute_unrolled_losses(
    model: DraftModel, adapter: parallel.StepAdapter, shard: parallel.SampleShard
) -> tuple[Tensor, Tensor]:
    """Return the whole sample's loss and accuracy at each unrolled step, on one rank or on several."""
    ids, hidden, loss_mask = shift_left(shard.input_ids), shard.hidden_states, shard.loss_mask
    teacher = F.pad(shift_left(shard.target).softmax(-1), (0, 0, 0, NUM_UNROLL_STEPS), value=1 / VOCAB_SIZE)
    cache, losses, accuracies = [], [], []
    for idx in range(NUM_UNROLL_STEPS):
        state = adapter.step_view(
            idx=idx,
            ttt_length=NUM_UNROLL_STEPS,
            global_input_ids=ids,
            attention_mask=shard.attention_mask,
            loss_mask=loss_mask,
            position_ids=shard.position_ids,
            hidden_states=hidden,
            target_p_padded=teacher,
            position_mask=loss_mask,
            seq_length=ids.shape[1],
        )
        hidden = model(state, adapter.own_positions(state.position_ids) + idx, cache)
        logits, position_mask = model.head(hidden), state.position_mask[..., 0]
        token_losses = -(state.target_p * logits.log_softmax(-1)).sum(-1)
        losses.append(
            adapter.reduce_token_loss(local_sum=(token_losses * position_mask).sum(), local_count=position_mask.sum())
        )
        is_correct = (logits.argmax(-1) == state.target_p.argmax(-1)) * position_mask
        correct, count = adapter.reduce_metrics(local_correct=is_correct.sum(), local_denom=state.loss_mask.sum())
        accuracies.append(correct / count.clamp(min=1))
        ids, loss_mask = shift_left(ids), shift_left(loss_mask)
    return torch.stack(losses), torch.stack(accuracies)


def backward_on_ranks(
    model: DraftModel, groups: parallel.SequenceGroups, sample: dict[str, Tensor]
) -> tuple[Tensor, ...]:
    """Shard `sample`, store its full gradients in `model` on every rank, and return the losses and accuracies."""
    world_size = groups.sp.size()
    shard = parallel.shard_sample(
        **sample,
        ttt_length=NUM_UNROLL_STEPS,
        rank=groups.sp.rank(),
        world_size=world_size,
        ulysses_degree=groups.ulysses.size(),
    )
    losses, accuracies = compute_unrolled_losses(model, parallel.UspAdapter(groups.sp, groups.ulysses), shard)
    losses.mean().backward()
    for parameter in model.parameters():  # Average the gradients, as DistributedDataParallel or FSDP would.
        dist.all_reduce(parameter.grad.div_(world_size), group=groups.sp)
    return losses.detach(), accuracies


def main() -> None:
    """Train for `--steps` steps, and print the loss and accuracy from rank 0."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ring", type=int, default=1, help="ring degree; the Ulysses degree is world size / ring")
    parser.add_argument("--tokens", type=int, default=509)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with init_sequence_mesh(parser, args.ring) as (mesh, device):
        groups = parallel.groups_from_mesh(mesh)
        torch.manual_seed(0)  # The same weights on every rank.
        model = DraftModel(functools.partial(parallel.usp_attention, groups=groups)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
        for step in range(1, args.steps + 1):
            losses, accuracies = backward_on_ranks(model, groups, make_teacher_sample(args.tokens, step, device))
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                by_depth = " ".join(f"{accuracy:.0%}" for accuracy in accuracies.tolist())
                print(f"step {step:3}  loss {losses.mean():.4f}  accuracy by depth {by_depth}", flush=True)


if __name__ == "__main__":
    main()
