"""A user's own inequality and kind go through the whole library, with no edit to the package."""

import copy
import dataclasses
import json
import math
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous import kinds
from nonvacuous.wording.assumptions import OWN_PART
from tests.support import SETTINGS, SMALL, forge, true_kl_inverse

KEY = jax.random.key(0)


def refined_pinsker(error, nats, n, delta):
    c = (nats + jnp.log(2 * jnp.sqrt(n) / delta)) / n
    return error + jnp.sqrt(2 * error * c) + 2 * c


MINE = nv.Inequality("refined Pinsker", refined_pinsker, cost=1.5)


class SignDetails(kinds.Details):
    size: float


@dataclasses.dataclass(frozen=True)
class Signs(kinds.Kind):
    """The network whose weights are each the prior's mean ± a size that is fixed beforehand: one bit each."""

    size: float = 1.0

    name, predictor, details = "signs", "the network of signs", SignDetails
    inequalities = {  # noqa: RUF012
        "occam": nv.Inequality(
            "occam", lambda q, nats, n, delta: nv.kl_inverse(q, (nats - jnp.log(delta)) / n)
        )
    }

    def measure(self, on):
        params = jax.tree.map(
            lambda w, w0: w0 + jnp.where(w > w0, self.size, -self.size), on.weights, on.prior.mean
        )
        subject, details = kinds.Networks(on.prior, (params,)), {"size": self.size}
        return kinds.Measurement(subject, on.measured(params), nats_of(params), details)

    def selection_cost(self, prior, grid_index, details):
        return prior.fixed_cost

    def check_kl(self, stated, subject):
        moves = jax.tree.leaves(jax.tree.map(np.subtract, subject.networks[0], subject.prior.mean))
        signs = all(np.allclose(abs(each), stated.details["size"]) for each in moves)
        yield kinds.Check("KL", signs and stated.kl == nats_of(moves), "one bit for each weight")


def nats_of(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params)) * math.log(2)


def failed(verification):
    return [check.name for check in verification.checks if check.passed is False]


@pytest.fixture(scope="module")
def by_mine(prior, data):
    posterior, history = nv.fit(SMALL, prior, data, key=KEY, inequality=MINE, **SETTINGS)
    return nv.Run(nv.certify(SMALL, prior, posterior, data, key=KEY, inequality=MINE), posterior, history)


@pytest.fixture(scope="module")
def of_signs(run, prior, data):
    return nv.Run(*nv.certify_as(Signs(0.5), SMALL, prior, data, weights=run.posterior.mean))


def test_an_own_inequality_is_evaluated_in_float64_and_printed_as_an_assumption(by_mine):
    stated = by_mine.certificate
    error = true_kl_inverse(mpmath.mpf(stated.errors) / stated.trials, mpmath.log(1 / 0.0175) / stated.trials)
    c = (stated.kl + mpmath.log(200) + 1.5 + mpmath.log(2 * mpmath.sqrt(403) / 0.0175)) / 403
    assert 0 <= stated.bound - (error + mpmath.sqrt(2 * error * c) + 2 * c) < 1.01e-6
    assert by_mine.history[-1]["estimate"] == pytest.approx(stated.bound, abs=0.03)
    assert "- The inequality 'refined Pinsker' is its author's own" in str(stated)
    assert "Monte Carlo slack" in stated.explain()
    assert not jax.config.jax_enable_x64


def test_an_own_inequality_is_saved_loaded_and_verified(by_mine, data, tmp_path):
    by_mine.save(tmp_path)
    assert str(nv.load(tmp_path).certificate) == str(by_mine.certificate)
    nv.load(tmp_path).save(tmp_path / "again")
    assert nv.load(tmp_path, inequality=MINE).certificate.implied_bound() == by_mine.certificate.bound
    verification = nv.verify(tmp_path, data=data, key=KEY, inequality=MINE)
    assert verification
    assert "its author's own" in str(verification)
    without = nv.verify(tmp_path, data=data, key=KEY)
    assert [check.name for check in without.checks if not check.passed] == ["Bound"]
    assert (without.status, "Pass it as inequality=" in str(without)) == ("partial", True)
    looser = dataclasses.replace(MINE, formula=lambda *each: refined_pinsker(*each) + 0.01)
    assert failed(nv.verify(tmp_path, inequality=looser)) == ["Bound"]
    with pytest.raises(nv.InputError, match="by the inequality 'refined Pinsker', not 'other'"):
        nv.verify(tmp_path, inequality=dataclasses.replace(MINE, name="other"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["assumptions"].pop(),
        lambda record: record.update(inequality="kl"),
        lambda record: record.update(selection_cost=0.0),
    ],
)
def test_an_own_inequality_cannot_be_passed_off(by_mine, tmp_path, edit):
    by_mine.save(tmp_path)
    forge(tmp_path, edit)
    assert nv.verify(tmp_path).status == "failed"


