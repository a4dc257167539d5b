"""Finding the data that a run was certified on, in a file or a folder, or among the package's own.

Each reader is imported only when it is needed, so that a verdict on arrays does not rest on any of them.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from nonvacuous.core.errors import InputError
from nonvacuous.core.files import Folder
from nonvacuous.inputs.examples import Data, Examples
from nonvacuous.inputs.groups import Groups
from nonvacuous.proof.certificate import Certificate
from nonvacuous.run import Run

_MNIST_TEST_SHAPE = (10_000, 784)


def find_examples(run: Run, place: Folder | None) -> tuple[Data | None, Groups]:
    """The run's examples and their groups: from its table, an NPZ file, or a named data set."""
    if place is not None and run.encoding is not None:
        from nonvacuous.tables.examples import read_again

        return read_again(run.encoding, place)
    if place is not None and Path(place).suffix.lower() == ".npz":
        arrays = _arrays_in(place)
        return (_array_named("x", arrays, place), _array_named("y", arrays, place)), arrays.get("groups")
    return _named_data_set(run, place), None


def find_unlabelled(stated: Certificate, file: Folder | None) -> Any:
    """The inputs of a run by disagreement: those in a file; or MNIST's test images, if they are the ones."""
    if file is not None:
        return _array_named("x", _arrays_in(file), file)
    shape = stated.example.get("shape", ())
    if (stated.n, math.prod(shape)) != _MNIST_TEST_SHAPE:
        return None
    from nonvacuous.datasets.mnist import binary_mnist

    x = binary_mnist()[1].x.reshape(-1, *shape)
    return x if Examples(x, np.zeros(stated.n, np.int32)).fingerprint() == stated.hashes["data"] else None


def _named_data_set(run: Run, place: Folder | None) -> Data | None:
    stated = run.certificate
    if "shape" not in stated.example:
        return None
    if run.prior.split is not None:
        rows = run.prior.split.total
    elif stated.bounded.trained.by_class:
        rows = sum(each["n"] for each in stated.classes)
    else:
        rows = stated.n
    from nonvacuous.datasets.named import task_with_hash

    return task_with_hash(stated.hashes["data"], (rows, *stated.example["shape"]), place)


def _arrays_in(file: Folder) -> dict[str, Any]:
    """The arrays of an NPZ file, by name. A lone array, as in an NPY file, is named x."""
    try:
        with Path(file).open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error
    except Exception as error:
        raise InputError(f"{file} is not a whole NPZ or NPY file of numbers.") from error
    return {"x": next(iter(arrays.values()))} if len(arrays) == 1 else arrays


def _array_named(name: str, arrays: dict[str, Any], file: Folder) -> Any:
    if name not in arrays:
        raise InputError(
            f"{file} has no array named {name}. Save the features as x, any labels as y, and any groups as "
            "groups, with numpy.savez."
        )
    return arrays[name]
