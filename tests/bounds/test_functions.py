"""Inequalities that take the means of several functions of the loss."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.report import report_page
from tests.support import SMALL, forge, true_kl_inverse

KEY = jax.random.key(0)
HINGE = nv.risks.custom(lambda outputs, y: -(2 * y - 1) * outputs[0], 1, minimum=-3, name="negative margin")


def split_kl(*knots):
    def ramp(low, high):
        return lambda loss: jnp.clip((loss - low) / (high - low), 0, 1)

    def formula(means, nats, n, delta):
        complexity = (nats + jnp.log(2 * len(means) * n**0.5 / delta)) / n
        return jnp.sum(np.diff(knots) * nv.kl_inverse(means, complexity))

    return nv.Inequality(
        "split-kl", formula, functions=list(itertools.starmap(ramp, itertools.pairwise(knots)))
    )


SPLIT = split_kl(0, 0.25, 1)


@pytest.fixture(scope="module")
def split_run(prior, data):
    posterior, history = nv.fit(SMALL, prior, data, key=KEY, risk=HINGE, inequality=SPLIT, steps=400)
    certificate = nv.certify(SMALL, prior, posterior, data, key=KEY, risk=HINGE, inequality=SPLIT)
    return nv.Run(certificate, posterior, history)


def test_each_mean_gets_its_share_of_monte_carlos_delta(split_run):
    c = split_run.certificate
    complexity = (c.kl + c.selection_cost + mpmath.log(4 * mpmath.sqrt(c.n) / (c.delta / 2))) / c.n
    raised = [true_kl_inverse(mean, mpmath.log(2 / c.delta_monte_carlo) / c.trials) for mean in c.means]
    rescaled = 0.25 * true_kl_inverse(raised[0], complexity) + 0.75 * true_kl_inverse(raised[1], complexity)
    assert 0 <= c.bound - (-3 + 4 * rescaled) < 1e-5
    assert c.bound < 0
    assert c.risk["minimum"] == -3
    assert split_run.history[-1]["estimate"] == pytest.approx(c.bound, abs=0.1)


def test_the_means_are_those_of_whole_draws(split_run, data):
    x, y = data
    draws = []
    for key in jax.random.split(KEY, 400):
        margins = (2 * y - 1) * np.asarray(SMALL.apply(split_run.posterior.sample(key), x))[:, 0]
        rescaled = (np.clip(-margins, -3, 1) + 3) / 4
        draws.append([np.minimum(rescaled / 0.25, 1).mean(), np.maximum((rescaled - 0.25) / 0.75, 0).mean()])
    gaps = np.abs(np.mean(draws, axis=0) - split_run.certificate.means)
    assert (gaps < 5 * np.std(draws, axis=0) / 20 + 0.003).all()


def test_functions_of_the_error_see_each_trial_and_not_their_mean(run, data):
    certificate = nv.certify(
        SMALL, run.prior, run.posterior, data, key=KEY, inequality=SPLIT, trials=403 * 37
    )
    assert certificate.means == pytest.approx([certificate.empirical_error] * 2)


def test_it_is_saved_and_verified_and_without_it_verified_in_part(split_run, data, tmp_path):
    split_run.save(tmp_path)
    assert nv.verify(tmp_path, data=data, risk=HINGE, inequality=SPLIT)
    assert nv.verify(tmp_path, data=data, risk=HINGE).status == "partial"
    assert nv.verify(tmp_path, data=data, risk=HINGE, inequality=split_kl(0, 0.5, 1)).status == "failed"
    assert nv.load(tmp_path).certificate == split_run.certificate
    assert "between -3 and 1" in report_page(tmp_path)
    assert "'split-kl' is its author's own" in str(split_run.certificate)
    assert "Complexity" in split_run.certificate.explain()
    forge(tmp_path, lambda record: record["means"].pop())
    assert nv.verify(tmp_path, data=data, risk=HINGE, inequality=SPLIT).status == "failed"


@pytest.mark.parametrize(
    ("formula", "functions", "message"),
    [
        (SPLIT.formula, [lambda loss: 2 * loss, abs], r"must lie in \[0, 1\]"),
        (SPLIT.formula, [lambda loss: jnp.log(loss - 0.5) ** 2, abs], r"must lie in \[0, 1\]"),
        (SPLIT.formula, [float, abs], "must turn one loss into one number"),
        (
            lambda means, *rest: SPLIT.formula(means * np.array([1, -1]) + np.array([0, 1]), *rest),
            [abs, lambda loss: 1 - loss],
            "falls when the mean of function 1",
        ),
        (lambda means, nats, n, delta: means[0] + (nats - jnp.log(delta)) / n / 100, [abs], "binomial limit"),
    ],
)
def test_a_faulty_one_is_refused(formula, functions, message, run, data):
    faulty = nv.Inequality("faulty", formula, functions=functions)
    with pytest.raises(nv.InputError, match=message):
        nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, inequality=faulty)


@pytest.mark.parametrize("kind", ["stochastic", "single_draw", "holdout", "occam"])
def test_shifting_a_loss_below_zero_shifts_its_bound(kind, run, data):
    def bound(shift):
        risk = nv.risks.custom(
            lambda outputs, y: jax.nn.sigmoid(-(2 * y - 1) * outputs[0]) + shift, 1 + shift, minimum=shift
        )
        if kind == "stochastic":
            return nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, risk=risk).bound
        if kind == "single_draw":
            made = nv.deterministic.single_draw(SMALL, run.prior, run.posterior, data, key=KEY, risk=risk)
        elif kind == "occam":
            made = nv.deterministic.occam(SMALL, run.prior, run.posterior.mean, data, risk=risk)
        else:
            made = nv.deterministic.holdout(SMALL, run.prior, data, risk=risk)
        return made.certificate.bound

    assert bound(-2) == pytest.approx(bound(0) - 2, abs=1e-5)


@pytest.mark.parametrize(
    ("minimum", "maximum"), [(1, 1), (2, 1), (float("nan"), 1), (-1, "2"), (-1e6, 1 - 1e6)]
)
def test_a_range_that_is_none_is_refused(minimum, maximum):
    with pytest.raises(nv.InputError, match="imum"):
        nv.risks.custom(min, maximum, minimum=minimum)
