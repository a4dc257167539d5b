"""Show how the PAC-Bayes bound and the holdout bound of one model move with the number of examples.

    python -m experiments.sample_sizes.run --sst-dir DIR

The model is one dense layer over a frozen encoder's features, for CIFAR-10 and for SST-2.
Finished certificates are kept, so the same command goes on after an interruption.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import nonvacuous as nv
from experiments import holdouts, shared
from experiments.records import steps, tasks
from experiments.records.settings import DELTA, DINOV2, Rivals
from experiments.records.spaces import TEXT_ENCODERS
from experiments.records.tasks import Data, Folders
from experiments.shared import Outcome
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.plots import as_png

STEPS = 3000
KINDS = {"pac-bayes": "PAC-Bayes", "holdout": "Holdout"}
E5 = TEXT_ENCODERS.member(backbone="intfloat/e5-small-v2", length=48, rank=0, layers=1, gain=0.01)


class Task(NamedTuple):
    name: str
    title: str
    encoder: nv.Member
    outputs: int
    sizes: tuple[int, ...]


TASKS = (
    Task("cifar10", "CIFAR-10, on DINOv2-small", DINOV2, 10, (500, 1000, 2000, 5000, 15_000, 50_000)),
    Task("sst2", "SST-2, on E5-small-v2", E5, 1, (500, 1000, 2000, 4000, 6920)),
)


@functools.cache
def features_of(task: Task, folders: Folders) -> Data:
    if task.name == "cifar10":
        train, _ = tasks.image_features(task.encoder, folders, progress=lambda update: None)
        return train
    (tokens, labels), _ = tasks.sentences(task.encoder, folders)
    return Data(tasks.encoder_of(task.encoder).features(tokens, cache=folders.features), labels)


def certified(task: Task, size: int, kind: str, seed: int, folders: Folders) -> nv.Run:
    examples = features_of(task, folders)
    data = examples.take(np.random.default_rng(seed).permutation(len(examples.y))[:size])
    model = nv.MLP((), task.outputs)
    key = jax.random.key(seed)
    prior = nv.Prior.at_init(
        model,
        key,
        input_shape=data.x.shape[1:],
        structure={},
        candidates=task.encoder,
        pretrained=tasks.encoder_of(task.encoder).pretraining,
    )
    if kind == "holdout":
        training = Rivals(rate=0.1, epochs=max(30, 300_000 // size))
        return steps.holdout(model, prior, data, key, training, batch_size=250)
    posterior, _ = nv.fit(model, prior, data, key=key, steps=STEPS, basis=nv.Eigenbasis(None))
    certificate = nv.certify(
        model, prior, posterior, data, key=key, delta=DELTA, delta_monte_carlo=DELTA / 7, trials=500_000
    )
    return nv.Run(certificate, posterior)


def page(outcomes: Mapping[str, Outcome]) -> list[str]:
    def cells(certificate: nv.Certificate) -> list[str]:
        return [f"{rounded_up(certificate.bound, 3)}", f"{certificate.empirical_error:.3f}"]

    paragraphs = [
        "# The bounds by the number of examples",
        "Each row takes so many random training examples. PAC-Bayes trains and bounds on them all, under a "
        "data-free prior. The holdout trains on a part, and takes the exact binomial limit on the rest. "
        f"{holdouts.METHOD} "
        "Both pay for the encoder's search space, and each holds alone with probability at least 96.5%.",
        "![Both bounds against the number of examples](figure.png)",
    ]
    header = ["Examples", "PAC-Bayes bound", "Its error", "KL", "Holdout bound", "Its error", "Its share"]
    for task in TASKS:
        rows = []
        for size in task.sizes:
            pac_bayes = outcomes[f"{task.name}/{size}-pac-bayes"].certificate
            holdout, notes = outcomes[f"{task.name}/{size}-holdout"]
            kl = f"{rounded_up(pac_bayes.kl, 0):,}"
            rows.append([f"{size:,}", *cells(pac_bayes), kl, *cells(holdout), f"{notes['share']:.0%}"])
        paragraphs += [f"## {task.title}", shared.markdown(header, rows, text_columns=0)]
    return paragraphs


def figure(outcomes: Mapping[str, Outcome]) -> Figure:
    drawing = Figure(figsize=(10, 4), layout="constrained")
    for axes, task in zip(drawing.subplots(1, 2), TASKS, strict=True):
        for kind, label in KINDS.items():
            bounds = [outcomes[f"{task.name}/{size}-{kind}"].certificate.bound for size in task.sizes]
            axes.plot(task.sizes, bounds, "o-", label=label)
        axes.set(xscale="log", ylim=0, title=task.title, xlabel="Examples", ylabel="Bound on the error")
        axes.set_xticks(task.sizes, [f"{size:,}" for size in task.sizes])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return drawing


def main() -> None:
    parser = shared.argument_parser("sample_sizes", __doc__)
    shared.add_seed(parser)
    tasks.add_folder_options(parser)
    options = parser.parse_args()
    folders = Folders(options.cifar_dir, options.sst_dir, options.features_dir)

    jobs = {}
    for task in TASKS:
        for size, kind in itertools.product(task.sizes, KINDS):
            recipe = {"name": kind, "size": size, "steps": STEPS}
            if kind == "holdout":
                recipe["split"] = "fair"
            settings = {"data": task.name, "seed": options.seed, "recipe": recipe}
            make = functools.partial(certified, task, size, kind, options.seed, folders)
            jobs[f"{task.name}/{size}-{kind}"] = shared.ShortJob(settings, make)
    outcomes = shared.finish_short_jobs(options.out, jobs)

    source = shared.written_by("sample_sizes", options.seed, options.out)
    shared.write_page(options.out / "table.md", [*page(outcomes), source])
    shared.write(options.out, {"figure.png": as_png(figure(outcomes))})


if __name__ == "__main__":
    shared.run_script(main)
