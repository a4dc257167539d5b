"""What the training loop is asked to do: a function to minimise, and the examples to do it on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.core.devices import Devices
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.features import taken
from nonvacuous.inputs.groups import Groups
from nonvacuous.proof.network import Network
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk, Targets
from nonvacuous.training.batches import Batches
from nonvacuous.training.step import Function


@dataclass(frozen=True)
class TrainingSet:
    """A model and its examples, as the user gave them and as the steps read them.

    Attributes:
        whole: The user's model.
        given: The user's examples. A checkpoint is known by these two, which no device computed.
        network: The part of the model that each step runs: all, or what follows its precomputed part.
        examples: That part's inputs, and the labels.
        weights: Each row's weight in the loss, if they differ.
        rows: The only rows to train on, if not all.
    """

    whole: Network
    given: Examples
    network: Network
    examples: Examples
    weights: NDArray[np.float32] | None = None
    rows: Rows | None = None

    def take(self, rows: slice | NDArray[np.integer]) -> tuple[Any, ...]:
        """Read a batch: its features, its labels, and its weights if there are any."""
        batch = (taken(self.examples.x, rows), self.examples.y[rows])
        return batch if self.weights is None else (*batch, self.weights[rows])


def training_weights(risk: Risk, targets: Targets, groups: Groups) -> NDArray[np.float32] | None:
    """Each row's weight in training, or None if they are all 1."""
    if groups is None and not risk.trained.by_class:
        return None
    return risk.trained.row_weights(targets, groups)


class Refresh(NamedTuple):
    """A `function` from the parameters and the state to new ones, to run on the host after some `steps`."""

    function: Callable[[Any, Any], tuple[Any, Any]]
    steps: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to minimise, and how.

    Attributes:
        stage: Its name in messages, and its checkpoint's.
        function: What to minimise.
        params: The function's first parameters, which the optimiser moves.
        state: The function's first state, which it updates itself.
        optimizer: Any optax optimiser or wrapper.
        data: What to train on.
        batches: How long to train, and on how many rows at a time.
        key: A typed key, for the shuffles and the function.
        devices: Those to share each batch among.
        prior: The prior that training starts from, or is measured from.
        settings: Whatever else the result depends on, by name. A checkpoint with others is refused.
        project: Given the state, what the function may read in place of all the features, if anything.
        refresh: What to do between some of the steps, if anything.
        posterior: Turns the parameters and the state into a posterior, if they stand for one.
        by_patches: On a CPU, the function computes all of the network's convolutions as matrix products.
    """

    stage: str
    function: Function
    params: Any
    state: Any
    optimizer: optax.GradientTransformation
    data: TrainingSet
    batches: Batches
    key: jax.Array
    devices: Devices
    prior: Prior
    settings: Mapping[str, object]
    project: Callable[[Any], Any] | None = None
    refresh: Refresh | None = None
    posterior: Callable[[Any, Any], Posterior] | None = None
    by_patches: bool = False
