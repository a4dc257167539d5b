"""The records and an ablation as tables. Only numbers and plain text come from the runs' files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import nonvacuous as nv
from experiments import holdouts, shared
from experiments.records.settings import Record
from nonvacuous.bounds.rounding import rounded_up


class Published(NamedTuple):
    """A published bound, and how its setting differs from ours. docs/records.md has the sources."""

    bound: str = ""
    setting: str = ""


_LOTFI = "Lotfi et al. (2022): one deterministic, compressed network, at δ = 0.05"
_PUBLISHED = {
    "binary-mnist": Published("0.120†", "Wu et al. (2020): T-600, and an isotropic prior"),
    "mnist": Published("0.116", _LOTFI),
    "fashion": Published("0.328", _LOTFI),
    "cifar10": Published("0.582", _LOTFI),
    "cifar10-pretrained": Published(
        "0.351; 0.086", f"{_LOTFI}, pretrained; Akinwande et al. (2024): prompts for CLIP"
    ),
    "mnist-learnt-mlp": Published("0.0279†", "Pérez-Ortiz et al. (2021): another MLP, learnt on half"),
    "mnist-learnt-cnn": Published("0.0155†", "Pérez-Ortiz et al. (2021): another CNN, learnt on half"),
}
_FIGURES = ["Error", "By whole draws", "Test error", "KL", "Selection cost"]
_CIFAR_TEST_IMAGES = 10_000


class Result(NamedTuple):
    """A finished run. `rivals` has the certificates beside it, by their folders' names."""

    record: Record
    certificate: nv.Certificate
    test_error: str
    whole_draws: str
    cost: str
    rivals: Mapping[str, nv.Certificate]
    holdout_cell: str

    @property
    def figures(self) -> list[str]:
        """Those of `_FIGURES`. The nats of a disagreement are its surrogate's."""
        stated = self.certificate.surrogate or vars(self.certificate)
        return [
            f"{self.certificate.empirical_error:.4f}",
            self.whole_draws,
            self.test_error,
            f"{rounded_up(stated['kl'], 0):,}",
            f"{rounded_up(stated['selection_cost'], 0)}",
        ]

    @property
    def kl_by_layer(self) -> str:
        return " + ".join(f"{nats:,.0f}" for _, nats in sorted(self.certificate.kl_by_layer.items()))


def read_results(out: Path, records: Sequence[Record]) -> tuple[list[Result], bool]:
    """The finished runs, and whether all could be read. One that is damaged is named, and left out."""
    results = []
    all_read = True
    for record in records:
        try:
            if (out / record.name / "certificate.json").exists():
                results.append(_read_result(out / record.name, record))
        except nv.NonvacuousError as error:
            shared.report_error(error)
            all_read = False
    return results, all_read


def _read_result(folder: Path, record: Record) -> Result:
    certificate, _, notes = nv.load_summary(folder)
    seed = notes.get("seed", 0)
    # The tables describe a run by its record, so this refuses one that was made with other settings.
    nv.is_finished(folder, record.settings(seed))
    rivals = {
        rival: nv.load_summary(folder / rival)
        for rival in record.rival_names
        if nv.is_finished(folder / rival, record.rival_settings(rival, seed))
    }

    with shared.reading(folder / "certificate.json"):
        whole_draws = "{error:.4f} ± {standard_error:.4f}".format(**notes["whole_draws"])
        test_error = f"{notes['test_error' if record.is_surrogate else 'snn_test_error']:.4f}"
        if record.task.startswith("cifar10") and notes["test_examples"] < _CIFAR_TEST_IMAGES:
            test_error += f" (first {notes['test_examples']:,} images)"
        holdout = _shown(notes.get("holdout_bound"))
        if "holdout" in rivals:
            summary = rivals["holdout"]
            holdout = f"{_shown(summary.certificate.bound)} ({summary.notes['share']:.0%})"
    beside = {rival: summary.certificate for rival, summary in rivals.items()}
    return Result(record, certificate, test_error, whole_draws, shared.cost_of(folder), beside, holdout)


