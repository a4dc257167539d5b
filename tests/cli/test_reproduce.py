import json
import shutil

import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import nonvacuous as nv
from tests.support import ROOT, true_bound

FILES = {"certificate.json", "history.json", "prior.safetensors", "posterior.safetensors"}
QUICK = ["--sgd-epochs", "1", "--steps", "220", "--trials", "1"]


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_reproduce_then_verify_on_real_mnist(command, tmp_path):
    out = tmp_path / "[red]my runs"
    status, printed, progress = command("reproduce", "t-600", *QUICK, "--out", out)
    certificate = nv.load(out / "T-600").certificate
    assert status == 0
    assert 0.12 < true_bound(certificate) <= certificate.bound < 0.25
    assert certificate.guarantee in printed
    assert all(text in printed for text in ("published", "0.161", "471,601", "(changed)", "[red]my runs"))
    assert "Monte Carlo 100%" in progress
    assert {path.name for path in (out / "T-600").iterdir()} == FILES

    before = (out / "T-600/certificate.json").read_text()
    status, again, message = command("reproduce", *QUICK, "--out", out)
    assert (status, again) == (0, printed)
    assert "kept" in message
    assert "SGD" not in message
    status, printed, message = command("reproduce", "T-1200", "T-600", "--out", out)
    assert (status, printed) == (2, "")
    assert "--overwrite" in message
    assert [path.name for path in out.iterdir()] == ["T-600"]

    status, printed, _ = command("verify", out / "T-600")
    assert status == 0
    assert f"Verified. {certificate.guarantee}" in printed
    record = json.loads(before)
    record["notes"]["test_error"] = 0.001
    (out / "T-600/certificate.json").write_text(json.dumps(record))
    status, printed, _ = command("verify", out / "T-600")
    assert status == 1
    assert "changed after it was written" in printed


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_a_run_of_format_1_finishes_and_is_kept_with_its_settings(command, tmp_path):
    folder = tmp_path / "runs/paper/T-600"
    shutil.copytree(ROOT / "tests/fixtures/format-1-checkpoints/paper", folder / "unfinished-run")
    arguments = ["reproduce", "--recipe", "paper", "--sgd-epochs", 0, "--steps", 0, "--trials", 1]
    status, printed, message = command(*arguments, "--overwrite")
    assert status == 0
    assert "(changed)" in printed
    # With no training the mean is the prior's, and each variance is the size of its weight.
    run = nv.load(folder)
    ratio = np.maximum(np.abs(np.float64(ravel_pytree(run.prior.mean)[0])), 1e-10)
    ratio /= np.exp(float(run.posterior.prior_log_variance))
    assert run.certificate.kl == pytest.approx(np.sum(ratio - 1 - np.log(ratio)) / 2, rel=1e-5)
    assert run.notes["changed"] == ["sgd_epochs", "start_deviation", "start_variance", "steps", "trials"]

    status, again, message = command(*arguments)
    assert (status, again) == (0, printed)
    assert "kept" in message
    assert command(*arguments, "--seed", 1)[0] == 2

    # Today's recipe replaces it, and starts each standard deviation at twice the size of its weight.
    assert command(*arguments, "--overwrite")[0] == 0
    run = nv.load(folder)
    stated = run.certificate
    prior_variance = np.exp(float(run.posterior.prior_log_variance))
    ratio = np.maximum(4 * np.float64(ravel_pytree(run.prior.mean)[0]) ** 2, 1e-10) / prior_variance
    assert prior_variance == pytest.approx(np.exp(-6), rel=0.005)
    assert stated.kl == pytest.approx(np.sum(ratio - 1 - np.log(ratio)) / 2, rel=1e-5)
    assert (stated.delta, stated.delta_monte_carlo, stated.constants) == (0.035, 0.01, "dziugaite-roy")
    assert (stated.sampler, stated.bound) == ("local", 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reproduce", "T-[601]"], "Unknown column 'T-[601]'. Choose from: T-600,"),
        (["reproduce", "--recipe", "loose"], "Unknown recipe"),
        (["reproduce", "--longer"], "--longer is a schedule of --recipe paper"),
        (["reproduce", "R-600", "--recipe", "paper", "--longer"], "for the T columns"),
        (["reproduce", "--delta", "1.5"], "delta must lie"),
        (["reproduce", "--delta", "nan"], "delta must lie"),
        (["reproduce", "--seed", "-1"], "seed"),
        (["reproduce", "--seed", 2**32], "seed"),
        (["reproduce", "--trials", "0"], "trials"),
        (["reproduce", "--trials", 10**20], "at most"),
        (["reproduce", "--data-dir", "nowhere"], "nowhere is not a folder"),
        (["verify", "nowhere"], "not a run folder"),
    ],
)
def test_bad_input_gives_one_message_and_no_certificate(command, tmp_path, arguments, cause):
    status, printed, message = command(*arguments)
    assert (status, printed, message.count("Error:")) == (2, "", 1)
    assert cause in message
    assert not list(tmp_path.rglob("certificate.json"))


def test_a_column_that_diverges_does_not_stop_the_next(command, monkeypatch):
    def diverge(column, recipe, **options):
        raise nv.DivergenceError("Training diverged.")

    monkeypatch.setattr(nv, "reproduce", diverge)
    status, printed, message = command("reproduce", "T-600", "T-1200")
    assert (status, printed) == (2, "")
    assert "Training diverged. Nothing was saved for T-600." in message
    assert "Nothing was saved for T-1200." in message


def test_longer_asks_for_the_authors_schedule(command, monkeypatch):
    asked = {}

    def note(column, recipe, **options):
        asked.update(options)
        raise nv.InputError("That is all.")

    monkeypatch.setattr(nv, "reproduce", note)
    command("reproduce", "--recipe", "paper", "--longer")
    assert (asked["optimizer"], asked["steps"]) == ("rmsprop-early", 1000 * 550)


def test_a_damaged_data_file_is_named(command, tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_text("<html>403</html>")
    status, _, message = command("reproduce", "--data-dir", tmp_path)
    assert status == 2
    assert "train-images-idx3-ubyte.gz" in message
