"""Learning a prior's mean from the rows that are set aside for it. Nothing here reads any other row."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.checks.independence import check_independence
from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.errors import InputError, check_choice, first_line
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.identity import Identity, Keyed, run_compiled
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.families.family import Family
from nonvacuous.families.grid import WIDEST_LOG_VARIANCE, VarianceGrid
from nonvacuous.families.scaled import WIDEST_LOG_SCALE, Scaled
from nonvacuous.inputs.adapters import Model, as_apply, in_training
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch
from nonvacuous.inputs.groups import Groups, among, checked_groups
from nonvacuous.progress import Progress, Update, silent
from nonvacuous.proof.network import Network, batch_logits, trace_on
from nonvacuous.proof.posterior import Slot
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.split import Split
from nonvacuous.risks.risk import Risk
from nonvacuous.training.fit import cosine_adam
from nonvacuous.training.gradients import check_constants_are_frozen
from nonvacuous.training.loop import Batches, Job, minimise
from nonvacuous.training.sgd import Score, joined, scored, separated, training_weights
from nonvacuous.training.tuning import DECAYS, choose_decay

Augment = Callable[[jax.Array, Batch], Batch]
"""(a key, a batch of features) → features of the same shape."""

_RATE, _EPOCHS, _MIN_STEPS, _MAX_STEPS = 3e-3, 30, 1500, 30_000
# Below this many rows, every nat of the grid counts.
_FEW_ROWS = 5000
_PROBED_ROWS = 256
_LOG_SCALES = (0.01 - WIDEST_LOG_SCALE, WIDEST_LOG_SCALE - 0.01)
_COARSE, _FINE = (VarianceGrid(top=-1, step=14 / size, size=size, start=-7) for size in (28, 140))


def learn(
    model: Model,
    data: Data,
    key: jax.Array,
    risk: Risk,
    groups: Any,
    share: float,
    start: Prior,
    grid: VarianceGrid | None,
    independent: bool,
    **training: Any,
) -> Prior:
    """Split the rows, and train `start` on the prior's. `nonvacuous.Prior.learn` has the arguments."""
    if training.keys() & {"candidates", "frozen"}:
        raise InputError("Give candidates= and frozen= to Prior.at_init, and pass that prior as start=.")
    for name in training:
        check_choice("argument", name, _train.__kwdefaults__ or ())
    check_prior(start, "start")
    if not start.family.gaussian:
        raise InputError("Learn the prior first, and then give it dropout.")
    if start.split is not None:
        raise InputError("start has already learnt from some rows, which a new split would put in the bound.")
    network, examples = trace_on(model, start.mean, data, start.frozen, risk=risk)
    check_constants_are_frozen(network, start)
    split = Split.of(examples, key, share, numbered := checked_groups(groups, len(examples.y)))
    check_independence(examples, numbered, risk, independent)
    if grid is None and start.grid != start.family.default_grid:
        grid = start.grid
    elif grid is None:
        grid = _COARSE if split.total - split.size < _FEW_ROWS else _FINE
    # A bad grid is refused now, and not after training.
    untrained, rows = start.resealed(grid=grid, split=split), split.rows(examples, numbered)[0]
    scaling = _scaling(network, start, risk, examples, rows)
    task = _Task(model, network.convolves, start, examples, risk, numbered, scaling)
    return scaling.folded_into(untrained, _train(task, rows, stream(key, "prior"), **training))


class _Scaling(NamedTuple):
    """A target's centre and scale. Training applies them to the outputs; the `last` layer absorbs them."""

    centre: Any
    scale: Any
    last: Slot | None

    def applied(self, outputs: jax.Array) -> jax.Array:
        return outputs if self.last is None else self.centre + self.scale * outputs

    def folded_into(self, prior: Prior, trained: Params) -> Prior:
        """Centre the prior on the trained weights. The last layer's noise grows with them, where it can."""
        if self.last is None:
            return prior.resealed(mean=trained)
        leaves, structure = jax.tree.flatten(trained)
        kernel, bias = self.last.leaves
        leaves[kernel], leaves[bias] = self.scale * leaves[kernel], self.applied(leaves[bias])
        factor, family = math.exp(np.clip(math.log(self.scale), *_LOG_SCALES)), prior.family
        if type(family) is Family:
            factors = {at: factor if at in (kernel, bias) else 1 for at in prior.free}
            family = Scaled(
                {at: jnp.full(leaves[at].shape, each, jnp.float32) for at, each in factors.items()}
            )
        # What the factor cannot take of a tiny scale lowers the variances.
        grid, lower = prior.grid, 2 * math.log(min(1, self.scale / (factor if type(family) is Scaled else 1)))
        lower = round(max(lower, -WIDEST_LOG_VARIANCE - grid.lowest + 1), 1) if lower < -1 else 0
        grid = replace(grid, top=grid.top + min(lower, 0), start=grid.start + min(lower, 0))
        return prior.resealed(mean=jax.tree.unflatten(structure, leaves), family=family, grid=grid)


