"""Training and certifying an MLP on a prepared table, by default under a learnt prior."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.checks.independence import refuse_dependence
from nonvacuous.core.errors import (
    InputError,
)
from nonvacuous.core.files import Folder
from nonvacuous.families.family import DEFAULT_GRID
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import among, unit_count
from nonvacuous.models.networks import MLP
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.run import Run
from nonvacuous.runs.files import OVERWRITE
from nonvacuous.runs.resuming import resumable_run, stored_settings
from nonvacuous.runs.schema import Categories, Schema
from nonvacuous.tables.cells import KEYS, folded
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import Prepared
from nonvacuous.training import tuning
from nonvacuous.training.checkpoint import History
from nonvacuous.training.fit import fit

_EPOCHS = 40
_BATCH_SIZE = 250
_MIN_STEPS = 2000
_MAX_STEPS = 20_000
_MAX_WEIGHTS = 100_000_000
_NO_OTHER_CLASS = (
    "The balanced error is the mean over the classes that are listed. It says nothing of any other."
)


def finished_run(table: Prepared, options: Options, out: Path, overwrite: bool, progress: Progress) -> Run:
    """Train, certify and save. The same call resumes, or returns the run if it has finished."""
    _refuse_dependent(table, options)
    if not overwrite:
        options = _as_begun_in(out, options)
    settings = {
        "data": table.examples.fingerprint(table.groups),
        "seed": options.seed,
        "recipe": options.describe(),
    }

    def train_and_certify(checkpoint: Path) -> Run:
        return trained_run(table, options, checkpoint, progress)

    run = resumable_run(out, settings, train_and_certify, overwrite=overwrite, kind=options.kind)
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


def trained_run(
    table: Prepared, options: Options, checkpoint: Folder | None = None, progress: Progress = silent
) -> Run:
    """Tune on the prior's rows, learn the prior, train the posterior, and certify."""
    _refuse_dependent(table, options)
    _refuse_too_many_weights(table, options)
    risk = options.risk_for(table.schema)
    kind = options.kind
    choices = _tuned(table, options, risk, progress) if options.is_tuned else None
    model = MLP(options.sizes[0] if choices is None else choices.hidden, _outputs(table))
    catoni = catoni_at(choices.beta) if choices is not None and kind.takes_own_inequality else None

    prior = Prior.learn(
        model,
        table.examples,
        key=options.key,
        risk=risk,
        groups=table.groups,
        share=options.share,
        grid=_grid(options, choices),
        decay=None if choices is None else choices.decay,
        # An untrained prior still needs the split: the schema has seen those rows.
        steps=0 if options.prior == "init" else None,
        # `prepare` has checked the rows.
        independent=True,
        checkpoint=checkpoint,
        progress=progress,
    )
    posterior = None
    history: History = []
    if kind.has_posterior:
        posterior, history = fit(
            model,
            prior,
            table.examples,
            key=options.key,
            risk=risk,
            groups=table.groups,
            steps=_steps(table, options),
            batch_size=_BATCH_SIZE,
            inequality=catoni or "kl",
            # A tuned posterior starts at a trained network, which tempering would only move it away from.
            tempering_steps=None if choices is None else 0,
            checkpoint=checkpoint,
            progress=progress,
        )
    certificate, subject = certify_as(
        kind,
        model,
        prior,
        table.examples,
        posterior=posterior,
        key=options.key,
        risk=risk,
        groups=table.groups,
        delta=options.delta,
        inequality=catoni,
        progress=progress,
        independent=options.independent,
    )
    notes = table.notes if choices is None else {**table.notes, "choices": choices._asdict()}
    return Run(_about_the_table(certificate, table, options, risk), subject, history, notes, table.schema)


def _tuned(table: Prepared, options: Options, risk: Risk, progress: Progress) -> tuning.Choices:
    """Make the choices. Of the bound's rows, the tuner learns only how many units they are."""
    rows = table.prior_rows
    all_units = unit_count(table.groups, np.arange(len(table.examples.y)))
    return tuning.choose(
        [MLP(hidden, _outputs(table)) for hidden in options.sizes],
        Examples(table.examples.x[rows], table.examples.y[rows]),
        among(table.groups, rows),
        risk=risk,
        bound_units=all_units - unit_count(table.groups, rows),
        delta=options.delta,
        key=options.key,
        progress=progress,
    )


def _outputs(table: Prepared) -> int:
    """One for each class; but two classes, like a quantity, need only one."""
    classes = len(table.schema.classes)
    return classes if classes > 2 else 1


def _grid(options: Options, choices: tuning.Choices | None) -> VarianceGrid | None:
    """The prior's variances. None leaves them to `Prior.learn`."""
    if choices is not None:
        return choices.grid
    return DEFAULT_GRID if options.prior == "init" else None


def _steps(table: Prepared, options: Options) -> int:
    if options.steps is not None:
        return options.steps
    steps = _EPOCHS * len(table.examples.y) // _BATCH_SIZE
    return min(max(steps, _MIN_STEPS), _MAX_STEPS)


def _about_the_table(certificate: Certificate, table: Prepared, options: Options, risk: Risk) -> Certificate:
    """The certificate, with the warnings and assumptions that only the table's reader knows of."""
    warnings = (*(sign.seen for sign in table.signs), *table.warnings)
    certificate = replace(certificate, warnings=warnings, row_hashes=None)
    if risk.by_class:
        certificate = replace(certificate, assumptions=(*certificate.assumptions, _NO_OTHER_CLASS))
    if options.prior == "init":
        # A random network's holdout bound is nothing to compare with.
        certificate = replace(certificate, holdout_errors=None)
    return certificate


def _as_begun_in(folder: Path, options: Options) -> Options:
    """No flag sets `tune`, so a run that has begun in the folder keeps the value that it stores."""
    recipe = stored_settings(folder, overwrite=False).get("recipe")
    if isinstance(recipe, dict) and "tune" in recipe:
        return replace(options, tune=recipe["tune"])
    return options


def _meaning(schema: Schema) -> tuple[dict[str, Any], list[Any]]:
    """What a schema's features and classes stand for, however its file was written."""
    features = {
        folded(field.name): field.values if isinstance(field, Categories) else (field.centre, field.scale)
        for field in schema.columns
    }
    classes = [KEYS[schema.matching](name) for name in schema.classes]
    return features, classes


def _refuse_dependent(table: Prepared, options: Options) -> None:
    if not options.independent:
        refuse_dependence(table.signs)


def _refuse_too_many_weights(table: Prepared, options: Options) -> None:
    widths = (table.examples.x.shape[1], *options.sizes[-1], _outputs(table))
    weights = sum(inputs * units for inputs, units in itertools.pairwise(widths))
    if weights > _MAX_WEIGHTS:
        raise InputError(f"The network would have {weights:,} weights, but the limit is {_MAX_WEIGHTS:,}.")
