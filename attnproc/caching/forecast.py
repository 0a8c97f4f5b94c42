"""Forecasts a model's prediction on skipped steps, and corrects the forecasts' error at the next computed step.

A deterministic sampler is linear in the predictions. Once a later prediction allows the skipped ones to be
interpolated, their weighted error can be added to it, and the sampler itself removes that error from the latent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc.caching.sampler import CorrectionWeights

CURVATURE = 0.5
"""The fraction of the second-order term in a forecast. All of it overshoots, by up to 10 dB under DDIM."""
SELF_CORRECTION = 0.3
"""The fraction of an error in the latent that the model treats as noise, and so removes by itself.

With 0, Euler loses up to 3 dB on MiniWan and on google/ddpm-cifar10-32. With 1, every sampler loses as much.
"""


class _Prediction(NamedTuple):
    """The model's output tensors at one computed step."""

    step: int
    tensors: list[Tensor]


class Forecaster:
    """Holds the last three computed predictions of one guidance branch, in fp32. A prediction is a list of tensors."""

    def __init__(self) -> None:
        self._history: list[_Prediction] = []

    def get_skipped_steps(self, step: int) -> range:
        """Return the steps after the latest computed one and before `step`."""
        return range(self._history[-1].step + 1 if self._history else step, step)

    def forecast_prediction(self, step: int) -> list[Tensor]:
        """Extrapolate to `step` from two or more computed predictions."""
        return _combine_predictions(self._history, self._compute_forecast_weights(step))

    def measure_error(self, step: int, tensors: Sequence[Tensor]) -> Tensor:
        """Return the relative L2 error of the forecast for `step` against the computed `tensors`, on their device."""
        pairs = zip(self.forecast_prediction(step), tensors, strict=True)
        norms = [torch.stack([forecast.sub_(x).norm(), x.float().norm()]) for forecast, x in pairs]
        error_norm, prediction_norm = torch.stack(norms).norm(dim=0)
        return error_norm / prediction_norm.clamp(min=torch.finfo(torch.float32).tiny)

    def add_prediction(
        self, step: int, tensors: Sequence[Tensor], weights: CorrectionWeights | None
    ) -> list[Tensor] | None:
        """Store a computed prediction, and return it with the correction for the steps skipped just before it.

        `weights` covers `get_skipped_steps(step)`. If it is None, nothing is corrected and None is returned.
        """
        new = _Prediction(step, [x.to(torch.float32, copy=True) for x in tensors])  # Pipelines write into theirs.
        predictions = [*self._history, new]
        if weights is None:
            self._history = predictions[-3:]
            return None
        # The correction is the weighted sum of (interpolated - forecast), so it is linear in `predictions`.
        known_steps, correction = [x.step for x in predictions[-3:]], [0.0] * len(predictions)
        for skipped_step, weight in zip(self.get_skipped_steps(step), weights.skipped, strict=True):
            interpolated = _pad_left(_compute_lagrange_weights(known_steps, skipped_step), len(predictions))
            forecast = [*self._compute_forecast_weights(skipped_step), 0.0]
            correction = [x + weight * (y - z) for x, y, z in zip(correction, interpolated, forecast, strict=True)]
        # The model saw a latent that had the accumulated error, so `new` already contains this part of the correction.
        contained = SELF_CORRECTION * weights.step_fraction
        correction = [x / (1 + contained * max(correction[-1], 0.0)) for x in correction]
        identity = _pad_left([1.0], len(predictions))
        unbiased = [x - contained * y for x, y in zip(identity, correction, strict=True)]
        self._history = [*predictions[-3:-1], _Prediction(step, _combine_predictions(predictions, unbiased))]
        return _combine_predictions(predictions, [x + y for x, y in zip(unbiased, correction, strict=True)])

    def _compute_forecast_weights(self, step: int) -> list[float]:
        """Return the weight of each stored prediction in the forecast for `step`."""
        known_steps = [x.step for x in self._history]
        linear = _pad_left(_compute_lagrange_weights(known_steps[-2:], step), len(known_steps))
        if step - known_steps[-1] > known_steps[-1] - known_steps[0]:  # A parabola amplifies noise far from its nodes.
            return linear
        quadratic = _compute_lagrange_weights(known_steps, step)
        return [x + CURVATURE * (y - x) for x, y in zip(linear, quadratic, strict=True)]


def _compute_lagrange_weights(nodes: list[int], step: int) -> list[float]:
    """Return the weight of each node in the value at `step` of the polynomial through all nodes."""
    return [math.prod((step - other) / (node - other) for other in nodes if other != node) for node in nodes]


def _pad_left(weights: list[float], length: int) -> list[float]:
    """Return `weights` with leading zeros up to `length` elements."""
    return [0.0] * (length - len(weights)) + weights


def _combine_predictions(predictions: list[_Prediction], weights: list[float]) -> list[Tensor]:
    """Return the weighted sum. The weights sum to 1 and are applied to differences, which keeps constants exact."""
    totals = [x.clone() for x in predictions[-1].tensors]
    for prediction, weight in zip(predictions[:-1], weights, strict=False):
        for total, x, latest in zip(totals, prediction.tensors, predictions[-1].tensors, strict=True):
            total.add_(x - latest, alpha=weight)
    return totals
