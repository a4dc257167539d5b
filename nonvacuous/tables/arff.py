"""Reading ARFF, with the types that its attributes declare."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec import structs

from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.table import Column, Declared, Table
from nonvacuous.tables.text import Text, open_text, with_charset

_ATTRIBUTE = re.compile(
    r"""\s*@attribute\s+(?:(['"])(?P<quoted>(?:\\.|(?!\1).)*)\1|(?P<plain>[^\s{]+))\s*(?P<type>.*)""", re.I
)
_DATE = re.compile(r"""date\s+['"]?(?P<form>.*?)['"]?\s*""", re.I)
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MM": "%m", "dd": "%d", "HH": "%H", "mm": "%M", "ss": "%S", "'": ""}
_BYTES_IN_A_CELL = 8


def read_arff(path: Path, layout: Layout, _: Sequence[str]) -> Table:
    import arff

    text = open_text(path, layout)
    attributes = [match for match in map(_ATTRIBUTE.match, text.lines()) if match]
    limits.check_table(path, text.line_count, len(attributes))
    # A sparse row leaves out its zeros.
    limits.check_unpacked(path, path.stat().st_size, _BYTES_IN_A_CELL * text.line_count * len(attributes))
    rows = arff.ArffDecoder().decode(_simplified(text), return_type=arff.DENSE_GEN)["data"]
    frame = pd.DataFrame(list(rows), columns=range(len(attributes)))
    lines = np.arange(len(frame)) + 1
    columns = []
    for place, attribute in enumerate(attributes):
        name = attribute["plain"] or re.sub(r"\\(.)", r"\1", attribute["quoted"])
        cells = frame[place] if layout.raw_cells else _with_dates(frame[place], attribute["type"])
        columns.append(Column(path, name.strip(), cells, lines, _declared(attribute["type"])))
    return Table(
        path, tuple(columns), structs.replace(with_charset(text), header=True), notices=(text.notice,)
    )


def _with_dates(cells: pd.Series, kind: str) -> pd.Series:
    """Read the dates of an attribute that declares their form, if they all have it."""
    if date := _DATE.fullmatch(kind):
        form = re.sub("|".join(_JAVA_FIELDS), lambda field: _JAVA_FIELDS[field[0]], date["form"])
        with contextlib.suppress(ValueError):
            return pd.to_datetime(cells, format=form)
    return cells


def _declared(kind: str) -> Declared | None:
    if kind.startswith("{"):
        return "category"
    return None if kind.lower().startswith(("numeric", "real", "integer")) else "text"


def _simplified(text: Text) -> Iterator[str]:
    """The lines in the part of ARFF that the library knows. It has no dates, and would round an integer."""
    for number, line in enumerate(text.lines()):
        if attribute := _ATTRIBUTE.match(line):
            kinds = {"category": attribute["type"], "text": "string", None: "numeric"}
            yield f"@attribute a{number} {kinds[_declared(attribute['type'])]}"
        else:
            yield "@relation r" if line.lstrip().lower().startswith("@relation") else line.strip().rstrip(",")
