"""A run as one HTML page, for a reviewer who is no specialist. It has no scripts, and loads nothing."""

from __future__ import annotations

import functools
import importlib.resources
from pathlib import Path

import jinja2

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.rounding import confidence_percent
from nonvacuous.core.errors import DamagedRunError, printable
from nonvacuous.core.files import Folder, reading
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Kind
from nonvacuous.report import wording
from nonvacuous.report.breakdown import breakdown
from nonvacuous.report.command import verify_command
from nonvacuous.report.data_file import DataFile, data_file_of
from nonvacuous.risks.risk import Risk
from nonvacuous.runs.class_names import with_labels
from nonvacuous.runs.folder import absent_files
from nonvacuous.runs.record import Outline, read_outline
from nonvacuous.runs.verify import all_assumptions, arithmetic_checks
from nonvacuous.wording.summary import inequality_in_words, main_rows


def report_page(
    folder: Folder,
    *,
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    risk: Risk | None = None,
) -> str:
    """Write a run's guarantee, warnings, assumptions and figures as a page of HTML, in plain words.

    It reads the JSON files alone, and refuses a run whose figures do not give its bound. It is no
    verification: the page names the command that makes one.

    Args:
        folder: Any run folder.
        kind: Your own kind of predictor, if the run has one.
        inequality: Your own inequality, if the run has one.
        risk: Your own risk, if the run has one. Without it, the page gives the risk's stored name and cap.

    Returns:
        The page.

    >>> import tempfile, jax, numpy as np, nonvacuous as nv
    >>> from nonvacuous.report import report_page
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
    >>> run = nv.deterministic.holdout(model, prior, (x, x[:, 0] > x[:, 1]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = run.save(folder)
    ...     page = report_page(folder)
    >>> "<h1>Error rate: at most" in page
    True
    """
    path = Path(folder)
    outline = read_outline(path, kind, inequality, risk)
    stated = outline.summary.certificate
    schema = outline.record.encoding
    with reading(path):
        data_file = data_file_of(schema, outline.summary.notes)

    unchecked = _check_arithmetic(path, outline)
    assumptions = all_assumptions(outline)
    guarantee = with_labels(stated.guarantee, schema)
    figures = _figures(stated)
    technical_text = [guarantee, *assumptions, *stated.warnings, *figures, *figures.values()]

    return _template().render(
        name=path.resolve().name,
        stated=stated,
        data_file=data_file,
        measure=wording.measure(stated.parts.risk, data_file),
        breakdown=breakdown(stated),
        confidence=confidence_percent(stated.delta),
        joint_confidence=confidence_percent(min(2 * stated.delta, 1)),
        target=wording.target(stated, data_file),
        inputs=wording.inputs(stated, data_file),
        predictor=wording.predictor(stated.parts.kind),
        warnings=[wording.without_advice(warning) for warning in stated.warnings],
        reading=[wording.without_advice(sentence) for sentence in data_file.reading],
        unchecked=unchecked,
        classes=_classes(stated, data_file),
        assumptions=assumptions,
        command=verify_command(path, outline, data_file.name, is_encoded=schema is not None),
        absent_files=absent_files(outline),
        guarantee=guarantee,
        figures=figures,
        glossary=wording.glossary(" ".join(technical_text)),
    )


@functools.cache
def _template() -> jinja2.Template:
    """The page's template. It escapes every value for HTML, and spells out control codes."""
    text = importlib.resources.files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.from_string(text)


def _check_arithmetic(folder: Path, outline: Outline) -> list[str]:
    """Refuse a run whose figures disagree. Returns why any check could not be made."""
    checks = [check for each in outline.with_surrogate for check in arithmetic_checks(each)]
    for check in checks:
        if check.passed is False:
            raise DamagedRunError(f"{folder} does not hold a true certificate. {check.name}: {check.detail}.")
    return [check.detail for check in checks if check.passed is None]


def _figures(stated: Certificate) -> dict[str, str]:
    """The rows of the printed certificate, and its inequality."""
    return main_rows(stated) | {"Inequality": inequality_in_words(stated)}


def _classes(stated: Certificate, data_file: DataFile) -> list[tuple[str, str, str]]:
    """Each class's name, size and measured error."""
    names = dict(enumerate(data_file.classes))
    return [
        (names.get(label, str(label)), f"{n:,}", f"{errors / trials:.2%}" if trials else "–")
        for label, n, errors, trials in stated.count.classes
    ]
