"""What could go wrong on a GPU or a TPU, and would not on a CPU."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from scipy import optimize, special, stats

import nonvacuous as nv

KEY = jax.random.key(0)
# What `kl_inverse` promises in float32.
_MAX_EXCESS = 1e-5
# Above float32's rounding of the products here, and below TF32's.
_MARGIN = 2.0**-13


class Outcome(NamedTuple):
    check: str
    passed: bool
    detail: str

    @property
    def verdict(self) -> str:
        return "passed" if self.passed else "FAILED"


class Hasty(nn.Module):
    """A network whose layers ask for the device's fastest products: TF32 on a GPU, and bfloat16 on a TPU."""

    hidden: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            x = nn.relu(nn.Dense(width, precision="default")(x))
        return nn.Dense(2, use_bias=False, precision="default")(x)


def kl_inverse_checks() -> Iterator[Outcome]:
    """Compare the compiled float32 inverse with SciPy's root of the same equation in float64."""

    def root(q: float, c: float) -> float:
        def excess(p: float) -> float:
            return float(special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c)

        top = 1 - 1e-15
        return 1.0 if q == 1 or excess(top) < 0 else float(optimize.brentq(excess, q, top, xtol=1e-15))

    errors = [0, 1e-6, *np.linspace(0.001, 0.999, 40), 0.999995, 1]
    budgets = np.geomspace(1e-7, 10, 40)
    pairs = np.array(list(itertools.product(errors, budgets)), np.float32)
    compiled = np.asarray(jax.jit(nv.kl_inverse)(*pairs.T), float)
    excess = compiled - [root(q, c) for q, c in pairs.tolist()]
    yield Outcome(
        "`kl_inverse` is at most 1e-5 above float64, and never below",
        bool(excess.min() >= -1e-13 and excess.max() <= _MAX_EXCESS),
        f"from {excess.min():.1e} to {excess.max():.1e} above, at {len(pairs):,} points",
    )


def precision_checks() -> Iterator[Outcome]:
    """Measure a network whose two logits differ only in bits that TF32 drops, so that it would tie on all."""
    x = np.random.default_rng(0).uniform(1, 2, (2048, 64)).astype(np.float32)
    data = (x, np.ones(len(x), int))
    kernel = np.tile(np.array([1, 1 + _MARGIN], np.float32), (64, 1))
    params = {"params": {"Dense_0": {"kernel": kernel}}}
    own = float(np.mean(np.diff(jax.jit(Hasty().apply)(params, x)) <= 0))
    ours = nv.error_rate(Hasty(), params, data)
    yield Outcome(
        "An ordinary network is measured in full float32",
        ours == 0,
        f"error {ours:.4f}, where the truth is 0 and the model's own products give {own:.4f}",
    )
    log_variance = -20.0
    prior = nv.Prior.declared(params, grid=nv.VarianceGrid(log_variance, size=1, start=log_variance))
    objective = nv.objective(Hasty(), prior, data, basis=None)
    posterior = objective.posterior(*objective.init())
    rows = x.astype(float)
    deviations = np.exp(float(posterior.prior_log_variance) / 2) * np.sqrt(2 * np.sum(rows**2, axis=1))
    # Noise this small leaves the logits' difference far from 0, and rounding to TF32 would not.
    truth = float(np.mean(stats.norm.cdf(-_MARGIN * rows.sum(axis=1) / deviations)))
    for sampler in ("auto", "weights"):
        found = nv.certify(Hasty(), prior, posterior, data, key=KEY, trials=20_000, sampler=sampler)
        yield Outcome(
            f"So are the trials of the sampler `{sampler}`",
            abs(found.empirical_error - truth) < 1e-3,
            f"error {found.empirical_error:.4f}, where float64 gives {truth:.4f}",
        )


def batching_checks() -> Iterator[Outcome]:
    """A deep network's own rounding must not be taken for dependence on the batch."""
    name = "A layer's own precision passes the batching check"
    model = Hasty((256,) * 4)
    data = _blobs()
    prior = nv.Prior.at_init(model, KEY, input_shape=(64,))
    posterior, _ = nv.fit(model, prior, data, key=KEY, steps=100)
    try:
        yield Outcome(name, True, f"certified at {nv.certify(model, prior, posterior, data, key=KEY).bound}")
    except nv.NonvacuousError as error:
        yield Outcome(name, False, str(error))


def resuming_checks() -> Iterator[Outcome]:
    """Stop training after its first epoch, and finish it: on this device, and from a start on the CPU."""
    model = nv.MLP((64,))
    data = _blobs()

    def fit(device: Any, **options: Any) -> float:
        with jax.default_device(device):
            prior = nv.Prior.at_init(model, KEY, input_shape=(64,))
            posterior, _ = nv.fit(model, prior, data, key=KEY, steps=400, devices=[device], **options)
            return nv.certify(model, prior, posterior, data, key=KEY).bound

    def interrupt(update: Any) -> None:
        if update.done:
            raise KeyboardInterrupt

    here = jax.devices()[0]
    whole = fit(here)
    for where, device in {"this device": here, "the CPU": jax.devices("cpu")[0]}.items():
        updates: list[Any] = []
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(KeyboardInterrupt):
                fit(device, checkpoint=folder, progress=interrupt)
            resumed = fit(here, checkpoint=folder, progress=updates.append)
        yield Outcome(
            f"A run that began on {where} resumes",
            0 < updates[0].done < 400 and abs(resumed - whole) < 0.005,
            f"from step {updates[0].done} to the bound {resumed}, against {whole} without a stop",
        )


def t600() -> Iterator[Outcome]:
    """Certify T-600 twice. The second time, nothing is left to compile."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("with compilation", "after compilation"):
            began = time.perf_counter()
            run = nv.reproduce("T-600", out=Path(folder, name))
            seconds = time.perf_counter() - began
            bound = run.certificate.bound
            yield Outcome(f"T-600 is below ½, {name}", bound < 0.5, f"{bound} in {seconds:.1f} s")
        command = [sys.executable, "-m", "nonvacuous", "verify", str(Path(folder, name))]
        status = subprocess.call(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, stdout=sys.stderr)
    yield Outcome("That run verifies on the CPU", status == 0, f"exit status {status}")


def _blobs() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(2000, 64)).astype(np.float32)
    return x, x[:, 0] + x[:, 1] > 0


CHECKS = (kl_inverse_checks, precision_checks, batching_checks, resuming_checks, t600)
