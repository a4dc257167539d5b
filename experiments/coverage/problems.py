"""Distributions on which a network's true error is known exactly.

Independent draws from so few images repeat, as copies would. Every sample must be certified all the same, so
the studies pass `independent=True`.
"""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray
from scipy.special import ndtr

import nonvacuous as nv

Sample = tuple[NDArray[np.float32], NDArray[np.bool_]]

N = 64
# So large a δ leaves a fault little slack to hide in.
DELTA = 0.5
FLIPPED = 0.1
# The whole population of "line": each of these images is as likely as any other.
POINTS = np.random.default_rng(0).uniform(-1, 1, (256, 2, 3)).astype(np.float32)
ABOVE = POINTS[:, 0].sum(axis=1) > POINTS[:, 1].sum(axis=1)

LINEAR = nv.MLP(())
# Few variances cost few nats, which leaves little slack too.
TWO_VARIANCES = nv.VarianceGrid(top=2, step=2, size=2, start=0)
NARROW = nv.VarianceGrid(top=-7, step=1, size=1)
ADAM = optax.adam(0.05)


def line(rng: np.random.Generator) -> Sample:
    """The label says which row of the image is brighter, but is sometimes flipped."""
    rows = rng.integers(len(POINTS), size=N)
    return POINTS[rows], ABOVE[rows] ^ (rng.uniform(size=N) < FLIPPED)


def coins(rng: np.random.Generator) -> Sample:
    """Labels that are coin tosses, on enough pixels to memorise them. Every network errs on half."""
    return rng.normal(size=(N, 6, 6)).astype(np.float32), rng.uniform(size=N) < 0.5


@functools.cache
def initial_prior(model: nn.Module, shape: tuple[int, ...], tapered: bool = False) -> nv.Prior:
    structure = {"Dense_0": nv.Taper(frequency=1, image=shape)} if tapered else None
    return nv.Prior.at_init(
        model, jax.random.key(0), input_shape=shape, grid=TWO_VARIANCES, structure=structure
    )


def learnt_prior(model: nn.Module, data: Sample, key: jax.Array, groups: Any = None) -> nv.Prior:
    return nv.Prior.learn(
        model,
        data,
        key=key,
        groups=groups,
        start=initial_prior(model, data[0].shape[1:]),
        grid=NARROW,
        optimizer=ADAM,
        steps=64,
        batch_size=4,
        decay=0.0,
        independent=True,
    )


def untrained_posterior(prior: nv.Prior, data: Any, groups: Any = None) -> nv.Posterior:
    """A posterior of the linear model that lies where training would start: on the prior."""
    objective = nv.objective(LINEAR, prior, data, groups=groups, basis=None)
    return objective.posterior(*objective.init())


def linear_weights(kernel: Any) -> dict[str, Any]:
    return {"params": {"Dense_0": {"kernel": kernel[:, None], "bias": np.zeros(1)}}}


def risk_on_line(model: nn.Module, run: nv.Run) -> float:
    if run.certificate.kind == "stochastic":
        wrong = stochastic_errors(model, run.posterior, POINTS, ABOVE)
        return float(np.mean(FLIPPED + (1 - 2 * FLIPPED) * wrong))
    logits = np.array([outputs_of(model, params, POINTS) for params in run.networks])
    agreement = np.sign(np.sign(logits).sum(axis=0)) * np.where(ABOVE, 1, -1)
    # A tie is wrong under either label.
    return float(np.mean(np.where(agreement == 0, 1, 0.5 - (0.5 - FLIPPED) * agreement)))


def stochastic_errors(model: nn.Module, posterior: nv.Posterior, x: Any, y: Any) -> NDArray[np.float64]:
    """Each example's chance of a mistake, for a model whose one logit is linear in its weights.

    That logit is Gaussian, given a dropout mask. Its moments come from whole weights that Flax runs, and so
    owe nothing to the certificate's samplers.
    """
    rate = posterior.prior.dropout
    size = x[0].size
    masks = np.array(list(itertools.product((0, 1), repeat=size)) if rate else [[1] * size])
    chances = np.where(masks, 1 - rate, rate).prod(axis=1)
    mean, deviation = (np.asarray(each, np.float64) for each in _moments(model, posterior, x, masks))
    return np.asarray(chances @ ndtr(np.where(y, -mean, mean) / deviation))


def output_moments(model: nn.Module, posterior: nv.Posterior, x: Any) -> NDArray[np.float64]:
    """The mean and the standard deviation of such a model's output, without dropout."""
    return np.array(_moments(model, posterior, x, np.ones((1, x[0].size), int)), np.float64)[:, 0]


@functools.partial(jax.jit, static_argnums=0)
def outputs_of(model: nn.Module, params: Any, x: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return jnp.ravel(jnp.asarray(model.apply(params, x)))


@functools.partial(jax.jit, static_argnums=0)
def _moments(model: nn.Module, posterior: nv.Posterior, x: Any, masks: Any) -> tuple[jax.Array, jax.Array]:
    def logits(noise: list[jax.Array], mask: jax.Array) -> Any:
        # Under dropout, a second array of noise says which of a kernel's weights are kept: here all.
        dropping = bool(posterior.prior.dropout)
        params = posterior.with_noise(
            jnp.stack([each, jnp.full_like(each, jnp.inf)]) if dropping and each.ndim > 1 else each
            for each in noise
        )
        if dropping:
            params = jax.tree.map(lambda leaf: leaf * mask[:, None] if leaf.ndim > 1 else leaf, params)
        return outputs_of(model, params, x)

    def moments(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        slopes = jax.jacfwd(logits)(zeros, mask)
        return logits(zeros, mask), jnp.sqrt(sum((each**2).reshape(len(x), -1).sum(1) for each in slopes))

    zeros = [jnp.zeros(block.noise_shape) for block in posterior.blocks]
    return jax.vmap(moments)(masks)
