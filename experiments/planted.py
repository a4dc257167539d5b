"""The faults that experiments/faults.py plants, and the tests that must notice each."""

from typing import NamedTuple


class Edit(NamedTuple):
    """In a file of the package, `right` occurs once and becomes `wrong`."""

    file: str
    right: str
    wrong: str


class Fault(NamedTuple):
    name: str
    edits: tuple[Edit, ...]
    tests: tuple[str, ...]


_CERTIFY, _LEARNING = "certificates/test_certify.py::", "training/test_learning.py::"
_POSTERIOR, _SAMPLER = "families/test_posterior.py::", "tracing/test_sampler.py::"
_COINS, _TRIALS, _GROUPS = (
    f"test_coverage.py::test_few_bounds_are_false[{name}]" for name in ("coins", "monte-carlo", "groups")
)
_RISKS = "risks/test_certificates.py::"
_FIGURES = f"{_RISKS}test_the_figures_are_the_risks_own"
_DISAGREEMENT = "deterministic/surrogate.py"
_SUM = "certificates/test_disagreement.py::test_the_bound_is_a_sum_at_two_shares_of_delta"
_ARITHMETIC = f"{_CERTIFY}test_the_bound_follows_from_its_figures"

# A random sign at each position keeps that position's variance, and removes all covariance between them.
_PER_POSITION = """\
        def per_position(kernel, convolve):
            centre = convolve(next(m for m in jax.tree.leaves(posterior.mean) if m.shape == kernel.shape))
            key = jax.random.key(jax.lax.bitcast_convert_type(kernel.ravel()[0], "uint32"))
            return centre + jax.random.rademacher(key, centre.shape) * (convolve(kernel) - centre)

        perturb.per_position = per_position
        # Local layers run"""
_CONVOLVE = """\
            if visit and equation.primitive.name == "conv_general_dilated":
                convolve = lambda kernel: bind(equation, [operands[0], kernel], equation.params)[0]
                noisy = getattr(visit, "per_position", None)
                return [noisy(operands[1], convolve)] if noisy else results
            if visit is None or"""

