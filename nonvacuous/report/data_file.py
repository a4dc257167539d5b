"""What a run records about the file that it was certified on."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from nonvacuous.runs.schema import Schema

# An estimator has no file, and stores this name for one.
_NO_FILE = "DATA.csv"


class DataFile(NamedTuple):
    """A run's table, or its file of arrays. Whatever the run does not record is None or empty.

    Attributes:
        name: Its name, without the folder.
        sha256: Of the file's bytes.
        label: The name of the column that is predicted.
        classes: The label's values, in the order of their numbers.
        unit: The label's, if it is a quantity.
        group: The name of the column that gives each row's group.
        columns: The names of those that the model is given.
        reading: Sentences on how the file was understood, and why any column was left out.
    """

    name: str | None = None
    sha256: str | None = None
    label: str | None = None
    classes: tuple[str, ...] = ()
    unit: str | None = None
    group: str | None = None
    columns: tuple[str, ...] = ()
    reading: tuple[str, ...] = ()


def data_file_of(schema: Schema | None, notes: Mapping[str, Any]) -> DataFile:
    """Gather it from the run's schema and notes. Without a schema, the notes are the user's own."""
    if schema is None:
        return DataFile()
    file = notes.get("file", _NO_FILE)
    return DataFile(
        name=None if file == _NO_FILE else PurePath(file).name,
        sha256=notes.get("file_sha256"),
        label=schema.label,
        classes=schema.classes,
        unit=schema.target.unit if schema.target else None,
        group=schema.group,
        columns=tuple(column.name for column in schema.columns) if schema.shape is None else (),
        reading=tuple(notes.get("reading", ())),
    )
