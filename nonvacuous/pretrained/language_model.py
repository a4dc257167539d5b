"""A pretrained language model: its documents, its scores on them, and the prior for adapting it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.chunks import divided_up
from nonvacuous.core.errors import InputError, check_count, check_flag, first_line
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import checksum, fingerprint
from nonvacuous.core.trees import Params
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.search_space import Candidates
from nonvacuous.inputs.examples import PADDING, Data, Examples, checked_tokens, is_pair
from nonvacuous.inputs.features import Batch, taken
from nonvacuous.inputs.pretraining import Pretraining
from nonvacuous.pretrained import gpt2
from nonvacuous.pretrained.cache import encode_in_chunks
from nonvacuous.pretrained.libraries import read_tokenizer
from nonvacuous.pretrained.subspace import DEFAULT_DIMENSIONS, Adapted, adapted_weights, origin
from nonvacuous.progress import Progress, Update, check_progress, silent
from nonvacuous.proof.prior import Prior
from nonvacuous.risks.differences import Excess, LogLossExcess
from nonvacuous.risks.reference import Reference

DEFAULT_LENGTH = 64
_GRID = VarianceGrid(top=2, step=0.25, size=64, start=-5)
_TOKENS_AT_ONCE = 2048
_BATCHES_IN_A_CHUNK = 4


@dataclass(frozen=True, eq=False)
class LanguageModel(Reference):
    """A pretrained model of GPT-2's family. Get one from `load`.

    Called on a batch of tokens, it gives their logits. So it can be the reference of `risks.excess`.

    Attributes:
        pretraining: The checkpoint's name and hash.
        config: Its sizes.
        params: Its weights. Give them as `backbone=` to save, load or verify a run without them.
        folder: Where its files are.
    """

    pretraining: Pretraining
    config: gpt2.Config = field(repr=False)
    params: Params = field(repr=False)
    folder: Path = field(repr=False)

    def __call__(self, x: Batch) -> Any:
        with jax.default_matmul_precision("highest"):
            return _logits(self.config, self.params, jnp.asarray(x))

    @property
    def name(self) -> str:
        return self.pretraining.name.rpartition("/")[2]

    @property
    def sha256(self) -> str:
        return self.pretraining.sha256

    def documents(self, texts: Sequence[str], *, length: int = DEFAULT_LENGTH, end: bool = True) -> Data:
        """Turn texts into examples: each is a document, whose every token is predicted from those before it.

        No text is dropped, and repeats stay. An empty text is refused.

        Args:
            texts: One for each document.
            length: A document is cut after so many tokens, and nothing is certified about the rest. Fix it
                beforehand, and not from the longest text.
            end: Whether the token that ends a text is predicted too, unless the text is cut. A model learns
                when to stop only from that.

        Returns:
            The pair (x, y), each of shape (texts, length). y holds the tokens, and −1 for padding. x holds
            the token that starts a text, and then y's.
        """
        check_count("length", length, 1, self.config.n_positions)
        check_flag("end", end)
        ending = [self.config.eos_token_id] if end else []
        rows = self.tokens(texts)
        y = np.full((len(rows), length), PADDING, np.int32)
        for row, tokens in enumerate(rows):
            if not tokens:
                raise InputError(
                    f"Text {row} is empty. Leave out the empty texts, such as a file's blank lines."
                )
            kept = [*tokens, *ending][:length]
            y[row, : len(kept)] = kept
        x = np.roll(np.where(y == PADDING, self.config.eos_token_id, y), 1, axis=1)
        x[:, 0] = self.config.bos_token_id
        return x, y

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens. One that spells out a special token gets the tokens of those letters."""
        is_one_column = hasattr(texts, "__len__") and len(getattr(texts, "shape", (1,))) == 1
        if isinstance(texts, str | bytes | Mapping) or not (is_one_column and len(texts)):
            raise InputError(
                "texts must be a list of strings, one for each document, or one column of a table."
            )
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise InputError(f"Text {row} is {text!r:.60}, which is no string.")
        try:
            encodings = self.tokenizer.encode_batch(list(map(str, texts)), add_special_tokens=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"The texts are not all valid Unicode: {first_line(error)}") from error
        return [encoding.ids for encoding in encodings]

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = read_tokenizer(self.folder)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        return tokenizer

    @property
    def model(self) -> Adapted:
        """The function that `adapted` gives, for `verify`."""
        return Adapted(self.config, self.pretraining)

    def adapted(
        self, dimensions: int = DEFAULT_DIMENSIONS, *, candidates: Candidates = 1
    ) -> tuple[Any, Prior]:
        """Let the gains and biases of all its layers vary in a small random subspace.

        Args:
            dimensions: About how many the subspace has, up to 8,192.
            candidates: How many models, subspaces, lengths and smoothings you may try on these documents. The
                bound is charged for the choice.

        Returns:
            The model, which gives logits of shape (batch, tokens, vocabulary); and its prior, which is
            centred on this model.
        """
        prior = Prior.declared(
            {"backbone": self.params, "subspace": origin(dimensions)},
            frozen="backbone",
            structure={},
            grid=_GRID,
            candidates=candidates,
            pretrained=self.pretraining,
        )
        return self.model, prior

    def log_probabilities(
        self,
        documents: Data,
        params: Params | None = None,
        *,
        cache: Folder | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """Score each token of each document. Documents of like length go together, so padding costs little.

        Args:
            documents: From `documents`.
            params: An adapted model's, such as `run.params`. By default, the base is scored.
            cache: A folder that keeps the scores as they are made, so that a second call resumes. They are
                reused only for the same weights and documents.
            progress: Called as the documents are scored.

        Returns:
            The natural logarithm of each token's probability, in the shape of the labels; 0 for padding.
        """
        check_progress(progress)
        x, y = self.checked_documents(documents)
        weights = self.params if params is None else adapted_weights(params)
        computation = checksum([fingerprint(jax.tree.leaves(weights)), msgspec.to_builtins(self.config)])
        stage = "Scoring the base" if params is None else "Scoring the tuned model"

        def score(batch: NDArray[np.int32]) -> Any:
            with jax.default_matmul_precision("highest"):
                return _log_probabilities(self.config, weights, batch[:, 0], batch[:, 1])

        widths = np.minimum(_padded(lengths_of(y)), y.shape[1])
        scores = np.zeros(y.shape, np.float32)
        done = 0
        for width in np.unique(widths).tolist():
            rows = np.flatnonzero(widths == width)
            # Batches of one size, which leave the last one nearly full.
            batch_rows = divided_up(len(rows), divided_up(len(rows) * width, _TOKENS_AT_ONCE))
            # The model reads no later token, so cutting off the padding changes no score.
            pairs = np.stack([x[rows, :width], y[rows, :width]], axis=1)

            def report(update: Update, done: int = done, width: int = width) -> None:
                progress(Update(stage, done + width * update.done, int(widths.sum()), {}))

            sizes = (batch_rows, _BATCHES_IN_A_CHUNK * batch_rows)
            scores[rows, :width] = encode_in_chunks(score, computation, pairs, cache, report, *sizes)
            done += width * len(rows)
        if not np.isfinite(scores).all():
            raise InputError(
                f"The scores of document {np.argwhere(~np.isfinite(scores))[0, 0]} are not finite."
            )
        return scores

    def checked_documents(self, documents: Data) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The tokens and the labels, if they are this model's."""
        advice = "Make them with the model's method documents(texts)."
        if not is_pair(documents) or any(isinstance(part, str) for part in documents):
            raise InputError(f"The documents must be a pair (x, y) of tokens. {advice}")
        x = np.asarray(documents[0])
        vocabulary = self.config.vocab_size
        are_tokens = x.ndim == 2 and x.dtype.kind in "iu" and x.size and 0 <= x.min() <= x.max() < vocabulary
        if not (are_tokens and x.shape[1] <= self.config.n_positions):
            raise InputError(f"These are not rows of {self.name}'s tokens. {advice}")
        y = checked_tokens(documents[1], len(x), x.shape[1], vocabulary)
        is_read_next = np.arange(1, x.shape[1]) < lengths_of(y)[:, None]
        is_shifted = (y[:, :-1] == x[:, 1:]) | (y[:, :-1] == PADDING) | ~is_read_next
        if not is_shifted.all():
            raise InputError(
                f"In row {is_shifted.all(axis=1).argmin()}, a label is not the token that follows in x, so "
                f"the model would not be predicting the text. {advice}"
            )
        return x.astype(np.int32), y

    def scores(self, excess: Excess, examples: Examples) -> NDArray[np.float32]:
        x = taken(examples.x, slice(None))
        if isinstance(excess, LogLossExcess) and excess.shape == (*np.shape(x)[1:], self.config.vocab_size):
            return self.log_probabilities((x, examples.y))
        return super().scores(excess, examples)


def lengths_of(y: NDArray[np.int32]) -> NDArray[np.int64]:
    """For each document, how many places there are up to its last token."""
    return np.asarray(y.shape[1] - np.argmax(y[:, ::-1] != PADDING, axis=1))


def _padded(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Round lengths up to one of eight values in each octave, and at least to an even one."""
    steps = np.maximum(2 ** np.log2(lengths).astype(np.int64) // 8, 2)
    return np.asarray(-(-lengths // steps) * steps)


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: gpt2.Config, weights: Params, x: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(gpt2.logits, config, weights))(x)


@functools.partial(jax.jit, static_argnums=0)
def _log_probabilities(config: gpt2.Config, weights: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y == PADDING, 0, gpt2.log_probabilities(config, weights, x, y))
