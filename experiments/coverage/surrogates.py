"""A network that was fitted to the sample, certified by disagreement with surrogates of several kinds."""

from collections.abc import Iterator

import jax
import numpy as np

import nonvacuous as nv
from experiments.coverage import problems
from experiments.coverage.problems import DELTA, LINEAR, POINTS
from experiments.coverage.tally import Outcome
from nonvacuous import deterministic

INPUTS = 64
_EXAMPLES = 2048
_SURROGATE_DELTA = 0.25
_TRUE_LINE = np.array([1, 1, 1, -1, -1, -1], np.float32)
_LINES: dict[str, np.ndarray] = {"exact": _TRUE_LINE, "flawed": _TRUE_LINE * [2, 1, 0, 1, 1, 1]}


def outcomes(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    """No label is flipped here, so a surrogate can be all but perfect, and the triangle inequality tight."""
    x = POINTS[rng.integers(len(POINTS), size=_EXAMPLES)]
    y = x.reshape(len(x), -1) @ _TRUE_LINE > 0
    inputs = POINTS[rng.integers(len(POINTS), size=INPUTS)]
    # Least squares on a few of the surrogate's own examples gives a network that is wrong fairly often.
    kernel = np.linalg.lstsq(x[:8].reshape(8, -1), 2.0 * y[:8] - 1)[0]
    truth = float(np.mean((POINTS.reshape(len(POINTS), -1) @ kernel > 0) != problems.ABOVE))
    weights = problems.linear_weights(kernel)
    for name, line in _LINES.items():
        for kind, surrogate in _surrogates(line, (x, y), key).items():
            run = deterministic.disagreement(
                LINEAR, weights, surrogate, inputs, key=key, delta=DELTA, independent=True
            )
            yield Outcome.of(f"Surrogate: {name} line, {kind}", run.certificate, truth)


def _surrogates(line: np.ndarray, data: problems.Sample, key: jax.Array) -> dict[str, nv.Run]:
    prior = nv.Prior.declared(problems.linear_weights(line), grid=problems.NARROW)
    posterior = problems.untrained_posterior(prior, data)
    delta = _SURROGATE_DELTA
    certificate = nv.certify(
        LINEAR, prior, posterior, data, key=key, delta=delta, trials=2048, independent=True
    )
    return {
        "stochastic": nv.Run(certificate, posterior),
        "single draw": deterministic.single_draw(
            LINEAR, prior, posterior, data, key=key, draws=1, delta=delta, independent=True
        ),
        "holdout": deterministic.holdout(LINEAR, prior, data, delta=delta, independent=True),
    }
