"""A classifier whose one output has one sign is refused, however it is written. No other is."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nonvacuous as nv
from tests.support import Built, diagonal

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
WEIGHTS = [np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)]


@jax.custom_jvp
def own_sigmoid(z):
    return 1 / (1 + jnp.exp(-z))


own_sigmoid.defjvps(lambda tangent, p, z: tangent * p * (1 - p))


def stable_sigmoid(z):
    return jnp.where(z > 0, 1 / (1 + jnp.exp(-z)), jnp.exp(z) / (1 + jnp.exp(z)))


def ending_in(last):
    return lambda params, x: last(jax.nn.relu(x) @ params[0])


ONE_SIGN = {
    "negative after its sigmoid": [
        lambda z: jax.nn.sigmoid(z[:, 0]),
        lambda z: jax.jit(jax.nn.sigmoid)(z)[:, 1:].astype(jnp.bfloat16).reshape(-1),
        lambda z: jax.checkpoint(jax.nn.sigmoid)(z).T[0],
        lambda z: jax.lax.map(jax.nn.sigmoid, z[:, 0]),
        lambda z: jax.lax.cond(z.sum() > 0, jax.nn.sigmoid, jnp.ones_like, z[:, 0]),
        lambda z: 1 - jax.nn.sigmoid(z[:, 0]),
        lambda z: jnp.nan_to_num(jax.nn.sigmoid(z[:, 0])),
        lambda z: jax.nn.sigmoid(z).mean(axis=1),
        lambda z: jax.nn.sigmoid(z) @ np.float32([0.3, 0.7]),
        lambda z: jnp.take(jax.nn.sigmoid(z), jnp.array([1]), axis=1),
    ],
    "negative": [
        lambda z: own_sigmoid(z[:, 0]),
        lambda z: stable_sigmoid(z[:, 0]),
        lambda z: (1 + jnp.tanh(z[:, 0] / 2)) / 2,
        lambda z: jax.scipy.special.ndtr(z[:, 0]),
        lambda z: jax.nn.softmax(z)[:, 1],
        lambda z: jax.nn.softmax(z[:, :1]),
        lambda z: jnp.clip(z[:, 0], 0, 1),
        lambda z: jnp.abs(z[:, 0]),
        lambda z: jnp.nan_to_num(jnp.exp(z[:, 0])),
        lambda z: z[:, 0] ** 2,
        lambda z: jnp.linalg.norm(z, axis=1),
        lambda z: (z[:, 0] > 0).astype(float),
        lambda z: z.argmax(axis=1),
    ],
    "negative after its relu": [lambda z: jax.nn.relu(z[:, 0])],
    "negative after its softplus": [lambda z: jax.nn.softplus(z[:, 0])],
    "negative after its hard_sigmoid": [lambda z: jax.nn.hard_sigmoid(z[:, 0])],
    "positive after its log_sigmoid": [lambda z: jax.nn.log_sigmoid(z[:, 0])],
    "positive after its log_softmax": [lambda z: jax.nn.log_softmax(z)[:, 1]],
}

BOTH_SIGNS = [
    lambda z: jnp.tanh(z[:, 0]),
    lambda z: jax.nn.sigmoid(z[:, 0]) - 0.5,
    lambda z: jax.nn.sigmoid(z[:, 0]) * z[:, 1],
    lambda z: jax.nn.silu(z[:, 0]),
    lambda z: jax.nn.gelu(z[:, 0]),
    lambda z: jax.nn.elu(z[:, 0]),
    lambda z: jax.nn.leaky_relu(z[:, 0]),
    lambda z: jax.nn.softplus(z[:, 0]) - 1,
    lambda z: jax.nn.softmax(z) @ np.float32([-1, 1]),
    lambda z: jnp.diff(jax.nn.log_softmax(z)),
    lambda z: jax.scipy.special.logit(jax.nn.sigmoid(z[:, 0])),
    lambda z: jnp.log(jax.nn.sigmoid(z).sum(axis=1)),
    lambda z: jnp.exp(z[:, 0]) / (z[:, 1] + 0.1),
    lambda z: 2.0 * (z[:, 0] > 0) - 1,
    lambda z: jnp.concatenate([jax.nn.sigmoid(z), z], axis=1)[:, 3],
    lambda z: jax.lax.scan(lambda total, each: (total - each, None), z[:, 0] ** 2, jnp.abs(z).T)[0],
    lambda z: z[:, 0] ** 3,
    lambda z: jnp.nan_to_num(z[:, 0]),
]


@pytest.mark.parametrize(("cause", "last"), [(cause, f) for cause in ONE_SIGN for f in ONE_SIGN[cause]])
def test_an_output_of_one_sign_is_refused(data, cause, last):
    with pytest.raises(nv.InputError, match=f"never {cause}"):
        nv.error_rate(ending_in(last), WEIGHTS, data)


@pytest.mark.parametrize("last", BOTH_SIGNS)
def test_an_output_of_both_signs_is_read_by_its_sign(data, last):
    (x, y), model = data, ending_in(last)
    outputs = np.ravel(model(WEIGHTS, x))
    assert outputs.min() < 0 < outputs.max()
    assert nv.error_rate(model, WEIGHTS, data) == pytest.approx(np.mean(outputs * (2 * y - 1) <= 0))


def test_probabilities_of_several_classes_give_the_answers_of_their_logits(data):
    found = [nv.error_rate(ending_in(last), WEIGHTS, data) for last in (jax.nn.softmax, lambda z: z)]
    assert found[0] == found[1]


def test_a_sigmoid_is_refused_in_every_library(data):
    linen = Built(lambda x: nn.sigmoid(nn.Dense(1)(nn.relu(nn.Dense(2)(x)))))
    in_nnx = nnx.Sequential(nnx.relu, nnx.Linear(6, 1, rngs=nnx.Rngs(0)), nnx.sigmoid)
    in_equinox = eqx.nn.MLP(6, "scalar", 2, 1, final_activation=jax.nn.sigmoid, key=KEY)
    for model, weights in ((linen, linen.init(KEY, data[0])), (in_nnx, in_nnx), (in_equinox, in_equinox)):
        with pytest.raises(nv.InputError, match="its sigmoid"):
            nv.fit(model, nv.Prior.declared(weights), data, key=KEY)


def test_a_sigmoid_is_refused_wherever_classes_are_read_but_serves_a_regression(data):
    model, prior = ending_in(lambda z: jax.nn.sigmoid(z[:, 0])), nv.Prior.declared(WEIGHTS)
    posterior = diagonal(prior, [np.zeros((6, 2))], [np.full((6, 2), -60)])
    for call in (
        lambda: nv.Prior.learn(model, data, key=KEY, start=prior),
        lambda: nv.objective(model, prior, data, risk=nv.risks.balanced_error()),
        lambda: nv.certify(model, prior, posterior, data, key=KEY),
        lambda: nv.predict(model, posterior, data[0], key=KEY),
        lambda: jax.jit(lambda x: nv.predict(model, posterior, x, key=KEY))(data[0]),
    ):
        with pytest.raises(nv.InputError, match="its sigmoid"):
            call()
    values = nv.predict(model, posterior, data[0], key=KEY, risk=nv.risks.absolute(1))
    np.testing.assert_allclose(values, model(WEIGHTS, data[0]), atol=1e-5)
