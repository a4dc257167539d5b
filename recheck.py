"""Recheck a certificate of T-600 with NumPy and SciPy alone. It shares no code with the library.

    python recheck.py results/table/tight/T-600

It takes a run folder of `nonvacuous reproduce T-600`, whose format is in docs/run-folder.md.
The exit status is 1 if any figure disagrees with the certificate.
"""

import argparse
import gzip
import hashlib
import json
import sys
from collections.abc import Iterator
from math import exp, log, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special, stats

N = 55_000
BATCHES = 22
NOT_CHECKED = """Not checked:
- That the prior was drawn without the data. `nonvacuous verify` draws it again from its seed, with JAX.
- That δ and the seed were fixed beforehand, and that no more priors were tried than were charged for.
- That MNIST's examples are independent draws from the distribution that the network will meet.
- The stated count of errors, beyond the precision of our own draws. The bound rests on that count."""


class Step(NamedTuple):
    name: str
    agrees: bool
    detail: str


class Layer(NamedTuple):
    """A dense layer, whose bias is its last row. Its weights are w₀ + √λ·z, and z is N(0, I) in the prior.

    In the posterior, z has the mean u and the variance exp(ρ) along each column of the basis V, and is
    unchanged in all other directions. Without a basis, each weight is a direction.
    """

    w0: np.ndarray
    u: np.ndarray
    rho: np.ndarray
    basis: np.ndarray | None

    def kl(self) -> float:
        u = self.u.astype(np.float64)
        rho = self.rho.astype(np.float64)
        return float(np.sum(u**2 + np.expm1(rho) - rho) / 2)

    def draw(self, log_variance: float, rng: np.random.Generator) -> Any:
        noise = rng.standard_normal(self.w0.shape, np.float32)
        if self.basis is None:
            z = self.u + np.exp(self.rho / 2) * noise
        else:
            z = noise + self.basis @ (self.u + np.expm1(self.rho / 2) * (self.basis.T @ noise))
        return self.w0 + exp(log_variance / 2) * z

    def is_priced_by_kl(self) -> bool:
        """Whether V is orthonormal, and u and ρ have one entry for each direction, so that none is free."""
        basis = np.eye(len(self.w0)) if self.basis is None else self.basis.astype(np.float64)
        directions = basis.shape[1]
        orthonormal = np.linalg.norm(basis.T @ basis - np.eye(directions), 2) <= 1e-6
        return bool(orthonormal) and self.u.shape == self.rho.shape == (directions, self.w0.shape[1])


