"""Every kind of certificate and prior, each through the library's public functions on one fresh sample."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import nonvacuous as nv
from experiments.coverage import problems
from experiments.coverage.problems import DELTA, LINEAR
from experiments.coverage.tally import Outcome
from nonvacuous import deterministic, variants

HIDDEN = nv.MLP((8,))
WITHOUT_BIASES = nv.MLP((8,), bias=False)
CONVOLUTION = nv.CNN((2,), (), size=3, stride=3, pool=1)
_CANDIDATES = np.random.default_rng(1).normal(size=(2**14, 36)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Calls:
    """The library's calls, on one sample and with one key."""

    data: problems.Sample
    key: jax.Array

    def prior(self, model: nn.Module, tapered: bool = False) -> nv.Prior:
        return problems.initial_prior(model, self.data[0].shape[1:], tapered)

    def implicit_prior(self, model: nn.Module) -> nv.Prior:
        return variants.implicit_prior(
            model,
            self.prior(model),
            self.data,
            key=self.key,
            runs=2,
            sgd_epochs=0,
            steps=64,
            batch_size=8,
            delta=DELTA,
            independent=True,
        )

    def fitted(self, model: nn.Module, prior: nv.Prior, fit: Callable[..., Any] = nv.fit) -> Any:
        posterior, _ = fit(model, prior, self.data, key=self.key, steps=64, batch_size=8, delta=DELTA)
        return posterior

    def overfitted(self, model: nn.Module) -> Any:
        return self.fitted(model, self.prior(model), functools.partial(nv.fit, inequality=_careless))

    def certified(
        self, model: nn.Module, posterior: nv.Posterior, inequality: str = "kl", constants: Any = "maurer"
    ) -> nv.Run:
        certificate = nv.certify(
            model,
            posterior.prior,
            posterior,
            self.data,
            key=self.key,
            delta=DELTA,
            delta_monte_carlo=0.1,
            trials=2048,
            inequality=inequality,
            constants=constants,
            independent=True,
        )
        return nv.Run(certificate, posterior)

    def stochastic(self, model: nn.Module, prior: nv.Prior, fit: Callable[..., Any] = nv.fit) -> nv.Run:
        return self.certified(model, self.fitted(model, prior, fit))

    def holdout(self, model: nn.Module, prior: nv.Prior) -> nv.Run:
        return deterministic.holdout(model, prior, self.data, delta=DELTA, independent=True)

    def ordinary(self, model: nn.Module, posterior: nv.Posterior) -> dict[str, nv.Run]:
        prior = posterior.prior
        return {
            "Single draw, best of 10": deterministic.single_draw(
                model, prior, posterior, self.data, key=self.key, delta=DELTA, independent=True
            ),
            "Vote of 3": deterministic.vote(
                model, prior, posterior, self.data, key=self.key, members=3, delta=DELTA, independent=True
            ),
            "Occam": deterministic.occam(
                model, prior, posterior.mean, self.data, delta=DELTA, independent=True
            ),
        }

    def margin(self, model: nn.Module, radius: float) -> nv.Run:
        weights, _ = nv.train(
            model, self.prior(model), self.data, key=self.key, optimizer=problems.ADAM, epochs=1, batch_size=1
        )
        return deterministic.margin(model, weights, self.data, radius=radius, delta=DELTA, independent=True)


def on_line(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    calls = Calls(problems.line(rng), key)
    prior = calls.prior(LINEAR)
    learnt = problems.learnt_prior(LINEAR, calls.data, key)
    posterior = calls.fitted(LINEAR, prior)
    runs = {"Isotropic prior": calls.certified(LINEAR, posterior)}
    for name in ("mcallester", "pinsker", "quadratic", "linear", "catoni"):
        runs[f"The same, by `{name}`"] = calls.certified(LINEAR, posterior, inequality=name)
    runs |= {
        "The same, with the paper's constants": calls.certified(LINEAR, posterior, constants="dziugaite-roy"),
        "Structured prior": calls.stochastic(LINEAR, calls.prior(LINEAR, tapered=True)),
        "Learnt prior": calls.stochastic(LINEAR, learnt),
        "Implicit prior": calls.stochastic(LINEAR, calls.implicit_prior(LINEAR)),
        "L2 posterior": calls.stochastic(LINEAR, prior, variants.fit_l2),
        "Dropout posterior": calls.stochastic(LINEAR, variants.with_dropout(prior, 0.1), variants.fit_l2),
        **calls.ordinary(LINEAR, posterior),
        "Holdout": calls.holdout(LINEAR, learnt),
    }
    for name, run in runs.items():
        yield Outcome.of(name, run.certificate, problems.risk_on_line(LINEAR, run))
    run = calls.margin(WITHOUT_BIASES, radius=6**0.5)
    yield Outcome.of("Margin", run.certificate, problems.risk_on_line(WITHOUT_BIASES, run))


def on_coins(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    calls = Calls(problems.coins(rng), key)
    overfitted = calls.overfitted(HIDDEN)
    learnt = problems.learnt_prior(HIDDEN, calls.data, key)
    chosen = _best_candidate(calls.data)
    runs = {
        "MLP": calls.stochastic(HIDDEN, calls.prior(HIDDEN)),
        "MLP, overfitted": calls.certified(HIDDEN, overfitted),
        "CNN, overfitted": calls.certified(CONVOLUTION, calls.overfitted(CONVOLUTION)),
        # In a deeper network, one layer's KL is large enough to hide the loss of another's.
        "Linear, overfitted": calls.certified(LINEAR, calls.overfitted(LINEAR)),
        "MLP, learnt prior": calls.stochastic(HIDDEN, learnt),
        "Linear, the best of 16,384 declared priors": calls.stochastic(LINEAR, chosen),
        **{f"{name}, overfitted": run for name, run in calls.ordinary(HIDDEN, overfitted).items()},
        "Holdout": calls.holdout(HIDDEN, learnt),
        "Holdout, the best of 16,384": calls.holdout(LINEAR, chosen),
    }
    for name, run in runs.items():
        yield Outcome.of(name, run.certificate, truth=0.5)


def _careless(error: jax.Array, complexity: jax.Array) -> jax.Array:
    """An objective that all but ignores KL, so that the posterior memorises the sample."""
    return error + complexity / 100


def _best_candidate(data: problems.Sample) -> nv.Prior:
    x, y = data
    mistakes = np.sum((_CANDIDATES @ x.reshape(len(x), -1).T > 0) != y, axis=1)
    weights = problems.linear_weights(_CANDIDATES[np.argmin(mistakes)])
    return nv.Prior.declared(weights, grid=problems.NARROW, candidates=len(_CANDIDATES))
