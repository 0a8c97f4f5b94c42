"""The order in which `backend="auto"` and `precision="auto"` try backends and precisions on each device.

Only the ranking for compute capability 9.0 was measured on its own hardware (docs/performance.md). The others are
derived from the GPUs' instruction throughput; `attnproc info --check` shows whether they hold.
"""

from collections.abc import Collection
from typing import NamedTuple

from attnproc.call import Precision


class RankingEntry(NamedTuple):
    """A candidate in a ranking.

    Attributes:
        backend: The name of the backend.
        precision: If set, the entry applies only to calls that request this precision or "auto". If None, it runs at
            the requested precision, where "auto" means full. For calls that need gradients, "auto" always means full.
        min_seq_len: The entry applies only if both the query length and the key length are at least this.
    """

    backend: str
    precision: Precision | None = None
    min_seq_len: int = 0


class DeviceRanking(NamedTuple):
    """The candidates for one kind of device, best first. A string is short for `RankingEntry(name)`.

    Attributes:
        device: The device type, or None for any.
        capabilities: The NVIDIA compute capabilities, or None for any.
        dense: The candidates for dense calls.
        sparse: The candidates for sparse calls.
    """

    device: str | None
    capabilities: Collection[int] | None
    dense: tuple[RankingEntry | str, ...]
    sparse: tuple[RankingEntry | str, ...]


# At 4,608 tokens, `hopper` saves 0.04 ms of GPU time, which is less than its launch overhead on a busy host. On slower
# GPUs the same call takes milliseconds, so their threshold is lower.
LONG_SEQ_LEN, LONG_SEQ_LEN_ON_SLOWER_GPUS = 8192, 4096
# If NVRTC is the only working compiler, `mma` at INT8 is still much faster than the PyTorch reference kernel.
_LAST_FALLBACKS = (RankingEntry("mma", "int8"), "torch")

RANKINGS = (
    DeviceRanking(  # Hopper
        "cuda", (90,),
        # Long dense calls come from the warm-up steps, where quantization costs the most output quality. int8_qk has
        # a third of int8's error.
        dense=(
            RankingEntry("hopper", "int8_qk", LONG_SEQ_LEN),
            RankingEntry("hopper", "int8", LONG_SEQ_LEN),
            RankingEntry("hopper", "full", LONG_SEQ_LEN),
            RankingEntry("_flash_3", "full", LONG_SEQ_LEN),
            "native", "hopper", "_flash_3", "flash", "sage", "mma", "triton", "flex", *_LAST_FALLBACKS,
        ),
        sparse=(RankingEntry("hopper", "int8", LONG_SEQ_LEN), "hopper", "triton", "flex", *_LAST_FALLBACKS),
    ),
    DeviceRanking(  # Ampere, Ada and GeForce Blackwell
        "cuda", (*range(80, 90), *range(120, 130)),
        dense=(
            RankingEntry("mma", "int8", LONG_SEQ_LEN_ON_SLOWER_GPUS),
            RankingEntry("sage", "int8", LONG_SEQ_LEN_ON_SLOWER_GPUS),
            "native", "flash", "mma", "sage", "triton", "sage3", "flex", *_LAST_FALLBACKS,
        ),
        sparse=(
            RankingEntry("mma", "int8", LONG_SEQ_LEN_ON_SLOWER_GPUS),
            RankingEntry("triton", "int8", LONG_SEQ_LEN_ON_SLOWER_GPUS),
            "mma", "triton", "flex", *_LAST_FALLBACKS,
        ),
    ),
    DeviceRanking(  # Data-center Blackwell, whose fastest instructions `mma` does not use
        "cuda", range(100, 120),
        dense=(
            RankingEntry("flash_4", "full", LONG_SEQ_LEN),
            "native", "flash_4", "flash", "triton", "flex", *_LAST_FALLBACKS,
        ),
        sparse=("triton", "flex", *_LAST_FALLBACKS),
    ),
    DeviceRanking(  # ROCm, and older and future NVIDIA GPUs
        "cuda", None,
        dense=("native", "flash", "triton", "flex", *_LAST_FALLBACKS),
        sparse=("triton", "flex", *_LAST_FALLBACKS),
    ),
    DeviceRanking("npu", None, dense=("native", "torch"), sparse=("npu_block_sparse", "torch")),
    DeviceRanking("mlu", None, dense=("native", "mlu_sage", "torch"), sparse=("torch",)),
    DeviceRanking(None, None, dense=("native", "torch"), sparse=("torch",)),
)  # fmt: skip

PACKED_BACKENDS = ("_flash_varlen_3", "flash_varlen")
"""The candidates that compute packed sequences in one launch. If none is installed, each sequence is a dense call."""
BUNDLED_BACKENDS = ("hopper", "mma", "triton")
"""The backends that ship with attnproc, so `auto` warns if one of them cannot be loaded."""
EMULATING_BACKENDS = ("torch",)
"""The backends that fake-quantize to 8 bits and compute in fp32, which is slower than their full precision."""


def get_ranked_entries(
    device_type: str, capability: int | None, is_sparse: bool, requires_grad: bool = False
) -> list[RankingEntry]:
    """Return the dense or sparse candidates of the first ranking that matches the device, best first.

    With `requires_grad`, the bundled backends lose their entries for long calls, because SDPA's backward is faster.
    """
    ranking = next(
        x
        for x in RANKINGS
        if x.device in (None, device_type) and (x.capabilities is None or capability in x.capabilities)
    )
    entries = [RankingEntry(x) if isinstance(x, str) else x for x in (ranking.sparse if is_sparse else ranking.dense)]
    return [x for x in entries if not (requires_grad and x.min_seq_len and x.backend in BUNDLED_BACKENDS)]
