"""Training's state on disk, so that an interrupted run goes on where it stopped, and no other run does."""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.files import exclusive, reading, write_whole
from nonvacuous.core.hashing import checksum, fingerprint, sketches_agree, versions
from nonvacuous.core.identity import Identity
from nonvacuous.inputs.examples import Examples
from nonvacuous.runs.migrate import migrated_checkpoint

FORMAT = 1
_WAY_OUT = "Repeat the first call to resume, or use another folder."
_SECONDS_BETWEEN = 5.0
# By what part of its mean loss or KL an epoch may differ when it is repeated. Other libraries or another kind
# of device round differently, and training magnifies that.
_REPEATS_HERE, _REPEATS_ELSEWHERE = 1e-3, 0.02


class Signature(NamedTuple):
    """All that a run of training depends on.

    Attributes:
        settings: Values and hashes of what the user gave, by name.
        code: The traced programs, by name.
        sketches: For a setting that hashes weights which a device drew, their `sketch`. Another device draws
            other last bits.
        device: The kind and number of devices. A checkpoint resumes on others too.
        features: The precomputed features, if training uses any.
    """

    settings: Mapping[str, object]
    code: Mapping[str, Identity]
    sketches: Mapping[str, list[float]]
    device: str
    features: Examples | None


class Stored(NamedTuple):
    """What a checkpoint holds.

    Attributes:
        arrays: The state of training.
        progress: Its step and history, as JSON.
        tolerance: None if the file is certainly from this very computation. Otherwise it must be shown to be,
            by `check_repeated` with this tolerance.
    """

    arrays: list[Any]
    progress: Any
    tolerance: float | None


class Checkpoint:
    """One file, replaced whole, with some arrays and some JSON. One with another signature is refused."""

    def __init__(self, path: Path, signature: Signature) -> None:
        self.path, self._signature = path, signature
        self._identity: dict[str, Any] = {
            "format": FORMAT,
            "settings": dict(signature.settings),
            "code": {name: identity.digest for name, identity in signature.code.items()},
            "sketches": dict(signature.sketches),
            "versions": dict(versions()),
            "device": signature.device,
        }
        self._next_write = 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with exclusive(self.path.with_suffix(".lock")):
            try:
                yield
            except DivergenceError as error:
                if self.path.exists():
                    error.add_note(f"To train with other settings in the same folder, delete {self.path}.")
                raise

    def read(self, like: list[Any]) -> Stored | None:
        """The file's contents, whose arrays must be shaped as `like`. None if there is no file yet."""
        if not self.path.exists():
            return None
        with reading(
            self.path, advice="If it is a checkpoint, delete it to start again. If not, use another folder."
        ):
            with safetensors.safe_open(self.path, "numpy") as file:
                header = json.loads(file.metadata()["nonvacuous"])
                stored = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
            if header.pop("checksum") != checksum([header, fingerprint(stored)]):
                raise ValueError("its checksum differs")
        if header["format"] > FORMAT:
            raise InputError(f"{self.path} has format {header['format']}, which needs a newer release.")
        header = migrated_checkpoint(header, self._identity["settings"], self._features_hash)
        self._refuse_another_run(header)
        if [array.size for array in stored] != [array.nbytes for array in like]:
            raise InputError(f"{self.path} holds the state of another model or optimiser. {_WAY_OUT}")
        arrays = [raw.view(array.dtype).reshape(array.shape) for raw, array in zip(stored, like, strict=True)]
        return Stored(arrays, header["progress"], self._tolerance(header))

    def due(self) -> bool:
        return time.monotonic() >= self._next_write

    def write(self, arrays: list[Any], progress: Any) -> None:
        began = time.monotonic()
        # As bytes, since an optimiser may keep types that safetensors cannot give back to NumPy.
        stored = [np.frombuffer(array.tobytes(), np.uint8) for array in arrays]
        header = {**self._identity, "progress": progress}
        metadata = {"nonvacuous": json.dumps({**header, "checksum": checksum([header, fingerprint(stored)])})}
        contents = safetensors.numpy.save({str(index): raw for index, raw in enumerate(stored)}, metadata)
        write_whole(self.path.parent, {self.path.name: contents})
        # However large the state or slow the disk, writing takes a small share of the time.
        self._next_write = time.monotonic() + max(_SECONDS_BETWEEN, 30 * (time.monotonic() - began))

    def _features_hash(self) -> str | None:
        features = self._signature.features
        return None if features is None else features.fingerprint()

    def _refuse_another_run(self, header: Mapping[str, Any]) -> None:
        ours, stored = self._identity, dict(header["settings"])
        for name, sketch in ours["sketches"].items():
            if sketches_agree(header["sketches"].get(name), sketch):
                stored[name] = ours["settings"][name]
        refuse_other_settings(self.path, stored, ours["settings"], _WAY_OUT)
        if header["versions"] == ours["versions"]:
            refuse_other_settings(self.path, header["code"], ours["code"], _WAY_OUT)

    def _tolerance(self, header: Mapping[str, Any]) -> float | None:
        # Other libraries trace the same code to another program, so the digests were not compared.
        if header["versions"] != self._identity["versions"]:
            return _REPEATS_ELSEWHERE
        if any(identity.opaque for identity in self._signature.code.values()):
            return _REPEATS_HERE if header["device"] == self._signature.device else _REPEATS_ELSEWHERE
        return None


def stored_header(path: Path) -> Any:
    """What a checkpoint says of its job. `Checkpoint.read` checks that against its checksum."""
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["nonvacuous"])


def check_repeated(
    path: str, stored: Mapping[str, float], repeated: Mapping[str, float], tolerance: float
) -> None:
    """Refuse a checkpoint whose first epoch had another mean loss or KL than it has when repeated."""
    for name in ("loss", "kl"):
        if name in stored and not math.isclose(stored[name], repeated[name], rel_tol=tolerance, abs_tol=1e-4):
            raise InputError(
                f"{path} is from another run: its model, loss or optimiser differs. The first epoch's "
                f"{name} was {stored[name]:.5g} then, and is {repeated[name]:.5g} now. {_WAY_OUT}"
            )


def refuse_other_settings(path: Path, stored: Mapping[str, Any], ours: Any, way_out: str) -> None:
    """Refuse stored settings that differ from ours, and name the first difference."""
    ours = json.loads(json.dumps(ours))
    for name in ours:
        then, now = stored.get(name, ours[name]), ours[name]
        if then != now:
            is_hash = any(re.fullmatch("[0-9a-f]{64}", str(each)) for each in (then, now))
            detail = "" if is_hash else f" ({then} then, {now} now)"
            raise InputError(f"{path} is from another run: its setting for {name} differs{detail}. {way_out}")
    for name in sorted(stored.keys() ^ ours.keys()):
        raise InputError(f"{path} is from another run: only one of the two sets {name}. {way_out}")
