"""Checks that a forward's inputs continue those of the previous steps, whatever the inputs are named."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.caching.sketch import BF16_ROUNDING, SKETCH_SIZE, compute_sketches

_MIN_COSINE = 0.5
"""The minimum cosine of successive deltas. Smooth samplers give 0.9 or more, a moving context window 0.1 or less."""
_MAX_GROWTH = 4.0
"""The maximum factor by which a delta's norm may grow from one step to the next."""
_NUM_AFFECTED_STEPS = 5
"""A third-order sampler uses a corrected prediction in four steps, whose deltas take part in five comparisons."""
_MAX_JITTER, _ALTERNATING_COSINE = 0.25, -0.75
"""An input other than the latent may change in any direction by this fraction of its norm, unless it alternates."""


class InputSnapshot(NamedTuple):
    """The inputs of one forward.

    Attributes:
        metadata: By path, each non-numeric value, and each tensor's shape and dtype. It must not change.
        names: The paths of the numeric inputs, which may change smoothly.
        sketches: [len(names), SKETCH_SIZE].
        is_latent: For each of `names`, whether it is a noisy latent.
    """

    metadata: dict[Any, Any]
    names: list[str]
    sketches: Tensor
    is_latent: list[bool]


def take_snapshot(inputs: Mapping[str, Any], latents: list[Tensor], state: Mapping[Any, Any]) -> InputSnapshot:
    """Return random projections of the numeric `inputs`, and all other inputs and `state` as metadata.

    The projections stay on the inputs' device, so this does not synchronize.
    """
    metadata: dict[Any, Any] = dict(state)
    sketches: dict[str, Tensor] = {}
    is_latent = []
    for path, value in _iterate_leaves(inputs, "", ()):
        if isinstance(value, Tensor):
            unbroadcast = value[tuple(slice(None if stride else 1) for stride in value.stride())]
            metadata[path], sketches[path] = (value.shape, value.dtype), compute_sketches(unbroadcast)
        elif isinstance(value, Real) and not isinstance(value, bool):
            metadata[path], sketches[path] = Real, compute_sketches(torch.tensor(float(value), device="cpu"))
        else:
            metadata[path] = value
            continue
        is_latent.append(any(value is latent for latent in latents))
    device = next((x.device for x in sketches.values() if not x.is_cpu), "cpu")
    rows = [x.to(device, non_blocking=True) for x in sketches.values()] or [torch.empty(0, SKETCH_SIZE, device=device)]
    return InputSnapshot(metadata, list(sketches), torch.cat(rows), is_latent)


def _iterate_leaves(value: Any, path: str, ancestor_ids: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield (path, leaf). Objects are traversed too, because a key-value cache may be written to between steps."""
    children: Any = None
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif not (isinstance(value, Tensor | nn.Module | Real | str) or callable(value)):
        if getattr(value, "__dict__", None):
            children = vars(value).items()
        elif hasattr(value, "__array__"):
            children = [("", value.tolist())]
    if children is None:
        yield path, value
    elif id(value) not in ancestor_ids:
        for key, child in children:
            yield from _iterate_leaves(child, f"{path}.{key}".strip("."), (*ancestor_ids, id(value)))


class InputHistory:
    """The recent inputs of one guidance branch. All its snapshots have their sketches on the CPU."""

    def __init__(self, first: InputSnapshot) -> None:
        self.latest = first
        self._delta: Tensor | None = None
        self._correction_direction: Tensor | None = None
        self._num_affected_steps = 0

    def mark_correction(self) -> None:
        """Record that an error correction was added to the prediction.

        For the next `_NUM_AFFECTED_STEPS` steps, `append_snapshot` also accepts deltas that align once the direction
        of the correction is projected out. The next delta gives that direction.
        """
        self._num_affected_steps = _NUM_AFFECTED_STEPS

    def append_snapshot(self, snapshot: InputSnapshot, metadata_changed: bool) -> str | None:
        """Return a message that names a discontinuous input, or None. After a message the history must be discarded.

        `metadata_changed` says whether the metadata differs from that of `latest` on any rank.
        """
        previous, self.latest = self.latest, snapshot
        if metadata_changed:
            return f"{_find_changed_key(previous.metadata, snapshot.metadata)} changes from step to step"
        previous_delta, self._delta = self._delta, snapshot.sketches - previous.sketches
        if previous_delta is None:
            return None
        is_smooth = self._check_smoothness(previous_delta, self._delta, snapshot).tolist()
        if all(is_smooth):
            return None
        index = is_smooth.index(False)
        hint = ", as under a sampler that adds fresh noise or with windows that move" * snapshot.is_latent[index]
        return f"{snapshot.names[index]} does not change smoothly from step to step{hint}"

    def _check_smoothness(self, previous_delta: Tensor, delta: Tensor, snapshot: InputSnapshot) -> Tensor:
        """Return for each input whether `delta` continues `previous_delta` in size and direction."""
        previous_norm, norm, input_norm = (x.norm(dim=1) for x in (previous_delta, delta, snapshot.sketches))
        rounding, follows_correction = BF16_ROUNDING * input_norm, self._num_affected_steps == _NUM_AFFECTED_STEPS
        max_norm = _MAX_GROWTH * (1 + follows_correction) * (previous_norm + rounding)
        is_steady = ((previous_norm > 0) == (norm > 0)) & (norm <= max_norm)
        is_aligned = _are_aligned(previous_delta, delta, rounding)
        if follows_correction:
            self._correction_direction = F.normalize(delta - previous_delta, dim=1)
        if self._num_affected_steps and (direction := self._correction_direction) is not None:
            first, second = (x - direction * (x * direction).sum(1, keepdim=True) for x in (previous_delta, delta))
            is_aligned |= _are_aligned(first, second, rounding)
            self._num_affected_steps -= 1
        alternates = (previous_delta * delta).sum(1) <= _ALTERNATING_COSINE * previous_norm * norm
        is_latent = torch.tensor(snapshot.is_latent, dtype=torch.bool, device="cpu")
        is_jitter = ~is_latent & (norm <= _MAX_JITTER * input_norm) & ~alternates
        return is_steady & (is_aligned | is_jitter)


def _are_aligned(first: Tensor, second: Tensor, rounding: Tensor) -> Tensor:
    """Return for each row whether the cosine of `first` and `second` reaches `_MIN_COSINE`, allowing for `rounding`."""
    return (first * second).sum(1) + rounding**2 >= _MIN_COSINE * first.norm(dim=1) * second.norm(dim=1)


def _find_changed_key(old: dict[Any, Any], new: dict[Any, Any]) -> Any:
    """Return the first key whose presence or value differs, or a text that names another rank if there is none."""
    changed = (key for key in new | old if (key in old, old.get(key)) != (key in new, new.get(key)))
    return next(changed, "an input of another rank")
