"""Which regulariser buys a guarantee? Train T-600 with each, and certify it with those weights as the mean.

    python -m experiments.regularizers.run

Finished certificates are kept, so the same command goes on after an interruption.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import nonvacuous as nv
from experiments import shared
from experiments.regularizers.sgd import MODEL, REGULARISERS, Regulariser, trained
from experiments.shared import Outcome
from nonvacuous import variants
from nonvacuous.bounds.margins import margins
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.plots import as_png
from nonvacuous.recipes import RECIPES

STEPS = 2000
QUANTILES = np.linspace(0.01, 0.99, 99)


def certified(regulariser: Regulariser, seed: int) -> nv.Run:
    data, test = nv.binary_mnist()
    key = jax.random.key(seed)
    tight = RECIPES["tight"]
    grid = dataclasses.replace(tight.grid, start=-6)
    prior = nv.Prior.at_init(MODEL, key, input_shape=(784,), grid=grid, candidates=tight.candidates)
    weights, epochs = trained(regulariser, prior.mean, data, key)
    optimizer = nv.cosine_adam(STEPS, 0.03)
    posterior, history = variants.fit_fixed_mean(
        MODEL, prior, weights, data, key=key, steps=STEPS, optimizer=optimizer, tempering_steps=0
    )
    certificate = nv.certify(MODEL, prior, posterior, data, key=key, trials=330_000)
    run = nv.Run(certificate, posterior, history)

    logits = np.asarray(jax.jit(MODEL.apply)(weights, data.x))
    kernels = [np.asarray(layer["kernel"], np.float64) for layer in weights["params"].values()]
    notes = {
        "epochs": epochs,
        "train_error": nv.error_rate(MODEL, weights, data),
        "test_error": nv.error_rate(MODEL, weights, test),
        "snn_test_error": shared.held_out_error(MODEL, run, test, key, passes=10),
        "distance": float(optax.tree.norm(optax.tree.sub(weights, prior.mean))),
        "margins": np.quantile(margins(logits, data.y), QUANTILES).round(4),
        "spectral_product": float(np.prod([np.linalg.norm(kernel, 2) for kernel in kernels])),
    }
    return dataclasses.replace(run, notes=notes)


def row(regulariser: Regulariser, outcome: Outcome) -> dict[str, str]:
    certificate, notes = outcome
    fifth_percentile, median = np.interp([0.05, 0.5], QUANTILES, notes["margins"])
    return {
        "": regulariser.label,
        "Epochs": str(notes["epochs"]),
        "Train error": f"{notes['train_error']:.4f}",
        "Test error": f"{notes['test_error']:.4f}",
        "Distance": f"{notes['distance']:.1f}",
        "Margins": f"{fifth_percentile:.1f}, {median:.1f}",
        "Normalised": f"{median / notes['spectral_product']:.2f}",
        "SNN test error": f"{notes['snn_test_error']:.4f}",
        "KL": f"{rounded_up(certificate.kl, 0):,}",
        "Bound": f"{rounded_up(certificate.bound, 4)}",
    }


def page(outcomes: Mapping[str, Outcome]) -> list[str]:
    rows = [row(regulariser, outcomes[regulariser.name]) for regulariser in REGULARISERS]
    return [
        "# Regularisers and their guarantees",
        "T-600 on binary MNIST. The first six figures are the SGD solution's. The distance is ‖w − w₀‖. "
        "The margins are the fifth percentile and the median on the training set, and the normalised one "
        "is that median over the product of the layers' spectral norms. The last three are of the "
        "stochastic network (SNN) whose mean is fixed at the SGD solution, under an isotropic prior at the "
        "initialisation. Each bound holds alone with probability at least 96.5%.",
        shared.markdown(list(rows[0]), [list(cells.values()) for cells in rows]),
        "![The bound against the distance, and the margins](figure.png)",
    ]


def figure(outcomes: Mapping[str, Outcome]) -> Figure:
    drawing = Figure(figsize=(11, 4.8), layout="constrained")
    left, right = drawing.subplots(1, 2)
    for number, regulariser in enumerate(REGULARISERS):
        certificate, notes = outcomes[regulariser.name]
        colour = f"C{number}"
        left.scatter(notes["distance"], certificate.bound, color=colour)
        left.scatter(notes["distance"], notes["test_error"], facecolors="none", edgecolors=colour)
        normalised = np.divide(notes["margins"], notes["spectral_product"])
        right.plot(normalised, QUANTILES, colour, label=regulariser.label)
    left.set(yscale="log", xlabel="Distance from the initialisation")
    left.set_title("Bound (filled) and SGD's test error (open)")
    ticks = [0.02, 0.05, 0.1, 0.2, 0.5, 1]
    left.set_yticks(ticks, [str(tick) for tick in ticks])
    right.set_xlabel("Margin over the product of the spectral norms")
    right.set_title("Share of the examples below each margin")
    drawing.legend(loc="outside lower center", ncols=3, frameon=False)
    return drawing


def main() -> None:
    parser = shared.argument_parser("regularizers", __doc__)
    shared.add_seed(parser)
    options = parser.parse_args()
    # Weight decay and L1 wipe out the initialisation, and `fit` suspects a wrong key. Here that is the point.
    warnings.filterwarnings("ignore", "start does not seem to descend")

    jobs = {}
    for regulariser in REGULARISERS:
        settings = {"data": "binary MNIST", "seed": options.seed, "recipe": vars(regulariser)}
        make = functools.partial(certified, regulariser, options.seed)
        jobs[regulariser.name] = shared.ShortJob(settings, make)
    outcomes = shared.finish_short_jobs(options.out, jobs)

    source = shared.written_by("regularizers", options.seed, options.out)
    shared.write_page(options.out / "table.md", [*page(outcomes), source])
    shared.write(options.out, {"figure.png": as_png(figure(outcomes))})


if __name__ == "__main__":
    shared.run_script(main)
