"""The range of a traced model's output, for any weights and any input, by interval arithmetic.

An interval may be wider than the truth, but is never narrower. So an output that it shows to have one sign,
such as a sigmoid's, certainly has. A step that is not known here can give any number.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from scipy import special


class Range(NamedTuple):
    """An interval that holds every entry of an array, and the activation that bounded it, if one did."""

    low: float = -math.inf
    high: float = math.inf
    cause: str = ""

    @property
    def has_one_sign(self) -> bool:
        return self.low >= 0 or self.high <= 0


def output_range(program: Any) -> Range:
    """The range of a program's first result, whatever its arguments."""
    with np.errstate(all="ignore"):
        return _results(program, [Range() for _ in program.jaxpr.invars])[0]


def _results(program: Any, arguments: Sequence[Range]) -> list[Range]:
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(_of_constant, getattr(program, "consts", ()))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Range:
        return _of_constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        operands = [read(each) for each in equation.invars]
        known.update(zip(equation.outvars, _after(equation, operands), strict=True))
    return [read(each) for each in jaxpr.outvars]


def _of_constant(value: Any) -> Range:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return Range()
    dtype = jax.typeof(value).dtype
    if not any(jnp.issubdtype(dtype, each) for each in (jnp.floating, jnp.integer, jnp.bool_)):
        return Range()
    array = np.asarray(value)
    return _spanning([array.min(), array.max()]) if array.size else Range()


def _after(equation: JaxprEqn, operands: list[Range]) -> list[Range]:
    """The ranges of an equation's results."""
    name = equation.primitive.name
    params = equation.params
    if name == "jit" and params["name"] in _KNOWN:
        return [_KNOWN[params["name"]]]
    if name in _CALLS:
        results = _results(params[_CALLS[name]], operands)
        is_activation = hasattr(jax.nn, params.get("name", ""))
        return [each._replace(cause=params["name"]) for each in results] if is_activation else results
    if name == "cond":
        branches = [_results(branch, operands[1:]) for branch in params["branches"]]
        return [_hull(*each) for each in zip(*branches, strict=True)]
    if name == "scan" and params["length"] > 0:
        return _results(params["jaxpr"], [Range() for _ in operands])
    if equation.primitive.multiple_results:
        return [operands[0] if name == "split" else Range() for _ in equation.outvars]
    result = _single_result(equation, operands)
    return [result._replace(cause=_CAUSES.get(name, _first_cause(operands)))]


def _first_cause(ranges: Sequence[Range]) -> str:
    return next((each.cause for each in ranges if each.cause and each.has_one_sign), "")


def _single_result(equation: JaxprEqn, operands: list[Range]) -> Range:
    name = equation.primitive.name
    result: Any = equation.outvars[0].aval
    is_with_itself = len(equation.invars) == 2 and equation.invars[0] is equation.invars[1]
    if name == "ne" and is_with_itself:
        # This is `isnan`, by which softplus picks its branch.
        return Range(0, 0)
    if name == "eq" and _are_apart(*operands):
        # So `nan_to_num` is seen to put no negative number for a sigmoid's −inf.
        return Range(0, 0)
    if getattr(result, "dtype", None) == np.bool_:
        return Range(0, 1)
    if name == "mul" and is_with_itself:
        return _power(operands[0], 2)
    if name == "integer_pow":
        return _power(operands[0], equation.params["y"])
    if name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.integer):
        return _monotone(np.trunc, operands[0])
    if name in _MONOTONE:
        return _monotone(_MONOTONE[name], *operands)
    if name in _REARRANGING:
        return operands[0]
    return _RULES[name](*operands) if name in _RULES else Range()


def _spanning(values: Sequence[Any]) -> Range:
    numbers = [float(each) for each in values]
    return Range() if any(map(math.isnan, numbers)) else Range(min(numbers), max(numbers))


def _monotone(function: Callable[..., Any], *operands: Range) -> Range:
    """The range of a function that rises with all its operands, or falls with all."""
    at_low = function(*(each.low for each in operands))
    at_high = function(*(each.high for each in operands))
    return _spanning([at_low, at_high])


def _hull(*ranges: Range) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges), _first_cause(ranges))


def _are_apart(first: Range, second: Range) -> bool:
    """Whether a gap parts them that no rounding could close."""
    return max(first.low - second.high, second.low - first.high) == math.inf


def _selected(which: Range, *cases: Range) -> Range:
    return cases[0] if which.low == which.high == 0 else _hull(*cases)


def _difference(first: Range, second: Range) -> Range:
    return _spanning([first.low - second.high, first.high - second.low])


def _product(first: Range, second: Range) -> Range:
    # An infinite end stands for large numbers, so 0 times it is 0.
    return _spanning([a * b if a and b else 0 for a in first[:2] for b in second[:2]])


def _reciprocal(of: Range) -> Range:
    if not of.has_one_sign:
        return Range()
    at_zero = math.inf if of.low >= 0 else -math.inf
    return _spanning([1 / end if end else at_zero for end in of[:2]])


def _magnitude(of: Range) -> Range:
    return Range(max(0, of.low, -of.high), max(-of.low, of.high))


def _power(base: Range, exponent: int) -> Range:
    if exponent < 0:
        return _reciprocal(_power(base, -exponent))
    return _monotone(lambda end: np.float64(end) ** exponent, base if exponent % 2 else _magnitude(base))


def _sum(terms: Range) -> Range:
    """A sum of any number of terms keeps only their sign."""
    return _product(terms, Range(0, math.inf))


# The steps that run another program, and the parameter that holds it.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}

# Functions whose terms cancel, which intervals cannot see.
_KNOWN = {"log_softmax": Range(high=0, cause="log_softmax"), "ndtr": Range(0, 1)}

_CAUSES = {"logistic": "sigmoid"}

# Each entry of their result is an entry of their first operand.
_REARRANGING = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "name", "reduce_max"),
    *("reduce_min", "reshape", "reshard", "rev", "sharding_constraint", "slice", "squeeze"),
    *("stop_gradient", "transpose"),
}

_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: min(max(x, low), high),
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "floor": np.floor,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": special.expit,
    "max": max,
    "min": min,
    "neg": np.negative,
    "sign": np.sign,
    "tanh": np.tanh,
}

_RULES: dict[str, Callable[..., Range]] = {
    "abs": _magnitude,
    "argmax": lambda of: Range(low=0),
    "concatenate": _hull,
    "div": lambda first, second: _product(first, _reciprocal(second)),
    "dot_general": lambda first, second: _sum(_product(first, second)),
    "gather": lambda of, indices: of,
    "mul": _product,
    "pow": lambda base, exponent: Range(low=0) if base.low >= 0 else Range(),
    "reduce_prod": lambda of: Range(low=0) if of.low >= 0 else Range(),
    "reduce_sum": _sum,
    "round": lambda of: Range(np.floor(of.low), np.ceil(of.high)),
    "rsqrt": lambda of: Range(low=0),
    "select_n": _selected,
    "sqrt": lambda of: Range(low=0),
    "square": functools.partial(_power, exponent=2),
    "stack": _hull,
    "sub": _difference,
}
