"""The settings of each record, and of the ablation on the paper's task."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn

import nonvacuous as nv
from experiments.records.spaces import IMAGE_ENCODERS, TEXT_ENCODERS, TUNED_ON_MNIST, member_of

DELTA = 0.035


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
        rate: The learning rate of Adam, which trains the holdout's network.
        epochs: The length of that training.
    """

    draws: int = 4
    rate: float = 0.03
    epochs: int = 30


@dataclass(frozen=True)
class Record:
    """All that a record's run depends on, apart from the seed. A row of an ablation is described alike.

    Attributes:
        name: That of its folder.
        label: What the tables call it.
        task: A data set's name. With "cifar10-features" and "sst2", `candidates` names a pretrained encoder.
        model: None for adapters inside that encoder.
        candidates: The model's place in the search space that it came from, or that space's size.
        structure: The prior's tapers; None for an isotropic prior.
        prior_steps: If not 0, the prior is learnt on half of the rows, with distortions, for so many steps.
        directions: Those of the first layer's eigenbasis; None for a posterior in the prior's own axes.
        warm_up_steps: If not 0, so many steps come first, and every dense layer gets the eigenbasis that they
            lead to.
        is_surrogate: The record is of T-600's SGD solution, and these settings make its surrogate.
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
    is_surrogate: bool = False

    def settings(self, seed: int) -> dict[str, Any]:
        """What identifies the run in its folder."""
        candidates: Any = self.candidates
        if isinstance(candidates, nv.Member):
            candidates = [candidates.space.name, candidates.index]
        structure = None
        if self.structure is not None:
            structure = {layer: vars(taper) for layer, taper in self.structure.items()}
        recipe = {
            "name": self.name,
            "model": None if self.model is None else _described(self.model),
            "candidates": candidates,
            "structure": structure,
            "prior_steps": self.prior_steps,
            "directions": self.directions,
            "warm_up_steps": self.warm_up_steps,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "trials": self.trials,
        }
        return {"data": self.task, "seed": seed, "recipe": recipe}

    @property
    def rival_names(self) -> tuple[str, ...]:
        """The certificates that are made beside it, in folders inside its own."""
        if self.rivals is not None:
            return ("single-draw", "holdout")
        return ("holdout",) if self.prior_steps and not self.is_surrogate else ()

    def rival_settings(self, rival: str, seed: int) -> dict[str, Any]:
        """What identifies the run of one of `rival_names`."""
        settings = self.settings(seed)
        recipe = settings["recipe"]
        recipe.update(self.rivals._asdict() if self.rivals else {}, name=f"{self.name}, {rival}")
        if rival == "holdout":
            recipe["split"] = "fair"
        return settings


def _described(model: nn.Module) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(model) if field.name not in ("parent", "name")]
    return {"name": type(model).__name__} | {name: getattr(model, name) for name in names}


DINOV2 = IMAGE_ENCODERS.member(backbone="facebook/dinov2-small", size=168, pieces=1)
E5 = TEXT_ENCODERS.member(backbone="intfloat/e5-small-v2", length=48, rank=1, layers=1, gain=0.01)


def _filter_bank(name: str, label: str, task: str, bank: nv.FilterBank, steps: int, trials: int) -> Record:
    return Record(
        name,
        f"{label}; data-free",
        task,
        bank,
        member_of(bank),
        structure={},
        directions=200,
        steps=steps,
        learning_rate=0.07,
        trials=trials,
        rivals=Rivals(),
    )


# The records with a learnt prior were tuned on the prior's rows alone, which is free.
_LEARNT_MLP = Record(
    "mnist-learnt-mlp",
    "MLP 784-600-300-10; learnt on half, with distortions",
    "mnist",
    nv.MLP((600, 300), 10),
    candidates=1,
    prior_steps=24_000,
    steps=100,
    batch_size=100,
    learning_rate=0.0005,
    trials=2_400_000,
)

RECORDS = (
    # At MNIST's low error, the Monte Carlo slack is a fair part of the bound. Hence the many trials.
    _filter_bank(
        "binary-mnist",
        "Fixed filter bank, the highest of 8 linear pieces for each class",
        "binary-mnist",
        nv.FilterBank(pieces=8, upright=True),
        steps=40_000,
        trials=20_000_000,
    ),
    _filter_bank(
        "mnist",
        "Fixed filter bank, one dense layer",
        "mnist",
        nv.FilterBank(10, upright=True),
        steps=40_000,
        trials=20_000_000,
    ),
    _filter_bank(
        "fashion",
        "Fixed filter bank, one dense layer",
        "fashion-mnist",
        nv.FilterBank(10, edges=0.6, ridges=1.0, gamma=0.5),
        steps=24_000,
        trials=3_500_000,
    ),
    replace(
        _filter_bank(
            "cifar10",
            "Fixed filter bank for colour, one dense layer",
            "cifar10",
            nv.FilterBank(10, edges=0.7, ridges=0.8, stride=6, colour=True, mirror=True),
            steps=16_000,
            trials=1_600_000,
        ),
        directions=400,
        checks=Checks(examples=100),
    ),
    Record(
        "cifar10-pretrained",
        "Frozen DINOv2-small at 168 pixels, one dense layer",
        "cifar10-features",
        nv.MLP((), 10),
        candidates=DINOV2,
        structure={},
        directions=385,
        steps=16_000,
        learning_rate=0.07,
        trials=1_600_000,
        rivals=Rivals(draws=10, rate=0.1),
    ),
    Record(
        "sst2",
        "Frozen E5-small-v2, adapters of rank 1 in its last layer, one dense layer",
        "sst2",
        model=None,
        candidates=E5,
        directions=385,
        steps=700,
        batch_size=64,
        learning_rate=0.1,
        trials=48_000,
        checks=Checks(draws=200, examples=10, test_passes=1),
        rivals=Rivals(draws=1, epochs=4),
    ),
    _LEARNT_MLP,
    replace(
        _LEARNT_MLP,
        name="mnist-learnt-cnn",
        label="CNN with 32 and 64 filters and 128 hidden units; learnt on half, with distortions",
        model=nv.CNN((32, 64), (128,), 10, size=5, stride=2, pool=1),
        prior_steps=14_000,
        trials=240_000,
        checks=Checks(test_passes=2),
    ),
    # The rows that mnist-learnt-mlp was tuned on are among this bound's, so here its design is charged.
    replace(
        _LEARNT_MLP,
        name="trained-t600",
        label="T-600's SGD solution, unchanged; the surrogate is an MLP 784-600-300-1, learnt on half",
        task="binary-mnist",
        model=nv.MLP((600, 300)),
        candidates=TUNED_ON_MNIST,
        is_surrogate=True,
    ),
)


def _ablation() -> tuple[Record, ...]:
    """Each row changes one thing in the row before it."""
    cnn = Record(
        "cnn",
        "A small CNN, with Adam on the smoothed error",
        "binary-mnist",
        nv.CNN(),
        candidates=TUNED_ON_MNIST,
        batch_size=100,
    )
    basis = replace(cnn, name="cnn-basis", label="+ the eigenbasis", directions=100, warm_up_steps=2000)
    spectrum = replace(
        basis,
        name="cnn-spectrum",
        label="+ spectra, and a variance for each layer",
        structure={"Conv_0": nv.Taper(2.5), "Dense_0": nv.Taper(3, image=(4, 4, 12))},
    )
    units = replace(
        spectrum,
        name="cnn-units",
        label="+ the unit profile",
        structure={"Conv_0": nv.Taper(2.5), "Dense_0": nv.Taper(3, units=11, image=(4, 4, 12))},
    )
    bank = Record(
        "bank",
        "The filter bank, and one linear function",
        "binary-mnist",
        nv.FilterBank(),
        candidates=TUNED_ON_MNIST,
        structure={},
        directions=200,
    )
    pieces = replace(
        bank, name="bank-pieces", label="+ 8 pieces for each class", model=nv.FilterBank(pieces=8)
    )
    upright = replace(
        pieces,
        name="bank-upright",
        label="+ setting each digit upright",
        model=nv.FilterBank(pieces=8, upright=True),
    )
    return cnn, basis, spectrum, units, bank, pieces, upright


ABLATION = _ablation()
