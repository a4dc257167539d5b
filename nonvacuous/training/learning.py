"""Learning a prior's mean from the rows that are set aside for it. No other row enters its training."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.checks.independence import check_independence
from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.identity import Traced
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.inputs.adapters import Model, as_apply, in_training, module_of
from nonvacuous.inputs.examples import Data, Rows, checked_data
from nonvacuous.inputs.features import Batch
from nonvacuous.inputs.groups import among, checked_groups
from nonvacuous.inputs.parameters import input_options
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.split import Split
from nonvacuous.risks.risk import Risk
from nonvacuous.training.batches import Batches
from nonvacuous.training.fit import cosine_adam
from nonvacuous.training.gradients import check_constants_are_frozen
from nonvacuous.training.job import Job, TrainingSet, training_weights
from nonvacuous.training.loop import minimise
from nonvacuous.training.sgd import Score, joined, scored, separated
from nonvacuous.training.step import Step
from nonvacuous.training.target_scaling import TargetScaling

Augment = Callable[[jax.Array, Batch], Batch]
"""(a key, a batch of features) → features of the same shape."""

_RATE = 3e-3
_EPOCHS = 30
_MIN_STEPS = 1500
_MAX_STEPS = 30_000
# For a bound on fewer rows than this, every nat of the grid counts.
_FEW_ROWS = 5000
_COARSE_GRID = VarianceGrid(top=-1, step=0.5, size=28, start=-7)
_FINE_GRID = VarianceGrid(top=-1, step=0.1, size=140, start=-7)


class Training(NamedTuple):
    """How a prior's network is trained. `nonvacuous.Prior.learn` describes each field."""

    optimizer: optax.GradientTransformation | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    augment: Augment | None = None
    devices: DeviceList = None

    def steps_for(self, rows: int) -> int:
        if self.epochs is None and self.steps is None:
            wanted = Batches.plan(rows, self.batch_size, epochs=_EPOCHS).steps
            return min(max(wanted, _MIN_STEPS), _MAX_STEPS)
        return Batches.plan(rows, self.batch_size, epochs=self.epochs, steps=self.steps).steps


class _State(NamedTuple):
    """The frozen leaves, among which BatchNorm updates its statistics; and the steps that are done."""

    frozen: list[jax.Array]
    step: Any


