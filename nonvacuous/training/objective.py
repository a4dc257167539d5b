"""The PAC-Bayes objective: a pure function for any optax loop, and the choices that define it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.choice import InequalityChoice, as_inequality
from nonvacuous.bounds.inequality import DEFAULT_DELTA, MIN_EXAMPLES, Constants, Setting
from nonvacuous.bounds.relaxations import INEQUALITIES, catoni
from nonvacuous.core.errors import DivergenceError, InputError, check_choice, check_count
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.features import Batch, Features, checked_inputs, taken
from nonvacuous.inputs.frames import ColumnNames, column_names
from nonvacuous.inputs.groups import Groups, Unit, among, checked_groups, shares, unit_count, unit_of
from nonvacuous.inputs.parameters import leaves_like
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.posterior import LOG_RATIO_LIMIT, Block, Posterior, Slot
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.sampler import layers_under
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.smoothing import Outputs, cross_entropy_in_bits, on_known_classes
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.basis import Eigenbasis, spread_rows
from nonvacuous.training.coordinates import (
    Coordinates,
    Trainable,
    active_units,
    as_block,
    check_start,
    from_moments,
    kl_estimate,
    prior_log_variance,
    to_whitened,
    whitened_distances,
    with_silent_units,
)
from nonvacuous.training.forward import Forward, Projected, TrainingSampler
from nonvacuous.training.gradients import check_constants_are_frozen
from nonvacuous.training.sgd import weighted_mean

_FORGETTING = 0.02
_FIRST_TEMPER = 0.02
# kl⁻¹ is flat at an error of 1, where training could never start. Its tangent here serves instead.
_HIGHEST_ERROR = 0.9

Bases = tuple[jax.Array | None, ...]


LossName = Literal["smoothed", "logistic", "cross-entropy"]
Loss = Callable[[jax.Array, jax.Array], jax.Array]
Trains = Literal["both", "mean", "variance"]

DEFAULT_BASIS, DEFAULT_TEMPERING_STEPS = Eigenbasis(), 1000


@dataclass(frozen=True)
class Method:
    """The choices of `objective`, which describes them. None can make a certificate false."""

    loss: LossName | Loss = "smoothed"
    inequality: InequalityChoice = "kl"
    basis: Eigenbasis | None = DEFAULT_BASIS
    sampler: TrainingSampler = "auto"
    coordinates: Coordinates = "whitened"
    delta: float = DEFAULT_DELTA
    constants: Constants = "maurer"
    tempering_steps: int = DEFAULT_TEMPERING_STEPS
    trains: Trains = "both"

    def __post_init__(self) -> None:
        if not callable(self.loss):
            check_choice("loss", self.loss, get_args(LossName))
        # Any objective gives a valid posterior, so an inequality is probed only when it certifies.
        as_inequality(self.inequality, INEQUALITIES)
        if not isinstance(self.basis, Eigenbasis | None):
            raise InputError(f"basis must be an Eigenbasis or None, not {self.basis!r}.")
        check_choice("coordinates", self.coordinates, get_args(Coordinates))
        check_count("tempering_steps", self.tempering_steps, minimum=0)
        check_choice("trains", self.trains, get_args(Trains))

    @property
    def held(self) -> str | None:
        """The field of `Trainable` that is not trained, if there is one."""
        return {"mean": "spread", "variance": "location"}.get(self.trains)

    @property
    def beta(self) -> float | None:
        """Catoni's β, if the inequality is his at one that was fixed beforehand."""
        return as_inequality(self.inequality, INEQUALITIES).fixed_beta

    def bound(self, error: jax.Array, nats: jax.Array, setting: Setting) -> jax.Array:
        """The chosen inequality, where `nats` is KL plus the prior's selection cost."""
        inequality = as_inequality(self.inequality, INEQUALITIES)
        return jnp.asarray(inequality.estimate(error, nats + inequality.cost, setting), jnp.float32)


class State(NamedTuple):
    """What the objective carries from step to step. It never reaches the optimiser.

    Attributes:
        bases: Each block's stored directions, if it has any.
        error: A running mean of the risk, divided by its maximum.
        slope: The inequality's derivative in the error, there.
        step: How many batches it has seen.
    """

    bases: Bases
    error: jax.Array
    slope: jax.Array
    step: jax.Array


