"""Fast dense and sparse attention for diffusers models."""

from attnproc import compat, masks, parallel
from attnproc.backends import AttentionBackend, Backend, register_backend
from attnproc.call import Call
from attnproc.errors import BackendError
from attnproc.integrations.sdpa import sdpa
from attnproc.integrations.transformers import register_transformers
from attnproc.layout import TokenLayout
from attnproc.ops.functional import attention, block_sparse_attention, sparse_attention
from attnproc.ops.varlen import varlen_attention
from attnproc.plan import Plan, PlanContext
from attnproc.processors import (
    DenseProcessor,
    FlashAttnProcessor,
    LayerReport,
    Processor,
    SageAttnProcessor,
    SDPAProcessor,
    SparseClusterProcessor,
    SparseNeighborhoodProcessor,
    SparseProcessor,
    SparseRadialProcessor,
    SparseRainFusionProcessor,
    SparseSLAProcessor,
    SparseSVGProcessor,
    SparseVSAProcessor,
    attention_layers,
    record,
    register_model,
    steps,
)
from attnproc.processors.loading import load_trained
from attnproc.recipes import Recipe, StepCache, apply, load, optimize, remove, save
from attnproc.runtime.steps import StepReport
from attnproc.tools.calibrate import calibrate
from attnproc.tools.compare import compare
from attnproc.tools.error_plots import plot_errors
from attnproc.tools.mask_plots import plot_masks
from attnproc.tools.report import report
from attnproc.tools.tune import tune

__version__ = "0.4.0"

__all__ = [
    "AttentionBackend",
    "Backend",
    "BackendError",
    "Call",
    "DenseProcessor",
    "FlashAttnProcessor",
    "LayerReport",
    "Plan",
    "PlanContext",
    "Processor",
    "Recipe",
    "SDPAProcessor",
    "SageAttnProcessor",
    "SparseClusterProcessor",
    "SparseNeighborhoodProcessor",
    "SparseProcessor",
    "SparseRadialProcessor",
    "SparseRainFusionProcessor",
    "SparseSLAProcessor",
    "SparseSVGProcessor",
    "SparseVSAProcessor",
    "StepCache",
    "StepReport",
    "TokenLayout",
    "apply",
    "attention",
    "attention_layers",
    "block_sparse_attention",
    "calibrate",
    "compare",
    "compat",
    "load",
    "load_trained",
    "masks",
    "optimize",
    "parallel",
    "plot_errors",
    "plot_masks",
    "record",
    "register_backend",
    "register_model",
    "register_transformers",
    "remove",
    "report",
    "save",
    "sdpa",
    "sparse_attention",
    "steps",
    "tune",
    "varlen_attention",
]
