"""What the scripts share: their command line, making and timing runs, and writing pages."""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import flax.linen as nn
import jax
import numpy as np
from tabulate import tabulate

import nonvacuous as nv
from nonvacuous import deterministic
from nonvacuous.progress import Progress, display

Result = TypeVar("Result")

_RESULTS = Path(__file__).resolve().parents[1] / "results"
_TIMING = "timing.json"
# What all versions of one output begin with: a figure's size, a page's title, a header, or a first JSON key.
_OPENING = re.compile(rb"\A(?:\x89PNG.{50}|\W*[^\r\n:]{0,40})", re.DOTALL)


# The command line


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The parser of the script that writes results/NAME. It has the option --out."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs", name), help="default: %(default)s")
    return parser


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0, help="default: 0")


def whole_number(minimum: int, maximum: int) -> Callable[[str], int]:
    """An argparse type."""

    def number(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"it must be from {minimum} to {maximum:,}")
        return int(text)

    return number


def run_script(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status that `main` returns. Bad input gives a message and the status 2."""
    try:
        sys.exit(main())
    except (nv.NonvacuousError, OSError) as error:
        report_error(error)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from the last checkpoint.")


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def report_error(error: object) -> None:
    # The library's messages advise --overwrite, which the scripts do not have.
    remark(re.sub(r"replace it with --overwrite \(.*?\)", "move that run away", f"Error: {error}"))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if its contents are not as expected."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise nv.DamagedRunError(f"{path} is damaged: {error!r}") from error


# Making runs


class ShortJob(NamedTuple):
    """A run that is too short to need checkpoints: the settings that identify it, and what makes it."""

    settings: Mapping[str, Any]
    make: Callable[[], nv.Run]

    def finish(self, folder: Path) -> None:
        nv.resumable_run(folder, self.settings, lambda checkpoint: self.make())


class Outcome(NamedTuple):
    certificate: nv.Certificate
    notes: Mapping[str, Any]


def finish_short_jobs(out: Path, jobs: Mapping[str, ShortJob]) -> dict[str, Outcome]:
    """Make each run in the folder `out / name`, unless it is there already, and time them together."""
    began = time.perf_counter()
    missing = [name for name, job in jobs.items() if not nv.is_finished(out / name, job.settings)]
    for number, name in enumerate(missing, 1):
        remark(f"{number} of {len(missing)}: {name}")
        jobs[name].finish(out / name)
    if missing:
        _write_timing(out, began, resumed=len(missing) < len(jobs))
    summaries = {name: nv.load_summary(out / name) for name in jobs}
    return {name: Outcome(summary.certificate, summary.notes) for name, summary in summaries.items()}


class LongJob(NamedTuple):
    """A run that gets a process of its own. `make(folder, progress)` saves it, and must be picklable."""

    title: str
    folder: Path
    settings: Mapping[str, Any]
    make: Callable[[Path, Progress], object]


def finish_long_jobs(jobs: Sequence[LongJob]) -> bool:
    """Make and time each run that is not finished, and return whether all are now there.

    A job that fails, crashes or runs out of memory stops no other.
    """
    failed = []
    for job in jobs:
        try:
            if not nv.is_finished(job.folder, job.settings):
                in_a_new_process(_make_and_time, job)
        except (nv.NonvacuousError, BrokenExecutor) as error:
            report_error(f"{job.title}: {error}")
            failed.append(job.title)
        except Exception:
            logging.exception("%s crashed. The same command resumes it.", job.title)
            failed.append(job.title)
    if failed:
        report_error(f"These runs failed: {'; '.join(failed)}.")
    return not failed


def _make_and_time(job: LongJob) -> None:
    began = time.perf_counter()
    resumed = (job.folder / "unfinished-run").exists()
    with display(job.title) as progress:
        job.make(job.folder, progress)
    _write_timing(job.folder, began, resumed=resumed)


def in_a_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call the function where nothing is compiled yet, and the peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def held_out_error(model: nn.Module, run: nv.Run, test: Any, key: jax.Array, passes: int = 1) -> float:
    """The test error of the very predictor that a run certifies. A stochastic one makes several passes."""
    if run.certificate.kind != "stochastic":
        return float(np.mean(deterministic.predict(model, run, test.x) != test.y))
    x, y = test.take(np.tile(np.arange(len(test.y)), passes))
    return float(np.mean(nv.predict(model, run.posterior, x, key=key) != y))


# Time and memory


class Machine(NamedTuple):
    processor: str
    cores: int

    def __str__(self) -> str:
        return f"{self.cores} {'core' if self.cores == 1 else 'cores'} ({self.processor})"


def machine() -> Machine:
    if sys.platform != "linux":
        return Machine(platform.processor(), os.cpu_count() or 1)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return Machine(names[0] if names else platform.machine(), len(os.sched_getaffinity(0)))


def peak_megabytes() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, `getrusage` would report the parent's peak, which a new process inherits.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _write_timing(folder: Path, began: float, *, resumed: bool) -> None:
    # The time before an interruption is not known.
    timing = {
        "seconds": None if resumed else round(time.perf_counter() - began),
        "processor_seconds": None if resumed else round(time.process_time()),
        "megabytes": round(peak_megabytes()),
        **machine()._asdict(),
    }
    write(folder, {_TIMING: json.dumps(timing) + "\n"})


def cost_of(folder: Path) -> str:
    """The wall time, peak memory and processor that a folder records, as text that Markdown leaves alone."""
    path = folder / _TIMING
    if not path.exists():
        return "not timed"
    with reading(path):
        timing = json.loads(path.read_bytes())
        words = re.findall(r"[A-Za-z0-9.-]+", re.sub(r"\((R|TM)\)", "", timing["processor"]))
        memory_and_processor = (
            f"{timing['megabytes'] / 1000:.1f} GB, {' '.join(words) or 'an unnamed processor'}"
        )
        if timing["seconds"] is None:
            return f"resumed, {memory_and_processor}"
        cores = "1 core" if timing["cores"] == 1 else f"{timing['cores']:d} cores"
        wall = f"{timing['seconds'] / 60:.0f} min on {cores}"
        return (
            f"{wall} ({timing['processor_seconds'] / 60:.0f} min of processor time), {memory_and_processor}"
        )


# Writing pages


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table whose first columns hold text and are set to the left. The figures are set to the right."""
    sides = ["left" if column < text_columns else "right" for column in range(len(header))]
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides if rows else None)


def written_by(name: str, seed: int, out: Path) -> str:
    """The last line of a page whose runs were made by `finish_short_jobs`."""
    return f"Written by `experiments/{name}/run.py`, with seed {seed}. The whole script: {cost_of(out)}."


def write_page(path: Path, paragraphs: Sequence[str]) -> None:
    """Write a page of Markdown, and print it."""
    text = "\n\n".join(paragraphs) + "\n"
    write(path.parent, {path.name: text})
    print(text, end="", flush=True)


def write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write each file whole, or not at all. Only an earlier version of the same output is replaced."""
    encoded = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    for name, contents in encoded.items():
        _check_replaceable(folder / name, contents)
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in encoded.items():
        part = folder / f".{name}.part"
        part.write_bytes(contents)
        part.replace(folder / name)


def _check_replaceable(path: Path, contents: bytes) -> None:
    # The scripts wrote all of results/, and version control keeps it.
    if not path.exists() or path.resolve().is_relative_to(_RESULTS):
        return
    if _OPENING.findall(path.read_bytes()) != _OPENING.findall(contents):
        raise nv.InputError(
            f"{path} is not this script's output, and is never replaced. Move it, or choose another --out."
        )
