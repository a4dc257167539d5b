"""Verifying a run folder: each figure that it states is computed again.

The checks go from the JSON files (`arithmetic_checks`), through the stored arrays, to the model and the
data. A figure passes if it comes out within its tolerance, and otherwise fails. The run is verified only in
part if a check cannot run, or if its prior or its pretrained features agree only up to rounding.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from nonvacuous.baselines import baselines_on
from nonvacuous.bounds.choice import InequalityChoice
from nonvacuous.bounds.inequality import KL
from nonvacuous.checks.independence import signs_of_dependence
from nonvacuous.checks.overlap import row_hashes
from nonvacuous.checks.rechecks import INDEPENDENCE, Check, agreement, sketch_of, tolerance
from nonvacuous.core.errors import DamagedRunError, InputError
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import sketches_agree
from nonvacuous.core.randomness import unpredictable_key
from nonvacuous.core.trees import Params, check_weights
from nonvacuous.deterministic.surrogate import Disagreement, Surrogate, as_certified, inherited
from nonvacuous.distributions import Distribution
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.description import describe_example, in_words
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.examples import Data, checked_data
from nonvacuous.inputs.features import Features, example_of
from nonvacuous.inputs.frames import data_in_order
from nonvacuous.inputs.groups import checked_groups, unit_of
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.models.registry import rebuild
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.counts import Sample, balanced_rate
from nonvacuous.proof.kind import Evaluation, Kind, Networks, posterior_of
from nonvacuous.proof.network import Network, trace_checked
from nonvacuous.proof.split import Split
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.runs.backbone import WITHOUT_BACKBONE, Backbone
from nonvacuous.runs.data_on_disk import find_examples, find_unlabelled
from nonvacuous.runs.folder import (
    absent_files,
    check_readable_files,
    check_tree_is_known,
    has_leaves_of,
    read_run,
)
from nonvacuous.runs.initialisation import check_initialisation
from nonvacuous.runs.record import AbsentInequality, AbsentKindError, Outline, read_outline
from nonvacuous.runs.verdict import OF_SURROGATE, Verification
from nonvacuous.wording.assumptions import CLOSED_OVER

_ROUNDED_FEATURES = (
    "these features have another hash than those certified, as when another processor or version of JAX "
    "rounds them; for a full verdict, take them from the cache that was certified"
)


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
    distribution: Distribution | None = None,
) -> Verification:
    """Recompute a run's hashes, KL, selection cost, bound, initialisation and, with fresh draws, its error.

    Whatever the run needs and is not given leaves the status at "partial".

    Args:
        folder: A run folder. No code is ever imported from it. Without its arrays, only its arithmetic is
            checked.
        model: Your own model. A built-in one is rebuilt from the folder.
        data: The features and labels that were certified; the path that `nonvacuous certify` was given; an
            NPZ file with the arrays x, y and any groups; or a folder with the files of a named data set. The
            package's own MNIST is found without it. In a run by disagreement, they are the surrogate's.
        like: Parameters of the run's structure, if that has more than dicts, lists and tuples.
        key: For the fresh draws. By default they come from the operating system's randomness.
        progress: Called as the trials are counted.
        kind: Your own kind, if the run is of one.
        inequality: Your own inequality, if the run has one.
        risk: Your own risk, from `risks.custom` or `risks.excess`. Any other is read from the folder.
        groups: Those that were certified, if any. A table's are read from it.
        backbone: The frozen arrays, if the run was saved without them.
        unlabelled: The inputs of a run by disagreement, or an NPZ or NPY file of them. MNIST's test images
            are found without it.
        surrogate_model: The model of that run's surrogate, if it is your own and is not `model`.
        distribution: Your own distribution, if the posterior has one.

    Returns:
        The checks and their verdict. It is truthy only if every check ran and passed.

    >>> import tempfile, jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).normal(size=(1000, 4))
    >>> data = (x, x[:, 0] > 0)
    >>> model = nv.MLP(hidden=(8,))
    >>> prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(4,))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nv.deterministic.holdout(model, prior, data).save(folder)
    ...     nv.verify(folder, data=data).status, nv.verify(folder).status
    ('verified', 'partial')
    """
    check_weights("like", like)
    given = _Given(
        model=model,
        data=data,
        groups=groups,
        like=like,
        backbone=None if backbone is None else Backbone(backbone),
        key=unpredictable_key() if key is None else key,
        progress=progress,
    )
    try:
        outline = read_outline(Path(folder), kind, inequality, risk, distribution)
        if outline.surrogate is not None:
            checks = _checks_with_surrogate(outline, outline.surrogate, given, unlabelled, surrogate_model)
        elif unlabelled is None:
            checks, _ = _checks(outline, given)
        else:
            raise InputError(f"{folder} is no run by disagreement, so it has no unlabelled inputs.")
    except DamagedRunError as error:
        return Verification((Check("Hashes", False, str(error)),), None)
    except AbsentKindError as error:
        return Verification((Check("Kind", None, f"{error} Only its record's checksum was checked."),), None)

    assumptions = all_assumptions(outline)
    warnings = outline.certificate.warnings
    if outline.surrogate is not None:
        assumptions += inherited(all_assumptions(outline.surrogate))
        warnings += inherited(outline.surrogate.certificate.warnings)
    own_parts = {
        "model": model,
        "surrogate's model": surrogate_model,
        "kind": kind,
        "inequality": inequality,
        "distribution": distribution,
        "risk": risk if risk is not None and risk.own else None,
    }
    supplied = tuple(name for name, part in own_parts.items() if part is not None)
    return Verification(
        tuple(checks), outline.certificate, _distinct(assumptions), supplied, _distinct(warnings)
    )


@dataclass(frozen=True)
class _Given:
    """The arguments of `verify` that concern one folder."""

    model: Model | None
    data: Any
    groups: Any
    like: Params | None
    backbone: Backbone | None
    key: jax.Array
    progress: Progress


class _Opened(NamedTuple):
    """A run, with as much as could be found of its model and its data."""

    run: Run
    model: Model | None
    data: tuple[Features, Any] | None
    groups: Any


def _checks(outline: Outline, given: _Given) -> tuple[list[Check], _Opened | None]:
    """Make every check that one folder allows.

    It also returns the opened run, or None if the checks stopped before they needed the model.
    """
    stated = outline.certificate
    check_same_encoder(outline.prior.pretrained, given.model, given.data)

    # 1. The JSON files agree with themselves.
    of_figures = list(arithmetic_checks(outline))
    if stated.void:
        detail = "its own record says that its rows are not independent draws"
        of_figures.append(Check(INDEPENDENCE, None, detail))

    # 2. The arrays have their hashes, and give the stated KL.
    lacking = list(_lacking_parts(outline, given.backbone))
    if lacking:
        check_readable_files(outline, given.backbone)
        hashes = Check("Hashes", True, "every file that is there in full is as it was written")
        return [hashes, *of_figures, *lacking], None
    like = given.model if given.like is None and is_equinox(given.model) else given.like
    run = read_run(outline, like, given.backbone)
    checks = [Check("Hashes", True, "every file is as it was written"), *_kl(run), *of_figures]
    if _any_failed(checks):
        return checks, None

    # 3. The model gives the prior, and the data gives the stated error.
    model = given.model
    if model is None and stated.model is not None:
        try:
            model = rebuild(stated.model, stated.example.get("shape", ()), run.prior.mean)
        except InputError as error:
            return [*checks, Check("Model", False, str(error))], None
    if model is not None:
        check_tree_is_known(outline, like)
    opened = _Opened(run, model, *_examples(run, given))
    checks += _origin_of_prior(opened, built_in=given.model is None)
    checks += _on_the_data(opened, given)
    return checks, opened


def _checks_with_surrogate(
    outline: Outline, inner: Outline, given: _Given, unlabelled: Any, surrogate_model: Model | None
) -> list[Check]:
    """Verify the surrogate on its examples, and then the disagreements on the unlabelled inputs."""
    if surrogate_model is None and inner.certificate.model is None:
        surrogate_model = given.model
    like = given.like if has_leaves_of(inner, given.like) else None
    first, opened = _checks(inner, replace(given, model=surrogate_model, groups=None, like=like))

    stated = outline.certificate
    if opened is not None and opened.model is not None and not _any_failed(first):
        seen = None if opened.data is None else row_hashes(opened.data[0])
        kind = Disagreement(Surrogate(opened.run, opened.model, seen))
        outline = replace(outline, certificate=replace(stated, parts=stated.parts._replace(kind=kind)))
    if _is_on_disk(unlabelled):
        unlabelled = find_unlabelled(stated, unlabelled)
    inputs = None if unlabelled is None else as_certified(unlabelled, stated)
    second, _ = _checks(outline, replace(given, data=inputs, groups=None, backbone=None))
    return [*(check._replace(name=OF_SURROGATE + check.name) for check in first), *second]


# The JSON files


def all_assumptions(outline: Outline) -> tuple[str, ...]:
    """Those that follow from a run's parts and its prior, and any others that it states."""
    return _distinct([*_implied_assumptions(outline), *outline.certificate.assumptions])


