"""One record or one rung of an ablation: its settings for the one pipeline, and the checks beside its run."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import tasks
from learnt_settings import tuned
from studies import held_out_error
from tasks import Data, Places

import nonvacuous as nv
from nonvacuous import deterministic
from nonvacuous.bounds.relaxations import catoni_at
from nonvacuous.models.images import Distortion
from nonvacuous.progress import Progress
from nonvacuous.proof.certify import Stochastic

DELTA = 0.035
_STANDARD_ERRORS = 5


class Checks(NamedTuple):
    """How many whole draws confirm the error, on how many examples each; and the passes over the test set."""

    draws: int = 1000
    examples: int = 250
    test_passes: int = 10


class Rivals(NamedTuple):
    """The certificates made beside a data-free record: a single draw, and a holdout.

    These settings are not charged, so they are fixed before a record's first run, and never tuned.

    Attributes:
        draws: How many the single draw is the best of.
        rate, epochs: For the holdout, Adam trains the same model on a random half of the examples.
    """

    draws: int = 4
    rate: float = 0.03
    epochs: int = 30


class Setup(NamedTuple):
    """A row's model and examples; its prior, or the options for one; and any backbone to leave unsaved."""

    model: nn.Module
    prior: Any
    data: Data
    test: Data
    backbone: Any = None


