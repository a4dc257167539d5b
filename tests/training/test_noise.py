"""Training's coarse noise."""

import jax
import numpy as np
from scipy import stats

from nonvacuous.core.randomness import normals
from nonvacuous.training.noise import training_normals

KEY = jax.random.key(0)


def test_large_draws_of_weights_are_standard_normal_and_independent():
    shapes = [(401, 333), (401, 333)]
    first, second = (np.ravel(each) for each in training_normals(KEY, shapes, [True, True]))
    later = np.ravel(training_normals(jax.random.key(1), shapes, [True, True])[0])
    assert stats.kstest(first, "norm").pvalue > 1e-3
    assert abs(first.var() - 1) < 0.015
    assert len(np.unique(first)) <= 65_536
    pairs = [(first, second), (first, later), (first[1:], first[:-1]), (first[1:] ** 2, first[:-1] ** 2)]
    assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.012 for pair in pairs)


def test_all_other_noise_is_exact():
    shapes = [(401, 333), (5, 3), (401, 333)]
    drawn = training_normals(KEY, shapes, [False, True, True])
    for ours, exact in zip(drawn[:2], normals(KEY, shapes), strict=False):
        np.testing.assert_array_equal(ours, exact)
