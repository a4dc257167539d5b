import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nonvacuous as nv
from nonvacuous.recipes.paper import PAPER
from nonvacuous.risks.smoothing import Outputs, smoothed_error
from tests.support import SMALL, blobs

KEY = jax.random.key(0)


@jax.jit
def evaluate(objective, params, state, batch):
    return jax.value_and_grad(objective, has_aux=True)(params, state, batch, KEY)


@pytest.fixture(scope="module")
def default(prior, data):
    return nv.objective(SMALL, prior, data)


@pytest.fixture(scope="module")
def paper(data):
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), grid=PAPER.grid)
    return nv.objective(SMALL, prior, data, **vars(PAPER.method))


@pytest.fixture
def three_classes():
    model = nv.MLP((), 3)
    return nv.objective(
        model, nv.Prior.at_init(model, KEY, input_shape=(6,)), blobs(403, 3), tempering_steps=0
    )


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_a_users_own_loop_with_weight_decay_reaches_a_certificate(default, prior, data):
    optimizer = optax.adamw(0.05, weight_decay=1e-3)
    params, state = default.init()
    optimizer_state = jax.jit(optimizer.init)(params)

    @jax.jit
    def descend(params, optimizer_state, grads):
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    for _ in range(500):
        (_, (state, info)), grads = evaluate(default, params, state, data)
        params, optimizer_state = descend(params, optimizer_state, grads)
    certificate = nv.certify(SMALL, prior, default.posterior(params, state), data, key=KEY)
    assert certificate.bound < 0.25
    assert certificate.bound == pytest.approx(float(info.estimate), abs=0.02)


@pytest.mark.parametrize("coordinates", ["whitened", "raw"])
def test_all_zeros_is_the_prior(prior, data, coordinates):
    objective = nv.objective(SMALL, prior, data, coordinates=coordinates)
    params, state = objective.init()
    assert not flat(params).any()
    assert objective.posterior(params, state).kl() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("name", "classes"), [("default", 2), ("paper", 2), ("three_classes", 3)])
def test_the_gradient_matches_finite_differences(name, classes, request):
    objective = request.getfixturevalue(name)
    data = blobs(403, classes)
    params, state = objective.init()
    state = state._replace(step=np.int32(5))
    rng = np.random.default_rng(0)

    def uphill(leaf, slope):
        """Every weight's step adds to the difference, which so stands clear of rounding and of kinks."""
        return np.float32(leaf + 3e-3 * np.sign(slope) * rng.uniform(0.5, 1.5, leaf.shape))

    def value_at(point):
        return float(evaluate(objective, point, state, data)[0][0])

    point = jax.tree.map(lambda leaf: np.float32(0.2 * rng.normal(size=leaf.shape)), params)
    gradient = jax.device_get(evaluate(objective, point, state, data)[1])
    for part in point._fields:
        up = point._replace(**{part: jax.tree.map(uphill, getattr(point, part), getattr(gradient, part))})
        down = jax.tree.map(lambda centre, above: 2 * centre - above, point, up)
        expected = flat(gradient) @ (flat(up) - flat(down))
        assert value_at(up) - value_at(down) == pytest.approx(expected, rel=0.01, abs=3e-7)


def test_the_papers_objective_written_out_by_hand(paper, data):
    x, y = data
    prior = paper.prior
    weights = jax.tree.map(lambda leaf: 1.5 * leaf + 0.01, prior.mean)
    params, state = paper.init(weights, variance=1e-9)
    (value, (_, info)), grads = evaluate(paper, params, state, data)

    distance = np.float64(flat(weights) - flat(prior.mean))
    lam = math.exp(-6)
    n = len(y)
    kl = np.sum((1e-9 + distance**2) / lam - 1 + math.log(lam / 1e-9)) / 2
    b = (kl + 2 * math.log(100 * math.log(0.1 / lam)) + math.log(math.pi**2 * n / (6 * 0.025))) / (n - 1)

    @jax.jit
    def loss(weights):
        return jnp.mean(jnp.log2(1 + jnp.exp(-(2 * y - 1) * SMALL.apply(weights, x)[:, 0])))

    assert info.kl == pytest.approx(kl, rel=1e-5)
    assert value == pytest.approx(float(loss(weights)) + math.sqrt(b / 2), rel=1e-4)
    from_kl = distance / lam / (n - 1) / (4 * math.sqrt(b / 2))
    expected = flat(jax.grad(loss)(weights)) + from_kl
    np.testing.assert_allclose(flat(grads.location), expected, atol=5e-4)
    assert np.abs(from_kl).max() > 5e-3


