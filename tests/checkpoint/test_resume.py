import errno
import json
import os
import pickle
import random
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from harness import (
    command_in_background,
    difference,
    final_weights,
    in_background,
    lines,
    on_ranks,
    wait_until,
)
from safetensors.torch import save_file
from torch import nn
from toys import Masked, Noisy, Regression

import oarlock
from oarlock import cli
from oarlock.checkpoint import save, tensor_files

RECIPE = {
    "batch_size": 6,
    "micro_batch_size": 2,
    "epochs": 3,
    "precision": "fp64",
    "optimizer": "adam",
    "lr": 0.01,
    "schedule": "cosine",
    "warmup_steps": 2,
    "print_freq": 4,
}


def stop_at(step):
    return [lambda engine, report: report.step == step and engine.stop()]


def unbroken(**changes):
    return oarlock.train(Noisy(), **RECIPE | changes).output_dir


def assert_same_run(ours, theirs):
    assert difference(final_weights(ours), final_weights(theirs)) < 1e-9
    for line, expected in zip(lines(ours), lines(theirs), strict=True):
        timeless = {
            key: value
            for key, value in expected.items()
            if key not in ("samples_per_second", "data_wait", "peak_memory")
        }
        assert {key: line[key] for key in timeless} == pytest.approx(timeless)


@pytest.mark.parametrize("nproc", [1, 3])
def test_resume_in_the_middle_of_an_epoch_on_other_ranks_ends_at_the_unbroken_weights(nproc):
    oarlock.train(Noisy(), nproc=2, output_dir="run", callbacks=stop_at(6), **RECIPE)
    assert oarlock.train(Noisy(), nproc=nproc, output_dir="run", resume=True).steps == 12
    assert difference(final_weights("run"), final_weights(unbroken())) < 1e-9


def test_resume_on_three_ranks_sees_each_sample_once():
    def seen(steps):
        with oarlock.Engine(
            Regression(24), batch_size=6, steps=steps, output_dir="run", resume=True
        ) as engine:
            indices = []
            for batch in engine.batches():
                indices += [int(x) for micro in batch.rounds if micro.samples for x in micro.data[0]]
                engine.step(batch)
            engine.save()
        return indices

    before, after = on_ranks(2, lambda: seen(2)), on_ranks(3, lambda: seen(4))
    assert sorted(index for rank in before + after for index in rank) == list(range(24))


def test_a_resume_keeps_what_the_first_layout_decided():
    settings = {"batch_size_per_rank": 4, "lr_scaling": "linear", "epochs": 2, "precision": "fp64"}
    expected = oarlock.train(Noisy(), nproc=2, **settings).output_dir
    oarlock.train(Noisy(), nproc=2, output_dir="run", callbacks=stop_at(2), **settings)
    oarlock.train(Noisy(), nproc=3, output_dir="run", resume=True, **settings)
    assert difference(final_weights("run"), final_weights(expected)) < 1e-9


@pytest.mark.unit
def test_a_resume_remembers_the_tasks_arguments_and_takes_new_lengths_and_rates():
    oarlock.train(Regression, set={"samples": 8}, batch_size=4, output_dir="run", print_freq=1)
    oarlock.train(Regression, output_dir="run", resume=True, epochs=2, lr=0.5)
    assert [(line["step"], line["lr"]) for line in lines("run")] == [(1, 0.01), (2, 0.01), (3, 0.5), (4, 0.5)]


@pytest.mark.unit
def test_resuming_a_finished_run_changes_nothing():
    run = unbroken()
    shutil.copytree(run, "copy")
    result = oarlock.train(Noisy(), output_dir=run, resume=True)
    assert result.validation.as_dict() == lines(run)[-1]
    assert_same_run(run, "copy")


