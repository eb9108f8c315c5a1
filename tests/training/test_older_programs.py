"""Programs from before the later methods of `Task`, and before what a callback changes stayed changed."""

import pytest
import torch
from harness import difference, final_weights, weights_of
from torch import nn
from toys import Masked, plain_loop, sgd

import oarlock

pytestmark = pytest.mark.unit
PLAIN = {"batch_size": 8, "shuffle": False, "precision": "fp64", "lr": 0.1, "epochs": 2}


def fail(*_):
    raise AssertionError


class WithValues(Masked):
    begin_epoch, lr_factors, callbacks = 3, (1, 2), property(fail)


class WithOtherArguments(Masked):
    def begin_epoch(self, epoch):
        fail()

    def callbacks(self):
        return {"for": "another trainer"}


class WithHelper(Masked):
    def lr_factors(self, step):
        return 1 + 0 * step

    def schedule(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, self.lr_factors)


@pytest.mark.parametrize(("kind", "warnings"), [(WithValues, 0), (WithOtherArguments, 2), (WithHelper, 1)])
def test_a_task_may_use_the_later_names_for_something_else(kind, warnings, capsys):
    weights = final_weights(oarlock.train(kind(), **PLAIN).output_dir)
    assert difference(weights, plain_loop(Masked(), 8, 2, sgd())[0]) < 1e-12
    assert capsys.readouterr().err.count("warning: Oarlock does not call") == warnings


def test_a_tasks_callbacks_that_are_also_given_are_called_once():
    calls = []

    def noting(name):
        return lambda engine, report: calls.append((name, report.split))

    class Noting(Masked):
        def callbacks(self):
            return [noting("a")]

    oarlock.train(task := Noting(), callbacks=[*task.callbacks(), noting("b")])
    oarlock.train(task, callbacks=[noting("b")])
    assert [name for name, split in calls if split == "train"] == ["a", "b", "a", "b"]


def test_a_state_that_cannot_be_saved_ends_no_run(capsys):
    class Late:
        seen = None

        def __call__(self, engine, report):
            self.seen = {report.step}

        def state_dict(self):
            return {"seen": self.seen}

        load_state_dict = fail

    for epochs in (1, 2):
        assert oarlock.train(Masked(), callbacks=Late(), output_dir="run", resume=True, epochs=epochs).steps
    assert "checkpoints lack the state of the callback Late" in capsys.readouterr().err


@pytest.mark.parametrize("chains", [False, True])
def test_a_rate_that_an_own_loop_changes_meets_the_scheduler_as_in_a_plain_loop(chains):
    class Scheduled(Masked):
        def schedule(self, optimizer, total_steps):
            rates = torch.optim.lr_scheduler
            return (
                rates.ExponentialLR(optimizer, 0.9) if chains else rates.LambdaLR(optimizer, lambda t: 0.9**t)
            )

    for last in (3, 6):
        with oarlock.Engine(Scheduled(), output_dir="run", resume=True, **PLAIN) as engine:
            for batch in engine.batches():
                engine.optimizer.param_groups[0]["lr"] /= 2
                if engine.step(batch).step == last:
                    break
            engine.save()
            weights = weights_of(engine)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.9**t / 2 ** (1 + t * chains))

    assert difference(weights, plain_loop(Masked(), 8, 2, sgd(), schedule=schedule)[0]) < 1e-12


def test_a_callback_that_scales_the_rate_at_every_step_is_warned_of(capsys):
    def scale(engine, report):
        engine.optimizer.param_groups[0]["lr"] *= 0.5 if report.split == "train" else 1

    oarlock.train(Masked(), callbacks=scale, schedule="cosine", **PLAIN)
    assert "the changes compound" in capsys.readouterr().err


def test_an_engine_takes_a_task_that_is_also_a_module():
    class Both(Masked, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            Masked.__init__(self)

    with oarlock.Engine(Both()) as engine:
        assert [engine.step(batch).step for batch in engine.batches()] == [1]
