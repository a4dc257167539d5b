"""What it takes to define a kind of certificate, and the built-in kinds that have a posterior."""

from nonvacuous.checks.rechecks import Check
from nonvacuous.deterministic.drawn import SingleDraw
from nonvacuous.deterministic.voting import Vote
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.certify import Stochastic
from nonvacuous.proof.counts import Count
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks

__all__ = [
    "Check",
    "Count",
    "Details",
    "Evaluation",
    "Figures",
    "Kind",
    "Measurement",
    "Networks",
    "SingleDraw",
    "Stochastic",
    "Vote",
]
