"""A small, seeded run of each study of coverage, and the committed counts."""

import json
import shutil

import pytest
from scipy import stats

import nonvacuous as nv
from experiments.coverage.run import count
from tests.support import RESULTS

DELTAS = {
    "line": 0.5,
    "coins": 0.5,
    "risks": 0.5,
    "groups": 0.5,
    "gains": 0.5,
    "disagreement": 0.5,
    "monte-carlo": 0.1,
}


def counts_of(folder, study):
    return json.loads((folder / f"{study}.json").read_text())


def too_often_false(folder, study):
    cases = counts_of(folder, study)
    assert len(cases) >= 6
    return [
        name
        for name, case in cases.items()
        if case["false"] > stats.binom(case["runs"], DELTAS[study]).isf(1e-4)
    ]


@pytest.mark.parametrize("study", DELTAS)
@pytest.mark.slow
def test_few_bounds_are_false(tmp_path, study):
    # At δ = ½, a count can be too high only from 14 runs on.
    count(study, {"monte-carlo": 40, "coins": 20, "groups": 20}.get(study, 14), tmp_path)
    assert too_often_false(tmp_path, study) == []
    assert list(counts_of(tmp_path, study)) == list(counts_of(RESULTS / "coverage", study))


@pytest.mark.parametrize("study", DELTAS)
def test_few_of_the_committed_bounds_are_false(study):
    assert too_often_false(RESULTS / "coverage", study) == []
    min_runs = 300 if study in ("risks", "groups", "gains", "disagreement") else 1000
    assert all(case["runs"] >= min_runs for case in counts_of(RESULTS / "coverage", study).values())


def test_counts_of_other_code_are_not_added_to(tmp_path):
    shutil.copy(RESULTS / "coverage/monte-carlo.json", tmp_path)
    with pytest.raises(nv.InputError, match="counted by other code"):
        count("monte-carlo", 1001, tmp_path)
    assert counts_of(tmp_path, "monte-carlo") == counts_of(RESULTS / "coverage", "monte-carlo")
