"""The run folder: a certificate, with the arrays that it speaks of and their training history."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
import safetensors.numpy

from nonvacuous.bounds.inequality import Constants, Inequality, InequalityChoice, Setting, chosen_inequality
from nonvacuous.checks.figures import validated
from nonvacuous.core.errors import DamagedRunError, InputError, check_choice
from nonvacuous.core.files import Folder, reading, write_whole
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.core.trees import Params
from nonvacuous.deterministic.registry import KINDS
from nonvacuous.deterministic.surrogate import builds_on
from nonvacuous.inputs.parameters import plain
from nonvacuous.proof.certificate import Certificate, Figures, Parts
from nonvacuous.proof.kind import Kind, Networks, Subject, hashes_of, posterior_of
from nonvacuous.proof.posterior import Posterior
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.runs import arrays
from nonvacuous.runs.arrays import Json
from nonvacuous.runs.backbone import (
    WITHOUT_BACKBONE,
    Lent,
    Omitted,
    by_hash,
    checked_backbone,
    omissions,
    taken_back,
)
from nonvacuous.runs.files import (
    CERTIFICATE,
    CODE,
    FILES,
    HISTORY,
    NETWORK,
    POSTERIOR,
    PRIOR,
    SURROGATE,
    UNFINISHED,
    array_files,
    check_free,
    files_of,
    written_by_the_run,
)
from nonvacuous.runs.migrate import FORMAT, migrated_record
from nonvacuous.runs.schema import Schema
from nonvacuous.wording.assumptions import OWN_PART

# Well below the depth at which printing or comparing a value would exhaust Python's stack.
_DEEPEST = 200
_WIDEST_EMPTY = 1 << 20


@dataclass(frozen=True, eq=False)
class Run:
    """A certificate with all that it speaks of, as a run folder holds them.

    Attributes:
        certificate: The guarantee.
        subject: What it is about: a posterior, or what a function of `nonvacuous.deterministic` made.
        history: Training's estimates, epoch by epoch.
        notes: Whatever else the author stored, such as settings and test errors. None of it is certified.
        encoding: For a run of `nonvacuous certify`, how its file became features and classes.
        surrogate: For the kind "disagreement", the run that it builds on.
    """

    certificate: Certificate
    subject: Subject = field(repr=False)
    history: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    notes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    encoding: Schema | None = field(default=None, repr=False)
    surrogate: "Run | None" = field(default=None, repr=False)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self.certificate))

    @property
    def prior(self) -> Prior:
        """The prior that the subject is measured from."""
        return self.subject.prior

    @property
    def posterior(self) -> Posterior:
        """The stochastic network, or what the ordinary networks were drawn from."""
        if (posterior := posterior_of(self.subject)) is None:
            raise InputError(f"A run of the kind {self.certificate.kind} has no posterior. Use its params.")
        # One that was trained on an array has only its certificate's names for the columns.
        columns = self.certificate.columns
        return posterior if posterior.columns == columns else replace(posterior, columns=columns)

    @property
    def networks(self) -> tuple[Params, ...]:
        """The parameters of a vote's members, or of the one ordinary network."""
        if not isinstance(self.subject, Networks):
            raise InputError("The run is about a stochastic network. Use its posterior, with nv.predict.")
        return self.subject.networks

    @property
    def params(self) -> Params:
        """The parameters of the ordinary network that is certified."""
        if len(self.networks) > 1:
            kind = self.certificate.kind
            raise InputError(f"The run is about a {kind}. Use its networks, with deterministic.predict.")
        return self.networks[0]

    def save(self, folder: Folder, *, overwrite: bool = False, backbone: Params | None = None) -> None:
        """Write the run's files. Other files in the folder are left alone.

        Args:
            folder: It is made if it is not there.
            overwrite: Replace a run that it holds, with its report, plot and surrogate. A file that no run
                wrote is never replaced.
            backbone: Any pytree or module that holds all the prior's frozen arrays, which you keep
                elsewhere. Only their hashes are then stored, and `load` and `verify` ask for them. In a run
                with a surrogate, they are the surrogate's.

        >>> nv.Run(certificate, posterior, notes={"author": "me"}).save("my-run", overwrite=True)
        """
        if not isinstance(self.certificate, Certificate):
            raise InputError(
                f"A run has one certificate, not a {type(self.certificate).__name__}. Save each apart."
            )
        certificate, subject, posterior = self.certificate, self.subject, posterior_of(self.subject)
        index = None if posterior is None else posterior.grid_index()
        # The hashes leave out the prior's grid and its candidates, which show in the cost.
        cost = certificate.parts.selection_cost(self.prior, index, certificate.details)
        charged = (
            cost <= certificate.selection_cost + 1e-9 and certificate.candidates == self.prior.candidates
        )
        if changed_arrays(certificate, subject) or not charged:
            raise InputError("The certificate is about another posterior or network than the one given.")
        if not builds_on(certificate, self.surrogate.certificate if self.surrogate else None):
            raise InputError("The run's surrogate= must be the run that its certificate builds on.")
        if type(KINDS.get(certificate.kind.lower(), kind := certificate.parts.kind)) is not type(kind):
            raise InputError(f"A built-in kind is named {certificate.kind!r}. Give yours another name.")
        prior_description, prior_arrays = arrays.pack_prior(self.prior)
        posterior_description, contents, weights = None, {}, {PRIOR: prior_arrays}
        if posterior is not None:
            posterior_description, posterior_arrays = arrays.pack_posterior(posterior)
            contents[POSTERIOR] = safetensors.numpy.save(posterior_arrays)
        if isinstance(subject, Networks) and subject.code is not None:
            contents[CODE] = subject.code
        elif isinstance(subject, Networks) and kind.stored_as == "arrays":
            weights[NETWORK] = arrays.pack_networks(subject.networks)
        omitted = {} if backbone is None or self.surrogate else omissions(weights, self.prior, backbone)
        for file, every in weights.items():
            kept = {name: array for name, array in every.items() if name not in omitted.get(file, ())}
            contents[file] = safetensors.numpy.save(kept)
        history = _as_json("history", list(self.history))
        record = {
            "format": FORMAT,
            **dataclasses.asdict(certificate),
            "notes": _as_json("notes", dict(self.notes)),
            "encoding": None if self.encoding is None else self.encoding.describe(),
            "prior": prior_description,
            "posterior": posterior_description,
            **({"backbone": omitted} if omitted else {}),
            "history": checksum(history),
        }
        _check_depth([record, history])
        check_free(folder, files_of(kind), overwrite=overwrite)
        if self.surrogate is not None and Path(folder, SURROGATE).is_symlink():
            check_free(folder, [SURROGATE], overwrite=overwrite)
        contents[HISTORY] = ("[\n" + ",\n".join(map(json.dumps, history)) + "\n]\n").encode()
        record["checksum"] = checksum(record)
        contents[CERTIFICATE] = f"{json.dumps(record, indent=2)}\n".encode()
        stale = set(written_by_the_run(Path(folder))) - contents.keys()
        if self.surrogate is not None:
            self.surrogate.save(Path(folder, SURROGATE), overwrite=overwrite, backbone=backbone)
            stale = {name for name in stale if not name.startswith(SURROGATE)}
        write_whole(Path(folder), contents, stale)
        if any(name.startswith(SURROGATE) for name in stale):
            # It stays if the user keeps other files there.
            with contextlib.suppress(OSError):
                Path(folder, SURROGATE).rmdir()


