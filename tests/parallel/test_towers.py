import io
import threading

import pytest
import torch
from harness import difference, final_weights, lines, run_engine
from language_models import Language
from torch import nn
from toys import Branches, DenseBranches, Masked, Noisy, Regression, plain_loop, sgd

import oarlock
from oarlock import cli

RECIPE = {"precision": "fp64", "batch_size": 9, "lr": 0.1, "momentum": 0.9, "epochs": 2}


class Reusing(Masked):
    def model(self):
        twice = nn.Linear(8, 8)
        return nn.Sequential(nn.Linear(6, 8), twice, nn.Tanh(), twice, nn.Linear(8, 12))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("task", "plain"), [(Reusing, Reusing), (Masked, Masked), (Branches, DenseBranches), (Language, Language)]
)
def test_towers_match_plain_pytorch(task, plain):
    weights, _ = run_engine(task(), towers="cpu,cpu,cpu", shuffle=False, **RECIPE)
    assert difference(weights, plain_loop(plain(), 9, 2, sgd(momentum=0.9))[0]) < 1e-12


def test_towers_match_ranks_with_dropout_and_batch_norm_and_follow_what_a_callback_changes():
    def freeze(engine, report):
        if report.step == 2:
            engine.model[1].eval().requires_grad_(False)

    recipe = RECIPE | {"micro_batch_size": 2, "callbacks": [freeze]}
    towers = oarlock.train(Noisy(), towers=["cpu", "cpu"], activation_checkpointing=True, **recipe).output_dir
    ranks = oarlock.train(Noisy(), nproc=2, **recipe).output_dir
    assert difference(final_weights(towers), final_weights(ranks)) < 1e-12
    assert lines(towers, "val")[-1] == pytest.approx(lines(ranks, "val")[-1])


class Naming(nn.Linear):
    seen: list

    def forward(self, x, names):
        self.seen.append((x.flatten().tolist(), names, self.weight.data_ptr(), threading.current_thread()))
        if names == ["fail"]:
            raise KeyError(names)
        if names == ["stop"]:
            breakpoint()
        return super().forward(x)


class Named(Regression):
    def __init__(self, names: str = "a,b,c,d"):
        self.names = names.split(",")

    def model(self):
        (model := Naming(1, 1)).seen = []
        return model

    def dataset(self, split):
        return [{"x": torch.tensor([float(n)]), "names": name} for n, name in enumerate(self.names)]

    def loss(self, output, batch):
        return output.mean()


@pytest.mark.unit
def test_each_tower_has_its_own_weights_and_its_part_of_the_batchs_lists_in_the_callers_thread():
    with oarlock.Engine(Named(), towers="cpu,cpu", batch_size=4, shuffle=False) as engine:
        engine.step(next(engine.batches()))
        rows, names, weights, threads = zip(*engine.model.seen, strict=True)
    assert rows == ([0, 1], [2, 3]) and names == (["a", "b"], ["c", "d"])
    assert len(set(weights)) == 2 and set(threads) == {threading.current_thread()}


@pytest.mark.unit
def test_an_error_in_a_tower_leaves_the_model_its_own_weights():
    with oarlock.Engine(Named("a,fail"), towers="cpu,cpu", batch_size=2, shuffle=False) as engine:
        own = engine.model.weight
        with pytest.raises(KeyError):
            engine.step(next(engine.batches()))
        assert engine.model.weight is own
        with pytest.raises(oarlock.BadInput, match=r"use engine\.step"):
            engine.update()


@pytest.mark.unit
def test_a_breakpoint_inside_forward_stops_there(monkeypatch, capsys):
    monkeypatch.setattr("sys.breakpointhook", oarlock.breakpoint)
    monkeypatch.setattr("sys.stdin", io.StringIO("p names * 2\ncontinue\n"))
    run_engine(Named("a,stop"), towers="cpu,cpu", batch_size=2, shuffle=False)
    shown = capsys.readouterr().out
    assert "forward()" in shown and "['stop', 'stop']" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("digits --towers cpu,cuda:0", "devices of one kind"),
        ("digits --towers cuda:0,cuda:1", "finds 0 GPUs"),
        ("digits --towers cpu,cpu --nproc 2", "inside one process"),
        ("digits --towers cpu,cpu --device cuda", "leave out --device"),
        ("digits --towers cpu,cpu --sync-batch-norm", "cannot span them"),
        ("toys:Contrastive --towers cpu,cpu", "cannot span them"),
    ],
)
def test_what_towers_cannot_do_is_refused(words, message, capfd):
    assert cli.run(["train", *words.split()]) == 2
    assert message in capfd.readouterr().err
