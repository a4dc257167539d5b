import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous.inputs.examples import NO_CLASS, Examples
from nonvacuous.proof.split import prior_rows
from tests.support import SMALL, blobs, compilations, forge, true_bound

KEY = jax.random.key(0)
SHARE = 0.3
DATA = blobs(400)
THEIRS = prior_rows(KEY, 400, SHARE)
OURS = np.setdiff1d(np.arange(400), THEIRS)


def learn(data, **options):
    return nv.Prior.learn(SMALL, data, key=KEY, share=SHARE, steps=200, batch_size=50, **options)


def certified(data):
    prior = learn(data)
    objective = nv.objective(SMALL, prior, data)
    posterior = objective.posterior(*objective.init())
    return nv.Run(nv.certify(SMALL, prior, posterior, data, key=KEY, trials=5000), posterior)


@pytest.fixture(scope="module")
def learnt():
    return certified(DATA)


def test_the_split_is_shuffled_and_even():
    counts = np.bincount(np.concatenate([prior_rows(jax.random.key(seed), 40, 0.5) for seed in range(200)]))
    assert stats.binom(200, 0.5).ppf(1e-5) < counts.min() <= counts.max() < stats.binom(200, 0.5).isf(1e-5)


def test_the_prior_depends_on_its_own_rows_and_on_no_others(learnt):
    def mean_after_spoiling(rows):
        x, y = (each.copy() for each in DATA)
        x[rows], y[rows] = -x[rows] + 3, 1 - y[rows]
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(learn((x, y)).mean)])

    unspoilt = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(learnt.prior.mean)])
    np.testing.assert_array_equal(mean_after_spoiling(OURS), unspoilt)
    assert (mean_after_spoiling(THEIRS[1]) != unspoilt).any()


def test_a_second_prior_compiles_nothing_unless_its_training_differs(learnt):
    with compilations() as events:
        assert learn(blobs(400, seed=1)).fingerprint() != learnt.prior.fingerprint()
    assert events == []
    augmented = learn(DATA, decay=1, augment=lambda key, x: 2 * x)
    assert augmented.fingerprint() != learn(DATA, decay=1).fingerprint()


def test_a_chosen_decay_gives_the_prior_of_that_decay_alone(learnt):
    alone = [learn(DATA, decay=decay).fingerprint() for decay in (0.1, 1, 10)]
    assert len(set(alone)) == 3
    assert learnt.prior.fingerprint() in alone


def test_the_bound_counts_the_other_rows_alone():
    x, y = DATA
    # The prior's rows teach the opposite, so the error shows which rows were scored.
    data = x, np.where(np.isin(np.arange(400), THEIRS), 1 - y, y)
    prior = learn(data)
    objective = nv.objective(SMALL, prior, data)
    certificate = nv.certify(SMALL, prior, objective.posterior(*objective.init()), data, key=KEY, trials=5000)
    assert objective.n == certificate.n == 280
    assert certificate.empirical_error > 0.9


def test_the_holdout_bound_is_clopper_and_pearsons(learnt):
    certificate, (x, y) = learnt.certificate, DATA
    errors = int(np.sum((SMALL.apply(learnt.prior.mean, x[OURS])[:, 0] > 0) != y[OURS]))
    assert certificate.holdout_errors == errors
    assert 0.035 * 0.999 < stats.binom.cdf(errors, 280, certificate.holdout_bound) <= 0.035
    assert certificate.guessing_error == pytest.approx(min(y[OURS].mean(), 1 - y[OURS].mean()))
    assert true_bound(certificate) <= certificate.bound < 0.2
    assert "holdout bound" in str(certificate)


@pytest.mark.parametrize("rows", [np.arange(400)[::-1], OURS, THEIRS, np.arange(399)])
def test_other_or_reordered_rows_are_refused(learnt, rows):
    data = DATA[0][rows], DATA[1][rows]
    with pytest.raises(nv.InputError, match="in the same order"):
        nv.certify(SMALL, learnt.prior, learnt.posterior, data, key=KEY)
    with pytest.raises(nv.InputError, match="in the same order"):
        nv.objective(SMALL, learnt.prior, data)


def test_a_split_cannot_be_dropped_or_made_twice(learnt):
    with pytest.raises(nv.InputError, match="changed after"):
        nv.objective(SMALL, dataclasses.replace(learnt.prior, split=None), DATA)
    with pytest.raises(nv.InputError, match="already learnt"):
        nv.Prior.learn(SMALL, DATA, key=jax.random.key(1), start=learnt.prior)


def test_rows_of_a_class_that_the_model_lacks_are_errors(learnt):
    y = DATA[1].astype(np.int32)
    y[OURS[:140]] = NO_CLASS
    assert 0.5 <= certified(Examples(DATA[0], y)).certificate.empirical_error < 0.55


@pytest.mark.parametrize(
    ("edit", "failed"),
    [
        (lambda record: None, []),
        (lambda record: record["prior"]["split"].update(size=10), ["Hashes"]),
        (lambda record: record["prior"].update(split=None), ["Hashes"]),
        (lambda record: record.update(holdout_errors=100), ["Comparisons"]),
    ],
)
def test_verify_checks_the_split(learnt, tmp_path, edit, failed):
    learnt.save(tmp_path)
    forge(tmp_path, edit)
    assert [check.name for check in nv.verify(tmp_path, data=DATA).checks if not check.passed] == failed


def test_verify_refuses_a_bound_that_counts_the_priors_rows(learnt, tmp_path):
    stated = dataclasses.replace(learnt.certificate, n=360)
    nv.Run(dataclasses.replace(stated, bound=stated.implied_bound()), learnt.posterior).save(tmp_path)
    assert [check.name for check in nv.verify(tmp_path).checks if check.passed is False] == ["Split"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"share": 1}, "share"),
        ({"share": 0.001}, "at least 8"),
        ({"decay": -1}, "decay"),
        ({"progress": True}, "progress"),
        ({"augment": lambda key, x: x[:1]}, "augment turns"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(nv.InputError, match=cause):
        nv.Prior.learn(SMALL, DATA, key=KEY, **options)