class Info(NamedTuple):
    """Figures from one batch. The first three are in the risk's units.

    Attributes:
        estimate: The inequality at the running error. It is not a certificate.
        loss: The batch's mean loss.
        error: Its risk; for one class's error, the balanced error.
        kl: The posterior's, in nats.
        prior_log_variance: ln λ. Of a structured prior's, the mean.
    """

    estimate: jax.Array
    loss: jax.Array
    error: jax.Array
    kl: jax.Array
    prior_log_variance: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Objective:
    """The function that `objective` makes. It is a pytree, so it can be an argument of compiled code.

    Attributes:
        n: The examples or groups that the certificate will count.
        weights: Each row's weight in the risk that is trained. Their mean is 1.
        beta, log_variance: Catoni's β and the prior's ln λ, where they are fixed. They are arrays, so that
            compiled code serves any values.
    """

    prior: Prior
    bases: Bases = field(repr=False)
    rows: Batch = field(repr=False)
    weights: jax.Array = field(repr=False)
    class_weights: jax.Array | None = field(repr=False)
    slots: tuple[Slot, ...] = field(repr=False, metadata={"static": True})
    forward: Forward = field(repr=False, metadata={"static": True})
    method: Method = field(metadata={"static": True})
    n: int = field(metadata={"static": True})
    setting: Setting = field(repr=False, metadata={"static": True})
    risk: Risk = field(metadata={"static": True})
    unit: Unit = field(metadata={"static": True})
    columns: ColumnNames = field(default=(), repr=False, metadata={"static": True})
    beta: jax.Array | None = field(default=None, repr=False)
    log_variance: jax.Array | None = field(default=None, repr=False)

    def __call__(
        self, params: Trainable, state: State, batch: Data, key: jax.Array
    ) -> tuple[jax.Array, tuple[State, Info]]:
        """Estimate the bound on one batch, as B(q, c) + ∂B/∂q·(loss − q) at the running error q.

        kl⁻¹ of one batch's loss would be biased, so the inequality B is linearised at q. For "sqrt" that
        changes nothing: the value is loss + √(c/2).

        Args:
            params, state: From `init`, or from the last step.
            batch: Features and labels. With groups, `(x[rows], y[rows], objective.weights[rows])`.
            key: Gives the noise. It may be the same at every step.

        Returns:
            The value to differentiate, which is divided by the risk's maximum; and
            the next state with the batch's `Info`.

        >>> objective = nv.objective(model, prior, data)
        >>> grads, (state, info) = jax.jit(jax.grad(objective, has_aux=True))(*objective.init(), data, key)
        """
        method = self.method
        if method.held:
            params = params._replace(**{method.held: jax.lax.stop_gradient(getattr(params, method.held))})
        log_variance = self.log_variance
        if log_variance is None:
            log_variance = prior_log_variance(method.coordinates, self.prior.grid, params.prior_offset)
        kl = jnp.float32(0)
        for part in self._parts(params, log_variance):
            kl += self.prior.family.kl_share(part[0]) * kl_estimate(
                method.coordinates, self.prior.grid, *part
            )
        nats = kl + self.prior.relaxed_cost(log_variance)

        # Folding in the step keeps the noise fresh even if the caller passes one key every time.
        noise = jax.random.fold_in(stream(key, "train"), state.step)
        # In raw coordinates the weights do not depend on λ. Saying so spares several passes over them.
        held = jax.lax.stop_gradient(log_variance) if method.coordinates == "raw" else log_variance
        posterior = Posterior(self.prior, held, self._blocks(params, state, held))
        outputs = self.forward(posterior, self._features(batch[0]), noise)
        targets, most = self.risk.batch_targets(batch[1], *outputs.logits.shape), self.risk.maximum
        weights = self._weights(batch, targets)
        loss = weighted_mean(self._losses(outputs, targets, state.step), weights) / most
        error = (
            weighted_mean(self.risk.clipped(jax.lax.stop_gradient(outputs.logits), targets), weights) / most
        )

        point = jnp.minimum(state.error, _HIGHEST_ERROR)
        estimate = self._bound(point, nats) + state.slope * (state.error - point)
        rate = jnp.maximum(1 / (state.step + 1).astype(jnp.float32), _FORGETTING)
        running = state.error + rate * (error - state.error)
        point = jnp.minimum(running, _HIGHEST_ERROR)
        slope = jax.grad(self._bound)(point, jax.lax.stop_gradient(nats))
        following = State(state.bases, running, slope, state.step + 1)
        value = estimate + state.slope * (loss - state.error)
        return value, (
            following,
            Info(most * estimate, most * loss, most * error, kl, jnp.mean(log_variance)),
        )

    def init(self, start: Params | None = None, *, variance: Params | None = None) -> tuple[Trainable, State]:
        """Make the parameters and the state that training starts from.

        Args:
            start: The posterior's first mean, such as an SGD solution that descends from `prior.mean`. It is
                projected onto the stored directions. It may be an NNX module. By default, the prior's mean.
            variance: The first variance: one float, or one for each weight. By default, the prior's.
                A structured prior's tapers multiply it.

        Returns:
            The parameters, for the optimiser; and the state, which never reaches it.

        >>> params, state = nv.objective(model, prior, data).init(variance=0.01)
        """
        weights, bases = jax.tree.leaves(self.prior.mean), self.bases
        if start is not None:
            weights = leaves_like(self.prior, start, "start")
            check_start(self.prior, weights)
            bases = self._bases_at(weights)
        if isinstance(variance, float):
            variance = jax.tree.map(lambda leaf: np.full(leaf.shape, variance), self.prior.mean)
        variances = None if variance is None else leaves_like(self.prior, variance, "variance")
        params, state = self._first(weights, variances, bases)
        return params, state

    def posterior(self, params: Trainable, state: State) -> Posterior:
        """Turn trained parameters into a posterior, with the prior's variance rounded to its grid.

        Args:
            params, state: From the last step.

        Returns:
            The posterior, for `certify`.

        >>> objective = nv.objective(model, prior, data)
        >>> round(objective.posterior(*objective.init()).kl(), 6)
        0.0
        """
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(params)):
            raise DivergenceError("The parameters hold numbers that are not finite: training diverged.")
        grid = self.prior.grid
        relaxed = _prior_log_variance(self.method.coordinates, grid, params.prior_offset)
        log_variance = jax.device_put(grid.log_variance(grid.nearest(relaxed)))
        blocks = _final_blocks(self, params, state, log_variance)
        return Posterior(self.prior, log_variance, blocks, self.unit == "group", self.columns)

    def _bound(self, error: jax.Array, nats: jax.Array) -> jax.Array:
        if self.beta is None:
            return self.method.bound(error, nats, self.setting)
        return jnp.asarray(
            catoni(error, nats, float(self.setting.n), self.setting.delta, self.beta), jnp.float32
        )

    def _projected(self, state: State, x: Features, reads: int) -> Projected | None:
        bases = {slot.weights: basis for slot, basis in zip(self.slots, state.bases, strict=True)}
        return self.forward.projected(self.prior, bases, x, reads)

    def _features(self, x: Any) -> Batch:
        if isinstance(x, Projected):
            return x
        leaves = jax.tree.leaves(x)
        if isinstance(x, list | tuple) and len(self.forward.sampler.network.inputs) == 1 < len(leaves):
            return jnp.asarray(x)
        traced = any(isinstance(leaf, jax.Array) for leaf in leaves)
        return x if traced else taken(checked_inputs(x, None), slice(None))

    def _weights(self, batch: Data, targets: jax.Array) -> jax.Array | None:
        if len(batch) > 2:
            if (weights := jnp.asarray(batch[2], jnp.float32)).shape != targets.shape[:1]:
                raise InputError(f"The batch has {len(targets)} rows, but weights of shape {weights.shape}.")
            return weights
        if self.unit == "group":
            raise InputError("With groups, a batch is (x[rows], y[rows], objective.weights[rows]).")
        return None if self.class_weights is None else self.class_weights[jnp.maximum(targets, 0)]

    def _parts(self, params: Trainable, log_variance: jax.Array) -> Iterator[tuple[jax.Array, ...]]:
        """Each block's location, spread and ln λ."""
        own = (self.prior.family.log_variance_of(slot.weights, log_variance) for slot in self.slots)
        return zip(params.location, params.spread, own, strict=True)

    def _blocks(self, params: Trainable, state: State, log_variance: jax.Array) -> tuple[Block, ...]:
        coordinates, grid, leaves = self.method.coordinates, self.prior.grid, jax.tree.leaves(self.prior.mean)
        parts = zip(self._parts(params, log_variance), state.bases, self.slots, strict=True)
        return tuple(
            as_block(*to_whitened(coordinates, grid, *part), basis, slot, leaves)
            for part, basis, slot in parts
        )

    def _losses(self, outputs: Outputs, labels: jax.Array, step: jax.Array) -> jax.Array:
        if self.method.loss == "smoothed":
            steps = self.method.tempering_steps
            temper = jnp.clip(step.astype(jnp.float32) / steps, _FIRST_TEMPER, 1) if steps else None
            return self.risk.smoothed_losses(outputs, labels, temper)
        if not callable(loss := self.method.loss):
            return self.risk.maximum * on_known_classes(
                functools.partial(cross_entropy_in_bits, outputs.logits), labels
            )
        own = functools.partial(loss, outputs.logits)
        return on_known_classes(own, labels) if self.risk.classifies else own(labels)

    def _bases_at(self, weights: Sequence[jax.Array]) -> Bases:
        """The bases for a network with these weights. A first layer's does not depend on them."""
        network, choice, bases = self.forward.sampler.network, self.method.basis, list(self.bases)
        for layer in layers_under(self.prior, network):
            if choice and choice.covers(layer, weights) and self.rows is not None:
                position = self.slots.index(layer.slot)
                if bases[position] is None or not layer.first:
                    taper = self.prior.layer_of(layer.slot.weights).taper
                    bases[position] = choice.measure(network, layer, taper, weights, self.rows)
        return tuple(bases)

    @jax.jit
    def _first(
        self, weights: list[jax.Array], variances: list[jax.Array] | None, bases: Bases
    ) -> tuple[Trainable, State]:
        pairs, distances = [], whitened_distances(self.prior, weights)
        for slot, basis in zip(self.slots, bases, strict=True):
            distance, variance = slot.gather(distances), None if variances is None else slot.gather(variances)
            if basis is not None:
                distance, variance = basis.T @ distance, None if variance is None else basis.T**2 @ variance
            pair = from_moments(self.method.coordinates, self.prior.grid, distance, variance)
            local = any(layer.slot == slot for layer in self.forward.sampler.local)
            pairs.append([active_units(self.prior, slot, each) for each in pair] if local else list(pair))
        location, spread = zip(*pairs, strict=True)
        state = State(bases, jnp.float32(0.5), jnp.float32(1), jnp.int32(0))
        return Trainable(location, spread, jnp.zeros(self.prior.family.variances, jnp.float32)), state


