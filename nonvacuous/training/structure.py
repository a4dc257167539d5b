"""Choosing a structured prior for a user's network: which layers get a unit profile, and which a spectrum.

Every knee and slope lies on a taper's grid, which the certificate is charged for, so they may follow from
the examples. What is not charged follows from the model and the number of examples alone: whether there is a
structure at all, an image's shape, and a kernel's layout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.fft
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

from nonvacuous.families.structured import Structure, family_for
from nonvacuous.families.taper import Taper
from nonvacuous.inputs.equinox import is_equinox
from nonvacuous.inputs.examples import Examples
from nonvacuous.proof.dense import DenseLayer, Graph
from nonvacuous.proof.network import PRODUCTS, Network
from nonvacuous.proof.posterior import Slot
from nonvacuous.proof.prior import Prior
from nonvacuous.training.basis import layer_inputs, sampled_examples

# With k outputs, on so many examples, a knee lies at this many units times √k. It grows slowly with more.
_UNITS = 4.5
_AT_EXAMPLES = 12_000
# A layer that is not this much wider than the knee gains less from a profile than it is charged.
_MIN_WIDTH_IN_KNEES = 2
_MIN_IMAGE_SIDE = 8
# A taper refuses a spectrum over a longer side.
_MAX_IMAGE_SIDE = 4096
# With fewer weights and fewer examples than these, the charges for a structure outweigh its gain.
_MIN_WEIGHTS = 1000
_MIN_EXAMPLES = 5000
_MAX_ROWS = 4096


def structured(prior: Prior, network: Network, examples: Examples, n: int, classifies: bool) -> Prior:
    """Give an isotropic prior a variance for each layer, and the tapers that suit the network.

    A tiny network on few examples keeps the isotropic prior.

    Args:
        prior: Its mean is kept.
        network: The traced model.
        examples: All the examples.
        n: How many examples, or groups, the bound counts.
        classifies: Whether the labels are classes.
    """
    leaves = jax.tree.leaves(prior.mean)
    if sum(leaves[position].size for position in prior.free) < _MIN_WEIGHTS and n < _MIN_EXAMPLES:
        return prior
    family = family_for(prior.mean, prior.frozen, {})
    plain = prior.resealed(family=family, grid=family.default_grid)
    tapers = _tapers(plain, network, examples, n, classifies)
    return plain.resealed(family=family_for(prior.mean, prior.frozen, tapers))


def _tapers(prior: Prior, network: Network, examples: Examples, n: int, classifies: bool) -> Structure:
    leaves = jax.tree.leaves(prior.mean)
    graph = Graph(network.program.jaxpr, prior.free)
    knee = _UNITS * math.sqrt(max(2, network.outputs)) * (n / _AT_EXAMPLES) ** 0.25
    knee = max(knee, 2)
    tapers = {}
    for slot, use in _kernels(prior, network, graph):
        width = slot.shape(leaves)[-1]
        if width >= _MIN_WIDTH_IN_KNEES * knee and _are_interchangeable(graph, use, width, slot.transposed):
            tapers[prior.layer_of(slot.weights).name] = Taper(units=knee, transposed=slot.transposed)

    for layer in network.layers:
        image = _image_read_by(layer, network, leaves)
        if image is None:
            continue
        sample = sampled_examples(examples, _MAX_ROWS)
        images = np.asarray(layer_inputs(network, layer, leaves, sample.x)).reshape(-1, *image)
        frequency = _frequency_knee(images, _signals(sample.y, classifies))
        if frequency is not None:
            name = prior.layer_of(layer.slot.weights).name
            taper = tapers.get(name, Taper(transposed=layer.slot.transposed))
            tapers[name] = replace(taper, frequency=frequency, frequency_slope=4, image=image)
    return tapers


# Unit profiles


def _kernels(prior: Prior, network: Network, graph: Graph) -> Iterator[tuple[Slot, JaxprEqn]]:
    """Each kernel that a taper can describe, with its units last, and the one equation that reads it."""
    dense = {layer.slot.weights: layer for layer in network.layers}
    # Equinox stores a kernel with its outputs first, and a taper can follow that only in a matrix.
    transposed = is_equinox(prior.mean)
    for position, kernel in graph.parameters.items():
        use = graph.sole_use(kernel)
        if position in dense:
            yield dense[position].slot, graph.equations[dense[position].equation]
        elif use is None or _rank(kernel) < 2 or (transposed and _rank(kernel) > 2):
            continue
        elif not _sums_over(use, kernel, 0 if transposed else _rank(kernel) - 1):
            yield Slot(position, transposed=transposed), use


def _sums_over(use: JaxprEqn, kernel: Any, axis: int) -> bool:
    """Whether a product sums over this axis of the kernel, which then counts inputs and not units."""
    if use.primitive.name != "dot_general":
        return False
    contracted, _ = use.params["dimension_numbers"]
    return axis in contracted[0 if use.invars[0] is kernel else 1]


def _are_interchangeable(graph: Graph, use: JaxprEqn, width: int, transposed: bool) -> bool:
    """Whether a kernel's units all do the same job, so that the network can do with the first few."""
    if use.primitive.name == "scan":
        # A cell's kernel for one gate is as wide as the state. One for several gates is wider.
        if any(_shape(each)[-1:] != (width,) for each in use.outvars):
            return False
    elif use.primitive.name not in PRODUCTS:
        return False
    elif transposed and sum(size % width == 0 for size in _shape(use.outvars[0])) > 1:
        # The units could not be told from the positions, nor heads and gates from whole layers.
        return False
    return _stay_together(graph, use.outvars, width, transposed)


