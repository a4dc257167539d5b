"""The language models' records: their script on a tiny model, and their committed figures."""

import hashlib
import json
import shutil
import sys

import numpy as np
import pytest

import nonvacuous as nv
from experiments.records import language
from tests.pretrained.test_language_models import TINY, texts
from tests.support import RESULTS

RECORDS = RESULTS / "records"


def run_script(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["language", *map(str, arguments)])
    language.main()


@pytest.fixture
def tiny_record(tmp_path, monkeypatch):
    files = {}
    for seed, name in enumerate(("train.txt", "test.txt")):
        contents = "\n".join(texts(600, seed)).encode()
        (tmp_path / name).write_bytes(contents)
        files[name] = hashlib.sha256(contents).hexdigest()
    record = language.Record(
        "tiny", files, str.splitlines, length=16, dimensions=64, steps=100, holdout_batch_size=16
    )
    monkeypatch.setattr(language, "BASE", TINY / "gpt2")
    monkeypatch.setattr(language, "RECORDS", {"tiny": record})
    return ("--tiny-dir", tmp_path, "--out", tmp_path / "out", "--cache", tmp_path / "cache")


def test_a_record_is_made_with_its_comparisons(tiny_record, tmp_path, monkeypatch):
    run_script(monkeypatch, *tiny_record)
    stated = nv.load_summary(tmp_path / "out/tiny").certificate
    compared = json.loads((tmp_path / "out/tiny/comparisons.json").read_text())
    assert compared["test"]["excess"] < stated.bound < compared["published_method"] - stated.reference_loss
    assert compared["holdout"]["trained_on"] + compared["holdout"]["tested_on"] == 600
    assert compared["holdout"]["bound"] < 0
    assert "| tiny " in (tmp_path / "out/language.md").read_text(encoding="utf-8")


def test_another_file_is_refused(tiny_record, tmp_path, monkeypatch):
    (tmp_path / "test.txt").write_text("abc")
    with pytest.raises(nv.InputError, match=r"test\.txt is damaged"):
        run_script(monkeypatch, *tiny_record)


def test_a_missing_folder_is_named_before_any_record_is_begun(tiny_record, tmp_path, monkeypatch):
    language.RECORDS["other"] = language.RECORDS["tiny"]._replace(option="other")
    with pytest.raises(nv.InputError, match="--other-dir must be"):
        run_script(monkeypatch, *tiny_record)
    assert not (tmp_path / "out").exists()


def test_a_holdout_trains_on_more_when_there_is_more_to_fit():
    y = np.zeros((10_000, 10), int)
    shares = [language.fair_share(y, dimensions, nats=40) for dimensions in (1, 3000, 10**7)]
    assert 0.05 == shares[0] < shares[1] < shares[2] == 0.95


def test_the_script_keeps_the_committed_records_and_writes_the_committed_page(tmp_path, monkeypatch):
    for name in language.RECORDS:
        shutil.copytree(RECORDS / name, tmp_path / name)
    run_script(monkeypatch, "--out", tmp_path)
    assert (tmp_path / "language.md").read_bytes() == (RECORDS / "language.md").read_bytes()


@pytest.mark.parametrize(
    ("name", "n", "required"), [("banking77-lm", 10_003, -0.55), ("gsm8k-lm", 7473, -0.01)]
)
def test_a_committed_gain_is_below_the_one_measured_on_the_test_set(name, n, required):
    stated = nv.load_summary(RECORDS / name).certificate
    compared = json.loads((RECORDS / name / "comparisons.json").read_text())
    assert stated.n == n
    assert compared["test"]["excess"] < stated.bound < required


def test_pytorch_gave_the_committed_figures():
    stated = nv.load_summary(RECORDS / "banking77-lm").certificate
    rechecked = json.loads((RECORDS / "banking77-lm/recheck.json").read_text())
    for figure in ("n", "reference_loss", "empirical_error", "kl", "selection_cost", "bound"):
        assert rechecked[figure] == pytest.approx(getattr(stated, figure), rel=1e-5, abs=5e-4)
