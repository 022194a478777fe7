"""Real tables: text, gaps, ids and groups; long files, which pyarrow reads; and Parquet."""

import datetime
import decimal
import io
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from data_support import listing_of
from framework.config.schema import TableArgs
from framework.data.listing import category_code
from framework.data.sources import csv_reader
from framework.data.sources.table import read_table_inputs
from framework.host.errors import InputError
from framework.inference.task_inputs import in_file
from support import write

SHIPS = """\
id,port,age,alone,label
007,S,22,True,x
008,C,,False,z
009,,NA,True,x
010,S,4.5,,z
"""


def read(content, kind="classification", group=None, **args):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return listing_of("table", "t.csv", kind, args=args, group=group)


def store_of(listing, split="train"):
    return listing.splits[split].inputs


def values_of(store):
    return store[np.arange(len(store))]


def beside_a_number(cells):
    rows = (f'{n % 7}.5,"{cell}",{"xz"[n % 2]}\n' for n, cell in enumerate(cells))
    return "a,b,label\n" + "".join(rows)


def test_text_becomes_codes_and_a_gap_nan():
    listing, (s, c) = read(SHIPS), map(category_code, "SC")
    assert listing.columns == ["port", "age", "alone"]
    assert listing.categories == {"port": {s: "S", c: "C"}}
    expected = [[s, 22, 1], [c, np.nan, 0], [np.nan, np.nan, 1], [s, 4.5, np.nan]]
    np.testing.assert_array_equal(values_of(store_of(listing)), expected)
    assert len(store_of(read(SHIPS + "011,C,1,no,z\n", missing="skip"))) == 2


def test_the_fingerprint_follows_categories_and_gaps_but_not_their_spelling():
    other = "id;port;age;alone;label\n1; S ;22,0;TRUE;x\n2;C;#N/A;no;z\n3;NA;?;1;x\n4;S;4,5;nan;z\n"
    assert read(other).fingerprint == read(SHIPS).fingerprint
    changed = [SHIPS, SHIPS.replace(",C,", ",Q,"), SHIPS.replace("NA", "0"), SHIPS.replace("9,,", "9,None,")]
    assert len({read(one).fingerprint for one in changed}) == 4


@pytest.mark.parametrize(
    "cells",
    [
        ["Yes", "No", "No phone"],
        ["None", "Mild", "Severe"],
        ["18-24", "25-34"],
        ["Market 1", "Market 2"],
        ["3 m", "6 m"],
    ],
)
def test_what_counts_as_categories(cells):
    assert set(read(beside_a_number(cells * 10)).categories["b"].values()) == set(cells)


@pytest.mark.parametrize(
    "cells", [[*range(29), "1O"], [0, 1] * 20 + ["l"], [1.5, 2.5, 3.5] + ["unknown"] * 9, [3, "2 kg"]]
)
def test_a_word_among_numbers_is_an_error_unless_they_are_named_as_categories(cells):
    with pytest.raises(InputError, match=r"t.csv:\d+: column b has .* is not a number.*args.categories"):
        read(beside_a_number(cells))
    assert set(read(beside_a_number(cells), categories="B").categories["b"].values()) == set(map(str, cells))


def test_numbers_as_categories_are_the_same_however_a_program_writes_them():
    listing = read(beside_a_number(["1", "1.0", "2,5", "2.5", "007", ""]), categories="b")
    assert sorted(listing.categories["b"].values()) == ["007", "1", "2.5"]


@pytest.mark.parametrize(
    ("cells", "content"),
    [
        *[
            ([one] * 30, "dates or times")
            for one in ["2024-01-02", "02.01.2024", "1/2/24 9:30", "Jan 2, 2024"]
        ],
        ([f"{n % 25}.5 kg" for n in range(100)], "numbers with units"),
        ([f"Smith, Mr. {n}" for n in range(30)], "ids or free text"),
        ([f"PC {n}" if n % 3 else n for n in range(60)] + [*range(100, 150)], "ids or free text"),
    ],
)
def test_dates_ids_and_free_text_are_named_and_encoded_only_on_request(cells, content, caplog):
    table = beside_a_number(cells)
    assert read(table).columns == ["a"]
    assert f"column b seems to hold {content}" in caplog.text
    with pytest.raises(InputError, match=content):
        read(table, inputs=["a", "b"])
    assert list(read(table, categories="b").categories) == ["b"]


