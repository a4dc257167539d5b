"""Plain words for a certificate's risk, predictor and terms. A user's own keep the names that they have."""

import math
import re
from typing import NamedTuple

from nonvacuous.core.errors import abridged
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Kind
from nonvacuous.report.data_file import DataFile
from nonvacuous.risks.by_class import BalancedError, ClassError
from nonvacuous.risks.costs import Cost
from nonvacuous.risks.differences import Excess
from nonvacuous.risks.likelihood import LogLoss
from nonvacuous.risks.quantities import AbsoluteError, SquaredError
from nonvacuous.risks.risk import Risk, exactly
from nonvacuous.risks.zero_one import ZeroOneError

_MAX_NAMES = 6
# Some sentences, and then one that names an option. What is in quotation marks is the user's own text.
_THEN_ADVICE = re.compile(r"""((?:[^'"]|'[^']*'|"[^"]*")*?\.) [A-Z][^.]* --[a-z]""")

_PREDICTORS = {
    "stochastic": "A neural network with random noise in its weights. The noise is drawn afresh for each "
    "prediction, so one case may get different answers. The bound allows for that.",
    "single-draw": "One ordinary neural network, picked from random variants of a trained one. "
    "It always gives a case the same answer.",
    "vote": "Several ordinary neural networks, which vote. They always give a case the same answer.",
    "occam": "One ordinary neural network, compressed into a short file. "
    "It always gives a case the same answer.",
    "margin": "One ordinary neural network. It always gives a case the same answer.",
    "holdout": "One ordinary neural network, tested on cases that it was not trained on. "
    "It always gives a case the same answer.",
    "disagreement": "One ordinary neural network, which always gives a case the same answer. It was compared "
    "with a reference model that has a certificate of its own.",
}

_LUCKY_SAMPLE = "Allowance for a limited sample"
# By the names that `Kind.terms` gives.
_TERMS = {
    "Members' error": (
        "Measured on the data",
        "The error rate of the networks that vote, taken one at a time and averaged.",
    ),
    "Margin loss": (
        "Measured on the data",
        "The share of cases that the model got wrong, or got right only narrowly.",
    ),
    "Monte Carlo slack": (
        "Allowance for the model's noise",
        "The measurement tried a limited number of random draws of the noise, which may have been lucky.",
    ),
    "Spread of the losses": (
        "Allowance for uneven results",
        "The more the results differ from case to case, the less their average can be trusted.",
    ),
    "Complexity": (
        _LUCKY_SAMPLE,
        "New cases may be harder than those measured, and training may have fitted the model to these very "
        "cases. The theorem says how much to add for both.",
    ),
    "Doubling, for the vote": (
        "Allowance for voting",
        "A vote is wrong only if at least half of its networks are, so it errs at most twice as often as "
        "they do. This doubles the parts above.",
    ),
    "The surrogate's bound": (
        "The reference model's bound",
        "A second model has this bound on its error rate, by a certificate of its own.",
    ),
    "Disagreement on the inputs": (
        "Measured disagreement",
        "How often the two models gave different answers on fresh cases. Each of those counts as a mistake.",
    ),
    "Sampling slack": (_LUCKY_SAMPLE, "The two may disagree more often on new cases than on those measured."),
}

