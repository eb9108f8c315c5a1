"""Callbacks from the task and from the command line: their state, their figures, and what they change."""

import json
import math
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines, run_engine
from safetensors.torch import load_file
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock import cli

PLAIN = {"batch_size": 8, "shuffle": False, "precision": "fp64", "lr": 0.1}


class Halver:
    """Halves the rate at every second step, by its own count."""

    def __init__(self):
        self.calls = torch.zeros(())

    def __call__(self, engine, report):
        if report.split == "train":
            self.calls += 1
            report.metrics["calls"] = self.calls
            engine.optimizer.param_groups[0]["lr"] /= 2 - int(self.calls) % 2

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Split(Masked):
    def splits(self, model):
        return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})


class Halving(Split):
    def callbacks(self):
        return [Halver()]


def halved_cosine():
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda t: 0.5 ** (t // 2) * (1 + math.cos(math.pi * t / 6)) / 2,
        )

    return plain_loop(Masked(), 8, 2, sgd(), schedule=schedule)[0]


def stop_at_3(engine, report):
    if report.step == 3:
        engine.stop()


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param(("", ""), marks=pytest.mark.unit),
        pytest.param(("pp=2", "dp=2,zero=3"), marks=pytest.mark.slow),
        pytest.param(("dp=2,zero=1", "tp=2"), marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_a_tasks_callback_keeps_its_state_and_its_rate_through_a_schedule_and_a_resume(layouts, capfd):
    settings = PLAIN | {"epochs": 2, "schedule": "cosine", "print_freq": 1, "output_dir": "run"}
    oarlock.train(Halving(), callbacks=stop_at_3, layout=layouts[0], **settings)
    oarlock.train(Halving(), output_dir="run", resume=True, layout=layouts[1])
    assert difference(final_weights("run"), halved_cosine()) < 1e-12
    assert [line["calls"] for line in lines("run", "train")] == [1, 2, 3, 4, 5, 6]
    assert "the run had the callback stop_at_3, and continues without" in capfd.readouterr().err


@pytest.mark.unit
def test_an_engine_calls_the_tasks_callbacks():
    assert difference(run_engine(Halving(), epochs=2, schedule="cosine", **PLAIN)[0], halved_cosine()) < 1e-12


@pytest.mark.slow
def test_silos_keep_their_own_callback_state_and_rate_from_round_to_round():
    def flags(silos):
        return PLAIN | {"silos": silos, "rounds": 2, "nproc": 1, "schedule": "cosine"}

    result = oarlock.fed.simulate(Halving, **flags(1))
    assert difference(final_weights(result.output_dir), halved_cosine()) < 1e-12
    # One process is both silos in turn, and each makes two steps a round.
    result = oarlock.fed.simulate(Halving(32), **flags(2))
    assert [line["calls"] for line in lines(result.output_dir, "train")] == [1.5, 3.5]


@pytest.mark.slow
@pytest.mark.long
def test_a_silo_refuses_a_callback_that_stops():
    class Stopping(Masked):
        def callbacks(self):
            return [stop_at_3]

    with pytest.raises(oarlock.OarlockError, match="--rounds decides"):
        oarlock.fed.simulate(Stopping, silos=1, rounds=2, nproc=1, **PLAIN)


@pytest.mark.slow
@pytest.mark.long
def test_each_rank_gets_its_own_state_back():
    class OfRank(Halver):
        def __call__(self, engine, report):
            self.calls += (1 + engine.rank) * (report.split == "train")
            assert self.calls == (1 + engine.rank) * report.step

    for epochs in (1, 2):
        oarlock.train(Masked(), callbacks=OfRank(), nproc=2, output_dir="run", resume=True, epochs=epochs)


@pytest.mark.unit
def test_a_momentum_and_a_thawed_layer_stay_so_under_a_scheduler_and_a_resume():
    class Cycling(Masked):
        def optimizer(self, model):
            model[0].requires_grad_(False)
            return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def schedule(self, optimizer, total_steps):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps)

    def change(engine, report):
        if report.step == 1:
            engine.optimizer.param_groups[0]["momentum"] = 0.5
            engine.model[0].requires_grad_(True)
        assert engine.optimizer.param_groups[0]["momentum"] == 0.5 and engine.model[0].weight.requires_grad

    oarlock.train(Cycling(), callbacks=[change, stop_at_3], output_dir="run", epochs=2, batch_size=8)
    assert oarlock.train(Cycling(), callbacks=[change], output_dir="run", resume=True).steps == 6


