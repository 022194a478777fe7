"""The source `table`: each way of saving a table reads as the clean one does, or is refused by name."""

import csv
import io
import pickle
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_support import listing_of
from framework import load_config
from framework.config.schema import TableArgs
from framework.data.listing import category_code
from framework.data.sources import csv_reader
from framework.data.sources.table import read_table_inputs
from framework.host.errors import InputError
from support import ROOT, config_of, run, write

CLEAN = """\
price,share,count,label
1234.5,0.011,1200,cat
-3.25,0.5,35,dog
0.125,0.25,950,cat
7,0.75,12500,owl
"""
VALUES = [[1234.5, 0.011, 1200], [-3.25, 0.5, 35], [0.125, 0.25, 950], [7, 0.75, 12500]]
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS) + "\n"


def read(content, kind="classification", **args):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return listing_of("table", "t.csv", kind, args=args)


def inputs_of(listing, split="train"):
    inputs, _, rows = listing.splits[split]
    return inputs[rows].tolist()


def labels_of(listing, split="train"):
    return listing.splits[split].labels.tolist()


def files_of(listing, split="train"):
    files = listing.splits[split].inputs
    return [files.path(row).as_posix() for row in range(len(files))]


def refusal(content, kind="classification", **args):
    with pytest.raises(InputError) as caught:
        read(content, kind, **args)
    return str(caught.value)


def pictures(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10), (number * 20 % 256, 0, 0)).save(name)


def each_line(pattern):
    return "".join(pattern.format(line) + "\n" for line in CLEAN.splitlines())


SAVED_OTHERWISE = {
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in [";", "\t", "|", ", ", " ; "]},
    "sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Ctrl+Z": CLEAN + "\x1a",
    "header case": " Price,SHARE ,Count, LABEL \n" + BODY,
    "label case": CLEAN.replace("950,cat", "950, Cat\u00a0").replace(",cat", ",Cat"),
    "empty rows": "\n,,,\n" + CLEAN.replace("dog\n", "dog\n\n  \n,,,\n") + ",,,\n",
    "empty columns": each_line(",{},,"),
    "all quoted": each_line('"{}" ').replace(",", '","'),
    "title": "Sales, 2024\nExported:,today\n\n" + CLEAN,
    "padded title": "Sales,,,\n" + CLEAN,
    "two headers": "money,,stock,animal\n" + CLEAN,
    "comments": "# a, b, c, d\n# more\n" + CLEAN.replace("dog\n", "dog\n# checked\n"),
    "numpy header": "# " + CLEAN,
    "no header": BODY,
    "joined files": CLEAN.replace("dog\n", f"dog\n\ufeff{HEADER.upper()}\n"),
    "totals": CLEAN + "Total,1.511,14685,\nAverage,0.38,3671,\n",
    "pandas index": f",{HEADER}\n" + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS)),
    "ids and totals": f"SampleID,{HEADER}\n" + "".join(f"s,{row}\n" for row in ROWS) + "Sum,1,2,3,4\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "German": f"{HEADER.replace(',', ';')}\n1.234,5;1,1 %;1.200;cat\n-3,25;50%;35;dog\n"
    "0,125;25%;950;cat\n7;75%;12.500;owl\n",
    "accounts": f'{HEADER}\n"$1,234.50",1.1%,"1,200",cat\n($3.25),50%,35,dog\n'
    '$0.125,25%,950,cat\n$7,75%,"12,500",owl\n',
    "spaces and signs": f"{HEADER}\n1\u202f234.5,1.1E-2,1'200,cat\n\u22123.25,.5,+35,dog\n"
    "\uff10.125,0.25,950.0,cat\n7.,0.75,12 500,owl\n",
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_a_table_saved_another_way_reads_as_the_clean_one(way):
    clean, other = read(CLEAN), read(SAVED_OTHERWISE[way])
    assert inputs_of(other) == VALUES
    assert labels_of(other) == [0, 1, 0, 2]
    assert [name.lower() for name in other.classes] == ["cat", "dog", "owl"]
    assert other.fingerprint == clean.fingerprint


