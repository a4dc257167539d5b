"""Certify a network on MNIST by recursive PAC-Bayes, beside a data-free prior, a learnt one and a holdout.

    python -m experiments.recursive.run

The method is in method.py. The same command keeps what is finished.
"""

import functools
import json
from pathlib import Path
from typing import Any

import jax

import nonvacuous as nv
from experiments import holdouts, shared
from experiments.records.tasks import Data
from experiments.recursive import method
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.progress import Progress, display

SEED = 0
MODEL = nv.MLP((600, 600, 600), 10)
_LEARNT_STEPS = 200
_LEARNT_RATE = 0.001
_TEST_PASSES = 10
_PUBLISHED = "0.158†"
_STEPS_FILE = "steps.json"
_FIGURES = (
    "n",
    "delta",
    "delta_monte_carlo",
    "trials",
    "empirical_error",
    "reference_loss",
    "means",
    "kl",
    "selection_cost",
    "candidates",
    "bound",
)


def data_free(data: Data, key: jax.Array, progress: Progress) -> nv.Run:
    return nv.prove(MODEL, data, key=key, progress=progress)


def learnt(data: Data, key: jax.Array, progress: Progress) -> nv.Run:
    prior = nv.Prior.learn(MODEL, data, key=key, progress=progress)
    optimizer = nv.cosine_adam(_LEARNT_STEPS, _LEARNT_RATE)
    posterior, history = nv.fit(
        MODEL,
        prior,
        data,
        key=key,
        steps=_LEARNT_STEPS,
        optimizer=optimizer,
        tempering_steps=0,
        basis=None,
        progress=progress,
    )
    return nv.Run(
        nv.certify(MODEL, prior, posterior, data, key=key, trials=method.TRIALS, progress=progress),
        posterior,
        history,
    )


def holdout(data: Data, key: jax.Array, progress: Progress) -> nv.Run:
    start = nv.Prior.at_init(MODEL, key, input_shape=data.x.shape[1:])

    def train(rows: holdouts.Rows) -> nv.Prior:
        # These are the settings of `Prior.learn`.
        optimizer = nv.cosine_adam(30 * -(-len(rows) // 128), 0.003)
        weights, _ = nv.train(
            MODEL,
            start,
            data.take(rows),
            key=key,
            optimizer=optimizer,
            epochs=30,
            batch_size=128,
            progress=progress,
        )
        return nv.Prior.declared(weights)

    return holdouts.fair_holdout(MODEL, data, train)


RIVALS = {"data-free": data_free, "learnt": learnt, "holdout": holdout}


@functools.cache
def mnist() -> tuple[Data, Data]:
    train, test = (Data(*each) for each in nv.dataset("mnist"))
    return train, test


def rival(name: str, progress: Progress, checkpoint: Path) -> nv.Run:
    data, test = mnist()
    key = jax.random.key(SEED)
    run = RIVALS[name](data, key, progress)
    test_error = shared.held_out_error(MODEL, run, test, key, _TEST_PASSES)
    return nv.Run(run.certificate, run.subject, run.history, {**run.notes, "test_error": test_error})


def steps(prior: nv.Prior, progress: Progress) -> list[dict[str, Any]]:
    """Each step's figures. Together, and not one by one, they are the certificate."""
    data, test = mnist()
    key = jax.random.key(SEED)
    found = []
    for run, bound in method.recursion(MODEL, prior, data, key, progress):
        figures = {name: getattr(run.certificate, name) for name in _FIGURES}
        test_error = shared.held_out_error(MODEL, run, test, key, _TEST_PASSES)
        found.append(figures | {"error_bound": bound, "test_error": test_error})
    return found


def page(out: Path) -> list[str]:
    by_step = json.loads((out / _STEPS_FILE).read_bytes())
    last = by_step[-1]
    rivals = {name: nv.load_summary(out / name) for name in RIVALS}
    labels = {
        "data-free": "A data-free prior, by `nv.prove`",
        "learnt": "A prior learnt on half",
        "holdout": f"A holdout, trained on {rivals['holdout'].notes['share']:.0%}",
    }
    rows = [
        ["Recursive, as published (8 steps)", _PUBLISHED, ""],
        [f"Recursive, ours ({len(by_step)} steps)", _shown(last["error_bound"]), f"{last['test_error']:.4f}"],
        *(
            [labels[name], _shown(each.certificate.bound), f"{each.notes['test_error']:.4f}"]
            for name, each in rivals.items()
        ),
    ]
    step_rows = [
        [
            str(number),
            f"{each['n']:,}",
            f"{each['empirical_error']:.4f}",
            f"{rounded_up(each['kl'], 0):,}",
            _shown(each["bound"]),
            _shown(each["error_bound"]),
            f"{each['test_error']:.4f}",
        ]
        for number, each in enumerate(by_step, 1)
    ]
    return [
        "# Recursive PAC-Bayes",
        f"Written by `experiments/recursive/run.py`, with seed {SEED}. The network is 784-600-600-600-10, on "
        "MNIST's 60,000 training images. Each of our bounds on the error holds alone with probability 96.5%.",
        shared.markdown(["Method", "Bound", "Test error"], rows),
        "† This is the bound of Wu, Zhang, Chérief-Abdellatif and Seldin (2024). We could open their code "
        "(pyijiezhang/rpb on GitHub), but not confirm the figure in their paper. Their first prior is "
        "isotropic, and ours is the structured, data-free one that `nv.prove` chooses.",
        f"The holdout is of one ordinary network. {holdouts.METHOD}",
        "## The steps",
        "Each posterior trains on twice as many rows as the last, and the final one on all. n counts the "
        f"rows that its prior never saw. From step 2 on, the loss is its error less γ = {method.GAMMA} "
        "times its predecessor's. The bound on the error is that on the loss, plus γ times the one above it.",
        shared.markdown(
            ["Step", "n", "Measured loss", "KL", "Bound on the loss", "Bound on the error", "Test error"],
            step_rows,
        ),
    ]


def _shown(bound: float) -> str:
    return str(rounded_up(bound, 4))


def main() -> None:
    out = shared.argument_parser("recursive", __doc__).parse_args().out
    for name in RIVALS:
        settings = {"data": "mnist", "seed": SEED, "recipe": {"name": f"recursive, {name}"}}
        if not nv.is_finished(out / name, settings):
            with display(name) as progress:
                nv.resumable_run(out / name, settings, functools.partial(rival, name, progress))
        if name == "data-free" and not (out / _STEPS_FILE).exists():
            with display("recursive") as progress:
                found = steps(nv.load(out / name).prior, progress)
            shared.write(out, {_STEPS_FILE: json.dumps(found, indent=2) + "\n"})
    shared.write_page(out / "table.md", page(out))


if __name__ == "__main__":
    shared.run_script(main)
