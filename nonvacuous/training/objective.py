"""The PAC-Bayes objective: a pure function for any optax loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.inequality import DEFAULT_DELTA, MIN_EXAMPLES, Constants, Setting
from nonvacuous.bounds.relaxations import catoni
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.distributions import Distribution, Form, OwnBlock, OwnPosterior
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples, Rows, label_count
from nonvacuous.inputs.features import Batch, checked_inputs, taken
from nonvacuous.inputs.frames import ColumnNames, column_names
from nonvacuous.inputs.groups import Groups, Unit, among, checked_groups, shares, unit_count, unit_of
from nonvacuous.inputs.parameters import leaves_like
from nonvacuous.proof.dense import DenseLayer
from nonvacuous.proof.network import Network, trace_on
from nonvacuous.proof.posterior import LOG_RATIO_LIMIT, Block, Posterior, Slot, as_matrix
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.proof.sampler import layers_under
from nonvacuous.risks.reference import labels_of
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.basis import Eigenbasis, sampled_examples
from nonvacuous.training.coordinates import (
    Coordinates,
    Trainable,
    active_units,
    as_block,
    check_start,
    from_moments,
    from_whitened,
    kl_estimate,
    prior_log_variance,
    prior_offset,
    to_whitened,
    whitened_distances,
    with_silent_units,
)
from nonvacuous.training.forward import Forward, Projected, TrainingSampler
from nonvacuous.training.gradients import check_constants_are_frozen
from nonvacuous.training.method import DEFAULT_BASIS, DEFAULT_TEMPERING_STEPS, Loss, LossName, Method, Trains
from nonvacuous.training.sgd import weighted_mean
from nonvacuous.training.starts import carried_over, check_warm_start

# The running error is a plain mean at first, and then gives each batch this weight.
_FORGETTING = 0.02
# kl⁻¹ is flat at an error of 1, where training could never start. Its tangent here serves instead.
_MAX_ERROR = 0.9

Bases = tuple[jax.Array | None, ...]
"""Each block's stored directions, if it has any."""


