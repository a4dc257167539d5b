"""Telling whether two traced programs compute the same, so that they may share compiled code or a checkpoint.

JAX's own cache knows a function by its address. It would miss a change in something that a user's model
reads, and would compile an equal model or optimiser again. So a user's code is traced on every call, and
known by a hash of its jaxpr. The jaxpr is read equation by equation, since its printed form abridges arrays
and names a callback by its `repr`. A part that cannot be read makes a program opaque: equal to no other.
"""

import enum
import functools
import importlib
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxpr_as_fun, primitives

from nonvacuous.core.devices import to_host
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.core.programs import DERIVATIVE_RULES, equations

# JAX's own descriptions of shapes and placement, whose `repr` leaves out nothing that could change a value.
_FULLY_PRINTED = ("AbstractMesh", "FTTuple", "JaxprEqnContext", "Mesh", "NamedSharding", "UnspecifiedValue")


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
        description = reader.read(programs)
        return cls(checksum(description), reader.opaque)

    @staticmethod
    def at(function: Callable[..., Any], *arguments: Any) -> "Identity":
        """The identity of a function on arguments of these shapes and types."""
        return Traced.of(function, *arguments).identity

    def cache_key(self) -> Hashable:
        """A key that only certainly equal programs share. An opaque program gets a random one."""
        digest = secrets.token_hex(32) if self.opaque else self.digest
        return digest, self.outputs


@dataclass(frozen=True)
class Keyed:
    """A function that is compared by its `key`, so `jit` reuses compiled code for any with an equal key."""

    function: Callable[..., Any] = field(compare=False)
    key: Hashable

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@dataclass(frozen=True)
class Traced(Keyed):
    """A function that has been traced once. Calling it runs that trace, and none of the function's Python.

    It takes any pytrees whose leaves have the shapes and types that it was traced on.

    Attributes:
        identity: What it computes.
        results: The shapes and types of what it returns.
    """

    identity: Identity = field(compare=False)
    results: Any = field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> Self:
        """Trace a function on the shapes and types of these arguments."""
        # JAX remembers each function's trace, so it is given a new one. Inside `jit`, the whole function is
        # one equation, which is quick to replay.
        anew = jax.jit(lambda *each: function(*each))
        program, results = jax.make_jaxpr(anew, return_shape=True)(*shapes_of(arguments))
        structure = jax.tree.structure(results)
        identity = Identity.of(program)._replace(outputs=structure)

        def replay(*given: Any) -> Any:
            return jax.tree.unflatten(structure, jaxpr_as_fun(program)(*jax.tree.leaves(given)))

        return cls(replay, identity.cache_key(), identity, results)

    def run(self, *arguments: Any) -> Any:
        """Run it as one compiled program, which it shares with any that certainly computes the same."""
        return _call(self, jax.tree.leaves(arguments))


@functools.partial(jax.jit, static_argnums=0)
def _call(function: Traced, leaves: list[Any]) -> Any:
    return function(*leaves)


def shapes_of(tree: Any) -> Any:
    """Each leaf's shape and type, without its device, so that a trace is the same wherever it is made."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)), tree)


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
        if kind in (tuple, list) or (isinstance(value, tuple) and _is_from_jax(kind)):
            return [self.read(each) for each in value]
        if isinstance(value, Primitive):
            self.opaque |= value not in _known_primitives()
            return value.name
        if _is_from_jax(kind) and hasattr(value, "eqns"):
            return self._program(value)
        if _is_from_jax(kind) and (kind.__name__ in _FULLY_PRINTED or isinstance(value, enum.Enum)):
            return repr(value)
        if _is_from_jax(value) and _is_global(value):
            return f"{value.__module__}.{value.__name__}"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        self.opaque = True
        return kind.__name__

    def _program(self, program: Any) -> str:
        jaxpr = getattr(program, "jaxpr", program)
        # Variables are numbered in the order in which they first appear.
        numbers: dict[Any, int] = {}

        def atom(variable: Any) -> Any:
            aval = variable.aval
            kind = _type(*(getattr(aval, name, None) for name in ("shape", "dtype", "weak_type")))
            if isinstance(variable, Literal):
                return [kind, self._array(variable.val)]
            return [kind, numbers.setdefault(variable, len(numbers))]

        def atoms(variables: Any) -> list[Any]:
            return [atom(variable) for variable in variables]

        inputs = [atoms(jaxpr.constvars), atoms(jaxpr.invars)]
        steps = [[*self._operation(each), atoms(each.invars), atoms(each.outvars)] for each in jaxpr.eqns]
        constants = [self._array(value) for value in getattr(program, "consts", ())]
        return checksum([inputs, constants, steps, atoms(jaxpr.outvars)])

    def _operation(self, equation: JaxprEqn) -> tuple[Any, Any]:
        # A program's values do not depend on its derivative rules. Its gradient, once traced, shows them.
        rules = DERIVATIVE_RULES.get(equation.primitive.name, ())
        parameters = {name: self.read(value) for name, value in equation.params.items() if name not in rules}
        return self.read([equation.primitive, equation.ctx]), parameters

    def _array(self, value: Any) -> str:
        # A mutable reference, or a value that an outer `jit` is still tracing, has no contents to hash.
        if not isinstance(value, jax.core.Tracer | jax.Ref):
            (array,) = to_host([value])
            if array.dtype != object:
                return fingerprint([array])
        self.opaque = True
        return type(value).__name__


@functools.lru_cache(maxsize=4096)
def _type(shape: Any, dtype: Any, weak_type: Any) -> tuple[str, str, str]:
    """Cached, since printing a NumPy type would take most of a reading's time."""
    return repr(shape), repr(dtype), repr(weak_type)


def _is_from_jax(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("jax", "jaxlib")


def _is_global(function: Any) -> bool:
    """Whether its module holds it under its own name, so that the name says which function it is."""
    module = importlib.import_module(function.__module__)
    return getattr(module, getattr(function, "__name__", ""), None) is function


@functools.cache
def _known_primitives() -> frozenset[Primitive]:
    """JAX's own primitives, without those that call other code. A user's may have the same name as one."""

    # JAX does not export a few primitives, for keys and platforms. Tracing this function finds them.
    def use_the_unexported(bits: jax.Array) -> Any:
        key = jax.random.clone(jax.random.wrap_key_data(bits, impl="threefry2x32"))
        return jax.lax.platform_dependent(jax.random.key_data(key), cpu=jnp.asarray, default=jnp.asarray)

    exported = [value for module in (primitives, jax.lax, jax.lax.linalg) for value in vars(module).values()]
    program = jax.make_jaxpr(use_the_unexported)(np.zeros(2, np.uint32))
    unexported = [equation.primitive for equation in equations(program)]
    return frozenset(value for value in exported + unexported if isinstance(value, Primitive))
