"""The directions of a language model's subspace that its documents are sensitive to.

They are the eigenvectors of the empirical Fisher matrix, the second moment of the documents' gradients. A
posterior that is diagonal in them needs to narrow only a few, and keeps the prior's noise along the others.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from nonvacuous.core.files import Folder
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import PADDING, Examples
from nonvacuous.pretrained.cache import cached, encode_in_chunks
from nonvacuous.pretrained.subspace import Adapted
from nonvacuous.progress import Progress, Update
from nonvacuous.proof.posterior import Posterior

_BATCHES_IN_A_CHUNK = 16


def fisher_bases(
    model: Adapted,
    posterior: Posterior,
    documents: Examples,
    batch_size: int,
    checkpoint: Folder | None,
    progress: Progress,
) -> list[jax.Array]:
    """For each of the posterior's blocks, the eigenvectors at its mean.

    The checkpoint keeps them, since rounding can turn them, and training resumes only in the same bases.
    """
    mean = posterior.mean

    def gradients_of(pairs: NDArray[np.int32]) -> Any:
        return _gradients(model, mean, pairs[:, 0], pairs[:, 1])

    def report(update: Update) -> None:
        progress(update._replace(stage="Measuring the basis"))

    pairs = np.stack(documents, axis=1)
    sizes = (batch_size, _BATCHES_IN_A_CHUNK * batch_size)
    gradients = encode_in_chunks(gradients_of, posterior.fingerprint(), pairs, checkpoint, report, *sizes)
    # Each kind of vector is one block, and both are in the order of the leaves.
    ends = np.cumsum([block.shift.size for block in posterior.blocks])
    by_block = np.split(gradients, ends[:-1], axis=1)
    return [jnp.asarray(cached(_eigenvectors, "eigenvectors", each, checkpoint)) for each in by_block]


@functools.partial(jax.jit, static_argnums=0)
def _gradients(model: Adapted, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    """A row for each document: the gradient of its mean log-loss, in all the coordinates."""

    def log_loss(subspace: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model({**params, "subspace": subspace}, tokens[None])[0]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        return jnp.mean(losses, where=labels != PADDING)

    by_kind = jax.vmap(jax.grad(log_loss), (None, 0, 0))(params["subspace"], x, y)
    return jnp.hstack([each.reshape(len(x), -1) for each in jax.tree.leaves(by_kind)])


def _eigenvectors(gradients: NDArray[np.float32]) -> NDArray[np.float32]:
    """Those of the second moment, as columns, with the largest eigenvalue first."""
    rows = gradients.astype(np.float64)
    _, vectors = np.linalg.eigh(rows.T @ rows)
    return np.ascontiguousarray(vectors[:, ::-1], np.float32)
