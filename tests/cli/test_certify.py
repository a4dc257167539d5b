"""From a user's table to a run that is kept, verified, reported and used."""

import csv
import html.parser
import io
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import nonvacuous as nv
from nonvacuous.proof.split import prior_rows
from nonvacuous.report import report_page
from tests.support import blobs, forge, true_bound

RNG = np.random.default_rng(0)
SICK, NAME = "<b>sick\x1b[2J", "<script>\x07"
FRAME = pd.DataFrame({NAME: RNG.normal(size=400).round(2), "b": RNG.normal(size=400).round(2)})
FRAME["label"] = np.where(FRAME[NAME] + 0.3 * RNG.normal(size=400) > 1, SICK, "well")
# One size, and few rows, so that these tests share their compiled code.
LINEAR = ["--hidden", "", "--steps", 100, "--trials", 20_000, "--out", "run"]
QUICK = ["--hidden", "", "--steps", "50", "--trials", "1", "--prior", "init"]


def write(path, x, labels):
    with path.open("w", newline="") as file:
        header = [*(f"f{number}" for number in range(x.shape[1])), "Kind"]
        csv.writer(file).writerows([header, *([*row, label] for row, label in zip(x, labels, strict=True))])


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


def test_the_bounds_rows_play_no_part_in_the_choices_or_the_prior(command):
    first = FRAME.assign(c=FRAME.b**2)
    of_the_prior = FRAME.index.isin(prior_rows(jax.random.key(0), 400, 0.5))
    second = first.assign(c=first.c.where(of_the_prior, 9), label=first.label.where(of_the_prior, SICK))
    for name, frame in (("first", first), ("second", second)):
        frame.to_csv(f"{name}.csv", index=False)
        assert command("certify", f"{name}.csv", "--hidden", "", "--holdout", "--independent")[0] == 0
    one, another = nv.load("runs/first"), nv.load("runs/second")
    assert (one.encoding, one.notes["choices"]) == (another.encoding, another.notes["choices"])
    np.testing.assert_array_equal(*(run.params["params"]["Dense_0"]["kernel"] for run in (one, another)))
    assert another.certificate.bound > 0.5 > one.certificate.bound


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_default_training_certifies_digits_sorted_by_label(command, tmp_path):
    table = datasets.load_digits()
    order = table.target.argsort(kind="stable")
    labels = table.target_names[table.target[order]].astype(str)
    write(tmp_path / "table.csv", table.data[order], labels)
    status, printed, _ = command("certify", "table.csv", "--label", "kind", "--trials", 100_000)
    certificate = nv.load("runs/table").certificate
    assert status == 0
    assert true_bound(certificate) <= certificate.bound <= 0.15
    assert certificate.n == len(labels) - len(labels) // 2
    assert "holdout bound" in printed

    status, printed, message = command("predict", "runs/table", "table.csv", "--seed", 0)
    rows, predicted = zip(*list(csv.reader(io.StringIO(printed)))[1:], strict=True)
    assert (status, rows[0], len(rows)) == (0, "2", len(labels))
    assert (wrong := np.sum(predicted != labels)) < certificate.bound * len(labels)
    assert f"Wrong on {wrong} of" in message


def test_a_run_is_kept_verified_explained_and_used(command, tmp_path):
    x, y = blobs(200)
    write(tmp_path / "[b]t.csv", x, np.array(["=SUM(A1)", "[red]no"])[y])
    certify = ["certify", "[b]t.csv", *QUICK, "--out", "run"]
    status, printed, message = command(*certify, "--explain", "--plot")
    assert (status, nv.load("run").certificate.n) == (0, 180)
    assert "'=SUM(A1)', '[red]no'" in message
    assert "Always guessing" in printed
    assert "holdout" not in printed
    assert (tmp_path / "run/training.png").read_bytes().startswith(b"\x89PNG")
    assert "Monte Carlo" not in command(*certify)[2]
    assert command(*certify, "--seed", 1)[0] == 2

    assert command("verify", "run", "--data", "[b]t.csv")[0] == 0
    assert command("verify", "run")[0] == 3
    # Other units give the same features, but new rows would be misread.
    write(tmp_path / "doubled.csv", np.float64(x.astype(str)) * 2, np.array(["=SUM(A1)", "[red]no"])[y])
    assert command("certify", "doubled.csv", *certify[2:])[0] == 2
    write(tmp_path / "less.csv", x[1:], np.array(["=SUM(A1)", "[red]no"])[y[1:]])
    assert command("verify", "run", "--data", "less.csv")[0] == 1

    # New data has no labels, and its columns may come in another order.
    (tmp_path / "new.csv").write_text("F5;f4;f3;f2;f1;f0\n0;0;0;0;-9,5;9\n\n0;0;0;0;9;-9,5\n")
    predict = ["predict", "run", "new.csv", "--seed", 0, "--out", "new-classes.csv"]
    assert command(*predict)[0] == 0
    assert (tmp_path / "new-classes.csv").read_text() == "row,prediction\n2,'=SUM(A1)\n4,[red]no\n"
    assert "--overwrite" in command(*predict)[2]
    (tmp_path / "new.csv").write_text("f0,f1\n1,2\n")
    assert "has no column 'f2'" in command("predict", "run", "new.csv")[2]


@pytest.mark.slow
def test_one_classs_error_is_counted_on_that_class_and_shown_by_its_label(command):
    FRAME.replace(SICK, "Zed").to_csv("t.csv", index=False)
    status, printed, _ = command("certify", "t.csv", *LINEAR, "--risk", "class-error=zed", "--holdout")
    run = nv.load("run")
    rows = np.setdiff1d(np.arange(400), prior_rows(jax.random.key(0), 400, 0.5))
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
        (["--label", "sort"], "no column 'sort'"),
        (["--hidden", "64,x"], "--hidden"),
        (["--hidden", "0"], "at least 1"),
        (["--prior", "mine"], "Unknown prior"),
        (["--prior-share", "0.99"], "at least 8"),
        (["--delta", "0"], "delta"),
        (["--decimal", "x"], "--decimal"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_no_folder(command, tmp_path, options, cause):
    FRAME.to_csv("t.csv", index=False)
    status, printed, said = command("certify", "t.csv", *options)
    assert (status, printed, said.count("Error:")) == (2, "", 1)
    assert cause in said
    assert [each.name for each in tmp_path.iterdir()] == ["t.csv"]


def test_a_file_that_is_not_there_is_named(command):
    status, _, said = command("certify", "nowhere.csv")
    assert (status, "nowhere.csv" in said, "neither a file" in said) == (2, True, True)


@pytest.mark.parametrize("arguments", [["certify", "t.csv"], ["reproduce"]])
def test_a_plot_without_matplotlib_names_the_extra_before_training(command, tmp_path, monkeypatch, arguments):
    FRAME.to_csv("t.csv", index=False)
    monkeypatch.delitem(sys.modules, "nonvacuous.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, message = command(*arguments, "--plot")
    assert status == 2
    assert "nonvacuous[plot]" in message
    assert not (tmp_path / "runs").exists()