@dataclass(frozen=True)
class Row:
    """All that a run depends on, apart from the seed.

    Attributes:
        label: What the tables call it.
        task: A data set's name. With "cifar10-features" and "sst2", the member names a pretrained encoder.
        model: None for adapters inside that encoder.
        candidates: The model's place in the declared family that it came from, or that family's size.
        structure: None for an isotropic prior.
        prior_steps: If not 0, the prior is learnt on half of the rows, with distortions, for so many steps.
        directions: Those of the first layer's eigenbasis; None for a posterior in the prior's own axes.
        warm_up_steps: If not 0, so many steps come first, and every dense layer gets the eigenbasis that they
            lead to.
    """

    name: str
    label: str
    task: str
    model: nn.Module | None
    candidates: int | nv.Member
    structure: Mapping[str, nv.Taper] | None = None
    prior_steps: int = 0
    directions: int | None = None
    warm_up_steps: int = 0
    steps: int = 10_000
    batch_size: int = 250
    learning_rate: float = 0.05
    trials: int = 500_000
    checks: Checks = dataclasses.field(default_factory=Checks)
    rivals: Rivals | None = None

    def notes(self, seed: int) -> dict[str, Any]:
        tapers = {name: vars(each) for name, each in (self.structure or {}).items()}
        settings = vars(self) | {"structure": None if self.structure is None else tapers}
        if self.model is not None:
            names = [
                each.name for each in dataclasses.fields(self.model) if each.name not in ("parent", "name")
            ]
            settings["model"] = {"name": type(self.model).__name__} | {
                name: getattr(self.model, name) for name in names
            }
        if isinstance(self.candidates, nv.Member):
            settings["candidates"] = [self.candidates.space.name, self.candidates.index]
        del settings["label"], settings["checks"], settings["rivals"]
        return {"data": settings.pop("task"), "seed": seed, "recipe": settings}

    def run(self, folder: Path, progress: Progress, seed: int, places: Places) -> None:
        setup = self.setup(jax.random.key(seed), places, progress)
        job = functools.partial(self.checked, setup, seed, progress)
        nv.resumable_run(folder, self.notes(seed), job, overwrite=False, backbone=setup.backbone)

    def setup(self, key: jax.Array, places: Places, progress: Progress) -> Setup:
        prior, member = {"structure": self.structure, "candidates": self.candidates}, self.candidates
        if self.model is not None and self.task != "cifar10-features":
            return Setup(self.model, prior, *tasks.images(self.task, places))
        assert isinstance(member, nv.Member)
        encoder = tasks.encoder_of(member)
        if self.model is not None:
            features = tasks.image_features(member, places, progress)
            return Setup(self.model, {**prior, "pretrained": encoder.pretraining}, *features)
        size = {name: member.settings[name] for name in ("rank", "layers")}
        model, adapted = encoder.adapted(key, candidates=member, **size)
        return Setup(model, adapted, *tasks.sentences(member, places), encoder.params)

    def certified(
        self,
        setup: Setup,
        key: jax.Array,
        progress: Progress,
        checkpoint: Path | None,
        delta: float = DELTA,
        held: Data | None = None,
    ) -> nv.Run:
        """Run the pipeline. A learnt prior's settings are tuned on `held`, or on a part of its own rows."""

        def training(steps: int) -> dict[str, Any]:
            optimizer = nv.cosine_adam(steps, self.learning_rate)
            return {"optimizer": optimizer, "steps": steps, "batch_size": self.batch_size}

        basis = nv.Eigenbasis(self.directions, "all" if self.warm_up_steps or not self.model else "first")
        fit = {**training(self.steps), "basis": None if self.directions is None else basis}
        warm_up = training(self.warm_up_steps) if self.warm_up_steps else None
        kind, certify = Stochastic(self.trials, round(delta / 7, 6)), {"delta": delta}
        pipeline = nv.recipes.Pipeline(
            setup.model, kind, setup.prior, warm_up=warm_up, fit=fit, certify=certify
        )
        if self.prior_steps:
            assert isinstance(self.candidates, int)
            # Tuning is free only on the prior's rows, so every seed keeps the split that it was done on.
            learn = {"steps": self.prior_steps, "augment": Distortion(), "key": jax.random.key(0)}
            chosen = tuned(setup.model, setup.data, learn, math.log(self.candidates / delta), progress, held)
            grid = nv.VarianceGrid(top=chosen["log_variance"] + 1, step=1, size=1)
            catoni = {"inequality": catoni_at(chosen["beta"]), "delta": delta}
            pipeline = replace(pipeline, learn=learn | {"grid": grid}, fit=fit | catoni, certify=catoni)
        return pipeline.run(setup.data, key, checkpoint, progress)[0]

    def checked(self, setup: Setup, seed: int, progress: Progress, checkpoint: Path) -> nv.Run:
        run = self.certified(setup, key := jax.random.key(seed), progress, checkpoint)
        confirmation = confirmed(setup, run, key, self.checks)
        # The test set is read only now, when nothing is left to choose.
        tested = held_out_error(setup.model, run, setup.test, key, self.checks.test_passes)
        notes = {"whole_draws": confirmation, "snn_test_error": tested, "test_examples": len(setup.test.y)}
        return replace(run, notes=self.notes(seed) | notes)

    def rival_notes(self, name: str, seed: int) -> dict[str, Any]:
        assert self.rivals is not None
        notes = self.notes(seed)
        return notes | {"recipe": notes["recipe"] | {"name": f"{self.name}, {name}", **self.rivals._asdict()}}

    def run_rival(self, folder: Path, progress: Progress, seed: int, places: Places) -> None:
        """Make the single draw or the holdout, by the folder's name, of the record in its parent."""
        key, notes, rivals = jax.random.key(seed), self.rival_notes(folder.name, seed), self.rivals
        setup = self.setup(key, places, progress)
        record = nv.load(folder.parent, backbone=setup.backbone)

        def job(_: Path) -> nv.Run:
            assert rivals is not None
            if folder.name == "holdout":
                run = holdout(setup.model, record.prior, setup.data, key, rivals, self.batch_size)
            else:
                pair = (record.prior, record.posterior)
                run = deterministic.single_draw(setup.model, *pair, setup.data, key=key, draws=rivals.draws)
            return replace(run, notes=notes)

        nv.resumable_run(folder, notes, job, overwrite=False, backbone=setup.backbone)


