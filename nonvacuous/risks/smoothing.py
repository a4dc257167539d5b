"""Differentiable stand-ins for losses that are flat. They serve training alone: no bound rests on them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import log_ndtr, ndtr

_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)
# Gauss–Hermite quadrature for a mean over a standard normal variable. The nodes are a column.
NODES = _HERMITE_NODES[:, None].astype(np.float32)
NODE_WEIGHTS = _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum()

# This many standard deviations from the boundary, float32 no longer tells Φ from 0 or 1.
_MAX_DEVIATIONS = 30.0
# Logits without noise of their own are smoothed by this share of their mean margin.
_SHARE_OF_MARGIN = 0.1
# Beyond its maximum a loss is flat. Its stand-in keeps at least this much of a slope.
_MIN_LEAK = 0.05


class Outputs(NamedTuple):
    """Sampled logits, and their mean and standard deviation given all noise but the last layer's.

    Where that layer cannot be integrated out, the mean is the logits and the deviation is None.
    """

    logits: jax.Array
    mean: jax.Array
    deviation: jax.Array | None


def smoothed_error(outputs: Outputs, labels: jax.Array, temper: jax.Array | None = None) -> jax.Array:
    """The probability of a mistake, with the last layer's noise integrated out.

    For one output N(μ, σ²) it is Φ(−yμ/σ). For k outputs it is 1 − p, where
    p = E_z Π_{j≠y} Φ((μ_y + σ_y·z − μ_j)/σ_j) comes from quadrature. Either can abandon whole classes early
    in training, so `temper` t gives (1 − pᵗ)/t instead, which tends to −ln p as t falls to 0.
    """
    mean = outputs.mean
    deviation = smoothing_deviation(outputs)
    if mean.shape[-1] == 1:
        margin = standardised(_signs(labels) * mean[:, 0], deviation[:, 0])
        return jnp.asarray(ndtr(-margin)) if temper is None else _tempered(log_ndtr(margin), temper)
    is_label = jax.nn.one_hot(labels, mean.shape[-1], dtype=bool)
    label_mean = jnp.sum(jnp.where(is_label, mean, 0), axis=-1)
    label_deviation = jnp.sum(jnp.where(is_label, deviation, 0), axis=-1)
    label_logits = label_mean + label_deviation * NODES
    log_beats = log_ndtr(standardised(label_logits[..., None] - mean, deviation))
    log_beats_all = jnp.sum(jnp.where(is_label, 0, log_beats), axis=-1)
    log_weights = np.log(NODE_WEIGHTS)[:, None].astype(np.float32)
    log_right = jax.nn.logsumexp(log_weights + log_beats_all, axis=0)
    return _tempered(log_right, 1.0 if temper is None else temper)


def smoothing_deviation(outputs: Outputs) -> jax.Array:
    """The logits' own standard deviation; or if they have none, a share of the batch's mean margin.

    Training would escape a fixed σ by inflating the logits, and its gradients would turn to noise.
    """
    if outputs.deviation is not None:
        return outputs.deviation
    logits = outputs.mean
    highest, _ = jax.lax.top_k(logits, min(2, logits.shape[-1]))
    margins = jnp.abs(highest[:, 0]) if logits.shape[-1] == 1 else highest[:, 0] - highest[:, 1]
    return jnp.broadcast_to(jnp.maximum(1, _SHARE_OF_MARGIN * jnp.mean(margins)), logits.shape)


def standardised(margin: jax.Array, deviation: jax.Array) -> jax.Array:
    """margin/σ. With next to no noise the outcome is certain, and a tie is a mistake."""
    is_noisy = deviation > 1e-15
    certain = jnp.where(margin > 0, _MAX_DEVIATIONS, -_MAX_DEVIATIONS)
    ratio = margin / jnp.where(is_noisy, deviation, 1)
    return jnp.where(is_noisy, jnp.clip(ratio, -_MAX_DEVIATIONS, _MAX_DEVIATIONS), certain)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """−ln p(label), in nats. For one output this is the logistic loss, ln(1 + exp(−y·logit)) with y = ±1."""
    if logits.shape[-1] == 1:
        return jax.nn.softplus(-_signs(labels) * logits[:, 0])
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def cross_entropy_in_bits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The cross-entropy divided by ln 2, which is never below the 0-1 error."""
    return cross_entropy(logits, labels) / math.log(2)


def on_known_classes(loss: Callable[[jax.Array], jax.Array], labels: jax.Array) -> jax.Array:
    """Apply a loss to the labels. A class that the model has no output for loses 1, whatever it predicts."""
    return jnp.where(labels < 0, 1, loss(jnp.maximum(labels, 0)))


def leaky_cap(ratio: jax.Array, temper: jax.Array | None) -> jax.Array:
    """min(ratio, 1), rising with the logarithm beyond 1 so that a far miss still has a gradient."""
    leak = _MIN_LEAK if temper is None else jnp.maximum(1 - temper, _MIN_LEAK)
    return jnp.where(ratio > 1, 1 + leak * jnp.log(jnp.maximum(ratio, 1)), ratio)


def _tempered(log_right: jax.Array, temper: jax.Array | float) -> jax.Array:
    return -jnp.expm1(temper * log_right) / temper


def _signs(labels: jax.Array) -> jax.Array:
    return (2 * labels - 1).astype(jnp.float32)
