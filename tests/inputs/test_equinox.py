import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from tests.support import SETTINGS

KEY = jax.random.key(0)
pytestmark = pytest.mark.versions


class Net(eqx.Module):
    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    noise: float

    def __init__(self, key, noise=0.0):
        self.body, self.dropout = eqx.nn.MLP(6, "scalar", 8, 1, key=key), eqx.nn.Dropout(0.3)
        self.order, self.noise = jnp.arange(6)[::-1], noise

    def __call__(self, x, train, *, key, inference=False):
        assert train != inference
        assert x.shape == (6,)
        logit = self.body(self.dropout(x[self.order], key=key))
        return logit + self.noise * jax.random.normal(key) if self.noise else logit


def test_a_module_goes_through_the_whole_library(data, tmp_path):
    model, prior = Net(jax.random.key(9)), nv.Prior.at_init(Net, KEY)
    posterior, _ = nv.fit(model, prior, data, key=KEY, **SETTINGS)
    made = nv.certify(model, prior, posterior, data, key=KEY)
    assert (made.bound < 0.2, made.sampler, len(posterior.blocks)) == (True, "local", 2)

    def error(key):
        drawn = eqx.nn.inference_mode(eqx.combine(posterior.sample(key), model))
        return jnp.mean(
            (jax.vmap(lambda x: drawn(x, False, key=None, inference=True))(data[0]) > 0) != data[1]
        )

    assert jax.jit(jax.vmap(error))(jax.random.split(KEY, 500)).mean() == pytest.approx(
        made.empirical_error, abs=0.005
    )
    nv.Run(made, posterior).save(tmp_path)
    assert nv.verify(tmp_path, model=model, data=data, key=KEY)
    for loaded in (nv.load(tmp_path), nv.load(tmp_path, like=model)):
        np.testing.assert_array_equal(
            *(nv.predict(model, each, data[0], key=KEY) for each in (posterior, loaded.posterior))
        )


@pytest.mark.slow
def test_a_prior_is_learnt_with_dropout(data):
    model = Net(KEY)
    prior = nv.Prior.learn(model, data, key=KEY, start=nv.Prior.at_init(Net, KEY), steps=300, decay=0)
    assert nv.deterministic.holdout(model, prior, data).certificate.bound < 0.1


def test_what_would_escape_the_certificate_is_refused(data):
    model = Net(KEY)
    with pytest.raises(nv.InputError, match="An Equinox module already holds weights"):
        nv.Prior.at_init(model, KEY)
    with pytest.raises(nv.InputError, match="same weights"):
        nv.Prior.at_init(lambda key: model, KEY)
    with pytest.raises(nv.InputError, match="random numbers of its own"):
        nv.deterministic.holdout(Net(KEY, noise=1e-9), nv.Prior.declared(model), data)
    with pytest.raises(nv.InputError, match="differs from the prior in body/layers/0"):
        nv.deterministic.holdout(Net(jax.random.key(1)), nv.Prior.declared(model, frozen="layers/0"), data)


def test_a_module_may_still_be_the_parameters_of_a_function(data):
    linear = eqx.nn.Linear(6, 2, key=KEY)
    apply = eqx.filter_jit(lambda params, x: jax.vmap(params)(x))
    assert nv.error_rate(apply, linear, data) == nv.error_rate(linear, linear, data) > 0
