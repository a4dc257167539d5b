"""Measurements that need a new process: nothing is compiled there yet, and the peak memory is their own."""

import subprocess
import sys
import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import nonvacuous as nv
from experiments import shared
from experiments.benchmark.clock import Timing


class OwnModule(nn.Module):
    """T-600 as a user would write it, with Flax's default initialisation."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(600)(x))
        return nn.Dense(1)(hidden)


def quick_certificate(model: nn.Module, weights: Any) -> tuple[Timing, float]:
    """The time from the SGD solution to a certificate, with its compilation; and the bound."""
    data, _ = nv.binary_mnist()
    key = jax.random.key(0)
    prior = nv.Prior.at_init(model, key, input_shape=(784,), candidates=12)
    seconds = []
    # The second time, nothing is left to compile.
    for _ in range(2):
        began = time.perf_counter()
        # Enough for the published bound, and no more. These were chosen on the training examples alone.
        posterior, _ = nv.fit(
            model, prior, data, key=key, start=weights, steps=600, basis=nv.Eigenbasis(60), tempering_steps=0
        )
        certificate = nv.certify(model, prior, posterior, data, key=key)
        seconds.append(time.perf_counter() - began)
    first, second = seconds
    return Timing(first, compilation=first - second), certificate.bound


def certify_memory(n: int, trials: int) -> float:
    """The process's peak in megabytes, less its data. Python, JAX and the compiler are in it."""
    x = np.random.default_rng(0).random((n, 784), np.float32)
    y = x[:, 0] > 0.5
    model = nv.MLP()
    key = jax.random.key(0)
    prior = nv.Prior.at_init(model, key, input_shape=(784,))
    objective = nv.objective(model, prior, (x[:2000], y[:2000]))
    nv.certify(model, prior, objective.posterior(*objective.init()), (x, y), key=key, trials=trials)
    return shared.peak_megabytes() - (x.nbytes + y.nbytes) / 1e6


def help_command() -> tuple[float, bool]:
    """The seconds that `nonvacuous --help` takes, and whether it imports JAX."""
    command = [sys.executable, "-X", "importtime", "-m", "nonvacuous", "--help"]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - began
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    return seconds, "jax" in imported
