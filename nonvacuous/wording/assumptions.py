"""The sentences on what a guarantee depends on, which no test on the data can prove."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nonvacuous.core.errors import abridged, printable
from nonvacuous.core.trees import branches
from nonvacuous.inputs.groups import Unit
from nonvacuous.inputs.parameters import Origin
from nonvacuous.risks.zero_one import ERROR

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Parts
    from nonvacuous.proof.prior import Prior

_INDEPENDENT: dict[Unit, str] = {
    "example": "The examples are independent draws from the distribution that the network will meet.",
    "group": "The groups are independent draws from the distribution that the network will meet. The rows of "
    "one group need not be independent.",
}
DECLARED_INDEPENDENT = (
    "The author declared that the {}s are independent. That is the author's word, and overrules the checks."
)
_SETTINGS_FIXED = (
    "The model, the preparation of its features, the prior's seed and delta were fixed without seeing these "
    "examples, apart from the choices that were charged."
)
_RISK_FIXED = (
    "The risk, with any class, cap or costs, and the way of grouping rows were fixed beforehand too."
)
_BETA_FIXED = "Catoni's beta was fixed without seeing these examples."
_BY_ORIGIN: dict[Origin, str] = {
    "zero": "No example that the network will meet is longer than the radius, which was known beforehand.",
    "function": "The initialiser that gave the prior's mean does not depend on these examples.",
    "declared": (
        "The weights that the prior was given do not depend on these examples, as its author declared."
    ),
}
CLOSED_OVER = (
    "The model holds arrays besides its parameters. They are outside KL, and do not depend on these examples."
)
OWN_PART = "The {} {!r} is its author's own, and is valid. This library has not proved it."
_OWN_DISTRIBUTION = (
    "The posterior's distribution {!r} is its author's own, and its KL is not below that of its draws. This "
    "library has not proved it."
)
_MAX_FROZEN_NAMES = 4


def assumptions_of(
    parts: Parts, prior: Prior, holds_arrays: bool, independent: bool, distribution: str | None
) -> tuple[str, ...]:
    """List what a guarantee depends on.

    Args:
        parts: The certificate's kind, inequality, risk and unit.
        prior: What the predictor is measured from.
        holds_arrays: Whether the model closes over arrays besides its parameters.
        independent: Whether the user declared the examples independent.
        distribution: The name of the posterior's distribution, if that is the user's own.
    """
    declared = [DECLARED_INDEPENDENT.format(parts.unit)] if independent else []
    closed_over = [CLOSED_OVER] if holds_arrays else []
    if not parts.kind.labelled:
        return (*parts.kind.assumptions, *declared, *closed_over)

    sentences = [_INDEPENDENT[parts.unit], *declared, _SETTINGS_FIXED]
    if parts.risk != ERROR or parts.unit == "group":
        sentences.append(_RISK_FIXED)
    if prior.origin in _BY_ORIGIN:
        sentences.append(_BY_ORIGIN[prior.origin])
    sentences += closed_over
    sentences += parts.kind.assumptions
    sentences += prior.family.assumptions
    if prior.pretrained:
        sentences.append(prior.pretrained.assumption)
    if parts.inequality.fixed_beta is not None:
        sentences.append(_BETA_FIXED)
    return (*sentences, *_on_split_and_frozen(prior), *_on_own_parts(parts, distribution))


def _on_split_and_frozen(prior: Prior) -> list[str]:
    sentences = []
    if prior.split is not None:
        others = f"{prior.split.size:,} other {prior.split.parts}"
        sentences.append(f"The prior learnt only from the {others} that a random split set aside.")
    if prior.frozen:
        names = abridged(branches(prior.mean, prior.frozen), _MAX_FROZEN_NAMES)
        sentences.append(f"The frozen arrays ({names}) are outside KL, and do not depend on these examples.")
    return sentences


def _on_own_parts(parts: Parts, distribution: str | None) -> list[str]:
    sentences = []
    if not type(parts.kind).__module__.startswith("nonvacuous."):
        sentences.append(OWN_PART.format("kind", parts.kind.name))
    if parts.has_own_inequality:
        sentences.append(OWN_PART.format("inequality", parts.inequality.name))
    if distribution is not None:
        sentences.append(_OWN_DISTRIBUTION.format(distribution))
    return sentences + parts.risk.assumptions


def listed(assumptions: Sequence[str]) -> str:
    """Write assumptions as a list under a heading."""
    return "\n".join(["It assumes:", *(f"  - {printable(each)}" for each in assumptions)])