def test_a_misspelt_split_column_is_no_category():
    with pytest.raises(InputError, match="column set may say each row's split"):
        read("a,set,label\n1,train,x\n2,train,z\n3,tset,x\n")


@pytest.mark.parametrize("other", ["male", "Male."])
def test_categories_that_look_alike_get_a_warning(other, caplog):
    read(beside_a_number(["Male", other, "Female"]))
    assert f'"Male" and "{other}", read as two categories' in caplog.text


def test_a_table_of_only_text_has_no_header_if_its_target_is_given_by_number():
    listing = read("p,s,n\ne,s,w\ne,f,w\n", target=1)
    assert (listing.columns, len(store_of(listing))) == (["2", "3"], 3)


def test_a_row_without_its_target_split_or_group_is_left_out(caplog):
    table = "id,a,ward,split,label\nA,1,7,train,x\nB,2,7,train,\nC,3,,train,x\nD,4,8,,z\nE,5,8.0,train,z\n"
    listing = read(table + "F,6,9,val,x\n", group="Ward")
    assert listing.columns == ["a"]
    assert {name: one.tolist() for name, one in listing.groups.items()} == {"train": ["7", "8"], "val": ["9"]}
    assert [values_of(store_of(listing, name)).tolist() for name in ("train", "val")] == [[[1], [5]], [[6]]]
    assert list(pickle.loads(pickle.dumps(store_of(listing))).ids.values) == ["A", "E"]
    assert "line 3, 4. The gaps are in column label, ward" in caplog.text
    assert "line 5. The gaps are in column split" in caplog.text
    assert len(store_of(read("a,target\n1,2\n3,NA\n5,6\n", "regression"))) == 2


def test_the_group_is_never_a_feature_or_the_target():
    assert read(SHIPS, group="age", inputs=["port", "age"]).columns == ["port"]
    with pytest.raises(InputError, match=r"data\.group names the column prot"):
        read(SHIPS, group="prot")
    with pytest.raises(InputError, match=r"data\.group has too"):
        read(SHIPS, group="label", target="label")


def test_the_id_column_is_named_or_found():
    def ids(content, **args):
        found = store_of(read(content, **args)).ids
        return found and (found.column, list(found.values))

    assert ids(SHIPS) == ids(SHIPS, ignore="id") == ("id", ["007", "008", "009", "010"])
    table = ",fold,shop_id,SaleID,code,a,label\n0,0,1,5,7,1,x\n1,1,1,6,3,2,z\n"
    assert ids(table) == ("SaleID", ["5", "6"])
    assert ids(table, id="code") == ("code", ["7", "3"])
    assert read(table, id="code").columns == ["a"]
    assert ids("a,label\n1,x\n2,z\n") is None
    assert ids(SHIPS.replace("007", "é").encode("cp1252"))[1][0] == "\ufffd"


def test_a_table_of_files_has_ids_and_groups_for_each_file():
    for name in "ab":
        Image.new("RGB", (4, 4)).save(f"{name}.png")
    listing = read(
        "patient_id,image,tags\np,a,x\np,a,z\nq,b,z\n", "multilabel", group="patient_id", id="image"
    )
    assert list(store_of(listing).ids.values) == ["a", "b"]
    assert listing.groups["train"].tolist() == ["p", "q"]
    files = read_table_inputs(write("new.csv", "patient_id,image_name\np,b\nq,a\n"), TableArgs(), ())
    assert (files.ids.column, list(files.ids.values)) == ("image_name", ["b", "a"])


