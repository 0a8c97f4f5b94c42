"""Per-step tensors and reductions for unrolled draft-model training (EAGLE-3 style), on one rank or on many."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.parallel.collectives import all_reduce_sum

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, eq=False)
class StepState:
    """This rank's tensors for one unrolled step, as returned by `StepAdapter.step_view`."""

    input_ids: Tensor
    hidden_states: Tensor
    position_ids: Tensor
    attention_mask: Tensor
    target_p: Tensor
    position_mask: Tensor
    loss_mask: Tensor


class StepAdapter:
    """The interface between a draft-model training loop and its sharding. Use `LocalAdapter` or `UspAdapter`.

    This base class implements the reductions for a single rank.
    """

    def step_view(
        self,
        *,
        idx: int,
        ttt_length: int,
        global_input_ids: Tensor,
        attention_mask: Tensor,
        loss_mask: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        target_p_padded: Tensor,
        position_mask: Tensor,
        seq_length: int,
    ) -> StepState:
        """Slice the tensors that this rank needs for one unrolled step.

        Between steps, the caller shifts the ids, `loss_mask` and `position_mask` left by one position, and passes the
        previous step's output as `hidden_states`.

        Args:
            idx: The index of the step, from 0 to `ttt_length - 1`.
            ttt_length: The number of unrolled steps.
            global_input_ids: Token ids, [batch, seq_length].
            attention_mask: The attention mask. For `UspAdapter` it must be [batch, seq_length].
            loss_mask: [batch, seq_length, ...].
            position_ids: Position ids. For `UspAdapter`, those of this rank's whole Ulysses group.
            hidden_states: [batch, seq_length, hidden_size], or the previous step's output.
            target_p_padded: The teacher's distribution, [batch, seq_length + ttt_length, vocab_size].
            position_mask: [batch, seq_length, ...].
            seq_length: The length of the tensors that this rank holds at step 0.

        Returns:
            The tensors without a shard's overlap, and the teacher's rows starting at `idx`.

        Raises:
            ValueError: If a count is out of range or a tensor has the wrong length.
        """
        _check_count("ttt_length", ttt_length, 1)
        _check_count("seq_length", seq_length, 0)
        _check_count("idx", idx, 0, below=ttt_length)
        length = self._get_step_length(seq_length, ttt_length)
        position_ids, attention_mask = self._slice_attention_inputs(position_ids, attention_mask, length, seq_length)
        if target_p_padded.ndim != 3 or target_p_padded.shape[1] < idx + length:
            raise ValueError(
                f"target_p_padded must be [batch, seq_length + ttt_length = {seq_length + ttt_length}, vocabulary], "
                f"got {list(target_p_padded.shape)}"
            )
        return StepState(
            input_ids=_check_and_truncate(length, "global_input_ids", global_input_ids, seq_length),
            hidden_states=_check_and_truncate(length, "hidden_states", hidden_states, seq_length, length),
            position_ids=position_ids,
            attention_mask=attention_mask,
            target_p=target_p_padded[:, idx : idx + length].contiguous(),
            position_mask=_check_and_truncate(length, "position_mask", position_mask, seq_length),
            loss_mask=_check_and_truncate(length, "loss_mask", loss_mask, seq_length),
        )

    def reduce_metrics(self, *, local_correct: Tensor, local_denom: Tensor) -> tuple[Tensor, Tensor]:
        """Return `local_correct` and `local_denom`, each summed over the ranks. Divide them afterwards."""
        return local_correct, local_denom

    def reduce_loss(self, loss: Tensor) -> Tensor:
        """Return the mean loss over the ranks. Call backward on every rank, then average the parameter gradients."""
        return loss

    def reduce_token_loss(self, *, local_sum: Tensor, local_count: Tensor) -> Tensor:
        """Return the sum of `local_sum` over the sum of `local_count` across ranks, or 0 if no token is valid.

        Use it for a loss that is normalized by its valid tokens, for which the mean of the ranks' means is wrong.
        """
        total, count = self.reduce_metrics(local_correct=local_sum, local_denom=local_count)
        return total / count.masked_fill(count == 0, 1)

    def own_positions(self, position_ids: Tensor) -> Tensor:
        """Return this rank's part of a step's `position_ids`, for rotary embeddings before `usp_attention`."""
        return position_ids

    def _get_step_length(self, seq_length: int, ttt_length: int) -> int:
        """Return the number of query positions that this rank computes in each step."""
        raise NotImplementedError("StepAdapter does not implement step_view: use LocalAdapter or UspAdapter")

    def _slice_attention_inputs(
        self, position_ids: Tensor, attention_mask: Tensor, length: int, shard_len: int
    ) -> tuple[Tensor, Tensor]:
        """Return the position ids and the attention mask for a step with `length` query positions."""
        return position_ids, attention_mask


