import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous.inputs.adapters import as_apply
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.risks.zero_one import mistakes
from tests.support import Built, blobs, dense_gaussian, scrambled

pytestmark = pytest.mark.versions


def dense(width, x, **options):
    return nn.Dense(width, **options)(x)


def twice(x):
    shared = nn.Dense(6)
    return dense(1, shared(jnp.tanh(shared(x))))


def through_variables(x):
    encoder = nn.Dense(4)
    hidden = jnp.tanh(encoder(x))
    return dense(1, hidden @ encoder.variables["params"]["kernel"].T)


def mapped(x):
    each = nn.vmap(
        nn.Dense, in_axes=1, out_axes=1, variable_axes={"params": None}, split_rngs={"params": False}
    )
    return dense(1, jnp.tanh(each(2)(x.reshape(-1, 3, 2))).sum(1))


def residual(x):
    hidden = nn.Dropout(0.5, deterministic=False)(nn.relu(dense(6, nn.LayerNorm()(x))))
    return dense(3, x + hidden)


def bias_reused(x):
    layer = nn.Dense(4)
    return dense(1, jnp.tanh(layer(x)) * layer.variables["params"]["bias"])


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x):
        row, column = (self.param(str(shape), nn.initializers.normal(), shape) for shape in ((1, 3), (3, 1)))
        return x[:, :1] * (row @ column)


# Each model, and how many of its layers may have their outputs sampled.
MODELS = {
    "mlp": (nv.MLP((5, 4), 3), 3),
    "no biases": (Built(lambda x: dense(1, nn.relu(dense(5, x, use_bias=False)), use_bias=False)[:, 0]), 2),
    "convolution": (Built(lambda x: dense(1, nn.relu(nn.Conv(2, (3,))(x[..., None])).sum(1))), 1),
    "used twice": (Built(twice), 1),
    "used through variables": (Built(through_variables), 1),
    "over positions": (Built(lambda x: dense(1, jnp.tanh(dense(2, x.reshape(-1, 3, 2))).sum(1))), 1),
    "mapped": (Built(mapped), 1),
    "residual": (Built(residual), 2),
    "a product of two parameters": (Gated(), 1),
    "bias reused": (Built(bias_reused), 2),
}


@pytest.mark.parametrize(("model", "exact_layers"), MODELS.values(), ids=MODELS)
def test_sampled_logits_are_distributed_as_under_whole_weight_draws(model, exact_layers):
    x, y = blobs(20)
    prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(6,))
    posterior = scrambled(model, prior, (x, y), basis=nv.Eigenbasis(2, "all"))
    network, _ = trace_on(model, prior.mean, (x, y), exact=True)
    assert len(network.layers) == exact_layers

    @jax.jit
    def both(noise, key):
        whole = jax.vmap(lambda noise: as_apply(model)(posterior.with_noise(noise), x[:2]))(noise)
        return whole, Sampler.of("auto", network, posterior.prior).independent(posterior, x[:2], key, 20_000)

    generator = np.random.default_rng(1)
    noise = [generator.standard_normal((20_000, *each.noise_shape), np.float32) for each in posterior.blocks]
    whole, sampled = (np.reshape(logits, (20_000, 2, -1)) for logits in both(noise, jax.random.key(1)))
    for view in (lambda logits: logits[:, 0, 0], lambda logits: logits[:, 1].sum(-1)):
        assert stats.ks_2samp(view(whole), view(sampled)).pvalue > 1e-4


@pytest.mark.parametrize("name", ["auto", "weights"])
def test_copies_of_one_example_get_independent_weights(name):
    model, x = MODELS["convolution"][0], np.ones((2, 6), np.float32)
    prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(6,))
    sampler = Sampler.of(name, trace_on(model, prior.mean, blobs(20), exact=True)[0], prior)
    draw = jax.jit(sampler.independent, static_argnums=3)
    logits = np.asarray(draw(scrambled(model, prior, blobs(20)), x, jax.random.key(0), 10_000))[..., 0]
    for first, second in ((logits[:, 0], logits[:, 1]), (logits[1:, 0], logits[:-1, 0])):
        assert abs(stats.spearmanr(first, second).statistic) < 0.04


@pytest.mark.parametrize("size", [1e-36, 1, 1e38])
@pytest.mark.usefixtures("optimised")
def test_the_noise_survives_inputs_of_any_size(size):
    model, (x, y) = nn.Dense(1, use_bias=False), blobs(20)
    prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(6,))
    (block,) = scrambled(model, prior, (x, y), basis=nv.Eigenbasis(2)).blocks
    x = x / np.abs(x[0]).max()
    first = np.float64(x[0])
    expected = [(first @ mean, np.sqrt(first @ spread @ first)) for mean, spread in dense_gaussian(block)]
    np.testing.assert_allclose(
        block.moments(jnp.asarray(x[0] * size)), size * np.transpose(expected), rtol=1e-4
    )


def test_ties_and_logits_that_are_not_finite_are_mistakes():
    one = jnp.array([1, -1, 0, np.nan, np.inf])[:, None]
    assert mistakes(one, jnp.ones(5, int)).tolist() == [False, True, True, True, True]
    assert mistakes(one, jnp.zeros(5, int)).tolist() == [True, False, True, True, True]
    three = jnp.array([[2, 1, 0], [2, 2, 0], [0, 1, 0], [np.nan] * 3, [2, np.nan, 0], [np.inf, 0, 0]])
    assert mistakes(three, jnp.zeros(6, int)).tolist() == [False, True, True, True, True, True]


def test_the_mlp_is_initialised_as_in_the_paper():
    params = nv.MLP((600, 5)).init(jax.random.key(0), jnp.zeros((1, 28, 28)))["params"]
    kernel = np.ravel(params["Dense_0"]["kernel"])
    assert kernel.size == 784 * 600
    assert stats.kstest(kernel, stats.truncnorm(-2, 2, scale=0.04).cdf).pvalue > 1e-4
    assert [set(layer["bias"].tolist()) for layer in params.values()] == [{np.float32(0.1).item()}, {0}, {0}]
