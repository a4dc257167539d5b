"""The structure that `prove` chooses, as its prior shows it."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
from flax import nnx

import nonvacuous as nv
from tests.support import Built

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(600, 12, 12)).astype(np.float32)
NOISE = np.random.default_rng(1).integers(2, size=600)


class ChosenError(Exception):
    """Carries the prior out of `prove`, before any training."""


@pytest.fixture
def chosen(monkeypatch):
    def stop(model, prior, *arguments, **options):
        raise ChosenError(prior)

    def prior_for(model, x=X, y=NOISE, **options):
        with pytest.raises(ChosenError) as caught:
            nv.prove(model, (x, y), key=KEY, **options)
        return caught.value.args[0]

    monkeypatch.setattr("nonvacuous.pipeline.fit", stop)
    return prior_for


def flat(x):
    return x.reshape(len(x), -1)


def head(x):
    return nn.Dense(2, name="head")(flat(x))


def gated(x):
    value, gate = jnp.split(nn.Dense(64, name="both")(flat(x)), 2, axis=-1)
    return head(value * nn.sigmoid(gate))


def outputs_first(x):
    return head(nn.Einsum((48, 12), "bti,oi->bto")(x))


class EquinoxBody(eqx.Module):
    """One layer, which `apply(layer, x)` runs over an example's rows, and a head."""

    layer: eqx.Module
    head: eqx.nn.Linear
    apply: object = eqx.field(static=True)

    def __call__(self, x):
        return self.head(self.apply(self.layer, x))


class NnxRecurrent(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.cell = nnx.GRUCell(12, 16, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x):
        last, _ = jax.lax.scan(self.cell, jnp.zeros((len(x), 16)), x.swapaxes(0, 1))
        return self.head(last)


@pytest.mark.parametrize(
    ("model", "profiled"),
    [
        pytest.param(nv.MLP((32, 4, 32), 2), {"Dense_0", "Dense_2"}, id="wide hidden layers"),
        pytest.param(Built(lambda x: nn.Dense(40)(flat(x))), set(), id="many classes"),
        pytest.param(Built(lambda x: nn.Conv(40, (3,))(x).mean(axis=1)), set(), id="pooled classes"),
        pytest.param(Built(lambda x: head(nn.Dense(80)(x).mean(axis=1))), {"Dense_0"}, id="pooled units"),
        pytest.param(Built(lambda x: nn.RNN(nn.SimpleCell(40))(x)[:, -1]), set(), id="a state of classes"),
        pytest.param(Built(outputs_first), set(), id="inputs last"),
        pytest.param(Built(gated), set(), id="gates"),
        pytest.param(Built(lambda x: nn.Dense(32)(flat(x)).reshape(-1, 2, 16).max(-1)), set(), id="pieces"),
        pytest.param(Built(lambda x: head(nn.relu(nn.Conv(32, (3,))(x)))), {"Conv_0"}, id="filters"),
        pytest.param(Built(lambda x: head(nn.LayerNorm()(nn.Dense(32)(x)))), {"Dense_0"}, id="positions"),
        pytest.param(
            Built(lambda x: head(nn.RNN(nn.SimpleCell(32, name="cell"))(x)[:, -1])),
            {"cell/i", "cell/h"},
            id="a kernel for each gate",
        ),
        pytest.param(NnxRecurrent, set(), id="one kernel for all gates"),
    ],
)
def test_only_wide_layers_of_interchangeable_units_get_a_profile(chosen, model, profiled):
    model = (lambda key: NnxRecurrent(key)) if model is NnxRecurrent else model
    assert {layer.name for layer in chosen(model).layers if layer.taper.units} == profiled


def test_an_equinox_layers_profile_is_over_its_rows(chosen):
    prior = chosen(lambda key: eqx.nn.MLP(144, 2, 32, 1, key=key), flat(X))
    assert [(bool(layer.taper.units), layer.taper.transposed) for layer in prior.layers] == [
        (True, True),
        (False, False),
    ]


def over_rows(layer, x):
    return jax.nn.relu(jax.vmap(layer)(x)).mean(axis=0)


def recurrently(cell, x):
    return jax.lax.scan(lambda state, row: (cell(row, state), None), jnp.zeros(12), x)[0]


@pytest.mark.parametrize(
    ("make", "apply", "width", "profiled"),
    [
        (partial(eqx.nn.Linear, 12, 80), over_rows, 80, ["layer"]),
        (partial(eqx.nn.GRUCell, 12, 12), recurrently, 12, []),
        (partial(eqx.nn.MultiheadAttention, 2, 12), lambda layer, x: layer(x, x, x)[0], 12, []),
        (partial(eqx.nn.Conv1d, 12, 12, 12, padding="SAME"), lambda layer, x: layer(x)[:, 0], 12, []),
    ],
    ids=["positions", "gates", "heads", "filters"],
)
def test_a_shared_equinox_layers_profile_is_never_over_its_inputs(
    chosen, monkeypatch, make, apply, width, profiled
):
    monkeypatch.setattr("nonvacuous.training.structure._MIN_WEIGHTS", 0)
    prior = chosen(lambda key: EquinoxBody(make(key=key), eqx.nn.Linear(width, 2, key=key), apply))
    tapered = [layer for layer in prior.layers if layer.taper.units]
    assert [layer.name for layer in tapered] == profiled
    assert all(layer.taper.transposed for layer in tapered)


def test_the_mean_is_the_initialisation_and_every_choice_is_charged(chosen):
    model = nv.MLP((32,))
    prior = chosen(model, y=X.sum(axis=(1, 2)) > 0)
    jax.tree.map(np.testing.assert_array_equal, prior.mean, model.init(KEY, X[:1]))
    variances, presence, knees = 2 * np.log(200), 4 * np.log(2), 2 * np.log(48 * 4)
    assert prior.selection_cost([1, 1]) == pytest.approx(variances + presence + knees)


def cosine(i, j):
    return scipy.fft.dctn(X, axes=(1, 2), norm="ortho")[:, i, j]


@pytest.mark.parametrize("x", [X, flat(X), X[:, None], X[..., None]], ids=lambda x: str(x.shape[1:]))
def test_labels_that_follow_a_low_frequency_get_a_spectrum(chosen, x):
    taper = chosen(nv.MLP((8,)), x, cosine(0, 4) > 0).layers[0].taper
    assert (taper.frequency, taper.image) == (4, (12, 12, 1))


def test_so_does_a_quantity(chosen):
    prior = chosen(nv.MLP((8,)), y=cosine(4, 0), risk=nv.risks.absolute(cap=2))
    assert prior.layers[0].taper.frequency == 4


@pytest.mark.parametrize("y", [NOISE, X[:, 5, 5] > 0, cosine(9, 9) > 0], ids=["noise", "one pixel", "detail"])
def test_other_labels_get_none(chosen, y):
    assert chosen(nv.MLP((8,)), y=y).layers[0].taper.frequency is None


def test_a_tiny_network_on_few_examples_keeps_the_isotropic_prior(chosen):
    assert chosen(nv.MLP((8,)), X[:, 0]).layers is None


def test_labels_that_are_noise_get_no_better_than_guessing():
    y = np.random.default_rng(2).integers(3, size=600)
    run = nv.prove(nv.MLP((32,), 3), (X, y), key=KEY)
    assert run.certificate.bound >= 2 / 3
