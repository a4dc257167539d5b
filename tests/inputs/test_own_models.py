"""Unmodified models of every usual kind, against a loop over whole weight draws."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nonvacuous as nv
from tests.support import Built, blobs, scrambled, true_bound

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Dense(8)(x)
        return nn.Dense(1)(nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.Embed(5, 4)(tokens) + self.param("places", nn.initializers.normal(1), (6, 4))
        x += nn.MultiHeadDotProductAttention(2, dropout_rate=0.3, deterministic=not train)(nn.LayerNorm()(x))
        x += nn.Dense(4)(nn.gelu(nn.Dense(8)(x)))
        return nn.Dense(3)(x.mean(1))


def convolutional(x):
    return nn.Dense(3)(nn.avg_pool(jnp.tanh(nn.Conv(3, (2, 2))(x)), (1, 2)).reshape(len(x), -1))


def reused(x):
    shared = nn.Dense(6)
    return nn.Dense(1)(shared(jnp.tanh(shared(x))))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)])
        self.norm, self.drop = nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.drop(nnx.relu(self.norm(self.layers[0](x)))))


X = blobs(50)[0]
TOKENS = np.random.default_rng(0).integers(5, size=(50, 6), dtype=np.int32)
# Each model, its features, and the switches that its user predicts with.
MODELS = {
    "cnn": (Built(convolutional), X.reshape(-1, 2, 3, 1), {}),
    "batch norm": (Normalised(), X, {"train": False}),
    "transformer": (Transformer(), TOKENS, {"train": False}),
    "one layer reused": (Built(reused), X, {}),
}


def classes(logits):
    return (logits[..., 0] > 0).astype(int) if logits.shape[-1] == 1 else logits.argmax(-1)


def assert_agree(certificate, errors_by_draw):
    """Draws that each score every example are independent of each other, so their spread is honest."""
    ours = certificate.empirical_error
    spread = np.sqrt(errors_by_draw.var() / len(errors_by_draw) + ours * (1 - ours) / certificate.trials)
    assert abs(ours - errors_by_draw.mean()) < 4 * spread < 0.1 * ours


@pytest.mark.parametrize(("model", "x", "switch"), MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_the_error_is_that_of_whole_weight_draws(model, x, switch):
    grid = nv.VarianceGrid(top=-2, step=1, size=2, start=-3.5)
    prior = nv.Prior.at_init(model, KEY, input_shape=x.shape[1:], input_dtype=x.dtype, grid=grid)
    posterior = scrambled(model, prior, (x, np.zeros(len(x))), size=0.5)
    # With the mean's own answers as labels, every error is the noise's doing.
    y = classes(jax.jit(lambda params: model.apply(params, x, **switch))(posterior.mean))
    certificate = nv.certify(model, prior, posterior, (x, y), key=KEY, trials=50_000)

    def error(key):
        return jnp.mean(classes(model.apply(posterior.sample(key), x, **switch)) != y)

    assert_agree(certificate, np.asarray(jax.lax.map(error, jax.random.split(KEY, 4000), batch_size=100)))
    assert certificate.sampler == "mixed"
    first, second = (posterior.sample(jax.random.key(seed)) for seed in (1, 2))
    moved = jax.tree.map(lambda a, b: bool((a != b).all()), first, second)
    assert all(jax.tree.leaves(moved.pop("params")))
    assert not any(jax.tree.leaves(moved))


def test_batch_statistics_are_learnt_with_the_prior_then_frozen():
    (x, y), model = blobs(200), Normalised()
    prior = nv.Prior.learn(model, (x + 5, y), key=KEY, steps=150, decay=1.0)
    theirs = np.setdiff1d(np.arange(200), prior.bound_rows((np.float32(x + 5), np.int32(y))))
    layer, statistics = prior.mean["params"]["Dense_0"], prior.mean["batch_stats"]["BatchNorm_0"]
    expected = np.mean((x[theirs] + 5) @ layer["kernel"] + layer["bias"], axis=0)
    np.testing.assert_allclose(statistics["mean"], expected, atol=0.05)

    trained = jax.tree.map(lambda leaf: leaf + 0.01, prior.mean)
    with pytest.raises(nv.InputError, match="batch_stats, which is frozen"):
        nv.fit(model, prior, (x + 5, y), key=KEY, start=trained)


def test_a_model_that_always_uses_batch_statistics_is_refused():
    model = Built(lambda x: nn.Dense(1)(nn.BatchNorm(use_running_average=False)(x)))
    with pytest.raises(nv.InputError, match="changes its state"):
        nv.objective(model, nv.Prior.at_init(model, KEY, input_shape=(6,)), blobs(20))


@pytest.mark.slow
def test_an_nnx_module_is_certified_stored_and_left_unchanged(tmp_path):
    data, model = blobs(300), Net(nnx.Rngs(5))
    before = jax.tree.map(np.array, nnx.state(model, nnx.Not(nnx.RngKey)))
    start = nv.Prior.at_init(lambda key: Net(nnx.Rngs(key)), KEY)
    prior = nv.Prior.learn(model, data, key=KEY, start=start, steps=200, decay=1.0)
    posterior, _ = nv.fit(model, prior, data, key=KEY, steps=500, basis=None)
    certificate = nv.certify(model, prior, posterior, data, key=KEY, trials=3000)
    assert true_bound(certificate) <= certificate.bound < 0.25
    jax.tree.map(np.testing.assert_array_equal, before, nnx.state(model, nnx.Not(nnx.RngKey)))
    assert not model.drop.deterministic

    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.verify(tmp_path, model=model, data=data)
    drawn = nv.load(tmp_path).posterior.sample(KEY)
    nnx.update(model, drawn)
    model.eval()
    assert nv.error_rate(model, drawn, data) == pytest.approx(np.mean(model(data[0]).argmax(1) != data[1]))
    with pytest.raises(nv.InputError, match="may have been trained"):
        nv.Prior.at_init(model, KEY)


class Noisy(nnx.Module):
    def __init__(self, rngs, noise):
        self.layer, self.rngs, self.noise = nnx.Linear(6, 1, rngs=rngs), rngs, noise

    def __call__(self, x):
        return self.layer(self.noise(self.rngs.noise(), x))


def test_an_nnx_module_may_take_keys_but_not_depend_on_them():
    def certified(noise):
        model, data = Noisy(nnx.Rngs(0), noise), blobs(20)
        prior = nv.Prior.declared(model)
        return nv.certify(model, prior, scrambled(model, prior, data, basis=None), data, key=KEY, trials=1)

    assert certified(lambda key, x: x + nn.initializers.zeros(key, (6,))).n == 20
    with pytest.raises(nv.InputError, match="random numbers of its own"):
        certified(lambda key, x: x * jax.random.bernoulli(key, 0.9999))


def test_an_nnx_module_with_another_backbone_is_refused():
    model, data = Net(nnx.Rngs(0)), blobs(20)
    prior = nv.Prior.declared(model, frozen="layers/0")
    posterior = scrambled(model, prior, data, basis=None)
    with pytest.raises(nv.InputError, match="layers/0/kernel, which is frozen"):
        nv.certify(Net(nnx.Rngs(1)), prior, posterior, data, key=KEY)


def test_arrays_that_the_model_closes_over_are_printed_as_an_assumption(run, tmp_path):
    model, data = Built(lambda x: nn.Dense(1)(x @ X[:6])), blobs(20)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    posterior = scrambled(model, prior, data, basis=None)
    certificate = nv.certify(model, prior, posterior, data, key=KEY, trials=1)
    assert "holds arrays besides its parameters" in str(certificate)
    assert "holds arrays" not in str(run.certificate)
    nv.Run(dataclasses.replace(certificate, assumptions=run.certificate.assumptions), posterior).save(
        tmp_path
    )
    assert nv.verify(tmp_path, model=model, data=data).status == "failed"


def test_a_start_that_is_surely_wrong_is_not_abandoned():
    def linear(params, x):
        return x * params["weight"]

    x = np.resize(np.float32([-1, 1]), (400, 1))
    posterior, _ = nv.fit(linear, nv.Prior.declared({"weight": -2.0}), (x, x > 0), key=KEY, steps=400)
    assert posterior.mean["weight"] > 0


def headed(params, x):
    return jnp.tanh(x @ params["backbone"]) @ params["head"]["kernel"] + params["head"]["bias"]


def test_a_frozen_backbone_is_outside_kl_and_printed_as_an_assumption(tmp_path):
    data, backbone = blobs(300), np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32) / 3
    weights = {"backbone": backbone, "head": {"kernel": np.zeros((20, 1)), "bias": np.zeros(1)}}
    prior = nv.Prior.declared(weights, frozen="backbone")
    posterior = scrambled(headed, prior, data, basis=None)
    certificate = nv.certify(headed, prior, posterior, data, key=KEY, trials=3000)
    assert list(certificate.kl_by_layer) == ["head"]
    assert sum(block.shift.size for block in posterior.blocks) == 21
    assert "The frozen arrays (backbone) are outside KL" in str(certificate)
    nv.Run(certificate, posterior).save(tmp_path)
    np.testing.assert_array_equal(nv.load(tmp_path).posterior.sample(KEY)["backbone"], backbone)

    tuned = {**prior.mean, "backbone": backbone * 1.001}
    with pytest.raises(nv.InputError, match="backbone, which is frozen"):
        nv.fit(headed, prior, data, key=KEY, start=tuned)
    for forged in (dataclasses.replace(prior, mean=tuned), nv.Prior.declared(tuned, frozen="backbone")):
        with pytest.raises(nv.InputError, match=r"changed after|another prior"):
            nv.certify(headed, forged, posterior, data, key=KEY)
    with pytest.raises(nv.InputError, match="'backbon', but the parameters are: backbone"):
        nv.Prior.declared(weights, frozen="backbon")
