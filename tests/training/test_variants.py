import dataclasses
import math

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous import variants
from nonvacuous.bounds.relaxations import RELAXATIONS
from nonvacuous.families.scaled import Scaled
from nonvacuous.inputs.examples import Examples
from nonvacuous.proof.network import trace_on
from nonvacuous.proof.sampler import Sampler
from tests.support import SETTINGS, SMALL, forge, scrambled

KEY = jax.random.key(0)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)


def verified(posterior, data, folder, **options):
    certificate = nv.certify(SMALL, posterior.prior, posterior, data, key=KEY, trials=20_000, **options)
    nv.Run(certificate, posterior).save(folder)
    assert nv.verify(folder, data=data, key=KEY)
    return certificate


@pytest.mark.parametrize("name", [each.name for each in RELAXATIONS])
def test_each_inequality_certifies(run, data, tmp_path, name):
    certificate = verified(run.posterior, data, tmp_path, inequality=name)
    assert certificate.inequality == name
    assert certificate.selection_cost == pytest.approx(
        math.log(200 * (64 if name in ("linear", "catoni") else 1))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [each.name for each in RELAXATIONS])
def test_each_inequality_trains_toward_its_own_certificate(data, name):
    def model(params, x):
        return x @ params[0]

    prior = nv.Prior.declared([np.zeros((6, 1))])
    posterior, history = nv.fit(model, prior, data, key=KEY, inequality=name, steps=400, basis=None)
    certificate = nv.certify(model, prior, posterior, data, key=KEY, inequality=name)
    assert certificate.empirical_error < 0.1
    assert history[-1]["estimate"] == pytest.approx(certificate.bound, abs=0.03)


@pytest.mark.parametrize("rate", [0, 0.25])
@pytest.mark.slow
def test_the_l2_and_dropout_posteriors(prior, data, tmp_path, rate):
    prior = variants.with_dropout(prior, rate) if rate else prior
    posterior, history = variants.fit_l2(SMALL, prior, data, key=KEY, **SETTINGS)
    certificate = verified(posterior, data, tmp_path)
    moved = jax.tree.leaves(jax.tree.map(np.subtract, posterior.mean, prior.mean))
    squares = sum((1 - rate if leaf.ndim > 1 else 1) * np.sum(leaf**2) for leaf in moved)
    assert certificate.kl == pytest.approx(squares / (2 * math.exp(posterior.prior_log_variance)), rel=1e-4)
    assert history[-1]["kl"] == pytest.approx(certificate.kl, rel=0.01)
    assert certificate.selection_cost == pytest.approx(math.log(200 * (19 if rate else 1)))
    assert (certificate.sampler, certificate.bound < 0.35) == ("weights" if rate else "local", True)
    assert ("with probability 0.25" in str(certificate)) == bool(rate)
    forge(tmp_path, lambda record: record["prior"].update(dropout=0.9))
    assert nv.verify(tmp_path).status == "failed"


def same_law(posterior, data):
    """Whether the certificate's sampler draws the logits that whole draws give."""
    sampler = Sampler.of("auto", trace_on(SMALL, posterior.mean, data, exact=True)[0], posterior.prior)
    draws = jax.jit(jax.vmap(posterior.sample))(jax.random.split(KEY, 20_000))
    whole = jax.vmap(SMALL.apply, (0, None))(draws, data[0][:1])
    sampled = jax.jit(sampler.independent, static_argnums=3)(posterior, data[0][:1], KEY, 20_000)
    return draws, stats.ks_2samp(whole.ravel(), sampled.ravel()).pvalue > 1e-4


@pytest.mark.slow
def test_dropout_masks_each_weight_afresh_and_no_bias(prior, data):
    masked = variants.with_dropout(prior, 0.31)
    draws, same = same_law(scrambled(SMALL, masked, data), data)
    kernel, bias = (np.asarray(draws["params"]["Dense_0"][name]) == 0 for name in ("kernel", "bias"))
    assert (same, bias.any()) == (True, False)
    np.testing.assert_allclose(kernel.mean(axis=0), 0.3, atol=0.015)
    assert np.mean(kernel[:, 0, 0] & kernel[:, 0, 1]) == pytest.approx(0.09, abs=0.01)
    with pytest.raises(nv.InputError, match="diagonal in this prior's own axes"):
        dataclasses.replace(scrambled(SMALL, prior, data), prior=masked).check()


