"""A table made ready to train on: split, encoded by the prior's rows, and checked."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nonvacuous.checks.independence import Sign
from nonvacuous.core.errors import (
    InputError,
    abridged,
)
from nonvacuous.core.files import Folder
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.runs.schema import Layout, Schema
from nonvacuous.tables.checks import findings
from nonvacuous.tables.drift import ranges_of
from nonvacuous.tables.examples import features_of
from nonvacuous.tables.labels import counted
from nonvacuous.tables.options import Options
from nonvacuous.tables.parsing import Parsed, parse
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source
from nonvacuous.tables.table import Source, Table


class Prepared(NamedTuple):
    """A table that is ready to train on.

    Attributes:
        schema: How its columns become features and classes.
        examples: All its rows, encoded.
        groups: Each row's group, if a column names them.
        prior_rows: Those that the schema was learnt on, which `Prior.learn` will get too.
        notes: What the run stores of the file: its name and hash, the `reading` of it, and its `ranges`.
        warnings: Sentences on what in it limits the bound's use, but voids nothing.
        signs: What in it speaks against independence.
        said: Sentences on how it was understood, for its owner. They may name more than the notes do.
    """

    schema: Schema
    examples: Examples
    groups: Groups
    prior_rows: Rows
    notes: dict[str, Any]
    warnings: tuple[str, ...]
    signs: tuple[Sign, ...]
    said: tuple[str, ...]


def prepare(source: Source, reading: Reading, options: Options) -> Prepared:
    """Split the rows, learn the schema on the prior's, apply it to all, and check them."""
    reading = replace(reading, quantity=options.is_regression)
    return _checked(parse(source, reading, options.key, options.share), options)


def prepare_file(
    data: Folder, layout: Layout, reading: Reading, options: Options, folder: Folder | None = None
) -> Prepared:
    """Read a file and prepare it. `folder` is the user's own copy of a named data set."""
    reading = replace(reading, quantity=options.is_regression)
    # The file's raw cells are freed once they are parsed, which `prepare` could not do for its argument.
    parsed = parse(_read(data, layout, reading, folder), reading, options.key, options.share)
    table = _checked(parsed, options)
    if Path(data).is_file():
        with Path(data).open("rb") as file:
            table.notes["file_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return table


def _read(data: Folder, layout: Layout, reading: Reading, folder: Folder | None) -> Source:
    source = read_source(data, layout, label=reading.label, folder=folder)
    if not isinstance(source, Table) and (reading.named_columns or reading.decimal or layout != Layout()):
        raise InputError("--ignore, --text and the options that say how to read a table are for tables only.")
    return source


def _checked(parsed: Parsed, options: Options) -> Prepared:
    """Make the examples, and look for what speaks against the assumptions."""
    schema = parsed.schema
    risk = options.risk_for(schema)
    examples = Examples(features_of(schema, parsed.values), parsed.targets)
    on_rare_classes = _unknown_classes(parsed, risk)
    notes: dict[str, Any] = {
        "file": parsed.labels.path.resolve().name,
        "reading": [*parsed.reading, *on_rare_classes],
        "ranges": ranges_of(schema, parsed.values),
    }
    signs, warnings = findings(parsed.observed, examples, parsed.groups, risk)
    if parsed.unlabelled:
        unlabelled = (
            f"Rows without a label were left out: {parsed.unlabelled:,}. "
            "The bound is only about rows that have one."
        )
        warnings = (*warnings, unlabelled)
    said = (*parsed.in_full, *on_rare_classes)
    return Prepared(schema, examples, parsed.groups, parsed.prior_rows, notes, warnings, signs, said)


def _unknown_classes(parsed: Parsed, risk: Risk) -> list[str]:
    """Say what becomes of the rows whose class is too rare in the prior's rows. It may name someone."""
    unknown = parsed.targets < 0
    if not (parsed.schema.classes and unknown.any()):
        return []
    rare = parsed.labels.taken(unknown)
    if risk.by_class:
        raise InputError(
            f"The prior's rows lack a class of the balanced error, or hardly have it: {counted(rare)}. "
            "So few rows cannot bound its error. Join it to another class, or certify one class's error."
        )
    fate = "count as errors" if risk == ERROR else "play no part"
    lines = abridged(list(map(str, rare.lines.tolist())), 5)
    return [f"Rows of a class that is too rare among the prior's rows {fate}: row {lines}."]
