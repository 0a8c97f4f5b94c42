"""The process groups for sequence parallelism."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, kw_only=True)
class SequenceGroups:
    """This rank's process groups for sequence parallelism. `groups_from_mesh` creates them.

    Attributes:
        sp: All ranks that share one sequence, in the order of their shards. With U Ulysses ranks, its rank r has the
            ring rank r // U and the Ulysses rank r % U.
        ulysses: The ranks that exchange tokens for heads.
        ring: The ranks that pass keys and values to each other.
    """

    sp: ProcessGroup
    ulysses: ProcessGroup
    ring: ProcessGroup

    def __post_init__(self) -> None:
        if self.sp.size() != self.ring.size() * self.ulysses.size():
            raise ValueError(
                f"{self.ring.size()} ring ranks x {self.ulysses.size()} Ulysses ranks do not equal "
                f"the {self.sp.size()} ranks that share the sequence"
            )
        if divmod(self.sp.rank(), self.ulysses.size()) != (self.ring.rank(), self.ulysses.rank()):
            raise ValueError("each Ulysses group must be consecutive ranks of the sequence-parallel group")


def groups_from_mesh(mesh: DeviceMesh, *, ring: str = "ring", ulysses: str = "ulysses") -> SequenceGroups:
    """Create the sequence-parallel groups of a device mesh. Call it once on every rank, with the whole mesh.

    Args:
        mesh: A mesh with named dimensions. Other dimensions than these two, such as data parallelism, are ignored.
        ring: The name of the ring dimension, which must come before the Ulysses dimension. It may have size 1.
        ulysses: The name of the Ulysses dimension. It may have size 1.

    Returns:
        The groups that contain the calling rank.

    Raises:
        ValueError: If a dimension is missing, or the ranks of a sequence are not in ascending order.
    """
    dim_names = mesh.mesh_dim_names or ()
    if ring == ulysses or ring not in dim_names or ulysses not in dim_names:
        raise ValueError(f"the mesh needs two dimensions named {ring!r} and {ulysses!r}, but has {dim_names}")
    rank_grid = mesh.mesh.movedim((dim_names.index(ring), dim_names.index(ulysses)), (-2, -1))
    sequence_groups = rank_grid.reshape(-1, rank_grid.shape[-2] * rank_grid.shape[-1]).tolist()
    if any(ranks != sorted(ranks) for ranks in sequence_groups):
        raise ValueError(f"the mesh must list its ranks in ascending order, with {ring!r} before {ulysses!r}")
    sp, _ = dist.new_subgroups_by_enumeration(sequence_groups)
    assert isinstance(sp, dist.ProcessGroup)  # Every rank belongs to exactly one group.
    return SequenceGroups(sp=sp, ulysses=mesh.get_group(ulysses), ring=mesh.get_group(ring))
