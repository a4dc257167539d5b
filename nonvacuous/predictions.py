"""Using a certified predictor: on the host a chunk at a time, or inside the caller's own compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.checks.outputs import check_outputs
from nonvacuous.core.chunks import chunk_shape, even_share, rows_at_once
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.programs import convolves
from nonvacuous.core.randomness import stream
from nonvacuous.core.tracing import holds_tracers
from nonvacuous.core.trees import Params, check_weights
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch, Features, checked_inputs, example_of, is_one_array, row_count
from nonvacuous.inputs.frames import ColumnNames, in_order
from nonvacuous.inputs.groups import Groups, checked_groups
from nonvacuous.inputs.parameters import plain
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.network import Network, batch_logits, check_network, trace, trace_on
from nonvacuous.proof.posterior import Posterior, checked_posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import chunks, plain_count
from nonvacuous.risks.differences import Excess
from nonvacuous.risks.reference import Reference, chunked_rows
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR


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
            A list of arrays of one shape and type is a list of rows; a tuple of arrays is a pytree.
        key: Use a new one for each call, or the calls share their noise.
        risk: The one that was certified. It says what the outputs stand for.
        frequencies: Draw so many times for each example, and return how often it got each class.

    Returns:
        Each example's class number; for a regression, its value; for the log-loss, the smoothed
        probabilities; for a custom risk, its outputs.
        With `frequencies`, an `Uncertified`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, (x, x[:, 0] > x[:, 1]), key=key, steps=300)
    >>> nv.predict(model, posterior, [[1, -1, 0, 0], [-1.0, 1, 0, 0]], key=key).tolist()
    [1, 0]
    """
    if frequencies is not None:
        check_count("frequencies", frequencies, maximum=2**24)
        if not checked_risk(risk).classifies:
            raise InputError(f"frequencies= counts classes, which the risk {risk.name!r} does not have.")
    if not (isinstance(posterior, Posterior) and holds_tracers(posterior)):
        with jax.ensure_compile_time_eval():
            checked_posterior(posterior)
    x = in_order(x, posterior.columns)
    is_compiled = _is_compiled(posterior, x, key)
    weights = posterior.prior.mean if is_compiled else posterior.probe()
    network, x = _network_and_features(model, posterior.prior, weights, x, risk, is_compiled)
    risk = risk.sized(network.shape)
    sampler = Sampler.of("auto", network, posterior.prior)
    arranged = sampler.arranged(posterior)
    noise_key = stream(key, "predict")

    def answer(batch: Batch, chunk_index: int) -> Any:
        if frequencies is None:
            return risk.answers(_sampled_logits(sampler, arranged, batch, noise_key, chunk_index), batch)
        chunk_key = jax.random.fold_in(noise_key, chunk_index)
        return _frequencies(sampler, arranged, batch, chunk_key, frequencies)

    if is_compiled:
        answers = _only_for_finite_rows(answer(x, 0), x)
    else:
        _, max_rows = chunk_shape(sampler, arranged, 1, jax.default_backend())
        answers = _in_chunks(answer, x, max_rows)
    return answers if frequencies is None else Uncertified(answers)


def plain_predictions(model: Model, prior: Prior, networks: Sequence[Params], x: Any, risk: Risk) -> Any:
    """One ordinary network's answers, or the hard vote of several. A tied vote goes to the lowest class."""
    is_compiled = _is_compiled(networks, x)
    network, x = _network_and_features(model, prior, networks[0], x, risk, is_compiled)

    def answer(batch: Batch, chunk_index: int) -> jax.Array:
        logits = (batch_logits(network, jax.tree.leaves(params), batch) for params in networks)
        if len(networks) == 1:
            return risk.sized(network.shape).answers(next(logits), batch)
        votes = functools.reduce(jnp.add, map(_one_hot_answers, logits))
        return jnp.asarray(votes.argmax(axis=1), jnp.int32)

    if is_compiled:
        return _only_for_finite_rows(answer(x, 0), x)
    return _in_chunks(answer, x, rows_at_once(network, jax.default_backend()))


def _is_compiled(*arguments: Any) -> bool:
    """Whether a JAX transformation is tracing this call. Under `jit`, even a new constant is a tracer."""
    return holds_tracers(jax.device_put(np.float32(0))) or holds_tracers(arguments)


