"""What can be checked of GPUs and TPUs on a machine that has neither."""

import importlib
import re

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import nonvacuous as nv
from nonvacuous.core.devices import Devices
from nonvacuous.core.randomness import normals
from nonvacuous.inputs.examples import Examples
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.network import trace_checked, trace_on
from nonvacuous.proof.sampler import Sampler
from nonvacuous.proof.trials import chunk_scores, scorer
from nonvacuous.recipes.paper import RECIPES
from nonvacuous.training.step import Carry, Step, run_steps
from tests.support import SMALL, scrambled

pytestmark = pytest.mark.versions

KEY = jax.random.key(0)
on_each_platform = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def lowered(function, platform):
    text = jax.export.export(jax.jit(function), platforms=[platform])(KEY).mlir_module()
    assert "callback" not in text
    assert "f64" not in text
    return text


def branches(text):
    """Whether a case has a second branch, but for the constant ones that `platform_dependent` leaves."""
    return bool(re.search(r"^ *}, {$(?!\n *stablehlo.return %c)", text, re.MULTILINE))


@on_each_platform
def test_kl_inverse_and_its_gradient(platform):
    text = lowered(lambda key: jax.value_and_grad(nv.kl_inverse)(jax.random.uniform(key), 0.1), platform)
    assert "stablehlo.log_plus_one" in text


def test_only_a_cpu_draws_its_noise_behind_a_branch():
    assert branches(lowered(lambda key: normals(key, [(3,)]), "cpu"))


@pytest.mark.parametrize(("recipe", "platform"), [(RECIPES["tight"], "cuda"), (RECIPES["paper"], "tpu")])
def test_training(prior, data, recipe, platform):
    objective, examples = nv.objective(SMALL, prior, data, **vars(recipe.method)), Examples(*data)
    optimizer, (params, state), rows = optax.adam(0.1), objective.init(), np.zeros((3, 10), np.int32)
    carry = Carry(params, state, optimizer.init(params), tuple(np.zeros(5, np.float32)))
    step = Step.of(objective, optimizer, params, state, examples.take(slice(10)), KEY)
    arguments = (
        step,
        Devices.of(None),
        jax.tree.leaves(objective),
        carry,
        examples,
        rows,
        np.ones(3, bool),
        3,
    )
    text = lowered(lambda key: run_steps(*arguments, key), platform)
    assert "stablehlo.dot_general" in text
    # The one loop is that over the steps, and no choice among branches waits for the host.
    assert text.count("stablehlo.while") == 1
    assert not branches(text)


class Hasty(nn.Module):
    """Its layers ask for fewer bits."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (3,), precision="default")(x[..., None]).reshape(len(x), -1)
        return nn.Dense(1)(jax.nn.relu(nn.Dense(4, precision="default")(x)))


@pytest.mark.parametrize(("sampler", "platform"), [("auto", "cuda"), ("weights", "tpu")])
def test_monte_carlo_has_the_highest_precision_in_every_product(data, sampler, platform):
    prior = nv.Prior.at_init(Hasty(), KEY, input_shape=(6,))
    posterior = scrambled(Hasty(), prior, data, basis=nv.Eigenbasis(2, "all"))
    with jax.default_matmul_precision("bfloat16"):
        network, examples = trace_on(Hasty(), prior.mean, data, exact=True)
        arguments = (
            Sampler.of(sampler, network, posterior.prior),
            scorer(Sample(examples, None, nv.risks.error()), 1),
            Devices.of(None),
            posterior,
            *examples,
            np.ones(2, bool),
        )
        text = lowered(lambda key: chunk_scores(*arguments, key, (0, 0)), platform)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert len(products) >= 3
    assert all(product.count("HIGHEST") == 2 for product in products)


def test_a_layers_own_precision_does_not_pass_for_dependence_on_the_batch(data, monkeypatch):
    """As on an accelerator, a product rounds its operands unless it asks for the highest precision."""
    product, highest = jax.lax.dot_general_p, (jax.lax.Precision.HIGHEST,) * 2
    exact = product.impl

    def rounding(*operands, precision, **params):
        rounded = operands if precision == highest else (jax.lax.reduce_precision(x, 8, 7) for x in operands)
        return exact(*rounded, precision=precision, **params)

    prior = nv.Prior.at_init(Hasty(), KEY, input_shape=(6,))
    logits = Hasty().apply(prior.mean, data[0][:7])
    monkeypatch.setattr(product, "impl", rounding)
    with jax.default_matmul_precision("highest"):
        assert not np.allclose(Hasty().apply(prior.mean, data[0][:7]), logits, rtol=1e-3)
    assert trace_checked(Hasty(), prior, prior.mean, data)[0].outputs == 1


def test_the_devices_own_checks_pass_and_would_catch_tf32(monkeypatch):
    script = importlib.import_module("experiments.accelerator.checks")
    assert all(each.passed for each in (*script.kl_inverse_checks(), *script.precision_checks()))
    exact = script.Hasty.apply

    def in_tf32(self, params, *arguments, **options):
        rounded = jax.tree.map(lambda leaf: jax.lax.reduce_precision(leaf, 8, 10), params)
        return exact(self, rounded, *arguments, **options)

    monkeypatch.setattr(script.Hasty, "apply", in_tf32)
    assert not any(each.passed for each in script.precision_checks())
