"""A run folder's two JSON files: what they hold, and how they are written and read."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast, get_args

import msgspec

from nonvacuous.bounds.bernstein import BERNSTEIN, stored_bernstein
from nonvacuous.bounds.choice import InequalityChoice, chosen_inequality
from nonvacuous.bounds.inequality import Constants, Inequality, Setting
from nonvacuous.checks.figures import validated
from nonvacuous.core.errors import InputError
from nonvacuous.core.files import reading
from nonvacuous.core.hashing import checksum
from nonvacuous.deterministic.registry import KINDS
from nonvacuous.deterministic.surrogate import Disagreement, builds_on
from nonvacuous.distributions import Distribution, checked_distribution
from nonvacuous.proof.certificate import Certificate, Figures, Parts
from nonvacuous.proof.kind import Kind
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.run import Run, Summary
from nonvacuous.runs.arrays import StoredPosterior, StoredPrior, checked_grid_index, prior_without_arrays
from nonvacuous.runs.backbone import Omitted
from nonvacuous.runs.files import CERTIFICATE, FILES, HISTORY, SURROGATE, UNFINISHED, read_file
from nonvacuous.runs.migrate import FORMAT, Json, migrated_record
from nonvacuous.runs.schema import Schema


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """What `certificate.json` holds besides its format, the certificate's fields and its own checksum.

    Attributes:
        notes, encoding: The run's.
        prior, posterior: How their arrays fit together.
        backbone: The arrays that the run was saved without.
        history: The checksum of `history.json`.
    """

    notes: Json
    encoding: Schema | None = None
    prior: StoredPrior
    posterior: StoredPosterior | None
    backbone: Omitted = {}
    history: str


@dataclass(frozen=True)
class Outline:
    """What a run folder's JSON files say, before any array is read.

    Attributes:
        path: The folder.
        certificate, history: The run's.
        record: All else that `certificate.json` holds.
        prior: The prior, with each leaf's name in place of its array.
        grid_index: That of the posterior, if there is one.
        surrogate: The outline of the run that it builds on, if any.
        distribution: The user's own, if the posterior has one and it was given.
    """

    path: Path
    certificate: Certificate
    history: Sequence[Mapping[str, Any]]
    record: Record
    prior: Prior
    grid_index: GridIndex | None
    surrogate: "Outline | None"
    distribution: Distribution | None = None

    @property
    def summary(self) -> Summary:
        return Summary(self.certificate, self.history, self.record.notes)

    @property
    def omitted(self) -> Omitted:
        return self.record.backbone

    @property
    def with_surrogate(self) -> list["Outline"]:
        return [self] if self.surrogate is None else [self, self.surrogate]


class AbsentInequality(Inequality):
    """Stands for a user's own inequality, of which a folder holds only the name."""

    constants = get_args(Constants)

    def bound(self, error: float, nats: float, setting: Setting) -> float:
        raise InputError(f"The inequality {self.name!r} is its author's own. Pass it as inequality=.")


def _absent(*arguments: Any) -> NoReturn:
    """Stands for an `AbsentInequality`'s formula and functions."""
    raise InputError("A run folder holds no code of an inequality.")


class AbsentKindError(InputError):
    """A run of a user's own kind was opened without that kind."""


def json_files(
    run: Run, prior: StoredPrior, posterior: StoredPosterior | None, omitted: Omitted
) -> dict[str, bytes]:
    """The contents of `history.json` and `certificate.json`, in the order in which they are written."""
    history = _as_json("history", list(run.history))
    record = Record(
        notes=_as_json("notes", dict(run.notes)),
        encoding=run.encoding,
        prior=prior,
        posterior=posterior,
        backbone=omitted,
        history=checksum(history),
    )
    contents = {"format": FORMAT, **dataclasses.asdict(run.certificate), **msgspec.to_builtins(record)}
    contents["checksum"] = checksum(contents)
    one_epoch_a_line = ",\n".join(map(json.dumps, history))
    return {
        HISTORY: f"[\n{one_epoch_a_line}\n]\n".encode(),
        CERTIFICATE: f"{json.dumps(contents, indent=2)}\n".encode(),
    }


def _as_json(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The run's {name} must be text, finite numbers, lists and dicts: {error}"
        ) from error


def read_outline(
    path: Path,
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    risk: Risk | None = None,
    distribution: Distribution | None = None,
) -> Outline:
    """Read and check a run's JSON files. The other arguments are the user's own parts, if any."""
    contents = read_record(path)
    certificate = certificate_of(contents, path, kind, inequality, risk)
    with reading(path / CERTIFICATE):
        record = validated(contents, Record, "record")
        prior = prior_without_arrays(record.prior)
        if (record.posterior is not None) != certificate.parts.kind.has_posterior:
            raise ValueError("its posterior does not fit its kind")
        grid_index = None if record.posterior is None else checked_grid_index(record.posterior, prior)
    with reading(path / HISTORY):
        history = json.loads(read_file(path / HISTORY))
        if checksum(history) != record.history:
            raise ValueError("it was changed after it was written")
    surrogate = None
    if isinstance(certificate.parts.kind, Disagreement):
        surrogate = _read_surrogate(path, certificate, inequality, distribution)
    elif distribution is not None and checked_distribution(distribution).name != certificate.distribution:
        stored = "a Gaussian" if certificate.distribution is None else repr(certificate.distribution)
        raise InputError(f"The posterior in {path} is {stored}, not {distribution.name!r}.")
    return Outline(path, certificate, history, record, prior, grid_index, surrogate, distribution)


