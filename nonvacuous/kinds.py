"""What it takes to define a kind of certificate, and the built-in kinds that have a posterior."""

from nonvacuous.deterministic.drawn import SingleDraw, Vote
from nonvacuous.proof.counts import Count
from nonvacuous.proof.figures import Figures
from nonvacuous.proof.kind import Check, Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.stochastic import Stochastic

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
