"""Time T-600 beside the published procedure and beside this machine's limits. Run nothing else meanwhile.

python experiments/benchmark.py --out results
"""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from harness import processor, write
from timing import baseline, floors, fresh
from timing.clock import Stopwatch, Timing, side_by_side, timed, timed_steps
from timing.report import report
from timing.workloads import OwnModule

import nonvacuous as nv
from nonvacuous.recipes import RECIPES, Recipe

PAPER, TIGHT = RECIPES["paper"], RECIPES["tight"]
# The floors count a step that samples every layer, as `fit` does by default.
TIGHT = dataclasses.replace(TIGHT, method=dataclasses.replace(TIGHT.method, sampler="auto"))
# One epoch of `tight`.
STEPS = 220


def fit_steps(recipe: Recipe, model: nv.MLP, data: Any, **options: Any) -> Stopwatch:
    key = jax.random.key(0)
    prior = nv.Prior.at_init(model, key, input_shape=(784,), grid=recipe.grid)
    options |= {"optimizer": recipe.transformation(), "batch_size": recipe.batch_size, **vars(recipe.method)}
    return timed_steps(nv.fit, model, prior, data, key=key, **options)


def own_loop(data: Any) -> Stopwatch:
    """The loop of the guide: one compiled step, called from Python on batches cut by NumPy."""
    model, key, optimizer = nv.MLP(), jax.random.key(0), TIGHT.transformation()
    prior = nv.Prior.at_init(model, key, input_shape=(784,))
    objective = nv.objective(model, prior, data, **vars(TIGHT.method))

    @jax.jit
    def step(params: Any, state: Any, optimizer_state: Any, batch: Any) -> Any:
        grads, (state, _) = jax.grad(objective, has_aux=True)(params, state, batch, key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state

    def epoch(*carry: Any) -> Any:
        for rows in np.random.default_rng(0).permutation(len(data.y)).reshape(STEPS, -1):
            carry = step(*carry, (data.x[rows], data.y[rows]))
        return carry

    params, state = objective.init()
    return timed(epoch, params, state, optimizer.init(params))


def certificate(model: nv.MLP, data: Any, trials: int) -> Stopwatch:
    """The whole call, with its checks and hashes. Its time does not depend on the posterior's values."""
    key = jax.random.key(0)
    prior = nv.Prior.at_init(model, key, input_shape=(784,))
    objective = nv.objective(model, prior, data, **vars(TIGHT.method))
    return timed(
        nv.certify, model, prior, objective.posterior(*objective.init()), data, key=key, trials=trials
    )


def jobs(data: Any, centre: Any, weights: Any) -> dict[str, Stopwatch]:
    key, model, wide = jax.random.key(0), nv.MLP(), nv.MLP((6000,))
    tenth, on_device, carry = data.take(slice(5500)), jax.device_put(data), baseline.start(weights)
    batches = np.random.default_rng(0).integers(len(data.y), size=(STEPS, PAPER.batch_size))
    variance = jax.tree.map(abs, weights)
    return {
        "baseline trial": timed(baseline.trial, carry[0], key, *on_device),
        "certificate": certificate(model, data, PAPER.trials),
        "baseline steps": timed(baseline.train, carry, centre, key, *on_device, batches),
        "paper steps": fit_steps(PAPER, model, data, steps=STEPS, start=weights, variance=variance),
        "tight steps": fit_steps(TIGHT, model, data, steps=STEPS),
        "own loop": own_loop(data),
        "training, small": fit_steps(TIGHT, model, tenth, epochs=1),
        "training, wide": fit_steps(TIGHT, wide, tenth, epochs=1),
        "certifying, small": certificate(model, tenth, 1),
        "certifying, long": certificate(model, data, 1),
        "certifying, wide": certificate(wide, tenth, 1),
    }


def rows(
    times: dict[str, Timing], limits: floors.Work, quick: dict[str, float], own: dict[str, float], n: int
) -> list[dict[str, Any]]:
    def row(name: str, ours: Timing, reference: str, seconds: float) -> dict[str, Any]:
        return {"name": name, **ours._asdict(), "reference": reference, "reference_seconds": seconds}

    def step(name: str) -> Timing:
        return times[name]._replace(seconds=times[name].seconds / STEPS)

    assert TIGHT.method.basis and TIGHT.method.basis.directions  # noqa: PT018
    directions, trials = TIGHT.method.basis.directions, -(-PAPER.trials // n) * n
    certifying, arriving = times["certificate"], Timing(quick["seconds"], quick["compilation"])
    return [
        row(
            f"Certificate with {trials:,} trials",
            certifying,
            "baseline, scaled to 150,000",
            times["baseline trial"].seconds * PAPER.trials,
        ),
        row("The same", certifying, "floor", floors.certificate(n, trials, directions).floor(limits)),
        row(
            f"From SGD to a bound of {quick['bound']}, compilation included",
            arriving,
            "baseline, scaled to 200,000 steps",
            step("baseline steps").seconds * PAPER.steps,
        ),
        row(
            f"The same for a user's own module, to {own['bound']}",
            Timing(own["seconds"], own["compilation"]),
            "built-in MLP",
            arriving.seconds,
        ),
        row(
            "A step that samples every layer, as `fit` does by default",
            step("tight steps"),
            "floor",
            floors.tight_step(TIGHT.batch_size, directions).floor(limits),
        ),
        row(
            "A step of `paper`",
            step("paper steps"),
            "floor",
            floors.paper_step(PAPER.batch_size).floor(limits),
        ),
        row("A step of `objective` in a user's loop", step("own loop"), "`fit`", step("tight steps").seconds),
        *(
            row(
                f"{job.capitalize()}, one pass, ten times the {what}",
                times[name],
                "5,500 examples, 600 units",
                times[f"{job}, small"].seconds,
            )
            for job, what, name in (
                ("training", "examples", "tight steps"),
                ("training", "parameters", "training, wide"),
                ("certifying", "examples", "certifying, long"),
                ("certifying", "parameters", "certifying, wide"),
            )
        ),
    ]


def measure(rounds: int) -> dict[str, Any]:
    (data, _), key, probes = nv.binary_mnist(), jax.random.key(0), floors.probes()
    prior = nv.Prior.at_init(nv.MLP(), key, input_shape=(784,))
    weights, _ = nv.train(nv.MLP(), prior, data, key=key)
    times = side_by_side(
        {name: probe.stopwatch for name, probe in probes.items()} | jobs(data, prior.mean, weights), rounds
    )
    limits = floors.Work(
        *(
            max(probe.amount / times[name].seconds for name, probe in probes.items() if probe.kind == kind)
            for kind in floors.Work._fields
        )
    )
    module = OwnModule()
    own_weights, _ = nv.train(module, nv.Prior.at_init(module, key, input_shape=(784,)), data, key=key)
    quick, own = (
        fresh.in_a_new_process(fresh.quick_certificate, model, jax.device_get(start))
        for model, start in ((nv.MLP(), weights), (module, own_weights))
    )
    return {
        "machine": {**processor(), "device": jax.devices()[0].device_kind, "jax": jax.__version__},
        "limits_per_second": limits._asdict(),
        "rows": rows(times, limits, quick, own, len(data.y)),
        "certify_memory": [
            {"n": n, "trials": trials, "megabytes": fresh.in_a_new_process(fresh.certify_memory, n, trials)}
            for n, trials in ((55_000, 165_000), (55_000, 1_650_000), (550_000, 1_650_000))
        ],
        "help": fresh.help_command(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs"), help="for benchmark.json and .md (default: runs)"
    )
    parser.add_argument(
        "--rounds", type=int, default=5, choices=range(1, 100), metavar="N", help="default: 5"
    )
    arguments = parser.parse_args()
    # The measurements in new processes share this one's accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    measured = measure(arguments.rounds)
    print(report(measured))
    files = {"benchmark.json": json.dumps(measured, indent=2) + "\n", "benchmark.md": report(measured)}
    write(arguments.out, files)


if __name__ == "__main__":
    main()
