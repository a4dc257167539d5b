"""Recursive PAC-Bayes (Wu, Zhang, Chérief-Abdellatif and Seldin 2024), over the public interface alone.

Posterior t trains on a share of the rows that doubles with t, and is the prior of the next. The first gets an
ordinary bound B₁. Each later one gets a bound Eₜ on its error less γ times its predecessor's, on the rows
that the predecessor never saw. So Bₜ = Eₜ + γ·Bₜ₋₁ bounds its error.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nonvacuous as nv
from nonvacuous.progress import Progress

GAMMA = 0.5
STEPS = 6
DELTA = 0.035
TRAINING_STEPS = 2000
TRIALS = 600_000


def split_kl(values: tuple[float, ...]) -> nv.Inequality:
    """PAC-Bayes-kl for each rise between the values in [0, 1] that a loss takes, joined by a union bound."""

    def rise(low: float, high: float) -> Callable[[jax.Array], jax.Array]:
        return lambda loss: jnp.clip((loss - low) / (high - low), 0, 1)

    def formula(means: jax.Array, nats: jax.Array, n: float, delta: float) -> jax.Array:
        complexity = (nats + jnp.log(2 * len(means) * n**0.5 / delta)) / n
        return jnp.sum(np.diff(values) * nv.kl_inverse(means, complexity))

    return nv.Inequality(
        "split-kl", formula, functions=list(itertools.starmap(rise, itertools.pairwise(values)))
    )


# An excess is −γ, 0, 1 − γ or 1, and an inequality sees it rescaled to [0, 1].
SPLIT_KL = split_kl((0, GAMMA / (1 + GAMMA), 1 / (1 + GAMMA), 1))


def recursion(
    model: Any, prior: nv.Prior, data: Any, key: jax.Array, progress: Progress
) -> Iterator[tuple[nv.Run, float]]:
    """Each step's run, with the bound on its posterior's error. All hold together, with probability 1 − δ."""
    statement: dict[str, Any] = {"risk": nv.risks.error(), "inequality": "kl", "delta": DELTA / STEPS}
    bound = 0.0
    for step in range(1, STEPS + 1):
        step_key = jax.random.fold_in(key, step)
        posterior, history = nv.fit(
            model,
            prior,
            data,
            key=step_key,
            share=2.0 ** (step - STEPS) if step < STEPS else None,
            steps=TRAINING_STEPS,
            basis=nv.Eigenbasis(128, "kernels"),
            # A later step starts from a trained network.
            optimizer=None if step == 1 else nv.cosine_adam(TRAINING_STEPS, 0.02),
            tempering_steps=None if step == 1 else 0,
            progress=progress,
            **statement,
        )
        certificate = nv.certify(
            model, prior, posterior, data, key=step_key, trials=TRIALS, progress=progress, **statement
        )
        bound = certificate.bound + GAMMA * bound
        yield nv.Run(certificate, posterior, history), bound

        if step < STEPS:
            prior = nv.next_prior(posterior)
            predecessor = nv.stochastic_network(model, posterior)
            statement["risk"] = nv.risks.excess(nv.risks.error(), over=predecessor, weight=GAMMA)
            statement["inequality"] = SPLIT_KL