def _read_surrogate(
    path: Path,
    certificate: Certificate,
    inequality: InequalityChoice | None,
    distribution: Distribution | None,
) -> Outline:
    with reading(path / SURROGATE):
        surrogate = read_outline(path / SURROGATE, inequality=inequality, distribution=distribution)
        if not builds_on(certificate, surrogate.certificate):
            raise ValueError("it is not the run that the certificate builds on")
    return surrogate


def read_record(folder: Path) -> Json:
    """The contents of `certificate.json`, in today's format, if they match their checksum."""
    if not any(os.path.lexists(folder / name) for name in FILES):
        raise InputError(f"{folder} is not a run folder: there is no {CERTIFICATE} in it.{_hint(folder)}")
    with reading(folder / CERTIFICATE):
        contents = json.loads(read_file(folder / CERTIFICATE))
        if not isinstance(contents, dict) or contents.pop("checksum", None) != checksum(contents):
            raise ValueError("it was changed after it was written: its checksum differs")
        if contents["format"] <= FORMAT:
            return migrated_record(contents)
    raise InputError(f"{folder} has format {contents['format']}, which needs a newer release of nonvacuous.")


def _hint(folder: Path) -> str:
    """A sentence that points to the run which the user may have meant."""
    with contextlib.suppress(OSError):
        if (folder / UNFINISHED).is_dir():
            return " Its run has not finished."
        nearby = [folder] if folder.name in FILES else sorted(folder.glob(f"*/{CERTIFICATE}"))
        if nearby:
            return f" Did you mean {nearby[0].parent}?"
    return ""


def stored_encoding(folder: Path) -> Schema | None:
    """A run's encoding, if it has one, without reading its arrays."""
    contents = read_record(folder)
    with reading(folder / CERTIFICATE):
        record: Record = validated(contents, Record, "record")
    return record.encoding


def certificate_of(
    contents: Json,
    path: Path = Path(),
    kind: Kind | None = None,
    inequality: InequalityChoice | None = None,
    risk: Risk | None = None,
) -> Certificate:
    """The certificate in the contents of `certificate.json`, with the parts that it names.

    Built-in parts are looked up. The user's own are those given, since no code is taken from a folder.
    """
    with reading(path / CERTIFICATE):
        stated = validated(contents, Figures, "figures")
        stored_risk = stated.bounded
    if risk is not None:
        risk = checked_risk(risk).like(stored_risk)
        if risk.describe() != stored_risk.describe():
            raise InputError(
                f"{path} is about another risk: {_difference(stored_risk.describe(), risk.describe())}."
            )
    kind = _kind_of(path, stated, kind)
    parts = Parts(kind, _inequality_of(path, stated, kind, inequality), risk or stored_risk, stated.unit)
    with reading(path / CERTIFICATE):
        return Certificate(**vars(stated), parts=parts)


def _difference(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """Say in what two risks' descriptions differ. Their range comes last, as it follows from the rest."""
    keys = sorted({**stored, **given}, key=lambda key: key in ("maximum", "minimum"))
    key = next(key for key in keys if stored.get(key) != given.get(key))
    ours, theirs = stored.get(key), given.get(key)
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return _difference(ours, theirs)
    return f"its {key} is {ours!r}, not {theirs!r}"


def _kind_of(path: Path, stated: Figures, own: Kind | None) -> Kind:
    if stated.kind in KINDS:
        return KINDS[stated.kind]
    if not isinstance(own, Kind) or own.name != stated.kind:
        raise AbsentKindError(f"The kind {stated.kind!r} of {path} is its author's own. Pass it as kind=.")
    return own


def _inequality_of(path: Path, stated: Figures, kind: Kind, own: InequalityChoice | None) -> Inequality:
    with reading(path / CERTIFICATE):
        valid = kind.valid_inequalities(stated.bounded, stated.unit)
        if stated.bernstein is not None and BERNSTEIN in valid.values():
            return stored_bernstein(cast(Any, stated.bernstein), stated.minimum, stated.maximum)
        # Without its record, an inequality of that name is a user's own.
        valid = {name: each for name, each in valid.items() if each != BERNSTEIN}
        if stated.inequality in valid or not kind.takes_own_inequality:
            return chosen_inequality(stated.inequality, valid).at_beta(stated.beta)
        if own is None:
            return AbsentInequality(stated.inequality, _absent, functions=[_absent] * len(stated.means))
    inequality = chosen_inequality(own, {})
    if inequality.name != stated.inequality:
        raise InputError(
            f"{path} was certified by the inequality {stated.inequality!r}, not {inequality.name!r}."
        )
    return inequality
