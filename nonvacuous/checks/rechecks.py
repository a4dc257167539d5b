"""Comparing what `verify` measures again with what a certificate states."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from nonvacuous.bounds.inequality import monte_carlo_bound
from nonvacuous.core.errors import InputError, printable
from nonvacuous.core.hashing import sketch
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import Groups
from nonvacuous.wording.summary import figure

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Figures
    from nonvacuous.proof.counts import Count

# The probability that fresh draws fail an honest run.
FALSE_ALARM = 1e-6
INDEPENDENCE = "Independence"
"""The name of the checks that, by not passing, say that the bound is void."""
_MIN_FRESH_TRIALS = 20_000
_MAX_FRESH_TRIALS = 3_000_000


class Check(NamedTuple):
    """One thing that was recomputed. `passed` is None where it could not be."""

    name: str
    passed: bool | None
    detail: str

    def __str__(self) -> str:
        """Print it on one line, escaped, so that no text from a folder can pass for a verdict."""
        mark = {True: "ok", False: "FAILED", None: "skipped"}[self.passed]
        return f"{mark:<8}{self.name}: {printable(self.detail)}"


def agreement(name: str, ours: float, stated: float, tolerance: float = 1e-12) -> Check:
    """Compare a recomputed amount of nats with the stated one. Other machines' logarithms may differ."""
    if math.isclose(ours, stated, rel_tol=tolerance, abs_tol=tolerance):
        return Check(name, True, f"{ours:.6f} nats")
    return Check(name, False, f"{ours:.6f} nats, but it states {stated!r}")


def counted_again(stated: Figures, counts: Sequence[Count], *expected: Sequence[float]) -> Check:
    """Compare ordinary networks' losses with the stated ones.

    Args:
        stated: The certificate.
        counts: What was measured again, for each network.
        expected: Further lists, each with a total loss for each network, which must agree too.
    """
    members = len(counts)
    allowed = tolerance(stated, stated.n)
    errors = [count.errors for count in counts]
    gaps = [abs(sum(errors) - stated.errors) / members]
    gaps += [np.abs(np.subtract(errors, each)).max() for each in expected]
    agree = bool(max(gaps) <= allowed)

    by_class = zip(*(count.classes for count in counts), strict=True)
    for ours, theirs in zip(by_class, stated.count.classes, strict=False):
        gap = abs(sum(member.errors for member in ours) - theirs.errors) / members
        agree &= gap <= stated.n // 10_000 + 1e-6 * ours[0].n
    capped = sum(count.capped or 0 for count in counts) / members
    agree &= abs(capped - (stated.capped or 0)) <= 1e-3 + 1 / stated.n

    for now, then in zip(counts[0].means, stated.means, strict=False):
        agree &= abs(now - then) <= 2 * allowed / stated.n / stated.width + 1e-9

    noun = "errors" if stated.bounded.zero_one else "lost in all"
    detail = f"{sum(errors):,.10g} {noun}, against {stated.errors:,.10g} stated"
    if agree and stated.bound < 0 <= _bound_from(counts[0], stated):
        return Check("Error", None, f"{detail}; that is within rounding, but the bound is then not below 0")
    return Check("Error", bool(agree), f"{detail}; each may differ by {allowed:.3g}")


def _bound_from(count: Count, stated: Any) -> float:
    """The bound that a recount gives. A gain's sign is its whole claim, so no tolerance may decide that."""
    recounted = copy.copy(stated)
    vars(recounted).update(errors=count.errors, means=count.means or stated.means)
    try:
        return float(recounted.implied_bound())
    except InputError:
        # Its inequality was not given, which the check of the bound reports.
        return float(stated.bound)


def tolerance(stated: Figures, n: int) -> float:
    """By how much another machine's rounding may change the total loss on n units.

    Rounding may tip an example that lies on the boundary between two classes. It also moves a loss that is
    not a whole number a little.
    """
    risk = stated.bounded
    tipped = n // 10_000
    if risk.zero_one and not risk.by_class and stated.unit == "example":
        return risk.maximum * tipped
    moved = n * (1e-6 if risk.classifies and not risk.suits_bernstein else 1e-4)
    return risk.width * (tipped + moved)


