"""Warm starts, bases in shared kernels, and the start of a deep network."""

import dataclasses
import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import nonvacuous as nv
from tests.support import SMALL, Built, blobs

KEY = jax.random.key(0)
KERNELS = nv.Eigenbasis(None, "kernels")


def rows_of_three(x):
    return x.reshape(len(x), 2, 3)


class Filters(eqx.Module):
    convolution: eqx.nn.Conv1d

    def __call__(self, x):
        return jnp.sum(jnp.tanh(self.convolution(x.reshape(2, 3))), axis=1)


SHARED = {
    "convolution": Built(lambda x: jnp.tanh(nn.Conv(2, (2,))(rows_of_three(x))).sum(axis=1)),
    "positions": Built(lambda x: jnp.tanh(nn.Dense(2)(rows_of_three(x))).sum(axis=1)),
    "recurrence": Built(lambda x: nn.RNN(nn.SimpleCell(2))(rows_of_three(x))[:, -1]),
    "equinox": Filters(eqx.nn.Conv1d(2, 2, 2, key=KEY)),
}


@pytest.fixture(scope="module", params=SHARED)
def shared(request, data):
    """A model whose kernels are shared, its prior, and a posterior with a basis in each."""
    model = SHARED[request.param]
    if request.param == "equinox":
        prior = nv.Prior.declared(model)
    else:
        prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    basis = nv.Eigenbasis(2, "kernels")
    return model, prior, nv.fit(model, prior, data, key=KEY, steps=100, batch_size=32, basis=basis)[0]


def test_a_shared_kernels_kl_is_that_of_the_gaussian_that_is_drawn(shared):
    _, prior, posterior = shared
    assert any(block.basis is not None for block in posterior.blocks)
    noise, unflatten = ravel_pytree([jnp.zeros(block.noise_shape) for block in posterior.blocks])

    def weights(noise):
        return ravel_pytree(posterior.with_noise(unflatten(noise)))[0]

    deviation = np.exp(float(posterior.prior_log_variance) / 2)
    shift = np.float64(weights(noise) - ravel_pytree(prior.mean)[0]) / deviation
    root = np.float64(jax.jit(jax.jacfwd(weights))(noise)) / deviation
    kl = (shift @ shift + np.sum(root**2) - len(shift)) / 2 - np.linalg.slogdet(root)[1]
    assert posterior.kl() == pytest.approx(kl, rel=1e-4)


def test_its_trials_agree_with_whole_draws_and_its_run_verifies(shared, data, tmp_path):
    model, prior, posterior = shared
    x, y = data
    certificate = nv.certify(model, prior, posterior, data, key=KEY, trials=20_000)

    def error(key):
        params = posterior.sample(key)
        logits = jax.vmap(params)(x) if isinstance(model, Filters) else model.apply(params, x)
        return jnp.mean(logits.argmax(axis=1) != y)

    errors = np.float64(jax.jit(jax.vmap(error))(jax.random.split(KEY, 1000)))
    assert certificate.empirical_error == pytest.approx(errors.mean(), abs=4 * stats.sem(errors) + 0.005)
    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.load(tmp_path, like=prior.mean).posterior.fingerprint() == posterior.fingerprint()
    assert nv.verify(tmp_path, model=model, data=data).status == "verified"


def test_a_shared_kernels_first_direction_is_where_its_inputs_vary():
    direction = np.array([2, -1, 2], np.float32) / 3
    x = np.random.default_rng(0).normal(size=(200, 2, 1)) * direction
    x = (x + np.random.default_rng(1).normal(0, 0.01, x.shape)).reshape(200, 6)
    model = SHARED["positions"]
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    objective = nv.objective(model, prior, (x, x[:, 0] > 0), basis=KERNELS)
    (basis,) = [each for each in objective.init()[1].bases if each is not None]
    assert abs(basis[:, 0] @ direction) > 0.999


