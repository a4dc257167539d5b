"""The predictor that a language model's certificate is about: the tuned model, mixed with its base."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.files import Folder
from nonvacuous.core.randomness import stream
from nonvacuous.core.trees import Params
from nonvacuous.inputs.examples import PADDING
from nonvacuous.inputs.pretraining import check_same_encoder
from nonvacuous.pretrained import gpt2
from nonvacuous.pretrained.language_model import LanguageModel
from nonvacuous.pretrained.subspace import adapted_weights
from nonvacuous.progress import Progress, silent
from nonvacuous.risks.differences import LogLossExcess

if TYPE_CHECKING:
    from nonvacuous.run import Run


@dataclass(frozen=True, eq=False)
class TunedModel:
    """The mixture (1 − α)·tuned + α·base, for each next token. This is what the certificate is about.

    Attributes:
        base: From `load`.
        run: From `finetune`, or any run about one adapted network under an excess of the log-loss.

    >>> import jax, nonvacuous as nv
    >>> base = nv.pretrained.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> run = nv.load("runs/queries", backbone=base.params)  # doctest: +SKIP
    >>> nv.pretrained.TunedModel(base, run).generate("How do I", key=jax.random.key(0))  # doctest: +SKIP
    """

    base: LanguageModel
    run: Run = field(repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.base, LanguageModel) and hasattr(self.run, "certificate")):
            raise InputError("A TunedModel takes a language model from load, and then a run.")
        run = self.run
        if run.prior.pretrained is None or not isinstance(run.certificate.parts.risk, LogLossExcess):
            raise InputError("The run is not about a language model's gain over its base.")
        check_same_encoder(run.prior.pretrained, self.base)
        if self.risk.reference_sha256 != self.base.sha256:
            raise InputError(
                "The run is about a mixture with another reference than the base. Give over=base."
            )
        if run.certificate.parts.kind.stored_as == "posterior":
            raise InputError(
                "The run is about a stochastic network. Use nv.predict, or certify a single draw."
            )

    @property
    def risk(self) -> LogLossExcess:
        """The risk that was certified, with the base as its reference. `verify` takes it."""
        risk = self.run.certificate.parts.risk
        assert isinstance(risk, LogLossExcess)
        return replace(risk, reference=self.base)

    @property
    def smoothing(self) -> float:
        """α, the base's share of the mixture."""
        return self.risk.risk.smoothing

    @property
    def length(self) -> int:
        """How many of a document's tokens the certificate covers."""
        return self.risk.shape[0]

    def score(
        self,
        texts: Sequence[str],
        *,
        end: bool = True,
        cache: Folder | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float64]:
        """Measure the mixture's log-loss on each text, up to the certified length.

        Args:
            texts: One for each document.
            end: Whether the token that ends a text is scored too. Give what the documents were made with.
            cache: A folder that keeps the tokens' scores, so that a second call resumes.
            progress: Called as the texts are scored.

        Returns:
            For each text, the mean nats of a token.
        """
        documents = self.base.documents(texts, length=self.length, end=end)
        of_base = self.base.log_probabilities(documents, cache=cache, progress=progress)
        of_tuned = self.base.log_probabilities(documents, self.run.params, cache=cache, progress=progress)
        mixed = np.logaddexp(np.log1p(-self.smoothing) + of_tuned, np.log(self.smoothing) + of_base)
        return np.asarray(-np.mean(mixed, axis=1, where=documents[1] != PADDING, dtype=np.float64))

    def generate(self, prompt: str = "", *, key: jax.Array, tokens: int | None = None) -> str:
        """Continue a text by drawing each token from the mixture, until it draws the one that ends a text.

        Args:
            prompt: The start of a document.
            key: Gives the draws.
            tokens: The most to add. By default, as many as the certified length leaves.

        Returns:
            The prompt with its continuation.
        """
        config = self.base.config
        (given,) = self.base.tokens([prompt])
        room = config.n_positions - len(given)
        if tokens is None:
            tokens = self.length - len(given)
            if tokens < 1:
                raise InputError(
                    f"The prompt has {len(given):,} tokens, and the certificate covers {self.length:,}. "
                    "To go on beyond that, give tokens=."
                )
        check_count("tokens", tokens)
        if tokens > room:
            raise InputError(
                f"The model has {config.n_positions:,} places, too few for the prompt's "
                f"{len(given):,} tokens and {tokens:,} more."
            )

        key = stream(key, "generate")
        weights = (adapted_weights(self.run.params), self.base.params)
        pasts = (config.no_past(len(given) + tokens),) * 2
        unread = [config.bos_token_id, *given]
        start = 0
        added: list[int] = []
        for number in range(tokens):
            with jax.default_matmul_precision("highest"):
                probabilities, pasts = _next(
                    config, self.smoothing, weights, np.array(unread, np.int32), pasts, start
                )
            token = int(jax.random.categorical(jax.random.fold_in(key, number), jnp.log(probabilities)))
            if token == config.eos_token_id:
                break
            added.append(token)
            start += len(unread)
            unread = [token]
        return prompt + str(self.base.tokenizer.decode(added))


@functools.partial(jax.jit, static_argnums=0)
def _next(
    config: gpt2.Config, smoothing: float, weights: tuple[Params, Params], tokens: Any, pasts: Any, start: int
) -> tuple[jax.Array, Any]:
    """The mixture's probabilities for the token after these, and the tuned model's and the base's pasts."""
    tuned, tuned_past = gpt2.continued(config, weights[0], tokens, pasts[0], start)
    base, base_past = gpt2.continued(config, weights[1], tokens, pasts[1], start)
    mixture = (1 - smoothing) * jax.nn.softmax(tuned[-1]) + smoothing * jax.nn.softmax(base[-1])
    return mixture, (tuned_past, base_past)
