"""The excess over a reference: its value, how the reference is read, and its certificates."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import nonvacuous as nv
from nonvacuous import risks
from nonvacuous.report import report_page
from tests.support import SMALL, blobs, forge, true_bernstein_bound

KEY = jax.random.key(0)


def excess_on(risk, ours, theirs, y, **options):
    """The model's outputs are the first columns of the features, and the reference's the others."""
    ours = np.float32(ours).reshape(len(y), -1)
    width = ours.shape[1]
    x = np.hstack([ours, np.float32(theirs).reshape(len(y), -1)])
    gain = risks.excess(risk, over=lambda x: x[:, width:], **options)
    return nv.error_rate(lambda params, x: x[:, :width], np.ones(1), (x, y), risk=gain)


def production(x):
    """It sees one of the two features that tell the classes apart, and is no JAX function."""
    return np.asarray(x)[:, 1] * 2.0


GAIN = risks.excess(risks.error(), over=production, name="the model in production")


@pytest.fixture(scope="module")
def many():
    return blobs(5000)


@pytest.fixture(scope="module")
def gain_run(many):
    model = nv.MLP(())
    prior = nv.Prior.at_init(model, KEY, input_shape=(6,))
    posterior, history = nv.fit(model, prior, many, key=KEY, risk=GAIN, inequality="bernstein", steps=600)
    certificate = nv.certify(model, prior, posterior, many, key=KEY, risk=GAIN, inequality="bernstein")
    return nv.Run(certificate, posterior, history)


def test_a_tie_counts_against_the_model_and_for_the_reference():
    assert excess_on(risks.error(), [0, 0, 2, 2], [0, 0, -2, 2], [0, 1, 1, 1]) == (1 + 1 - 1) / 4
    tied = [[3, 3, -1]] * 3
    assert excess_on(risks.error(), tied, tied, [0, 1, 2]) == 2 / 3
    costs = risks.cost([[0, 1, 7], [2, 0, 7], [5, 4, 0]])
    assert excess_on(costs, tied, tied, [0, 1, 2]) == pytest.approx(7 - 4 / 3, abs=1e-5)


@pytest.mark.parametrize(("risk", "power"), [(risks.absolute(2), 1), (risks.squared(2), 2)])
@pytest.mark.parametrize("weight", [1, 0.3])
def test_a_regressions_excess_is_never_below_the_exact_one(risk, power, weight):
    ours, theirs, y = np.random.default_rng(0).normal(1000, 1, size=(3, 200))
    ours = np.float32(ours).astype(float)
    exact = np.mean(np.minimum(abs(ours - y) ** power, 2) - weight * np.minimum(abs(theirs - y) ** power, 2))
    assert 0 <= excess_on(risk, ours, theirs, y, weight=weight) - exact < 1e-3


def test_an_own_losss_excess_is_the_difference_of_the_clipped_losses():
    risk = risks.custom(lambda outputs, y: outputs[0] * y, 1, minimum=-2)
    assert excess_on(risk, [-5, 0.5], [0.25, 3], [1, 1]) == pytest.approx((-2 + 0.5 - 0.25 - 1) / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x[:, 1] > 0, "labels or probabilities"),
        (lambda x: np.int64(x[:, 1:2] > 0), "labels or probabilities"),
        (lambda x: expit(x[:, 1]), "labels or probabilities"),
        (lambda x: expit(x[:, :2]), "labels or probabilities"),
        (lambda x: np.log(expit(x[:, 1])), "never changes its sign"),
        (lambda x: 100 * expit(x[:, 1]), "never changes its sign"),
        (lambda x: x[:, :3], r"returns the shape \(403, 3\), but the model \(403, 1\)"),
        (lambda x: np.where(x[:, 1] > 3, np.inf, x[:, 1]), r"row \d+ is not finite"),
        (lambda x: x[:, 1] - x[:, 1].mean(), "other outputs in a batch than alone"),
        (lambda x: np.random.default_rng().normal(size=len(x)), "other outputs in a batch than alone"),
        (lambda x: np.linspace(-1, 1, 403), "For a batch of 1"),
        (lambda x: ["yes"] * len(x), "into numbers"),
    ],
)
def test_a_reference_that_would_be_misread_is_refused(reference, message, run, data):
    with pytest.raises(nv.InputError, match=message):
        nv.certify(
            SMALL, run.prior, run.posterior, data, key=KEY, risk=risks.excess(risks.error(), reference)
        )


@pytest.mark.parametrize("theirs", [[[0.2, 0.7, 0.1]] * 2, [[0, 1, 0]] * 2, [[0.9, 0.8, 0.1]] * 2])
def test_rows_of_probabilities_are_refused(theirs):
    with pytest.raises(nv.InputError, match="labels or probabilities"):
        excess_on(risks.log_loss(), np.zeros((2, 3)), theirs, [0, 1])


@pytest.mark.parametrize("risk", [risks.error(), risks.log_loss()])
def test_two_columns_are_read_as_their_difference(risk):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 50))
    both = np.log(expit(np.c_[-theirs, theirs]))
    assert excess_on(risk, ours, both, ours > 0.5) == pytest.approx(
        excess_on(risk, ours, theirs, ours > 0.5), abs=1e-6
    )


def test_an_own_loss_takes_any_finite_outputs():
    assert excess_on(risks.custom(lambda outputs, y: outputs[0], 1), [0.5], [0.25], [0]) == pytest.approx(
        0.25, abs=1e-5
    )


def test_a_reference_cannot_change_the_features(run, data):
    def careless(x):
        x[:, 0] = 0
        return x[:, 1]

    x = data[0].copy()
    nv.error_rate(SMALL, run.prior.mean, (x, data[1]), risk=risks.excess(risks.error(), careless))
    np.testing.assert_array_equal(x, data[0])


def test_a_weighted_excess_is_never_called_a_gain(run, data, tmp_path):
    payoff = risks.custom(lambda outputs, y: -jnp.sign(outputs[0]) * (2 * y - 1), 1, minimum=-1)
    half = risks.excess(payoff, lambda x: x[:, 1] - x[:, 0], weight=0.25)
    held_out = nv.deterministic.holdout(SMALL, nv.Prior.declared(run.posterior.mean), data, risk=half)
    held_out.save(tmp_path)
    assert held_out.certificate.bound < 0
    assert "0.25 times the reference's" in held_out.certificate.guarantee
    assert "gain" not in held_out.certificate.explain()
    assert not re.search("better one|is a gain|no gain", report_page(tmp_path))


def test_a_gain_that_only_the_tolerance_allows_is_not_verified(tmp_path):
    x, y = blobs(198_000)
    prior = nv.Prior.declared({"w": np.float32([-1, 1, 0, 0, 0, 0])})

    def model(params, x):
        return x @ params["w"]

    gain = risks.excess(risks.error(), over=lambda x: x[:, 1] - x[:, 0])
    run = nv.deterministic.holdout(model, prior, (x, y), risk=gain, inequality="bernstein")
    stated = run.certificate
    shift = -70 / stated.n
    means = (0.5 + shift / 2, (0.5 + shift / 2) ** 2)
    record = stated.parts.bernstein(means, stated.nats, stated.setting)
    forged = dataclasses.replace(stated, errors=-70, empirical_error=shift, means=means, bernstein=record)
    nv.Run(dataclasses.replace(forged, bound=forged.implied_bound()), run.subject).save(tmp_path)
    assert forged.implied_bound() < 0
    assert nv.verify(tmp_path, model=model, data=(x, y), risk=gain).status == "partial"


def test_a_stochastic_reference_that_saw_the_rows_or_reads_other_columns_is_refused(prior, data):
    frame = pd.DataFrame(data[0], columns=list("abcdef"))
    short = {"key": KEY, "steps": 2}

    def certify(posterior, earlier, data):
        gain = risks.excess(risks.error(), over=nv.stochastic_network(SMALL, earlier))
        return nv.certify(SMALL, posterior.prior, posterior, data, key=KEY, risk=gain, trials=1)

    first, _ = nv.fit(SMALL, prior, (frame, data[1]), share=0.5, **short)
    second, _ = nv.fit(SMALL, nv.next_prior(first), (frame, data[1]), **short)
    assert certify(second, first, (frame, data[1])).n == 202
    for posterior, earlier in ((first, first), (second, second)):
        with pytest.raises(nv.InputError, match="some of the bound's rows"):
            certify(posterior, earlier, data)
    reordered = (frame[list("bacdef")], data[1])
    with pytest.raises(nv.InputError, match="another order"):
        certify(nv.fit(SMALL, prior, reordered, **short)[0], first, reordered)


def test_signs_serve_the_error_but_not_the_log_loss():
    assert excess_on(risks.error(), [1, 1], [1, -1], [1, 0]) == 0.5
    with pytest.raises(nv.InputError, match="labels or probabilities"):
        excess_on(risks.log_loss(), [1, 1], [1, -1], [1, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: risks.excess(risks.balanced_error(), production), "no excess of the risk"),
        (lambda: risks.excess(risks.class_error(1), production), "select that class's rows"),
        (lambda: risks.excess(GAIN, production), "no excess of the risk"),
        (lambda: risks.excess(risks.error(), np.zeros(3)), "over must be a function"),
        (lambda: risks.excess(risks.error(), production, name="a\nb"), "on one line"),
        (lambda: risks.excess(risks.error(), production, weight=2), "at most 1"),
        (lambda: risks.excess(risks.log_loss(), production, weight=0.5), "takes no weight"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(nv.InputError, match=message):
        make()


def test_a_real_gain_is_proved_and_is_no_more_than_the_true_one(gain_run):
    stated = gain_run.certificate
    x, y = blobs(200_000, seed=1)
    ours = np.mean(nv.predict(nv.MLP(()), gain_run.posterior, x, key=KEY, risk=GAIN) != y)
    truth = ours - np.mean((production(x) > 0) != y)
    assert truth < stated.bound < 0
    assert 0 <= stated.bound - true_bernstein_bound(stated) < 4e-6
    assert stated.risk["minimum"] == -1
    assert stated.reference_loss == pytest.approx(0.067, abs=0.01)
    assert "percentage points below the model in production's" in stated.guarantee
    assert any("the model in production, which does not depend" in each for each in stated.assumptions)
    assert "proves a gain" in stated.explain()
    assert gain_run.history[-1]["estimate"] == pytest.approx(stated.bound, abs=0.02)


def test_the_stated_gain_is_rounded_toward_no_gain(gain_run):
    points = float(gain_run.certificate.guarantee.split("error at least ")[1].split()[0])
    assert 0 <= -100 * gain_run.certificate.bound - points < 0.01


def test_verify_needs_the_very_reference(gain_run, many, tmp_path):
    gain_run.save(tmp_path)
    assert nv.verify(tmp_path, data=many, risk=risks.excess(risks.error(), over=production))
    assert "the risk's reference" in str(nv.verify(tmp_path, data=many))
    assert nv.verify(tmp_path, data=many).status == "partial"
    better = risks.excess(risks.error(), over=lambda x: x[:, 1] - x[:, 0])
    assert nv.verify(tmp_path, data=many, risk=better).status == "failed"
    page = report_page(tmp_path)
    assert "proved to be the better one" in page
    assert "width: -" not in page
    forge(tmp_path, lambda record: record["risk"].update(minimum=-0.5))
    assert nv.verify(tmp_path, data=many).status == "failed"


@pytest.mark.parametrize("inequality", ["kl", "bernstein"])
def test_no_network_is_proved_better_than_itself(inequality, run, data):
    params = run.posterior.mean
    gain = risks.excess(risks.error(), over=lambda x: SMALL.apply(params, x))
    stated = nv.deterministic.holdout(
        SMALL, nv.Prior.declared(params), data, risk=gain, inequality=inequality
    ).certificate
    assert stated.errors == 0
    assert 0 < stated.bound < (0.03 if inequality == "bernstein" else 0.15)
    assert "at most" in stated.guarantee
    assert "does not beat the reference" in stated.explain()


def test_an_own_loop_runs_a_jax_reference_on_each_batch(prior, data):
    gain = risks.excess(risks.error(), over=lambda x: 2 * x[:, 1])
    objective = nv.objective(SMALL, prior, data, risk=gain, inequality="bernstein")
    plain = nv.objective(SMALL, prior, data)
    (_, (_, info)), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(*objective.init(), data, KEY)
    theirs = np.mean((data[0][:, 1] > 0) != data[1])
    assert info.error == pytest.approx(float(plain(*plain.init(), data, KEY)[1][1].error) - theirs, abs=1e-6)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    on_the_host = nv.objective(SMALL, prior, data, risk=GAIN)
    with pytest.raises(nv.InputError, match=r"written in jax\.numpy"):
        jax.jit(on_the_host)(*on_the_host.init(), data, KEY)


def test_a_checkpoint_and_a_run_of_another_reference_are_refused(prior, data, tmp_path):
    other = risks.excess(risks.error(), over=lambda x: -x[:, 0], name="the model in production")
    nv.fit(SMALL, prior, data, key=KEY, risk=GAIN, steps=4, checkpoint=tmp_path)
    with pytest.raises(nv.InputError, match="reference differs"):
        nv.fit(SMALL, prior, data, key=KEY, risk=other, steps=4, checkpoint=tmp_path)
    assert nv.prove(nv.MLP(()), data, key=KEY, risk=GAIN, out=tmp_path / "run").certificate.bernstein
    with pytest.raises(nv.InputError, match="loss differs"):
        nv.prove(nv.MLP(()), data, key=KEY, risk=other, out=tmp_path / "run")


def test_a_learnt_prior_and_groups_serve_an_excess(data, tmp_path):
    options = {"key": KEY, "risk": GAIN, "groups": np.arange(403) // 3}
    prior = nv.Prior.learn(SMALL, data, steps=200, decay=1, **options)
    posterior, _ = nv.fit(SMALL, prior, data, steps=20, inequality="bernstein", **options)
    certificate = nv.certify(SMALL, prior, posterior, data, inequality="bernstein", trials=5000, **options)
    assert certificate.n == 68
    assert certificate.holdout_errors / certificate.n < certificate.holdout_bound < 1
    nv.Run(certificate, posterior).save(tmp_path)
    assert nv.verify(tmp_path, data=data, **options)


def test_a_stochastic_reference_draws_afresh_for_each_row_and_alike_each_time(prior):
    objective = nv.objective(SMALL, prior, blobs(50))
    noisy = objective.posterior(*objective.init(variance=1.0))
    x = np.ones((4000, 6), np.float32)
    gain = risks.excess(risks.error(), over=nv.stochastic_network(SMALL, noisy))
    right = lambda params, x: 5 + 0 * x[:, :1]  # noqa: E731
    rates = [-nv.error_rate(right, np.ones(1), (x, np.ones(4000)), risk=gain) for _ in range(2)]
    expected = np.mean(nv.predict(SMALL, noisy, np.ones((40_000, 6)), key=KEY) == 0)
    assert rates[0] == rates[1] == pytest.approx(expected, abs=0.035)
    assert 0.1 < expected < 0.9
