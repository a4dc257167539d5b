"""The plurality vote of networks drawn from a posterior, by twice the mean of their bounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nonvacuous.bounds.inequality import DEFAULT_DELTA, KL, Inequality
from nonvacuous.bounds.rounding import BOUND_DECIMALS
from nonvacuous.checks.ranges import Signed, Total
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.randomness import seed_bytes
from nonvacuous.deterministic.drawn import MAX_DRAWS, DrawDetails, Drawn, drawn
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import pooled
from nonvacuous.proof.kind import Evaluation, Measurement, Networks
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.wording.summary import nats_in_words

DEFAULT_MEMBERS = 11


def vote(
    model: Model,
    prior: Prior,
    posterior: Posterior,
    data: Data,
    *,
    key: jax.Array,
    members: int = DEFAULT_MEMBERS,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Draw ordinary networks from the posterior, and certify their plurality vote.

    A vote errs at most twice as often as its average member, so the bound is twice the mean of theirs,
    each at δ/`members`. It covers hard votes, as `predict` takes them, not averaged logits or probabilities.

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        prior: The prior that the posterior was trained from.
        posterior: From `fit` or `objective.posterior`.
        data: The features and labels. For a learnt prior, all that it was split from: its rows are left out.
        key: Gives the draws. Fix it beforehand.
        members: How many networks vote.
        delta: δ, the probability that the certificate is false.
        risk: One that counts mistakes: the error, one class's, or the balanced error.
        groups: Each row's group, such as its patient, if only the groups are independent.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused.

    Returns:
        The run. Its `networks` are the members.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> len(nv.deterministic.vote(model, prior, posterior, data, key=key, members=3).networks)
    3
    """
    certificate, networks = certify_as(
        Vote(members),
        model,
        prior,
        data,
        posterior=posterior,
        key=key,
        risk=risk,
        groups=groups,
        delta=delta,
        independent=independent,
    )
    return Run(certificate, networks)


class _VoteDetails(DrawDetails):
    errors: list[Total]
    kl: list[Signed]


@dataclass(frozen=True)
class Vote(Drawn):
    """The plurality vote of networks drawn from the posterior.

    Attributes:
        draws: How many networks vote.
    """

    draws: int = DEFAULT_MEMBERS

    name = "vote"
    predictor = "the vote of the drawn networks"
    risks = "zero-one"
    details = _VoteDetails

    def measure(self, on: Evaluation) -> Measurement:
        check_count("members", self.draws, maximum=MAX_DRAWS)
        seed = seed_bytes(on.key, "draw").hex()
        draws = [drawn(on.posterior, seed, number) for number in range(self.draws)]
        counts = [on.measured(draw.params) for draw in draws]
        log_ratios = [draw.log_ratio for draw in draws]
        errors = [count.errors for count in counts]
        return Measurement(
            subject=Networks(on.prior, tuple(draw.params for draw in draws), on.posterior),
            count=pooled(counts),
            kl=float(np.mean(log_ratios)),
            details={"seed": seed, "draws": len(draws), "errors": errors, "kl": log_ratios},
        )

    def members(self, stated: Figures) -> int:
        return int(stated.details["draws"])

    def kept(self, stated: Figures) -> Iterable[int]:
        return range(self.members(stated))

    def bound(self, stated: Figures, inequality: Inequality) -> float:
        """Twice the mean of the members' bounds."""
        if stated.bounded.by_class:
            # A class has only its members' total. As kl is convex, their means obey the same inequality.
            return min(1, 2 * super().bound(stated, inequality))
        bounds = [
            KL.bound(errors / stated.n, log_ratio + stated.selection_cost, stated.setting)
            for errors, log_ratio in zip(stated.details["errors"], stated.details["kl"], strict=True)
        ]
        # Each bound is a whole number of millionths, so integers add them without rounding.
        scale = 10**BOUND_DECIMALS
        doubled = 2 * sum(round(bound * scale) for bound in bounds)
        mean_rounded_up = (doubled + len(bounds) - 1) // len(bounds)
        return float(min(1, mean_rounded_up / scale))

    def check_figures(self, stated: Figures) -> None:
        super().check_figures(stated)
        members = self.members(stated)
        errors = stated.details["errors"]
        all_listed = len(errors) == len(stated.details["kl"]) == members
        if not (all_listed and sum(errors) == stated.errors and max(errors) * members <= stated.trials):
            raise InputError("A vote's details must have each member's errors and kl.")

    def summary(self, stated: Figures) -> dict[str, str]:
        return super().summary(stated) | {
            "Error on them": f"{stated.empirical_error:.5f}, as the mean of {self.members(stated)} members",
            "Density ratio": nats_in_words(stated, "the prior and certifying every member"),
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        half = stated.bound / 2
        return {
            "Members' error": stated.empirical_error,
            "Complexity": max(half - stated.empirical_error, 0),
            "Doubling, for the vote": half,
        }
