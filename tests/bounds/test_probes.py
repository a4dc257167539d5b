"""A user's inequality is held to the manual's rules, and needs no CPU device."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import scipy.stats

import nonvacuous as nv
from nonvacuous.bounds import relaxations
from nonvacuous.bounds.choice import chosen_inequality
from tests.support import ROOT, SMALL

KEY = jax.random.key(0)


def own(formula, cost=0.0):
    return nv.Inequality("mine", formula, cost)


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
        own(relaxations.mcallester),
        own(relaxations.quadratic),
        own(lambda *each: relaxations.linear(*each, 0.6)),
        own(lambda *each: relaxations.catoni(*each, 30.0)),
        own(lambda *each: relaxations.catoni(*each, jnp.array([0.01, 0.1, 1, 10])).min(), cost=1.39),
        own(lambda error, nats, n, delta: nv.kl_inverse(error, (nats - jnp.log(delta)) / n)),
        own(lambda error, nats, n, delta: error + (nats - jnp.log(delta) + 1 / 8) / n**0.5),
        own(lambda *each: pinsker(*map(jnp.float32, each))),
        own(lambda *each: jnp.minimum(1, pinsker(*each))),
        own(lambda error, nats, n, delta: pinsker(error, 2 * nats, n, delta)),
        own(lambda *each: 1.0),
        own(exact_binomial),
        own(for_large_samples),
        nv.kl_inverse,
        relaxations.INEQUALITIES["kl"].formula,
        lambda error, c: error + jnp.sqrt(2 * error * c) + 2 * c,
    ],
)
def test_a_valid_inequality_passes(valid):
    assert chosen_inequality(valid, {}).name.startswith(("mine", "own"))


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
def test_an_inequality_that_breaks_a_rule_is_refused(invalid, fault):
    with pytest.raises(nv.InputError, match=fault):
        chosen_inequality(invalid, {})


def test_it_is_refused_wherever_it_is_passed(run, data, tmp_path):
    valid = own(pinsker)
    invalid = dataclasses.replace(valid, formula=lambda error, nats, n, delta: pinsker(error, 0, n, delta))
    arguments = (SMALL, run.prior, run.posterior, data)
    nv.Run(nv.certify(*arguments, key=KEY, inequality=valid), run.posterior).save(tmp_path)
    for call in (
        lambda: nv.certify(*arguments, key=KEY, inequality=invalid),
        lambda: nv.verify(tmp_path, data=data, inequality=invalid),
    ):
        with pytest.raises(nv.InputError, match="ignores its argument nats"):
            call()


# JAX's only platform here is the processor under another name, so asking for "cpu" fails as it does on a GPU.
WITHOUT_A_CPU = """
import sys, jax, jax.extend, jax.numpy as jnp, numpy as np, pytest
from jax._src.xla_bridge import make_cpu_client
jax.extend.backend.register_backend_factory("accelerator", make_cpu_client)
with pytest.raises(RuntimeError):
    jax.devices("cpu")

import nonvacuous as nv
from nonvacuous.bounds.relaxations import INEQUALITIES
x = np.random.default_rng(0).normal(size=(400, 2))
data, model, key = (x, x[:, 0] > 0), nv.MLP(hidden=()), jax.random.key(0)
prior = nv.Prior.at_init(model, key, input_shape=(2,))
posterior, _ = nv.fit(model, prior, data, key=key, steps=100, inequality="sqrt")
bounds, own = {}, lambda error, c: error + jnp.sqrt(c / 2)
for inequality in [*INEQUALITIES, own]:
    stated = nv.certify(model, prior, posterior, data, key=key, trials=400, inequality=inequality)
    nv.Run(stated, posterior).save(folder := f"{sys.argv[1]}/{stated.inequality}")
    assert nv.verify(folder, data=data, key=key, inequality=own if inequality is own else None)
    bounds[inequality] = stated.bound
assert bounds["sqrt"] == bounds["pinsker"] == bounds[own] < 1
"""


def test_every_inequality_certifies_and_verifies_without_a_cpu_device(tmp_path):
    command = [sys.executable, "-c", WITHOUT_A_CPU, tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "accelerator"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