@jax.jit
def _final_blocks(
    objective: Objective, params: Trainable, state: State, log_variance: jax.Array
) -> tuple[Block, ...]:
    blocks = map(with_silent_units, objective._blocks(params, state, log_variance))
    limits = (-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return tuple(replace(block, log_ratio=jnp.clip(block.log_ratio, *limits)) for block in blocks)


_prior_log_variance = jax.jit(prior_log_variance, static_argnums=(0, 1))


def objective(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    risk: Risk = ERROR,
    groups: Any = None,
    loss: LossName | Loss = "smoothed",
    inequality: InequalityChoice = "kl",
    basis: Eigenbasis | None = DEFAULT_BASIS,
    sampler: TrainingSampler = "auto",
    coordinates: Coordinates = "whitened",
    delta: float = DEFAULT_DELTA,
    constants: Constants = "maurer",
    tempering_steps: int = DEFAULT_TEMPERING_STEPS,
    trains: Trains = "both",
) -> Objective:
    """Make the PAC-Bayes bound on these examples into a function that any optax loop can minimise.

    It is B(L̂, c) for the inequality B, where c = (KL + C + ln(2√n/δ))/n and C is the prior's selection cost.
    No choice here can make a certificate false.

    Args:
        model, groups: As for `certify`.
        prior: From `Prior.at_init`, `Prior.declared` or `Prior.learn`.
        data: All the features and labels. They give n and the basis.
        risk: What will be certified. For one class's error, the balanced error is minimised.
        loss: "smoothed" is the risk's smooth form: for the error, with the last layer's noise integrated out.
            "logistic" and "cross-entropy" are one loss, in bits, for one output or k. Or a function
            (logits, labels), in the risk's units.
        inequality: "kl" for kl⁻¹, "sqrt" for L̂ + √(c/2), a name from `nonvacuous.bounds.relaxations`, an
            `Inequality`, or a function (error, c).
        basis: Where the posterior is diagonal. None means in the weights' own axes.
        sampler: "auto" uses local reparameterisation where it is exact. "weights" draws once a batch.
            "moments" is "auto" without the noise of a ReLU layer that feeds a single output, and so needs
            fewer steps. It treats that output as Gaussian, which suits a wide layer.
        coordinates: "whitened", or the "raw" means and log standard deviations of Dziugaite and Roy (2017).
        delta: The δ in c.
        constants: Whose form of c: "maurer" or "dziugaite-roy".
        tempering_steps: The smoothed loss turns from −ln p into the error over so many steps, which may be 0.
        trains: "both", or only the posterior's "mean" or its "variance". λ is always trained.

    Returns:
        The objective. Start from its `init`, and end with its `posterior`.

    >>> nv.objective(model, prior, data, inequality="quadratic").n
    1000
    """
    check_prior(prior)
    method = Method(loss, inequality, basis, sampler, coordinates, delta, constants, tempering_steps, trains)
    network, examples = trace_on(model, prior.mean, data, prior.frozen, risk=risk)
    numbered = checked_groups(groups, len(examples.y))
    bound = prior.bound_rows(examples, numbered)
    made = objective_of(network, examples, prior, method, risk, numbered, bound)
    return replace(made, columns=column_names(data))


def objective_of(
    network: Network,
    examples: Examples,
    prior: Prior,
    method: Method,
    risk: Risk,
    groups: Groups,
    bound: Rows,
) -> Objective:
    """The objective for a traced model, where the `bound` is computed on those rows."""
    if not (risk.classifies or method.loss == "smoothed" or callable(method.loss)):
        raise InputError(
            f"The loss {method.loss!r} is a classifier's, and does not fit the risk {risk.name!r}."
        )
    check_constants_are_frozen(network, prior)
    method = method if prior.family.takes_a_basis else replace(method, basis=None)
    setting, y = Setting(unit_count(groups, bound), method.delta, method.constants), examples.y
    setting.check()
    weights, class_weights = risk.trained.row_weights(y, groups), None
    if risk.trained.by_class:
        setting = _balanced(setting, y[bound], among(groups, bound))
        class_weights = np.zeros(max(2, network.outputs), np.float32)
        class_weights[y[y >= 0]] = weights[y >= 0]
    forward, centre = Forward.of(method.sampler, network, prior), jax.tree.leaves(prior.mean)
    layers = layers_under(prior, network)
    rotated = [layer for layer in layers if method.basis and method.basis.covers(layer, centre)]
    dense = [layer.slot for layer in layers if layer in rotated or layer in forward.sampler.local]
    taken = {leaf for slot in dense for leaf in slot.leaves}
    slots = (*dense, *(Slot(leaf) for leaf in prior.free if leaf not in taken))
    rows, n = spread_rows(examples), unit_count(groups, bound[risk.counted(y[bound])])
    weighting = (jax.device_put(weights), jax.device_put(class_weights))
    bare = Objective(
        prior,
        (None,) * len(slots),
        rows,
        *weighting,
        slots,
        forward,
        method,
        n,
        setting,
        risk.trained,
        unit_of(groups),
        beta=None if method.beta is None else jnp.float32(method.beta),
        log_variance=_only_log_variance(prior),
    )
    kept = None if all(layer.first for layer in rotated) else rows
    return replace(bare, bases=bare._bases_at(centre), rows=kept)


def _only_log_variance(prior: Prior) -> jax.Array | None:
    """ln λ, if the prior's grid leaves no choice."""
    if prior.grid.size > 1:
        return None
    return jnp.full(prior.family.variances, prior.grid.highest, jnp.float32)


def _balanced(setting: Setting, labels: NDArray[np.int32], groups: Groups) -> Setting:
    """One setting that stands for k classes' bounds at δ/k. Its n gives the mean of their slacks, √(c/n)."""
    sizes = np.bincount(np.maximum(labels, 0), shares(groups, len(labels), labels))
    sizes = np.maximum(sizes[sizes > 0], MIN_EXAMPLES)
    return setting._replace(n=round(float(np.mean(sizes**-0.5) ** -2)), delta=setting.delta / len(sizes))