class Learner:
    """Splits the rows once, and then learns priors from those set aside, with any weight decay.

    `nonvacuous.Prior.learn` describes the arguments. The model is traced once for all the decays.

    Attributes:
        rows: The prior's rows.
        groups: Every row's group, as a number, if there are any.
        steps: How long each training is.
    """

    def __init__(
        self,
        model: Model,
        data: Data,
        *,
        key: jax.Array,
        risk: Risk,
        groups: Any,
        share: float,
        start: Prior | None,
        grid: VarianceGrid | None,
        independent: bool,
        training: Training,
    ) -> None:
        if start is None:
            data = checked_data(data)
            start = _initialised(model, data[0], key)
        _check_start(start)
        network, examples = trace_on(model, start.mean, data, start.frozen, risk=risk)
        risk = risk.alone.sized(network.shape)
        check_constants_are_frozen(network, start)
        self.groups = checked_groups(groups, len(examples.y))
        split = Split.of(examples, key, share, self.groups)
        check_independence(examples, self.groups, risk, independent)
        # Sealing refuses a bad grid now, and not after training.
        self._untrained = start.resealed(
            grid=_default_grid(start, split) if grid is None else grid, split=split
        )
        self.rows, _ = split.rows(examples, self.groups)
        self.steps = training.steps_for(len(self.rows))

        self._model = model
        self._start = start
        self._risk = risk
        self._key = stream(key, "prior")
        self._training = training
        self._data = TrainingSet(network, examples, network, examples)
        self._scaling = TargetScaling.of(network, start, risk, examples, self.rows)
        self._steps_by_batch_size: dict[int, Step] = {}

    def prior(self, decay: float, progress: Progress = silent, checkpoint: Folder | None = None) -> Prior:
        """Train on all the prior's rows, and centre the prior on the result."""
        if not (isinstance(decay, int | float) and 0 <= decay < math.inf):
            raise InputError(f"decay must be a number of at least 0, not {decay!r}.")
        params = self._train(self.rows, decay, progress, checkpoint)
        return self._scaling.folded_into(self._untrained, params)

    def held_out_loss(self, decay: float, held: NDArray[np.bool_], progress: Progress) -> float:
        """Train on the prior's rows that are not marked as `held`, and give the others' mean loss."""
        params = self._train(self.rows[~held], decay, progress, None)
        batch = replace(self._data, weights=self._weights(self.rows[held])).take(self.rows[held])

        def loss(params: Params, batch: Data) -> jax.Array:
            return _scored(self._risk, self._scaling, as_apply(self._model)(params, batch[0]), batch).loss

        return float(Traced.of(loss, params, batch).run(params, batch))

    def _train(self, rows: Rows, decay: float, progress: Progress, checkpoint: Folder | None) -> Params:
        training = self._training
        batches = Batches.plan(len(rows), training.batch_size, steps=self.steps)
        free, frozen = separated(self._start, self._start.mean)
        # These numbers are arguments of the compiled code, so that it serves other decays and other data too.
        numbers = (free, np.float32(decay / len(rows)), jax.tree.map(np.float32, self._scaling))
        job = Job(
            stage="Prior",
            function=jax.tree_util.Partial(self._loss, *numbers),
            params=free,
            state=_State(frozen, np.int32(0)),
            optimizer=cosine_adam(self.steps, _RATE) if training.optimizer is None else training.optimizer,
            data=replace(self._data, weights=self._weights(rows), rows=rows),
            batches=batches,
            key=self._key,
            devices=Devices.of(training.devices),
            prior=self._start,
            settings={
                "prior's rows": len(rows),
                "decay": decay,
                "risk": self._risk.trained.describe(),
                "groups": self.groups is not None and fingerprint([self.groups]),
            },
        )
        trained = minimise(job, progress, checkpoint, self._steps_by_batch_size.get(batches.size))
        self._steps_by_batch_size[batches.size] = trained.step
        return joined(self._start, trained.params, trained.state.frozen)

    def _loss(
        self,
        centre: list[jax.Array],
        decay_per_row: jax.Array,
        scaling: TargetScaling,
        free: list[jax.Array],
        state: _State,
        batch: Data,
        key: jax.Array,
    ) -> tuple[jax.Array, tuple[_State, Score]]:
        """A batch's mean loss in training mode, plus weight decay toward the `centre`."""
        noise = jax.random.fold_in(key, state.step)
        x = batch[0]
        if self._training.augment is not None:
            x = _augmented(self._training.augment, stream(noise, "augment"), x)
        outputs, updated = self._run_model(joined(self._start, free, state.frozen), x, noise)
        _, statistics = separated(self._start, updated)
        frozen = [jnp.asarray(new, old.dtype) for new, old in zip(statistics, state.frozen, strict=True)]
        score = _scored(self._risk, scaling, outputs, batch)
        distance = sum(jnp.sum((leaf - first) ** 2) for leaf, first in zip(free, centre, strict=True))
        return score.loss + decay_per_row * distance / 2, (_State(frozen, state.step + 1), score)

    def _run_model(self, params: Params, x: Batch, key: jax.Array) -> tuple[Any, Params]:
        """The model's outputs in training mode, and its arrays after any update of its statistics."""
        # Statistics that came with pretrained weights are kept, as is usual when fine-tuning.
        is_pretrained = self._start.origin == "declared" and bool(self._start.frozen)
        try:
            if is_pretrained:
                return as_apply(self._model)(params, x), params
            return in_training(self._model, params, x, key)
        except Exception as error:
            raise InputError(f"The model cannot be run in training mode: {first_line(error)}") from error

    def _weights(self, rows: Rows) -> NDArray[np.float32] | None:
        """For every row, its weight in training on these. It depends on no others."""
        targets = self._data.examples.y
        own = training_weights(self._risk, targets[rows], among(self.groups, rows))
        if own is None:
            return None
        weights = np.zeros(len(targets), np.float32)
        weights[rows] = own
        return weights


def _initialised(model: Model, x: Any, key: jax.Array) -> Prior:
    module = module_of(model)
    if not isinstance(module, nn.Module):
        raise InputError(
            "Only a Linen module can be initialised without help. Pass start=Prior.at_init(init, key), "
            "where init(key) makes fresh parameters, or a fresh NNX or Equinox module."
        )
    return Prior.at_init(module, key, **input_options(x))


def _check_start(start: Prior) -> None:
    check_prior(start, "start")
    if not start.family.gaussian:
        raise InputError("Learn the prior first, and then give it dropout.")
    if start.split is not None:
        raise InputError("start has already learnt from some rows, which a new split would put in the bound.")


def _default_grid(start: Prior, split: Split) -> VarianceGrid:
    if start.grid != start.family.default_grid:
        return start.grid
    return _COARSE_GRID if split.total - split.size < _FEW_ROWS else _FINE_GRID


def _scored(risk: Risk, scaling: TargetScaling, outputs: Any, batch: Data) -> Score:
    logits = jnp.asarray(outputs, jnp.float32).reshape(len(batch[1]), -1)
    return scored(risk, scaling.applied(logits), batch, scaling.scale)


def _augmented(augment: Augment, key: jax.Array, x: Batch) -> Batch:
    try:
        distorted = jax.tree.map(jnp.asarray, augment(key, x))
    except Exception as error:
        raise InputError(f"augment cannot be called as augment(key, batch): {first_line(error)}") from error
    before = jax.tree.map(jnp.shape, x)
    after = jax.tree.map(jnp.shape, distorted)
    if before != after:
        raise InputError(f"augment turns a batch of shape {before} into one of shape {after}.")
    return distorted
