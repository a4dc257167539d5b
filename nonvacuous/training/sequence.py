"""Learning in sequence: a posterior that trains on a share of the rows, and then becomes the next prior.

The rows have one random order. Each posterior trains on the first of them, and remembers how many.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nonvacuous.bounds.inequality import MIN_EXAMPLES
from nonvacuous.core.errors import InputError, check_flag
from nonvacuous.families.family import Family, Leaves
from nonvacuous.families.grid import VarianceGrid
from nonvacuous.families.inherited import WIDEST_LOG_RATIO, Inherited, Rotated
from nonvacuous.families.structured import Structured
from nonvacuous.inputs.examples import Examples, Rows
from nonvacuous.inputs.groups import Groups, among, checked_groups
from nonvacuous.proof.posterior import Posterior, checked_posterior
from nonvacuous.proof.prior import Prior
from nonvacuous.proof.split import Split


class Share(NamedTuple):
    """The rows that one training may read, cut out so that it cannot read any others.

    Attributes:
        seen: Which they are, or None for all.
        examples: Their features and labels.
        groups: Their groups, if any.
        bound_rows: Those of them that the prior never saw.
        bound_factor: How many times as many units the bound will count as those rows have.
    """

    seen: Split | None
    examples: Examples
    groups: Groups
    bound_rows: Rows
    bound_factor: float = 1.0

    @classmethod
    def of(
        cls, prior: Prior, examples: Examples, groups: Groups, share: float | None, key: jax.Array
    ) -> Share:
        """The first `share` of the units, in the order that the prior's split has, or else a random one."""
        bound_rows = prior.bound_rows(examples, groups)
        if share is None:
            return cls(None, examples, groups, bound_rows)
        seen = Split.of(examples, key, share, groups)
        priors_units = 0
        if prior.split is not None:
            seen = replace(prior.split, size=seen.size)
            priors_units = prior.split.size
        if seen.size < priors_units + MIN_EXAMPLES:
            raise InputError(
                f"share={share} gives {seen.size:,} {seen.parts}, but the prior has seen {priors_units:,} "
                f"already. The share counts those too, and must add at least {MIN_EXAMPLES}."
            )
        rows, _ = seen.rows(examples, groups)
        return cls(
            seen=seen,
            examples=examples.take(rows),
            groups=checked_groups(among(groups, rows), len(rows)),
            bound_rows=np.flatnonzero(np.isin(rows, bound_rows)),
            bound_factor=(seen.total - priors_units) / (seen.size - priors_units),
        )

    def check_start(self, start: Any, variance: Any) -> None:
        """Refuse a start that may have seen other rows."""
        if self.seen is None:
            return
        earlier = start.seen if isinstance(start, Posterior) else None
        is_inside = (
            earlier is not None
            and earlier.size <= self.seen.size
            and replace(earlier, size=self.seen.size).describe() == self.seen.describe()
        )
        if not ((start is None or is_inside) and isinstance(variance, float | None)):
            raise InputError(
                "With share=, the start and its variances must not have seen the other rows. Give none, one "
                "float as variance=, or as start= a posterior that was trained on a part of this share."
            )


def next_prior(
    posterior: Posterior, *, fresh_examples: bool = False, grid: VarianceGrid | None = None
) -> Prior:
    """Make a posterior the prior of the next training. The bound then counts the rows that it never saw.

    Train it with `fit(…, share=…)`, and give the next `fit` and `certify` all the same data. The prior is the
    very same Gaussian, so the next posterior starts at KL = 0, and is diagonal in the same bases.

    Args:
        posterior: From `fit`, or a loaded run's.
        fresh_examples: Your word that the next examples are new ones, which played no part in it. It need
            not have been trained on a share then, and the certificate prints your word as an assumption.
        grid: The factors on its variances that the next training may choose among. By default only 1.

    Returns:
        The prior.

    >>> import jax, numpy as np, nonvacuous as nv
    >>> x = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    >>> data, model, key = (x, x[:, 0] > x[:, 1]), nv.MLP(hidden=(8,)), jax.random.key(0)
    >>> prior = nv.Prior.at_init(model, key, input_shape=(4,))
    >>> first, _ = nv.fit(model, prior, data, key=key, steps=300, share=0.25)
    >>> prior = nv.next_prior(first)
    >>> second, _ = nv.fit(model, prior, data, key=key, steps=300)
    >>> nv.certify(model, prior, second, data, key=key).n
    750
    """
    check_flag("fresh_examples", fresh_examples)
    earlier = checked_posterior(posterior).prior
    if posterior.distribution_name is not None or not earlier.family.gaussian:
        raise InputError(
            "Only one of the library's Gaussian posteriors, without dropout, can become a prior."
        )
    if posterior.seen is None and not fresh_examples:
        raise InputError(
            "The posterior may have seen all its examples, which leaves none for the next bound. Train it "
            "with fit(…, share=…). If the next examples are new ones, say so with fresh_examples=True."
        )
    prior = Prior.sealed(
        mean=posterior.mean,
        key=None,
        grid=grid,
        origin="declared" if fresh_examples else earlier.origin,
        candidates=earlier.member or earlier.candidates,
        frozen=earlier.frozen,
        family=_inherited(posterior),
        pretrained=earlier.pretrained,
    )
    return prior if fresh_examples else prior.resealed(split=posterior.seen)


def _inherited(posterior: Posterior) -> Inherited:
    """The family with the posterior's covariance."""
    family = posterior.prior.family
    log_variance = jnp.asarray(posterior.prior_log_variance)
    if isinstance(family, Inherited):
        first = family.first
        log_variance += family.log_variance
    else:
        first = family if isinstance(family, Structured) else Family()

    leaves = jax.tree.leaves(posterior.prior.mean)
    log_ratios: Leaves = {}
    rotated = []
    for block in map(family.stretched, posterior.blocks):
        log_ratio = jnp.clip(block.log_ratio, -WIDEST_LOG_RATIO, WIDEST_LOG_RATIO)
        if block.basis is None:
            log_ratios |= block.slot.scatter(log_ratio, leaves)
        else:
            rotated.append(Rotated(log_ratio, block.basis, block.slot))
    return Inherited(first, log_variance, log_ratios, tuple(rotated))
