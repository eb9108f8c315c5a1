"""oarlock.train: its folder, its reports and its callbacks."""

import json
import os
import pty
import re
import sys
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, in_background, lines, wait_until
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import Subset, TensorDataset
from toys import Masked, Noisy, Regression

import oarlock


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


@pytest.mark.unit
def test_workers_are_refused_for_data_that_is_on_a_gpu():
    class AsIfOnGpu(torch.Tensor):
        is_cuda = True

    class Task(Regression):
        def dataset(self, split):
            return Subset(TensorDataset(torch.ones(4, 1), torch.ones(4, 1).as_subclass(AsIfOnGpu)), [0, 1])

    with pytest.raises(oarlock.BadInput, match="leave out --workers"):
        oarlock.train(Task(), workers=1)


def test_the_output_folder_holds_what_the_design_says(capfd):
    result = oarlock.train(
        Masked(), nproc=2, batch_size=5, epochs=2, print_freq=2, eval_steps=3, output_dir="run"
    )
    assert {"config.json", "metrics.jsonl", "logs", "checkpoints", "best.safetensors"} < set(
        os.listdir("run")
    )
    config = json.loads(Path("run/config.json").read_text())
    assert (config["format"], config["micro_batch_size"], config["transport"]) == (1, 3, "shared memory")
    training, validation = lines("run", "train"), lines("run", "val")
    assert [line["step"] for line in training] == [2, 4, 6, 8, 10]
    assert sum(line["samples"] for line in training) == 46
    assert {"loss", "accuracy", "lr", "grad_norm", "samples_per_second"} < training[0].keys()
    assert [(line["step"], line["samples"]) for line in validation] == [
        (3, 7),
        (5, 7),
        (6, 7),
        (9, 7),
        (10, 7),
    ]
    assert (result.steps, result.validation.as_dict()) == (10, validation[-1])
    events = EventAccumulator("run/logs").Reload()
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx(
        [v["loss"] for v in validation]
    )
    Masked().model().load_state_dict(load_file(result.model_path), strict=True)
    printed = capfd.readouterr().out
    assert printed.count("run/model.safetensors") == 1
    assert "micro-batch size 3" in printed and "\x1b" not in printed


@pytest.mark.unit
def test_the_last_checkpoints_and_the_best_are_kept():
    settings = {"batch_size": 12, "epochs": 6, "lr": 1.5, "keep_checkpoints": 2, "output_dir": "run"}
    oarlock.train(Masked(), best_metric="loss:min", **settings)
    best = min(lines("run", "val"), key=lambda line: line["loss"])
    assert best["step"] < 10
    assert saved_steps("run") == [best["step"], 10, 12]
    assert oarlock.evaluate(Masked(), "run/best.safetensors").loss == pytest.approx(best["loss"])
    oarlock.train(Masked(), resume=True, **settings | {"epochs": 7})
    assert oarlock.evaluate(Masked(), "run/best.safetensors").loss == pytest.approx(best["loss"])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"save_freq": 2}, [4, 8, 10]), ({"save_freq": 0, "save_steps": 3}, [3, 6, 9, 10])],
)
def test_checkpoints_come_when_asked_for(settings, expected):
    oarlock.train(Regression(), batch_size=10, epochs=5, keep_checkpoints=0, output_dir="run", **settings)
    assert saved_steps("run") == expected


@pytest.mark.unit
def test_one_process_runs_callbacks_in_the_calling_process():
    seen = []
    oarlock.train(
        Masked(), batch_size=12, callbacks=[lambda _, report: seen.append((report.split, report.step))]
    )
    assert seen == [("train", 1), ("train", 2), ("val", 2)]


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_callback_on_one_rank_stops_all_and_the_run_can_go_on(split):
    def stop(engine, report):
        if engine.rank == 1 and report.split == split and report.step == 3:
            engine.stop()

    settings = {"batch_size": 8, "micro_batch_size": 2, "epochs": 3, "precision": "fp64"}
    result = oarlock.train(Noisy(), nproc=2, callbacks=[stop], output_dir="run", **settings)
    assert (result.stopped, result.steps, result.validation.step, saved_steps("run")) == (True, 3, 3, [3])
    oarlock.train(Noisy(), resume=True, output_dir="run")
    assert (
        difference(final_weights("run"), final_weights(oarlock.train(Noisy(), **settings).output_dir)) < 1e-9
    )


