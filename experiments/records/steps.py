"""From a record's settings to its run: the prior, the posterior, the certificate, and its checks."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import nonvacuous as nv
from experiments import holdouts, shared
from experiments.records import tasks
from experiments.records.settings import DELTA, Checks, Record, Rivals
from experiments.records.tasks import Data, Folders
from experiments.records.tuning import learnt_holdout, learnt_prior, tuned
from nonvacuous import deterministic
from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.progress import Progress

_SURROGATE_DELTA = 0.01
# Whole draws and the trials may disagree by so many standard errors.
_MAX_STANDARD_ERRORS = 5


class Setup(NamedTuple):
    """A record's model, its data-free prior and its examples; and any backbone to leave unsaved."""

    model: nn.Module
    prior: nv.Prior
    data: Data
    test: Data
    backbone: Any = None


def set_up(record: Record, key: jax.Array, folders: Folders, progress: Progress) -> Setup:
    member = record.candidates
    if record.model is None:
        assert isinstance(member, nv.Member)
        encoder = tasks.encoder_of(member)
        rank = member.settings["rank"]
        model, prior = encoder.adapted(key, candidates=member, rank=rank, layers=member.settings["layers"])
        return Setup(model, prior, *tasks.sentences(member, folders), backbone=encoder.params)
    if record.task == "cifar10-features":
        assert isinstance(member, nv.Member)
        data, test = tasks.image_features(member, folders, progress)
        pretraining = tasks.encoder_of(member).pretraining
    else:
        data, test = tasks.images(record.task, folders)
        pretraining = None
    prior = nv.Prior.at_init(
        record.model,
        key,
        input_shape=data.x.shape[1:],
        structure=record.structure,
        candidates=member,
        pretrained=pretraining,
    )
    return Setup(record.model, prior, data, test)


def certified(
    record: Record,
    setup: Setup,
    key: jax.Array,
    progress: Progress,
    checkpoint: Path | None = None,
    delta: float = DELTA,
    validation: Data | None = None,
) -> nv.Run:
    """Learn the prior if the record has a learnt one, train the posterior, and certify it.

    A learnt prior is tuned on `validation`, which lies outside the data, or else on a part of its own rows.
    """
    model, prior, data, _, _ = setup
    inequality: str | nv.Inequality = "kl"
    if record.prior_steps:
        nats = math.log(prior.candidates / delta)
        chosen = tuned(model, data, record.prior_steps, nats, progress, validation)
        prior = learnt_prior(
            model, data, prior, record.prior_steps, chosen.log_variance, progress, checkpoint
        )
        inequality = catoni_at(chosen.beta)

    start = None
    if record.warm_up_steps:
        warm, _ = nv.fit(
            model,
            prior,
            data,
            key=key,
            steps=record.warm_up_steps,
            batch_size=record.batch_size,
            optimizer=nv.cosine_adam(record.warm_up_steps, record.learning_rate),
            sampler="local",
        )
        start = warm.mean

    basis = None
    if record.directions is not None:
        in_every_layer = record.warm_up_steps or record.model is None
        basis = nv.Eigenbasis(record.directions, "all" if in_every_layer else "first")
    posterior, history = nv.fit(
        model,
        prior,
        data,
        key=key,
        start=start,
        basis=basis,
        sampler="local",
        steps=record.steps,
        batch_size=record.batch_size,
        optimizer=nv.cosine_adam(record.steps, record.learning_rate),
        inequality=inequality,
        delta=delta,
        checkpoint=checkpoint,
        progress=progress,
    )
    certificate = nv.certify(
        model,
        prior,
        posterior,
        data,
        key=key,
        trials=record.trials,
        inequality=inequality,
        delta=delta,
        delta_monte_carlo=round(delta / 7, 6),
        progress=progress,
    )
    unseen = data.take(prior.bound_rows(data))
    whole_draws = confirmed(model, posterior, unseen, certificate, key, record.checks)
    return nv.Run(certificate, posterior, history, {"whole_draws": whole_draws})


def stochastic_record(
    record: Record, setup: Setup, key: jax.Array, progress: Progress, checkpoint: Path
) -> nv.Run:
    run = certified(record, setup, key, progress, checkpoint)
    # The test set is read only now, when nothing is left to choose.
    test_error = shared.held_out_error(setup.model, run, setup.test, key, record.checks.test_passes)
    return replace(run, notes={**run.notes, "snn_test_error": test_error, "test_examples": len(setup.test.y)})


