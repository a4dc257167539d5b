"""Checking a stored certificate against the arrays beside it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from nonvacuous.checks.independence import signs_of_dependence
from nonvacuous.checks.rechecks import Check, agreement, sketch_of, tolerance
from nonvacuous.core.errors import InputError
from nonvacuous.core.hashing import sketches_agree
from nonvacuous.core.trees import Params
from nonvacuous.families.search_space import Member
from nonvacuous.inputs.adapters import Model, module_of
from nonvacuous.inputs.description import describe_example, in_words
from nonvacuous.inputs.examples import Data, checked_data
from nonvacuous.inputs.features import example_of
from nonvacuous.inputs.frames import data_in_order
from nonvacuous.inputs.groups import Groups, checked_groups, unit_of
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.models.registry import rebuild
from nonvacuous.progress import Progress
from nonvacuous.proof.certificate import Certificate
from nonvacuous.proof.certify import guessing_and_holdout
from nonvacuous.proof.counts import Sample, balanced_rate
from nonvacuous.proof.kind import Evaluation, Networks, Subject, posterior_of
from nonvacuous.proof.network import Network, trace_checked
from nonvacuous.proof.prior import GridIndex, Prior
from nonvacuous.proof.split import Split
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.runs.backbone import WITHOUT_BACKBONE
from nonvacuous.runs.folder import (
    AbsentInequality,
    Outline,
    Run,
    absent_files,
    check_each_file,
    check_structured,
    read_run,
)
from nonvacuous.runs.initialisation import check_initialisation
from nonvacuous.wording.assumptions import CLOSED_OVER, listed
from nonvacuous.wording.summary import cautions

OF_SURROGATE = "Surrogate's "
INDEPENDENCE = "Independence"
_ROUNDED = (
    "these features have another hash than those certified, as when another processor or version of JAX "
    "rounds them; for a full verdict, take them from the cache that was certified"
)

DataFinder = functools.partial[tuple[Data | None, Groups]]
"""Given a run, it finds the examples that the run was certified on, and their groups, if it can."""


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify`. It is truthy only if every check ran and passed.

    Attributes:
        checks: Each has a `name`, a `detail`, and `passed`, which is None if it could not run.
        certificate: What the folder states, unless it could not be read.
        assumptions: Those that follow from the kind and the prior, and any others that the folder states.
        supplied: Which of the model, kind, inequality and own risk the caller gave. No hash covers those.
        warnings: The certificate's.
    """

    checks: tuple[Check, ...]
    certificate: Certificate | None
    assumptions: tuple[str, ...] = ()
    supplied: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def status(self) -> Literal["verified", "partial", "failed"]:
        """One of "verified", "failed", and "partial" if none failed but a check could not run."""
        outcomes = {check.passed for check in self.checks}
        return "failed" if False in outcomes else "partial" if None in outcomes else "verified"

    def __bool__(self) -> bool:
        return self.status == "verified"

    def __str__(self) -> str:
        # A void bound's arithmetic may be right, but its number must not be read as a guarantee.
        shown = [
            check for check in self.checks if not (self._is_void and check.passed and "Bound" in check.name)
        ]
        return "\n".join([*map(str, shown), *cautions(self.warnings), self._verdict()])

    __repr__ = __str__

    @property
    def _is_void(self) -> bool:
        return any(check.name.endswith(INDEPENDENCE) and not check.passed for check in self.checks)

    def _verdict(self) -> str:
        if self.status == "partial" and self._is_void:
            return "Verified only in part: the data speaks against an assumption, so there is no guarantee."
        if self.status == "partial":
            return "Verified only in part."
        if self.certificate is not None and self:
            learnt = any(check.name.removeprefix(OF_SURROGATE) == "Split" for check in self.checks)
            conditions = ["the prior learnt from its own rows alone"] * learnt
            conditions += ["neither network saw the unlabelled inputs"] * bool(self.certificate.surrogate)
            verdict = f"Verified, if {' and '.join(conditions)}." if conditions else "Verified."
            return f"{verdict} {self.certificate.guarantee}\n{listed(self.assumptions)}"
        failed = {check.name.removeprefix(OF_SURROGATE) for check in self.checks if check.passed is False}
        if failed == {"Hashes"}:
            cause = "The folder is damaged, so its certificate could not be checked."
        elif failed == {"Data"}:
            cause = "The certificate is not about these examples."
        else:
            cause = "The files are intact, but what the certificate states was found false."
            if self.supplied:
                cause += f" Or the {' or '.join(self.supplied)} that was passed is not the one certified."
        return f"{cause} Verification failed."

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def verify_run(
    path: Path,
    outline: Outline,
    model: Model | None,
    data: Data | DataFinder,
    groups: Any,
    like: Params,
    backbone: Params,
    key: jax.Array,
    progress: Progress,
) -> Verification:
    """Make every check that the folder, the model and the data allow. See `nonvacuous.verify`."""
    stated, prior = outline.summary.certificate, outline.prior
    check_same_encoder(prior.pretrained, model, data)
    implied = stated.parts.assumptions(prior, CLOSED_OVER in stated.assumptions, stated.independent)
    figures = [*arithmetic_checks(stated, prior, outline.grid_index, implied)]
    assumptions = tuple(dict.fromkeys([*implied, *stated.assumptions]))
    if stated.void:
        figures.append(
            Check(INDEPENDENCE, None, "its own record says that its rows are not independent draws")
        )
    split = [] if prior.split is None else [_split(stated, prior.split)]
    if lacking := list(_lacking(path, outline, backbone)):
        check_each_file(path, outline, backbone)
        hashes = Check("Hashes", True, "every file that is there in full is as it was written")
        return Verification((hashes, *figures, *split, *lacking), stated, assumptions, (), stated.warnings)
    run = read_run(path, outline, like, backbone)
    checks = [Check("Hashes", True, "every file is as it was written"), *_kl(run), *figures]
    if any(check.passed is False for check in checks):
        return Verification(tuple(checks), stated, assumptions)
    checks += split
    # Whoever brings a model of their own knows where its prior came from, and is shown the assumption.
    drawn_again = prior.origin in ("module", "zero")
    if (rebuilt := model is None) and not split and not drawn_again and stated.parts.kind.labelled:
        checks.append(Check("Prior", None, "it cannot be redrawn, so it may have seen the data"))
    try:
        if model is None and stated.model is not None:
            model = rebuild(stated.model, stated.example.get("shape", ()), run.prior.mean)
    except InputError as error:
        return Verification((*checks, Check("Model", False, str(error))), None)
    if model is not None:
        check_structured(path, outline, like)
    redrawn = None
    if not isinstance(data, functools.partial):
        data = checked_data(data_in_order(data, stated.columns))
    if prior.origin == "module" and not split:
        check, redrawn = check_initialisation(run, model and module_of(model), data, built_in=rebuilt)
        checks.append(check)
    if all(check.passed for check in split):
        examples, theirs = data(run) if isinstance(data, functools.partial) else (data, None)
        checks += _error(run, redrawn, model, examples, theirs if groups is None else groups, key, progress)
    return Verification(tuple(checks), stated, assumptions, (), stated.warnings)


