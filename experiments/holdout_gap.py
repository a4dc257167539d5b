"""Compare the bound of `nonvacuous certify` with its prior's holdout bound.

python experiments/holdout_gap.py TABLES --out runs/holdout_gap

TABLES is a folder with the files that SOURCES lists. The same command keeps finished runs.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from harness import as_script, markdown, write

import nonvacuous as nv
from nonvacuous.recipes import table_warnings

# Each table's file, and a GitHub repository that has a copy. The label is the last column.
SOURCES = {
    "Adult": ("adult-train.csv", "jbrownlee/Datasets"),
    "Telco": ("Telco-Customer-Churn.csv", "IBM/telco-customer-churn-on-icp4d"),
    "Bank": ("bank-additional.csv", "GuruDoreswamy/ML101_Training"),
    "Pima": ("pima-indians-diabetes.csv", "jbrownlee/Datasets"),
    "Heart": ("processed.cleveland.data", "EyedBread/naive-bayes"),
    "Wine quality": ("winequality-white.csv", "jbrownlee/Datasets"),
}
# The answers to the command's questions.
MISSING = {"Bank": ["pdays=999"]}


def figures(table: Path, folder: Path, options: list[str]) -> list[str]:
    """Run the command, and give its row of the results."""
    command = [sys.executable, "-m", "nonvacuous", "certify", str(table), *options, "--out", str(folder)]
    if subprocess.call(command):
        raise nv.NonvacuousError(f"{table} was not certified.")
    made = nv.load_summary(folder).certificate
    holdout = made.holdout_bound or 0
    hidden = ", ".join(map(str, (made.model or {})["hidden"])) or "none"
    shares = (made.bound, holdout, made.bound - holdout, made.guessing_error or 0)
    return [f"{made.n:,}", *map(percent, shares), hidden]


def main(tables: Path, out: Path) -> bool:
    rows = [["Table", "n", "Bound", "Holdout", "Excess", "Guessing", "Hidden layers"]]
    stopped = []
    for name, (file, _) in SOURCES.items():
        missing = MISSING.get(name, [])
        options = [f"--missing={each}" for each in missing]
        if signs := table_warnings(tables / file, missing=missing, remarks=False):
            stopped.append(f"{name} is stopped, and gets no bound. {signs[0]}")
        else:
            rows.append([name, *figures(tables / file, out / "runs" / Path(file).stem, options)])
    parts = [
        "# The bound on a table, beside its holdout bound",
        "Written by `experiments/holdout_gap.py`. Each is one run of `nonvacuous certify` with its defaults, "
        "seed 0 and δ = 0.035. The figures are percentages. The holdout bound "
        "is that of the same run's prior, and holds alone.",
        markdown(rows),
        *stopped,
        "Bank is read with `--missing pdays=999`, which is its code for no earlier contact. "
        "Telco is IBM's simulated sample. The others are from the UCI Machine Learning Repository.",
        markdown(
            [["Table", "File", "GitHub repository"], *([name, *each] for name, each in SOURCES.items())],
            text=3,
        ),
    ]
    write(out, {"table.md": (text := "\n\n".join(parts) + "\n")})
    print(text, end="")
    return True


def percent(value: float) -> str:
    return f"{100 * value:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", type=Path, help="the folder of tables")
    parser.add_argument("--out", type=Path, default=Path("runs/holdout_gap"), help="for runs and table.md")
    as_script(lambda: main(**vars(parser.parse_args())))
