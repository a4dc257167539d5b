"""Using a certified predictor: on the host a chunk at a time, or inside the caller's own compiled code."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import Batch, Features, checked_inputs, example_of, row_count
from nonvacuous.inputs.frames import in_order
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.proof.network import Network, batch_logits, check_network, check_outputs, trace
from nonvacuous.proof.posterior import Posterior, checked_posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import chunk_shape, chunks, even_share, rows_at_once
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR

# A longer list of arrays is a list of rows.
_MAX_LEAVES = 32


class Uncertified(NamedTuple):
    """How often each example got each class, as an array of shape (examples, classes).

    No certificate covers these `frequencies`, or the class that has the highest.
    """

    frequencies: Any


def predict(
    model: Model,
    posterior: Posterior,
    x: Any,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    frequencies: int | None = None,
) -> Any:
    """Predict with the stochastic network: fresh weights for each example, as the certificate assumes.

    It runs under `jax.jit` and `jax.export` too. There it takes the batch whole, and cannot refuse a row that
    is not finite: its class is −1, and its value NaN.

    Args:
        model: The model that was certified.
        posterior: From `fit`, or a loaded run's.
        x: Features, with one example to a row. A frame's columns are matched by name to those of training.
        key: Use a new one for each call, or the calls share their noise.
        risk: The one that was certified. It says what the outputs stand for.
        frequencies: Draw so many times for each example, and return how often it got each class.

    Returns:
        Each example's class number; for a regression, its value; for a custom risk, its outputs.
        With `frequencies`, an `Uncertified`.

    >>> nv.predict(model, posterior, [[1, -1, 0, 0], [-1.0, 1, 0, 0]], key=key).tolist()
    [1, 0]
    """
    if frequencies is not None:
        check_count("frequencies", frequencies, maximum=2**24)
        if not checked_risk(risk).classifies:
            raise InputError(f"frequencies= counts classes, which the risk {risk.name!r} does not have.")
    if not (isinstance(posterior, Posterior) and _holds_tracers(posterior)):
        with jax.ensure_compile_time_eval():
            checked_posterior(posterior)
    x = in_order(x, posterior.columns)
    compiled = _is_compiled(posterior, x, key)
    draw = posterior.prior.mean if compiled else posterior.probe()
    network, x = _traced(model, posterior.prior, draw, x, risk, compiled)
    sampler, noise = Sampler.of("auto", network, posterior.prior), stream(key, "predict")
    posterior = sampler.arranged(posterior)

    def answer(x: Batch, place: int) -> Any:
        if frequencies is None:
            return risk.predictions(_drawn(sampler, posterior, x, noise, place))
        return _frequencies(sampler, posterior, x, jax.random.fold_in(noise, place), frequencies)

    _, most = chunk_shape(sampler, posterior, 1, jax.default_backend())
    answers = _withheld(answer(x, 0), x) if compiled else _in_chunks(answer, x, most)
    return answers if frequencies is None else Uncertified(answers)


@functools.partial(jax.jit, static_argnums=0)
def _drawn(sampler: Sampler, posterior: Posterior, x: Batch, key: jax.Array, place: int) -> jax.Array:
    key = jax.random.fold_in(key, place)
    if not (jax.export.is_symbolic_dim(row_count(x)) and sampler.network.convolves):
        return sampler.independent(posterior, x, key, 1)[0]

    def one(row: tuple[Batch, jax.Array]) -> jax.Array:
        return sampler.independent(posterior, jax.tree.map(lambda leaf: leaf[None], row[0]), row[1], 1)[0, 0]

    # A convolution with a kernel for each example needs their number, so here they take turns.
    return jnp.asarray(jax.lax.map(one, (x, jax.random.split(key, row_count(x)))))


@functools.partial(jax.jit, static_argnums=0)
def _frequencies(sampler: Sampler, posterior: Posterior, x: Batch, key: jax.Array, draws: int) -> jax.Array:
    def add(number: int, counts: jax.Array) -> jax.Array:
        return counts + _votes(_drawn(sampler, posterior, x, key, number))

    none = jnp.zeros((row_count(x), max(2, sampler.network.outputs)), jnp.float32)
    return jnp.asarray(jax.lax.fori_loop(0, draws, add, none) / jnp.float32(draws))


def _votes(logits: jax.Array) -> jax.Array:
    return jax.nn.one_hot(ERROR.predictions(logits), max(2, logits.shape[1]), dtype=jnp.float32)


def plain_predictions(model: Model, prior: Prior, networks: Sequence[Params], x: Any, risk: Risk) -> Any:
    """One ordinary network's answers, or the hard vote of several. A tied vote goes to the lowest class."""
    compiled = _is_compiled(networks, x)
    network, x = _traced(model, prior, networks[0], x, risk, compiled)

    def answer(x: Batch, place: int) -> jax.Array:
        logits = (batch_logits(network, jax.tree.leaves(params), x) for params in networks)
        if len(networks) == 1:
            return risk.predictions(next(logits))
        return jnp.asarray(functools.reduce(jnp.add, map(_votes, logits)).argmax(axis=1), jnp.int32)

    if compiled:
        return _withheld(answer(x, 0), x)
    return _in_chunks(answer, x, rows_at_once(network, jax.default_backend()))


def _withheld(answers: jax.Array, x: Batch) -> jax.Array:
    """Put −1 or NaN for the answer to a row that is not finite, as compiled code cannot raise an error."""
    by_leaf = [jnp.isfinite(leaf).all(axis=range(1, leaf.ndim)) for leaf in jax.tree.leaves(x)]
    is_finite = jnp.expand_dims(functools.reduce(jnp.logical_and, by_leaf), range(1, answers.ndim))
    return jnp.where(is_finite, answers, jnp.nan if jnp.issubdtype(answers.dtype, jnp.floating) else -1)


def _holds_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_compiled(*arguments: Any) -> bool:
    """Whether a JAX transformation is tracing this call. Under `jit`, even a constant's sum is traced."""
    return _holds_tracers(jax.device_put(np.float32(0))) or _holds_tracers(arguments)


def _traced(
    model: Model, prior: Prior, params: Params, x: Any, risk: Risk, compiled: bool
) -> tuple[Network, Features]:
    """Trace the model on these features. Without labels, only it can tell a pytree from a list of rows."""
    # A list or tuple may hold the features of several encoders, of which the prior names one.
    check_same_encoder(prior.pretrained, model, None if isinstance(x, list | tuple) else x)

    def attempt(rows: int | None) -> tuple[Network, Features]:
        inputs = x if _holds_tracers(x) else checked_inputs(x, rows)
        network = trace(model, params, example_of(inputs), prior.frozen, exact=True)
        check_outputs(network, risk)
        if not compiled:
            check_network(model, prior, params, network, inputs)
        return network, inputs

    if not isinstance(x, list | tuple):
        return attempt(None)
    if len(x) > _MAX_LEAVES:
        return attempt(len(x))
    try:
        return attempt(None)
    except InputError:
        with contextlib.suppress(InputError):
            return attempt(len(x))
        raise


def _in_chunks(answer: Callable[[Batch, int], jax.Array], x: Features, most: int) -> Any:
    n = row_count(x)
    pieces = chunks(Examples(x, np.zeros(n, np.int8)), np.arange(n), even_share(n, most))
    return np.concatenate([answer(chunk.x, place) for place, chunk in enumerate(pieces)])[:n]
