"""Precomputing the features of a model's fixed first part, such as a filter bank or a frozen backbone.

Only training takes this short cut. A certificate always runs the whole model.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from nonvacuous.core.programs import bind, equations, interpret
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, Features, example_of, row_count, taken
from nonvacuous.proof.network import PRODUCTS, Network, trace
from nonvacuous.proof.prior import Prior

MAX_PRECOMPUTED_BYTES = 1 << 30
"""What would take more memory than this is computed anew for each batch."""

_FLOATS_AT_ONCE = 1 << 24


class _Cut(NamedTuple):
    """The positions of the equations that are `done` beforehand, and the values `kept` for the others.

    Those are given by their places among `_values`, which equal networks have in common.
    """

    done: Sequence[int]
    kept: tuple[int, ...]


def on_precomputed_features(network: Network, prior: Prior, examples: Examples) -> tuple[Network, Examples]:
    """The rest of the network and its inputs; or both as they are, if that would save nothing or not fit."""
    n, leaves = len(examples.y), jax.tree.leaves(prior.mean)
    if (cut := _latest_cut(network, prior.frozen, n)) is None:
        return network, examples
    compute = functools.partial(_features, network, cut.kept, leaves)
    kept = precomputed(compute, examples.x, network.rows_within(_FLOATS_AT_ONCE))
    if not all(np.isfinite(each).all() for each in kept):
        return network, examples
    done, values = {id(network.program.jaxpr.eqns[at]) for at in cut.done}, _values(network)

    def rest(params: Params, x: Batch) -> Any:
        known = {values[at]: leaf[0] for at, leaf in zip(cut.kept, jax.tree.leaves(x), strict=True)}

        def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if id(equation) in done:
                return list(map(known.get, equation.outvars))
            return bind(equation, operands, equation.params)

        return interpret(network.program, [*jax.tree.leaves(params), *map(known.get, network.inputs)], run)[0]

    x = kept[0] if len(kept) == 1 else kept
    return trace(rest, prior.mean, example_of(x), prior.frozen, exact=False), Examples(x, examples.y)


def precomputed(function: Callable[[Batch], Any], x: Features, rows_at_once: int) -> Any:
    """Apply a function of a batch to all the rows, and gather its pytree of results on the host."""
    n, whole = row_count(x), None
    size = min(n, max(1, rows_at_once))
    for start in range(0, n, size):
        # The last piece overlaps the one before it, so that all have one shape.
        rows = slice(min(start, n - size), start + size)
        piece = function(taken(x, rows))
        whole = whole or jax.tree.map(lambda each: np.empty((n, *each.shape[1:]), each.dtype), piece)
        for into, part in zip(jax.tree.leaves(whole), jax.tree.leaves(piece), strict=True):
            into[rows] = part
    return whole


def readers_of_the_example(network: Network, frozen: Collection[int]) -> set[int]:
    """The positions of the equations where the example first meets a trained leaf."""
    return _fixed_part(network, frozen)[1]


def _fixed_part(network: Network, frozen: Collection[int]) -> tuple[list[int], set[int]]:
    """The equations that depend on the example and on no trained leaf, and the others that read them."""
    jaxpr = network.program.jaxpr
    trained = {
        leaf for position, leaf in enumerate(jaxpr.invars[: network.parameters]) if position not in frozen
    }
    fixed, steps, readers = set(network.inputs), [], set()
    for position, equation in enumerate(jaxpr.eqns):
        if (operands := _operands(equation)) & trained:
            trained.update(equation.outvars)
            readers |= {position} if operands & fixed else set()
        elif operands & fixed:
            fixed.update(equation.outvars)
            steps.append(position)
    return (steps, readers) if jaxpr.outvars[0] in trained else ([], set())


def _latest_cut(network: Network, frozen: Collection[int], n: int) -> _Cut | None:
    """As much of the fixed part as leaves values that fit the budget, if that includes a product."""
    jaxpr, (done, readers) = network.program.jaxpr, _fixed_part(network, frozen)
    fixed = {*network.inputs, *(variable for at in done for variable in jaxpr.eqns[at].outvars)}
    kept = {variable for at in readers for variable in _operands(jaxpr.eqns[at]) & fixed}
    while done and not (kept and n * sum(map(_bytes, kept)) <= MAX_PRECOMPUTED_BYTES):
        last = jaxpr.eqns[done.pop()]
        kept = kept - set(last.outvars) | _operands(last) & fixed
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
    def of(example: Any) -> list[jax.Array]:
        values = jax.tree.leaves(example)

        def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            results = bind(equation, operands, equation.params)
            values.extend(results)
            return results

        interpret(network.program, [*leaves, *values], run)
        return [values[at] for at in kept]

    return jax.vmap(of)(x)
