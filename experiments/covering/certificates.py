"""Every kind of certificate and prior, each through the real pipeline on one fresh sample."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import nonvacuous as nv
from covering import problems
from covering.tally import Outcome
from nonvacuous import deterministic, variants

DELTA = 0.5
LINEAR, HIDDEN, BARE = nv.MLP(()), nv.MLP((8,)), nv.MLP((8,), bias=False)
CONVOLUTION = nv.CNN((2,), (), size=3, stride=3, pool=1)
# Few variances cost few nats, which leaves a fault less slack to hide in.
_GRID = nv.VarianceGrid(top=2, step=2, size=2, start=0)
NARROW = nv.VarianceGrid(top=-7, step=1, size=1)
FIT: dict[str, Any] = {"steps": 64, "batch_size": 8, "delta": DELTA}
_SGD: dict[str, Any] = {"optimizer": optax.adam(0.05), "epochs": 1, "batch_size": 1}
LEARN: dict[str, Any] = {"optimizer": optax.adam(0.05), "steps": 64, "batch_size": 4, "decay": 0.0}
_CANDIDATES = np.random.default_rng(1).normal(size=(2**14, 36)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Sampled:
    """The library's calls, on one sample and with one key."""

    data: problems.Sample
    key: jax.Array

    def prior(self, model: nn.Module, **options: Any) -> nv.Prior:
        return at_init(model, self.data[0].shape[1:], **options)

    def learnt(self, model: nn.Module) -> nv.Prior:
        return nv.Prior.learn(
            model, self.data, key=self.key, start=self.prior(model), grid=NARROW, **LEARN, **problems.DRAWN
        )

    def trained(self, model: nn.Module) -> Any:
        return nv.train(model, self.prior(model), self.data, key=self.key, **_SGD)[0]

    def fitted(
        self, model: nn.Module, prior: nv.Prior, fit: Callable[..., Any] = nv.fit, **options: Any
    ) -> Any:
        return fit(model, prior, self.data, key=self.key, **FIT, **options)[0]

    def overfitted(self, model: nn.Module) -> Any:
        return self.fitted(model, self.prior(model), inequality=_careless)

    def certified(self, model: nn.Module, posterior: nv.Posterior, **options: Any) -> nv.Run:
        options |= {
            "key": self.key,
            "delta": DELTA,
            "delta_monte_carlo": 0.1,
            "trials": 2048,
            **problems.DRAWN,
        }
        return nv.Run(nv.certify(model, posterior.prior, posterior, self.data, **options), posterior)

    def stochastic(self, model: nn.Module, prior: nv.Prior, fit: Callable[..., Any] = nv.fit) -> nv.Run:
        return self.certified(model, self.fitted(model, prior, fit))

    def ordinary(self, model: nn.Module, posterior: nv.Posterior) -> Iterator[tuple[str, nv.Run]]:
        pair = (model, posterior.prior, posterior, self.data)
        yield (
            "Single draw, best of 10",
            deterministic.single_draw(*pair, key=self.key, delta=DELTA, **problems.DRAWN),
        )
        yield "Vote of 3", deterministic.vote(*pair, key=self.key, members=3, delta=DELTA, **problems.DRAWN)
        yield (
            "Occam",
            deterministic.occam(
                model, posterior.prior, posterior.mean, self.data, delta=DELTA, **problems.DRAWN
            ),
        )


def on_line(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    def outcome(name: str, run: nv.Run, model: nn.Module = LINEAR) -> Outcome:
        return _outcome(name, run, problems.risk_on_line(model, run))

    on = Sampled(problems.line(rng), key)
    prior, learnt = on.prior(LINEAR), on.learnt(LINEAR)
    posterior = on.fitted(LINEAR, prior)
    yield outcome("Isotropic prior", on.certified(LINEAR, posterior))
    for name in ("mcallester", "pinsker", "quadratic", "linear", "catoni"):
        yield outcome(f"The same, by `{name}`", on.certified(LINEAR, posterior, inequality=name))
    yield outcome(
        "The same, with the paper's constants", on.certified(LINEAR, posterior, constants="dziugaite-roy")
    )
    yield outcome("Structured prior", on.stochastic(LINEAR, on.prior(LINEAR, tapered=True)))
    yield outcome("Learnt prior", on.stochastic(LINEAR, learnt))
    implicit = variants.implicit_prior(
        LINEAR, prior, on.data, key=key, runs=2, sgd_epochs=0, **FIT, **problems.DRAWN
    )
    yield outcome("Implicit prior", on.stochastic(LINEAR, implicit))
    yield outcome("L2 posterior", on.stochastic(LINEAR, prior, variants.fit_l2))
    yield outcome(
        "Dropout posterior", on.stochastic(LINEAR, variants.with_dropout(prior, 0.1), variants.fit_l2)
    )
    for name, run in on.ordinary(LINEAR, posterior):
        yield outcome(name, run)
    yield outcome("Holdout", deterministic.holdout(LINEAR, learnt, on.data, delta=DELTA, **problems.DRAWN))
    by_margin = deterministic.margin(
        BARE, on.trained(BARE), on.data, radius=6**0.5, delta=DELTA, **problems.DRAWN
    )
    yield outcome("Margin", by_margin, BARE)


def on_coins(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    on = Sampled(problems.coins(rng), key)
    overfitted, learnt = on.overfitted(HIDDEN), on.learnt(HIDDEN)
    chosen = _best_candidate(on.data)
    runs = {
        "MLP": on.stochastic(HIDDEN, on.prior(HIDDEN)),
        "MLP, overfitted": on.certified(HIDDEN, overfitted),
        "CNN, overfitted": on.certified(CONVOLUTION, on.overfitted(CONVOLUTION)),
        # In a deeper network, one layer's KL is large enough to hide the loss of another's.
        "Linear, overfitted": on.certified(LINEAR, on.overfitted(LINEAR)),
        "MLP, learnt prior": on.stochastic(HIDDEN, learnt),
        "Linear, the best of 16,384 declared priors": on.stochastic(LINEAR, chosen),
        **{f"{name}, overfitted": run for name, run in on.ordinary(HIDDEN, overfitted)},
        "Holdout": deterministic.holdout(HIDDEN, learnt, on.data, delta=DELTA, **problems.DRAWN),
        "Holdout, the best of 16,384": deterministic.holdout(
            LINEAR, chosen, on.data, delta=DELTA, **problems.DRAWN
        ),
    }
    return (_outcome(name, run, 0.5) for name, run in runs.items())


def _outcome(name: str, run: nv.Run, risk: float) -> Outcome:
    return Outcome(name, run.certificate.empirical_error, risk, run.certificate.bound)


def _careless(error: jax.Array, complexity: jax.Array) -> jax.Array:
    """An objective that all but ignores KL, so that the posterior memorises the sample."""
    return error + complexity / 100


def _best_candidate(data: problems.Sample) -> nv.Prior:
    x, y = data
    best = np.argmin(np.sum((_CANDIDATES @ x.reshape(len(x), -1).T > 0) != y, axis=1))
    weights = {"params": {"Dense_0": {"kernel": _CANDIDATES[best, :, None], "bias": np.zeros(1)}}}
    return nv.Prior.declared(weights, grid=NARROW, candidates=len(_CANDIDATES))


@functools.cache
def at_init(model: nn.Module, shape: tuple[int, ...], tapered: bool = False) -> nv.Prior:
    structure = {"Dense_0": nv.Taper(frequency=1, image=shape)} if tapered else None
    return nv.Prior.at_init(model, jax.random.key(0), input_shape=shape, grid=_GRID, structure=structure)