class Summary(NamedTuple):
    """A run without its arrays. The fields are those of `Run`."""

    certificate: Certificate
    history: Sequence[Mapping[str, Any]]
    notes: Mapping[str, Any]


class Outline(NamedTuple):
    """What a run's JSON files say, before any array is read.

    Attributes:
        record: The contents of `certificate.json`.
        prior: As `described_prior` gives it.
        grid_index: That of the posterior, if there is one.
        files: The files of arrays that the run was saved with, and the name of each one's hash.
        omitted: The arrays that those were saved without.
        surrogate: The outline of the run that it builds on, if any.
    """

    record: Json
    summary: Summary
    prior: Prior
    grid_index: GridIndex | None
    files: Mapping[str, str]
    omitted: Omitted
    surrogate: "Outline | None"

    @property
    def with_surrogate(self) -> list["Outline"]:
        return [self, *([self.surrogate] if self.surrogate else [])]


class AbsentInequality(Inequality):
    """Stands for a user's own inequality, of which a folder holds only the name."""

    constants = get_args(Constants)

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        raise InputError(f"The inequality {self.name!r} is its author's own. Pass it as inequality=.")


class AbsentKindError(InputError):
    """A run of a user's own kind was opened without that kind."""


def load(
    folder: Folder,
    *,
    like: Params | None = None,
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    backbone: Params | None = None,
) -> Run:
    """Read a run folder, and check that it is as it was written. Only `verify` recomputes its figures.

    Args:
        folder: From `Run.save` or the command line.
        like: Parameters of the same structure. Only trees with more than dicts, lists and tuples need it.
            Without it, an Equinox module's arrays come back as a list, which `predict` takes too.
        kind: Your own kind, if the run is of one.
        inequality: Your own inequality, if the run has one. It loads without it too.
        backbone: The frozen arrays, if the run was saved without them. Any others are refused.

    Returns:
        The run.

    Raises:
        DamagedRunError: If a file is missing, unreadable or changed.

    >>> nv.load("my-run").certificate == certificate
    True
    """
    outline = read_outline(Path(folder), kind, inequality)
    run = read_run(Path(folder), outline, like, None if outline.surrogate else backbone)
    check_structured(folder, outline, like)
    if outline.surrogate is None:
        return run
    like = like_of(outline.surrogate, like)
    surrogate = load(Path(folder, SURROGATE), like=like, inequality=inequality, backbone=backbone)
    return replace(run, surrogate=surrogate)


