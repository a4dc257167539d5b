import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nonvacuous as nv
from nonvacuous.training import loop
from nonvacuous.training.batches import Batches
from tests.support import SETTINGS, SMALL, blobs, compilations

KEY = jax.random.key(0)


@given(st.integers(1, 40), st.integers(1, 50))
def test_every_example_weighs_the_same(n, size):
    batches, step, seen = Batches.plan(n, size, min(n, size), None), 0, []
    while step < batches.steps:
        end = batches.epoch_of(step)[2]
        seen.append(batches.rows(KEY, step, batches.longest_epoch)[: end - step])
        step = end
    assert np.bincount(np.concatenate(seen).ravel(), minlength=n).tolist() == [batches.size] * n


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 99))
def test_the_steps_that_open_an_epoch(n, size, step):
    batches = Batches.plan(n, size, None, 200)
    expected = [batches.epoch_of(each)[1] == each for each in range(step, step + 50)]
    assert batches.opens_an_epoch(step, 50).tolist() == expected


def test_short_epochs_share_a_call_and_train_as_they_do_alone(prior, data, monkeypatch):
    def trained():
        calls, updates = [], []
        monkeypatch.setattr(loop, "run_steps", lambda *each: calls.append(1) or compiled(*each))
        weights, history = nv.train(SMALL, prior, data, key=KEY, epochs=150, progress=updates.append)
        return len(calls), jax.tree.map(np.ndarray.tolist, jax.device_get(weights)), history, updates

    compiled = loop.run_steps
    few, *together = trained()
    monkeypatch.setattr(loop, "_SHORT_EPOCH", 0)
    many, *alone = trained()
    assert few < 25
    assert many == 150
    assert together == alone


def test_divergence_names_its_epoch_inside_a_shared_call(prior, data):
    sudden = optax.sgd(lambda step: jnp.where(step < 300, 0.01, jnp.nan))
    with pytest.raises(nv.DivergenceError, match="diverged in epoch 76:"):
        nv.train(SMALL, prior, (data[0][:400], data[1][:400]), key=KEY, epochs=150, optimizer=sudden)


def test_sgd_takes_the_steps_that_the_paper_describes(prior, data):
    x, y = data[0][:50], data[1][:50]
    weights, history = nv.train(SMALL, prior, (x, y), key=KEY, epochs=3)

    gradient = jax.grad(lambda w: jnp.mean(jnp.log1p(jnp.exp(-(2 * y - 1) * SMALL.apply(w, x)[:, 0]))))
    expected, velocity = prior.mean, jax.tree.map(jnp.zeros_like, prior.mean)
    for _ in range(3):
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradient(expected))
        expected = jax.tree.map(lambda w, v: w - 0.01 * v, expected, velocity)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), weights, expected)
    assert [(row["epoch"], row["step"]) for row in history] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.slow
def test_k_classes_retrained_from_sgd():
    model, data = nv.MLP((16,), 4), blobs(2000, 4)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    weights, _ = nv.train(model, prior, data, key=KEY)
    posterior, _ = nv.fit(model, prior, data, key=KEY, start=weights)
    bound = nv.certify(model, prior, posterior, data, key=KEY).bound
    on_new_examples = nv.certify(model, prior, posterior, blobs(2000, 4, seed=1), key=KEY).empirical_error
    assert nv.error_rate(model, weights, data) < on_new_examples < bound < 0.25


def test_the_same_key_repeats_and_a_second_run_compiles_nothing(run, data):
    def job(prior, data, key):
        nv.train(SMALL, prior, data, key=key, epochs=1)
        posterior, _ = nv.fit(SMALL, prior, data, key=key, **SETTINGS)
        return nv.certify(SMALL, prior, posterior, data, key=key)

    assert job(run.prior, data, jax.random.PRNGKey(0)) == job(run.prior, data, KEY) == run.certificate
    other = (
        nv.Prior.at_init(SMALL, jax.random.key(1), input_shape=(6,)),
        blobs(403, seed=1),
        jax.random.key(1),
    )
    with compilations() as events:
        assert job(*other) != run.certificate
        assert events == []
        jax.jit(lambda: 1)()
        assert events


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(3.0, 0.9), optax.polyak_sgd(10.0)], ids=["sgd", "needs the value"]
)
def test_other_optimisers(prior, data, optimizer):
    _, history = nv.fit(SMALL, prior, data, key=KEY, optimizer=optimizer, steps=300, loss="logistic")
    assert history[-1]["estimate"] < 0.4 < history[0]["estimate"]


@pytest.mark.slow
def test_64_bit_mode_changes_nothing(run, data):
    with jax.enable_x64(True):
        prior = nv.Prior.at_init(SMALL, jax.random.key(0), input_shape=(6,))
        doubles = data[0].astype(np.float64), data[1]
        weights, _ = nv.train(SMALL, prior, doubles, key=KEY, epochs=1)
        posterior, _ = nv.fit(SMALL, prior, doubles, key=KEY, steps=400, batch_size=50, start=weights)
        assert nv.certify(SMALL, prior, posterior, doubles, key=KEY).bound < 0.25
        again = nv.certify(SMALL, run.prior, run.posterior, doubles, key=KEY)
    assert (again.errors, again.hashes) == (run.certificate.errors, run.certificate.hashes)


@pytest.mark.parametrize("trainer", [nv.train, nv.fit])
def test_divergence_is_an_error(prior, data, trainer):
    with pytest.raises(nv.DivergenceError, match=r"epoch \d.*learning rate"):
        trainer(SMALL, prior, data, key=KEY, optimizer=optax.sgd(1e35), epochs=5)


def test_an_unknown_option_is_named(prior, data):
    with pytest.raises(TypeError, match="learning_rate"):
        nv.fit(SMALL, prior, data, key=KEY, learning_rate=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"optimizer": optax.adam}, "optimizer"),
    ],
)
def test_bad_settings_are_named(prior, data, options, message):
    with pytest.raises(nv.InputError, match=message):
        nv.fit(SMALL, prior, data, key=KEY, **options)
