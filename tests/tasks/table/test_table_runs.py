import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Federation
from harness import difference, final_weights, on_ranks, run_engine
from sklearn import metrics
from torch.nn import functional as F

import oarlock
from oarlock import cli, seeds
from oarlock.tasks.table import Table, network

EXACT = {"precision": "fp64", "optimizer": "sgd", "lr": 0.1, "schedule": "constant", "shuffle": False}
EXACT |= {"batch_size": 8, "micro_batch_size": 4, "epochs": 1, "clip_norm": 0}
WORDS = ["good", "bad", "so", "very"]


def write(path, count, seed=0, shift=0, kinds="abc"):
    random = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        x, kind = round(random.normal(), 2), kinds[index % len(kinds)]
        note = " ".join(random.choice(WORDS, random.integers(0, 7)))
        label = "=yes" if x + (kind == "a") > 0.3 else "no"
        rows.append({"id": f"{index:03}", "x": x + shift, "kind": kind, "note": note, "label": label})
        rows[-1]["price"] = round(1000 + 300 * x, 1)
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return rows


def tiny_model(family):
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained("bert")
    config = transformers.AutoConfig.for_model(family, vocab_size=9, pad_token_id=0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.update(sizes | {"hidden_dim": 8, "intermediate_size": 8})
    config.update({key: 0.0 for key in vars(config) if "dropout" in key or key.endswith("pdrop")})
    transformers.AutoModel.from_config(config).save_pretrained("bert")
    return {"text": "note", "model": "bert"}


def plain_weights(task, losses):
    with seeds.seeded(0):
        model = task.model().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for loss in losses(model):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.state_dict()


LONG = pytest.mark.long


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "target", "columns"),
    [
        ("zero=3", "label", "x,kind"),
        ("tp=2", "price", "x"),
        ("pp=2", "label", "kind"),
        *(pytest.param(each, "price", "x,kind", marks=LONG) for each in ("dp=2", "zero=1", "zero=2", "pp=2")),
    ],
)
def test_each_layout_gives_the_plain_loops_weights(layout, target, columns, monkeypatch):
    monkeypatch.setattr(network, "_DROPOUT", 0)
    write("t.csv", 25)
    task = Table("t.csv", target, columns=columns, width=4)

    def losses(model):
        for numbers, labels, categories, _ in torch.utils.data.DataLoader(task.dataset("train"), 8):
            output = model(numbers.double(), categories)
            yield (
                F.cross_entropy(output, labels)
                if target == "label"
                else F.mse_loss(output[:, 0], labels.double())
            )

    ours, _ = on_ranks(2, lambda: run_engine(task, layout=layout, **EXACT))[0]
    assert difference(ours, plain_weights(task, losses)) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("distilbert", "zero=3"),
        pytest.param("distilbert", "pp=2", marks=LONG),
        *(pytest.param(each, "tp=2", marks=LONG) for each in ("distilbert", "bert", "roberta", "gpt2")),
    ],
)
def test_a_text_classifier_trains_as_in_a_plain_loop_and_loads_in_transformers(family, layout):
    import transformers

    rows, arguments = write("t.csv", 20), {"target": "label", "val_fraction": 0, **tiny_model(family)}
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")

    def encoded(some):
        return tokenizer(
            [row["note"] for row in some], padding=True, return_token_type_ids=False, return_tensors="pt"
        )

    def losses(model):
        for some in (rows[:8], rows[8:16], rows[16:]):
            yield model(
                **encoded(some), labels=torch.tensor([int(row["label"] == "no") for row in some])
            ).loss

    oarlock.train("table", data_dir="t.csv", set=arguments, nproc=2, layout=layout, output_dir="run", **EXACT)
    assert difference(final_weights("run"), plain_weights(Table("t.csv", **arguments), losses)) < 1e-9
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
    assert exported.config.id2label == {0: "=yes", 1: "no"}
    predicted = oarlock.predict("run", data_dir="t.csv")
    assert torch.allclose(predicted["probabilities"], exported(**encoded(rows)).logits.softmax(1))


@pytest.mark.slow
def test_a_run_scores_and_predicts_new_files_without_its_training_data():
    write("data/train.csv", 60)
    rows = write("data/test.csv", 21, seed=1)
    oarlock.train(
        "table", data_dir="data", set={"target": "label", "ignore": "price"}, epochs=8, output_dir="run"
    )
    Path("data/train.csv").unlink()
    Path("new.csv").write_text("kind;id;x\n" + "".join(f"{r['kind']};{r['id']};{r['x']}\n" for r in rows))
    predicted = oarlock.predict("run", data_dir="new.csv", nproc=2, layout="pp=2", batch_size=8)
    assert predicted["id"] == [row["id"] for row in rows]
    labels = [row["label"] for row in rows]
    due = {
        "accuracy": metrics.accuracy_score(labels, predicted["class"]),
        "f1": metrics.f1_score(labels, predicted["class"], pos_label="no"),
        "auc": metrics.roc_auc_score(labels, predicted["probabilities"][:, 1]),
    }
    assert oarlock.evaluate("run", split="test").metrics == pytest.approx(due)
    assert due["auc"] > 0.9
    with pytest.raises(oarlock.BadInput, match="no column 'label'"):
        oarlock.evaluate("run", data_dir="new.csv")


