"""Put every bound side by side: one network, the paper's task, with true and with random labels.

    python -m experiments.compare_bounds.run

Finished certificates are kept, so the same command goes on after an interruption.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import nonvacuous as nv
from experiments import holdouts, shared
from experiments.compare_bounds.bounds import BOUNDS, MODEL, Bound, Task
from experiments.shared import Outcome
from nonvacuous.bounds.capacity import vc_dimension
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.plots import as_png

LABELS = ("true", "random")


class Line(NamedTuple):
    """A bound, and the test error of what it certifies."""

    name: str
    prior: str
    bound: float
    test_error: float

    def cells(self) -> list[str]:
        decimals = 4 if self.bound < 10 else 0
        return [f"{rounded_up(self.bound, decimals):,}", f"{self.test_error:.4f}"]


def certified(bound: Bound, task: Task) -> nv.Run:
    run = bound.make(task)
    notes = {**run.notes, "test_error": shared.held_out_error(MODEL, run, task.test, task.key, passes=3)}
    if run.certificate.kind == "vote":
        errors = [nv.error_rate(MODEL, member, task.test) for member in run.networks]
        notes["members_test_error"] = float(np.mean(errors))
    return dataclasses.replace(run, notes=notes)


def vc_bound(certificate: nv.Certificate) -> float:
    """L̂ + √(8(ln m(2n) + ln(4/δ))/n), where Sauer's lemma bounds the growth function m."""
    points = 2 * certificate.n
    dimension = vc_dimension((784, *MODEL.hidden, 1))
    log_growth = points * math.log(2)
    if dimension <= points:
        log_growth = min(log_growth, dimension * math.log(math.e * points / dimension))
    nats = log_growth + math.log(4 / certificate.delta)
    return certificate.empirical_error + math.sqrt(8 * nats / certificate.n)


def lines(outcomes: Mapping[str, Outcome], labels: str) -> list[Line]:
    found = []
    for bound in BOUNDS:
        certificate, notes = outcomes[f"{labels}/{bound.folder}"]
        found.append(Line(bound.name, bound.prior, certificate.bound, notes["test_error"]))
    # The VC bound is about the SGD solution, as the run "plain" is.
    certificate, notes = outcomes[f"{labels}/plain"]
    return [*found, Line("VC dimension", "none", vc_bound(certificate), notes["test_error"])]


def page(outcomes: Mapping[str, Outcome]) -> list[str]:
    header = ["Bound", "Prior", "True labels", "Test error", "Random labels", "Test error"]
    pairs = zip(lines(outcomes, "true"), lines(outcomes, "random"), strict=True)
    rows = [[true.name, true.prior, *true.cells(), *random.cells()] for true, random in pairs]
    members_error = outcomes["true/vote"].notes["members_test_error"]
    coded_bytes = outcomes["true/occam"].certificate.details["bytes"]
    true_share, random_share = (outcomes[f"{labels}/fair-holdout"].notes["share"] for labels in LABELS)
    return [
        "# The bounds side by side",
        "Binary MNIST with 55,000 examples, and a 784-100-1 ReLU network without biases. Each bound holds "
        "alone with probability at least 96.5%, and stands beside the test error of what it certifies. "
        "Those with the structured prior come from one posterior. The last four are about the SGD "
        "solution.",
        shared.markdown(header, rows, text_columns=2),
        f"With true labels, the vote's members err on {members_error:.4f} of the test set on average, and "
        f"the entropy-coded network takes {coded_bytes:,} bytes.",
        f"The holdout trains on {true_share:.0%} with true labels, and on {random_share:.0%} with random "
        f"ones. {holdouts.METHOD}",
        "![The same on a logarithmic axis](figure.png)",
    ]


def figure(outcomes: Mapping[str, Outcome]) -> Figure:
    drawing = Figure(figsize=(11, 6.5), layout="constrained")
    largest = max(outcome.certificate.bound for outcome in outcomes.values())
    for axes, labels in zip(drawing.subplots(1, 2, sharex=True, sharey=True), LABELS, strict=True):
        found = lines(outcomes, labels)
        places = np.arange(len(found))
        bounds = [line.bound for line in found]
        errors = [line.test_error for line in found]
        names = [
            line.name if line.prior in ("none", "at 0") else f"{line.name} ({line.prior})" for line in found
        ]
        axes.axvspan(0.5, 3 * largest, color="0.93", label="No better than guessing")
        axes.hlines(places, errors, bounds, color="0.6", linewidth=1)
        axes.scatter(bounds, places, color="#1f4e79", label="Bound", zorder=3)
        axes.scatter(errors, places, facecolors="none", edgecolors="#c00000", label="Test error", zorder=3)
        axes.set(xscale="log", title=f"{labels.capitalize()} labels", xlabel="Error")
        axes.set_yticks(places, names)
    axes.invert_yaxis()
    drawing.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return drawing


def main() -> None:
    parser = shared.argument_parser("compare_bounds", __doc__)
    shared.add_seed(parser)
    options = parser.parse_args()

    jobs = {}
    for labels in LABELS:
        task = Task(labels, options.seed)
        for bound in BOUNDS:
            recipe = {"name": bound.folder}
            settings = {"data": f"binary MNIST, {labels} labels", "seed": options.seed, "recipe": recipe}
            make = functools.partial(certified, bound, task)
            jobs[f"{labels}/{bound.folder}"] = shared.ShortJob(settings, make)
    outcomes = shared.finish_short_jobs(options.out, jobs)

    source = shared.written_by("compare_bounds", options.seed, options.out)
    shared.write_page(options.out / "table.md", [*page(outcomes), source])
    shared.write(options.out, {"figure.png": as_png(figure(outcomes))})


if __name__ == "__main__":
    shared.run_script(main)
