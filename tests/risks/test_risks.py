"""Each risk's loss, constant answer and smooth form, against NumPy and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous import risks
from nonvacuous.risks.registry import stored_risk
from nonvacuous.risks.smoothing import Outputs

COSTS = [[0, 1, 2], [7, 0.5, 3], [4, 9, 0]]
BUILT_IN = [
    risks.error(),
    risks.class_error(2),
    risks.balanced_error(),
    risks.cost(COSTS),
    risks.absolute(0.1),
    risks.squared(3),
]


def clipped(risk, logits, targets):
    return np.asarray(jax.jit(risk.clipped)(np.float32(logits), np.asarray(targets)))


@pytest.mark.parametrize("risk", BUILT_IN, ids=lambda risk: risk.name)
def test_a_risk_is_what_its_description_gives(risk):
    assert stored_risk(risk.describe()) == risk
    assert hash(stored_risk(risk.describe())) == hash(risk)
    assert [other == risk for other in BUILT_IN].count(True) == 1
    with pytest.raises(nv.InputError, match="cannot have the maximum"):
        stored_risk(risk.describe() | {"maximum": risk.maximum / 2})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: risks.absolute(0), "cap must be a positive"),
        (lambda: risks.squared(np.inf), "cap must be a positive"),
        (lambda: risks.absolute(True), "cap must be a positive"),
        (lambda: risks.absolute("3"), "cap must be a positive"),
        (lambda: risks.class_error("yes"), "by its number"),
        (lambda: risks.class_error(0.5), "by its number"),
        (lambda: risks.cost([[0, -1], [1, 0]]), r"\[0, 1\] is -1.0, but none may be negative"),
        (lambda: risks.cost([[0, np.nan], [1, 0]]), r"\[0, 1\] is nan"),
        (lambda: risks.cost(np.zeros((2, 2))), "largest cost"),
        (lambda: risks.cost([1, 5]), "a row for each true class"),
        (lambda: risks.custom(max, np.nan), "maximum must be"),
        (lambda: risks.custom("hinge", 1), "must be functions"),
        (lambda: risks.custom(max, 1, name="Error"), "another name"),
        (lambda: risks.custom(max, 1, name="a\nVerified."), "plain name"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(nv.InputError, match=message):
        make()


def test_a_cost_is_the_matrixs_entry_and_anything_in_doubt_costs_most():
    pairs = list(itertools.product(range(3), repeat=2))
    logits, labels = np.eye(3)[[answer for _, answer in pairs]], [true for true, _ in pairs]
    assert clipped(risks.cost(COSTS), logits, labels).tolist() == np.ravel(COSTS).tolist()
    doubtful = [[1, 1, 0], [np.nan, 0, 0], [np.inf, 0, 0], [1, 0, 0]]
    assert clipped(risks.cost(COSTS), doubtful, np.int32([0, 0, 0, -(2**31)])).tolist() == [9] * 4
    small = risks.cost([[0, 2], [5, 0]])
    assert clipped(small, np.eye(3)[[2, 0, 2, 1]], [0, 2, 2, 1]).tolist() == [5, 5, 5, 0]
    assert clipped(small, [[1], [-1], [0], [1]], [0, 1, 0, 1]).tolist() == [2, 5, 5, 0]


@pytest.mark.parametrize(("risk", "power"), [(risks.absolute(0.7), 1), (risks.squared(0.7), 2)])
def test_a_regressions_loss_is_never_rounded_down(risk, power):
    outputs, y = np.random.default_rng(0).normal(size=(2, 5000)) * [[0.5], [1e-3]] + [0, 1000] * 2500
    outputs = np.float32(outputs)
    true = np.minimum(np.abs(np.float64(outputs) - y) ** power, 0.7)
    ours = clipped(risk, outputs[:, None], np.float32(y))
    assert (ours >= true).all()
    np.testing.assert_allclose(ours[::2], true[::2], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(ours, true, atol=2e-4)
    assert (clipped(risk, [[np.nan], [np.inf], [3e38]], np.float32([0, 0, -3e38])) >= 0.7).all()


def test_an_own_loss_is_clipped_to_its_range():
    risk = risks.custom(lambda outputs, y: outputs[0] / y, 2)
    losses = clipped(risk, [[1], [50], [-50], [0], [-1], [np.inf]], np.float32([1, 1, 1, 0, 0, -1]))
    assert losses.tolist() == [1, 2, 0, 2, 2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda outputs, y: outputs[y],
        # On a whole batch, this would subtract the other examples' mean.
        lambda outputs, y: outputs[y] + 9 * (y - jnp.mean(y)),
    ],
)
def test_an_own_loss_sees_one_example_at_a_time(function):
    assert clipped(risks.custom(function, 9), [[1, 2], [3, 4], [5, 6]], [1, 0, 1]).tolist() == [2, 3, 6]


@pytest.mark.parametrize(
    "function",
    [lambda outputs, y: outputs, lambda outputs, y: np.exp(outputs[0]), lambda outputs, y: outputs[:, 0]],
)
def test_an_own_loss_that_gives_no_number_is_named(function):
    with pytest.raises(nv.InputError, match="'mine' must give one number"):
        risks.custom(function, 1, name="mine").targets((None, [0, 1]), 2, 2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("make", "power"), [(risks.absolute, 1), (risks.squared, 2)])
def test_the_best_constant_is_that_of_a_fine_search(make, power, seed):
    rng = np.random.default_rng(seed)
    y = np.float32(np.concatenate([rng.normal(size=30), rng.normal(6, 0.3, 5 * seed), [1e12, -1e12]]))
    weights, cap = rng.uniform(0.1, 1, len(y)), 0.3 * 2**seed
    answers = np.append(np.linspace(-4, 8, 24_001), y)[:, None]
    best = (np.minimum(np.abs(answers - y) ** power, cap) @ weights).min()
    assert make(cap).constant_loss(y, weights, 1) == pytest.approx(best, rel=1e-6)


def test_the_best_constant_class():
    y, weights = np.int32([0, 0, 0, 1, 2, -(2**31)]), np.array([1, 1, 1, 4, 0.5, 1])
    assert risks.error().constant_loss(y, weights, 3) == 4.5
    assert risks.cost(COSTS).constant_loss(y, weights, 3) == min(28 + 2 + 9, 3 + 2 + 4.5 + 9, 6 + 12 + 9)
    own = risks.custom(lambda outputs, y: outputs.argmax() != y, 1)
    assert own.constant_loss(y, weights, 3) == 4.5


def smoothed(risk, mean, deviation, targets):
    outputs = Outputs(*(jnp.asarray(each, jnp.float32) for each in (mean, mean, deviation)))
    return risk.smoothed_losses(outputs, jnp.asarray(targets), None)


def test_the_smooth_forms_are_the_expected_losses():
    chance = stats.norm.cdf(0.5 / 2)
    costs = smoothed(risks.cost([[0, 2], [5, 1]]), [[0.5]] * 2, [[2]] * 2, [0, 1])
    np.testing.assert_allclose(costs, [2 * chance, 5 - 4 * chance], rtol=1e-5)
    np.testing.assert_allclose(smoothed(risks.squared(400), [[3]], [[2]], [1.0]), [4 + 4], rtol=1e-5)
    absolute = smoothed(risks.absolute(50), [[3]], [[1]], [1.0])
    np.testing.assert_allclose(absolute, stats.foldnorm(2).mean(), rtol=0.01)


def test_a_step_function_gets_the_slope_of_its_mean_under_noise():
    risk = risks.custom(lambda outputs, y: (outputs[0] > 0) != y, 1)
    slope = jax.jit(jax.grad(lambda mean: smoothed(risk, mean, [[1]], [True]).sum()))(jnp.array([[0.4]]))
    assert slope.item() == pytest.approx(-stats.norm.pdf(0.4), rel=0.15)


@pytest.mark.parametrize("risk", [risks.absolute(1), risks.custom(lambda outputs, y: abs(outputs[0] - y), 1)])
def test_a_miss_beyond_the_cap_still_has_a_slope(risk):
    assert jax.jit(jax.grad(lambda mean: smoothed(risk, mean, [[0.1]], [0.0]).sum()))(jnp.array([[30.0]])) > 0


def test_an_own_loss_of_several_outputs_is_trained_on_as_it_is():
    risk = risks.custom(lambda outputs, y: jnp.abs(outputs - y).sum(), 4)
    assert smoothed(risk, [[1, 2]], [[1, 1]], [[0.5, 3.0]]).tolist() == [1.5]


def test_a_bound_in_any_unit_is_printed_rounded_up():
    shown = [risks.absolute(1).shown(value, upper=True) for value in (123_401.0, 0.000123401, 2.5)]
    assert shown == ["123,500", "0.0001235", "2.5"]