@pytest.mark.windows
def test_the_fingerprint_is_the_same_everywhere_and_follows_the_data():
    assert read(CLEAN).fingerprint[:16] == "a70c7e416aab38a2"
    changes = [("35", "36"), ("950,cat", "950,dog"), ("owl", "yak"), (ROWS[2], "")]
    assert len({read(CLEAN.replace(*change)).fingerprint for change in [("", ""), *changes]}) == 5


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("35", ""), "t.csv:3: column count has no value. Fill it in, or set data.args.missing"),
        (CLEAN.replace("35", "#N/A"), 't.csv:3: column count has "#N/A" for a value'),
        (CLEAN.replace("dog", ""), "t.csv:3: column label has no value"),
        ("a,label\n1,0\n2,NA\n3,1\n", 't.csv:3: column label has "NA" for a value'),
        *[
            (CLEAN.replace("35", cell), f't.csv:3: column count has "{cell}", which is not a number')
            for cell in ["35 kg", "inf", "1_000", "10²", "1.2.3", "2024-01-02", "1 2", "--1", "0x10", "e5"]
        ],
        (CLEAN.replace("35", "1e999"), 't.csv:3: column count has "1e999", which is too large'),
        (CLEAN.replace("0.5", '"0,5"'), 'has "0,5", which has another decimal mark than "0.011" in line 2'),
        (CLEAN.replace("0.5", "50%"), 'has "50%", which has another unit than "0.011" in line 2'),
        ("a,label\n$1,x\n€2,z\n", "another unit"),
        ("a;label\n1,234;x\n5;z\n", 't.csv:2: column a has "1,234", which may mean 1234 or 1.234'),
        ("a;label\n1.234;x\n5;z\n", "may mean 1234 or 1.234"),
        ("a,label\n1.200,x\n950,z\n", "may mean 1200 or 1.2."),
        ("a,b,label\n1,5,2,5,x\n3,5,4,5,z\n", "t.csv:1: has 3 names, but line 2 has 5 cells"),
        (CLEAN.replace("-3.25", "-3,25"), "t.csv:3: has 5 cell(s), but the table has 4 columns"),
        ("a,label,id\n1,x,\n2,z,\n3,5,x,\n", "t.csv:4: has 4 cell(s)"),
        (CLEAN.replace(",35", ""), "t.csv:3: has 3 cell(s)"),
        ("1,2,\n3,4,x\n5,6,z\n", "t.csv:1: column 3 has no value"),
        ("1,2x,3,x\n3,4,5,x\n5,6,7,z\n", 't.csv:1: column 2 has "2x"'),
        (f"{HEADER}\nEUR,%,pieces,\n{BODY}", "if this row holds units"),
        (CLEAN.replace("dog", '"dog'), "t.csv:3: has a quote that is not closed"),
        (CLEAN.replace("dog", '"dog').replace("owl", '"owl'), "t.csv:3: has a quote that is not closed"),
        (CLEAN.replace("share", "price"), "columns 1 and 2 are both called price"),
        (CLEAN.replace("share", "target"), "any of target, label may be the target"),
        ("a,b,label\n1,0,\n2,1,\n", "column label is empty"),
        ("a,label\n1,x\n2,x\n", "has only one class in train"),
        ("a,label\n1,0.5\n2,1.7\n3,2.2\n", "holds quantities, not classes"),
        (CLEAN.replace(",", " "), "Separate them by commas, semicolons, tabs or bars"),
        (workbook(), "t.csv: is no text table, but an Excel workbook (.xlsx)"),
        (CLEAN.encode("utf-16")[:-1], "is cut short, or not text in utf-16"),
        (HEADER, "has a header, but no rows"),
        ("\n", "t.csv: is empty"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_what_cannot_be_read_is_named(content, message):
    assert message in refusal(content, missing="raise")


def test_a_number_that_could_mean_two_things_is_settled_by_a_setting_or_another_column():
    assert inputs_of(read("a;label\n1,234;x\n5;z\n", decimal=",")) == [[1.234], [5]]
    assert inputs_of(read("a;label\n1,234;x\n5;z\n", decimal=".")) == [[1234], [5]]
    assert inputs_of(read("a;b;label\n1.234;0,5;x\n5;1;z\n")) == [[1234, 0.5], [5, 1]]
    assert inputs_of(read("a,label\n1.234,x\n5.678,z\n")) == [[1.234], [5.678]]


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "café"), ("gbk", "熊猫")])
def test_an_encoding_that_cannot_be_told_is_asked_for_only_where_it_matters(encoding, name):
    content = CLEAN.replace("owl", name).encode(encoding)
    message = refusal(content)
    assert message.startswith("t.csv:5: has text that is not in the encoding utf-8")
    assert f'"{name}" as {encoding}' in message
    assert name in read(content, encoding=encoding).classes
    assert name in read(CLEAN.replace("owl", name).encode("utf-8-sig"), encoding=encoding).classes
    with_notes = f"{name}\n" + each_line("{}," + name).replace(name, "note", 1)
    assert read(with_notes.encode(encoding), ignore="note").fingerprint == read(CLEAN).fingerprint


