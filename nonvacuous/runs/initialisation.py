"""Checking that a stored prior is centred on the initialisation that its seed gives, and so saw no data."""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from nonvacuous.checks.rechecks import Check
from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.hashing import versions
from nonvacuous.core.trees import Params, paths, squared_distance
from nonvacuous.inputs.adapters import Model, as_apply, module_of
from nonvacuous.inputs.description import describe_example
from nonvacuous.inputs.features import Features, example_of
from nonvacuous.inputs.parameters import initialised
from nonvacuous.models.registry import initial_params
from nonvacuous.proof.prior import Prior
from nonvacuous.run import Run

# A difference of less than this fraction of an array's Euclidean norm may be rounding.
_ROUNDING = 1e-4
# A user's module is run on an example of the stated shape. A larger shape is taken only from the data.
_MAX_STATED_SIZE = 1 << 20


def check_initialisation(run: Run, model: Model | None, x: Features | None, *, built_in: bool) -> Check:
    """Draw the prior's mean again from its seed. It passes if it is equal, and is skipped if it is close.

    Args:
        run: A run whose prior came from a Linen module's `init`.
        model: That module, if it is known.
        x: The certified features, if they are known.
        built_in: Whether the module was rebuilt from the folder.
    """
    module = module_of(model)
    prior = run.prior
    if not isinstance(module, nn.Module):
        return Check("Prior", None, "it was not redrawn, as that needs the Linen module")
    if prior.key is None or prior.family.learnt:
        return Check("Prior", False, "it has no seed, or variances that no seed gives")
    try:
        if built_in:
            return _compared(run, initial_params(module, prior.key, run.certificate.example["shape"]))
        example = _example(run, x)
        if example is None:
            return Check("Prior", None, "it was not redrawn, as that needs the data")
        return _compared(run, _redrawn(prior, module, prior.key, example))
    except InputError as error:
        return Check("Prior", False, str(error))


def _example(run: Run, x: Features | None) -> Any:
    """The shape and type of one example, from the data or else from the certificate."""
    stated = run.certificate.example
    if x is not None and describe_example(example_of(x)) == stated:
        return example_of(x)
    if "shape" in stated and math.prod(stated["shape"]) <= _MAX_STATED_SIZE:
        return jax.ShapeDtypeStruct(tuple(stated["shape"]), stated["dtype"])
    return None


def _redrawn(prior: Prior, module: nn.Module, key: jax.Array, example: Any) -> Params:
    batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), example)
    try:
        # An example that does not fit the stored parameters could call for any number of new ones.
        jax.eval_shape(as_apply(module), prior.mean, batch)
    except Exception as error:
        cause = first_line(error)
        raise InputError(f"the model does not take these weights and examples: {cause}") from error
    names = paths(prior.mean)
    frozen = {names[position] for position in prior.frozen}
    return initialised(module, key, example, lambda path: path in frozen)[0]


def _compared(run: Run, redrawn: Params) -> Check:
    distance = squared_distance(redrawn, run.prior.mean)
    if distance == 0:
        return Check("Prior", True, "its mean is the initialisation that its seed gives")
    if distance < math.inf and all(map(_is_close, jax.tree.leaves(redrawn), jax.tree.leaves(run.prior.mean))):
        advice = "verify it on the kind of processor that made it"
        return Check("Prior", None, f"its seed gives its mean here only up to rounding; {advice}")
    made_with = run.certificate.environment
    if any(made_with.get(library) != versions()[library] for library in ("jax", "flax")):
        advice = f"try JAX {made_with.get('jax')} and Flax {made_with.get('flax')}"
        return Check("Prior", None, f"its seed gives other weights here; {advice}")
    return Check("Prior", False, "its mean is not the initialisation that its seed gives")


def _is_close(redrawn: jax.Array, stored: jax.Array) -> bool:
    squared_length = float(np.sum(np.asarray(redrawn, np.float64) ** 2))
    return squared_distance(redrawn, stored) <= _ROUNDING**2 * squared_length
