"""What each column becomes, that the prior's rows alone decide it, and that a run discloses no one."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest

import nonvacuous as nv
from nonvacuous.runs.schema import Layout, Schema
from nonvacuous.tables.examples import column_values
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare, prepare_file
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import table_of_frame
from nonvacuous.tables.table import ArraySource
from tests.tables.support import read

RNG = np.random.default_rng(0)
ROWS = np.arange(200)
FRAME = pd.DataFrame({"level": RNG.normal(size=200).round(3), "label": RNG.choice(["yes", "no"], 200)})


def schema_with(rows=None, reading=None, **columns):
    return read(table_of_frame(FRAME.assign(**columns), "X"), rows, **(reading or {})).schema


def test_the_bounds_rows_change_nothing_in_the_schema():
    frame = FRAME.assign(town=RNG.choice(["a", "b"], 200), sparse=np.nan, code=ROWS, price="$5")
    first = prepare(table_of_frame(frame, "X"), Reading(), Options())
    others = pd.DataFrame(
        {"level": 1e3, "label": "maybe", "town": "c", "sparse": ROWS, "code": 7, "price": "6"}
    )
    changed = frame.where(pd.Series(np.isin(ROWS, first.prior_rows)), others, axis=0)
    assert prepare(table_of_frame(changed, "X"), Reading(), Options()).schema == first.schema
    assert msgspec.json.decode(msgspec.json.encode(first.schema), type=Schema) == first.schema


def test_codes_stay_apart_but_case_outer_spaces_and_a_trailing_zero_do_not_matter():
    codes = ["512.1", "512.10", "730.0", "730.00", "NA", " na ", "a b", "a  b"]
    schema = schema_with(reading={"text": ("code", "ward")}, code=np.resize(codes, 200), ward=ROWS % 2)
    assert schema.columns[1].values == ("512.1", "512.10", "730.0", "730.00", "a  b", "a b", "na")
    later = pd.DataFrame({"level": 0, "code": ["512.100", "NA"], "ward": ["1.0", "0"]})
    _, code, ward = column_values(schema, table_of_frame(later, "X"))
    assert (code.tolist(), ward.tolist()) == ([-1, 6], [1, 0])


def test_classes_that_are_codes_stay_apart():
    assert schema_with(label=np.resize(["512.1", "512.10"], 200)).classes == ("512.1", "512.10")
    assert schema_with(label=np.resize(["1", "1", "1.0", "0"], 200)).classes == ("0", "1")


def test_na_is_a_class_or_a_group_among_codes_of_two_letters():
    countries = np.resize(["NA", *(a + b for a in "BCDE" for b in "ABCD")], 200)
    assert "NA" in schema_with(label=countries).classes
    assert schema_with(reading={"group": "country"}, country=countries).group == "country"
    with pytest.raises(nv.InputError, match="'NA' is no group"):
        schema_with(reading={"group": "who"}, who=np.resize(["NA", "Ann", "Bo"], 200))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", 1000 + ROWS),
        ("n", RNG.permutation(200)),
        ("n", np.sort(RNG.choice(600, 200, replace=False))),
        ("n", 1000 * ROWS[::-1]),
        ("n", list(map(str, ROWS))),
        ("invoice", np.sort(RNG.choice(10**6, 200, replace=False))),
        ("orderId", RNG.choice(10**9, 200)),
        ("Phone number", RNG.choice(10**9, 200)),
        ("patient_id", ROWS // 10),
        ("medical_record_number", RNG.choice(10**9, 200)[ROWS // 2]),
        ("patient_full_name", [f"Name{n}" for n in ROWS // 10]),
        ("Patientenname", [f"Name{n}" for n in ROWS // 10]),
        ("Last name", [f"Name{n}" for n in ROWS // 10]),
    ],
)
def test_a_column_that_numbers_the_rows_or_names_someone_is_no_feature(name, values):
    found = read(table_of_frame(FRAME.assign(**{name: values}), "X"))
    assert (found.x.shape[1], list(found.schema.left_out)) == (1, [name])
    assert repr(name) in found.said


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", np.sort(RNG.choice(10**6, 200, replace=False))),
        ("age", RNG.integers(18, 90, 200)),
        ("paid", RNG.choice(10**6, 200, replace=False)),
        ("phone", RNG.choice(["yes", "no"], 200)),
        ("city name", [f"C{n}" for n in ROWS % 20]),
    ],
)
def test_an_ordinary_column_is_a_feature(name, values):
    assert not schema_with(**{name: values}).left_out


def test_a_category_or_a_statistic_needs_five_rows_or_groups():
    columns = {
        "who": ROWS // 8,
        "town": np.select([ROWS < 4, ROWS < 9, ROWS % 8 == 0], ["four", "five", "spread"], "most"),
        "rare": np.where(ROWS < 8, ROWS + 0.5, np.nan),
        "lone": np.where(ROWS == 3, 735_100, 0),
        "card": ROWS // 8 + 5000,
    }
    by_rows = schema_with(reading={"ignore": ("who", "card")}, **columns)
    assert by_rows.columns[1].values == ("five", "most", "spread")
    assert by_rows.left_out.keys() == {"who", "card", "lone"}
    by_groups = schema_with(reading={"group": "who"}, **columns)
    assert by_groups.columns[1].values == ("most", "spread")
    assert by_groups.left_out.keys() == {"rare", "lone", "card"}


def test_nothing_that_is_stored_quotes_a_title_a_rare_cell_or_an_extreme(tmp_path):
    settings = Options()
    unseen = np.setdiff1d(ROWS, prepare(table_of_frame(FRAME, "X"), Reading(), settings).prior_rows)[0]
    frame = FRAME.assign(note=np.resize(["a", "b"], 200))
    frame.loc[unseen] = [-7351.0, "Secret diagnosis", "Secret note"]
    frame.loc[len(frame)] = [0, None, "a"]
    (tmp_path / "t.csv").write_text("Secret clinic\n" + frame.to_csv(index=False))
    table = prepare_file(tmp_path / "t.csv", Layout(), Reading(missing_labels="drop"), settings)
    stored = json.dumps([msgspec.to_builtins(table.schema), table.notes, table.warnings, table.signs]).lower()
    assert "too rare among the prior's rows" in stored
    assert "secret" not in stored
    assert "7351" not in stored.replace(table.notes["file_sha256"], "")


def test_an_arrays_feature_that_one_row_has_or_that_numbers_the_rows_is_zero(tmp_path):
    x = np.column_stack([FRAME.level, ROWS, np.diag(735_100.0 + ROWS)[:, :20]])
    table = prepare(ArraySource(tmp_path, x, RNG.integers(2, size=200), None, ()), Reading(), Options())
    assert {(each.centre, each.scale) for each in table.schema.columns[1:]} == {(0, 1)}
    assert not table.examples.x[table.prior_rows, 1:].any()
    assert "Left out, since it only numbers the rows: column '1'." in table.notes["reading"]


@pytest.mark.parametrize("dtype", [bool, int])
def test_the_names_of_one_hot_columns_that_few_rows_have_are_shown_but_not_stored(dtype):
    people = pd.get_dummies(pd.Series([f"Doe{n}" for n in ROWS // 2]), dtype=dtype)
    table = prepare(table_of_frame(pd.concat([FRAME, people], axis=1), "X"), Reading(), Options())
    assert "Doe" not in json.dumps([msgspec.to_builtins(table.schema), table.notes])
    assert f"differ in it: {table.schema.withheld_names} columns." in table.notes["reading"][-1]
    assert table.schema.withheld_names == len(people.columns)
    assert all(repr(name) in table.said[-1] for name in people)


def test_a_rare_label_is_no_class_unless_it_is_a_number_or_one_of_two():
    assert schema_with(label=FRAME.label.mask(ROWS < 4, "no (Jane Doe withdrew)")).classes == ("no", "yes")
    assert schema_with(label=np.where(ROWS < 4, 7, ROWS % 2)).classes == ("0", "1", "7")
    assert schema_with(label=np.where(ROWS < 4, "yes", "no")).classes == ("no", "yes")