def _implied_assumptions(outline: Outline) -> tuple[str, ...]:
    stated = outline.certificate
    holds_arrays = CLOSED_OVER in stated.assumptions
    return stated.parts.assumptions(outline.prior, holds_arrays, stated.independent, stated.distribution)


def arithmetic_checks(outline: Outline) -> Iterator[Check]:
    """Check that the stated figures agree with one another, and with the prior's description."""
    stated = outline.certificate
    prior = outline.prior
    cost = stated.parts.selection_cost(prior, outline.grid_index, stated.details)
    if isinstance(stated.parts.inequality, AbsentInequality):
        # It may have a cost of its own, but cannot lower the rest.
        cost = max(cost, stated.selection_cost)
    yield agreement("Selection cost", cost, stated.selection_cost)
    yield _trials(stated)
    yield _bound(stated)
    if prior.split is not None:
        yield _split(stated, prior.split)
    if prior.member is not None or stated.member is not None:
        yield _member(outline)

    layers = math.fsum(stated.kl_by_layer.values())
    if stated.kl_by_layer and not math.isclose(layers, stated.kl, rel_tol=1e-9, abs_tol=1e-9):
        yield Check("KL by layer", False, f"the layers add up to {layers:.6f} nats")
    if stated.holdout_errors is not None and prior.split is None:
        yield Check("Comparisons", False, "it states holdout errors, but the prior set no rows aside")
    if stated.candidates != prior.candidates:
        yield Check("Candidates", False, f"the prior has {prior.candidates}, not {stated.candidates}")
    try:
        stated.parts.kind.check_origin(prior)
    except InputError as error:
        yield Check("Prior", False, str(error))
    if len(stated.assumptions) < len(_implied_assumptions(outline)):
        yield Check("Assumptions", False, "some that the guarantee depends on are left out")


