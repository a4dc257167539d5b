"""Runs of format 2 on tables that are read otherwise today. Mend the code, never these files."""

import shutil

import jax
import pandas as pd
import pytest

import nonvacuous as nv
from tests.runs.support import is_verified_but_for_its_seed
from tests.support import ROOT

TABLES = ROOT / "tests/fixtures/format-2-tables"
FILES = ["european.csv", "book.xlsx", "typed.parquet", "plain.csv"]
PLAIN = ("--hidden", "", "--steps", 20, "--trials", 100)


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


@pytest.mark.parametrize("file", FILES)
def test_each_run_verifies_and_predicts_also_after_it_is_saved_again(command, tmp_path, file):
    stored = TABLES / file.partition(".")[0]
    nv.load(stored).save(tmp_path / "again")
    for folder in (stored, tmp_path / "again"):
        verification = nv.verify(folder, data=TABLES / file, key=jax.random.key(0))
        assert is_verified_but_for_its_seed(verification), str(verification)
    status, printed, _ = command("predict", stored, TABLES / file)
    assert (status, len(printed.splitlines())) == (0, 49)


def test_the_same_command_keeps_a_finished_run_and_finishes_an_interrupted_one(command, tmp_path):
    kept, resumed = (shutil.copytree(TABLES / name, tmp_path / name) for name in ("plain", "interrupted"))
    before = contents(kept)
    assert command("certify", TABLES / "plain.csv", *PLAIN, "--out", kept)[0] == 0
    assert contents(kept) == before
    assert command("certify", TABLES / "plain.csv", *PLAIN, "--out", resumed)[0] == 0
    assert nv.load(resumed).certificate.hashes == nv.load(kept).certificate.hashes


def test_a_checkpoint_of_other_features_is_left_intact(command, tmp_path):
    folder = shutil.copytree(TABLES / "interrupted", tmp_path / "run")
    before = contents(folder)
    pd.read_csv(TABLES / "plain.csv").drop(columns="day").to_csv(tmp_path / "less.csv", index=False)
    status, _, said = command("certify", "less.csv", *PLAIN, "--out", folder)
    assert (status, "To start again" in said, contents(folder)) == (2, True, before)
