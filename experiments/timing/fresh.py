"""Measurements that need a process of their own: nothing compiled yet, and a peak memory of its own."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import flax.linen as nn
import jax
import numpy as np
from harness import peak_megabytes

import nonvacuous as nv

Result = TypeVar("Result")

# Enough for the published bound, and no more. They were chosen on the training examples alone.
QUICK: dict[str, Any] = {"steps": 600, "basis": nv.Eigenbasis(60), "tempering_steps": 0}


def in_a_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def quick_certificate(model: nn.Module, weights: Any) -> dict[str, float]:
    """From the SGD solution to a certificate. The second time, nothing is left to compile."""
    (data, _), key = nv.binary_mnist(), jax.random.key(0)
    prior = nv.Prior.at_init(model, key, input_shape=(784,), candidates=12)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        posterior, _ = nv.fit(model, prior, data, key=key, start=weights, **QUICK)
        bound = nv.certify(model, prior, posterior, data, key=key).bound
        seconds.append(time.perf_counter() - began)
    return {"seconds": seconds[0], "compilation": seconds[0] - seconds[1], "bound": bound}


def certify_memory(n: int, trials: int) -> float:
    """The process's peak in megabytes, less its data. Python, JAX and the compiler are in it."""
    x, model, key = np.random.default_rng(0).random((n, 784), np.float32), nv.MLP(), jax.random.key(0)
    y = x[:, 0] > 0.5
    prior = nv.Prior.at_init(model, key, input_shape=(784,))
    objective = nv.objective(model, prior, (x[:2000], y[:2000]))
    nv.certify(model, prior, objective.posterior(*objective.init()), (x, y), key=key, trials=trials)
    return peak_megabytes() - (x.nbytes + y.nbytes) / 1e6


def help_command() -> dict[str, float | bool]:
    began = time.perf_counter()
    command = [sys.executable, "-X", "importtime", "-m", "nonvacuous", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imports_jax = any(line.split("|")[-1].strip() == "jax" for line in lines)
    return {"seconds": time.perf_counter() - began, "imports_jax": imports_jax}