def _lacking(path: Path, outline: Outline, backbone: Params | None) -> Iterator[Check]:
    if outline.omitted and backbone is None:
        yield Check("Backbone", None, WITHOUT_BACKBONE)
    if absent := absent_files(path, outline):
        detail = f"the folder has no {' or '.join(absent)}, so KL, the prior and the error are not rechecked"
        yield Check("Arrays", None, detail)


def _kl(run: Run) -> Iterator[Check]:
    try:
        yield from _checks_from("check_kl", run.certificate.parts.kind.check_kl(run.certificate, run.subject))
    except InputError as error:
        yield Check("KL", False, str(error))


def _checks_from(method: str, given: Any) -> list[Check]:
    """The checks that a kind's method returned or yielded. None may be lost, and silence is no pass."""
    checks = list(given) if isinstance(given, Iterable) and not isinstance(given, Check) else [given]
    if not checks or not all(isinstance(check, Check) for check in checks):
        raise InputError(f"The kind's {method} must return or yield at least one Check, and nothing else.")
    return [check._replace(passed=None if check.passed is None else bool(check.passed)) for check in checks]


def arithmetic_checks(
    stated: Certificate, prior: Prior, grid_index: GridIndex | None, assumptions: Sequence[str]
) -> Iterator[Check]:
    """Check that the stated figures agree with one another, and with the prior's description."""
    cost, count = stated.parts.selection_cost(prior, grid_index, stated.details), stated.count
    # An inequality that is absent may have a cost of its own, but cannot lower the rest.
    absent = isinstance(stated.parts.inequality, AbsentInequality)
    yield agreement(
        "Selection cost", max(cost, stated.selection_cost) if absent else cost, stated.selection_cost
    )
    lost = f"{count.errors:,.10g} {'errors' if stated.parts.risk.zero_one else 'lost'}"
    whole = all(each.trials % each.n == 0 for each in stated.strata if each.n)
    if stated.parts.risk.by_class:
        whole &= count.trials == sum(each.trials for each in count.classes)
        whole &= math.isclose(count.rate, balanced_rate(count.classes), abs_tol=1e-12)
    detail = f"{lost} in {count.trials:,} trials, stated as {stated.empirical_error:.6f}"
    yield Check("Trials", whole and count.rate == stated.empirical_error, detail)
    try:
        same = (bound := stated.implied_bound()) == stated.bound
        yield Check("Bound", same, f"{bound}" + ("" if same else f", but it states {stated.bound}"))
    except InputError as error:
        if absent and stated.bound < stated.empirical_error_bound:
            yield Check("Bound", False, f"{stated.bound} is below the error on the examples")
        yield Check("Bound", None if absent else False, str(error))
    layers = math.fsum(stated.kl_by_layer.values())
    if stated.kl_by_layer and not math.isclose(layers, stated.kl, rel_tol=1e-9, abs_tol=1e-9):
        yield Check("KL by layer", False, f"the layers add up to {layers:.6f} nats")
    if stated.holdout_errors is not None and prior.split is None:
        yield Check("Comparisons", False, "it states holdout errors, but the prior set no rows aside")
    if stated.candidates != prior.candidates:
        yield Check("Candidates", False, f"the prior has {prior.candidates}, not {stated.candidates}")
    if prior.member is not None or stated.member is not None:
        yield _member(stated, prior.member)
    if stated.parts.kind.zero_prior != (prior.origin == "zero" and prior.split is None):
        yield Check("Prior", False, "a prior at 0 belongs to the margin bound, and no other does")
    if len(stated.assumptions) < len(assumptions):
        yield Check("Assumptions", False, "some that the guarantee depends on are left out")