def test_rows_are_known_by_their_lines_across_line_breaks_in_cells(monkeypatch):
    monkeypatch.setattr(csv_reader, "_CELLS_AT_A_TIME", 10)
    rows = "".join(f'{n * n},"one\r\ntwo, three",{"xz"[n % 2]}\n' for n in range(40))
    listing = read(f"a,note,label\n{rows}", ignore=["note"])
    store = pickle.loads(pickle.dumps(listing.splits["train"].inputs))
    assert inputs_of(listing) == [[n * n] for n in range(40)]
    assert store.name(0) == "t.csv:2"
    assert store.name(39) == "t.csv:80"
    assert listing.columns == ["a"]


def test_rows_with_gaps_can_be_left_out_and_are_counted(caplog):
    listing = read(CLEAN.replace("35", "n/a") + "1,2,3,\n", missing="skip")
    assert inputs_of(listing) == [VALUES[0], *VALUES[2:]]
    assert listing.classes == ["cat", "owl"]
    assert "2 row(s) lack a value, and are left out: line 3, 6" in caplog.text


def test_totals_are_never_a_sample_and_a_class_may_be_called_average(caplog):
    rows = "a,b,target\n" + "".join(f"{n * n},{n % 3},{n}.5\n" for n in range(6))
    assert "t.csv:8: holds the sums" in refusal(rows + "55,6,18\n", "regression")
    assert read("label,a\ngood,1\naverage,5\ngood,3\naverage,9\n").classes == ["average", "good"]
    assert len(labels_of(read("id,a,target\nx,1,2\nSubtotal,,2\nz,3,4\nTotal:,4,6\n", "regression"))) == 2
    assert "left out: line 3, 5" in caplog.text


@pytest.mark.parametrize("name", ["id", "", "Unnamed: 0", "PassengerId", "user_id", "#", "fold", "line"])
def test_a_column_that_identifies_rows_is_no_feature_unless_it_is_named(name, caplog):
    content = f"{name},NO,humid,label\n" + "".join(f"{n},{n % 3},{n % 4},{n % 2}\n" for n in range(10))
    assert read(content).columns == ["NO", "humid"]
    assert "seems to identify rows" in caplog.text
    assert inputs_of(read(content, inputs=["no", name or 1]))[4] == [1, 4]