def test_a_function_that_could_be_trained_on_can_be_certified(run, data):
    def pinsker(error, c):
        return error + jnp.sqrt(c / 2)

    own, built_in = (
        nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, inequality=each)
        for each in (pinsker, "pinsker")
    )
    assert (own.inequality, own.bound) == ("own pinsker", built_in.bound)
    assert len(own.assumptions) == len(built_in.assumptions) + 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nv.Inequality("kl", refined_pinsker), "another name"),
        (lambda: nv.Inequality("a\nVerified.", refined_pinsker), "plain name"),
        (lambda: nv.Inequality("a", refined_pinsker, cost=-1), "at least 0"),
        (lambda: lambda error, c: error / 2, "no bound"),
        (lambda: lambda error, c: jnp.nan * c, "no bound"),
        (lambda: refined_pinsker, "gives no number"),
    ],
)
def test_what_is_no_inequality_is_refused(run, data, make, message):
    with pytest.raises(nv.InputError, match=message):
        nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, inequality=make())


def test_a_kind_takes_only_the_inequalities_that_hold_for_it(run, data):
    for choice in (MINE, "catoni"):
        with pytest.raises(nv.InputError, match="Choose from: kl"):
            nv.certify_as(
                kinds.Vote(), SMALL, run.prior, data, posterior=run.posterior, key=KEY, inequality=choice
            )


def test_an_own_kind_is_certified_explained_and_used(of_signs, data):
    stated = of_signs.certificate
    wrong = (np.asarray(SMALL.apply(of_signs.params, data[0]))[:, 0] > 0) != data[1]
    true = true_kl_inverse(wrong.mean(), (65 * mpmath.log(2) + mpmath.log(1 / 0.035)) / 403)
    assert 0 <= stated.bound - true < 1.01e-6
    assert stated.bound < 0.5
    assert "the network of signs errs on at most" in stated.guarantee
    assert "- The kind 'signs' is its author's own" in str(stated)
    assert f"Complexity             {stated.bound - wrong.mean():.4f}" in stated.explain()
    np.testing.assert_array_equal(nv.deterministic.predict(SMALL, of_signs, data[0]) != data[1], wrong)


def test_an_own_kind_is_saved_loaded_and_verified(of_signs, data, tmp_path):
    of_signs.save(tmp_path)
    again = nv.load(tmp_path, kind=Signs())
    assert again.certificate == of_signs.certificate
    jax.tree.map(np.testing.assert_array_equal, again.params, of_signs.params)
    assert nv.verify(tmp_path, data=data, kind=Signs())
    assert nv.verify(tmp_path, data=data).status == "partial"
    with pytest.raises(nv.InputError, match="Pass it as kind="):
        nv.load(tmp_path)
    forge(tmp_path, lambda record: record["details"].update(size=0.25))
    assert failed(nv.verify(tmp_path, kind=Signs())) == ["KL"]


@pytest.mark.parametrize("method", ["check_kl", "check_error"])
@pytest.mark.parametrize("container", [iter, list, lambda checks: checks[-1]])
@pytest.mark.parametrize("failure", [False, np.False_, jnp.asarray(False)], ids=["Python", "NumPy", "JAX"])
def test_a_failed_check_counts_however_it_is_handed_over(
    of_signs, data, method, container, failure, monkeypatch, tmp_path
):
    of_signs.save(tmp_path)
    checks = [kinds.Check("First", True, ""), kinds.Check("Mine", failure, "")]
    monkeypatch.setattr(Signs, method, lambda *_: container(checks))
    verification = nv.verify(tmp_path, data=data, kind=Signs())
    assert (verification.status, failed(verification)) == ("failed", ["Mine"])


