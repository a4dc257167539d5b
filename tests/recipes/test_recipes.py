import itertools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nonvacuous as nv
from nonvacuous.recipes import COLUMNS, RECIPES, Recipe, changed_settings, column_named, run_settings
from tests.support import ROOT


@pytest.mark.parametrize("spelling", ["T-600x2", "T-600^2", "T-600²", " t-600X2"])
def test_spellings(spelling):
    assert column_named(spelling).name == "T-600x2"


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
def test_each_network_has_its_published_size(column):
    widths = (784, *column.hidden, 1)
    count = sum((inputs + 1) * units for inputs, units in itertools.pairwise(widths))
    assert count == pytest.approx(column.published.parameters, abs=1500)


@pytest.mark.parametrize(("name", "early", "late"), [("T-600", 1e-3, 1e-4), ("R-600", 1e-4, 1e-4)])
def test_the_papers_learning_rates(name, early, late):
    recipe = RECIPES["paper"].for_column(column_named(name))
    optimizer, one = recipe.transformation(), jnp.float32(1)
    for step, rate in ((149_999, early), (150_000, late), (recipe.steps - 1, late)):
        state = optax.tree_utils.tree_set(optimizer.init(one), count=jnp.int32(step))
        assert optimizer.update(one, state)[0] == pytest.approx(-rate, rel=1e-5)


def test_the_longer_schedule_cuts_the_rate_after_251_epochs():
    settings = run_settings("T-1200x2", "paper", optimizer="rmsprop-early", steps=550_000)
    optimizer, one = Recipe.from_json(settings["recipe"]).transformation(), jnp.float32(1)
    for step, rate in ((251 * 550 - 1, 1e-3), (251 * 550, 1e-4), (1000 * 550 - 1, 1e-4)):
        state = optax.tree_utils.tree_set(optimizer.init(one), count=jnp.int32(step))
        assert optimizer.update(one, state)[0] == pytest.approx(-rate, rel=1e-5)
    assert changed_settings(settings) == ["optimizer", "steps"]
    with pytest.raises(nv.InputError, match="optimizer"):
        nv.reproduce("T-600", "paper", optimizer="sgd")


@pytest.mark.parametrize(("name", "variances"), [("T-600", [4e-4, 1]), ("R-600", [1e-6, 0.0025])])
def test_the_papers_first_variances(name, variances):
    recipe = RECIPES["paper"].for_column(column_named(name))
    assert recipe.first_variance(np.array([-0.01, 0.5])) == pytest.approx(variances)


def test_a_paper_run_of_format_1_keeps_its_first_variances(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1-checkpoints/paper", tmp_path / "unfinished-run")
    recipe = Recipe.from_json(run_settings("T-600", "paper", out=tmp_path)["recipe"])
    assert recipe.first_variance(np.array([-0.01, 0.5])) == pytest.approx([0.01, 0.5])


def test_the_paper_recipe_draws_as_many_trials_as_the_paper():
    assert RECIPES["paper"].trials == 150_000


@pytest.mark.parametrize("column", ["T-600", "T-1200", "T-300x2"])
@pytest.mark.parametrize("changes", [{}, {"steps": 4000}])
def test_a_tight_run_of_format_1_keeps_its_settings(column, changes, tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/format-1-checkpoints/tight/settings.json").read_text())
    stored |= {"column": column, **changes}
    (tmp_path / "unfinished-run").mkdir()
    (tmp_path / "unfinished-run/settings.json").write_text(json.dumps(stored))
    settings = run_settings(column, "tight", out=tmp_path, **changes)
    assert {"method", "learning_rate"} <= set(changed_settings(settings))
    assert (settings["recipe"]["steps"], settings["recipe"]["method"]["sampler"]) == (stored["steps"], "auto")
    # The stored settings are accepted, so the run is taken up.
    with pytest.raises(ZeroDivisionError):
        nv.resumable_run(tmp_path, settings, lambda _: 1 / 0)
    assert "method" not in changed_settings(run_settings(column, "tight", **changes))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_stored_whole(recipe):
    stored = json.loads(json.dumps(run_settings("T-600x3", recipe)))
    assert Recipe.from_json(stored["recipe"]) == RECIPES[recipe]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_committed_columns_are_finished_runs_of_todays_recipes(recipe):
    folder = ROOT / "results/table" / recipe / "T-600"
    assert nv.is_finished(folder, run_settings("T-600", recipe))
    with pytest.raises(nv.InputError, match=r"recipe.steps differs"):
        nv.is_finished(folder, run_settings("T-600", recipe, out=folder, steps=1))
