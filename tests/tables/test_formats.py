"""One table gives the same examples in every format that is read."""

import bz2
import datetime
import decimal
import gzip
import lzma
import struct
import sys
import zipfile

import msgspec
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nonvacuous as nv
from nonvacuous.runs.schema import Layout
from nonvacuous.tables import limits
from nonvacuous.tables.options import Options
from nonvacuous.tables.preparation import prepare
from nonvacuous.tables.reading import Reading
from nonvacuous.tables.sources import read_source, table_of_frame
from tests.tables.support import read, standardised

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(RNG.random(60) < 0.2, np.nan, RNG.normal(size=60).round(3)),
        "count": RNG.integers(9, size=60),
        "town": RNG.choice(["Zürich", "New York"], 60),
        "member": RNG.random(60) < 0.5,
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(400, size=60), "D"),
        "stay": pd.to_timedelta(RNG.integers(200_000, size=60), "s"),
        "label": RNG.integers(2, size=60),
    }
)
CSV = FRAME.to_csv(index=False).encode()


def arff(path):
    kinds = [
        "numeric",
        "integer",
        "{Zürich,'New York'}",
        "{False,True}",
        'date "yyyy-MM-dd"',
        "string",
        "{0,1}",
    ]
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in zip(FRAME, kinds, strict=True))
    quoted = FRAME.assign(stay=[f"'{each}'" for each in FRAME.stay]).replace("New York", "'New York'")
    rows = quoted.to_csv(index=False, header=False, na_rep="?", lineterminator=",\n")
    path.write_text(f"% made up\n@relation t\n{header}@data\n{rows}", encoding="utf-8")


def workbook(frame):
    """With an index, and margins above and to the left."""
    book = openpyxl.Workbook()
    cells = frame.astype(object).where(frame.notna(), None)
    for row in [[], [], [None, None, *frame], *([None, *row] for row in cells.itertuples())]:
        book.active.append(row)
    return book


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", CSV)


WRITERS = {
    "t.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV)),
    "t.csv.bz2": lambda path: path.write_bytes(bz2.compress(CSV)),
    "t.csv.xz": lambda path: path.write_bytes(lzma.compress(CSV)),
    "t.zip": zipped,
    "t.parquet": lambda path: (
        FRAME.set_axis(RNG.permutation(60)).astype({"town": "category"}).to_parquet(path)
    ),
    "float32.parquet": lambda path: FRAME.astype({"size": np.float32}).to_parquet(path),
    "delta.parquet": lambda path: FRAME.to_parquet(
        path, use_dictionary=False, column_encoding={"town": "DELTA_BYTE_ARRAY"}
    ),
    "t.xlsx": lambda path: workbook(FRAME).save(path),
    "t.arff": arff,
}


def examples_of(source):
    return prepare(source, Reading(), Options()).examples.fingerprint()


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_bytes(CSV)
    return examples_of(read_source(tmp_path / "clean.csv"))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_examples_and_a_damaged_file_is_named(tmp_path, clean, name):
    WRITERS[name](path := tmp_path / name)
    assert examples_of(read_source(path)) == clean
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(nv.InputError, match=name):
        read_source(path)


def test_a_frame_gives_the_same_examples(clean):
    assert examples_of(table_of_frame(FRAME, "X")) == clean
    assert examples_of(table_of_frame(FRAME.convert_dtypes(), "X")) == clean


@pytest.mark.parametrize("name", WRITERS)
def test_the_limits_hold_in_each_format(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name)
    monkeypatch.setattr(limits, "MAX_ROWS", 30)
    with pytest.raises(nv.InputError, match="the limit is 30"):
        read_source(tmp_path / name)


