"""A compressed network, by Occam's bound: what fits in a short file generalises."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.fixed_network import CHERNOFF, OnHost
from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.bounds.relaxations import INEQUALITIES
from nonvacuous.bounds.rounding import UP
from nonvacuous.checks.ranges import Whole
from nonvacuous.checks.rechecks import Check, agreement
from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.trees import Params
from nonvacuous.deterministic import coding
from nonvacuous.deterministic.coding import Code, Quantised
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.parameters import changed_frozen, leaves_like
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.wording.summary import nats_in_words

_MAX_SEARCH_ROWS = 12_000
# Undoing a smaller factor of the prior's would only magnify rounding.
_MIN_FACTOR = 1e-3
# The search tries each on each leaf in turn: a change to the step's exponent, or to the pruning threshold.
_MOVES = ((8, 0), (4, 0), (0, 0.4), (2, 0), (0, 0.2), (1, 0), (0, 0.1))
# Rounding already sets to 0 what is below half a step, so no lower threshold is tried.
_MIN_THRESHOLD = 0.49


def occam(
    model: Model,
    prior: Prior,
    weights: Params,
    data: Data,
    *,
    code: Code = "entropy",
    inequality: str = "kl",
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Write the weights to a file, and certify the network that is decoded from it.

    For a file of b bits, L ≤ kl⁻¹(L̂, (b·ln 2 + C + ln(1/δ))/n).

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        prior: The decoder knows it, so it must not have seen the bound's examples.
        weights: Any parameters of the model. They compress well if they differ from the prior's mean in few
            places, as the mean of a posterior under a structured prior does.
        data: The features and labels. For a learnt prior, all that it was split from: its rows are left out.
        code: "entropy" prunes and quantises their distance from the prior's mean, as far as lowers the bound.
            "float32" and "float16" store every weight, for the plain bound on d weights of so many bits.
            Choose it beforehand, as the choice is not charged.
        inequality: "kl", or its relaxation "linear", at the best λ.
        delta: δ, the probability that the certificate is false.
        risk: What to bound, from `nonvacuous.risks`.
        groups: Each row's group, such as its patient, if only the groups are independent.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused.

    Returns:
        The run. Its `params` are the decoded network's, which are not `weights`. Saving it writes the file.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> run = nv.deterministic.occam(model, prior, posterior.mean, data)
    >>> run.certificate.details["bytes"] < 50
    True
    """
    certificate, network = certify_as(
        Occam(code),
        model,
        prior,
        data,
        weights=weights,
        risk=risk,
        groups=groups,
        delta=delta,
        inequality=inequality,
        independent=independent,
    )
    return Run(certificate, network)


def _linear_bound(error: float, nats: float, n: float, delta: float) -> float:
    """The least of (L̂ + λc)/(1 − 1/(2λ)) over λ > ½, for c = (nats + ln(1/δ))/n."""
    error = min(1, error * UP)
    c = (nats - math.log(delta)) / n * UP
    return (error + c + math.sqrt(c * (c + 2 * error))) * UP


class _OccamDetails(Details):
    code: Code
    bytes: Whole


@dataclass(frozen=True)
class Occam(Kind):
    """The network that is decoded from a file, whose length is its complexity.

    Attributes:
        code: How the weights are written: "entropy", "float32" or "float16".
    """

    code: Code = "entropy"

    name = "occam"
    predictor = "the decoded network"
    inequalities = {"kl": CHERNOFF, "linear": OnHost("linear", _linear_bound)}
    risks = "bounded"
    details = _OccamDetails
    stored_as = "code"

    def measure(self, on: Evaluation) -> Measurement:
        check_choice("code", self.code, coding.CODES)
        prior = on.prior
        leaves = leaves_like(prior, on.weights, "weights")
        changed = changed_frozen(prior, leaves)
        if changed:
            raise InputError(
                f"weights differ from the prior in {changed}, which is frozen and so is not written to the "
                "file. Leave that out, to certify the network with the prior's."
            )
        if self.code == "entropy":
            contents = coding.encode(prior, _compressed(on, leaves))
        else:
            contents = coding.encode_floats(prior, leaves, self.code)
        params = coding.decode(prior, contents, self.code)
        return Measurement(
            subject=Networks(prior, (params,), code=contents),
            count=on.measured(params),
            kl=_nats(contents),
            details={"code": self.code, "bytes": len(contents)},
        )

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return prior.fixed_cost

    def decode(self, stated: Figures, prior: Prior, code: bytes) -> Params:
        return coding.decode(prior, code, stated.details["code"])

    def check_kl(self, stated: Figures, subject: Any) -> Iterator[Check]:
        size = len(subject.code)
        yield Check("File", size == stated.details["bytes"], f"{size:,} bytes, which decode")
        yield agreement("KL", _nats(subject.code), stated.kl, 1e-9)

    def summary(self, stated: Figures) -> dict[str, str]:
        size = f"{stated.details['bytes']:,} bytes, or {nats_in_words(stated, 'the prior')}"
        return super().summary(stated) | {"File": size}