class Summing(nn.Module):
    @nn.compact
    def __call__(self, total, token):
        return total + nn.Embed(20, 2)(token), None


def embedded_in_a_loop(tokens):
    loop = nn.scan(Summing, variable_broadcast="params", split_rngs={"params": False}, in_axes=1)
    return loop()(jnp.zeros((len(tokens), 2)), tokens)[0]


@pytest.mark.parametrize(
    "body",
    [
        lambda tokens: nn.Embed(20, 2)(tokens).mean(axis=1),
        lambda tokens: nn.Embed(20, 2, dtype=jnp.bfloat16)(tokens).astype(jnp.float32).mean(axis=1),
        embedded_in_a_loop,
    ],
    ids=["plain", "half precision", "loop"],
)
def test_an_embedding_keeps_its_own_axes(body):
    model = Built(body)
    tokens = np.random.default_rng(0).integers(20, size=(50, 3))
    prior = nv.Prior.at_init(model, KEY, input_shape=(3,), input_dtype=jnp.int32)
    assert nv.objective(model, prior, (tokens, tokens[:, 0] % 2), basis=KERNELS).init()[1].bases == (None,)


def test_an_empty_kernel_gets_no_basis(data):
    model = Built(lambda x: nn.Dense(2)(jnp.hstack([x, nn.Dense(0, kernel_init=nn.initializers.zeros)(x)])))
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    bases = nv.objective(model, prior, data, basis=KERNELS).init()[1].bases
    assert sum(basis is not None for basis in bases) == 1


def test_a_basis_that_does_not_fit_its_filters_is_refused(data):
    model = SHARED["convolution"]
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    objective = nv.objective(model, prior, data, basis=KERNELS)
    posterior = objective.posterior(*objective.init())
    filters, *others = posterior.blocks
    narrow = jnp.zeros((2, 6))
    wrong = dataclasses.replace(filters, basis=jnp.eye(2), shift=narrow, log_ratio=narrow)
    with pytest.raises(nv.InputError, match="do not fit"):
        dataclasses.replace(posterior, blocks=(wrong, *others)).check()


@pytest.fixture(scope="module")
def diagonal_posterior(prior, data):
    return nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=None)[0]


def started_from(start, data, **choices):
    objective = nv.objective(SMALL, start.prior, data, **choices)
    return objective.posterior(*objective.init(start))


def assert_close(found, expected, **tolerances):
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], **tolerances)


@pytest.mark.parametrize(
    "choices", [{}, {"coordinates": "raw"}, {"sampler": "weights"}], ids=["same", "raw", "other blocks"]
)
def test_a_warm_start_is_the_same_distribution(diagonal_posterior, data, choices):
    again = started_from(diagonal_posterior, data, basis=None, **choices)
    assert again.prior_log_variance == diagonal_posterior.prior_log_variance
    assert again.kl() == pytest.approx(diagonal_posterior.kl(), rel=1e-4)
    assert_close(again.mean, diagonal_posterior.mean, atol=1e-5)
    assert_close(again.variance, diagonal_posterior.variance, rtol=1e-4)


def test_a_warm_start_in_other_bases_keeps_the_mean_and_the_precision_along_them(diagonal_posterior, data):
    again = started_from(diagonal_posterior, data, basis=KERNELS)
    assert_close(again.mean, diagonal_posterior.mean, atol=1e-5)
    for old, new in zip(diagonal_posterior.blocks, again.blocks, strict=True):
        precision = np.diag(np.exp(-old.log_ratio[:, 0]))
        along = np.diag(new.basis.T @ precision @ new.basis)
        np.testing.assert_allclose(np.exp(-new.log_ratio[:, 0]), along, rtol=1e-4)


def test_a_warm_start_keeps_its_bases_where_none_is_measured_unless_none_is_wanted(prior, data):
    rotated, _ = nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=KERNELS)
    again = started_from(rotated, data, basis=nv.Eigenbasis(layers="first"))
    np.testing.assert_array_equal(again.blocks[-1].basis, rotated.blocks[-1].basis)
    assert again.kl() == pytest.approx(rotated.kl(), rel=1e-3)
    assert all(block.basis is None for block in started_from(rotated, data, basis=None).blocks)