def test_for_predicting_the_models_categories_hold_whatever_the_cells_look_like():
    path = write("new.csv", "Age,Port,Id\n,1,b\n3,2.0,a\n")
    store = read_table_inputs(path, TableArgs(), ["port", "age"], ["port"])
    np.testing.assert_array_equal(values_of(store), [[category_code("1"), np.nan], [category_code("2"), 3]])
    assert list(store.ids.values) == ["b", "a"]
    with pytest.raises(InputError, match='column Port has "S", which is not a number'):
        read_table_inputs(write("new.csv", "Port\nS\n"), TableArgs(), ["port"])


# Enough for the last rows to be pyarrow's.
LONG = 450
LATE_LINES = [
    *(
        f"{cell},1,S,x"
        for cell in ["", "NA", "nAn", "-nan", "inf", "1e999", "5-", " 5 ", "1O", "\ufeff5", "$5"]
    ),
    *(f"1.5,{cell},S,x" for cell in ["1.200", '"1,200"', "0x10", '"5"5', '"5', ' "5"', '"5" ', "+5", "-0"]),
    *[
        "",
        ",,,",
        "# note",
        "#,,,",
        "A,B,Port,Label",
        "Total,1,,",
        "1,2,3",
        "1,2,S,x,",
        '1,2,"S\nW",x',
        "1,2,S,",
    ],
]


@pytest.mark.parametrize("late", LATE_LINES)
def test_a_line_far_down_is_read_as_it_is_near_the_top(late, monkeypatch):
    def outcome(table):
        try:
            listing = read(table)
        except InputError as error:
            return str(error)
        return listing.fingerprint, listing.categories, store_of(listing).lines.tolist()

    rows = [f'{n % 9}.25,{n % 13},{"SC"[n % 2]},"{"xz"[n % 3 > 0]}"' for n in range(LONG)]
    rows.insert(LONG - 20, late)
    # Each way round, as a row that is no data shows by its first cell.
    turned = [",".join(row.split(",")[::-1]) if row != late or '"' not in row else row for row in rows]
    tables = ["\r\n".join(["a,b,port,label", *rows]), "\n".join(["label,port,b,a", *turned, ""])]
    monkeypatch.setattr(csv_reader, "_BLOCK_LENGTH", 100)
    in_blocks = list(map(outcome, tables))
    monkeypatch.setattr(csv_reader, "_SAMPLE_LINES", 2 * LONG)
    assert in_blocks == list(map(outcome, tables))


def test_a_long_table_is_exact_and_keeps_no_text_of_its_numbers():
    rng = random.Random(0)
    numbers = [[rng.gauss(0, 1) * 10 ** rng.randrange(-30, 30), rng.randrange(10**18)] for _ in range(LONG)]
    table = "a,b,kind\n" + "".join(f"{a!r},{b},{['007', '7'][b % 2]}\n" for a, b in numbers)
    listing = read(table, target="kind")
    assert values_of(store_of(listing)).tolist() == [[a, float(b)] for a, b in numbers]
    assert listing.classes == ["007", "7"]
    first = csv_reader.Table(Path("t.csv"), None, [], [], lambda _: False).columns()[0]
    assert "\n".join(first.table.pieces[0]).count("\n") < LONG - 20
    assert first.cells() == [repr(a) for a, _ in numbers]


