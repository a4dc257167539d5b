"""The prior's own network, by a bound on examples that it never saw."""

import math
from collections.abc import Mapping
from typing import Any

from nonvacuous.bounds.inequality import BINOMIAL, CHERNOFF, Inequality
from nonvacuous.checks.rechecks import Check, agreement
from nonvacuous.inputs.groups import Unit
from nonvacuous.proof.certificate import Figures, holdout_inequality
from nonvacuous.proof.kind import Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk


class Holdout(Kind):
    """See `nonvacuous.deterministic.holdout`."""

    name, stored_as, risks = "holdout", "prior", "bounded"
    inequalities = {each.name: each for each in (BINOMIAL, CHERNOFF)}

    def valid_inequalities(self, risk: Risk, unit: Unit) -> Mapping[str, Inequality]:
        inequality = holdout_inequality(risk, unit)
        return {inequality.name: inequality}

    def measure(self, on: Evaluation) -> Measurement:
        return Measurement(Networks(on.prior, (on.prior.mean,)), on.measured(on.prior.mean), 0.0)

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return math.log(prior.candidates)

    def check_kl(self, stated: Figures, subject: Networks) -> list[Check]:
        return [agreement("KL", 0.0, stated.kl)]
