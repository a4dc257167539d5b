import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import nonvacuous as nv
from nonvacuous.recipes.paper import PAPER
from nonvacuous.risks.smoothing import Outputs, smoothed_error
from tests.support import SMALL, blobs

KEY = jax.random.key(0)


@jax.jit
def evaluate(objective, params, state, batch):
    return jax.value_and_grad(objective, has_aux=True)(params, state, batch, KEY)


def test_a_users_own_loop_with_weight_decay_reaches_a_certificate(prior, data):
    objective, optimizer = nv.objective(SMALL, prior, data), optax.adamw(0.05, weight_decay=1e-3)
    params, state = objective.init()

    def step(carry, key):
        params, state, optimizer_state = carry
        (_, (state, info)), grads = jax.value_and_grad(objective, has_aux=True)(params, state, data, key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), state, optimizer_state), info

    (params, state, _), info = jax.lax.scan(
        step, (params, state, optimizer.init(params)), jax.random.split(KEY, 500)
    )
    certificate = nv.certify(SMALL, prior, objective.posterior(params, state), data, key=KEY)
    assert certificate.bound < 0.25
    assert certificate.bound == pytest.approx(float(info.estimate[-1]), abs=0.02)


@pytest.mark.parametrize("coordinates", ["whitened", "raw"])
def test_all_zeros_is_the_prior(prior, data, coordinates):
    objective = nv.objective(SMALL, prior, data, coordinates=coordinates)
    params, state = objective.init()
    assert not ravel_pytree(params)[0].any()
    assert objective.posterior(params, state).kl() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("outputs", "choices"),
    [(1, {}), (3, {"tempering_steps": 0}), (3, {"loss": "cross-entropy"}), (1, vars(PAPER.method))],
)
def test_the_gradient_matches_finite_differences(outputs, choices):
    model, data = nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(outputs)]), blobs(40, max(2, outputs))
    objective = nv.objective(model, nv.Prior.at_init(model, KEY, input_shape=(6,)), data, **choices)
    params, state = objective.init()
    state = state._replace(step=jnp.int32(5))
    flat, unravel = ravel_pytree(params)
    rng = np.random.default_rng(0)
    point = flat + 0.2 * rng.normal(size=flat.size)
    gradient = ravel_pytree(evaluate(objective, unravel(point), state, data)[1])[0]
    # With a shorter step, the float32 rounding of the two values nears the tolerance.
    for direction in 5e-3 * rng.normal(size=(3, flat.size)):
        up, down = (evaluate(objective, unravel(point + s * direction), state, data)[0][0] for s in (1, -1))
        assert (up - down) / 2 == pytest.approx(float(gradient @ direction), rel=0.01)


def test_the_papers_objective_written_out_by_hand(data):
    x, y = data
    prior = nv.Prior.at_init(SMALL, KEY, input_shape=(6,), grid=PAPER.grid)
    weights = jax.tree.map(lambda leaf: 1.5 * leaf + 0.01, prior.mean)
    objective = nv.objective(SMALL, prior, data, **vars(PAPER.method))
    params, state = objective.init(weights, variance=1e-9)
    (value, (_, info)), grads = evaluate(objective, params, state, data)

    distance, lam, n = (
        np.float64(ravel_pytree(weights)[0] - ravel_pytree(prior.mean)[0]),
        math.exp(-6),
        len(y),
    )
    kl = np.sum((1e-9 + distance**2) / lam - 1 + math.log(lam / 1e-9)) / 2
    b = (kl + 2 * math.log(100 * math.log(0.1 / lam)) + math.log(math.pi**2 * n / (6 * 0.025))) / (n - 1)

    def loss(weights):
        return jnp.mean(jnp.log2(1 + jnp.exp(-(2 * y - 1) * SMALL.apply(weights, x)[:, 0])))

    assert info.kl == pytest.approx(kl, rel=1e-5)
    assert value == pytest.approx(float(loss(weights)) + math.sqrt(b / 2), rel=1e-4)
    from_kl = distance / lam / (n - 1) / (4 * math.sqrt(b / 2))
    expected = ravel_pytree(jax.grad(loss)(weights))[0] + from_kl
    np.testing.assert_allclose(ravel_pytree(grads.location)[0], expected, atol=5e-4)
    assert np.abs(from_kl).max() > 5e-3


@pytest.mark.parametrize("coordinates", ["whitened", "raw"])
def test_a_prior_variance_driven_past_its_grid_stays_on_it(prior, data, coordinates):
    objective = nv.objective(SMALL, prior, data, coordinates=coordinates)
    params, state = objective.init()
    for offset, index in ((1e4, 1), (-1e4, prior.grid.size)):
        moved = jax.tree.map(lambda leaf: leaf + 0.1, params)._replace(prior_offset=jnp.float32(offset))
        (_, (_, info)), grads = evaluate(objective, moved, state, data)
        posterior = objective.posterior(moved, state)
        assert posterior.grid_index() == index
        assert info.kl == pytest.approx(posterior.kl(), rel=1e-3)
        assert np.isfinite(ravel_pytree(grads)[0]).all()


@pytest.mark.parametrize("basis", [None, nv.Eigenbasis(3)])
def test_zero_inputs_and_zero_variances_give_finite_gradients(data, basis):
    model = nn.Sequential([nn.Dense(4, use_bias=False), nn.relu, nn.Dense(1, use_bias=False)])
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    objective = nv.objective(model, prior, data, basis=basis)
    params, state = objective.init(variance=jax.tree.map(jnp.zeros_like, prior.mean))
    (value, (_, info)), grads = evaluate(
        objective, params, state, (np.zeros((4, 6), np.float32), data[1][:4])
    )
    assert np.isfinite(ravel_pytree((value, grads))[0]).all()
    assert info.loss >= info.error == 1


def test_a_full_basis_starts_exactly_at_the_given_weights(prior, data):
    weights = jax.tree.map(lambda leaf: 2 * leaf + 0.05, prior.mean)
    objective = nv.objective(SMALL, prior, data, basis=nv.Eigenbasis(None, "all"))
    mean = objective.posterior(*objective.init(weights["params"])).mean
    np.testing.assert_allclose(ravel_pytree(mean)[0], ravel_pytree(weights)[0], atol=1e-6)


def test_the_basis_holds_the_leading_directions_of_the_inputs(prior, data):
    inputs = np.c_[data[0], np.ones(len(data[0]))]
    directions = np.linalg.svd(inputs / np.linalg.norm(inputs, axis=1, keepdims=True))[2][:2]
    basis = nv.objective(SMALL, prior, data, basis=nv.Eigenbasis(2)).init()[1].bases[0]
    np.testing.assert_allclose(np.abs(directions @ basis), np.eye(2), atol=1e-3)


def test_a_bad_start_is_named(prior, data):
    objective = nv.objective(SMALL, prior, data)
    with pytest.warns(UserWarning, match="descend"):
        objective.init(jax.tree.map(jnp.zeros_like, prior.mean))
    with pytest.raises(nv.InputError, match=r"Dense_0.*shape"):
        objective.init(jax.tree.map(lambda leaf: leaf[:1], prior.mean))
    with pytest.raises(nv.InputError, match=r"lacks.*Dense_1"):
        objective.init({"Dense_0": prior.mean["params"]["Dense_0"]})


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
