import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.proof.posterior import Slot
from nonvacuous.training.coordinates import kl_estimate
from tests.support import SMALL, dense_gaussian, diagonal, scrambled


@pytest.mark.parametrize("basis", [None, nv.Eigenbasis(3), nv.Eigenbasis(None, "all")])
def test_kl_matches_dense_covariances(prior, data, basis):
    posterior = scrambled(SMALL, prior, data, basis=basis)
    columns = [column for block in posterior.blocks for column in dense_gaussian(block)]
    assert sum(len(mean) for mean, _ in columns) == 7 * 8 + 9
    dense = sum(np.trace(c) + mean @ mean - len(mean) - np.linalg.slogdet(c)[1] for mean, c in columns) / 2
    assert posterior.kl() == pytest.approx(dense, rel=1e-6)


def test_draws_have_the_covariance_that_kl_was_paid_for(prior, data):
    posterior = scrambled(SMALL, prior, data, 0.7, basis=nv.Eigenbasis(3))
    draws = jax.jit(jax.vmap(posterior.sample))(jax.random.split(jax.random.key(0), 40_000))
    layer = jax.tree.map(np.subtract, draws, prior.mean)["params"]["Dense_0"]
    whitened = np.concatenate([layer["kernel"], layer["bias"][:, None]], axis=1) / float(
        posterior.scale(posterior.blocks[0])
    )
    for unit, (mean, covariance) in enumerate(dense_gaussian(posterior.blocks[0])):
        np.testing.assert_allclose(whitened[..., unit].mean(0), mean, atol=0.04)
        np.testing.assert_allclose(np.cov(whitened[..., unit].T), covariance, atol=0.05, rtol=0.03)
    assert abs(np.corrcoef(whitened[:, 0, 0], whitened[:, 0, 1])[0, 1]) < 0.03


def test_regrouping_changes_nothing_but_the_layout(prior, data):
    apart = scrambled(SMALL, prior, data, basis=None, sampler="weights")
    joined = apart.regrouped([Slot(1, 0), Slot(3, 2)])
    assert (len(apart.blocks), len(joined.blocks)) == (4, 2)
    assert joined.kl() == pytest.approx(apart.kl(), rel=1e-12)
    ours, theirs = (q.leaves_with((block, 1.0) for block in q.blocks) for q in (joined, apart))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_kl_does_not_cancel_over_ten_million_weights():
    zeros = np.zeros(10**7, np.float32)
    prior = nv.Prior.declared([zeros])
    assert diagonal(prior, [zeros], [zeros]).kl() == 0
    close = diagonal(prior, [zeros], [zeros + 1e-6])
    assert close.kl() == pytest.approx(1e7 * 1e-12 / 4, rel=1e-4)
    assert 0 <= kl_estimate("whitened", prior.grid, zeros, zeros + 1e-6, 0.0) < 1e-4


def test_noise_is_not_rounded_away_from_bfloat16_weights():
    prior = nv.Prior.declared([jnp.ones(4000, jnp.bfloat16)])
    (draw,) = diagonal(prior, [np.zeros(4000)], [np.full(4000, 2 * np.log(1e-3))]).sample(jax.random.key(0))
    assert draw.dtype == np.float32
    assert np.std(draw) == pytest.approx(1e-3, rel=0.05)


def with_first_block(posterior, **changes):
    first, *others = posterior.blocks
    changed = dataclasses.replace(
        first, **{name: change(getattr(first, name)) for name, change in changes.items()}
    )
    return dataclasses.replace(posterior, blocks=(changed, *others))


@pytest.mark.parametrize(
    ("cheat", "message"),
    [
        (lambda q: dataclasses.replace(q, blocks=q.blocks[:1]), "exactly once"),
        (lambda q: dataclasses.replace(q, blocks=q.blocks * 2), "exactly once"),
        (lambda q: dataclasses.replace(q, prior_log_variance=q.prior_log_variance + 0.03), "on its grid"),
        (lambda q: dataclasses.replace(q, prior_log_variance=jnp.float32(4)), "on its grid"),
        (lambda q: with_first_block(q, basis=lambda basis: basis * 1.0001), "orthonormal"),
        (lambda q: with_first_block(q, log_ratio=lambda rho: rho[:1]), "do not fit"),
        (
            lambda q: with_first_block(q, shift=lambda u: u[:, :1], log_ratio=lambda rho: rho[:, :1]),
            "do not fit",
        ),
        (lambda q: with_first_block(q, log_ratio=lambda rho: rho - 200), "log-variance"),
        (lambda q: with_first_block(q, shift=lambda u: u * np.nan), "finite"),
    ],
)
def test_a_posterior_that_kl_would_not_account_for_is_refused(run, data, cheat, message):
    with pytest.raises(nv.InputError, match=message):
        nv.certify(SMALL, run.prior, cheat(run.posterior), data, key=jax.random.key(0))
