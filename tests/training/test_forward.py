"""Training's forward pass, against whole weight draws and quadrature."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import nonvacuous as nv
from nonvacuous.proof.network import trace_on
from nonvacuous.training.forward import Forward
from nonvacuous.training.rectifier import rectified_moments
from tests.support import SETTINGS, SMALL, Built, blobs, scrambled

KEY = jax.random.key(0)
SLOPES = jax.jit(jax.jacrev(rectified_moments, (0, 1)))
TAPERED = {"Dense_0": nv.Taper(frequency=2, units=1, image=(2, 3))}


def hidden(activation, outputs=1):
    return Built(lambda x: nn.Dense(outputs)(activation(nn.Dense(5)(x))))


def skipping(x):
    units = nn.relu(nn.Dense(5)(x))
    return nn.Dense(1)(units + units.mean())


def forward_of(model, prior, name="moments"):
    return Forward.of(name, trace_on(model, prior.mean, blobs(20))[0], prior)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (-3, 2), (0.7, 0.2), (50, 0.01), (-50, 0.01)])
def test_the_moments_of_a_relu_and_their_slopes_against_quadrature(mean, deviation):
    def true(mean, variance):
        scale = np.sqrt(variance)
        kink = np.clip(-mean / scale, -11, 11)

        def expected(function):
            def weighted(z):
                return function(max(mean + scale * z, 0)) * stats.norm.pdf(z)

            return integrate.quad(weighted, -12, 12, points=[kink], epsabs=1e-13, epsrel=1e-13)[0]

        first = expected(lambda unit: unit)
        return np.array([first, expected(lambda unit: (unit - first) ** 2)])

    point = np.array([mean, deviation**2], np.float64)
    steps = np.diag(1e-3 * deviation ** np.array([1, 2]))
    slopes = np.transpose([(true(*point + step) - true(*point - step)) / (2 * step.sum()) for step in steps])
    np.testing.assert_allclose(rectified_moments(*np.float32(point)), true(*point), 1e-4, 1e-6)
    np.testing.assert_allclose(SLOPES(*np.float32(point)), slopes, 1e-3, 1e-4)


def test_a_unit_without_noise_is_a_relu_with_finite_slopes():
    mean, variance = jnp.array([-2.0, 0, 3]), jnp.zeros(3)
    np.testing.assert_allclose(rectified_moments(mean, variance), [[0, 0, 3], [0, 0, 0]], atol=1e-6)
    assert np.isfinite(SLOPES(mean, variance)).all()


@pytest.mark.parametrize(
    ("model", "structure", "basis"),
    [
        (SMALL, TAPERED, nv.Eigenbasis(2, "all")),
        (nv.MLP((5, 4), bias=False), None, None),
    ],
    ids=["tapered", "deep"],
)
@pytest.mark.versions
def test_the_output_has_the_mean_and_variance_of_whole_weight_draws(model, structure, basis):
    x, y = blobs(20)
    draws = 100_000
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,), structure=structure)
    posterior = scrambled(model, prior, (x, y), basis=basis)
    run = forward_of(model, prior)

    @jax.jit
    def both(key):
        whole = jax.vmap(lambda key: model.apply(posterior.sample(key), x[0][None]))(
            jax.random.split(key, draws)
        )
        return whole, run(posterior, jnp.tile(x[0], (draws, 1)), key)

    whole, (_, mean, deviation) = jax.tree.map(np.float64, both(KEY))
    # Only an earlier hidden layer leaves any noise in them.
    assert (np.ptp(mean) < 1e-5) == (len(model.hidden) == 1)
    assert mean.mean() == pytest.approx(whole.mean(), abs=0.02 * whole.std())
    assert mean.var() + np.mean(deviation**2) == pytest.approx(whole.var(), rel=0.05)


@pytest.mark.parametrize(
    ("model", "found"),
    [
        (hidden(nn.relu), True),
        (hidden(lambda x: jnp.maximum(0, x)), True),
        (hidden(lambda x: jnp.maximum(x, 1)), False),
        (hidden(nn.relu6), False),
        (hidden(nn.gelu), False),
        (hidden(nn.relu, outputs=3), False),
        (hidden(lambda x: nn.relu(x.repeat(2, axis=1))), False),
        (Built(skipping), False),
    ],
)
@pytest.mark.versions
def test_only_a_relu_that_feeds_one_output_is_integrated_out(model, found):
    shapes = jax.eval_shape(model.init, KEY, np.ones((1, 6)))
    prior = nv.Prior.declared(jax.tree.map(lambda leaf: np.ones(leaf.shape), shapes))
    assert (forward_of(model, prior).rectifier is not None) == found
    assert forward_of(model, prior, "auto").rectifier is None


def test_training_without_noise_is_as_tight(run, prior, data):
    posterior, history = nv.fit(SMALL, prior, data, key=KEY, **SETTINGS, sampler="moments")
    certificate = nv.certify(SMALL, prior, posterior, data, key=KEY)
    assert certificate.bound < run.certificate.bound + 0.005
    assert history[-1]["error"] == pytest.approx(certificate.empirical_error, abs=0.03)


def test_the_trials_never_use_moments(run, data):
    with pytest.raises(nv.InputError, match="sampler"):
        nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, sampler="moments")
