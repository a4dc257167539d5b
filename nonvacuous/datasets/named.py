"""The data sets that have a name, and finding the one that a certificate is about."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from nonvacuous.core.errors import InputError, check_choice
from nonvacuous.core.files import Folder
from nonvacuous.datasets import cifar, mnist
from nonvacuous.inputs.examples import Examples


def dataset(name: str, folder: Folder | None = None) -> tuple[Examples, Examples]:
    """Load "mnist", "fashion-mnist" or "cifar10": pixels divided by 255, and a class from 0 to 9.

    Args:
        name: MNIST is in the package. Fashion-MNIST (Xiao, Rasul and Vollgraf 2017) and CIFAR-10 (Krizhevsky
            2009) are downloaded once. Their images have the shapes (28, 28) and (32, 32, 3).
        folder: Holds your own copy: the four IDX files, gzipped or not; or CIFAR-10's binary edition, packed
            or not.

    Returns:
        The training and the test examples, each a pair with the fields `x` and `y`.

    >>> import nonvacuous as nv
    >>> [part.x.shape for part in nv.dataset("mnist")]
    [(60000, 28, 28), (10000, 28, 28)]
    """
    check_choice("data set", name, (*mnist.NAMES, cifar.NAME))
    if name == cifar.NAME:
        parts = cifar.read_parts(folder)
    else:
        parts = mnist.read_part(name, "train", folder), mnist.read_part(name, "t10k", folder)
    train, test = (Examples(np.divide(x, 255, dtype=np.float32), y.astype(np.int32)) for x, y in parts)
    return train, test


def task_with_hash(fingerprint: str, shape: tuple[int, ...], folder: Folder | None) -> Examples | None:
    """Find the built-in task whose features, in this shape, have this hash. Nothing is downloaded.

    A folder that was asked for gives examples even without the hash, so that the difference is reported.
    """
    examples = None
    for examples in _candidates(shape, folder):
        if examples.x.size == math.prod(shape):
            examples = examples._replace(x=examples.x.reshape(shape))
        if examples.fingerprint() == fingerprint:
            return examples
    return None if folder is None else examples


def _candidates(shape: tuple[int, ...], folder: Folder | None) -> Iterator[Examples]:
    """The training examples of each task that features of this shape could be."""
    rows = shape[0]
    has_cifars_size = rows == cifar.TRAINING_SHAPE[0] and math.prod(shape) == math.prod(cifar.TRAINING_SHAPE)
    if folder is not None and has_cifars_size:
        yield dataset(cifar.NAME, folder)[0]
    elif rows == mnist.STORED_TRAINING_EXAMPLES:
        yield _either_mnist(folder)
    elif rows == mnist.PAPERS_TRAINING_EXAMPLES or folder is not None:
        yield mnist.binary_mnist(folder)[0]
        yield mnist.binary_mnist(folder, random_labels=True)[0]


def _either_mnist(folder: Folder | None) -> Examples:
    """Fashion-MNIST if the folder holds that, and otherwise MNIST. Their files have the same names."""
    if folder is not None:
        with contextlib.suppress(InputError):
            return dataset("fashion-mnist", folder)[0]
    return dataset("mnist", folder)[0]