def _network_and_features(
    model: Model, prior: Prior, params: Params, x: Any, risk: Risk, is_compiled: bool
) -> tuple[Network, Features]:
    """Check the features and trace the model on them. Compiled code skips the checks that need values."""
    # A list or tuple may hold the features of several encoders, of which the prior names one.
    check_same_encoder(prior.pretrained, model, None if isinstance(x, list | tuple) else x)
    features = _stacked_rows(x) if holds_tracers(x) else checked_inputs(x)
    try:
        network = trace(model, params, example_of(features), prior.frozen, exact=True)
    except InputError as error:
        if not isinstance(x, list | tuple):
            raise
        reading = "one array, with an item for each row" if is_one_array(x, None) else "a pytree of inputs"
        raise InputError(
            f"{str(error).rstrip('.')}. The {type(x).__name__} was read as {reading}. "
            "Give rows as one array, and several inputs as a tuple of arrays."
        ) from error
    check_outputs(network, risk)
    if not is_compiled:
        check_network(model, prior, params, network, features)
    return network, features


def _stacked_rows(x: Any) -> Batch:
    """Traced features, with each list of rows as one array."""
    return jax.tree.map(jnp.asarray, x, is_leaf=lambda node: is_one_array(node, None))


@functools.partial(jax.jit, static_argnums=0)
def _sampled_logits(
    sampler: Sampler, posterior: Posterior, x: Batch, key: jax.Array, index: int
) -> jax.Array:
    """Each example's logits under weights of its own, from the key's stream number `index`."""
    key = jax.random.fold_in(key, index)
    if not (jax.export.is_symbolic_dim(row_count(x)) and convolves(sampler.network.program)):
        return sampler.independent(posterior, x, key, 1)[0]

    def one_example(example_and_key: tuple[Any, jax.Array]) -> jax.Array:
        example, own_key = example_and_key
        batch = jax.tree.map(lambda leaf: leaf[None], example)
        return sampler.independent(posterior, batch, own_key, 1)[0, 0]

    # A convolution with a kernel for each example needs their number, which `jax.export` leaves open.
    return jnp.asarray(jax.lax.map(one_example, (x, jax.random.split(key, row_count(x)))))


@functools.partial(jax.jit, static_argnums=0)
def _frequencies(sampler: Sampler, posterior: Posterior, x: Batch, key: jax.Array, draws: int) -> jax.Array:
    def add_draw(index: int, counts: jax.Array) -> jax.Array:
        return counts + _one_hot_answers(_sampled_logits(sampler, posterior, x, key, index))

    zeros = jnp.zeros((row_count(x), max(2, sampler.network.outputs)), jnp.float32)
    return jnp.asarray(jax.lax.fori_loop(0, draws, add_draw, zeros) / jnp.float32(draws))


def _one_hot_answers(logits: jax.Array) -> jax.Array:
    return jax.nn.one_hot(ERROR.predictions(logits), max(2, logits.shape[1]), dtype=jnp.float32)


def _only_for_finite_rows(answers: jax.Array, x: Batch) -> jax.Array:
    """Put −1 or NaN for the answer to a row that is not finite, as compiled code cannot raise an error."""
    by_leaf = [jnp.isfinite(leaf).all(axis=range(1, leaf.ndim)) for leaf in jax.tree.leaves(x)]
    is_finite = jnp.expand_dims(functools.reduce(jnp.logical_and, by_leaf), range(1, answers.ndim))
    no_answer = jnp.nan if jnp.issubdtype(answers.dtype, jnp.floating) else -1
    return jnp.where(is_finite, answers, no_answer)


def _in_chunks(answer: Callable[[Batch, int], jax.Array], x: Features, max_rows: int) -> Any:
    n = row_count(x)
    unlabelled = Examples(x, np.zeros(n, np.int8))
    pieces = chunks(unlabelled, np.arange(n), even_share(n, max_rows))
    answers = [answer(chunk.x, index) for index, chunk in enumerate(pieces)]
    # The last chunk is padded to the others' size.
    return np.concatenate(answers)[:n]


