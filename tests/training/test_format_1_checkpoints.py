"""Checkpoints from the first release. If a test here fails, mend the code and leave the files alone."""

import json
import shutil

import jax
import numpy as np
import pytest

import nonvacuous as nv
from nonvacuous import variants
from tests.support import ROOT

pytestmark = pytest.mark.versions

FIXTURES = ROOT / "tests/fixtures/format-1-checkpoints"
# Whole numbers, which every processor multiplies to the same bits.
X = np.arange(400, dtype=np.float32).reshape(100, 4) ** 2 % 7 - 2
DATA = X, X[:, 0] > X[:, 1]
WEIGHTS = {"front": np.eye(4) + np.eye(4, k=1), "head": np.full((4, 1), 0.125)}


def apply(params, x):
    return x @ params["front"] @ params["head"]


def job(name, **options):
    """The trained weights, as one vector."""
    structure = {"front": nv.Taper(units=2)} if name == "structured" else None
    prior = nv.Prior.declared(WEIGHTS, frozen=["front"] if name == "front" else [], structure=structure)
    prior = variants.with_dropout(prior, 0.1) if name == "dropout" else prior
    options |= {"key": jax.random.key(0), "batch_size": 10, "epochs": 4}
    if name == "sgd":
        weights = nv.train(apply, prior, DATA, **options)[0]
    elif name == "prior":
        weights = nv.Prior.learn(apply, DATA, start=prior, decay=1, **options).mean
    else:
        weights = nv.fit(apply, prior, DATA, basis=None, **options)[0].mean
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(weights)])


@pytest.mark.parametrize("name", ["sgd", "prior", "fit", "front", "structured", "dropout"])
def test_it_resumes_to_what_that_release_would_have_reached(name, tmp_path):
    folder, updates = shutil.copytree(FIXTURES / name, tmp_path / name), []
    weights = job(name, checkpoint=folder, progress=updates.append)
    assert updates[0].done > 0
    assert weights == pytest.approx(json.loads((FIXTURES / "weights.json").read_text())[name], abs=1e-3)


@pytest.mark.parametrize("name", ["sgd", "prior", "fit"])
@pytest.mark.parametrize(
    "newer",
    # With a group for each row, the prior has as many rows as it had then, and each weighs the same.
    [{"groups": np.arange(100)}, {"groups": np.arange(100) // 2}, {"risk": nv.risks.balanced_error()}],
    ids=["single rows", "pairs", "risk"],
)
def test_a_setting_that_it_lacks_has_its_old_value_and_matches_no_other(name, newer, tmp_path):
    (file,) = shutil.copytree(FIXTURES / name, tmp_path / name).iterdir()
    with pytest.raises(nv.InputError, match="is from another run"):
        job(name, checkpoint=file.parent, **newer)
    assert file.read_bytes() == (FIXTURES / name / file.name).read_bytes()
