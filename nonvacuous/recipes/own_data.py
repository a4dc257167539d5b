"""The one pipeline on a user's own table: an MLP, and by default a learnt prior."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from nonvacuous import risks
from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.checks.independence import Sign, refuse_dependence
from nonvacuous.core.errors import (
    InputError,
    abridged,
    check_choice,
    check_count,
    check_flag,
    check_probability,
)
from nonvacuous.core.files import Folder
from nonvacuous.deterministic.drawn import MAX_DRAWS, SingleDraw
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.families.family import DEFAULT_GRID
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, unit_count
from nonvacuous.models.networks import MLP
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certify import Stochastic
from nonvacuous.proof.kind import Kind
from nonvacuous.recipes.pipeline import Pipeline, finish, stored_settings
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.runs.files import OVERWRITE
from nonvacuous.runs.folder import Run
from nonvacuous.runs.schema import Categories, Layout, Schema
from nonvacuous.tables.cells import KEYS, folded
from nonvacuous.tables.checks import findings
from nonvacuous.tables.examples import features_of
from nonvacuous.tables.labels import counted
from nonvacuous.tables.parsing import Parsed, parse
from nonvacuous.tables.ranges import ranges_of
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import Source, read_source
from nonvacuous.tables.table import Table
from nonvacuous.training import tuning

_SHARES = {"learnt": 0.5, "init": 0.1}
_HIDDEN = (64, 64)
_EPOCHS, _BATCH, _MIN_STEPS, _MAX_STEPS = 40, 250, 2000, 20_000
_MAX_PARAMETERS = 100_000_000
_QUANTITIES = {"absolute": risks.absolute, "squared": risks.squared}
_PLAIN = {"error": risks.error, "balanced-error": risks.balanced_error}
_NO_OTHER_CLASS = (
    "The balanced error is the mean over the classes that are listed. It says nothing of any other."
)


@dataclass(frozen=True)
class Settings:
    """See `nonvacuous certify --help`. None is a value that follows from the other settings or the rows.

    With `tune`, a learnt prior's size, weight decay and variance, and Catoni's β, are chosen on its rows.
    """

    hidden: tuple[int, ...] | None = None
    prior: Literal["learnt", "init"] = "learnt"
    prior_share: float | None = None
    seed: int = 0
    delta: float = DEFAULT_DELTA
    trials: int = 1_000_000
    steps: int | None = None
    draws: int = 0
    risk: str = "error"
    holdout: bool = False
    tune: bool = True
    independent: bool = False

    def __post_init__(self) -> None:
        check_flag("independent", self.independent)
        MLP(self.hidden or ())
        check_choice("prior", self.prior, _SHARES)
        check_probability("The prior's share of the rows", self.share)
        check_probability("delta", self.delta)
        check_count("seed", self.seed, 0, 2**32 - 1)
        check_count("trials", self.trials, 1, 10**11)
        check_count("steps", self.steps or 0, 0, 10**9)
        check_count("draws", self.draws, 0, MAX_DRAWS)
        if self.holdout and (self.draws or self.prior == "init"):
            raise InputError(
                "--holdout certifies the learnt prior's own network: drop --single-draw and --prior init."
            )
        name, _, value = self.risk.partition("=")
        if self.is_regression:
            self.risk_for(None)
        elif self.risk not in _PLAIN and not (name == "class-error" and value):
            raise InputError(
                f"Unknown risk {self.risk!r}. Choose from: error, balanced-error, class-error=VALUE, "
                "absolute=CAP, squared=CAP."
            )

    @property
    def share(self) -> float:
        return _SHARES[self.prior] if self.prior_share is None else self.prior_share

    @property
    def key(self) -> jax.Array:
        return jax.random.key(self.seed)

    @property
    def is_regression(self) -> bool:
        return self.risk.partition("=")[0] in _QUANTITIES

    @property
    def is_tuned(self) -> bool:
        """Whether the choices are made on the prior's rows, and not charged."""
        return self.prior == "learnt" and self.tune

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """The hidden layers to choose among."""
        return (self.hidden,) if self.hidden is not None else tuning.SIZES if self.is_tuned else (_HIDDEN,)

    @property
    def kind(self) -> Kind:
        if self.holdout:
            return Holdout()
        # Trials are cheap, and examples are not.
        return (
            SingleDraw(self.draws) if self.draws else Stochastic(self.trials, float(f"{self.delta / 7:.12g}"))
        )

    def risk_for(self, schema: Schema | None) -> Risk:
        """The risk that `risk` names. A class is given by its label, and found among the schema's."""
        name, _, value = self.risk.partition("=")
        if name in _PLAIN:
            return _PLAIN[name]()
        if schema is None or name in _QUANTITIES:
            try:
                cap = float(value)
            except ValueError:
                raise InputError(
                    f"Give the largest loss that counts, as in --risk {name}=10, not {value!r}."
                ) from None
            return _QUANTITIES[name](cap)
        key = KEYS[schema.matching]
        if key(value) not in (classes := list(map(key, schema.classes))):
            known = abridged(list(map(repr, schema.classes)), 10)
            raise InputError(
                f"The prior's rows have no class {value!r}, or too few of it. They have {known}."
            )
        return risks.class_error(classes.index(key(value)))

    def describe(self) -> dict[str, Any]:
        """What identifies the recipe in a run's notes."""
        every = dataclasses.asdict(self) | {"name": "own data", "prior_share": self.share}
        # Training does not depend on it, so a run that was begun without it resumes with it.
        del every["independent"]
        every["hidden"] = self.hidden if self.is_tuned else self.sizes[0]
        return every