def fresh_trials(stated: Figures) -> int:
    """How many trials to repeat. A folder that states few must not thereby blunt the check of its error."""
    return min(max(stated.trials, _MIN_FRESH_TRIALS), _MAX_FRESH_TRIALS)


class _Estimate(NamedTuple):
    """A Monte Carlo estimate of a mean loss in [0, 1]."""

    rate: float
    trials: int


def sampled_again(stated: Figures, fresh: Count) -> Check:
    """Compare fresh Monte Carlo trials with the stated ones. They agree if their intervals meet."""
    # A comparison can fail by either end of two intervals. Each side figure has one, as does the total.
    level = FALSE_ALARM / 4 / (2 + len(stated.classes) + len(stated.means))
    detail = (
        f"{figure(stated, fresh.rate)} in {fresh.trials:,} fresh trials, "
        f"against {figure(stated, stated.empirical_error)} stated"
    )
    for name, (then, now) in _side_figures(stated.count, fresh).items():
        if abs(then.rate - now.rate) > _allowed_gap(then, now, level):
            return Check("Error", False, f"{detail}; {name} has {now.rate:.5f}, not {then.rate:.5f}")
    if stated.bounded.by_class:
        # A balanced error's trials are not alike in weight, so it is judged by its classes alone.
        return Check("Error", True, f"{detail}; each class agrees")

    then = _Estimate(max(stated.bounded.rescaled(stated.count.rate), 0), stated.trials)
    now = _Estimate(max(stated.bounded.rescaled(fresh.rate), 0), fresh.trials)
    allowed = stated.width * _allowed_gap(then, now, level)
    agree = abs(fresh.rate - stated.empirical_error) <= allowed
    detail += f"; the tolerance is {figure(stated, allowed)}"
    if 0 < -stated.bound < allowed:
        detail += ", which exceeds the gain, so that rests on the stated trials"
    return Check("Error", agree, detail)


def _side_figures(stated: Count, fresh: Count) -> dict[str, tuple[_Estimate, _Estimate]]:
    """The stated and the fresh estimate of the classes' errors, the functions' means and the capped share."""
    pairs = {}
    for number, (was, is_now) in enumerate(zip(stated.means, fresh.means, strict=False)):
        pairs[f"function {number}"] = (_Estimate(was, stated.trials), _Estimate(is_now, fresh.trials))
    for then, now in zip(stated.classes, fresh.classes, strict=False):
        if then.trials and now.trials:
            pairs[f"class {then.label}"] = (
                _Estimate(then.errors / then.trials, then.trials),
                _Estimate(now.errors / now.trials, now.trials),
            )
    if fresh.capped is not None:
        pairs["the share at the cap"] = (
            _Estimate(stated.capped or 0, stated.trials),
            _Estimate(fresh.capped, fresh.trials),
        )
    return pairs


def _allowed_gap(first: _Estimate, second: _Estimate, level: float) -> float:
    """The distance between two estimates at which their confidence intervals just meet."""

    def upwards(rate: float, trials: int) -> float:
        return monte_carlo_bound(rate * trials, trials, level) - rate

    low, high = sorted((first, second))
    return upwards(low.rate, low.trials) + upwards(max(1 - high.rate, 0), high.trials)


def sketch_of(examples: Examples, groups: Groups) -> tuple[float, ...] | None:
    """A fingerprint of the examples that rounding hardly changes, if the features are one array of floats."""
    x, y = examples
    if not (isinstance(x, np.ndarray | jax.Array) and x.dtype.kind == "f"):
        return None
    # One number for each row keeps this quick on a large array.
    rows = np.asarray(x).reshape(len(x), -1)
    direction = np.cos(np.arange(rows.shape[1]) ** 2).astype(np.float32)
    arrays = [rows @ direction, y]
    if groups is not None:
        arrays.append(groups)
    return tuple(sketch(arrays))