@pytest.mark.unit
def test_own_schedules_rates_set_by_hand_and_extra_state_survive():
    class Layer(nn.Linear):
        calls = (0, "none")

        def forward(self, x):
            self.calls = (self.calls[0] + 1, "some")
            return super().forward(x) / self.calls[0]

        def get_extra_state(self):
            return {"calls": self.calls, 1: torch.ones(2)}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    class Task(Regression):
        def model(self):
            return Layer(1, 1)

        def optimizer(self, model):
            return torch.optim.Adafactor(model.parameters())

        def schedule(self, optimizer, total_steps):
            return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])

    def by_hand(engine, report):
        if report.step == 2:
            engine.optimizer.param_groups[0]["weight_decay"] = 5.0

    expected = oarlock.train(Task(), batch_size=4, callbacks=[by_hand]).output_dir
    oarlock.train(Task(), batch_size=4, callbacks=[by_hand, *stop_at(3)], output_dir="run")
    oarlock.train(Task(), output_dir="run", resume=True)
    assert difference(final_weights("run"), final_weights(expected)) == 0


def test_a_kill_during_a_save_resumes_from_the_save_before(capfd):
    def die_in_second_save():
        write = save.write_durably

        def dying(path, chunks):
            if "step-8" in str(path) and "optimizer" in str(path) and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            return write(path, chunks)

        save.write_durably = dying
        with pytest.raises(oarlock.TrainingFailed, match="rank 1 was killed by SIGKILL"):
            oarlock.train(Noisy(), nproc=2, output_dir="run", **RECIPE)

    process = in_background(die_in_second_save)
    process.join()
    assert process.exitcode == 0
    oarlock.train(Noisy(), output_dir="run", resume=True)
    printed = capfd.readouterr()
    assert "step-8.partial: its save was not finished" in printed.err
    assert "Resuming from run/checkpoints/step-4" in printed.out
    assert_same_run("run", unbroken())


def test_a_resume_from_trainers_checkpoints_points_to_init_from(capfd):
    for step in (500, 1000):
        Path(f"hf/checkpoint-{step}").mkdir(parents=True)
        Path(f"hf/checkpoint-{step}/trainer_state.json").write_text("{}")
    Path("hf/checkpoint-1000/config.json").write_text("{}")
    for named, meant in (
        ("hf", "hf/checkpoint-1000"),
        ("hf/checkpoint-500", "hf/checkpoint-500/model.safetensors"),
    ):
        with pytest.raises(oarlock.BadInput, match=f"Trainer.*--init-from {meant}$"):
            oarlock.train(Noisy(), resume=named)
    oarlock.train(Noisy(), resume=True, output_dir="hf", steps=1)
    assert "--init-from hf/checkpoint-1000" in capfd.readouterr().err


class Counted:
    loads = 0

    def __reduce__(self):
        return (Counted.load, ())

    @staticmethod
    def load():
        Counted.loads += 1


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("file", "damage", "reason"),
    [
        ("model/rank-0.safetensors", lambda content: content[:-9], "bytes of"),
        ("optimizer/rank-0.safetensors", flip_last_byte, "checksum"),
        ("optimizer/rank-0.safetensors", None, "cannot be read"),
        ("checkpoint.json", None, "was not finished"),
        (
            "checkpoint.json",
            lambda content: content.replace(b'"steps": ', b'"steps": 1'),
            "does not match its checksum",
        ),
        ("checkpoint.json", lambda content: b"[]", "not an Oarlock manifest"),
        ("checkpoint.json", lambda content: pickle.dumps(Counted()), "not readable JSON"),
    ],
)
def test_a_torn_checkpoint_is_refused_by_path_and_passed_over_otherwise(file, damage, reason, capfd):
    run = unbroken()
    shutil.copytree(run, "copy")
    path = run / "checkpoints/step-12" / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(oarlock.BadInput, match=f"step-12 is incomplete or damaged: .*{reason}"):
        oarlock.train(Noisy(), resume=run / "checkpoints/step-12")
    oarlock.train(Noisy(), output_dir=run, resume=True)
    assert reason in capfd.readouterr().err
    assert_same_run(run, "copy")
    assert (run / "checkpoints/old-step-12").is_dir()
    assert Counted.loads == 0


@pytest.mark.unit
def test_a_checkpoint_is_json_and_safetensors_only_and_a_newer_format_is_refused():
    checkpoint = unbroken() / "checkpoints/step-12"
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(oarlock.BadInput, match="upgrade Oarlock"):
        oarlock.train(Noisy(), resume=True)