@pytest.mark.unit
def test_a_group_that_a_callback_adds_follows_the_schedule():
    class Head(Masked):
        def optimizer(self, model):
            return torch.optim.SGD(model[1:].parameters(), 0.1)

    def add(engine, report):
        if (report.split, report.step) == ("train", 2):
            engine.optimizer.add_param_group({"params": engine.model[0].parameters(), "lr": 0.5})

    def both(model):
        return torch.optim.SGD(
            [{"params": model[1:].parameters()}, {"params": model[0].parameters(), "lr": 0.5}], 0.1
        )

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, [lambda t: 1 - t / 6, lambda t: (t >= 2) * (1 - t / 6)]
        )

    settings = PLAIN | {"epochs": 2, "schedule": "linear", "output_dir": "run", "resume": True}
    oarlock.train(Head(), callbacks=[add, stop_at_3], **settings)
    oarlock.train(Head(), callbacks=[add], **settings)
    assert difference(final_weights("run"), plain_loop(Masked(), 8, 2, both, schedule=schedule)[0]) < 1e-12


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("layout", ["dp=2,zero=1", "dp=3,zero=3", "tp=2"])
def test_a_callback_can_score_and_export_the_average_without_changing_the_run(layout):
    def look(engine, report):
        engine.evaluate()
        engine.export("seen.safetensors")

    settings = PLAIN | {"epochs": 2, "ema": 0.5, "schedule": "plateau", "plateau_patience": 0}
    seen = final_weights(oarlock.train(Split(), callbacks=look, layout=layout, **settings).output_dir)
    assert difference(seen, final_weights(oarlock.train(Masked(), **settings).output_dir)) < 1e-12
    assert difference(seen, load_file("seen.safetensors")) == 0


@pytest.mark.unit
def test_a_task_may_use_the_name_callbacks_for_something_else():
    task = Masked()
    task.callbacks = ["for", "my", "own", "use"]
    assert oarlock.train(task).steps == 1


@pytest.mark.unit
def test_named_callbacks_must_be_named_again_or_dropped_on_a_resume(capsys):
    Path("run.yaml").write_text(f"task: toys:Masked\ncallbacks:\n- {__file__}:Halver\nprint_freq: 1\n")
    assert cli.run(["train", "run.yaml", "--output-dir=run"]) == 0
    again = ["train", "toys:Masked", "--output-dir=run", "--resume"]
    assert cli.run([*again, "--epochs=2", f"--callbacks={__file__}:Halver"]) == 0
    assert cli.run([*again, "--epochs=3", "--callbacks=none"]) == 0
    assert "the run had the callback Halver" in capsys.readouterr().err
    assert cli.run([*again, "--epochs=4"]) == 0
    assert [line.get("calls") for line in lines("run", "train")] == [1, 2, None, None]


@pytest.mark.unit
def test_a_file_that_only_the_runs_folder_names_is_not_imported(capsys):
    oarlock.train(Masked(), output_dir="run")
    Path("run/stranger.py").write_text("open('imported', 'w').close()\ndef call(engine, report): ...")
    manifest = json.loads((path := Path("run/checkpoints/step-1/checkpoint.json")).read_text())
    manifest["training"]["settings"]["callbacks"] = "run/stranger.py:call"
    path.write_text(json.dumps(manifest | {"crc32": None}))
    assert cli.run(["train", "toys:Masked", "--output-dir=run", "--resume", "--epochs=2"]) == 2
    assert "--callbacks" in capsys.readouterr().err
    assert cli.run(["eval", "toys:Masked", "run"]) == 0
    assert not Path("imported").exists()


@pytest.mark.unit
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.py:call", "absent.py, which does not exist"),
        (__file__, "takes file.py:name"),
        (f"{__file__}:Halfer", "has no callback Halfer"),
        (f"{__file__}:PLAIN", "callback(engine, report)"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_first_step(spec, message, capsys):
    assert cli.run(["train", "toys:Masked", f"--callbacks={spec}"]) == 2
    said = capsys.readouterr()
    assert message in said.err and "step 1" not in said.out
