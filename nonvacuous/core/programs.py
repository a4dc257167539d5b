"""Walking and interpreting traced JAX programs (jaxprs)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

DERIVATIVE_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
"""For each primitive that carries a custom derivative, the parameters that hold the rule."""


def equations(program: Any) -> Iterator[JaxprEqn]:
    """All of a program's equations, those inside loops, branches and rematerialised blocks too."""
    for each in _programs(program):
        yield from each.eqns


def constants(program: Any) -> list[Any]:
    """The values that a program closes over, at every depth."""
    operands = (operand for equation in equations(program) for operand in equation.invars)
    literals = [operand.val for operand in operands if isinstance(operand, Literal)]
    arrays = [value for each in _programs(program) for value in getattr(each, "consts", ())]
    return literals + arrays


def intermediates(program: Any) -> list[Any]:
    """The shape and type of every value that a program computes."""
    return [variable.aval for equation in equations(program) for variable in equation.outvars]


def activations(program: Any) -> int:
    """How many numbers a program computes."""
    return sum(math.prod(getattr(value, "shape", ())) for value in intermediates(program))


def convolves(program: Any) -> bool:
    return any(each.primitive.name == "conv_general_dilated" for each in equations(program))


def has_derivative_rule(equation: JaxprEqn) -> bool:
    """Whether the equation comes from `jax.custom_jvp` or `jax.custom_vjp`."""
    return equation.primitive.name in DERIVATIVE_RULES


def interpret(
    program: Any, arguments: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Run a program, with `run` giving each equation's results from its operands."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for equation in jaxpr.eqns:
        results = run(equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> Sequence[Any]:
    """Run one equation, with the given parameters in place of its own."""
    with equation.ctx.manager:
        result = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
    return list(result) if equation.primitive.multiple_results else [result]


def _programs(program: Any) -> Iterator[Any]:
    """A program, and all those nested in it."""
    yield program
    for equation in program.eqns:
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _programs(inner)
