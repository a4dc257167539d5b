"""Certificates of every risk, with and without groups, against closed forms and mpmath.

The model is linear, so each output is Gaussian and each example's expected loss is known.
"""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous import deterministic, risks
from tests.support import diagonal, forge, true_bound, true_kl_inverse

KEY = jax.random.key(0)
LINEAR = nv.MLP(())
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2)).astype(np.float32)
VALUES = X[:, 0] + RNG.normal(size=300) / 2
RARE = np.int32(VALUES > 1)
# One group has a third of the rows, and is mislabelled.
GROUPS = np.where(np.arange(300) % 3 == 0, 0, 1 + np.arange(300) // 6)
FLIPPED = np.where(GROUPS == 0, 1 - RARE, RARE)
COST = risks.cost([[0, 1], [6.3, 0]])
HINGE = risks.custom(lambda outputs, y: 1 - (2 * y - 1) * outputs[0], 2, name="hinge loss")

PRIOR = nv.Prior.declared(
    {"params": {"Dense_0": {"bias": np.float32([-0.5]), "kernel": np.float32([[1], [0]])}}}
)
POSTERIOR = diagonal(PRIOR, [[0.5], [[1], [-0.5]]], [[-0.5], [[0.3], [0]]], index=60)
BIAS, KERNEL = (np.float64(leaf).ravel() for leaf in jax.tree.leaves(POSTERIOR.mean))
MEAN = X @ KERNEL + BIAS
DEVIATION = np.sqrt(
    np.exp(np.float64(POSTERIOR.prior_log_variance)) * (np.exp(-0.5) + X**2 @ np.exp([0.3, 0]))
)
# Equally likely values of each example's output.
OUTPUTS = MEAN + DEVIATION * stats.norm.ppf((np.arange(2000)[:, None] + 0.5) / 2000)

# Each risk's labels, and its loss on outputs.
CASES = {
    "error": (risks.error(), FLIPPED, lambda out: (out > 0) != FLIPPED),
    "class": (risks.class_error(1), FLIPPED, lambda out: (out > 0) != FLIPPED),
    "balanced": (risks.balanced_error(), FLIPPED, lambda out: (out > 0) != FLIPPED),
    "cost": (COST, FLIPPED, lambda out: np.where(FLIPPED, 6.3 * (out <= 0), out > 0)),
    "absolute": (risks.absolute(1.2), VALUES, lambda out: np.minimum(abs(out - VALUES), 1.2)),
    "squared": (risks.squared(1.2), VALUES, lambda out: np.minimum((out - VALUES) ** 2, 1.2)),
    "own": (HINGE, FLIPPED, lambda out: np.clip(1 - (2 * FLIPPED - 1) * out, 0, 2)),
}
# Every risk on independent rows; and on groups, one of each way to count.
each_case = pytest.mark.parametrize(
    ("case", "groups"),
    [
        *(pytest.param(case, None, id=case) for case in CASES),
        *(pytest.param(case, GROUPS, id=f"{case} in groups") for case in ("error", "balanced", "absolute")),
    ],
)


def certified(risk, y=FLIPPED, **options):
    return nv.certify(LINEAR, PRIOR, POSTERIOR, (X, y), key=KEY, risk=risk, **{"trials": 20_000, **options})


def strata(case, losses, groups):
    """For each part that is bounded apart, its units' mean losses."""
    names = np.arange(300) if groups is None else groups
    parts = {"class": [FLIPPED == 1], "balanced": [FLIPPED == 0, FLIPPED == 1]}.get(
        case, [np.ones(300, bool)]
    )
    return [[losses[part & (names == name)].mean() for name in set(names[part])] for part in parts]


def failed(verification):
    return [check.name for check in verification.checks if check.passed is False]


@each_case
def test_the_figures_are_the_risks_own(case, groups):
    risk, y, loss = CASES[case]
    made, parts = certified(risk, y, groups=groups), strata(case, loss(OUTPUTS).mean(axis=0), groups)
    assert made.empirical_error == pytest.approx(np.mean(list(map(np.mean, parts))), abs=0.008 * risk.maximum)
    assert (made.unit, made.risk["maximum"]) == ("example" if groups is None else "group", risk.maximum)
    assert made.empirical_error == made.errors / made.trials
    if case != "balanced":
        assert (made.n, made.trials) == (len(parts[0]), -(-20_000 // len(parts[0])) * len(parts[0]))
    counts = made.classes if case == "balanced" else [vars(made)]
    assert [each["n"] for each in counts] == list(map(len, parts))
    shared = {"delta": 0.035 / len(parts), "delta_monte_carlo": 0.0175 / len(parts)}
    scaled = ({**vars(made), **each, **shared, "errors": each["errors"] / risk.maximum} for each in counts)
    true = risk.maximum * mpmath.fsum(true_bound(SimpleNamespace(**each)) for each in scaled) / len(parts)
    assert 0 <= made.bound - true < 2.1e-6 * risk.maximum


def test_a_group_is_one_trial_with_fresh_weights_for_each_row():
    chances = ((OUTPUTS > 0) != FLIPPED).mean(axis=0)
    variance = np.sum(chances * (1 - chances) / np.bincount(GROUPS)[GROUPS] ** 2)
    options = {"groups": GROUPS, "trials": 1}
    runs = [
        nv.certify(LINEAR, PRIOR, POSTERIOR, (X, FLIPPED), key=jax.random.key(seed), **options)
        for seed in range(30)
    ]
    assert {(each.n, each.trials) for each in runs} == {(51, 51)}
    assert 0.45 < np.var([each.errors for each in runs], ddof=1) / variance < 1.9


def test_statements_made_together_share_delta():
    both = certified([risks.class_error(1), COST], delta=0.04, delta_monte_carlo=0.01)
    assert [(each.delta, each.delta_monte_carlo) for each in both] == [(0.02, 0.005)] * 2
    assert both[1] == certified(COST, delta=0.02, delta_monte_carlo=0.005)
    assert certified([COST]) == [certified(COST)]
    for wrong, message in (
        ([], "number of risks"),
        (["error"], "made by a function"),
        (risks.error, "made by"),
    ):
        with pytest.raises(nv.InputError, match=message):
            certified(wrong)


def test_a_loss_above_its_maximum_is_clipped_and_counted():
    made = certified(risks.custom(lambda outputs, y: 1000.0 * y - 500, 3), RARE)
    assert made.empirical_error == pytest.approx(3 * RARE.mean())
    assert made.capped == pytest.approx(RARE.mean())
    assert f"or about {RARE.sum()} examples, lose the most" in str(made)


def test_a_class_of_under_eight_examples_is_bounded_by_the_maximum():
    few = np.int32(np.argsort(np.argsort(-MEAN)) < 7)
    one, balanced = certified([risks.class_error(1), risks.balanced_error()], few)
    assert (one.n, one.bound) == (7, 1)
    assert "which says nothing" in one.guarantee
    assert "with under 8 examples" in str(one)
    assert 0.5 < balanced.bound < 1
    assert ordinary("margin", risks.class_error(1), np.arange(300) == 0, None).certificate.bound == 1
    assert certified(risks.balanced_error(), 0 * few).empirical_error > 0.5
    with pytest.raises(nv.InputError, match="include none"):
        certified(risks.class_error(1), 0 * few)
    with pytest.raises(nv.InputError, match="no class 2"):
        certified(risks.class_error(2))


def test_each_risk_reads_in_its_own_words():
    made = {case: certified(risk, y) for case, (risk, y, _) in CASES.items()}
    assert "of new examples of class 1 from" in made["class"].guarantee
    assert "has a mean absolute error, capped at 1.2, of at most 0." in made["absolute"].guarantee
    assert "has a mean hinge loss, clipped to [0, 2], of" in made["own"].guarantee
    assert "%" not in made["cost"].guarantee.partition(",")[2]
    assert made["cost"].guessing_error == pytest.approx(min(6.3 * FLIPPED.mean(), 1 - FLIPPED.mean()))
    assert all("constant answer" in str(made[case]) for case in ("cost", "absolute", "squared", "own"))
    assert f"on {np.sum(FLIPPED == 0)} examples" in str(made["class"])
    for case in ("error", "class", "balanced", "cost"):
        rate = made[case].classes[0]["errors"] / made[case].classes[0]["trials"]
        assert rate == pytest.approx((OUTPUTS > 0)[:, FLIPPED == 0].mean(), abs=0.015)
        assert f"Class 0         {rate:.2%}" in made[case].explain()
    assert "no better than always guessing" in made["error"].explain()
    assert "no better" not in certified(risks.balanced_error(), RARE).explain()
    assert "a random row of a new group" in certified(risks.error(), groups=GROUPS).guarantee


def test_a_target_is_hashed_as_floats_and_never_rescaled():
    risk = risks.absolute(1.2)
    made, moved = certified(risk, VALUES), certified(risk, VALUES + 1e-3)
    assert made.hashes["data"] != moved.hashes["data"]
    assert made == certified(risk, VALUES[:, None].astype(np.float32))
    assert certified(risk, VALUES + 100).bound == 1.2
    for y, message in (
        (VALUES + 1e8, "too large for float32"),
        (np.where(RARE, np.nan, 0), f"row {RARE.argmax()}"),
    ):
        with pytest.raises(nv.InputError, match=message):
            certified(risk, y)
    with pytest.raises(nv.InputError, match="For a quantity, pass risk="):
        certified(risks.error(), VALUES)


def test_an_own_loss_that_reads_something_new_is_compiled_again():
    level = [0.0]
    risk = risks.custom(lambda outputs, y: level[0] + 0 * outputs[0], 1)
    first, level[0] = certified(risk), 0.75
    assert (first.empirical_error, certified(risk).empirical_error) == (0, pytest.approx(0.75))


def test_the_rounding_of_targets_is_paid_for_or_refused():
    y = 3e6 + RNG.uniform(-0.1, 0.1, 300)
    prior = nv.Prior.declared(
        jax.tree.map(lambda leaf: np.full(leaf.shape, 3e6 * (leaf.ndim == 1)), PRIOR.mean)
    )
    made = deterministic.holdout(LINEAR, prior, (X, y), risk=risks.absolute(1000)).certificate
    assert np.abs(y - 3e6).mean() <= made.empirical_error < 0.2
    with pytest.raises(nv.InputError, match="too large for float32"):
        certified(risks.custom(lambda outputs, y: abs(outputs[0] - y), 1), y)
    assert certified(risks.absolute(1.2), np.append(VALUES[1:], 1e9 + 0.1)).n == 300
    assert certified(risks.absolute(1e9), np.full(300, 3 * 10**9)).bound == 1e9


def test_a_callback_in_an_own_loss_is_handed_one_example():
    def loss(outputs, y):
        def rows(values):
            return np.full(values.shape, 1 / values.size, np.float32)

        return jax.pure_callback(
            rows, jax.ShapeDtypeStruct((), np.float32), outputs[0], vmap_method="broadcast_all"
        )

    assert certified(risks.custom(loss, 1), trials=600).empirical_error == 1


def ordinary(kind, risk, y, groups):
    options = {"risk": risk, "groups": groups}
    if kind == "holdout":
        return deterministic.holdout(LINEAR, PRIOR, (X, y), **options)
    if kind == "occam":
        return deterministic.occam(LINEAR, PRIOR, POSTERIOR.mean, (X, y), code="float16", **options)
    if kind == "margin":
        weights = {"params": {"Dense_0": {"kernel": np.float32([[1], [0]])}}}
        return deterministic.margin(nv.MLP((), bias=False), weights, (X, y), radius=9, **options)
    make, size = (deterministic.vote, "members") if kind == "vote" else (deterministic.single_draw, "draws")
    return make(LINEAR, PRIOR, POSTERIOR, (X, y), key=KEY, **{size: 3}, **options)


@each_case
@pytest.mark.parametrize("kind", ["holdout", "occam", "single-draw"])
def test_one_network_has_the_bound_of_its_kind(kind, case, groups):
    risk, y, loss = CASES[case]
    run = ordinary(kind, risk, y, groups)
    made, (bias, kernel) = run.certificate, jax.tree.leaves(run.params)
    parts = strata(case, loss(X @ np.float64(kernel)[:, 0] + np.float64(bias)), groups)

    def bound(losses):
        n, delta = len(losses), 0.035 / len(parts)
        if made.inequality == "binomial":
            return stats.beta.isf(delta, sum(losses) + 1, n - sum(losses))
        nats = made.kl + made.selection_cost - np.log(delta) + np.log(2 * n**0.5) * (kind == "single-draw")
        return risk.maximum * float(true_kl_inverse(np.mean(losses) / risk.maximum, nats / n))

    assert (made.inequality == "binomial") == (kind == "holdout" and groups is None and risk.zero_one)
    assert -1e-7 <= made.bound - np.mean(list(map(bound, parts))) < 4e-6 * risk.maximum


@pytest.mark.parametrize(("case", "groups"), [("class", None), ("balanced", GROUPS)])
def test_a_vote_is_bounded_by_twice_its_members(case, groups):
    run = ordinary("vote", CASES[case][0], FLIPPED, groups)
    made, wrong = run.certificate, [(LINEAR.apply(params, X)[:, 0] > 0) != FLIPPED for params in run.networks]
    members = [strata(case, np.asarray(each), groups) for each in wrong]
    bounds = [
        true_kl_inverse(
            np.mean(part),
            (kl + made.selection_cost + np.log(2 * len(part) ** 0.5 * len(parts) / 0.035)) / len(part),
        )
        for parts, kl in zip(members, made.details["kl"], strict=True)
        for part in parts
    ]
    true = np.minimum(2 * np.float64(bounds).reshape(3, -1).mean(axis=0), 1).mean()
    assert true <= made.bound < true + 0.02


@pytest.mark.parametrize("kind", ["vote", "margin"])
@pytest.mark.parametrize("case", ["cost", "absolute", "own"])
def test_a_kind_that_counts_mistakes_refuses_other_losses(kind, case):
    with pytest.raises(nv.InputError, match="needs a loss of 0 or 1"):
        ordinary(kind, *CASES[case][:2], None)


@each_case
def test_every_run_is_saved_loaded_and_verified(case, groups, tmp_path):
    risk, y, _ = CASES[case]
    runs = [nv.Run(certified(risk, y, groups=groups), POSTERIOR)]
    kinds = {"balanced": ["holdout", "vote", "margin"], "absolute": ["occam", "single-draw"]}.get(case, [])
    for run in [*runs, *(ordinary(kind, risk, y, groups) for kind in kinds)]:
        run.save(tmp_path, overwrite=True)
        again = nv.load(tmp_path).certificate
        assert (again, str(again), again.explain()) == (
            run.certificate,
            str(run.certificate),
            run.certificate.explain(),
        )
        model = nv.MLP((), bias=again.kind != "margin")
        verification = nv.verify(tmp_path, model=model, data=(X, y), risk=risk, groups=groups, key=KEY)
        assert verification, str(verification)
    record = json.loads((tmp_path / "certificate.json").read_text())
    assert (record["format"], record["risk"], record["warnings"]) == (3, risk.describe(), [])


def test_verify_asks_for_what_a_folder_cannot_hold(tmp_path):
    nv.Run(certified(HINGE, groups=GROUPS), POSTERIOR).save(tmp_path)

    def verified(**options):
        return nv.verify(tmp_path, model=LINEAR, data=(X, FLIPPED), key=KEY, **options)

    for given, wanted in (
        ({"groups": GROUPS}, "needs the risk's function"),
        ({"risk": HINGE}, "needs the groups"),
    ):
        assert (verified(**given).status, wanted in str(verified(**given))) == ("partial", True)
    assert verified(risk=HINGE, groups=[f"patient {-name}" for name in GROUPS])
    assert failed(verified(risk=HINGE, groups=np.roll(GROUPS, 1))) == ["Data"]
    other = verified(
        risk=risks.custom(lambda outputs, y: jnp.float32(2), 2, name="hinge loss"), groups=GROUPS
    )
    assert "Error" in failed(other)
    assert "or risk that was passed" in str(other)
    with pytest.raises(nv.InputError, match="another risk: its name is 'hinge loss', not 'cost'"):
        verified(risk=COST, groups=GROUPS)


@pytest.mark.parametrize(
    ("case", "groups", "edit"),
    [
        ("error", GROUPS, lambda record: record.update(unit="example")),
        ("error", None, lambda record: record.update(risk=risks.class_error(1).describe())),
        ("class", None, lambda record: record.update(risk=risks.error().describe())),
        ("class", None, lambda record: record["risk"].update(label=0)),
        ("class", None, lambda record: record["classes"][0].update(errors=0)),
        ("class", None, lambda record: record["classes"].pop(0)),
        ("balanced", None, lambda record: record["classes"].pop()),
        ("balanced", None, lambda record: record["classes"][1].update(errors=0)),
        ("absolute", None, lambda record: record["risk"].update(cap=12.0)),
        ("absolute", None, lambda record: record["risk"].update(name="squared")),
        ("absolute", None, lambda record: record.update(guessing_errors=300.0)),
        ("cost", None, lambda record: record["risk"].update(matrix=[[0, 6.3], [6.3, 0]])),
        ("absolute", None, lambda record: record.update(capped=0.9)),
        ("cost", None, lambda record: record.update(format=1)),
        ("cost", None, lambda record: record.pop("risk")),
    ],
)
def test_a_statement_about_another_risk_or_unit_is_found_false(case, groups, edit, tmp_path):
    risk, y, _ = CASES[case]
    nv.Run(certified(risk, y, groups=groups), POSTERIOR).save(tmp_path)
    forge(tmp_path, edit)
    assert nv.verify(tmp_path, model=LINEAR, data=(X, y), groups=groups, key=KEY).status == "failed"


def test_the_binomial_limit_cannot_be_claimed_for_groups(tmp_path):
    ordinary("holdout", risks.error(), FLIPPED, GROUPS).save(tmp_path)
    forge(tmp_path, lambda record: record.update(inequality="binomial"))
    with pytest.raises(nv.DamagedRunError, match="Unknown inequality"):
        nv.load(tmp_path)
