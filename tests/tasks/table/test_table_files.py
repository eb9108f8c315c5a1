import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import oarlock
from oarlock.tasks.table import Table

pytestmark = pytest.mark.unit

HEADER = ["id", "income", "age", "country", "zip", "label"]
ROWS = [
    ["007", "1234.5", "30", "NA", "01234", "yes"],
    ["008", "-2.25", "", "Côte, d", "10115", "no"],
    ["009", "56000.125", "50", "NA", "01234", "yes"],
    ["010", "0.5", "40", "", "10115", "no"],
]


def text(separator=",", header=HEADER, rows=ROWS, number=str):
    cells = [header, *([row[0], number(row[1]), *row[2:]] for row in rows)]
    return "".join(separator.join(f'"{x}"' if separator in x else x for x in row) + "\n" for row in cells)


def task_of(content, name="t.csv", **arguments):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(name, **{"target": "label", "val_fraction": 0} | arguments)


def tensors(task, split="train"):
    return [each.tolist() for each in task.dataset(split).tensors[:3]]


def like(trained, content, name="new.csv", **arguments):
    task = task_of(content, name, **arguments)
    task.load_preprocessing_state(trained.preprocessing_state())
    return task


def test_numbers_are_scaled_with_gaps_marked_and_codes_and_na_are_categories():
    task = task_of(text())
    numbers, labels, categories = tensors(task)
    income, age = np.array([1234.5, -2.25, 56000.125, 0.5]), np.array([-10, 0, 10, 0]) / np.std([30, 50, 40])
    due = np.stack([age, [0, 1, 0, 0], (income - income.mean()) / income.std()], 1)
    assert np.allclose(numbers, due, atol=1e-6)
    assert (labels, categories) == ([1, 0, 1, 0], [[3, 4], [2, 5], [3, 4], [1, 5]])
    assert task.preprocessing_state()["categories"] == [
        {"name": "country", "categories": ["", "Côte, d", "NA"]},
        {"name": "zip", "categories": ["01234", "10115"]},
    ]


