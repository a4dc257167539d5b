import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.recipes.paper import RECIPES
from tests.support import SMALL

TRAINED = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize("key", [jax.random.key(3), jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")])
def test_the_key_reaches_the_initialiser_unchanged(key):
    prior = nv.Prior.at_init(SMALL, key, input_shape=(6,))
    jax.tree.map(np.testing.assert_array_equal, prior.mean, SMALL.init(key, jnp.ones((5, 6))))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_weights_of_all_priors_sum_to_at_most_one(recipe):
    prior = nv.Prior.declared([1.0], grid=recipe.grid, candidates=recipe.candidates)
    total = math.fsum(math.exp(-prior.selection_cost(j)) for j in range(1, recipe.grid.size + 1))
    assert 0.99 < total * recipe.candidates <= 1


def test_the_papers_grid():
    grid = RECIPES["paper"].grid
    assert math.exp(grid.log_variance(370)) == pytest.approx(0.1 * math.exp(-3.7), rel=1e-6)
    assert grid.cost(370) == pytest.approx(2 * math.log(370) + math.log(math.pi**2 / 6))
    assert grid.relaxed_cost(jnp.asarray(grid.log_variance(370))) == pytest.approx(grid.cost(370), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda key: TRAINED, {}, "same weights"),
        (nn.Dense(2, kernel_init=lambda *_: jnp.array(TRAINED)), {"input_shape": (6,)}, "same weights"),
        ({"w": TRAINED}, {}, "Prior.declared"),
        (SMALL, {}, "input_shape"),
        (lambda key: {"count": jnp.arange(2)}, {}, "floating-point"),
        (lambda key: jnp.full(2, jnp.nan), {}, "not finite"),
        (lambda key: {}, {}, "no parameters"),
        (SMALL, {"input_shape": (6,), "candidates": 0}, "candidates"),
    ],
)
def test_what_is_not_a_random_initialisation_is_refused(model, options, message):
    with pytest.raises(nv.InputError, match=message):
        nv.Prior.at_init(model, jax.random.key(0), **options)


@pytest.mark.parametrize("key", [0, None, jax.random.split(jax.random.key(0))])
def test_a_bad_key_is_named(key):
    with pytest.raises(nv.InputError, match=r"jax\.random\.key"):
        nv.Prior.at_init(SMALL, key, input_shape=(6,))


def test_trained_weights_cannot_be_slipped_into_a_prior(prior, data, run):
    with pytest.raises(nv.InputError, match="changed after"):
        nv.fit(SMALL, dataclasses.replace(prior, mean=run.posterior.mean), data, key=jax.random.key(0))


@pytest.mark.parametrize(
    "options",
    [{"step": 0}, {"step": np.nan}, {"size": 0}, {"top": 500}, {"start": np.nan}, {"weights": "free"}],
)
def test_a_bad_grid_is_refused(options):
    with pytest.raises(nv.InputError, match="grid"):
        nv.VarianceGrid(**options)