def _stay_together(graph: Graph, outputs: Sequence[Any], width: int, transposed: bool) -> bool:
    """Whether a layer's units stay together along one axis until other layers read them.

    Units that are split into gates, heads or classes each have a job of their own, and none can be spared.
    """

    def holds_them(value: Any) -> bool:
        # Under `vmap`, a transposed kernel's units come before the positions. Otherwise they come last.
        sizes = _shape(value) if transposed else _shape(value)[-1:]
        return any(size % width == 0 for size in sizes)

    pending = list(outputs)
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        # A figure for all the units, as a normalisation takes, treats them all alike.
        is_summary = _shape(value)[-1:] in ((), (1,))
        if value is graph.output or not (holds_them(value) or is_summary):
            return False
        for position in set(graph.uses[value]) - seen:
            seen.add(position)
            equation = graph.equations[position]
            # A sum over the units reads them. One over the positions only passes them on.
            sums_them = equation.primitive.name == "reduce_sum" and not holds_them(equation.outvars[0])
            if not sums_them and equation.primitive.name not in (*PRODUCTS, "scan"):
                pending.extend(equation.outvars)
    return True


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def _rank(variable: Any) -> int:
    return len(_shape(variable))


# Spectra


def _image_read_by(layer: DenseLayer, network: Network, leaves: list[Any]) -> tuple[int, int, int] | None:
    """The (height, width, channels) that a dense layer's inputs may have, if they are a whole example."""
    inputs = layer.slot._replace(bias=None).shape(leaves)[0]
    if not layer.first or len(network.inputs) != 1 or inputs != network.features:
        return None
    sides = [side for side in network.inputs[0].aval.shape if side > 1]
    if len(sides) == 1:
        sides = [math.isqrt(inputs)] * 2
    height, width, *_ = *sides, 1, 1
    sides_suit = all(_MIN_IMAGE_SIDE <= side <= _MAX_IMAGE_SIDE for side in (height, width))
    if not sides_suit or inputs % (height * width) or len(sides) > 3:
        return None
    return height, width, inputs // (height * width)


def _signals(labels: NDArray[Any], classifies: bool) -> NDArray[np.float64]:
    """The labels as columns of numbers: for classes, an indicator of each."""
    if classifies:
        return np.asarray(np.equal.outer(labels, np.unique(labels)), np.float64)
    return np.asarray(labels, np.float64).reshape(len(labels), -1)


def _frequency_knee(images: NDArray[Any], signals: NDArray[np.float64]) -> float | None:
    """The frequency below which half of what predicts the labels lies; or None, if that is not a low one."""
    rows, height, width, _ = images.shape
    cosines = scipy.fft.dctn(images, axes=(1, 2), norm="ortho").reshape(rows, -1)
    correlations = _standardised(cosines).T @ _standardised(signals) / rows
    # A correlation that is all chance has the mean square 1/rows.
    signal = np.mean(correlations**2 - 1 / rows, axis=1).reshape(height * width, -1).sum(axis=1)
    frequencies = np.hypot(*np.indices((height, width))).ravel()
    order = np.argsort(frequencies, kind="stable")
    below = np.cumsum(signal[order])
    knee = frequencies[order][np.argmax(below >= below[-1] / 2)]
    stands_clear_of_chance = below[-1] > 5 * math.sqrt(2 * cosines.shape[1]) / rows
    return max(float(knee), 2) if stands_clear_of_chance and knee < min(height, width) / 2 else None


def _standardised(columns: NDArray[Any]) -> NDArray[np.float64]:
    centred = columns - columns.mean(axis=0, dtype=np.float64)
    deviation = centred.std(axis=0)
    return np.asarray(centred / np.where(deviation > 0, deviation, 1))
