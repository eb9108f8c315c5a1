"""train() and eval() mean what they do in a plain loop."""

import pytest
from harness import difference, final_weights
from torch import nn
from toys import Block, Masked, plain_loop, sgd

import oarlock

pytestmark = pytest.mark.unit
RECIPE = {"batch_size": 8, "epochs": 3, "lr": 0.1, "shuffle": False, "precision": "fp64"}


class Halved(nn.Linear):
    """Keeps its weight doubled while it is being evaluated."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data.mul_(0.5 if mode else 2)
        return super().train(mode)


class Built(Masked):
    def __init__(self, build):
        super().__init__()
        self.build = build

    def model(self):
        return self.build()


def test_a_modules_own_train_undoes_what_its_eval_did_for_validation():
    task = Built(lambda: nn.Sequential(Halved(6, 12), nn.BatchNorm1d(12)))
    assert (
        difference(final_weights(oarlock.train(task, **RECIPE).output_dir), plain_loop(task, 8, 3, sgd())[0])
        < 1e-12
    )


def test_a_pretrained_model_with_a_new_head_trains_in_training_mode():
    def build():
        return nn.Sequential(Block(6, batch_norm=True)).eval().append(nn.Linear(6, 12))

    weights = final_weights(oarlock.train(Built(build), **RECIPE).output_dir)
    assert difference(weights, plain_loop(Built(build), 8, 3, sgd())[0]) < 1e-12


def test_a_part_in_evaluation_mode_is_named(capsys):
    oarlock.train(
        Built(lambda: nn.Sequential(nn.BatchNorm1d(6).eval(), Block(6, 0.5).eval(), nn.Linear(6, 12)))
    )
    assert "oarlock: 0, 1 will stay in evaluation mode" in capsys.readouterr().err
