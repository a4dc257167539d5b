import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nonvacuous as nv
from nonvacuous.training.batches import Batches
from tests.support import SETTINGS, SMALL, blobs, compilations

KEY = jax.random.key(0)


@given(st.integers(1, 40), st.integers(1, 50))
def test_every_example_weighs_the_same(n, size):
    batches = Batches.plan(n, size, epochs=min(n, size))
    seen = batches.rows((0, 0), 0, batches.steps)
    assert np.bincount(seen.ravel(), minlength=n).tolist() == [batches.size] * n
    np.testing.assert_array_equal(batches.rows((0, 0), batches.steps - 1, 1), seen[-1:])


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 99))
def test_the_steps_that_open_an_epoch(n, size, step):
    batches = Batches.plan(n, size, steps=200)
    expected = [batches.epoch_of(each).first == each for each in range(step, step + 50)]
    assert batches.opens_an_epoch(step, 50).tolist() == expected


def test_short_epochs_in_one_call_train_as_streamed_ones_do_alone(prior, data, tmp_path):
    def trained(x):
        updates = []
        return nv.train(SMALL, prior, (x, data[1]), key=KEY, epochs=60, progress=updates.append), updates

    np.save(tmp_path / "x.npy", data[0])
    together, together_updates = trained(data[0])
    alone, alone_updates = trained(np.load(tmp_path / "x.npy", mmap_mode="r"))
    jax.tree.map(np.testing.assert_array_equal, together, alone)
    assert together_updates == alone_updates


def test_divergence_names_its_epoch_inside_a_shared_call(prior, data):
    sudden = optax.sgd(lambda step: jnp.where(step < 300, 0.01, jnp.nan))
    with pytest.raises(nv.DivergenceError, match=r"diverged in epoch 75:.*learning rate"):
        nv.train(SMALL, prior, data, key=KEY, epochs=150, optimizer=sudden)


def test_sgd_takes_the_steps_that_the_paper_describes(prior, data):
    x, y = data[0][:50], data[1][:50]
    weights, history = nv.train(SMALL, prior, (x, y), key=KEY, epochs=3)

    @jax.jit
    @jax.grad
    def gradient(w):
        return jnp.mean(jnp.log1p(jnp.exp(-(2 * y - 1) * SMALL.apply(w, x)[:, 0])))

    expected = jax.device_get(prior.mean)
    velocity = jax.tree.map(np.zeros_like, expected)
    for _ in range(3):
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, jax.device_get(gradient(expected)))
        expected = jax.tree.map(lambda w, v: w - 0.01 * v, expected, velocity)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), weights, expected)
    assert [(row["epoch"], row["step"]) for row in history] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.slow
def test_k_classes_retrained_from_sgd():
    model, data = nv.MLP((16,), 4), blobs(2000, 4)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    weights, _ = nv.train(model, prior, data, key=KEY)
    posterior, _ = nv.fit(model, prior, data, key=KEY, start=weights, steps=600)
    bound = nv.certify(model, prior, posterior, data, key=KEY, trials=50_000).bound
    on_new_examples = nv.certify(
        model, prior, posterior, blobs(2000, 4, seed=1), key=KEY, trials=50_000
    ).empirical_error
    assert nv.error_rate(model, weights, data) < on_new_examples < bound < 0.25


def test_the_same_key_repeats_and_a_second_run_compiles_nothing(run, data):
    def job(prior, data, key):
        nv.train(SMALL, prior, data, key=key, epochs=1)
        posterior, _ = nv.fit(SMALL, prior, data, key=key, **SETTINGS)
        return nv.certify(SMALL, prior, posterior, data, key=key)

    assert job(run.prior, data, jax.random.PRNGKey(0)) == run.certificate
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


def test_parameters_that_diverged_give_no_posterior(prior, data):
    objective = nv.objective(SMALL, prior, data, basis=SETTINGS["basis"])
    params, state = objective.init()
    with pytest.raises(nv.DivergenceError):
        objective.posterior(params._replace(prior_offset=np.float32("nan")), state)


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
