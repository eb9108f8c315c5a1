"""`eval` and `predict`: splits, baselines, the best weights, new data, and the task's preprocessing state."""

import csv
import json
from pathlib import Path

import chat_models
import pytest
import torch
from harness import final_weights, lines
from safetensors import safe_open
from torch import nn
from torch.nn import functional

import oarlock
from oarlock import cli
from oarlock.launch import exporting
from oarlock.training.prediction_files import write_file

CLASSES = ["=low()", "-1"]


class Scaled(oarlock.Task):
    """Reads SPLIT.json: rows of a name, a number and perhaps a label. It centres them on the training mean."""

    mean = None

    def __init__(self, data_dir: Path = Path("data"), width: int = 3):
        self.folder, self.width = data_dir, width

    def model(self):
        return nn.Sequential(nn.Linear(1, self.width), nn.Linear(self.width, 2))

    def dataset(self, split):
        if not (file := self.folder / f"{split}.json").exists():
            return None
        rows = json.loads(file.read_text())
        if self.mean is None and split == "train":
            self.mean = sum(row[1] for row in rows) / len(rows)
        return [(torch.tensor([x - self.mean]), name, *label) for name, x, *label in rows]

    def loss(self, output, batch):
        return functional.cross_entropy(output, batch[2])

    def predictions(self, output, batch):
        names = [CLASSES[each] for each in output.argmax(1)]
        return {"id": list(batch[1]), "class": names, "probabilities": output.softmax(1)}

    def preprocessing_state(self):
        return {"classes": CLASSES, "mean": self.mean}

    def load_preprocessing_state(self, state):
        self.mean = state["mean"]


def write(file, numbers, labelled=True):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(json.dumps([[f"@{x}", x, *[int(x > 4)] * labelled] for x in numbers]))


@pytest.fixture(autouse=True)
def data(in_scratch_folder):
    write("data/train.json", range(9))
    write("data/val.json", [1, 7])
    write("data/test.json", [0, 3, 8])
    write("new/predict.json", [2, 6, 20], labelled=False)


def plain_logits(numbers, weights=None):
    torch.manual_seed(0)
    model = Scaled().model().double()
    model.load_state_dict(weights or model.state_dict())
    return model(torch.tensor(numbers, dtype=torch.float64)[:, None] - 4).detach()


def plain_loss(numbers, weights=None):
    labels = torch.tensor([int(x > 4) for x in numbers])
    return pytest.approx(functional.cross_entropy(plain_logits(numbers, weights), labels).item(), rel=1e-12)


def train(**settings):
    oarlock.train(Scaled, **{"output_dir": "run", "precision": "fp64", "batch_size": 4} | settings)


@pytest.mark.unit
def test_eval_scores_each_sample_of_any_split_once():
    train(drop_last=True)
    for split, numbers in [("test", [0, 3, 8]), ("train", range(9))]:
        report = oarlock.evaluate("run", split=split)
        assert (report.split, report.samples) == (split, len(numbers))
        assert report.loss == plain_loss(numbers, final_weights("run"))
    with pytest.raises(oarlock.BadInput, match=r'dataset\("tset"\) returned None'):
        oarlock.evaluate("run", split="tset")


@pytest.mark.unit
def test_without_a_checkpoint_eval_scores_the_weights_that_training_starts_from():
    report = oarlock.evaluate(Scaled, precision="fp64")
    assert (report.step, report.loss) == (0, plain_loss([1, 7]))


@pytest.mark.unit
def test_best_takes_the_weights_of_the_best_validation():
    train(epochs=3, best_metric="loss:max")
    best, last = max(scores := lines("run", "val"), key=lambda line: line["loss"]), scores[-1]
    report = oarlock.evaluate("run", best=True)
    assert (report.step, report.epoch, report.loss) == (best["step"], best["epoch"], best["loss"])
    assert oarlock.evaluate("run").loss == last["loss"] != best["loss"]
    found = oarlock.predict("run", best=True)["probabilities"]
    assert -found.diag().log().mean().item() == pytest.approx(best["loss"])


