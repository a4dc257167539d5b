"""Training's state on disk, so that an interrupted run goes on where it stopped, and no other run does.

A checkpoint resumes if its settings equal the job's. Otherwise it is refused, and the difference is named.
"""

import contextlib
import json
import platform
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import safetensors
import safetensors.numpy

from nonvacuous.core.devices import to_host
from nonvacuous.core.errors import DivergenceError, InputError
from nonvacuous.core.files import Folder, exclusive, reading, write_whole
from nonvacuous.core.hashing import checksum, fingerprint, versions
from nonvacuous.core.identity import Identity
from nonvacuous.inputs.examples import Examples
from nonvacuous.proof.prior import Prior
from nonvacuous.runs.migrate import migrated_checkpoint
from nonvacuous.training.job import Job
from nonvacuous.training.step import Step

History = list[dict[str, float]]
"""For each epoch: its number, the steps done by its end, and the means of the estimates during it."""

FORMAT = 3
_WAY_OUT = "Repeat the first call to resume, or use another folder."
# Another version of one of these may trace the same code to another program.
_TRACING_LIBRARIES = ("nonvacuous", "jax", "flax", "optax")
_SECONDS_BETWEEN = 5.0
# However large the state or slow the disk, training goes on for so many times as long as a write took.
_TRAINING_PER_WRITE = 30


class Signature(NamedTuple):
    """All that a job's result depends on.

    Attributes:
        settings: Values and hashes of what the user gave, by name.
        code: The traced programs, by name. Other libraries trace the same code to other programs.
        drawn: For a setting that hashes a random initialisation, the hash of its key and shapes. Another
            kind of device draws other last bits from the same key.
        device: The kind of device and of processor.
        features: The precomputed features, if the job has any.
    """

    settings: Mapping[str, object]
    code: Mapping[str, Identity]
    drawn: Mapping[str, str]
    device: str
    features: Examples | None

    @classmethod
    def of(cls, job: Job, step: Step) -> Self:
        prior = job.prior
        data = job.data
        # `Prior.learn`, which alone trains on a part of the rows, calls its prior `start`.
        prior_name = "prior" if data.rows is None else "start"
        settings = {
            "data": data.given.fingerprint(),
            "rows' weights": data.weights is not None and fingerprint([data.weights]),
            "key": fingerprint([to_host(job.key)]),
            "batch size": job.batches.size,
            "number of steps": job.batches.steps,
            prior_name: prior.fingerprint(),
            "prior's structure": checksum(repr((prior.frozen, prior.layers, prior.dropout))),
            **job.settings,
        }
        # Each program's trace shows the shapes of those before it, so the first that differs is the cause.
        code = {
            "model": data.whole.identity,
            "model or loss": step.gradient.identity,
            "optimiser": step.update.identity,
            # An optimiser may keep its rate in its state, as `optax.inject_hyperparams` does.
            "optimiser's first state": step.init.identity,
        }
        is_drawn = prior.key is not None and prior.split is None
        drawn = {prior_name: _key_and_shapes(prior)} if is_drawn else {}
        device = f"{job.devices.mesh.devices[0].device_kind} on {platform.machine()}"
        features = None if data.network is data.whole else data.examples
        return cls(settings, code, drawn, device, features)


def _key_and_shapes(prior: Prior) -> str:
    shapes = [leaf.shape for leaf in jax.tree.leaves(prior.mean)]
    return checksum([fingerprint([to_host(prior.key)]), shapes])


class Snapshot(NamedTuple):
    """The arrays of training's carry after so many steps, and the history up to then."""

    arrays: list[Any]
    step: int
    history: History


