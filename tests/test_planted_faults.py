"""Plant the faults that would make a certificate false, and see that an independent check notices each.

A fault replaces one function of the library by a wrong one, which is given the right one first. Its checks
must then fail by an assertion of their own: a crash would show only that the fault was planted badly.
"""

import functools
import math
import sys
from dataclasses import replace
from decimal import ROUND_FLOOR, Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.bounds.fixed_network import BINOMIAL
from nonvacuous.bounds.inversion import kl_inverse_by_bisection
from nonvacuous.bounds.rounding import rounded_up
from nonvacuous.core.convolutions import drawn_convolutions
from nonvacuous.core.identity import Identity
from nonvacuous.core.randomness import normals
from nonvacuous.deterministic.drawn import SingleDraw
from nonvacuous.deterministic.held_out import Holdout
from nonvacuous.deterministic.surrogate import _answers, _surrogate_of
from nonvacuous.inputs.indexed import IndexedDataset
from nonvacuous.inputs.parameters import _check_key_matters
from nonvacuous.pretrained.cache import encode_in_chunks
from nonvacuous.proof.certificate import Figures, holdout_inequality
from nonvacuous.proof.certify import certify_as
from nonvacuous.proof.counts import Sample
from nonvacuous.proof.posterior import Block
from nonvacuous.proof.split import Split, _is_priors
from nonvacuous.proof.trials import chunk_scores
from nonvacuous.risks.risk import Risk
from tests import independent_checks as checks

FAULTS = []


def caught_by(*its_checks):
    def register(fault):
        FAULTS.extend((fault, check) for check in its_checks)
        return fault

    return register


class Planter:
    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch

    def function(self, right, wrong):
        """Replace a function in every module of the library that has imported it."""
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "nonvacuous" and vars(module).get(right.__name__) is right:
                self.monkeypatch.setattr(module, right.__name__, functools.partial(wrong, right))

    def method(self, owner, name, wrong):
        right = getattr(owner, name)
        if isinstance(right, property):
            self.monkeypatch.setattr(owner, name, property(functools.partial(wrong, right.fget)))
        else:
            self.monkeypatch.setattr(owner, name, lambda *arguments: wrong(right, *arguments))

    def in_the_trials(self, right, wrong):
        """Compiled trials would hide the fault, or keep it for later tests. So they are traced apart."""
        self.function(right, wrong)
        apart = jax.jit(lambda *arguments: chunk_scores.__wrapped__(*arguments), static_argnums=(0, 1, 2))
        self.function(chunk_scores, lambda _, *arguments: apart(*arguments))


# The trials


@caught_by(checks.trials_are_independent)
def shared_draws_counted_as_independent(plant):
    def one_draw_for_each_pass(right, key, shapes):
        return [jnp.broadcast_to(noise[:, :1], noise.shape) for noise in right(key, shapes)]

    plant.in_the_trials(normals, one_draw_for_each_pass)


@caught_by(checks.a_kernel_is_drawn_once_for_all_positions)
def noise_for_each_position_of_a_convolution(plant):
    def convolve(equation, x, kernel):
        # For a kernel of mean 0, random signs keep each position's variance and remove their covariance.
        outputs = equation.primitive.bind(x, kernel, **equation.params)
        key = jax.random.key(jax.lax.bitcast_convert_type(kernel.ravel()[0], "uint32"))
        return jax.random.rademacher(key, outputs.shape, outputs.dtype) * outputs

    def per_position(right, jaxpr, drawn):
        return {
            position: functools.partial(convolve, jaxpr.eqns[position]) for position in right(jaxpr, drawn)
        }

    plant.in_the_trials(drawn_convolutions, per_position)


@caught_by(checks.a_model_never_borrows_anothers_code)
def models_that_differ_inside_a_callback_share_compiled_code(plant):
    plant.method(Identity, "cache_key", lambda _, identity: (identity.digest, identity.outputs))


