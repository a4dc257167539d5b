"""Rounding a certificate's figures so that they never flatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

BOUND_DECIMALS = 6
# Multiplying by this covers the rounding in a handful of float64 operations on positive numbers.
UP = 1 + 1e-14
# Exact for any float, and independent of the caller's decimal settings.
_EXACT = Context(prec=800)


def as_bound(value: float) -> float:
    """Round a bound up to the six decimals that a certificate stores."""
    return float(rounded_up(value, BOUND_DECIMALS))


def rounded_up(value: float, decimals: int) -> Decimal:
    """Round a figure up, as a bound must be before it is printed.

    Args:
        value: The figure, which is read as Python prints it.
        decimals: How many to keep.

    Returns:
        The least number with so many decimals that is not below it.

    >>> from nonvacuous.bounds.rounding import rounded_up
    >>> print(rounded_up(0.12301, 3), rounded_up(0.123, 3))
    0.124 0.123
    """
    return _as_printed(value).quantize(Decimal(f"1e-{decimals}"), ROUND_CEILING, _EXACT)


def significant_up(value: float, digits: int) -> Decimal:
    """Round a figure up to so many significant digits."""
    upward = Context(prec=digits, rounding=ROUND_CEILING)
    return upward.create_decimal(_as_printed(value)).normalize(_EXACT)


def confidence_percent(delta: float) -> str:
    """Write the confidence 100(1 − δ), rounded down.

    Args:
        delta: δ, the probability that a certificate is false.

    Returns:
        The percentage, with eight decimals at most.

    >>> from nonvacuous.bounds.rounding import confidence_percent
    >>> confidence_percent(0.035), confidence_percent(1e-30)
    ('96.5', '99.99999999')
    """
    percent = _EXACT.multiply(100, _EXACT.subtract(1, _as_printed(delta)))
    return f"{percent.quantize(Decimal('1e-8'), ROUND_FLOOR, _EXACT).normalize(_EXACT):f}"


def mean_bound(bounds: Sequence[float], maximum: float = 1, minimum: float = 0) -> float:
    """The mean of stored bounds, rounded up to their decimals, and then scaled exactly to this range."""
    in_last_places = [int(_EXACT.scaleb(rounded_up(each, BOUND_DECIMALS), BOUND_DECIMALS)) for each in bounds]
    mean_in_last_places = math.ceil(Fraction(sum(in_last_places), len(bounds)))
    mean = _EXACT.scaleb(mean_in_last_places, -BOUND_DECIMALS)
    width = _EXACT.subtract(_as_printed(maximum), _as_printed(minimum))
    return float(_EXACT.fma(mean, width, _as_printed(minimum)))


def _as_printed(value: float) -> Decimal:
    return Decimal(repr(float(value)))
