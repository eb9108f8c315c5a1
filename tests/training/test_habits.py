"""Habits that do not fit the table of tests/conformance: they need two engines, float32 or other data."""

import pytest
import torch
from harness import difference, final_weights, on_ranks, run_engine, weights_of
from torch import nn
from toys import Masked, Regression, plain_loop, sgd, tensors

import oarlock

RECIPE = {"batch_size": 8, "epochs": 2, "lr": 0.1, "shuffle": False}


class Player(Regression):
    def __init__(self, outputs):
        self.outputs, self.samples = outputs, 4

    def model(self):
        return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, self.outputs)).double()


def play(generator, critic, steps, rows):
    for noise in tensors(24, 0)[0].split(8):
        critic.zero_grad()
        steps[1](critic(generator(noise[rows]).detach()).mean() - critic(noise[rows].sin()).mean())
        generator.zero_grad()
        steps[0](-critic(generator(noise[rows])).mean())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_generators_loss_may_pass_through_another_engines_model(ranks):
    def work():
        with oarlock.Engine(Player(6), lr=0.1) as one, oarlock.Engine(Player(1), lr=0.1) as other:
            steps = [lambda loss, each=each: (each.backward(loss), each.update()) for each in (one, other)]
            play(one.model, other.model, steps, slice(oarlock.comm.rank(), None, ranks))
            return weights_of(one), weights_of(other)

    models = [(torch.manual_seed(0), Player(outputs).model())[1] for outputs in (6, 1)]
    steps = [lambda loss, each=each: (loss.backward(), each.step()) for each in map(sgd(), models)]
    play(*models, steps, slice(None))
    for ours, model in zip(on_ranks(ranks, work)[0], models, strict=True):
        assert difference(ours, model.state_dict()) < 1e-12


class Quantised(Masked):
    def model(self):
        model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(6, 12))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(model)

    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


@pytest.mark.filterwarnings("ignore")
def test_observers_that_size_their_buffers_train_and_resume():
    oarlock.train(Quantised(), output_dir="run", **RECIPE | {"epochs": 1})
    oarlock.train(Quantised(), output_dir="run", resume=True, **RECIPE)
    right = plain_loop(Quantised(), 8, 2, sgd(), dtype=torch.float32)[0]
    assert difference(final_weights("run"), right) < 1e-5
    first, second = on_ranks(2, lambda: run_engine(Quantised(), **RECIPE)[0])
    assert difference(first, second) == 0 and first["1.weight_fake_quant.scale"].shape == (12,)


@pytest.mark.unit
def test_a_tuple_of_arrays_is_a_data_set_of_their_rows():
    class Arrays(Masked):
        def dataset(self, split):
            return tuple(each.numpy() for each in super().dataset(split).tensors)

    ours, _ = run_engine(Arrays(), precision="fp64", **RECIPE)
    assert difference(ours, plain_loop(Masked(), 8, 2, sgd())[0]) < 1e-12
