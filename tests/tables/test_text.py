"""A table as people really save it gives what a clean one gives, or a message that names the place."""

import csv
import datetime
import io
import re

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nonvacuous as nv
from nonvacuous.inputs.examples import NO_CLASS, Examples
from nonvacuous.runs.schema import Layout, Schema
from nonvacuous.tables import disclosure, limits
from nonvacuous.tables.examples import column_values, features_of, in_notation_of
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source
from tests.tables import support

HEADER = ["Größe", "town", "weight", "label"]
SIZES = np.array([1.5, -2.25, 1030.125, 4.0, 0.5, 6.75, 7.0, 8.5])
TOWNS = ["Zürich", "Köln, Stadt", "Zürich", "Oslo", "Köln, Stadt", "Oslo", "Oslo", "Zürich"]
LABELS = ["sick", "well", "well", "sick", "well", "sick", "well", "well"]
ROWS = [[str(SIZES[row]), TOWNS[row], str(row * row), LABELS[row]] for row in range(8)]


def written(rows=(HEADER, *ROWS), cell=str, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([map(cell, row) for row in rows])
    return text.getvalue()


def changed(row, column, text):
    rows = [list(each) for each in (HEADER, *ROWS)]
    rows[row][column] = text
    return written(rows)


@pytest.fixture(autouse=True)
def few_rows_suffice(monkeypatch):
    """These tables are small enough to read. What a run may disclose is tested elsewhere."""
    monkeypatch.setattr(disclosure, "MIN_SUBJECTS", 1)
    monkeypatch.setattr(disclosure, "is_numbering", lambda *_: False)


@pytest.fixture
def read(tmp_path):
    def encode(contents, rows=None, **options):
        (path := tmp_path / "t.csv").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        x, y, _, said = support.read(path, rows, **options)
        return Examples(x, y), said

    return encode


def decimal_commas(text):
    return text.replace(".", ",")


SAVED = {
    "clean": written(),
    "tabs": written(delimiter="\t"),
    "semicolons and decimal commas": written(cell=decimal_commas, delimiter=";"),
    "decimal commas in quotes": written(cell=decimal_commas),
    "thousands": changed(3, 0, "1,030.125"),
    "a byte-order mark": written().encode("utf-8-sig"),
    "Windows": written(lineterminator="\r\n").encode("cp1252"),
    "Excel's Unicode text": written(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "old Mac line ends": written(lineterminator="\r"),
    "blank rows": written([[], HEADER, *ROWS[:3], [], [""] * 4, *ROWS[3:], [], []]),
    "a title": written([["Patients, 2026"], [], HEADER, *ROWS]),
    "a padded title": written([["Patients", "", "", ""], HEADER, *ROWS]),
    "a year and a date above": written(
        [["2026"], ["Exported", "2026-01-05"], ["", "Study", "", ""], HEADER, *ROWS]
    ),
    "UTF-16 without a mark": written().encode("utf-16-le"),
    "a unit": written([HEADER, *([f"{a} m²", b, f"{c}kg", d] for a, b, c, d in ROWS)]),
    "aligned by spaces": "".join(
        " ".join(f'"{cell}"'.rjust(15) for cell in row) + " \n" for row in (HEADER, *ROWS)
    ),
    "R's row names": written(
        [HEADER, *([n, *row] for n, row in enumerate(ROWS, 1))], delimiter=" ", quoting=csv.QUOTE_ALL
    ),
    "NumPy's header": written([["# label", *HEADER[:3]], *(row[3:] + row[:3] for row in ROWS)]),
    "an accountant's minus": changed(2, 0, "(2.25)"),
    "Ctrl-Z": written() + "\x1a",
    "units": written([HEADER, *([f"{a} €", b, f"{c}%", d] for a, b, c, d in ROWS)]),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "spaces": written(cell=lambda text: f" {text}  "),
    "letter case": written([map(str.upper, HEADER), *ROWS[:4], *(map(str.title, row) for row in ROWS[4:])]),
    "a delimiter ends each row": written([[*row, ""] for row in (HEADER, *ROWS)]),
    "pandas' index": written([["", *HEADER], *([number, *row] for number, row in enumerate(ROWS))]),
    "the label first": written([row[3:] + row[:3] for row in (HEADER, *ROWS)]),
    "no header": written(ROWS),
}


@pytest.mark.parametrize("contents", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_right_examples(read, contents):
    (x, y), _ = read(contents)
    numbers = np.column_stack([SIZES, np.arange(8) ** 2])
    np.testing.assert_allclose(x[:, [0, 4]], (numbers - numbers.mean(0)) / numbers.std(0), rtol=1e-6)
    np.testing.assert_array_equal(x[:, 1:4], np.array(TOWNS)[:, None] == sorted(set(TOWNS)))
    np.testing.assert_array_equal(y, np.array(LABELS) == "well")


def test_scales_categories_and_classes_come_from_the_given_rows_alone(read):
    (x, y), _ = read(
        written([HEADER, *ROWS, ["1e6", "Rome", "", "dead"], ["2", "Rome", "3", "SICK"]]), rows=8
    )
    np.testing.assert_array_equal(x[:8], read(written())[0].x)
    assert x[8].tolist() == [30, 0, 0, 0, 0]
    assert y[8:].tolist() == [NO_CLASS, 0]


def test_what_was_guessed_or_skipped_is_said(read):
    assert "Row 1 is a title" in read(SAVED["a title"])[1]
    assert "no header" in read(SAVED["no header"])[1]
    assert "column 'number 1'" in read(SAVED["pandas' index"])[1]
    assert "read as utf-8. It has tabs" in read(SAVED["tabs"])[1]
    assert "read as cp1252" in read(SAVED["Windows"])[1]
    assert "m² in 'Größe', kg in 'weight'" in read(SAVED["a unit"])[1]
    assert "flagged, in 'weight'" in read(changed(2, 2, r"\N"))[1]
    assert "mark is a comma in 'Größe'" in read(SAVED["decimal commas in quotes"])[1]
    assert "'well' (4) = 'WELL' (1)" in read(changed(2, 3, "WELL"))[1]
    assert "several lines into row 3" in read(changed(2, 1, "New\nYork"))[1]
    assert "Row 1 is taken for the header" in read("1,2,3\n5,4,0\n4,7,1\n")[1]
    (x, _), said = read(changed(2, 2, "NA"))
    assert "flagged, in 'weight'" in said
    assert x[:, 5].tolist() == [0, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (changed(3, 0, "tall"), "row 4, column 'Größe': 'tall' is not a number"),
        (changed(3, 0, "1,5"), "row 4, column 'Größe': '1,5' does not fit"),
        (changed(5, 2, "inf"), "row 6, column 'weight': 'inf' is not a finite"),
        (changed(8, 3, ""), "row 9, column 'label': '' is no label"),
        (changed(0, 1, "WEIGHT "), "2 columns are named 'weight'"),
        (written() + "1,2\n", "row 10: it has 2 cells, but row 1 has 4"),
        (written() + "1,a,2,well,5\n", "row 10: it has 5 cells"),
        (written() + '1,"a,2,well\n', "row 10: .*quotation mark"),
        ('a,label\n"1,234",x\n"2,345",y\n', "row 2, column 'a': '1,234' could be a decimal"),
        ("a;label\n987;x\n1.234;y\n", "row 3, column 'a': '1.234' could be a decimal"),
        ("a;label\n987;x\n1,234;y\n", "row 3, column 'a': '1,234' could be a decimal"),
        ("a;note;label\n987;2.1;x\n1.234;new;y\n5;old;x\n", "'1.234' could be a decimal"),
        ("a,label\n$5,x\n¥500,y\n", "row 3, column 'a': '¥500' is not in"),
        ("a,label\n45%,x\n0.3,y\n", "row 3, column 'a': '0.3' lacks the %"),
        ("a,label\n1,0\n2,NA\n3,1\n", "row 3, column 'label': 'NA' is no label"),
        ('a,b,label\n1,",x\n2,c,y\n3,",x\n4,c,y\n', "row 2: a stray quotation mark .* to 4"),
        (changed(3, 3, "NA"), "row 4, column 'label': 'NA' is no label.*drop.*keep"),
        (written() + "9,Oslo,9,well\n,,,Total\n", "row 11, column 'label': 'Total' .* totals"),
        (written() + "1,Oslo,1,well\n1057.125,Oslo,141,well\n", "row 11, .* totals.*--skip-last 1"),
        ("<!DOCTYPE html>", "t.csv"),
        (b"\x01\0\x02\x03\0\0\0\0" * 9, "not a text file"),
        ("a,label\n1,x\n2,x\n", "always 'x'"),
        ("a,label\n" + "".join(f"1,{n}.5\n" for n in range(30)), "--risk absolute=CAP"),
        (written([HEADER]), "no rows"),
        ("", "empty"),
        (b"PK\x03\x04\x14\0\0\0", "not a text file, but application/zip"),
    ],
)
def test_a_fault_is_named_with_its_place(read, contents, message):
    with pytest.raises(nv.InputError, match=message):
        read(contents)


def test_the_user_settles_what_is_ambiguous(read):
    text = 'a,b,label\n"1,234",1,x\n"2,345",2,y\n"999",2,y\n'
    assert read(text, decimal=",", ignore=("B",))[0].x[:, 0].argsort().tolist() == [0, 1, 2]
    assert read(text, decimal=".", ignore=("B",))[0].x[:, 0].argsort().tolist() == [2, 0, 1]
    assert read(text, label=" B", ignore=("a",))[0].y.tolist() == [0, 1, 1]
    assert read(text, text=("b",), ignore=("a",))[0].x.tolist() == [[1, 0], [0, 1], [0, 1]]
    assert read('A, "long, title\nof, two, lines\n' + text, skip=2, decimal=",")[0].y.tolist() == [0, 1, 1]
    assert read("x,label\n1,a\n2,A\n3,b\n", exact_labels=True)[0].y.tolist() == [1, 0, 2]
    with pytest.raises(nv.InputError, match="no column 'c'"):
        read(text, label="c")


def test_another_file_keeps_the_first_ones_decimal_mark_unless_it_shows_its_own(tmp_path):
    def source(text):
        (tmp_path / "t.csv").write_text(text)
        return read_source(tmp_path / "t.csv")

    def features(text):
        later = source(text)
        fitted = in_notation_of(schema, later, Reading())
        return features_of(fitted, column_values(fitted, later))

    learnt = support.read(source("a;label\n1.000;x\n3.000;y\n"), decimal=",").schema
    schema = msgspec.json.decode(msgspec.json.encode(learnt), type=Schema)
    for cell, expected in {"4.000": 2, "2500.0": 0.5, "2500,0": 0.5}.items():
        assert features(f"a;b\n{cell};1\n").item() == expected
    with pytest.raises(nv.InputError, match="--decimal"):
        features("a;b\n4.000;0.5\n")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS", "MAX_FEATURES"])
def test_the_limits_hold(read, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(nv.InputError, match="but the limit is 3"):
        read(written())


@given(st.lists(st.tuples(st.integers(0, 10**4), st.sampled_from([*',;\t"\n\r .-e\0é', ""])), max_size=4))
def test_a_damaged_table_is_refused_or_gives_finite_features(tmp_path_factory, edits):
    text = list(written())
    for position, character in edits:
        text[position % len(text)] = character
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_bytes("".join(text).encode())
    try:
        source = read_source(path)
        x, y, *_ = support.read(source)
    except nv.InputError:
        return
    assert np.isfinite(x).all()
    assert len(y) + len(source.notices) >= 8 - len(edits)


@pytest.mark.parametrize(
    ("header", "row", "width"),
    [
        ("s1,s2,s3,y", "0|1,1|1,1|1,0", 4),
        ("tags,y", "aa;bb;cc;aa,1", 2),
        ("tags\ty", "aa,bb,cc,aa\t1", 2),
        ("note;y", '"say ""x"", ok";1', 2),
        ("tags\nc", "c\nc\na|b", 1),
    ],
)
def test_another_delimiter_inside_the_cells_does_not_cut_them(tmp_path, header, row, width):
    (tmp_path / "t.csv").write_text("\n".join([header, *[row] * 40]))
    known = re.findall(r"\w+", header)[:width]
    assert read_source(tmp_path / "t.csv", Layout(header=True), known_names=known).names == known
    try:
        table = read_source(tmp_path / "t.csv", Layout(header=True))
    except nv.InputError as error:
        assert "--delimiter" in str(error)  # noqa: PT017
        table = read_source(
            tmp_path / "t.csv", Layout(header=True, delimiter=re.findall("[,\t]", header + "\t")[0])
        )
    assert len(table.names) == width


def test_a_named_encoding_is_used_and_a_wrong_one_is_refused(read):
    text = "体重,結果\n1,合格\n2,不合格\n3,合格\n".encode("shift_jis")
    assert "read as shift_jis" in (said := read(text, charset="shift_jis")[1])
    assert "'結果' has 2 classes: '不合格', '合格'" in said
    assert "give --encoding" in read(SAVED["Windows"])[1]
    for name, message in {"utf-8": "cannot be decoded", "klingon": "--encoding takes a name"}.items():
        with pytest.raises(nv.InputError, match=message):
            read(text, charset=name)


def test_rows_without_a_label_are_dropped_or_kept_as_the_user_says(read):
    assert read(changed(3, 3, "NA"), missing_labels="drop")[0].y.tolist() == [0, 1, 0, 1, 0, 1, 1]
    assert read(changed(3, 3, "NA"), missing_labels="keep")[0].y.tolist() == [1, 2, 0, 1, 2, 1, 2, 2]
    assert read(changed(3, 3, "None"))[0].y.tolist() == [1, 2, 0, 1, 2, 1, 2, 2]


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d.%m.%Y", "%m/%d/%Y %I:%M %p", "%d %b %Y"]
)
def test_dates_are_points_in_time(read, form):
    offsets = np.array([0, 3, 20, 45, 46, 400, 401, 1000])
    dates = [(datetime.date(2020, 1, 5) + datetime.timedelta(int(n))).strftime(form) for n in offsets]
    text = written([["day", "label"], *zip(dates, LABELS, strict=True)])
    np.testing.assert_allclose(read(text)[0].x[:, 0], (offsets - offsets.mean()) / offsets.std(), atol=1e-6)


def test_a_unit_is_learnt_on_the_given_rows_and_another_is_refused(read):
    with pytest.raises(nv.InputError, match="row 5, column 'w': '150 lb' is not in kg"):
        read("w,label\n70 kg,a\n80 kg,b\n60 kg,a\n150 lb,b\n", rows=3)


def test_codes_that_are_mostly_numbers_are_text(read):
    codes = [f"B/7 {n}" if n % 4 == 0 else str(n) for n in range(3000, 3040)]
    (x, _), said = read(
        written([["ticket", *HEADER], *([code, *row] for code, row in zip(codes, ROWS * 5, strict=True))])
    )
    assert x.shape == (40, 45)
    assert "Of categories: 'ticket'" in said


def test_a_category_named_total_is_no_row_of_totals(read):
    assert len(read(written() + "2,total,3,well\n")[0].y) == 9


def test_a_quantity_keeps_its_units(read):
    (_, y), _ = read(SAVED["a unit"], label="Größe", quantity=True)
    np.testing.assert_array_equal(y, SIZES)
    with pytest.raises(nv.InputError, match="does not hold numbers"):
        read(written(), quantity=True)


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        *(("cp1252", word) for word in ("café", "£ off", "°C", "µg", "Größe", "it’s", "São João", "Å")),
        ("cp1251", "диагноз"),
        ("shift_jis", "陽性と診断"),
        ("gb18030", "诊断结果阳性"),
        ("cp949", "진단 결과"),
        ("utf-32", "é"),
    ],
)
def test_an_encoding_is_detected(read, encoding, word):
    assert repr(word) in read(written().replace("sick", word).encode(encoding, "replace"))[1]


def test_an_encoding_is_detected_from_a_late_row(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        ("a,label\n" + "1,cold\n2,warm\n" * 10_000 + "3,tiède\n").encode("cp1252")
    )
    assert support.read(tmp_path / "t.csv").schema.classes == ("cold", "tiède", "warm")


@pytest.mark.parametrize("sign", ["₹{}", "R$ {}", "USD {}", "{} CHF", "Rs. {}"])
def test_a_shared_currency_is_dropped(read, sign):
    (x, _), _ = read(written([HEADER, *([sign.format(a), *rest] for a, *rest in ROWS)]))
    np.testing.assert_array_equal(x, read(written())[0].x)


def test_a_quotation_between_tabs_and_a_long_note_are_cells(read):
    text = written(delimiter="\t")
    assert len(read(text.replace("Oslo", '"Better" was the reply', 1))[0].y) == 8
    assert len(read(text.replace("Oslo", "word " * 30_000, 1))[0].y) == 8


@pytest.mark.parametrize("name", ["t.json", "t.dta", "t.jsonl.gz"])
def test_another_format_is_refused_by_name(tmp_path, name):
    (tmp_path / name).write_text(written())
    with pytest.raises(nv.InputError, match="which is not read"):
        read_source(tmp_path / name)
