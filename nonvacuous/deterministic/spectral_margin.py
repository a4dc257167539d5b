"""A ReLU network without biases, by the spectrally normalised margin bound."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from nonvacuous.bounds import margins
from nonvacuous.bounds.inequality import OnHost
from nonvacuous.checks.rechecks import Check, agreement, counted_again
from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.programs import equations
from nonvacuous.core.trees import Params, paths
from nonvacuous.inputs.examples import Examples
from nonvacuous.inputs.features import example_of
from nonvacuous.proof.certificate import LARGEST, Figures
from nonvacuous.proof.counts import Count, Sums
from nonvacuous.proof.kind import Details, Evaluation, Kind, Measurement, Networks
from nonvacuous.proof.network import RESHAPES, Network, batch_logits
from nonvacuous.proof.prior import Prior
from nonvacuous.wording.summary import nats_in_words

_BLOCK = 2048
# An NNX module makes a key even if it never uses one.
_HARMLESS = (*RESHAPES, "transpose", "custom_jvp_call", "jit", "random_seed", "random_fold_in")
_NOT_IN_TURN = "The model does not compute its dense layers in turn, with a ReLU between them."
_Size = Annotated[float, Meta(gt=0, le=LARGEST)]


class _MarginDetails(Details):
    radius: _Size
    gamma: _Size
    sigma: _Size


@dataclass(frozen=True)
class Margin(Kind):
    """See `nonvacuous.deterministic.margin`, whose arguments these fields are."""

    radius: float = math.inf
    gamma: float | None = None

    name, details, zero_prior, risks = "margin", _MarginDetails, True, "zero-one"
    inequalities = {"spectral": OnHost("spectral", margins.margin_bound)}

    def measure(self, on: Evaluation) -> Measurement:
        for name, value in {"radius": self.radius, "gamma": 1 if self.gamma is None else self.gamma}.items():
            number = np.asarray(value)
            if not (number.shape == () and number.dtype.kind in "iuf" and 0 < number < math.inf):
                raise InputError(f"{name} must be a positive number, not {value!r}.")
        radius, gamma, kernels = float(self.radius), self.gamma, jax.tree.leaves(on.weights)
        observed = _margins_of(on.network, on.weights, on.sample.examples, radius)
        if gamma is None:
            cost = self.selection_cost(on.prior, None, {})
            gamma = margins.best_margin(kernels, radius, observed[on.sample.counted], cost, on.setting.delta)
        gamma = float(margins.MARGINS[np.argmin(np.abs(np.log(margins.MARGINS) - math.log(gamma)))])
        noise, kl = margins.noise_and_kl(kernels, radius, gamma)
        if not math.isfinite(kl):
            raise InputError(f"No noise on the grid is small enough for the margin {gamma:g}.")
        details = {"radius": radius, "gamma": gamma, "sigma": noise}
        return Measurement(Networks(on.prior, (on.weights,)), _count(on, observed, gamma), kl, details)

    def selection_cost(self, prior: Prior, grid_index: None, details: Mapping[str, Any]) -> float:
        return prior.fixed_cost + margins.GRID_COST

    def check_kl(self, stated: Figures, subject: Networks) -> Iterator[Check]:
        kernels, gamma = jax.tree.leaves(subject.networks), stated.details["gamma"]
        if not kernels or not all(kernel.ndim == 2 and kernel.size for kernel in kernels):
            raise InputError("The margin bound covers only dense layers without biases.")
        noise, kl = margins.noise_and_kl(kernels, stated.details["radius"], gamma)
        on_grids = np.isclose(margins.MARGINS, gamma, 1e-12, 0).any() and math.isclose(
            noise, stated.details["sigma"]
        )
        yield Check("Grids", bool(on_grids), f"the margin is {gamma:g} and the noise {noise:g}")
        yield agreement("KL", kl, stated.kl, 1e-9)

    def check_error(self, stated: Figures, subject: Networks, on: Evaluation) -> Check:
        try:
            observed = _margins_of(
                on.network, subject.networks[0], on.sample.examples, stated.details["radius"]
            )
        except InputError as error:
            return Check("Error", False, str(error))
        return counted_again(stated, [_count(on, observed, stated.details["gamma"])])

    def summary(self, stated: Figures) -> dict[str, str]:
        return {
            "Margin loss": f"{stated.empirical_error:.5f} at the margin {stated.details['gamma']:g}",
            "KL": nats_in_words(stated, "the margin and the noise"),
            "Delta": str(stated.delta),
        }

    def terms(self, stated: Figures) -> dict[str, float]:
        return dict(zip(("Margin loss", "Complexity"), super().terms(stated).values(), strict=True))


def _count(on: Evaluation, observed: NDArray[Any], gamma: float) -> Count:
    """Count the margin loss as any other mistake is counted."""
    short = margins.within_margin(observed[on.sample.rows], gamma).astype(np.float64)
    return on.sample.added_up(Sums(short, short, short, np.ones(len(short), np.int64)), on.network.outputs)


def _margins_of(network: Network, params: Params, examples: Examples, radius: float) -> NDArray[Any]:
    """Each example's margin, if the network and the examples are as the theorem needs them."""
    kernels, leaves, found = _kernels(network, params), jax.tree.leaves(params), []
    if not isinstance(example_of(examples.x), jax.ShapeDtypeStruct):
        raise InputError("The margin bound covers a network whose input is one array.")
    widths = [network.features, *(kernel.shape[1] for kernel in kernels)]
    if widths != [*(len(kernel) for kernel in kernels), network.outputs]:
        raise InputError(_NOT_IN_TURN)
    for start in range(0, len(examples.y), _BLOCK):
        x, labels = examples.take(slice(start, start + _BLOCK))
        lengths = np.linalg.norm(x.reshape(len(x), -1).astype(np.float64), axis=1)
        if lengths.max() > radius * (1 + 1e-6):
            raise InputError(
                f"Row {start + lengths.argmax()} has length {lengths.max():g}, beyond the radius {radius:g}."
            )
        logits, own = margins.relu_network(kernels, x), batch_logits(network, leaves, x)
        if not np.allclose(own, logits, rtol=0, atol=1e-4 * np.abs(logits).max()):
            raise InputError(_NOT_IN_TURN)
        found.append(margins.margins(logits, labels))
    return np.concatenate(found)


def _kernels(network: Network, params: Params) -> list[NDArray[Any]]:
    leaves, slots = jax.tree.leaves(params), [layer.slot for layer in network.layers]
    kernels = {slot.weights for slot in slots}
    if others := [path or "its one array" for at, path in enumerate(paths(params)) if at not in kernels]:
        raise InputError(
            f"The margin bound covers dense layers without biases, but the network has {abridged(others, 4)}."
        )
    steps = [
        each.primitive.name
        for each in equations(network.program)
        if each.primitive.name not in _HARMLESS and each.params.get("new_dtype") != np.float32
    ]
    if sorted(steps) != ["dot_general"] * len(slots) + ["max"] * (len(slots) - 1):
        raise InputError(
            "The margin bound covers only dense layers with a ReLU between them, but the model computes "
            f"{abridged(steps, 8)}."
        )
    return [np.asarray(slot._replace(bias=None).gather(leaves), np.float64) for slot in slots]
