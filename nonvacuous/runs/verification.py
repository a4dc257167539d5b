"""Verifying a run folder, and finding the data that it was certified on."""

import functools
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nonvacuous.bounds.inequality import InequalityChoice
from nonvacuous.checks.overlap import overlap_beyond_chance, row_hashes
from nonvacuous.checks.rechecks import Check
from nonvacuous.core.errors import DamagedRunError, InputError
from nonvacuous.core.files import Folder
from nonvacuous.core.randomness import unpredictable_key
from nonvacuous.core.trees import Params
from nonvacuous.deterministic.surrogate import (
    OVERLAP,
    Disagreement,
    Surrogate,
    checked_unlabelled,
    shaped_as,
)
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.examples import Data, Examples, checked_features
from nonvacuous.inputs.features import row_count
from nonvacuous.inputs.frames import data_in_order
from nonvacuous.inputs.groups import Groups
from nonvacuous.models.registry import rebuild
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.kind import Kind
from nonvacuous.risks.risk import Risk
from nonvacuous.runs.files import SURROGATE
from nonvacuous.runs.folder import (
    AbsentKindError,
    Outline,
    Run,
    absent_files,
    like_of,
    read_outline,
    read_run,
)
from nonvacuous.runs.verify import INDEPENDENCE, OF_SURROGATE, Verification, verify_run
from nonvacuous.wording.assumptions import inherited


def verify(
    folder: Folder,
    *,
    model: Model | None = None,
    data: Data | Folder | None = None,
    like: Params | None = None,
    key: jax.Array | None = None,
    progress: Progress = silent,
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    risk: Risk | None = None,
    groups: Any = None,
    backbone: Params | None = None,
    unlabelled: Any = None,
    surrogate_model: Model | None = None,
) -> Verification:
    """Recompute a run's hashes, KL, selection cost, bound, initialisation and, with fresh draws, its error.

    Args:
        folder: A run folder. No code is ever imported from it. Without its arrays, only its arithmetic is
            checked, and the status is "partial".
        model: Your own model. A built-in one is rebuilt from the folder.
        data: The features and labels that were certified; the path that `nonvacuous certify` was given; an
            NPZ file with the arrays x, y and any groups; or a folder with the files of a named data set. The
            package's own MNIST is found without it.
        like: As for `load`.
        key: For the fresh draws. By default they come from the operating system's randomness.
        progress: Called as the trials are counted.
        kind, inequality: Your own, if the run has one. Without it, the status is "partial".
        risk: Likewise, one from `risks.custom`. A built-in one is read from the folder.
        groups: Those that were certified, if any. A table's are read from it.
        backbone: As for `load`. Without one that the run needs, the status is "partial".
        unlabelled, surrogate_model: As `deterministic.disagreement` was given them; the inputs may be in an
            NPZ or NPY file. `data` is then the surrogate's. MNIST's test images and a built-in surrogate are
            found without them.

    Returns:
        The checks and their verdict. It is truthy only if every check ran and passed.

    >>> nv.verify("my-run", data=data).status
    'verified'
    """
    path, key = Path(folder), unpredictable_key() if key is None else key
    found = (
        functools.partial(_find_data, data) if data is None or isinstance(data, str | os.PathLike) else data
    )
    like = model if like is None and is_equinox(model) else like
    try:
        outline = read_outline(path, kind, inequality, risk)
        if outline.surrogate is None and unlabelled is not None:
            raise InputError(f"{path} is no run by disagreement, so it has no unlabelled inputs.")
        if outline.surrogate is None:
            verdict = verify_run(path, outline, model, found, groups, like, backbone, key, progress)
        else:
            models = (model, surrogate_model)
            verdict = _with_surrogate(
                path, outline, *models, found, unlabelled, like, backbone, key, progress
            )
    except DamagedRunError as error:
        return Verification((Check("Hashes", False, str(error)),), None)
    except AbsentKindError as error:
        return Verification(
            (Check("Kind", None, f"{error} Only the JSON files' checksums were checked."),), None
        )
    given = {
        "model": model,
        "surrogate's model": surrogate_model,
        "kind": kind,
        "inequality": inequality,
        "risk": risk if risk and risk.own else None,
    }
    return replace(verdict, supplied=tuple(name for name in given if given[name] is not None))