@pytest.mark.unit
def test_all_stored_weights_predict_new_files_with_no_training_data():
    train()
    assert cli.run(["export", "run", "exported.safetensors"]) == 0
    Path("data").rename("gone")
    expected = plain_logits([2, 6, 20], final_weights("run")).softmax(1)
    for weights in [
        ["run"],
        ["run/best.safetensors"],
        ["run/checkpoints/step-3"],
        [Scaled, "exported.safetensors"],
    ]:
        found = oarlock.predict(*weights, data_dir="new", precision="fp64")
        torch.testing.assert_close(found["probabilities"], expected)
        assert (found["id"], found["classes"]) == (["@2", "@6", "@20"], CLASSES)
    assert oarlock.predict("run", data_dir="gone")["id"] == ["@1", "@7"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero=3", "pp=2"])
def test_layouts_score_and_predict_as_plain_pytorch_does(layout):
    train()
    baseline = oarlock.evaluate(Scaled, split="test", precision="fp64", nproc=2, layout=layout)
    assert baseline.loss == plain_loss([0, 3, 8])
    Path("data").rename("gone")
    found = oarlock.predict("run", data_dir="new", nproc=2, layout=layout)
    torch.testing.assert_close(
        found["probabilities"], plain_logits([2, 6, 20], final_weights("run")).softmax(1)
    )


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        ({"resume": "run", "epochs": 2}, 4),
        ({"init_from": "run"}, 4),
        ({"init_from": "run", "init_partial": True}, 15),
    ],
)
def test_training_keeps_the_state_of_the_weights_that_it_takes_whole(settings, mean):
    train()
    write("data/train.json", [10, 20])
    train(output_dir="later", **settings)
    with safe_open("later/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["preprocessing"])["state"]["mean"] == mean


@pytest.mark.unit
@pytest.mark.parametrize(
    ("state", "complaint"), [({"mean": torch.ones(1)}, "holds a Tensor"), ({"ids": {1: "a"}}, "the key 1")]
)
def test_a_state_that_json_would_change_is_refused_before_training(state, complaint):
    with pytest.raises(oarlock.BadInput, match=complaint):
        oarlock.train(type("Odd", (Scaled,), {"preprocessing_state": lambda _: state}), output_dir="run")
    assert not Path("run").exists()


@pytest.mark.unit
def test_an_engine_resumes_the_state_and_warns_if_it_loads_past_it(capfd):
    train()
    write("data/train.json", [10, 20])
    with oarlock.Engine(task := Scaled(), resume="run"):
        assert task.mean == 4 and "preprocessing_state" not in capfd.readouterr().err
    with oarlock.Engine(Scaled(), precision="fp64", batch_size=4) as engine:
        engine.load("run")
    assert "preprocessing_state() is not the one in run" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text", "chat"])
def test_language_tasks_score_a_test_file_as_they_would_a_validation_file(task):
    chat_models.save()
    for seed, files in enumerate([["a/train", "b/train"], ["a/val"], ["a/test", "b/val"]]):
        talks = chat_models.conversations(8, seed)
        for file in files:
            chat_models.write(f"{file}.jsonl", [{"messages": each, "text": str(each)} for each in talks])
    arguments = {"model": "tiny", "lora": 2} if task == "chat" else {"context": 16}
    test, val = (
        oarlock.evaluate(task, data_dir=folder, split=split, set=arguments)
        for folder, split in [("a", "test"), ("b", "val")]
    )
    assert (test.loss, test.samples) == (val.loss, val.samples)


@pytest.mark.unit
def test_a_task_without_a_state_is_never_asked_for_a_split_that_nobody_named():
    class Plain(Scaled):
        mean, load_preprocessing_state = 4.0, oarlock.Task.load_preprocessing_state

    oarlock.train(Plain, output_dir="run")
    with pytest.raises(oarlock.BadInput, match=r'dataset\("val"\) returned None'):
        oarlock.predict(Plain, "run", data_dir="new")
    assert len(oarlock.predict(Plain, "run", data_dir="new", split="predict")["id"]) == 3


@pytest.mark.unit
def test_files_have_ids_classes_and_probabilities():
    train(batch_size=2)
    found = oarlock.predict("run", data_dir="new")
    for suffix in ("csv", "safetensors"):
        assert cli.run(["predict", "run", "--data-dir", "new", "--output", f"out.{suffix}"]) == 0
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["id", "class", "probabilities.=low()", "probabilities.-1"]
    assert [row[0] for row in rows] == ["'@2", "'@6", "'@20"]
    assert [row[1] for row in rows] == [{"=low()": "'=low()"}.get(name, name) for name in found["class"]]
    assert [list(map(float, row[2:])) for row in rows] == found["probabilities"].tolist()
    with safe_open("out.safetensors", "pt") as file:
        assert json.loads(file.metadata()["id"]) == found["id"]
        assert file.get_tensor("probabilities").equal(found["probabilities"])


@pytest.mark.unit
def test_text_never_becomes_a_formula_and_numbers_stay_numbers():
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1", "a;=1", "a\n=1", '"=1', "\uff1d1"]
    kept = ["-3.5e-2", "a-b", "x, y", 'say "hi"', "né"]
    texts = formulas + kept
    write_file([{"=name": texts, "value": torch.full([len(texts)], -1.5)}], Path("out.csv"))
    for delimiter in ",;\t":
        with Path("out.csv").open(newline="", encoding="utf-8") as file:
            cells = [cell.strip() for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "-2", "\uff1d"))]
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        names, values = zip(*list(csv.reader(file))[1:], strict=True)
    assert list(names[-len(kept) :]) == kept and set(values) == {"-1.5"}
    assert [name.replace("'", "") for name in names] == texts


@pytest.mark.unit
def test_a_validation_is_found_behind_damaged_lines_of_the_log():
    line = {"split": "val", "step": 3, "loss": 0.5}
    Path("metrics.jsonl").write_text(f'{{"split": "tr\n[1]\n{json.dumps(line)}\n')
    assert exporting.scores_at(Path(), 3) == line
