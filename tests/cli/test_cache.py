"""The command line's cache of compiled programs."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous.cli import cache
from tests.support import ROOT

SETTINGS = ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Where a user who has set nothing of JAX's gets a cache."""
    for name in SETTINGS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with warnings.catch_warnings():
        yield tmp_path / "cache/nonvacuous/compiled"


@pytest.mark.skipif(os.name != "posix", reason="Modes are those of POSIX.")
def test_only_the_user_can_read_or_write_it(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    cache.keep_compiled_programs()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(folder)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("theirs", ["elsewhere", ""])
def test_a_users_own_setting_is_left_alone(folder, monkeypatch, theirs):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", theirs)
    cache.keep_compiled_programs()
    assert [os.environ.get(name) for name in SETTINGS] == [theirs, None]
    assert not folder.exists()


def test_a_folder_that_cannot_be_made_is_done_without(folder, tmp_path):
    (tmp_path / "cache").write_text("a file")
    cache.keep_compiled_programs()
    assert not os.environ.keys() & SETTINGS


@pytest.mark.parametrize(("size", "left"), [(50, ["a-cache", "b-cache", "notes"]), (51, ["notes"])])
def test_a_full_cache_is_emptied_of_programs_alone(folder, monkeypatch, size, left):
    monkeypatch.setattr(cache, "MAX_BYTES", 100)
    folder.mkdir(parents=True)
    for name in ("a-cache", "b-cache", "notes"):
        (folder / name).write_bytes(bytes(size))
    cache.keep_compiled_programs()
    assert sorted(each.name for each in folder.iterdir()) == left


def certify(place, seed):
    """Certify a quantity in a new process. Returns the run's notes, and what it wrote to standard error."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(200, 2)).round(3), columns=["a", "b"])
    table["y"] = 100 * seed + 3**seed * table.a + seed**2 * rng.normal(size=200)
    table.to_csv(place / f"{seed}.csv", index=False)
    options = ["--risk", "absolute=50", "--hidden", "", "--steps", "100", "--trials", "20000"]
    done = subprocess.run(
        [sys.executable, "-m", "nonvacuous", "certify", f"{seed}.csv", *options],
        cwd=place,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    return nv.load_summary(place / f"runs/{seed}").notes, done.stderr


@pytest.mark.slow
def test_a_second_table_shares_the_first_ones_programs_so_they_hold_none_of_its_values(folder, tmp_path):
    first, _ = certify(tmp_path, 1)
    compiled = set(folder.iterdir())
    assert sum("run_steps" in each.name for each in compiled) >= 2

    # A kill may leave an entry cut short.
    next(each for each in compiled if "chunk_scores" in each.name).write_bytes(b"")
    second, said = certify(tmp_path, 4)
    assert "cache" not in said
    for name in ("beta", "log_variance"):
        assert first["choices"][name] != second["choices"][name]
    # Only two tiny programs may be new. They hold the prior's variance, which is one of a few.
    anew = set(folder.iterdir()) - compiled
    assert len(anew) <= 2
    assert not [each for each in anew if "run_steps" in each.name or "chunk_scores" in each.name]