def load_summary(
    folder: Folder, *, kind: Kind | None = None, inequality: InequalityChoice | None = None
) -> Summary:
    """Read a run's JSON files alone, and check that its bound follows from its other figures.

    Args:
        folder: A run folder, with or without its arrays.
        kind, inequality: Your own, if the run has one.

    Returns:
        Its `certificate`, `history` and `notes`.

    >>> nv.load_summary("my-run").certificate == certificate
    True
    """
    outline = read_outline(Path(folder), kind, inequality)
    for stated in (each.summary.certificate for each in outline.with_surrogate):
        if stated.bound != stated.implied_bound():
            raise DamagedRunError(f"{folder} is damaged: its bound does not follow from its other figures.")
    return outline.summary


def check_structured(folder: Folder, outline: Outline, like: Params | None) -> None:
    """Refuse a run whose parameters could be read only as a list."""
    if like is None and outline.record["prior"]["tree"] is None:
        raise InputError(f"The parameters in {folder} are held in a class of their own. Pass some as like=.")


def read_outline(
    path: Path, kind: Kind | None = None, inequality: InequalityChoice | None = None, risk: Risk | None = None
) -> Outline:
    """Read and check a run's JSON files. `kind`, `inequality` and `risk` are the user's own, if any."""
    record = read_record(path)
    history, parts = _read_history(path, record), _parts(path, record, kind, inequality)
    if risk is not None:
        if checked_risk(risk).describe() != parts.risk.describe():
            raise InputError(f"{path} is about the risk {parts.risk.describe()}, not {risk.describe()}.")
        parts = parts._replace(risk=risk)
    with reading(path):
        certificate, prior = certificate_of(record, parts), arrays.described_prior(record["prior"], {})
        index = arrays.described_index(record["posterior"], prior) if parts.kind.has_posterior else None
        summary = Summary(certificate, history, validated(record["notes"], dict, "notes"))
        omitted = validated(record.get("backbone", {}), Omitted, "backbone")
    surrogate = None
    if certificate.surrogate is not None:
        with reading(path / SURROGATE):
            inner = read_record(path / SURROGATE)
            if inner.get("surrogate") is None and inner.get("encoding") is None:
                surrogate = read_outline(path / SURROGATE, None, inequality)
            if surrogate is None or not builds_on(certificate, surrogate.summary.certificate):
                raise ValueError("it is not the run that the certificate builds on")
    return Outline(record, summary, prior, index, array_files(parts.kind), omitted, surrogate)


def like_of(outline: Outline, like: Params | None) -> Params | None:
    """`like`, if it has this run's leaves. A surrogate may have the network's structure, or another."""
    fits = like is not None and arrays.leaf_names(plain(like)) == outline.record["prior"]["leaves"]
    return like if fits else None


def certificate_of(record: Json, parts: Parts | None = None) -> Certificate:
    """The certificate in the contents of `certificate.json`. By default its parts are built-in ones."""
    figures = vars(validated(record, Figures, "figures"))
    return Certificate(**figures, parts=parts or _parts(Path(), record, None, None))


