"""Computing once, before training, what depends on an example and on nothing that training changes.

That is the output of a model's fixed first part, such as a filter bank or a frozen backbone, and then the
projections of that output on a first layer's fixed basis. Only training takes this short cut. A certificate
always runs the whole model.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from nonvacuous.core.chunks import rows_within
from nonvacuous.core.programs import bind, equations, interpret
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, Features, example_of, row_count, taken
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import PRODUCTS, Network, trace
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.training.forward import Projected, Projection, along_and_outside

MAX_PRECOMPUTED_BYTES = 1 << 30
"""What would take more memory than this is computed anew for each batch."""

MIN_SAVING = 2e10
"""Fewer multiplications than this take less time than compiling the projections that would spare them."""

_FEATURE_FLOATS_AT_ONCE = 1 << 24
_PROJECTION_FLOATS_AT_ONCE = 1 << 22


def _for_all_rows(function: Callable[[Batch], Any], x: Features, rows_at_once: int) -> Any:
    """Apply a function of a batch to all the rows, and gather its pytree of results on the host."""
    n = row_count(x)
    size = min(n, max(1, rows_at_once))
    whole = None
    for start in range(0, n, size):
        # The last piece overlaps the one before it, so that all have one shape.
        rows = slice(min(start, n - size), start + size)
        piece = function(taken(x, rows))
        if whole is None:
            whole = jax.tree.map(lambda each: np.empty((n, *each.shape[1:]), each.dtype), piece)
        for into, part in zip(jax.tree.leaves(whole), jax.tree.leaves(piece), strict=True):
            into[rows] = part
    return whole


# The fixed first part


class _FixedPart(NamedTuple):
    """Positions among a network's equations.

    Attributes:
        steps: Those that depend on the example, and on no trained leaf.
        readers: Those where the example first meets a trained leaf.
    """

    steps: list[int]
    readers: set[int]


class _Cut(NamedTuple):
    """Where a network is cut in two.

    Attributes:
        done: The positions of the equations that run beforehand.
        kept: The values that the others read, by their places among `_values`, which equal networks share.
    """

    done: Sequence[int]
    kept: tuple[int, ...]


def on_precomputed_features(network: Network, prior: Prior, examples: Examples) -> tuple[Network, Examples]:
    """The rest of the network and its inputs; or both as they are, if that would save nothing or not fit."""
    cut = _latest_cut(network, prior.frozen, len(examples.y))
    if cut is None:
        return network, examples
    compute = functools.partial(_features, network, cut.kept, jax.tree.leaves(prior.mean))
    kept = _for_all_rows(compute, examples.x, rows_within(network, _FEATURE_FLOATS_AT_ONCE))
    if not all(np.isfinite(each).all() for each in kept):
        return network, examples
    x = kept[0] if len(kept) == 1 else kept
    rest = trace(
        functools.partial(_run_the_rest, network, cut), prior.mean, example_of(x), prior.frozen, exact=False
    )
    return rest, Examples(x, examples.y)


def _fixed_part(network: Network, frozen: Collection[int]) -> _FixedPart:
    jaxpr = network.program.jaxpr
    leaves = jaxpr.invars[: network.parameters]
    trained = {leaf for position, leaf in enumerate(leaves) if position not in frozen}
    fixed = set(network.inputs)
    part = _FixedPart([], set())
    for position, equation in enumerate(jaxpr.eqns):
        operands = _operands(equation)
        if operands & trained:
            trained.update(equation.outvars)
            if operands & fixed:
                part.readers.add(position)
        elif operands & fixed:
            fixed.update(equation.outvars)
            part.steps.append(position)
    return part if jaxpr.outvars[0] in trained else _FixedPart([], set())


def _latest_cut(network: Network, frozen: Collection[int], n: int) -> _Cut | None:
    """As much of the fixed part as leaves values that fit the budget, if that includes a product."""
    jaxpr = network.program.jaxpr
    done, readers = _fixed_part(network, frozen)
    fixed = {*network.inputs, *(variable for at in done for variable in jaxpr.eqns[at].outvars)}
    kept = {variable for at in readers for variable in _operands(jaxpr.eqns[at]) & fixed}
    while done and not (kept and n * sum(map(_bytes, kept)) <= MAX_PRECOMPUTED_BYTES):
        last = jaxpr.eqns[done.pop()]
        kept -= set(last.outvars)
        kept |= _operands(last) & fixed
    front = jaxpr.replace(eqns=[jaxpr.eqns[at] for at in done])
    if not any(each.primitive.name in PRODUCTS for each in equations(front)):
        return None
    return _Cut(done, tuple(at for at, variable in enumerate(_values(network)) if variable in kept))


def _values(network: Network) -> list[Var]:
    """The example's leaves, and then each equation's results."""
    return [*network.inputs, *(variable for each in network.program.jaxpr.eqns for variable in each.outvars)]


def _operands(equation: JaxprEqn) -> set[Var]:
    return {operand for operand in equation.invars if isinstance(operand, Var)}


def _bytes(variable: Any) -> float:
    """The memory that a value takes; or ∞, if features cannot be of its type."""
    kind = variable.aval
    storable = getattr(kind, "dtype", None) in (np.float32, np.int32, np.bool_)
    return kind.size * kind.dtype.itemsize if storable else math.inf


@functools.partial(jax.jit, static_argnums=(0, 1))
def _features(network: Network, kept: tuple[int, ...], leaves: Sequence[jax.Array], x: Batch) -> Any:
    """The kept values for a batch. XLA drops the equations that they do not need."""

    def of(example: Any) -> list[jax.Array]:
        values = jax.tree.leaves(example)

        def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            results = bind(equation, operands, equation.params)
            values.extend(results)
            return results

        interpret(network.program, [*leaves, *values], run)
        return [values[at] for at in kept]

    return jax.vmap(of)(x)


def _run_the_rest(network: Network, cut: _Cut, params: Params, x: Batch) -> Any:
    """The logits of a batch of one, from its kept values."""
    values = _values(network)
    known = {values[at]: leaf[0] for at, leaf in zip(cut.kept, jax.tree.leaves(x), strict=True)}
    done = {id(network.program.jaxpr.eqns[at]) for at in cut.done}

    def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if id(equation) in done:
            return [known.get(variable) for variable in equation.outvars]
        return bind(equation, operands, equation.params)

    inputs = [known.get(variable) for variable in network.inputs]
    return interpret(network.program, [*jax.tree.leaves(params), *inputs], run)[0]


# The projections on a first layer's basis


def projections(
    sampler: Sampler, prior: Prior, bases: Mapping[int, jax.Array], x: Features, reads: int
) -> Projected | None:
    """Project all the examples, if that can replace their features, fits the budget and saves time.

    Args:
        sampler: It says which layers have their outputs sampled.
        prior: Its mean and its tapers go into the projections.
        bases: The layers' bases, by the positions of their kernels.
        x: All the features.
        reads: How many examples training will read in all.
    """
    network = sampler.network
    layers = tuple(layer for layer in sampler.local if layer.first and layer.slot.weights in bases)
    if {layer.equation for layer in layers} != _fixed_part(network, prior.frozen).readers:
        return None
    leaves = jax.tree.leaves(prior.mean)
    own = [bases[layer.slot.weights] for layer in layers]
    # A projection has a number for each of the layer's units, one for each direction, and one more.
    widths = [layer.slot.shape(leaves)[1] + basis.shape[1] for layer, basis in zip(layers, own, strict=True)]
    products = sum(len(basis) * width for basis, width in zip(own, widths, strict=True))
    n = row_count(x)
    if (reads - n) * products < MIN_SAVING or 4 * n * (sum(widths) + len(widths)) > MAX_PRECOMPUTED_BYTES:
        return None
    project = functools.partial(_project, network, layers, prior, own)
    projected: Projected = _for_all_rows(
        project, x, _PROJECTION_FLOATS_AT_ONCE // max(network.features, *widths)
    )
    return projected


@functools.partial(jax.jit, static_argnums=(0, 1))
def _project(
    network: Network, layers: tuple[DenseLayer, ...], prior: Prior, bases: Sequence[jax.Array], x: Batch
) -> Projected:
    def of(example: Any) -> Projected:
        found = {}

        def product(layer: DenseLayer, basis: jax.Array, *operands: jax.Array) -> Any:
            equation = network.program.jaxpr.eqns[layer.equation]
            (centre,) = bind(equation, list(operands), equation.params)
            inputs = operands[layer.operand].ravel().astype(jnp.float32)
            whitened = prior.layer_of(layer.slot.weights).taper.whitened_input(inputs)
            found[layer.equation] = Projection(centre, *along_and_outside(basis, whitened))
            return centre

        pairs = zip(layers, bases, strict=True)
        replaced = {layer.equation: functools.partial(product, layer, basis) for layer, basis in pairs}
        network.logits(jax.tree.leaves(prior.mean), example, None, replaced)
        return Projected(found)

    return jax.vmap(of)(x)
