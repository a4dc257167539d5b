import dataclasses
import json
import pickle
import re
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import nonvacuous as nv
from nonvacuous import deterministic
from nonvacuous.checks.overlap import overlap_beyond_chance, row_hashes
from nonvacuous.report import report_page
from tests.runs.support import restate
from tests.support import SMALL, Built, blobs, diagonal, forge

KEY = jax.random.key(0)
LINEAR = nv.MLP(())
FRESH = blobs(500, seed=1)[0]


def linear(kernel, bias=0.0):
    return {"params": {"Dense_0": {"kernel": np.float32(kernel)[:, None], "bias": np.float32([bias])}}}


WEIGHTS = linear([-1, 0.3, 1.5, 0, 0, 0])


@pytest.fixture(scope="module")
def surrogate(run, prior, data):
    return nv.Run(nv.certify(SMALL, prior, run.posterior, data, key=KEY, delta=0.025), run.posterior)


@pytest.fixture(scope="module")
def made(surrogate):
    return deterministic.disagreement(LINEAR, WEIGHTS, surrogate, FRESH, key=KEY)


@pytest.fixture
def folder(made, tmp_path):
    made.save(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("candidates", [1, 7])
def test_the_bound_is_a_sum_at_two_shares_of_delta(surrogate, candidates):
    stated = deterministic.disagreement(
        LINEAR, WEIGHTS, surrogate, FRESH, key=KEY, candidates=candidates
    ).certificate
    count = stated.disagreements
    limit = stats.beta.isf(0.01 / candidates, count + 1, 500 - count)
    assert 0 <= stated.bound - surrogate.certificate.bound - limit < 2e-6
    assert (stated.unlabelled, stated.delta, stated.warnings) == (500, 0.035, ())


def test_the_trained_network_never_becomes_a_prior_by_accident(made, folder, data):
    for run in (made, nv.load(folder)):
        zeros = [np.zeros(1), np.zeros((6, 1))]
        posterior = diagonal(run.prior, zeros, zeros, index=50)
        with pytest.raises(nv.InputError, match="is its trained network"):
            nv.certify(LINEAR, run.prior, posterior, data, key=KEY)
        with pytest.raises(nv.InputError, match="is its trained network"):
            deterministic.holdout(LINEAR, run.prior, data)
    declared = deterministic.holdout(LINEAR, nv.Prior.declared(made.params), data)
    assert "as its author declared" in declared.certificate.assumptions[-1]


def test_each_input_gets_one_fresh_draw(data):
    prior = nv.Prior.declared(linear([-1, 1, 0, 0, 0, 0]))
    posterior = diagonal(prior, [np.zeros(1), np.zeros((6, 1))], [np.zeros(1), np.zeros((6, 1))], index=50)
    run = nv.Run(nv.certify(LINEAR, prior, posterior, data, key=KEY, delta=0.01, trials=1), posterior)
    mean, deviation = FRESH[:, 1] - FRESH[:, 0], np.sqrt(np.exp(-1) * (1 + np.sum(FRESH**2, axis=1)))
    chances = stats.norm.cdf(-np.sign(FRESH[:, :3] @ [-1, 0.3, 1.5]) * mean / deviation)
    counts = [
        deterministic.disagreement(LINEAR, WEIGHTS, run, FRESH, key=key).certificate.disagreements
        for key in jax.random.split(KEY, 12)
    ]
    spread = np.sqrt(np.sum(chances * (1 - chances)))
    assert abs(np.mean(counts) - chances.sum()) < 4 * spread / 12**0.5
    assert 0.5 < np.std(counts, ddof=1) / spread < 1.5


@pytest.mark.parametrize("output", [0.0, np.nan, -np.inf])
def test_a_tie_or_an_output_that_is_not_finite_disagrees(data, output):
    def model(params, x):
        return jnp.where(x[:, :1] > 0, output, x @ params[0])

    run = deterministic.holdout(LINEAR, nv.Prior.declared(WEIGHTS), data, delta=0.01)
    stated = deterministic.disagreement(model, [WEIGHTS["params"]["Dense_0"]["kernel"]], run, FRESH, key=KEY)
    assert stated.certificate.disagreements == np.sum(FRESH[:, 0] > 0)


def test_it_is_saved_loaded_verified_explained_and_used(made, folder, data):
    again = nv.load(folder)
    assert (again.certificate, again.surrogate.certificate) == (made.certificate, made.surrogate.certificate)
    jax.tree.map(np.testing.assert_array_equal, again.params, WEIGHTS)
    record = json.loads((folder / "certificate.json").read_text())
    assert (record["surrogate"]["delta"], record["unlabelled"]) == (0.025, 500)
    verdict = nv.verify(folder, data=data, unlabelled=FRESH)
    assert verdict
    assert verdict.assumptions == made.certificate.assumptions
    assert nv.verify(folder, unlabelled=FRESH).status == "partial"
    terms = re.findall(r"  ([\d.]+)(?:  #*)?$", again.certificate.explain(), re.MULTILINE)
    assert sum(map(float, terms)) == pytest.approx(record["bound"], abs=2e-4)
    assert "The surrogate's bound" in again.certificate.explain()
    assert "unlabelled=" in report_page(folder)
    np.testing.assert_array_equal(
        deterministic.predict(LINEAR, again, FRESH), FRESH[:, :3] @ [-1, 0.3, 1.5] > 0
    )


def test_two_models_of_the_users_own_take_the_inputs_in_their_own_shapes(data, tmp_path):
    square = Built(lambda x: nn.Dense(2)(x[:, 0] + x[:, 1] * 0))
    images, flat = (data[0].reshape(-1, 2, 3), data[1]), Built(lambda x: nn.Dense(1)(x))
    prior = nv.Prior.at_init(square, KEY, input_shape=(2, 3))
    run = deterministic.holdout(square, prior, images, delta=0.01)
    runs = [
        deterministic.disagreement(flat, WEIGHTS, run, x, key=KEY, surrogate_model=square)
        for x in (FRESH, FRESH.reshape(-1, 2, 3))
    ]
    theirs = square.apply(prior.mean, FRESH.reshape(-1, 2, 3)).argmax(axis=1)
    assert runs[0].certificate == runs[1].certificate
    assert runs[0].certificate.errors == np.sum(theirs != (FRESH[:, :3] @ [-1, 0.3, 1.5] > 0))
    other = Built(lambda x: nn.Dense(2)(x[:, 1]))
    with pytest.raises(nv.InputError, match="certified with another model"):
        deterministic.disagreement(other, prior.mean, run, FRESH, key=KEY)
    with pytest.raises(nv.InputError, match="An unlabelled input is"):
        deterministic.disagreement(
            LINEAR, WEIGHTS, run, FRESH.reshape(-1, 3, 2), key=KEY, surrogate_model=square
        )
    runs[0].save(tmp_path)
    assert nv.verify(tmp_path, model=flat, surrogate_model=square, data=images, unlabelled=FRESH)


def test_inputs_from_the_surrogates_examples_are_refused(surrogate, data):
    mixed = np.concatenate([FRESH[30:], data[0][:30].astype(np.float64)])
    with pytest.raises(nv.InputError, match=r"^30 of the 500 unlabelled inputs occur"):
        deterministic.disagreement(LINEAR, WEIGHTS, surrogate, mixed, key=KEY, independent=True)


def test_a_stored_surrogate_has_no_hashes_of_its_rows_and_asks_for_them(surrogate, made, data, tmp_path):
    surrogate.save(tmp_path)
    unpickled = nv.Run(pickle.loads(pickle.dumps(surrogate.certificate)), surrogate.posterior)
    for run in (nv.load(tmp_path), unpickled):
        assert run.certificate.row_hashes is None
        with pytest.raises(nv.InputError, match="as data="):
            deterministic.disagreement(LINEAR, WEIGHTS, run, FRESH, key=KEY)
    with pytest.raises(nv.InputError, match="403 of the 403"):
        deterministic.disagreement(LINEAR, WEIGHTS, run, data[0], key=KEY, data=data)
    with pytest.raises(nv.InputError, match="not the surrogate's examples"):
        deterministic.disagreement(LINEAR, WEIGHTS, run, FRESH, key=KEY, data=blobs(403, seed=2))
    again = deterministic.disagreement(LINEAR, WEIGHTS, run, FRESH, key=KEY, data=data)
    assert again.certificate == made.certificate


def test_verify_finds_inputs_that_the_surrogate_saw(surrogate, data, tmp_path):
    blind = dataclasses.replace(surrogate.certificate, row_hashes=np.zeros(403, np.uint64))
    run = deterministic.disagreement(LINEAR, WEIGHTS, nv.Run(blind, surrogate.posterior), data[0], key=KEY)
    run.save(tmp_path)
    verdict = nv.verify(tmp_path, data=data, unlabelled=data[0])
    assert verdict.status == "partial"
    assert "403 of the 403" in str(verdict)
    assert str(run.certificate.bound) not in str(verdict)


def test_the_command_verifies_it_from_files(folder, data, command):
    np.savez("examples.npz", x=data[0], y=data[1])
    np.savez("other.npz", FRESH[::-1])
    np.save("fresh.npy", np.float64(FRESH).reshape(-1, 2, 3))
    arguments = ["verify", folder, "--data", "examples.npz"]
    assert command(*arguments)[0] == 3
    files = ["fresh.npy", "other.npz"]
    assert [command(*arguments, "--unlabelled", each)[0] for each in files] == [0, 1]


def test_a_file_that_holds_no_inputs_is_named(folder, command, tmp_path):
    np.savez("two.npz", a=FRESH, b=FRESH)
    np.save("pickled.npy", np.array([{}]))
    np.save("short.npy", FRESH)
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:500])
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    for name in ("two.npz", "pickled.npy", "short.npy", "table.csv", "absent.npy"):
        status, _, message = command("verify", folder, "--unlabelled", name)
        assert (status, name in message, "Traceback" in message) == (2, True, False)
    status, _, message = command("verify", folder / "surrogate", "--unlabelled", "two.npz")
    assert (status, "no run by disagreement" in message) == (2, True)


