"""The user's model as a program from its weights and one example to a vector of logits.

A certificate is about that program. So the model is traced anew for each call, in full float32, and is
refused if it gives other logits when it runs as its user runs it, on a batch.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

from nonvacuous.checks.outputs import check_logits, check_outputs, model_errors_explained
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.identity import Identity, shapes_of
from nonvacuous.core.programs import bind, constants, equations, has_derivative_rule, intermediates, interpret
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model, as_apply, draws_its_own_noise, holds_weights, module_of
from nonvacuous.inputs.examples import Data, Examples, checked_data
from nonvacuous.inputs.features import Batch, Features, example_of, row_count, taken
from nonvacuous.inputs.parameters import changed_frozen, checked_variables, plain
from nonvacuous.proof.dense import DenseLayer, Graph, dense_layers
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk, Shape
from nonvacuous.risks.zero_one import ERROR

Visitor = Callable[[DenseLayer, jax.Array], jax.Array | None]
"""(a layer, its input) → what to add to its outputs, if anything."""

PRODUCTS = ("dot_general", "conv_general_dilated")
RESHAPES = ("reshape", "squeeze", "slice", "broadcast_in_dim")
_HIGHEST = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)
# The size of the batch on which a model is compared with its trace.
_TEST_ROWS = 7
_MAX_TEST_LOGITS = 1 << 24


@dataclass(frozen=True)
class Network:
    """A traced model. Two that certainly compute the same are equal, and share their compiled code.

    Attributes:
        program: The jaxpr, with its `jit` calls opened up so that each dense layer can be seen.
        nested: The same, with those calls as they were.
        identity: What it computes.
        layers: The dense layers that can be sampled exactly.
        parameters: How many of the program's arguments are leaves of the parameters. They come first.
        cache_key: What decides whether two networks are equal.
    """

    program: Any = field(compare=False)
    nested: Any = field(compare=False)
    identity: Identity = field(compare=False)
    layers: tuple[DenseLayer, ...]
    parameters: int
    cache_key: Hashable

    def logits(
        self,
        leaves: Sequence[jax.Array],
        example: Any,
        visit: Visitor | None = None,
        replaced: Mapping[int, Callable[..., jax.Array]] | None = None,
    ) -> jax.Array:
        """Run the network on one example.

        Args:
            leaves: Its parameters.
            example: The features, without a batch axis.
            visit: Called with each dense layer and its input. What it returns is added to the outputs.
            replaced: Functions of the operands, to run in place of the equations at these positions.
        """
        steps = self.program.jaxpr.eqns
        replacements = {id(steps[position]): each for position, each in (replaced or {}).items()}
        layers = {id(steps[layer.equation]): layer for layer in self.layers}

        def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if id(equation) in replacements:
                results: Sequence[Any] = [replacements[id(equation)](*operands)]
            else:
                results = bind(equation, operands, equation.params)
            if visit is None or id(equation) not in layers:
                return results
            layer = layers[id(equation)]
            added = visit(layer, jnp.ravel(operands[layer.operand]).astype(jnp.float32))
            return results if added is None else [results[0] + added.reshape(results[0].shape)]

        given = jax.tree.leaves(example)
        if len(given) != len(self.inputs):
            raise InputError(
                f"An example has {len(given)} arrays, but the model was traced on {len(self.inputs)}."
            )
        inputs = [jnp.asarray(leaf, each.aval.dtype) for leaf, each in zip(given, self.inputs, strict=True)]
        (logits,) = interpret(self.program, [*leaves, *inputs], run)
        return jnp.asarray(logits, jnp.float32).reshape(-1)

    @property
    def inputs(self) -> list[Any]:
        """The program's arguments after its `parameters`, which are the leaves of one example."""
        return list(self.program.jaxpr.invars[self.parameters :])

    @property
    def features(self) -> int:
        return sum(each.aval.size for each in self.inputs)

    @property
    def outputs(self) -> int:
        return int(self.program.jaxpr.outvars[0].aval.size)

    @property
    def shape(self) -> Shape:
        """That of one example's outputs. `logits` gives them as a vector."""
        return tuple(self.program.jaxpr.outvars[0].aval.shape[1:]) or (1,)

    @property
    def holds_arrays(self) -> bool:
        """Whether it closes over arrays of floats, which may be weights that no posterior covers."""
        types = [jax.typeof(value) for value in constants(self.program)]
        return any(each.size > 1 and jnp.issubdtype(each.dtype, jnp.floating) for each in types)

    def fixed_part(self, free: Collection[int]) -> Any:
        """The equations that depend on no `free` leaf, and so are computed once for all the trials."""
        jaxpr = self.program.jaxpr
        drawn = Graph(jaxpr, free).random
        return jaxpr.replace(eqns=[equation for equation in jaxpr.eqns if drawn.isdisjoint(equation.outvars)])


