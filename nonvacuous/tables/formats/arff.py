"""Reading ARFF, with the types that its attributes declare."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec import structs

from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.formats.text import TextFile, open_text
from nonvacuous.tables.table import Declared, Table, TableColumn

_ATTRIBUTE = re.compile(
    r"""\s*@attribute\s+(?:(['"])(?P<quoted>(?:\\.|(?!\1).)*)\1|(?P<plain>[^\s{]+))\s*(?P<type>.*)""", re.I
)
_DATE = re.compile(r"""date\s+['"]?(?P<form>.*?)['"]?\s*""", re.I)
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MM": "%m", "dd": "%d", "HH": "%H", "mm": "%M", "ss": "%S", "'": ""}


def read_arff(path: Path, layout: Layout) -> Table:
    """Read a file whose rows are dense or sparse."""
    import arff

    text = open_text(path, layout)
    attributes = [match for match in map(_ATTRIBUTE.match, text.lines()) if match]
    limits.check_table(path, text.line_count, len(attributes))
    # A sparse row leaves out its zeros, so the file may be far smaller than its table.
    limits.check_unpacked(
        path, path.stat().st_size, limits.BYTES_IN_A_CELL * text.line_count * len(attributes)
    )

    rows = arff.ArffDecoder().decode(_simplified(text), return_type=arff.DENSE_GEN)["data"]
    frame = pd.DataFrame(list(rows), columns=range(len(attributes)))
    lines = np.arange(len(frame)) + 1
    columns = []
    for index, attribute in enumerate(attributes):
        name = attribute["plain"] or re.sub(r"\\(.)", r"\1", attribute["quoted"])
        cells = frame[index] if layout.raw_cells else _with_dates(frame[index], attribute["type"])
        columns.append(TableColumn(path, name.strip(), cells, lines, _declared(attribute["type"])))
    layout = structs.replace(text.found_layout, header=True)
    return Table(path, tuple(columns), layout, notices=(text.notice,))


def _with_dates(cells: pd.Series, arff_type: str) -> pd.Series:
    """Read the dates of an attribute that declares their form, if they all have it."""
    date = _DATE.fullmatch(arff_type)
    if date is None:
        return cells
    form = re.sub("|".join(_JAVA_FIELDS), lambda field: _JAVA_FIELDS[field[0]], date["form"])
    try:
        return pd.to_datetime(cells, format=form)
    except ValueError:
        return cells


def _declared(arff_type: str) -> Declared | None:
    if arff_type.startswith("{"):
        return "category"
    is_numeric = arff_type.lower().startswith(("numeric", "real", "integer"))
    return None if is_numeric else "text"


def _simplified(text: TextFile) -> Iterator[str]:
    """The lines in the part of ARFF that the library knows. It has no dates, and would round an integer."""
    for number, line in enumerate(text.lines()):
        attribute = _ATTRIBUTE.match(line)
        if attribute:
            known_types = {"category": attribute["type"], "text": "string", None: "numeric"}
            yield f"@attribute a{number} {known_types[_declared(attribute['type'])]}"
        elif line.lstrip().lower().startswith("@relation"):
            yield "@relation r"
        else:
            yield line.strip().rstrip(",")
