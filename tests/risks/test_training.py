"""Training on each risk and on groups: by `fit`, for a learnt prior, and in a user's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous import risks, variants
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.groups import checked_groups

KEY, LINEAR, RNG = jax.random.key(0), nv.MLP(()), np.random.default_rng(0)
X = RNG.normal(size=(3000, 3)).astype(np.float32)
SCORE = X[:, 0] + RNG.normal(size=3000) / 2
RARE = np.int32(SCORE > 1.9)
PRIOR = nv.Prior.at_init(LINEAR, KEY, input_shape=(3,))
LEARNING = {"key": KEY, "steps": 200, "decay": 0, "optimizer": optax.adam(0.03)}

# Ten long groups follow another rule than 200 short ones, and have most of the rows.
GROUPS = RNG.permutation(np.concatenate([np.arange(2600) % 10, 10 + np.arange(400) // 2]))
BY_GROUP = np.int32((X[:, 0] > 0) == (GROUPS >= 10))


def trained(risk, y, model=LINEAR, prior=PRIOR, stated=None, **options):
    posterior, history = nv.fit(model, prior, (X, y), key=KEY, risk=risk, steps=300, **options)
    made = nv.certify(model, prior, posterior, (X, y), key=KEY, risk=stated or risk, trials=30_000, **options)
    return made, posterior, history


def test_one_class_trains_on_the_balanced_error():
    (missed, alarms), posterior, _ = trained(
        risks.class_error(1), RARE, stated=list(map(risks.class_error, (1, 0)))
    )
    balanced, same, history = trained(risks.balanced_error(), RARE)
    assert posterior.fingerprint() == same.fingerprint()
    assert max(missed.bound, alarms.bound, balanced.bound) < 0.35
    assert history[-1]["estimate"] == pytest.approx(balanced.bound, abs=0.03)
    assert trained(risks.error(), RARE, stated=risks.class_error(1))[0].empirical_error > 0.4


@pytest.mark.parametrize(
    ("risk", "y", "outputs"),
    [
        (risks.cost([[0, 1], [10, 0]]), np.int32(SCORE > 1), 1),
        (risks.cost([[0, 1, 4], [1, 0, 1], [4, 1, 0]]), np.digitize(X[:, 0], [-0.4, 0.4]), 3),
        (risks.absolute(1.5), SCORE, 1),
        (risks.squared(2), SCORE, 1),
        (risks.custom(lambda outputs, y: jnp.abs(outputs - y).sum(), 4), X[:, :2], 2),
        (risks.custom(lambda outputs, y: outputs.argmax() != y, 1), np.int32(SCORE > 0), 2),
    ],
    ids=["cost", "three costs", "absolute", "squared", "own", "own step"],
)
def test_each_risk_is_trained_below_the_best_constant_answer(risk, y, outputs):
    model = nv.MLP((), outputs)
    made, _, history = trained(risk, y, model, nv.Prior.at_init(model, KEY, input_shape=(3,)))
    assert made.bound < made.guessing_error
    assert history[-1]["error"] == pytest.approx(made.empirical_error, abs=0.03 * risk.maximum)


def test_a_classifiers_loss_does_not_train_a_regression():
    with pytest.raises(nv.InputError, match="is a classifier's"):
        nv.objective(LINEAR, PRIOR, (X, SCORE), risk=risks.absolute(1), loss="logistic")


@pytest.mark.slow
def test_a_learnt_regression_has_the_same_bound_in_any_units(tmp_path):
    model, relative = nv.MLP((8,)), []
    for centre, scale in ((0, 1), (5000, 300), (1e-7, 2e-8)):
        y, risk = centre + scale * SCORE, risks.absolute(1.5 * scale)
        prior = nv.Prior.learn(model, (X, y), risk=risk, **LEARNING)
        made, posterior, _ = trained(risk, y, model, prior)
        predicted = nv.predict(model, posterior, X, key=KEY, risk=risk)
        assert np.minimum(abs(predicted - y), risk.cap).mean() == pytest.approx(
            made.empirical_error, rel=0.06
        )
        assert made.holdout_bound < made.guessing_error
        relative.append(made.bound / scale)
    assert np.ptp(relative) < 0.02 < 0.7 - max(relative)
    nv.Run(made, posterior).save(tmp_path)
    assert nv.verify(tmp_path, data=(X, y), key=KEY)


def test_a_targets_centre_and_scale_come_from_the_priors_rows():
    def learnt(y):
        return nv.Prior.learn(LINEAR, (X, y), risk=risks.squared(1e4), **(LEARNING | {"steps": 5}))

    prior, y = learnt(100 * SCORE), 100 * SCORE
    y[prior.bound_rows(Examples(X, np.float32(y)))] = 1e4
    jax.tree.map(
        np.testing.assert_array_equal, (prior.mean, prior.scales), (learnt(y).mean, learnt(y).scales)
    )


def test_an_mlp_may_be_told_its_targets_units(tmp_path):
    model, y = nv.MLP((), centre=5000, scale=300), 5000 + 300 * SCORE
    made, posterior, _ = trained(risks.absolute(450), y, model)
    assert made.bound < made.guessing_error
    nv.Run(made, posterior).save(tmp_path)
    assert nv.verify(tmp_path, data=(X, y), key=KEY)


def test_a_prior_serves_any_risk_on_the_same_labels():
    signs = 2.0 * RARE - 1
    prior = nv.Prior.learn(LINEAR, (X, signs), **(LEARNING | {"steps": 0}))
    own = risks.custom(lambda outputs, y: y * outputs[0] <= 0, 1)
    plain, mine = (
        nv.deterministic.holdout(LINEAR, prior, (X, signs), risk=each) for each in (risks.error(), own)
    )
    assert mine.certificate.errors == pytest.approx(plain.certificate.errors)


def test_training_weighs_each_group_alike():
    made = trained(risks.error(), BY_GROUP, groups=GROUPS)[0]
    assert (made.n, made.bound < 0.3) == (210, True)
    prior = nv.Prior.learn(LINEAR, (X, BY_GROUP), groups=GROUPS, **LEARNING)
    assert nv.error_rate(LINEAR, prior.mean, (X, BY_GROUP), groups=GROUPS) < 0.25


def test_groups_in_a_loop_of_ones_own():
    objective = nv.objective(LINEAR, PRIOR, (X, BY_GROUP), groups=GROUPS, tempering_steps=100)
    (params, state), optimizer = objective.init(), optax.adam(0.05)
    np.testing.assert_allclose(np.bincount(GROUPS, objective.weights), 3000 / objective.n, rtol=1e-6)

    def step(carry, rows):
        params, state, moments = carry
        batch = (jnp.asarray(X)[rows], jnp.asarray(BY_GROUP)[rows], objective.weights[rows])
        grads, (state, _) = jax.grad(objective, has_aux=True)(params, state, batch, KEY)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), state, moments), None

    (params, state, _), _ = jax.lax.scan(
        step, (params, state, optimizer.init(params)), RNG.integers(3000, size=(400, 200))
    )
    posterior = objective.posterior(params, state)
    assert (
        nv.certify(LINEAR, PRIOR, posterior, (X, BY_GROUP), key=KEY, groups=GROUPS, trials=30_000).bound
        < 0.35
    )
    with pytest.raises(nv.InputError, match=r"objective.weights\[rows\]"):
        jax.eval_shape(objective, params, state, (X, BY_GROUP), KEY)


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
    options = {"key": KEY, "steps": 300, "checkpoint": tmp_path}
    nv.fit(LINEAR, PRIOR, (X, BY_GROUP), groups=GROUPS, **options)
    for other in ({}, {"groups": GROUPS % 100}, {"groups": GROUPS, "risk": risks.cost([[0, 2], [1, 0]])}):
        with pytest.raises(nv.InputError, match="from another run"):
            nv.fit(LINEAR, PRIOR, (X, BY_GROUP), **options, **other)
