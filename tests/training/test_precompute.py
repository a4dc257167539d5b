"""What is computed once before training gives the results of the long way."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.core.chunks import chunk_shape
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.training import precompute
from tests.support import SETTINGS, SMALL, Built, scrambled

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(9, size=(40, 5), dtype=np.int32)
DATA = (TOKENS, TOKENS[:, 0] % 2)


def adapted(tokens):
    mask, x = tokens > 0, nn.Dense(4)(nn.relu(nn.Dense(64)(nn.Embed(9, 4)(tokens))))
    value = nn.Dense(4)(x) + nn.Dense(4, name="up")(nn.Dense(1, name="down")(x))
    return nn.Dense(1, name="head")(jnp.where(mask[..., None], x * jnp.tanh(value), 0).sum(1))


MODEL = Built(adapted)
APPLY = jax.jit(MODEL.apply)


@pytest.fixture(scope="module")
def prior():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(MODEL.init, KEY, TOKENS)
    weights = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / len(leaf) ** 0.5, shapes)
    return nv.Prior.declared(weights, frozen=["Embed_0", "Dense_0", "Dense_1", "Dense_2"])


# At the end of the fixed part a position has x, a frozen value and a mask. Before it, x and the mask.
@pytest.mark.parametrize(("position_bytes", "kept"), [(1000, [4, 4, 4]), (17, [1, 4]), (16, [1])])
def test_the_latest_values_that_fit_the_budget_are_kept(prior, position_bytes, kept, monkeypatch):
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", TOKENS.size * position_bytes)
    whole, given = trace_on(MODEL, prior.mean, DATA, prior.frozen)
    rest, examples = precompute.on_precomputed_features(whole, prior, given)
    assert [leaf.size // TOKENS.size for leaf in jax.tree.leaves(examples.x)] == kept
    assert (rest is whole) == (kept == [1])
    leaves = [np.asarray(leaf) + (at in prior.free) for at, leaf in enumerate(jax.tree.leaves(prior.mean))]
    expected = APPLY(jax.tree.unflatten(jax.tree.structure(prior.mean), leaves), TOKENS)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(rest.logits, (None, 0)))(leaves, examples.x), expected, 1e-4, 1e-5
    )


def test_training_on_them_is_training_on_the_whole_model(prior, monkeypatch):
    _, quick = nv.train(MODEL, prior, DATA, key=KEY, epochs=5)
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", 0)
    _, plain = nv.train(MODEL, prior, DATA, key=KEY, epochs=5)
    assert quick[-1] == pytest.approx(plain[-1], rel=1e-3)


def test_one_run_of_the_frozen_part_serves_every_pass_and_each_has_fresh_weights(prior):
    posterior, passes = scrambled(MODEL, prior, DATA), 500
    sampler = Sampler.of("auto", trace_on(MODEL, prior.mean, DATA, prior.frozen, exact=True)[0], prior)
    assert chunk_shape(sampler, sampler.arranged(posterior), passes, "cpu")[0] == passes
    certificate = nv.certify(MODEL, prior, posterior, DATA, key=KEY, trials=passes * len(TOKENS))
    draw_logits = jax.jit(jax.vmap(lambda key: MODEL.apply(posterior.sample(key), TOKENS)))
    logits = draw_logits(jax.random.split(KEY, 10_000))
    error = np.mean((np.asarray(logits)[..., 0] > 0) != DATA[1])
    assert certificate.empirical_error == pytest.approx(error, abs=0.015)


@pytest.fixture(scope="module")
def small():
    return nv.Prior.at_init(SMALL, KEY, input_shape=(6,))


def test_projections_train_as_the_features_do_and_resume_on_the_stored_basis(
    small, data, tmp_path, monkeypatch
):
    def fit(**options):
        return nv.fit(SMALL, small, data, key=KEY, **SETTINGS, **options)

    def interrupt(update):
        if update.done:
            raise KeyboardInterrupt

    plain, plain_history = fit()
    monkeypatch.setattr(precompute, "MIN_SAVING", 0)
    projected, history = fit()
    assert projected.kl() == pytest.approx(plain.kl(), rel=0.01)
    for ours, theirs in zip(history[:3], plain_history[:3], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)

    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path, progress=interrupt)
    # Another machine may give an eigenvector the other sign.
    measure = nv.Eigenbasis.of_dense_layer
    monkeypatch.setattr(nv.Eigenbasis, "of_dense_layer", lambda *each: -measure(*each))
    assert fit(checkpoint=tmp_path)[0].fingerprint() == projected.fingerprint()


def reading_twice(x):
    return nn.Dense(1)(nn.relu(nn.Dense(6)(x)) + x)


# A row's projection has 8 + 4 + 1 floats.
@pytest.mark.parametrize(
    ("model", "rotated", "budget", "made"),
    [
        (SMALL, True, 403 * 13 * 4, True),
        (SMALL, True, 403 * 13 * 4 - 1, False),
        (SMALL, False, 1 << 30, False),
        (Built(reading_twice), True, 1 << 30, False),
    ],
    ids=["within the budget", "above it", "no basis", "read twice"],
)
def test_features_are_kept_where_projections_do_not_serve(model, rotated, budget, made, data, monkeypatch):
    monkeypatch.setattr(precompute, "MIN_SAVING", 0)
    monkeypatch.setattr(precompute, "MAX_PRECOMPUTED_BYTES", budget)
    shapes = jax.eval_shape(model.init, KEY, data[0])
    prior = nv.Prior.declared(jax.tree.map(lambda leaf: np.ones(leaf.shape), shapes))
    sampler = Sampler.of("auto", trace_on(model, prior.mean, data)[0], prior)
    bases = {1: np.eye(7, 4, dtype=np.float32)} if rotated else {}
    assert (precompute.projections(sampler, prior, bases, data[0], 1000) is not None) == made
