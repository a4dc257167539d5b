"""What `Certificate.explain` says: the terms of the bound, where its nats go, and what to try next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from nonvacuous.bounds.inequality import Inequality
from nonvacuous.wording.summary import cautions, class_errors, printed

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Certificate, Figures

_BAR_WIDTH = 30
_MAX_LAYERS = 8


class _Text(str):
    """Shows as it prints, at a prompt and in a notebook too."""

    def __repr__(self) -> str:
        return str(self)


def explained(stated: Certificate) -> str:
    """Say what the bound is made of, how it compares with guessing, and what to try next."""
    if stated.void:
        return _Text(printed(stated))
    kind, inequality, risk, unit = stated.parts
    decimals = max(0, 4 - math.floor(math.log10(risk.width)))
    lines = ["The bound is the sum of:", *_bars(kind.terms(stated), decimals)]
    if stated.risk.get("weight") == 1:
        lines.append(_on_the_gain(stated))
    lines += class_errors(stated)
    if stated.guessing_error is not None:
        sentence = risk.guessing(stated.guessing_error, unit)
        # Always answering one class scores 0 on that class, so its bound is not compared with guessing.
        # Nor is an excess, which is compared with its reference.
        if stated.bound >= stated.guessing_error and risk.trained == risk == risk.alone:
            sentence += " The bound is no better than always guessing."
        lines.append(sentence)
    lines += kind.advice(stated, inequality)
    lines += cautions(stated.warnings)
    return _Text("\n".join(lines))


def _on_the_gain(stated: Figures) -> str:
    if stated.bound < 0:
        return "The bound is below 0, which proves a gain over the reference."
    if stated.empirical_error < 0:
        return (
            "The model beats the reference on these examples, but the bound does not prove it for new ones."
        )
    return "The model does not beat the reference, even on these examples."


def _bernstein_terms(stated: Figures, record: Mapping[str, Any]) -> dict[str, float]:
    eta = record["u"] / (record["limit"] - record["centre"])
    complexity = max(stated.nats - math.log(stated.setting.delta), 0) / (eta * stated.n)
    terms = {
        _measured_loss(stated): stated.empirical_error,
        "Spread of the losses": record["sample_mean"] - stated.empirical_error,
    }
    if "lower" in record:
        terms["Monte Carlo slack"] = max(stated.bound - record["sample_mean"] - complexity, 0)
    return terms | {"Complexity": max(stated.bound - sum(terms.values()), 0)}


def ordinary_terms(stated: Figures) -> dict[str, float]:
    """The amounts that add up to the bound, where the loss on the examples is known exactly."""
    if stated.bernstein:
        return _bernstein_terms(stated, stated.bernstein)
    return {
        _measured_loss(stated): stated.empirical_error,
        "Complexity": max(stated.bound - stated.empirical_error, 0),
    }


def stochastic_terms(stated: Figures, loss_bound: float) -> dict[str, float]:
    """The amounts that add up to the bound, where the loss on the examples is at most `loss_bound`."""
    if stated.means:
        # What an inequality of the user's own adds to the loss cannot be told apart.
        return ordinary_terms(stated)
    return {
        _measured_loss(stated): stated.empirical_error,
        "Monte Carlo slack": loss_bound - stated.empirical_error,
        "Complexity": max(stated.bound - loss_bound, 0),
    }


def _measured_loss(stated: Figures) -> str:
    return f"{stated.bounded.noun} on the {stated.unit}s"


def stochastic_advice(stated: Figures, inequality: Inequality, loss_bound: float) -> list[str]:
    """Say where a stochastic certificate's nats go, and how its bound might be lowered."""
    confidence_cost = inequality.confidence_cost(stated.setting)
    if confidence_cost is None:
        return []
    nats = _largest_layers(stated)
    nats["Choosing the prior, m and u" if stated.bernstein else "Choosing the prior"] = stated.selection_cost
    nats["Confidence"] = confidence_cost
    lines = ["The complexity comes from these nats:", *_bars(nats, decimals=1), "What to try next:"]
    return lines + [f"  - {step}" for step in _next_steps(stated, confidence_cost, loss_bound)]


def _largest_layers(stated: Figures) -> dict[str, float]:
    if not stated.kl_by_layer:
        return {"KL": stated.kl}
    layers = sorted(stated.kl_by_layer.items(), key=lambda item: -item[1])
    nats = {f"KL of {name}": kl for name, kl in layers[:_MAX_LAYERS]}
    others = [kl for _, kl in layers[_MAX_LAYERS:]]
    if others:
        nats[f"KL of {len(others)} more"] = sum(others)
    return nats


def _next_steps(stated: Figures, confidence_cost: float, loss_bound: float) -> Iterator[str]:
    terms = stochastic_terms(stated, loss_bound)
    slack = terms["Monte Carlo slack"]
    complexity = terms["Complexity"]
    is_excess = stated.reference_loss is not None
    error = stated.empirical_error - stated.minimum
    guess = None if is_excess or stated.guessing_error is None else stated.guessing_error - stated.minimum
    holdout = stated.holdout_bound
    noun = stated.bounded.noun.lower()

    if guess and error > 0.9 * guess:
        yield (
            "The network hardly beats guessing, even on these examples. Check that the features say "
            "something about the labels, and that they are scaled to about 1."
        )
        if stated.capped and holdout is None:
            yield "A target that is far from 1 in size needs Prior.learn, or the MLP's centre= and scale=."
    elif guess and stated.bound - stated.minimum >= guess:
        yield "The network beats guessing on these examples, but the bound does not prove it for new ones."

    if error > complexity and not is_excess:
        yield f"The {noun} outweighs the complexity. Try longer training, a wider network or better features."
    elif stated.kl < stated.selection_cost + confidence_cost:
        yield f"The complexity is mostly the price of having {stated.n:,} {stated.unit}s. More would cut it."
    else:
        cause = "The complexity is mostly KL" if is_excess else f"The complexity outweighs the {noun}"
        yield (
            f"{cause}. Try more {stated.unit}s, longer training or a smaller "
            "network, starting with the layer that has the most KL."
        )

    if holdout is None and complexity > 0.02 * stated.width:
        yield "A prior learnt on a part of the rows (Prior.learn, --prior learnt) is usually much tighter."
    elif holdout is not None and holdout <= stated.bound:
        yield "PAC-Bayes bought nothing here: the prior's own network has the lower bound."

    if stated.bounded.suits_bernstein and not stated.bernstein:
        yield 'For a loss like this, inequality="bernstein" is usually tighter.'
    if slack > 0.03 * abs(stated.bound) and slack > 0.0005 * stated.width:
        yield "More trials would cut the Monte Carlo slack: four times as many halve it."
    yield "Decide on the prior's rows or on other data. The best of K certificates needs delta/K for each."


def _bars(amounts: dict[str, float], decimals: int) -> list[str]:
    """Draw named amounts as lines of text, each with a bar for its share of their sizes' sum."""
    total = sum(map(abs, amounts.values())) or 1
    texts = {name: f"{amount:,.{decimals}f}" for name, amount in amounts.items()}
    name_width = max(map(len, texts))
    text_width = max(map(len, texts.values()))
    lines = []
    for name, amount in amounts.items():
        bar = ("-" if amount < 0 else "#") * round(_BAR_WIDTH * abs(amount) / total)
        lines.append(f"  {name:<{name_width}}  {texts[name]:>{text_width}}  {bar}".rstrip())
    return lines
