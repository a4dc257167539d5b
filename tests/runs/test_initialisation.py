"""`verify` judges a prior that differs from its seed's by what the difference could do to the bound."""

import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous import deterministic
from tests.support import diagonal

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
MODEL = nn.Dense(1, use_bias=False)


def nudged(prior, by):
    """The prior as another processor might draw it."""
    return prior.resealed(mean=jax.tree.map(lambda leaf: leaf * np.float32(1 + by), prior.mean))


def verified(prior, data, folder, shift=1.0):
    posterior = diagonal(prior, [np.full((6, 1), shift)], [np.zeros((6, 1))], index=1)
    nv.Run(nv.certify(MODEL, prior, posterior, data, key=KEY, trials=1), posterior).save(folder)
    return nv.verify(folder, model=MODEL, data=data, key=KEY), posterior


@pytest.mark.parametrize(
    ("by", "log_variance", "status"),
    [(1e-5, -4, "verified"), (1e-3, 2, "verified"), (1e-5, -24, "partial"), (1e-2, -8, "failed")],
)
def test_a_difference_is_priced_in_nats(data, tmp_path, by, log_variance, status):
    grid = nv.VarianceGrid(top=log_variance + 1, step=1, size=1)
    honest = nv.Prior.at_init(MODEL, KEY, input_shape=(6,), grid=grid)
    verification, posterior = verified(nudged(honest, by), data, tmp_path)
    assert verification.status == status
    if status != "failed":
        mean, centre = (np.float64(each["params"]["kernel"]) for each in (posterior.mean, honest.mean))
        true_kl = np.sum((mean - centre) ** 2) / np.exp(log_variance) / 2
        (price,) = re.findall(r"worth (\S+) nats", str(verification))
        # The price takes the difference's two terms at their worse signs.
        moved = np.sum((np.float64(posterior.prior.mean["params"]["kernel"]) - centre) ** 2)
        worst = moved / np.exp(log_variance) / 2
        worst += abs(true_kl - posterior.kl() - worst)
        assert float(price) == pytest.approx(worst, rel=0.1)


def amplified(x):
    """Its frozen arrays are drawn equal, so all that it computes comes from their difference."""
    same = {"use_bias": False, "kernel_init": nn.initializers.ones}
    difference = nn.Dense(1, name="frozen", **same)(x) - nn.Dense(1, name="twin", **same)(x)
    return 1e7 * difference + nn.Dense(1, use_bias=False, name="head")(x)


class Amplified(nn.Module):
    @nn.compact
    def __call__(self, x):
        return amplified(x)


def test_what_passes_for_rounding_in_frozen_weights_must_not_be_what_lowers_the_error(data, tmp_path):
    honest = nv.Prior.at_init(Amplified(), KEY, input_shape=(6,), frozen=["frozen", "twin"])
    layers = honest.mean["params"]
    trained = {"kernel": layers["frozen"]["kernel"] + np.float32([[-2e-5], [2e-5], [0], [0], [0], [0]])}
    prior = honest.resealed(mean={"params": layers | {"frozen": trained}})
    objective = nv.objective(Amplified(), prior, data, basis=None)
    posterior = objective.posterior(*objective.init())
    certificate = nv.certify(Amplified(), prior, posterior, data, key=KEY, trials=1)
    assert certificate.bound < 0.2
    nv.Run(certificate, posterior).save(tmp_path)
    verification = nv.verify(tmp_path, model=Amplified(), data=data, key=KEY)
    assert [check.name for check in verification.checks if not check.passed] == [
        "Error from the redrawn prior"
    ]


@pytest.mark.parametrize(("by", "status"), [(1e-6, "verified"), (1e-2, "failed")])
def test_an_ordinary_network_is_counted_again_from_the_redrawn_prior(data, tmp_path, by, status):
    prior = nudged(nv.Prior.at_init(MODEL, KEY, input_shape=(6,)), by)
    weights = jax.tree.map(lambda leaf: leaf + 1, prior.mean)
    deterministic.occam(MODEL, prior, weights, data).save(tmp_path)
    verification = nv.verify(tmp_path, model=MODEL, data=data)
    assert verification.status == status
    assert ("Error from the redrawn prior" in str(verification)) == (status == "verified")


ORTHOGONAL = """
import flax.linen as nn, jax, numpy as np, nonvacuous as nv
model = nn.Sequential([nn.Dense(600, kernel_init=nn.initializers.orthogonal()), nn.relu, nn.Dense(1)])
prior = nv.Prior.at_init(model, jax.random.key(0), input_shape=(600,))
data = np.random.default_rng(0).normal(size=(100, 600)), np.arange(100) % 2
"""


@pytest.mark.slow
def test_an_orthogonal_initialiser_under_another_processors_kernels(tmp_path):
    save = """
objective = nv.objective(model, prior, data, basis=None)
posterior = objective.posterior(*objective.init())
nv.Run(nv.certify(model, prior, posterior, data, key=prior.key, trials=1), posterior).save("run")
"""
    older = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}
    subprocess.run([sys.executable, "-c", ORTHOGONAL + save], cwd=tmp_path, env=older, check=True)
    exec(ORTHOGONAL, here := {})
    verification = nv.verify(tmp_path / "run", model=here["model"], data=here["data"], key=KEY)
    assert verification, str(verification)
