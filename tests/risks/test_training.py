"""Training on each risk and on groups: by `fit`, for a learnt prior, and in a user's own loop."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous import risks, variants
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import checked_groups

KEY = jax.random.key(0)
LINEAR = nv.MLP(())
RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3)).astype(np.float32)
SCORE = X[:, 0] + RNG.normal(size=3000) / 2
RARE = np.int32(SCORE > 1.9)
PRIOR = nv.Prior.at_init(LINEAR, KEY, input_shape=(3,))
LEARNING = {"key": KEY, "steps": 200, "decay": 0, "optimizer": optax.adam(0.03)}

# Ten long groups follow another rule than 200 short ones, and have most of the rows.
GROUPS = RNG.permutation(np.concatenate([np.arange(2600) % 10, 10 + np.arange(400) // 2]))
BY_GROUP = np.int32((X[:, 0] > 0) == (GROUPS >= 10))


def trained(risk, y, model=LINEAR, prior=PRIOR, groups=None):
    posterior, history = nv.fit(
        model, prior, (X, y), key=KEY, risk=risk, groups=groups, steps=300, basis=None
    )
    certificate = nv.certify(
        model, prior, posterior, (X, y), key=KEY, risk=risk, groups=groups, trials=30_000
    )
    return nv.Run(certificate, posterior, history)


def test_one_class_trains_on_the_balanced_error():
    run = trained(risks.class_error(1), RARE)
    other_class = run.certificate.classes[0]
    assert run.certificate.bound < 0.35
    # Training on the one class alone would give up the other.
    assert other_class["errors"] / other_class["trials"] < 0.3


@pytest.mark.parametrize(
    ("risk", "y", "model"),
    [
        (risks.cost([[0, 1, 4], [1, 0, 1], [4, 1, 0]]), np.digitize(X[:, 0], [-0.4, 0.4]), nv.MLP((), 3)),
        (risks.absolute(450), 5000 + 300 * SCORE, nv.MLP((), centre=5000, scale=300)),
        (risks.custom(lambda outputs, y: outputs.argmax() != y, 1), np.int32(SCORE > 0), nv.MLP((), 2)),
    ],
    ids=["cost", "absolute, in the target's units", "own, without a slope"],
)
def test_each_risk_is_trained_below_the_best_constant_answer(risk, y, model, tmp_path):
    run = trained(risk, y, model, nv.Prior.at_init(model, KEY, input_shape=(3,)))
    assert run.certificate.bound < run.certificate.guessing_error
    assert run.history[-1]["error"] == pytest.approx(run.certificate.empirical_error, abs=0.03 * risk.maximum)
    run.save(tmp_path)
    assert nv.load(tmp_path).certificate == run.certificate


def test_a_classifiers_loss_does_not_train_a_regression():
    with pytest.raises(nv.InputError, match="is a classifier's"):
        nv.objective(LINEAR, PRIOR, (X, SCORE), risk=risks.absolute(1), loss="logistic")


@pytest.mark.slow
def test_a_learnt_regression_has_the_same_bound_in_any_units(tmp_path):
    model, relative = nv.MLP((8,)), []
    for centre, scale in ((5000, 300), (1e-7, 2e-8)):
        y, risk = centre + scale * SCORE, risks.absolute(1.5 * scale)
        prior = nv.Prior.learn(model, (X, y), risk=risk, **LEARNING)
        run = trained(risk, y, model, prior)
        made = run.certificate
        predicted = nv.predict(model, run.posterior, X, key=KEY, risk=risk)
        assert np.minimum(abs(predicted - y), risk.cap).mean() == pytest.approx(
            made.empirical_error, rel=0.06
        )
        assert made.holdout_bound < made.guessing_error
        relative.append(made.bound / scale)
    assert np.ptp(relative) < 0.02 < 0.7 - max(relative)
    run.save(tmp_path)
    assert nv.verify(tmp_path, data=(X, y), key=KEY)


def test_a_targets_centre_and_scale_come_from_the_priors_rows():
    def learnt(y):
        return nv.Prior.learn(LINEAR, (X, y), risk=risks.squared(1e4), **(LEARNING | {"steps": 5}))

    y = 100 * SCORE
    prior = learnt(y)
    y[prior.bound_rows((X, np.float32(y)))] = 1e4
    again = learnt(y)
    jax.tree.map(np.testing.assert_array_equal, (prior.mean, prior.scales), (again.mean, again.scales))


def test_a_prior_serves_any_risk_on_the_same_labels():
    signs = 2.0 * RARE - 1
    prior = nv.Prior.learn(LINEAR, (X, signs), **(LEARNING | {"steps": 0}))
    own = risks.custom(lambda outputs, y: y * outputs[0] <= 0, 1)
    plain, mine = (
        nv.deterministic.holdout(LINEAR, prior, (X, signs), risk=each) for each in (risks.error(), own)
    )
    assert mine.certificate.errors == pytest.approx(plain.certificate.errors)


def test_training_weighs_each_group_alike():
    made = trained(risks.error(), BY_GROUP, groups=GROUPS).certificate
    assert (made.n, made.bound < 0.3) == (210, True)
    prior = nv.Prior.learn(LINEAR, (X, BY_GROUP), groups=GROUPS, **LEARNING)
    assert nv.error_rate(LINEAR, prior.mean, (X, BY_GROUP), groups=GROUPS) < 0.25


def test_groups_in_a_loop_of_ones_own():
    objective = nv.objective(LINEAR, PRIOR, (X, BY_GROUP), groups=GROUPS, basis=None, inequality="sqrt")
    np.testing.assert_allclose(np.bincount(GROUPS, objective.weights), 3000 / objective.n, rtol=1e-6)
    params, state = objective.init()
    with pytest.raises(nv.InputError, match=r"objective.weights\[rows\]"):
        jax.eval_shape(objective, params, state, (X, BY_GROUP), KEY)

    @jax.jit
    def loss(labels, weights):
        _, (_, info) = objective(params, state, (X, labels, weights), KEY)
        return info.loss

    in_short_groups = np.float32(GROUPS >= 10)
    flipped_elsewhere = np.where(in_short_groups, BY_GROUP, 1 - BY_GROUP)
    assert loss(BY_GROUP, in_short_groups) == loss(flipped_elsewhere, in_short_groups)
    assert loss(BY_GROUP, objective.weights) != loss(flipped_elsewhere, objective.weights)


def test_a_split_cuts_no_group():
    prior = nv.Prior.learn(LINEAR, (X, BY_GROUP), groups=GROUPS, **LEARNING)
    theirs, ours = prior.split.rows(Examples(X, BY_GROUP), checked_groups(GROUPS, 3000))
    assert not set(GROUPS[theirs]) & set(GROUPS[ours])
    assert (len(set(GROUPS[theirs])), len(theirs) + len(ours)) == (105, 3000)
    made = nv.deterministic.holdout(LINEAR, prior, (X, BY_GROUP), groups=GROUPS).certificate
    assert (made.n, "105 other groups" in str(made)) == (105, True)
    other = nv.Prior.learn(
        LINEAR, (X, np.where(np.isin(GROUPS, GROUPS[ours]), 0, BY_GROUP)), groups=GROUPS, **LEARNING
    )
    jax.tree.map(np.testing.assert_array_equal, prior.mean, other.mean)


def implicit(**options):
    return variants.implicit_prior(
        LINEAR, PRIOR, (X, BY_GROUP), key=KEY, runs=2, sgd_epochs=0, steps=0, **options
    )


def learnt(**options):
    return nv.Prior.learn(LINEAR, (X, BY_GROUP), **(LEARNING | {"steps": 0}), **options)


@pytest.mark.parametrize("make", [learnt, pytest.param(implicit, marks=pytest.mark.slow)])
def test_a_prior_and_its_bound_have_the_same_groups_or_none(make):
    by_rows, by_groups = make(), make(groups=GROUPS)
    assert nv.objective(LINEAR, by_groups, (X, BY_GROUP), groups=pd.Series(-GROUPS).astype(str)).n == 105
    for prior, groups, message in (
        (by_rows, GROUPS, "split by rows"),
        (by_groups, None, "split by groups"),
        (by_groups, np.roll(GROUPS, 1), "other data"),
    ):
        for call in (nv.objective, nv.deterministic.holdout):
            with pytest.raises(nv.InputError, match=message):
                call(LINEAR, prior, (X, BY_GROUP), groups=groups)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (GROUPS[1:], r"3,000 rows' group, but has shape \(2999,\)"),
        ("patient", r"shape \(\)"),
        (np.where(np.arange(3000) == 7, np.nan, GROUPS), "Row 7 has no group"),
        (["a", np.nan, *"b" * 2998], "Row 1 has no group"),
        (pd.array(["a", "a", None, *"b" * 2997], "string"), "Row 2 has no group"),
        (np.ma.array(GROUPS, mask=np.arange(3000) == 4), "Row 4 has no group"),
        (GROUPS % 7, "at least 8"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(nv.InputError, match=message):
        nv.objective(LINEAR, PRIOR, (X, BY_GROUP), groups=groups)


def test_a_checkpoint_is_of_one_risk_and_one_grouping(tmp_path):
    options = {"key": KEY, "steps": 300, "basis": None, "checkpoint": tmp_path}
    nv.fit(LINEAR, PRIOR, (X, BY_GROUP), groups=GROUPS, **options)
    for other in ({}, {"groups": GROUPS % 100}, {"groups": GROUPS, "risk": risks.cost([[0, 2], [1, 0]])}):
        with pytest.raises(nv.InputError, match="from another run"):
            nv.fit(LINEAR, PRIOR, (X, BY_GROUP), **options, **other)
