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
"""For each file that was saved without some of its arrays: their hashes, by their names."""

WITHOUT_BACKBONE = "The folder has only the hashes of its frozen arrays. In Python, pass those as backbone=."


class Backbone:
    """The arrays of any pytree or module. They are found by their hashes, so their names do not matter."""

    def __init__(self, params: Params) -> None:
        self._by_hash: Arrays = {}
        for leaf in jax.tree.leaves(plain(params)):
            if not isinstance(leaf, float | int | np.generic | np.ndarray | jax.Array):
                raise InputError(f"backbone must hold arrays, not a {type(leaf).__name__}.")
            dtype = jnp.result_type(leaf)
            if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
                array = np.asarray(leaf, _type_in_a_prior(dtype))
                self._by_hash[fingerprint([array])] = array

    def find(self, hashes: Mapping[str, str]) -> Arrays:
        """The array for each name's hash. A backbone that lacks any of them is refused."""
        lacking = [name for name, digest in hashes.items() if digest not in self._by_hash]
        if lacking:
            names = abridged(lacking, 3)
            raise InputError(f"backbone is not this run's: it lacks the frozen {names}, or has other values.")
        return {name: self._by_hash[digest] for name, digest in hashes.items()}


def frozen_hashes(prior: Prior) -> dict[str, str]:
    """The hashes of the arrays that the prior's backbone must hold, by their names."""
    if not prior.frozen:
        raise InputError("backbone was given, but the prior has no frozen arrays.")
    names = leaf_names(prior.mean)
    leaves = jax.tree.leaves(prior.mean)
    return {names[position]: fingerprint([leaves[position]]) for position in prior.frozen}


def omissions(files: Mapping[str, Arrays], prior: Prior, backbone: Backbone) -> Omitted:
    """The arrays of these files that the backbone can give back."""
    frozen = frozen_hashes(prior)
    backbone.find(frozen)
    known = set(frozen.values())
    omitted = {}
    for file, arrays in files.items():
        hashes = {name: fingerprint([array]) for name, array in arrays.items()}
        omitted[file] = {name: digest for name, digest in hashes.items() if digest in known}
    return omitted


def _type_in_a_prior(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return dtype if dtype.itemsize <= 4 else np.dtype(np.int32)
