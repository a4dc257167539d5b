"""Time whole commands beside release 0.2, which is taken from git. Run nothing else meanwhile.

python experiments/commands.py --out results/commands
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from harness import as_script, markdown, processor, remark, whole_number, write

import nonvacuous as nv

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE = "6a7f408"
_SECOND_TABLES = 3
_ROWS_AT_ONCE = 10_000
_QUICK_TRAINING = ["--steps", "220", "--trials", "55000"]

Table = list[list[str]]


class Cost(NamedTuple):
    """What a command took, and the bound that it gave."""

    seconds: float
    megabytes: float
    bound: float


class Bench(NamedTuple):
    """Where commands run, and the folders that hold the release's package and this checkout's."""

    place: Path
    sources: tuple[Path, Path]
    repeats: int
    quick: bool

    def run(self, source: Path, arguments: Sequence[str], cache: Path | None = None) -> Cost:
        """Run a command in a new process. Its cache folder is `cache`, or a new and empty one."""
        out = Path(tempfile.mkdtemp(dir=self.place))
        own = {name: value for name, value in os.environ.items() if not _would_distort(name)}
        environment = own | {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(cache or out / "cache")}
        command = [sys.executable, "-P", "-m", "nonvacuous", *arguments, "--out", str(out / "run")]
        if self.quick:
            command += _QUICK_TRAINING
        with (out / "log").open("w") as log:
            began = time.perf_counter()
            process = subprocess.Popen(command, cwd=self.place, env=environment, stdout=log, stderr=log)
            # A new process inherits this one's peak memory, which stays far below any command's.
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise nv.NonvacuousError(f"{' '.join(arguments)} failed in {source}: {(out / 'log').read_text()}")
        (record,) = out.rglob("certificate.json")
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        remark(f"{' '.join(arguments)}: {seconds:.1f} s and {megabytes:,.0f} MB in {source}")
        return Cost(seconds, megabytes, json.loads(record.read_bytes())["bound"])

    def compare(self, measure: Callable[[Path], Cost]) -> tuple[Cost, Cost]:
        """Measure the release and this checkout in turns. Returns the quickest run of each."""
        turns = [[measure(source) for source in self.sources] for _ in range(self.repeats)]
        return min(turn[0] for turn in turns), min(turn[1] for turn in turns)

    def csv(self, rows: int, features: int, seed: int, form: str = "%.4f") -> str:
        """Write normal features in this form, and a noisy linear label. Returns the file's name."""
        rng = np.random.default_rng(seed)
        weights = rng.normal(size=features)
        name = f"{rows}x{features}-{seed}.csv"
        with (self.place / name).open("w") as file:
            print(*(f"x{column}" for column in range(features)), "label", sep=",", file=file)
            for start in range(0, rows, _ROWS_AT_ONCE):
                x = rng.normal(size=(min(_ROWS_AT_ONCE, rows - start), features))
                y = x @ weights + rng.normal(size=len(x)) > 0
                np.savetxt(file, np.column_stack([x, y]), fmt=[form] * features + ["%d"], delimiter=",")
        return name


def _would_distort(variable: str) -> bool:
    return variable == "PYTHONDONTWRITEBYTECODE" or (variable.startswith("JAX_") and "CACHE" in variable)