def _trials(stated: Certificate) -> Check:
    """The trials are whole passes over the examples, and give the stated rate."""
    count = stated.count
    agree = count.rate == stated.empirical_error
    agree &= all(stratum.trials % stratum.n == 0 for stratum in stated.strata if stratum.n)
    if stated.parts.risk.by_class:
        agree &= count.trials == sum(each.trials for each in count.classes)
        agree &= math.isclose(count.rate, balanced_rate(count.classes), abs_tol=1e-12)
    noun = "errors" if stated.parts.risk.zero_one else "lost"
    detail = f"{count.errors:,.10g} {noun} in {count.trials:,} trials, stated as {stated.empirical_error:.6f}"
    return Check("Trials", agree, detail)


def _bound(stated: Certificate) -> Check:
    try:
        bound = stated.implied_bound()
    except InputError as error:
        if not isinstance(stated.parts.inequality, AbsentInequality):
            return Check("Bound", False, str(error))
        if stated.bound < stated.empirical_error_bound and not stated.means:
            return Check("Bound", False, f"{stated.bound} is below the error on the examples")
        return Check("Bound", None, str(error))
    if bound != stated.bound:
        return Check("Bound", False, f"{bound}, but it states {stated.bound}")
    return Check("Bound", True, str(bound))


def _split(stated: Certificate, split: Split) -> Check:
    """Check n against a learnt prior's split. The learning is not repeated, so it stays an assumption."""
    risk = stated.parts.risk
    left = split.total - split.size
    # Only one class's error is trained as another risk. Its n counts just that class's examples.
    is_of_one_class = risk.trained != risk
    n_fits = stated.n == left or (stated.n < left and is_of_one_class)
    classes_fit = all(each["n"] <= left for each in stated.classes)
    # The split hashes labels that are no classes in a form of its own, so those need the data itself.
    data_fits = split.describe()["data"] == stated.hashes["data"] or not risk.classifies
    if not (stated.unit == split.unit and n_fits and classes_fit and data_fits):
        return Check("Split", False, "n or the data is not what the prior's split leaves")
    detail = (
        f"{split.size:,} of the {split.total:,} {split.parts} are the prior's, and the bound has the rest; "
        "the prior's learning is not repeated, so nothing here shows that it kept to them"
    )
    return Check("Split", True, detail)


