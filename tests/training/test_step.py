"""Precision, skipped steps, optimizers and schedules."""

import inspect
import math
import traceback
from pathlib import Path

import pytest
import torch
from harness import difference, lines, on_ranks, run_engine
from torch import nn
from torch.optim import lr_scheduler
from toys import Masked, Regression, plain_loop, sgd

import oarlock


@pytest.mark.parametrize(
    ("settings", "half"), [({"amp": True}, "bfloat16"), ({"precision": "fp16"}, "float16")]
)
def test_half_precision_computes_in_half_and_keeps_float32_weights(settings, half):
    class Watched(Masked):
        def loss(self, output, batch):
            assert output.dtype == getattr(torch, half)
            return super().loss(output, batch)

    settings |= {"batch_size": 10, "micro_batch_size": 3, "shuffle": False, "lr": 0.1}
    weights, reports = on_ranks(2, lambda: run_engine(Watched(), **settings))[0]
    assert {value.dtype for value in weights.values()} == {torch.float32}
    assert difference(weights, run_engine(Watched(), **settings)[0]) < 1e-6
    assert not any("skipped" in report for report in reports)
    assert 0 < difference(weights, plain_loop(Masked(), 10, 1, sgd(), dtype=torch.float32)[0]) < 0.01


@pytest.mark.unit
def test_loss_scaling_keeps_gradients_that_fp16_would_lose():
    class Faint(Regression):
        def loss(self, output, batch):
            return output.float().mean() * 1e-9

    _, (report,) = run_engine(Faint(), precision="fp16", batch_size=20)
    assert report["grad_norm"] == pytest.approx(9.5e-9, rel=0.01)


def test_the_loss_scale_backs_off_without_stopping_the_job_and_is_resumed():
    class Steep(Regression):
        def loss(self, output, batch):
            return output.float().mean() * 500

    settings = {"precision": "fp16", "batch_size": 20, "lr": 1e-6, "max_skipped_steps": 2, "print_freq": 1}
    oarlock.train(Steep(), nproc=2, steps=4, output_dir="run", **settings)
    oarlock.train(Steep(), steps=20, output_dir="run", resume=True)
    scales = [line["loss_scale"] for line in lines("run")]
    assert scales[:6] == [2.0 ** (15 - step) for step in range(6)]
    assert lines("run")[-1]["grad_norm"] == pytest.approx(4750, rel=0.01)


class Poisoned(Masked):
    def __init__(self, steps=(), **options):
        super().__init__(samples=20, batch_norm=True, **options)
        self.steps, self.calls = steps, 0

    def inputs(self, batch):
        self.calls += 1
        return batch[0] * (math.nan if oarlock.comm.rank() == 1 and self.calls in self.steps else 1)


def test_one_ranks_nan_is_skipped_by_all_and_leaves_weights_buffers_and_schedule_alone(capfd):
    def work():
        states, reports = [], []
        with oarlock.Engine(Poisoned([3]), batch_size=4, schedule="linear", optimizer="adam") as engine:
            for batch in engine.batches():
                reports.append(engine.step(batch).as_dict())
                states.append({key: value.clone() for key, value in engine.model.state_dict().items()})
        return states, reports

    (states, reports), (other_states, _) = on_ranks(2, work)
    assert ["skipped" in report for report in reports] == [False, False, True, False, False]
    assert difference(states[1], states[2]) == 0 < difference(states[2], states[3]) < 1.1
    assert difference(states[4], other_states[4]) == 0
    assert reports[3]["lr"] == reports[2]["lr"]
    assert (
        capfd.readouterr().err.count("step 3 was skipped on all ranks: the loss was not finite on rank 1")
        == 1
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_of_non_finite_steps_stops_the_job(precision):
    with pytest.raises(oarlock.TrainingFailed, match=r"3 steps in a row were not finite, up to step 4"):
        oarlock.train(Poisoned(range(2, 99)), nproc=2, batch_size=4, max_skipped_steps=3, precision=precision)


def test_a_short_run_that_learnt_nothing_fails():
    with pytest.raises(oarlock.TrainingFailed, match="no step was finite"):
        oarlock.train(Poisoned(range(99)), nproc=2, batch_size=10)


@pytest.mark.unit
def test_a_batch_with_no_labels_changes_nothing():
    class Unlabelled(Masked):
        def loss(self, output, batch):
            return oarlock.Mean(output.sum() * 0, 0)

    weights, (report,) = run_engine(Unlabelled(), steps=1, weight_decay=0.5)
    assert "nothing in the batch" in report["skipped"]
    assert difference(weights, plain_loop(Masked(), 1, 0, sgd(), dtype=torch.float32)[0]) == 0


def rates(task=None, **settings):
    return [report["lr"] for report in run_engine(task or Regression(40), lr=0.01, **settings)[1]]


def torch_rates(make, steps=10):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.01)
    scheduler, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def test_a_schedule_moves_once_per_update_on_any_ranks_with_any_accumulation():
    expected = pytest.approx([0.01 * (1 - step / 10) for step in range(10)])

    def work():
        return [rates(schedule="linear", batch_size=4, micro_batch_size=micro) for micro in (None, 1)]

    assert on_ranks(1, work)[0] == on_ranks(2, work)[1] == [expected, expected]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.01] * 10),
        ({"warmup_steps": 4}, [0.0025, 0.005, 0.0075] + [0.01] * 7),
        ({"warmup_epochs": 0.4}, [0.005] + [0.01] * 9),
        ({"schedule": "cosine"}, torch_rates(lambda o: lr_scheduler.CosineAnnealingLR(o, 10))),
        (
            {"schedule": "cosine", "warmup_steps": 2},
            [0.005, 0.01, *torch_rates(lambda o: lr_scheduler.CosineAnnealingLR(o, 8), 8)],
        ),
        (
            {"schedule": "step", "decay_steps": 3, "decay_factor": 0.5},
            torch_rates(lambda o: lr_scheduler.StepLR(o, 3, 0.5)),
        ),
        ({"schedule": "step", "decay_epochs": 1}, [0.01] * 5 + [0.001] * 5),
        ({"schedule": "one-cycle"}, torch_rates(lambda o: lr_scheduler.OneCycleLR(o, 0.01, 10))),
        ({"schedule": "noam", "warmup_steps": 4}, [0.02 * min(n**-0.5, n * 4**-1.5) for n in range(1, 11)]),
    ],
)
def test_each_schedule_follows_its_formula(settings, expected):
    assert rates(batch_size=8, epochs=2, **settings) == pytest.approx(expected)