def stochastic_network(model: Model, posterior: Posterior) -> Reference:
    """Make a posterior's stochastic network the reference of `risks.excess`.

    Each example gets its own draw of the weights. The draws follow from the posterior's hash and the row's
    number, so `verify` can repeat them.

    Args:
        model: The posterior's model.
        posterior: It must not have seen the examples that the excess is bounded on.

    Returns:
        What to pass as `over=`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> first, _ = nv.fit(model, prior, data, key=key, steps=300, share=0.25)
    >>> prior = nv.next_prior(first)
    >>> second, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> gain = nv.risks.excess(nv.risks.error(), over=nv.stochastic_network(model, first))
    >>> nv.certify(model, prior, second, data, key=key, risk=gain).n
    750
    """
    return _StochasticReference(model, checked_posterior(posterior))


@dataclass(frozen=True, eq=False)
class _StochasticReference(Reference):
    model: Model
    posterior: Posterior

    @property
    def name(self) -> str:
        return "the earlier stochastic network"

    def check_fits(self, examples: Examples, groups: Groups, rows: Rows, columns: ColumnNames) -> None:
        posterior = self.posterior
        if posterior.columns and columns and posterior.columns != columns:
            raise InputError(
                "The reference was trained on other columns than the model, or on another order of them."
            )
        split = posterior.seen or posterior.prior.split
        if split is None or not split.is_of(examples, groups):
            return
        if posterior.seen is None or np.isin(split.rows(examples, groups)[0], rows).any():
            raise InputError(
                "The reference was trained on some of the bound's rows. Train it with fit(…, share=…), and "
                "measure the model from next_prior of it, which leaves those rows out."
            )

    def scores(self, excess: Excess, examples: Examples) -> Any:
        posterior = self.posterior
        network, _ = _network_and_features(
            self.model, posterior.prior, posterior.probe(), examples.x, excess.risk, is_compiled=False
        )
        if network.shape != excess.shape:
            raise InputError(f"The reference has outputs of shape {network.shape}, not {excess.shape}.")
        sampler = Sampler.of("auto", network, posterior.prior)
        arranged = sampler.arranged(posterior)
        _, max_rows = chunk_shape(sampler, arranged, 1, jax.default_backend())
        words = np.frombuffer(bytes.fromhex(posterior.fingerprint()), "<u4")[:2]
        key = jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
        numbers = np.arange(len(examples.y), dtype=np.uint32)
        scores = []
        for rows in chunked_rows(examples, excess.shape, max_rows):
            x, labels = examples.take(rows)
            logits = _logits_by_row_number(sampler, arranged, x, key, numbers[rows])
            if not jnp.isfinite(logits).all():
                raise InputError("The reference's outputs are not all finite.")
            scores.append(np.asarray(excess.reference_scores(logits, jnp.asarray(labels))))
        return np.concatenate(scores)


@functools.partial(jax.jit, static_argnums=0)
def _logits_by_row_number(
    sampler: Sampler, posterior: Posterior, x: Batch, key: jax.Array, numbers: jax.Array
) -> jax.Array:
    """Each example's logits under weights of its own, which do not depend on how the rows are chunked."""

    def one_example(example: Any, number: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda leaf: leaf[None], example)
        return sampler.independent(posterior, batch, jax.random.fold_in(key, number), 1)[0, 0]

    return jax.vmap(one_example)(x, numbers)


def error_rate(model: Model, params: Params, data: Data, *, risk: Risk = ERROR, groups: Any = None) -> float:
    """Measure one ordinary network's error, or another risk. This is not a certificate.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        params: Its parameters, or a module or a `TrainState` that holds them.
        data: The features and labels.
        risk: What to measure, from `nonvacuous.risks`.
        groups: Each row's group. Each group then weighs the same.

    Returns:
        Its mean loss. For the error, a tie for the top logit, or a logit that is not finite, is wrong.

    >>> import numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> nv.error_rate(lambda weights, x: x @ weights, np.array([1.0, -1, 0, 0]), (x, x[:, 0] > x[:, 1]))
    0.0
    """
    check_weights("params", params)
    params = plain(params)
    network, examples = trace_on(model, params, data, exact=True, risk=risk)
    rows = np.arange(len(examples.y))
    sample = Sample(
        examples, rows, risk.sized(network.shape), checked_groups(groups, len(rows))
    ).with_reference()
    return plain_count(network, params, sample).rate if sample.n else float("nan")
