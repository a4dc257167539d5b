"""A run as one HTML page for a reviewer. It has no scripts, and loads nothing."""

import importlib.resources
import shlex
from pathlib import Path
from typing import Any

import jinja2

from nonvacuous.bounds.rounding import confidence_percent
from nonvacuous.certificates.certificate import CLOSED_OVER, Certificate
from nonvacuous.class_names import with_labels
from nonvacuous.core.errors import DamagedRunError, printable
from nonvacuous.core.files import Folder
from nonvacuous.storage.folder import Outline, read_outline, stored_encoding
from nonvacuous.storage.schema import Categories, Field, Numbers, Schema, Times
from nonvacuous.storage.verify import arithmetic_checks

_MOST_ROWS = 200


def report_page(folder: Folder, **own: Any) -> str:
    """Write a run's guarantee, warnings, assumptions and figures as a page of HTML.

    It reads the JSON files alone, and refuses a run whose figures do not give its bound. It is no
    verification: the page names the command that makes one.

    Args:
        folder: Any run folder.
        **own: Your own `kind` or `inequality`, if the run has one.

    Returns:
        The page.

    >>> "errs on at most" in report_page("my-run")
    True
    """
    outline, encoding = read_outline(Path(folder), **own), stored_encoding(Path(folder))
    stated, notes = outline.summary.certificate, outline.summary.notes
    assumptions = stated.parts.assumptions(outline.prior, CLOSED_OVER in stated.assumptions)
    checks = list(arithmetic_checks(stated, outline.prior, outline.grid_index, assumptions))
    if (inner := outline.surrogate) is not None:
        checks += arithmetic_checks(inner.summary.certificate, inner.prior, inner.grid_index, ())
    for check in checks:
        if check.passed is False:
            raise DamagedRunError(f"{folder} does not hold a true certificate. {check.name}: {check.detail}.")
    risk, reading = stated.parts.risk, notes.get("reading")
    source = importlib.resources.files("nonvacuous").joinpath("report.html").read_text(encoding="utf-8")
    # Every value is escaped for HTML, and its control codes are spelt out.
    template: jinja2.Template = jinja2.Template(
        source, autoescape=True, finalize=lambda value: printable(str(value)), trim_blocks=True
    )
    return template.render(
        name=Path(folder).resolve().name,
        stated=stated,
        bound=risk.shown(min(stated.bound, risk.maximum), upper=True),
        confidence=confidence_percent(stated.delta),
        guarantee=with_labels(stated.guarantee, encoding),
        unchecked=[check.detail for check in checks if check.passed is None],
        assumptions=dict.fromkeys([*assumptions, *stated.assumptions]),
        terms=_terms(stated),
        comparisons=[with_labels(each, encoding) for each in _comparisons(stated)],
        figures={
            f"{stated.unit.title()}s": f"{stated.n:,}",
            **stated.parts.kind.summary(stated),
            **_provenance(stated),
        },
        classes=_classes(stated, encoding),
        reading=reading if encoding and isinstance(reading, list) else [],
        columns=[(each.name, _treatment(each)) for each in encoding.columns[:_MOST_ROWS]] if encoding else [],
        more_columns=max(0, len(encoding.columns) - _MOST_ROWS) if encoding else 0,
        command=_command(folder, outline, encoding),
    )


def _terms(stated: Certificate) -> list[dict[str, Any]]:
    """The amounts that add up to the bound, each with its width in the picture, in percent."""
    terms, risk = stated.parts.kind.terms(stated), stated.parts.risk
    total = sum(terms.values()) or 1
    return [
        {
            "name": name,
            "width": round(100 * max(value, 0) / total, 2),
            "value": f"{value:.2%}" if risk.zero_one else risk.shown(value),
        }
        for name, value in terms.items()
    ]


def _comparisons(stated: Certificate) -> list[str]:
    risk, sentences = stated.parts.risk, []
    if (guess := stated.guessing_error) is not None:
        useless = stated.bound >= guess and risk.trained == risk
        sentences.append(risk.guessing(guess, stated.unit) + " The bound is no better than that." * useless)
    if (holdout := stated.holdout_bound) is not None and stated.parts.kind.stored_as != "prior":
        sentences.append(
            f"The prior's own network has the holdout bound {risk.shown(holdout, upper=True)}. "
            "Each bound holds alone, but not the lower of the two."
        )
    if stated.capped is not None:
        sentences.append(
            f"{stated.capped:.2%} of the rows reach the cap. What they lose beyond it is not counted."
        )
    return sentences


def _provenance(stated: Certificate) -> dict[str, str]:
    return {
        "Inequality": stated.inequality + (f", at beta = {stated.beta:g}" if stated.beta else ""),
        "Model": ", ".join(f"{name}: {value}" for name, value in (stated.model or {}).items())
        or "Its author's own",
        "Data's SHA-256": stated.hashes["data"],
        "Made with": ", ".join(f"{name} {value}" for name, value in stated.environment.items()),
    }


def _classes(stated: Certificate, encoding: Schema | None) -> list[tuple[str, str, str]]:
    names = dict(enumerate(encoding.classes if encoding else ()))
    return [
        (names.get(label, str(label)), f"{n:,}", f"{errors / trials:.2%}" if trials else "none")
        for label, n, errors, trials in stated.count.classes
    ]


def _treatment(column: Field) -> str:
    if isinstance(column, Categories):
        return (
            f"Categories: {', '.join(map(repr, column.values[:8]))}{' and more' * (len(column.values) > 8)}"
        )
    gaps = "; missing values are flagged" if column.flag else ""
    if isinstance(column, Times):
        return f"Dates{gaps}"
    unit = column.unit if isinstance(column, Numbers) else "seconds"
    return f"Numbers{f' in {unit}' if unit else ''}, {column.centre:.4g} ± {column.scale:.3g}{gaps}"


def _command(folder: Folder, outline: Outline, encoding: Schema | None) -> str:
    """What verifies the run, from the folder that holds it. The author's own paths stay private."""
    name, stated = Path(folder).resolve().name, outline.summary.certificate
    if outline.surrogate is not None:
        return f"print(nonvacuous.verify({name!r}, model=model, data=data, unlabelled=unlabelled))"
    if encoding is not None:
        return shlex.join(
            ["nonvacuous", "verify", name, "--data", str(outline.summary.notes.get("file", "DATA"))]
        )
    if stated.model is not None and "recipe" in outline.summary.notes:
        return shlex.join(["nonvacuous", "verify", name])
    needed = ["model"] * (stated.model is None) + ["data"] + ["groups"] * (stated.unit == "group")
    needed += ["risk"] * stated.parts.risk.own + ["backbone"] * bool(outline.omitted)
    return f"print(nonvacuous.verify({name!r}, {', '.join(f'{each}={each}' for each in needed)}))"