def _member(stated: Certificate, member: Member | None) -> Check:
    """Count the declared search space again. Only its author's word says that it was declared first."""
    if member is None or (member.summary(), member.space.candidates) != (stated.member, stated.candidates):
        return Check("Candidates", False, "the member or the charge is not that of the declared search space")
    detail = f"{member.space.name!r} lists {member.space.size:,}, and {stated.candidates:,} are charged"
    return Check("Candidates", True, detail)


def _split(stated: Certificate, split: Split) -> Check:
    """Check n against a learnt prior's split. The learning is not repeated, so it stays an assumption."""
    risk, left = stated.parts.risk, split.total - split.size
    fits = stated.unit == split.unit and (stated.n == left or (stated.n < left and risk.trained != risk))
    fits &= all(each["n"] <= left for each in stated.classes)
    # The split hashes labels that are no classes in a form of its own, so they need the data itself.
    fits &= split.describe()["data"] == stated.hashes["data"] or not risk.classifies
    detail = (
        f"{split.size:,} of the {split.total:,} {split.parts} are the prior's, and the bound has the rest; "
        "the prior's learning is not repeated, so nothing here shows that it kept to them"
    )
    return Check("Split", fits, detail if fits else "n or the data is not what the prior's split leaves")


def _error(
    run: Run,
    redrawn: Subject | None,
    model: Model | None,
    data: Data | None,
    groups: Any,
    key: jax.Array,
    progress: Progress,
) -> Iterator[Check]:
    """Check that the data is what was certified and seems independent, and measure it again."""
    stated, subject, (kind, _, risk, unit) = run.certificate, run.subject, run.certificate.parts
    absent = {
        "model": model is None,
        "data" if kind.labelled else "inputs (in Python, unlabelled=)": data is None,
    }
    absent["groups"] = unit == "group" and groups is None
    absent["risk's function, as risk="] = risk.own and risk == stated.bounded
    if model is None or any(absent.values()):
        yield Check("Error", None, f"not rechecked, as that needs the {next(filter(absent.get, absent))}")
        return
    params = subject.networks[0] if isinstance(subject, Networks) else subject.probe()
    network, examples = trace_checked(model, run.prior, params, data, risk)
    if network.holds_arrays and CLOSED_OVER not in stated.assumptions:
        yield Check("Assumptions", False, "the model holds arrays outside KL, of which it says nothing")
    sample = Sample(examples, np.arange(len(examples.y)), risk, checked_groups(groups, len(examples.y)))
    is_exact = examples.fingerprint(sample.groups) == stated.hashes["data"]
    these = f"these {len(examples.y):,} examples{' and their groups' * (groups is not None)}"
    other_data = Check("Data", False, f"{these} are not those certified")
    certified = _with_bound_rows(run, sample, is_exact)
    if certified is None:
        yield other_data
        return
    checks = list(_measured_again(run, redrawn, network, certified, key, progress))
    if is_exact:
        yield Check("Data", True, f"{these} are those certified")
    elif stated.sketch is None and any(check.passed is False for check in checks):
        # Without a sketch, only the measurements tell other examples from rounded ones.
        yield other_data
        return
    else:
        yield Check("Data", None, _ROUNDED)
    yield from checks


