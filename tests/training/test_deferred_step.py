"""Clipping and skipping on the device, as on GPUs, against the host's own decisions."""

import math
from dataclasses import replace

import pytest
import torch
from counting import HostReads, Operations
from harness import difference, final_weights, lines, on_ranks, run_engine
from language_models import Language
from torch import nn
from torch.utils.data import TensorDataset
from toys import Block, Masked, plain_loop, sgd, tensors

import oarlock
from oarlock.parallel import mesh
from oarlock.training.step import TrainStep

RECIPE = {"batch_size": 4, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5, "schedule": "linear"}
OF_HARDWARE = ("samples_per_second", "data_wait", "peak_memory")


@pytest.fixture
def decisions(monkeypatch):
    """Defers the host's reads, and lists the steps that the device decided."""
    monkeypatch.setattr(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, defer_host_reads=True))
    steps, update = [], TrainStep._update_on_device

    def noting(self, *args):
        steps.append(self.state.steps + 1)
        update(self, *args)

    monkeypatch.setattr(TrainStep, "_update_on_device", noting)
    return steps


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.rare = nn.Linear(6, 12), Block(12, batch_norm=True), nn.Linear(12, 12)

    def forward(self, x):
        hidden = self.block(self.first(x))
        return self.rare(hidden) if (x[:, 0] > 1).any() else hidden


class Spoilt(Masked):
    """Of its 12 steps, the 3rd has a NaN, the 5th no label, and the 7th and 8th an infinity."""

    def model(self):
        return Sometimes()

    def dataset(self, split):
        inputs, labels = tensors(48, 1)
        inputs[11, 2], labels[16:20], inputs[[24, 28], 1] = math.nan, -100, math.inf
        return TensorDataset(inputs, labels) if split == "train" else None


def trained(task, **settings):
    run = oarlock.train(task, **RECIPE | settings).output_dir
    return final_weights(run), [
        {k: v for k, v in line.items() if k not in OF_HARDWARE} for line in lines(run)
    ]


@pytest.mark.oldest
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp64", "optimizer": "adamw", "lr": 0.05, "amsgrad": True},
        {
            "precision": "fp16",
            "momentum": 0.9,
            "loss_scale": 2**19,
            "loss_scale_window": 2,
            "least_loss_scale": 2**15,
        },
        {"precision": "fp64", "momentum": 0.9, "weight_decay": 0.1, "nproc": 2, "layout": "zero=1"},
    ],
    ids=["adamw", "fp16", "two ranks"],
)
def test_skipped_steps_leave_weights_buffers_schedules_and_the_loss_scale_as_the_host_does(
    settings, request, capfd
):
    expected = trained(Spoilt(), print_freq=4, **settings)
    remarks = capfd.readouterr().err
    decisions = request.getfixturevalue("decisions")
    found = trained(Spoilt(), print_freq=4, **settings)
    assert difference(found[0], expected[0]) < 1e-12
    assert found[1] == [pytest.approx(line, abs=1e-12) for line in expected[1]]
    assert capfd.readouterr().err.replace("spoilt-2", "spoilt") == remarks and "step 3 was skipped" in remarks
    assert "nproc" in settings or {7, 8, 9, 10} <= set(decisions)


def test_too_many_skipped_steps_stop_the_run_at_the_same_step(decisions):
    with pytest.raises(oarlock.TrainingFailed, match="2 steps in a row were not finite, up to step 8"):
        trained(Spoilt(), max_skipped_steps=2)
    assert decisions == [2, 3, 5, 6, 7]


def test_a_resume_gives_the_bits_of_a_run_whose_reports_were_deferred(decisions):
    whole = trained(Spoilt(), optimizer="adamw", save_steps=7, output_dir="whole")[0]
    resumed = trained(Spoilt(), resume="whole/checkpoints/step-7", output_dir="resumed")[0]
    assert difference(whole, resumed) == 0


def test_the_built_in_loop_reads_each_step_once_after_the_next_forward_pass(decisions):
    class Marking(Masked):
        def loss(self, output, batch):
            reads.names.append("forward")
            return super().loss(output, batch)

        def dataset(self, split):
            return super().dataset(split) if split == "train" else None

    def between_the_second_and_fifth_step(**options):
        reads.names.clear()
        with reads:
            oarlock.train(Marking(24), batch_size=4, optimizer="adamw", clip_norm=1.0, **options)
        return " ".join(reads.names).split("forward")[2:5]

    reads = HostReads()
    # The second step is the first that the device decides. Each read is that of the step before.
    assert between_the_second_and_fifth_step() == [" ", " tolist ", " tolist "]
    assert between_the_second_and_fifth_step(callbacks=[lambda *_: None]) == [" tolist "] * 3


class Hooked(Masked):
    def optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        optimizer.register_step_post_hook(lambda *_: None)
        return optimizer


class Unfused(Masked):
    def optimizer(self, model):
        return torch.optim.RMSprop(model.parameters())


@pytest.mark.unit
@pytest.mark.parametrize("task", [Hooked(), Unfused()], ids=["a hook", "not fused"])
def test_other_optimizers_leave_the_decision_to_the_host(decisions, task):
    run_engine(task, batch_size=4)
    assert decisions == []


def test_a_task_that_reads_its_own_scheduler_sees_it_up_to_date(decisions):
    class Reading(Masked):
        def schedule(self, optimizer, total_steps):
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return self.scheduler

        def loss(self, output, batch):
            return super().loss(output * (1 + self.scheduler.last_epoch), batch)

    task = Reading()
    expected = plain_loop(task, 4, 1, sgd(), schedule=lambda optimizer: task.schedule(optimizer, 6))[0]
    run = oarlock.train(task, batch_size=4, lr=0.1, shuffle=False, precision="fp64").output_dir
    assert difference(final_weights(run), expected) < 1e-12 and decisions


@pytest.mark.unit
@pytest.mark.parametrize("layers", [2, 12])
def test_a_step_dispatches_a_fixed_few_operations_beyond_a_plain_loops(decisions, layers):
    task = Language(samples=8, layers=layers)
    model, batch = task.model(), task.collate(task.dataset("train"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        with Operations() as plain:
            loss = task.loss(output := model(batch["ids"]), batch)
            task.metrics(output, batch)
            (loss.total / loss.count).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
    with oarlock.Engine(task, optimizer="adamw", clip_norm=1.0, steps=2) as engine:
        for batch in engine.batches():
            with Operations() as ours:
                engine.step(batch)
    assert ours.counts.total() - plain.counts.total() == 24, ours.counts - plain.counts


def test_a_rank_without_samples_and_a_late_metric_keep_the_ranks_in_step(decisions):
    class Late(Masked):
        def metrics(self, output, batch):
            return {"large": output.mean()} if batch[0].abs().max() > 2.2 else {}

    settings = RECIPE | {"precision": "fp64", "shared_memory": False}
    (weights, reports), expected = (
        on_ranks(2, lambda: run_engine(Late(22), **settings))[0],
        run_engine(Late(22), **settings),
    )
    assert difference(weights, expected[0]) < 1e-12
    assert reports == [pytest.approx(each) for each in expected[1]]
    assert {"large" in each for each in reports} == {True, False}