class State(NamedTuple):
    """What the objective carries from step to step. It never reaches the optimiser.

    Attributes:
        bases: Each block's stored directions, if it has any.
        error: A running mean of the rescaled loss; or of each function of it, if the inequality has any.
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


class _Means(NamedTuple):
    """A batch's mean smooth loss and its risk, in the risk's units; and what the inequality takes of each."""

    loss: jax.Array
    error: jax.Array
    smoothed_values: jax.Array
    values: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Objective:
    """The function that `objective` makes. It is a pytree, so it can be an argument of compiled code.

    Attributes:
        prior: The prior that KL is measured from.
        n: The examples or groups that the certificate will count.
        weights: Each row's weight in the risk that is trained. Their mean is 1.
    """

    prior: Prior
    bases: Bases = field(repr=False)
    # The features from which a hidden layer's basis is measured again, when `init` is given a start.
    basis_rows: Batch | None = field(repr=False)
    weights: jax.Array = field(repr=False)
    class_weights: jax.Array | None = field(repr=False)
    # Catoni's β and the prior's ln λ, where they are fixed. As arrays, any values share the compiled code.
    beta: jax.Array | None = field(repr=False)
    log_variance: jax.Array | None = field(repr=False)
    slots: tuple[Slot, ...] = field(repr=False, metadata={"static": True})
    forward: Forward = field(repr=False, metadata={"static": True})
    method: Method = field(metadata={"static": True})
    n: int = field(metadata={"static": True})
    setting: Setting = field(repr=False, metadata={"static": True})
    risk: Risk = field(metadata={"static": True})
    unit: Unit = field(metadata={"static": True})
    columns: ColumnNames = field(default=(), repr=False, metadata={"static": True})
    # A user's own distribution. Its arrays are then the parameters' `location`, and there are no slots.
    own: Form | None = field(default=None, repr=False, metadata={"static": True})

    def __call__(
        self, params: Trainable, state: State, batch: Data, key: jax.Array
    ) -> tuple[jax.Array, tuple[State, Info]]:
        """Estimate the bound on one batch, as B(q, c) + ∂B/∂q·(loss − q) at the running error q.

        kl⁻¹ of one batch's loss would be biased, so the inequality B is linearised at q. For "sqrt" that
        changes nothing: the value is loss + √(c/2).

        Args:
            params: The parameters, from `init` or from the optimiser.
            state: The state, from `init` or from the last call.
            batch: Features and labels. With groups, `(x[rows], y[rows], objective.weights[rows])`.
            key: Gives the noise. It may be the same at every step.

        Returns:
            The value to differentiate, for the loss rescaled to [0, 1]; and
            the next state with the batch's `Info`.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> data = x, x[:, 0] > 0
        >>> model = nv.MLP(hidden=(8,))
        >>> key = jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> objective = nv.objective(model, prior, data)
        >>> params, state = objective.init()
        >>> value, (state, info) = jax.jit(objective)(params, state, data, key)
        >>> float(info.kl)
        0.0
        """
        untrained = self.method.untrained
        if untrained:
            params = params._replace(**{untrained: jax.lax.stop_gradient(getattr(params, untrained))})
        log_variance = self._log_variance(params)
        kl = self._kl(params, log_variance)
        nats = kl + self.prior.relaxed_cost(log_variance)
        means = self._batch_means(params, state, log_variance, batch, key)

        tangent_point = self._tangent_point(state.error)
        estimate = self._bound(tangent_point, nats) + jnp.sum(state.slope * (state.error - tangent_point))
        following = self._next_state(state, means.values, nats)
        value = estimate + jnp.sum(state.slope * (means.smoothed_values - state.error))
        info = Info(self.risk.in_units(estimate), means.loss, means.error, kl, jnp.mean(log_variance))
        return value, (following, info)

    def init(
        self, start: Params | Posterior | None = None, *, variance: Params | None = None
    ) -> tuple[Trainable, State]:
        """Make the parameters and the state that training starts from.

        Args:
            start: The posterior's first mean, such as an SGD solution that descends from `prior.mean`. It is
                projected onto the stored directions. It may be an NNX module. By default, the prior's mean.
                A `Posterior` of the same prior is a warm start, which keeps its variances and λ too.
            variance: The first variance: one float, or one for each weight. By default, the prior's.
                A structured prior's tapers multiply it.

        Returns:
            The parameters, for the optimiser; and the state, which never reaches it.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> data = x, x[:, 0] > 0
        >>> model = nv.MLP(hidden=(8,))
        >>> key = jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> params, state = nv.objective(model, prior, data).init(variance=0.01)
        """
        running = self._first_running_means()
        if self.own is not None:
            return self._first_own_params(self.own, start, variance), State((), *running)
        if isinstance(start, Posterior):
            check_warm_start(self.prior, start, variance, None)
            params, bases = self._resumed_from(start)
            return params, State(bases, *running)

        weights = None
        bases = self.bases
        if start is not None:
            weights = leaves_like(self.prior, start, "start")
            check_start(self.prior, weights)
            bases = self._bases_at(weights)
        if isinstance(variance, float):
            variance = jax.tree.map(lambda leaf: np.full(leaf.shape, variance), self.prior.mean)
        variances = None if variance is None else leaves_like(self.prior, variance, "variance")
        return self._first_params(weights, variances, bases), State(bases, *running)

    def refreshed(self, params: Trainable, state: State) -> tuple[Trainable, State]:
        """Measure the bases again at the current mean, and carry the posterior over into them.

        A hidden layer's inputs change as training goes on. No shape changes, so nothing is compiled anew,
        and the optimiser's state may be kept. Call it between steps, outside compiled code.

        Args:
            params: The parameters after a step.
            state: The state after that step.

        Returns:
            The parameters and the state to go on with.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> model = nv.MLP(hidden=(8,))
        >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
        >>> objective = nv.objective(model, prior, (x, x[:, 0] > 0), basis=nv.Eigenbasis(None, "kernels"))
        >>> params, state = objective.refreshed(*objective.init())
        """
        if self.own is not None:
            return params, state
        params, bases = self._resumed_from(self.posterior(params, state))
        return params, state._replace(bases=bases)

    def posterior(self, params: Trainable, state: State) -> Posterior:
        """Turn trained parameters into a posterior, with the prior's variance rounded to its grid.

        Args:
            params: The parameters after the last step.
            state: The state after the last step.

        Returns:
            The posterior, for `certify`.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> data = x, x[:, 0] > 0
        >>> model = nv.MLP(hidden=(8,))
        >>> key = jax.random.key(0)
        >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
        >>> objective = nv.objective(model, prior, data)
        >>> round(objective.posterior(*objective.init()).kl(), 6)
        0.0
        """
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(params)):
            raise DivergenceError("The parameters hold numbers that are not finite: training diverged.")
        grid = self.prior.grid
        relaxed = _prior_log_variance(self.method.coordinates, grid, params.prior_offset)
        log_variance = jax.device_put(grid.log_variance(grid.nearest(relaxed)))
        if self.own is None:
            posterior = Posterior(self.prior, log_variance, self._final_blocks(params, state, log_variance))
        else:
            posterior = self._relaxed_posterior(params, state, log_variance)
        return replace(posterior, grouped=self.unit == "group", columns=self.columns)

    def _first_running_means(self) -> tuple[Any, ...]:
        """The state's error, slope and step, before any batch."""
        if not self.method.functions:
            return tuple(jax.device_put((np.float32(0.5), np.float32(1), np.int32(0))))
        means = self.method.values(jnp.linspace(0, 1, 9, dtype=jnp.float32)).mean(axis=1)
        return means, jnp.ones_like(means), jnp.int32(0)

    def _first_own_params(self, form: Form, start: Any, variance: Any) -> Trainable:
        """The start that a user's distribution gives, or a warm start from one of its posteriors."""
        if start is None and variance is None:
            offset = jnp.zeros(self.prior.family.variances, jnp.float32)
            return Trainable(tuple(jax.tree.leaves(form.start)), (), offset)
        if not isinstance(start, OwnPosterior):
            raise InputError(
                "A distribution of your own starts from its init, or from a posterior of its own."
            )
        check_warm_start(self.prior, start, variance, form.distribution.name)
        offset = prior_offset(self.method.coordinates, self.prior.grid, start.prior_log_variance)
        return Trainable(start.block.arrays, (), jnp.asarray(offset))

    def _relaxed_posterior(self, params: Trainable, state: State, log_variance: jax.Array) -> Posterior:
        """The posterior that a step draws from. Its λ may lie between the grid's points."""
        if self.own is None:
            return Posterior(self.prior, log_variance, self._blocks(params, state, log_variance))
        block = OwnBlock(params.location, self.own.distribution.name, self.own)
        return OwnPosterior(self.prior, log_variance, (block,))

    def _log_variance(self, params: Trainable) -> jax.Array:
        """The prior's ln λ."""
        if self.log_variance is not None:
            return self.log_variance
        return prior_log_variance(self.method.coordinates, self.prior.grid, params.prior_offset)

    def _kl(self, params: Trainable, log_variance: jax.Array) -> jax.Array:
        if self.own is not None:
            return jnp.asarray(self.own.kl(params.location), jnp.float32)
        kl = jnp.float32(0)
        for location, spread, own in self._parts(params, log_variance):
            share = self.prior.family.kl_share(location)
            kl += share * kl_estimate(self.method.coordinates, self.prior.grid, location, spread, own)
        return jnp.asarray(kl)

    def _batch_means(
        self, params: Trainable, state: State, log_variance: jax.Array, batch: Data, key: jax.Array
    ) -> _Means:
        # Folding in the step keeps the noise fresh even if the caller passes one key every time.
        noise = jax.random.fold_in(stream(key, "train"), state.step)
        if self.method.coordinates == "raw":
            # In these coordinates the weights do not depend on λ. Saying so spares several passes over them.
            log_variance = jax.lax.stop_gradient(log_variance)
        risk = self.risk
        x = self._features(batch[0], labels_of(batch[1]))
        outputs = self.forward(self._relaxed_posterior(params, state, log_variance), x, noise)
        targets = risk.batch_loss_targets(x, batch[1], *outputs.logits.shape)
        weights = self._batch_weights(batch, labels_of(targets))

        losses = self.method.losses(risk, outputs, targets, state.step)
        errors = risk.clipped(jax.lax.stop_gradient(outputs.logits), targets)
        loss = weighted_mean(losses, weights)
        error = weighted_mean(errors, weights)
        if not self.method.functions:
            return _Means(loss, error, risk.rescaled(loss), risk.rescaled(error))

        def values(losses: jax.Array) -> jax.Array:
            return self.method.values(risk.rescaled(losses))

        means = jax.vmap(weighted_mean, (0, None))
        smoothed_values = risk.smoothed_values(values, losses, targets)
        return _Means(loss, error, means(smoothed_values, weights), means(values(errors), weights))

    def _tangent_point(self, running: jax.Array) -> jax.Array:
        """Where the inequality is linearised. Rows' weights can lift a function's running mean above 1."""
        return jnp.minimum(running, 1 if self.method.functions else _MAX_ERROR)

    def _next_state(self, state: State, error: jax.Array, nats: jax.Array) -> State:
        """Add a batch's error to the running mean, and take the inequality's slope there."""
        rate = jnp.maximum(1 / (state.step + 1).astype(jnp.float32), _FORGETTING)
        running = state.error + rate * (error - state.error)
        slope = jax.grad(self._bound)(self._tangent_point(running), jax.lax.stop_gradient(nats))
        return State(state.bases, running, slope, state.step + 1)

    def _bound(self, error: jax.Array, nats: jax.Array) -> jax.Array:
        if self.beta is None:
            return self.method.bound(error, nats, self.setting)
        bound = catoni(error, nats, float(self.setting.n), self.setting.delta, self.beta)
        return jnp.asarray(bound, jnp.float32)

    def _features(self, x: Any, labels: Any) -> Batch:
        """A batch's features in the form that the network takes. A user's own loop may pass any form."""
        if isinstance(x, Projected):
            return x
        leaves = jax.tree.leaves(x)
        takes_one_array = len(self.forward.sampler.network.inputs) == 1
        if takes_one_array and isinstance(x, list | tuple) and len(leaves) > 1:
            return jnp.asarray(x)
        if any(isinstance(leaf, jax.Array) for leaf in leaves):
            return x
        return taken(checked_inputs(x, label_count(labels)), slice(None))

    def _batch_weights(self, batch: Data, targets: jax.Array) -> jax.Array | None:
        if len(batch) > 2:
            weights = jnp.asarray(batch[2], jnp.float32)
            if weights.shape != targets.shape[:1]:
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
        leaves = jax.tree.leaves(self.prior.mean)
        blocks = []
        for part, basis, slot in zip(self._parts(params, log_variance), state.bases, self.slots, strict=True):
            shift, log_ratio = to_whitened(self.method.coordinates, self.prior.grid, *part)
            blocks.append(as_block(shift, log_ratio, basis, slot, leaves))
        return tuple(blocks)

    @jax.jit
    def _final_blocks(self, params: Trainable, state: State, log_variance: jax.Array) -> tuple[Block, ...]:
        """The blocks in the form that a certificate takes."""
        blocks = map(with_silent_units, self._blocks(params, state, log_variance))
        limits = (-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        return tuple(replace(block, log_ratio=jnp.clip(block.log_ratio, *limits)) for block in blocks)

    def _bases_at(self, weights: Sequence[jax.Array]) -> Bases:
        """The bases for a network with these weights. A first layer's does not depend on them."""
        eigenbasis = self.method.basis
        if eigenbasis is None or self.basis_rows is None:
            return self.bases
        network = self.forward.sampler.network
        rows = self.basis_rows
        bases = dict(zip(self.slots, self.bases, strict=True))
        for layer in eigenbasis.dense_layers(network, self.prior):
            if bases[layer.slot] is None or not layer.first:
                bases[layer.slot] = eigenbasis.of_dense_layer(network, layer, self.prior, weights, rows)
        shared = eigenbasis.shared_kernels(network, self.prior)
        measured = eigenbasis.of_shared_kernels(network, shared, self.prior, weights, rows)
        bases.update(zip(shared, measured, strict=True))
        return tuple(bases.values())

    def _resumed_from(self, posterior: Posterior) -> tuple[Trainable, Bases]:
        """The parameters nearest to a posterior, in bases measured at its mean, or else in its own."""
        prior = self.prior
        coordinates = self.method.coordinates
        has_moved = any(np.asarray(block.shift).any() for block in posterior.blocks)
        bases = self._bases_at(_mean_leaves(posterior)) if has_moved else self.bases
        if self.method.basis is not None:
            kept = _complete_bases(posterior)
            pairs = zip(self.slots, bases, strict=True)
            bases = tuple(kept.get(slot) if basis is None else basis for slot, basis in pairs)
        carried = carried_over(posterior.blocks, self.slots, bases, jax.tree.leaves(prior.mean))
        log_variance: Any = np.asarray(posterior.prior_log_variance)
        parts = []
        for slot, (shift, log_ratio) in zip(self.slots, carried, strict=True):
            own = prior.family.log_variance_of(slot.weights, log_variance)
            parts.append(from_whitened(coordinates, prior.grid, shift, log_ratio, own))
        params = self._trained_part(parts, prior_offset(coordinates, prior.grid, log_variance))
        return jax.device_put(params), bases

    def _trained_part(self, parts: Sequence[tuple[Any, Any]], offset: Any) -> Trainable:
        """Gather each block's location and spread, without the units that a taper has silenced."""
        sampled_outputs = {layer.slot for layer in self.forward.sampler.local}
        locations = []
        spreads = []
        for slot, (location, spread) in zip(self.slots, parts, strict=True):
            if slot in sampled_outputs:
                location = active_units(self.prior, slot, location)
                spread = active_units(self.prior, slot, spread)
            locations.append(location)
            spreads.append(spread)
        return Trainable(tuple(locations), tuple(spreads), offset)

    @jax.jit
    def _first_params(
        self, weights: list[jax.Array] | None, variances: list[jax.Array] | None, bases: Bases
    ) -> Trainable:
        """The parameters of the posterior that is nearest to these means and variances of the weights."""
        if weights is None:
            distances = dict(enumerate(map(jnp.zeros_like, jax.tree.leaves(self.prior.mean))))
        else:
            distances = whitened_distances(self.prior, weights)
        parts = []
        for slot, basis in zip(self.slots, bases, strict=True):
            distance = slot.gather(distances)
            variance = None if variances is None else slot.gather(variances)
            if basis is not None:
                distance = basis.T @ as_matrix(distance)
                variance = None if variance is None else basis.T**2 @ as_matrix(variance)
            parts.append(from_moments(self.method.coordinates, self.prior.grid, distance, variance))
        return self._trained_part(parts, jnp.zeros(self.prior.family.variances, jnp.float32))


def _complete_bases(posterior: Posterior) -> dict[Slot, jax.Array]:
    """The bases that span all of a layer's inputs. Any other would confine training to its few directions."""
    bases = {block.slot: block.basis for block in posterior.blocks if block.basis is not None}
    return {slot: basis for slot, basis in bases.items() if basis.shape[0] == basis.shape[1]}


@jax.jit
def _mean_leaves(posterior: Posterior) -> list[jax.Array]:
    return jax.tree.leaves(posterior.mean)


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
    distribution: Distribution | None = None,
) -> Objective:
    """Make the PAC-Bayes bound on these examples into a function that any optax loop can minimise.

    It is B(L̂, c) for the inequality B, where c = (KL + C + ln(2√n/δ))/n and C is the prior's selection cost.
    No choice here can make a certificate false.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        prior: From `Prior.at_init`, `Prior.declared` or `Prior.learn`.
        data: All the features and labels. They give n and the basis.
        risk: What will be certified. For one class's error, the balanced error is minimised.
        groups: Each row's group, if rows come in groups. Every group then weighs the same.
        loss: "smoothed" is the risk's smooth form: for the error, with the last layer's noise integrated out.
            "logistic" and "cross-entropy" are one loss, in bits, for one output or k. Or a function
            (logits, labels), in the risk's units.
        inequality: "kl" for kl⁻¹, "sqrt" for L̂ + √(c/2), "bernstein", a name from
            `nonvacuous.bounds.relaxations`, an `Inequality`, or a function (error, c).
        basis: Where the posterior is diagonal. None means in the weights' own axes.
        sampler: "weights" draws all the weights once for each batch. "local" uses local reparameterisation
            where it is exact. "moments" also integrates out the noise of a ReLU layer that feeds a single
            output, which it treats as Gaussian. "auto" does so only for a wide layer, and draws shared
            kernels, such as attention's, several times for each batch. "examples" is "local" with a draw of
            the other weights for each example, which suits a model with few of them.
        coordinates: "whitened", or the "raw" means and log standard deviations of Dziugaite and Roy (2017).
        delta: The δ in the bound's complexity term c = (KL + C + ln(2√n/δ))/n.
        constants: Whose form of c: "maurer" or "dziugaite-roy".
        tempering_steps: The smoothed loss turns from −ln p into the error over so many steps, which may be 0.
        trains: "both", or only the posterior's "mean" or its "variance". λ is always trained.
        distribution: A `Distribution` of your own, in place of the Gaussian. Its weights are always drawn,
            whatever `basis` and `sampler` say.

    Returns:
        The objective. Start from its `init`, and end with its `posterior`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> nv.objective(model, prior, data, inequality="quadratic").n
    1000
    """
    check_prior(prior)
    method = Method(loss, inequality, basis, sampler, coordinates, delta, constants, tempering_steps, trains)
    network, examples = trace_on(model, prior.mean, data, prior.frozen, risk=risk)
    numbered = checked_groups(groups, len(examples.y))
    bound_rows = prior.bound_rows(examples, numbered)
    made = objective_of(
        network, examples, prior, method, risk.sized(network.shape), numbered, bound_rows, distribution
    )
    return replace(made, columns=column_names(data))


