"""Predicting with the ordinary network, or the vote, that a run certifies."""

from __future__ import annotations

from typing import Any

from nonvacuous.core.errors import InputError
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.frames import in_order
from nonvacuous.proof.kind import Networks
from nonvacuous.risks.registry import checked_risk
from nonvacuous.risks.risk import Risk
from nonvacuous.run import Run


def predict(model: Model, run: Run, x: Any, *, risk: Risk | None = None) -> Any:
    """Predict with a run's network, or by the hard vote of its networks, under `jit` and `export` too.

    Args:
        model: The model that was certified.
        run: From a function of `nonvacuous.deterministic`, or from `load`.
        x: Features, with one example to a row. A frame's columns are matched by name to those certified.
        risk: It says what the outputs stand for. By default, the run's own.

    Returns:
        Each example's class, or its quantity for a regression. A tied vote goes to the lowest class.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data = (x, x[:, 0] > x[:, 1])
    >>> model = nv.MLP(hidden=(8,))
    >>> key = jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> run = nv.deterministic.single_draw(model, prior, posterior, data, key=key)
    >>> nv.deterministic.predict(model, run, [[1.0, -1, 0, 0]]).tolist()
    [1]
    """
    if not isinstance(run, Run):
        raise InputError(f"run must come from nonvacuous.deterministic or from load, not be {run!r}.")
    parts = run.certificate.parts
    if risk is not None and len(run.networks) > 1 and not checked_risk(risk).classifies:
        raise InputError(f"A vote answers with a class, which the risk {risk.name!r} does not take.")
    x = in_order(x, run.certificate.columns)
    return parts.kind.predict(model, Networks(run.prior, run.networks), x, None, risk or parts.risk)