def test_a_loaded_surrogate_whose_examples_are_copies_is_refused(data):
    copies = tuple(each[np.arange(403) // 4] for each in data)
    run = deterministic.holdout(LINEAR, nv.Prior.declared(WEIGHTS), copies, delta=0.01, independent=True)
    declared = deterministic.disagreement(LINEAR, WEIGHTS, run, FRESH, key=KEY, data=copies)
    assert any("the author's word" in each for each in declared.certificate.assumptions)
    unchecked = nv.Run(dataclasses.replace(run.certificate, independent=False), run.subject)
    with pytest.raises(nv.InputError, match="surrogate's examples do not seem"):
        deterministic.disagreement(LINEAR, WEIGHTS, unchecked, FRESH, key=KEY, data=copies)


@pytest.mark.parametrize("values", [2, 3, 4, 6, 10])
def test_discrete_inputs_are_refused_only_beyond_chance(values):
    rng = np.random.default_rng(values)
    for known in (50, 2000, 2950):
        hashes = row_hashes(rng.geometric(1.5 / values, size=(3000, 6)).astype(np.float32))
        assert overlap_beyond_chance(hashes[known:], hashes[:known]) == 0
    assert overlap_beyond_chance(hashes[:1500], hashes[:1500]) == 1500


def test_what_the_inequality_does_not_cover_is_refused(surrogate, run, prior, data):
    def refused(message, model=LINEAR, params=WEIGHTS, by=surrogate, x=FRESH, **options):
        with pytest.raises(nv.InputError, match=message):
            deterministic.disagreement(model, params, by, x, key=KEY, **options)

    own = nv.Prior.declared(WEIGHTS)
    for other in ({"risk": nv.risks.balanced_error()}, {"groups": np.arange(403) // 2}):
        refused("plain error", by=deterministic.holdout(LINEAR, own, data, delta=0.01, **other))
    refused("kind must be", by=deterministic.vote(SMALL, prior, run.posterior, data, key=KEY, members=3))
    refused("leaves none", by=run)
    refused("on a table", by=dataclasses.replace(surrogate, encoding=object()))
    refused("must be an nv.Run", by=surrogate.certificate)
    refused("not that of", by=nv.Run(dataclasses.replace(surrogate.certificate, bound=0.01), run.posterior))
    refused(
        "not that of",
        by=nv.Run(
            surrogate.certificate, dataclasses.replace(run.posterior, blocks=run.posterior.blocks[::-1])
        ),
    )
    refused("that very model", surrogate_model=nv.MLP((8,), scale=2))
    refused("3 classes", model=(three := nv.MLP((), 3)), params=three.init(KEY, FRESH))
    refused("An unlabelled input is", x=FRESH[:, :5])
    refused("without labels", x=blobs(50))


def test_fewer_disagreements_with_consistent_arithmetic_fail(folder, data):
    restate(folder, lambda record: record.update(errors=0, disagreements=0))
    assert "FAILED  Disagreements" in str(nv.verify(folder, data=data, unlabelled=FRESH))


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record.update(disagreements=0),
        lambda record: record.update(bound=record["surrogate"]["bound"]),
        lambda record: record["surrogate"].update(bound=0.001),
        lambda record: record["surrogate"].update(delta=0.02),
        lambda record: record.update(surrogate=None),
        lambda record: record.update(delta=0.025),
    ],
)
def test_a_forged_figure_fails(folder, edit):
    forge(folder, edit)
    assert nv.verify(folder).status == "failed"


def test_a_surrogate_that_is_forged_too_or_missing_fails(folder, made):
    forge(folder / "surrogate", lambda record: record.update(bound=0.001))
    restate(folder, lambda record: record["surrogate"].update(bound=0.001))
    assert "FAILED  Surrogate's Bound" in str(nv.verify(folder))
    for read in (nv.load_summary, report_page):
        with pytest.raises(nv.DamagedRunError):
            read(folder)
    shutil.rmtree(folder / "surrogate")
    assert nv.verify(folder).status == "failed"
    with pytest.raises(nv.InputError, match="surrogate="):
        nv.Run(made.certificate, made.subject).save(folder, overwrite=True)


@pytest.mark.parametrize(("width", "decimals"), [(3, 3), (30, 4), (30, 5), (784, 5)])
def test_inputs_that_lost_some_decimals_are_still_known(width, decimals):
    x, fresh = np.random.default_rng(0).normal(size=(2, 400, width))
    assert overlap_beyond_chance(row_hashes(x.round(decimals)), row_hashes(x)) > 30
    assert overlap_beyond_chance(row_hashes(fresh.round(decimals)), row_hashes(x)) == 0


def test_exact_copies_are_known_where_rounding_makes_all_rows_alike():
    x = 1000 + np.random.default_rng(0).random((800, 2))
    assert overlap_beyond_chance(row_hashes(x[:400]), row_hashes(x[:400])) == 400
    assert overlap_beyond_chance(row_hashes(x[400:]), row_hashes(x[:400])) == 0
