"""No entry point issues a number for dependent rows, unless the user gives their word."""

import dataclasses

import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous import deterministic, variants
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.report import report_page
from nonvacuous.wording.assumptions import DECLARED_INDEPENDENT
from tests.support import SMALL, blobs, forge

KEY = jax.random.key(0)
ORIGINALS = np.random.default_rng(0).permutation(403) // 4
COPIES = tuple(each[ORIGINALS] for each in blobs(403))
BARE = nv.MLP((8,), bias=False)
WORD = DECLARED_INDEPENDENT.format("example")
REFUSAL = r"groups=.*independent=True"
QUICK = {"steps": 5, "decay": 1}


def stochastic(run, data, **options):
    return nv.Run(nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, **options), run.posterior)


def several_risks(run, data, **options):
    risks = [nv.risks.error(), nv.risks.balanced_error()]
    made = nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, risk=risks, trials=1, **options)
    return nv.Run(made[1], run.posterior)


def any_kind(run, data, **options):
    return nv.Run(*nv.certify_as(Holdout(), SMALL, run.prior, data, **options))


def single_draw(run, data, **options):
    return deterministic.single_draw(SMALL, run.prior, run.posterior, data, key=KEY, draws=1, **options)


def vote(run, data, **options):
    return deterministic.vote(SMALL, run.prior, run.posterior, data, key=KEY, members=3, **options)


def occam(run, data, **options):
    return deterministic.occam(SMALL, run.prior, run.posterior.mean, data, code="float16", **options)


def holdout(run, data, **options):
    return deterministic.holdout(SMALL, run.prior, data, **options)


def margin(run, data, **options):
    return deterministic.margin(BARE, BARE.init(KEY, data[0]), data, radius=20, **options)


def disagreement(run, data, **options):
    surrogate = holdout(run, blobs(403, seed=1), delta=0.01)
    return deterministic.disagreement(SMALL, run.posterior.mean, surrogate, data[0], key=KEY, **options)


def pipeline(run, data, **options):
    return nv.prove(SMALL, data, key=KEY, **options)


CERTIFIERS = [stochastic, several_risks, any_kind, single_draw, vote, occam, holdout, margin, disagreement]
CERTIFIERS += [pipeline]
TRAINERS = {
    "learnt prior": lambda prior, **options: nv.Prior.learn(SMALL, COPIES, key=KEY, **QUICK, **options),
    "implicit prior": lambda prior, **options: variants.implicit_prior(
        SMALL, prior, COPIES, key=KEY, runs=2, sgd_epochs=0, steps=0, **options
    ),
}


@pytest.fixture
def no_training(monkeypatch):
    for module in ("fit", "sgd", "learning"):
        monkeypatch.setattr(f"nonvacuous.training.{module}.minimise", lambda *_: pytest.fail("It trained."))


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_copies_are_refused_before_any_training(run, certifier, no_training):
    with pytest.raises(nv.InputError, match=REFUSAL):
        certifier(run, COPIES)


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_the_users_word_is_taken_and_stored(run, certifier, tmp_path):
    certifier(run, COPIES, independent=True).save(tmp_path)
    stored = nv.load(tmp_path).certificate
    assert stored.independent
    assert not stored.void
    assert WORD in stored.assumptions
    assert stored.warnings


@pytest.mark.parametrize("name", TRAINERS)
def test_a_prior_does_not_learn_from_copies(prior, name, no_training):
    with pytest.raises(nv.InputError, match=REFUSAL):
        TRAINERS[name](prior)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_prior_learns_on_the_users_word_which_its_certificate_needs_too(prior, name):
    learnt = TRAINERS[name](prior, independent=True)
    assert learnt.split.total == 403
    with pytest.raises(nv.InputError, match=REFUSAL):
        deterministic.holdout(SMALL, learnt, COPIES)


def test_the_word_and_what_it_overruled_are_shown_everywhere_and_nothing_is_printed(run, tmp_path, capsys):
    made = stochastic(run, COPIES, independent=True)
    made.save(tmp_path)
    verified = nv.verify(tmp_path, data=COPIES, key=KEY)
    assert verified
    assert WORD in str(made.certificate)
    assert WORD in str(verified)
    assert "declared that the examples are independent" in report_page(tmp_path)
    shown = (made.certificate, made.certificate.explain(), nv.load(tmp_path).certificate, nv.verify(tmp_path))
    for each in (*shown, verified):
        assert str(each).count(made.certificate.warnings[0]) == 1
    assert capsys.readouterr() == ("", "")


def test_a_certificate_without_the_word_does_not_claim_it(run):
    assert not run.certificate.independent
    assert WORD not in run.certificate.assumptions
    assert run.certificate.warnings == ()


@pytest.mark.parametrize("word", ["no", 1, None])
def test_only_true_is_the_users_word(run, word):
    for call in (
        lambda **given: holdout(run, COPIES, **given),
        lambda **given: pipeline(run, COPIES, **given),
    ):
        with pytest.raises(nv.InputError, match="True or False"):
            call(independent=word)


def test_copies_within_their_groups_need_no_word(run):
    made = stochastic(run, COPIES, groups=ORIGINALS).certificate
    assert (made.n, made.independent, made.warnings) == (101, False, ())


def test_verify_looks_for_itself_where_the_record_has_no_word(run, tmp_path):
    made = holdout(run, COPIES, independent=True)
    assumptions = tuple(each for each in made.certificate.assumptions if each != WORD)
    silent = dataclasses.replace(made.certificate, independent=False, assumptions=assumptions, warnings=())
    nv.Run(silent, made.subject).save(tmp_path)
    verification = nv.verify(tmp_path, data=COPIES)
    assert verification.status == "partial"
    assert {check.name for check in verification.checks if not check.passed} == {"Independence"}
    assert str(silent.bound) not in str(verification)


def test_the_word_cannot_be_used_and_left_unsaid(run, tmp_path):
    holdout(run, COPIES, independent=True).save(tmp_path)
    forge(tmp_path, lambda record: record["assumptions"].remove(WORD))
    assert nv.verify(tmp_path, data=COPIES).status == "failed"


@pytest.mark.parametrize(
    ("made_by", "certifier"), [("fit", stochastic), ("objective", single_draw), ("folder", vote)]
)
def test_a_posterior_remembers_that_its_rows_came_in_groups(run, data, certifier, made_by, tmp_path):
    # These rows show no sign of their groups.
    if made_by == "fit":
        posterior, _ = nv.fit(SMALL, run.prior, data, key=KEY, groups=ORIGINALS, steps=0)
    elif made_by == "objective":
        objective = nv.objective(SMALL, run.prior, data, groups=ORIGINALS)
        posterior = objective.posterior(*objective.init())
    else:
        stochastic(run, data, groups=ORIGINALS).save(tmp_path)
        posterior = nv.load(tmp_path).posterior
    grouped = dataclasses.replace(run, subject=posterior)
    with pytest.raises(nv.InputError, match="trained with groups="):
        certifier(grouped, data)
    assert certifier(grouped, data, groups=ORIGINALS).certificate.n == 101
    assert WORD in certifier(grouped, data, independent=True).certificate.assumptions
