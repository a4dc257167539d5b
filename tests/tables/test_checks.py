"""A table's columns show dependent rows, and ordinary tables pass."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from nonvacuous.recipes import table_warnings

RNG = np.random.default_rng(0)
WHO = np.arange(100).repeat(6)
DAYS = pd.to_datetime(np.arange(600), unit="D", origin="2020-01-01")


def table(x, label=None, rng=RNG, **others):
    frame = pd.DataFrame(np.round(x, 3)).add_prefix("x").assign(**others)
    return frame.assign(label=(frame.x0 + rng.normal(size=len(x)) > 0) * 1 if label is None else label)


def ordinary(rng, rows=600):
    age = rng.integers(20, 80, rows)
    x = rng.normal(size=(rows, 4)) + age[:, None] / 20 - 2.5
    town = [f"T{each}" for each in rng.integers(30, size=rows)]
    return table(x, rng=rng, age=age, tenure=age - rng.integers(16, 20, rows), town=town)


def visits(who, noise):
    count = who.max() + 1
    x = RNG.normal(size=(count, 6))[who] + RNG.normal(0, noise, (len(who), 6))
    return table(x, RNG.integers(2, size=count)[who])


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


CLEAN = ordinary(RNG)
LOOSE = visits(WHO, 0.6)
DONORS = np.arange(20).repeat(30)
SERIES = lfilter([1], [1, -0.9], RNG.normal(size=(600, 7)), axis=0)
QUIET = {
    "sorted by its label": CLEAN.sort_values("label"),
    "sorted by its label and a feature": CLEAN.sort_values(["label", "x0"]),
    "sorted by a category": CLEAN.sort_values("town"),
    "sorted by whole numbers": CLEAN.sort_values(["age", "tenure"]),
    "a constant": CLEAN.assign(site=1),
    "a category that is called an ID": CLEAN.assign(category_id=RNG.integers(12, size=600)),
    "a flag that is named like a subject": CLEAN.assign(student=RNG.integers(2, size=600)),
    "a subject's ID that is mostly absent": CLEAN.assign(
        user=[f"u{n}" if n % 3 else "guest" for n in range(600)]
    ),
    "a text of its own for each row": CLEAN.assign(name=[f"n{n}" for n in range(600)]),
    "a cycle of numbers": pd.DataFrame({"x": np.arange(200) % 17, "label": np.arange(200) % 17 > 8}),
}
DEPENDENT = {
    "oversampled": (CLEAN[:100].sample(600, replace=True, random_state=0), "rows repeat"),
    "jittered": (shuffled(visits(WHO, 0.03)), "near copies"),
    "a text": (shuffled(LOOSE.assign(who=[f"P{n}" for n in WHO])), "share a value of 'who'"),
    "a number": (shuffled(LOOSE.assign(who=RNG.permutation(9000)[WHO])), "share a value of 'who'"),
    "a column, before the order": (LOOSE.assign(who=WHO + 1000.0), "share a value of 'who'"),
    "few subjects": (shuffled(visits(DONORS, 0.6).assign(who=DONORS)), "share a value of 'who'"),
    "a name alone": (CLEAN.assign(PatientID=RNG.permutation(WHO)), "'PatientID' is named like"),
    "any ID with many values": (CLEAN.assign(store_id=RNG.permutation(WHO)), "'store_id' is named like"),
    "a panel": (
        shuffled(CLEAN.assign(who=WHO, week=np.arange(600) % 6)),
        "'who' hardly ever share one of 'week'",
    ),
    "a serial number with wide gaps": (
        shuffled(
            CLEAN.sort_values("label").assign(stamp=np.random.default_rng(1).integers(100, 900, 600).cumsum())
        ),
        "'stamp' numbers the rows",
    ),
    "a series": (table(SERIES[:, :6], SERIES[:, 6] > 0), "Neighbouring rows"),
    "a shuffled series": (shuffled(table(SERIES[:, :6], SERIES[:, 6] > 0, day=DAYS)), "close in 'day'"),
}
REMARKED = {
    "a leak in text": (CLEAN.assign(ward=CLEAN.label.map({0: "home", 1: "icu"})), "'ward' alone gives"),
    "a leak in a number": (CLEAN.assign(cost=CLEAN.label + RNG.random(600)), "'cost' alone gives"),
    "a leak in a gap": (CLEAN.assign(x1=CLEAN.x1.where(CLEAN.label == 1)), "'x1' alone gives"),
    "a category that decides": (CLEAN.assign(label=CLEAN.town.str[1:].astype(int) % 2), "'town' alone gives"),
    "dates": (CLEAN.assign(day=RNG.choice(DAYS, 600)), "later dates"),
}


@pytest.fixture
def warnings(tmp_path):
    def of(frame, **options):
        frame[[*frame.columns.drop("label"), "label"]].to_csv(tmp_path / "t.csv", index=False)
        return table_warnings(tmp_path / "t.csv", label="label", **options)

    return of


def test_an_ordinary_table_passes_under_every_seed(warnings):
    assert [warnings(ordinary(np.random.default_rng(seed), 300)) for seed in range(15)] == [()] * 15


@pytest.mark.parametrize("name", QUIET)
def test_independent_rows_pass(warnings, name):
    assert [each for each in warnings(QUIET[name]) if "'x' alone gives" not in each] == []


@pytest.mark.parametrize(("frame", "words"), DEPENDENT.values(), ids=DEPENDENT)
def test_each_dependence_is_named(warnings, frame, words):
    assert words in warnings(frame)[0]


@pytest.mark.parametrize(("frame", "words"), REMARKED.values(), ids=REMARKED)
def test_a_remark_comes_alone(warnings, frame, words):
    (remark,) = warnings(frame)
    assert words in remark


def test_the_right_groups_settle_it_and_smaller_ones_do_not(warnings):
    frame = shuffled(LOOSE.assign(who=[f"P{n}" for n in WHO], visit=[f"V{n // 2}" for n in range(600)]))
    assert warnings(frame.drop(columns="visit"), group="who") == ()
    assert "groups that share a value of 'who'" in warnings(frame, group="visit")[0]


def test_the_command_names_an_ignored_column_and_quotes_no_cell(command, tmp_path):
    shuffled(LOOSE.assign(who=[f"Secret{n}" for n in WHO])).to_csv("t.csv", index=False)
    status, out, err = command("certify", "t.csv", "--label", "label", "--ignore", "who", "--out", "run")
    assert status == 2
    assert "--group who" in " ".join(err.split())
    assert "secret" not in (out + err).lower()
    assert not (tmp_path / "run").exists()