@pytest.mark.unit
@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_one_cycle_copes_with_very_short_runs(steps):
    assert 0.001 < max(rates(schedule="one-cycle", steps=steps)) <= 0.01


def test_batch_size_per_rank_and_rate_scaling_follow_the_ranks():
    def work():
        return [
            run_engine(Regression(), batch_size_per_rank=3, lr=0.01, lr_scaling=rule, steps=1)[1][0]
            for rule in ("linear", "sqrt")
        ]

    linear, root = on_ranks(2, work)[0]
    assert (linear["samples"], linear["lr"], root["lr"]) == (6, 0.02, pytest.approx(0.01 * math.sqrt(2)))


class Own(Masked):
    def optimizer(self, model):
        matrices = [each for each in model.parameters() if each.ndim > 1]
        vectors = [each for each in model.parameters() if each.ndim == 1]
        return torch.optim.RMSprop([{"params": matrices}, {"params": vectors, "lr": 0.001}], lr=0.002)

    def schedule(self, optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_steps)


def test_the_tasks_own_optimizer_and_schedule_are_used():
    settings = {"batch_size": 10, "epochs": 2, "shuffle": False, "precision": "fp64"}
    weights, _ = on_ranks(2, lambda: run_engine(Own(), **settings))[0]
    expected, _ = plain_loop(Own(), 10, 2, Own().optimizer, schedule=lambda each: Own().schedule(each, 6))
    assert difference(weights, expected) < 1e-9


@pytest.mark.unit
def test_flags_reach_the_tasks_own_optimizer_or_are_refused():
    with oarlock.Engine(Own(), lr=0.2, momentum=0.5) as engine:
        assert [(group["lr"], group["momentum"]) for group in engine.optimizer.param_groups] == [
            (0.2, 0.5),
            (0.1, 0.5),
        ]
    for settings in ({"optimizer": "adam"}, {"nesterov": True}, {"schedule": "cosine"}, {"warmup_steps": 1}):
        with pytest.raises(oarlock.BadInput, match="leave out --"):
            oarlock.Engine(Own(), **settings)


@pytest.mark.unit
def test_an_optimizer_made_for_another_copy_of_the_model_is_refused():
    class Stale(Masked):
        def optimizer(self, model):
            return torch.optim.SGD(self.model().parameters())

    with pytest.raises(oarlock.BadInput, match="would never be trained"):
        oarlock.Engine(Stale())


@pytest.mark.unit
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_built_in_optimizers_are_fused(name):
    with oarlock.Engine(Masked(), optimizer=name) as engine:
        assert engine.optimizer.param_groups[0]["fused"]


@pytest.mark.unit
def test_thawing_a_parameter_after_the_layout_is_refused():
    class Frozen(Masked):
        def model(self):
            model = super().model()
            model[0].requires_grad_(False)
            return model

    with oarlock.Engine(Frozen()) as engine:
        engine.model.requires_grad_(True)
        with pytest.raises(oarlock.BadInput, match=r"0\.weight, 0\.bias became trainable"):
            engine.step(next(engine.batches()))


class Introspective(Masked):
    def forward(self, model, batch):
        stack = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        self.callers = [code.co_name for code in stack if "oarlock" in Path(code.co_filename).parts]
        return super().forward(model, batch)


@pytest.mark.unit
def test_the_task_is_four_calls_below_the_step():
    with oarlock.Engine(task := Introspective()) as engine:
        engine.step(next(engine.batches()))
    assert task.callers.index("train_step") == 4


class Partial(Masked):
    def metrics(self, output, batch):
        return {f"rank {oarlock.comm.rank()}": 2.5 + oarlock.comm.rank(), "both": oarlock.comm.rank()}


def test_a_metric_that_only_one_rank_reports_reaches_all():
    for _, (report,) in on_ranks(2, lambda: run_engine(Partial(4), batch_size=4)):
        assert (report["rank 0"], report["rank 1"], report["both"]) == (2.5, 3.5, 0.5)
