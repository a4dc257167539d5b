"""Runs side by side: as flat records for pandas, and as tables in Markdown or LaTeX."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.rounding import rounded_up, significant_up
from nonvacuous.core.errors import InputError, check_count, printable
from nonvacuous.core.files import Folder
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Kind, posterior_of
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.run import Run, Summary
from nonvacuous.runs.folder import checked_outline

Scalar = str | int | float | bool | None
AnyRun = Run | Summary | Certificate | Folder
Runs = AnyRun | Iterable[AnyRun | Mapping[str, Any]] | Mapping[str, Any]
Columns = Sequence[str] | Mapping[str, str] | None
Digits = int | Mapping[str, int]

_CERTIFICATE_KEYS = (
    *("kind", "bound", "delta", "delta_monte_carlo", "void", "n", "unit", "independent"),
    *("empirical_error", "empirical_error_bound", "guessing_error", "holdout_bound", "errors", "trials"),
    *("kl", "selection_cost", "candidates", "inequality", "beta", "constants", "sampler", "capped"),
    *("reference_loss", "bernstein", "distribution"),
    *("risk", "model", "member", "details", "kl_by_layer", "environment", "hashes"),
)
_DEFAULT_COLUMNS = ("run", "folder", "kind", "risk.name", "n", "empirical_error", "kl", "delta", "bound")
_DEFAULT_DIGITS = 3
_MAX_DIGITS = 15
# A number of this size is written with an exponent.
_LARGE = 1e9
# A figure whose key has one of these words would flatter if it were rounded down.
_ROUNDED_UP = {"bound", "bounds", "delta", "δ", "kl", "cost"}

# An underscore inside a word is plain text in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, the line break before it would take these for its own arguments.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)


# Records


def flat_record(
    run: AnyRun, *, kind: Kind | None = None, inequality: InequalityChoice | None = None
) -> dict[str, Scalar]:
    """Turn a run into one row of scalars. `pandas.DataFrame` takes a list of them.

    Args:
        run: A `Run`, a run folder, what `load_summary` gives, or a `Certificate`. Of a folder only the JSON
            files are read. The last two do not hold the prior's settings.
        kind: Your own kind, if the folder's run is of one.
        inequality: Your own inequality, if the folder's run has one.

    Returns:
        The certificate's figures, not rounded, and the settings. Nested keys are joined by dots, as in
        "risk.name", "prior.grid.step" and "notes.test_error", and a list is its JSON text. If the
        certificate is void, every bound is None.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> model = nv.MLP(hidden=(8,))
    >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
    >>> record = nv.flat_record(nv.deterministic.holdout(model, prior, (x, x[:, 0] > 0)))
    >>> record["n"], record["model.hidden"], record["prior.origin"]
    (1000, '[8]', 'module')
    """
    if isinstance(run, Certificate):
        return _record(run)
    if isinstance(run, Summary):
        return _record(run.certificate, notes=run.notes)
    if isinstance(run, Run):
        posterior = posterior_of(run.subject)
        grid_index = None if posterior is None else posterior.grid_index()
        return _record(run.certificate, prior=_prior_settings(run.prior, grid_index), notes=run.notes)
    if not isinstance(run, str | os.PathLike):
        raise InputError(
            f"run must be a Run, a run folder, a summary or a Certificate, not a {type(run).__name__}."
        )
    outline = checked_outline(Path(run), kind, inequality)
    settings = _prior_settings(outline.prior, outline.grid_index)
    return {"folder": str(run)} | _record(outline.certificate, prior=settings, notes=outline.record.notes)


def _record(stated: Certificate, **settings: Mapping[str, Any]) -> dict[str, Scalar]:
    figures = {key: getattr(stated, key) for key in _CERTIFICATE_KEYS}
    figures["warnings"] = " ".join(stated.warnings)
    if stated.surrogate is not None:
        figures["surrogate"] = {key: stated.surrogate[key] for key in ("kind", "bound", "delta", "n")}
    # Where they are absent, these have no keys, so that they leave no empty column beside their dotted ones.
    for key in ("model", "member", "bernstein"):
        figures[key] = figures[key] or {}
    return _without_void_bounds(_flattened(figures | settings))


def _prior_settings(prior: Prior, grid_index: GridIndex | None) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "origin": prior.origin,
        "structured": prior.layers is not None,
        "dropout": prior.dropout,
        "frozen_leaves": len(prior.frozen),
        "learnt_from": 0 if prior.split is None else prior.split.size,
        "pretrained": None if prior.pretrained is None else prior.pretrained.name,
        "grid": dataclasses.asdict(prior.grid),
        "taper": {layer.name: dataclasses.asdict(layer.taper) for layer in prior.layers or ()},
    }
    if grid_index is not None:
        chosen = prior.grid.log_variance(grid_index)
        names = [layer.name for layer in prior.layers or ()]
        settings["log_variance"] = dict(zip(names, chosen, strict=True)) if names else chosen
    return settings


def _flattened(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Scalar]:
    flat: dict[str, Scalar] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _scalar(value)
    return flat


def _scalar(value: Any) -> Scalar:
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False, default=_scalar)
    return value if isinstance(value, Scalar) else str(value)


def _without_void_bounds(record: dict[str, Scalar]) -> dict[str, Scalar]:
    if not _is_void(record):
        return record
    return {key: None if _is_bound(key) else value for key, value in record.items()}


def _is_void(record: Mapping[str, Scalar]) -> bool:
    return record.get("void") is True


def _is_bound(key: str) -> bool:
    return bool(_words(key) & {"bound", "bounds"})


def _words(key: str) -> set[str]:
    return set(re.split(r"[\W_\d]+", key.lower()))


# Tables


def markdown_table(runs: Runs, columns: Columns = None, *, digits: Digits = _DEFAULT_DIGITS) -> str:
    """Write runs as a table in Markdown, with a row for each and the bounds rounded up.

    A column is rounded up if its key has the word "bound", "delta", "kl" or "cost", and not "lower". Others
    are rounded to the nearest. A void certificate has "void" for its bounds, and a missing value is blank.

    Args:
        runs: Anything that `flat_record` takes, or records, to which you may add keys. Give one, a list, a
            dict by their names, which become the column "run", or a pandas frame of records.
        columns: The records' keys to show, or a dict from those to their headings. By default, the name or
            folder, the kind, the risk, n, the empirical error, KL, δ and the bound.
        digits: The decimals of every column, or a dict of them by key, where the others get three. A tiny or
            a huge number gets an exponent, and so many significant digits.

    Returns:
        The table. Text in it is escaped.

    >>> import nonvacuous as nv
    >>> print(nv.markdown_table([{"net": "MLP", "bound": 0.16101}], ["net", "bound"]))
    | net   |   bound |
    |:------|--------:|
    | MLP   |   0.162 |
    """
    return _table(runs, columns, digits, _Markup("pipe", _markdown_text, str))


def latex_table(runs: Runs, columns: Columns = None, *, digits: Digits = _DEFAULT_DIGITS) -> str:
    r"""Write runs as a `tabular` for LaTeX's package booktabs, with a row for each and the bounds rounded up.

    A column is rounded up if its key has the word "bound", "delta", "kl" or "cost", and not "lower". Others
    are rounded to the nearest. A void certificate has "void" for its bounds, and a missing value is blank.

    Args:
        runs: Anything that `flat_record` takes, or records, to which you may add keys. Give one, a list, a
            dict by their names, which become the column "run", or a pandas frame of records.
        columns: The records' keys to show, or a dict from those to their headings. By default, the name or
            folder, the kind, the risk, n, the empirical error, KL, δ and the bound.
        digits: The decimals of every column, or a dict of them by key, where the others get three. A tiny or
            a huge number gets an exponent, and so many significant digits.

    Returns:
        The table. Text in it is escaped, the headings too.

    >>> import nonvacuous as nv
    >>> print(nv.latex_table([{"net": "MLP", "bound": 0.16101}], {"net": "Network", "bound": "Bound"}))
    \begin{tabular}{lr}
    \toprule
     Network   &   Bound \\
    \midrule
     MLP       &   0.162 \\
    \bottomrule
    \end{tabular}
    """
    # tabulate's own booktabs format would escape the mathematics in our numbers.
    table = _table(runs, columns, digits, _Markup("latex_raw", _latex_text, _latex_number))
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
        table = table.replace(r"\hline", rule, 1)
    return table


class _Markup(NamedTuple):
    """A format of tabulate's, and how text and numbers are written in it."""

    name: str
    text: Callable[[str], str]
    number: Callable[[str], str]