def _with_surrogate(
    path: Path,
    outline: Outline,
    model: Model | None,
    surrogate_model: Model | None,
    data: Any,
    unlabelled: Any,
    like: Params,
    backbone: Params,
    key: jax.Array,
    progress: Progress,
) -> Verification:
    """Verify the surrogate on its examples, and then the disagreements on the unlabelled inputs."""
    assert outline.surrogate is not None
    place, inner, stated = path / SURROGATE, outline.surrogate, outline.summary.certificate
    theirs, own = inner.summary.certificate, surrogate_model
    own = model if own is None and theirs.model is None else own
    their_like = own if is_equinox(own) else like_of(inner, like)
    first = verify_run(place, inner, own, data, None, their_like, backbone, key, progress)
    complete = not absent_files(place, inner) and (backbone is not None or not inner.omitted)
    examples = None
    if first.status != "failed" and complete and (own is not None or theirs.model is not None):
        surrogate = read_run(place, inner, their_like, backbone)
        subject = surrogate.subject
        examples = data(surrogate)[0] if isinstance(data, functools.partial) else data
        own = rebuild(theirs.model or {}, theirs.example["shape"], subject.prior.mean) if own is None else own
        parts = stated.parts._replace(kind=Disagreement(Surrogate(own, subject, theirs)))
        outline = outline._replace(summary=outline.summary._replace(certificate=replace(stated, parts=parts)))
    if isinstance(unlabelled, str | os.PathLike):
        unlabelled = _array_named("x", _arrays_in(unlabelled), unlabelled)
    if unlabelled is None:
        x = _find_inputs(stated)
    else:
        x = shaped_as(checked_unlabelled(unlabelled, stated), stated.example)
    inputs = functools.partial(
        lambda run: (None if x is None else (x, np.zeros(row_count(x), np.int32)), None)
    )
    second = verify_run(path, outline, model, inputs, None, like, None, key, progress)
    checks = [*(check._replace(name=OF_SURROGATE + check.name) for check in first.checks), *second.checks]
    if x is not None and examples is not None:
        seen = row_hashes(checked_features(data_in_order(examples, theirs.columns)))
        if count := overlap_beyond_chance(row_hashes(x), seen):
            checks.append(Check(INDEPENDENCE, None, OVERLAP.format(count, row_count(x))))
    return Verification(
        tuple(checks),
        first.certificate and second.certificate and stated,
        tuple(dict.fromkeys([*second.assumptions, *inherited(first.assumptions)])),
        warnings=tuple(dict.fromkeys([*second.warnings, *inherited(first.warnings)])),
    )


def _arrays_in(file: Folder) -> dict[str, Any]:
    """The arrays of an NPZ file, by name. A lone array, as in an NPY file, is named x."""
    try:
        with Path(file).open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error
    except Exception as error:
        raise InputError(f"{file} is not a whole NPZ or NPY file of numbers.") from error
    return {"x": next(iter(arrays.values()))} if len(arrays) == 1 else arrays


def _array_named(name: str, arrays: dict[str, Any], file: Folder) -> Any:
    if name not in arrays:
        raise InputError(
            f"{file} has no array named {name}. Save the features as x, any labels as y, and any groups as "
            "groups, with numpy.savez."
        )
    return arrays[name]


def _find_inputs(stated: Certificate) -> Any:
    """MNIST's test images, if they are the unlabelled inputs."""
    from nonvacuous.datasets.mnist import binary_mnist

    if (stated.n, math.prod(shape := stated.example.get("shape", ()))) != (10_000, 784):
        return None
    x = binary_mnist()[1].x.reshape(-1, *shape)
    return x if Examples(x, np.zeros(stated.n, np.int32)).fingerprint() == stated.hashes["data"] else None


def _find_data(place: Folder | None, run: Run) -> tuple[Data | None, Groups]:
    # The readers are loaded only when they are needed, so a verdict on arrays does not rest on them.
    if run.encoding is not None and place is not None:
        from nonvacuous.tables.examples import read_again

        return read_again(run.encoding, place)
    if place is not None and Path(place).suffix.lower() == ".npz":
        arrays = _arrays_in(place)
        return (_array_named("x", arrays, place), _array_named("y", arrays, place)), arrays.get("groups")
    from nonvacuous.datasets.named import task_with_hash

    stated, split = run.certificate, run.prior.split
    if "shape" not in stated.example:
        return None, None
    rows = sum(each["n"] for each in stated.classes) if stated.bounded.trained.by_class else stated.n
    shape = (rows if split is None else split.total, *stated.example["shape"])
    return task_with_hash(stated.hashes["data"], shape, place), None