class LocalAdapter(StepAdapter):
    """The adapter for one rank that holds the whole sample. Only the slice of the teacher's rows changes per step."""

    def _get_step_length(self, seq_length: int, ttt_length: int) -> int:
        """Return the number of query positions that this rank computes in each step."""
        return seq_length


class UspAdapter(StepAdapter):
    """The adapter for ranks that each hold a `shard_sample`, whose last `ttt_length` positions are never queries.

    Args:
        sp_group: All ranks that share the sequence.
        ulysses_group: This rank's Ulysses group, whose size must divide that of `sp_group`.
    """

    def __init__(self, sp_group: ProcessGroup, ulysses_group: ProcessGroup) -> None:
        self.sp_group, self.ulysses_group = sp_group, ulysses_group
        self.sp_size = torch.distributed.get_world_size(sp_group)
        self.ulysses_size = torch.distributed.get_world_size(ulysses_group)
        if min(self.sp_size, self.ulysses_size) < 1 or self.sp_size % self.ulysses_size:
            raise ValueError(
                "this rank must belong to both groups, and the size of ulysses_group must divide that of sp_group; "
                f"got {self.ulysses_size} and {self.sp_size}"
            )

    def reduce_metrics(self, *, local_correct: Tensor, local_denom: Tensor) -> tuple[Tensor, Tensor]:
        """Return `local_correct` and `local_denom`, each summed over the ranks. Divide them afterwards."""
        return all_reduce_sum(local_correct, self.sp_group), all_reduce_sum(local_denom, self.sp_group)

    def reduce_loss(self, loss: Tensor) -> Tensor:
        """Return the mean loss over the ranks. Call backward on every rank, then average the parameter gradients."""
        return all_reduce_sum(loss, self.sp_group) / self.sp_size

    def own_positions(self, position_ids: Tensor) -> Tensor:
        """Return this rank's part of a step's `position_ids`, for rotary embeddings before `usp_attention`."""
        return position_ids.tensor_split(self.ulysses_size, -1)[torch.distributed.get_rank(self.ulysses_group)]

    def _get_step_length(self, seq_length: int, ttt_length: int) -> int:
        """Return the number of query positions that this rank computes in each step."""
        if seq_length <= ttt_length:
            raise ValueError(
                f"a shard must be longer than its overlap, got seq_length={seq_length} and ttt_length={ttt_length}"
            )
        return seq_length - ttt_length

    def _slice_attention_inputs(
        self, position_ids: Tensor, attention_mask: Tensor, length: int, shard_len: int
    ) -> tuple[Tensor, Tensor]:
        """Return the position ids and the attention mask for a step with `length` query positions."""
        group_len = length * self.ulysses_size
        if position_ids.ndim != 2 or position_ids.shape[1] < group_len:
            raise ValueError(
                f"position_ids must be [batch, {group_len}], the positions of this rank's whole Ulysses group, "
                f"got {list(position_ids.shape)}"
            )
        if attention_mask.ndim != 2:
            raise ValueError(
                f"attention_mask must be [batch, {shard_len}] for a shard, got {list(attention_mask.shape)}"
            )
        return position_ids[:, :group_len], _check_and_truncate(length, "attention_mask", attention_mask, shard_len)


@dataclass(frozen=True, eq=False)
class SampleShard:
    """One rank's part of a sample, as returned by `shard_sample`. `attention_mask` is 0 at padded positions."""

    input_ids: Tensor
    hidden_states: Tensor
    target: Tensor
    loss_mask: Tensor
    attention_mask: Tensor
    position_ids: Tensor


