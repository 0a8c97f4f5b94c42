"""Changes the processors of several layers atomically: either all changes are applied or none."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from attnproc.models.sdpa_modules import get_processor
from attnproc.processors import weights
from attnproc.processors.binding import get_branch, get_runner, install_processor
from attnproc.processors.layer_runner import DiffusersLayerRunner
from attnproc.processors.tracker import Tracker


class LayerChange(NamedTuple):
    """The processor and runner to install on `layer`, whose name in `model` is `name`. `model` is None if unknown."""

    model: nn.Module | None
    name: str
    layer: nn.Module
    processor: Any
    runner: DiffusersLayerRunner | None


class ProcessorSwap:
    """Applies `changes` on construction. As a context manager, it restores the previous processors on exit."""

    def __init__(self, changes: Sequence[LayerChange], drop_trained: bool = False) -> None:
        """Apply `changes`. Unless `drop_trained` is true, skip those that would discard trained branch weights."""
        if not drop_trained:
            changes = _exclude_trained_layers(changes)
        self._reverse_changes = [
            change._replace(processor=get_processor(change.layer), runner=get_runner(change.layer))
            for change in changes
        ]
        try:
            _apply_changes(changes)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """Restore the processors that the layers had before this swap."""
        _apply_changes(self._reverse_changes)

    def __enter__(self) -> "ProcessorSwap":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<attnproc: {len(self._reverse_changes)} attention layers changed>"


def _exclude_trained_layers(changes: Sequence[LayerChange]) -> list[LayerChange]:
    """Return the changes that discard no trained branch weights, and warn if there are others."""
    allowed = [
        x
        for x in changes
        if not weights.would_drop_trained(get_branch(x.layer), getattr(x.runner, "branch", None), x.model)
    ]
    if len(allowed) < len(changes):
        warnings.warn(
            "attnproc: layers with trained weights keep their processor. To drop those weights, call "
            "attnproc.remove(model, trained=True) first.",
            stacklevel=2,
        )
    return allowed


def _apply_changes(changes: Sequence[LayerChange]) -> None:
    """Install each processor, move new branch weights to their devices, and add or remove the models' hooks."""
    models_with_new_weights = set()
    for model, _, layer, processor, runner in changes:
        old_branch = get_branch(layer)
        install_processor(layer, processor, runner)
        if runner is not None and runner.branch is not None and runner.branch is not old_branch:
            weights.install_branch_weights(runner.branch, layer)
            models_with_new_weights.add(model)
    for model in filter(None, models_with_new_weights):
        weights.reapply_group_offloading(model)
    for model, name, _, _, runner in reversed(changes):  # A layer that two models share ends up attached to the first.
        if runner is not None and model is not None:
            runner.attach_to_model(model, name)
    for model in {change.model for change in changes if change.runner is None}:
        if model is not None:
            Tracker.release_if_unused(model)
