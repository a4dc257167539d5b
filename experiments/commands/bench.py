"""Running the command line in a new process, and measuring its time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nonvacuous as nv
from experiments import shared

_ROWS_AT_ONCE = 10_000


class Cost(NamedTuple):
    """What a command took, and the certificate that it gave."""

    seconds: float
    megabytes: float
    certificate: nv.Certificate

    @property
    def hidden_layers(self) -> str:
        return ", ".join(map(str, (self.certificate.model or {})["hidden"])) or "none"

    def as_markdown(self) -> str:
        row = [f"{self.seconds:.1f} s", f"{self.megabytes:,.0f} MB", f"{self.certificate.bound}"]
        return shared.markdown(["Time", "Peak memory", "Bound"], [row], text_columns=0)


class Bench(NamedTuple):
    """A folder for the commands' files, how often each command runs, and whether it is cut short."""

    scratch: Path
    repeats: int
    quick: bool

    @property
    def method(self) -> str:
        runs = "one run" if self.repeats == 1 else f"the quickest of {self.repeats} runs"
        return f"Each figure is from {runs} of the whole command."

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def completed(self, arguments: Sequence[str], out: Path) -> list[str]:
        """A command's arguments, with its folder and with any that cut it short."""
        shorter = ["--steps", "220", "--trials", "55000"] if self.quick else []
        return [*arguments, *shorter, "--out", str(out)]

    def warm_up(self) -> None:
        """Let Python compile its modules, and the system read them from disk. That happens only once."""
        file = self.write_csv(rows=100, features=2, seed=0)
        self._run(["certify", file, "--hidden", ""], self.new_folder())

    def quickest(self, arguments: Sequence[str], cache: Path | None = None, *, keep: bool = False) -> Cost:
        """The quickest of several runs of a command.

        Args:
            arguments: The command's.
            cache: The cache folder, which each run finds as it is now. By default, an empty one.
            keep: Leave the programs that the last run compiled in the cache.
        """
        cache = cache or self.new_folder()
        # A copy of the cache for each run would not do, as its path is part of each program's key.
        before = _files_in(cache)
        costs = []
        for repeat in range(1, self.repeats + 1):
            costs.append(self._run(arguments, cache))
            if repeat < self.repeats or not keep:
                for added in _files_in(cache) - before:
                    added.unlink()
        return min(costs, key=lambda cost: cost.seconds)

    def _run(self, arguments: Sequence[str], cache: Path) -> Cost:
        folder = self.new_folder()
        command = [sys.executable, "-m", "nonvacuous", *self.completed(arguments, folder / "run")]
        environment = {name: value for name, value in os.environ.items() if not _affects_caching(name)}
        environment["XDG_CACHE_HOME"] = str(cache)
        with (folder / "log").open("w") as log:
            began = time.perf_counter()
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            # A new process inherits this one's peak memory, which stays below any command's.
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise nv.NonvacuousError(f"{' '.join(arguments)} failed: {(folder / 'log').read_text()}")
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        megabytes = usage.ru_maxrss * bytes_per_unit / 1e6
        shared.remark(f"{' '.join(arguments)}: {seconds:.1f} s and {megabytes:,.0f} MB")
        (record,) = folder.rglob("certificate.json")
        return Cost(seconds, megabytes, nv.load_summary(record.parent).certificate)

    def write_csv(self, rows: int, features: int, seed: int, number_format: str = "%.4f") -> str:
        """Write a table of normal features and a noisy linear label, and return its path."""
        rng = np.random.default_rng(seed)
        weights = rng.normal(size=features)
        formats = [number_format] * features + ["%d"]
        path = self.scratch / f"{rows}x{features}-{seed}.csv"
        with path.open("w") as file:
            print(*(f"x{column}" for column in range(features)), "label", sep=",", file=file)
            for start in range(0, rows, _ROWS_AT_ONCE):
                x = rng.normal(size=(min(_ROWS_AT_ONCE, rows - start), features))
                y = x @ weights + rng.normal(size=len(x)) > 0
                np.savetxt(file, np.column_stack([x, y]), fmt=formats, delimiter=",")
        return str(path)


def _files_in(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_file()}


def _affects_caching(variable: str) -> bool:
    return variable == "PYTHONDONTWRITEBYTECODE" or (variable.startswith("JAX_") and "CACHE" in variable)