def test_the_target_is_named_known_or_announced(caplog):
    assert read("Class,a\nx,1\nz,5\n").columns == ["a"]
    assert read("kind,a\nx,1\nz,5\n", target="KIND").columns == ["a"]
    assert caplog.text == ""
    assert read("x,y,color\n1,2,red\n3,4,blue\n").columns == ["x", "y"]
    assert "read with column color as the target" in caplog.text
    assert read("400,410,420,kind\n" + "1,2,3,x\n7,5,6,z\n" * 2).columns == ["400", "410", "420"]
    assert labels_of(read("1,2,3,y\n4,5,6,n\n7,8,8,n\n7,8,8,y\n")) == [1, 0, 0, 1]
    assert labels_of(read("1,2,y\n3,4,n\n")) == [1, 0]
    assert read("0,1,2\n1,2,0\n3,4,1\n", target="2").columns == ["0", "1"]
    assert inputs_of(read("1,1,7\n0,3,4\n", target=1)) == [[1, 7], [3, 4]]
    assert (
        "data.args.target names the column labl, which t.csv does not have. Did you mean label?"
        in refusal(CLEAN, target="labl")
    )


def test_numbers_as_class_names_are_sorted_by_value_and_letters_keep_their_case(caplog):
    listing = read("a,label\n1,10\n5,1.0\n3,2\n9,\uff11\n2,-1\n7,1.0e+01\n")
    assert listing.classes == ["-1", "1", "2", "10"]
    assert labels_of(listing) == [3, 1, 2, 1, 0, 3]
    assert read("a,label\n1,a\n5,A\n3,NA\n").classes == ["A", "NA", "a"]
    read("a,label\n1,0\n5,1\n3,1\n7,about 1\n")
    assert "NA is read as a class" in caplog.text
    assert "but also about 1" in caplog.text


@pytest.mark.parametrize("name", ["cat.", "\uff43\uff41\uff54"])
def test_a_class_that_looks_like_another_gets_a_warning(name, caplog):
    assert name in read(CLEAN.replace("owl", name)).classes
    assert f'"{name}" and "cat" are read as two classes' in caplog.text


def test_splits_come_from_files_or_a_column_and_take_their_classes_from_train(caplog):
    write("d/Iris_Train.CSV", "a,b,label\n1,2,x\n3,4,z\n")
    write("d/valid.tsv", "Label\tB\tA\nz\t6,5\t5\n")
    write("d/test.csv", "a,b\n7,8\n")
    write("d/~$train.csv", "a lock")
    write("d/sample_submission.csv", "id,label\n")
    files = listing_of("table", "d")
    assert list(files.splits) == ["train", "val"]
    assert inputs_of(files, "val") == [[5, 6.5]]
    assert labels_of(files, "val") == [1]
    assert "the test split has no label, and is left out" in caplog.text
    one = "a,b,Set,label\n1,2,train,x\n5,6.5,Validation,z\n7,8,test,\n3,4,train,z\n"
    assert read(one).fingerprint == files.fingerprint
    assert 't.csv:3: has the label "w", which train does not have' in refusal(one.replace("n,z", "n,w", 1))
    assert 't.csv:4: column Set has "tset"' in refusal(one.replace("test", "tset"), split="set")


def test_a_folder_with_several_tables_needs_a_choice():
    for name in "d/a.csv", "d/b.csv":
        write(name, CLEAN)
    assert inputs_of(listing_of("table", "d", args={"file": "b.csv"})) == VALUES
    for root, message in ("d", r"several tables \(a.csv, b.csv\)"), ("d/aa.csv", "Did you mean a.csv"):
        with pytest.raises(InputError, match=message):
            listing_of("table", root)


@pytest.mark.parametrize(
    "content",
    [
        "a,tags\n1,sea;sky\n5,\n3,sun; sea\n",
        'a,tags\n1,"sea,sky"\n5,\n3,sea|sun\n',
        "a,labels\n1,sea sky\n5,\n3,sea sun\n",
        "a,tags\n1,\"['sea', 'sky']\"\n5,[]\n3,\"['sun', 'sea']\"\n",
        "a,sea,sky,sun\n1,1,TRUE,0\n5,0,FALSE,0\n3,1.0,no,1\n",
    ],
)
def test_several_labels_come_as_tags_or_as_columns(content):
    listing = read(content, "multilabel", target=["sea", "sky", "sun"] * content.startswith("a,sea"))
    assert listing.classes == ["sea", "sky", "sun"]
    assert listing.columns == ["a"]
    assert labels_of(listing) == [[1, 1, 0], [0, 0, 0], [1, 0, 1]]
    assert listing.splits["train"].labels.dtype == np.float32


