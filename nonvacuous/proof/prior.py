"""The prior: a distribution over the weights that never saw the bound's examples.

A prior records where its mean came from, and is sealed with its own hash, so trained weights cannot take the
mean's place by accident. It leaves some choices open, above all its variance. `selection_cost` pays for them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.devices import DeviceList
from nonvacuous.core.errors import InputError, check_count
from nonvacuous.core.files import Folder
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.trees import Frozen, NotWeights, Params
from nonvacuous.families.family import ONE_FAMILY, Family, Leaves
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.search_space import MAX_CANDIDATES, Candidates, Member, SearchSpace
from nonvacuous.families.structured import Structure, family_for
from nonvacuous.families.taper import Layer
from nonvacuous.inputs.examples import Data, Examples, Rows
from nonvacuous.inputs.groups import Groups
from nonvacuous.inputs.parameters import Origin, checked_variables, example_from, initialised
from nonvacuous.inputs.pretraining import Pretraining
from nonvacuous.progress import Progress, silent
from nonvacuous.proof.split import Split
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.wording.summary import prior_in_brief

if TYPE_CHECKING:
    import optax

    from nonvacuous.training.learning import Augment

GridIndex = int | list[int]
"""The position of a variance on the grid; for a structured prior, one for each layer."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prior(NotWeights):
    """The Gaussians N(mean, λI), for each λ on a grid. Make one with `at_init`, `declared` or `learn`.

    A structured prior has a λ for each layer, and within a layer a covariance that its `Taper` gives.

    Attributes:
        mean: The centre, in float32, shaped like the model's parameters.
        key: The key that the initialiser was given, if there was one.
        seal: The prior's fingerprint when it was made. A prior changed since then is refused.
        split: For a learnt prior, the rows that it learnt from. They stay out of the bound.
        grid: The variances.
        origin: Where the mean came from, before any learning: a Linen "module", another initialising
            "function", or weights that the user "declared". The margin bound's is "zero", and the network
            that `disagreement` certifies is "trained".
        candidates: K, if you compare K priors or models on the data, from a list that you fixed beforehand.
            The certificate is charged ln K, so you may report the best of them.
        frozen: The positions, in `jax.tree.leaves(mean)`, of the leaves that get no noise and no training.
        member: Its place in a declared `SearchSpace`, if `candidates` was counted from one.
        pretrained: The checkpoint that its frozen weights or its features come from, if any.
        family: The form of the distribution. `layers`, `scales` and `dropout` are read from it.
        layers: Those of a structured prior; None for an isotropic one.
        scales: For an implicit prior, a factor on each weight's standard deviation, by its leaf's position.
        dropout: The probability that each of a kernel's weights is set to 0.
    """

    mean: Params = field(repr=False)
    key: jax.Array | None = field(repr=False)
    seal: jax.Array = field(repr=False)
    split: Split | None
    grid: VarianceGrid = field(metadata={"static": True})
    origin: Origin = field(metadata={"static": True})
    candidates: int = field(metadata={"static": True})
    frozen: tuple[int, ...] = field(metadata={"static": True})
    family: Family
    member: Member | None = field(default=None, repr=False, metadata={"static": True})
    pretrained: Pretraining | None = field(default=None, repr=False, metadata={"static": True})

    # Making one

    @staticmethod
    def at_init(
        model: Any,
        key: jax.Array,
        *,
        input_shape: Any = None,
        input_dtype: Any = jnp.float32,
        frozen: Frozen = (),
        structure: Structure | None = None,
        grid: VarianceGrid | None = None,
        candidates: Candidates = 1,
        pretrained: Pretraining | None = None,
    ) -> Prior:
        """Centre a prior on a random initialisation, which sees no data.

        Args:
            model: A Linen module, or a function `init(key)` that returns parameters, or a fresh NNX or
                Equinox module.
            key: Reaches the initialiser unchanged, so `model.init(key, x)` gives `prior.mean`.
            input_shape: The shape of one example, without a batch axis. Only a Linen module needs it.
                For a pytree of features, a pytree of shapes.
            input_dtype: The type of the features, where the module needs whole numbers; or a pytree of
                types.
            frozen: The leaves that stay as they are, such as a pretrained backbone: names that occur in
                their paths, or a function of a path. State that is no parameter, such as BatchNorm's
                statistics, is always frozen.
            structure: A `Taper` for any of the layers, by name. With it, even if it is empty, each layer
                has a variance of its own.
            grid: The variances that training may choose among. By default from e⁻¹⁶ to about e⁴, or with
                a structure from e⁻¹⁰ to about e¹⁰.
            candidates: K, if you compare K priors or models on the data, from a list that you fixed
                beforehand. The certificate is charged ln K. Or a member of a `SearchSpace`, which gives K.
            pretrained: An encoder's `pretraining`, if the features or the weights come from it. The
                certificate then names the checkpoint, and assumes that it never saw the examples.

        Returns:
            The prior.

        >>> import jax, nonvacuous as nv
        >>> nv.Prior.at_init(nv.MLP(hidden=(8,)), jax.random.key(0), input_shape=(4,)).origin
        'module'
        """
        example = example_from(input_shape, input_dtype)
        mean, frozen_positions, origin, typed_key = initialised(model, key, example, frozen)
        family = family_for(mean, frozen_positions, structure)
        return Prior.sealed(mean, typed_key, grid, origin, candidates, frozen_positions, family, pretrained)

    @staticmethod
    def declared(
        weights: Params,
        *,
        frozen: Frozen = (),
        structure: Structure | None = None,
        grid: VarianceGrid | None = None,
        candidates: Candidates = 1,
        pretrained: Pretraining | None = None,
    ) -> Prior:
        """Centre a prior on weights that you declare independent of the examples.

        The library cannot check this, so the certificate prints it as an assumption.

        Args:
            weights: A pytree of arrays, an NNX or Equinox module, or a `TrainState` with its other
                collections.
            frozen: The leaves that get no noise and no training: names that occur in their paths, or a
                function of a path.
            structure: A `Taper` for any of the layers, by name. With it, each layer has its own variance.
            grid: The variances that training may choose among.
            candidates: K, if you compare K priors or models on the data, from a list that you fixed
                beforehand. The certificate is charged ln K. Or a member of a `SearchSpace`, which gives K.
            pretrained: An encoder's `pretraining`, if the features or the weights come from it.

        Returns:
            The prior.

        >>> import numpy as np, nonvacuous as nv
        >>> weights = {"backbone": np.eye(4), "head": np.zeros((4, 1))}
        >>> nv.Prior.declared(weights, frozen="backbone").origin
        'declared'
        """
        mean, frozen_positions = checked_variables(weights, frozen)
        family = family_for(mean, frozen_positions, structure)
        return Prior.sealed(mean, None, grid, "declared", candidates, frozen_positions, family, pretrained)

    @staticmethod
    def learn(
        model: Any,
        data: Data,
        *,
        key: jax.Array,
        risk: Risk = ERROR,
        groups: Any = None,
        share: float = 0.5,
        start: Prior | None = None,
        grid: VarianceGrid | None = None,
        independent: bool = False,
        decay: float | None = None,
        optimizer: optax.GradientTransformation | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 128,
        augment: Augment | None = None,
        checkpoint: Folder | None = None,
        devices: DeviceList = None,
        progress: Progress = silent,
    ) -> Prior:
        """Centre a prior on a network trained on a random share of the rows.

        Give `fit` and `certify` all the same data. The posterior then trains on every row, and the bound
        is computed on those that the prior never saw.

        Args:
            model: A Linen, NNX or Equinox module, or a function `apply(params, x)` that returns logits.
            data: All the features and labels.
            key: Gives the split, and all other randomness.
            risk: What the network is trained for. For a regression, the target's centre and scale are learnt
                from the prior's rows too, and become a part of the last dense layer.
            groups: Each row's group. Whole groups are then split, and `fit` and `certify` need the same ones.
            share: The part of the rows, or of the groups, that the prior learns from.
            start: The prior to start from, whose frozen leaves, structure and candidates are kept. For a
                Linen module, the default is `Prior.at_init(model, key, …)`.
            grid: The variances. By default those chosen for `start`, if any were; else from e⁻¹⁵ to about
                e⁻¹, more coarsely for a bound on few rows.
            independent: Your word that the examples are independent, which `certify` needs too. Without it,
                rows that are seen to be dependent are refused before training.
            decay: The weight decay toward the start, as the precision of a Gaussian around it. By default 1,
                or with under 5,000 prior's rows, whichever of 0.1, 1 and 10 does best on a fifth of them.
            optimizer: Any optax optimiser or wrapper. By default `cosine_adam`, from the rate 0.003.
            epochs: How long to train. By default 30 epochs, but from 1,500 to 30,000 steps.
            steps: How long to train, in place of `epochs`.
            batch_size: Examples in a step.
            augment: A function (key, a batch of features) → distorted features, for this training alone.
            checkpoint: A folder to keep the state in. The same call then resumes.
            devices: Those to share each batch among. By default, all of `jax.devices()`.
            progress: Called for each epoch, when it has ended.

        Returns:
            The data-dependent prior.

        >>> import jax, numpy as np, nonvacuous as nv
        >>> x = np.random.default_rng(0).normal(size=(1000, 4))
        >>> data = x, x[:, 0] > 0
        >>> nv.Prior.learn(nv.MLP(hidden=(8,)), data, key=jax.random.key(0), steps=300, decay=1).split.size
        500
        """
        from nonvacuous.training.learning import Learner, Training
        from nonvacuous.training.tuning import choose_decay

        learner = Learner(
            model,
            data,
            key=key,
            risk=risk,
            groups=groups,
            share=share,
            start=start,
            grid=grid,
            independent=independent,
            training=Training(optimizer, epochs, steps, batch_size, augment, devices),
        )
        if decay is None:
            decay = choose_decay(learner, progress)
        return learner.prior(decay, progress, checkpoint)

    @staticmethod
    def sealed(
        mean: Params,
        key: jax.Array | None,
        grid: VarianceGrid | None,
        origin: Origin,
        candidates: Candidates,
        frozen: Collection[int] = (),
        family: Family | None = None,
        pretrained: Pretraining | None = None,
    ) -> Prior:
        """Make a prior, and seal it with its hash. The caller vouches for its `origin`."""
        if isinstance(candidates, SearchSpace):
            raise InputError(
                "candidates must be one member of the search space. Get it from space.member(…)."
            )
        member = candidates if isinstance(candidates, Member) else None
        count = candidates.space.candidates if isinstance(candidates, Member) else candidates
        check_count("candidates", count, maximum=MAX_CANDIDATES)
        if not isinstance(pretrained, Pretraining | None):
            raise InputError(
                "pretrained must be an encoder's `pretraining`, or a nonvacuous.pretrained.Pretraining, "
                f"not a {type(pretrained).__name__}."
            )
        family = family or Family()
        unsealed = Prior(
            mean=mean,
            key=key,
            seal=jnp.zeros(0, jnp.uint8),
            split=None,
            grid=family.default_grid if grid is None else grid,
            origin=origin,
            candidates=int(count),
            frozen=tuple(sorted(frozen)),
            family=family,
            member=member,
            pretrained=pretrained,
        )
        return unsealed.resealed()

    # The seal

    def resealed(self, **changes: Any) -> Self:
        """Change some fields, and seal the result. The caller vouches that they saw no row of the bound."""
        prior = replace(self, **changes)
        if not isinstance(prior.grid, VarianceGrid):
            raise InputError(f"grid must be a VarianceGrid, not {prior.grid!r}.")
        if type(self.family) not in (Family, type(prior.family)):
            raise InputError(ONE_FAMILY)
        prior.family.check(jax.tree.leaves(prior.mean), prior.free)
        seal = np.frombuffer(bytes.fromhex(prior._hash()), np.uint8)
        return replace(prior, seal=jax.device_put(seal))

    def fingerprint(self) -> str:
        """The hash of its arrays and its split. A prior changed since it was made is refused."""
        current = self._hash()
        if current != np.asarray(self.seal).tobytes().hex():
            raise InputError(
                "The prior was changed after it was made. A prior must not see the data; "
                "pass trained weights as start=."
            )
        return current

    def _hash(self) -> str:
        arrays = jax.tree.leaves(self.mean)
        if self.frozen:
            arrays.append(np.array(self.frozen, np.int64))
        if self.split is not None:
            sizes = np.array([self.split.total, self.split.size], np.int64)
            arrays += [self.split.seed, self.split.data, sizes]
            if self.split.unit == "group":
                arrays.append(np.frombuffer(b"group", np.uint8))
        return fingerprint([*arrays, *self.family.hashed()])

    # What a bound needs of it

    def bound_rows(self, examples: tuple[Any, Any], groups: Groups = None) -> Rows:
        """The rows that the prior never saw. With groups, it saw none of their groups either."""
        examples = Examples(*examples)
        if self.split is None:
            return np.arange(len(examples.y))
        _, rows = self.split.rows(examples, groups)
        return rows

    def selection_cost(self, index: int | Sequence[int]) -> float:
        """C, the nats that the union bound charges for this prior, rounded up.

        `index` is the position of λ on the grid. A structured prior has one for each layer.
        """
        of_variances = math.fsum(self.grid.cost(each) for each in np.ravel(index).tolist())
        return (of_variances + self.fixed_cost) * (1 + 1e-14)

    @property
    def fixed_cost(self) -> float:
        """The nats charged for all but the variances: the candidates, and any tapers or dropout rate."""
        return math.fsum([math.log(self.candidates), *self.family.costs])

    def relaxed_cost(self, log_variance: jax.Array) -> jax.Array:
        """`selection_cost` between the grid's points, for training."""
        return jnp.sum(self.grid.relaxed_cost(log_variance)) + self.fixed_cost

    @property
    def free(self) -> list[int]:
        """The positions of the leaves that are not frozen."""
        every = range(len(jax.tree.leaves(self.mean)))
        return sorted(set(every) - set(self.frozen))

    def layer_of(self, position: int) -> Layer:
        """The layer that holds a leaf. An isotropic prior is one layer, without a taper."""
        return self.family.layer_of(position, self.free)

    @property
    def layers(self) -> tuple[Layer, ...] | None:
        return getattr(self.family, "layers", None)

    @property
    def scales(self) -> Leaves | None:
        return getattr(self.family, "scales", None)

    @property
    def dropout(self) -> float:
        return getattr(self.family, "dropout", 0.0)

    def weights_to_pass(self) -> str:
        return "prior.mean"

    def __repr__(self) -> str:
        return f"<Prior: {prior_in_brief(self)}>"


def check_prior(prior: object, name: str = "prior") -> None:
    """Refuse anything but a `Prior` that is unchanged since it was sealed."""
    if not isinstance(prior, Prior):
        raise InputError(
            f"{name} must come from Prior.at_init, Prior.declared or Prior.learn, "
            f"not be a {type(prior).__name__}."
        )
    prior.fingerprint()