def test_kl_and_draws_under_a_scale_for_each_weight(prior, data):
    rng = np.random.default_rng(0)
    scales = {
        at: np.exp(rng.normal(size=leaf.shape), dtype="f")
        for at, leaf in enumerate(jax.tree.leaves(prior.mean))
    }
    posterior = scrambled(SMALL, prior.resealed(family=Scaled(scales)), data, 0.5)
    draws, same = same_law(posterior, data)
    weights = np.hstack([np.float64(leaf).reshape(20_000, -1) for leaf in jax.tree.leaves(draws)])
    variance = math.exp(posterior.prior_log_variance) * flat(scales) ** 2
    ratio = weights.var(axis=0) / variance
    kl = np.sum((weights.mean(axis=0) - flat(prior.mean)) ** 2 / variance + ratio - 1 - np.log(ratio)) / 2
    assert (same, posterior.kl()) == (True, pytest.approx(kl, rel=0.02))


@pytest.mark.slow
def test_the_implicit_prior_averages_runs_that_never_saw_the_bounds_rows(prior, data, tmp_path, monkeypatch):
    seen, found = set(), []

    def spy(model, prior, sample, **options):
        seen.update(sample.x[:, 0].tolist())
        found.append(nv.fit(model, prior, sample, **options)[0])
        return found[-1], []

    monkeypatch.setattr(variants, "fit", spy)
    learnt = variants.implicit_prior(SMALL, prior, data, key=KEY, runs=2, **SETTINGS)
    assert not seen & set(data[0][learnt.bound_rows(Examples(data[0], np.int32(data[1]))), 0].tolist())
    mixture = [jax.vmap(each.sample)(jax.random.split(KEY, 20_000)) for each in found]
    mixture = np.vstack(
        [np.hstack([leaf.reshape(20_000, -1) for leaf in jax.tree.leaves(each)]) for each in mixture]
    )
    np.testing.assert_allclose(
        flat(learnt.scales) ** 2 * math.exp(learnt.grid.start), mixture.var(axis=0), rtol=0.06
    )
    np.testing.assert_allclose(flat(learnt.mean), mixture.mean(axis=0), atol=0.05 * mixture.std(axis=0).max())
    certificate = verified(nv.fit(SMALL, learnt, data, key=KEY, **SETTINGS)[0], data, tmp_path)
    assert (certificate.n, certificate.bound < 0.2) == (202, True)


@pytest.mark.slow
def test_a_fixed_mean_stays_where_it_is(prior, data):
    weights, _ = nv.train(SMALL, prior, data, key=KEY)
    decaying = optax.adamw(0.05, weight_decay=0.01)
    posterior, history = variants.fit_fixed_mean(
        SMALL, prior, weights, data, key=KEY, steps=200, optimizer=decaying
    )
    np.testing.assert_allclose(flat(posterior.mean), flat(weights), atol=1e-5)
    assert history[-1]["estimate"] < history[0]["estimate"]
    with pytest.raises(nv.InputError, match="would move the mean"):
        variants.fit_fixed_mean(SMALL, prior, weights, data, key=KEY, basis=nv.Eigenbasis(3))


def test_weight_decay_is_toward_the_initialisation(prior):
    weights, gradient = (jax.tree.map(lambda leaf, by=by: leaf + by, prior.mean) for by in (2, 1))
    rule = optax.chain(variants.decay_toward(prior.mean, 0.25), optax.sgd(0.1))
    updates, _ = rule.update(gradient, rule.init(weights), weights)
    np.testing.assert_allclose(flat(updates), -0.1 * flat(gradient) - 0.1 * 0.25 * 2, rtol=1e-5)
    with pytest.raises(nv.InputError, match="params="):
        rule.update(gradient, rule.init(weights))


def test_decay_toward_a_prior_leaves_out_what_is_frozen(prior, data):
    partly = nv.Prior.declared(prior.mean, frozen=["Dense_0"])
    rules = (optax.chain(variants.decay_toward(partly, strength), optax.sgd(0.05)) for strength in (0, 10))
    free, held = (flat(nv.train(SMALL, partly, data, key=KEY, optimizer=rule)[0]) for rule in rules)
    assert np.linalg.norm(held - flat(prior.mean)) < 0.5 * np.linalg.norm(free - flat(prior.mean))
