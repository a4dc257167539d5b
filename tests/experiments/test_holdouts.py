"""A fair holdout's split is chosen without the rows that it is tested on."""

import jax
import numpy as np
import pytest
from scipy.stats import beta

import nonvacuous as nv
from experiments import holdouts
from tests.support import blobs

MODEL = nv.MLP(())
KEY = jax.random.key(0)


@pytest.mark.parametrize(("n", "error", "power"), [(60_000, 0.02, 0.4), (2000, 0.2, 0.3), (5000, 0.1, 0)])
def test_the_share_is_nearly_the_best_on_a_known_learning_curve(n, error, power):
    def binomial_limit(share):
        tested = (1 - share) * n
        mistakes = tested * error * share**-power
        return beta.ppf(0.965, mistakes + 1, tested - mistakes)

    share = holdouts.best_share([error * each**-power for each in holdouts.PILOT_SHARES], n)
    assert binomial_limit(share) < 1.02 * binomial_limit(np.arange(40, 96) / 100).min()


@pytest.mark.parametrize("min_share", [0, 0.9])
def test_no_pilot_learns_from_or_is_judged_on_a_row_that_is_tested_on(min_share):
    data = blobs(400)
    priors = []

    def learn(share):
        priors.append(nv.Prior.learn(MODEL, data, key=KEY, share=share, steps=50, decay=1))
        return priors[-1]

    run = holdouts.learnt_holdout(MODEL, data, KEY, learn, min_share)
    *left_by_pilots, tested = (set(prior.bound_rows(data)) for prior in priors)
    judged = set(holdouts.judged_rows(KEY, 400))
    assert len(judged) == 40
    assert judged.isdisjoint(tested)
    assert all(judged | tested <= rows for rows in left_by_pilots)
    assert run.certificate.n == len(tested) == round(400 * (1 - run.notes["share"]))
    assert run.notes["share"] >= min_share
