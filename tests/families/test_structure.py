import dataclasses
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import linalg, stats

import nonvacuous as nv
from nonvacuous.families.structured import Structured
from nonvacuous.inputs.adapters import as_apply
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from tests.support import SMALL, blobs, forge, scrambled

KEY = jax.random.key(0)
TINY_CNN = nv.CNN((2,), (3,), size=2, stride=1, pool=1)
TAPERS = {"Conv_0": nv.Taper(1, 1), "Dense_0": nv.Taper(2, 2, (2, 3, 2), frequency_slope=1)}


def images(n):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n)
    return (rng.normal(size=(n, 3, 4, 2)) + y[:, None, None, None] - 0.5).astype(np.float32), y


def factor(value, knee, slope):
    return 1 / math.sqrt(1 + (value / knee) ** (2 * slope))


def input_covariance(height, width, channels, knee, slope):
    """Σ s²·bbᵀ over the cosine images b, from their definition."""
    total = 0
    for i, j in itertools.product(range(height), range(width)):
        waves = [np.cos(np.pi * k * (np.arange(size) + 0.5) / size) for k, size in ((i, height), (j, width))]
        image = np.outer(*waves).ravel()
        total += factor(math.hypot(i, j), knee, slope) ** 2 * np.outer(image, image) / (image @ image)
    return np.kron(total, np.eye(channels))


def test_kl_matches_dense_covariances():
    prior = nv.Prior.at_init(TINY_CNN, KEY, input_shape=(3, 4, 2), structure=TAPERS)
    posterior = scrambled(TINY_CNN, prior, images(40), 0.5, basis=nv.Eigenbasis(5, "all"))
    posterior = dataclasses.replace(posterior, prior_log_variance=prior.grid.log_variance([95, 110, 101]))
    filters, units = (
        np.diag([factor(j, knee, 2) ** 2 for j in range(size)]) for knee, size in ((1, 2), (2, 3))
    )
    layers = [
        [filters, np.kron(input_covariance(2, 2, 2, 1, 2), filters)],
        [units, np.kron(input_covariance(2, 3, 2, 2, 1), units)],
        [np.eye(1), np.eye(3)],
    ]
    of_prior = linalg.block_diag(
        *(math.exp(v) * each for v, both in zip((0.5, -1, -0.1), layers, strict=True) for each in both)
    )

    # The weights are linear in the noise, so this is the law of what is really drawn.
    noise, unravel = ravel_pytree([jnp.zeros(block.noise_shape) for block in posterior.blocks])

    def weights(noise):
        return ravel_pytree(posterior.leaves_with(zip(posterior.blocks, unravel(noise), strict=True)))[0]

    root = np.float64(jax.jit(jax.jacfwd(weights))(noise))
    shift = np.float64(ravel_pytree(posterior.mean)[0] - ravel_pytree(prior.mean)[0])
    ratio = np.linalg.solve(of_prior, root @ root.T)
    dense = (
        np.trace(ratio) + shift @ np.linalg.solve(of_prior, shift) - len(shift) - np.linalg.slogdet(ratio)[1]
    )
    assert posterior.kl() == pytest.approx(dense / 2, rel=1e-4)


def flat_init(key):
    shapes = {"w": (5, 6), "b": (5,), "v": (5, 1)}
    return {name: jax.random.normal(jax.random.fold_in(key, ord(name)), shapes[name]) for name in shapes}


def flat_apply(params, x):
    return nn.relu(x @ params["w"].T + params["b"]) @ params["v"]


@pytest.mark.parametrize(
    ("model", "structure", "kind"),
    [
        (nv.MLP((5,), 3), {"Dense_0": nv.Taper(1, 1, (2, 3)), "Dense_1": nv.Taper(units=1)}, "local"),
        (flat_apply, {"w": nv.Taper(1, 2, (3, 1, 2), transposed=True)}, "mixed"),
    ],
)
def test_sampled_logits_are_distributed_as_under_whole_weight_draws(model, structure, kind):
    x, y = blobs(20)
    init = flat_init if model is flat_apply else model
    prior = nv.Prior.at_init(init, KEY, input_shape=(6,), structure=structure)
    posterior = scrambled(model, prior, (x, y), basis=nv.Eigenbasis(2, "all"))
    sampler = Sampler.of("auto", trace_on(model, prior.mean, (x, y), exact=True)[0], prior)
    assert sampler.description(posterior) == kind

    @jax.jit
    def both(key):
        whole = jax.vmap(lambda key: as_apply(model)(posterior.sample(key), x[:1]))(
            jax.random.split(key, 20_000)
        )
        return whole, sampler.independent(posterior, x[:1], key, 20_000)

    whole, sampled = both(KEY)
    for output in range(whole.shape[-1]):
        assert stats.ks_2samp(whole[:, 0, output], sampled[:, 0, output]).pvalue > 1e-4


