"""Minimising the PAC-Bayes objective."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Constants
from nonvacuous.core.devices import DeviceList, Devices
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.randomness import normals, stream, typed_key
from nonvacuous.core.trees import Params
from nonvacuous.distributions import Distribution
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples
from nonvacuous.inputs.frames import column_names
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.inputs.parameters import plain
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior, check_prior
from nonvacuous.risks.reference import Paired
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.training.basis import Eigenbasis
from nonvacuous.training.batches import Batches
from nonvacuous.training.checkpoint import History
from nonvacuous.training.coordinates import Coordinates, Trainable
from nonvacuous.training.forward import Projected, TrainingSampler, convolutions_by_patches
from nonvacuous.training.job import Job, Refresh, TrainingSet, training_weights
from nonvacuous.training.loop import minimise
from nonvacuous.training.method import DEFAULT_BASIS, DEFAULT_TEMPERING_STEPS, Loss, LossName, Method, Trains
from nonvacuous.training.objective import Objective, State, objective_of
from nonvacuous.training.precompute import on_precomputed_features, projections
from nonvacuous.training.sequence import Share
from nonvacuous.training.starts import quiet_start
from nonvacuous.training.step import checked_optimiser

_EPOCHS = 40
_MIN_STEPS = 2000
_MAX_WARM_UP = 200
# A network with more kernels than this is too deep to learn under the prior's own noise.
_MAX_SHALLOW_KERNELS = 4
# The parts of training after which every kernel's basis is measured again.
_REFRESHES = (0.1, 0.3)


def fit(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    key: jax.Array,
    risk: Risk = ERROR,
    groups: Any = None,
    start: Params | Posterior | None = None,
    variance: Params | None = None,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 250,
    checkpoint: Folder | None = None,
    devices: DeviceList = None,
    progress: Progress = silent,
    loss: LossName | Loss = "smoothed",
    inequality: InequalityChoice = "kl",
    basis: Eigenbasis | None = DEFAULT_BASIS,
    sampler: TrainingSampler = "auto",
    coordinates: Coordinates = "whitened",
    delta: float = DEFAULT_DELTA,
    constants: Constants = "maurer",
    tempering_steps: int | None = None,
    trains: Trains = "both",
    distribution: Distribution | None = None,
    share: float | None = None,
) -> tuple[Posterior, History]:
    """Train a posterior by minimising the PAC-Bayes bound, which `objective` defines.

    No choice here can make a certificate false.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
        prior: From `Prior.at_init`, `Prior.declared` or `Prior.learn`.
        data: Features and labels. For a learnt prior, all that it was split from.
        key: Gives the shuffles and the noise. The key given to `certify` may be the same.
        risk: What will be certified. For one class's error, the balanced error is minimised.
        groups: Each row's group, if rows come in groups. Every group then weighs the same.
        start: The posterior's first mean: weights that descend from `prior.mean`, or a module or a
            `TrainState` that holds them. A `Posterior` of the same prior is a warm start, which keeps its
            variances and λ too. By default the prior's mean; or under a structured prior at an
            initialisation, if the start is not quiet, random weights near it.
        variance: The first variance: one float, or one for each weight. By default the prior's. But an
            untrained network may learn nothing under so much noise, so it gets a quiet start, with far less:
            always if it has over four kernels, and with fewer if it has a hidden layer, the default optimiser
            and at least 2,000 steps.
        optimizer: Any optax optimiser or wrapper. By default `cosine_adam` over all the steps, and after a
            quiet start the same with `rate=0.2` and `b2=0.99`.
        epochs: How long to train. By default 40 epochs, but at least 2,000 steps.
        steps: How long to train, in place of `epochs`.
        batch_size: Examples in a step.
        checkpoint: A folder to keep the state in. The same call then resumes.
        devices: Those to share each batch among. By default, all of `jax.devices()`.
        progress: Called for each epoch, when it has ended. A small model's short epochs end in groups.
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
            By default 1,000, but at most a third of the steps.
        trains: "both", or only the posterior's "mean" or its "variance". λ is always trained.
        distribution: A `Distribution` of your own, in place of the Gaussian. Its weights are always drawn,
            whatever `basis` and `sampler` say.
        share: Train on only this random part of the rows, or of the groups, which includes any that the prior
            has seen. The posterior remembers them, so `next_prior` can make it a prior for the others.

    Returns:
        The posterior, and each epoch's estimates. They are not certificates; `certify` makes one.

    Raises:
        DivergenceError: If the numbers stop being finite.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, history = nv.fit(model, prior, data, key=key, steps=300)
    >>> history[-1]["estimate"] < history[0]["estimate"]
    True
    """
    check_prior(prior)
    check_same_encoder(prior.pretrained, model, data)
    key = typed_key(key)
    whole, given = trace_on(model, prior.mean, data, prior.frozen, risk=risk)
    risk = risk.sized(whole.shape)
    part = Share.of(prior, given, checked_groups(groups, len(given.y)), share, key)
    part.check_start(start, variance)
    given = part.examples
    batches = _batches(len(given.y), batch_size, epochs, steps)
    if tempering_steps is None:
        tempering_steps = min(DEFAULT_TEMPERING_STEPS, batches.steps // 3)
    method = Method(loss, inequality, basis, sampler, coordinates, delta, constants, tempering_steps, trains)

    network, examples = on_precomputed_features(whole, prior, given)
    objective = objective_of(
        network, examples, prior, method, risk, part.groups, part.bound_rows, distribution
    )
    # The bound counts the rows beyond the share too.
    setting = objective.setting._replace(n=round(objective.setting.n * part.bound_factor))
    objective = replace(objective, setting=setting)
    targets = risk.loss_targets(given)
    weights = training_weights(risk, given.y, part.groups)

    # A TrainState's other collections saw the bound's rows, so the prior's are kept.
    start = plain(start.params if isinstance(start, TrainState) else start)
    variance = plain(variance)
    # An untrained mean may drown in the prior's noise, and then the gradient is all noise too.
    has_no_start = start is None and variance is None and distribution is None
    may_drown = has_no_start and _is_untrained_and_free(prior, method)
    is_long_default = optimizer is None and batches.steps >= _MIN_STEPS
    starts_quietly = may_drown and _gains_by_a_quiet_start(prior, is_long_default)
    params, state = objective.init(quiet_start(prior) if starts_quietly else start, variance=variance)
    if may_drown and not starts_quietly and prior.family.tapered:
        params = _off_the_saddle(params, stream(key, "start"))

    if optimizer is None:
        optimizer = quick_adam(batches.steps) if starts_quietly else cosine_adam(batches.steps)
    if method.untrained:
        optimizer = _never_updating(method.untrained, optimizer)

    def posterior_of(params: Trainable, state: State) -> Posterior:
        return replace(objective.posterior(params, state), columns=column_names(data), seen=part.seen)

    job = Job(
        stage="PAC-Bayes training",
        # The loop feeds each batch its weights.
        function=replace(objective, weights=jnp.asarray(np.zeros(0, np.float32))),
        params=params,
        state=state,
        optimizer=optimizer,
        data=TrainingSet(whole, given, network, examples._replace(y=targets), weights),
        batches=batches,
        key=key,
        devices=Devices.of(devices),
        prior=prior,
        settings={
            "prior's grid": repr((prior.grid, prior.candidates)),
            "start": _start_fingerprint(start, variance),
            "start given": start is not None,
            "risk": objective.risk.describe(),
            **objective.method.settings(),
            **({"reference": fingerprint([targets.reference])} if isinstance(targets, Paired) else {}),
        },
        project=functools.partial(_projections, objective, examples, batches),
        refresh=_refresh(objective, batches.steps),
        posterior=posterior_of,
        by_patches=bool(convolutions_by_patches(network, prior)),
    )
    trained = minimise(job, progress, checkpoint)
    return posterior_of(trained.params, trained.state), trained.history


def cosine_adam(steps: int, rate: float = 0.1, *, b2: float = 0.999) -> optax.GradientTransformation:
    """Make the optimiser that `fit` uses by default: Adam, with a short warm-up and a cosine decay to 0.

    Args:
        steps: How long training is. The warm-up takes a twentieth of it, but at most 200 steps.
        rate: The highest learning rate.
        b2: The decay of Adam's mean squared gradient.

    Returns:
        An optax optimiser.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = x, x[:, 0] > 0
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300, optimizer=nv.cosine_adam(300))
    """
    warm_up = min(_MAX_WARM_UP, steps // 20)
    return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, warm_up, max(steps, 1)), b2=b2)


def quick_adam(steps: int) -> optax.GradientTransformation:
    """The optimiser for a quiet start, whose first gradients are large and must soon be forgotten."""
    return cosine_adam(steps, 0.2, b2=0.99)


def _batches(n: int, size: int, epochs: int | None, steps: int | None) -> Batches:
    if epochs is None and steps is None:
        steps = max(Batches.plan(n, size, epochs=_EPOCHS).steps, _MIN_STEPS)
    return Batches.plan(n, size, epochs=epochs, steps=steps)


def _start_fingerprint(start: Params | Posterior | None, variance: Params | None) -> str:
    if isinstance(start, Posterior):
        return start.fingerprint()
    return fingerprint(jax.tree.leaves((start, variance)))


def _is_untrained_and_free(prior: Prior, method: Method) -> bool:
    """Whether the prior's mean is untrained, and training is free to start elsewhere than at the prior."""
    is_untrained = prior.split is None and prior.origin != "declared"
    return is_untrained and method.coordinates == "whitened" and method.trains == "both"