class Prepared(NamedTuple):
    """A table that is ready to train on.

    Attributes:
        prior_rows: Those that the schema was learnt on, which `Prior.learn` will get too.
        notes: What the run stores of the file: its name and hash, the `reading` of it, and its `ranges`.
        warnings: Sentences on what in it limits the bound's use, but voids nothing.
        signs: What in it speaks against independence.
        said: Sentences on how it was understood, for its owner. They may name more than the notes do.
    """

    schema: Schema
    examples: Examples
    groups: Groups
    prior_rows: Rows
    notes: dict[str, Any]
    warnings: tuple[str, ...]
    signs: tuple[Sign, ...]
    said: tuple[str, ...]


def prepare(source: Source, reading: Reading, settings: Settings) -> Prepared:
    """Split the rows, learn the schema on the prior's, apply it to all, and check them."""
    reading = replace(reading, quantity=settings.is_regression)
    return _checked(parse(source, reading, settings.key, settings.share), settings)


def prepare_file(
    data: Folder, layout: Layout, reading: Reading, settings: Settings, folder: Folder | None = None
) -> Prepared:
    """Read a file and prepare it. `folder` is the user's own copy of a named data set."""
    reading = replace(reading, quantity=settings.is_regression)
    parsed = parse(_read(data, layout, reading, folder), reading, settings.key, settings.share)
    table = _checked(parsed, settings)
    if Path(data).is_file():
        with Path(data).open("rb") as file:
            table.notes["file_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return table


def _read(data: Folder, layout: Layout, reading: Reading, folder: Folder | None) -> Source:
    source = read_source(data, layout, label=reading.label, folder=folder)
    if not isinstance(source, Table) and (reading.named_columns or reading.decimal or layout != Layout()):
        raise InputError("--ignore, --text and the options that say how to read a table are for tables only.")
    return source


def _checked(parsed: Parsed, settings: Settings) -> Prepared:
    """Make the examples, and look for what speaks against the assumptions."""
    schema, groups = parsed.schema, parsed.groups
    risk = settings.risk_for(schema)
    examples = Examples(features_of(schema, parsed.values), parsed.targets)
    on_rare_classes = _unknown_classes(parsed, risk)
    notes: dict[str, Any] = {
        "file": parsed.labels.path.resolve().name,
        "reading": [*parsed.reading, *on_rare_classes],
        "ranges": ranges_of(schema, parsed.values),
    }
    signs, warnings = findings(parsed.observed, examples, groups, risk)
    if parsed.unlabelled:
        left_out = f"Rows without a label were left out: {parsed.unlabelled:,}."
        warnings += (f"{left_out} The bound is only about rows that have one.",)
    said = (*parsed.in_full, *on_rare_classes)
    return Prepared(schema, examples, groups, parsed.prior_rows, notes, warnings, signs, said)


def _unknown_classes(parsed: Parsed, risk: Risk) -> list[str]:
    """Say what becomes of the rows whose class is too rare in the prior's rows. It may name someone."""
    unknown = parsed.targets < 0
    if not (parsed.schema.classes and unknown.any()):
        return []
    rare = parsed.labels.taken(unknown)
    if risk.by_class:
        raise InputError(
            f"The prior's rows lack a class of the balanced error, or hardly have it: {counted(rare)}. "
            "So few rows cannot bound its error. Join it to another class, or certify one class's error."
        )
    fate = "count as errors" if risk == ERROR else "play no part"
    lines = abridged(list(map(str, rare.lines.tolist())), 5)
    return [f"Rows of a class that is too rare among the prior's rows {fate}: row {lines}."]


def table_warnings(
    path: Folder,
    *,
    label: str | None = None,
    group: str | None = None,
    missing: Sequence[str] = (),
    remarks: bool = True,
) -> tuple[str, ...]:
    """Give what would stop `nonvacuous certify` on a classifier's table, and its warnings, without training.

    Args:
        path, label, group, missing: The file, and its `--label`, `--group` and `--missing`.
        remarks: Also give the warnings that would not stop it.

    Returns:
        Sentences on what in the table speaks against the assumptions.

    >>> np.savetxt("copies.csv", np.column_stack(data).repeat(2, axis=0)[:400], delimiter=",")
    >>> table_warnings("copies.csv")[0][:40]
    '200 of the 400 rows repeat the features '
    """
    table = prepare_file(path, Layout(), Reading(label, group=group, missing=tuple(missing)), Settings())
    stops = tuple(sign.seen for sign in table.signs)
    return stops + table.warnings if remarks else stops


def trained_run(
    table: Prepared, settings: Settings, checkpoint: Folder | None = None, progress: Progress = silent
) -> Run:
    """Make the choices, train and certify."""
    _refuse_dependent(table, settings)
    schema, examples, groups, rows, notes, *_ = table
    risk = settings.risk_for(schema)
    outputs = len(schema.classes) if len(schema.classes) > 2 else 1
    widths = np.array([examples.x.shape[1], *settings.sizes[-1], outputs], float)
    if (size := widths[:-1] @ widths[1:]) > _MAX_PARAMETERS:
        raise InputError(f"The network would have {size:,.0f} weights, but the limit is {_MAX_PARAMETERS:,}.")
    steps = min(max(_EPOCHS * len(examples.y) // _BATCH, _MIN_STEPS), _MAX_STEPS)
    hidden, kind = settings.sizes[0], settings.kind
    # `prepare` has checked the rows.
    learn: dict[str, Any] = {"share": settings.share, "independent": True}
    fit: dict[str, Any] = {"steps": steps if settings.steps is None else settings.steps, "batch_size": _BATCH}
    certify: dict[str, Any] = {"delta": settings.delta, "independent": settings.independent}
    if settings.prior == "init":
        # An untrained prior still needs the split: the schema has seen those rows.
        learn |= {"steps": 0, "grid": DEFAULT_GRID}
    if settings.is_tuned:
        n = unit_count(groups, np.arange(len(examples.y))) - unit_count(groups, rows)
        own = Examples(examples.x[rows], examples.y[rows]), among(groups, rows)
        chosen = tuning.choose(*own, risk, outputs, settings.sizes, n, settings.delta, settings.key, progress)
        hidden, notes = chosen.hidden, notes | {"choices": chosen._asdict()}
        learn |= {"decay": chosen.decay, "grid": chosen.grid}
        # The posterior starts at a trained network, which tempering would only pull it away from.
        fit["tempering_steps"] = 0
        if kind.takes_own_inequality:
            fit["inequality"] = certify["inequality"] = catoni_at(chosen.beta)
    pipeline = Pipeline(MLP(hidden, outputs), kind, learn=learn, fit=fit, certify=certify, risk=risk)
    run, _ = pipeline.run(examples, settings.key, checkpoint, progress, groups)
    warnings = (*(sign.seen for sign in table.signs), *table.warnings)
    certificate = replace(run.certificate, warnings=warnings, row_hashes=None)
    if risk.by_class:
        certificate = replace(certificate, assumptions=(*certificate.assumptions, _NO_OTHER_CLASS))
    if settings.prior == "init":
        # A random network's holdout bound is nothing to compare with.
        certificate = replace(certificate, holdout_errors=None)
    return replace(run, certificate=certificate, notes=notes, encoding=schema)


def finished_run(table: Prepared, settings: Settings, out: Path, overwrite: bool, progress: Progress) -> Run:
    """Train, certify and save. The same call resumes, or returns the run if it has finished."""
    _refuse_dependent(table, settings)
    if not overwrite:
        # No option sets this, so a run that has begun goes on as it began.
        settings = replace(settings, tune=stored_settings(out, overwrite=False).get("tune", settings.tune))
    recipe = settings.describe()
    notes = {"data": table.examples.fingerprint(table.groups), "seed": recipe.pop("seed"), "recipe": recipe}

    def job(checkpoint: Path) -> Run:
        run = trained_run(table, settings, checkpoint, progress)
        return replace(run, notes=notes | dict(run.notes))

    run = finish(out, notes, job, overwrite=overwrite, kind=settings.kind)
    if run.certificate.void:
        raise InputError(
            f"{out} already holds this run. {run.certificate.guarantee} To certify anew, {OVERWRITE}."
        )
    # Other units or names give the same examples, but the kept run would misread new rows.
    if run.encoding is None or _meaning(run.encoding) != _meaning(table.schema):
        raise InputError(
            f"{out} is from another run: its columns differ. Choose another folder, or {OVERWRITE}."
        )
    return run


def _meaning(schema: Schema) -> list[Any]:
    """What a schema's features and classes stand for, however its file was written."""
    fields = {
        folded(field.name): field.values if isinstance(field, Categories) else (field.centre, field.scale)
        for field in schema.columns
    }
    return [fields, list(map(KEYS[schema.matching], schema.classes))]


def _refuse_dependent(table: Prepared, settings: Settings) -> None:
    if not settings.independent:
        refuse_dependence(table.signs)