def german(cell):
    return f"{float(cell):,}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "decimal commas": text(";", number=lambda cell: cell.replace(".", ",")),
    "thousands points": text(";", number=german),
    "thousands spaces": text(";", number=lambda cell: german(cell).replace(".", "\u202f")),
    "dollars": text(number=lambda cell: f"${float(cell):,}" if cell[0] != "-" else f"(${cell[1:]})"),
    "tabs": text("\t"),
    "mark and CRLF": "\ufeff" + text().replace("\n", "\r\n"),
    "title": "label;;;;;\nExported, today;;;;;\nTarget;label;;;;\n;;;;;\n" + text(";"),
    "sep line": "sep=;\n" + text(";"),
    "empty rows": text().replace("\n", "\n\n  \n,,,,,\n"),
    "padded": text(header=[f" {name.upper()}\xa0" for name in HEADER]).replace("\n", ",\n"),
    "other order": text(header=HEADER[::-1], rows=[row[::-1] for row in ROWS]),
    "index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(text().splitlines())),
    "joined": text(rows=ROWS[:2]) + text(rows=ROWS[2:]),
    "spellings": text().replace("ô", "o\u0302").replace("yes", "Yes ", 1).replace("30", "30.0"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_it_is_saved_gives_the_clean_files_tensors(form):
    clean = task_of(text(), "clean.csv")
    assert tensors(task_of(SAVED[form])) == tensors(like(clean, SAVED[form]), "predict") == tensors(clean)


def test_parquet_gzip_and_other_encodings_give_the_same_tensors():
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    columns |= {"income": list(map(float, columns["income"])), "age": [30, None, 50, 40]}
    pyarrow.parquet.write_table(pa.table(columns), "p")
    others = [
        task_of(Path("p").read_bytes(), "t.parquet", decimal="comma"),
        task_of(gzip.compress(text().encode()), "t.csv.gz"),
        task_of(text("\t").encode("utf-16"), "t.txt", encoding="utf-16"),
    ]
    assert list(map(tensors, others)) == [tensors(task_of(text()))] * 3


def test_a_damaged_gzip_file_is_named():
    packed = gzip.compress(text().encode())
    with pytest.raises(oarlock.BadInput, match=r"cannot read .*t\.csv\.gz"):
        task_of(packed[:10] + b"\xff" + packed[11:], "t.csv.gz").model()


@pytest.mark.parametrize(
    ("content", "arguments", "mean"),
    [
        ("x;label\n1,500;a\n2,500;b\n", {}, 2),
        ("x,label\n1.500,a\n2.500,b\n", {}, 2),
        ("x;y;label\n1.500;0,5;a\n2.500;1;b\n", {}, 2000),
        ('x,y,label\n"1,500",0.5,a\n"2,500",1,b\n', {}, 2000),
        ("x;label\n1.500;a\n2.500;b\n", {"decimal": "comma"}, 2000),
        ("x,label\n10%,a\n30 %,b\nn/a,b\n", {}, 0.2),
    ],
)
def test_the_decimal_mark_comes_from_the_file(content, arguments, mean):
    assert task_of(content, **arguments).preprocessing_state()["numbers"][0]["mean"] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("content", "arguments", "complaint"),
    [
        ("x;label\n1.500;a\n2;b\n", {}, "line 2: 'x' is '1.500', where '.' may mark decimals or thousands"),
        ('x,label\n"1,500",a\n2,b\n', {}, "decimal=comma"),
        ("x;label\n1,5;a\n2.5;b\n3,5;b\n", {}, "line 3: 'x' is '2.5'"),
        ("x;version;label\n1,500;1.2;a\n2;1.3;b\n", {}, "decimal=comma"),
        ("x,label\n$1,a\n€2,b\n", {}, "one unit"),
        ("x,label\n1,a\n\n2,b\nabout 3,b\n", {}, "line 5: 'x' is 'about 3', which is not a number"),
        ("x,label\n1,a\n1,5,b\n", {}, "line 3 has 3 cells"),
        ("x,label\n1,a\n2\n", {}, "line 3 has 1 cell"),
        ('x,label\n1,a\n2,"b\n3,a\n', {}, "line 3 has a quote"),
        ("x,x,label\n1,2,a\n2,1,b\n", {}, "2 columns named 'x'"),
        ("x,,label\n1,2,a\n2,1,b\n", {}, "column 2, which has no name"),
        ("n,x,label\na,1,1\nb,2,5\nTotal,3,6\n", {}, "line 4 looks like a row of totals"),
        (text(), {"target": "lable"}, "did you mean 'label'?"),
        (text(), {"target": None}, "target= one of 'id', 'income'"),
        (text(), {"classes": "no,maybe"}, "line 2: 'label' is 'yes', which is not one of the classes"),
        (text(), {"ignore": "incom"}, "no column 'incom'"),
        (text(), {"columns": "label"}, "also the target"),
        (text(), {"model": "bert"}, "add --set text="),
        (text(), {"text": "country"}, "needs a Hugging Face model"),
        (text().encode("cp1252"), {}, "encoding=cp1252"),
        (text(rows=ROWS[::2]), {}, "only the class 'yes'"),
        (text(rows=[]), {}, "no rows"),
        ("", {}, "is empty"),
        (b"PAR1", {"name": "t.parquet"}, "cannot read"),
        (b"PK", {"name": "t.xlsx"}, "save it as CSV"),
    ],
)
def test_a_file_that_is_unclear_is_refused_by_its_cause(content, arguments, complaint):
    with pytest.raises(oarlock.BadInput, match=re.escape(complaint)):
        task_of(content, **arguments).dataset("train")