def test_targets_in_several_columns():
    content = "a,z,b\n1,1,0\n5,0,1\n"
    quantities, one_hot = (
        read(content, kind, target=["z", "b"]) for kind in ("regression", "classification")
    )
    assert quantities.classes == ["z", "b"]
    assert labels_of(quantities) == [[1, 0], [0, 1]]
    assert one_hot.classes == ["b", "z"]
    assert labels_of(one_hot) == [1, 0]
    assert "t.csv:4: has a 1 in 2 of the targets" in refusal(content + "7,1,1\n", target=["z", "b"])
    assert 't.csv:4: column z has "2", which is not 0' in refusal(
        content + "7,2,1\n", "multilabel", target=["z", "b"]
    )


@pytest.mark.windows
def test_a_list_of_files_is_read_from_the_tables_folder_in_any_spelling():
    pictures("img/a b.jpg", "img/é.png", "img/c.JPG")
    clean = read("file,label\nimg/a b.jpg,x\nimg/é.png,z\nimg/c.JPG,x\n")
    assert clean.splits["train"].inputs.image(1).getpixel((0, 0)) == (20, 0, 0)
    other = f"Photos\nx;.\\img\\a b.jpg\nz;img\\e\u0301.png\nx;{Path('img/c.JPG').absolute()}\n"
    assert read(other).fingerprint == clean.fingerprint
    assert files_of(read("id,breed\na b,x\né,z\n")) == ["img/a b.jpg", "img/é.png"]
    message = refusal("file,label\nimg/a b.jpg,x\n\nimg/d.jpg,z\n")
    assert message.startswith(f"t.csv:4: lists the file {Path('img/d.jpg')}, which does not exist")


def test_each_split_finds_its_own_folder_of_images_and_a_file_may_have_a_row_for_each_tag():
    pictures("train/1.png", "train/2.png", "test/1.png", "deep/er/1.png")
    listing = read(
        "image,tags,split\n1.png,x,train\n2.png,z,train\n1.png,z,train\n1.png,z,test\n", "multilabel"
    )
    assert files_of(listing) == ["train/1.png", "train/2.png"]
    assert files_of(listing, "test") == ["test/1.png"]
    assert labels_of(listing) == [[1, 1], [0, 1]]
    assert files_of(read("n,age\n1,30\n", "regression", inputs="n", images="deep\\er")) == ["deep/er/1.png"]


def test_inputs_for_predicting_are_taken_by_name():
    columns = ["price", "share", "count"]
    for content in "COUNT;note;Share;Price\n1200;x;1,1%;1234,5\n", "1234.5,0.011,1200\n":
        store = read_table_inputs(write("new.csv", content), TableArgs(target="label"), columns)
        assert store[np.array([0])].tolist() == VALUES[:1]
    with pytest.raises(InputError, match="has no column count, which the training table has"):
        read_table_inputs(write("new.csv", "price,share\n1,2\n"), TableArgs(), columns)
    pictures("new/a.png", "new/b.png")
    for content in "path\na.png\nb.png\n", "a.png\nb.png\n", "id\na\nb\n":
        files = read_table_inputs(write("new/list.csv", content), TableArgs(images="gone"), ())
        assert list(files.paths) == ["a.png", "b.png"]