def _table(runs: Runs, columns: Columns, digits: Digits, markup: _Markup) -> str:
    records = _records(runs)
    known = list(dict.fromkeys(key for record in records for key in record))
    if columns is None:
        columns = [key for key in _DEFAULT_COLUMNS if key in known]
    if isinstance(columns, str) or not columns:
        raise InputError(f"columns must be a list of the records' keys, or a dict of them, not {columns!r}.")
    headings = columns if isinstance(columns, Mapping) else {key: key for key in columns}
    decimals = digits if isinstance(digits, Mapping) else dict.fromkeys(headings, digits)
    for key in (*headings, *decimals):
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, cutoff=0)
            raise InputError(f"No run has the key {key!r}. The nearest are: {', '.join(nearest)}.")
    for count in decimals.values():
        check_count("digits", count, minimum=0, maximum=_MAX_DIGITS)

    cells = [_column(records, key, int(decimals.get(key, _DEFAULT_DIGITS)), markup) for key in headings]
    has_text = [any(isinstance(record.get(key), str | bool) for record in records) for key in headings]
    return tabulate(
        list(zip(*cells, strict=True)),
        [markup.text(printable(str(heading))) for heading in headings.values()],
        markup.name,
        disable_numparse=True,
        colalign=["left" if is_text else "right" for is_text in has_text],
    )