def _parts(path: Path, record: Json, kind: Kind | None, choice: InequalityChoice | None) -> Parts:
    """Look up the parts that a record names. A user's own must be among its assumptions."""
    with reading(path):
        stated = validated(record, Figures, "figures")
        risk, unit = stated.bounded, stated.unit
        own = {
            each
            for each in ("kind", "inequality")
            if OWN_PART.format(each, record[each]) in stated.assumptions
        }
        if "kind" in own and stated.kind.lower() in KINDS:
            raise ValueError(f"it calls the built-in kind {stated.kind!r} its author's own")
        if "kind" not in own:
            check_choice("kind", stated.kind, KINDS)
    if "kind" not in own:
        kind = KINDS[stated.kind]
    elif not isinstance(kind, Kind) or kind.name != stated.kind:
        raise AbsentKindError(f"The kind {stated.kind!r} of {path} is its author's own. Pass it as kind=.")
    with reading(path):
        valid = kind.valid_inequalities(risk, unit)
        if stated.inequality.lower() in valid or "inequality" not in own or not kind.takes_own_inequality:
            return Parts(kind, chosen_inequality(stated.inequality, valid).at_beta(stated.beta), risk, unit)
    inequality = AbsentInequality(stated.inequality, min) if choice is None else chosen_inequality(choice, {})
    if inequality.name != stated.inequality:
        raise InputError(
            f"{path} was certified by the inequality {stated.inequality!r}, not {inequality.name!r}."
        )
    return Parts(kind, inequality, risk, unit)


def read_run(path: Path, outline: Outline, like: Params | None, backbone: Params | None) -> Run:
    """Read a run's arrays, and check their hashes. Parameters held in a class are a list without `like`."""
    if outline.omitted and backbone is None:
        raise InputError(f"{path} cannot be opened. {WITHOUT_BACKBONE}")
    given = None if backbone is None else by_hash(backbone)
    (certificate, history, notes), lent = outline.summary, taken_back(outline.omitted, given)
    record, stored = outline.record, _read_arrays(path / PRIOR, lent)
    with reading(path):
        prior, names = arrays.unpack_prior(record["prior"], stored), record["prior"]["leaves"]
    if (like := plain(like)) is not None:
        if arrays.leaf_names(like) != names:
            raise InputError(f"like has the leaves {arrays.leaf_names(like)}, but the run {names}.")
        prior = replace(prior, mean=jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(prior.mean)))
    subject = _read_subject(path, outline, prior, lent)
    with reading(path):
        for name in changed_arrays(certificate, subject):
            raise ValueError(f"the {name} does not have the hash that its certificate records")
        run = Run(certificate, subject, history, notes, _encoding(record, certificate))
    if given is not None:
        checked_backbone(prior, given)
    return run


def absent_files(path: Path, outline: Outline) -> list[str]:
    """The files of arrays that the folder lacks."""
    return [name for name in outline.files if not os.path.lexists(path / name)]


def check_each_file(path: Path, outline: Outline, backbone: Params | None) -> None:
    """Check the hash of each file of arrays that is there, and lacks no part of the backbone.

    A backbone that is not the run's is refused.
    """
    given = None if backbone is None else by_hash(backbone)
    lent = taken_back(outline.omitted, given)
    for name in outline.files.keys() - absent_files(path, outline) - (outline.omitted.keys() - lent.keys()):
        with reading(path / name):
            stated = outline.summary.certificate.hashes[outline.files[name]]
            if _hash_alone(path / name, outline, lent) != stated:
                raise ValueError("it does not have the hash that its certificate records")
    if given is not None and PRIOR not in absent_files(path, outline):
        checked_backbone(
            arrays.unpack_prior(outline.record["prior"], _read_arrays(path / PRIOR, lent)), given
        )


def _hash_alone(file: Path, outline: Outline, lent: Lent) -> str:
    """The hash of one file's arrays, without the help of any other file."""
    if file.name == CODE:
        return fingerprint([np.frombuffer(_read_file(file), np.uint8)])
    record, stated, stored = outline.record, outline.summary.certificate, _read_arrays(file, lent)
    if file.name == PRIOR:
        return arrays.unpack_prior(record["prior"], stored).fingerprint()
    if file.name == POSTERIOR:
        return arrays.unchecked_posterior(record["posterior"], stored, outline.prior).fingerprint()
    numbers = range(stated.parts.kind.members(stated))
    return fingerprint(stored[f"{number}/{name}"] for number in numbers for name in record["prior"]["leaves"])


def stored_encoding(folder: Path) -> Schema | None:
    """A run's encoding, if it has one, without reading its arrays."""
    description = read_record(folder).get("encoding")
    with reading(folder / CERTIFICATE):
        return None if description is None else Schema.stored(description)


def _encoding(record: Json, certificate: Certificate) -> Schema | None:
    if record.get("encoding") is None:
        return None
    encoding, outputs = Schema.stored(record["encoding"]), (certificate.model or {}).get("outputs")
    named = outputs is None or len(encoding.classes) == max(2, outputs) * certificate.parts.risk.classifies
    if not named or [encoding.width] != certificate.example.get("shape"):
        raise ValueError("the encoding does not give the features and classes that the model has")
    return encoding