@functools.partial(jax.jit, static_argnums=0)
def batch_logits(network: Network, leaves: Sequence[jax.Array], x: Batch) -> jax.Array:
    """The logits of a batch, computed one example at a time."""
    return jax.vmap(network.logits, (None, 0))(leaves, x)


# Tracing


def trace_checked(
    model: Model, prior: Prior, params: Params, data: Data, risk: Risk = ERROR
) -> tuple[Network, Examples]:
    """Trace the model for a certificate: in full precision, and with `check_network`."""
    network, examples = trace_on(model, params, data, prior.frozen, exact=True, risk=risk)
    check_network(model, prior, params, network, examples.x)
    return network, examples


def trace_on(
    model: Model,
    params: Params,
    data: Data,
    frozen: Collection[int] = (),
    *,
    exact: bool = False,
    risk: Risk = ERROR,
) -> tuple[Network, Examples]:
    """Trace the model on one of these examples, and check their labels against it and the risk."""
    data = checked_data(data)
    x, _ = data
    network = trace(model, params, example_of(x), frozen, exact=exact)
    check_outputs(network, risk)
    return network, Examples(x, risk.sized(network.shape).targets(data, row_count(x), network.outputs))


def trace(model: Model, params: Params, example: Any, frozen: Collection[int], *, exact: bool) -> Network:
    """Trace the model on an example of these shapes and types.

    `exact` asks for full float32 products, where accelerators default to fewer bits. Such a network is for
    evaluation, and is never differentiated.
    """
    leaves, structure = jax.tree.flatten((params, example))
    shapes = shapes_of(leaves)
    apply = as_apply(model)

    def forward(*arguments: jax.Array) -> jax.Array:
        params, example = jax.tree.unflatten(structure, arguments)
        return apply(params, jax.tree.map(lambda leaf: leaf[None], example))

    with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
        with model_errors_explained(example):
            nested, logits = jax.make_jaxpr(forward, return_shape=True)(*shapes)
        check_logits(logits)
        program = jax.make_jaxpr(lambda *each: run_inlined(nested, each, exact=exact))(*shapes)

    parameters = len(jax.tree.leaves(params))
    free = [position for position in range(parameters) if position not in frozen]
    if exact:
        _check_precision(program)
    identity = Identity.of(program) if exact else _identity_with_gradient(program, free)
    layers = dense_layers(program.jaxpr, free)
    return Network(program, nested, identity, layers, parameters, identity.cache_key())


def run_inlined(program: Any, arguments: Sequence[Any], *, exact: bool) -> list[Any]:
    """Run a program with its nested `jit` calls opened up and, if `exact`, every product in full float32."""

    def run(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        params = equation.params
        if equation.primitive.name == "jit":
            return interpret(params["jaxpr"], operands, run)
        # A layer that names its own precision escapes JAX's default.
        if exact and equation.primitive.name in PRODUCTS and isinstance(params["precision"], tuple | None):
            params = {**params, "precision": _HIGHEST}
        return bind(equation, operands, params)

    return interpret(program, arguments, run)


def _identity_with_gradient(program: Any, free: Sequence[int]) -> Identity:
    """A program's identity for training. It covers the gradient, as custom derivatives may differ."""
    if not any(has_derivative_rule(equation) for equation in equations(program)):
        return Identity.of(program)
    shapes = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in program.jaxpr.invars]

    def total(*arguments: jax.Array) -> jax.Array:
        return jnp.sum(run_inlined(program, arguments, exact=False)[0], dtype=jnp.float32)

    try:
        return Identity.of(program, jax.make_jaxpr(jax.grad(total, free))(*shapes))
    except Exception:
        # Training reports the cause, if it needs this gradient at all.
        return Identity.of(program)._replace(opaque=True)


