"""Fine-tuning a language model, and proving that it beats its base: the pipeline for documents.

It calls `adapted` and `fit`, and makes a single draw under Bernstein's inequality, as a user could. But it
trains in a basis that is measured from the documents' gradients, scores the base only once, and scores
documents of like length together, in chunks that resume.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nonvacuous.bounds.bernstein import BERNSTEIN
from nonvacuous.bounds.inequality import DEFAULT_DELTA, Setting
from nonvacuous.checks.independence import check_independence
from nonvacuous.core.chunks import divided_up
from nonvacuous.core.errors import InputError, NonvacuousError, check_count
from nonvacuous.core.files import Folder
from nonvacuous.core.randomness import stream, typed_key
from nonvacuous.core.trees import Params
from nonvacuous.deterministic.drawn import SingleDraw, draw_seed, drawn
from nonvacuous.inputs.examples import Data, Examples
from nonvacuous.inputs.groups import checked_groups, unit_count
from nonvacuous.pipeline import check_one_host
from nonvacuous.pretrained.gradients import fisher_bases
from nonvacuous.pretrained.language_model import LanguageModel, lengths_of
from nonvacuous.pretrained.subspace import DEFAULT_DIMENSIONS, Adapted
from nonvacuous.progress import Progress, check_progress, silent
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import Count, Sample, Sums
from nonvacuous.proof.kind import Evaluation
from nonvacuous.proof.posterior import Posterior
from nonvacuous.risks.differences import Excess, LogLossExcess
from nonvacuous.risks.likelihood import LogLoss
from nonvacuous.risks.reference import Reference
from nonvacuous.run import Run
from nonvacuous.runs.resuming import WARM_UP, resumable_run
from nonvacuous.training.basis import sampled_examples
from nonvacuous.training.checkpoint import History
from nonvacuous.training.fit import cosine_adam, fit
from nonvacuous.training.starts import in_bases

SMOOTHINGS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)
"""The base's shares of the mixture that a certificate is the best of. It is charged for the choice."""

DEFAULT_STEPS = 300
_TRAINING_SMOOTHING = 0.2
_RATE = 0.15
_TOKENS_IN_A_BATCH = 256
_MIN_BATCH = 2
_STEPS_PER_WARM_UP_STEP = 5
# The basis is measured on as many documents as the warm-up reads, up to this.
_MAX_GRADIENTS = 4096
# Training cuts the documents at a length that this share of them fits in. Padding costs as much as text.
_SHARE_UNCUT = 0.75

Scores = NDArray[np.float32]
"""Each token's log-probability."""


def finetune(
    base: LanguageModel,
    documents: Data,
    *,
    key: jax.Array,
    groups: Any = None,
    delta: float = DEFAULT_DELTA,
    dimensions: int = DEFAULT_DIMENSIONS,
    steps: int = DEFAULT_STEPS,
    candidates: int = 1,
    out: Folder | None = None,
    overwrite: bool = False,
    cache: Folder | None = None,
    progress: Progress = silent,
    independent: bool = False,
) -> Run:
    """Fine-tune a language model on all the documents, and bound its log-loss on new ones against its base's.

    It trains a posterior in a small subspace, and draws one network from it. What is certified is that
    network's mixture with the base, which `pretrained.TunedModel` runs. A bound below 0 is a proved gain, in
    nats a token. It assumes that the base never saw these documents.

    Args:
        base: From `pretrained.load`.
        documents: From `base.documents`.
        key: Gives all randomness. Fix it beforehand.
        groups: Each document's group, if only the groups are independent, as for the chapters of books.
        delta: δ, the probability that the certificate is false.
        dimensions: About how many the subspace has, up to 8,192.
        steps: How long to train, after a warm-up of a fifth as many. Each step reads about 256 tokens.
        candidates: K, if you may make K such runs on these documents and report the best. It is charged.
        out: The run folder to write, without the base's weights. The same call then resumes an interrupted
            run, and loads a finished one.
        overwrite: Replace a finished run in `out`, or an unfinished one with other settings.
        cache: A folder that keeps the tokens' scores for later calls. By default, `out` keeps them until the
            run has finished.
        progress: Called as the scoring and the training advance.
        independent: Your word that the documents, or their groups, are independent. Without it, documents
            that are seen to be dependent are refused before any work.

    Returns:
        The `Run`. Its notes hold the "steps" and the "batch_size". Its history leaves out the warm-up.

    >>> import jax, nonvacuous as nv
    >>> base = nv.pretrained.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> documents = base.documents(open("queries.txt").read().splitlines(), length=32)  # doctest: +SKIP
    >>> print(nv.finetune(base, documents, key=jax.random.key(0)).certificate)  # doctest: +SKIP
    """
    if not isinstance(base, LanguageModel):
        raise InputError(f"base must be a language model from pretrained.load, not a {type(base).__name__}.")
    examples = Examples(*base.checked_documents(documents))
    numbered = checked_groups(groups, len(examples.y))
    rows = np.arange(len(examples.y))
    setting = Setting(unit_count(numbered, rows), delta)
    setting.check()
    check_count("steps", steps)
    check_count("candidates", candidates)
    check_progress(progress)
    key = typed_key(key)
    model, prior = base.adapted(dimensions, candidates=int(candidates) * len(SMOOTHINGS))
    log_loss = LogLoss(outputs=(examples.y.shape[1], base.config.vocab_size))
    check_independence(examples, numbered, log_loss, independent)

    def train_and_certify(checkpoint: Path | None) -> Run:
        score = functools.partial(
            base.log_probabilities, examples, cache=cache or checkpoint, progress=progress
        )
        reference = _Scored(examples, score())
        cut = _for_training(examples)
        trained_risk = _gain(base, reference, _TRAINING_SMOOTHING)
        train = functools.partial(fit, model, prior, cut, risk=trained_risk, groups=groups, delta=delta)
        posterior, history = _in_two_stages(train, model, cut, key, steps, checkpoint, progress)
        draw = drawn(posterior, draw_seed(key), 0)
        kind = _ScoredDraw(1, params=draw.params, scores=score(draw.params))
        nats = draw.log_ratio + prior.selection_cost(posterior.grid_index()) + BERNSTEIN.cost

        def bound_at(smoothing: float) -> float:
            risk = _gain(base, reference, smoothing).sized(log_loss.shape)
            sample = Sample(examples, rows, risk, numbered, BERNSTEIN).with_reference()
            return float(risk.in_units(BERNSTEIN.bound(kind.counted(sample).means, nats, setting)))

        smoothing = min(SMOOTHINGS, key=bound_at)
        certificate, network = certify_as(
            kind,
            model,
            prior,
            examples,
            posterior=posterior,
            key=key,
            risk=_gain(base, reference, smoothing),
            groups=groups,
            delta=delta,
            inequality=BERNSTEIN.name,
            independent=independent,
        )
        # The certificate holds the parts that a user would give, which serve other documents too.
        risk = _gain(base, base, smoothing).sized(log_loss.shape)
        certificate = replace(certificate, parts=certificate.parts._replace(kind=SingleDraw(1), risk=risk))
        return Run(certificate, network, history, {"steps": int(steps), "batch_size": _batch_size(cut)})

    if out is None:
        return train_and_certify(None)
    check_one_host()
    settings = {
        "data": examples.fingerprint(numbered),
        "key": jax.random.key_data(key).tolist(),
        "dimensions": int(dimensions),
        "prior": prior.fingerprint(),
        "candidates": int(candidates),
        "steps": int(steps),
        "delta": float(delta),
    }
    return resumable_run(out, settings, train_and_certify, overwrite=overwrite, backbone=base.params)