def shard_sample(
    *,
    input_ids: Tensor,
    hidden_states: Tensor,
    target: Tensor,
    loss_mask: Tensor,
    ttt_length: int,
    rank: int,
    world_size: int,
    ulysses_degree: int,
    max_length: int | None = None,
) -> SampleShard:
    """Return one rank's shard of a training sample. It needs no process group, so it can run in a data loader.

    Args:
        input_ids: Token ids, [batch, seq_len].
        hidden_states, target, loss_mask: Tensors of shape [batch, seq_len, ...].
        ttt_length: The number of unrolled steps, which is also the overlap between consecutive shards.
        rank: The rank within the sequence-parallel group.
        world_size: The size of that group.
        ulysses_degree: The size of a Ulysses group, which must divide `world_size`.
        max_length: If given, the sample is truncated to this length first.

    Returns:
        The rank's ceil(seq_len / world_size) positions and the `ttt_length` that follow them, zero-padded past the
        end of the sample, with the position ids of its whole Ulysses group. The loss mask excludes the sample's last
        token, which has no successor.

    Raises:
        ValueError: If a count is out of range or the shapes do not match.
    """
    _check_count("ttt_length", ttt_length, 1)
    _check_count("world_size", world_size, 1)
    _check_count("rank", rank, 0, below=world_size)
    _check_count("ulysses_degree", ulysses_degree, 1)
    if world_size % ulysses_degree:
        raise ValueError(f"ulysses_degree={ulysses_degree} must divide world_size={world_size}")
    if input_ids.ndim != 2 or input_ids.shape[1] == 0:
        raise ValueError(f"input_ids must be [batch, seq_len] with at least one token, got {list(input_ids.shape)}")
    batch, seq_len = input_ids.shape
    for name, x in (("hidden_states", hidden_states), ("target", target), ("loss_mask", loss_mask)):
        if x.shape[:2] != input_ids.shape:
            raise ValueError(f"{name} must start [{batch}, {seq_len}] like input_ids, got {list(x.shape)}")
    if max_length is not None:
        _check_count("max_length", max_length, 1)
        seq_len = min(seq_len, max_length)
    chunk_len = -(-seq_len // world_size)
    start, shard_len = rank * chunk_len, chunk_len + ttt_length

    def slice_and_pad(x: Tensor, end: int = seq_len) -> Tensor:
        """Return this rank's `shard_len` positions of `x`, with zeros from position `end` on."""
        part = x[:, start : min(start + shard_len, end)]
        return F.pad(part, (0, 0) * (x.ndim - 2) + (0, shard_len - part.shape[1]))

    group_start = (rank - rank % ulysses_degree) * chunk_len
    return SampleShard(
        input_ids=slice_and_pad(input_ids),
        hidden_states=slice_and_pad(hidden_states),
        target=slice_and_pad(target),
        loss_mask=slice_and_pad(loss_mask, seq_len - 1),
        attention_mask=slice_and_pad(torch.ones_like(input_ids)),
        position_ids=torch.arange(
            group_start, group_start + chunk_len * ulysses_degree, device=input_ids.device
        ).repeat(batch, 1),
    )


def _check_and_truncate(length: int, name: str, x: Tensor, *allowed_lengths: int) -> Tensor:
    """Return `x[:, :length]`. Raises a ValueError that names `name` unless `x.shape[1]` is in `allowed_lengths`."""
    if x.ndim < 2 or x.shape[1] not in allowed_lengths:
        expected = " or ".join(map(str, sorted(set(allowed_lengths))))
        raise ValueError(f"{name} must be [batch, {expected}, ...], got {list(x.shape)}")
    return x if x.shape[1] == length else x[:, :length]


def _check_count(name: str, value: int, minimum: int, below: int | None = None) -> None:
    """Raise a ValueError that names `name` unless `value` is an integer in [minimum, below)."""
    is_integer = isinstance(value, int | Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (below is not None and value >= below):
        upper_bound_text = "" if below is None else f" and < {below}"
        raise ValueError(f"{name} must be an integer >= {minimum}{upper_bound_text}, got {value!r}")
