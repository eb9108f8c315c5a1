"""A trained table model, used on files that came later."""

import shlex
from pathlib import Path

import pytest

import oarlock
from oarlock import cli
from oarlock.tasks.table import Table

TRAINING = "id,x,city,label\n" + "".join(
    f"{n:03},{n % 7},{'Köln' if n % 3 else 'Rom'},{n % 2}\n" for n in range(20)
)


def opened(content, split="predict", **arguments):
    """A task that has the encoding of TRAINING, and the only batch of a new file."""
    Path("train.csv").write_text(TRAINING, encoding="utf-8")
    Path("new.csv").write_text(content, encoding="utf-8")
    task = Table("new.csv", **arguments)
    task.load_preprocessing_state(Table("train.csv", "label").preprocessing_state())
    batch = task.dataset(split).tensors
    return task, task.model()(*task.inputs(batch)), batch


@pytest.mark.unit
@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("customer_id,x,city\n007,1,Rom\n008,2,Rom\n007,3,Rom\n", ["007", "008", "007"]),
        ("shop_id,id,x,city\n5,a,1,Rom\n", ["a"]),
        ("shop_id,x,city\n5,1,Rom\n5,2,Rom\n", ["1", "2"]),
    ],
)
def test_rows_keep_their_ids_even_if_one_repeats(content, ids):
    task, output, batch = opened(content)
    assert task.predictions(output, batch)["id"] == ids


@pytest.mark.unit
def test_scoring_says_that_rows_have_no_target_and_predicting_does_not(caplog):
    task, output, batch = opened("x,city,label\n1,Rom,1\n2,Rom,\n3,Rom,0\n", "test")
    assert len(task.predictions(output, batch)["id"]) == 3
    assert "left out 1 of 3 rows" not in caplog.text
    task.metrics(output, batch)
    assert "left out 1 of 3 rows that have no 'label', the first at new.csv, line 3" in caplog.text


@pytest.mark.unit
def test_a_remembered_encoding_is_named_and_utf8_may_have_a_byte_order_mark(caplog):
    content = '"x","city"\n1,Köln\n'
    opened(content, encoding="cp1252", decimal="comma")
    assert "reading new.csv with encoding=cp1252 and decimal=comma" in caplog.text
    assert opened("\ufeff" + content, encoding="utf-8")[2][2].tolist() == [[1]]


@pytest.mark.unit
def test_held_out_rows_are_not_passed_off_as_the_test_file(caplog):
    Path("d").mkdir()
    Path("d/train.csv").write_text(TRAINING, encoding="utf-8")
    Path("d/test.csv").write_text("x,city\n1,Rom\n")
    assert len(Table("d", "label").dataset("val")) == 4
    assert "--split test takes d/test.csv" in caplog.text


@pytest.mark.long
def test_data_beside_a_run_gets_a_command_that_works():
    Path("my rows.csv").write_text(TRAINING, encoding="utf-8")
    oarlock.train("table", data_dir="my rows.csv", set={"target": "label"}, steps=1, output_dir="run")
    for number, words in enumerate([("run", "my rows.csv"), ("my rows.csv", "run")]):
        with pytest.raises(oarlock.BadInput, match="use oarlock predict run --data-dir") as raised:
            oarlock.predict(*words)
        advice = shlex.split(str(raised.value).partition("use oarlock")[2])
        assert cli.run([*advice, "--output", f"{number}.CSV"]) == 0
        assert Path(f"{number}.CSV").read_text().splitlines()[20].startswith("019,")


def rows_of(task, split, state):
    task.load_preprocessing_state(state)
    return set(task.dataset(split).tensors[3][:, 1].tolist())


@pytest.mark.unit
def test_eval_takes_the_held_out_rows_of_a_file_that_a_stored_model_went_on_with():
    Path("first.csv").write_text(TRAINING, encoding="utf-8")
    Path("more.csv").write_text(TRAINING.replace(",3,", ",4,"), encoding="utf-8")
    task = Table("more.csv", val_fraction=0.3)
    trained = rows_of(task, "train", Table("first.csv", "label").preprocessing_state())
    state = task.preprocessing_state()
    assert len(trained) == 14
    assert rows_of(Table("more.csv"), "val", state) == set(range(20)) - trained
    with pytest.raises(oarlock.BadInput, match=r"trained with val_fraction=0\.3"):
        rows_of(Table("more.csv", val_fraction=0.9), "val", state)


@pytest.mark.unit
def test_a_validation_row_without_a_target_is_predicted_too():
    Path("train.csv").write_text(TRAINING, encoding="utf-8")
    Path("val.csv").write_text("x,city,label\n1,Rom,1\n2,Rom,\n")
    assert rows_of(Table("."), "val", Table(".", "label").preprocessing_state()) == {0, 1}