# Each word's pattern, and its entry.
_GLOSSARY = {
    "beta": ("Beta", "A setting of the formula that gives the bound."),
    "centre": ("Centre, u", "Settings of the formula that gives the bound."),
    "charged|for choosing": (
        "Charged",
        "Paid for in the bound. Where the best of several options was picked, the bound is raised enough to "
        "cover that choice.",
    ),
    "delta": (
        "Delta",
        "The chance allowed for the bound to be false through bad luck: 1 minus the confidence.",
    ),
    "density ratio": ("Density ratio", "How far the chosen network lies from the prior. Further costs more."),
    "distribution": (
        "Distribution",
        "The population that cases come from, with the way that they are collected and measured.",
    ),
    "examples?": ("Example", "One case, such as one row of a table."),
    "features?": ("Features", "The inputs of a case, as the numbers that the model is given."),
    "frozen": ("Frozen", "Left as it was, and not trained."),
    "independent": (
        "Independent",
        "Unrelated: one case says nothing special about another. Copies of a row, or several visits by one "
        "patient, are not independent.",
    ),
    "inequality": ("Inequality", "The theorem whose formula turns the measurements into the bound."),
    "KL": ("KL", "How far training moved the model from the prior. Further costs more."),
    "log-loss": ("Log-loss", "How surprised the model is by the true answer. Lower is better."),
    "margin": ("Margin", "By how much the right answer's score beats the next best."),
    "Monte Carlo|trials": (
        "Monte Carlo, trials",
        "Measuring a model with noise by running it many times. Each prediction with fresh noise is a trial.",
    ),
    "nats": ("Nats", "A unit of information, like bits. More nats raise the bound."),
    "posterior": ("Posterior", "The trained model, with the random noise in its weights."),
    "prior": (
        "Prior",
        "The starting model, which was fixed without seeing the cases that the bound is measured on.",
    ),
    "reference": ("Reference", "The fixed model that this one is compared with."),
    "risk": ("Risk", "The quantity that is bounded, such as the error rate."),
    "seed|key": ("Seed, key", "The number that fixes all random choices, so that they can be repeated."),
    "stochastic": ("Stochastic network", "A network whose weights get fresh noise for each prediction."),
    "surrogate": ("Surrogate", "The reference model that the certified one was compared with."),
    "tokens?": ("Token", "A word, or a piece of one, as a language model reads it."),
    "weights?": ("Weights", "The numbers inside a network, which training sets."),
}


class Measure(NamedTuple):
    """What is bounded.

    Attributes:
        noun: Its name in the headline.
        meaning: How it is defined.
        limit: What a bound on it does not say.
        unit: What follows an amount of it, with a space before.
    """

    noun: str
    meaning: str
    limit: str
    unit: str = ""


def measure(risk: Risk, data_file: DataFile) -> Measure:
    """Describe a risk."""
    match risk:
        case ClassError():
            names = dict(enumerate(data_file.classes))
            which = f"class {names.get(risk.label, risk.label)!r}"
            return Measure(
                f"Error rate on {which}",
                f"Among the cases that truly belong to {which}, the share that get another answer.",
                f"Cases of any other class, and so how often the model wrongly answers {which}.",
            )
        case BalancedError():
            return Measure(
                "Balanced error rate",
                "The share of wrong answers in each class, averaged so that rare and common classes count "
                "alike.",
                "Any one class. Its error rate may be higher than the average of the classes.",
            )
        case ZeroOneError():
            return Measure(
                "Error rate",
                "The share of cases that get a wrong answer.",
                "Any one class. A rare class may have a far higher error rate than all cases together.",
            )
        case Cost():
            return Measure(
                "Average cost",
                "The cost of an answer, averaged over cases. The author set a cost for each true class and "
                f"answer. The highest is {exactly(risk.maximum)}.",
                "Other costs than the author's. With those, or by its error rate, the model may do badly.",
            )
        case AbsoluteError() | SquaredError():
            return _capped_error(risk, data_file)
        case LogLoss():
            return _log_loss(risk, "equal chances for all answers")
        case Excess():
            return _excess(risk, data_file)
    return Measure(
        f"Average capped {risk.name}",
        f"The author's own score, {risk.name!r}, averaged over cases. Lower is better. In each case it is "
        f"first cut to lie between {exactly(risk.minimum)} and {exactly(risk.maximum)}.",
        "Scores above the cap. It applies to each case, so the average without it may be higher.",
    )


def _log_loss(risk: LogLoss, other: str) -> Measure:
    answer = "answer" if risk.classifies else "next token"
    over = "cases" if risk.classifies else "a document's tokens, and then over documents"
    meaning = (
        f"Minus the logarithm of the chance that the model gives to the true {answer}, averaged over {over}. "
        f"Lower is better. The model's chances are first mixed with {100 * risk.smoothing:g}% of {other}."
    )
    limit = "The model without that mixing."
    if not risk.classifies:
        limit += f" Nor is anything after a document's first {risk.shape[0]:,} tokens."
    return Measure("Average log-loss", meaning, limit, f" {risk.unit}")


def _excess(risk: Excess, data_file: DataFile) -> Measure:
    name = risk.reference_name
    alone = (
        _log_loss(risk.risk, f"{name}'s") if isinstance(risk.risk, LogLoss) else measure(risk.risk, data_file)
    )
    if risk.weight == 1:
        meaning = f"{alone.meaning} The same figure for {name} is then subtracted, so below 0 is a gain."
    else:
        meaning = f"{alone.meaning} Then {risk.weight:g} times the same figure for {name} is subtracted."
    limit = f"{alone.limit} Nor is how good either model is: the bound is on their difference."
    return Measure(f"{alone.noun}, compared with {name}", meaning, limit, alone.unit)


