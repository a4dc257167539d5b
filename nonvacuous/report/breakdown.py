"""A bound as a sum of parts, rounded so that the printed parts add up to the printed bound."""

import itertools
from decimal import Decimal
from typing import NamedTuple

from nonvacuous.proof.certificate import Certificate
from nonvacuous.report.wording import explained_terms

# As many as `Risk.shown` gives a bound that is not a percentage.
_SIGNIFICANT_DIGITS = 4


class Part(NamedTuple):
    """One term of the sum. `start` and `width` place its bar, in percent of the track."""

    title: str
    explanation: str
    amount: str
    start: float
    width: float


class Breakdown(NamedTuple):
    """The printed bound, its parts and their `total`. It is `vacuous` if it reaches the largest loss."""

    bound: str
    parts: list[Part]
    total: Part
    vacuous: bool


def breakdown(stated: Certificate) -> Breakdown:
    """Split the bound into its kind's terms. Those of a vacuous bound are cut off at the largest loss."""
    risk = stated.parts.risk
    bound = risk.shown(min(stated.bound, risk.maximum), upper=True)
    total = Decimal(bound.removesuffix("%").replace(",", ""))
    suffix = "%" if bound.endswith("%") else ""
    scale = 100 if suffix else 1
    decimals = 2 if suffix else _SIGNIFICANT_DIGITS - 1 - total.adjusted()

    # Rounding the running totals, and not each term, leaves no remainder.
    terms = stated.parts.kind.terms(stated)
    running = [scale * Decimal(float(amount)) for amount in itertools.accumulate(terms.values())]
    inner_edges = [round(min(amount, total), decimals) for amount in running[:-1]]
    edges = [Decimal(0), *inner_edges, total]

    # A gain's first term is negative, so the track starts below 0.
    lowest = min(edges)
    track = max(edges) - lowest or Decimal(1)

    def part(title: str, explanation: str, start: Decimal, end: Decimal) -> Part:
        amount = f"{end - start:,.{max(decimals, 0)}f}{suffix}"
        left = _percent(min(start, end) - lowest, track)
        return Part(title, explanation, amount, left, _percent(abs(end - start), track))

    spans = zip(explained_terms(stated), itertools.pairwise(edges), strict=True)
    parts = [part(*words, *span) for words, span in spans]
    is_vacuous = float(total) >= scale * risk.maximum
    return Breakdown(bound, parts, part("", "", Decimal(0), total), is_vacuous)


def _percent(amount: Decimal, track: Decimal) -> float:
    return round(float(100 * amount / track), 2)