# Refusing a model that its trace does not stand for


def check_network(model: Model, prior: Prior, params: Params, network: Network, features: Features) -> None:
    """Check at `params` that the model draws no noise of its own, and that batching changes no logit.

    For a posterior, pass one draw: a mean of zeros could hide a difference.
    """
    model = module_of(model)
    count = min(max(2, _MAX_TEST_LOGITS // network.outputs), _TEST_ROWS)
    x = taken(features, np.linspace(0, row_count(features) - 1, count).astype(int))
    if draws_its_own_noise(model, params, jax.device_put(x)):
        raise InputError(
            "The model draws random numbers of its own when it predicts, and one draw would be certified for "
            "all. Switch that off, with an argument such as train= or an attribute named deterministic."
        )
    _check_frozen(model, prior)

    leaves = jax.tree.leaves(params)
    mapped = np.asarray(batch_logits(network, leaves, x))
    others = [_as_a_batch(model, params, x, mapped.shape)]
    if network.identity.opaque:
        # Under `vmap`, a callback or a custom batching rule may be handed all the rows at once.
        rows = [jax.tree.map(operator.itemgetter(row), x) for row in range(count)]
        others.append(np.stack([network.logits(leaves, row) for row in rows]))

    # Each output has a scale of its own, or one class masked by −1e9 would excuse all the others.
    scale = np.median(np.abs(np.where(np.isfinite(mapped), mapped, 0)), axis=0)
    dtypes = [getattr(result, "dtype", None) for result in intermediates(network.program)]
    tolerance = 0.1 if any(dtype in (jnp.bfloat16, jnp.float16) for dtype in dtypes) else 1e-3
    if not np.allclose(others, mapped, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
        raise InputError(
            f"The model gives an example other logits in a batch of {count} than alone, as batch "
            "statistics or randomness of its own do. Each prediction must depend on the weights and one "
            "example alone."
        )


def _as_a_batch(model: Model, params: Params, x: Batch, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """The model's logits on a whole batch, with full float32 products as in the network.

    A layer that sets its own precision would otherwise round to TF32 or bfloat16 on an accelerator, and that
    would pass for dependence on the batch.
    """
    try:
        with jax.default_matmul_precision("highest"):
            program = jax.make_jaxpr(as_apply(model))(params, x)
            (logits,) = run_inlined(program, jax.device_put(jax.tree.leaves((params, x))), exact=True)
        return np.asarray(logits, np.float32).reshape(shape)
    except Exception as error:
        cause = first_line(error)
        raise InputError(f"The model cannot be applied to a batch of {shape[0]}: {cause}") from error


def _check_frozen(model: Model, prior: Prior) -> None:
    """Refuse a module whose frozen parameters are not the prior's, which are those certified."""
    if not (holds_weights(model) and prior.origin == "declared"):
        return
    _, state = checked_variables(model, ())
    changed = changed_frozen(prior, jax.tree.leaves(plain(model)), set(prior.frozen) - state)
    if changed:
        raise InputError(
            f"The module differs from the prior in {changed}, which is frozen and so outside KL. "
            "Pass the module that the prior was made from."
        )


def _check_precision(program: Any) -> None:
    for equation in equations(program):
        if equation.primitive.name in PRODUCTS and equation.params["precision"] != _HIGHEST:
            raise InputError(
                f"A layer insists on the precision {equation.params['precision']}, but a certificate needs "
                "full float32 products. Leave its precision unset."
            )
