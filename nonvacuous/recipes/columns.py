"""The paper's seven networks, and the figures that it published for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.core.errors import InputError

if TYPE_CHECKING:
    from nonvacuous.proof.certificate import Certificate


class TableFigures(NamedTuple):
    """One column of the table. The stochastic network's (SNN) errors are Monte Carlo upper bounds."""

    train_error: float
    test_error: float
    snn_train_error: float
    snn_test_error: float
    bound: float
    kl: float
    parameters: float
    vc_dimension: float

    @classmethod
    def of(cls, certificate: Certificate, notes: Mapping[str, Any]) -> TableFigures:
        """The figures of a run from `reproduce`, given its certificate and its notes."""
        return cls(
            train_error=float(notes["train_error"]),
            test_error=float(notes["test_error"]),
            snn_train_error=float(certificate.empirical_error_bound),
            snn_test_error=float(notes["snn_test_error"]),
            bound=float(certificate.bound),
            kl=float(certificate.kl),
            parameters=float(notes["parameters"]),
            vc_dimension=float(notes["vc_dimension"]),
        )

    def as_text(self, *, published: bool = False) -> dict[str, str]:
        """Each row's name and figure: with the paper's digits if `published`, or else bounds rounded up."""
        digits = 3 if published else 4

        def upper(value: float, decimals: int) -> str:
            return f"{value:,.{decimals}f}" if published else f"{rounded_up(value, decimals):,}"

        return {
            "Train error": f"{self.train_error:.{digits}f}",
            "Test error": f"{self.test_error:.{digits}f}",
            "SNN train error": upper(self.snn_train_error, digits),
            "SNN test error": upper(self.snn_test_error, digits),
            "PAC-Bayes bound": upper(self.bound, digits),
            "KL divergence": upper(self.kl, 0),
            "Parameters": f"{self.parameters / 1e3:.0f}k" if published else f"{self.parameters:,.0f}",
            "VC dimension": f"{upper(self.vc_dimension / 1e6, 0)}m",
        }


@dataclass(frozen=True)
class Column:
    """One column of Table 1 of Dziugaite and Roy (2017), arXiv 1703.11008.

    Attributes:
        name: As the paper gives it, with the depth written as x2 or x3.
        hidden: The widths of the MLP's hidden layers.
        published: The paper's figures.
        random_labels: Whether the labels are coin tosses.
    """

    name: str
    hidden: tuple[int, ...]
    published: TableFigures
    random_labels: bool = False


COLUMNS = (
    Column("T-600", (600,), TableFigures(0.001, 0.018, 0.028, 0.034, 0.161, 5144, 471e3, 26e6)),
    Column("T-1200", (1200,), TableFigures(0.002, 0.018, 0.027, 0.035, 0.179, 5977, 943e3, 56e6)),
    Column("T-300x2", (300, 300), TableFigures(0.000, 0.015, 0.027, 0.034, 0.170, 5791, 326e3, 26e6)),
    Column("T-600x2", (600, 600), TableFigures(0.000, 0.016, 0.028, 0.033, 0.186, 6534, 832e3, 66e6)),
    Column("T-1200x2", (1200, 1200), TableFigures(0.000, 0.015, 0.029, 0.035, 0.223, 8558, 2384e3, 187e6)),
    Column("T-600x3", (600, 600, 600), TableFigures(0.000, 0.013, 0.027, 0.032, 0.201, 7861, 1193e3, 121e6)),
    Column(
        "R-600",
        (600,),
        TableFigures(0.007, 0.508, 0.112, 0.503, 1.352, 201131, 472e3, 26e6),
        random_labels=True,
    ),
)

_SPELLINGS = str.maketrans({"^": "x", "×": "x", "²": "x2", "³": "x3", "–": "-", "−": "-"})


def column_named(name: str) -> Column:
    """Find one of `COLUMNS` by its name.

    Args:
        name: In any letter case, and with the depth written as x2, ^2 or ².

    Returns:
        The column.

    >>> from nonvacuous.recipes import column_named
    >>> column_named("t-600²").hidden
    (600, 600)
    """
    wanted = str(name).strip().lower().translate(_SPELLINGS)
    for column in COLUMNS:
        if column.name.lower() == wanted:
            return column
    known = ", ".join(column.name for column in COLUMNS)
    raise InputError(f"Unknown column {name!r}. Choose from: {known}.")
