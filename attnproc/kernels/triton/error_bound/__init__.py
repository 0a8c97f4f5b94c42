"""Cluster's error bound as Triton kernels. `attnproc.kernels.error_bound` describes the stages."""

from attnproc.kernels.triton.error_bound.levels import compute_thresholds, select_level
from attnproc.kernels.triton.error_bound.probe import probe_tiles
from attnproc.kernels.triton.error_bound.rows import measure_rows

__all__ = ["compute_thresholds", "measure_rows", "probe_tiles", "select_level"]