@pytest.mark.slow
def test_training_without_the_silent_units_draws_what_the_whole_layer_would(data):
    model = nv.MLP((40,))
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,), structure={"Dense_0": nv.Taper(units=2)})
    objective = nv.objective(
        model, prior, data, loss=lambda logits, labels: logits[:, 0] ** 2, inequality="sqrt"
    )
    params, state = objective.init()
    params = jax.tree.map(lambda leaf: np.random.default_rng(0).normal(size=leaf.shape).astype("f"), params)
    params = params._replace(prior_offset=np.zeros(2, "f"))
    posterior = objective.posterior(params, state)
    assert (params.location[0].shape[1], posterior.blocks[0].shift.shape[1]) == (12, 40)
    x = np.repeat(data[0][:1], 50_000, axis=0)
    info = jax.jit(objective)(params, state, (x, np.zeros(len(x), int)), KEY)[1][1]
    whole = jax.jit(jax.vmap(lambda key: model.apply(posterior.sample(key), x[:1])))(
        jax.random.split(KEY, len(x))
    )
    assert float(info.loss) == pytest.approx(float(np.mean(whole**2)), rel=0.04)
    assert float(info.kl) == pytest.approx(posterior.kl(), rel=1e-5)


def test_every_choice_is_paid_for():
    knees = {nv.Taper(units=knee).units for knee in np.geomspace(1, 3444, 3000)}
    factors = [(None, 2), *itertools.product(knees, (1, 2, 4, 8))]
    shares = (
        math.exp(-nv.Taper(frequency, units, None, first, second).cost)
        for (frequency, first), (units, second) in itertools.product(factors, factors)
    )
    assert math.fsum(shares) == pytest.approx(1, abs=1e-9)
    structure, grid = {"Dense_0": nv.Taper(units=3)}, nv.VarianceGrid(size=7)
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure=structure, grid=grid, candidates=2**70)
    expected = 70 * math.log(2) + 2 * math.log(7) + 4 * math.log(2) + math.log(192)
    assert prior.selection_cost([1, 5]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"Dense_7": nv.Taper()}, "the trained layers are: Dense_0, Dense_1"),
        (lambda: {"Dense_0": 30}, "must map the names of layers to tapers"),
        (lambda: {"Dense_0": nv.Taper(2)}, "has 6 inputs"),
        (lambda: {"Dense_0": nv.Taper(2, image=(2, 2))}, "has 6 inputs"),
        (lambda: {"Dense_0": nv.Taper(image=(2, 3))}, "needs frequency="),
        (lambda: {"Dense_0": nv.Taper(units=0)}, "units must be a number from 1"),
        (lambda: {"Dense_0": nv.Taper(units=math.nan)}, "units must be a number from 1"),
        (lambda: {"Dense_0": nv.Taper(units=2, units_slope=3)}, "1, 2, 4 or 8"),
        (lambda: {"Dense_0": nv.Taper(units=2, transposed=True)}, "transposed=False"),
    ],
)
def test_a_structure_that_does_not_fit_is_refused(data, make, message):
    with pytest.raises(nv.InputError, match=message):
        nv.objective(SMALL, nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure=make()), data)


def test_a_taper_cannot_be_changed_afterwards(data):
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure={})
    layers = (prior.layers[0]._replace(taper=nv.Taper(units=2)), prior.layers[1])
    with pytest.raises(nv.InputError, match="changed after it was made"):
        nv.objective(SMALL, dataclasses.replace(prior, family=Structured(layers)), data)


def test_a_start_is_kept_where_the_prior_has_variance(data):
    structure = {"Dense_0": nv.Taper(8, 4, (2, 3), units_slope=8)}
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), structure=structure)
    start = jax.tree.map(lambda leaf: leaf + np.arange(leaf.size).reshape(leaf.shape) / 10, prior.mean)
    objective = nv.objective(SMALL, prior, data, basis=None)
    mean = objective.posterior(*objective.init(start)).mean["params"]["Dense_0"]
    for name in ("kernel", "bias"):
        wanted, centre = (each["params"]["Dense_0"][name] for each in (start, prior.mean))
        np.testing.assert_allclose(mean[name][..., :5], wanted[..., :5], atol=1e-4)
        np.testing.assert_allclose(mean[name][..., 7], centre[..., 7], atol=1e-2)


@pytest.mark.slow
def test_a_structured_cnn_is_certified_saved_and_verified(tmp_path):
    data = images(600)
    prior = nv.Prior.at_init(TINY_CNN, KEY, input_shape=(3, 4, 2), structure=TAPERS)
    posterior, _ = nv.fit(TINY_CNN, prior, data, key=KEY, steps=400, batch_size=50)
    certificate = nv.certify(TINY_CNN, prior, posterior, data, key=KEY, trials=20_000)
    assert (certificate.sampler, certificate.bound < 0.3) == ("mixed", True)
    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.load(tmp_path).prior.layers == prior.layers
    assert nv.verify(tmp_path, data=data)
    forge(tmp_path, lambda record: record["prior"]["layers"][0]["taper"].update(units=None))
    assert nv.verify(tmp_path, data=data).status == "failed"
