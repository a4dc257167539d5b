"""Making a run in a folder, so that the same call resumes it, and keeps it once it has finished.

Until the run is saved, the folder's `unfinished-run/` holds its settings, a lock, and training's checkpoints.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.files import Folder, exclusive, reading, write_whole, writing_to
from nonvacuous.core.trees import Params, check_weights
from nonvacuous.proof.kind import Kind
from nonvacuous.run import Run
from nonvacuous.runs.files import (
    CERTIFICATE,
    FILES,
    HISTORY,
    OVERWRITE,
    PRIOR,
    UNFINISHED,
    check_free,
    files_of,
    written_by_the_run,
)
from nonvacuous.runs.folder import load
from nonvacuous.runs.migrate import FORMAT, migrated_settings, migrated_settings_file, setting_names
from nonvacuous.runs.record import read_record
from nonvacuous.training.checkpoint import refuse_other_settings, stored_header

WARM_UP = "warm-up"
"""The folder, among the checkpoints, for that of a `fit` which comes before the main one."""

_SETTINGS = "settings.json"
_LOCK = "run.lock"
# Lists the run's files while they are moved into place. If the process is killed, the next may delete them.
_SAVING = "saving"
_STAGES = ("prior", "sgd", "pac-bayes-training", f"{WARM_UP}/pac-bayes-training")
_CHECKPOINTS = [f"{stage}.safetensors" for stage in _STAGES]


def resumable_run(
    folder: Folder,
    settings: Mapping[str, Any],
    make: Callable[[Path], Run],
    *,
    overwrite: bool = False,
    like: Params | None = None,
    kind: Kind | None = None,
    backbone: Params | None = None,
) -> Run:
    """Make a run and save it. The same call resumes an interrupted run, and loads a finished one.

    Args:
        folder: The run folder. Other processes are kept out of it meanwhile.
        settings: All that the run depends on, as JSON. A run with other settings in the folder is refused.
            They are added to the run's notes, and the note "settings" lists their names.
        make: Makes the run. It is given the folder to pass as `checkpoint=` to `Prior.learn`, `train` and
            `fit`, once to each.
        overwrite: Replace a finished run, or an unfinished one with other settings.
        like: Parameters of the run's structure, to load them with if they are held in a class of their own.
        kind: The kind of certificate that `make` gives. It is needed for a kind of your own.
        backbone: A pytree that holds the prior's frozen arrays, which are then left out of the folder.

    Returns:
        The run, which has been saved.

    >>> import tempfile, jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data, model, key = (x, x[:, 0] > 0), nv.MLP(hidden=(8,)), jax.random.key(0)
    >>> def make(checkpoint):
    ...     prior = nv.Prior.at_init(model, key, input_shape=(4,))
    ...     posterior, history = nv.fit(model, prior, data, key=key, steps=300, checkpoint=checkpoint)
    ...     return nv.Run(nv.certify(model, prior, posterior, data, key=key), posterior, history)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = nv.resumable_run(folder, {"seed": 0, "steps": 300}, make)
    >>> run.notes["steps"]
    300
    """
    # These are first used once the run is made, which is too late to refuse them.
    check_weights("like", like)
    folder = Path(folder)
    settings = _as_json(settings)
    if is_finished(folder, settings, overwrite=overwrite):
        return load(folder, like=like, kind=kind, backbone=backbone)
    unfinished = folder / UNFINISHED
    with _no_empty_folders(unfinished), exclusive(unfinished / _LOCK), writing_to(unfinished):
        _remove(folder, _left_by_a_kill(folder))
        _remove(unfinished, [_SAVING])
        check_free(folder, FILES if kind is None else files_of(kind), overwrite=overwrite)
        _begin(unfinished, settings, overwrite)
        try:
            run = make(unfinished)
        except Exception as error:
            # A run that would diverge again, or has nothing to resume, must not block other settings.
            if isinstance(error, DivergenceError) or not any(unfinished.rglob("*.safetensors")):
                _clear(unfinished)
            raise
        run = replace(run, notes={**run.notes, **settings, "settings": list(settings)})
        _save(run, folder, overwrite, backbone)
        _clear(unfinished)
    return run


def is_finished(folder: Folder, settings: Mapping[str, Any], *, overwrite: bool = False) -> bool:
    """Say whether a folder holds the finished run of these settings. None of its arrays is read.

    Args:
        folder: The run folder, which need not exist.
        settings: Those that `resumable_run` is given.
        overwrite: Whether a finished run is to be replaced, and so does not count.

    Returns:
        Whether `resumable_run` would load the run, and train nothing.

    Raises:
        InputError: If another finished run, or a file of yours, is in the way.

    >>> import tempfile, nonvacuous as nv
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nv.is_finished(folder, {"seed": 0})
    False
    """
    folder = Path(folder)
    stored = _finished_settings(folder) if _keeps_a_run(folder, overwrite) else None
    if stored is not None:
        _refuse_another_run(folder, stored, _as_json(settings), f"Choose another folder, or {OVERWRITE}.")
        return True
    # Every kind writes these files. `resumable_run`, which knows the kind, checks the rest.
    left = _left_by_a_kill(folder)
    names = [name for name in (CERTIFICATE, HISTORY, PRIOR) if name not in left]
    check_free(folder, names, overwrite=overwrite)
    return False


def stored_settings(folder: Path, *, overwrite: bool) -> dict[str, Any]:
    """The settings of the run that the folder would keep or resume. They are empty if there is none."""
    if _keeps_a_run(folder, overwrite):
        return _finished_settings(folder) or {}
    try:
        return _unfinished_settings(folder / UNFINISHED) or {}
    except InputError:
        # `resumable_run` reports unreadable settings, or with `overwrite` drops them.
        return {}


def _keeps_a_run(folder: Path, overwrite: bool) -> bool:
    return not overwrite and (folder / CERTIFICATE).is_file()


def _finished_settings(folder: Path) -> dict[str, Any] | None:
    """The settings in a run's notes, or None if `resumable_run` did not make it."""
    record = read_record(folder)
    with reading(folder / CERTIFICATE):
        names = setting_names(record["notes"])
        if names is None:
            return None
        settings = {name: record["notes"][name] for name in names}
        return migrated_settings(settings, lambda: record["hashes"]["data"])


