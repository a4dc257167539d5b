"""The one pipeline, from a prior to a posterior to a certificate, and taking it up again in a run folder."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from nonvacuous.checks.independence import check_independence
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.files import Folder, exclusive, reading, write_whole, writing_to
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import Data, checked_data
from nonvacuous.inputs.features import input_options
from nonvacuous.inputs.frames import column_names
from nonvacuous.inputs.groups import checked_groups
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certify import Stochastic, certify_as
from nonvacuous.proof.kind import Kind
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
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
from nonvacuous.runs.folder import Run, load, read_record
from nonvacuous.runs.migrate import migrated_settings
from nonvacuous.training.checkpoint import refuse_other_settings, stored_header
from nonvacuous.training.fit import fit
from nonvacuous.training.sgd import train

Options = Mapping[str, Any]
"""Keyword arguments."""
_SETTINGS, _LOCK = "settings.json", "run.lock"
# Lists the run's files while they are moved into place, so that those left by a kill are known to be ours.
_SAVING = "saving"
_STAGES = ("prior", "sgd", "pac-bayes-training")

Notes = Mapping[str, Any]
"""What identifies a run: its column or its data, its seed and its recipe's settings."""


@dataclass(frozen=True)
class Pipeline:
    """The stages that turn a model and examples into a run. The paper's table and a user's file are two.

    Attributes:
        model: A Linen module.
        kind: Which predictor is certified.
        prior: For `Prior.at_init`; or the prior itself.
        learn: For `Prior.learn`, if the prior is to learn from a part of the rows.
        sgd: For `train`, if the posterior is to start from an ordinary network.
        warm_up: For a first `fit`, if the posterior is to start from its mean.
        fit: For `fit`; or a function that gives them, from the weights that it starts from.
        certify: For `certify_as`.
        risk: What every stage trains on or bounds.
        independent: The user's word that the examples are independent. Without it, they are checked first.
    """

    model: nn.Module
    kind: Kind = field(default_factory=Stochastic)
    prior: Options | Prior = field(default_factory=dict)
    learn: Options | None = None
    sgd: Options | None = None
    warm_up: Options | None = None
    fit: Options | Callable[[Params], Options] = field(default_factory=dict)
    certify: Options = field(default_factory=dict)
    risk: Risk = ERROR
    independent: bool = False

    def run(
        self,
        data: Data,
        key: jax.Array,
        checkpoint: Folder | None = None,
        progress: Progress = silent,
        groups: Any = None,
    ) -> tuple[Run, Params]:
        """Make the prior, train the posterior and certify it.

        Args:
            data, key, checkpoint, progress, groups: As for `fit`. The warm-up has no checkpoint or progress.

        Returns:
            The run, and the weights that its posterior started from, or None.

        >>> Pipeline(model, fit={"steps": 300}).run(data, key)[0].certificate.bound < 0.2
        True
        """
        model, weights, first_stage = self.model, None, None
        checked = checked_data(data)
        # A source is read and hashed once for all. A frame keeps the names of its columns.
        data = data if column_names(data) else checked
        certify: Options = {"independent": self.independent, **self.certify}
        task: Options = {"key": key, "risk": self.risk, "groups": groups}
        common: Options = {**task, "checkpoint": checkpoint, "progress": progress}
        prior: Any = self.prior
        if isinstance(prior, Mapping):
            prior = Prior.at_init(model, key, **input_options(checked[0]), **prior)
        if self.learn is not None:
            learn = {**common, "independent": certify["independent"], **self.learn}
            prior = Prior.learn(model, data, start=prior, **learn)
        else:
            examples = trace_on(model, prior.mean, checked, prior.frozen, risk=self.risk)[1]
            numbered = checked_groups(groups, len(examples.y))
            check_independence(examples, numbered, self.risk, certify["independent"])
        if self.sgd is not None:
            weights, first_stage = train(model, prior, data, **common, **self.sgd)
        if self.warm_up is not None:
            weights = fit(model, prior, data, start=weights, **task, **self.warm_up)[0].mean
        if self.kind.stored_as == "prior":
            return Run(*certify_as(self.kind, model, prior, data, **task, **certify)), weights
        options = {"start": weights, **(self.fit(weights) if callable(self.fit) else self.fit)}
        posterior, history = fit(model, prior, data, **common, **options)
        rows: list[Any] = history
        if first_stage is not None:
            stages = {"sgd": first_stage, "pac-bayes": history}
            rows = [{"stage": name, **row} for name in stages for row in stages[name]]
        options = {"posterior": posterior, **task, "progress": progress, **certify}
        options |= {"weights": posterior.mean} if self.kind.takes_weights else {}
        return Run(*certify_as(self.kind, model, prior, data, **options), rows), weights


def is_finished(folder: Folder, notes: Notes, *, overwrite: bool) -> bool:
    """Say whether a folder holds this very run, finished. Anything else that is in the way is refused.

    Args:
        folder, notes, overwrite: As for `finish`.

    Returns:
        Whether `finish` would keep the run, and do nothing.

    >>> is_finished("new-run", {"seed": 0, "recipe": {"name": "mine"}}, overwrite=False)
    False
    """
    folder = Path(folder)
    if not overwrite and (folder / CERTIFICATE).is_file():
        stored = read_record(folder)["notes"]
        if not stored.keys() >= notes.keys():
            check_free(folder, overwrite=False)
        way_out = f"Choose another folder, or {OVERWRITE}."
        refuse_other_settings(folder, stored_settings(folder, overwrite=False), _flat(notes), way_out)
        return True
    left = _left_by_a_kill(folder)
    # Every kind writes these. `finish`, which knows the kind, checks the rest.
    names = [name for name in (CERTIFICATE, HISTORY, PRIOR) if name not in left]
    check_free(folder, names, overwrite=overwrite)
    return False


