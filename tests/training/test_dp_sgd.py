import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from language_models import Language
from torch import nn
from torch.utils.data import TensorDataset
from toys import Masked, Regression, tensors

import oarlock
from oarlock import cli, secret_random
from oarlock.data import poisson

CLIPPED = {"sample_noise": 1, "sample_clip": 0.7, "precision": "fp64", "lr": 0.5}


def accounted(noise, rate, steps, delta=1e-5):
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(noise, rate, steps)]
    return accountant.get_epsilon(delta)


@pytest.fixture
def without_noise(monkeypatch):
    monkeypatch.setattr(secret_random, "normal", lambda count, _: torch.zeros(count))


class Numbered(Masked):
    """Notes which samples each step drew."""

    def __init__(self, samples: int = 64):
        super().__init__(samples)
        self.seen = []

    def model(self):
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), *super().model()[1:])

    def dataset(self, split):
        return (
            TensorDataset(*tensors(self.samples, 1), torch.arange(self.samples)) if split == "train" else None
        )

    def collate(self, samples):
        self.seen += [int(each[2]) for each in samples]
        return super().collate(samples)


def plain_private_steps(task, draws, expected_size):
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")
    for indices in draws:
        sums = [torch.zeros_like(each) for each in model.parameters()]
        for index in indices:
            batch = task.collate([data[index]])
            gradients = torch.autograd.grad(
                task.loss(task.forward(model, batch), batch).total, model.parameters()
            )
            factor = min(1, 0.7 / (math.hypot(*(each.norm() for each in gradients)) + 1e-6))
            for total, gradient in zip(sums, gradients, strict=True):
                total += factor * gradient
        for parameter, total in zip(model.parameters(), sums, strict=True):
            parameter.data -= 0.5 * total / expected_size
    return model.state_dict()


def test_ranks_share_one_poisson_draw_clip_each_sample_and_divide_by_the_expected_size(without_noise):
    def run(**settings):
        draws = []
        with oarlock.Engine(task := Numbered(), steps=10, **CLIPPED | settings) as engine:
            for batch in engine.batches():
                engine.step(batch)
                draws.append([index for each in oarlock.comm.all_gather_object(task.seen) for index in each])
                task.seen.clear()
            return weights_of(engine), draws

    def work():
        return run(batch_size=8, micro_batch_size=3), run(batch_size=8, layout="zero=1"), run(batch_size=1)

    found = on_ranks(2, work)[0]
    for (weights, draws), size in zip(found, (8, 8, 1), strict=True):
        assert all(len(set(each)) == len(each) for each in draws) and len(set(map(len, draws))) > 1
        assert difference(weights, plain_private_steps(Numbered(), draws, size)) < 1e-9
    assert found[0][1] != found[1][1]


@pytest.mark.unit
def test_the_built_in_gpt_gets_each_samples_gradient(without_noise):
    weights, _ = run_engine(Language(samples=4), steps=2, batch_size=4, **CLIPPED)
    assert difference(weights, plain_private_steps(Language(samples=4), [range(4)] * 2, 4)) < 1e-9


@pytest.mark.unit
def test_each_sample_is_drawn_at_the_rate_and_by_itself():
    drawn = torch.zeros(4000, 50)
    for step in range(4000):
        drawn[step, poisson.draw(bytes(32), step, 50, 0.125)] = 1
    assert (drawn.mean(0) - 0.125).abs().max() < 0.025
    assert drawn.sum(1).var().item() == pytest.approx(50 * 0.125 * 0.875, rel=0.1)
    assert poisson.draw(bytes(32), 0, 5, 1.0) == [0, 1, 2, 3, 4]
    noise = secret_random.normal(200_000)
    assert [noise.mean(), noise.std(), noise.pow(4).mean()] == pytest.approx([0, 1, 3], abs=0.15)


class Idle(Regression):
    """No gradient but noise, on 40,000 weights."""

    def model(self):
        return nn.Linear(1, 40_000, bias=False)

    def loss(self, output, batch):
        return (output * torch.where(batch[0] == 3, math.nan, 0)).mean()


