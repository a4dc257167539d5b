"""A posterior whose distribution is the user's own: what they provide, and the checks that it must pass.

Like every posterior it is written in the prior's whitened coordinates, where the weights are w₀ + √λ·z and
the prior's z is standard normal. So it serves any Gaussian prior, and the variance λ is learnt as usual.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.core.errors import InputError, abridged, first_line, is_plain_name
from nonvacuous.core.hashing import fingerprint
from nonvacuous.core.identity import Traced, shapes_of
from nonvacuous.core.trees import Params, paths
from nonvacuous.families.family import Leaves
from nonvacuous.families.inherited import Inherited
from nonvacuous.proof.posterior import Posterior, Slot
from nonvacuous.proof.prior import Prior

Shapes = Mapping[str, tuple[int, ...]]
"""Shapes by name. The names of the weights are their paths, such as "Dense_0/kernel"."""

# A Gaussian is fitted to the first draws, and scored on the others.
_FITTED_DRAWS = 448
_SCORED_DRAWS = 64
# An honest KL falls so many standard errors short of that score with a negligible probability.
_STANDARD_ERRORS = 8


class Distribution(ABC):
    """A family of posteriors of your own, to pass as `distribution=` to `fit`, `objective` and `verify`.

    It is a distribution over z, the weights' distance from the prior's mean in the prior's standard
    deviations. Under the prior, z is standard normal. Write the methods in `jax.numpy`.

    The library cannot prove that `kl` belongs to `draw`, so the certificate prints that as an assumption. It
    does refuse a `kl` that the draws' own means and variances show to be too low.

    Attributes:
        name: What the certificate calls it: letters, digits, spaces, dots and dashes.

    >>> import jax, jax.numpy as jnp, numpy as np, nonvacuous as nv
    >>> class Shifted(nv.Distribution):  # N(mean, I)
    ...     name = "shifted prior"
    ...     def init(self, shapes):
    ...         return {name: jnp.zeros(shape) for name, shape in shapes.items()}
    ...     def draw(self, arrays, noise):
    ...         return {name: arrays[name] + noise[name] for name in noise}
    ...     def kl(self, arrays):
    ...         return sum(jnp.sum(mean**2) for mean in arrays.values()) / 2
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=()), jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> posterior, _ = nv.fit(model, prior, data, key=key, steps=300, distribution=Shifted())
    >>> nv.certify(model, prior, posterior, data, key=key).distribution
    'shifted prior'
    """

    name: ClassVar[str]

    @abstractmethod
    def init(self, shapes: Shapes) -> Any:
        """The arrays that training starts from: any pytree of floats. They are trained, hashed and stored."""

    @abstractmethod
    def draw(self, arrays: Any, noise: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
        """Turn standard normal noise into one draw of z, with an array for each name in `shapes`."""

    @abstractmethod
    def kl(self, arrays: Any) -> Any:
        """KL from the standard normal in nats, or an upper bound on it. A certificate takes it in float64."""

    def noise_shapes(self, shapes: Shapes) -> Shapes:
        """The noise that one draw takes. By default, one number for each weight."""
        return shapes


@dataclass(frozen=True, eq=False)
class Form:
    """A distribution, traced for one prior's weights. It equals no other, so it shares no compiled code.

    Attributes:
        distribution: The user's.
        shapes: Those of the weights that are not frozen, in the order of their leaves.
        start: Its first arrays.
        noise_size: How many standard normal numbers a draw takes.
        draw: (the arrays' leaves, a vector of noise) → the leaves of z.
    """

    distribution: Distribution
    shapes: Shapes
    start: Any = field(repr=False)
    noise_size: int
    draw: Traced

    @classmethod
    def of(cls, distribution: object, prior: Prior) -> Self:
        """Trace a distribution. One that does not keep to the protocol is refused."""
        checked = checked_distribution(distribution)
        if not prior.family.gaussian or isinstance(prior.family, Inherited):
            raise InputError(
                "A distribution of your own needs a prior without dropout that was no posterior."
            )
        names = [path.removeprefix("params/") for path in paths(prior.mean)]
        leaves = jax.tree.leaves(prior.mean)
        shapes = {names[position]: tuple(leaves[position].shape) for position in prior.free}
        try:
            return cls._traced(checked, shapes)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The distribution {checked.name!r} fails: {first_line(error)}") from error

    @classmethod
    def _traced(cls, distribution: Distribution, shapes: Shapes) -> Self:
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), distribution.init(dict(shapes)))
        leaves, structure = jax.tree.flatten(start)
        noise_shapes = dict(distribution.noise_shapes(dict(shapes)))
        ends = np.cumsum([math.prod(shape) for shape in noise_shapes.values()]).tolist()

        def draw(arrays: list[jax.Array], noise: jax.Array) -> list[jax.Array]:
            pieces = zip(noise_shapes.items(), jnp.split(noise, ends[:-1]), strict=True)
            by_name = {name: piece.reshape(shape) for (name, shape), piece in pieces}
            with jax.default_matmul_precision("highest"):
                z = distribution.draw(jax.tree.unflatten(structure, arrays), by_name)
            found = {name: jnp.shape(each) for name, each in z.items()}
            wrong = sorted(name for name in found | dict(shapes) if found.get(name) != shapes.get(name))
            if wrong:
                raise InputError(
                    f"A draw of {distribution.name!r} must have the weights' names and shapes, but differs "
                    f"in {abridged(wrong, 4)}."
                )
            return [jnp.asarray(z[name], jnp.float32) for name in shapes]

        weights = sum(map(math.prod, shapes.values()))
        if max(ends, default=0) < weights:
            raise InputError(
                f"{distribution.name!r} takes less noise than there are weights ({weights:,}), so its draws "
                "lie on a surface, and its KL is infinite."
            )
        if jnp.shape(distribution.kl(start)) != ():
            raise InputError(f"The kl of {distribution.name!r} must be one number.")
        traced = Traced.of(draw, leaves, np.zeros(ends[-1], np.float32))
        return cls(distribution, shapes, start, ends[-1], traced)

    def kl(self, leaves: Sequence[Any]) -> Any:
        """The distribution's KL, given its arrays' leaves."""
        return self.distribution.kl(jax.tree.unflatten(jax.tree.structure(self.start), leaves))


def checked_distribution(distribution: object) -> Distribution:
    """Refuse anything but an instance of `Distribution` with a plain name."""
    if not isinstance(distribution, Distribution):
        raise InputError(
            f"distribution must be an instance of a subclass of nv.Distribution, not {distribution!r}."
        )
    if not is_plain_name(getattr(distribution, "name", None)):
        raise InputError("A distribution needs a short, plain name, as its attribute `name`.")
    return distribution


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OwnBlock:
    """The one block of an `OwnPosterior`. It has no slot, so the samplers draw its weights.

    Attributes:
        arrays: The leaves of the distribution's arrays.
        name: The distribution's.
        form: None for a stored posterior that was loaded without its distribution.
    """

    arrays: tuple[jax.Array, ...] = field(repr=False)
    name: str = field(metadata={"static": True})
    form: Form | None = field(repr=False, metadata={"static": True})

    slot: ClassVar[None] = None

    @property
    def given_form(self) -> Form:
        if self.form is None:
            raise InputError(f"The distribution {self.name!r} is its author's own. Pass it as distribution=.")
        return self.form

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (self.given_form.noise_size,)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class OwnPosterior(Posterior):
    """A posterior with a user's `Distribution`, whose trained `arrays` it holds."""

    blocks: tuple[Any, ...] = field(repr=False)

    @property
    def block(self) -> OwnBlock:
        (block,) = self.blocks
        assert isinstance(block, OwnBlock)
        return block

    @property
    def distribution_name(self) -> str:
        return self.block.name

    @property
    def arrays(self) -> Any:
        """The distribution's arrays, in the pytree that its `init` gives."""
        return jax.tree.unflatten(jax.tree.structure(self.block.given_form.start), self.block.arrays)

    def kl(self) -> float:
        form = self.block.given_form
        with jax.enable_x64(True):
            kl = np.asarray(
                form.kl([jnp.asarray(np.asarray(each), jnp.float64) for each in self.block.arrays])
            )
        # The formula's rounding is unknown. Its terms may cancel, and there may be one for each weight.
        allowance = 64 * float(np.finfo(kl.dtype).eps) * (abs(float(kl)) + form.noise_size)
        if not -allowance <= kl < math.inf:
            raise InputError(f"The distribution {self.distribution_name!r} gives a KL of {kl}.")
        return float(kl) + allowance

    def kl_by_layer(self) -> dict[str, float]:
        return {}

    def check(self) -> None:
        self.prior.fingerprint()
        self.grid_index()
        name = self.distribution_name
        held = self.block.given_form
        current = Form.of(held.distribution, self.prior)
        if current.draw.identity.digest != held.draw.identity.digest:
            raise InputError(f"The draw of {name!r} has changed since the posterior was made.")
        if shapes_of(list(self.block.arrays)) != jax.tree.leaves(shapes_of(current.start)):
            raise InputError(f"The posterior's arrays are not shaped like those of {name!r}.")
        if not all(np.isfinite(each).all() for each in self.block.arrays):
            raise InputError(f"The arrays of {name!r} are not finite.")
        kl = self.kl()
        floor = float(_kl_floor(held, self.block.arrays))
        if not kl >= floor - 1e-3 * (1 + abs(floor)):
            raise InputError(
                f"The distribution {name!r} gives a KL of {kl:,.6g} nats, but its draws show at least "
                f"{floor:,.6g}. Its kl must be that of its draw, measured from the standard normal."
            )

    def fingerprint(self) -> str:
        name = np.frombuffer(self.distribution_name.encode(), np.uint8)
        return fingerprint([name, self.prior_log_variance, *self.block.arrays])

    def leaves_with(self, draws: Iterable[tuple[Any, jax.Array]]) -> list[jax.Array]:
        ((block, noise),) = draws
        prior = self.prior
        centre = jax.tree.leaves(prior.mean)
        drawn: Leaves = {}
        for position, z in zip(prior.free, block.given_form.draw(block.arrays, noise), strict=True):
            scale = jnp.exp(prior.family.log_variance_of(position, self.prior_log_variance) / 2)
            stretched = z if prior.scales is None else prior.scales[position] * z
            drawn[position] = centre[position] + scale * prior.layer_of(position).coloured(stretched)
        return self._centre_with(drawn)

    def regrouped(self, slots: Iterable[Slot]) -> Posterior:
        return self

    @property
    def mean(self) -> Params:
        self._refuse_moments()

    @property
    def variance(self) -> Params:
        self._refuse_moments()

    def _refuse_moments(self) -> NoReturn:
        raise InputError(
            f"The library does not know the moments of {self.distribution_name!r}. Draw weights with "
            "posterior.sample(key), or read posterior.arrays."
        )

    def weights_to_pass(self) -> str:
        return "one draw, posterior.sample(key)"


@functools.partial(jax.jit, static_argnums=0)
def _kl_floor(form: Form, arrays: Sequence[jax.Array]) -> jax.Array:
    """A value that the true KL is all but certainly above.

    For any density f, KL(Q‖P) ≥ E_Q ln(f/p). Here f is a diagonal Gaussian that is fitted to other draws.
    """

    def drawn(number: Any) -> jax.Array:
        noise = jax.random.normal(
            jax.random.fold_in(jax.random.key(0), number), (form.noise_size,), jnp.float32
        )
        return jnp.concatenate([leaf.ravel() for leaf in form.draw(arrays, noise)])

    # Distances from one draw keep the variance from cancelling.
    anchor = drawn(_FITTED_DRAWS + _SCORED_DRAWS)

    def add(number: Any, sums: jax.Array) -> jax.Array:
        distance = drawn(number) - anchor
        return sums + jnp.stack([distance, distance**2]) / _FITTED_DRAWS

    first, second = jax.lax.fori_loop(0, _FITTED_DRAWS, add, jnp.zeros((2, len(anchor)), jnp.float32))
    variance = jnp.maximum(second - first**2, 1e-12)

    def log_ratio(number: Any) -> jax.Array:
        z = drawn(number)
        return jnp.sum(z**2 - (z - anchor - first) ** 2 / variance - jnp.log(variance)) / 2

    scores = jax.lax.map(log_ratio, _FITTED_DRAWS + jnp.arange(_SCORED_DRAWS))
    return jnp.asarray(scores.mean() - _STANDARD_ERRORS * scores.std() / math.sqrt(_SCORED_DRAWS))
