"""Ordinary training of one network, which the paper calls the first stage."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.files import Folder
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.groups import Groups, checked_groups
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.risks.risk import Risk, Targets
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.features import on_precomputed_features
from nonvacuous.training.loop import Batches, History, Job, minimise

PAPER_SGD = optax.sgd(0.01, momentum=0.9)


class Score(NamedTuple):
    loss: jax.Array
    error: jax.Array


def scored(risk: Risk, logits: jax.Array, batch: Data, scale: float = 1.0) -> Score:
    """A batch's mean training loss, which for the error is the cross-entropy; and its risk."""
    _, targets, *weights = batch
    losses = risk.fitting_losses(logits, targets, scale), risk.clipped(logits, targets)
    return Score(*(weighted_mean(each, *weights) for each in losses))


def weighted_mean(values: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """An unbiased estimate from one batch, for weights whose mean over all the rows is 1."""
    return jnp.mean(values if weights is None else weights * values)


def training_weights(risk: Risk, targets: Targets, groups: Groups) -> NDArray[np.float32] | None:
    """Each row's weight in training, or None if they are all 1."""
    return None if groups is None and not risk.trained.by_class else risk.trained.row_weights(targets, groups)


def separated(prior: Prior, leaves: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
    """The leaves that are free, and those that are frozen and so must never reach an optimiser."""
    return [leaves[place] for place in prior.free], [leaves[place] for place in prior.frozen]


def joined(prior: Prior, free: list[jax.Array], frozen: list[jax.Array]) -> Params:
    """The inverse of `separated`, as a tree."""
    leaves = dict(zip([*prior.free, *prior.frozen], [*free, *frozen], strict=True))
    return jax.tree.unflatten(jax.tree.structure(prior.mean), [leaves[place] for place in sorted(leaves)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _FittingLoss:
    prior: Prior
    network: Network = field(metadata={"static": True})
    risk: Risk = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})

    def __call__(
        self, free: list[jax.Array], frozen: list[jax.Array], batch: Data, key: jax.Array
    ) -> tuple[jax.Array, tuple[list[jax.Array], Score]]:
        leaves = jax.tree.leaves(joined(self.prior, free, frozen))
        info = scored(
            self.risk, jax.vmap(self.network.logits, (None, 0))(leaves, batch[0]), batch, self.scale
        )
        return info.loss, (frozen, info)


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
    batch_size: int = 100,
    checkpoint: Folder | None = None,
    devices: DeviceList = None,
    progress: Progress = silent,
) -> tuple[Params, History]:
    """Train one ordinary network from `prior.mean` for `fit` to start from.

    A classifier trains on the cross-entropy, and a regression on Huber's loss.
    The model runs as it is certified: without dropout, and with the prior's frozen leaves.

    Args:
        model, prior, data, key, risk, groups, checkpoint, devices, progress: As for `fit`.
        optimizer, epochs, batch_size: By default those of Dziugaite and Roy (2017), whose optimiser is SGD at
            the rate 0.01 with momentum 0.9.

    Returns:
        The parameters, and each epoch's mean loss and error.

    Raises:
        DivergenceError: If the numbers stop being finite.

    >>> weights, history = nv.train(model, prior, data, key=key)
    >>> history[-1]["error"] < 0.1
    True
    """
    check_prior(prior)
    whole, given = trace_on(model, prior.mean, data, risk=risk)
    network, examples = on_precomputed_features(whole, prior, given)
    batches = Batches.plan(len(examples.y), batch_size, epochs, None)
    loss, pool = _FittingLoss(prior, network, risk, risk.standardisation(examples.y)[1]), Devices.of(devices)
    weights = training_weights(risk, examples.y, checked_groups(groups, len(examples.y)))
    job = Job("SGD", loss, Score, optimizer, examples, batches, key, pool, prior, {"risk": risk.describe()})
    job = job._replace(
        convolves=network.convolves, weights=weights, given=None if network is whole else (whole, given)
    )
    free, frozen = separated(prior, jax.tree.leaves(prior.mean))
    free, frozen, history = minimise(job, free, frozen, progress, checkpoint)
    return joined(prior, free, frozen), history
