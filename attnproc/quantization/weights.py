"""Rotated INT8 weights: computed from 16-bit ones, read from a ConvRot checkpoint, or cached for one generation."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.kernels import fused_dispatch as ops
from attnproc.kernels.fused import GROUP_SIZES, OutputFormat, QuantizedRows
from attnproc.patching.inspection import is_plain_tensor
from attnproc.tensor_checks import get_version_key

MIN_FREE_FRACTION = 1 / 3
"""The cache never leaves less than this fraction of a GPU's memory available."""
_QUANTIZED_FORMATS = {size: OutputFormat(False, size) for size in GROUP_SIZES}


def quantize_rows(x: Tensor, group_size: int) -> QuantizedRows:
    """Rotate and quantize each row of `x`. Unless `x` has three axes, the result is [1, num_rows, width]."""
    rows = x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])
    quantized = ops.activate(rows, "identity", output_format=_QUANTIZED_FORMATS[group_size]).quantized
    assert quantized is not None
    return quantized


def get_convrot_group_size(weight: Any) -> int | None:
    """Return the group size of a weight that diffusers loaded from a ConvRot checkpoint, if our kernels support it."""
    if (
        is_plain_tensor(weight)
        or getattr(weight, "_layout_cls", None) != "TensorWiseINT8Layout"
        or not hasattr(weight, "comfy_quant")
    ):
        return None
    params = weight.params
    is_row_major = not (getattr(params, "transposed", False) or getattr(params, "tiled", False))
    has_extra_steps = weight.pre_quant_scale is not None or weight.comfy_quant.get("full_precision_matrix_mult")
    is_supported = params.convrot and is_row_major and not has_extra_steps and params.scale.numel() == len(weight)
    return params.convrot_groupsize if is_supported and params.convrot_groupsize in GROUP_SIZES else None


def read_convrot_weight(weight: Any) -> QuantizedRows:
    """Return the stored INT8 values and row scales of a ConvRot checkpoint's weight, without a copy."""
    return QuantizedRows(weight._qdata, weight.params.scale.view(-1))


def measure_spare_memory(device: torch.device) -> int:
    """Return how many bytes this process can allocate before less than `MIN_FREE_FRACTION` is available."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + reserved, limit) - allocated - MIN_FREE_FRACTION * limit)


class _CacheEntry(NamedTuple):
    weight: weakref.ref
    version_key: tuple
    diagonal: Tensor
    quantized: QuantizedRows


class WeightCache:
    """The INT8 weights of one generation on one device.

    An entry is dropped when its weight's memory is freed, as offloading and layerwise casting do after each call.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._spare_bytes = device, 0
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _CacheEntry] = weakref.WeakKeyDictionary()

    @torch.no_grad()
    def revalidate(self) -> None:
        """Drop all entries if memory has become scarce or some weight has changed. Call it once in each forward.

        A write through `.data`, with which peft merges a LoRA, leaves no trace in the version counter. So this also
        compares one element of each row with its value at the time of caching, which waits for the device.
        """
        self._spare_bytes = measure_spare_memory(self._device)
        entries: list[tuple[Any, _CacheEntry]] = [(entry.weight(), entry) for entry in self._entries.values()]
        if not entries:
            return
        is_valid = self._spare_bytes >= 0 and all(
            weight is not None and weight.device == self._device and _owns_storage(weight) for weight, _ in entries
        )
        if is_valid:
            current = torch.cat([_get_diagonal(weight) for weight, _ in entries])
            is_valid = torch.equal(current, torch.cat([entry.diagonal for _, entry in entries]))
        if not is_valid:
            self._entries.clear()

    def get_quantized(self, weight: Tensor, group_size: int) -> QuantizedRows:
        """Return `quantize_rows(weight, group_size)`, and cache it if there is spare memory."""
        storage, version_key = weight.untyped_storage(), get_version_key(weight)
        entry = self._entries.get(storage)
        if entry is not None and entry.version_key == version_key:
            return entry.quantized
        quantized = quantize_rows(weight, group_size)
        if weight.numel() <= self._spare_bytes and _owns_storage(weight):
            self._spare_bytes -= weight.numel()
            diagonal = _get_diagonal(weight).clone()
            self._entries[storage] = _CacheEntry(weakref.ref(weight), version_key, diagonal, quantized)
        return quantized


def _owns_storage(weight: Tensor) -> bool:
    """Whether `weight` is contiguous and fills its whole storage, so that the storage identifies it."""
    return weight.is_contiguous() and weight.nbytes == weight.untyped_storage().nbytes()


def _get_diagonal(weight: Tensor) -> Tensor:
    """Return a view of the diagonal, continued from the first column whenever it reaches the last."""
    stride = weight.shape[1] + 1
    return weight.as_strided(((weight.numel() - 1) // stride + 1,), (stride,))
