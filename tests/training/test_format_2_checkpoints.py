"""Checkpoints of release 0.2. If a test here fails, mend the code and leave the files alone."""

import json
import shutil

import jax
import numpy as np
import pytest

import nonvacuous as nv
from tests.support import ROOT

pytestmark = pytest.mark.versions

FIXTURES = ROOT / "tests/fixtures/format-2-checkpoints"
# Whole numbers, which every processor multiplies to the same bits.
X = np.float32(np.random.default_rng(0).integers(-40, 41, size=(100, 4))) / 16
DATA = X, X[:, 0] > X[:, 1]
GROUPS = np.arange(100) // 2
WEIGHTS = {"front": np.eye(4) + np.eye(4, k=1), "head": np.full((4, 1), 0.125)}
JOBS = {
    "sgd": ("train", {}),
    "prior": ("learn", {}),
    "grouped-prior": ("learn", {"groups": GROUPS}),
    "fit": ("fit", {}),
    "grouped-fit": ("fit", {"groups": GROUPS}),
    "balanced-fit": ("fit", {"risk": nv.risks.balanced_error()}),
}


def apply(params, x):
    return x @ params["front"] @ params["head"]


def job(name, **changes):
    """The trained weights, as one vector."""
    function, options = JOBS[name]
    options = {"key": jax.random.key(0), "batch_size": 10, "epochs": 40} | options | changes
    prior = nv.Prior.declared(WEIGHTS, frozen=["front"])
    if function == "train":
        weights = nv.train(apply, prior, DATA, **options)[0]
    elif function == "learn":
        weights = nv.Prior.learn(apply, DATA, start=prior, decay=1, **options).mean
    else:
        weights = nv.fit(apply, prior, DATA, basis=None, **options)[0].mean
    return np.ravel(weights["head"])


@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_to_what_that_release_would_have_reached(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    updates = []
    weights = job(name, checkpoint=folder, progress=updates.append)
    assert 0 < updates[0].done < updates[0].total
    assert weights == pytest.approx(json.loads((FIXTURES / "weights.json").read_text())[name], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("prior", {"groups": GROUPS}),
        ("grouped-prior", {"groups": None}),
        ("grouped-prior", {"groups": np.arange(100) % 50}),
        ("fit", {"groups": GROUPS}),
        ("balanced-fit", {"risk": nv.risks.error()}),
    ],
)
def test_other_groups_or_another_risk_are_refused_and_the_file_stays(name, changes, tmp_path):
    (file,) = shutil.copytree(FIXTURES / name, tmp_path / name).iterdir()
    with pytest.raises(nv.InputError, match="is from another run"):
        job(name, checkpoint=file.parent, **changes)
    assert file.read_bytes() == (FIXTURES / name / file.name).read_bytes()
