"""Networks drawn from a posterior: one, by the disintegrated PAC-Bayes bound, or a vote of several."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from scipy.special import ndtri

from nonvacuous.bounds.inequality import KL, Inequality
from nonvacuous.bounds.rounding import BOUND_DECIMALS
from nonvacuous.checks.rechecks import Check, agreement, counted_again
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import hashed_words, seed_bytes
from nonvacuous.core.trees import Params, squared_distance
from nonvacuous.progress import Update
from nonvacuous.proof.certificate import Figures, Signed, Total, Whole
from nonvacuous.proof.counts import pooled
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.posterior import Block, Posterior
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.wording.summary import nats_in_words

DEFAULT_DRAWS, MAX_DRAWS = 10, 1000
# Another machine may round the same draw differently, by this part of a leaf's length.
_ROUNDING = 1e-5


class _DrawDetails(Details):
    seed: Annotated[str, Meta(pattern=r"^[ -~]*\Z")]
    draws: Annotated[int, Meta(ge=1, le=MAX_DRAWS)]


class _SingleDrawDetails(_DrawDetails):
    chosen: Whole

    def __post_init__(self) -> None:
        check_count("chosen", self.chosen, 0, self.draws - 1)


class _VoteDetails(_DrawDetails):
    errors: list[Total]
    kl: list[Signed]


class _Drawn(Kind):
    """What the two kinds share: each draw is charged, and anyone can repeat it from the stored seed."""

    inequalities, has_posterior = {KL.name: KL}, True
    assumptions = ("The posterior, the key and the number of draws were fixed before any draw was scored.",)

    def selection_cost(self, prior: Prior, grid_index: GridIndex, details: Mapping[str, Any]) -> float:
        return prior.selection_cost(grid_index) + math.log(details["draws"])

    def check_kl(self, stated: Figures, subject: Any) -> Iterator[Check]:
        networks, ratios = zip(*_draws_again(stated, subject.posterior), strict=True)
        same = all(
            _same_draw(subject.posterior, *pair) for pair in zip(networks, subject.networks, strict=True)
        )
        yield Check("Draw", same, f"the stored weights are {'' if same else 'not '}those that the seed draws")
        for number, (ours, theirs) in enumerate(zip(ratios, stated.details.get("kl", ()), strict=False)):
            if not (check := agreement(f"KL of member {number}", ours, theirs, 1e-9)).passed:
                yield check
        yield agreement("KL", float(np.mean(ratios)), stated.kl, 1e-9)

    def check_error(self, stated: Figures, subject: Any, on: Evaluation) -> Check:
        counts = list(map(on.measured, subject.networks))
        # The bound is the true draw's, so what passes for its rounding must not have lowered the error.
        pairs = zip(_draws_again(stated, subject.posterior), subject.networks, counts, strict=True)
        true = [
            (on.measured(draw.params) if squared_distance(draw.params, stored) else count).errors
            for draw, stored, count in pairs
        ]
        return counted_again(stated, counts, stated.details.get("errors", [stated.errors]), true)


@dataclass(frozen=True)
class SingleDraw(_Drawn):
    """The best of so many `draws`. See `nonvacuous.deterministic.single_draw`."""

    draws: int = DEFAULT_DRAWS

    name, predictor, details = "single-draw", "the one drawn network", _SingleDrawDetails
    risks = "bounded"

    def measure(self, on: Evaluation) -> Measurement:
        check_count("draws", self.draws, maximum=MAX_DRAWS)
        seed, scores = seed_bytes(on.key, "draw").hex(), []
        cost = self.selection_cost(on.prior, on.posterior.grid_index(), vars(self))
        for number in range(self.draws):
            params, log_ratio = drawn(on.posterior, seed, number)
            count = on.measured(params)
            scores.append(
                (KL.bound(count.rate / on.sample.risk.maximum, log_ratio + cost, on.setting), number, count)
            )
            on.progress(Update("Drawing networks", number + 1, self.draws, {}))
        _, number, count = min(scores)
        params, log_ratio = drawn(on.posterior, seed, number)
        details = {"seed": seed, "draws": int(self.draws), "chosen": number}
        return Measurement(Networks(on.prior, (params,), on.posterior), count, log_ratio, details)

    def summary(self, stated: Figures) -> dict[str, str]:
        ratio = nats_in_words(stated, f"the prior and one of {stated.details['draws']} draws")
        return super().summary(stated) | {"Density ratio": ratio}


@dataclass(frozen=True)
class Vote(_Drawn):
    """The plurality vote of so many `draws`. See `nonvacuous.deterministic.vote`."""

    draws: int = 11

    name, predictor, details = "vote", "the vote of the drawn networks", _VoteDetails
    risks = "zero-one"

    def measure(self, on: Evaluation) -> Measurement:
        check_count("members", self.draws, maximum=MAX_DRAWS)
        seed, draws = seed_bytes(on.key, "draw").hex(), int(self.draws)
        networks, ratios = zip(*(drawn(on.posterior, seed, number) for number in range(draws)), strict=True)
        subject, counts = Networks(on.prior, networks, on.posterior), list(map(on.measured, networks))
        details = {
            "seed": seed,
            "draws": draws,
            "errors": [count.errors for count in counts],
            "kl": list(ratios),
        }
        return Measurement(subject, pooled(counts), float(np.mean(ratios)), details)

    def members(self, stated: Figures) -> int:
        return int(stated.details["draws"])

    def check_figures(self, stated: Figures) -> None:
        super().check_figures(stated)
        errors, ratios = stated.details["errors"], stated.details["kl"]
        listed = len(errors) == len(ratios) == self.members(stated)
        if not (listed and sum(errors) == stated.errors and max(errors) * len(errors) <= stated.trials):
            raise InputError("A vote's details must have each member's errors and kl.")

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """Twice the mean of the members' bounds, added as whole millionths to round nothing down."""
        if stated.bounded.by_class:
            # A class has only its members' total. As kl is convex, their means obey the same inequality.
            return min(1, 2 * super().bound(stated, inequality))
        members, scale = zip(stated.details["errors"], stated.details["kl"], strict=True), 10**BOUND_DECIMALS
        bounds = [
            KL.bound(count / stated.n, kl + stated.selection_cost, stated.setting) for count, kl in members
        ]
        return float(min(1, -(-2 * sum(round(each * scale) for each in bounds) // len(bounds)) / scale))

    def summary(self, stated: Figures) -> dict[str, str]:
        return super().summary(stated) | {
            "Error on them": f"{stated.empirical_error:.5f}, as the mean of {self.members(stated)} members",
            "Density ratio": nats_in_words(stated, "the prior and certifying every member"),
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        error, half = stated.empirical_error, stated.bound / 2
        return {"Members' error": error, "Complexity": max(half - error, 0), "Doubling, for the vote": half}


class Draw(NamedTuple):
    """A network w, and ln(dQ/dP)(w) rounded up."""

    params: Params
    log_ratio: float


def drawn(posterior: Posterior, seed: str, number: int) -> Draw:
    """Draw every weight, in the directions that the posterior does not store too.

    The noise follows from the posterior's hash, so no posterior can have been fitted to it.
    """
    if not posterior.prior.family.gaussian:
        raise InputError(
            "A posterior without a density, as under dropout, has only a stochastic certificate."
        )
    text = f"{seed} {posterior.fingerprint()} {number}"
    noise = [_normals(f"{text} {at}", block.noise_shape) for at, block in enumerate(posterior.blocks)]
    return Draw(posterior.with_noise(noise), math.fsum(map(_log_ratio, posterior.blocks, noise)))


def _normals(text: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    words = hashed_words(text.encode(), math.prod(shape))
    return np.asarray(ndtri(((words >> 12) + 0.5) / 2**52), np.float32).reshape(shape)


def _log_ratio(block: Block, noise: NDArray[Any]) -> float:
    """½ Σ (z² − ε² − ρ), for z = u + exp(ρ/2)·ε along the stored directions."""
    shift, spread, along = (np.asarray(each, np.float64) for each in (block.shift, block.log_ratio, noise))
    along = along if block.basis is None else np.asarray(block.basis, np.float64).T @ along
    terms = ((shift + np.exp(spread / 2) * along) ** 2 - along**2 - spread) / 2
    return float(terms.sum() + 1e-9 * np.abs(terms).sum())


def _draws_again(stated: Figures, posterior: Posterior) -> list[Draw]:
    details = stated.details
    numbers = [details["chosen"]] if "chosen" in details else range(details["draws"])
    return [drawn(posterior, details["seed"], number) for number in numbers]


def _same_draw(posterior: Posterior, ours: Params, stored: Params) -> bool:
    """Whether two networks are equal up to rounding. Leaf by leaf, lest huge weights excuse the others."""
    prior, leaves = posterior.prior, map(jax.tree.leaves, (posterior.prior.mean, ours, stored))
    for position, (centre, leaf, theirs) in enumerate(zip(*leaves, strict=True)):
        size = 0.0
        if position not in prior.frozen:
            # The terms of a weight may cancel, which leaves their rounding.
            noise = leaf.size * math.exp(prior.family.log_variance_of(position, posterior.prior_log_variance))
            size = noise + squared_distance([centre, leaf], [np.zeros(leaf.shape)] * 2)
        if not squared_distance(leaf, theirs) <= _ROUNDING**2 * size < math.inf:
            return False
    return True
