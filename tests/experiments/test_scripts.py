"""The scripts find the committed runs finished, and write the committed pages from them."""

import csv
import importlib
import json
import shutil
import sys
from dataclasses import replace

import jax
import pytest

import nonvacuous as nv
from experiments import shared
from experiments.records import steps
from experiments.records.settings import Checks, Record, Rivals
from experiments.records.tasks import Data, Folders
from tests.support import RESULTS, blobs, script

EVERY_RECIPE = ["--recipe", "tight", "--recipe", "structured", "--recipe", "paper"]


@pytest.fixture
def main(monkeypatch):
    """Runs a script in this process, and returns its status. A long job does not get a process either."""
    monkeypatch.setattr(shared, "in_a_new_process", lambda function, *arguments: function(*arguments))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return importlib.import_module(f"experiments.{name}.run").main() or 0

    return run


@pytest.mark.parametrize("folder", sorted(path.name for path in RESULTS.iterdir()))
def test_each_folder_of_results_has_its_script(main, folder, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(folder, "--help")
    assert f"runs/{folder}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("table", [*EVERY_RECIPE, "--ablation", "--longer", "T-600x2"]),
        ("records", ["--ablation"]),
        ("compare_bounds", []),
        ("sample_sizes", []),
        ("regularizers", []),
        ("coverage", ["--samples", 1]),
        ("real_risks", []),
        ("zoo", []),
        ("recursive", []),
    ],
)
def test_a_script_keeps_the_committed_runs_and_writes_the_committed_pages(
    main, monkeypatch, tmp_path, name, options
):
    for training in ("resumable_run", "reproduce"):
        monkeypatch.setattr(nv, training, lambda *_, **__: pytest.fail("A committed run was made again."))
    outputs = ("*.md", "*.csv", "*.tex", "*.png")
    out = shutil.copytree(
        RESULTS / name, tmp_path / name, ignore=shutil.ignore_patterns(*outputs, "*.safetensors")
    )
    assert main(name, *options, "--out", out) == 0
    committed = {path for pattern in outputs for path in (RESULTS / name).glob(pattern)}
    # Another script writes this page, and test_language.py compares it.
    committed.discard(RESULTS / "records/language.md")
    assert committed
    for path in committed:
        written = (out / path.name).read_bytes()
        assert path.suffix == ".png" or written == path.read_bytes()


def test_a_record_and_its_rivals_are_made_once_and_refused_under_other_settings(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(shared, "in_a_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(steps.tasks, "images", lambda *_: (Data(*blobs(400)), Data(*blobs(400, seed=1))))
    record = Record("small", "Small", "blobs", nv.MLP((8,)), 4, steps=300, trials=4000)
    record = replace(record, checks=Checks(50, 100, 1), rivals=Rivals(epochs=5))
    assert shared.finish_long_jobs(steps.jobs([record], tmp_path, 0, Folders()))
    run = nv.load(tmp_path / "small")
    assert run.notes["snn_test_error"] < run.certificate.bound < 0.5
    for rival in ("single-draw", "holdout"):
        assert nv.load_summary(tmp_path / "small" / rival).certificate.kind == rival
    assert "min on" in shared.cost_of(tmp_path / "small")

    assert not shared.finish_long_jobs(steps.jobs([replace(record, steps=301)], tmp_path, 0, Folders()))
    assert "steps" in capsys.readouterr().err

    x, y = blobs(400)
    with pytest.raises(nv.NonvacuousError, match="Whole draws give"):
        steps.confirmed(
            record.model, run.posterior, Data(x, 1 - y), run.certificate, jax.random.key(0), record.checks
        )


@pytest.mark.slow
def test_a_column_that_fails_stops_no_other(tmp_path):
    for name in ("T-600", "T-1200"):
        shutil.copytree(
            RESULTS / "table/tight/T-600", tmp_path / "tight" / name, ignore=shutil.ignore_patterns("seed-*")
        )
    # This one is found only by its own process.
    (tmp_path / "tight/R-600/unfinished-run").mkdir(parents=True)
    (tmp_path / "tight/R-600/unfinished-run/settings.json").write_text("{")
    done = script("table", "T-1200", "R-600", "T-600", "--out", tmp_path)
    assert done.returncode == 2
    assert "These runs failed: T-1200, recipe tight, seed 0; R-600, recipe tight, seed 0." in done.stderr
    assert "move that run away" in done.stderr
    assert "--overwrite" not in done.stderr
    assert "Traceback" not in done.stderr
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert [row["column"] for row in rows if row["source"] == "tight"] == ["T-600"]


@pytest.mark.parametrize(
    ("processor", "shown"),
    [
        ("Intel(R) Core(TM) i7-8700 @ 3.20GHz", "Intel Core i7-8700 3.20GHz"),
        ("a | *b*\n<c> [d](e)", "a b c d e"),
        ("", "an unnamed processor"),
    ],
)
def test_a_time_names_its_processor_in_plain_text(tmp_path, processor, shown):
    timing = {"seconds": None, "megabytes": 1500, "processor": processor}
    (tmp_path / "timing.json").write_text(json.dumps(timing))
    assert shared.cost_of(tmp_path) == f"resumed, 1.5 GB, {shown}"