def test_the_noise_has_its_size_on_any_number_of_ranks_whatever_the_seed_and_a_nan_changes_nothing():
    def work():
        with oarlock.Engine(Idle(), sample_noise=3, sample_clip=0.5, batch_size=20, lr=1, steps=1) as engine:
            before = engine.model.weight.detach().clone()
            report = engine.step(next(engine.batches()))
            return (engine.model.weight.detach() - before).flatten(), report.epsilon

    (alone, epsilon), (again, _), *ranks = work(), work(), *on_ranks(3, work)
    assert torch.equal(ranks[0][0], ranks[2][0]) and epsilon == ranks[0][1] == pytest.approx(
        accounted(3, 1, 1)
    )
    assert [alone.std(), ranks[0][0].std()] == pytest.approx([3 * 0.5 / 20] * 2, rel=0.03)
    assert abs(torch.corrcoef(torch.stack([alone, again]))[0, 1]) < 0.04


def test_the_run_stops_at_the_budget_and_steps_lost_in_a_crash_still_count(capfd):
    words = [
        "train",
        "toys:Masked",
        "--set=samples=64",
        "--batch-size=8",
        "--sample-noise=1.5",
        "--output-dir=run",
    ]
    assert cli.run([*words, "--steps=6", "--save-steps=2", "--nproc=2"]) == 0
    assert lines("run", "train")[-1]["epsilon"] == pytest.approx(accounted(1.5, 8 / 64, 6))
    shutil.rmtree("run/checkpoints/step-6")
    budget = accounted(1.5, 8 / 64, 10) + 1e-6
    assert cli.run([*words, "--steps=100", f"--privacy-budget={budget}", "--resume"]) == 0
    assert lines("run", "train")[-1]["step"] == 8 and final_weights("run")
    assert json.loads(Path("run/privacy.json").read_text())["steps"] == [[1.5, 0.125, 10]]
    assert "all that --privacy-budget allows" in capfd.readouterr().out


class Shared(Masked):
    def forward(self, model, batch):
        return model(batch[0] @ model[0].weight.T @ model[0].weight)


class Unbatched(Masked):
    def forward(self, model, batch):
        return model[1:](batch[0][:, :1] + model[0](torch.ones_like(batch[0][:1])))


@pytest.mark.parametrize("task", [Shared(samples=4), Unbatched(samples=4), Language("gpt2", samples=4)])
def test_a_model_that_hides_its_samples_from_the_hooks_runs_them_one_by_one(task, without_noise, capsys):
    weights, _ = run_engine(task, steps=2, batch_size=4, **CLIPPED)
    assert difference(weights, plain_private_steps(task, [range(4)] * 2, 4)) < 1e-9
    assert "one sample at a time" in capsys.readouterr().err


class Marking(Masked):
    def forward(self, model, batch):
        model[0].bias.detach().add_(batch[0].sum())
        return model(batch[0])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (Masked(batch_norm=True), {}, "1.norm is a BatchNorm"),
        (Marking(), {}, "changes 0.bias in place"),
        (Masked(), {"towers": "cpu,cpu"}, "cannot go with --towers"),
        (Masked(), {"precision": "fp16"}, "cannot go with --precision fp16"),
        (Masked(), {"privacy_budget": 0.01}, "does not pay for one step"),
        (Masked(), {"sample_noise": None, "privacy_budget": 3}, "needs --sample-noise"),
    ],
)
def test_what_would_break_the_guarantee_is_refused(task, settings, message):
    with pytest.raises(oarlock.BadInput, match=message):
        oarlock.train(task, **{"sample_noise": 1} | settings)


@pytest.mark.unit
def test_an_own_loop_can_neither_step_one_draw_twice_nor_go_round_the_clipping():
    with oarlock.Engine(Masked(), sample_noise=1, precision="bf16") as engine:
        batch = next(engine.batches())
        assert engine.step(batch).epsilon > 0
        with pytest.raises(oarlock.BadInput, match="fresh draw"):
            engine.step(batch)
        with pytest.raises(oarlock.BadInput, match="has no backward"):
            engine.backward(torch.ones(()))