def stored_settings(folder: Path, *, overwrite: bool) -> dict[str, Any]:
    """The settings of the run that the folder would keep or resume. They are empty if there is none."""
    if not overwrite and (folder / CERTIFICATE).is_file():
        record = read_record(folder)
        with reading(folder / CERTIFICATE):
            if "recipe" not in record["notes"]:
                return {}
            return migrated_settings(_flat(record["notes"]), lambda: record["hashes"]["data"])
    # `finish` reports unreadable settings, or with `overwrite` drops them.
    with contextlib.suppress(InputError):
        return _unfinished_settings(folder / UNFINISHED)
    return {}


def finish(
    folder: Folder,
    notes: Notes,
    job: Callable[[Path], Run],
    *,
    overwrite: bool,
    kind: Kind | None = None,
    backbone: Params | None = None,
) -> Run:
    """Make a run in a folder, or resume it, or keep it if it has finished.

    Args:
        folder: The run folder. Other processes are kept out of it meanwhile.
        notes: What identifies the run: its "column" or "data", its "seed", and a "recipe" with a "name".
        job: Makes the run, with these notes among its own, given a folder for its checkpoints.
        overwrite: Replace a finished run, and drop checkpoints from other settings, which else are refused.
        kind: The run's kind. One of your own must be given.
        backbone: As for `Run.save`.

    Returns:
        The run, which has been saved.

    >>> notes = {"seed": 0, "recipe": {"name": "mine"}}
    >>> run = nv.Run(certificate, posterior, notes=notes)
    >>> run = finish("mine", notes, lambda checkpoints: run, overwrite=False)
    """
    if is_finished(folder, notes, overwrite=overwrite):
        return load(folder, kind=kind, backbone=backbone)
    place = Path(folder, UNFINISHED)
    with _no_empty_folders(place), exclusive(place / _LOCK), writing_to(place):
        _remove(Path(folder), [*_left_by_a_kill(Path(folder)), f"{UNFINISHED}/{_SAVING}"])
        check_free(folder, FILES if kind is None else files_of(kind), overwrite=overwrite)
        try:
            if stored := _unfinished_settings(place):
                refuse_other_settings(
                    place, stored, _flat(notes), f"To start again, choose another folder, or {OVERWRITE}."
                )
        except InputError:
            if not overwrite:
                raise
            _remove(place, [f"{stage}.safetensors" for stage in _STAGES])
        write_whole(place, {_SETTINGS: json.dumps(_flat(notes), indent=2).encode()})
        try:
            run = job(place)
        except Exception as error:
            # What would fail again, or has nothing to resume, must not stand in the way of other settings.
            if isinstance(error, DivergenceError) or not any(place.glob("*.safetensors")):
                _clear(place)
            raise
        names = files_of(run.certificate.parts.kind)
        check_free(folder, names, overwrite=overwrite)
        write_whole(place, {_SAVING: "\n".join([*names, *written_by_the_run(Path(folder))]).encode()})
        try:
            run.save(folder, overwrite=True, backbone=backbone)
        except InputError:
            # The list would otherwise claim files that the user puts there later.
            _remove(place, [_SAVING])
            raise
        _clear(place)
    return run


@contextlib.contextmanager
def _no_empty_folders(place: Path) -> Iterator[None]:
    """After a failure, remove the folders that were made for the run, if they hold nothing."""
    made = list(itertools.takewhile(lambda each: not os.path.lexists(each), [place, *place.parents]))
    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):
            if place in made and [each.name for each in place.glob("*")] == [_LOCK]:
                (place / _LOCK).unlink()
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _left_by_a_kill(folder: Path) -> list[str]:
    """The files that a run was moving into place, or replacing, when it was killed."""
    marker = folder / UNFINISHED / _SAVING
    if not marker.is_file() or (folder / CERTIFICATE).exists():
        return []
    listed = marker.read_text(encoding="utf-8").split()
    # The list may come from someone else's folder, and must not lead out of it.
    return [name for name in listed if re.fullmatch(r"(surrogate/)?\w+\.\w+", name)]


def _flat(notes: Notes) -> dict[str, Any]:
    recipe = dict(notes["recipe"])
    task = {name: notes[name] for name in ("column", "data", "seed") if name in notes}
    return {**task, "recipe": recipe.pop("name"), **recipe}


def _unfinished_settings(place: Path) -> dict[str, Any]:
    if not (path := place / _SETTINGS).exists():
        return {}
    with reading(path, advice=f"To start again, {OVERWRITE}."):
        return migrated_settings(dict(json.loads(path.read_bytes())), lambda: _examples_hash(place))


def _examples_hash(place: Path) -> str | None:
    """The hash of the examples that a folder's checkpoints were trained on."""
    files = (place / f"{stage}.safetensors" for stage in _STAGES)
    return next((stored_header(file)["settings"]["data"] for file in files if file.exists()), None)


def _clear(place: Path) -> None:
    """Remove our checkpoints and locks, and the folder if that empties it."""
    stages = [f"{stage}.{suffix}" for stage in _STAGES for suffix in ("safetensors", "lock")]
    _remove(place, [_SAVING, *stages, _SETTINGS])
    # Windows does not remove a file that is locked.
    with contextlib.suppress(OSError):
        _remove(place, [_LOCK])
        place.rmdir()


def _remove(place: Path, names: list[str]) -> None:
    for name in names:
        (place / name).unlink(missing_ok=True)
