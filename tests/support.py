"""Small problems, and references that share no code with the package."""

import contextlib
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import mpmath
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.proof.posterior import Block, Slot

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
SMALL = nv.MLP((8,))
# Tests that share these share their compiled code too.
SETTINGS = {"steps": 400, "batch_size": 50, "basis": nv.Eigenbasis(4)}


class Built(nn.Module):
    """A Linen module from a function that makes and calls its layers."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def blobs(n, classes=2, seed=0):
    """Six features, one unit Gaussian for each class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    return (rng.normal(size=(n, 6)) + 3 * (np.eye(6)[y] - np.eye(6)[:classes].mean(0))).astype(np.float32), y


def true_kl_inverse(q, c):
    """From below, to about 45 digits."""
    with mpmath.workdps(100):
        q, c = mpmath.mpf(q), mpmath.mpf(c)
        low, high = q, mpmath.mpf(1)
        for _ in range(150 if q < 1 and c > 0 else 0):
            p = (low + high) / 2
            kl = (q * mpmath.log(q / p) if q else 0) + (1 - q) * mpmath.log((1 - q) / (1 - p))
            low, high = (low, p) if kl > c else (p, high)
        return low


def true_bound(certificate):
    c = certificate
    error = true_kl_inverse(
        mpmath.mpf(c.errors) / c.trials, mpmath.log(c.candidates / c.delta_monte_carlo) / c.trials
    )
    if beta := getattr(c, "beta", None):
        nats = c.kl + c.selection_cost - mpmath.log(c.delta - c.delta_monte_carlo)
        return min(1, (1 - mpmath.exp(-beta * error - nats / c.n)) / (1 - mpmath.exp(-beta)))
    nats = c.kl + c.selection_cost + mpmath.log(2 * mpmath.sqrt(c.n) / (c.delta - c.delta_monte_carlo))
    return true_kl_inverse(error, nats / c.n)


def true_bernstein_bound(certificate):
    """From the record alone, in the risk's units."""
    c = certificate
    limit, centre, u, mean = (mpmath.mpf(c.bernstein[key]) for key in ("limit", "centre", "u", "sample_mean"))
    eta = u / (limit - centre)
    if c.kind == "stochastic":
        curvature = eta * (-mpmath.log(1 - u) - u) / u**2
        lower = c.bernstein["lower"]
        vertex = min(max(centre - 1 / (2 * curvature), lower), limit)
        least, *ends = (x + curvature * (x - centre) ** 2 for x in (vertex, lower, limit))
        width = max(ends) - least
        complexity = mpmath.log(c.candidates / c.delta_monte_carlo) / c.trials
        mean = least + width * true_kl_inverse((mean - least) / width, complexity)
    nats = c.kl + c.selection_cost - mpmath.log(c.delta - c.delta_monte_carlo)
    return min(limit, mean + nats / (eta * c.n))


def scrambled(model, prior, data, size=1.0, **choices):
    """A posterior with random shifts and variances, laid out as the objective would lay it out."""
    objective = nv.objective(model, prior, data, **choices)
    params, state = objective.init()
    rng = np.random.default_rng(1)
    moved = jax.tree.map(lambda leaf: size * rng.normal(size=leaf.shape).astype(np.float32), params)
    return objective.posterior(
        moved._replace(prior_offset=np.full(prior.family.variances, 2, np.float32)), state
    )


def diagonal(prior, shifts, log_ratios, index=40):
    blocks = tuple(
        Block(*jax.device_put((np.float32(shift), np.float32(log_ratio))), None, Slot(position))
        for position, (shift, log_ratio) in enumerate(zip(shifts, log_ratios, strict=True))
    )
    return nv.Posterior(prior, jax.device_put(prior.grid.log_variance(index)), blocks)


def dense_gaussian(block):
    """The mean and the covariance of each column of a block's whitened weights, written out in full."""
    shift, variance = np.float64(block.shift), np.exp(np.float64(block.log_ratio))
    if block.basis is None:
        shift, variance = shift.reshape(-1, 1), variance.reshape(-1, 1)
    basis = np.eye(len(shift)) if block.basis is None else np.float64(block.basis)
    rest = np.eye(len(basis)) - basis @ basis.T
    return [
        (basis @ u, basis @ np.diag(v) @ basis.T + rest) for u, v in zip(shift.T, variance.T, strict=True)
    ]


def column_by_callback(column):
    """A linear model on one column. Its callback prints the same, whichever column it reads."""

    class Column:
        def __call__(self, x):
            return np.asarray(x)[..., column : column + 1]

        def __repr__(self):
            return "Column()"

    def apply(params, x):
        shape = jax.ShapeDtypeStruct((len(x), 1), x.dtype)
        return jax.pure_callback(Column(), shape, x, vmap_method="expand_dims") @ params[0]

    return apply


def script(name, *arguments):
    command = [sys.executable, ROOT / f"experiments/{name}.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=1800, check=False)


def forge(folder, edit):
    """Edit certificate.json as a cheat would, who then recomputes its checksum."""
    path = folder / "certificate.json"
    record = json.loads(path.read_text())
    del record["checksum"]
    edit(record)
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps(record | {"checksum": hashlib.sha256(text.encode()).hexdigest()}))


@contextlib.contextmanager
def compilations():
    """Collects the events of JAX lowering or compiling anything."""
    events = []

    def listen(event, duration, **_):
        if event.startswith(("/jax/core/compile/jaxpr_to_mlir", "/jax/core/compile/backend")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def hub_encoder(name):
    """A public model. The test is skipped where the Hugging Face Hub cannot be reached."""
    try:
        return nv.pretrained.load(name)
    except nv.InputError as error:
        if "cannot be fetched" not in str(error):
            raise
        return pytest.skip(str(error))
