"""One network drawn from a posterior, by the disintegrated PAC-Bayes bound. A vote draws in the same way."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from scipy.special import ndtri

from nonvacuous.bounds.bernstein import BERNSTEIN
from nonvacuous.bounds.inequality import DEFAULT_DELTA, KL
from nonvacuous.checks.ranges import Whole
from nonvacuous.checks.rechecks import Check, agreement, counted_again
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import hashed_words, seed_bytes
from nonvacuous.core.trees import Params, squared_distance
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.progress import Progress, Update, silent
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import Count
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.posterior import Block, Posterior
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.wording.summary import nats_in_words

DEFAULT_DRAWS = 10
MAX_DRAWS = 1000
# Another machine may round the same draw differently, by this fraction of a leaf's Euclidean norm.
_ROUNDING = 1e-5


def single_draw(
    model: Model,
    prior: Prior,
    posterior: Posterior,
    data: Data,
    *,
    key: jax.Array,
    draws: int = DEFAULT_DRAWS,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    inequality: str = "kl",
    progress: Progress = silent,
    independent: bool = False,
) -> Run:
    """Draw ordinary networks from the posterior, and certify the one with the least bound.

    For one draw w, the disintegrated PAC-Bayes bound is L(w) ≤ kl⁻¹(L̂(w), (ln(dQ/dP)(w) + C + ln(2√n/δ))/n).

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        prior: The prior that the posterior was trained from.
        posterior: From `fit` or `objective.posterior`.
        data: The features and labels. For a learnt prior, all that it was split from: its rows are left out.
        key: Gives the draws. Fix it beforehand: to choose among more networks, raise `draws`.
        draws: How many networks to choose among. Its logarithm is charged.
        delta: δ, the probability that the certificate is false.
        risk: What to bound, from `nonvacuous.risks`.
        groups: Each row's group, such as its patient, if only the groups are independent.
        inequality: "kl"; or "bernstein", for a gain or a loss with a small spread.
        progress: Called after each draw, and as a lone draw is scored.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused.

    Returns:
        The run. Its `params` are the network's, and its `certificate` is about them.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> nv.deterministic.single_draw(model, prior, posterior, data, key=key).certificate.bound < 0.2
    True
    """
    certificate, network = certify_as(
        SingleDraw(draws),
        model,
        prior,
        data,
        posterior=posterior,
        key=key,
        risk=risk,
        groups=groups,
        delta=delta,
        inequality=inequality,
        progress=progress,
        independent=independent,
    )
    return Run(certificate, network)


class Draw(NamedTuple):
    """A network w, and ln(dQ/dP)(w) rounded up."""

    params: Params
    log_ratio: float


def draw_seed(key: jax.Array) -> str:
    """The seed of a single draw, as its certificate stores it."""
    return seed_bytes(key, "draw").hex()


def drawn(posterior: Posterior, seed: str, number: int) -> Draw:
    """Draw every weight, in the directions that the posterior does not store too.

    The noise follows from the posterior's hash, so no posterior can have been fitted to it.
    """
    if not posterior.prior.family.gaussian:
        raise InputError(
            "A posterior without a density, as under dropout, has only a stochastic certificate."
        )
    if posterior.distribution_name is not None:
        raise InputError(
            "A distribution of your own has only a stochastic certificate: a draw needs its density."
        )
    text = f"{seed} {posterior.fingerprint()} {number}"
    noise = [_normals(f"{text} {at}", block.noise_shape) for at, block in enumerate(posterior.blocks)]
    return Draw(posterior.with_noise(noise), math.fsum(map(_log_ratio, posterior.blocks, noise)))


def _normals(text: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    words = hashed_words(text.encode(), math.prod(shape))
    uniform = ((words >> 12) + 0.5) / 2**52
    return np.asarray(ndtri(uniform), np.float32).reshape(shape)


def _log_ratio(block: Block, noise: NDArray[Any]) -> float:
    """½ Σ (z² − ε² − ρ), for z = u + exp(ρ/2)·ε along the stored directions."""
    shift = np.asarray(block.shift, np.float64)
    rho = np.asarray(block.log_ratio, np.float64)
    epsilon = np.asarray(noise, np.float64)
    if block.basis is not None:
        epsilon = np.asarray(block.basis, np.float64).T @ epsilon
    z = shift + np.exp(rho / 2) * epsilon
    terms = (z**2 - epsilon**2 - rho) / 2
    return float(terms.sum() + 1e-9 * np.abs(terms).sum())


class DrawDetails(Details):
    seed: Annotated[str, Meta(pattern=r"^[ -~]*\Z")]
    draws: Annotated[int, Meta(ge=1, le=MAX_DRAWS)]


class Drawn(Kind):
    """What a single draw and a vote share: each draw is charged, and anyone can repeat it from the seed."""

    inequalities = {KL.name: KL}
    has_posterior = True
    assumptions = ("The posterior, the key and the number of draws were fixed before any draw was scored.",)

    @abstractmethod
    def kept(self, stated: Figures) -> Iterable[int]:
        """The numbers of the draws that make up the predictor."""

    def selection_cost(self, prior: Prior, grid_index: GridIndex, details: Mapping[str, Any]) -> float:
        return prior.selection_cost(grid_index) + math.log(details["draws"])

    def check_kl(self, stated: Figures, subject: Any) -> Iterator[Check]:
        draws = self._drawn_again(stated, subject.posterior)
        pairs = zip(draws, subject.networks, strict=True)
        if all(_same_draw(subject.posterior, draw.params, stored) for draw, stored in pairs):
            yield Check("Draw", True, "the stored weights are those that the seed draws")
        else:
            yield Check("Draw", False, "the stored weights are not those that the seed draws")
        # Only a vote lists its members' figures.
        of_members = stated.details.get("kl", ())
        for number, (draw, theirs) in enumerate(zip(draws, of_members, strict=False)):
            check = agreement(f"KL of member {number}", draw.log_ratio, theirs, 1e-9)
            if not check.passed:
                yield check
        yield agreement("KL", float(np.mean([draw.log_ratio for draw in draws])), stated.kl, 1e-9)

    def check_error(self, stated: Figures, subject: Any, on: Evaluation) -> Check:
        counts = [on.measured(params, on.progress) for params in subject.networks]
        # The theorem is about the exact draw. If the stored one is rounded, the two must err alike.
        of_true_draws = []
        draws = self._drawn_again(stated, subject.posterior)
        for draw, stored, count in zip(draws, subject.networks, counts, strict=True):
            is_exact = squared_distance(draw.params, stored) == 0
            of_true_draws.append(count.errors if is_exact else on.measured(draw.params).errors)
        return counted_again(stated, counts, stated.details.get("errors", [stated.errors]), of_true_draws)

    def _drawn_again(self, stated: Figures, posterior: Posterior) -> list[Draw]:
        return [drawn(posterior, stated.details["seed"], number) for number in self.kept(stated)]


def _same_draw(posterior: Posterior, ours: Params, stored: Params) -> bool:
    """Whether two networks are equal up to rounding. Leaf by leaf, so that huge weights excuse no others."""
    prior = posterior.prior
    leaves = zip(*map(jax.tree.leaves, (prior.mean, ours, stored)), strict=True)
    for position, (centre, leaf, theirs) in enumerate(leaves):
        squared_size = 0.0
        if position not in prior.frozen:
            # The terms of a weight may cancel, which leaves their rounding.
            variance = math.exp(prior.family.log_variance_of(position, posterior.prior_log_variance))
            squared_size = leaf.size * variance + _squared_length(centre) + _squared_length(leaf)
        if not squared_distance(leaf, theirs) <= _ROUNDING**2 * squared_size < math.inf:
            return False
    return True


def _squared_length(leaf: jax.Array) -> float:
    return float(np.sum(np.asarray(leaf, np.float64) ** 2))


class _SingleDrawDetails(DrawDetails):
    chosen: Whole

    def __post_init__(self) -> None:
        check_count("chosen", self.chosen, 0, self.draws - 1)


@dataclass(frozen=True)
class SingleDraw(Drawn):
    """The network with the least bound among those drawn from the posterior.

    Attributes:
        draws: How many networks to choose among. Its logarithm is charged.
    """

    draws: int = DEFAULT_DRAWS

    name = "single-draw"
    predictor = "the one drawn network"
    inequalities = {KL.name: KL, BERNSTEIN.name: BERNSTEIN}
    risks = "bounded"
    details = _SingleDrawDetails

    def measure(self, on: Evaluation) -> Measurement:
        check_count("draws", self.draws, maximum=MAX_DRAWS)
        seed = draw_seed(on.key)
        cost = self.selection_cost(on.prior, on.posterior.grid_index(), {"draws": self.draws})
        inequality = on.sample.inequality
        counts = []
        bounds = []
        for number in range(self.draws):
            draw = drawn(on.posterior, seed, number)
            count = self.measured(on, draw.params)
            counts.append(count)
            rescaled = max(on.sample.risk.rescaled(count.rate), 0)
            error = count.means or rescaled
            bounds.append(inequality.bound(error, draw.log_ratio + cost + inequality.cost, on.setting))
            on.progress(Update("Drawing networks", number + 1, self.draws, {}))
        chosen = bounds.index(min(bounds))
        # Drawing it again keeps only one network in memory.
        best = drawn(on.posterior, seed, chosen)
        return Measurement(
            subject=Networks(on.prior, (best.params,), on.posterior),
            count=counts[chosen],
            kl=best.log_ratio,
            details={"seed": seed, "draws": int(self.draws), "chosen": chosen},
        )

    def measured(self, on: Evaluation, params: Params) -> Count:
        """Measure one drawn network on the bound's rows."""
        return on.measured(params, on.progress if self.draws == 1 else silent)

    def kept(self, stated: Figures) -> Iterable[int]:
        return [stated.details["chosen"]]

    def summary(self, stated: Figures) -> dict[str, str]:
        draws = stated.details["draws"]
        ratio = nats_in_words(stated, f"the prior and one of {draws} draws" if draws > 1 else "the prior")
        return super().summary(stated) | {"Density ratio": ratio}
