"""The spectrally normalised margin bound of Neyshabur, Bhojanapalli and Srebro (2018), with its constants.

It is about f(x) = relu(… relu(x·W₁) …)·W_d, which has no biases, on inputs no longer than a known radius r.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError

Matrix = NDArray[Any]

# The declared grids of the margin γ and of the noise σ.
MARGINS = 2.0 ** (np.arange(-256, 256) / 4)
_NOISES = 2.0 ** (np.arange(-1536, 512) / 8)
GRID_COST = math.log(len(MARGINS) * len(_NOISES))
# Covers the rounding in float64 sums and singular values.
_UP = 1 + 1e-9


def relu_network(kernels: Sequence[Matrix], x: Matrix) -> Matrix:
    """f(x) in float64, for kernels with a row for each input."""
    outputs = np.asarray(x, np.float64).reshape(len(x), -1)
    for depth, kernel in enumerate(kernels):
        activations = np.maximum(outputs, 0) if depth else outputs
        outputs = activations @ kernel
    return outputs


def margins(logits: Matrix, labels: Matrix) -> Matrix:
    """Each example's margin, f(x)_y − max_{j≠y} f(x)_j; or for one output, y·f(x) with y = ±1.

    Args:
        logits: f(x), of shape (examples, outputs).
        labels: Class numbers. A class that the network has no output for has the margin −∞.

    Returns:
        The margins.

    >>> import numpy as np
    >>> from nonvacuous.bounds.margins import margins
    >>> margins(np.array([[3.0, 1.0], [3.0, 1.0]]), np.array([0, 1])).tolist()
    [2.0, -2.0]
    """
    if logits.shape[1] == 1:
        signs = np.where(labels == 1, 1, -1)
        return np.where(labels < 0, -np.inf, signs * logits[:, 0])
    is_label = labels[:, None] == np.arange(logits.shape[1])
    of_label = np.where(is_label, logits, -np.inf).max(axis=1)
    of_best_other = np.where(is_label, -np.inf, logits).max(axis=1)
    return np.asarray(of_label - of_best_other)


def margin_errors(margins: Matrix, margin: float) -> int:
    """Count the margins that are at most γ, which gives n times the margin loss L̂_γ.

    Args:
        margins: Each example's margin, from the function `margins`.
        margin: γ, the margin that an example must exceed.

    Returns:
        The count.

    >>> import numpy as np
    >>> from nonvacuous.bounds.margins import margin_errors
    >>> margin_errors(np.array([2.0, 0.5, -2.0]), 1.0)
    2
    """
    return int(np.sum(within_margin(margins, margin)))


def within_margin(margins: Matrix, margin: float) -> NDArray[np.bool_]:
    """Where the margins are not safely above γ."""
    return ~(margins > margin * _UP)


def spectral_norm(matrix: Matrix) -> float:
    """An upper bound on the matrix's largest singular value. Power iteration would give a lower one."""
    return float(np.linalg.norm(np.asarray(matrix, np.float64), 2)) * _UP


def rescaled(kernels: Sequence[Matrix]) -> tuple[list[Matrix], float]:
    """Rescale a ReLU network's kernels to one spectral norm, which leaves its function unchanged.

    Args:
        kernels: W₁ … W_d, each with a row for each input.

    Returns:
        The new kernels, and their norm β, the geometric mean of the old ones.

    >>> import numpy as np
    >>> from nonvacuous.bounds.margins import rescaled
    >>> round(rescaled([np.eye(2), 4 * np.eye(2)])[1], 6)
    2.0
    """
    norms = [spectral_norm(kernel) for kernel in kernels]
    if min(norms) == 0:
        raise InputError("A layer's weights are all 0, so the network has no margin.")
    common = math.exp(np.mean(np.log(norms)))
    balanced = [
        np.asarray(kernel, np.float64) * (common / norm) for kernel, norm in zip(kernels, norms, strict=True)
    ]
    return balanced, common


def perturbation_bound(kernels: Sequence[Matrix], changes: Sequence[Matrix], radius: float) -> float:
    """Bound how far a change of the weights moves the outputs: e·r·Π‖Wᵢ‖·Σ‖Uᵢ‖/‖Wᵢ‖ ≥ ‖f_{w+u}(x) − f_w(x)‖.

    Args:
        kernels: W₁ … W_d, each with a row for each input.
        changes: U₁ … U_d, which are added to the kernels.
        radius: r, the length of the longest input.

    Returns:
        The bound, which is ∞ unless every ‖Uᵢ‖ ≤ ‖Wᵢ‖/d.

    >>> import numpy as np
    >>> from nonvacuous.bounds.margins import perturbation_bound
    >>> round(perturbation_bound([np.eye(2)], [0.1 * np.eye(2)], radius=1), 3)
    0.272
    """
    norms = np.array([spectral_norm(kernel) for kernel in kernels])
    moves = np.array([spectral_norm(change) for change in changes])
    if (moves > norms / len(norms)).any() or not norms.all():
        return math.inf
    return float(math.e * radius * norms.prod() * np.sum(moves / norms))


def noise_and_kl(kernels: Sequence[Matrix], radius: float, margin: float) -> tuple[float, float]:
    """The largest σ on the grid that half of the time moves no output by γ/4; and KL from N(0, σ²I)."""
    balanced, norm = rescaled(kernels)
    return _noise_and_kl(balanced, norm, radius, margin)


def best_margin(
    kernels: Sequence[Matrix], radius: float, observed: Matrix, nats: float, delta: float
) -> float:
    """The γ on the grid with the least bound."""
    balanced, norm = rescaled(kernels)
    n = max(2, len(observed))

    def bound(margin: float) -> float:
        _, kl = _noise_and_kl(balanced, norm, radius, margin)
        return margin_bound(margin_errors(observed, margin) / n, kl + nats, n, delta)

    return float(min(MARGINS, key=bound))


def margin_bound(loss: float, nats: float, n: float, delta: float) -> float:
    """L̂_γ + 4√((nats + ln(6n/δ))/(n − 1)), however far above 1."""
    return (loss + 4 * math.sqrt((nats + math.log(6 * n) - math.log(delta)) / (n - 1))) * _UP


def _noise_and_kl(
    balanced: Sequence[Matrix], norm: float, radius: float, margin: float
) -> tuple[float, float]:
    depth = len(balanced)
    width = max(max(kernel.shape) for kernel in balanced)
    # By `perturbation_bound`, changes of at most this spectral norm move no output by more than γ/4.
    with np.errstate(over="ignore", divide="ignore"):
        sensitivity = 4 * math.e * radius * depth * np.float64(norm) ** (depth - 1)
        max_change = min(norm / depth, margin / sensitivity)
    # With probability ½, no layer's noise has a spectral norm above σ·√(2h·ln(4dh)), for the width h.
    max_noise = max_change / math.sqrt(2 * width * math.log(4 * depth * width))
    allowed = _NOISES[max_noise > _NOISES * _UP]
    if not len(allowed):
        return 0.0, math.inf
    noise = allowed[-1]
    squares = math.fsum(float(np.vdot(kernel, kernel)) for kernel in balanced)
    return float(noise), float(squares / (2 * noise**2) * _UP)
