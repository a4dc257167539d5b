"""A prior that equals its seed's initialisation passes. One that is close is skipped, and the rest fail."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

import nonvacuous as nv
from tests.runs.support import failed, skipped
from tests.support import SMALL, forge

pytestmark = pytest.mark.versions


def save_moved(prior, move, data, folder, model=SMALL):
    """Certify a prior whose mean is not quite its seed's."""
    moved = prior.resealed(mean=jax.tree.map(move, prior.mean))
    nv.deterministic.holdout(model, moved, data).save(folder)


@pytest.mark.parametrize("model", [None, SMALL], ids=["rebuilt", "given"])
@pytest.mark.parametrize(("by", "status"), [(0, "verified"), (1e-6, "partial"), (1e-3, "failed")])
def test_equal_passes_close_is_partial_and_the_rest_fails(prior, data, tmp_path, model, by, status):
    save_moved(prior, lambda leaf: leaf * np.float32(1 + by), data, tmp_path)
    verification = nv.verify(tmp_path, model=model, data=data)
    assert verification.status == status
    assert failed(verification) + skipped(verification) == ([] if by == 0 else ["Prior"])


def test_an_array_that_should_be_0_has_no_rounding(data, tmp_path):
    model = nn.Dense(1, kernel_init=nn.initializers.zeros)
    prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(6,))
    save_moved(prior, lambda leaf: leaf + np.float32(5e-8), data, tmp_path, model)
    assert failed(nv.verify(tmp_path, model=model)) == ["Prior"]


def test_other_weights_under_another_version_of_jax_are_never_verified(prior, data, tmp_path):
    save_moved(prior, lambda leaf: leaf + 1, data, tmp_path)
    forge(tmp_path, lambda record: record["environment"].update(jax="0.1.0"))
    verification = nv.verify(tmp_path, data=data)
    assert (verification.status, skipped(verification)) == ("partial", ["Prior"])
    assert "try JAX 0.1.0" in str(verification)


def test_trained_weights_passed_off_as_an_initialisation_fail(run, data, tmp_path):
    key = jax.random.key(0)
    prior = run.prior.resealed(mean=run.posterior.mean)
    posterior = dataclasses.replace(run.posterior, prior=prior)
    nv.Run(nv.certify(SMALL, prior, posterior, data, key=key), posterior).save(tmp_path)
    assert failed(nv.verify(tmp_path, data=data, key=key)) == ["Prior"]


def test_a_prior_that_could_not_be_redrawn_is_printed_as_an_assumption(prior, data, tmp_path):
    nv.deterministic.holdout(SMALL, nv.Prior.declared(prior.mean), data).save(tmp_path)
    assert skipped(nv.verify(tmp_path, data=data)) == ["Prior"]
    verification = nv.verify(tmp_path, model=SMALL, data=data)
    assert verification
    assert "as its author declared" in str(verification)


@pytest.mark.parametrize(("size", "passed"), [(10**5, False), (10**12, None)])
def test_a_users_module_is_not_initialised_on_a_huge_stated_example(folder, size, passed):
    forge(folder, lambda record: record["example"].update(shape=[size]))
    checks = nv.verify(folder, model=SMALL).checks
    assert {check.name: check.passed for check in checks}["Prior"] is passed