def trained_record(
    record: Record, setup: Setup, key: jax.Array, progress: Progress, checkpoint: Path
) -> nv.Run:
    """Certify T-600's own SGD solution by its disagreement with a surrogate, on the test set's inputs."""
    # This is the first stage of `nonvacuous reproduce T-600 --recipe paper`.
    network = nv.MLP()
    flat, _ = nv.binary_mnist()
    start = nv.Prior.at_init(network, key, input_shape=(784,))
    weights, history = nv.train(network, start, flat, key=key, checkpoint=checkpoint, progress=progress)

    validation = tasks.left_out_by_the_paper()
    surrogate = certified(record, setup, key, progress, delta=_SURROGATE_DELTA, validation=validation)
    inputs = setup.test.x
    run = deterministic.disagreement(network, weights, surrogate, inputs, key=key, delta=DELTA)
    answers = Data(inputs, _classes(network.apply(weights, inputs)))
    whole_draws = confirmed(setup.model, surrogate.posterior, answers, run.certificate, key, record.checks)

    # The test labels are read only now, for comparison.
    labelled = deterministic.holdout(network, nv.Prior.declared(weights), setup.test, delta=DELTA)
    notes = {
        "whole_draws": whole_draws,
        "test_error": labelled.certificate.empirical_error,
        "test_examples": len(inputs),
        "holdout_bound": labelled.certificate.bound,
    }
    return replace(run, history=history, notes=notes)


def holdout(
    model: nn.Module, prior: nv.Prior, data: Data, key: jax.Array, rivals: Rivals, batch_size: int
) -> nv.Run:
    """Train the model in the ordinary way on a share of the examples, and certify it on the rest."""

    def train(rows: holdouts.Rows) -> nv.Prior:
        optimizer = nv.cosine_adam(rivals.epochs * math.ceil(len(rows) / batch_size), rivals.rate)
        weights, _ = nv.train(
            model,
            prior,
            data.take(rows),
            key=key,
            optimizer=optimizer,
            epochs=rivals.epochs,
            batch_size=batch_size,
        )
        return nv.Prior.declared(
            weights,
            frozen="backbone" if prior.frozen else (),
            candidates=prior.member or prior.candidates,
            pretrained=prior.pretrained,
        )

    return holdouts.fair_holdout(model, data, train)


def confirmed(
    model: nn.Module,
    posterior: nv.Posterior,
    data: Data,
    certificate: nv.Certificate,
    key: jax.Array,
    checks: Checks,
) -> dict[str, float]:
    """The error by another route: Flax itself runs whole draws of the weights, each on a random batch.

    Raises:
        NonvacuousError: If it is not the certificate's error.
    """
    apply = jax.jit(model.apply)
    rng = np.random.default_rng(0)
    rates = []
    for draw in jax.random.split(key, checks.draws):
        x, y = data.take(rng.integers(len(data.y), size=checks.examples))
        with jax.default_matmul_precision("highest"):
            logits = apply(posterior.sample(draw), x)
        rates.append(np.mean(_classes(logits) != y))
    error = float(np.mean(rates))
    standard_error = float(np.std(rates, ddof=1)) / math.sqrt(checks.draws)
    stated = certificate.empirical_error
    combined = math.hypot(standard_error, math.sqrt(stated / certificate.trials))
    if abs(error - stated) > _MAX_STANDARD_ERRORS * combined:
        raise nv.NonvacuousError(
            f"Whole draws give {error:.5f} ± {standard_error:.5f}, but the trials {stated:.5f}."
        )
    return {"error": error, "standard_error": standard_error, "draws": checks.draws}


def _classes(logits: Any) -> np.ndarray:
    return np.asarray(logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1))


def save_record(record: Record, seed: int, folders: Folders, folder: Path, progress: Progress) -> None:
    key = jax.random.key(seed)
    setup = set_up(record, key, folders, progress)
    steps = trained_record if record.is_surrogate else stochastic_record
    make = functools.partial(steps, record, setup, key, progress)
    nv.resumable_run(folder, record.settings(seed), make, backbone=setup.backbone)


def save_rival(
    record: Record, rival: str, seed: int, folders: Folders, folder: Path, progress: Progress
) -> None:
    """Make the single draw or the holdout of the record that is saved in the folder's parent."""
    key = jax.random.key(seed)
    model, prior, data, _, backbone = set_up(record, key, folders, progress)

    def make(checkpoint: Path) -> nv.Run:
        if record.rivals is None:
            return learnt_holdout(model, data, prior, record.prior_steps, progress)
        if rival == "holdout":
            return holdout(model, prior, data, key, record.rivals, record.batch_size)
        run = nv.load(folder.parent, backbone=backbone)
        return deterministic.single_draw(
            model, run.prior, run.posterior, data, key=key, draws=record.rivals.draws
        )

    nv.resumable_run(folder, record.rival_settings(rival, seed), make, backbone=backbone)


def jobs(records: Iterable[Record], out: Path, seed: int, folders: Folders) -> list[shared.LongJob]:
    """Each record's run, and then its rivals' in folders inside its own."""
    found = []
    for record in records:
        title = f"{record.name}, seed {seed}"
        folder = out / record.name
        make = functools.partial(save_record, record, seed, folders)
        found.append(shared.LongJob(title, folder, record.settings(seed), make))
        for rival in record.rival_names:
            settings = record.rival_settings(rival, seed)
            make = functools.partial(save_rival, record, rival, seed, folders)
            found.append(shared.LongJob(f"{title}, {rival}", folder / rival, settings, make))
    return found
