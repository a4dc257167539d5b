"""Traced JAX programs: reading them, interpreting them, and telling whether two compute the same.

Only programs that certainly do may share compiled code or a checkpoint. A program is read equation by
equation, never from its printed form, which names a callback by its `repr` and abridges arrays. Whatever
cannot be read in full makes the program opaque: it then equals no other.
"""

import enum
import functools
import secrets
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from nonvacuous.core.devices import to_host
from nonvacuous.core.hashing import checksum, fingerprint

# A program's values do not depend on these. Its gradient does, and shows them once it is traced itself.
_DERIVATIVE_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
# These name code outside the program.
_FOREIGN_CALLS = ("ffi_call",)
# JAX's own descriptions of shapes and placement, whose `repr` leaves out nothing that could change a value.
_FULLY_PRINTED = ("AbstractMesh", "FTTuple", "JaxprEqnContext", "Mesh", "NamedSharding", "UnspecifiedValue")


def equations(program: Any) -> Iterator[JaxprEqn]:
    """All of a program's equations, those inside loops, branches and rematerialised blocks too."""
    for each in _programs(program):
        yield from each.eqns


def constants(program: Any) -> list[Any]:
    """The values that a program closes over, at every depth."""
    operands = (operand for equation in equations(program) for operand in equation.invars)
    values = [operand.val for operand in operands if isinstance(operand, Literal)]
    return values + [value for each in _programs(program) for value in getattr(each, "consts", ())]


def interpret(
    program: Any, arguments: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Run a program, with `run` giving each equation's results from its operands."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, run(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> Sequence[Any]:
    """Run one equation, with the given parameters in place of its own."""
    with equation.ctx.manager:
        result = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
    return list(result) if equation.primitive.multiple_results else [result]


def _programs(program: Any) -> Iterator[Any]:
    yield program
    for equation in program.eqns:
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _programs(inner)


class Identity(NamedTuple):
    """What a traced program computes.

    Attributes:
        digest: The hash of all that could be read. It is the same in another process with the same libraries.
        opaque: The program has a part that could not be read, such as a callback, a foreign call or a user's
            own primitive. Equal digests then prove nothing.
        outputs: The pytree that its results are put into, which a jaxpr does not say.
    """

    digest: str
    opaque: bool
    outputs: Hashable = None

    @classmethod
    def of(cls, *programs: Any) -> Self:
        """The identity of these jaxprs' values, the arrays that they close over included."""
        reader = _Reader()
        return cls(checksum(reader.read(programs)), reader.opaque)

    @classmethod
    def at(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        """The identity of a function on arguments of these shapes and types."""
        # JAX remembers a function's trace, and would miss a change in what the function reads.
        program, results = jax.make_jaxpr(lambda *each: function(*each), return_shape=True)(*arguments)
        return cls.of(program)._replace(outputs=jax.tree.structure(results))

    def cache_key(self) -> Hashable:
        """A key that only programs which certainly compute the same have in common."""
        return secrets.token_hex(32) if self.opaque else self.digest, self.outputs


@dataclass(frozen=True)
class Keyed:
    """A function that equals any other with the same `Identity.cache_key`, and shares its compiled code."""

    function: Callable[..., Any] = field(compare=False)
    key: Hashable

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)


def run_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a function as one compiled program, which it shares with any that certainly computes the same."""
    return _call(Keyed(function, Identity.at(function, *arguments).cache_key()), *arguments)


@functools.partial(jax.jit, static_argnums=0)
def _call(function: Keyed, *arguments: Any) -> Any:
    return function(*arguments)


def has_derivative_rule(equation: Any) -> bool:
    """Whether the equation comes from `jax.custom_jvp` or `jax.custom_vjp`."""
    return equation.primitive.name in _DERIVATIVE_RULES


class _Reader:
    """Turns programs into JSON, and notes whether it had to leave anything out."""

    def __init__(self) -> None:
        self.opaque = False

    def read(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, complex, str, bytes):
            return repr(value)
        if isinstance(value, np.dtype):
            return str(value)
        if isinstance(value, Primitive):
            self.opaque |= value not in _jax_primitives() or value.name in _FOREIGN_CALLS
            return value.name
        if _is_from_jax(kind) and hasattr(value, "eqns"):
            return self._program(value)
        if _is_from_jax(kind) and (kind.__name__ in _FULLY_PRINTED or isinstance(value, enum.Enum)):
            return repr(value)
        if kind in (tuple, list) or (_is_from_jax(kind) and isinstance(value, tuple)):
            return [self.read(each) for each in value]
        if _is_from_jax(value) and _is_global(value):
            return f"{value.__module__}.{value.__name__}"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        self.opaque = True
        return kind.__name__

    def _program(self, program: Any) -> Any:
        jaxpr = getattr(program, "jaxpr", program)
        numbers: dict[Any, int] = {}

        def atom(variable: Any) -> Any:
            aval = variable.aval
            kind = [repr(getattr(aval, name, None)) for name in ("shape", "dtype", "weak_type")]
            if isinstance(variable, Literal):
                return [kind, self._array(variable.val)]
            return [kind, numbers.setdefault(variable, len(numbers))]

        inputs = [list(map(atom, variables)) for variables in (jaxpr.constvars, jaxpr.invars)]
        equations = [
            [
                self.read([each.primitive, each.ctx]),
                self._parameters(each.primitive, each.params),
                list(map(atom, each.invars)),
                list(map(atom, each.outvars)),
            ]
            for each in jaxpr.eqns
        ]
        constants = list(map(self._array, getattr(program, "consts", ())))
        return checksum([inputs, constants, equations, list(map(atom, jaxpr.outvars))])

    def _parameters(self, primitive: Primitive, parameters: Mapping[str, Any]) -> Any:
        rules = _DERIVATIVE_RULES.get(primitive.name, ())
        return {name: self.read(value) for name, value in parameters.items() if name not in rules}

    def _array(self, value: Any) -> str:
        # A mutable reference, or a value that an outer `jit` is still tracing, has no contents to hash.
        if isinstance(value, jax.core.Tracer | jax.Ref) or (array := to_host([value])[0]).dtype == object:
            self.opaque = True
            return type(value).__name__
        return fingerprint([array])


def _is_from_jax(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("jax", "jaxlib")


def _is_global(function: Any) -> bool:
    """Whether its module holds it under its own name, so that the name says which function it is."""
    module = sys.modules.get(function.__module__)
    return getattr(module, getattr(function, "__name__", ""), None) is function


@functools.cache
def _jax_primitives() -> frozenset[Primitive]:
    """The primitives that JAX itself defines. A user's may have the same name as one."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return frozenset(
        value for module in modules for value in vars(module).values() if issubclass(type(value), Primitive)
    )