def _with_bound_rows(run: Run, sample: Sample, is_exact: bool) -> Sample | None:
    """The sample of the bound's rows, unless these examples are seen not to be those certified."""
    stated = run.certificate
    prior = run.prior
    if not is_exact and not _may_be_rounded(stated, prior, sample):
        return None
    if not is_exact and prior.split is not None:
        prior = replace(prior, split=prior.split.carried_to(sample.examples, sample.groups))
    try:
        sample = sample._replace(rows=prior.bound_rows(sample.examples, sample.groups))
    except InputError:
        return None
    return sample if (unit_of(sample.groups), sample.n) == (stated.unit, stated.n) else None


def _may_be_rounded(stated: Certificate, prior: Prior, sample: Sample) -> bool:
    """Whether these may be the certified features of a pretrained encoder, as another processor gives."""
    if prior.pretrained is None or (sketch := sketch_of(sample.examples, sample.groups)) is None:
        return False
    return stated.sketch is None or sketches_agree(stated.sketch, sketch)


def _measured_again(
    run: Run, redrawn: Subject | None, network: Network, sample: Sample, key: jax.Array, progress: Progress
) -> Iterator[Check]:
    stated = run.certificate
    subject = run.subject
    kind, _, risk, _ = stated.parts
    examples = sample.examples
    if not (stated.independent or stated.void):
        yield from (
            Check(INDEPENDENCE, None, sign.seen)
            for sign in signs_of_dependence(examples, sample.groups, risk)
        )
    if describe_example(example := example_of(examples.x)) != stated.example:
        yield Check("Example", False, f"it is {in_words(example)}, which is not what it states")
    # Each host has fresh draws of its own, so it verifies alone.
    on = Evaluation(network, sample, stated.setting, run.prior, posterior_of(subject))
    on = on._replace(key=key, devices=jax.local_devices(), progress=progress)
    yield from _comparisons(stated, on) if kind.labelled else ()
    yield from _checks_from("check_error", kind.check_error(stated, subject, on))
    # An honest run's rounding may have tipped some examples, so more errors here prove nothing false.
    if isinstance(redrawn, Networks):
        errors = sum(on.measured(params).errors for params in redrawn.networks)
        passed = errors <= stated.errors + tolerance(stated, stated.trials)
        yield Check("Error from the redrawn prior", passed or None, f"{errors:,.10g} errors")
    elif redrawn is not None:
        for check in _checks_from("check_error", kind.check_error(stated, redrawn, on)):
            yield Check("Error from the redrawn prior", check.passed or None, check.detail)


def _comparisons(stated: Certificate, on: Evaluation) -> Iterator[Check]:
    """Recount the classes, and what guessing and a learnt prior's own network lose."""
    risk, ours = stated.parts.risk, guessing_and_holdout(on, stated.count)
    sizes = on.sample.class_sizes(on.network.outputs).tolist() if risk.classifies else []
    classes = [(label, n) for label, n in enumerate(sizes) if n or risk.by_class]
    # A bound on the plain error does not need its classes, so they may be left out.
    if classes != [each[:2] for each in stated.count.classes] and (stated.classes or risk != ERROR):
        yield Check(
            "Classes", False, "the examples have other classes, or other numbers of them, than it states"
        )
    pairs = [
        (name, getattr(ours, name), getattr(stated, name)) for name in ("guessing_errors", "holdout_errors")
    ]
    for each, theirs in zip(ours.classes, stated.classes, strict=True):
        pairs.append(
            (f"holdout_errors of class {each['label']}", each["holdout_errors"], theirs["holdout_errors"])
        )
    for name, total, theirs in pairs:
        if theirs is not None and abs((total or 0) - theirs) > tolerance(stated, stated.n):
            yield Check("Comparisons", False, f"{name} is {total}, but it states {theirs}")
