"""Runs that the first release made of tables in several encodings. Mend the code, never these files."""

import shutil

import jax
import pytest

import nonvacuous as nv
from tests.runs.support import is_verified_but_for_its_seed
from tests.support import ROOT

TABLES = ROOT / "tests/fixtures/format-1-tables"
ENCODINGS = ["cp1252", "utf-16", "utf-16-be", "cp850", "mac-roman", "cp1251", "shift-jis", "mixed"]


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_table_still_gives_the_examples_that_were_certified(name):
    verification = nv.verify(TABLES / name, data=TABLES / f"{name}.csv", key=jax.random.key(0))
    assert is_verified_but_for_its_seed(verification), str(verification)


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_run_still_predicts_its_table(command, name):
    status, printed, said = command("predict", TABLES / name, TABLES / f"{name}.csv")
    assert (status, len(printed.splitlines())) == (0, 41)
    assert "of these 40 rows" in said


@pytest.mark.parametrize(("name", "status", "words"), [("cp1252", 0, "is kept"), ("mixed", 2, "--overwrite")])
def test_the_same_command_keeps_a_run_and_says_so_if_its_file_reads_otherwise(
    command, tmp_path, name, status, words
):
    folder = shutil.copytree(TABLES / name, tmp_path / "run")
    recipe, before = nv.load(folder).notes["recipe"], (folder / "certificate.json").read_bytes()
    options = ["--hidden", ",".join(map(str, recipe["hidden"])), "--prior-share", 0.5, "--out", folder]
    options += [each for name in ("prior", "steps", "trials") for each in (f"--{name}", recipe[name])]
    ended, _, said = command("certify", TABLES / f"{name}.csv", *options)
    assert (ended, words in said, (folder / "certificate.json").read_bytes()) == (status, True, before)
    assert command("certify", TABLES / f"{name}.csv", *options, "--risk", "balanced-error")[0] == 2


def test_an_interrupted_run_finishes_where_that_release_would_have(command, tmp_path):
    folder = shutil.copytree(TABLES / "interrupted", tmp_path / "run")
    options = ("--hidden", "", "--steps", 20, "--trials", 100, "--out", folder)
    assert command("certify", TABLES / "cp1252.csv", *options)[0] == 0
    assert nv.load(folder).certificate.kl == pytest.approx(0.065978, rel=1e-3)