@caught_by(checks.a_loss_is_clipped_at_its_maximum)
def a_loss_above_its_maximum(plant):
    plant.method(
        Risk, "clipped", lambda _, risk, logits, targets: jnp.maximum(risk.losses(logits, targets), 0)
    )


# The data


@caught_by(checks.the_bound_leaves_out_the_priors_rows)
def n_counts_the_priors_rows(plant):
    plant.method(nv.Prior, "bound_rows", lambda _, prior, examples, groups: np.arange(len(examples[1])))


@caught_by(checks.the_prior_ignores_the_bounds_labels)
def a_prior_trained_on_all_the_rows(plant):
    def rows(right, split, examples, groups):
        _, bound_rows = right(split, examples, groups)
        return np.arange(len(examples.y)), bound_rows

    plant.method(Split, "rows", rows)


@caught_by(checks.a_split_cuts_no_group)
def a_split_that_cuts_a_group(plant):
    plant.function(
        _is_priors,
        lambda right, seed, total, size, groups: np.resize(right(seed, total, size, None), len(groups)),
    )


@caught_by(checks.n_counts_groups)
def n_counts_a_groups_rows(plant):
    plant.method(Sample, "n", lambda _, sample: len(sample.counted))


@caught_by(checks.a_pass_gives_one_trial_for_each_group)
def the_trials_count_a_groups_rows(plant):
    def added_up(right, sample, sums, outputs):
        count = right(sample, sums, outputs)
        rows_per_group = len(sample.counted) // sample.n
        return count._replace(errors=count.errors * rows_per_group, trials=count.trials * rows_per_group)

    plant.method(Sample, "added_up", added_up)


@caught_by(checks.n_counts_one_class)
def n_counts_all_the_classes_for_one_classs_error(plant):
    plant.method(Sample, "n", lambda _, sample: len(sample.rows))


@caught_by(checks.a_dataset_that_changes_is_refused)
def a_datasets_second_reading_taken_on_trust(plant):
    plant.method(IndexedDataset, "_read_again", lambda _, dataset, row: dataset._read(row).features)


@caught_by(checks.features_are_those_of_the_encoder_that_was_asked)
def cached_features_taken_for_those_of_other_weights(plant):
    plant.function(
        encode_in_chunks, lambda right, encode, computation, *rest: right(encode, "any encoder", *rest)
    )


# The prior, and the cost of choices


@caught_by(checks.trained_weights_are_no_initialisation)
def trained_weights_accepted_as_an_initialisation(plant):
    plant.function(_check_key_matters, lambda *_: None)


@caught_by(checks.a_changed_prior_is_refused)
def trained_weights_swapped_into_a_prior(plant):
    plant.method(nv.Prior, "fingerprint", lambda right, prior: right(prior.resealed()))


@caught_by(checks.the_bound_is_mpmaths)
def the_cost_of_choosing_a_variance_dropped(plant):
    plant.method(nv.VarianceGrid, "cost", lambda *_: 0.0)


@caught_by(checks.the_bound_is_mpmaths)
def the_cost_of_choosing_among_candidates_dropped(plant):
    plant.method(nv.Prior, "fixed_cost", lambda right, prior: right(prior) - math.log(prior.candidates))


@caught_by(checks.a_holdout_is_the_binomial_limit)
def the_cost_of_choosing_among_candidates_dropped_from_a_holdout(plant):
    plant.method(Holdout, "selection_cost", lambda *_: 0.0)


@caught_by(checks.tapers_are_charged)
def the_cost_of_choosing_a_taper_dropped(plant):
    plant.method(nv.Taper, "cost", lambda *_: 0.0)


@caught_by(checks.draws_are_charged)
def the_cost_of_choosing_a_draw_dropped(plant):
    plant.method(
        SingleDraw, "selection_cost", lambda _, kind, prior, index, details: prior.selection_cost(index)
    )


@caught_by(checks.a_search_space_is_charged_in_full)
def a_search_space_charged_below_its_size(plant):
    plant.method(nv.SearchSpace, "candidates", lambda _, space: space.least)


