"""Each bound as the library's calls that make it, for one network on the paper's task."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import nonvacuous as nv
from experiments import holdouts
from nonvacuous import deterministic, variants
from nonvacuous.bounds.margins import margins
from nonvacuous.recipes import RECIPES

# The margin bound allows no biases, and the dropout bound needs a real draw of every weight for each trial.
MODEL = nv.MLP((100,), bias=False)
_STEPS = 5000
_ADAM = nv.cosine_adam(_STEPS, 0.05)
_TRIALS = 550_000
# Every prior is trained with the same exact sampler, so that only the priors differ.
_TRAINING: dict[str, Any] = {"steps": _STEPS, "optimizer": _ADAM, "sampler": "local"}
_SGD_EPOCHS = {"true": 20, "random": 120}
# The longest image of 784 pixels between 0 and 1.
_RADIUS = 28.0


class Task:
    """Binary MNIST with "true" or "random" labels. What several bounds share is trained on first use."""

    def __init__(self, labels: str, seed: int) -> None:
        self.labels = labels
        self.key = jax.random.key(seed)
        self.data, self.test = nv.binary_mnist(random_labels=labels == "random")

    @functools.cached_property
    def isotropic_prior(self) -> nv.Prior:
        return nv.Prior.at_init(MODEL, self.key, input_shape=(784,))

    @functools.cached_property
    def sgd_solution(self) -> Any:
        epochs = _SGD_EPOCHS[self.labels]
        weights, _ = nv.train(MODEL, self.isotropic_prior, self.data, key=self.key, epochs=epochs)
        return weights

    @functools.cached_property
    def structured_posterior(self) -> nv.Posterior:
        recipe = RECIPES["structured"]
        prior = nv.Prior.at_init(
            MODEL, self.key, input_shape=(784,), structure=recipe.structure(1), candidates=recipe.candidates
        )
        posterior, _ = nv.fit(MODEL, prior, self.data, key=self.key, **_TRAINING)
        return posterior

    def certified(self, posterior: nv.Posterior, inequality: str = "kl", trials: int = _TRIALS) -> nv.Run:
        certificate = nv.certify(
            MODEL, posterior.prior, posterior, self.data, key=self.key, inequality=inequality, trials=trials
        )
        return nv.Run(certificate, posterior)


def structured(inequality: str, task: Task) -> nv.Run:
    return task.certified(task.structured_posterior, inequality)


def single_draw(task: Task) -> nv.Run:
    posterior = task.structured_posterior
    return deterministic.single_draw(MODEL, posterior.prior, posterior, task.data, key=task.key)


def vote(task: Task) -> nv.Run:
    posterior = task.structured_posterior
    return deterministic.vote(MODEL, posterior.prior, posterior, task.data, key=task.key)


def entropy_coded(inequality: str, task: Task) -> nv.Run:
    posterior = task.structured_posterior
    return deterministic.occam(MODEL, posterior.prior, posterior.mean, task.data, inequality=inequality)


def isotropic(task: Task) -> nv.Run:
    posterior, _ = nv.fit(MODEL, task.isotropic_prior, task.data, key=task.key, **_TRAINING)
    return task.certified(posterior)


def l2(task: Task) -> nv.Run:
    prior = task.isotropic_prior
    posterior, _ = variants.fit_l2(MODEL, prior, task.data, key=task.key, **_TRAINING)
    return task.certified(posterior)


def dropout(task: Task) -> nv.Run:
    prior = variants.with_dropout(task.isotropic_prior, 0.1)
    posterior, _ = variants.fit_l2(MODEL, prior, task.data, key=task.key, **_TRAINING)
    return task.certified(posterior, trials=1)


def implicit(task: Task) -> nv.Run:
    prior = variants.implicit_prior(
        MODEL, task.isotropic_prior, task.data, key=task.key, steps=2000, sampler="local"
    )
    optimizer = nv.cosine_adam(1000, 0.01)
    posterior, _ = nv.fit(
        MODEL, prior, task.data, key=task.key, steps=1000, optimizer=optimizer, sampler="local"
    )
    return task.certified(posterior)


def holdout(task: Task) -> nv.Run:
    def learn(share: float) -> nv.Prior:
        return nv.Prior.learn(MODEL, task.data, key=task.key, share=share)

    return holdouts.learnt_holdout(MODEL, task.data, task.key, learn)


def uncompressed(task: Task) -> nv.Run:
    weights = task.sgd_solution
    return deterministic.occam(
        MODEL, task.isotropic_prior, weights, task.data, code="float32", inequality="linear"
    )


def best_margin(task: Task) -> nv.Run:
    return deterministic.margin(MODEL, task.sgd_solution, task.data, radius=_RADIUS)


def median_margin(task: Task) -> nv.Run:
    logits = np.asarray(MODEL.apply(task.sgd_solution, task.data.x))
    gamma = float(np.median(np.abs(margins(logits, task.data.y))))
    return deterministic.margin(MODEL, task.sgd_solution, task.data, radius=_RADIUS, gamma=gamma)


class Bound(NamedTuple):
    folder: str
    name: str
    prior: str
    make: Callable[[Task], nv.Run]


BOUNDS = (
    Bound("kl", "PAC-Bayes-kl", "structured", functools.partial(structured, "kl")),
    Bound("catoni", "Catoni", "structured", functools.partial(structured, "catoni")),
    Bound("quadratic", "Quadratic", "structured", functools.partial(structured, "quadratic")),
    Bound("linear", "Linear", "structured", functools.partial(structured, "linear")),
    Bound("pinsker", "Pinsker", "structured", functools.partial(structured, "pinsker")),
    Bound("mcallester", "McAllester", "structured", functools.partial(structured, "mcallester")),
    Bound("single-draw", "Single draw, best of 10", "structured", single_draw),
    Bound("vote", "Vote of 11", "structured", vote),
    Bound("occam", "Occam, entropy code", "structured", functools.partial(entropy_coded, "kl")),
    Bound(
        "occam-linear",
        "Occam, entropy code, linear form",
        "structured",
        functools.partial(entropy_coded, "linear"),
    ),
    Bound("isotropic", "PAC-Bayes-kl", "isotropic", isotropic),
    Bound("l2", "L2 posterior", "isotropic", l2),
    Bound("dropout", "Dropout posterior, rate 0.1", "isotropic", dropout),
    Bound("implicit", "PAC-Bayes-kl", "implicit, on half", implicit),
    Bound("fair-holdout", "Holdout", "none", holdout),
    Bound("plain", "Occam, d·b bits, linear form", "none", uncompressed),
    Bound("margin", "Margin, at the best γ", "at 0", best_margin),
    Bound("margin-median", "Margin, at the median γ", "at 0", median_margin),
)