def _unfinished_settings(unfinished: Path) -> dict[str, Any] | None:
    """The settings that a run has begun under, or None if none has."""
    path = unfinished / _SETTINGS
    if not path.exists():
        return None
    with reading(path, advice=f"To start again, {OVERWRITE}."):
        contents = migrated_settings_file(json.loads(path.read_bytes()))
        return migrated_settings(contents["settings"], lambda: _examples_hash(unfinished))


def _examples_hash(unfinished: Path) -> str | None:
    """The hash of the examples that the checkpoints were trained on, if there are any."""
    for name in _CHECKPOINTS:
        if (unfinished / name).exists():
            return str(stored_header(unfinished / name)["settings"]["data"])
    return None


def _begin(unfinished: Path, settings: dict[str, Any], overwrite: bool) -> None:
    """Store the settings. Checkpoints from other settings are refused, or with `overwrite` dropped."""
    try:
        stored = _unfinished_settings(unfinished)
        if stored is not None:
            way_out = f"To start again, choose another folder, or {OVERWRITE}."
            _refuse_another_run(unfinished, stored, settings, way_out)
    except InputError:
        if not overwrite:
            raise
        _remove(unfinished, _CHECKPOINTS)
    contents = json.dumps({"format": FORMAT, "settings": settings}, indent=2)
    write_whole(unfinished, {_SETTINGS: contents.encode()})


def _save(run: Run, folder: Path, overwrite: bool, backbone: Params | None) -> None:
    """Save the run, having listed the files that a kill could leave without their certificate."""
    names = files_of(run.certificate.parts.kind)
    check_free(folder, names, overwrite=overwrite)
    listed = "\n".join([*names, *written_by_the_run(folder)])
    write_whole(folder / UNFINISHED, {_SAVING: listed.encode()})
    try:
        run.save(folder, overwrite=True, backbone=backbone)
    except InputError:
        # The list would otherwise claim files that the user puts there later.
        _remove(folder / UNFINISHED, [_SAVING])
        raise


def _left_by_a_kill(folder: Path) -> list[str]:
    """The files that a run was moving into place, or replacing, when it was killed."""
    listing = folder / UNFINISHED / _SAVING
    if not listing.is_file() or (folder / CERTIFICATE).exists():
        return []
    # The list may come from someone else's folder, and must not lead out of it.
    names = listing.read_text(encoding="utf-8").split()
    return [name for name in names if re.fullmatch(r"(surrogate/)?\w+\.\w+", name)]


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a file gives them back, with lists for tuples."""
    if not isinstance(settings, Mapping) or "settings" in settings:
        raise InputError("settings must map names to values, and none may itself be named 'settings'.")
    try:
        return dict(json.loads(json.dumps(dict(settings), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must be text, finite numbers, lists and dicts: {error}") from error


def _refuse_another_run(path: Path, stored: dict[str, Any], ours: dict[str, Any], way_out: str) -> None:
    refuse_other_settings(path, dict(_leaves(stored)), dict(_leaves(ours)), way_out)


def _leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its full name, such as "recipe.steps"."""
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@contextlib.contextmanager
def _no_empty_folders(unfinished: Path) -> Iterator[None]:
    """After a failure, remove the folders that were made for the run, if they hold nothing."""
    made = [folder for folder in (unfinished, *unfinished.parents) if not os.path.lexists(folder)]
    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):
            if made and list(unfinished.iterdir()) == [unfinished / _LOCK]:
                _remove(unfinished, [_LOCK])
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _clear(unfinished: Path) -> None:
    """Remove our checkpoints, settings and locks, and their folder if that empties it."""
    locks = [f"{stage}.lock" for stage in _STAGES]
    # A language model's scores, gradients and bases are kept under their hashes.
    cached = [path.name for path in unfinished.glob(f"{'[0-9a-f]' * 64}.safetensors")]
    _remove(unfinished, [_SAVING, *_CHECKPOINTS, *cached, *locks, _SETTINGS])
    with contextlib.suppress(OSError):
        (unfinished / WARM_UP).rmdir()
    # Windows does not remove a file that is locked.
    with contextlib.suppress(OSError):
        _remove(unfinished, [_LOCK])
        unfinished.rmdir()


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
