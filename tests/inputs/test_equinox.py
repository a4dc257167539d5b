"""Which Equinox modules are taken, and the error that each of the others gets."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv

KEY = jax.random.key(0)
pytestmark = pytest.mark.versions


class Net(eqx.Module):
    """It has dropout, whole numbers, a Python number, a function, and every switch."""

    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array
    noise: float

    def __init__(self, key, noise=0.0):
        self.body = eqx.nn.MLP(6, "scalar", 8, 1, key=key)
        self.dropout = eqx.nn.Dropout(0.3)
        self.order = jnp.arange(6)[::-1]
        self.noise = noise

    def __call__(self, x, train, *, key, inference=False):
        assert train != inference
        assert x.shape == (6,)
        logit = self.body(self.dropout(x[self.order], key=key))
        return logit + self.noise * jax.random.normal(key) if self.noise else logit


class Built(eqx.Module):
    """A module from any parts, and a function (parts, example) that calls them."""

    parts: object
    call: object = eqx.field(static=True)

    def __call__(self, x):
        return self.call(self.parts, x)


class Counter(eqx.Module):
    layer: eqx.nn.Linear
    calls: eqx.nn.StateIndex

    def __init__(self):
        self.layer = LINEAR
        self.calls = eqx.nn.StateIndex(jnp.zeros(()))

    def __call__(self, x, state):
        return self.layer(x), state.set(self.calls, state.get(self.calls) + 1)


class DropsItsState(Counter):
    def __call__(self, x, state):
        return self.layer(x)


class Uncallable(eqx.Module):
    layer: eqx.nn.Linear


class Compiled(Uncallable):
    @eqx.filter_jit
    def __call__(self, x, *, key):
        return self.layer(x)


class StaticSwitch(Uncallable):
    inference: bool = eqx.field(static=True, default=False)

    def __call__(self, x):
        return self.layer(x)


LINEAR = eqx.nn.Linear(6, 2, key=KEY)


def normalised(key):
    first, last = jax.random.split(key)
    return eqx.nn.Sequential(
        [
            eqx.nn.Linear(6, 4, key=first),
            eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode="batch"),
            eqx.nn.Dropout(0.1),
            eqx.nn.Linear(4, 2, key=last),
        ]
    )


def recurrent(cell, x):
    return jax.lax.scan(lambda hidden, step: (cell(step, hidden), None), jnp.zeros(2), x.reshape(2, 3))[0]


def test_a_module_goes_through_the_whole_library(data, tmp_path):
    x, y = data
    model = Net(jax.random.key(9))
    prior = nv.Prior.at_init(Net, KEY)
    posterior, _ = nv.fit(model, prior, data, key=KEY, steps=400, basis=None)
    certificate = nv.certify(model, prior, posterior, data, key=KEY)
    assert certificate.bound < 0.3
    assert certificate.sampler == "local"

    def error(key):
        drawn = eqx.nn.inference_mode(eqx.combine(posterior.sample(key), model))
        logits = jax.vmap(lambda row: drawn(row, False, key=None, inference=True))(x)
        return jnp.mean((logits > 0) != y)

    by_whole_draws = jax.jit(jax.vmap(error))(jax.random.split(KEY, 500))
    assert by_whole_draws.mean() == pytest.approx(certificate.empirical_error, abs=0.005)
    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.verify(tmp_path, model=model, data=data, key=KEY)
    expected = nv.predict(model, posterior, x, key=KEY)
    for loaded in (nv.load(tmp_path), nv.load(tmp_path, like=model)):
        np.testing.assert_array_equal(nv.predict(model, loaded.posterior, x, key=KEY), expected)


def test_a_state_is_learnt_on_the_priors_rows_and_then_frozen(data, tmp_path):
    x, y = data
    make = eqx.nn.make_with_state(normalised)
    model = make(jax.random.key(9))
    start = nv.Prior.at_init(make, KEY)
    prior = nv.Prior.learn(model, (x + 5, y), key=KEY, start=start, steps=300, decay=0)

    module, state = eqx.combine(prior.mean, model)
    first, norm, _, _ = module.layers
    running_mean, _ = state.get(norm.batch_state_index)
    np.testing.assert_allclose(running_mean, jax.vmap(first)(x + 5).mean(axis=0), atol=0.2)
    assert prior.frozen == (6, 7, 8)

    def answer(row):
        logits, _ = eqx.nn.inference_mode(module)(row, state)
        return logits.argmax()

    run = nv.deterministic.holdout(model, prior, (x + 5, y))
    assert run.certificate.bound < 0.1
    assert "frozen arrays" in str(run.certificate)
    np.testing.assert_array_equal(nv.deterministic.predict(model, run, x + 5), jax.vmap(answer)(x + 5))
    run.save(tmp_path)
    assert nv.verify(tmp_path, model=model, data=(x + 5, y))
    with pytest.raises(nv.InputError, match="which is frozen"):
        nv.fit(model, start, (x + 5, y), key=KEY, start=prior.mean)


TAKEN = {
    "convolution": Built(eqx.nn.Conv1d(1, 2, 6, key=KEY), lambda layer, x: layer(x[None])[:, 0]),
    "attention": Built(
        eqx.nn.MultiheadAttention(1, 2, dropout_p=0.5, key=KEY),
        lambda layer, x: layer(x.reshape(3, 2), x.reshape(3, 2), x.reshape(3, 2))[0],
    ),
    "recurrent": Built(eqx.nn.GRUCell(3, 2, key=KEY), recurrent),
    "shared": Built(
        eqx.nn.Shared((LINEAR, LINEAR), lambda both: both[1].weight, lambda both: both[0].weight),
        lambda shared, x: shared()[0](x) + shared()[1](x**2),
    ),
    "NumPy and other leaves": Built(
        (np.ones((2, 6), np.float32), np.arange(6) % 2 == 0, "text", None),
        lambda parts, x: (parts[0] * parts[1]) @ x * jnp.array([1, -1]),
    ),
}


@pytest.mark.parametrize("model", TAKEN.values(), ids=TAKEN)
def test_a_module_is_certified_as_its_user_calls_it(data, model):
    x, y = data
    logits = jax.jit(jax.vmap(lambda row: eqx.nn.inference_mode(model)(row)))(x)
    certificate = nv.deterministic.holdout(model, nv.Prior.declared(model), data).certificate
    assert certificate.errors == np.sum(np.argmax(logits, axis=1) != y)


def test_a_compiled_call_gets_its_key(data):
    model = Compiled(LINEAR)
    assert nv.error_rate(model, model, data) == nv.error_rate(LINEAR, LINEAR, data)


def test_a_module_may_be_the_parameters_of_a_function(data):
    apply = eqx.filter_jit(lambda params, x: jax.vmap(params)(x))
    assert nv.error_rate(apply, LINEAR, data) == nv.error_rate(LINEAR, LINEAR, data) > 0


REFUSED = {
    "needs a state": lambda: normalised(KEY),
    "Pass the pair": lambda: eqx.nn.make_with_state(normalised)(KEY)[0],
    "changes its state": eqx.nn.make_with_state(Counter),
    r"return the pair \(logits, state\)": eqx.nn.make_with_state(DropsItsState),
    "random numbers of its own": lambda: Net(KEY, noise=1e-9),
    "is a random key": lambda: Built((LINEAR, KEY), lambda parts, x: parts[0](x)),
    "not complex64": lambda: Built(jnp.ones((2, 6), jnp.complex64), lambda weights, x: abs(weights @ x)),
    "it returns tuple": lambda: Built(LINEAR, lambda layer, x: (layer(x), x)),
    r"it returns \(1, 3, 2\)": lambda: Built(LINEAR, lambda layer, x: jnp.stack([layer(x)] * 3)),
    "cannot be static": lambda: StaticSwitch(LINEAR),
    "has no __call__": lambda: Uncallable(LINEAR),
}


@pytest.mark.parametrize(("message", "make"), REFUSED.items())
def test_a_module_that_cannot_be_certified_is_told_why(data, message, make):
    model = make()
    with pytest.raises(nv.InputError, match=message):
        nv.deterministic.holdout(model, nv.Prior.declared(model), data)


def test_weights_that_may_have_been_trained_are_refused(data):
    model = Net(KEY)
    with pytest.raises(nv.InputError, match="An Equinox module already holds weights"):
        nv.Prior.at_init(model, KEY)
    with pytest.raises(nv.InputError, match="same weights"):
        nv.Prior.at_init(lambda key: model, KEY)
    with pytest.raises(nv.InputError, match="differs from the prior in body/layers/0"):
        nv.deterministic.holdout(Net(jax.random.key(1)), nv.Prior.declared(model, frozen="layers/0"), data)
