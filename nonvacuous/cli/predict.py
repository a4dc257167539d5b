"""`nonvacuous predict`."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import nonvacuous as nv
from nonvacuous.cli import arguments
from nonvacuous.cli.output import remark, write
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.files import write_whole

if TYPE_CHECKING:
    from nonvacuous.runs.schema import Schema
    from nonvacuous.tables.drift import Drift

_MAX_WARNINGS = 10


def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder from certify.")],
    data: arguments.Data,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The CSV file to write.", show_default="standard output")
    ] = None,
    overwrite: arguments.Overwrite = False,
    seed: Annotated[
        int | None, Option(help="Makes the draws repeatable.", show_default="fresh randomness")
    ] = None,
    header: arguments.Header = None,
    decimal: arguments.Decimal = None,
    skip: arguments.Skip = None,
    data_dir: arguments.DataDir = None,
    charset: arguments.Charset = None,
    delimiter: arguments.Delimiter = None,
    sheet: arguments.Sheet = None,
    header_rows: arguments.HeaderRows = None,
    skip_last: arguments.SkipLast = None,
    day_first: arguments.DayFirst = None,
    first_year: arguments.FirstYear = None,
    missing: arguments.Missing = None,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Go on although values lie far from the certified ones.")
    ] = False,
) -> None:
    """Predict each row's label with the certified network. A stochastic one draws fresh weights for each.

    A table's columns are found by their names, and compared with the certified file's. Where there is a
    test part, that is read. If there are labels, the error is reported too.
    """
    check_count("seed", seed or 0, 0, 2**32 - 1)
    if out is not None:
        inputs = [Path(data), *Path(data).glob("*-ubyte*"), *arguments.run_files(folder)]
        arguments.check_output(out, overwrite, inputs)

    from msgspec import structs

    from nonvacuous.tables.doubts import check_rows
    from nonvacuous.tables.drift import drifts, measured_on, refuse_drift
    from nonvacuous.tables.examples import column_values, features_of, in_notation_of, known_names
    from nonvacuous.tables.reading import Reading
    from nonvacuous.tables.sources import read_source
    from nonvacuous.tables.table import Table

    reading = Reading(
        decimal=arguments.decimal_mark(decimal),
        day_first=day_first,
        first_year=first_year,
        missing=tuple(missing or ()),
    )
    run = nv.load(folder)
    schema = run.encoding
    if schema is None or run.certificate.model is None:
        raise InputError(f"{folder} is not from nonvacuous certify. In Python, nv.predict applies any run.")
    if run.certificate.void:
        remark(f"Warning: {run.certificate.guarantee}")

    # The rows to leave out belong to one file. The other options are the certified file's by default.
    layout = structs.replace(
        schema.layout,
        skip=skip,
        header_rows=header_rows,
        skip_last=skip_last,
        **arguments.given(
            header=header, charset=charset, delimiter=arguments.delimiter_mark(delimiter), sheet=sheet
        ),
    )
    known = known_names(schema) if layout.header else []
    source = read_source(
        data, layout, label=schema.label, folder=data_dir, predicting=True, known_names=known
    )
    for sentence in source.notices:
        remark(sentence)
    if isinstance(source, Table):
        check_rows(source)
    schema = in_notation_of(schema, source, reading)
    values = column_values(schema, source)
    changes = drifts(schema, run.notes, source, values)
    if not allow_drift:
        refuse_drift(source, changes, "--allow-drift")
    _warn_of(changes)

    predicted = _predicted(run, features_of(schema, values), seed)
    text = _as_csv(source.lines.tolist(), predicted, schema)
    if out is None:
        write(text, sys.stdout)
    else:
        write_whole(out.parent, {out.name: text.encode()})
    for sentence in measured_on(schema, source, predicted):
        remark(sentence)


def _warn_of(changes: Sequence["Drift"]) -> None:
    for change in changes[:_MAX_WARNINGS]:
        remark(f"Warning: {change}")
    if len(changes) > _MAX_WARNINGS:
        remark(f"There are {len(changes) - _MAX_WARNINGS:,} more such warnings.")


def _predicted(run: "nv.Run", x: Any, seed: int | None) -> Any:
    """The certified predictor's class number, or quantity, for each row."""
    import jax

    from nonvacuous.core.randomness import unpredictable_key
    from nonvacuous.models.registry import rebuild

    certificate = run.certificate
    model = rebuild(certificate.model or {}, certificate.example["shape"], run.prior.mean)
    key = unpredictable_key() if seed is None else jax.random.key(seed)
    return certificate.parts.kind.predict(model, run.subject, x, key, certificate.parts.risk)


def _as_csv(rows: Sequence[int], predicted: Any, schema: "Schema") -> str:
    if schema.classes:
        names = [_inert(name) for name in schema.classes]
        answers = [names[number] for number in predicted.tolist()]
    else:
        answers = [str(quantity) for quantity in predicted]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["row", "prediction"])
    writer.writerows(zip(rows, answers, strict=True))
    return text.getvalue()


def _inert(name: str) -> str:
    """Make a class's name safe to print: no formula for a spreadsheet, no control code for a terminal."""
    name = "".join(_escaped(character) for character in name)
    is_signed_number = re.fullmatch(r"[+-][\d.,]*", name)
    if name.startswith(("=", "+", "@", "-")) and not is_signed_number:
        return f"'{name}"
    return name


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else repr(character)[1:-1]
