"""The three ways to make a prior. They need models and training, which a prior itself knows nothing of."""

import numbers
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError, first_line
from nonvacuous.core.examples import Data, checked_data
from nonvacuous.core.features import Features, example_of
from nonvacuous.core.trees import Frozen, Params
from nonvacuous.families import prior as families
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.provenance import Candidates, Pretraining
from nonvacuous.families.structured import Structure, family_for
from nonvacuous.risks.risk import Risk
from nonvacuous.risks.zero_one import ERROR
from nonvacuous.tracing.adapters import checked_variables, initialised, module_of
from nonvacuous.training.learning import learn


class _AnyPrior(type):
    """Makes every prior, a loaded one too, an instance of the public class, which only adds constructors."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, families.Prior)


class Prior(families.Prior, metaclass=_AnyPrior):
    """The Gaussians N(mean, λI), for each λ on a grid. Make one with `at_init`, `declared` or `learn`.

    A structured prior has a λ for each layer, and within a layer a covariance that its `Taper` gives.

    Attributes:
        mean: The centre, in float32, shaped like the model's parameters.
        key: The key that the initialiser was given, if there was one.
        seal: The prior's fingerprint when it was made. A prior changed since then is refused.
        split: For a learnt prior, the rows that it learnt from. They stay out of the bound.
        grid: The variances.
        origin: What gave the mean, before any learning: a Linen module's `init`, another initialiser, the
            user's word, or nothing, as it is 0.
        candidates: Among how many priors or models, listed beforehand, this one is picked with the help
            of the data. The certificate is charged for it, so the best of their certificates holds.
        frozen: The positions, in `jax.tree.leaves(mean)`, of the leaves that get no noise and no training.
        member: Its place in a declared `SearchSpace`, if `candidates` was counted from one.
        pretrained: The checkpoint that its frozen weights or its features come from, if any.
        family: The form of the distribution. It gives the next three.
        layers: Those of a structured prior; None for an isotropic one.
        scales: For an implicit prior, a factor on each weight's standard deviation, by its leaf's position.
        dropout: The probability that each of a kernel's weights is set to 0.
    """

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
    ) -> "Prior":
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
            candidates: See the attribute: a number, or a member of a `SearchSpace`, which is then counted.
            pretrained: An encoder's `pretraining`, if the features or the weights come from it. The
                certificate then names the checkpoint, and assumes that it never saw the examples.

        Returns:
            The prior.

        >>> nv.Prior.at_init(model, key, input_shape=(4,)).origin
        'module'
        """
        mean, fixed, origin, typed = initialised(model, key, _example(input_shape, input_dtype), frozen)
        family = family_for(mean, fixed, structure)
        return cast(Prior, Prior.sealed(mean, typed, grid, origin, candidates, fixed, family, pretrained))

    @staticmethod
    def declared(
        weights: Params,
        *,
        frozen: Frozen = (),
        structure: Structure | None = None,
        grid: VarianceGrid | None = None,
        candidates: Candidates = 1,
        pretrained: Pretraining | None = None,
    ) -> "Prior":
        """Centre a prior on weights that you declare independent of the examples.

        The library cannot check this, so the certificate prints it as an assumption.

        Args:
            weights: A pytree of arrays, an NNX or Equinox module, or a `TrainState` with its other
                collections.
            frozen, structure, grid, candidates, pretrained: As for `at_init`.

        Returns:
            The prior.

        >>> nv.Prior.declared(model.init(key, x), frozen="Dense_0").origin
        'declared'
        """
        mean, fixed = checked_variables(weights, frozen)
        family = family_for(mean, fixed, structure)
        return cast(Prior, Prior.sealed(mean, None, grid, "declared", candidates, fixed, family, pretrained))

    @staticmethod
    def learn(
        model: Any,
        data: Data,
        *,
        key: jax.Array,
        risk: Risk = ERROR,
        groups: Any = None,
        share: float = 0.5,
        start: families.Prior | None = None,
        grid: VarianceGrid | None = None,
        independent: bool = False,
        **training: Any,
    ) -> "Prior":
        """Centre a prior on a network trained on a random share of the rows.

        Give `fit` and `certify` all the same data. The posterior then trains on every row, and the bound
        is computed on those that the prior never saw.

        Args:
            model: As for `certify`.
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
            **training: `optimizer`, `epochs`, `steps`, `batch_size`, `checkpoint`, `devices` and
                `progress`, as for `fit`; and `decay`, the precision of a Gaussian pull toward the start.
                By default it is 1, or with few rows the best on a fifth of the prior's own. `augment` is a
                function (key, a batch of features) → distorted features, which only this training sees.

        Returns:
            The data-dependent prior.

        >>> nv.Prior.learn(model, data, key=key, steps=100, decay=1).split.size
        500
        """
        if start is None and not isinstance(module_of(model), nn.Module):
            raise InputError(
                "Only a Linen module can be initialised without help. Pass start=Prior.at_init(init, key), "
                "where init(key) makes fresh parameters, or a fresh NNX or Equinox module."
            )
        if start is None:
            data = checked_data(data)
            start = Prior.at_init(module_of(model), key, **input_options(data[0]))
        return cast(Prior, learn(model, data, key, risk, groups, share, start, grid, independent, **training))


def input_options(x: Features) -> dict[str, Any]:
    """The `input_shape` and `input_dtype` of these features."""
    example = example_of(x)
    return {
        "input_shape": jax.tree.map(np.shape, example),
        "input_dtype": jax.tree.map(jnp.result_type, example),
    }


def _example(shapes: Any, dtypes: Any) -> Any:
    """One example's shapes and types, from a pytree of shapes and a prefix of it that holds the types."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(isinstance(side, numbers.Integral) for side in node)

    def typed(dtype: Any, part: Any) -> Any:
        return jax.tree.map(lambda shape: jax.ShapeDtypeStruct(tuple(shape), dtype), part, is_leaf=is_shape)

    try:
        return jax.tree.map(typed, jnp.float32 if dtypes is None else dtypes, shapes)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input_shape={shapes} and input_dtype={dtypes} do not describe one example: {first_line(error)}"
        ) from error