def _read_subject(path: Path, outline: Outline, prior: Prior, lent: Lent) -> Subject:
    stated, posterior = outline.summary.certificate, None
    if (kind := stated.parts.kind).has_posterior:
        stored = _read_arrays(path / POSTERIOR, {})
        with reading(path):
            posterior = arrays.unpack_posterior(outline.record["posterior"], stored, prior)
        posterior = replace(posterior, grouped=stated.unit == "group", columns=stated.columns)
        if kind.stored_as == "posterior":
            return posterior
    if CODE in outline.files:
        with reading(path / CODE):
            code = _read_file(path / CODE)
            return Networks(prior, (kind.decode(stated, prior, code),), posterior, code)
    if NETWORK not in outline.files:
        return Networks(prior, (prior.mean,), posterior)
    stored, names = _read_arrays(path / NETWORK, lent), outline.record["prior"]["leaves"]
    with reading(path / NETWORK):
        return Networks(
            prior, arrays.unpack_networks(stored, names, kind.members(stated), prior.mean), posterior
        )


def _read_arrays(path: Path, lent: Lent) -> arrays.Arrays:
    with reading(path):
        stored = dict(safetensors.numpy.load(_read_file(path)))
        # A file's length limits the sides of its arrays, except of an empty one.
        for name, array in stored.items():
            if array.size == 0 and math.prod(filter(None, array.shape)) > _WIDEST_EMPTY:
                raise ValueError(f"{name} is empty, but claims the shape {array.shape}")
        for name in stored.keys() & lent.get(path.name, {}).keys():
            raise ValueError(f"it holds {name}, which it was saved without")
    return stored | lent.get(path.name, {})


def read_record(folder: Path) -> Json:
    """The contents of certificate.json, in today's format, if they match their checksum."""
    if not any(os.path.lexists(folder / name) for name in FILES):
        raise InputError(f"{folder} is not a run folder: there is no {CERTIFICATE} in it.{_hint(folder)}")
    with reading(folder / CERTIFICATE):
        record = _parse(folder / CERTIFICATE)
        intact = isinstance(record, dict) and record.pop("checksum", None) == checksum(record)
        if not intact or type(record["format"]) is not int or record["format"] < 1:
            raise ValueError("it was changed after it was written: its checksum differs")
    if record["format"] > FORMAT:
        raise InputError(
            f"{folder} has format {record['format']}, which needs a newer release of nonvacuous."
        )
    with reading(folder / CERTIFICATE):
        record = migrated_record(record)
        for each in dataclasses.fields(Figures):
            if each.name not in record:
                raise ValueError(f"it lacks {each.name!r}")
    return record


def _read_history(folder: Path, record: Json) -> Json:
    with reading(folder / HISTORY):
        history = _parse(folder / HISTORY)
        if checksum(history) != record.get("history"):
            raise ValueError("it was changed after it was written")
        if not isinstance(history, list):
            raise ValueError("it does not list the epochs")
    return history


def _hint(folder: Path) -> str:
    """A sentence that points to the run which the user may have meant."""
    with contextlib.suppress(OSError):
        if (folder / UNFINISHED).is_dir():
            return " Its run has not finished."
        for file in [folder] if folder.name in FILES else sorted(folder.glob(f"*/{CERTIFICATE}")):
            return f" Did you mean {file.parent}?"
    return ""


def changed_arrays(certificate: Certificate, subject: Subject) -> list[str]:
    hashes = hashes_of(subject)
    return [
        name for name in ("prior", "posterior", "network") if certificate.hashes.get(name) != hashes.get(name)
    ]


def _as_json(name: str, value: Any) -> Json:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The run's {name} must be text, finite numbers, lists and dicts: {error}"
        ) from error


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("the file is missing")
    return path.read_bytes()


def _parse(path: Path) -> Json:
    def distinct(pairs: list[tuple[str, Json]]) -> Json:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key occurs twice")
        return dict(pairs)

    value = json.loads(_read_file(path), object_pairs_hook=distinct)
    _check_depth([value])
    return value


def _check_depth(level: list[Json]) -> None:
    for _ in range(_DEEPEST):
        nests = (each for each in level if isinstance(each, dict | list | tuple))
        level = [item for each in nests for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise InputError(f"A run cannot hold values that are nested more than {_DEEPEST} deep.")
