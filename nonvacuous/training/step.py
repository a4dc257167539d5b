"""One step of training, traced once, and the compiled loop that repeats it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nonvacuous.core.devices import Devices
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.identity import Traced, shapes_of

Function = Callable[[Any, Any, Any, jax.Array], tuple[jax.Array, tuple[Any, Any]]]
"""What training minimises: (params, state, batch, key) → (value, (next state, a named tuple of scalars)).

It is a pytree. Its arrays are arguments of the compiled code, which therefore serves other values too.
"""


class Carry(NamedTuple):
    """What one step hands to the next. `totals` sums each of the function's scalars since the epoch began."""

    params: Any
    state: Any
    optimizer_state: Any
    totals: tuple[Any, ...]


class Step(NamedTuple):
    """The traced parts of a step. Steps that certainly compute the same are equal, and share compiled code.

    Attributes:
        gradient: (function, params, state, batch, key) → the function's results, and its gradient.
        init: params → the optimiser's first state.
        update: (function, params, state, batch, key, optimiser's state, value, gradient) → the next
            parameters and optimiser's state. It takes the function because a line search evaluates it.
    """

    gradient: Traced
    init: Traced
    update: Traced

    @classmethod
    def of(
        cls, function: Function, optimizer: Any, params: Any, state: Any, batch: Any, key: jax.Array
    ) -> Self:
        """Trace a step on the shapes of these arguments. An optimiser that cannot take it is refused."""
        rule = checked_optimiser(optimizer)
        point = (function, params, state, batch, key)
        gradient = Traced.of(_gradient, *point)
        (value, _), grads = gradient.results
        try:
            init = Traced.of(rule.init, params)
            update = Traced.of(functools.partial(_update, rule), *point, init.results, value, grads)
            if _types(update.results) != _types((params, init.results)):
                raise ValueError("it changes the shapes or types of its state or of the parameters")
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The optimiser cannot be used here: {first_line(error).rstrip('.')}. It gets one gradient "
                "for each batch, of parameters that are not in the model's own tree. In your own loop, "
                "nv.objective takes any optimiser."
            ) from error
        return cls(gradient, init, update)

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the scalars that the function reports."""
        (_, (_, info)), _ = self.gradient.results
        return tuple(info._fields)


def checked_optimiser(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Turn an optimiser, or a wrapper such as `optax.MultiSteps`, into one that takes extra arguments."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(f"optimizer must come from optax, as optax.adam(0.05) does, not {optimizer!r}.")
    if isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optax.GradientTransformation(optimizer.init, optimizer.update))


def _gradient(function: Function, params: Any, state: Any, batch: Any, key: jax.Array) -> Any:
    return jax.value_and_grad(function, has_aux=True)(params, state, batch, key)


def _update(
    optimizer: optax.GradientTransformationExtraArgs,
    function: Function,
    params: Any,
    state: Any,
    batch: Any,
    key: jax.Array,
    optimizer_state: Any,
    value: jax.Array,
    grads: Any,
) -> tuple[Any, Any]:
    def value_at(moved: Any) -> jax.Array:
        return function(moved, state, batch, key)[0]

    # Line searches and plateau schedules read the extra arguments; other optimisers ignore them.
    updates, optimizer_state = optimizer.update(
        grads, optimizer_state, params, value=value, grad=grads, value_fn=value_at
    )
    return optax.apply_updates(params, updates), optimizer_state


def _types(tree: Any) -> list[jax.ShapeDtypeStruct]:
    return jax.tree.leaves(shapes_of(tree))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_steps(
    step: Step,
    devices: Devices,
    function: list[jax.Array],
    carry: Carry,
    examples: tuple[Any, ...],
    rows: jax.Array,
    opens: jax.Array,
    count: int,
    key: jax.Array,
) -> tuple[Carry, jax.Array, jax.Array]:
    """Train on some batches, in one call of compiled code.

    Args:
        step: What to do with each batch.
        devices: Those to share each batch among.
        function: The leaves of the function that is minimised.
        carry: Where to start.
        examples: The features, the labels and any weights.
        rows: For each batch, its rows among `examples`.
        opens: For each batch, whether it is the first of an epoch.
        count: How many of the batches to use. It is not static, so a short epoch compiles nothing anew.
        key: For the function.

    Returns:
        The last carry, the totals after each step, and whether the parameters are still finite.
    """

    def advance(index: jax.Array | int, reached: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        carry, log = reached
        batch = jax.tree.map(lambda array: devices.split(array[devices.split(rows[index])]), examples)
        point = (function, carry.params, carry.state, batch, key)
        (value, (state, info)), grads = step.gradient(*point)
        params, optimizer_state = step.update(*point, carry.optimizer_state, value, grads)
        totals = jnp.where(opens[index], 0, jnp.stack(carry.totals)) + jnp.stack(info).astype(jnp.float32)
        return Carry(params, state, optimizer_state, tuple(totals)), log.at[index].set(totals)

    start = (carry, jnp.zeros((len(rows), len(carry.totals)), jnp.float32))
    end = advance(0, start) if len(rows) == 1 else jax.lax.fori_loop(0, count, advance, start)
    carry, log = devices.whole(end)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(carry.params)]).all()
    return carry, log, finite