def _capped_error(risk: AbsoluteError | SquaredError, data_file: DataFile) -> Measure:
    target = repr(data_file.label) if data_file.label else "the target"
    declared = data_file.unit
    unit = f" {declared}" if declared else ""
    units = declared or f"the units of {target}"
    limit = "Misses beyond the cap. It applies to each case, so the average without it may be higher."
    cap = exactly(risk.cap)
    if isinstance(risk, AbsoluteError):
        meaning = (
            f"How far the prediction is from the true value, in {units}, averaged over cases. "
            f"In each case a miss of over {cap}{unit} counts as only {cap}{unit}: that is the cap."
        )
        return Measure(f"Average capped error in {target}", meaning, limit, unit)
    squared_unit = f" ({declared})²" if declared else ""
    meaning = (
        f"How far the prediction is from the true value, in {units}, squared and then averaged over cases. "
        f"In each case a miss of over {risk.shown(risk.reach)}{unit} counts as only {cap}{squared_unit}: "
        "that is the cap."
    )
    return Measure(f"Average capped squared error in {target}", meaning, limit, squared_unit)


def target(stated: Certificate, data_file: DataFile) -> str:
    """Say what the model predicts."""
    if data_file.label is None and not data_file.classes:
        risk = stated.parts.risk
        if len(risk.shape) > 1:
            return "Each token of a sequence, such as the next word of a text."
        answer = "A class" if risk.classifies else "A number, or several"
        return f"{answer}. The run does not record what it stands for."
    label = "The label" if data_file.label is None else repr(data_file.label)
    if not data_file.classes:
        return f"{label}, in {data_file.unit}." if data_file.unit else f"{label}, which is a number."
    return f"{label}, which is one of {len(data_file.classes):,} classes: {_some_of(data_file.classes)}."


def inputs(stated: Certificate, data_file: DataFile) -> str:
    """Say what the model predicts from."""
    if data_file.columns:
        return f"{_counted(len(data_file.columns), 'column')}: {_some_of(data_file.columns)}."
    if "leaves" in stated.example:
        names = tuple(stated.example["leaves"])
        return f"{_counted(len(names), 'array')} of numbers for each case: {_some_of(names)}."
    return f"{_counted(math.prod(stated.example['shape']), 'number')} for each case."


def _some_of(names: tuple[str, ...]) -> str:
    return abridged([repr(name) for name in names], _MAX_NAMES)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def predictor(kind: Kind) -> str:
    """Say what sort of model is certified."""
    return _PREDICTORS.get(kind.name, f"Its author calls it {kind.predictor}, of the kind {kind.name!r}.")


def explained_terms(stated: Certificate) -> list[tuple[str, str]]:
    """A title and an explanation for each term of the bound."""
    measured = f"{stated.parts.risk.noun} on the {stated.unit}s"
    less = "" if stated.reference_loss is None else ", less what is subtracted for the reference"
    known = _TERMS | {measured: ("Measured on the data", f"How much the model erred on these cases{less}.")}
    if stated.parts.kind.stored_as == "prior":
        known["Complexity"] = (
            _LUCKY_SAMPLE,
            "New cases may be harder than those measured. The theorem says how much to add for that.",
        )
    return [known.get(name, (name, "")) for name in stated.parts.kind.terms(stated)]


def without_advice(remark: str) -> str:
    """Cut off the sentences that tell a run's author which option to give. A reviewer gives none.

    >>> from nonvacuous.report.wording import without_advice
    >>> without_advice("Column 'cost' alone gives the label. Then use --ignore 'cost'.")
    "Column 'cost' alone gives the label."
    >>> without_advice("Column 'a. Or --b' holds dates.")
    "Column 'a. Or --b' holds dates."
    """
    found = _THEN_ADVICE.match(remark)
    return found[1] if found else remark


def glossary(text: str) -> list[tuple[str, str]]:
    """The technical words that a text uses, each with its meaning."""
    return [entry for pattern, entry in _GLOSSARY.items() if re.search(rf"\b({pattern})\b", text, re.I)]
