"""An array that the model holds under `stop_gradient` never gets noise."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import nonvacuous as nv
from tests.support import Built, diagonal

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
WEIGHTS = {"kernel": np.ones((6, 1), np.float32), "unit": np.full(6, 0.02, np.float32)}


def scaled_by(read):
    return lambda params, x: (x * read(params["unit"])) @ params["kernel"]


@jax.custom_jvp
def rounded_straight_through(unit):
    return stop_gradient(jnp.round(unit))


rounded_straight_through.defjvps(lambda tangent, result, unit: tangent)


@pytest.mark.parametrize(
    "read",
    [
        stop_gradient,
        lambda unit: stop_gradient(jnp.exp(unit)) / len(unit),
        lambda unit: stop_gradient(unit) * np.arange(6, dtype=np.float32),
        jax.jit(stop_gradient),
        jax.checkpoint(jax.jit(stop_gradient)),
        lambda unit: jax.lax.map(stop_gradient, unit),
        lambda unit: jax.lax.cond(True, stop_gradient, jnp.ones_like, unit),
        lambda unit: (jnp.sin(unit), stop_gradient(unit))[1],
    ],
)
def test_a_constant_is_named_before_training(data, read):
    with pytest.raises(nv.InputError, match=r"unit only under stop_gradient.*frozen=\['unit'\]"):
        nv.objective(scaled_by(read), nv.Prior.declared(WEIGHTS), data)


@pytest.mark.parametrize(
    "read",
    [
        lambda unit: unit + stop_gradient(jnp.round(unit) - unit),
        rounded_straight_through,
        jax.nn.softmax,
        jax.checkpoint(lambda unit: unit / stop_gradient(unit.max())),
        lambda unit: jax.lax.scan(lambda pair, _: (pair[::-1], None), (unit, jnp.ones(6)), length=1)[0][1],
        lambda unit: 1.0,
    ],
)
def test_an_array_that_has_a_gradient_or_is_never_read_passes(data, read):
    assert nv.objective(scaled_by(read), nv.Prior.declared(WEIGHTS), data, basis=None).n == len(data[1])


def test_a_backbone_under_stop_gradient_gets_no_noise_once_it_is_frozen_as_the_message_says(data):
    model = Built(lambda x: nn.Dense(1)(stop_gradient(nn.Dense(4, name="backbone")(x))))
    with pytest.raises(nv.InputError, match=r"frozen=\['params/backbone'\]"):
        nv.Prior.learn(model, data, key=KEY)
    with pytest.raises(nv.InputError, match=r"frozen=\['params/backbone'\]"):
        nv.fit(model, nv.Prior.at_init(model, KEY, input_shape=(6,)), data, key=KEY)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,), frozen=["params/backbone"])
    objective = nv.objective(model, prior, data, basis=None)
    drawn = objective.posterior(*objective.init()).sample(KEY)
    jax.tree.map(np.testing.assert_array_equal, drawn["params"]["backbone"], prior.mean["params"]["backbone"])


def test_a_posterior_with_noise_on_a_constant_still_gets_a_certificate_that_verifies(data, tmp_path):
    model, prior = scaled_by(stop_gradient), nv.Prior.declared(WEIGHTS)
    posterior = diagonal(prior, [np.zeros((6, 1)), np.ones(6)], [np.zeros((6, 1)), np.zeros(6)])
    certificate = nv.certify(model, prior, posterior, data, key=KEY, trials=403)
    assert certificate.kl == pytest.approx(3)
    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.verify(tmp_path, model=model, data=data, key=KEY)