def page(results: Sequence[Result], ablation: Sequence[Result]) -> list[str]:
    bounds = []
    figures = []
    settings = []
    costs = []
    for result in results:
        name = result.record.name
        published = _PUBLISHED.get(name, Published())
        draw = result.rivals.get("single-draw")
        ours = (_shown(result.certificate.bound), _shown(draw.bound if draw else None), result.holdout_cell)
        bounds.append([name, f"{result.certificate.n:,}", *ours, published.bound])
        figures.append([name, *result.figures])
        settings.append([name, result.record.label, published.setting])
        costs.append([name, result.kl_by_layer, result.cost])
    return [
        "# Records",
        "Written by `experiments/records/run.py`; [the manual](../../docs/records.md) has the method. Each "
        "of our bounds holds alone with probability at least 96.5%. A record is of the stochastic network, "
        "but for trained-t600. † marks a published figure that we could not confirm in its source.",
        shared.markdown(["Task", "n", "Bound", "Single draw", "Holdout", "Published bound"], bounds),
        f"A holdout is of the same model, trained in the ordinary way. {holdouts.METHOD} "
        "That share is in brackets. "
        "Beside a learnt prior it is at least the half that the model was tuned on. For trained-t600, the "
        "holdout is of the same network, with the labels of its n inputs.",
        *_own_networks(results),
        "## What the bounds are made of",
        "The error on the n examples is measured twice: by the certificate's trials, and by whole weight "
        "draws that Flax runs (± one standard error). For trained-t600 it is the disagreement, and the nats "
        "are the surrogate's.",
        shared.markdown(["Task", *_FIGURES], figures),
        *_charges_section(results),
        "## The settings",
        shared.markdown(["Task", "Our model and prior", "The published figure's"], settings, text_columns=3),
        "## Where the nats and the time go",
        "A time leaves out the single draw, the holdout, and features that were already computed.",
        shared.markdown(["Task", "KL by layer", "The run"], costs, text_columns=3),
        *ablation_section("on the paper's task", ablation),
    ]


def _own_networks(results: Sequence[Result]) -> list[str]:
    bounds = ", and ".join(
        f"{_shown(result.certificate.holdout_bound)} for {result.record.name}"
        for result in results
        if result.certificate.holdout_bound is not None
    )
    if not bounds:
        return []
    return [f"On the record's own split, a learnt prior's network has the holdout bound {bounds}."]


def _charges_section(results: Sequence[Result]) -> list[str]:
    rows = []
    for result in results:
        member = result.record.candidates
        if isinstance(member, nv.Member):
            holdout = result.rivals.get("holdout")
            bits = (math.log2(member.space.size), math.log2(result.certificate.candidates))
            bounds = (_bound_at(result.certificate, 2**256), _bound_at(holdout, 1) if holdout else None)
            rows.append(
                [result.record.name, member.space.name, *(f"{n:.1f}" for n in bits), *map(_shown, bounds)]
            )
    if not rows:
        return []
    header = ["Task", "Search space", "Its bits", "Bits charged", "Bound at 256 bits", "Holdout at 0 bits"]
    return [
        "## If more were charged, or less",
        "The single draw and the holdout pay for the same search space as the record. The last column is "
        "what a holdout would give someone who had not tuned the model on these examples. It is no "
        "certificate.",
        shared.markdown(header, rows, text_columns=2),
    ]


def _bound_at(certificate: nv.Certificate, candidates: int) -> float:
    """What the bound would be if it were charged for so many candidates."""
    cost = certificate.selection_cost + math.log(candidates) - math.log(certificate.candidates)
    return replace(certificate, candidates=candidates, selection_cost=max(cost, 0)).implied_bound()


def ablation_section(subject: str, results: Sequence[Result]) -> list[str]:
    if not results:
        return []
    rows = [
        [result.record.label, _shown(result.certificate.bound), *result.figures, result.kl_by_layer]
        for result in results
    ]
    return [
        f"## Ablation {subject}",
        "A row that starts with + adds one thing to the row above. Every prior is data-free.",
        shared.markdown(["", "Bound", *_FIGURES, "KL by layer"], rows),
    ]


def _shown(bound: float | None) -> str:
    return "" if bound is None else f"{rounded_up(bound, 4)}"