# KL


@caught_by(checks.kl_is_that_of_the_drawn_weights)
def a_layer_left_out_of_kl(plant):
    plant.method(
        nv.Posterior, "kl", lambda right, posterior: right(replace(posterior, blocks=posterior.blocks[1:]))
    )


@caught_by(checks.kl_is_that_of_the_drawn_weights)
def a_bias_left_out_of_kl(plant):
    def kl(right, block):
        has_bias_row = block.slot.bias is not None and block.basis is None
        return right(replace(block, shift=np.asarray(block.shift)[:-1]) if has_bias_row else block)

    plant.method(Block, "kl", kl)


@caught_by(checks.kl_is_that_of_the_drawn_weights, checks.a_skewed_basis_is_refused)
def a_basis_that_is_not_orthonormal_and_no_check_of_it(plant):
    def skewed(right, *arguments):
        basis = np.asarray(right(*arguments))
        return jnp.asarray(basis + np.roll(basis, 1, axis=1) / 2)

    plant.method(nv.Eigenbasis, "of_dense_layer", skewed)
    plant.method(Block, "check", lambda *_: None)


# The arithmetic


@caught_by(checks.the_bound_is_mpmaths)
def delta_spent_twice(plant):
    plant.method(Figures, "setting", lambda right, figures: right(figures)._replace(delta=figures.delta))


@caught_by(checks.statements_share_delta)
def delta_not_shared_among_two_statements(plant):
    plant.function(
        certify_as, lambda right, *arguments, delta, **options: right(*arguments, delta=2 * delta, **options)
    )


@caught_by(checks.classes_share_delta)
def delta_not_shared_among_the_classes_of_a_balanced_error(plant):
    def strata(right, figures):
        return [
            replace(stratum, delta=figures.delta, delta_monte_carlo=figures.delta_monte_carlo)
            for stratum in right(figures)
        ]

    plant.method(Figures, "strata", strata)


@caught_by(checks.a_holdout_of_groups_is_chernoffs_bound)
def the_binomial_limit_for_groups(plant):
    plant.function(holdout_inequality, lambda *_: BINOMIAL)


@caught_by(checks.disagreement_adds_a_binomial_limit_to_the_surrogates_bound)
def the_surrogates_delta_spent_again_on_the_disagreements(plant):
    plant.function(_surrogate_of, lambda right, stated: replace(right(stated), delta=0.0))


@caught_by(checks.disagreement_adds_a_binomial_limit_to_the_surrogates_bound)
def the_surrogates_bound_left_out(plant):
    plant.function(_surrogate_of, lambda right, stated: replace(right(stated), bound=0.0))


@caught_by(checks.a_tie_disagrees)
def a_tie_that_agrees_with_the_surrogate(plant):
    plant.function(_answers, lambda right, evaluation: np.maximum(right(evaluation), 0))


@caught_by(checks.the_bound_is_mpmaths, checks.a_printed_bound_never_flatters)
def the_bound_rounded_down(plant):
    def rounded_down(_, value, decimals):
        return Decimal(repr(float(value))).quantize(Decimal(10) ** -decimals, ROUND_FLOOR)

    plant.function(rounded_up, rounded_down)


@caught_by(checks.kl_inverse_is_never_below_mpmaths)
def kl_inverse_rounded_down(plant):
    shrunk = 1 - 96 * np.finfo(float).eps
    plant.function(kl_inverse_by_bisection, lambda right, *arguments: right(*arguments) * shrunk)


@pytest.mark.parametrize("check", dict.fromkeys(check for _, check in FAULTS))
def test_the_check_holds_without_a_fault(check):
    check()


@pytest.mark.parametrize(("fault", "check"), FAULTS)
def test_the_fault_is_caught(fault, check, monkeypatch):
    # Other checks share this posterior, so it must be made before any fault is planted.
    checks.linear_posterior()
    fault(Planter(monkeypatch))
    with pytest.raises(AssertionError):
        check()
