"""Two computations share compiled code only if they are certainly the same."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import nonvacuous as nv
from nonvacuous.core.identity import Identity
from nonvacuous.proof.network import trace_on
from tests.support import SMALL, Built, column_by_callback, compilations, diagonal

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(700, 2)).astype(np.float32)
# The columns agree on the rows that are spot-checked, so nothing but the trials tells the models apart.
X[np.linspace(0, len(X) - 1, 7).astype(int)] = 1
DATA = X, X[:, 0] > 0
PRIOR = nv.Prior.declared([np.full((1, 1), 0.5)])
SHARP = diagonal(PRIOR, [[[3]]], [[[-6]]])


def column_by_primitive(column):
    primitive = Primitive("column")

    def pick(x):
        return x[..., column : column + 1]

    primitive.def_impl(pick)
    primitive.def_abstract_eval(lambda x: x.update(shape=(*x.shape[:-1], 1)))
    mlir.register_lowering(primitive, mlir.lower_fun(pick, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda arrays, axes: (primitive.bind(*arrays), axes[0])
    return lambda params, x: primitive.bind(x) @ params[0]


def column_by_batching_rule(column):
    pick = jax.custom_batching.custom_vmap(lambda x: x[..., :1])
    pick.def_vmap(lambda size, batched, x: (x[..., column : column + 1], True))
    return lambda params, x: pick(x) @ params[0]


def column_by_long_array(column):
    """Printing would abridge the middle of the array, which a nested program closes over."""
    weights = np.zeros(4000, np.float32)
    weights[2000 + column] = 1
    pick = jax.checkpoint(lambda x: x @ jnp.asarray(weights)[2000:2002, None])
    return lambda params, x: pick(x) @ params[0]


@pytest.mark.parametrize(
    "reading",
    [column_by_callback, column_by_primitive, column_by_batching_rule, column_by_long_array],
    ids=["callback", "primitive", "batching rule", "long array"],
)
def test_a_model_that_can_only_guess_does_not_borrow_anothers_code(reading):
    good, useless = (nv.certify(reading(at), PRIOR, SHARP, DATA, key=KEY, trials=1) for at in (0, 1))
    assert good.errors == 0
    assert useless.errors == np.sum((X[:, 1] > 0) != DATA[1])
    assert useless.bound > 0.5


def test_predictions_and_ordinary_networks_do_not_either():
    for column in (0, 1):
        model, expected = column_by_callback(column), X[:, column] > 0
        np.testing.assert_array_equal(nv.predict(model, SHARP, X, key=KEY), expected)
        assert nv.error_rate(model, PRIOR.mean, DATA) == np.mean(expected != DATA[1])


def test_a_callback_that_reads_its_whole_batch_is_refused():
    def centred(x):
        return np.asarray(x - np.mean(x, axis=0))[..., :1]

    def model(params, x):
        shape = jax.ShapeDtypeStruct((len(x), 1), x.dtype)
        return jax.pure_callback(centred, shape, x, vmap_method="expand_dims") @ params[0]

    with pytest.raises(nv.InputError, match="other logits in a batch"):
        nv.certify(model, PRIOR, SHARP, (X[1:], DATA[1][1:]), key=KEY, trials=1)


def test_a_foreign_call_is_opaque():
    call = jax.ffi.ffi_call("somewhere", jax.ShapeDtypeStruct((2,), np.float32))
    identity = Identity.at(call, X[0])
    assert identity.opaque
    assert identity.cache_key() != identity.cache_key()


def with_gradient_times(factor, rule):
    """The same values and the same names, whatever the factor."""
    if rule == "jvp":
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, dx: (x[0], factor * dx[0]))
    else:
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, dy: (factor * dy,))
    return lambda params, x: same(x[:, :1] @ params[0])


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
def test_training_follows_each_models_own_gradient(rule):
    models = [with_gradient_times(factor, rule) for factor in (1, -1)]
    down, up = (nv.train(model, PRIOR, DATA, key=KEY, epochs=1)[0][0] for model in models)
    assert up < 0.5 < down
    # A user's own compiled step tells objectives apart by this.
    first, second = (jax.tree.structure(nv.objective(model, PRIOR, DATA, basis=None)) for model in models)
    assert first != second


@dataclasses.dataclass(eq=False)
class Dial:
    value: float


def linear(params, x):
    return x[:, :1] @ params[0]


def test_a_loss_that_has_changed_since_it_was_compiled():
    dial = Dial(1)

    def loss(logits, labels):
        return dial.value + 0 * logits[:, 0]

    for dial.value in (1, 2):
        assert (
            nv.fit(
                linear,
                PRIOR,
                DATA,
                key=KEY,
                loss=loss,
                steps=1,
                basis=None,
                sampler="weights",
                inequality="sqrt",
            )[1][0]["loss"]
            == dial.value
        )


def test_an_optimiser_that_has_changed_since_it_was_compiled():
    dial = Dial(1)
    optimizer = optax.GradientTransformation(
        lambda params: dial.value, lambda grads, state, params: ([dial.value * state - params[0]], state)
    )
    for dial.value in (2.0, 3.0):
        assert nv.train(linear, PRIOR, DATA, key=KEY, optimizer=optimizer, epochs=1)[0][0] == dial.value**2


def test_an_equal_optimiser_made_anew_compiles_nothing():
    nv.train(linear, PRIOR, DATA, key=KEY, optimizer=optax.adam(0.1), epochs=1)
    with compilations() as events:
        nv.train(linear, PRIOR, DATA, key=KEY, optimizer=optax.adam(0.1), epochs=1)
    assert events == []


def test_optimisers_whose_states_differ_only_in_their_nesting():
    plain, nested = optax.adam(0.1), optax.chain(optax.adam(0.1), optax.identity())
    ends = [
        nv.train(linear, PRIOR, DATA, key=KEY, optimizer=each, epochs=1)[0][0] for each in (plain, nested)
    ]
    assert ends[0] == ends[1] != PRIOR.mean[0]


def attending(x):
    tokens = nn.LayerNorm()(nn.Embed(9, 4)((x > 0).astype(int)))
    return nn.Dense(2)(nn.gelu(nn.MultiHeadAttention(2)(tokens)).mean(axis=1))


def convolving(x):
    return nn.Dense(2)(nn.max_pool(nn.relu(nn.Conv(2, (3,))(x[..., None])), (2,)).reshape(len(x), -1))


def looping(x):
    return nn.RNN(nn.GRUCell(2))(x[..., None])[:, -1]


@pytest.mark.parametrize("model", [SMALL, *map(Built, (attending, convolving, looping))])
@pytest.mark.parametrize("exact", [False, True])
def test_usual_layers_are_read_in_full_and_so_share_their_code(model, data, exact):
    shapes = jax.eval_shape(model.init, KEY, data[0][:1])
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    first, second = (trace_on(model, params, data, exact=exact)[0] for _ in range(2))
    assert not first.identity.opaque
    assert first == second