def _member(outline: Outline) -> Check:
    """Count the declared search space again. Only its author's word says that it was declared first."""
    stated = outline.certificate
    member = outline.prior.member
    if member is None or (member.summary(), member.space.candidates) != (stated.member, stated.candidates):
        return Check("Candidates", False, "the member or the charge is not that of the declared search space")
    detail = f"{member.space.name!r} lists {member.space.size:,}, and {stated.candidates:,} are charged"
    return Check("Candidates", True, detail)


# The arrays


def _lacking_parts(outline: Outline, backbone: Backbone | None) -> Iterator[Check]:
    own = outline.certificate.distribution
    if own is not None and outline.distribution is None:
        detail = (
            f"{own!r} is its author's own, so KL and the error are not rechecked. Pass it as distribution=."
        )
        yield Check("Distribution", None, detail)
    if outline.omitted and backbone is None:
        yield Check("Backbone", None, WITHOUT_BACKBONE)
    absent = " or ".join(absent_files(outline))
    if absent:
        detail = f"the folder has no {absent}, so KL, the prior and the error are not rechecked"
        yield Check("Arrays", None, detail)


def _kl(run: Run) -> list[Check]:
    try:
        return _checks_from("check_kl", run.certificate.parts.kind.check_kl(run.certificate, run.subject))
    except InputError as error:
        return [Check("KL", False, str(error))]


def _checks_from(method: str, result: Any) -> list[Check]:
    """The checks that a kind's method returned or yielded. None may be lost, and silence is no pass."""
    checks = list(result) if isinstance(result, Iterable) and not isinstance(result, Check) else [result]
    if not checks or not all(isinstance(check, Check) for check in checks):
        raise InputError(f"The kind's {method} must return or yield at least one Check, and nothing else.")
    return [check._replace(passed=None if check.passed is None else bool(check.passed)) for check in checks]


# The model and the data


def _examples(run: Run, given: _Given) -> tuple[tuple[Features, Any] | None, Any]:
    """The examples and their groups, as they were given or as they are found on disk."""
    if not _is_on_disk(given.data):
        return checked_data(data_in_order(given.data, run.certificate.columns)), given.groups
    data, groups = find_examples(run, given.data)
    if given.groups is not None:
        groups = given.groups
    return None if data is None else checked_data(data), groups


def _origin_of_prior(opened: _Opened, *, built_in: bool) -> Iterator[Check]:
    """Check that a prior which claims to have seen no data follows from its seed."""
    run = opened.run
    if run.prior.split is not None or run.prior.origin == "zero":
        return
    if run.prior.origin == "module":
        x = None if opened.data is None else opened.data[0]
        yield check_initialisation(run, opened.model, x, built_in=built_in)
    # Whoever brings a model of their own knows where its prior came from, and is shown the assumption.
    elif built_in and run.certificate.parts.kind.labelled:
        yield Check("Prior", None, "it cannot be redrawn, so it may have seen the data")


def _on_the_data(opened: _Opened, given: _Given) -> list[Check]:
    """Check that the data is what was certified, and measure the predictor on it again."""
    run, model, data, groups = opened
    stated = run.certificate
    missing = _missing(opened)
    if missing is not None:
        return [Check("Error", None, f"not rechecked, as that needs {missing}")]
    assert model is not None
    assert data is not None
    params = run.subject.networks[0] if isinstance(run.subject, Networks) else run.subject.probe()
    network, examples = trace_checked(model, run.prior, params, data, stated.parts.risk)
    rows = len(examples.y)
    risk = stated.parts.risk.sized(network.shape)
    if risk.describe() != stated.risk:
        return [
            Check(
                "Model", False, f"its outputs have the shape {network.shape}, which the risk does not state"
            )
        ]
    inequality = KL if isinstance(stated.parts.inequality, AbsentInequality) else stated.parts.inequality
    whole = Sample(examples, np.arange(rows), risk, checked_groups(groups, rows), inequality)

    these = f"these {rows:,} examples" if groups is None else f"these {rows:,} examples and their groups"
    other_data = Check("Data", False, f"{these} are not those certified")
    is_exact = examples.fingerprint(whole.groups) == stated.hashes["data"]
    if not (is_exact or _may_be_rounded(run, whole)):
        return [other_data]
    sample = _bound_sample(run, whole, is_exact)
    if sample is None:
        return [other_data]
    checks = list(_measured_again(run, network, sample.with_reference(), given))
    if is_exact:
        return [Check("Data", True, f"{these} are those certified"), *checks]
    # Without a sketch, only the measurements tell other examples from rounded ones.
    if stated.sketch is None and _any_failed(checks):
        return [other_data]
    return [Check("Data", None, _ROUNDED_FEATURES), *checks]


