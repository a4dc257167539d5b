import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous.core import chunks
from nonvacuous.core.randomness import normals, stream
from nonvacuous.deterministic import single_draw
from tests.support import SMALL, blobs, diagonal, true_bound

KEY = jax.random.key(0)


def linear(params, x):
    return x @ params[0]


def elementwise(params, x):
    return jnp.sum(x * params[0][:, 0], axis=1)


def linear_posterior(shift=(-1, 1, 0, 0, 0, 0), log_ratio=0.0):
    """Weights N(shift, exp(log_ratio)·I)."""
    prior = nv.Prior.declared([np.zeros((6, 1))])
    return prior, diagonal(prior, [np.reshape(shift, (6, 1))], [np.full((6, 1), log_ratio)])


def test_the_bound_follows_from_its_figures(run):
    certificate = run.certificate
    assert 0 <= certificate.bound - true_bound(certificate) <= 1.01e-6
    assert (certificate.n, certificate.trials) == (403, 403 * math.ceil(150_000 / 403))
    assert (certificate.delta, certificate.delta_monte_carlo) == (0.035, 0.0175)
    assert certificate.selection_cost == pytest.approx(math.log(200))
    assert certificate.kl == run.posterior.kl()


def test_candidates_cost_as_much_as_dividing_delta(data):
    prior, posterior = linear_posterior()
    many = dataclasses.replace(prior, candidates=1000)
    charged = nv.certify(linear, many, dataclasses.replace(posterior, prior=many), data, key=KEY, trials=1)
    divided = nv.certify(linear, prior, posterior, data, key=KEY, trials=1, delta=0.035 / 1000)
    assert (
        charged.bound == divided.bound > nv.certify(linear, prior, posterior, data, key=KEY, trials=1).bound
    )


@pytest.mark.parametrize("certify", [nv.certify, single_draw])
def test_candidates_that_only_one_of_the_two_priors_declares_are_refused(data, certify):
    prior, posterior = linear_posterior()
    many = dataclasses.replace(prior, candidates=1000)
    for pair in ((many, posterior), (prior, dataclasses.replace(posterior, prior=many))):
        with pytest.raises(nv.InputError, match="another prior"):
            certify(linear, *pair, data, key=KEY)


def test_the_two_samplers_and_a_plain_loop_agree(run, data):
    weights = nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, sampler="weights")
    assert (run.certificate.sampler, weights.sampler) == ("local", "weights")
    assert weights.empirical_error == pytest.approx(run.certificate.empirical_error, abs=0.003)

    def error(key):
        return jnp.mean((SMALL.apply(run.posterior.sample(key), data[0])[:, 0] > 0) != data[1])

    errors = jax.jit(jax.vmap(error))(jax.random.split(KEY, 10_000))
    assert errors.mean() == pytest.approx(run.certificate.empirical_error, abs=0.003)


@pytest.mark.parametrize(("model", "sampler"), [(linear, "local"), (elementwise, "weights")])
def test_error_counts_have_the_mean_and_variance_of_independent_trials(monkeypatch, model, sampler):
    # Copies of one example in several chunks and groups of passes: any shared noise inflates the variance.
    monkeypatch.setattr(chunks, "CPU_FLOATS", 600)
    x, y = np.ones((11, 6), np.float32), np.ones(11)
    prior, posterior = linear_posterior(np.full(6, 0.2))
    runs = [
        nv.certify(model, prior, posterior, (x, y), key=jax.random.key(i), trials=11 * 67) for i in range(150)
    ]
    assert {(each.trials, each.sampler) for each in runs} == {(11 * 67, sampler)}
    counts, expected = (
        np.array([each.errors for each in runs]),
        stats.binom(11 * 67, stats.norm.cdf(-0.2 * 6**0.5)),
    )
    assert abs(counts.mean() - expected.mean()) < 4 * expected.std() / 150**0.5
    assert 0.65 < counts.var() / expected.var() < 1.45


