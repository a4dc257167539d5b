"""The range that a column's numbers may have in a later file. It is wide and round, and holds no one's value.

It only decides when to refuse a prediction, and never what is predicted. So every row may help to set it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nonvacuous.runs.schema import Scaled, Schema, Times
from nonvacuous.tables.examples import Values

# The certified range is extended by this many times its width on either side.
_WIDTHS = 5
# A heavy tail may reach further, but by no more than this factor.
_MAX_FACTOR = 50
# Positive numbers keep clear of 0 if n times their least is over this many medians. Numbers that are spread
# evenly down to 0 do that once in a thousand columns.
_CLEAR_OF_ZERO = 14
# For a run that stores no range, in standard deviations.
_DEVIATIONS = 50


class Range(NamedTuple):
    """From `low` to `high`, without the numbers other than 0 whose size is under `smallest`."""

    low: float
    high: float
    smallest: float = 0.0

    def excludes(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        is_tiny = (np.abs(values) < self.smallest) & (values != 0)
        return np.asarray((values < self.low) | (values > self.high) | is_tiny)


def ranges_of(schema: Schema, values: Values) -> dict[str, Range]:
    """The range of each column of numbers, times or durations."""
    pairs = zip(schema.columns, values, strict=True)
    return {field.name: _range(each, field) for field, each in pairs if isinstance(field, Scaled)}


def range_around(field: Scaled) -> Range:
    return Range(field.centre - _DEVIATIONS * field.scale, field.centre + _DEVIATIONS * field.scale)


def _range(values: NDArray[Any], field: Scaled) -> Range:
    least, most = float(np.nanmin(values)), float(np.nanmax(values))
    margin = _WIDTHS * (most - least or abs(most) or 1)
    if isinstance(field, Times):
        # Their 0 is arbitrary, so their sizes mean nothing.
        return Range(_down(least - margin, margin), -_down(-most - margin, margin))
    sizes = np.abs(values[:: max(1, len(values) // 10_000)].astype(np.float64))
    typical = float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 1.0
    # A tail that has reached k times the typical size may well reach k times further.
    low = min(least - margin, least * min(-least / typical, _MAX_FACTOR) if least < 0 else least)
    high = max(most + margin, most * min(most / typical, _MAX_FACTOR) if most > 0 else most)
    is_positive = least / typical > _CLEAR_OF_ZERO / np.count_nonzero(~np.isnan(values))
    smallest = least * min(0.1, least / typical) if is_positive else 0
    return Range(_down(low, margin), -_down(-high, margin), _down(smallest, smallest) if smallest else 0.0)


def _down(value: float, size: float) -> float:
    """Round down to a multiple of the power of ten that is next below `size`."""
    step = 10.0 ** max(math.floor(math.log10(size)), -300)
    return float(f"{math.floor(value / step) * step:.15g}")
