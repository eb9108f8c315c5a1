import json
from pathlib import Path

import pytest
import torch
from harness import final_weights, on_ranks
from language_models import Language
from safetensors.torch import load_file
from toys import Masked, Noisy, Regression, Stream, tensors

import oarlock
from oarlock import cli
from oarlock.tasks.digits import Digits


class Labelled(Regression):
    def predictions(self, output, batch):
        return {"value": output[:, 0], "parts": ([f"sample {int(x)}" for x in batch[0]], output.numpy())}


def predicted(task, data="val", **settings):
    with oarlock.Engine(
        task, **{"precision": "fp64", "batch_size": 5, "micro_batch_size": 2} | settings
    ) as engine:
        return engine.predict(data)


def plain_outputs(task, batch):
    torch.manual_seed(0)
    return task.forward(task.model().double().eval(), batch)


@pytest.mark.slow
def test_every_rank_gets_each_samples_output_once_in_order_in_any_layout():
    unlabelled = [(row,) for row in tensors(11, 5)[0]]

    def work():
        found = [predicted(Noisy(), layout=each, drop_last=True) for each in ("", "zero=3", "pp=2")]
        found += [
            predicted(Noisy(), data) for data in (unlabelled[:1], unlabelled, Stream([iter(unlabelled)].pop))
        ]
        return (
            found,
            predicted(Language(), layout="tp=2", micro_batch_size=1),
            predicted(Labelled(7), "train"),
        )

    inputs = [tensors(7, 2)[0]] * 3 + [tensors(11, 5)[0][:count] for count in (1, 11, 11)]
    for found, ragged, labelled in on_ranks(4, work):
        for outputs, rows in zip(found, inputs, strict=True):
            torch.testing.assert_close(outputs, plain_outputs(Noisy(), rows))
        for logits, tokens in zip(ragged, Language().dataset("val"), strict=True):
            batch = Language().collate([tokens])
            torch.testing.assert_close(logits, plain_outputs(Language(), batch)[0])
        assert labelled["value"].tolist() == list(range(7)) == labelled["parts"][1].flatten().tolist()
        assert labelled["parts"][0] == [f"sample {n}" for n in range(7)]
    torch.testing.assert_close(predicted(Noisy(), towers="cpu,cpu"), plain_outputs(Noisy(), inputs[0]))


@pytest.mark.unit
def test_an_output_without_a_row_for_each_sample_is_refused():
    class Summed(Masked):
        def predictions(self, output, batch):
            return {"total": output.sum()}

    with pytest.raises(oarlock.BadInput, match=r"output\['total'\] has shape \[\].*predictions"):
        predicted(Summed())


def test_the_command_writes_what_the_exported_model_gives(capfd):
    oarlock.train("digits", steps=3, output_dir="run")
    assert cli.run(["predict", "run", "--nproc=2"]) == 0
    assert cli.run(["predict", "digits", "run/model.safetensors", "--output=out/p.safetensors"]) == 0
    (model := Digits().model().eval()).load_state_dict(final_weights("run"))
    expected = model(Digits().dataset("val").tensors[0])
    rows = [json.loads(line)["output"] for line in Path("predictions.jsonl").read_text().splitlines()]
    torch.testing.assert_close(torch.tensor(rows), expected)
    torch.testing.assert_close(load_file("out/p.safetensors")["output"], expected)
    assert "Wrote 360 predictions" in capfd.readouterr().out
    for words, message in [
        ([], "predictions.jsonl exists"),
        (["--output=p.txt"], ".jsonl, .csv or .safetensors"),
        (["--output=p.jsonl", "--split=test"], 'dataset("test") returned None'),
    ]:
        assert cli.run(["predict", "run", *words]) == 2
        assert message in capfd.readouterr().err
    assert not list(Path().glob("p.*"))


@pytest.mark.unit
def test_a_models_list_of_heads_is_not_taken_for_a_list_of_samples():
    class TwoHeads(Regression):
        def forward(self, model, batch):
            return [model(batch[0]), -model(batch[0])]

    first, second = predicted(TwoHeads(4), "train", batch_size=2)
    assert first.flatten().tolist() == [0, 1, 2, 3] == (-second).flatten().tolist()
