"""A certificate in print or in a notebook: its guarantee in a sentence, and a table of its figures."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from nonvacuous.bounds.inequality import KL, MIN_EXAMPLES
from nonvacuous.bounds.rounding import confidence_percent, rounded_up
from nonvacuous.core.errors import printable
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.wording.assumptions import listed

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Certificate, Figures
    from nonvacuous.proof.prior import Prior

VOID = "This run gives no guarantee: its own record says that its rows are not independent draws."
SAMPLERS = {
    "local": "each dense layer's outputs were sampled exactly",
    "weights": "every weight was drawn",
    "mixed": "some dense layers' outputs were sampled exactly, and the other weights drawn",
}
_MAX_CLASSES = 20
_MIN_HEADING = 15

Entries = dict[str, str]
"""A table's entries, by their headings."""


def guarantee_of(stated: Certificate) -> str:
    """State the guarantee in one sentence."""
    if stated.void:
        return VOID
    risk = stated.parts.risk
    confidence = confidence_percent(stated.delta)
    bound = risk.shown(min(stated.bound, risk.maximum), upper=True)
    claim = f"{stated.parts.kind.predictor} {risk.phrase(bound, stated.unit)} from the same distribution"
    if rounded_up(risk.rescaled(stated.bound), 4) >= 1:
        claim += ", which says nothing"
    if stated.bound > risk.maximum:
        claim += f": the bound is {rounded_up(stated.bound, 4):,}"
    return f"With probability at least {confidence}%, {claim}."


def printed(stated: Certificate) -> str:
    """Write the guarantee, any warnings, the figures and the assumptions."""
    lines = [guarantee_of(stated), *cautions(stated.warnings)]
    if not stated.void:
        lines += _aligned(_table(stated))
        lines.append(listed(stated.assumptions))
    return "\n".join(lines)


def in_a_notebook(stated: Certificate) -> str:
    """Write the guarantee, any warnings and the main figures in HTML. The rest is folded away.

    It sets no colours, so it takes those of a light or a dark theme.
    """
    parts = [f"<p><strong>{_escaped(guarantee_of(stated))}</strong></p>"]
    parts += [f"<p>{_escaped(line)}</p>" for line in cautions(stated.warnings)]
    if not stated.void:
        main = main_rows(stated)
        further = {name: value for name, value in _table(stated).items() if name not in main}
        parts.append(_html_table(main))
        if further:
            parts.append(f"<details><summary>Further figures</summary>{_html_table(further)}</details>")
        parts.append(f"<details><summary>What it assumes</summary>{_html_list(stated.assumptions)}</details>")
    # These classes keep MathJax from reading a user's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_table(rows: Entries) -> str:
    left = 'style="text-align: left"'
    lines = [
        f"<tr><th {left}>{_escaped(name)}</th><td {left}>{_escaped(value)}</td></tr>"
        for name, value in rows.items()
    ]
    return f"<table>{''.join(lines)}</table>"


def _html_list(sentences: Iterable[str]) -> str:
    items = [f"<li>{_escaped(sentence)}</li>" for sentence in sentences]
    return f"<ul>{''.join(items)}</ul>"


def _escaped(text: object) -> str:
    return html.escape(printable(str(text)), quote=False)


def prior_in_brief(prior: Prior) -> str:
    """Describe a prior in a line. No array's values are read, so this works under `jit` too."""
    sizes = [np.size(leaf) for leaf in jax.tree.leaves(prior.mean)]
    frozen = sum(size for position, size in enumerate(sizes) if position in prior.frozen)
    facts = [f"{sum(sizes) - frozen:,} weights"]
    if frozen:
        facts.append(f"{frozen:,} more frozen")
    if prior.layers is not None:
        facts.append("structured")
    elif prior.scales is not None:
        facts.append("a scale for each")
    else:
        facts.append(f"dropout {prior.dropout:g}" if prior.dropout else "isotropic")
    facts.append(f"origin {prior.origin!r}")
    if prior.split is not None:
        facts.append(f"learnt from {prior.split.size:,} {prior.split.unit}s")
    return ", ".join(facts)


def main_rows(stated: Certificate) -> Entries:
    """The figures that every display of a certificate has."""
    rows = {f"{stated.unit.title()}s": f"{stated.n:,}"}
    if stated.reference_loss is not None:
        rows["Reference"] = f"scores {stated.parts.risk.alone.shown(stated.reference_loss)} on them"
    return rows | stated.parts.kind.summary(stated)


def inequality_in_words(stated: Certificate) -> str:
    """Name the inequality, with any parameters."""
    if stated.beta:
        return f"{stated.inequality}, at beta = {stated.beta:g}"
    if stated.bernstein:
        centre = stated.parts.risk.shown(stated.bernstein["centre"])
        return f"{stated.inequality}, at the centre {centre} and u = {stated.bernstein['u']:g}"
    return stated.inequality


