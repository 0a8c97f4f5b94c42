"""Runs comfy-kitchen's Sol-Attn and Spark-Attn as a processor, with the same warm-up steps and dense layers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnproc.backends import dispatch
from attnproc.backends.base import Backend
from attnproc.backends.registry import get_registered_backends, register_backend
from attnproc.call import Call, Result
from attnproc.cli.bench.comfy_kitchen import SolAttention
from attnproc.errors import BackendError
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import make_dense_plan
from attnproc.plan import Plan, PlanContext
from attnproc.processors import SparseProcessor


@dataclass(frozen=True, kw_only=True, eq=False)
class _SolPlan(Plan):
    """Passes the settings and layout to the backend. `block_mask` is a placeholder: the kernel selects the blocks."""

    method: SolAttention
    layout: TokenLayout


@dataclass(frozen=True)
class _SolMaskGenerator:
    """A mask generator that computes no mask, and returns a `_SolPlan` for `method`."""

    method: SolAttention

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        dense = make_dense_plan(q, (256, 256))
        return _SolPlan(block_mask=dense.block_mask, block_size=dense.block_size, method=self.method, layout=layout)


def make_sol_processor(method: SolAttention, backend: str, precision: str, **kwargs: Any) -> SparseProcessor:
    """Register a backend that runs `method` on sparse calls, and return a processor that uses it.

    Args:
        method: The settings of comfy-kitchen's kernel.
        backend: The backend of the warm-up steps and dense layers.
        precision: The precision of the warm-up steps and dense layers.
        **kwargs: Further arguments of `SparseProcessor`.
    """

    def compute_attention(call: Call) -> Result:
        if not isinstance(call.plan, _SolPlan):
            return dispatch.dispatch_attention(call, backend, "full" if call.precision == "full" else precision)[:2]
        try:
            return call.plan.method.compute_attention(call, call.plan.layout), None
        except Exception as error:  # Third-party kernels raise exceptions of any type.
            raise BackendError(" ".join(str(error).split())) from error

    name = "+".join(["comfy-kitchen", *(x for x in (backend, precision) if x != "auto")])
    if name not in get_registered_backends():
        register_backend(
            Backend(name=name, attend=compute_attention, features=("dense", "sparse"), precisions=("int8", "full"))
        )
    return SparseProcessor(_SolMaskGenerator(method), backend=name, precision="int8", **kwargs)
