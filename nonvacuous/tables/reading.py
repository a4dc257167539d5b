"""What the user says that a table's cells mean."""

from dataclasses import dataclass

from nonvacuous.core.errors import check_choice, check_count
from nonvacuous.runs.schema import Mark
from nonvacuous.tables.cells import by_value, folded


@dataclass(frozen=True)
class Reading:
    """The options of `nonvacuous certify` that say what the cells mean. What is None is found from the file.

    Attributes:
        label: The column to predict.
        ignore: Columns that are no features.
        text: Columns that hold categories, even if they look like numbers.
        group: The column that says which rows belong together.
        decimal: The decimal mark.
        day_first: Whether 1/2/2024 is in February.
        first_year: The earliest year that two digits can stand for.
        missing: Cells that stand for no value, each as VALUE, or as NAME=VALUE for one column.
        missing_labels: "drop" leaves out the rows without a label. "keep" takes NA and its like for classes,
            and so any of the `missing` cells.
        exact_labels: Labels that differ only in case, or as 1 and 1.0 do, are different classes.
        quantity: The label is a number to regress on, and not a class.
    """

    label: str | None = None
    ignore: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    group: str | None = None
    decimal: Mark | None = None
    day_first: bool | None = None
    first_year: int | None = None
    missing: tuple[str, ...] = ()
    missing_labels: str | None = None
    exact_labels: bool = False
    quantity: bool = False

    def __post_init__(self) -> None:
        if self.missing_labels is not None:
            check_choice("--missing-labels", self.missing_labels, ("drop", "keep"))
        if self.first_year is not None:
            check_count("--first-year", self.first_year, 1000, 9000)

    @property
    def named_columns(self) -> list[str]:
        """The columns that the options speak of, besides the label and the group."""
        in_missing = [entry.rpartition("=")[0] for entry in self.missing]
        return [*self.ignore, *self.text, *(name for name in in_missing if name)]

    def missing_in(self, column: str) -> tuple[str, ...]:
        """The cells that stand for no value in this column."""
        entries = (entry.rpartition("=") for entry in self.missing)
        return tuple(by_value(cell) for name, _, cell in entries if folded(name) in ("", folded(column)))
