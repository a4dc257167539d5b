"""Arrays of real numbers, and the 32-bit types that a model is given them in."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.trees import paths


def numbers(name: str, values: Any) -> NDArray[Any]:
    """Convert to an array of real numbers. An error calls the values by their `name`, such as "labels"."""
    if np.ma.is_masked(values):
        raise InputError(f"The {name} have masked entries. Fill them in first.")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"The {name} do not form an array: {first_line(error)}") from error
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"The {name} must be real numbers, not {array.dtype}.")
    return array


def rows_of(name: str, values: Any) -> NDArray[Any]:
    """Convert to an array of real numbers with at least one axis."""
    array = numbers(name, values)
    if array.ndim == 0:
        raise InputError(f"The {name} need one row for each example, but have shape ().")
    return array


def working_dtype(array: Any) -> np.dtype[Any]:
    """An array's own type, cut to 32 bits as JAX would cut it. A model's arithmetic may depend on it."""
    dtype = array.dtype
    return np.dtype(dtype.name if dtype.itemsize <= 4 else f"{dtype.kind}4")


def first_unfit(array: NDArray[Any]) -> tuple[int, ...] | None:
    """The index of the first entry that the working type cannot hold: NaN, ∞, or a number too large."""
    with np.errstate(over="ignore"):
        converted = array.astype(working_dtype(array), copy=False)
    fits = converted == array if converted.dtype.kind in "iu" else np.isfinite(converted)
    return None if fits.all() else tuple(np.argwhere(~fits)[0])


def check_finite(block: Any, first_row: int) -> None:
    """Refuse a pytree of features with an unfit entry. Its rows are numbered from `first_row`."""
    for position, leaf in enumerate(jax.tree.leaves(block)):
        index = first_unfit(leaf)
        if index is not None:
            name = f"features {paths(block)[position]}".strip()
            raise InputError(
                f"Row {first_row + index[0]} of the {name} holds {leaf[index]}, "
                f"which is not a finite {working_dtype(leaf)}."
            )


def as_pytree(features: Any) -> Any:
    """Make a dict of a mapping that JAX does not look into, such as a tokeniser's result."""
    # SciPy's dictionary of keys is a mapping too, but has a shape.
    is_mapping = isinstance(features, Mapping) and not hasattr(features, "shape")
    return dict(features) if is_mapping and jax.tree_util.all_leaves([features]) else features
