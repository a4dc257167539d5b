"""`nonvacuous predict`."""

import csv
import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nonvacuous as nv
from nonvacuous.cli import common
from nonvacuous.cli.common import remark
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.files import write_whole

_MAX_WARNINGS = 10


def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder from certify.")],
    data: common.Data,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The CSV file to write.", show_default="standard output")
    ] = None,
    overwrite: common.Overwrite = False,
    seed: Annotated[
        int | None, Option(help="Makes the draws repeatable.", show_default="fresh randomness")
    ] = None,
    header: common.Header = None,
    decimal: common.Decimal = None,
    skip: common.Skip = None,
    data_dir: common.DataDir = None,
    charset: common.Charset = None,
    delimiter: common.Delimiter = None,
    sheet: common.Sheet = None,
    header_rows: common.HeaderRows = None,
    skip_last: common.SkipLast = None,
    day_first: common.DayFirst = None,
    first_year: common.FirstYear = None,
    missing: common.Missing = None,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Go on although values lie far from the certified ones.")
    ] = False,
) -> None:
    """Predict each row's label with the certified network. A stochastic one draws fresh weights for each.

    A table's columns are found by their names, and compared with the certified file's. Where there is a
    test part, that is read. If there are labels, the error is reported too.
    """
    mark = common.decimal_mark(decimal)
    check_count("seed", seed or 0, 0, 2**32 - 1)
    if out is not None:
        common.check_output(
            out, overwrite, [Path(data), *Path(data).glob("*-ubyte*"), *common.run_files(folder)]
        )

    import jax
    from msgspec import structs

    from nonvacuous.core.randomness import unpredictable_key
    from nonvacuous.models.registry import rebuild
    from nonvacuous.tables.doubts import check_rows
    from nonvacuous.tables.drift import drifts, measured_on, refuse_drift
    from nonvacuous.tables.examples import column_values, features_of, in_notation_of, known_names
    from nonvacuous.tables.reading import Reading
    from nonvacuous.tables.sources import read_source
    from nonvacuous.tables.table import Table

    run = nv.load(folder)
    schema, certificate = run.encoding, run.certificate
    if schema is None or certificate.model is None:
        raise InputError(f"{folder} is not from nonvacuous certify. In Python, nv.predict applies any run.")
    if certificate.void:
        remark(f"Warning: {certificate.guarantee}")
    # The rows to leave out belong to one file. The other options are the certified file's by default.
    layout = structs.replace(schema.layout, skip=skip, header_rows=header_rows, skip_last=skip_last)
    given = {
        "header": header,
        "charset": charset,
        "delimiter": common.delimiter_mark(delimiter),
        "sheet": sheet,
    }
    layout = structs.replace(layout, **{name: value for name, value in given.items() if value is not None})
    known = known_names(schema) if layout.header else []
    source = read_source(
        data, layout, label=schema.label, folder=data_dir, predicting=True, known_names=known
    )
    for sentence in source.notices:
        remark(sentence)
    if isinstance(source, Table):
        check_rows(source)
    reading = Reading(decimal=mark, day_first=day_first, first_year=first_year, missing=tuple(missing or ()))
    schema = in_notation_of(schema, source, reading)
    values = column_values(schema, source)
    changes = drifts(schema, run.notes, source, values)
    if not allow_drift:
        refuse_drift(source, changes, "--allow-drift")
    for change in changes[:_MAX_WARNINGS]:
        remark(f"Warning: {change}")
    if len(changes) > _MAX_WARNINGS:
        remark(f"There are {len(changes) - _MAX_WARNINGS:,} more such warnings.")
    x = features_of(schema, values)
    model = rebuild(certificate.model, certificate.example["shape"], run.prior.mean)
    key = unpredictable_key() if seed is None else jax.random.key(seed)
    predicted = certificate.parts.kind.predict(model, run.subject, x, key, certificate.parts.risk)
    names = list(map(_inert, schema.classes))
    text = _as_csv(
        source.lines.tolist(), map(names.__getitem__, predicted.tolist()) if names else map(str, predicted)
    )
    if out is None:
        common.write(text, sys.stdout)
    else:
        write_whole(out.parent, {out.name: text.encode()})
    for sentence in measured_on(schema, source, predicted):
        remark(sentence)


def _as_csv(rows: Iterable[int], answers: Iterable[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["row", "prediction"])
    writer.writerows(zip(rows, answers, strict=True))
    return text.getvalue()


def _inert(name: str) -> str:
    """Make a class's name safe to print: no formula for a spreadsheet, no control code for a terminal."""
    name = "".join(
        each if each.isprintable() else " " if each.isspace() else repr(each)[1:-1] for each in name
    )
    return f"'{name}" if re.match("[=+@-]", name) and not re.fullmatch(r"[+-][\d.,]*", name) else name