def _records(runs: Any) -> list[dict[str, Scalar]]:
    if hasattr(runs, "reset_index"):
        # An index with a name, as `groupby` leaves, says which row is which.
        runs = runs.reset_index(drop=not any(runs.index.names)).to_dict("records")
    if isinstance(runs, Mapping) and not isinstance(runs.get("bound", ""), float | None):
        records = [{"run": _scalar(name)} | _as_record(run) for name, run in runs.items()]
    elif isinstance(runs, str | Summary | Mapping) or not isinstance(runs, Iterable):
        records = [_as_record(runs)]
    else:
        records = [_as_record(run) for run in runs]
    if not records:
        raise InputError("runs is empty, so there is no table to write.")
    return records


def _as_record(run: Any) -> dict[str, Scalar]:
    return _flattened(run) if isinstance(run, Mapping) else flat_record(run)


def _column(records: Sequence[Mapping[str, Scalar]], key: str, decimals: int, markup: _Markup) -> list[str]:
    words = _words(key)
    upward = bool(words & _ROUNDED_UP) and "lower" not in words
    values = [record.get(key) for record in records]
    floats = [value for value in values if isinstance(value, float) and not math.isnan(value)]
    # pandas turns a column of counts into floats if one of them is missing.
    are_whole = all(value.is_integer() for value in floats)
    are_counts = are_whole and not upward and max(floats, default=0) > 1

    cells = []
    for record, value in zip(records, values, strict=True):
        if _is_void(record) and _is_bound(key):
            cells.append("void")
        elif value is None or (isinstance(value, float) and math.isnan(value)):
            cells.append("")
        elif isinstance(value, str | bool):
            cells.append(markup.text(printable(str(value))))
        elif isinstance(value, int):
            cells.append(markup.number(str(value)))
        else:
            cells.append(markup.number(_number(value, decimals, upward, is_count=are_counts)))
    return cells


def _number(value: float, decimals: int, upward: bool, is_count: bool) -> str:
    if math.isinf(value):
        return str(value)
    is_tiny = 0 < abs(value) < 10 ** -max(decimals, _DEFAULT_DIGITS)
    if is_tiny or abs(value) >= _LARGE:
        significant = max(decimals, 1)
        rounded = significant_up(value, significant) if upward else Decimal(f"{value:.{significant}g}")
        return f"{rounded:e}".replace("+", "")
    if is_count:
        return str(int(value))
    # "z" drops the sign of a negative number that is rounded to 0.
    return f"{rounded_up(value, decimals) if upward else value:z.{decimals}f}"


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def _latex_text(text: str) -> str:
    # Two hyphens would be set as a dash.
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))


def _latex_number(number: str) -> str:
    formula = re.sub(r"e(.+)", r" \\times 10^{\1}", number).replace("inf", r"\infty")
    return number if re.fullmatch(r"[\d.]+", number) else f"${formula}$"
