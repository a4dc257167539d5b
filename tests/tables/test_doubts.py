"""What can be read in two ways is asked about, with a cell and an option. What cannot is read."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from nonvacuous.core.errors import InputError
from nonvacuous.runs.schema import Layout
from nonvacuous.tables.doubts import Doubt
from nonvacuous.tables.examples import column_values, in_notation_of, read_again
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare_file
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source
from tests.tables.support import read, standardised

RNG = np.random.default_rng(0)
ROWS = 60
FRAME = pd.DataFrame({"rooms": RNG.integers(1, 9, ROWS), "area": RNG.integers(30, 90, ROWS)})
FRAME["sold"] = RNG.choice(["yes", "no"], ROWS)
PRICES = 1000 * RNG.integers(100, 900, ROWS)
DAYS = pd.to_datetime(
    {"year": RNG.integers(1940, 2000, ROWS), "month": FRAME.rooms, "day": FRAME.area % 12 + 1}
)


@pytest.fixture
def saved(tmp_path):
    def save(table, **options):
        text = table if isinstance(table, str) else table.to_csv(index=False, **options)
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return tmp_path / "t.csv"

    return save


def with_points(numbers):
    return [f"{each:,}".replace(",", ".") for each in numbers]


@pytest.mark.parametrize("delimiter", [";", ",", "\t"])
def test_a_quantity_that_could_have_thousands_is_asked_about(saved, delimiter):
    path = saved(FRAME.assign(price=with_points(PRICES)), sep=delimiter)
    with pytest.raises(Doubt, match=r"row 2, column 'price': '\d+.000' could .* --decimal"):
        read(path, quantity=True)
    np.testing.assert_array_equal(read(path, quantity=True, decimal=",").y, PRICES)


def test_thousands_are_not_asked_about_where_the_file_shows_them_or_they_change_nothing(saved):
    shown = FRAME.assign(area=[f"{each},5" for each in FRAME.area], price=with_points(PRICES))
    np.testing.assert_array_equal(read(saved(shown, sep=";"), quantity=True).y, PRICES)
    feature = read(saved(FRAME.assign(rooms=with_points(PRICES)), sep=";")).x[:, 0]
    np.testing.assert_allclose(feature, standardised(PRICES), atol=1e-6)
    decimals = PRICES + FRAME.area
    assert read(saved(FRAME.assign(price=with_points(decimals))), quantity=True).y == pytest.approx(
        decimals / 1000
    )


@pytest.mark.parametrize(("form", "day_first"), [("%d/%m/%Y", True), ("%m-%d-%Y", False)])
def test_day_or_month_is_asked_about_unless_one_date_shows_it(saved, form, day_first):
    path = saved(FRAME.assign(rooms=DAYS.dt.strftime(form)))
    with pytest.raises(Doubt, match=r"column 'rooms': .* --day-first or --month-first"):
        read(path)
    expected = standardised(DAYS.astype("int64"))
    np.testing.assert_allclose(read(path, day_first=day_first).x[:, 0], expected, atol=1e-6)
    shown = DAYS.mask(DAYS.index == ROWS - 1, pd.Timestamp("1980-01-31"))
    assert read(saved(FRAME.assign(rooms=shown.dt.strftime(form))), rows=30).schema.columns[0].form == form


def test_a_century_is_asked_about_where_it_could_change_the_order(saved):
    path = saved(FRAME.assign(rooms=DAYS.dt.strftime("%d.%m.%y")))
    with pytest.raises(Doubt, match=r"column 'rooms': '\d\d.\d\d.6\d' .* --first-year"):
        read(path)
    np.testing.assert_allclose(
        read(path, first_year=1930).x[:, 0], standardised(DAYS.astype("int64")), atol=1e-6
    )
    recent = pd.Timestamp("1995-01-01") + pd.to_timedelta(FRAME.area * 50, "D")
    found = read(saved(FRAME.assign(rooms=recent.dt.strftime("%d.%m.%y"))))
    np.testing.assert_allclose(found.x[:, 0], standardised(FRAME.area), atol=1e-6)


def test_a_first_row_that_could_be_an_example_is_asked_about(saved):
    path = saved("\n".join(f"A{n},b{n}@example.org,city{n % 4},{n % 3 == 0}" for n in range(ROWS)))
    with pytest.raises(Doubt, match=r"row 1: .*'city0', a header or an example"):
        read(path)
    assert len(read(path, header=False).y) == ROWS


@pytest.mark.parametrize("frame", [FRAME, FRAME.assign(rooms=np.where(FRAME.rooms > 4, "a", "b"), area="c")])
def test_a_second_header_row_is_asked_about(saved, frame):
    clean = read(saved(frame)).x
    path = saved(frame.to_csv(index=False).replace("\n", "\nHow many?,How large?,Was it sold?\n", 1))
    with pytest.raises(Doubt, match=r"row 2, column 'rooms': 'How many\?' .* --header-rows 2"):
        read(path)
    np.testing.assert_array_equal(read(path, header_rows=2).x, clean)


SUMS, MEANS = (",".join(map(str, FRAME[["rooms", "area"]].agg(how).round(2))) for how in ("sum", "mean"))


@pytest.mark.parametrize(
    "rows", [[f"{SUMS},"], [f"{MEANS},"], ["4,60,Average"], [f"{SUMS},Total", f"{MEANS},Mean"], [",,Total:"]]
)
def test_totals_and_averages_are_asked_about(saved, rows):
    clean = read(saved(FRAME)).x
    rows = [row.replace("4,60", f"4,{FRAME.area.mean():.0f}") for row in rows]
    path = saved(FRAME.to_csv(index=False) + "\n".join(rows))
    with pytest.raises(Doubt, match=rf"row {ROWS + 2}, .* --skip-last {len(rows)}"):
        read(path)
    np.testing.assert_array_equal(read(path, skip_last=len(rows)).x, clean)


def test_a_row_like_totals_is_kept_on_the_users_word(saved):
    assert len(read(saved(FRAME.to_csv(index=False) + f"{SUMS},yes"), skip_last=0).y) == ROWS + 1


def test_ordinary_rows_are_not_taken_for_totals(saved):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(size=(30, 2)).round(seed % 3)
        assert len(read(saved(pd.DataFrame(x, columns=["a", "b"]).assign(y=np.arange(30) % 2))).y) == 30


@pytest.mark.parametrize("sentinel", [-999999, -99, 999, 9999.9])
def test_a_sentinel_is_asked_about_and_either_answer_is_taken(saved, sentinel):
    def examples(frame, *missing):
        return prepare_file(saved(frame), Layout(), Reading(missing=missing), Options()).examples.x

    coded = FRAME.assign(area=FRAME.area.astype(float).mask(FRAME.index % 9 == 1, sentinel))
    with pytest.raises(Doubt, match=f"row 3, column 'area': '{sentinel}") as asked:
        examples(coded)
    as_missing, as_real = (
        shlex.split(each)[0] for each in re.findall(r"--missing (\S+)\.", str(asked.value))
    )
    np.testing.assert_array_equal(examples(coded, as_missing), examples(coded.replace(sentinel, np.nan)))
    assert examples(coded, as_real).shape == (ROWS, 2)


def test_a_top_value_of_nines_among_its_like_is_a_number(saved):
    frame = FRAME.assign(area=FRAME.area.mask(FRAME.index < 5, 99))
    assert not prepare_file(saved(frame), Layout(), Reading(), Options()).schema.columns[1].flag


@pytest.mark.parametrize(("delimiter", "prices"), [(";", PRICES + FRAME.area), (",", [299_999, *PRICES[1:]])])
def test_another_columns_points_do_not_settle_prices(saved, delimiter, prices):
    path = saved(FRAME.assign(area=FRAME.area + 0.0123, price=with_points(prices)), sep=delimiter)
    with pytest.raises(Doubt, match="column 'price'"):
        read(path, quantity=True)


def test_dates_that_contradict_each_other_are_asked_about(saved):
    dates = ["31/01/1980", "30/01/1980", "01/31/1980", *DAYS.dt.strftime("%d/%m/%Y")[3:]]
    with pytest.raises(Doubt, match="row 4, column 'rooms': '01/31/1980'"):
        read(saved(FRAME.assign(rooms=dates)))


def test_a_later_files_years_of_two_digits_lie_near_the_certified_ones(saved):
    schema = read(saved(FRAME.assign(rooms=DAYS))).schema
    later = read_source(saved(FRAME[:1].assign(rooms="25/03/50")))
    days = column_values(in_notation_of(schema, later, Reading()), later)[0]
    assert pd.to_datetime(days[0], unit="D") == pd.Timestamp("1950-03-25")


def test_headings_above_some_names_give_way_to_the_names(saved):
    path = saved("Flat,Jane Doe,\n" + FRAME.to_csv(index=False))
    found = read(path, header_rows=2)
    assert (found.schema.label, "Jane" in found.said, len(found.y)) == ("sold", False, ROWS)
    np.testing.assert_array_equal(read_again(found.schema, path)[0].x, found.x)


def test_subtotals_are_asked_about(saved):
    with pytest.raises(Doubt, match="row 12, column 'sold': 'Subtotal'"):
        read(saved(FRAME.assign(sold=FRAME.sold.mask(FRAME.index % 20 == 10, "Subtotal"))))


@pytest.mark.parametrize(
    ("ordinary", "codes"),
    [(FRAME.area, ["-999", "-888"]), (FRAME.area, ["999", "998"]), (DAYS, ["9999-12-31"])],
)
def test_each_code_of_a_family_is_asked_about_and_so_is_the_last_day(saved, ordinary, codes):
    path = saved(FRAME.assign(area=[*codes, *ordinary.astype(str)[len(codes) :]]))
    for count, code in enumerate(codes):
        with pytest.raises(Doubt, match=f"--missing area={code}"):
            prepare_file(path, Layout(), Reading(missing=tuple(codes[:count])), Options())
    x = prepare_file(path, Layout(), Reading(missing=tuple(codes)), Options()).examples.x
    assert not x[: len(codes), 1].any()


def test_a_word_for_missing_may_fill_most_of_a_column(saved):
    frame = FRAME.assign(area=FRAME.area.astype(str).mask(FRAME.index % 3 > 0, "unknown"))
    assert read(saved(frame), missing=("area=unknown",)).schema.columns[1].centre == FRAME.area[::3].mean()


@pytest.mark.parametrize("name", ["t.parquet", "t.arff"])
@pytest.mark.parametrize(("place", "answer"), [(0, {"header_rows": 2}), (ROWS, {"skip_last": 1})])
def test_the_answer_about_totals_holds_in_typed_formats_too(tmp_path, name, place, answer):
    totals = pd.DataFrame({"rooms": [FRAME.rooms.sum()], "area": [FRAME.area.sum()], "sold": ["yes"]})
    frame = pd.concat([FRAME[:place], totals, FRAME[place:]])
    frame.to_parquet(tmp_path / "t.parquet", index=False)
    attributes = "@attribute rooms real\n@attribute area real\n@attribute sold {yes,no}"
    rows = frame.to_csv(index=False, header=False)
    (tmp_path / "t.arff").write_text(f"@relation r\n{attributes}\n@data\n{rows}")
    with pytest.raises(Doubt, match="totals"):
        read(tmp_path / name)
    np.testing.assert_allclose(read(tmp_path / name, **answer).x[:, 0], standardised(FRAME.rooms), atol=1e-6)


@pytest.mark.parametrize("skip_last", [None, 1])
def test_a_spreadsheets_subtotals_are_asked_about_even_without_their_grand_total(saved, skip_last):
    regions = [*["North"] * 30, "North Total", *["South"] * 27, "South Total", "Grand Total"]
    path = saved(FRAME.assign(rooms=regions))
    with pytest.raises(Doubt, match="row 32, column 'rooms': 'North Total'"):
        read(path, skip_last=skip_last)
    assert len(read(path, skip_last=0).y) == ROWS


def test_a_category_that_ends_in_total_is_no_subtotal(saved):
    tests = np.random.default_rng(0).choice(["Bilirubin", "Bilirubin total", "Albumin"], ROWS)
    assert len(read(saved(FRAME.assign(rooms=tests))).y) == ROWS


def test_headings_that_are_repeated_give_way_to_the_names(saved):
    schema = read(saved("Flat,Flat,Result\n" + FRAME.to_csv(index=False)), header_rows=2).schema
    assert [field.name for field in schema.columns] == ["rooms", "area"]


def test_an_index_without_a_name_does_not_make_totals_the_names(saved):
    path = saved(FRAME.to_csv().replace("\n", f"\nTotal,{SUMS},\n", 1))
    schema = read(path, header_rows=2).schema
    assert [field.name for field in schema.columns] == ["rooms", "area"]


@pytest.mark.parametrize("form", ["%Y-%m-%d {}:30", "%Y-%m-%d %I:30 %p", "%Y.%m.%d %H:30"])
def test_a_date_that_starts_with_its_year_may_have_any_usual_time(saved, form):
    moments = DAYS + pd.to_timedelta(FRAME.area % 24, "h")
    path = saved(FRAME.assign(rooms=[each.strftime(form).format(each.hour) for each in moments]))
    days = column_values(read(path).schema, read_source(path))[0]
    expected = (moments + pd.Timedelta("30min") - pd.Timestamp(0)) / pd.Timedelta("1D")
    np.testing.assert_allclose(days, expected, atol=1e-6, rtol=0)


def test_a_date_that_a_run_could_not_read_stays_missing_when_it_is_verified(saved):
    dates = DAYS.dt.strftime("%Y-%m-%d")
    certified = read(saved(FRAME.assign(rooms=["", *dates[1:]])))
    path = saved(FRAME.assign(rooms=["17.06.1980", *dates[1:]]))
    np.testing.assert_array_equal(read_again(certified.schema, path)[0].x, certified.x)


def test_a_number_for_missing_may_also_be_a_class(saved):
    path = saved(FRAME.assign(rooms=FRAME.rooms - 1, sold=FRAME.area % 2))
    with pytest.raises(InputError, match=r"'0' is no label.* --missing-labels keep"):
        read(path, missing=("0",))
    found = read(path, missing=("0",), missing_labels="keep")
    np.testing.assert_array_equal(found.y, FRAME.area % 2)
    np.testing.assert_array_equal(found.x[:, 1], FRAME.rooms == 1)
