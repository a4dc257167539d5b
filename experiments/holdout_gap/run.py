"""Compare the bound of `nonvacuous certify` with its prior's holdout bound, and with a fair holdout's.

    python -m experiments.holdout_gap.run TABLES

TABLES is a folder with the files that this script lists. The same command keeps finished runs.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import nonvacuous as nv
from experiments import holdouts, shared
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.models.registry import rebuild
from nonvacuous.recipes import table_warnings
from nonvacuous.runs.schema import Layout
from nonvacuous.tables.certifying import trained_run
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare_file
from nonvacuous.tables.reading import Reading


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


def certified(path: Path, missing: tuple[str, ...], folder: Path, *options: str) -> nv.Certificate:
    command = [sys.executable, "-m", "nonvacuous", "certify", str(path), "--out", str(folder), *options]
    command += [f"--missing={code}" for code in missing]
    if subprocess.call(command):
        raise nv.NonvacuousError(f"{path} was not certified.")
    return nv.load_summary(folder).certificate


def fair_share(path: Path, missing: tuple[str, ...]) -> float:
    """The share of the rows that a holdout should train on. The pilots' own certificates are not read."""
    losses = []
    for share in holdouts.PILOT_SHARES:
        options = Options(holdout=True, prior_share=share)
        table = prepare_file(path, Layout(), Reading(missing=missing), options)
        pilot = trained_run(table, options)
        x, y = table.examples
        rows = holdouts.judged_rows(options.key, len(y))
        model = rebuild(pilot.certificate.model or {}, x.shape[1:], pilot.params)
        losses.append(nv.error_rate(model, pilot.params, (x[rows], y[rows])))
    return holdouts.best_share(losses, len(y))


def row(table: Table, path: Path, out: Path) -> list[str]:
    stated = certified(path, table.missing, out / path.stem)
    share = fair_share(path, table.missing)
    fair = certified(path, table.missing, out / f"{path.stem}-holdout", "--holdout", f"--prior-share={share}")
    holdout = stated.holdout_bound or 0
    hidden = ", ".join(map(str, (stated.model or {})["hidden"]))
    return [
        table.name,
        f"{stated.n:,}",
        _percent(stated.bound),
        _percent(holdout),
        _percent(stated.bound - holdout),
        f"{_percent(fair.bound)} ({share:.0%})",
        _percent(stated.guessing_error or 0),
        hidden or "none",
    ]


def _percent(share: float) -> str:
    return f"{rounded_up(100 * share, 2)}"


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
            rows.append(row(table, path, options.out / "runs"))

    sources = [[table.name, table.file, table.repository] for table in TABLES]
    header = ["Table", "n", "Bound", "Holdout", "Excess", "Fair holdout", "Guessing", "Hidden layers"]
    paragraphs = [
        "# The bound on a table, beside its holdout bound",
        "Written by `experiments/holdout_gap/run.py`. Each is one run of `nonvacuous certify` with its "
        "defaults, seed 0 and δ = 0.035. The figures are percentages. The holdout bound is that of the same "
        "run's prior, which is learnt on half. Each bound holds alone.",
        shared.markdown(header, rows),
        f"The fair holdout is another run, with `--holdout`. {holdouts.METHOD} It is in brackets.",
        *stopped,
        "Bank is read with `--missing pdays=999`, which is its code for no earlier contact. "
        "Telco is IBM's simulated sample. The others are from the UCI Machine Learning Repository.",
        shared.markdown(["Table", "File", "GitHub repository"], sources, text_columns=3),
    ]
    shared.write_page(options.out / "table.md", paragraphs)


if __name__ == "__main__":
    shared.run_script(main)
