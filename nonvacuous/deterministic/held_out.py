"""The prior's own network, by a bound on examples that it never saw."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nonvacuous.bounds.bernstein import BERNSTEIN
from nonvacuous.bounds.fixed_network import BINOMIAL, CHERNOFF
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Inequality
from nonvacuous.checks.rechecks import Check, agreement
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data
from nonvacuous.inputs.groups import Unit
from nonvacuous.proof.certificate import Figures, holdout_inequality
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.kind import Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run


def holdout(
    model: Model,
    prior: Prior,
    data: Data,
    *,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    inequality: str | None = None,
    independent: bool = False,
) -> Run:
    """Certify the network `prior.mean` on the rows that it never saw.

    Mistakes on independent rows get the Clopper–Pearson limit. Any other loss, or a group's mean, gets
    kl⁻¹(L̂, ln(1/δ)/n).

    Args:
        model: A Linen, NNX or Equinox module, or a function `apply(params, x)`.
        prior: From `Prior.learn`; or `Prior.declared(weights)`, if the examples played no part in training or
            choosing those weights.
        data: The features and labels. For a learnt prior, all that it was split from: its rows are left out.
        delta: δ, the probability that the certificate is false.
        risk: What to bound, from `nonvacuous.risks`.
        groups: Each row's group, such as its patient, if only the groups are independent.
        inequality: "bernstein", for a gain or a loss with a small spread. By default, the one named above.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused.

    Returns:
        The run. Its `params` are `prior.mean`.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> weights, _ = nv.train(model, prior, data, key=key)
    >>> fresh = np.random.default_rng(1).uniform(-1, 1, (1000, 4))
    >>> held_out = (fresh, fresh[:, 0] > fresh[:, 1])
    >>> nv.deterministic.holdout(model, nv.Prior.declared(weights), held_out).certificate.bound < 0.2
    True
    """
    certificate, network = certify_as(
        Holdout(),
        model,
        prior,
        data,
        risk=risk,
        groups=groups,
        delta=delta,
        inequality=inequality,
        independent=independent,
    )
    return Run(certificate, network)


class Holdout(Kind):
    """The network at the prior's mean, which was fixed before the bound's rows were seen."""

    name = "holdout"
    inequalities = {BINOMIAL.name: BINOMIAL, CHERNOFF.name: CHERNOFF, BERNSTEIN.name: BERNSTEIN}
    risks = "bounded"
    stored_as = "prior"

    def valid_inequalities(self, risk: Risk, unit: Unit) -> Mapping[str, Inequality]:
        inequality = holdout_inequality(risk, unit)
        return {inequality.name: inequality, BERNSTEIN.name: BERNSTEIN}

    def measure(self, on: Evaluation) -> Measurement:
        return Measurement(Networks(on.prior, (on.prior.mean,)), on.measured(on.prior.mean), kl=0.0)

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return math.log(prior.candidates)

    def check_kl(self, stated: Figures, subject: Networks) -> list[Check]:
        return [agreement("KL", 0.0, stated.kl)]