def read_mnist(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The last 55,000 training images, and whether each shows a digit from 5 to 9."""
    images = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    digits = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784) / np.float32(255)
    y = np.frombuffer(digits, np.uint8, offset=8) >= 5
    return x[-N:], y[-N:].astype(np.int32)


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The file holds a header's length in 8 bytes, the header in JSON, and then the arrays' bytes."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    arrays = {}
    for name, entry in json.loads(raw[8:start]).items():
        first, last = entry["data_offsets"]
        arrays[name] = np.frombuffer(raw[start + first : start + last], "<f4").reshape(entry["shape"])
    return arrays


def hash_of(*arrays: Any) -> str:
    parts = [f"{array.dtype}{list(array.shape)}".encode() + array.tobytes() for array in arrays]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def kl_inverse(q: float, c: float) -> float:
    """The largest p with kl(q ‖ p) ≤ c."""

    def excess(p: float) -> float:
        return float(special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c)

    top = 1 - 1e-12
    return 1.0 if q >= top or excess(top) < 0 else float(optimize.brentq(excess, q, top, xtol=1e-15))


def error_of(hidden: np.ndarray, output: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """The error of one ReLU network. A logit of 0 is a mistake."""
    activations = np.maximum(x @ hidden[:-1] + hidden[-1], 0)
    logits = activations @ output[:-1] + output[-1]
    return float(np.mean(np.sign(logits.ravel()) != 2 * y - 1))


def recheck(run: Path, mnist: Path, draws: int, seed: int | None) -> Iterator[Step]:
    stated = json.loads((run / "certificate.json").read_bytes())
    grid = stated["prior"]["grid"]
    claim = (stated["kind"], stated["risk"]["name"], stated["inequality"], stated["constants"])
    if claim != ("stochastic", "error", "kl", "maurer") or stated["prior"].get("layers"):
        raise ValueError("it was not made by the recipe `tight`")

    # 1. Rebuild the two layers. The leaves are the first layer's bias and kernel, and then the second's.
    prior = read_safetensors(run / "prior.safetensors")
    posterior = read_safetensors(run / "posterior.safetensors")
    leaves = [prior[name] for name in stated["prior"]["leaves"]]
    layers = []
    for i, (bias, kernel) in enumerate(zip(leaves[::2], leaves[1::2], strict=True)):
        stored = (posterior[f"{i}/shift"], posterior[f"{i}/log_ratio"], posterior.get(f"{i}/basis"))
        layers.append(Layer(np.vstack([kernel, bias]), *stored))
    hidden, output = layers
    j = stated["posterior"]["grid_index"]
    log_variance = np.float32(grid["top"] - j * grid["step"])

    # 2. The certificate must be about these examples and these arrays.
    x, y = read_mnist(mnist)
    layout = np.array([(1, 0, 0), (3, 2, 0)], np.int32)
    trained = [array for layer in layers for array in (layer.u, layer.rho, layer.basis) if array is not None]
    hashed = {"data": (x, y), "prior": leaves, "posterior": (layout, log_variance, *trained)}
    for name, arrays in hashed.items():
        ours = hash_of(*arrays)
        theirs = stated["hashes"][name]
        yield Step(f"Hash of the {name}", ours == theirs, f"{ours[:16]}…, stated {theirs[:16]}…")
    yield Step("Examples", stated["n"] == N, f"{N}, stated {stated['n']}")

    # 3. The prior's mean must look like the paper's initialisation, and its variance lie on the grid.
    kernels = np.concatenate([layer.w0[:-1].ravel() for layer in layers])
    p = stats.kstest(kernels, stats.truncnorm(-2, 2, scale=0.04).cdf).pvalue
    untrained = p > 1e-6 and (hidden.w0[-1] == np.float32(0.1)).all() and (output.w0[-1] == 0).all()
    yield Step("Prior's mean", untrained, f"constant biases and truncated normal weights (p = {p:.2g})")
    on_grid = grid["weights"] == "uniform" and j in range(1, grid["size"] + 1)
    yield Step("Prior's variance", on_grid, f"ln λ = {log_variance:.2f}, point {j} of {grid['size']}")

    # 4. Sum KL, and the cost of choosing λ and one of K candidate priors.
    yield Step("Posterior", all(map(Layer.is_priced_by_kl, layers)), "KL covers every trained direction")
    kl = hidden.kl() + output.kl()
    yield Step("KL", abs(kl - stated["kl"]) < 1e-6, f"{kl:.4f}, stated {stated['kl']:.4f}")
    cost = log(grid["size"]) + log(stated["candidates"])
    theirs = stated["selection_cost"]
    paid = stated["candidates"] >= 1 and abs(cost - theirs) < 1e-6
    yield Step("Selection cost", paid, f"{cost:.4f}, stated {theirs:.4f}")

    # 5. Measure the error by drawing every weight, where the library draws each layer's outputs.
    # A batch shares its weights, so the independent trials here are the draws, and not the examples.
    rng = np.random.default_rng(seed)
    errors = np.empty((BATCHES, draws))
    for batch, rows in enumerate(np.split(rng.permutation(N), BATCHES)):
        for draw in range(draws):
            weights = [layer.draw(float(log_variance), rng) for layer in layers]
            errors[batch, draw] = error_of(weights[0], weights[1], x[rows], y[rows])
    trials = stated["trials"]
    error = stated["errors"] / trials
    spread = sqrt(errors.var(axis=1, ddof=1).mean() / errors.size + error * (1 - error) / trials)
    detail = f"{errors.mean():.5f} ± {spread:.5f} in {errors.size} draws, stated {error:.5f}"
    yield Step("Error", abs(errors.mean() - error) < 4 * spread, detail)

    # 6. Chernoff's bound covers the trials, at δ′. PAC-Bayes-kl (Maurer 2004) covers the sample, at δ − δ′.
    delta_trials = stated["delta_monte_carlo"]
    delta_sample = stated["delta"] - delta_trials
    error_bound = kl_inverse(error, log(stated["candidates"] / delta_trials) / trials)
    bound = kl_inverse(error_bound, (kl + cost + log(2 * sqrt(N) / delta_sample)) / N)
    detail = f"{bound:.7f} at δ = {stated['delta']}, stated {stated['bound']}, which is rounded up"
    yield Step("Bound", bound <= stated["bound"] <= bound + 2e-6, detail)


def main(arguments: list[str] | None = None) -> int:
    bundled = Path(__file__).parent / "nonvacuous/datasets/mnist_files"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="the run folder")
    parser.add_argument("--mnist", type=Path, default=bundled, help="a folder with MNIST's gzipped files")
    parser.add_argument("--draws", type=int, default=14, help=f"for each of {BATCHES} batches; default: 14")
    parser.add_argument("--seed", type=int, help="for the draws; by default, they are new each time")
    options = parser.parse_args(arguments)
    if options.draws < 2:
        parser.error("--draws must be at least 2")

    agrees = True
    try:
        for step in recheck(options.run, options.mnist, options.draws, options.seed):
            print(f"{'ok' if step.agrees else 'DISAGREES':10}{step.name:23}{step.detail}", flush=True)
            agrees = agrees and step.agrees
    except (OSError, EOFError, LookupError, TypeError, ValueError) as error:
        parser.error(f"{options.run} cannot be rechecked as a run of T-600: {error}")
    print(f"\n{'Every step agrees.' if agrees else 'The certificate is NOT confirmed.'}\n\n{NOT_CHECKED}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
