import jax
import pytest

import nonvacuous as nv
from tests.support import SMALL

KEY = jax.random.key(0)


def never_called(checkpoint):
    raise AssertionError("The run was started.")


@pytest.fixture
def calls(run, data, folder):
    """Each function that takes weights, with the name of that argument."""
    prior = run.prior
    new = folder.parent / "new"
    return [
        ("params", lambda given: nv.error_rate(SMALL, given, data)),
        ("weights", nv.Prior.declared),
        ("weights", lambda given: nv.deterministic.occam(SMALL, prior, given, data)),
        ("weights", lambda given: nv.deterministic.margin(SMALL, given, data, radius=10)),
        ("params", lambda given: nv.deterministic.disagreement(SMALL, given, run, data[0], key=KEY)),
        ("weights", lambda given: nv.variants.fit_fixed_mean(SMALL, prior, given, data, key=KEY)),
        ("variance", lambda given: nv.fit(SMALL, prior, data, key=KEY, variance=given)),
        ("like", lambda given: nv.load(folder, like=given)),
        ("like", lambda given: nv.verify(folder, like=given)),
        ("like", lambda given: nv.resumable_run(new, {}, never_called, like=given)),
    ]


def test_each_function_that_takes_weights_says_what_to_pass(run, calls):
    mistakes = [
        (run.posterior, r"is a Posterior. Pass posterior.mean, or one draw, posterior.sample\(key\)"),
        (run.prior, "is a Prior. Pass prior.mean"),
        (run, "is a Run. Pass run.posterior.mean"),
        ((run.posterior, run.history), "holds a Posterior"),
        ({"params": run.posterior}, "holds a Posterior"),
    ]
    for name, call in calls:
        for given, advice in mistakes:
            with pytest.raises(nv.InputError, match=f"^{name} must be a model's weights, but {advice}"):
                call(given)


def test_an_ordinary_networks_run_points_to_its_params(prior, data):
    with pytest.raises(nv.InputError, match=r"Pass run\.params"):
        nv.error_rate(SMALL, nv.deterministic.holdout(SMALL, prior, data), data)


def test_weight_decay_takes_a_prior_but_no_posterior(run):
    nv.variants.decay_toward(run.prior, 1)
    with pytest.raises(nv.InputError, match="centre must be a model's weights, but is a Posterior"):
        nv.variants.decay_toward(run.posterior, 1)
