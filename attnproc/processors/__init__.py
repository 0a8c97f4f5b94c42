"""Attention processors for diffusers models."""

from attnproc.models.selection import attention_layers
from attnproc.processors.api import register_model, steps
from attnproc.processors.classes import (
    DenseProcessor,
    FlashAttnProcessor,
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
)
from attnproc.runtime.records import LayerReport, record

__all__ = [
    "DenseProcessor",
    "FlashAttnProcessor",
    "LayerReport",
    "Processor",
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
    "attention_layers",
    "record",
    "register_model",
    "steps",
]
