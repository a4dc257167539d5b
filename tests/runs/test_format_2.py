"""Run folders of release 0.2. If a test here fails, mend the code and leave the folders alone."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous.plots import training_figure
from nonvacuous.report import report_page
from tests.runs.support import is_verified_but_for_its_seed
from tests.support import ROOT

pytestmark = pytest.mark.versions

FIXTURES = ROOT / "tests/fixtures/format-2"
with np.load(FIXTURES / "points.npz") as arrays:
    X, Y, TARGET, FRESH, GROUPS, COPIED = (
        arrays[name] for name in ("x", "y", "target", "fresh", "groups", "copied")
    )
# Each run's bound, and what `verify` needs.
TRUE = {
    "grouped": (0.541982, {"data": (X, Y), "groups": GROUPS}),
    "balanced": (0.415962, {"data": (X, Y)}),
    "regression": (1.227368, {"data": (X, TARGET)}),
    "disagreement": (0.565045, {"data": (X, Y), "unlabelled": FRESH}),
}
VOID = {
    "void-copies": (0.262321, {"data": (X[COPIED], Y[COPIED])}),
    "void-overlap": (0.497012, {"data": (X, Y), "unlabelled": X}),
}
KEY = jax.random.key(0)


def shows(text, bound):
    """Whether the text has this number, to three digits or more, as a share or as a percentage."""
    numbers = np.array(re.findall(r"\d+\.\d+", str(text)), float)
    return bool(np.any(abs(numbers - bound) < 1e-3) or np.any(abs(numbers / 100 - bound) < 1e-3))


@pytest.mark.parametrize("name", TRUE | VOID)
def test_each_loads_whole_and_is_saved_again_in_todays_format(name, tmp_path):
    run = nv.load(FIXTURES / name)
    stated = run.certificate
    assert stated.bound == stated.implied_bound() == (TRUE | VOID)[name][0]
    assert (stated.void, stated.independent, stated.columns) == (name in VOID, False, ())
    assert run.history == json.loads((FIXTURES / name / "history.json").read_bytes())
    assert (run.surrogate or run).notes == {"note": "λ"}
    run.save(tmp_path)
    assert json.loads((tmp_path / "certificate.json").read_bytes())["format"] == 3
    again = nv.load(tmp_path).certificate
    assert (again.bound, again.hashes, again.void) == (stated.bound, stated.hashes, stated.void)


@pytest.mark.parametrize("name", TRUE)
def test_each_true_one_is_verified_with_its_data(name):
    verification = nv.verify(FIXTURES / name, key=KEY, **TRUE[name][1])
    assert is_verified_but_for_its_seed(verification), str(verification)
    assert shows(verification, TRUE[name][0])


@pytest.mark.parametrize("name", VOID)
@pytest.mark.parametrize("with_data", [False, True])
def test_a_void_one_is_verified_only_in_part(name, with_data):
    bound, needed = VOID[name]
    verification = nv.verify(FIXTURES / name, key=KEY, **(needed if with_data else {}))
    assert verification.status == "partial"
    assert "there is no guarantee" in str(verification)
    assert not shows(verification, bound)
    assert not shows(repr(verification), bound)


@pytest.mark.parametrize("name", VOID)
def test_nothing_shows_a_void_ones_number(name, command):
    run = nv.load(FIXTURES / name)
    stated = run.certificate
    status, verified, _ = command("verify", FIXTURES / name)
    assert status == 3
    page = re.sub(r"<style>.*</style>", "", report_page(FIXTURES / name), flags=re.DOTALL)
    for text in (stated, repr(stated), run, stated.guarantee, stated.explain(), verified, page):
        assert "no guarantee" in str(text).lower()
        assert not shows(text, stated.bound)
    with pytest.raises(nv.InputError, match="no bound to draw"):
        training_figure({name: run}, name)


def test_a_void_one_is_no_surrogate():
    run = nv.load(FIXTURES / "void-copies")
    with pytest.raises(nv.InputError, match="cannot be built on"):
        nv.deterministic.disagreement(nv.MLP(()), run.posterior.mean, run, FRESH, key=KEY, delta=0.05)


def test_the_trained_network_of_one_by_disagreement_is_no_prior():
    run = nv.load(FIXTURES / "disagreement")
    with pytest.raises(nv.InputError, match="is its trained network"):
        nv.deterministic.holdout(nv.MLP(()), run.prior, (X, Y))


def test_overwriting_one_removes_its_report_and_its_surrogate(run, tmp_path):
    folder = shutil.copytree(FIXTURES / "disagreement", tmp_path / "run")
    run.save(folder, overwrite=True)
    run.save(tmp_path / "fresh")
    assert {each.name for each in folder.iterdir()} == {each.name for each in (tmp_path / "fresh").iterdir()}