@pytest.mark.slow
def test_a_number_is_predicted_and_scored_in_its_own_unit():
    rows = write("t.csv", 60)
    arguments = {"target": "price", "columns": "x"}
    oarlock.train("table", data_dir="t.csv", set=arguments, epochs=10, lr=0.005, output_dir="run")
    assert len(oarlock.predict("run", data_dir="t.csv")["value"]) == 60
    held_out = oarlock.predict("run")
    prices = [rows[int(each)]["price"] for each in held_out["id"]]
    error = metrics.mean_absolute_error(prices, held_out["value"])
    assert oarlock.evaluate("run").metrics == {"mae": pytest.approx(error, rel=1e-4)}
    assert len(prices) == 12 and error < 50


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--resume", "--init-from=run/model.safetensors"])
def test_further_training_keeps_the_stored_scaling(flag):
    write("t.csv", 30)
    words = ["train", "table", "--data-dir=t.csv", "--set=target=label", "--set=columns=x,kind"]
    assert cli.run([*words, "--epochs=1", "--output-dir=run"]) == 0
    shutil.copy("t.csv", "old.csv")
    before = oarlock.predict("run", data_dir="old.csv")["probabilities"]
    write("t.csv", 30, shift=5, kinds="bcd")
    folder = "run" if flag == "--resume" else "next"
    assert cli.run([*words, flag, "--epochs=2", "--lr=1e-12", f"--output-dir={folder}"]) == 0
    assert torch.allclose(oarlock.predict(folder, data_dir="old.csv")["probabilities"], before)


@pytest.mark.slow
def test_silos_encode_as_the_coordinator_does(monkeypatch):
    monkeypatch.setattr(network, "_DROPOUT", 0)
    monkeypatch.setattr("federations.Table", Table, raising=False)
    write("sample.csv", 12)
    write("a.csv", 8, seed=1, shift=3, kinds="cz")
    write("b/train.csv", 8, seed=2, kinds="b")
    write("b/val.csv", 1)
    arguments = {"target": "label", "columns": "x,kind", "val_fraction": 0}
    federation = Federation(["a", "b"])
    try:
        recipe = {key: value for key, value in EXACT.items() if key != "epochs"}
        federation.serve("Table", data_dir="sample.csv", set=arguments, rounds=1, **recipe)
        federation.join("a", "Table", data_dir="a.csv", set=arguments, nproc=2, layout="zero=3")
        federation.join("b", "Table", data_dir="b")
        ours = federation.finish()
    finally:
        federation.close()
    sample = Table("sample.csv", **arguments)

    def losses(model):
        total = 0
        for silo in ("a.csv", "b/train.csv"):
            (task := Table(silo, **arguments)).load_preprocessing_state(sample.preprocessing_state())
            numbers, labels, categories, _ = task.dataset("train").tensors
            total += F.cross_entropy(model(numbers.double(), categories), labels) / 2
        yield total

    assert difference(ours, plain_weights(sample, losses)) < 1e-12
    both = (oarlock.predict("table", f"{each}/model.safetensors", data_dir="a.csv") for each in ("f", "f-b"))
    assert torch.allclose(*(each["probabilities"].float() for each in both))


@pytest.mark.long
def test_a_federation_that_goes_on_keeps_its_first_encoding():
    words = ["fed", "simulate", "table", "--data-dir=t.csv", "--set=target=label", "--set=columns=x,kind"]
    words += ["--silos=2", "--nproc=1", "--lr=1e-12", "--output-dir=f"]
    write("new.csv", 5, seed=1)
    predicted = []
    for rounds, shift, kinds in [(1, 0, "abc"), (2, 5, "bcde")]:
        write("t.csv", 30, shift=shift, kinds=kinds)
        assert cli.run([*words, f"--rounds={rounds}"]) == 0
        predicted.append(oarlock.predict("f", data_dir="new.csv")["probabilities"])
    assert torch.allclose(*predicted)


@pytest.mark.long
def test_a_coordinator_of_a_text_classifier_needs_no_table(monkeypatch):
    monkeypatch.setattr("federations.Table", Table, raising=False)
    write("a.csv", 10)
    arguments = {"target": "label", **tiny_model("distilbert")}
    federation = Federation(["a"])
    try:
        federation.serve("Table", set=arguments | {"classes": "no,maybe,=yes"}, rounds=1)
        federation.join("a", "Table", data_dir="a.csv", set=arguments)
        assert len(federation.finish()["classifier.bias"]) == 3
    finally:
        federation.close()