FAULTS = (
    Fault(
        "Shared draws counted as independent",
        (
            Edit(
                "proof/sampler.py",
                "(x, noise)",
                "(x, [jax.numpy.broadcast_to(each[:, :1], each.shape) for each in noise])",
            ),
        ),
        (f"{_CERTIFY}test_error_counts_have_the_mean_and_variance_of_independent_trials", _TRIALS),
    ),
    Fault(
        "Noise for each position of a convolution",
        (
            Edit("proof/sampler.py", "        # Local layers run", _PER_POSITION),
            Edit("proof/network.py", "            if visit is None or", _CONVOLVE),
        ),
        (f"{_SAMPLER}test_sampled_logits_are_distributed_as_under_whole_weight_draws[convolution]", _TRIALS),
    ),
    Fault(
        "n counts the prior's rows",
        (
            Edit(
                "proof/prior.py",
                "if self.split is None else self.split.rows(examples, groups)[1]",
                "",
            ),
        ),
        (f"{_LEARNING}test_the_bound_counts_the_other_rows_alone", _COINS),
    ),
    Fault(
        "A prior centred on weights that were trained on all the rows",
        (Edit("training/learning.py", "split.rows(examples, numbered)[0]", "np.arange(len(examples.y))"),),
        (f"{_LEARNING}test_the_prior_depends_on_its_own_rows_and_on_no_others", _COINS),
    ),
    Fault(
        "Trained weights accepted as an initialisation",
        (Edit("inputs/adapters.py", "len(np.unique(np.asarray(leaf))) > 2", "False"),),
        ("families/test_prior.py::test_what_is_not_a_random_initialisation_is_refused",),
    ),
    Fault(
        "Trained weights swapped into a prior",
        (
            Edit(
                "proof/prior.py",
                "(current := self._hash()) != np.asarray(self.seal).tobytes().hex()",
                "not (current := self._hash())",
            ),
        ),
        ("families/test_prior.py::test_trained_weights_cannot_be_slipped_into_a_prior",),
    ),
    Fault(
        "The cost of choosing a variance dropped",
        (Edit("proof/prior.py", "math.fsum(map(self.grid.cost, np.ravel(index).tolist()))", "0"),),
        (_ARITHMETIC,),
    ),
    Fault(
        "The cost of choosing among candidates dropped",
        (
            Edit("proof/prior.py", "[math.log(self.candidates),", "[0,"),
            Edit("deterministic/held_out.py", "math.log(prior.candidates)", "0.0"),
        ),
        (f"{_CERTIFY}test_candidates_cost_as_much_as_dividing_delta", _COINS),
    ),
    Fault(
        "The cost of choosing a taper dropped",
        (Edit("families/structured.py", "layer.taper.cost for", "0 for"),),
        ("families/test_structure.py::test_every_choice_is_paid_for",),
    ),
    Fault(
        "The cost of choosing a draw dropped",
        (Edit("deterministic/drawn.py", ' + math.log(details["draws"])', ""),),
        ("certificates/test_deterministic.py::test_the_bounds_of_a_draw_and_a_vote_against_mpmath",),
    ),
    Fault(
        "Models that differ only inside a callback share compiled code",
        (Edit("core/identity.py", "secrets.token_hex(32) if self.opaque else self.digest", "self.digest"),),
        (
            "tracing/test_identity.py::test_a_model_that_can_only_guess_does_not_borrow_anothers_code[callback]",
        ),
    ),
    Fault(
        "δ spent twice",
        (Edit("proof/figures.py", "self.delta - self.delta_monte_carlo", "self.delta"),),
        (_ARITHMETIC,),
    ),
    Fault(
        "n counts a group's rows",
        (Edit("proof/certify.py", "        n=sample.n,", "        n=len(sample.counted),"),),
        (f"{_FIGURES}[groups-error]",),
    ),
    Fault(
        "The trials count a group's rows",
        (
            Edit("proof/counts.py", "trials = self.n * int(", "trials = int(counted.sum()) * int("),
            Edit(
                "proof/counts.py",
                "np.sum(weights * sums.losses[counted])",
                "np.sum(weights * sums.losses[counted]) * counted.sum() / self.n",
            ),
        ),
        (f"{_RISKS}test_a_group_is_one_trial_with_fresh_weights_for_each_row",),
    ),
    Fault(
        "A split that cuts a group",
        (Edit("inputs/groups.py", "else chosen[groups]", "else np.resize(chosen, len(groups))"),),
        ("risks/test_training.py::test_a_split_cuts_no_group", _GROUPS),
    ),
    Fault(
        "n counts all the classes, for one class's error",
        (Edit("proof/certify.py", "        n=sample.n,", "        n=len(sample.rows),"),),
        (f"{_FIGURES}[rows-class]",),
    ),
    Fault(
        "δ not shared among statements",
        (Edit("proof/certify.py", '"delta": delta / len(risks)', '"delta": delta'),),
        (f"{_RISKS}test_statements_made_together_share_delta",),
    ),
    Fault(
        "δ not shared among the classes of a balanced error",
        (Edit("proof/figures.py", "getattr(self, name) / len(self.classes)", "getattr(self, name)"),),
        (f"{_FIGURES}[rows-balanced]",),
    ),
    Fault(
        "A loss above its maximum",
        (Edit("risks/risk.py", "jnp.clip(losses, 0, most)", "jnp.maximum(losses, 0)"),),
        (f"{_RISKS}test_a_loss_above_its_maximum_is_clipped_and_counted",),
    ),
    Fault(
        "The binomial limit for groups",
        (Edit("proof/figures.py", 'risk.zero_one and unit == "example" else', "risk.zero_one else"),),
        (f"{_RISKS}test_one_network_has_the_bound_of_its_kind[holdout-groups-error]",),
    ),
    Fault(
        "A source's second reading taken on trust",
        (Edit("inputs/features.py", "digest != self._digests[row].tobytes()", "False"),),
        ("core/test_features.py::test_a_source_that_changes_at_any_read_is_refused[2-features]",),
    ),
    Fault(
        "The surrogate's δ spent again on the disagreements",
        (Edit(_DISAGREEMENT, "stated.delta - surrogate.delta * UP", "stated.delta"),),
        (f"{_SUM}[1]",),
    ),
    Fault(
        "The surrogate's bound left out",
        (Edit(_DISAGREEMENT, "round(min(1, surrogate.bound) * scale)", "0"),),
        (f"{_SUM}[1]",),
    ),
    Fault(
        "A tie that agrees with the surrogate",
        (Edit(_DISAGREEMENT, "mistakes(logits, classes), NO_CLASS", "False, NO_CLASS"),),
        ("certificates/test_disagreement.py::test_a_tie_or_an_output_that_is_not_finite_disagrees[0.0]",),
    ),
    Fault(
        "A declared family charged below its size",
        (Edit("inputs/pretraining.py", "max(self.size, int(self.least))", "int(self.least)"),),
        (
            "families/test_provenance.py::test_the_certificate_stores_the_member_and_is_charged_for_its_family",
        ),
    ),
    Fault(
        "Cached features taken for those of other weights",
        (
            Edit(
                "pretrained/encoder.py",
                "checksum([weights, msgspec",
                "checksum([msgspec",
            ),
        ),
        ("pretrained/test_encoders.py::test_features_resume_and_are_reused_only_for_the_same_computation",),
    ),
    Fault(
        "A layer left out of KL",
        (
            Edit(
                "proof/posterior.py",
                "map(self._kl_of, self.blocks)",
                "map(self._kl_of, self.blocks[1:])",
            ),
        ),
        (f"{_POSTERIOR}test_kl_matches_dense_covariances", _COINS),
    ),
    Fault(
        "One leaf, a bias, left out of KL",
        (
            Edit(
                "proof/blocks.py",
                "np.sum(shift**2)",
                "np.sum(shift[: None if self.slot.bias is None or self.basis is not None else -1] ** 2)",
            ),
        ),
        (f"{_POSTERIOR}test_kl_matches_dense_covariances",),
    ),
    Fault(
        "A basis that is not orthonormal, and no check of it",
        (
            Edit("training/basis.py", "vectors[:, ::-1]", "(vectors + 2 * np.roll(vectors, 1, 1))[:, ::-1]"),
            Edit("proof/blocks.py", "_ORTHOGONALITY = 1e-6", "_ORTHOGONALITY = 1e6"),
        ),
        (
            f"{_POSTERIOR}test_kl_matches_dense_covariances",
            f"{_POSTERIOR}test_a_posterior_that_kl_would_not_account_for_is_refused",
        ),
    ),
    Fault(
        "The bound rounded down",
        (Edit("bounds/rounding.py", '{decimals}"), ROUND_CEILING', '{decimals}"), ROUND_FLOOR'),),
        (_ARITHMETIC, "bounds/test_inequalities.py::test_printing_never_flatters"),
    ),
    Fault(
        "kl⁻¹ rounded down",
        (Edit("bounds/inversion.py", "high * (1 + _MARGIN", "high * (1 - _MARGIN"),),
        ("bounds/test_inversion.py::test_float64_is_just_above_mpmath",),
    ),
)