@pytest.mark.unit
def test_a_checkpoint_can_start_a_branch_in_another_folder():
    run = unbroken()
    oarlock.train(Noisy(), resume=run / "checkpoints/step-8", output_dir="branch")
    assert difference(final_weights("branch"), final_weights(run)) == 0
    assert (run / "checkpoints/step-12").is_dir()


def test_a_full_disk_leaves_the_earlier_checkpoint_intact(monkeypatch):
    oarlock.train(Masked(), output_dir="run")

    def full(path, chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(save, "write_durably", full)
        with pytest.raises(oarlock.TrainingFailed, match="No space left on device"):
            oarlock.train(Masked(), nproc=2, output_dir="run", resume=True, epochs=2)
    assert os.listdir("run/checkpoints") == ["step-1"]
    assert oarlock.train(Masked(), output_dir="run", resume=True, epochs=2).steps == 2


def command(nproc, *more):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (RECIPE | {"epochs": 12}).items()]
    task = ["toys:Noisy", "--set", "pause=0.002"]
    return command_in_background(
        "train", *task, "--nproc", nproc, "--output-dir", "run", "--resume", *flags, *more
    )


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
@pytest.mark.slow
def test_kill_9_at_random_moments_ends_at_the_unbroken_run_and_leaves_nothing_behind(seed):
    choices, shared_before, config = random.Random(seed), set(os.listdir("/dev/shm")), Path("run/config.json")
    for _ in range(6):
        written = config.exists() and config.stat().st_mtime_ns
        launcher = command(choices.choice([1, 2, 3]), "--save-steps=1", "--workers=1")
        wait_until(lambda: config.exists() and config.stat().st_mtime_ns != written)  # noqa: B023
        time.sleep(choices.uniform(0, 0.3))
        family = psutil.Process(launcher.pid).children(recursive=True)
        ranks = psutil.Process(launcher.pid).children()
        os.kill(choices.choice([launcher, *ranks[1:]]).pid, signal.SIGKILL)
        launcher.join()
        wait_until(lambda: all(map(gone, family)))  # noqa: B023
    (last := command(2)).join()
    assert last.exitcode == 0
    assert_same_run("run", unbroken(epochs=12))
    # libc names a semaphore for the microseconds in which it makes one, and a kill can hit those.
    assert {name for name in os.listdir("/dev/shm") if not name.startswith("sem.")} <= shared_before


@pytest.mark.parametrize(("nproc", "number"), [(1, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGHUP)])
def test_a_signal_saves_and_exits_75(nproc, number):
    launcher = command(nproc, "--save-freq=0")
    wait_until(lambda: Path("run/metrics.jsonl").exists() and lines("run"))
    os.kill(launcher.pid, number)
    launcher.join()
    assert launcher.exitcode == 75
    assert len(os.listdir("run/checkpoints")) == 1
    oarlock.train(Noisy(), output_dir="run", resume=True)
    assert_same_run("run", unbroken(epochs=12))


def test_sigterm_to_every_process_saves_even_with_loader_workers():
    launcher = command(2, "--save-freq=0", "--workers=1")
    wait_until(lambda: Path("run/metrics.jsonl").exists() and lines("run"))
    for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
        os.kill(process.pid, signal.SIGTERM)
    # As from Slurm and again from torchrun.
    time.sleep(0.01)
    os.kill(launcher.pid, signal.SIGTERM)
    launcher.join()
    assert (launcher.exitcode, len(os.listdir("run/checkpoints"))) == (75, 1)


def crash_at(step):
    return lambda engine, report: 1 / (report.step - step)


@pytest.mark.unit
def test_what_a_callback_changes_after_validation_survives_a_crash_and_yields_to_a_new_flag():
    def halve(engine, report):
        engine.optimizer.param_groups[0]["lr"] /= 1 + (report.split == "val")

    settings = {"batch_size": 8, "epochs": 3, "lr": 0.5}
    expected = oarlock.train(Masked(), callbacks=[halve], **settings).output_dir
    with pytest.raises(ZeroDivisionError):
        oarlock.train(Masked(), callbacks=[halve, crash_at(5)], output_dir="run", **settings)
    oarlock.train(Masked(), callbacks=[halve], output_dir="run", resume=True)
    assert difference(final_weights("run"), final_weights(expected)) == 0
    oarlock.train(Masked(), output_dir="run", resume=True, epochs=4, lr=0.001)
    assert lines("run", "train")[-1]["lr"] == 0.001


