import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.families.scaled import Scaled
from nonvacuous.proof.posterior import Block, Slot
from tests.support import diagonal

SMOOTH = nv.Taper(frequency=1.5, units=2, image=(3, 2, 2))
SMOOTH_TRANSPOSED = dataclasses.replace(SMOOTH, transposed=True)


def layer_prior(shape, units=3, taper=None):
    rng = np.random.default_rng(0)
    weights = {"layer": {"bias": rng.normal(size=units), "kernel": rng.normal(size=shape)}}
    return nv.Prior.declared(weights, structure=None if taper is None else {"layer": taper})


def random_posterior(prior, slots, directions=None):
    rng = np.random.default_rng(1)
    blocks = []
    for slot in slots:
        shape = slot.shape(jax.tree.leaves(prior.mean))
        basis = None
        if directions is not None and len(shape) > 1:
            basis = jnp.float32(np.linalg.qr(rng.normal(size=(np.prod(shape[:-1]), directions)))[0])
            shape = (directions, shape[-1])
        blocks.append(Block(*jnp.float32(rng.normal(size=(2, *shape))), basis, slot))
    log_variance = jnp.full(prior.family.variances, prior.grid.log_variance(45))
    posterior = nv.Posterior(prior, log_variance, tuple(blocks))
    posterior.check()
    return posterior


def brute_force(posterior):
    """A draw is linear in its noise, so a weight's variance is the squared length of its gradient."""
    noise = [np.zeros(block.noise_shape, np.float32) for block in posterior.blocks]
    gradients = jax.jit(jax.jacfwd(posterior.with_noise))(noise)

    def squared_length(mean, by_block):
        return sum(np.square(each).reshape(*mean.shape, -1).sum(axis=-1) for each in by_block)

    return jax.tree.map(squared_length, posterior.prior.mean, gradients)


def assert_close(found, expected, rtol):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=rtol), found, expected)


@pytest.mark.parametrize(
    ("shape", "taper", "slots", "directions"),
    [
        pytest.param((12, 3), None, [Slot(0), Slot(1)], None, id="isotropic"),
        pytest.param((12, 3), None, [Slot(1, 0)], 4, id="basis"),
        pytest.param((3, 12), None, [Slot(1, 0, True)], 13, id="transposed, whole basis"),
        pytest.param((12, 3), nv.Taper(units=1), [Slot(1, 0)], 4, id="profile, basis"),
        pytest.param((12, 3), SMOOTH, [Slot(1, 0)], None, id="spectrum"),
        pytest.param((12, 3), SMOOTH, [Slot(1, 0)], 4, id="spectrum, basis"),
        pytest.param((3, 12), SMOOTH_TRANSPOSED, [Slot(1, 0, True)], 4, id="transposed spectrum, basis"),
        pytest.param((3, 12), SMOOTH_TRANSPOSED, [Slot(0), Slot(1)], 2, id="basis over the units"),
        pytest.param((3, 2, 2, 3), nv.Taper(1, 2), [Slot(0), Slot(1)], None, id="filters"),
        pytest.param((3, 2, 2, 3), nv.Taper(1, 2), [Slot(0), Slot(1)], 4, id="filters, basis"),
        pytest.param((3, 2, 2, 4), None, [Slot(0), Slot(1, None, True)], 4, id="transposed filters, basis"),
    ],
)
def test_variances_are_those_of_the_linear_map_that_draws(shape, taper, slots, directions):
    posterior = random_posterior(layer_prior(shape, taper=taper), slots, directions)
    assert_close(posterior.variance, brute_force(posterior), rtol=1e-4)


def test_scales_enter_the_variances():
    prior = layer_prior((4, 3))
    scales = {position: jnp.exp(leaf) for position, leaf in enumerate(jax.tree.leaves(prior.mean))}
    posterior = random_posterior(prior.resealed(family=Scaled(scales)), [Slot(1, 0)])
    assert_close(posterior.variance, brute_force(posterior), rtol=1e-4)


def test_dropout_adds_its_variance():
    posterior = random_posterior(nv.variants.with_dropout(layer_prior((4, 3)), 0.3), [Slot(0), Slot(1)])
    draws = jax.vmap(posterior.sample)(jax.random.split(jax.random.key(0), 40_000))
    assert_close(posterior.variance, jax.tree.map(lambda each: np.var(each, axis=0), draws), rtol=0.04)


def test_frozen_leaves_have_no_variance():
    prior = nv.Prior.declared(
        {"a": np.ones(2), "count": np.arange(3), "z": np.ones(1)}, frozen=["count", "z"]
    )
    variance = diagonal(prior, [np.ones(2)], [np.log([2, 3])]).variance
    assert_close(variance, {"a": np.array([2, 3]), "count": np.zeros(3), "z": np.zeros(1)}, rtol=1e-5)


def test_a_tiny_variance_is_not_lost_in_a_whole_basis():
    posterior = random_posterior(layer_prior((4, 3)), [Slot(1, 0)], directions=5)
    narrow = dataclasses.replace(posterior.blocks[0], log_ratio=jnp.full((5, 3), -30.0))
    variance = dataclasses.replace(posterior, blocks=(narrow,)).variance
    np.testing.assert_allclose(variance["layer"]["kernel"], np.exp(-30.5), rtol=1e-4)