@pytest.mark.unit
def test_a_run_never_replaces_another_unasked():
    first, second = (oarlock.train(Regression(), epochs=epochs).output_dir for epochs in (1, 2))
    assert (first, second) == (Path("runs/regression"), Path("runs/regression-2"))
    assert oarlock.train(Regression(), resume=True, epochs=3).output_dir == second
    before = (first / "model.safetensors").read_bytes()
    for task, settings, complaint in [
        (Regression(), {}, "already holds a run"),
        (Masked(), {"resume": True}, "a run of Regression"),
        (Regression(), {"resume": second}, "already holds a run"),
        (Regression(), {"overwrite": True, "schedule": "noam"}, "needs a warm-up"),
    ]:
        with pytest.raises(oarlock.BadInput, match=complaint):
            oarlock.train(task, output_dir=first, **settings)
    assert (first / "model.safetensors").read_bytes() == before
    (second / "notes.txt").write_text("mine")
    oarlock.train(Regression(), output_dir=second, overwrite=True)
    assert (saved_steps(second), len(lines(second)), (second / "notes.txt").read_text()) == ([1], 1, "mine")


@pytest.mark.unit
def test_a_folder_of_another_programs_files_is_never_touched():
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("{}")
    with pytest.raises(oarlock.BadInput, match="not an Oarlock run"):
        oarlock.train(Regression(), output_dir="theirs", overwrite=True)
    assert Path("theirs/config.json").read_text() == "{}"


def test_a_folder_in_use_is_refused(monkeypatch):
    monkeypatch.setattr("oarlock.training.run_folder._LOCK_TIMEOUT", 0)
    running = in_background(lambda: oarlock.train(Noisy(pause=0.01), epochs=999, output_dir="run"))
    try:
        wait_until(Path("run/config.json").exists)
        with pytest.raises(oarlock.BadInput, match="another run is using"):
            oarlock.train(Noisy(), resume=True, output_dir="run")
    finally:
        running.kill()


@pytest.mark.unit
def test_a_run_that_never_started_leaves_no_folder():
    with pytest.raises(oarlock.BadInput, match="needs validation data"):
        oarlock.train(Regression(), eval_steps=2, output_dir="run")
    assert not Path("run").exists()


def test_a_terminal_gets_a_live_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen, terminal = pty.openpty()

    def train():
        sys.stdout = os.fdopen(terminal, "w")
        oarlock.train(Noisy(pause=0.01), nproc=2, batch_size=4, epochs=3)

    process, shown = in_background(train), ""
    os.close(terminal)
    while "Metrics:" not in shown:
        shown += os.read(screen, 1 << 16).decode(errors="replace")
    process.join()
    os.close(screen)
    assert re.search(r"/18.*loss \d.*samples/s  data \d+%  .* left", shown)
    assert "\r\x1b[2K" in shown


@pytest.mark.unit
def test_a_run_that_ends_with_weights_that_are_not_finite_fails():
    with pytest.raises(oarlock.TrainingFailed, match="not finite; lower --lr"):
        oarlock.train(Masked(), lr=1e39, steps=8, output_dir="run")
    assert not Path("run/model.safetensors").exists()


@pytest.mark.unit
def test_an_output_folder_may_be_a_number_and_not_a_url():
    with pytest.raises(oarlock.BadInput, match="should be a folder on a mounted file system"):
        oarlock.train(Masked(), output_dir="s3://bucket/run")
    assert oarlock.train(Masked(), output_dir=2024).output_dir == Path("2024")