def _in_two_stages(
    train: Callable[..., tuple[Posterior, History]],
    model: Adapted,
    examples: Examples,
    key: jax.Array,
    steps: int,
    checkpoint: Path | None,
    progress: Progress,
) -> tuple[Posterior, History]:
    """Warm up in the subspace's own axes, measure a basis where that leads, and train on in the basis."""
    batch_size = _batch_size(examples)

    def stage(steps: int, **options: Any) -> tuple[Posterior, History]:
        return train(
            inequality=BERNSTEIN.name,
            sampler="examples",
            tempering_steps=0,
            optimizer=cosine_adam(steps, _RATE, b2=0.99),
            steps=steps,
            batch_size=batch_size,
            **options,
        )

    warm_up_steps = divided_up(steps, _STEPS_PER_WARM_UP_STEP)
    warm, _ = stage(
        warm_up_steps,
        key=stream(key, "warm-up"),
        checkpoint=None if checkpoint is None else checkpoint / WARM_UP,
        progress=lambda update: progress(update._replace(stage="Warming up")),
    )
    measured = sampled_examples(examples, min(warm_up_steps * batch_size, _MAX_GRADIENTS))
    bases = fisher_bases(model, warm, measured, batch_size, checkpoint, progress)
    # `fit` measures no basis for these coordinates, so it keeps those of its start.
    return stage(steps, key=key, start=in_bases(warm, bases), checkpoint=checkpoint, progress=progress)


def _batch_size(examples: Examples) -> int:
    return max(_TOKENS_IN_A_BATCH // examples.y.shape[1], _MIN_BATCH)


def _gain(base: LanguageModel, reference: Reference, smoothing: float) -> LogLossExcess:
    return LogLossExcess(LogLoss(smoothing), base.name, reference=reference, reference_sha256=base.sha256)


def _for_training(examples: Examples) -> Examples:
    """The documents, cut shorter. Each keeps at least its first token."""
    x, y = examples
    first_token = int(np.argmax(y >= 0, axis=1).max())
    length = max(int(np.quantile(lengths_of(y), _SHARE_UNCUT, method="higher")), first_token + 1)
    return Examples(x[:, :length], y[:, :length])


@dataclass(frozen=True, eq=False)
class _Scored(Reference):
    """The base, by its scores on these examples."""

    examples: Examples
    known: Scores

    def scores(self, excess: Excess, examples: Examples) -> Scores:
        length = examples.y.shape[1]
        assert all(
            np.array_equal(ours[:, :length], theirs)
            for ours, theirs in zip(self.examples, examples, strict=True)
        )
        return self.known[:, :length]


@dataclass(frozen=True, kw_only=True)
class _ScoredDraw(SingleDraw):
    """A single draw whose `params` have been given these `scores` on all the documents."""

    params: Params = field(repr=False)
    scores: Scores = field(repr=False)

    def measured(self, on: Evaluation, params: Params) -> Count:
        if not jax.tree.all(jax.tree.map(np.array_equal, params, self.params)):
            raise NonvacuousError("The network that was scored is not the one that is certified.")
        return self.counted(on.sample)

    def counted(self, sample: Sample) -> Count:
        """The losses that the scores give, under the sample's smoothing."""
        risk = sample.risk
        assert isinstance(risk, LogLossExcess)
        on_device = risk.of_log_probabilities(jax.device_put(self.scores), sample.loss_targets)
        losses = np.asarray(risk.within_range(on_device), np.float64)
        sums = Sums(
            losses=losses,
            mistakes=np.zeros_like(losses),
            capped=(losses >= risk.maximum).astype(np.float64),
            passes=np.ones(len(losses), np.int64),
            values=list(sample.inequality.values(risk.rescaled(losses).clip(0, 1))),
        )
        return sample.added_up(sums, math.prod(risk.shape))
