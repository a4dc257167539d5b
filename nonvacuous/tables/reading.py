"""What the user says about a table."""

from dataclasses import dataclass

from nonvacuous.core.errors import check_choice, check_count
from nonvacuous.runs.schema import Mark
from nonvacuous.tables.cells import by_value, folded


@dataclass(frozen=True)
class Reading:
    """The options of `nonvacuous certify` that say what the cells mean. A `quantity` is regressed on."""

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
        in_missing = (entry.rpartition("=")[0] for entry in self.missing)
        return [*self.ignore, *self.text, *filter(None, in_missing)]

    def missing_in(self, column: str) -> tuple[str, ...]:
        """The cells that stand for no value in this column. Each was given as VALUE or as NAME=VALUE."""
        entries = (entry.rpartition("=") for entry in self.missing)
        return tuple(by_value(cell) for name, _, cell in entries if folded(name) in ("", folded(column)))
