"""Dependent rows are found, and independent ones pass."""

import numpy as np
import pandas as pd
import pytest

from nonvacuous.recipes import table_warnings

RNG = np.random.default_rng(0)
WHO = np.arange(100).repeat(6)


def table(x, label=None, **others):
    frame = pd.DataFrame(np.round(x, 3)).add_prefix("x").assign(**others)
    return frame.assign(label=(frame.x0 + RNG.normal(size=len(x)) > 0) * 1 if label is None else label)


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


CLEAN = table(
    RNG.normal(size=(600, 6)), age=RNG.integers(20, 80, 600), town=RNG.choice([*"abcdefghijkl"], 600)
)
VISITS = table(RNG.normal(size=(100, 6))[WHO] + RNG.normal(0, 0.03, (600, 6)), RNG.integers(2, size=100)[WHO])
LOOSE = table(RNG.normal(size=(100, 6))[WHO] + RNG.normal(0, 0.4, (600, 6)))
LATENT = RNG.normal(size=(600, 1))
QUIET = {
    "clean": CLEAN,
    "sorted by its label": CLEAN.sort_values("label"),
    "sorted by its label and a feature": CLEAN.sort_values(["label", "x0"]),
    "sorted by a category": CLEAN.sort_values("town"),
    "a constant": CLEAN.assign(site=1),
    "discrete": table(RNG.integers(3, size=(3000, 4)) - 1.0),
    "rounded": table(RNG.normal(size=(3000, 4)).round(1)),
    "functions of one quantity": table(np.hstack([LATENT, np.exp(LATENT), LATENT**3, np.sin(LATENT)])),
    "a text of its own for each row": CLEAN.assign(name=[f"n{n}" for n in range(600)]),
}
ALARMING = {
    "oversampled": (CLEAN[:100].sample(600, replace=True, random_state=0), "rows repeat"),
    "jittered": (shuffled(VISITS), "near copies"),
    "a text": (shuffled(LOOSE.assign(who=[f"P{n}" for n in WHO])), "--group who"),
    "a number": (shuffled(LOOSE.assign(who=RNG.permutation(9000)[WHO])), "--group who"),
    "a float": (shuffled(LOOSE.assign(who=WHO + 1000.0)), "--group who"),
    "a name alone": (CLEAN.assign(PatientID=RNG.permutation(WHO)), "--group PatientID"),
    "a walk": (table(RNG.normal(size=(600, 6)).cumsum(axis=0), RNG.integers(2, size=600)), "Neighbouring"),
    "spells of one label": (CLEAN.assign(label=RNG.integers(2, size=100)[WHO]), "Neighbouring"),
    "a leak in text": (CLEAN.assign(ward=CLEAN.label.map({0: "home", 1: "icu"})), "'ward' alone gives"),
    "a leak in a number": (CLEAN.assign(cost=CLEAN.label + RNG.random(600)), "'cost' alone gives"),
    "a leak in a gap": (CLEAN.assign(x1=CLEAN.x1.where(CLEAN.label == 1)), "'x1' alone gives"),
    "dates": (CLEAN.assign(day=pd.to_datetime(RNG.integers(9000, size=600), unit="D")), "later dates"),
}


@pytest.fixture
def warnings(tmp_path):
    def of(frame, **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return " ".join(table_warnings(tmp_path / "t.csv", **options))

    return of


@pytest.mark.parametrize("frame", QUIET.values(), ids=QUIET)
def test_independent_rows_give_no_warning(warnings, frame):
    assert warnings(frame) == ""


@pytest.mark.parametrize(("frame", "words"), ALARMING.values(), ids=ALARMING)
def test_each_fault_is_named(warnings, frame, words):
    assert words in warnings(frame)


def test_groups_settle_the_warning(warnings):
    frame = VISITS.assign(who=WHO)
    assert warnings(frame, group="who") == ""
