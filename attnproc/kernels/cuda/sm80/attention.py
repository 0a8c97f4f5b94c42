"""Launches sm80/attention.cu."""

from torch import Tensor

from attnproc.call import Call, Result
from attnproc.kernels import replay
from attnproc.kernels.cuda.build import KernelVariant
from attnproc.kernels.cuda.params import AttentionParams, build_params, count_work_tiles, run_in_head_groups
from attnproc.kernels.cuda.prepare import pack_kv

NUM_THREADS = 128
BLOCKS_PER_SM = 2


def compute_attention(call: Call) -> Result:
    """Return the output and optional LSE of a dense or sparse INT8 `call` that the `mma` backend supports."""
    return run_in_head_groups(call, _launch_kernels, BLOCKS_PER_SM)


def _launch_kernels(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """Pack k and v, and launch the attention kernel, which writes `out` and `lse`."""
    packed = pack_kv(call, 80)
    variant = KernelVariant(80, "attention", call.q.shape[3], call.q.dtype, call.precision)
    params = build_params(AttentionParams, call, packed, out, lse)
    replay.launch_cuda(variant, "attention", out.device, (count_work_tiles(call), 1), NUM_THREADS, params)