def test_any_numbers_in_any_convention_are_read_exactly_or_refused():
    rng, exact = random.Random(0), 0
    for _ in range(300):
        point, separator, places = rng.choice(".,"), rng.choice(",;\t|"), rng.choices(range(5), k=2)
        group = rng.choice(["", " ", "," if point == "." else "."])
        texts = [[f"{rng.uniform(-1, 1) * 10 ** rng.randrange(8):,.{n}f}" for n in places] for _ in range(12)]
        marks = str.maketrans({",": group, ".": point})
        rows = [[*(cell.translate(marks) for cell in row), "xz"[n % 2]] for n, row in enumerate(texts)]
        csv.writer(file := io.StringIO(), delimiter=separator).writerows(
            [["a", "b", "label"]] * rng.randrange(2) + rows
        )
        try:
            found = inputs_of(read(file.getvalue()))
        except InputError as error:
            assert "may mean" in str(error)  # noqa: PT017 - either outcome is right
            continue
        assert found == [[float(cell.replace(",", "")) for cell in row] for row in texts], file.getvalue()
        exact += 1
    assert exact > 280


def test_a_damaged_table_never_gives_a_traceback():
    rng, outcomes = random.Random(0), set()
    tables = [one if isinstance(one, bytes) else one.encode() for one in SAVED_OTHERWISE.values()]
    for _ in range(600):
        content = bytearray(rng.choice(tables))
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 1, 30, 90])] = rng.choices(b',;"\n\r #%-.e1\0\xe9', k=1)
        try:
            read(bytes(content), rng.choice(["classification", "multilabel", "regression"]))
            outcomes.add("read")
        except InputError as error:
            outcomes.add(str(error).encode().decode()[:5])
    assert outcomes == {"read", "t.csv"}


def test_the_manuals_examples_read_as_it_says():
    page = (ROOT / "docs" / "data.md").read_text("utf-8")
    table, (config, *others) = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("csv", "yaml")
    )
    write("houses.csv", table[0])
    data = load_config(write("houses.yaml", config)).data
    listing = listing_of("table", data.root, "regression", args=data.args)
    assert listing.columns == ["District", "Area", "Rooms", "Garden"]
    assert listing.classes == ["Price"]
    assert inputs_of(listing)[0] == [category_code("North"), 120.5, 4, 1]
    assert labels_of(listing)[0] == [310_000]
    sources = [load_config(write("other.yaml", other)).data.source for other in others if "source:" in other]
    assert sources == ["arrays", "torchvision/EMNIST"]


def test_args_are_checked_with_the_config():
    assert config_of("data.source=table", "data.args.target=2024").data.args == {"target": 2024}
    for override, message in ("encoding=hex", "such as utf-8"), ("taget=x", "Did you mean data.args.target"):
        with pytest.raises(InputError, match=message):
            config_of("data.source=table", f"data.args.{override}")


def test_a_model_learns_from_a_table_whose_column_is_large_and_varies_little():
    rng = np.random.default_rng(0)
    rows = [
        f"{1.7e9 + t:.3f};{rng.random():.2f};{'late' if t > 5 else 'early'}" for t in rng.random(400) * 10
    ]
    write("times.csv", "Time;Noise;Class\n" + "\n".join(rows).replace(".", ","))
    summary = run("data.source=table", "data.root=times.csv", "training.epochs=10")
    assert summary["metrics"]["test/accuracy"] > 0.9


def test_of_several_folders_with_the_listed_names_only_that_of_images_is_taken():
    pictures(*(f"{folder}/{name}.png" for folder in ("annotations", "scans") for name in "ab"))
    table = "file,label\na.png,x\nb.png,z\n"
    assert "several folders hold (annotations, scans). Name one in data.args.images" in refusal(table)
    assert files_of(read(table, images="scans")) == ["scans/a.png", "scans/b.png"]
    Path("scans").rename("images")
    assert files_of(read(table)) == ["images/a.png", "images/b.png"]


def test_a_tag_that_may_stand_for_none_gets_a_notice(caplog):
    read("a,b,tags\n1,5,x;z\n2,3,NaN\n7,1,z\n", "multilabel")
    assert "NaN is read as a class" in caplog.text