def test_quotes_in_a_corpus_with_tabs_are_text():
    for first, second in [('"So" good', "bad"), ('"open', 'shut"')]:
        state = task_of(f"x\tlabel\n{first}\ta\n{second}\tb\n", "t.tsv").preprocessing_state()
        assert state["categories"][0]["categories"] == [first, second]


def test_ids_dates_and_free_text_are_left_out_by_name_unless_they_are_chosen(caplog):
    rows = (f"{n},{n * 7 % 30},2024-01-{n % 3 + 1:02},note {n},1,{n % 2}\n" for n in range(30))
    content = "PassengerId,x,day,note,one,label\n" + "".join(rows)
    state = task_of(content).preprocessing_state()
    assert ([each["name"] for each in state["numbers"]], state["categories"]) == (["x"], [])
    assert "'day' (dates), 'note' (ids or free text), 'one' (constant), 'PassengerId' (ids)" in caplog.text
    state = task_of(content, columns="day", categorical="x").preprocessing_state()
    assert (state["numbers"], [each["name"] for each in state["categories"]]) == ([], ["day", "x"])


@pytest.mark.parametrize(
    ("labels", "arguments", "classes"),
    [
        ("10 2 1.0 1 2 10 NA", {}, ["1", "2", "10"]),
        ("10 2 1 1 2 10", {"kind": "number"}, None),
        ("10 2 1 7 4", {}, None),
        ("None Mild mild Severe", {}, ["Mild", "None", "Severe"]),
        ("TRUE False TRUE n/a", {}, ["False", "TRUE"]),
        ("a b", {"classes": "b,c,a"}, ["b", "c", "a"]),
    ],
)
def test_a_target_is_classes_or_a_number(labels, arguments, classes):
    content = "x,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels.split()))
    assert task_of(content, **arguments).preprocessing_state()["classes"] == classes


def test_rows_without_a_target_are_left_out_and_the_others_know_their_lines(caplog):
    dataset = task_of('Title\n\nx,note,label\n1,"two\nlines",a\n2,n,\n\n3,n,b\n').dataset("train")
    assert [dataset.describe(index) for index in range(len(dataset))] == ["t.csv, line 4", "t.csv, line 8"]
    assert "left out 1 of 3 rows that have no 'label', the first at t.csv, line 6" in caplog.text


def test_new_rows_use_the_stored_encoding_and_need_no_labels(caplog):
    trained = task_of(text())
    new = like(trained, "zip,extra,age,country,income\n1234,?,30,Peru,1234.5\n")
    numbers, _, categories = tensors(new, "predict")
    assert (numbers, categories) == (tensors(trained)[0][:1], [[0, 4]])
    assert "'country' has 'Peru'" in caplog.text
    with pytest.raises(oarlock.BadInput, match="no column 'label'"):
        new.metrics(torch.zeros(1, 2), new.dataset("test").tensors)


@pytest.mark.parametrize(
    "arguments",
    [{"target": "age"}, {"classes": "yes,no"}, {"ignore": "age"}, {"categorical": "age"}, {"kind": "number"}],
)
def test_an_argument_that_a_stored_encoding_would_override_is_refused(arguments):
    with pytest.raises(oarlock.BadInput, match=f"--set {next(iter(arguments))}= does not agree"):
        like(task_of(text()), text(), **arguments)


def test_a_lone_file_is_split_by_class_and_scaled_by_its_training_rows_alone():
    content = "x,label\n" + "".join(f"{n**2},{'ab'[n < 10]}\n" for n in range(50))
    task = task_of(content, val_fraction=None)
    train, val = (task.dataset(split).tensors for split in ("train", "val"))
    assert val[1].bincount().tolist() == [8, 2]
    assert sorted([*train[3][:, 1], *val[3][:, 1]]) == list(range(50))
    assert task.preprocessing_state()["numbers"][0]["mean"] == train[3][:, 1].square().double().mean()
    assert tensors(like(task, content, val_fraction=None), "val") == tensors(task, "val")
    assert len(like(task, content + "1,a\n").dataset("val")) == 51