def _scaling(network: Network, start: Prior, risk: Risk, examples: Examples, rows: Rows) -> _Scaling:
    centre, scale = risk.standardisation(examples.y[rows])
    last = next((layer.slot for layer in network.layers if layer.last and layer.slot.bias is not None), None)
    if last is None or (centre, scale) == (0, 1):
        return _Scaling(centre, scale, None)
    x, y = examples.take(rows[:: -(-len(rows) // _PROBED_ROWS)])
    outputs = np.asarray(batch_logits(network, jax.tree.leaves(start.mean), x))[:, 0]
    # A network that already predicts the target, in its units, is left in them.
    pretrained = np.abs(outputs - y).mean() < 0.8 * np.abs(centre - y).mean()
    return _Scaling(centre, scale, None if pretrained else last)


class _Task(NamedTuple):
    model: Model
    convolves: bool
    start: Prior
    examples: Examples
    risk: Risk
    groups: Groups
    scaling: _Scaling

    def weights(self, rows: Rows) -> NDArray[np.float32] | None:
        """For every row, its weight in training on these. It depends on no others."""
        if (own := training_weights(self.risk, self.examples.y[rows], among(self.groups, rows))) is None:
            return None
        weights = np.zeros(len(self.examples.y), np.float32)
        weights[rows] = own
        return weights

    def scored(self, outputs: Any, batch: Data) -> Score:
        outputs = jnp.asarray(outputs, jnp.float32).reshape(len(batch[1]), -1)
        return scored(self.risk, self.scaling.applied(outputs), batch, self.scaling.scale)

    def loss_on(self, params: Params, batch: Data) -> jax.Array:
        return self.scored(as_apply(self.model)(params, batch[0]), batch).loss


def _train(
    task: _Task,
    rows: Rows,
    key: jax.Array,
    *,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    decay: float | None = None,
    augment: Augment | None = None,
    checkpoint: Folder | None = None,
    devices: DeviceList = None,
    progress: Progress = silent,
) -> Params:
    if decay is not None and not (isinstance(decay, int | float) and 0 <= decay < np.inf):
        raise InputError(f"decay must be a number of at least 0, not {decay!r}.")
    if epochs is None and steps is None:
        steps = min(max(Batches.plan(len(rows), batch_size, _EPOCHS, None).steps, _MIN_STEPS), _MAX_STEPS)
    steps = Batches.plan(len(rows), batch_size, epochs, steps).steps
    start, examples = task.start, task.examples
    loss, (free, frozen) = _loss(task, augment), separated(start, jax.tree.leaves(start.mean))

    # As constants, these statistics of the data would be compiled in, and the code would serve no other data.
    statistics_of_target = np.array([task.scaling.centre, task.scaling.scale], np.float32)

    def trained(rows: Rows, decay: float, progress: Progress, folder: Folder | None) -> Params:
        batches, pull = Batches.plan(len(rows), batch_size, None, steps), np.float32(decay / len(rows))
        rule = cosine_adam(steps, _RATE) if optimizer is None else optimizer
        settings = {"prior's rows": len(rows), "decay": decay, "risk": task.risk.trained.describe()}
        settings["groups"] = task.groups is not None and fingerprint([task.groups])
        job = Job(
            "Prior", None, Score, rule, examples, batches, key, Devices.of(devices), start, settings, rows
        )
        job, state = job._replace(convolves=task.convolves, weights=task.weights(rows)), (frozen, np.int32(0))
        fixed = (free, pull, statistics_of_target)
        identity = Identity.at(loss, *fixed, free, state, job.take(rows[: batches.size]), key)
        function = jax.tree_util.Partial(Keyed(loss, identity.cache_key()), *fixed)
        params, (statistics, _), _ = minimise(job._replace(function=function), free, state, progress, folder)
        return joined(start, params, statistics)

    def held_out_loss(decay: float, kept: Rows, held: Rows) -> float:
        def report(update: Update) -> None:
            done = DECAYS.index(decay) * steps + update.done
            progress(Update("Choosing the decay", done, len(DECAYS) * steps, {}))

        params = trained(kept, decay, report, None)
        (x, labels), weights = examples.take(held), task.weights(held)
        return float(
            run_compiled(task.loss_on, params, (x, labels, None if weights is None else weights[held]))
        )

    if decay is None:
        decay = choose_decay(rows, task.groups, held_out_loss) if steps else DECAYS[0]
    return trained(rows, decay, progress, checkpoint)


def _loss(task: _Task, augment: Augment | None) -> Callable[..., Any]:
    model, start = task.model, task.start
    # Statistics that came with pretrained weights are kept, as is usual when fine-tuning.
    pretrained = start.origin == "declared" and bool(start.frozen)

    def loss(
        centre: list[jax.Array],
        pull: jax.Array,
        statistics_of_target: jax.Array,
        free: list[jax.Array],
        state: Any,
        batch: Data,
        key: jax.Array,
    ) -> tuple[jax.Array, tuple[Any, Score]]:
        x, (frozen, step) = batch[0], state
        params, noise = joined(start, free, frozen), jax.random.fold_in(key, step)
        x = x if augment is None else _augmented(augment, stream(noise, "augment"), x)
        try:
            logits, updated = (
                (as_apply(model)(params, x), params) if pretrained else in_training(model, params, x, noise)
            )
        except Exception as error:
            raise InputError(f"The model cannot be run in training mode: {first_line(error)}") from error
        after = separated(start, jax.tree.leaves(updated))[1]
        frozen = [jnp.asarray(new, old.dtype) for new, old in zip(after, frozen, strict=True)]
        scaling = _Scaling(statistics_of_target[0], statistics_of_target[1], task.scaling.last)
        info = task._replace(scaling=scaling).scored(logits, batch)
        distance = sum(jnp.sum((leaf - first) ** 2) for leaf, first in zip(free, centre, strict=True))
        return info.loss + pull * distance / 2, ((frozen, step + 1), info)

    return loss


def _augmented(augment: Augment, key: jax.Array, x: Batch) -> Batch:
    try:
        distorted = jax.tree.map(jnp.asarray, augment(key, x))
    except Exception as error:
        raise InputError(f"augment cannot be called as augment(key, batch): {first_line(error)}") from error
    if (before := jax.tree.map(jnp.shape, x)) != (after := jax.tree.map(jnp.shape, distorted)):
        raise InputError(f"augment turns a batch of shape {before} into one of shape {after}.")
    return distorted