@pytest.mark.parametrize("name", ["default", "paper"])
def test_a_prior_variance_driven_past_its_grid_stays_on_it(name, request, data):
    objective = request.getfixturevalue(name)
    params, state = objective.init()
    for offset, index in ((1e4, 1), (-1e4, objective.prior.grid.size)):
        moved = jax.tree.map(lambda leaf: leaf + 0.1, params)._replace(prior_offset=jnp.float32(offset))
        (_, (_, info)), grads = evaluate(objective, moved, state, data)
        posterior = objective.posterior(moved, state)
        assert posterior.grid_index() == index
        assert info.kl == pytest.approx(posterior.kl(), rel=1e-3)
        assert np.isfinite(flat(grads)).all()


def test_zero_inputs_and_zero_variances_give_finite_gradients(data):
    # The first layer has a basis, and the second has none.
    model = nv.MLP((8,), bias=False)
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    objective = nv.objective(model, prior, data, basis=nv.Eigenbasis(3))
    params, state = objective.init(variance=jax.tree.map(jnp.zeros_like, prior.mean))
    (value, (_, info)), grads = evaluate(
        objective, params, state, (np.zeros((4, 6), np.float32), data[1][:4])
    )
    assert np.isfinite(flat((value, grads))).all()
    assert info.loss >= info.error == 1


def test_a_full_basis_starts_exactly_at_the_given_weights(prior, data):
    weights = jax.tree.map(lambda leaf: 2 * leaf + 0.05, prior.mean)
    objective = nv.objective(SMALL, prior, data, basis=nv.Eigenbasis(None, "all"))
    mean = objective.posterior(*objective.init(weights["params"])).mean
    np.testing.assert_allclose(flat(mean), flat(weights), atol=1e-6)


def test_the_basis_holds_the_leading_directions_of_the_inputs(prior, data):
    inputs = np.c_[data[0], np.ones(len(data[0]))]
    directions = np.linalg.svd(inputs / np.linalg.norm(inputs, axis=1, keepdims=True))[2][:2]
    basis = nv.objective(SMALL, prior, data, basis=nv.Eigenbasis(2)).init()[1].bases[0]
    np.testing.assert_allclose(np.abs(directions @ basis), np.eye(2), atol=1e-3)


def test_a_bad_start_is_named(default, prior):
    with pytest.warns(UserWarning, match="descend"):
        default.init(jax.tree.map(jnp.zeros_like, prior.mean))
    with pytest.raises(nv.InputError, match=r"Dense_0.*shape"):
        default.init(jax.tree.map(lambda leaf: leaf[:1], prior.mean))
    with pytest.raises(nv.InputError, match=r"lacks.*Dense_1"):
        default.init({"Dense_0": prior.mean["params"]["Dense_0"]})


@pytest.mark.parametrize(
    "choice",
    [
        {"loss": "hinge"},
        {"inequality": "vc"},
        {"basis": 3},
        {"sampler": "x"},
        {"delta": 1},
        {"constants": "x"},
    ],
)
def test_an_unknown_choice_is_named(prior, data, choice):
    with pytest.raises(nv.InputError, match=next(iter(choice))):
        nv.objective(SMALL, prior, data, **choice)


def test_ones_own_loss_and_inequality(prior, data):
    choices = {"loss": lambda logits, labels: 3.0 * labels, "inequality": lambda error, c: error + 10 * c}
    objective = nv.objective(SMALL, prior, data, **choices)
    c = math.log(200 * 2 * math.sqrt(403) / 0.035) / 403
    assert jax.jit(objective)(*objective.init(), data, KEY)[0] == pytest.approx(
        3 * data[1].mean() + 10 * c, rel=1e-5
    )


@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_the_smoothed_error_is_the_probability_of_a_mistake(outputs):
    rng = np.random.default_rng(0)
    mean, deviation = rng.normal(size=(6, outputs)), rng.uniform(0.6, 1.2, size=(6, outputs))
    labels = rng.integers(max(2, outputs), size=6)
    logits = mean + deviation * rng.normal(size=(200_000, 6, outputs))
    guesses = logits[..., 0] > 0 if outputs == 1 else logits.argmax(-1)
    ours = jax.jit(smoothed_error)(Outputs(None, jnp.array(mean), jnp.array(deviation)), jnp.array(labels))
    np.testing.assert_allclose(ours, (guesses != labels).mean(0), atol=0.005)