def test_a_warm_start_is_not_confined_to_its_few_directions(prior, data):
    narrow, _ = nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=nv.Eigenbasis(2, "all"))
    assert started_from(narrow, data, basis=nv.Eigenbasis(None)).blocks[-1].basis is None


def test_fit_goes_on_from_a_posterior(diagonal_posterior, prior, data):
    _, cold = nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=None)
    _, warm = nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=None, start=diagonal_posterior)
    assert warm[0]["kl"] == pytest.approx(cold[-1]["kl"], rel=0.05)
    assert warm[0]["error"] < cold[0]["error"] / 2


def test_a_warm_start_needs_the_same_prior_and_no_variance(diagonal_posterior, prior, data):
    other = nv.Prior.at_init(SMALL, jax.random.key(7), input_shape=(6,))
    with pytest.raises(nv.InputError, match="another prior"):
        nv.fit(SMALL, other, data, key=KEY, start=diagonal_posterior)
    with pytest.raises(nv.InputError, match="own variances"):
        nv.fit(SMALL, prior, data, key=KEY, start=diagonal_posterior, variance=0.1)


def test_bases_are_measured_again_and_progress_can_see_them(prior, data):
    seen = {}

    def note(update):
        if update.posterior:
            seen[update.done] = update.posterior()

    final, _ = nv.fit(SMALL, prior, data, key=KEY, steps=100, basis=KERNELS, progress=note)
    assert seen[100].fingerprint() == final.fingerprint()

    def steps_that_changed(layer):
        bases = {step: posterior.blocks[layer].basis for step, posterior in seen.items()}
        return [step for before, step in itertools.pairwise(bases) if (bases[before] != bases[step]).any()]

    assert steps_that_changed(0) == []
    assert steps_that_changed(1) == [10, 30]


@pytest.mark.parametrize("stop", [8, 10, 40])
def test_a_run_resumes_across_a_new_measurement(prior, data, tmp_path, monkeypatch, stop):
    def interrupt(update):
        if update.done >= stop:
            raise KeyboardInterrupt

    monkeypatch.setattr("nonvacuous.training.checkpoint.Checkpoint.due", lambda self: True)
    options = {"key": KEY, "steps": 100, "basis": KERNELS}
    with pytest.raises(KeyboardInterrupt):
        nv.fit(SMALL, prior, data, **options, checkpoint=tmp_path, progress=interrupt)
    resumed, _ = nv.fit(SMALL, prior, data, **options, checkpoint=tmp_path)
    assert resumed.fingerprint() == nv.fit(SMALL, prior, data, **options)[0].fingerprint()


@pytest.mark.parametrize("structure", [None, {}])
def test_a_deep_network_leaves_its_prior(structure):
    """The prior's noise turns each sine by radians, so from the prior's variance the error stays at 2/3."""

    def deep(x):
        for _ in range(6):
            x = nn.LayerNorm(use_bias=False, use_scale=False)(jnp.sin(nn.Dense(96)(x)))
        return nn.Dense(3)(x)

    model = Built(deep)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,), structure=structure)
    _, history = nv.fit(model, prior, blobs(20_000, classes=3), key=KEY, steps=300, batch_size=50)
    assert history[-1]["error"] < 0.2


def test_a_shallow_network_on_unscaled_features_leaves_its_prior():
    x = np.random.default_rng(0).normal(size=(2000, 10))
    model = nv.MLP((32, 32))
    prior = nv.Prior.at_init(model, KEY, input_shape=(10,))
    _, history = nv.fit(model, prior, (50 * x + 128, x @ np.resize([1, -1], 10) > 0), key=KEY)
    assert history[-1]["estimate"] < 0.3