def _gains_by_a_quiet_start(prior: Prior, is_long_default: bool) -> bool:
    """A deep network needs one. A shallow one gains only if training has the time to shed the start's KL."""
    leaves = jax.tree.leaves(prior.mean)
    kernels = sum(leaves[position].ndim > 1 for position in prior.free)
    return kernels > _MAX_SHALLOW_KERNELS or (kernels > 1 and is_long_default)


def _refresh(objective: Objective, steps: int) -> Refresh | None:
    """When and how to measure the bases again, if the method asks for that and any can change."""
    basis = objective.method.basis
    if basis is None or basis.layers != "kernels" or objective.basis_rows is None:
        return None
    return Refresh(objective.refreshed, tuple(int(part * steps) for part in _REFRESHES))


@jax.jit
def _off_the_saddle(params: Trainable, key: jax.Array) -> Trainable:
    """Start at random means, half as wide as the prior, and with a tenth of its variance."""
    draws = normals(key, [each.shape for each in params.location])
    location = tuple(draw / 2 for draw in draws)
    spread = tuple(each + math.log(0.1) for each in params.spread)
    return params._replace(location=location, spread=spread)


def _never_updating(part: str, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wrap an optimiser so that it never updates `part`. Weight decay would, even without a gradient."""

    def without(updates: Any, _: Any) -> Any:
        return updates._replace(**{part: optax.tree.zeros_like(getattr(updates, part))})

    return optax.chain(checked_optimiser(optimizer), optax.stateless(without))


def _projections(
    objective: Objective, examples: Examples, batches: Batches, state: State
) -> Projected | None:
    """The examples' projections on the state's bases, if they can stand in for the features."""
    pairs = zip(objective.slots, state.bases, strict=True)
    bases = {slot.weights: basis for slot, basis in pairs if basis is not None}
    reads = batches.steps * batches.size
    return projections(objective.forward.sampler, objective.prior, bases, examples.x, reads)
