import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import ndimage, signal

import nonvacuous as nv
from nonvacuous.inputs.description import describe_model
from nonvacuous.inputs.examples import Examples
from nonvacuous.models.images import Distortion, resampled
from nonvacuous.models.registry import rebuild
from nonvacuous.proof.network import trace_on
from nonvacuous.training.precompute import on_precomputed_features
from tests.support import SMALL

KEY = jax.random.key(0)
X = np.random.default_rng(0).uniform(size=(20, 9, 12, 2)).astype(np.float32)
Y = np.arange(20) % 2


@pytest.mark.parametrize("pooling", ["average", "max"])
def test_the_cnn_against_scipy(pooling):
    model = nv.CNN((3,), (), 4, size=3, stride=2, pool=2, pooling=pooling)
    variables = jax.tree.map(lambda leaf: leaf + 0.1, jax.jit(model.init)(KEY, X))
    conv, dense = (jax.tree.map(np.float64, variables["params"][name]) for name in ("Conv_0", "Dense_0"))
    maps = np.dstack([signal.correlate(X[0], conv["kernel"][..., k], "valid") for k in range(3)])[::2, ::2]
    maps, pool = np.maximum(maps + conv["bias"], 0), np.max if pooling == "max" else np.mean
    pooled = [pool(maps[i : i + 2, j : j + 2], axis=(0, 1)) for i in (0, 2) for j in (0, 2)]
    expected = np.ravel(pooled) @ dense["kernel"] + dense["bias"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, X[:1])[0], expected, rtol=1e-4)


@functools.partial(jax.jit, static_argnums=0)
def _dense_layers_input(model, x):
    def skip_dense(call, arguments, options, context):
        return arguments[0] if isinstance(context.module, nn.Dense) else call(*arguments, **options)

    with nn.intercept_methods(skip_dense):
        return model.apply({}, x)


def features(model, x):
    """What a filter bank gives its dense layer."""
    return np.asarray(_dense_layers_input(model, x))


def test_the_bank_tells_edges_by_their_direction():
    ramp = np.tile(np.arange(16, dtype=np.float32) / 16, (16, 1))
    found = features(nv.FilterBank(), np.stack([ramp, ramp.T, ramp[:, ::-1], ramp.T[::-1]]))
    assert found.reshape(4, 16, 4, 4)[:, :8, 1, 1].argmax(axis=1).tolist() == [0, 2, 4, 6]
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 4, rtol=1e-3)


def test_the_upright_bank_ignores_slant_size_and_place():
    rows, columns = np.indices((28, 28)) - 13.5

    def ring(down, across, size, slant):
        radius = np.hypot(rows - down, 1.4 * (columns - across - slant * (rows - down))) / size
        return np.exp(-(((radius - 1) / 0.25) ** 2))

    x = np.float32([ring(0, 0, 8, 0), ring(2, -3, 6, 0.4), np.zeros((28, 28)), -np.eye(28)])
    plain, upright = (features(nv.FilterBank(upright=each, gamma=0.9), x) for each in (False, True))
    assert np.linalg.norm(upright[0] - upright[1]) < np.linalg.norm(plain[0] - plain[1]) / 10
    assert np.isfinite(upright).all()


def test_resampling_against_scipy():
    matrix, move, middle = np.array([[0.9, 0.2], [-0.3, 1.1]]), np.array([0.7, -1.2]), np.array([4, 5.5])
    expected = ndimage.affine_transform(
        X[0, ..., 1], matrix, middle + move - matrix @ middle, order=1, mode="grid-constant"
    )
    np.testing.assert_allclose(
        jax.jit(resampled)(X[0], matrix, move[:, None, None])[..., 1], expected, atol=1e-5
    )
    np.testing.assert_allclose(jax.jit(Distortion(0, 0, 0, 0))(KEY, X), X, atol=1e-5)
    first, second = jax.jit(Distortion())(KEY, X[[0, 0]])
    assert np.abs(first - second).mean() > 0.05


@pytest.mark.parametrize("model", [nv.CNN((2,), (3,), size=3), nv.FilterBank(3, 2, gamma=0.5)])
def test_a_built_in_model_is_rebuilt_only_for_its_own_parameters(model):
    params = jax.eval_shape(model.init, KEY, X)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), params)
    assert rebuild(describe_model(model), X.shape[1:], params) == model
    for change in ({"outputs": 7}, {"name": "os.system"}, {"stride": 0}, {"parent": None}):
        with pytest.raises(nv.InputError):
            rebuild(describe_model(model) | change, X.shape[1:], params)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nv.CNN(), (784,), "must be an image"),
        (nv.CNN(), (8, 8), "too small"),
        (nv.FilterBank(), (3, 9), "smaller"),
    ],
)
def test_examples_that_are_no_images_or_too_small(model, shape, message):
    with pytest.raises(nv.InputError, match=message):
        nv.Prior.at_init(model, KEY, input_shape=shape)