def test_a_sheet_is_named(tmp_path, clean):
    book = workbook(FRAME)
    book.active.title = "all"
    book.create_sheet("few", 0).append(["a", "b"])
    book["few"].append([1, 2])
    book.save(path := tmp_path / "t.xlsx")
    assert "Name another with --sheet" in read_source(path).notices[0]
    assert examples_of(read_source(path, Layout(sheet="all"))) == clean
    with pytest.raises(nv.InputError, match="no sheet 'none'"):
        read_source(path, Layout(sheet="none"))


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    WRITERS["t.xlsx"](tmp_path / "t.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(nv.InputError, match=r"nonvacuous\[tables\]"):
        read_source(tmp_path / "t.xlsx")


def test_a_hidden_sheet_and_a_chart_are_passed_over(tmp_path, clean):
    book = workbook(FRAME)
    book.create_sheet("draft", 0).append(["a", "b"])
    book["draft"].sheet_state = "hidden"
    book.create_chartsheet("chart", 0).add_chart(openpyxl.chart.BarChart())
    book.save(tmp_path / "t.xlsx")
    assert examples_of(read_source(tmp_path / "t.xlsx")) == clean


def test_a_merged_range_fills_its_cells_and_errors_are_missing(tmp_path):
    frame = FRAME.assign(town=FRAME.town[:15].repeat(4).to_numpy(), lookup="#REF!")
    book = workbook(frame.assign(size=frame["size"].astype(object).fillna("#DIV/0!")))
    book.active["A1"] = "A title across the table"
    for cells in ["A1:J1", *(f"E{row}:E{row + 3}" for row in range(4, 64, 4))]:
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    found = read(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(found.x, read(table_of_frame(frame, "X")).x)
    assert "column 'lookup'" in found.said


def test_a_typed_number_beside_text_is_never_asked_about(tmp_path):
    prices = [1.234, "n/a", 987, 2.345, 7, 5.001] * 10
    workbook(pd.DataFrame({"price": prices, "label": FRAME.label})).save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx").schema.columns[0].centre == pytest.approx(1002.58 / 5)


def test_an_index_and_a_folders_name_stand_first(tmp_path):
    frame = FRAME.rename(columns={"label": "outcome"})
    frame.set_index("town").to_parquet(tmp_path / "t.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["town"], index=False)
    (tmp_path / "parts/_SUCCESS").touch()
    for name in ("t.parquet", "parts"):
        x, _, schema, _ = read(tmp_path / name)
        assert (len(x), schema.label, schema.columns[0].values) == (60, "outcome", ("new york", "zürich"))


def test_declared_types_are_kept(tmp_path):
    wards, amounts = np.arange(60) % 3 + 1, RNG.integers(10**5, size=60)
    columns = {
        "category": pa.array(wards).dictionary_encode(),
        "code": [f"0{ward}" for ward in wards],
        "digits": list(map(str, amounts)),
        "money": [decimal.Decimal(int(each)) / 100 for each in amounts],
        "clock": [datetime.time(*divmod(int(each) % 1440, 60)) for each in amounts],
        "day": pa.array(amounts.astype(np.int32) // 10, pa.date32()),
        "photo": [b"\xff\xd8"] * 60,
        "vector": [[1.0, 2.0]] * 60,
        "label": FRAME.label,
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(nv.InputError, match="lists or records in column 'vector'"):
        read(tmp_path / "t.parquet")
    x, _, schema, _ = read(tmp_path / "t.parquet", ignore=("vector",))
    types = [each["type"] for each in msgspec.to_builtins(schema)["columns"]]
    assert types == ["category", "category", "number", "number", "duration", "time"]
    assert schema.left_out["photo"] == "it holds bytes"
    expected = map(standardised, (amounts, amounts, amounts % 1440, amounts // 10))
    np.testing.assert_allclose(x[:, 6:], np.column_stack(list(expected)), atol=1e-6)


def test_arff_keeps_quoted_names_and_nominal_digits(tmp_path):
    head = "@RELATION 'a b'\n@ATTRIBUTE\t'ward\\'s no'{1,2,3}\n@attribute \"a, b\" real [0,9]\n"
    rows = "".join(f"{n % 3 + 1},{n % 7},{n % 2}\n" for n in range(30))
    (tmp_path / "t.arff").write_text(f"{head}@attribute y {{0,1}}\n@data\n{rows}{{1 4}}\n")
    x, y, schema, _ = read(tmp_path / "t.arff")
    assert [each.name for each in schema.columns] == ["ward's no", "a, b"]
    assert (x[-1, :3].tolist(), y[-1]) == ([1, 0, 0], 0)


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_the_resolution_of_times_and_durations_does_not_matter(clean, unit):
    frame = FRAME.astype({"seen": f"datetime64[{unit}]", "stay": f"timedelta64[{unit}]"})
    zoned = frame.seen.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    assert examples_of(table_of_frame(frame.assign(seen=zoned), "X")) == clean


def test_a_small_file_that_unpacks_hugely_is_refused(tmp_path):
    zeros = pa.repeat(pa.scalar(0, pa.int8()), 3_000_000)
    pq.write_table(pa.table(dict.fromkeys("abcdefgh", zeros)), tmp_path / "t.parquet", compression="zstd")
    (tmp_path / "t.csv.bz2").write_bytes(
        bz2.compress(b"0," * 500 + b"0\n") + bz2.compress(b"0" * 10**6 + b"\n") * 200
    )
    for name in ("t.parquet", "t.csv.bz2"):
        with pytest.raises(nv.InputError, match=r"unpack to .* but the limit is"):
            read_source(tmp_path / name)


def test_a_long_text_that_recurs_in_parquet_is_refused(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"note": texts}), tmp_path / "t.parquet", store_schema=False)
    with pytest.raises(nv.InputError, match="but the limit is"):
        read_source(tmp_path / "t.parquet")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the reader's memory.")
@pytest.mark.parametrize(
    ("address", "stray"), [("Z50000", " "), ("AZ7", "note"), ("XFD1048576", " "), ("XFD1048576", "note")]
)
def test_a_stray_far_cell_does_no_harm(tmp_path, address, stray):
    frame = FRAME.assign(town=FRAME.town[:15].repeat(4).to_numpy())
    book = workbook(frame.assign(size=frame["size"].astype(object).fillna("#DIV/0!")))
    book.active.merge_cells("E4:E7")
    book.active[address] = stray
    book.save(tmp_path / "t.xlsx")
    table = read_source(tmp_path / "t.xlsx")
    assert examples_of(table) == examples_of(table_of_frame(frame, "X"))
    assert (f"Cell {address} lies far outside" in " ".join(table.notices)) == (stray == "note")


def write_ods(path, sheets):
    """Write sheets whose rows are given as XML, since no library at hand writes this format."""
    prefix = "urn:oasis:names:tc:opendocument:xmlns"
    spaces = " ".join(f'xmlns:{name}="{prefix}:{name}:1.0"' for name in ("office", "table", "text"))
    tables = "".join(
        f'<table:table table:name="{name}">{rows}</table:table>' for name, rows in sheets.items()
    )
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:document-content {spaces}>{body}</office:document-content>")


def test_a_merged_range_fills_its_cells_in_ods(tmp_path):
    def cell(text, rows=1, columns=1):
        spans = f'table:number-rows-spanned="{rows}" table:number-columns-spanned="{columns}"'
        return (
            f'<table:table-cell office:value-type="string" {spans}><text:p>{text}</text:p></table:table-cell>'
        )

    def row(*cells):
        margin = '<table:table-cell table:number-columns-repeated="2"/>'
        return f"<table:table-row>{margin}{''.join(cells)}</table:table-row>"

    covered = "<table:covered-table-cell/>"
    blank = "<table:table-cell/>"
    rows = [
        '<table:table-row table:number-rows-repeated="3"><table:table-cell/></table:table-row>',
        row(cell("site"), cell("ward"), cell("label")),
        row(cell("north", rows=2), cell("a"), cell("yes")),
        row(covered, cell("b"), cell("no")),
        row(blank, cell("a"), cell("yes")),
        row(cell("south", columns=2), covered, cell("no")),
    ]
    write_ods(tmp_path / "t.ods", {"other": row(cell("x", rows=9)), "visits": "".join(rows)})
    table = read_source(tmp_path / "t.ods", Layout(sheet="visits"))
    assert table.column("site").cells.tolist() == ["north", "north", "", "south"]
    assert table.column("ward").cells.tolist() == ["a", "b", "a", "south"]


def write_xlsb(path, rows, merged):
    """Write one sheet of texts. A record is its type and length, in groups of seven bits, and its bytes."""

    def record(number, body=b""):
        head = [number] if number < 128 else [number % 128 + 128, number // 128]
        return bytes([*head, len(body)]) + body

    def text(characters):
        return struct.pack("<I", len(characters)) + characters.encode("utf-16-le")

    sheet = record(129) + record(148, struct.pack("<4I", 0, len(rows) - 1, 0, len(rows[0]) - 1)) + record(145)
    for number, cells in enumerate(rows):
        sheet += record(0, struct.pack("<I", number) + bytes(13))
        sheet += b"".join(
            record(6, struct.pack("<2I", n, 0) + text(cell)) for n, cell in enumerate(cells) if cell
        )
    # The merged range is its first and last row, and then its first and last column.
    sheet += record(146) + record(177, struct.pack("<I", 1)) + record(176, struct.pack("<4I", *merged))
    book = record(156, struct.pack("<2I", 0, 1) + text("rId1") + text("visits")) + record(144) + record(132)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.bin", book)
        archive.writestr("xl/worksheets/sheet1.bin", sheet + record(178) + record(130))
        link = '<Relationship Id="rId1" Type="worksheet" Target="worksheets/sheet1.bin"/>'
        archive.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{link}</Relationships>")


def test_a_merged_range_fills_its_cells_in_xlsb(tmp_path):
    rows = [["label", "site"], ["yes", "north"], ["no", ""], ["yes", ""]]
    write_xlsb(tmp_path / "t.xlsb", rows, merged=(1, 2, 1, 1))
    assert read_source(tmp_path / "t.xlsb").column("site").cells.tolist() == ["north", "north", ""]


def test_wide_margins_do_not_make_a_title_of_the_header(tmp_path):
    FRAME[["label", "size", "count"]].to_excel(tmp_path / "t.xlsx", startcol=4, index=False)
    (tmp_path / "t.csv").write_text(
        FRAME[["label", "size", "count"]].to_csv(index=False, lineterminator=",,,,\n")
    )
    for name in ("t.xlsx", "t.csv"):
        assert read(tmp_path / name).y.tolist() == FRAME.label.tolist()


def test_a_column_that_only_a_later_part_has_is_read(tmp_path):
    (tmp_path / "parts").mkdir()
    FRAME[:30].drop(columns="count").to_parquet(tmp_path / "parts/0.parquet")
    FRAME[30:].to_parquet(tmp_path / "parts/1.parquet")
    count = read(tmp_path / "parts").schema.columns[-1]
    assert (count.name, count.absent) == ("count", 0.5)


@pytest.mark.parametrize(("java", "form"), [("yyyyMMdd", "%Y%m%d"), ("yy/MM/dd", "%y/%m/%d")])
def test_arff_dates_have_the_form_that_they_declare(tmp_path, java, form):
    rows = FRAME[["seen", "label"]].to_csv(index=False, header=False, date_format=form)
    head = f'@relation r\n@attribute seen date "{java}"\n@attribute y {{0,1}}\n@data\n'
    (tmp_path / "t.arff").write_text(head + rows)
    np.testing.assert_allclose(
        read(tmp_path / "t.arff").x[:, 0], standardised(FRAME.seen.astype("int64")), atol=1e-6
    )


@pytest.mark.parametrize(
    "change",
    [
        {"count": pd.arrays.SparseArray(FRAME["count"])},
        {"size": FRAME["size"].to_numpy().astype(">f8")},
        {"town": pd.arrays.ArrowExtensionArray(pa.array(FRAME.town.tolist(), pa.string_view()))},
        {"town": pd.arrays.ArrowExtensionArray(pa.array(1 * (FRAME.town == "Zürich")).dictionary_encode())},
    ],
)
def test_how_a_frame_stores_a_column_does_not_matter(clean, change):
    assert examples_of(table_of_frame(FRAME.assign(**change), "X")) == clean