def test_a_late_point_may_still_separate_thousands():
    rows = "a;b;label\n" + "950;1;x\n35;2;z\n" * (LONG // 2)
    with pytest.raises(InputError, match=f'{LONG + 2}: column a has "1.200", which may mean 1200 or 1.2'):
        read(rows + "1.200;3;x\n")
    assert values_of(store_of(read(rows + "1.200;3;x\n", decimal=",")))[-1].tolist() == [1200, 3]


@pytest.mark.parametrize("repeats", [1, 100])
def test_parquet_reads_as_its_csv(repeats):
    columns = {
        "id": [2**60 + 1, 2, 3],
        "small": pa.array([0.1, None, 1.234], pa.float32()),
        "large": [-np.nan, 1e300, -0.0],
        "count": [1, None, 3],
        "price": [decimal.Decimal("1.10"), decimal.Decimal("2.25"), None],
        "flag": [True, False, None],
        "port": pa.array(["S", None, "C"]).dictionary_encode(),
        "class": [1.0, 2.0, None],
        "day": [datetime.date(2024, 1, 2)] * 3,
        "label": [0, 1, 1],
    }
    rows = f"{2**60 + 1},0.1,,1,1.1,True,S,1,2024-01-02,0\n2,,1e300,,2.25,False,,2,2024-01-02,1\n"
    rows += "3,1.234,0,3,,,C,,2024-01-02,1\n"
    Path("d").mkdir()
    write("d/sample_submission.csv", "id,label\n1,0\n")
    parquet.write_table(pa.concat_tables([pa.table(columns)] * repeats), "d/train.parquet", row_group_size=70)
    ours = listing_of("table", "d", args={"categories": "class"})
    theirs = read(",".join(columns) + "\n" + rows * repeats, categories="class")
    for name in "fingerprint", "columns", "categories", "classes":
        assert getattr(ours, name) == getattr(theirs, name)
    assert list(store_of(ours).ids.values) == list(store_of(theirs).ids.values)
    assert store_of(ours).lines.tolist() == store_of(theirs).lines.tolist()


def test_what_is_wrong_with_a_parquet_file_is_named():
    table = pa.table({"a": [0.5] * 300 + [np.inf], "label": ["x", "z"] * 150 + ["x"]})
    parquet.write_table(table, whole := io.BytesIO())
    parquet.write_table(table.slice(0, 0), empty := io.BytesIO())
    for content, message in [
        (whole.getvalue(), 't.parquet:302: column a has "inf", which is not a number'),
        (whole.getvalue()[:-20], "t.parquet: is damaged, or no Parquet file"),
        (empty.getvalue(), "t.parquet: has a header, but no rows"),
    ]:
        Path("t.parquet").write_bytes(content)
        with pytest.raises(InputError, match=message):
            listing_of("table", "t.parquet")


def test_a_task_gets_the_rows_of_a_parquet_file():
    rows = [{"text": "a\nb", "n": 1}, {"text": "c", "n": None}]
    parquet.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    assert [row for _, row in in_file(Path("rows.parquet"), None, pytest.fail)] == rows


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_a_duration_is_no_number_in_the_unit_of_its_file(unit, caplog):
    waits = pa.array([0, 90_000], pa.duration("s")).cast(pa.duration(unit))
    parquet.write_table(pa.table({"a": [1, 2], "wait": waits, "label": ["x", "z"]}), "t.parquet")
    assert listing_of("table", "t.parquet").columns == ["a"]
    assert 'column wait seems to hold dates or times ("0:00:00")' in caplog.text


def test_codes_that_are_read_as_quantities_are_named(caplog):
    table = "ZipCode,branch,month,day,label\n94110,0042,01,20240131,x\n10001,1200,12,20231201,z\n"
    read(table, categories=["ZipCode", "branch"], ignore="day")
    read(table, inputs=["ZipCode", "branch"])
    assert "codes" not in caplog.text
    assert values_of(store_of(read(table)))[0].tolist() == [94110, 42, 1, 20240131]
    assert "column ZipCode, branch, day seems to hold codes" in caplog.text


def test_the_one_column_that_is_no_input_is_the_target():
    assert read("a,b,kind\n1,2,x\n3,4,z\n", inputs=["a", "b"]).facts["target"] == ["kind"]


def test_guessing_a_target_among_flags_reads_a_long_table_once(monkeypatch):
    reads, begin = [], csv_reader.Table._begin_columns
    monkeypatch.setattr(csv_reader.Table, "_begin_columns", lambda *a, **k: reads.append(begin(*a, **k)))
    assert read("a,b,c,kind\n" + "0,1,1,x\n1,0,,z\n" * LONG).facts["target"] == ["kind"]
    assert len(reads) == 1