def objective_of(
    network: Network,
    examples: Examples,
    prior: Prior,
    method: Method,
    risk: Risk,
    groups: Groups,
    bound_rows: Rows,
    distribution: Distribution | None = None,
) -> Objective:
    """The objective for a traced model and checked examples, of which the bound counts `bound_rows`."""
    method.check_risk(risk)
    check_constants_are_frozen(network, prior)
    own = None if distribution is None else Form.of(distribution, prior)
    if own and (method.coordinates, method.trains) != ("whitened", "both"):
        raise InputError("A distribution of your own takes neither coordinates= nor trains=.")
    if own or not prior.family.takes_a_basis:
        method = replace(method, basis=None)

    y = examples.y
    setting = Setting(unit_count(groups, bound_rows), method.delta, method.constants)
    setting.check()
    weights = risk.trained.row_weights(y, groups)
    class_weights = None
    if risk.trained.by_class:
        setting = _balanced(setting, y[bound_rows], among(groups, bound_rows))
        class_weights = np.zeros(max(2, network.outputs), np.float32)
        class_weights[y[y >= 0]] = weights[y >= 0]

    forward = Forward.by_weight_draws(network, prior) if own else Forward.of(method.sampler, network, prior)
    rotated = method.basis.dense_layers(network, prior) if method.basis else []
    shared = method.basis.shared_kernels(network, prior) if method.basis else []
    given_bases = {Slot(*slot): basis for slot, basis in prior.family.bases.items()}
    slots = () if own else _slots(network, prior, [*rotated, *forward.sampler.local], [*shared, *given_bases])
    made = Objective(
        prior=prior,
        bases=tuple(map(given_bases.get, slots)),
        basis_rows=sampled_examples(examples).x if rotated or shared else None,
        weights=jax.device_put(weights),
        class_weights=jax.device_put(class_weights),
        beta=None if method.beta is None else jax.device_put(np.float32(method.beta)),
        log_variance=_only_log_variance(prior),
        slots=slots,
        forward=forward,
        method=method,
        n=unit_count(groups, bound_rows[risk.counted(y[bound_rows])]),
        setting=setting,
        risk=risk.trained,
        unit=unit_of(groups),
        own=own,
    )
    made = replace(made, bases=made._bases_at(jax.tree.leaves(prior.mean)))
    # A first dense layer's basis is never measured again.
    is_final = not shared and all(layer.first for layer in rotated)
    return replace(made, basis_rows=None) if is_final else made


