"""Checking that a stored prior is centred on the initialisation that its seed gives, and so saw no data.

Another processor draws slightly other weights from the same seed. What counts is what the difference could do
to the bound: the certificate is priced again under the prior that is drawn here.
"""

import math
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from nonvacuous.checks.rechecks import Check
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.hashing import versions
from nonvacuous.core.trees import Params, paths, squared_distance
from nonvacuous.inputs.adapters import Model, as_apply
from nonvacuous.inputs.description import describe_example
from nonvacuous.inputs.features import example_of
from nonvacuous.inputs.parameters import initialised
from nonvacuous.models.registry import initial_params
from nonvacuous.proof.kind import Networks, Subject, posterior_of
from nonvacuous.runs.folder import AbsentInequality, Run

# The most that a difference may add to the bound: one unit in the last place that is printed.
_HARMLESS = 1e-4
# A difference of less than this part of an array's length may be rounding.
_ROUNDING = 1e-4
# A user's module is run on an example of the stated shape. A larger one needs the data to bear it out.
_LARGEST_EXAMPLE = 1 << 20


def check_initialisation(
    run: Run, model: Model | None, data: object, *, built_in: bool
) -> tuple[Check, Subject | None]:
    """Draw the prior's mean again from its seed, and compare.

    Returns:
        The check. And, if the means differ where KL puts no price on it, what is certified with the redrawn
        mean in place of the stored one. Its error must then be measured too.
    """
    if not isinstance(model, nn.Module):
        return Check("Prior", None, "it was not redrawn, as that needs the Linen module"), None
    stated, prior = run.certificate.example, run.prior
    shape = tuple(stated.get("shape", ()))
    if prior.key is None or prior.family.learnt:
        return Check("Prior", False, "it has no seed, or variances that no seed gives"), None
    if isinstance(data, tuple) and describe_example(example_of(data[0])) == stated:
        example = example_of(data[0])
    elif "leaves" not in stated and (built_in or math.prod(shape) <= _LARGEST_EXAMPLE):
        example = jax.ShapeDtypeStruct(shape, stated["dtype"])
    else:
        detail = f"it was not redrawn, as that needs the data, with examples of {shape or 'its pytree'}"
        return Check("Prior", None, detail), None
    try:
        redrawn = (
            initial_params(model, prior.key, shape) if built_in else _redrawn(run, model, prior.key, example)
        )
    except InputError as error:
        return Check("Prior", False, str(error)), None
    distance = squared_distance(redrawn, prior.mean)
    if distance == 0:
        return Check("Prior", True, "its mean is the initialisation that its seed gives"), None
    return _compare(run, jax.tree.leaves(redrawn)) if distance < math.inf else (_mismatch(run), None)


def _compare(run: Run, redrawn: list[jax.Array]) -> tuple[Check, Subject | None]:
    """Judge a stored mean that differs from the redrawn one, as `check_initialisation` returns it."""
    stated, stored = run.certificate, jax.tree.leaves(run.prior.mean)
    distances = [squared_distance(*pair) for pair in zip(redrawn, stored, strict=True)]
    differing = {position for position, distance in enumerate(distances) if distance}
    rounded = {
        position
        for position in differing
        if distances[position] <= _ROUNDING**2 * np.sum(np.asarray(redrawn[position], np.float64) ** 2)
    }
    unpriced = {position for position in differing if not _is_priced(run.subject, position)}
    nats = _extra_nats(run.subject, redrawn)
    # A bound near 1 could not rise, however wrong the prior.
    rise = nats / stated.n
    if rise < 1 and not isinstance(stated.parts.inequality, AbsentInequality):
        dearer = replace(stated, selection_cost=stated.selection_cost + nats)
        rise = max(rise, dearer.implied_bound() - stated.bound)
    if rise <= _HARMLESS and unpriced <= rounded:
        detail = f"its seed gives its mean here too, but for a difference that is worth {nats:.2g} nats"
        return Check("Prior", True, detail), _moved(run.subject, redrawn) if unpriced else None
    if differing <= rounded:
        detail = (
            f"its seed gives its mean here up to rounding, but under so narrow a prior that is worth "
            f"{nats:.2g} nats; verify it on the kind of processor that made it"
        )
        return Check("Prior", None, detail), None
    return _mismatch(run), None


def _is_priced(subject: Subject, position: int) -> bool:
    """Whether the leaf has noise in every direction, which a frozen or a tapered one has not."""
    prior = subject.prior
    noisy = posterior_of(subject) is not None and position not in prior.frozen
    return noisy and prior.layer_of(position).taper.is_flat


def _extra_nats(subject: Subject, redrawn: list[jax.Array]) -> float:
    """The most that KL, or a draw's log density ratio, changes if the prior is centred on `redrawn`.

    Moving the centre w₀ by d changes ‖w − w₀‖²/(2λ) by (‖d‖²/2 − d·(w − w₀))/λ, where w is the posterior's
    mean or the draw. Tapers are left out, so for their layers this is only a part of the price.
    """
    if (posterior := posterior_of(subject)) is None:
        return 0.0
    prior, stored = subject.prior, jax.tree.leaves(subject.prior.mean)

    def change(weights: list[jax.Array], position: int) -> float:
        centre, moved, w = (np.asarray(each[position], np.float64) for each in (stored, redrawn, weights))
        variance = math.exp(prior.family.log_variance_of(position, posterior.prior_log_variance))
        return float(np.sum((moved - centre) ** 2) / 2 + abs(np.vdot(moved - centre, w - centre))) / variance

    networks = map(jax.tree.leaves, subject.networks if isinstance(subject, Networks) else [posterior.mean])
    return max(math.fsum(change(weights, position) for position in prior.free) for weights in networks)


def _moved(subject: Subject, redrawn: list[jax.Array]) -> Subject:
    """The subject with its prior centred on `redrawn`. Its distances, and so its KL or file, are the same."""
    stored = subject.prior.mean
    mean = jax.tree.unflatten(jax.tree.structure(stored), redrawn)
    prior = subject.prior.resealed(mean=mean)
    if not isinstance(subject, Networks):
        return replace(subject, prior=prior)

    def moved(weights: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        return weights if np.array_equal(old, new) else weights + (new - old)

    return Networks(prior, tuple(jax.tree.map(moved, network, stored, mean) for network in subject.networks))


def _mismatch(run: Run) -> Check:
    made_with, here = (
        [each.get(name) for name in ("jax", "flax")] for each in (run.certificate.environment, versions())
    )
    if made_with != here:
        advice = f"try JAX {made_with[0]} and Flax {made_with[1]}"
        return Check("Prior", None, f"its seed gives other weights here; {advice}")
    return Check("Prior", False, "its mean is not the initialisation that its seed gives")


def _redrawn(run: Run, module: nn.Module, key: jax.Array, example: Any) -> Params:
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), example)
    try:
        # An example that does not fit the stored parameters could call for any number of new ones.
        jax.eval_shape(as_apply(module), run.prior.mean, batch)
    except Exception as error:
        raise InputError(
            f"the model does not take these weights and examples: {first_line(error)}"
        ) from error
    frozen = {paths(run.prior.mean)[position] for position in run.prior.frozen}
    return initialised(module, key, example, frozen.__contains__)[0]
