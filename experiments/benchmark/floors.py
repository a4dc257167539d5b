"""What this machine can do at best, and the least time that a model's work could then take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from experiments.benchmark.clock import Stopwatch, Timing, timed

INPUTS = 784
UNITS = 600
WEIGHTS = (INPUTS + 1) * UNITS + UNITS + 1


class Work(NamedTuple):
    """Floating-point operations in matrix products, normal draws, and bytes read or written."""

    flops: float
    normals: float
    bytes: float

    def floor(self, per_second: "Work") -> float:
        """The three share the cores, so their times add."""
        return sum(amount / rate for amount, rate in zip(self, per_second, strict=True))


def certificate(n: int, trials: int, directions: int) -> Work:
    """For each example, the first layer's moments. For each trial, its noise and the last layer's."""
    flops = n * _first_layer_flops(directions) + trials * 4 * UNITS
    return Work(flops, normals=trials * (UNITS + 1), bytes=4 * n * INPUTS)


def sampled_step(batch: int, directions: int) -> Work:
    """The first layer's moments, and their gradients in u and ρ."""
    trained = 2 * (directions * UNITS + UNITS + 1)
    # Adam reads the gradient, and reads and writes the parameters and two moments.
    traffic = 4 * (batch * INPUTS + WEIGHTS + 7 * trained)
    flops = batch * (_first_layer_flops(directions) + 4 * directions * UNITS)
    return Work(flops, normals=batch * (UNITS + 1), bytes=traffic)


def paper_step(batch: int) -> Work:
    """A draw of every weight, one product forward and one back."""
    # The prior's mean is read. The draw and the gradient are written and read. The means, the deviations
    # and RMSprop's state for each are read and written.
    traffic = 4 * (batch * INPUTS + (1 + 4 + 8) * WEIGHTS)
    return Work(flops=batch * 4 * INPUTS * UNITS, normals=WEIGHTS, bytes=traffic)


def _first_layer_flops(directions: int) -> int:
    return 2 * INPUTS * UNITS + 2 * INPUTS * directions + 4 * directions * UNITS


def counted(function: Callable[..., Any], *arguments: Any) -> Work:
    """The products and the normal draws that a function's results need. Nothing else is counted."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    needed, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Work(_total(needed, _flops), _total(needed, _normal_draws), bytes=0)


def size_of(tree: Any) -> int:
    """The bytes in a pytree's arrays."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _total(program: Any, amount: Callable[[JaxprEqn], int]) -> int:
    """Sum over the equations that run: a scan's at each turn, and of a choice only the costliest branch's."""
    total = 0
    for equation in program.eqns:
        nested = [each for each in jax.tree.leaves(list(equation.params.values())) if hasattr(each, "eqns")]
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += amount(equation) + turns * max((_total(each, amount) for each in nested), default=0)
    return total


def _flops(equation: Any) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))
    axes = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (summed, _), _ = axes
        return 2 * math.prod(result) * math.prod(left[axis] for axis in summed)
    # A gradient's convolution pads its input, and the products with those zeros are no work.
    sides = zip(axes.lhs_spec[2:], axes.out_spec[2:], strict=True)
    positions = math.prod(min(left[read], result[written]) for read, written in sides)
    return int(2 * result[axes.out_spec[0]] * positions * math.prod(right))


def _normal_draws(equation: Any) -> int:
    return int(equation.outvars[0].aval.size) if equation.primitive.name == "erf_inv" else 0


class Probe(NamedTuple):
    """A job that does so much of one kind of work, and nothing else."""

    stopwatch: Stopwatch
    kind: str
    amount: float


def probes() -> dict[str, Probe]:
    """Several probes for each kind of work, by their names."""
    found = {}
    for rows, inner, columns in ((2048, 2048, 2048), (8192, INPUTS, UNITS)):
        stopwatch = timed(_product, jnp.ones((rows, inner)), jnp.ones((inner, columns)))
        found[f"product of {rows} rows"] = Probe(stopwatch, "flops", 2 * rows * inner * columns)
    for generator in ("threefry2x32", "threefry4x32", "philox4x32"):
        found[generator] = Probe(timed(_normals, jax.random.key(0, impl=generator)), "normals", 2048**2)
    # From the size of T-600's weights, which a cache may hold, to far more.
    for size in (1 << 19, 1 << 21, 1 << 25):
        found[f"copy of {size}"] = Probe(timed(_copies, jnp.ones(size), (1 << 27) // size), "bytes", 8 << 27)
    return found


def limits(probes: dict[str, Probe], times: dict[str, Timing]) -> Work:
    """The machine's rate for each kind of work, per second, is that of its fastest probe."""

    def rate(kind: str) -> float:
        return max(probe.amount / times[name].seconds for name, probe in probes.items() if probe.kind == kind)

    return Work(rate("flops"), rate("normals"), rate("bytes"))


@jax.jit
def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


@jax.jit
def _normals(key: jax.Array) -> jax.Array:
    return jax.random.normal(key, (2048, 2048))


@jax.jit
def _copies(array: jax.Array, count: int) -> jax.Array:
    return jnp.asarray(jax.lax.fori_loop(0, count, lambda _, array: array + 1, array))
