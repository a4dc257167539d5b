"""Ordinary training of one network, which the paper calls the first stage."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.files import Folder
from nonvacuous.core.randomness import typed_key
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.batches import Batches
from nonvacuous.training.checkpoint import History
from nonvacuous.training.job import Job, TrainingSet, training_weights
from nonvacuous.training.loop import minimise
from nonvacuous.training.precompute import on_precomputed_features


class _PaperSGD(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optimiser that `help` can show in a line."""

    def __repr__(self) -> str:
        return "optax.sgd(0.01, momentum=0.9)"


PAPER_MOMENTUM = 0.9
PAPER_SGD = _PaperSGD(*optax.sgd(0.01, momentum=PAPER_MOMENTUM))
PAPER_BATCH_SIZE = 100


class Score(NamedTuple):
    """A batch's mean training loss, which for the error is the cross-entropy; and its risk."""

    loss: jax.Array
    error: jax.Array


def scored(risk: Risk, logits: jax.Array, batch: Data, target_scale: Any) -> Score:
    """Score the logits of a batch, which holds features, targets and perhaps weights."""
    targets = batch[1]
    weights = batch[2] if len(batch) > 2 else None
    losses = risk.fitting_losses(logits, targets, target_scale)
    errors = risk.clipped(logits, targets)
    return Score(weighted_mean(losses, weights), weighted_mean(errors, weights))


def weighted_mean(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    """An unbiased estimate from one batch, for weights whose mean over all the rows is 1."""
    return jnp.mean(values if weights is None else weights * values)


def separated(prior: Prior, params: Params) -> tuple[list[jax.Array], list[jax.Array]]:
    """The leaves that are free, and those that are frozen and so must never reach an optimiser."""
    leaves = jax.tree.leaves(params)
    return [leaves[position] for position in prior.free], [leaves[position] for position in prior.frozen]


def joined(prior: Prior, free: list[jax.Array], frozen: list[jax.Array]) -> Params:
    """The inverse of `separated`."""
    leaves = dict(zip([*prior.free, *prior.frozen], [*free, *frozen], strict=True))
    return jax.tree.unflatten(jax.tree.structure(prior.mean), [leaves[at] for at in sorted(leaves)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _FittingLoss:
    """The function that `train` minimises. Its parameters are the free leaves, and its state the frozen."""

    prior: Prior
    network: Network = field(metadata={"static": True})
    risk: Risk = field(metadata={"static": True})
    target_scale: float = field(metadata={"static": True})

    def __call__(
        self, free: list[jax.Array], frozen: list[jax.Array], batch: Data, key: jax.Array
    ) -> tuple[jax.Array, tuple[list[jax.Array], Score]]:
        leaves = jax.tree.leaves(joined(self.prior, free, frozen))
        logits = jax.vmap(self.network.logits, (None, 0))(leaves, batch[0])
        score = scored(self.risk, logits, batch, self.target_scale)
        return score.loss, (frozen, score)


def train(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    groups: Any = None,
    optimizer: optax.GradientTransformation = PAPER_SGD,
    epochs: int = 20,
    batch_size: int = PAPER_BATCH_SIZE,
    checkpoint: Folder | None = None,
    devices: DeviceList = None,
    progress: Progress = silent,
) -> tuple[Params, History]:
    """Train one ordinary network from `prior.mean` for `fit` to start from.

    The model runs as it is certified: without dropout, and with the prior's frozen leaves. The default
    optimiser, epochs and batch size are those of Dziugaite and Roy (2017).

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        prior: Training starts from its mean, and leaves its frozen leaves alone.
        data: Features and labels.
        key: Gives the shuffles.
        risk: What to train for. A classifier trains on the cross-entropy, and a regression on Huber's loss.
        groups: Each row's group, if rows come in groups. Every group then weighs the same.
        optimizer: Any optax optimiser or wrapper. It gets the free leaves, as a list.
        epochs: How long to train.
        batch_size: Examples in a step.
        checkpoint: A folder to keep the state in. The same call then resumes.
        devices: Those to share each batch among. By default, all of `jax.devices()`.
        progress: Called for each epoch, when it has ended. A small model's short epochs end in groups.

    Returns:
        The parameters, and each epoch's mean loss and error.

    Raises:
        DivergenceError: If the numbers stop being finite.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> weights, history = nv.train(model, prior, data, key=key)
    >>> history[-1]["error"] < 0.1
    True
    """
    check_prior(prior)
    whole, given = trace_on(model, prior.mean, data, risk=risk)
    risk = risk.alone.sized(whole.shape)
    numbered = checked_groups(groups, len(given.y))
    batches = Batches.plan(len(given.y), batch_size, epochs=epochs)
    network, examples = on_precomputed_features(whole, prior, given)
    _, target_scale = risk.standardisation(given.y)
    free, frozen = separated(prior, prior.mean)
    job = Job(
        stage="SGD",
        function=_FittingLoss(prior, network, risk, target_scale),
        params=free,
        state=frozen,
        optimizer=optimizer,
        data=TrainingSet(whole, given, network, examples, training_weights(risk, given.y, numbered)),
        batches=batches,
        key=typed_key(key),
        devices=Devices.of(devices),
        prior=prior,
        settings={"risk": risk.describe()},
    )
    trained = minimise(job, progress, checkpoint)
    return joined(prior, trained.params, trained.state), trained.history