def _missing(opened: _Opened) -> str | None:
    """What the caller has still to give, if the error cannot be measured again."""
    stated = opened.run.certificate
    kind, _, risk, unit = stated.parts
    if opened.model is None:
        return "the model"
    if opened.data is None:
        return "the data" if kind.labelled else "the inputs (in Python, unlabelled=)"
    if unit == "group" and opened.groups is None:
        return "the groups"
    # A user's risk equals the stored one only while it lacks its function.
    if risk.own and risk == stated.bounded:
        return "the risk's function, as risk=" if risk.alone == risk else "the risk's reference, as risk="
    return None


def _may_be_rounded(run: Run, sample: Sample) -> bool:
    """Whether these may be a pretrained encoder's certified features, as another processor rounds them."""
    if run.prior.pretrained is None:
        return False
    ours = sketch_of(sample.examples, sample.groups)
    stated = run.certificate.sketch
    return ours is not None and (stated is None or sketches_agree(stated, ours))


def _bound_sample(run: Run, whole: Sample, is_exact: bool) -> Sample | None:
    """The sample of the rows that the prior never saw, unless they do not fit the certificate."""
    prior = run.prior
    if prior.split is not None and not is_exact:
        prior = replace(prior, split=prior.split.carried_to(whole.examples, whole.groups))
    try:
        sample = whole._replace(rows=prior.bound_rows(whole.examples, whole.groups))
    except InputError:
        return None
    stated = run.certificate
    return sample if (unit_of(sample.groups), sample.n) == (stated.unit, stated.n) else None


def _measured_again(run: Run, network: Network, sample: Sample, given: _Given) -> Iterator[Check]:
    stated = run.certificate
    kind = stated.parts.kind
    if network.holds_arrays and CLOSED_OVER not in stated.assumptions:
        yield Check("Assumptions", False, "the model holds arrays outside KL, of which it says nothing")
    if not (stated.independent or stated.void):
        for sign in signs_of_dependence(sample.examples, sample.groups, sample.risk):
            yield Check(INDEPENDENCE, None, sign.seen)
    example = example_of(sample.examples.x)
    if describe_example(example) != stated.example:
        yield Check("Example", False, f"it is {in_words(example)}, which is not what it states")
    evaluation = Evaluation(
        network=network,
        sample=sample,
        setting=stated.setting,
        prior=run.prior,
        posterior=posterior_of(run.subject),
        key=given.key,
        # Each host has fresh draws of its own, so it verifies alone.
        devices=jax.local_devices(),
        progress=given.progress,
    )
    if kind.labelled:
        yield from _classes_and_baselines(stated, evaluation)
    yield from _checks_from("check_error", kind.check_error(stated, run.subject, evaluation))


def _classes_and_baselines(stated: Certificate, on: Evaluation) -> Iterator[Check]:
    """Recount the classes, and what guessing and a learnt prior's own network lose."""
    risk = stated.parts.risk
    sizes = on.sample.class_sizes(on.network.outputs).tolist() if risk.classifies else []
    classes = [(label, n) for label, n in enumerate(sizes) if n or risk.by_class]
    stated_classes = [(each.label, each.n) for each in stated.count.classes]
    # A bound on the plain error does not need its classes, so they may be left out.
    is_left_out = risk == ERROR and not stated.classes
    if classes != stated_classes and not is_left_out:
        detail = "the examples have other classes, or other numbers of them, than it states"
        yield Check("Classes", False, detail)

    ours = baselines_on(on)
    totals = [
        ("guessing_errors", ours.guessing_errors, stated.guessing_errors),
        ("holdout_errors", ours.holdout_errors, stated.holdout_errors),
    ]
    for each in stated.classes:
        name = f"holdout_errors of class {each['label']}"
        totals.append((name, ours.holdout_by_class.get(each["label"]), each["holdout_errors"]))
    if stated.reference_loss is not None:
        measured = stated.n * (ours.reference_loss or 0)
        totals.append(("the reference's total loss", measured, stated.n * stated.reference_loss))
    for name, total, stated_total in totals:
        if stated_total is not None and abs((total or 0) - stated_total) > tolerance(stated, stated.n):
            yield Check("Comparisons", False, f"{name} is {total}, but it states {stated_total}")


def _is_on_disk(data: object) -> bool:
    """Whether the data has still to be found: at this path, or without one among the package's own."""
    return data is None or isinstance(data, str | os.PathLike)


def _any_failed(checks: Iterable[Check]) -> bool:
    return any(check.passed is False for check in checks)


def _distinct(sentences: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sentences))
