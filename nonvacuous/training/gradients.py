"""Finding the arrays that a traced model holds constant, by reading them only under `stop_gradient`."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.trees import branches
from nonvacuous.proof.network import Network
from nonvacuous.proof.prior import Prior


def check_constants_are_frozen(network: Network, prior: Prior) -> None:
    """Refuse a prior that would add noise to an array which training could never move."""
    jaxpr = network.program.jaxpr
    _, is_read = dce_jaxpr(jaxpr, [True])
    has_gradient = _reached_by_gradient(jaxpr, [True])
    constants = [leaf for leaf in prior.free if is_read[leaf] and not has_gradient[leaf]]
    if constants:
        names = branches(prior.mean, constants)
        raise InputError(
            f"The model reads {abridged(names, 4)} only under stop_gradient, but the prior would add noise "
            f"to it. Give frozen={names} to Prior.at_init or Prior.declared; for Prior.learn, pass that "
            "prior as start=."
        )


def _reached_by_gradient(program: Any, results: Sequence[bool]) -> list[bool]:
    """Which arguments lead to the chosen results by a path that has no `stop_gradient`."""
    jaxpr = getattr(program, "jaxpr", program)
    reached = _chosen(jaxpr.outvars, results)
    for equation in reversed(jaxpr.eqns):
        wanted = [each in reached for each in equation.outvars]
        if any(wanted):
            reached |= _chosen(equation.invars, _operands_reached(equation, wanted))
    return [each in reached for each in jaxpr.invars]


def _operands_reached(equation: JaxprEqn, results: list[bool]) -> list[bool]:
    name = equation.primitive.name
    params = equation.params
    if name in ("jit", "remat2"):
        return _reached_by_gradient(params["jaxpr"], results)
    if name == "scan":
        # Any result of one turn may feed the next.
        return _reached_by_gradient(params["jaxpr"], [True] * len(results))
    if name == "cond":
        by_branch = [_reached_by_gradient(branch, results) for branch in params["branches"]]
        return [True, *map(any, zip(*by_branch, strict=True))]
    # A custom derivative rule may give a gradient to any operand, whatever its function does.
    return [name != "stop_gradient"] * len(equation.invars)


def _chosen(variables: Sequence[Any], flags: Sequence[bool]) -> set[Var]:
    return {each for each, flag in zip(variables, flags, strict=True) if flag and isinstance(each, Var)}
