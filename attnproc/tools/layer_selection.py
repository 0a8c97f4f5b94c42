"""Chooses, from measured candidates, the cheapest one for each layer within one error bound."""

import dataclasses
import math
from itertools import pairwise
from typing import Any

from attnproc.tools.layer_errors import LayerCandidate

DENSE_CANDIDATE = LayerCandidate(None, 1.0, 1.0, 0.0)


@dataclasses.dataclass(frozen=True)
class LayerSearchSpace:
    """The candidates of one layer. Pickles hold the names of both fields.

    Attributes:
        ladders: For each method, its candidates in order of increasing density.
        share: The fraction of the run's sparse forwards that the layer's model makes.
    """

    ladders: list[list[LayerCandidate]]
    share: float

    def select_candidate(self, cost_weight: float) -> LayerCandidate:
        """Return the candidate, or the dense one, that minimizes error^2 + `cost_weight` * cost."""
        candidates = (DENSE_CANDIDATE, *(candidate for ladder in self.ladders for candidate in ladder))
        return min(candidates, key=lambda x: (x.error**2 + cost_weight * x.cost, x.cost))


def interpolate_candidates(measured: list[LayerCandidate]) -> list[LayerCandidate]:
    """Add a candidate for every hundredth of sparsity between the `measured` ones, which come sparsest first.

    Density is linear in sparsity, and the error is modeled as a power of the density.
    """
    candidates = measured[:1]
    for low, high in pairwise(measured):
        num_intervals = round(100 * (low.generator.sparsity - high.generator.sparsity))
        for index in range(1, num_intervals if high.density > low.density > 0 else 0):
            density = low.density + (high.density - low.density) * index / num_intervals
            fraction = math.log(density / low.density) / math.log(high.density / low.density)
            # If the error is zero at one end, a power law would predict zero over the whole interval.
            error = low.error ** (1 - fraction) * high.error**fraction or max(low.error, high.error)
            generator: Any = dataclasses.replace(low.generator, sparsity=round(low.generator.sparsity - index / 100, 2))
            candidates.append(LayerCandidate(generator, density, density + low.cost - low.density, error))
        candidates.append(high)
    return candidates


def estimate_total_error(layers: dict[str, LayerSearchSpace], selection: dict[str, LayerCandidate]) -> float:
    """Return the root of the weighted sum of the squared errors of the selected candidates."""
    return math.sqrt(sum(layers[name].share * candidate.error**2 for name, candidate in selection.items()))


def select_candidates(layers: dict[str, LayerSearchSpace], max_error: float) -> dict[str, LayerCandidate]:
    """Return the cheapest candidate for each layer whose total error is within `max_error`.

    At the optimum all layers trade cost for error at the same rate, so this bisects on that Lagrange multiplier.
    """
    best, low, high = {name: layer.select_candidate(0) for name, layer in layers.items()}, -20.0, 10.0
    for _ in range(24):
        exponent = (low + high) / 2
        selection = {name: layer.select_candidate(10**exponent) for name, layer in layers.items()}
        if estimate_total_error(layers, selection) <= max_error:
            best, low = selection, exponent
        else:
            high = exponent
    return best
