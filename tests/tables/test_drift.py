"""Groups are read from a column, and a later file is compared with the certified one."""

import numpy as np
import pandas as pd
import pytest

from nonvacuous.tables.drift import drifts, measured_on
from nonvacuous.tables.examples import column_values
from nonvacuous.tables.labels import groups_of
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import table_of_frame

RNG = np.random.default_rng(0)
WHO = np.arange(100).repeat(6)


def table(x, label=None, **others):
    frame = pd.DataFrame(np.round(x, 3)).add_prefix("x").assign(**others)
    return frame.assign(label=(frame.x0 + RNG.normal(size=len(x)) > 0) * 1 if label is None else label)


CLEAN = table(
    RNG.normal(size=(600, 6)), age=RNG.integers(20, 80, 600), town=RNG.choice([*"abcdefghijkl"], 600)
)
LOOSE = table(RNG.normal(size=(100, 6))[WHO] + RNG.normal(0, 0.4, (600, 6)))


def test_groups_are_joined_only_as_programs_respell_them():
    frame = pd.DataFrame({"who": ["007", "7.0", "1.1", "1.10", "Ann", "ann "]})
    assert groups_of(table_of_frame(frame, "t"), "who").tolist() == [0, 0, 1, 2, 3, 3]


def test_the_schema_is_learnt_on_the_priors_groups_and_lacks_their_column():
    made = prepare(table_of_frame(LOOSE.assign(who=WHO), "t"), Reading(group="who"), Options())
    assert (len(made.prior_rows), len(set(WHO[made.prior_rows]))) == (300, 50)
    assert [each.name for each in made.schema.columns] == list(LOOSE)[:-1]
    assert made.schema.columns[0].centre == pytest.approx(LOOSE.x0[made.prior_rows].mean())


CERTIFIED = CLEAN.assign(share=RNG.random(600).round(2), label=CLEAN.label.map({0: "no", 1: "yes"}))
PREPARED = prepare(table_of_frame(CERTIFIED, "t"), Reading(), Options())


def drifts_in(frame):
    later = table_of_frame(frame, "t")
    found = drifts(PREPARED.schema, PREPARED.notes, later, column_values(PREPARED.schema, later))
    return {each.column: each.plainly for each in reversed(found)}


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, {}),
        ({"share": (100 * CERTIFIED.share).round().astype(str) + "%"}, {"share": True}),
        ({"age": CERTIFIED.age * 12}, {"age": True}),
        ({"age": CERTIFIED.age / 100}, {"age": True}),
        ({"age": np.nan}, {"age": True}),
        ({"age": CERTIFIED.age.mask(WHO < 1, -99)}, {"age": True}),
        ({"town": "Rome"}, {"town": True}),
        ({"age": CERTIFIED.age + 15}, {"age": False}),
        ({"age": CERTIFIED.age.mask(WHO < 10)}, {"age": False}),
        ({"town": CERTIFIED.town.mask(WHO < 10, "Rome")}, {"town": False}),
    ],
)
def test_a_changed_column_is_told_from_lesser_drift(changes, found):
    assert drifts_in(CERTIFIED.assign(**changes)) == found


def test_one_row_stops_only_if_a_value_is_far_out():
    assert drifts_in(CERTIFIED[:1].assign(age=np.nan, x0=17, town="Rome")) == dict.fromkeys(
        ["age", "x0", "town"], False
    )
    assert drifts_in(CERTIFIED[:1].assign(age=0.04, x0=100)) == {"age": True, "x0": True}


def test_later_labels_are_matched_or_named():
    later = table_of_frame(CERTIFIED[:3].assign(label=["yes.", "No", "maybe"]), "t")
    matched, unknown, wrong = measured_on(PREPARED.schema, later, np.array([1, 0, 0]))
    assert "'yes.' (1)" in matched
    assert "'maybe' (1)" in unknown
    assert wrong.startswith("Wrong on 1 of these 3")
