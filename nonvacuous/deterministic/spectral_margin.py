"""A ReLU network without biases, by the spectrally normalised margin bound."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from nonvacuous.bounds import margins
from nonvacuous.bounds.fixed_network import OnHost
from nonvacuous.bounds.inequality import DEFAULT_DELTA
from nonvacuous.checks.ranges import LARGEST
from nonvacuous.checks.rechecks import Check, agreement, counted_again
from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.programs import equations
from nonvacuous.core.trees import Params, paths
from nonvacuous.inputs.adapters import Model
from nonvacuous.inputs.examples import Data, Examples
from nonvacuous.inputs.features import example_of
from nonvacuous.inputs.parameters import checked_variables
from nonvacuous.proof.certificate import Figures
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import Count, Sums
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.network import RESHAPES, Network, batch_logits
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.run import Run
from nonvacuous.wording.summary import nats_in_words

_ROWS_AT_ONCE = 2048
# An NNX module makes a key even if it never uses one.
_HARMLESS = (*RESHAPES, "transpose", "custom_jvp_call", "jit", "random_seed", "random_fold_in")
_NOT_IN_TURN = "The model does not compute its dense layers in turn, with a ReLU between them."
_Size = Annotated[float, Meta(gt=0, le=LARGEST)]


def margin(
    model: Model,
    weights: Params,
    data: Data,
    *,
    radius: float,
    gamma: float | None = None,
    candidates: int = 1,
    delta: float = DEFAULT_DELTA,
    risk: Risk = ERROR,
    groups: Any = None,
    independent: bool = False,
) -> Run:
    """Certify a ReLU network by the spectrally normalised margin bound. Expect a value far above 1.

    L ≤ L̂_γ + 4√((KL + C + ln(6n/δ))/(n − 1)), after Neyshabur, Bhojanapalli and Srebro (2018).

    Args:
        model: Dense layers without biases, with a ReLU between them, such as `MLP(bias=False)`.
        weights: Its parameters, trained in any way.
        data: The features and labels.
        radius: No input that the network can ever meet is longer. It must be known beforehand, and not be
            read from the examples: for 784 pixels between 0 and 1 it is 28.
        gamma: The margin γ, which is rounded to a charged grid. By default, the one with the least bound.
        candidates: K, if you compare K models on the data, from a list that you fixed beforehand.
        delta: δ, the probability that the certificate is false.
        risk: One that counts mistakes: the error, one class's, or the balanced error.
        groups: Each row's group, such as its patient, if only the groups are independent.
        independent: Your word that the examples, or their groups, are independent. Without it, rows that are
            seen to be dependent are refused.

    Returns:
        The run. Its `params` are the weights.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> model = nv.MLP(hidden=(8,), bias=False)
    >>> weights = model.init(jax.random.key(0), x)
    >>> nv.deterministic.margin(model, weights, (x, x[:, 0] > x[:, 1]), radius=2).certificate.bound > 1
    True
    """
    params, _ = checked_variables(weights, ())
    zeros = jax.tree.map(jnp.zeros_like, params)
    prior = Prior.sealed(zeros, key=None, grid=None, origin="zero", candidates=candidates)
    certificate, network = certify_as(
        Margin(radius, gamma),
        model,
        prior,
        data,
        weights=params,
        risk=risk,
        groups=groups,
        delta=delta,
        independent=independent,
    )
    return Run(certificate, network)


class _MarginDetails(Details):
    radius: _Size
    gamma: _Size
    sigma: _Size


@dataclass(frozen=True)
class Margin(Kind):
    """A network whose margins are so wide that noise on its weights would hardly change its answers.

    Attributes:
        radius: No input that the network can ever meet is longer.
        gamma: The margin γ, or None for the one with the least bound.
    """

    radius: float = math.inf
    gamma: float | None = None

    name = "margin"
    inequalities = {"spectral": OnHost("spectral", margins.margin_bound)}
    risks = "zero-one"
    details = _MarginDetails
    zero_prior = True

    def measure(self, on: Evaluation) -> Measurement:
        radius = _positive("radius", self.radius)
        gamma = None if self.gamma is None else _positive("gamma", self.gamma)
        kernels = jax.tree.leaves(on.weights)
        observed = _margins_of(on.network, on.weights, on.sample.examples, radius)
        if gamma is None:
            cost = self.selection_cost(on.prior, None, {})
            gamma = margins.best_margin(kernels, radius, observed[on.sample.counted], cost, on.setting.delta)
        gamma = _nearest_on_the_grid(gamma)
        sigma, kl = margins.noise_and_kl(kernels, radius, gamma)
        if not math.isfinite(kl):
            raise InputError(f"No noise on the grid is small enough for the margin {gamma:g}.")
        return Measurement(
            subject=Networks(on.prior, (on.weights,)),
            count=_margin_loss(on, observed, gamma),
            kl=kl,
            details={"radius": radius, "gamma": gamma, "sigma": sigma},
        )

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return prior.fixed_cost + margins.GRID_COST

    def check_kl(self, stated: Figures, subject: Networks) -> Iterator[Check]:
        kernels = jax.tree.leaves(subject.networks)
        if not kernels or not all(kernel.ndim == 2 and kernel.size for kernel in kernels):
            raise InputError("The margin bound covers only dense layers without biases.")
        gamma = stated.details["gamma"]
        sigma, kl = margins.noise_and_kl(kernels, stated.details["radius"], gamma)
        on_grids = math.isclose(gamma, _nearest_on_the_grid(gamma), rel_tol=1e-12)
        on_grids &= math.isclose(sigma, stated.details["sigma"])
        yield Check("Grids", on_grids, f"the margin is {gamma:g} and the noise {sigma:g}")
        yield agreement("KL", kl, stated.kl, 1e-9)

    def check_error(self, stated: Figures, subject: Networks, on: Evaluation) -> Check:
        (params,) = subject.networks
        try:
            observed = _margins_of(on.network, params, on.sample.examples, stated.details["radius"])
        except InputError as error:
            return Check("Error", False, str(error))
        return counted_again(stated, [_margin_loss(on, observed, stated.details["gamma"])])

    def summary(self, stated: Figures) -> dict[str, str]:
        return {
            "Margin loss": f"{stated.empirical_error:.5f} at the margin {stated.details['gamma']:g}",
            "KL": nats_in_words(stated, "the margin and the noise"),
            "Delta": str(stated.delta),
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        loss, complexity = super().terms(stated).values()
        return {"Margin loss": loss, "Complexity": complexity}


def _positive(name: str, value: float) -> float:
    number = np.asarray(value)
    if not (number.shape == () and number.dtype.kind in "iuf" and 0 < number < math.inf):
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(number)


def _nearest_on_the_grid(gamma: float) -> float:
    distances = np.abs(np.log(margins.MARGINS) - math.log(gamma))
    return float(margins.MARGINS[np.argmin(distances)])


def _margin_loss(on: Evaluation, observed: NDArray[Any], gamma: float) -> Count:
    """Count each margin of at most γ as any other mistake is counted."""
    short = margins.within_margin(observed[on.sample.rows], gamma).astype(np.float64)
    one_pass = np.ones(len(short), np.int64)
    return on.sample.added_up(Sums(short, short, short, one_pass), on.network.outputs)


def _margins_of(network: Network, params: Params, examples: Examples, radius: float) -> NDArray[Any]:
    """Each example's margin, if the network and the examples are as the theorem needs them."""
    kernels = _kernels(network, params)
    if not isinstance(example_of(examples.x), jax.ShapeDtypeStruct):
        raise InputError("The margin bound covers a network whose input is one array.")
    given_out = [network.features, *(kernel.shape[1] for kernel in kernels)]
    taken_in = [*(len(kernel) for kernel in kernels), network.outputs]
    if given_out != taken_in:
        raise InputError(_NOT_IN_TURN)

    found = []
    for start in range(0, len(examples.y), _ROWS_AT_ONCE):
        x, labels = examples.take(slice(start, start + _ROWS_AT_ONCE))
        lengths = np.linalg.norm(x.reshape(len(x), -1).astype(np.float64), axis=1)
        if lengths.max() > radius * (1 + 1e-6):
            raise InputError(
                f"Row {start + lengths.argmax()} has length {lengths.max():g}, beyond the radius {radius:g}."
            )
        logits = margins.relu_network(kernels, x)
        of_the_model = batch_logits(network, jax.tree.leaves(params), x)
        if not np.allclose(of_the_model, logits, rtol=0, atol=1e-4 * np.abs(logits).max()):
            raise InputError(_NOT_IN_TURN)
        found.append(margins.margins(logits, labels))
    return np.concatenate(found)


def _kernels(network: Network, params: Params) -> list[NDArray[Any]]:
    """The dense layers' matrices, if the network has no other parameters, and only ReLUs besides."""
    slots = [layer.slot for layer in network.layers]
    positions = {slot.weights for slot in slots}
    others = [path or "its one array" for at, path in enumerate(paths(params)) if at not in positions]
    if others:
        raise InputError(
            f"The margin bound covers dense layers without biases, but the network has {abridged(others, 4)}."
        )
    steps = [
        equation.primitive.name
        for equation in equations(network.program)
        if equation.primitive.name not in _HARMLESS and equation.params.get("new_dtype") != np.float32
    ]
    if Counter(steps) != Counter(dot_general=len(slots), max=len(slots) - 1):
        raise InputError(
            "The margin bound covers only dense layers with a ReLU between them, but the model computes "
            f"{abridged(steps, 8)}."
        )
    leaves = jax.tree.leaves(params)
    return [np.asarray(slot._replace(bias=None).gather(leaves), np.float64) for slot in slots]