def test_a_crash_before_the_first_checkpoint_still_resumes_the_same_recipe():
    settings = {
        "set": {"samples": 30},
        "batch_size_per_rank": 4,
        "epochs": 2,
        "lr": 0.05,
        "precision": "fp64",
    }
    expected = oarlock.train(Noisy, nproc=2, **settings).output_dir
    with pytest.raises(oarlock.TrainingFailed):
        oarlock.train(Noisy, nproc=2, callbacks=[crash_at(2)], output_dir="run", **settings)
    oarlock.train(Noisy, nproc=3, output_dir="run", resume=True)
    assert difference(final_weights("run"), final_weights(expected)) < 1e-9


@pytest.mark.unit
def test_going_back_by_path_sets_the_later_best_model_aside():
    oarlock.train(Masked(), batch_size=8, epochs=3, lr=0.1, output_dir="run")
    result = oarlock.train(Masked(), resume="run/checkpoints/step-3", epochs=2)
    assert oarlock.evaluate(Masked(), "run/best.safetensors").loss == pytest.approx(result.validation.loss)
    assert Path("run/old-best.safetensors").exists()


@pytest.mark.parametrize("nproc", [1, 2])
def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(nproc):
    def into_a_closed_pipe():
        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout, sys.stderr = (os.fdopen(os.dup(writer), "w", buffering=1) for _ in range(2))
        cli.main(
            ["train", "toys:Noisy", f"--nproc={nproc}", "--steps=9999", "--save-freq=0", "--output-dir=run"]
        )

    launcher = in_background(into_a_closed_pipe)
    wait_until(lambda: not launcher.is_alive() or (Path("run/metrics.jsonl").exists() and lines("run")))
    os.kill(launcher.pid, signal.SIGINT)
    launcher.join()
    assert (launcher.exitcode, len(os.listdir("run/checkpoints"))) == (75, 1)
    assert "validation" in Path("run/logs/rank-0.log").read_text()


@pytest.mark.unit
def test_a_resume_without_checkpoints_sets_the_finished_runs_results_aside(capsys):
    oarlock.train(Masked(), epochs=2, output_dir="my run")
    names = ("model.safetensors", "best.safetensors", "metrics.jsonl")
    before = [Path("my run", name).read_bytes() for name in names]
    shutil.rmtree("my run/checkpoints")
    oarlock.train(Masked(), epochs=1, output_dir="my run", resume=True)
    assert [Path("my run", f"old-{name}").read_bytes() for name in names] == before
    assert "--init-from 'my run/old-model.safetensors'" in capsys.readouterr().err


@pytest.mark.unit
def test_reading_many_small_tensors_parses_their_header_twice(monkeypatch):
    save_file({str(number): torch.full([3], number) for number in range(300)}, "many.safetensors")
    monkeypatch.setattr(tensor_files, "safe_open", opened := mock.Mock(wraps=tensor_files.safe_open))
    files = tensor_files.TensorFiles([Path("many.safetensors")])
    assert [tensor_files.read_whole(files, str(number))[2] for number in range(300)] == list(range(300))
    assert opened.call_count == 2


def test_the_banner_says_when_zero_has_too_few_ranks_and_a_resume_too_many(capfd):
    oarlock.train(Noisy(), output_dir="run", batch_size=6, steps=1, layout="zero=3")
    printed = capfd.readouterr().out
    assert "Only" not in printed and "ZeRO shards nothing on one data-parallel rank" in printed
    oarlock.train(Noisy(), output_dir="run", resume=True, steps=2, nproc=2, layout="zero=3")
    printed = capfd.readouterr().out
    assert "Only 1 of 2 data-parallel ranks" in printed and "give --micro-batch-size 3" in printed
    assert "shards nothing" not in printed
