"""The records and an ablation as tables. Only numbers and plain text come from the runs' files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness import cost_of, markdown, reading, report_error
from record_rows import RIVALS
from rows import Row

import nonvacuous as nv
from nonvacuous.bounds.rounding import rounded_up

_LOTFI = "Lotfi et al. (2022): one deterministic, compressed network, at δ = 0.05"
# Published bounds, and how each one's setting differs from ours. docs/records.md has their sources.
_PUBLISHED = {
    "binary-mnist": ("0.120†", "Wu et al. (2020): T-600, and an isotropic prior"),
    "mnist": ("0.116", _LOTFI),
    "fashion": ("0.328", _LOTFI),
    "cifar10": ("0.582", _LOTFI),
    "cifar10-pretrained": (
        "0.351; 0.086",
        f"{_LOTFI}, pretrained; Akinwande et al. (2024): prompts for CLIP",
    ),
    "mnist-learnt-mlp": ("0.0279†", "Pérez-Ortiz et al. (2021): another MLP, learnt on half"),
    "mnist-learnt-cnn": ("0.0155†", "Pérez-Ortiz et al. (2021): another CNN, learnt on half"),
}
_FIGURES = ["Error", "By whole draws", "Test error", "KL", "Selection cost"]
_WHOLE_TEST_SET = 10_000


class Result(NamedTuple):
    """A finished run. `rivals` has the certificates beside it, by their folders' names."""

    row: Row
    certificate: nv.Certificate
    test_error: str
    whole_draws: str
    cost: str
    rivals: Mapping[str, nv.Certificate]
    holdout_bound: float | None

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


def read_results(out: Path, rows: Sequence[Row]) -> tuple[list[Result], bool]:
    """The finished runs, and whether all could be read. One that is damaged is named, and left out."""
    results, whole = [], True
    for row in rows:
        try:
            if (out / row.name / "certificate.json").exists():
                results.append(_result(out / row.name, row))
        except nv.NonvacuousError as error:
            report_error(error)
            whole = False
    return results, whole


def _result(folder: Path, row: Row) -> Result:
    certificate, _, notes = nv.load_summary(folder)
    # The tables describe a run by its row, so it must have been made with the row's settings.
    nv.is_finished(folder, row.notes(seed := notes.get("seed", 0)), overwrite=False)
    rivals = {
        name: nv.load_summary(folder / name).certificate
        for name in (RIVALS if row.rivals else ())
        if (folder / name / "certificate.json").exists()
        and nv.is_finished(folder / name, row.rival_notes(name, seed), overwrite=False)
    }
    with reading(folder / "certificate.json"):
        drawn = "{error:.4f} ± {standard_error:.4f}".format(**notes["whole_draws"])
        tested = f"{notes['test_error' if certificate.surrogate else 'snn_test_error']:.4f}"
        if row.task.startswith("cifar10") and notes["test_examples"] < _WHOLE_TEST_SET:
            tested += f" (first {notes['test_examples']:,} images)"
        holdout = rivals["holdout"].bound if "holdout" in rivals else notes.get("holdout_bound")
        return Result(
            row, certificate, tested, drawn, cost_of(folder), rivals, holdout or certificate.holdout_bound
        )


def as_markdown(records: Sequence[Result], ablation: Sequence[Result]) -> str:
    bounds, figures, settings, costs = [], [], [], []
    for each in records:
        name, stated, draw = each.row.name, each.certificate, each.rivals.get("single-draw")
        published, setting = _PUBLISHED.get(name, ("", ""))
        ours = (stated.bound, None if draw is None else draw.bound, each.holdout_bound)
        bounds.append([name, f"{stated.n:,}", *map(_shown, ours), published])
        figures.append([name, *each.figures])
        settings.append([name, each.row.label, setting])
        costs.append([name, _layers(stated), each.cost])
    parts = [
        "# Records",
        "Written by `experiments/records.py`; [the manual](../../docs/records.md) has the method. Each of "
        "our bounds holds alone with probability at least 96.5%. A record is of the stochastic network, but "
        "for trained-t600. † marks a published figure that we could not confirm in its source.",
        markdown([["Task", "n", "Bound", "Single draw", "Holdout", "Published bound"], *bounds]),
        "A holdout is of the same model: trained on a random half and tested on the other; or the learnt "
        "prior's own network; or, for trained-t600, with the labels of its n inputs.",
        "## What the bounds are made of",
        "The error on the n examples is measured twice: by the certificate's trials, and by whole weight "
        "draws that Flax runs (± one standard error). For trained-t600 it is the disagreement, and the nats "
        "are the surrogate's.",
        markdown([["Task", *_FIGURES], *figures]),
        *_charges(records),
        "## The settings",
        markdown([["Task", "Our model and prior", "The published figure's"], *settings], text=3),
        "## Where the nats and the time go",
        "A time leaves out the single draw, the holdout, and features that were already computed.",
        markdown([["Task", "KL by layer", "The run"], *costs], text=3),
        *ablation_section("on the paper's task", ablation),
    ]
    return "\n\n".join(parts) + "\n"


def _charges(records: Sequence[Result]) -> list[str]:
    def charged_as(stated: nv.Certificate | None, candidates: int) -> float | None:
        if stated is None:
            return None
        cost = stated.selection_cost + math.log(candidates) - math.log(stated.candidates)
        return replace(stated, candidates=candidates, selection_cost=max(cost, 0)).implied_bound()

    rows = [
        [
            each.row.name,
            each.row.candidates.space.name,
            f"{math.log2(each.row.candidates.space.size):.1f}",
            f"{math.log2(each.certificate.candidates):.1f}",
            _shown(charged_as(each.certificate, 2**256)),
            _shown(charged_as(each.rivals.get("holdout"), 1)),
        ]
        for each in records
        if isinstance(each.row.candidates, nv.Member)
    ]
    header = ["Task", "Family", "Its bits", "Bits charged", "Bound at 256 bits", "Holdout at 0 bits"]
    return [
        "## If more were charged, or less",
        "The single draw and the holdout pay for the same family as the record. The last column is what a "
        "holdout would give someone who had not tuned the model on these examples. It is no certificate.",
        markdown([header, *rows], text=2),
    ] * bool(rows)


def ablation_section(subject: str, results: Sequence[Result]) -> list[str]:
    rows = [
        [each.row.label, _shown(each.certificate.bound), *each.figures, _layers(each.certificate)]
        for each in results
    ]
    return [
        f"## Ablation {subject}",
        "A row that starts with + adds one thing to the row above. Every prior is data-free.",
        markdown([["", "Bound", *_FIGURES, "KL by layer"], *rows]),
    ] * bool(results)


def _shown(bound: float | None) -> str:
    return "" if bound is None else f"{rounded_up(bound, 4)}"


def _layers(certificate: nv.Certificate) -> str:
    return " + ".join(f"{nats:,.0f}" for _, nats in sorted(certificate.kl_by_layer.items()))
