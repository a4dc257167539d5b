"""Integrating out the noise of a ReLU layer that feeds a single output, by moment matching.

Given that layer's input its units are independent, so the output's mean and variance have a closed form. Only
the output's shape is approximated, as a Gaussian. Earlier layers are still sampled: with moments there too,
training would exploit the correlations that they ignore.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from nonvacuous.core.programs import equations
from nonvacuous.proof.dense import DenseLayer, Graph
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler

# Keeps z finite where a unit has no noise.
_MIN_VARIANCE = 1e-20
# Beyond this, z² would magnify the rounding of Φ(z).
_MAX_Z = 6.0


class Rectifier(NamedTuple):
    """A ReLU between a `hidden` layer and the last: its position among the equations, and its `operand`'s."""

    hidden: DenseLayer
    equation: int
    operand: int


def rectifier_of(sampler: Sampler, prior: Prior) -> Rectifier | None:
    """Find the ReLU whose outputs are all that the last layer reads, and are read by nothing else."""
    network = sampler.network
    last = next((layer for layer in sampler.local if layer.last), None)
    if last is None or network.outputs != 1 or prior.layer_of(last.slot.weights).taper.image:
        return None
    graph = Graph(network.program.jaxpr, prior.free)
    for hidden in sampler.local:
        product: Any = graph.equations[hidden.equation].outvars[0]
        value = _after_the_bias(graph, product)
        relu = graph.sole_use(value)
        if relu is None or not _is_relu(relu) or value.aval.size != product.aval.size:
            continue
        if graph.sole_use(graph.reshaped(relu.outvars[0])) is graph.equations[last.equation]:
            operand = next(at for at, each in enumerate(relu.invars) if each is value)
            return Rectifier(hidden, graph.uses[value][0], operand)
    return None


def _after_the_bias(graph: Graph, product: Any) -> Any:
    """Follow a layer's product through any reshapes, and through one addition if that comes next."""
    value = graph.reshaped(product)
    use = graph.sole_use(value)
    if use is not None and use.primitive.name == "add":
        return graph.reshaped(use.outvars[0])
    return value


def _is_relu(equation: JaxprEqn) -> bool:
    """Whether it is max(x, 0), alone or wrapped as in `jax.nn.relu`."""
    wrapped = equation.primitive.name == "custom_jvp_call"
    inner = equations(equation.params["call_jaxpr"]) if wrapped else [equation]
    steps = [each for each in inner if each.primitive.name != "jit"]
    if [each.primitive.name for each in steps] != ["max"]:
        return False
    return any(isinstance(operand, Literal) and not np.any(operand.val) for operand in steps[0].invars)


@jax.custom_jvp
def rectified_moments(mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance of max(X, 0), for X ~ N(m, s²).

    With z = m/s, the mean is a = mΦ(z) + sφ(z), and the second moment is ma + s²Φ(z).
    """
    return _with_slopes(mean, variance)[0]


@rectified_moments.defjvp
def _derivative(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """In closed form, which has far fewer terms than differentiating the formulas gives."""
    (mean, variance), below, density = _with_slopes(*primals)
    by_mean, by_variance = tangents
    mean_tangent = below * by_mean + density / 2 * by_variance
    variance_tangent = 2 * mean * (1 - below) * by_mean + (below - mean * density) * by_variance
    return (mean, variance), (mean_tangent, variance_tangent)


def _with_slopes(
    mean: jax.Array, variance: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], jax.Array, jax.Array]:
    """The two moments, Φ(z), and φ(z)/s."""
    inverse = jax.lax.rsqrt(variance + _MIN_VARIANCE)
    z = jnp.clip(mean * inverse, -_MAX_Z, _MAX_Z)
    below = (1 + jax.lax.erf(z / math.sqrt(2))) / 2
    height = jnp.where(jnp.abs(z) < _MAX_Z, jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi), 0)
    # The second moment less a², arranged so that nothing cancels when z is large.
    share = below + z**2 * below * (1 - below) + height * (z * (1 - 2 * below) - height)
    new_mean = mean * below + variance * inverse * height
    new_variance = variance * jnp.maximum(share, 0)
    return (new_mean, new_variance), below, height * inverse
