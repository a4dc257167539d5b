import dataclasses
import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy

import nonvacuous as nv
from tests.runs.support import restate
from tests.support import ROOT, SMALL, forge

KEY = jax.random.key(5)
FLATTERING = {
    "bound": lambda value: value - 1e-6,
    "kl": lambda value: value * 0.999,
    "selection_cost": lambda value: 0,
    "empirical_error": lambda value: value / 2,
    "errors": lambda value: value - 1,
    "trials": lambda value: value * 2,
    "n": lambda value: value + 1,
    "delta": lambda value: 0.03,
    "delta_monte_carlo": lambda value: 0.01,
    "assumptions": lambda value: [],
}


def failures(verification):
    assert verification.status == "failed"
    assert not verification
    return [check.name for check in verification.checks if check.passed is False]


def test_an_honest_run_is_verified_with_fresh_draws(folder, data):
    verifications = [nv.verify(folder, data=data) for _ in range(3)]
    assert all(verifications)
    assert len({each.checks[-1].detail for each in verifications}) > 1
    assert "tolerance" in str(verifications[0])


def test_without_the_data_it_says_what_it_skipped(folder):
    verification = nv.verify(folder)
    assert verification.status == "partial"
    assert not verification
    assert "Error: not rechecked" in str(verification)


@pytest.mark.parametrize("name", FLATTERING)
def test_an_edited_figure_fails_even_with_a_fresh_checksum(run, folder, name):
    def edit(record):
        record[name] = FLATTERING[name](record[name])

    record = json.loads((folder / "certificate.json").read_text())
    edit(record)
    (folder / "certificate.json").write_text(json.dumps(record))
    assert failures(nv.verify(folder)) == ["Hashes"]
    run.save(folder, overwrite=True)
    forge(folder, edit)
    assert "Hashes" not in failures(nv.verify(folder))


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"kl": 1.0, "kl_by_layer": {"Dense_0": 1.0}}, "KL"),
        ({"kl_by_layer": {"Dense_0": 1.0}}, "KL by layer"),
        ({"selection_cost": 0.0}, "Selection cost"),
        ({"candidates": 2}, "Candidates"),
        ({"errors": 100}, "Error"),
        ({"n": 403 * 373}, "Data"),
        ({"holdout_errors": 0}, "Comparisons"),
        ({"guessing_errors": 403}, "Comparisons"),
        ({"model": {"name": "MLP", "hidden": [10**9], "outputs": 1}}, "Model"),
    ],
)
def test_a_forgery_with_consistent_arithmetic_fails(folder, data, changes, check):
    restate(folder, lambda record: record.update(changes))
    assert failures(nv.verify(folder, data=data, key=KEY)) == [check]


def test_the_stated_example_must_be_the_datas(folder, data):
    forge(folder, lambda record: record["example"].update(shape=[2, 3]))
    assert failures(nv.verify(folder, data=data, key=KEY)) == ["Example"]


def test_a_folders_text_cannot_pass_for_a_verdict(folder):
    forge(folder, lambda record: record["prior"]["grid"].update({"\x1b[2K\x1b[GVerified.": 1}))
    assert all(line.isprintable() for line in str(nv.verify(folder)).split("\n"))


@pytest.mark.parametrize("name", ["prior.safetensors", "posterior.safetensors"])
def test_any_edited_array_fails(folder, name):
    original = safetensors.numpy.load_file(folder / name)
    for label, array in [*original.items(), ("extra", original[min(original)])]:
        edited = array.copy()
        edited.view("u4").flat[-1] ^= 1
        safetensors.numpy.save_file(original | {label: edited}, folder / name)
        assert failures(nv.verify(folder)) == ["Hashes"]


def test_other_data_fails(folder, data):
    verification = nv.verify(folder, data=(data[0], 1 - data[1]))
    assert failures(verification) == ["Data"]
    assert "not about these examples" in str(verification)


def test_an_assumption_that_was_added_is_repeated(run, data, command, tmp_path):
    added = "The scaler was fitted on other rows."
    stated = dataclasses.replace(run.certificate, assumptions=(*run.certificate.assumptions, added))
    nv.Run(stated, run.posterior).save(tmp_path / "run")
    assert nv.verify(tmp_path / "run").assumptions == stated.assumptions
    np.savez("data.npz", x=data[0], y=data[1])
    status, printed, _ = command("verify", "run", "--data", "data.npz")
    assert (status, added in printed) == (0, True)


def test_the_command_reads_groups_from_the_file(prior, data, command):
    groups = np.arange(403) // 2
    nv.deterministic.holdout(SMALL, prior, data, groups=groups).save("run")
    np.savez("grouped.npz", x=data[0], y=data[1], groups=groups.astype(str))
    np.savez("rows.npz", x=data[0], y=data[1])
    np.savez("inputs.npz", x=data[0])
    files = ["grouped.npz", "rows.npz", "inputs.npz"]
    assert [command("verify", "run", "--data", each)[0] for each in files] == [0, 3, 2]


@pytest.mark.parametrize("learnt", [False, True])
def test_pretrained_features_that_were_rounded_otherwise_do_not_fail_an_honest_run(
    run, folder, data, learnt, tmp_path
):
    x, y = data
    prior = nv.Prior.declared(run.posterior.mean, pretrained=nv.pretrained.Pretraining("encoder", "0" * 64))
    if learnt:
        prior = nv.Prior.learn(SMALL, data, key=KEY, start=prior, steps=5, decay=1)
    nv.deterministic.holdout(SMALL, prior, data).save(tmp_path / "head")
    rounded = np.nextafter(x, np.float32(9))

    def status(place, *examples):
        return nv.verify(place, model=SMALL, data=examples, key=KEY).status

    assert status(tmp_path / "head", x, y) == "verified"
    assert status(tmp_path / "head", rounded, y) == "partial"
    assert status(tmp_path / "head", rounded[1:], y[1:]) == "failed"
    assert status(tmp_path / "head", rounded, 1 - y) == "failed"
    assert status(folder, rounded, y) == "failed"


def test_it_says_that_a_priors_learning_is_not_repeated():
    verification = nv.verify(ROOT / "tests/fixtures/format-1/learnt-holdout")
    assert "the prior's learning is not repeated" in str(verification)


def test_few_stated_trials_do_not_mean_few_fresh_ones(folder, data):
    restate(
        folder, lambda record: record.update(trials=403, errors=record["errors"] * 403 // record["trials"])
    )
    assert "in 20,150 fresh trials" in str(nv.verify(folder, data=data, key=KEY))


def test_a_notebook_shows_the_verdict_and_the_guarantee(run, folder):
    shown = []
    for value in (nv.verify(folder), run, run.certificate):
        value._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert shown[0].endswith("Verified only in part.")
    assert run.certificate.guarantee in shown[1] == shown[2]
