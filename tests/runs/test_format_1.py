"""Run folders from the first release. If a test here fails, mend the code and leave the folders alone."""

import hashlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import nonvacuous as nv
from tests.runs.support import is_verified_but_for_its_seed

pytestmark = pytest.mark.versions

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
# Each run's kind, bound, epochs and data.
RUNS = {
    "isotropic": ("stochastic", 0.277665, 3, "points.npz"),
    "dropout-frozen": ("stochastic", 0.358785, 3, "points.npz"),
    "filter-bank": ("stochastic", 0.346409, 4, "images.npz"),
    "table": ("stochastic", 0.440069, 8, "table.csv"),
    "cnn-single-draw": ("single-draw", 0.38008, 4, "images.npz"),
    "implicit-vote": ("vote", 0.525266, 3, "points.npz"),
    "structured-occam": ("occam", 0.504162, 3, "points.npz"),
    "float16-occam": ("occam", 7.446562, 0, "points.npz"),
    "margin": ("margin", 5.45289, 3, "points.npz"),
    "learnt-holdout": ("holdout", 0.080651, 0, "points.npz"),
}


def data_of(name):
    path = FIXTURES / RUNS[name][-1]
    if path.suffix == ".csv":
        return path
    with np.load(path) as arrays:
        return arrays["x"], arrays["y"]


def test_the_files_are_those_first_written():
    paths = sorted((path for path in FIXTURES.rglob("*") if path.is_file()), key=Path.as_posix)
    stored = (path for path in paths if path.suffix in (".json", ".safetensors", ".bin", ".npz", ".csv"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, stored))).hexdigest()
    assert digest == "ceda75385b2509eb3921a7a177226c26800e6abd5cbacec00bf32efb87f90b6f"
    assert {path.parent.name for path in FIXTURES.glob("*/certificate.json")} == RUNS.keys()


@pytest.mark.parametrize("name", RUNS)
def test_each_loads_whole(name):
    run, (kind, bound, epochs, _) = nv.load(FIXTURES / name), RUNS[name]
    assert (run.certificate.kind, run.certificate.bound, len(run.history)) == (kind, bound, epochs)
    assert run.certificate.implied_bound() == bound
    assert run.history == json.loads((FIXTURES / name / "history.json").read_bytes())
    if name != "table":
        assert (run.notes, run.encoding) == ({"name": name, "nested": {"λ": [1, 0.5, None]}}, None)
    assert str(run.certificate).startswith("With probability at least 96.5%")
    assert run.certificate.explain()


def test_each_sort_of_prior_keeps_its_parts():
    priors = {name: nv.load(FIXTURES / name).prior for name in RUNS}
    assert [layer.taper for layer in priors["structured-occam"].layers] == [
        nv.Taper(2, 2, (2, 3)),
        nv.Taper(),
    ]
    assert priors["structured-occam"].candidates == 3
    assert (priors["learnt-holdout"].split.total, priors["learnt-holdout"].split.size) == (200, 100)
    assert priors["implicit-vote"].scales.keys() == {0, 1, 2, 3}
    assert (priors["dropout-frozen"].dropout, priors["dropout-frozen"].frozen) == (0.1, (0,))


def test_the_table_keeps_its_encoding_and_settings():
    run = nv.load(FIXTURES / "table")
    assert (run.notes["seed"], run.notes["recipe"]["hidden"]) == (0, [4])
    assert (run.encoding.label, run.encoding.classes) == ("label", ("ash", "elm", "oak"))
    length, weight, colour = run.encoding.columns
    assert (length.name, length.centre, length.mark, weight.flag) == ("Länge", 3.1685, ",", True)
    assert colour.values == ("blue", "green", "red")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_each_is_verified_with_its_data(name):
    verification = nv.verify(FIXTURES / name, data=data_of(name), key=jax.random.key(0))
    assert is_verified_but_for_its_seed(verification), str(verification)
    assert "Error" in [check.name for check in verification.checks]
