"""What the scripts share: running each job in a process of its own, timing it, and writing tables.

A job that crashes or runs out of memory then stops no other.
"""

import argparse
import contextlib
import importlib
import json
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tabulate import tabulate

import nonvacuous as nv
from nonvacuous.progress import display

_TIMING, _BAD_INPUT = "timing.json", 2
_RESULTS = Path(__file__).resolve().parents[1] / "results"
# What all versions of one output begin with: a figure's size, a page's title, a header, or a first JSON key.
_OPENING = re.compile(rb"\A(?:\x89PNG.{50}|\W*[^\r\n:]{0,40})", re.DOTALL)


class Task(NamedTuple):
    """A run that `make(folder, progress, *arguments)` writes. The arguments must fit in JSON."""

    title: str
    notes: Mapping[str, Any]
    folder: Path
    make: Callable[..., object]
    arguments: Sequence[Any]


def report_error(error: object) -> None:
    """Unlike the command, the scripts have no --overwrite, so they do not advise it."""
    remark(re.sub(r"replace it with --overwrite \(.*?\)", "move that run away", f"Error: {error}"))


def ensure_all(tasks: Sequence[Task]) -> bool:
    """Make each run, or keep it if it is finished. Returns whether all are now there."""
    failed = [task.title for task in tasks if not _ensure(task)]
    if failed:
        report_error(f"These runs failed: {'; '.join(failed)}.")
    return not failed


def _ensure(task: Task) -> bool:
    try:
        if nv.is_finished(task.folder, task.notes, overwrite=False):
            return True
    except nv.NonvacuousError as error:
        report_error(error)
        return False
    here = str(Path(__file__).resolve().parent)
    code = f"import sys; sys.path.insert(0, {here!r}); from {__name__} import child; child(sys.argv[1])"
    order = [task.title, str(task.folder), task.make.__module__, task.make.__name__, *task.arguments]
    status = subprocess.call([sys.executable, "-P", "-c", code, json.dumps(order)])
    if status not in (0, _BAD_INPUT):
        report_error(f"{task.title}: its process ended with status {status}. The same command resumes it.")
    return status == 0


def child(order: str) -> None:
    title, out, module, name, *arguments = json.loads(order)
    folder, began = Path(out), time.perf_counter()
    resumed = (folder / "unfinished-run").exists()
    try:
        with display(title) as progress:
            getattr(importlib.import_module(module), name)(folder, progress, *arguments)
    except nv.NonvacuousError as error:
        report_error(error)
        sys.exit(_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(130)
    write_timing(folder, began, resumed=resumed)


def write_timing(folder: Path, began: float, *, resumed: bool) -> None:
    seconds = {"seconds": time.perf_counter() - began, "processor_seconds": time.process_time()}
    # The time before an interruption is not known.
    timing = {name: None if resumed else round(value) for name, value in seconds.items()}
    text = json.dumps({**timing, "megabytes": round(peak_megabytes()), **processor()})
    write(folder, {_TIMING: f"{text}\n"})


def cost_of(folder: Path) -> str:
    """The run's wall time, peak memory and processor, as plain text that Markdown leaves alone."""
    if not (path := folder / _TIMING).exists():
        return "not timed"
    with reading(path):
        timing = json.loads(path.read_bytes())
        name = " ".join(re.findall(r"[A-Za-z0-9.-]+", re.sub(r"\((R|TM)\)", "", timing["processor"])))
        machine = f"{timing['megabytes'] / 1000:.1f} GB, {name or 'an unnamed processor'}"
        if timing["seconds"] is None:
            return f"resumed, {machine}"
        cores, busy = int(timing["cores"]), timing["processor_seconds"] / 60
        wall = f"{timing['seconds'] / 60:.0f} min on {cores} core{'s' * (cores > 1)}"
        return f"{wall} ({busy:.0f} min of processor time), {machine}"


def as_script(main: Callable[[], bool]) -> NoReturn:
    try:
        sys.exit(0 if main() else _BAD_INPUT)
    except (nv.NonvacuousError, OSError) as error:
        report_error(error)
        sys.exit(_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from the last checkpoint.")


def peak_megabytes() -> float:
    if sys.platform == "linux":
        # `getrusage` would report the parent's peak, which a new process inherits.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def processor() -> dict[str, object]:
    if sys.platform == "linux":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"processor": names[0] if names else platform.machine(), "cores": len(os.sched_getaffinity(0))}
    return {"processor": platform.processor(), "cores": os.cpu_count()}


def markdown(table: Sequence[Sequence[str]], text: int = 1) -> str:
    """A header and its rows, with the first `text` columns set to the left and the figures to the right."""
    header, *rows = table
    sides = ["left"] * text + ["right"] * (len(header) - text) if rows else None
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides)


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


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """An argparse type."""

    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most:,}")
        return int(text)

    return number


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong in taking it apart."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise nv.DamagedRunError(f"{path} is damaged: {error!r}") from error