def holdout(model: nn.Module, prior: Any, data: Data, key: jax.Array, how: Rivals, batch_size: int) -> nv.Run:
    """Train the model in the ordinary way on a random half of the examples, and certify it on the other."""
    first, second = map(data.take, np.array_split(np.random.default_rng(0).permutation(len(data.y)), 2))
    optimizer = nv.cosine_adam(how.epochs * -(-len(first.y) // batch_size), how.rate)
    training: dict[str, Any] = {"optimizer": optimizer, "epochs": how.epochs, "batch_size": batch_size}
    weights = nv.train(model, prior, first, key=key, **training)[0]
    trained = nv.Prior.declared(
        weights,
        frozen="backbone" if prior.frozen else (),
        candidates=prior.member or prior.candidates,
        pretrained=prior.pretrained,
    )
    return deterministic.holdout(model, trained, second, delta=DELTA)


def confirmed(setup: Setup, run: nv.Run, key: jax.Array, checks: Checks) -> dict[str, float]:
    """The error by another route: Flax itself runs whole draws of the weights, each on a random batch.

    Raises:
        NonvacuousError: If it is not the certificate's error.
    """
    unseen = setup.data.take(run.prior.bound_rows(setup.data))
    return by_whole_draws(setup.model, run.posterior, unseen, run.certificate, key, checks)


def by_whole_draws(
    model: nn.Module,
    posterior: nv.Posterior,
    data: Data,
    stated: nv.Certificate,
    key: jax.Array,
    checks: Checks,
) -> dict[str, float]:
    apply, rng, rates = jax.jit(model.apply), np.random.default_rng(0), []
    for draw in jax.random.split(key, checks.draws):
        x, y = data.take(rng.integers(len(data.y), size=checks.examples))
        with jax.default_matmul_precision("highest"):
            rates.append(np.mean(classes_of(apply(posterior.sample(draw), x)) != y))
    error, spread = float(np.mean(rates)), float(np.std(rates, ddof=1)) / math.sqrt(checks.draws)
    theirs = stated.empirical_error
    if abs(error - theirs) > _STANDARD_ERRORS * math.hypot(spread, math.sqrt(theirs / stated.trials)):
        raise nv.NonvacuousError(f"Whole draws give {error:.5f} ± {spread:.5f}, but the trials {theirs:.5f}.")
    return {"error": error, "standard_error": spread, "draws": checks.draws}


def classes_of(logits: Any) -> Any:
    return np.asarray(logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1))


class TrainedRow(Row):
    """T-600's own SGD solution, certified by its disagreement with a surrogate of these settings."""

    def checked(self, setup: Setup, seed: int, progress: Progress, checkpoint: Path) -> nv.Run:
        key, network, flat = jax.random.key(seed), nv.MLP(), nv.binary_mnist()[0]
        # This is the first stage of `nonvacuous reproduce T-600`.
        start = nv.Prior.at_init(network, key, input_shape=(784,))
        weights, history = nv.train(network, start, flat, key=key, checkpoint=checkpoint, progress=progress)
        surrogate = self.certified(setup, key, progress, None, 0.01, tasks.left_out_by_the_paper())
        surrogate = replace(surrogate, notes={"whole_draws": confirmed(setup, surrogate, key, self.checks)})
        inputs = setup.test.x
        run = deterministic.disagreement(network, weights, surrogate, inputs, key=key, delta=DELTA)
        answers = Data(inputs, classes_of(network.apply(weights, inputs)))
        drawn = by_whole_draws(setup.model, surrogate.posterior, answers, run.certificate, key, self.checks)
        # The test labels are read only now, for comparison.
        labelled = deterministic.holdout(network, nv.Prior.declared(weights), setup.test, delta=DELTA)
        notes = {
            "whole_draws": drawn,
            "test_error": labelled.certificate.empirical_error,
            "test_examples": len(inputs),
            "holdout_bound": labelled.certificate.bound,
        }
        return replace(run, history=history, notes=self.notes(seed) | notes)
