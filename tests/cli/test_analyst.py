"""An analyst's questions, the page for a reviewer, and failing cleanly."""

import html.parser
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous.proof.split import prior_rows
from nonvacuous.report import report_page
from nonvacuous.runs import folder as run_folder
from nonvacuous.tables.certifying import trained_run
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import table_of_frame
from tests.support import ROOT, forge, true_bound

RNG = np.random.default_rng(0)
SICK, NAME = "<b>sick\x1b[2J", "<script>\x07"
FRAME = pd.DataFrame({NAME: RNG.normal(size=400).round(2), "b": RNG.normal(size=400).round(2)})
FRAME["label"] = np.where(FRAME[NAME] + 0.3 * RNG.normal(size=400) > 1, SICK, "well")
# One size, and few rows, so that these tests share their compiled code.
LINEAR = ["--hidden", "", "--steps", 100, "--trials", 20_000, "--out", "run"]
FIXTURES = ROOT / "tests/fixtures/format-1"


class Page(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, text):
        self.text += text


def test_a_table_is_certified_at_a_fixed_beta_reported_and_used(command, tmp_path):
    FRAME.assign(day=np.datetime64("2024-01-01") + RNG.integers(900, size=400)).to_csv("t.csv", index=False)
    status, printed, said = command("certify", "t.csv", *LINEAR)
    made = nv.load("run").certificate
    assert (status, made.inequality, made.selection_cost) == (0, "catoni", 0)
    assert true_bound(made) <= made.bound <= min(true_bound(made) + 3e-6, made.holdout_bound + 0.05)
    assert "which is not certified" in printed
    assert f"Class {SICK!r}" in printed
    assert (printed + said).replace("\n", "").isprintable()
    (warning,) = made.warnings
    status, verified, _ = command("verify", "run", "--data", "t.csv")
    assert (status, warning in printed, warning in verified) == (0, True, True)

    assert command("report", "run", "--out", "r.html")[0] == 0
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "b", "src", "link"}
    for words in (made.guarantee, warning, *made.assumptions, "<b>sick\\x1b", "verify run --data t.csv"):
        assert words in page.text
    assert command("report", "run", "--out", "run/certificate.json", "--overwrite")[0] == 2

    assert "never replaced" in command("predict", "run", "t.csv", "--out", "./t.csv", "--overwrite")[2]
    FRAME.assign(day="2025-01-01", b=FRAME.b * 100).to_csv("new.csv", index=False)
    status, printed, said = command("predict", "run", "new.csv")
    assert (status, printed, "Column 'b' seems to have another unit" in said) == (2, "", True)
    assert len(command("predict", "run", "new.csv", "--allow-drift")[1].splitlines()) == 401

    forge(tmp_path / "run", lambda record: record.update(beta=record["beta"] * 2))
    assert nv.verify("run").status == "failed"
    assert command("report", "run")[0] == 2


def test_the_bounds_rows_play_no_part_in_the_choices_or_the_prior():
    settings = Options(hidden=(), holdout=True)
    first = prepare(table_of_frame(FRAME.assign(c=FRAME.b**2), "t"), Reading("label"), settings)
    theirs = FRAME.index.isin(first.prior_rows)
    other = FRAME.assign(c=(FRAME.b**2).where(theirs, 9), label=FRAME.label.where(theirs, SICK))
    second = prepare(table_of_frame(other, "t"), Reading("label"), settings)
    one, another = (trained_run(each, settings) for each in (first, second))
    assert (one.encoding, one.notes["choices"]) == (another.encoding, another.notes["choices"])
    np.testing.assert_array_equal(*(run.params["params"]["Dense_0"]["kernel"] for run in (one, another)))
    assert another.certificate.bound > 0.5 > one.certificate.bound


@pytest.mark.slow
def test_one_classs_error_is_counted_on_that_class_and_shown_by_its_label(command):
    FRAME.replace(SICK, "Zed").to_csv("t.csv", index=False)
    status, printed, _ = command("certify", "t.csv", *LINEAR, "--risk", "class-error=zed", "--holdout")
    run = nv.load("run")
    rows = np.setdiff1d(np.arange(400), prior_rows(Options().key, 400, 0.5))
    sick = rows[FRAME.label[rows] == SICK]
    answers = np.array(
        [line.split(",")[1] for line in command("predict", "run", "t.csv")[1].splitlines()[1:]]
    )
    assert (status, run.certificate.n, run.certificate.errors) == (0, len(sick), sum(answers[sick] != "Zed"))
    assert "new examples of class 'Zed'" in printed


@pytest.mark.slow
def test_a_quantity_on_groups_is_certified_in_its_own_units(command):
    price = 5000 + 1000 * FRAME.b + 50 * RNG.normal(size=400)
    FRAME.assign(label=price.round(1), shop=np.arange(400) // 4).to_csv("t.csv", index=False)
    assert "--risk absolute=CAP" in command("certify", "t.csv")[2]
    assert command("certify", "t.csv", *LINEAR, "--risk", "absolute=1000", "--group", "shop")[0] == 0
    made = nv.load("run").certificate
    assert (made.unit, made.n, made.maximum) == ("group", 50, 1000)
    assert 40 < made.bound < 200
    assert command("verify", "run", "--data", "t.csv")[0] == 0
    answers = [float(line.split(",")[1]) for line in command("predict", "run", "t.csv")[1].splitlines()[1:]]
    assert np.abs(answers - price).mean() < made.bound
    assert "capped at 1,000" in report_page("run")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--risk", "recall"], "Unknown risk"),
        (["--risk", "absolute"], "absolute=10"),
        (["--risk", "absolute=1"], "does not hold numbers"),
        (["--risk", "class-error=dead"], "no class 'dead'"),
        (["--group", "label", "--label", "label"], "at least 8"),
        (["--holdout", "--single-draw"], "--holdout"),
        (["--missing-labels", "fill"], "drop, keep"),
        (["--hidden", "100000,100000", "--out", "deep/down/run"], "the limit"),
    ],
)
def test_a_refused_run_leaves_no_folder(command, tmp_path, options, cause):
    FRAME.to_csv("t.csv", index=False)
    status, _, said = command("certify", "t.csv", *options)
    assert (status, cause in said, [each.name for each in tmp_path.iterdir()]) == (2, True, ["t.csv"])


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory")])
def test_too_little_memory_is_no_failed_verification(command, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(run_folder, "read_file", fail)
    status, _, said = command("verify", FIXTURES / "table")
    assert (status, said.splitlines()[-1][:34]) == (2, "Error: There is too little memory.")


def test_a_fault_of_ours_is_no_failed_verification_either(command, monkeypatch):
    monkeypatch.setattr(importlib.import_module("nonvacuous.runs.verify"), "read_outline", None)
    assert command("verify", FIXTURES / "table")[0] == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
@pytest.mark.parametrize("argument", ["--help", "--version"])
def test_a_closed_pipe_and_a_full_disk_end_cleanly(argument):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, Path("/dev/full").open("w") as full:
        for stream, statuses in ((closed, (0, 2)), (full, (2,))):
            command = [sys.executable, "-m", "nonvacuous", argument]
            done = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True, check=False)
            assert done.returncode in statuses
            assert "Traceback" not in done.stderr
            assert "Exception" not in done.stderr