def _slots(
    network: Network, prior: Prior, joined: Sequence[DenseLayer], given: Sequence[Slot]
) -> tuple[Slot, ...]:
    """The posterior's blocks: each `joined` layer with its bias, the slots that are `given`, and the rest."""
    taken = {leaf for slot in given for leaf in slot.leaves}
    layers = [layer for layer in layers_under(prior, network) if layer in joined]
    dense = [layer.slot for layer in layers if taken.isdisjoint(layer.slot.leaves)]
    covered = {leaf for slot in (*dense, *given) for leaf in slot.leaves}
    return (*dense, *given, *(Slot(leaf) for leaf in prior.free if leaf not in covered))


def _only_log_variance(prior: Prior) -> jax.Array | None:
    """ln λ, if the prior's grid leaves no choice."""
    if prior.grid.size > 1:
        return None
    return jnp.asarray(np.full(prior.family.variances, prior.grid.highest, np.float32))


def _balanced(setting: Setting, labels: NDArray[np.int32], groups: Groups) -> Setting:
    """One setting that stands for k classes' bounds at δ/k. Its n gives the mean of their slacks, √(c/n)."""
    sizes = np.bincount(np.maximum(labels, 0), shares(groups, len(labels), labels))
    sizes = np.maximum(sizes[sizes > 0], MIN_EXAMPLES)
    return setting._replace(n=round(float(np.mean(sizes**-0.5) ** -2)), delta=setting.delta / len(sizes))