def _nats(contents: bytes) -> float:
    return 8 * len(contents) * math.log(2) * UP


class _Quantiser(NamedTuple):
    """A leaf's step is 2^(exponent/4). What is below `threshold` steps is pruned."""

    exponent: int
    threshold: float

    def __call__(self, whitened: NDArray[Any]) -> Quantised:
        exponent = min(max(self.exponent, -coding.MAX_EXPONENT), coding.MAX_EXPONENT)
        steps = np.asarray(whitened, np.float64) / 2 ** (exponent / 4)
        steps = np.clip(steps, -coding.MAX_LEVEL, coding.MAX_LEVEL)
        levels = np.where(np.abs(steps) < self.threshold, 0, np.rint(steps))
        return Quantised(exponent, levels.astype(np.int64))


_Quantisers = dict[int, _Quantiser]
"""One for each free leaf, by its position."""


def _compressed(on: Evaluation, weights: Sequence[jax.Array]) -> list[Quantised]:
    """Quantise the weights as lowers the bound most. The search is free, as the file holds its result."""
    prior = on.prior
    centre = jax.tree.leaves(prior.mean)
    whitened = {at: _whitened(prior, at, weights[at] - centre[at]) for at in prior.free}
    rows = np.sort(np.random.default_rng(0).permutation(on.sample.rows)[:_MAX_SEARCH_ROWS])
    risk = on.sample.risk
    on_some_rows = on._replace(sample=on.sample._replace(rows=rows, risk=risk.trained))

    @functools.lru_cache(maxsize=2 * len(whitened))
    def leaf_and_bits(position: int, quantiser: _Quantiser) -> tuple[jax.Array, int]:
        quantised = quantiser(whitened[position])
        bits = coding.leaf_bits(prior, position, quantised)
        return coding.dequantised(prior, position, quantised), len(bits)

    def estimated_bound(quantisers: _Quantisers) -> float:
        leaves = list(centre)
        total_bits = 0
        for position, quantiser in quantisers.items():
            leaves[position], bits = leaf_and_bits(position, quantiser)
            total_bits += bits
        error = max(risk.rescaled(on_some_rows.measured(leaves).rate), 0)
        nats = total_bits * math.log(2)
        # Unlike kl⁻¹, this relaxation still falls where the bound is vacuous.
        return float(INEQUALITIES["quadratic"].formula(np, error, nats, on.setting.n, on.setting.delta))

    start = {position: _with_16_levels(leaf) for position, leaf in whitened.items()}
    best = _coordinate_descent(estimated_bound, start)
    return [best[position](whitened[position]) for position in prior.free]


def _whitened(prior: Prior, position: int, distance: jax.Array) -> NDArray[Any]:
    """A leaf's distance from the prior's mean, in the coordinates where the prior is isotropic."""
    layer = prior.layer_of(position)
    factors = layer.factors(distance.shape)
    rotated = np.asarray(layer.rotated(distance))
    return np.where(factors > _MIN_FACTOR, rotated / np.maximum(factors, _MIN_FACTOR), 0)


def _with_16_levels(whitened: NDArray[Any]) -> _Quantiser:
    step = np.abs(whitened).max(initial=0) / 16 + 1e-12
    return _Quantiser(exponent=round(4 * math.log2(step)), threshold=0.5)


def _coordinate_descent(objective: Callable[[_Quantisers], float], start: _Quantisers) -> _Quantisers:
    """Repeat each move on each leaf, in either direction, for as long as it lowers the objective."""
    best = start
    least = objective(best)
    for (exponent_change, threshold_change), position, sign in itertools.product(_MOVES, start, (1, -1)):
        while True:
            exponent, threshold = best[position]
            moved = _Quantiser(exponent + sign * exponent_change, threshold + sign * threshold_change)
            if moved.threshold <= _MIN_THRESHOLD:
                break
            tried = best | {position: moved}
            value = objective(tried)
            if not value < least:
                break
            best = tried
            least = value
    return best
