"""Properties of a true certificate, each checked against a reference that shares no code with the library.

test_planted_faults.py requires each to hold, and to fail once a fault is planted.
"""

import collections
import dataclasses
import functools
import math
import re
import tempfile

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import nonvacuous as nv
from experiments.coverage.problems import stochastic_errors
from experiments.coverage.samplers import Summed
from nonvacuous import deterministic, risks
from nonvacuous.bounds.inversion import kl_inverse_on_host
from tests.support import ROOT, column_by_callback, true_kl_inverse

N = 200
X = np.random.default_rng(0).uniform(-1, 1, (N, 4)).astype(np.float32)
Y = (X[:, 0] > 0) ^ (np.random.default_rng(1).uniform(size=N) < 0.1)
FRESH = np.random.default_rng(2).uniform(-1, 1, (N, 4)).astype(np.float32)
GROUPS = np.repeat(np.arange(N // 4, dtype=np.int32), 4)
LINEAR = nv.MLP(())
HIDDEN = nv.MLP((3,))
KEY = jax.random.key(0)
GRID = nv.VarianceGrid(top=1, step=1, size=7, start=-2)
CANDIDATES = 5
DELTA = 0.04
DELTA_MONTE_CARLO = 0.01


def linear_weights(kernel, bias=0.0):
    return {"params": {"Dense_0": {"kernel": np.float32(kernel)[:, None], "bias": np.float32([bias])}}}


def linear_prior(kernel=(3, 1, 0, 0)):
    return nv.Prior.declared(linear_weights(kernel), grid=GRID, candidates=CANDIDATES)


def posterior_at(model, prior, weights, data=(X, Y), basis=None):
    objective = nv.objective(model, prior, data, basis=basis)
    return objective.posterior(*objective.init(weights, variance=0.1))


@functools.cache
def linear_posterior():
    return posterior_at(LINEAR, linear_prior(), linear_weights([4, 0, 0, 0], bias=0.3))


def rotated_posterior():
    """One of two layers, whose first has a basis. All its means and variances differ from the prior's."""
    prior = nv.Prior.at_init(HIDDEN, KEY, input_shape=(4,), grid=GRID)
    weights = jax.tree.map(lambda leaf: np.asarray(leaf) + np.float32(0.5), prior.mean)
    return posterior_at(HIDDEN, prior, weights, basis=nv.Eigenbasis(3))


def certified(posterior=None, model=LINEAR, data=(X, Y), key=KEY, **options):
    """A certificate from one pass of trials."""
    posterior = posterior or linear_posterior()
    options |= {"delta": DELTA, "delta_monte_carlo": DELTA_MONTE_CARLO, "trials": 1}
    return nv.certify(model, posterior.prior, posterior, data, key=key, **options)


def learnt_prior(y=Y, groups=None, steps=0):
    return nv.Prior.learn(LINEAR, (X, y), key=KEY, start=linear_prior(), groups=groups, steps=steps, decay=1)


def assert_refused(reason, function, *arguments, **options):
    message = "It was accepted."
    try:
        function(*arguments, **options)
    except nv.InputError as error:
        message = str(error)
    assert reason in message


def assert_rounded_up(stated, exact):
    assert exact <= stated <= exact + 3e-6


def pac_bayes_bound(errors, trials, n, kl, statements=1):
    """PAC-Bayes-kl in mpmath. The costs and the δs are those that were asked for, and not those stated."""
    delta_trials = DELTA_MONTE_CARLO / statements
    delta_sample = DELTA / statements - delta_trials
    error = true_kl_inverse(mpmath.mpf(errors) / trials, mpmath.log(CANDIDATES / delta_trials) / trials)
    nats = kl + mpmath.log(GRID.size * CANDIDATES * 2 * mpmath.sqrt(n) / delta_sample)
    return true_kl_inverse(error, nats / n)


# The trials


def assert_binomial_counts(model, posterior, x):
    y = np.ones(len(x), bool)
    chances = stochastic_errors(model, posterior, x, y)
    deviation = math.sqrt(np.sum(chances * (1 - chances)))
    assert deviation > 4
    counts = [
        certified(posterior, model, (x, y), jax.random.key(seed), independent=True).errors
        for seed in range(6)
    ]
    scores = (np.array(counts) - chances.sum()) / deviation
    assert np.abs(scores).max() < 4
    assert abs(scores.mean()) < 4 / math.sqrt(len(scores))


def trials_are_independent():
    # On rows that are much alike, trials that shared their noise would all err together.
    assert_binomial_counts(LINEAR, linear_posterior(), X / 100 - np.float32([0.07, 0, 0, 0]))


def a_kernel_is_drawn_once_for_all_positions():
    images = np.ones((N, 4, 5), np.float32)
    weights = {"params": {"Conv_0": {"kernel": np.zeros((1, 2, 1, 1)), "bias": np.array([0.5])}}}
    prior = nv.Prior.declared(weights, grid=GRID)
    assert_binomial_counts(Summed(), posterior_at(Summed(), prior, weights, (images, Y)), images)


def a_model_never_borrows_anothers_code():
    weights = [np.ones((1, 1), np.float32)]
    for column in (0, 1):
        assert nv.error_rate(column_by_callback(column), weights, (X, Y)) == np.mean((X[:, column] > 0) != Y)


def a_loss_is_clipped_at_its_maximum():
    risk = risks.custom(lambda outputs, y: jnp.abs(outputs[0] - y), 2, name="distance")
    run = deterministic.holdout(LINEAR, linear_prior(), (X, Y), risk=risk)
    assert run.certificate.errors == pytest.approx(np.minimum(abs(X @ [3, 1, 0, 0] - Y), 2).sum(), rel=1e-5)


# The data


def the_bound_leaves_out_the_priors_rows():
    assert deterministic.holdout(LINEAR, learnt_prior(), (X, Y)).certificate.n == N // 2


def the_prior_ignores_the_bounds_labels():
    prior = learnt_prior(steps=20)
    is_bounds = np.isin(np.arange(N), prior.bound_rows((X, Y)))

    def learnt_after_flipping(rows):
        return ravel_pytree(learnt_prior(Y ^ rows, steps=20).mean)[0]

    weights, _ = ravel_pytree(prior.mean)
    assert not np.array_equal(learnt_after_flipping(~is_bounds), weights)
    assert np.array_equal(learnt_after_flipping(is_bounds), weights)


def a_split_cuts_no_group():
    rows = learnt_prior(groups=GROUPS).bound_rows((X, Y), GROUPS)
    assert set(np.bincount(GROUPS[rows])) == {0, 4}


def n_counts_groups():
    assert certified(groups=GROUPS).n == N // 4


def a_pass_gives_one_trial_for_each_group():
    assert certified(groups=GROUPS).trials == N // 4


def n_counts_one_class():
    assert certified(risk=risks.class_error(1)).n == Y.sum()


def a_dataset_that_changes_is_refused():
    reads = collections.Counter()

    class Changing:
        def __len__(self):
            return N

        def __getitem__(self, row):
            reads[row] += 1
            changed = row == 100 and reads[row] > 1
            return -X[row] if changed else X[row], Y[row]

    assert_refused("Row 100 of the dataset gave another example", certified, data=Changing())


def features_are_those_of_the_encoder_that_was_asked():
    first = nv.pretrained.load(ROOT / "tests/fixtures/encoders/dinov2")
    second = dataclasses.replace(first, params=jax.tree.map(lambda leaf: -np.asarray(leaf), first.params))
    images = np.random.default_rng(0).uniform(size=(2, 8, 8, 3)).astype(np.float32)
    with tempfile.TemporaryDirectory() as cache:
        ours, theirs = (encoder.features(images, size=8, cache=cache) for encoder in (first, second))
    assert not np.allclose(ours, theirs, atol=1e-3)


# The prior, and the cost of choices


def trained_weights_are_no_initialisation():
    trained = linear_weights([3, 1, -2, 0])
    assert_refused("same weights", nv.Prior.at_init, lambda key: trained, KEY)


def a_changed_prior_is_refused():
    changed = dataclasses.replace(linear_prior(), mean=linear_prior([4, 0, 0, 0]).mean)
    assert_refused("changed after it was made", deterministic.holdout, LINEAR, changed, (X, Y))


def tapers_are_charged():
    prior = nv.Prior.at_init(
        HIDDEN, KEY, input_shape=(4,), structure={"Dense_0": nv.Taper(units=3)}, grid=GRID
    )
    # Each layer has a variance, and two factors that are present or not. One factor has one of 192 shapes.
    assert prior.selection_cost([1, 5]) == pytest.approx(math.log((GRID.size * 2**2) ** 2 * 192))


def draws_are_charged():
    posterior = linear_posterior()
    run = deterministic.single_draw(LINEAR, posterior.prior, posterior, (X, Y), key=KEY, draws=3)
    assert run.certificate.selection_cost == pytest.approx(math.log(GRID.size * CANDIDATES * 3))


def a_search_space_is_charged_in_full():
    space = nv.SearchSpace("sizes", {"width": (4, 8, 16), "depth": (1, 2)}, least=4)
    prior = nv.Prior.declared(linear_weights([3, 1, 0, 0]), candidates=space.member(width=8, depth=1))
    assert deterministic.holdout(LINEAR, prior, (X, Y)).certificate.selection_cost == pytest.approx(
        math.log(6)
    )


# KL


def kl_is_that_of_the_drawn_weights():
    """The weights are an affine function of the noise, which gives their mean and dense covariance."""
    posterior = rotated_posterior()
    zeros, as_noise = ravel_pytree([jnp.zeros(block.noise_shape) for block in posterior.blocks])

    def weights(noise):
        return ravel_pytree(posterior.with_noise(as_noise(noise)))[0]

    noises = np.vstack([zeros, np.eye(len(zeros), dtype=np.float32)])
    mean, *moved = np.float64(jax.jit(jax.vmap(weights))(noises))
    deviation = math.exp(posterior.prior_log_variance / 2)
    shift = (mean - np.asarray(ravel_pytree(posterior.prior.mean)[0])) / deviation
    slopes = (np.array(moved) - mean) / deviation
    covariance = slopes.T @ slopes
    kl = (shift @ shift + np.trace(covariance) - len(shift) - np.linalg.slogdet(covariance)[1]) / 2
    assert certified(posterior, HIDDEN).kl == pytest.approx(kl, rel=1e-4)


def a_skewed_basis_is_refused():
    posterior = rotated_posterior()
    blocks = [
        block if block.basis is None else dataclasses.replace(block, basis=1.01 * block.basis)
        for block in posterior.blocks
    ]
    assert_refused("not orthonormal", certified, dataclasses.replace(posterior, blocks=tuple(blocks)), HIDDEN)


# The arithmetic


def the_bound_is_mpmaths():
    certificate = certified()
    assert_rounded_up(certificate.bound, pac_bayes_bound(certificate.errors, N, N, certificate.kl))


def statements_share_delta():
    for certificate in certified(risk=[risks.class_error(0), risks.class_error(1)]):
        exact = pac_bayes_bound(certificate.errors, certificate.trials, certificate.n, certificate.kl, 2)
        assert_rounded_up(certificate.bound, exact)


def classes_share_delta():
    certificate = certified(risk=risks.balanced_error())
    bounds = [
        pac_bayes_bound(each["errors"], each["trials"], each["n"], certificate.kl, statements=2)
        for each in certificate.classes
    ]
    assert_rounded_up(certificate.bound, sum(bounds) / 2)


def binomial_limit(errors, delta):
    return stats.beta.isf(delta, errors + 1, N - errors)


def a_holdout_is_the_binomial_limit():
    errors = np.sum((X @ [3, 1, 0, 0] > 0) != Y)
    run = deterministic.holdout(LINEAR, linear_prior(), (X, Y), delta=DELTA)
    assert_rounded_up(run.certificate.bound, binomial_limit(errors, DELTA / CANDIDATES))


def a_holdout_of_groups_is_chernoffs_bound():
    error = np.mean((X @ [3, 1, 0, 0] > 0) != Y)
    run = deterministic.holdout(LINEAR, linear_prior(), (X, Y), groups=GROUPS, delta=DELTA)
    assert_rounded_up(run.certificate.bound, true_kl_inverse(error, math.log(CANDIDATES / DELTA) / (N // 4)))


def by_disagreement(kernel):
    surrogate = deterministic.holdout(LINEAR, linear_prior(), (X, Y), delta=0.01)
    run = deterministic.disagreement(LINEAR, linear_weights(kernel), surrogate, FRESH, key=KEY, delta=DELTA)
    return run.certificate, surrogate.certificate


def disagreement_adds_a_binomial_limit_to_the_surrogates_bound():
    certificate, surrogate = by_disagreement([1, 0, 0, 0])
    disagreements = np.sum((FRESH[:, 0] > 0) != (FRESH @ [3, 1, 0, 0] > 0))
    assert_rounded_up(certificate.bound, surrogate.bound + binomial_limit(disagreements, DELTA - 0.01))


def a_tie_disagrees():
    certificate, _ = by_disagreement([0, 0, 0, 0])
    assert certificate.errors == N


def a_printed_bound_never_flatters():
    certificate = deterministic.holdout(LINEAR, linear_prior(), (X, Y)).certificate
    (percent,) = re.findall(r"at most ([\d.]+)%", certificate.guarantee)
    assert 0 < float(percent) / 100 - certificate.bound < 1e-4


def kl_inverse_is_never_below_mpmaths():
    for q, c in [(0, 0.1), (0.03, 0.1), (0.5, 0.5), (0.01, 2.1)]:
        assert 0 <= kl_inverse_on_host(q, c) - true_kl_inverse(q, c) < 1e-12