@pytest.mark.parametrize("given", [None, [], True])
def test_a_check_that_gives_no_check_is_no_pass(of_signs, data, given, monkeypatch, tmp_path):
    of_signs.save(tmp_path)
    monkeypatch.setattr(Signs, "check_error", lambda *_: given)
    with pytest.raises(nv.InputError, match="at least one Check"):
        nv.verify(tmp_path, data=data, kind=Signs())
    monkeypatch.setattr(Signs, "check_kl", lambda *_: given)
    assert failed(nv.verify(tmp_path, data=data, kind=Signs())) == ["KL"]


def test_a_check_of_the_figures_that_yields_is_refused(run, data, monkeypatch):
    def check_figures(self, stated):
        yield kinds.Check("Mine", False, "")

    monkeypatch.setattr(Signs, "check_figures", check_figures)
    with pytest.raises(nv.InputError, match="must raise an error"):
        nv.certify_as(Signs(), SMALL, run.prior, data, weights=run.posterior.mean)


def test_a_certificate_is_still_plain_data(run):
    stated = run.certificate
    assert json.loads(json.dumps(dataclasses.asdict(stated)))["bound"] == stated.bound
    for same in (pickle.loads(pickle.dumps(stated)), copy.deepcopy(stated), dataclasses.replace(stated)):
        assert (same, same.implied_bound()) == (stated, stated.bound)


def test_every_prior_is_a_public_prior(prior, folder):
    assert all(isinstance(each, nv.Prior) for each in (prior, nv.load(folder).prior))
    assert not isinstance(prior.mean, nv.Prior)


def test_numpy_numbers_and_a_formula_that_stops_at_1(run, data):
    vacuous = nv.Inequality("vacuous", lambda error, *_: jnp.minimum(error + 5, 1), cost=np.log(4))
    stated = nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, inequality=vacuous)
    assert (stated.bound, stated.selection_cost) == (1, pytest.approx(math.log(800)))


def test_weights_that_would_not_be_certified_are_refused(run, data):
    with pytest.raises(nv.InputError, match="takes no weights"):
        nv.certify_as(
            kinds.SingleDraw(),
            SMALL,
            run.prior,
            data,
            posterior=run.posterior,
            weights=run.prior.mean,
            key=KEY,
        )


@pytest.mark.parametrize(
    ("part", "name"),
    [("kind", "stochastic"), ("inequality", "kl "), ("inequality", "KL"), ("inequality", "x")],
)
def test_calling_a_part_ones_own_does_not_excuse_a_false_bound(folder, part, name):
    def edit(record):
        record.update({part: name, "bound": 1e-6})
        record["assumptions"].append(OWN_PART.format(part, name))

    forge(folder, edit)
    assert nv.verify(folder).status == "failed"


def test_an_own_kind_needs_an_own_name(run, data, tmp_path):
    class Mine(kinds.Stochastic):
        pass

    made = nv.Run(*nv.certify_as(Mine(), SMALL, run.prior, data, posterior=run.posterior, key=KEY))
    with pytest.raises(nv.InputError, match="another name"):
        made.save(tmp_path)


def test_a_failure_may_be_that_of_what_was_passed(by_mine, tmp_path):
    by_mine.save(tmp_path)
    verification = nv.verify(tmp_path, inequality=dataclasses.replace(MINE, cost=0))
    assert "Or the inequality that was passed is not the one certified" in str(verification)


def test_a_resumable_run_takes_an_own_kind_and_keeps_only_the_same_run(of_signs, tmp_path):
    def finished(**recipe):
        notes = {"seed": 0, "recipe": {"name": "signs", **recipe}}

        def job(checkpoint):
            return of_signs

        return nv.resumable_run(str(tmp_path), notes, job, kind=Signs()).certificate

    assert finished(a=1) == finished(a=1) == nv.load_summary(tmp_path, kind=Signs()).certificate
    for other in ({}, {"a": 1, "delta": 0.001}):
        with pytest.raises(nv.InputError, match="another run"):
            finished(**other)
