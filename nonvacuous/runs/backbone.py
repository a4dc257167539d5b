"""A frozen backbone that a run folder names by its arrays' hashes, and takes back from its owner."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError, abridged
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.trees import Params
from nonvacuous.inputs.parameters import plain
from nonvacuous.proof.prior import Prior
from nonvacuous.runs.arrays import Arrays, leaf_names

Omitted = dict[str, dict[str, str]]
"""For each file that lacks some of its arrays: their hashes, by their names."""
Lent = Mapping[str, Arrays]
"""For each such file: those arrays."""

WITHOUT_BACKBONE = "The folder has only the hashes of its frozen arrays. In Python, pass those as backbone=."


def checked_backbone(prior: Prior, given: Arrays) -> set[str]:
    """The hashes of the prior's frozen arrays. A backbone, `by_hash`, that lacks any is refused."""
    if not prior.frozen:
        raise InputError("backbone was given, but the prior has no frozen arrays.")
    names, leaves = leaf_names(prior.mean), jax.tree.leaves(prior.mean)
    hashes = {names[position]: fingerprint([leaves[position]]) for position in prior.frozen}
    _found(hashes, given)
    return set(hashes.values())


def omissions(files: Mapping[str, Arrays], prior: Prior, backbone: Params) -> Omitted:
    """The arrays of these files that the backbone can give back."""
    frozen = checked_backbone(prior, by_hash(backbone))
    return {
        file: {name: each for name, array in arrays.items() if (each := fingerprint([array])) in frozen}
        for file, arrays in files.items()
    }


def taken_back(omitted: Omitted, given: Arrays | None) -> Lent:
    """Find each file's omitted arrays among those of a backbone, `by_hash`."""
    return {} if given is None else {file: _found(hashes, given) for file, hashes in omitted.items()}


def _found(hashes: Mapping[str, str], given: Arrays) -> Arrays:
    if lacking := [name for name, each in hashes.items() if each not in given]:
        raise InputError(
            f"backbone is not this run's: it lacks the frozen {abridged(lacking, 3)}, or has other values."
        )
    return {name: given[each] for name, each in hashes.items()}


def by_hash(backbone: Params) -> Arrays:
    """A backbone's arrays by their hashes, in the types that a prior gives them."""
    found = {}
    for leaf in jax.tree.leaves(plain(backbone)):
        if not isinstance(leaf, float | int | np.generic | np.ndarray | jax.Array):
            raise InputError(f"backbone must hold arrays, not a {type(leaf).__name__}.")
        if not jnp.issubdtype(dtype := jnp.result_type(leaf), jax.dtypes.prng_key):
            whole = dtype if dtype.itemsize <= 4 else np.int32
            array = np.asarray(leaf, np.float32 if jnp.issubdtype(dtype, jnp.floating) else whole)
            found[fingerprint([array])] = array
    return found