def second_table(bench: Bench) -> tuple[str, Table]:
    first = bench.csv(500, 10, seed=0)
    caches = {source: Path(tempfile.mkdtemp(dir=bench.place)) for source in bench.sources}

    def from_cold(source: Path) -> Cost:
        shutil.rmtree(caches[source], ignore_errors=True)
        return bench.run(source, ["certify", first], caches[source])

    def after_the_first(file: str, source: Path) -> Cost:
        # A copy of the cache would not do: its path is part of each program's key.
        before = set(caches[source].rglob("*-cache"))
        cost = bench.run(source, ["certify", file], caches[source])
        for added in set(caches[source].rglob("*-cache")) - before:
            added.unlink()
        return cost

    cold = bench.compare(from_cold)
    rows = [["Table", "Then", "Now", "Of the first, then", "Of the first, now"]]
    rows.append(["The first", *(f"{each.seconds:.1f} s" for each in cold), "", ""])
    for seed in range(1, 2 if bench.quick else 1 + _SECOND_TABLES):
        warm = bench.compare(functools.partial(after_the_first, bench.csv(500, 10, seed)))
        times = [f"{each.seconds:.1f} s" for each in warm]
        ratios = [f"{second.seconds / first.seconds:.2f}" for first, second in zip(cold, warm, strict=True)]
        rows.append([f"A second, from seed {seed}", *times, *ratios])
    return "`certify` on a second table of 500 rows and 10 features, with only the first one's cache", rows


def large_csv(bench: Bench) -> tuple[str, Table]:
    rows = 2000 if bench.quick else 1_000_000
    # Every digit of a float64, as pandas writes it.
    file = bench.csv(rows, 50, seed=0, form="%.17g")
    megabytes = (bench.place / file).stat().st_size / 1e6
    title = f"`certify` on a large CSV, with an empty cache: {rows:,} rows, 50 features, {megabytes:,.0f} MB"
    return title, _side_by_side(bench, ["certify", file])


def reproduce(bench: Bench) -> tuple[str, Table]:
    options = ["--sgd-epochs", "1"] if bench.quick else []
    return "`reproduce T-600`, with an empty cache", _side_by_side(bench, ["reproduce", "T-600", *options])


def _side_by_side(bench: Bench, arguments: Sequence[str]) -> Table:
    then, now = bench.compare(lambda source: bench.run(source, arguments))
    rows = [["", "Then", "Now", "Now ÷ then"]]
    formats = {"Time": "{:.1f} s", "Peak memory": "{:,.0f} MB", "Bound": "{:.4f}"}
    for (name, form), old, new in zip(formats.items(), then, now, strict=True):
        rows.append([name, form.format(old), form.format(new), f"{new / old:.2f}"])
    return rows


JOBS = {"second-table": second_table, "large-csv": large_csv, "reproduce": reproduce}


def _unpack_release(place: Path) -> Path:
    archive = place / "release.zip"
    if subprocess.call(["git", "-C", CHECKOUT, "archive", "--output", archive, RELEASE, "nonvacuous"]):
        raise nv.InputError(f"{CHECKOUT} must be a clone that has the commit {RELEASE}.")
    shutil.unpack_archive(archive, place / RELEASE)
    return place / RELEASE


def main(only: list[str] | None, repeats: int, quick: bool, out: Path) -> bool:
    note = (
        "Written by `experiments/commands.py` on {cores} cores ({processor}), ".format(**processor())
        + f'with JAX {jax.__version__}. "Then" is {RELEASE}. Each figure is from the quickest of {repeats} '
        "runs of the whole command, which the two releases made in turns."
    )
    if quick:
        note += " With `--quick` the jobs are cut short, so these figures say nothing."
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), (_unpack_release(Path(scratch)), CHECKOUT), repeats, quick)
        # Python compiles its modules and the system reads them from disk only once, and that is not timed.
        for source in bench.sources:
            bench.run(source, ["certify", bench.csv(100, 2, seed=0), "--hidden", ""])
        for job in only or JOBS:
            title, rows = JOBS[job](bench)
            text = f"# {title}\n\n{note}\n\n{markdown(rows)}\n"
            write(out, {f"{job}.md": text})
            print(text)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=JOBS, help="a job; by default, all")
    parser.add_argument("--repeats", type=whole_number(1, 100), default=2, help="runs of each (default: 2)")
    parser.add_argument("--quick", action="store_true", help="tiny jobs, to try the script")
    parser.add_argument("--out", type=Path, default=Path("runs/commands"), help="for one page a job")
    as_script(lambda: main(**vars(parser.parse_args())))
