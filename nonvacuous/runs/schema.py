"""A table's schema: how its columns become features and classes. A run stores it as its `encoding`."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from nonvacuous.checks.ranges import LARGEST, Positive, Signed, Whole

Mark = Literal[".", ","]
Matching = Literal["exact", "text", "value"]
"""Which cells are the same: equal texts, those that differ only in case, or also 1 and 1.0."""

FIRST_YEAR = 1969
"""Where the hundred years start that a year of two digits lies in, as POSIX has it."""

_Share = Annotated[float, Meta(ge=0, le=1)]


class Layout(Struct, frozen=True):
    """How a table lies in its file. What is None is recognised from the file.

    Attributes:
        header, header_rows, skip, skip_last, charset, delimiter, sheet: The options of `nonvacuous certify`.
        found_charset: The encoding other than Unicode that the certified file was found to have.
        stray_bytes: Read each byte that is not Unicode as its character in Windows-1252.
        raw_cells: Count a workbook's hidden sheets, leave a merged range's later cells blank, and pass over
            the form that ARFF declares for its dates.
    """

    header: bool | None = None
    header_rows: Positive | None = None
    skip: Whole | None = None
    skip_last: Whole | None = None
    charset: str | None = None
    delimiter: Annotated[str, Meta(pattern=r'^[^"\r\n]\Z')] | None = None
    sheet: str | None = None
    found_charset: str | None = None
    stray_bytes: bool = False
    raw_cells: bool = False


class Scaled(Struct, frozen=True):
    """A column whose feature is (value − centre)/scale, and 0 where the value is missing.

    Attributes:
        flag: Whether a second feature says where it is missing.
        absent: The share of the prior's rows that lack a value, if that is known.
    """

    name: str
    centre: Signed = 0.0
    scale: Annotated[float, Meta(gt=0, le=LARGEST)] = 1.0
    flag: bool = False
    absent: _Share | None = None

    @property
    def width(self) -> int:
        return 1 + self.flag


class Numbers(Scaled, frozen=True, tag="number"):
    """A column of numbers.

    Attributes:
        mark: The decimal mark of those that are written as text, if any has one.
        unit: What stands beside each, such as kg or $.
        missing: Further cells that stand for a missing number, such as -999. With "none" among them,
            other such numbers are real.
    """

    mark: Mark | None = None
    unit: str | None = None
    missing: tuple[str, ...] = ()


class Times(Scaled, frozen=True, tag="time"):
    """A column of points in time, in days since 1970.

    Attributes:
        form: For those that are written as text, "iso" or their format for `strptime`.
        first_year: The earliest year that two digits can stand for.
        missing: Days that stand for no date, such as 9999-12-31.
    """

    form: str = "iso"
    first_year: Annotated[int, Meta(ge=1000, le=9000)] = FIRST_YEAR
    missing: tuple[str, ...] = ()


class Durations(Scaled, frozen=True, tag="duration"):
    """A column of durations, in seconds."""


class Categories(Struct, frozen=True, tag="category"):
    """One feature for each value. Any other value has none, as the share `absent` of the prior's rows had."""

    name: str
    values: tuple[str, ...]
    matching: Matching
    absent: _Share | None = None

    @property
    def width(self) -> int:
        return len(self.values)


Measured = Numbers | Times | Durations
Field = Measured | Categories
"""One column's entry in a schema."""


class Schema(Struct, frozen=True):
    """What turns a file into the network's input. `nonvacuous.tables` learns and applies it.

    Attributes:
        label: The name of the labels' column or array, if it has one.
        classes: Their names, in the order of their numbers. A regression has none.
        matching: Which labels are the same class.
        columns: For a table, those that are used. For arrays, one for each feature, or one for whole images.
        shape: For arrays, that of one example. None for a table.
        left_out: For each other column but the label and the group, why it is no feature.
            Of arrays, such a column is among `columns` too, and is always 0.
        withheld_names: How many further columns are left out, whose names are not stored.
        layout, decimal: What it takes to read the certified file again.
        group: The column that names each row's group.
        dropped_labels: Rows with one of these for a label are no examples.
        target: For a regression on a table, how its labels are written. They are never rescaled.
    """

    label: str | None
    classes: tuple[str, ...]
    matching: Matching
    columns: tuple[Field, ...]
    shape: tuple[Positive, ...] | None = None
    left_out: dict[str, str] = {}
    withheld_names: Whole = 0
    layout: Layout = Layout()
    decimal: Mark | None = None
    group: str | None = None
    dropped_labels: tuple[str, ...] = ()
    target: Numbers | None = None

    @property
    def width(self) -> int:
        """How many features it gives."""
        return sum(column.width for column in self.columns) if self.shape is None else math.prod(self.shape)
