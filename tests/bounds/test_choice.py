"""A user's inequality is held to the manual's rules, and needs no CPU device."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import scipy.stats

import nonvacuous as nv
from nonvacuous.bounds import relaxations
from tests.support import ROOT, SMALL

KEY = jax.random.key(0)


def own(formula, cost=0.0):
    return nv.Inequality("mine", formula, cost)


def certified(run, data, inequality):
    return nv.certify(SMALL, run.prior, run.posterior, data, key=KEY, trials=1, inequality=inequality)


def pinsker(error, nats, n, delta):
    return error + jnp.sqrt((nats + jnp.log(2 * jnp.sqrt(n) / delta)) / (2 * n))


def exact_binomial(error, nats, n, delta):
    errors = round(float(error) * n)
    return scipy.stats.beta.isf(delta * float(jnp.exp(-nats)), errors + 1, n - errors)


def for_large_samples(error, nats, n, delta):
    if n < 100:
        raise ValueError("too few examples")
    return pinsker(error, nats, n, delta)


class ForgetsItsNats(nv.Inequality):
    def bound(self, error, nats, setting):
        return super().bound(error, 0.0, setting)


@pytest.mark.parametrize(
    "valid",
    [
        own(lambda *each: relaxations.catoni(*each, 30.0)),
        own(lambda *each: relaxations.catoni(*each, jnp.array([0.01, 0.1, 1, 10])).min(), cost=1.39),
        own(lambda error, nats, n, delta: nv.kl_inverse(error, (nats - jnp.log(delta)) / n)),
        own(lambda *each: pinsker(*map(jnp.float32, each))),
        own(lambda *each: jnp.minimum(1, pinsker(*each))),
        own(lambda error, nats, n, delta: pinsker(error, 2 * nats, n, delta)),
        own(lambda *each: 1.0),
        own(exact_binomial),
        own(for_large_samples),
        nv.kl_inverse,
        lambda error, c: error + jnp.sqrt(2 * error * c) + 2 * c,
    ],
)
def test_a_valid_inequality_passes(run, data, valid):
    assert certified(run, data, valid).inequality.startswith(("mine", "own"))


@pytest.mark.parametrize(
    ("invalid", "fault"),
    [
        (own(lambda error, nats, n, delta: pinsker(error, 0, n, delta)), "ignores its argument nats"),
        (own(lambda error, nats, n, delta: pinsker(error, nats, 403, delta)), "ignores its argument n\\."),
        (own(lambda error, nats, n, delta: pinsker(error, nats, n, 0.01)), "ignores its argument delta"),
        (own(lambda error, nats, n, delta: pinsker(0.3, nats, n, delta)), "ignores its argument error"),
        (ForgetsItsNats("mine", pinsker), "ignores its argument nats"),
        (lambda error, c: error + 0.1, "ignores its argument nats"),
        (lambda error, c: error + c, "exact binomial limit"),
        (lambda error, c: error + jnp.sqrt(c / 4), "exact binomial limit"),
        (lambda error, c: jnp.abs(error - 0.05) + 0.05 + jnp.sqrt(c), "falls when the error rises"),
        (own(lambda error, nats, n, delta: pinsker(error, nats, n, delta**2)), "adding 20 nats"),
    ],
)
def test_an_inequality_that_breaks_a_rule_is_refused(run, data, invalid, fault):
    with pytest.raises(nv.InputError, match=fault):
        certified(run, data, invalid)


def test_verify_probes_it_too(run, data, tmp_path):
    nv.Run(certified(run, data, own(pinsker)), run.posterior).save(tmp_path)
    invalid = own(lambda error, nats, n, delta: pinsker(error, 0, n, delta))
    with pytest.raises(nv.InputError, match="ignores its argument nats"):
        nv.verify(tmp_path, data=data, inequality=invalid)


# JAX's only platform here is the processor under another name, so asking for "cpu" fails as it does on a GPU.
WITHOUT_A_CPU = """
import sys, jax, jax.extend, jax.numpy as jnp, numpy as np, pytest
from jax._src.xla_bridge import make_cpu_client
jax.extend.backend.register_backend_factory("accelerator", make_cpu_client)
with pytest.raises(RuntimeError):
    jax.devices("cpu")

import nonvacuous as nv
x = np.random.default_rng(0).normal(size=(400, 2))
data = (x, x[:, 0] > 0)
prior = nv.Prior.declared(np.float32([9, 0]))
model = lambda weights, x: x @ weights
objective = nv.objective(model, prior, data, basis=None)
posterior = objective.posterior(*objective.init())
own = lambda error, c: error + jnp.sqrt(c / 2)
bounds = {}
for inequality in ["kl", "sqrt", "mcallester", "pinsker", "quadratic", "linear", "catoni", own]:
    stated = nv.certify(model, prior, posterior, data, key=jax.random.key(0), trials=1, inequality=inequality)
    bounds[inequality] = stated.bound
nv.Run(stated, posterior).save(sys.argv[1])
assert nv.verify(sys.argv[1], model=model, data=data, inequality=own).status == "verified"
assert bounds["sqrt"] == bounds["pinsker"] == bounds[own] < 1
"""


def test_every_inequality_certifies_without_a_cpu_device(tmp_path):
    command = [sys.executable, "-c", WITHOUT_A_CPU, tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "accelerator"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
