"""A frozen first part runs once, in training and in the trials, and the result is the whole model's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.core.chunks import chunk_shape
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.training import features
from tests.support import Built, scrambled

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(9, size=(40, 5), dtype=np.int32)
DATA = (TOKENS, TOKENS[:, 0] % 2)


def adapted(tokens):
    mask, x = tokens > 0, nn.Dense(4)(nn.relu(nn.Dense(64)(nn.Embed(9, 4)(tokens))))
    value = nn.Dense(4)(x) + nn.Dense(4, name="up")(nn.Dense(1, name="down")(x))
    return nn.Dense(1, name="head")(jnp.where(mask[..., None], x * jnp.tanh(value), 0).sum(1))


MODEL = Built(adapted)


@pytest.fixture(scope="module")
def prior():
    return nv.Prior.declared(MODEL.init(KEY, TOKENS), frozen=["Embed_0", "Dense_0", "Dense_1", "Dense_2"])


# At the end of the fixed part a position has x, a frozen value and a mask. Before it, x and the mask.
@pytest.mark.parametrize(("position_bytes", "kept"), [(1000, [4, 4, 4]), (17, [1, 4]), (16, [1])])
def test_the_latest_values_that_fit_the_budget_are_kept(prior, position_bytes, kept, monkeypatch):
    monkeypatch.setattr(features, "MAX_PRECOMPUTED_BYTES", TOKENS.size * position_bytes)
    whole, given = trace_on(MODEL, prior.mean, DATA, prior.frozen)
    rest, examples = features.on_precomputed_features(whole, prior, given)
    assert [leaf.size // TOKENS.size for leaf in jax.tree.leaves(examples.x)] == kept
    assert (rest is whole) == (kept == [1])
    leaves = [leaf + (at in prior.free) for at, leaf in enumerate(jax.tree.leaves(prior.mean))]
    expected = MODEL.apply(jax.tree.unflatten(jax.tree.structure(prior.mean), leaves), TOKENS)
    np.testing.assert_allclose(jax.vmap(rest.logits, (None, 0))(leaves, examples.x), expected, 1e-5, 1e-6)


def test_training_on_them_is_training_on_the_whole_model(prior, monkeypatch):
    _, quick = nv.fit(MODEL, prior, DATA, key=KEY, steps=5)
    monkeypatch.setattr(features, "MAX_PRECOMPUTED_BYTES", 0)
    _, plain = nv.fit(MODEL, prior, DATA, key=KEY, steps=5)
    assert quick[-1] == pytest.approx(plain[-1], rel=1e-3)


def test_one_run_of_the_frozen_part_serves_every_pass_and_each_has_fresh_weights(prior):
    posterior, passes = scrambled(MODEL, prior, DATA), 500
    sampler = Sampler.of("auto", trace_on(MODEL, prior.mean, DATA, prior.frozen, exact=True)[0], prior)
    assert chunk_shape(sampler, sampler.arranged(posterior), passes, "cpu")[0] == passes
    certificate = nv.certify(MODEL, prior, posterior, DATA, key=KEY, trials=passes * len(TOKENS))
    logits = jax.vmap(lambda key: MODEL.apply(posterior.sample(key), TOKENS))(jax.random.split(KEY, 20_000))
    error = np.mean((np.asarray(logits)[..., 0] > 0) != DATA[1])
    assert certificate.empirical_error == pytest.approx(error, abs=0.015)