class Checkpoint:
    """A stage's file in a folder. It holds a `Snapshot` and the job's `Signature`, and is replaced whole."""

    def __init__(self, folder: Folder, stage: str, signature: Signature) -> None:
        self.path = Path(folder, f"{stage.lower().replace(' ', '-')}.safetensors")
        self._signature = signature
        self._next_write = 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs away from the file."""
        with exclusive(self.path.with_suffix(".lock")):
            try:
                yield
            except DivergenceError as error:
                if self.path.exists():
                    error.add_note(f"To train with other settings in the same folder, delete {self.path}.")
                raise

    def read(self, like: list[Any]) -> Snapshot | None:
        """The stored snapshot, whose arrays must be shaped as `like`; or None, if there is none to resume."""
        if not self.path.exists():
            return None
        header, stored = self._contents()
        self._refuse_other_settings(header)
        if not self._may_be_same_code(header):
            return None
        if [array.size for array in stored] != [array.nbytes for array in like]:
            raise InputError(f"{self.path} holds the state of another model or optimiser. {_WAY_OUT}")
        arrays = [raw.view(array.dtype).reshape(array.shape) for raw, array in zip(stored, like, strict=True)]
        return Snapshot(arrays, header["progress"]["step"], header["progress"]["history"])

    def due(self) -> bool:
        """Whether enough time has passed since the last write."""
        return time.monotonic() >= self._next_write

    def write(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        # The arrays are stored as bytes, since an optimiser may keep types that NumPy cannot read back.
        stored = [np.frombuffer(array.tobytes(), np.uint8) for array in snapshot.arrays]
        header = {
            "format": FORMAT,
            "settings": dict(self._signature.settings),
            "code": self._digests(),
            "drawn": dict(self._signature.drawn),
            "versions": dict(versions()),
            "device": self._signature.device,
            "progress": {"step": snapshot.step, "history": snapshot.history},
        }
        header["checksum"] = checksum([header, fingerprint(stored)])
        tensors = {str(index): raw for index, raw in enumerate(stored)}
        contents = safetensors.numpy.save(tensors, {"nonvacuous": json.dumps(header)})
        write_whole(self.path.parent, {self.path.name: contents})
        ended = time.monotonic()
        self._next_write = ended + max(_SECONDS_BETWEEN, _TRAINING_PER_WRITE * (ended - began))

    def _contents(self) -> tuple[dict[str, Any], list[Any]]:
        """The file's header in today's format, and the bytes of its arrays."""
        advice = "If it is a checkpoint, delete it to start again. If not, use another folder."
        with reading(self.path, advice=advice):
            header = stored_header(self.path)
            tensors = safetensors.numpy.load_file(self.path)
            stored = [tensors[str(index)] for index in range(len(tensors))]
            stated = header.pop("checksum")
            if stated != checksum([header, fingerprint(stored)]):
                raise ValueError("its checksum differs")
        if header["format"] > FORMAT:
            raise InputError(f"{self.path} has format {header['format']}, which needs a newer release.")
        return migrated_checkpoint(header, self._signature.settings, self._features_hash), stored

    def _features_hash(self) -> str | None:
        features = self._signature.features
        return None if features is None else features.fingerprint()

    def _digests(self) -> dict[str, str]:
        return {name: identity.digest for name, identity in self._signature.code.items()}

    def _refuse_other_settings(self, header: Mapping[str, Any]) -> None:
        ours = self._signature
        stored = dict(header["settings"])
        if header["device"] != ours.device or header["versions"] != versions():
            # Here an initialisation may round differently, so its key and shapes stand for it.
            for name, recipe in ours.drawn.items():
                if header["drawn"].get(name) == recipe:
                    stored[name] = ours.settings[name]
        refuse_other_settings(self.path, stored, ours.settings, _WAY_OUT)

    def _may_be_same_code(self, header: Mapping[str, Any]) -> bool:
        """Whether the traced programs can stand for the stored ones. A certain difference is refused."""
        stored_versions = header["versions"] or {}
        if all(stored_versions.get(name) == versions()[name] for name in _TRACING_LIBRARIES):
            refuse_other_settings(self.path, header["code"], self._digests(), _WAY_OUT)
        for name, identity in self._signature.code.items():
            if identity.opaque:
                warnings.warn(
                    f"Training starts again, since {self.path} may be from another run: the {name} has a "
                    "part that cannot be compared, such as a callback.",
                    stacklevel=2,
                )
                return False
        return True


def stored_header(path: Path) -> Any:
    """What a checkpoint says of its job, before any check against its checksum."""
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["nonvacuous"])


def refuse_other_settings(
    path: Path, stored: Mapping[str, Any], ours: Mapping[str, Any], way_out: str
) -> None:
    """Refuse stored settings that differ from ours. Name the first difference, and the way out."""
    # JSON turns tuples into lists, as it did for the stored settings.
    for name, now in json.loads(json.dumps(dict(ours))).items():
        if name in stored and stored[name] != now:
            is_hash = any(re.fullmatch("[0-9a-f]{64}", str(each)) for each in (stored[name], now))
            detail = "" if is_hash else f" ({stored[name]} then, {now} now)"
            raise InputError(f"{path} is from another run: its setting for {name} differs{detail}. {way_out}")
    unmatched = stored.keys() ^ ours.keys()
    if unmatched:
        raise InputError(f"{path} is from another run: only one of the two sets {min(unmatched)}. {way_out}")
