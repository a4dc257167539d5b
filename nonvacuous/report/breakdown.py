"""A bound as a sum of parts, rounded so that the printed parts add up to the printed bound."""

import itertools
from decimal import Decimal
from typing import NamedTuple

from nonvacuous.proof.certificate import Certificate
from nonvacuous.report.wording import explained_terms

# As many as `Risk.shown` gives a bound that is not a percentage.
_SIGNIFICANT_DIGITS = 4


class Part(NamedTuple):
    """One term of the sum. `start` and `width` place its bar, in percent of the bound."""

    title: str
    explanation: str
    amount: str
    start: float
    width: float


class Breakdown(NamedTuple):
    """The printed bound, and its parts. It is `vacuous` if it reaches the largest possible loss."""

    bound: str
    parts: list[Part]
    vacuous: bool


def breakdown(stated: Certificate) -> Breakdown:
    """Split the bound into its kind's terms. Those of a vacuous bound are cut off at the largest loss."""
    risk = stated.parts.risk
    bound = risk.shown(min(stated.bound, risk.maximum), upper=True)
    total = Decimal(bound.removesuffix("%").replace(",", ""))
    scale = 100 if risk.zero_one else 1
    suffix = "%" if risk.zero_one else ""
    decimals = 2 if risk.zero_one else _SIGNIFICANT_DIGITS - 1 - total.adjusted()

    # Rounding the running totals, and not each term, leaves no remainder.
    terms = stated.parts.kind.terms(stated)
    running = [scale * Decimal(float(amount)) for amount in itertools.accumulate(terms.values())]
    inner_edges = [round(min(amount, total), decimals) for amount in running[:-1]]
    edges = [Decimal(0), *inner_edges, total]

    parts = []
    spans = itertools.pairwise(edges)
    for (title, explanation), (start, end) in zip(explained_terms(stated), spans, strict=True):
        amount = f"{end - start:,.{max(decimals, 0)}f}{suffix}"
        parts.append(Part(title, explanation, amount, _percent(start, total), _percent(end - start, total)))
    return Breakdown(bound, parts, vacuous=float(total) >= scale * risk.maximum)


def _percent(amount: Decimal, total: Decimal) -> float:
    return round(float(100 * max(amount, Decimal(0)) / total), 2)
