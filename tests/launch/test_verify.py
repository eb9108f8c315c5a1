import pytest
import torch
from language_models import Language
from torch.nn import functional as F
from toys import Contrastive, Masked

import oarlock
from oarlock import cli
from oarlock.launch import verify


@pytest.mark.parametrize(
    "arguments",
    [
        "digits --nproc 2",
        "digits --nproc 2 --layout zero=1 --precision fp32",
        "toys:Noisy --nproc 3 --layout zero=2 --batch-size 9 --optimizer adam",
        "toys:Contrastive --nproc 2 --batch-size 6",
        "language_models:Language --layout tp=2 --sequence-parallel --optimizer adamw --precision fp32 --steps 5",
        "language_models:Language --layout tp=2 --amp",
        pytest.param(
            "language_models:Language --set family=gpt2 --set attn_pdrop=0.1 --layout tp=2,pp=2 --optimizer adamw",
            marks=pytest.mark.long,
        ),
    ],
)
@pytest.mark.slow
def test_a_right_layout_passes(arguments, capfd):
    assert cli.run(["verify", *arguments.split()]) == 0, capfd.readouterr()
    printed = capfd.readouterr().out
    assert "gradients" in printed and "gives the one-process result" in printed


class WrongSplit(Language):
    def splits(self, model):
        return oarlock.Splits(tensor={"blocks.2.attention.qkv": "column", "blocks.2.attention.out": "row"})


class WrongScale(Masked):
    def loss(self, output, batch):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * oarlock.comm.size())
        return super().loss(output, batch)


class OnlyFloat32(Masked):
    def inputs(self, batch):
        return batch[0].to(torch.float32)


def test_a_wrong_split_of_a_fused_layer_fails_and_names_a_parameter(monkeypatch, capfd):
    monkeypatch.setattr("toys.WrongSplit", WrongSplit, raising=False)
    assert cli.run(["verify", "toys:WrongSplit", "--nproc", "2", "--layout", "tp=2"]) == 1
    printed = capfd.readouterr()
    assert "the first parameter that is off is tokens.weight" in printed.err
    assert "blocks.2.attention" in printed.out


def test_a_wrong_scale_fails_even_where_clipping_and_adam_hide_it():
    verdict = verify.verify(WrongScale(), None, {"nproc": 2, "optimizer": "adam", "clip_norm": 0.001})
    assert "gradient norm" in {each.what for each in verdict.off}


def test_a_task_that_cannot_run_in_float64_is_compared_in_float32():
    verdict = verify.verify(OnlyFloat32(), None, {"nproc": 2})
    assert (verdict.precision, verdict.off) == ("fp32", [])


class NoisyGather(Contrastive):
    def model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.3), torch.nn.Linear(6, 4))


def test_a_gather_beside_dropout_and_batch_norm_passes():
    assert verify.verify(NoisyGather(), None, {"nproc": 2, "batch_size": 6}).off == []


class HiddenCount(Masked):
    def loss(self, output, batch):
        return F.cross_entropy(output.view(-1, 3), batch[1].flatten()) + output.square().mean()


@pytest.mark.parametrize(("micro_batch_size", "code"), [(4, 1), (8, 0)])
def test_a_loss_that_depends_on_the_cut_fails_a_run_that_cuts(micro_batch_size, code, monkeypatch, capfd):
    monkeypatch.setattr("toys.HiddenCount", HiddenCount, raising=False)
    assert (
        cli.run(f"verify toys:HiddenCount --batch-size 8 --micro-batch-size {micro_batch_size}".split())
        == code
    )
    assert "oarlock.Mean(total, count)" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("habit", "broken", "name"),
    [
        (
            "MovingAverage",
            "oarlock.parallel.buffers.Buffers.commit",
            "buffer that is off is layers.1.before.centre",
        ),
        (
            "GradientHooks",
            "oarlock.parallel.gradient_hooks.GradientHooks.__bool__",
            "first.weight: its gradient",
        ),
    ],
)
def test_a_fault_of_oarlocks_own_shows_against_the_plain_loop(habit, broken, name, monkeypatch, capfd):
    assert cli.run(["verify", f"habits:{habit}", "--batch-size", "8"]) == 0
    monkeypatch.setattr(broken, lambda self, *_: getattr(self, "discard", bool)())
    assert cli.run(["verify", f"habits:{habit}", "--batch-size", "8"]) == 1
    assert name in (message := capfd.readouterr().err) and "does not give a plain loop's result" in message
