"""Bounds for one network that has no posterior: held out from the examples, or one of a countable class."""

import math

from scipy.special import betainccinv

from nonvacuous.bounds.inequality import Inequality, Setting
from nonvacuous.bounds.inversion import kl_inverse_on_host
from nonvacuous.bounds.rounding import UP, as_bound


class OnHost(Inequality):
    """An inequality that is never trained on. Its formula works in float64, and rounds up by itself."""

    is_theorem = True

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        return as_bound(self.estimate(error, nats, setting))


def _chernoff(error: float, nats: float, n: float, delta: float) -> float:
    """kl⁻¹(L̂, (nats + ln(1/δ))/n), where `nats` is the price of picking the network."""
    return kl_inverse_on_host(min(1, error * UP), (nats - math.log(delta)) / n * UP)


def _binomial(error: float, nats: float, n: float, delta: float) -> float:
    """The exact binomial (Clopper–Pearson) upper limit. The nats of picking among candidates divide δ."""
    errors = round(error * n)
    if errors == n:
        return 1.0
    limit = float(betainccinv(errors + 1, int(n) - errors, delta * math.exp(-nats)))
    # This covers the error of SciPy's inversion.
    return min(1.0, limit * (1 + 1e-9))


CHERNOFF = OnHost("kl", _chernoff)
BINOMIAL = OnHost("binomial", _binomial)