def test_padding_is_not_counted(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_FLOATS", 3000)
    x, y = blobs(1009)
    y[-1] = x[-1, 1] < x[-1, 0]
    prior, posterior = linear_posterior(log_ratio=-60)
    wrong = int(np.sum((x[:, 1] > x[:, 0]) != y))
    certificate = nv.certify(linear, prior, posterior, (x, y), key=KEY, trials=35 * 1009 - 5)
    assert (certificate.errors, certificate.trials) == (35 * wrong, 35 * 1009)
    assert nv.error_rate(linear, posterior.mean, (x, y)) == wrong / 1009


def test_nan_logits_are_errors_and_the_certificate_says_nothing(data):
    certificate = nv.certify(
        lambda p, x: linear(p, x) * jnp.nan, *linear_posterior(), data, key=KEY, trials=1
    )
    assert certificate.empirical_error == certificate.bound == 1
    assert "100.00% of new examples from the same distribution, which says nothing" in str(certificate)


def test_the_sentence_rounds_against_us(run):
    sentence = dataclasses.replace(run.certificate, bound=0.120001).guarantee
    assert "at least 96.5%" in sentence
    assert "at most 12.01%" in sentence


def test_a_declared_prior_is_printed_as_an_assumption(run, data):
    assert "declared" in str(nv.certify(linear, *linear_posterior(), data, key=KEY, trials=1))
    assert "declared" not in str(run.certificate)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda p, x: linear(p, x - x.mean(0)), "batch of 7"),
        (lambda p, x: linear(p, x - x.mean(0)) + jnp.array([0, -1e9]), "batch of 7"),
        (jax.checkpoint(lambda p, x: jnp.dot(x, p[0], precision="default")), "precision"),
        (lambda p, x: jnp.dot(x, p[0], precision="BF16_BF16_F32"), "precision"),
        (lambda p, x: jax.nn.sigmoid(linear(p, x))[:, 0], "sigmoid"),
        (lambda p, x: (linear(p, x), x), "logits of shape"),
    ],
)
def test_a_model_that_is_not_what_would_be_certified_is_refused(data, model, message):
    with pytest.raises(nv.InputError, match=message):
        nv.certify(model, *linear_posterior(), data, key=KEY)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: jax.lax.map(lambda row: f(row), x)])
def test_a_model_is_certified_as_it_is_now_and_not_as_it_was(data, wrap):
    cuts, (prior, posterior) = [np.full(6, 100.0)], linear_posterior(log_ratio=-60)

    def model(params, x):
        return linear(params, wrap(lambda x: jnp.where(x < cuts[0], x, -x))(x)).squeeze()

    for cut in (100.0, 3.9):
        cuts[0] = np.full(6, cut)
        x = np.where(data[0] < cut, data[0], -data[0])
        wrong = np.sum((x[:, 1] > x[:, 0]) != data[1])
        assert nv.certify(model, prior, posterior, data, key=KEY, trials=1).errors == wrong
        assert nv.error_rate(model, posterior.mean, data) == wrong / len(x)


def test_features_keep_their_type_as_they_do_when_the_user_runs_the_model():
    x, pair = np.zeros((9, 6), np.uint8), linear_posterior(np.ones(6), -60)
    assert nv.certify(lambda p, x: linear(p, x - 1), *pair, (x, np.ones(9)), key=KEY, trials=1).errors == 0


def test_another_prior_is_refused(run, data):
    for seed, candidates in ((1, 1), (0, 2)):
        other = nv.Prior.at_init(SMALL, jax.random.key(seed), input_shape=(6,), candidates=candidates)
        with pytest.raises(nv.InputError, match="another prior"):
            nv.certify(SMALL, other, run.posterior, data, key=KEY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"delta": delta}, "delta must lie") for delta in (0, 1, -0.1, math.nan, "0.05")),
        ({"delta_monte_carlo": 0.035}, "less than the total"),
        ({"trials": 0}, "trials"),
        ({"progress": True}, "progress"),
        ({"sampler": "shared"}, "sampler"),
    ],
)
def test_bad_settings_are_named(run, data, options, message):
    with pytest.raises(nv.InputError, match=message):
        nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, **options)


def test_bad_data_is_named(run):
    with pytest.raises(nv.InputError, match="at least 8 examples"):
        nv.certify(SMALL, run.prior, run.posterior, blobs(7), key=KEY)
    with pytest.raises(nv.InputError, match=r"\(1, 5\)"):
        nv.certify(SMALL, run.prior, run.posterior, (np.ones((9, 5)), np.ones(9)), key=KEY)


@pytest.mark.parametrize("impl", ["threefry2x32", "threefry4x32", "rbg"])
def test_one_key_gives_independent_normal_streams(impl):
    key = jax.random.key(0, impl=impl)
    draw = jax.jit(lambda: [normals(stream(key, name), [(50_000,)] * 2) for name in ("train", "certify")])
    draws = np.reshape(draw(), (4, -1))
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.02)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-4
