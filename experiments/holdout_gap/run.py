"""Compare the bound of `nonvacuous certify` with its prior's holdout bound.

    python -m experiments.holdout_gap.run TABLES

TABLES is a folder with the files that this script lists. The same command keeps finished runs.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import nonvacuous as nv
from experiments import shared
from nonvacuous.recipes import table_warnings


class Table(NamedTuple):
    """A file whose last column is the label, a GitHub repository that has a copy, and any --missing."""

    name: str
    file: str
    repository: str
    missing: tuple[str, ...] = ()


TABLES = (
    Table("Adult", "adult-train.csv", "jbrownlee/Datasets"),
    Table("Telco", "Telco-Customer-Churn.csv", "IBM/telco-customer-churn-on-icp4d"),
    Table("Bank", "bank-additional.csv", "GuruDoreswamy/ML101_Training", missing=("pdays=999",)),
    Table("Pima", "pima-indians-diabetes.csv", "jbrownlee/Datasets"),
    Table("Heart", "processed.cleveland.data", "EyedBread/naive-bayes"),
    Table("Wine quality", "winequality-white.csv", "jbrownlee/Datasets"),
)


def certified(path: Path, missing: tuple[str, ...], folder: Path) -> nv.Certificate:
    command = [sys.executable, "-m", "nonvacuous", "certify", str(path), "--out", str(folder)]
    command += [f"--missing={code}" for code in missing]
    if subprocess.call(command):
        raise nv.NonvacuousError(f"{path} was not certified.")
    return nv.load_summary(folder).certificate


def row(table: Table, certificate: nv.Certificate) -> list[str]:
    holdout = certificate.holdout_bound or 0
    shares = (certificate.bound, holdout, certificate.bound - holdout, certificate.guessing_error or 0)
    hidden = ", ".join(map(str, (certificate.model or {})["hidden"]))
    return [table.name, f"{certificate.n:,}", *(f"{100 * share:.2f}" for share in shares), hidden or "none"]


def main() -> None:
    parser = shared.argument_parser("holdout_gap", __doc__)
    parser.add_argument("tables", type=Path, help="the folder of tables")
    options = parser.parse_args()

    rows = []
    stopped = []
    for table in TABLES:
        path = options.tables / table.file
        signs = table_warnings(path, missing=table.missing, remarks=False)
        if signs:
            stopped.append(f"{table.name} is stopped, and gets no bound. {signs[0]}")
        else:
            rows.append(row(table, certified(path, table.missing, options.out / "runs" / path.stem)))

    sources = [[table.name, table.file, table.repository] for table in TABLES]
    paragraphs = [
        "# The bound on a table, beside its holdout bound",
        "Written by `experiments/holdout_gap/run.py`. Each is one run of `nonvacuous certify` with its "
        "defaults, seed 0 and δ = 0.035. The figures are percentages. The holdout bound is that of the same "
        "run's prior, and holds alone.",
        shared.markdown(["Table", "n", "Bound", "Holdout", "Excess", "Guessing", "Hidden layers"], rows),
        *stopped,
        "Bank is read with `--missing pdays=999`, which is its code for no earlier contact. "
        "Telco is IBM's simulated sample. The others are from the UCI Machine Learning Repository.",
        shared.markdown(["Table", "File", "GitHub repository"], sources, text_columns=3),
    ]
    shared.write_page(options.out / "table.md", paragraphs)


if __name__ == "__main__":
    shared.run_script(main)
