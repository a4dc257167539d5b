"""Editing a run folder as a cheat would, and reading what `verify` made of it."""

import contextlib
import hashlib

import numpy as np
import safetensors.numpy

import nonvacuous as nv
from tests.support import forge


def restate(folder, edit):
    """Edit the record, and then make its rate and its bound follow from its other figures."""

    def with_its_rate(record):
        edit(record)
        record["empirical_error"] = record["errors"] / record["trials"]

    forge(folder, with_its_rate)
    # Figures that are refused outright have no bound.
    with contextlib.suppress(nv.InputError):
        bound = nv.load(folder).certificate.implied_bound()
        forge(folder, lambda record: record.update(bound=bound))


def replace_network(folder, leaves):
    """Store other weights for a run's one network, with their hash as the manual defines it."""
    path = folder / "network.safetensors"
    leaves = [np.asarray(leaf) for leaf in leaves]
    names = sorted(safetensors.numpy.load_file(path))
    safetensors.numpy.save_file(dict(zip(names, leaves, strict=True)), path)
    hashed = b"".join(f"{leaf.dtype}{list(leaf.shape)}".encode() + leaf.tobytes() for leaf in leaves)
    forge(folder, lambda record: record["hashes"].update(network=hashlib.sha256(hashed).hexdigest()))


def failed(verification):
    return [check.name for check in verification.checks if check.passed is False]


def skipped(verification):
    return [check.name for check in verification.checks if check.passed is None]


def is_verified_but_for_its_seed(verification):
    """Another processor, or another version of JAX, may draw other weights from a stored run's seed."""
    return not failed(verification) and all(name.endswith("Prior") for name in skipped(verification))
