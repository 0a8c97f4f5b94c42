"""The stages of `masks.Cluster` as Triton kernels. `attnproc.kernels.cluster.ClusterStages` specifies them."""

from attnproc.kernels.triton.cluster.features import embed_tokens
from attnproc.kernels.triton.cluster.group_stats import compute_group_stats
from attnproc.kernels.triton.cluster.scores import estimate_block_errors
from attnproc.kernels.triton.cluster.topk import select_blocks
from attnproc.kernels.triton.cluster.tree import sort_tokens

__all__ = ["compute_group_stats", "embed_tokens", "estimate_block_errors", "select_blocks", "sort_tokens"]
