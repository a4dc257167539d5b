"""A compressed network, by Occam's bound: what fits in a short file generalises."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.inequality import CHERNOFF, OnHost
from nonvacuous.bounds.relaxations import INEQUALITIES
from nonvacuous.bounds.rounding import UP
from nonvacuous.checks.rechecks import Check, agreement
from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.trees import Params
from nonvacuous.deterministic import coding
from nonvacuous.deterministic.coding import Code, Quantised
from nonvacuous.inputs.parameters import changed_frozen, leaves_like
from nonvacuous.proof.certificate import Figures, Whole
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.prior import Prior
from nonvacuous.wording.summary import nats_in_words

_SEARCH_ROWS = 12_000
# Undoing a smaller factor than this would only magnify rounding.
_SILENT = 1e-3
# Each is tried on each leaf in turn: a change to the step's exponent, and one to the pruning threshold.
_MOVES = ((8, 0), (4, 0), (0, 0.4), (2, 0), (0, 0.2), (1, 0), (0, 0.1))


def _occam_linear(error: float, nats: float, n: float, delta: float) -> float:
    """The least of (L̂ + λc)/(1 − 1/(2λ)) over λ > ½, for c = (nats + ln(1/δ))/n."""
    error, c = min(1, error * UP), (nats - math.log(delta)) / n * UP
    return (error + c + math.sqrt(c * (c + 2 * error))) * UP


class _OccamDetails(Details):
    code: Code
    bytes: Whole


@dataclass(frozen=True)
class Occam(Kind):
    """See `nonvacuous.deterministic.occam`, whose argument this field is."""

    code: Code = "entropy"

    name, predictor, details, stored_as = "occam", "the decoded network", _OccamDetails, "code"
    inequalities = {"kl": CHERNOFF, "linear": OnHost("linear", _occam_linear)}
    risks = "bounded"

    def measure(self, on: Evaluation) -> Measurement:
        check_choice("code", self.code, coding.CODES)
        prior, leaves = on.prior, leaves_like(on.prior, on.weights, "weights")
        if changed := changed_frozen(prior, leaves):
            raise InputError(
                f"weights differ from the prior in {changed}, which is frozen and so is not written to the "
                "file. Leave that out, to certify the network with the prior's."
            )
        if self.code == "entropy":
            contents = coding.encode(prior, _compressed(on, leaves))
        else:
            contents = coding.encode_floats(prior, leaves, self.code)
        params, details = (
            coding.decode(prior, contents, self.code),
            {"code": self.code, "bytes": len(contents)},
        )
        subject = Networks(prior, (params,), code=contents)
        return Measurement(subject, on.measured(params), _nats(contents), details)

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


def _compressed(on: Evaluation, weights: Sequence[jax.Array]) -> list[Quantised]:
    """Quantise the weights, by a greedy search over each leaf's step and threshold. The file pays for it."""
    prior, leaves = on.prior, jax.tree.leaves(on.prior.mean)
    rows, risk = np.sort(np.random.default_rng(0).permutation(on.sample.rows)[:_SEARCH_ROWS]), on.sample.risk
    search = on._replace(sample=on.sample._replace(rows=rows, risk=risk.trained))
    whitened = {at: _whitened(prior, at, weights[at] - leaves[at]) for at in prior.free}

    @functools.lru_cache(maxsize=2 * len(whitened))
    def coded(position: int, exponent: int, threshold: float) -> tuple[jax.Array, int]:
        leaf = _quantised(whitened[position], exponent, threshold)
        return coding.dequantised(prior, position, leaf), len(coding.leaf_bits(prior, position, leaf))

    def estimate(choices: dict[int, tuple[int, float]]) -> float:
        parts = {position: coded(position, *choice) for position, choice in choices.items()}
        count = search.measured([parts[at][0] if at in parts else leaf for at, leaf in enumerate(leaves)])
        nats = sum(bits for _, bits in parts.values()) * math.log(2)
        # Unlike kl⁻¹, this still falls where the bound is vacuous.
        return float(INEQUALITIES["quadratic"].formula(np, count.rate / risk.maximum, nats, *on.setting[:2]))

    choices = {
        at: (round(4 * math.log2(np.abs(each).max(initial=0) / 16 + 1e-12)), 0.5)
        for at, each in whitened.items()
    }
    least = estimate(choices)
    for step, prune in _MOVES:
        for position in prior.free:
            for sign in (1, -1):
                exponent, threshold = choices[position]
                while (threshold := threshold + sign * prune) > 0.49:
                    tried = choices | {position: (exponent := exponent + sign * step, threshold)}
                    if not (value := estimate(tried)) < least:
                        break
                    choices, least = tried, value
    return [_quantised(whitened[position], *choices[position]) for position in prior.free]


def _whitened(prior: Prior, position: int, distance: jax.Array) -> NDArray[Any]:
    layer = prior.layer_of(position)
    factors = layer.factors(distance.shape)
    return np.where(factors > _SILENT, np.asarray(layer.rotated(distance)) / np.maximum(factors, _SILENT), 0)


def _quantised(whitened: NDArray[Any], exponent: int, threshold: float) -> Quantised:
    exponent = min(max(exponent, -coding.MAX_EXPONENT), coding.MAX_EXPONENT)
    steps = np.clip(
        np.asarray(whitened, np.float64) / 2 ** (exponent / 4), -coding.MAX_LEVEL, coding.MAX_LEVEL
    )
    return Quantised(exponent, np.where(np.abs(steps) < threshold, 0, np.rint(steps)).astype(np.int64))
