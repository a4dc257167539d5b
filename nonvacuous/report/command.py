"""What a reviewer types to verify a run. It holds none of the author's absolute paths."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from nonvacuous.deterministic.registry import KINDS
from nonvacuous.runs.record import Outline

_DOWNLOADED = ("fashion-mnist", "cifar10")


class Command(NamedTuple):
    """A shell command, or Python code.

    Attributes:
        text: What to type.
        folder: The run's path in it.
        placeholders: The names in it that the reviewer must supply.
        in_python: Whether it is Python code.
    """

    text: str
    folder: str
    placeholders: tuple[str, ...] = ()
    in_python: bool = False


def verify_command(folder: Path, outline: Outline, file: str | None, *, is_encoded: bool) -> Command:
    """The shell command if `nonvacuous verify` can find the model and the data, and otherwise Python code.

    Args:
        folder: Where the run is.
        outline: What its JSON files hold.
        file: The name of its data file, if it records one.
        is_encoded: Whether it stores how a file becomes its examples.
    """
    notes = outline.summary.notes
    place = _relative_path(folder, file)
    words = ["nonvacuous", "verify", _as_argument(place)]
    if file is not None:
        return Command(shlex.join([*words, "--data", _as_argument(file)]), place)

    built_in = all(each.summary.certificate.model is not None for each in outline.with_surrogate)
    # The runs of `reproduce` name a column of the paper's table, and no data.
    data_set = str(notes.get("data", "mnist")).lower() if built_in and "recipe" in notes else ""
    if is_encoded or data_set in _DOWNLOADED:
        return Command(shlex.join([*words, "--data", "DATA"]), place, placeholders=("DATA",))
    if "mnist" in data_set:
        return Command(shlex.join(words), place)

    names = _python_arguments(outline)
    arguments = ", ".join(f"{name}={name}" for name in names)
    code = f"import nonvacuous; print(nonvacuous.verify({place!r}, {arguments}))"
    return Command(code, place, placeholders=names, in_python=True)


def _relative_path(folder: Path, file: str | None) -> str:
    """The run's path from the nearest folder above it that holds the data.

    Without one, it is the path as it was given if that leads down from here, and otherwise only the name.
    """
    absolute = Path(os.path.normpath(folder.absolute()))
    for parent in absolute.parents:
        # The data may be a folder, and by default the run has the same name.
        if file and os.path.lexists(parent / file) and not absolute.is_relative_to(parent / file):
            return absolute.relative_to(parent).as_posix()
    leads_down = folder.parts and not folder.is_absolute() and ".." not in folder.parts
    return folder.as_posix() if leads_down else absolute.name


def _as_argument(path: str) -> str:
    """Keep a path from being read as an option."""
    return f"./{path}" if path.startswith("-") else path


def _python_arguments(outline: Outline) -> tuple[str, ...]:
    """The arguments that `nonvacuous.verify` needs for this run."""
    stated = outline.summary.certificate
    surrogate = outline.surrogate
    needed = {
        "model": stated.model is None,
        "data": True,
        "groups": stated.unit == "group",
        "unlabelled": surrogate is not None,
        "surrogate_model": surrogate is not None and surrogate.summary.certificate.model is None,
        "risk": stated.parts.risk.own,
        "kind": stated.kind not in KINDS,
        "inequality": stated.parts.has_own_inequality,
        "distribution": any(each.certificate.distribution for each in outline.with_surrogate),
        "backbone": any(each.omitted for each in outline.with_surrogate),
    }
    return tuple(name for name in needed if needed[name])
