"""The kinds that a stored certificate may name."""

from collections.abc import Mapping

from nonvacuous.deterministic.compressed import Occam
from nonvacuous.deterministic.drawn import SingleDraw
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.deterministic.spectral_margin import Margin
from nonvacuous.deterministic.surrogate import Disagreement
from nonvacuous.deterministic.voting import Vote
from nonvacuous.proof.certify import Stochastic
from nonvacuous.proof.kind import Kind

_BUILT_IN: tuple[Kind, ...] = (
    Stochastic(),
    SingleDraw(),
    Vote(),
    Occam(),
    Margin(),
    Holdout(),
    Disagreement(),
)
KINDS: Mapping[str, Kind] = {kind.name: kind for kind in _BUILT_IN}
