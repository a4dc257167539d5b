"""Posteriors that train on a share of the rows, and become priors."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import nonvacuous as nv
from nonvacuous.inputs.examples import Examples
from tests.support import SMALL, blobs, scrambled

KEY = jax.random.key(0)
TINY = nv.MLP((3,))
SHORT = {"key": KEY, "steps": 60, "batch_size": 20}


def moments(posterior):
    """The mean and the covariance of all the weights, from the Jacobian of a draw in its noise."""
    zeros, unravel = ravel_pytree([np.zeros(block.noise_shape, np.float32) for block in posterior.blocks])

    def weights(noise):
        return ravel_pytree(posterior.with_noise(unravel(noise)))[0]

    root = np.float64(jax.jacfwd(weights)(zeros))
    return np.float64(weights(zeros)), root @ root.T


def gaussian_kl(q, p):
    distance = q[0] - p[0]
    ratio = np.linalg.solve(p[1], q[1])
    return (
        np.trace(ratio)
        - len(distance)
        - np.linalg.slogdet(ratio)[1]
        + distance @ np.linalg.solve(p[1], distance)
    ) / 2


@pytest.fixture(scope="module")
def first(prior, data):
    return nv.fit(SMALL, prior, data, share=0.25, **SHORT)[0]


@pytest.mark.parametrize("structure", [None, {"Dense_0": nv.Taper(frequency=3, image=(2, 3), units=2)}])
@pytest.mark.parametrize(
    "choices", [{"basis": nv.Eigenbasis(3, "all")}, {"basis": None}, {"basis": None, "sampler": "weights"}]
)
def test_the_next_kl_is_that_from_the_posterior_itself(structure, choices, data):
    prior = nv.Prior.at_init(TINY, KEY, input_shape=(6,), structure=structure)
    earlier = scrambled(TINY, prior, data, 0.5, **choices)
    for _ in range(2):
        prior = nv.next_prior(earlier, fresh_examples=True)
        later = scrambled(TINY, prior, data, 0.4)
        assert later.kl() == pytest.approx(gaussian_kl(moments(later), moments(earlier)), rel=1e-3)
        np.testing.assert_allclose(ravel_pytree(later.variance)[0], np.diag(moments(later)[1]), rtol=1e-3)
        earlier = later


def test_the_trials_sample_the_same_distribution_by_outputs_and_by_weights(first, data):
    prior = nv.next_prior(first)
    later = scrambled(SMALL, prior, data, 0.5)
    local, whole = (
        nv.certify(SMALL, prior, later, data, key=KEY, sampler=name) for name in ("auto", "weights")
    )
    assert (local.sampler, whole.sampler) == ("local", "weights")
    assert local.empirical_error == pytest.approx(whole.empirical_error, abs=0.008)


@pytest.mark.parametrize(
    "options", [{}, {"groups": np.arange(403) // 3}, {"risk": nv.risks.balanced_error()}]
)
def test_no_row_beyond_the_share_changes_a_bit_of_the_posterior(options, prior, data):
    options = {**SHORT, **options, "basis": nv.Eigenbasis(4, "kernels")}
    one = nv.fit(SMALL, prior, data, share=0.3, **options)[0]
    numbered = np.int32(options["groups"]) if "groups" in options else None
    seen, unseen = one.seen.rows(Examples(data[0], np.int32(data[1])), numbered)
    for rows, is_same in ((unseen, True), (seen[:1], False)):
        x, y = (each.copy() for each in data)
        x[rows] *= -3
        y[rows] = 1
        other = nv.fit(SMALL, prior, (x, y), share=0.3, **options)[0]
        assert (other.fingerprint() == one.fingerprint()) == is_same


def test_each_bound_counts_only_the_rows_that_no_earlier_step_saw(first, data, tmp_path):
    second_prior = nv.next_prior(first)
    second = nv.fit(SMALL, second_prior, data, share=0.5, **SHORT | {"key": jax.random.key(1)})[0]
    third_prior = nv.next_prior(second, grid=nv.VarianceGrid(top=1, step=0.5, size=4, start=0))
    third = nv.fit(SMALL, third_prior, data, **SHORT)[0]
    assert set(third_prior.bound_rows(data)) < set(second_prior.bound_rows(data))
    runs = [
        nv.Run(nv.certify(SMALL, each.prior, each, data, key=KEY), each) for each in (first, second, third)
    ]
    assert [run.certificate.n for run in runs] == [403, 303, 202]
    assert [run.certificate.selection_cost for run in runs] == pytest.approx(np.log([200, 1, 4]))
    for number, run in enumerate(runs):
        run.save(tmp_path / str(number))
        assert nv.verify(tmp_path / str(number), data=data)
        assert nv.flat_record(tmp_path / str(number))["n"] == run.certificate.n
    assert nv.next_prior(nv.load(tmp_path / "1").posterior).fingerprint() == third_prior.fingerprint()
    assert nv.deterministic.single_draw(SMALL, third_prior, third, data, key=KEY).certificate.n == 202


def test_memorised_coin_tosses_get_no_bound_below_a_half():
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(200, 300)).astype(np.float32), rng.uniform(size=200) < 0.5)
    model = nv.MLP(())
    prior = nv.Prior.at_init(model, KEY, input_shape=(300,))
    careless = {"inequality": lambda error, c: error + c / 1000, "key": KEY, "steps": 300}
    memorised = nv.fit(model, prior, data, share=0.5, basis=None, **careless)[0]
    prior = nv.next_prior(memorised)
    assert nv.error_rate(model, prior.mean, data) < 0.35
    same = scrambled(model, prior, data, 0)
    assert nv.certify(model, prior, same, data, key=KEY).bound > 0.5


def test_whatever_could_carry_other_rows_into_a_prior_is_refused(first, run, prior, data):
    following = nv.next_prior(first)
    other_order = nv.fit(SMALL, prior, data, share=0.1, **SHORT | {"key": jax.random.key(1)})[0]
    variances = jax.tree.map(np.ones_like, prior.mean)
    for call, message in [
        (lambda: nv.next_prior(run.posterior), "may have seen all its examples"),
        (lambda: nv.next_prior(nv.fit(SMALL, following, data, **SHORT)[0]), "may have seen all"),
        (lambda: nv.next_prior(nv.fit(SMALL, prior, data, start=first, **SHORT)[0]), "may have seen all"),
        (lambda: nv.fit(SMALL, following, data, share=0.25, **SHORT), "has seen 100 already"),
        (lambda: nv.fit(SMALL, following, blobs(403, seed=1), **SHORT), "other data"),
        (lambda: nv.fit(SMALL, prior, data, share=1, **SHORT), "strictly between 0 and 1"),
        (lambda: nv.fit(SMALL, following, data, start=following.mean, **SHORT), "takes no weights"),
        *(
            (
                lambda given=given: nv.fit(SMALL, prior, data, share=0.2, **given, **SHORT),
                "must not have seen",
            )
            for given in (
                {"start": run.posterior},
                {"start": run.posterior.mean},
                {"start": first},
                {"start": other_order},
                {"variance": variances},
            )
        ),
    ]:
        with pytest.raises(nv.InputError, match=message):
            call()
    assert nv.fit(SMALL, prior, data, share=0.5, start=first, **SHORT)[0].seen.size == 201


def test_a_posterior_in_another_basis_is_refused(first, data):
    prior = nv.next_prior(first)
    later = scrambled(SMALL, prior, data, 0.5)
    rotated = next(block for block in later.blocks if block.basis is not None)
    for basis in (rotated.basis[:, ::-1], None):
        blocks = tuple(
            dataclasses.replace(each, basis=basis) if each is rotated else each for each in later.blocks
        )
        with pytest.raises(nv.InputError, match="must be diagonal in this prior's own axes"):
            nv.certify(SMALL, prior, dataclasses.replace(later, blocks=blocks), data, key=KEY)


def test_fresh_examples_are_a_printed_assumption(run):
    fresh = blobs(300, seed=5)
    prior = nv.next_prior(run.posterior, fresh_examples=True)
    stated = nv.certify(SMALL, prior, scrambled(SMALL, prior, fresh, 0), fresh, key=KEY)
    assert (stated.n, stated.kl) == (300, 0)
    assert any("as its author declared" in each for each in stated.assumptions)
