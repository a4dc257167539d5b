"""Two bounds on a language model, from its tokens' log-probabilities. They share no code with the library."""

import itertools
import math
from typing import Any

import numpy as np

SMOOTHINGS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)
_US = np.linspace(0.02, 0.98, 25)
_CENTRES = np.linspace(-2, 0.5, 41)


def excess_losses(of_tuned: Any, of_base: Any, y: Any, smoothing: float) -> Any:
    """For each document, the mean of ln(p₀/p) over its tokens, where p is the mixture with the base p₀."""
    ratios = np.exp(np.float64(of_tuned) - of_base)
    return np.mean(-np.log((1 - smoothing) * ratios + smoothing), axis=1, where=y >= 0)


def bernstein_at(losses: Any, limit: float, centre: float, u: float, nats: float, delta: float) -> float:
    """The unexpected Bernstein bound on the mean of losses that never exceed the limit."""
    eta = u / (limit - centre)
    theta = (-math.log(1 - u) - u) / u**2
    g = losses + eta * theta * (losses - centre) ** 2
    return float(g.mean() + (nats - math.log(delta)) / (eta * len(losses)))


def bernstein(of_tuned: Any, of_base: Any, y: Any, nats: float, delta: float) -> float:
    """The least such bound on the excess. It charges for u and the centre, and `nats` must cover α."""
    nats += math.log(len(_US) * len(_CENTRES))
    bounds = []
    for smoothing in SMOOTHINGS:
        losses = excess_losses(of_tuned, of_base, y, smoothing)
        for centre, u in itertools.product(_CENTRES, _US):
            bounds.append(bernstein_at(losses, -math.log(smoothing), centre, u, nats, delta))
    return min(bounds)


def hoeffding(of_tuned: Any, y: Any, vocabulary: int, nats: float, delta: float) -> float:
    """Lotfi et al.'s bound on the log-loss of the mixture with the uniform distribution, at its best α."""
    bounds = []
    for smoothing in np.geomspace(1e-4, 0.5, 30):
        by_token = -np.log((1 - smoothing) * np.exp(np.float64(of_tuned)) + smoothing / vocabulary)
        width = math.log1p((1 - smoothing) * vocabulary / smoothing)
        slack = width * math.sqrt((nats - math.log(delta)) / (2 * len(y)))
        bounds.append(np.mean(by_token, axis=1, where=y >= 0).mean() + slack)
    return float(min(bounds))
