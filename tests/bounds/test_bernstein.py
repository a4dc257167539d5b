"""The unexpected Bernstein inequality, against mpmath and against problems whose truth is known."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.bounds.bernstein import _GRID, BERNSTEIN, Parameters
from nonvacuous.bounds.inequality import Setting
from nonvacuous.proof import certify
from nonvacuous.report import report_page
from tests.support import forge, true_bernstein_bound

KEY = jax.random.key(0)
LINEAR = nv.MLP(())
RISK = nv.risks.absolute(4)


def g(loss, centre, u, limit=1):
    eta = u / (limit - centre)
    return loss + eta * (-np.log(1 - u) - u) / u**2 * (loss - centre) ** 2


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3)).astype(np.float32)
    return x, (x[:, 0] + 0.5 + 0.3 * rng.normal(size=1500)).astype(np.float32)


@pytest.fixture(scope="module")
def posterior(line):
    prior = nv.Prior.at_init(LINEAR, KEY, input_shape=(3,))
    return nv.fit(LINEAR, prior, line, key=KEY, risk=RISK, inequality="bernstein", steps=400)[0]


def certified(kind, posterior, data, **options):
    options = {"risk": RISK, "inequality": "bernstein", **options}
    prior = posterior.prior
    if kind == "stochastic":
        return nv.Run(nv.certify(LINEAR, prior, posterior, data, key=KEY, **options), posterior)
    if kind == "holdout":
        return nv.deterministic.holdout(LINEAR, prior, data, **options)
    return nv.deterministic.single_draw(LINEAR, prior, posterior, data, key=KEY, **options)


def test_the_theorems_exponential_moment_is_at_most_one_at_every_point_of_the_grids():
    """E exp(η(EX − g(X))) ≤ 1, for losses on two points, which are the hardest."""
    rng = np.random.default_rng(0)
    for losses in [
        np.array([0.0, 1.0]),
        *rng.uniform(size=(20, 2)),
        *np.c_[rng.uniform(size=20), np.ones(20)],
    ]:
        for chance in (1e-4, 0.02, 0.5, 0.98):
            chances = np.array([1 - chance, chance])
            exponents = _GRID.eta[:, None] * (chances @ losses - _GRID.g(losses[:, None]).T)
            assert (np.exp(exponents) @ chances).max() <= 1 + 1e-12
    assert BERNSTEIN.cost == pytest.approx(np.log(len(set(zip(*_GRID, strict=True)))))


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_on_known_losses_is_the_least_on_the_grids(seed):
    rng = np.random.default_rng(seed)
    losses = rng.beta(*rng.uniform(0.5, 50, 2), size=500)
    nats = rng.uniform(0, 40)
    by_point = [
        g(losses, centre, u).mean() + (nats - np.log(0.05)) * (1 - centre) / (u * 500)
        for centre, u in zip(*_GRID, strict=True)
    ]
    bound = BERNSTEIN.bound([losses.mean(), (losses**2).mean()], nats, Setting(500, 0.05))
    assert 0 <= bound - min(1, *by_point) < 2e-6
    estimate = BERNSTEIN.estimate(jnp.float32([losses.mean(), (losses**2).mean()]), nats, Setting(500, 0.05))
    assert estimate == pytest.approx(min(by_point), abs=1e-4)


def test_raising_a_loss_to_the_lower_limit_makes_g_least():
    parameters = Parameters(0.875, 0.9)
    losses = np.linspace(0, 1, 10_001)
    assert parameters.lower == pytest.approx(losses[g(losses, 0.875, 0.9).argmin()], abs=1e-4)


@pytest.mark.parametrize("kind", ["stochastic", "single-draw", "holdout"])
def test_a_certificate_follows_from_its_record_and_is_saved_verified_and_described(
    kind, posterior, line, tmp_path
):
    run = certified(kind, posterior, line)
    stated = run.certificate
    assert 0 <= stated.bound - true_bernstein_bound(stated) < 2e-6 * RISK.maximum
    assert stated.bound < certified(kind, posterior, line, inequality="kl").certificate.bound
    assert stated.selection_cost >= BERNSTEIN.cost
    assert sum(stated.parts.kind.terms(stated).values()) == pytest.approx(stated.bound)
    assert "Spread of the losses" in stated.explain()
    assert "bernstein, at the centre" in str(stated)
    assert not any("author's own" in each for each in stated.assumptions)

    run.save(tmp_path)
    record = json.loads((tmp_path / "certificate.json").read_text())
    lower = {"lower"} if kind == "stochastic" else set()
    assert record["bernstein"].keys() == {"limit", "centre", "u", "sample_mean"} | lower
    assert nv.load(tmp_path).certificate == stated
    assert nv.verify(tmp_path, data=line)
    assert "Allowance for uneven results" in report_page(tmp_path)
    assert nv.flat_record(tmp_path)["bernstein.u"] == stated.bernstein["u"]


def test_the_stated_mean_of_g_is_that_of_whole_draws(posterior, line):
    x, y = line

    def mean_of_g(params, record):
        losses = np.minimum(np.abs(LINEAR.apply(params, x)[:, 0] - y), 4).astype(float)
        return g(np.maximum(losses, record.get("lower", 0)), record["centre"], record["u"], 4).mean()

    one = certified("single-draw", posterior, line)
    assert (
        0
        <= one.certificate.bernstein["sample_mean"] - mean_of_g(one.params, one.certificate.bernstein)
        < 1e-5
    )
    record = certified("stochastic", posterior, line).certificate.bernstein
    draws = [mean_of_g(posterior.sample(key), record) for key in jax.random.split(KEY, 300)]
    assert record["sample_mean"] == pytest.approx(np.mean(draws), abs=5 * np.std(draws) / 300**0.5 + 0.003)


def test_a_groups_g_is_never_below_that_of_its_mean_under_one_draw(posterior, line):
    x, y = line
    groups = np.arange(len(y)) // 5
    record = certified("stochastic", posterior, line, groups=groups, trials=30_000).certificate.bernstein
    draws = []
    for key in jax.random.split(KEY, 100):
        losses = np.minimum(np.abs(LINEAR.apply(posterior.sample(key), x)[:, 0] - y), 4).astype(float)
        draws.append(g(losses.reshape(-1, 5).mean(axis=1), record["centre"], record["u"], 4).mean())
    assert record["sample_mean"] > np.mean(draws)


def test_the_pilots_noise_is_not_the_trials(posterior, line, monkeypatch):
    keys = []
    count_errors = certify.count_errors

    def listening(sampler, posterior, sample, key, *rest):
        keys.append(jax.random.key_data(key).tolist())
        return count_errors(sampler, posterior, sample, key, *rest)

    monkeypatch.setattr(certify, "count_errors", listening)
    certified("stochastic", posterior, line)
    assert len(keys) == 2
    assert keys[0] != keys[1]


@pytest.mark.parametrize("kind", ["stochastic", "single-draw"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["bernstein"].update(sample_mean=record["bernstein"]["sample_mean"] - 1e-4),
        lambda record: record["bernstein"].update(centre=record["bernstein"]["centre"] + 0.01),
        lambda record: record["bernstein"].update(u=record["bernstein"]["u"] + 0.001),
        lambda record: record["bernstein"].update(limit=3.0),
        lambda record: record["bernstein"].pop("lower", None) or record["bernstein"].update(lower=0.5),
        lambda record: record.update(means=[]),
        lambda record: record.update(selection_cost=record["selection_cost"] - BERNSTEIN.cost),
    ],
)
def test_a_forged_record_fails(kind, edit, posterior, line, tmp_path):
    certified(kind, posterior, line).save(tmp_path)
    forge(tmp_path, edit)
    assert nv.verify(tmp_path, data=line).status == "failed"


@pytest.mark.parametrize("kind", ["stochastic", "single-draw"])
def test_a_spread_that_is_understated_consistently_fails_on_the_data(kind, posterior, line, tmp_path):
    run = certified(kind, posterior, line, **({"trials": 3_000_000} if kind == "stochastic" else {}))
    stated = run.certificate
    lowered = [(*stated.means[:-1], share * stated.means[-1]) for share in np.linspace(0.8, 1, 100).tolist()]
    means = next(
        each
        for each in lowered
        if stated.parts.bernstein(each, stated.nats, stated.setting)["sample_mean"] > stated.empirical_error
    )
    record = stated.parts.bernstein(means, stated.nats, stated.setting)
    forged = dataclasses.replace(stated, means=means, bernstein=record)
    nv.Run(dataclasses.replace(forged, bound=forged.implied_bound()), run.subject).save(tmp_path)
    failed = [check.name for check in nv.verify(tmp_path, data=line).checks if check.passed is False]
    assert failed == ["Error"]


def test_a_stored_inequality_of_the_users_own_by_that_name_stays_their_own(run, data, folder):
    def formula(error, nats, n, delta):
        return error + (nats - jnp.log(delta) + 1 / 8) / n**0.5

    mine = nv.Inequality("mine", formula)
    certificate = nv.certify(nv.MLP((8,)), run.prior, run.posterior, data, key=KEY, inequality=mine)
    nv.Run(certificate, run.posterior).save(folder, overwrite=True)
    forge(folder, lambda record: record.update(inequality="bernstein"))
    assert nv.verify(folder, data=data).status == "partial"
    assert nv.verify(folder, data=data, inequality=nv.Inequality("bernstein", formula))
    assert "inequality=inequality" in report_page(folder)


def test_the_balanced_error_is_refused(run, data):
    with pytest.raises(nv.InputError, match="cannot bound the balanced error"):
        nv.certify(
            nv.MLP((8,)),
            run.prior,
            run.posterior,
            data,
            key=KEY,
            risk=nv.risks.balanced_error(),
            inequality="bernstein",
        )


def test_prove_picks_it_for_a_regression(line):
    assert nv.prove(LINEAR, line, key=KEY, risk=RISK).certificate.inequality == "bernstein"
