"""A network that was fitted to the sample, certified by disagreement with surrogates of several kinds."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import nonvacuous as nv
from covering import problems
from covering.certificates import DELTA, LINEAR, NARROW
from covering.tally import Outcome
from nonvacuous import deterministic

INPUTS, _SURROGATE_DELTA = 64, 0.25
_TRUE = np.array([1, 1, 1, -1, -1, -1], np.float32)


def outcomes(rng: np.random.Generator, key: jax.Array) -> Iterator[Outcome]:
    """No label is flipped here, so a surrogate can be all but perfect, and the triangle inequality tight."""
    x, inputs = (problems.POINTS[rng.integers(len(problems.POINTS), size=n)] for n in (2048, INPUTS))
    data = (x, x.reshape(len(x), -1) @ _TRUE > 0)
    # Least squares on a few of the surrogate's own examples gives a network that is wrong fairly often.
    fitted = np.linalg.lstsq(x[:8].reshape(8, -1), 2.0 * data[1][:8] - 1)[0]
    truth = float(np.mean((problems.POINTS.reshape(-1, 6) @ fitted > 0) != problems.ABOVE))
    for name, kernel in {"exact": _TRUE, "flawed": _TRUE * [2, 1, 0, 1, 1, 1]}.items():
        prior = nv.Prior.declared(_linear(kernel), grid=NARROW)
        objective = nv.objective(LINEAR, prior, data, basis=None)
        pair, delta = (
            (LINEAR, prior, posterior := objective.posterior(*objective.init()), data),
            _SURROGATE_DELTA,
        )
        surrogates = {
            "stochastic": nv.Run(
                nv.certify(*pair, key=key, delta=delta, trials=2048, **problems.DRAWN), posterior
            ),
            "single draw": deterministic.single_draw(*pair, key=key, draws=1, delta=delta, **problems.DRAWN),
            "holdout": deterministic.holdout(LINEAR, prior, data, delta=delta, **problems.DRAWN),
        }
        for kind, surrogate in surrogates.items():
            run = deterministic.disagreement(
                LINEAR, _linear(fitted), surrogate, inputs, key=key, delta=DELTA, **problems.DRAWN
            )
            stated = run.certificate
            yield Outcome(f"Surrogate: {name} line, {kind}", stated.empirical_error, truth, stated.bound)


def _linear(kernel: Any) -> dict[str, object]:
    return {"params": {"Dense_0": {"kernel": kernel[:, None], "bias": np.zeros(1)}}}
