"""The studies: what each one's problem is, and what gives the outcomes of one run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from experiments.coverage import certificates, gains, problems, risks, samplers, surrogates
from experiments.coverage.tally import Outcome


class Study(NamedTuple):
    title: str
    text: str
    delta: float
    outcomes: Callable[[np.random.Generator, jax.Array], Iterator[Outcome]]

    def run(self, seed: int) -> Iterator[Outcome]:
        """Each case's outcome on one fresh sample, with one fresh key."""
        # The seed of the data is kept apart from those that made the problems.
        return self.outcomes(np.random.default_rng([1, seed, 1]), jax.random.key(seed))


STUDIES = {
    "line": Study(
        "A problem that can be learnt",
        f"Each run draws {problems.N} examples from {len(problems.POINTS)} fixed images of six pixels. "
        f"A line gives the labels, and {problems.FLIPPED:.0%} are flipped. The stochastic networks are "
        "linear, so the true error is a finite sum of normal probabilities.",
        problems.DELTA,
        certificates.on_line,
    ),
    "coins": Study(
        "Labels that are coin tosses",
        f"Each run draws {problems.N} images of 36 random pixels, so every network's true error is 0.5. An "
        "overfitted posterior was trained to all but ignore KL.",
        problems.DELTA,
        certificates.on_coins,
    ),
    "risks": Study(
        "Other risks",
        f"The images are the first problem's. One class has {risks.RARE} of the {problems.N} examples. A "
        "regression's target is linear, with noise that is sometimes far beyond the cap. The truth is a sum "
        "over all the images and, for a stochastic network, over 1,000 quantiles of its output.",
        problems.DELTA,
        risks.on_risks,
    ),
    "groups": Study(
        "Rows that come in groups",
        f"First, each of {risks.GROUPS} groups has {risks.SHORT} or {risks.LONG} of those images, at "
        "random. All the labels of a group are flipped together, in a short one more often. Then, each of 32 "
        "groups is 2 or 14 near copies of one random image, whose label is a coin toss.",
        problems.DELTA,
        risks.on_groups,
    ),
    "gains": Study(
        "Gains, and Bernstein's inequality",
        f"Each run draws {gains.N} of the first problem's images, and every bound is by Bernstein's "
        "inequality. The reference is a line that overlooks two pixels. The posterior lies around a "
        "least-squares fit, and the holdout's network is the true line. Where the labels are coin tosses, "
        f"the true gain of any network is exactly 0. A group is {gains.GROUP} copies of one such example.",
        problems.DELTA,
        gains.outcomes,
    ),
    "disagreement": Study(
        "Disagreement with a surrogate",
        "The images are the first problem's, and no label is flipped. A network is fitted to 8 of the "
        f"surrogate's 2,048 examples, and compared with it on {surrogates.INPUTS} unlabelled inputs. Half of "
        "δ is the surrogate's. The error is the share of disagreements. With the exact line as the "
        "surrogate, only the binomial limit can fail, and it may do so as often as the other half allows.",
        problems.DELTA,
        surrogates.outcomes,
    ),
    "monte-carlo": Study(
        "The Monte Carlo step alone",
        "The posterior and the examples are fixed, and each run has another key. The truth is the exact "
        "error on those examples, and the bound is the Monte Carlo step's, from 640 trials. The sampler is "
        "in brackets.",
        samplers.DELTA,
        samplers.outcomes,
    ),
}