def _table(stated: Certificate) -> Entries:
    kind, inequality, risk, unit = stated.parts
    rows = main_rows(stated)
    if inequality.name != KL.name:
        rows["Inequality"] = inequality_in_words(stated)
    if stated.member is not None:
        place = f"index {stated.member['index']:,} in {stated.member['of']!r}"
        rows["Candidate"] = f"{place}, which is charged as {stated.candidates:,}"
    if risk.trained.by_class:
        rows |= {name: f"measured error {text}" for name, text in _class_rows(stated).items()}
    too_small = sum(stratum.n < MIN_EXAMPLES for stratum in stated.strata)
    if too_small:
        which = f"{too_small} of the classes" if risk.by_class else "the class"
        rows["Too few"] = f"with under {MIN_EXAMPLES} {unit}s, the bound on {which} is 100%"
    if stated.capped is not None and stated.reference_loss is None:
        about = f", or about {stated.capped * stated.n:,.0f} examples," if unit == "example" else ""
        rows["At the cap"] = f"{stated.capped:.2%} of the rows{about} lose the most"
    if risk != ERROR and stated.guessing_error is not None:
        rows["Guessing"] = risk.guessing(stated.guessing_error, unit)
    if stated.holdout_bound is not None and kind.stored_as != "prior":
        holdout = risk.shown(stated.holdout_bound, upper=True)
        if stated.bernstein:
            holdout += " by kl, and perhaps a lower one by Bernstein's inequality"
        rows["For comparison"] = (
            f"the prior's own network has the holdout bound {holdout}. Decide beforehand which bound to "
            "report; to report the lower one, halve delta"
        )
    return rows


def ordinary_rows(stated: Figures) -> Entries:
    """The figures of a network whose loss on the examples is known exactly."""
    return {
        _on_them(stated): figure(stated, stated.empirical_error),
        "Delta": str(stated.delta),
    }


def stochastic_rows(stated: Figures, loss_bound: float) -> Entries:
    """The figures of a stochastic network, whose loss on the examples is at most `loss_bound`."""
    measured = figure(stated, stated.empirical_error)
    at_most = figure(stated, loss_bound, upper=True)
    return {
        # An inequality with functions spends Monte Carlo's δ on those, and none on the loss itself.
        _on_them(stated): measured if stated.means else f"{measured}, and at most {at_most}",
        "Trials": f"{stated.trials:,}; {SAMPLERS[stated.sampler]}",
        "KL": nats_in_words(stated, "the prior"),
        "Delta": f"{stated.delta}, of which {stated.delta_monte_carlo} is spent on Monte Carlo",
    }


def _on_them(stated: Figures) -> str:
    return f"{stated.bounded.noun} on them"


def class_errors(stated: Figures) -> list[str]:
    """Lines that give each class's measured error. A regression has none."""
    if not stated.classes:
        return []
    return ["Each class's measured error, which is not certified:", *_aligned(_class_rows(stated))]


def _class_rows(stated: Figures) -> Entries:
    """The classes' measured errors. Of many classes, only the worst are listed."""
    measured = [each for each in stated.count.classes if each.trials]
    worst_first = sorted(measured, key=lambda each: -each.errors / each.trials)
    rows = {}
    for label, n, errors, trials in sorted(worst_first[:_MAX_CLASSES]):
        units = f"{stated.unit}s" if n > 1 else stated.unit
        rows[f"Class {label}"] = f"{errors / trials:.2%} on {n:,} {units}"
    if len(measured) > _MAX_CLASSES:
        rows["Other classes"] = f"{len(measured) - _MAX_CLASSES:,}, none worse"
    return rows


def figure(stated: Figures, value: float, *, upper: bool = False) -> str:
    """Write a mean loss: an error to five decimals, and any other loss in its risk's way."""
    if not stated.bounded.zero_one:
        return stated.bounded.shown(value, upper=upper)
    return str(rounded_up(value, 5)) if upper else f"{value:.5f}"


def nats_in_words(stated: Figures, choice: str) -> str:
    """Write KL, and the selection cost of `choice`."""
    kl = rounded_up(stated.kl, 1)
    cost = rounded_up(stated.selection_cost, 1)
    parameters = ", with the inequality's centre and u" if stated.bernstein else ""
    return f"{kl:,} nats, and {cost} for choosing {choice}{parameters}"


def cautions(warnings: Sequence[str]) -> list[str]:
    """Write each warning on a line of its own."""
    return [f"Warning: {printable(each)}" for each in warnings]


def _aligned(rows: Mapping[str, str]) -> list[str]:
    width = max([_MIN_HEADING, *map(len, rows)])
    return [f"  {name:<{width}} {value}" for name, value in rows.items()]