@pytest.mark.parametrize(
    ("model", "frozen", "shape"),
    [
        (nv.CNN((2,), (3,), size=3), "Conv_0", (1, 2)),
        (nv.MLP((3,)), "Dense_0", (1, 3)),
        (SMALL, (), (9, 12, 2)),
    ],
)
def test_training_skips_a_fixed_front_and_computes_the_same(model, frozen, shape):
    prior = nv.Prior.at_init(model, KEY, input_shape=X.shape[1:], frozen=frozen)
    rest, examples = on_precomputed_features(
        trace_on(model, prior.mean, (X, Y), prior.frozen)[0], prior, Examples(X, Y)
    )
    assert examples.x.shape[1:] == shape
    leaves = [leaf + (at in prior.free) for at, leaf in enumerate(jax.tree.leaves(prior.mean))]
    expected = model.apply(jax.tree.unflatten(jax.tree.structure(prior.mean), leaves), X)
    np.testing.assert_allclose(jax.vmap(rest.logits, (None, 0))(leaves, examples.x), expected, rtol=1e-5)


def test_augmentation_reaches_only_the_priors_rows():
    seen, x = set(), np.arange(40, dtype=np.float32)[:, None]

    def augment(key, batch):
        jax.debug.callback(lambda rows: seen.update(np.ravel(rows).tolist()), batch)
        return 0 * batch

    data = Examples(x, np.arange(40, dtype=np.int32) % 2)
    prior = nv.Prior.learn(SMALL, data, key=KEY, steps=3, decay=0, augment=augment)
    assert seen == set(range(40)) - set(prior.bound_rows(data).tolist())
    # Inputs of 0 give the first kernel no gradient.
    kernels = (each["params"]["Dense_0"]["kernel"] for each in (prior.mean, SMALL.init(KEY, x)))
    np.testing.assert_array_equal(*kernels)
    with pytest.raises(nv.InputError, match="augment turns a batch"):
        nv.Prior.learn(SMALL, data, key=KEY, steps=3, augment=lambda key, batch: batch[:1])


def colour_features(x, **settings):
    return features(nv.FilterBank(colour=True, stride=6, **settings), x)


@pytest.mark.parametrize("width", [32, 25])
def test_mirrored_features_are_the_mean_over_an_image_and_its_mirror_image(width):
    powers = np.reshape([1, 2, 4], (3, 1, 1, 1))
    x = np.float32(np.random.default_rng(0).uniform(size=(3, 18, width, 3)) ** powers)
    both = colour_features(np.concatenate([x, x[:, :, ::-1]]))
    mean = both[:3] + both[3:]
    mean *= 4 / np.linalg.norm(mean, axis=1, keepdims=True)
    mirrored = colour_features(x, mirror=True)
    np.testing.assert_allclose(mirrored @ mirrored.T, mean @ mean.T, rtol=1e-3)
    assert mirrored.shape[1] < 0.7 * mean.shape[1]
    assert np.abs(both[:3] - both[3:]).max() > 0.01


def test_a_colour_bank_is_rebuilt_and_a_grey_one_is_described_as_ever():
    model, x = nv.FilterBank(10, stride=6, colour=True, mirror=True), np.zeros((1, 32, 25, 3), np.float32)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), jax.eval_shape(model.init, KEY, x))
    assert rebuild(describe_model(model), x.shape[1:], params) == model
    assert not describe_model(nv.FilterBank()).keys() & {"colour", "mirror"}


def test_colour_keeps_hue_apart_from_brightness():
    x = np.random.default_rng(0).uniform(size=(1, 12, 12, 3)).astype(np.float32)
    first, swapped = colour_features(np.concatenate([x, x[..., ::-1]]))
    # Edges and two widths of ridges, at four positions. Then the colour edges and the hues, at one.
    brightness, colour = slice(3 * 8 * 4), slice(96, 96 + 16 + 4)
    assert np.corrcoef(first[brightness], swapped[brightness])[0, 1] > 0.99999
    assert np.corrcoef(first[colour], swapped[colour])[0, 1] < 0.95
    with pytest.raises(nv.InputError, match="red, green and blue"):
        colour_features(x[..., 0])
    with pytest.raises(nv.InputError, match="needs colour=True"):
        nv.FilterBank(mirror=True)
