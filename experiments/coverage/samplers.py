"""The Monte Carlo step alone: fixed posteriors, on fixed examples where their error is known exactly."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import nonvacuous as nv
from experiments.coverage import problems
from experiments.coverage.tally import Outcome
from nonvacuous import variants

DELTA = 0.1
# Images that are much alike, so that noise which is wrongly shared, or wrongly not, makes a difference.
_X = 1 + problems.POINTS[: problems.N] / 2
# One image throughout, so that the error is the same whichever rows a prior sets aside.
_SAME = _X[:1].repeat(len(_X), axis=0)
_LABELS = np.ones(len(_X), bool)
_TWO_DIRECTIONS = nv.Eigenbasis(2)


class Summed(nn.Module):
    """A convolution summed over its positions, and perhaps a dense layer beside it. It is linear."""

    dense: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        logits = nn.Conv(1, (1, 2), padding="VALID")(x[..., None]).sum(axis=(1, 2))
        return logits + nn.Dense(1)(x.reshape(len(x), -1)) if self.dense else logits


class Case(NamedTuple):
    """A posterior, its examples, whose labels are all 1, and its exact error on them."""

    name: str
    model: nn.Module
    posterior: nv.Posterior
    sampler: Any
    error: float
    x: Any


def outcomes(_: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    for case in _cases():
        certificate = nv.certify(
            case.model,
            case.posterior.prior,
            case.posterior,
            (case.x, _LABELS),
            key=key,
            sampler=case.sampler,
            delta=0.5,
            delta_monte_carlo=DELTA,
            trials=640,
            independent=True,
        )
        name = f"{case.name} (`{certificate.sampler}`)"
        yield Outcome(name, certificate.empirical_error, case.error, certificate.empirical_error_bound)


@functools.cache
def _cases() -> list[Case]:
    linear = problems.LINEAR
    plain = _at_zero(linear)
    tapered = _at_zero(linear, structure={"Dense_0": nv.Taper(frequency=1, image=(2, 3))})
    implicit = variants.implicit_prior(
        linear, plain, (_SAME, _LABELS), key=jax.random.key(0), runs=2, steps=20, independent=True
    )
    return [
        _case("Diagonal", linear, plain, basis=None),
        _case("In part of an eigenbasis", linear, plain),
        _case("The same", linear, plain, sampler="weights"),
        _case("Structured prior", linear, tapered),
        _case("A scale for each weight", linear, implicit, x=_SAME),
        _case("Dropout", linear, variants.with_dropout(plain, 0.25)),
        _case("Convolution", Summed(), _at_zero(Summed())),
        _case("Convolution and dense layer", Summed(dense=True), _at_zero(Summed(dense=True))),
    ]


def _at_zero(model: nn.Module, structure: dict[str, nv.Taper] | None = None) -> nv.Prior:
    zeros = jax.tree.map(np.zeros_like, model.init(jax.random.key(0), _X))
    return nv.Prior.declared(zeros, structure=structure)


def _case(
    name: str,
    model: nn.Module,
    prior: nv.Prior,
    sampler: str = "auto",
    x: Any = _X,
    basis: nv.Eigenbasis | None = _TWO_DIRECTIONS,
) -> Case:
    """A posterior with uneven variances, whose mean logit is about one deviation above 0."""
    objective = nv.objective(model, prior, (x, _LABELS), basis=basis)
    weight = np.exp(prior.grid.start / 2) / 2
    params, state = objective.init(jax.tree.map(lambda leaf: jnp.full_like(leaf, weight), prior.mean))
    rng = np.random.default_rng(0)
    spread = tuple(jnp.float32(rng.uniform(-0.5, 0.5, each.shape)) for each in params.spread)
    posterior = objective.posterior(params._replace(spread=spread), state)
    error = problems.stochastic_errors(model, posterior, x, _LABELS).mean()
    return Case(name, model, posterior, sampler, error, x)
