"""Certify ordinary models with no tuning: by `prove`, and by the three steps with their defaults.

    python -m experiments.zoo.run

Each run is timed in a new process, so run nothing else meanwhile. Finished runs are kept.
"""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax

import nonvacuous as nv
from experiments import shared
from experiments.records.settings import Checks
from experiments.records.steps import confirmed
from experiments.records.tasks import Data
from experiments.zoo.models import MODELS
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.progress import Progress

EXAMPLES = 12_000
TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
MODELS_FOR = {"mnist": list(MODELS), "fashion-mnist": list(MODELS)[:4]}
CHECKS = Checks(draws=200, examples=100)


def three_steps(model: nn.Module, data: Any, key: jax.Array) -> nv.Run:
    prior = nv.Prior.at_init(model, key, input_shape=(28, 28))
    posterior, _ = nv.fit(model, prior, data, key=key)
    return nv.Run(nv.certify(model, prior, posterior, data, key=key), posterior)


def one_call(model: nn.Module, data: Any, key: jax.Array) -> nv.Run:
    return nv.prove(model, data, key=key)


WAYS = {"prove": one_call, "three-steps": three_steps}


class Settings(NamedTuple):
    data: str
    model: str
    way: str
    seed: int

    def folder(self, out: Path) -> Path:
        return out / self.data / f"{self.model.lower()}-{self.way}"


def save_run(settings: Settings, fashion_dir: Path | None, folder: Path, progress: Progress) -> None:
    train, test = nv.dataset(settings.data, None if settings.data == "mnist" else fashion_dir)
    data = Data(*train.take(slice(EXAMPLES)))
    model = MODELS[settings.model]()
    key = jax.random.key(settings.seed)

    def make(checkpoint: Path | None) -> nv.Run:
        began = time.perf_counter()
        run = WAYS[settings.way](model, data, key)
        notes = {
            "seconds": round(time.perf_counter() - began),
            "machine": str(shared.machine()),
            "whole_draws": confirmed(model, run.posterior, data, run.certificate, key, CHECKS),
        }
        if settings.way == "prove":
            notes["test_error"] = shared.held_out_error(model, run, test, key)
        return replace(run, notes={**run.notes, **notes})

    nv.resumable_run(folder, settings._asdict(), make)


def page(out: Path, seed: int) -> list[str]:
    paragraphs = [
        "# Ordinary models, with no tuning",
        f"Each model of `experiments/zoo/models.py` is certified on the first {EXAMPLES:,} training images, "
        "in ten classes and under a data-free prior. Each bound holds alone with probability at least 96.5%. "
        "The three steps are `Prior.at_init`, `fit` and `certify`, with their defaults. The last three "
        "columns are about `prove`'s stochastic network. Each error was confirmed by whole draws of the "
        "weights, which Flax itself ran.",
    ]
    header = ["Model", "Three steps", "Time", "`prove`", "Time", "Error", "KL", "Test error"]
    machines = set()
    for data, title in TITLES.items():
        rows = []
        for model in MODELS_FOR[data]:
            row = [model]
            for way in ("three-steps", "prove"):
                certificate, _, notes = nv.load_summary(Settings(data, model, way, seed).folder(out))
                row += [f"{rounded_up(certificate.bound, 3)}", f"{notes['seconds']} s"]
                machines.add(notes["machine"])
            row.append(f"{certificate.empirical_error:.3f}")
            row.append(f"{rounded_up(certificate.kl, 0):,}")
            row.append(f"{notes['test_error']:.3f}")
            rows.append(row)
        paragraphs += [f"## {title}", shared.markdown(header, rows)]
    source = (
        f"Written by `experiments/zoo/run.py`, with seed {seed}. Each time is from one run on "
        f"{' or '.join(sorted(machines))}, and includes compilation."
    )
    return [*paragraphs, source]


def main() -> int:
    parser = shared.argument_parser("zoo", __doc__)
    shared.add_seed(parser)
    parser.add_argument("--fashion-dir", type=Path, help="Fashion-MNIST's files; by default, downloaded")
    options = parser.parse_args()

    jobs = []
    for data, models in MODELS_FOR.items():
        for way in WAYS:
            for model in models:
                settings = Settings(data, model, way, options.seed)
                make = functools.partial(save_run, settings, options.fashion_dir)
                title = f"{model} on {TITLES[data]}, by {way}"
                jobs.append(shared.LongJob(title, settings.folder(options.out), settings._asdict(), make))
    if not shared.finish_long_jobs(jobs):
        return 1
    shared.write_page(options.out / "table.md", page(options.out, options.seed))
    return 0


if __name__ == "__main__":
    shared.run_script(main)
