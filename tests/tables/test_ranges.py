"""A value far outside the certified range is refused however few the rows, and heavy tails are not."""

import numpy as np
import pytest

from nonvacuous.runs.schema import Numbers, Schema, Times
from nonvacuous.tables.drift import ranges_of

SCHEMA = Schema("y", ("a", "b"), "value", (Numbers("x"),))
DRAWS = {
    "normal": lambda rng, n: rng.normal(37, 0.5, n),
    "uniform": lambda rng, n: rng.random(n),
    "exponential": lambda rng, n: rng.exponential(size=n),
    "lognormal": lambda rng, n: rng.lognormal(10, 2, n),
    "Pareto": lambda rng, n: 1 + rng.pareto(1.5, n),
    "Student": lambda rng, n: rng.standard_t(2, n),
    "mostly zero": lambda rng, n: rng.lognormal(size=n) * (rng.random(n) < 0.1),
}


def range_of(values):
    return ranges_of(SCHEMA, [values])["x"]


@pytest.mark.parametrize("name", DRAWS)
def test_new_rows_of_the_same_distribution_pass(name):
    refused = []
    for rng in map(np.random.default_rng, range(30)):
        certified = DRAWS[name](rng, 400)
        allowed = range_of(certified)
        assert not allowed.excludes(certified).any()
        refused.append(allowed.excludes(DRAWS[name](rng, 10_000)).mean())
    assert np.mean(refused) < 1e-4


def test_one_value_in_other_units_is_outside():
    rng = np.random.default_rng(0)
    incomes = range_of(rng.lognormal(10.5, 0.7, 120))
    assert incomes.excludes(np.array([36_000 * 100, 36_000 / 1000, -999_999])).all()
    assert range_of(DRAWS["normal"](rng, 120)).excludes(np.array([98.6, 0])).all()


def test_the_range_is_round_and_hides_the_extremes():
    values = np.random.default_rng(0).lognormal(10.5, 0.7, 120)
    nudged = np.clip(values, values.min() * 1.001, values.max() * 0.999)
    assert range_of(values) == range_of(nudged)
    assert all(float(f"{each:.2g}") == each for each in range_of(values))


@pytest.mark.parametrize("name", ["uniform", "exponential"])
def test_numbers_that_come_near_zero_may_come_nearer(name):
    rng = np.random.default_rng(0)
    assert not any(range_of(DRAWS[name](rng, 300)).smallest for _ in range(100))


def test_a_date_may_be_later_but_not_by_ages():
    days = np.arange(20_000.0, 20_365)
    allowed = ranges_of(Schema("y", ("a", "b"), "value", (Times("x"),)), [days])["x"]
    assert allowed.excludes(np.array([21_500, 40_000, -330_000])).tolist() == [False, True, True]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_range_hides_a_lone_far_value(sign):
    incomes = np.random.default_rng(0).lognormal(10, 0.4, 400)
    ranges = {range_of(sign * np.append(incomes, richest)) for richest in (6.2e6, 7.3e6, 7.9e6)}
    assert len(ranges) == 1
