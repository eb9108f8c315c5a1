"""Replay, compare and --micro-batch-size auto on runs that are less tidy than their own tests'."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from toys import Masked, Regression

import oarlock
from oarlock import cli, fetching


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


class ByThreads(Regression):
    """Stands for kernels whose rounding depends on the threads."""

    def loss(self, output, batch):
        return output.mean() + torch.get_num_threads()


@pytest.mark.unit
def test_a_replay_has_the_runs_threads_and_otherwise_names_them(capfd):
    oarlock.train(ByThreads, output_dir="run", threads=3, steps=1)
    assert cli.run(["replay", "run", "--step=1"]) == 0
    assert "The replay matches" in capfd.readouterr().out
    assert cli.run(["replay", "run", "--step=1", "--threads=2"]) == 0
    assert "Likely causes: the run had --threads 3" in capfd.readouterr().err


class Pruned(Regression):
    def model(self):
        shutil.rmtree("run/checkpoints/step-1", ignore_errors=True)
        return super().model()


@pytest.mark.unit
def test_a_replay_outlasts_the_pruning_of_its_checkpoint(capfd):
    oarlock.train(Pruned, output_dir="run", batch_size=5, steps=2, save_steps=1)
    capfd.readouterr()
    assert cli.run(["replay", "run", "--step=2", "--json"]) == 0
    printed = capfd.readouterr()
    assert "has removed" in printed.err and json.loads(printed.out)["matches"]


class Spoilt(Masked):
    def dataset(self, split):
        (data := super().dataset(split)).tensors[0][0] = torch.nan
        return data if split == "train" else None

    def callbacks(self):
        return [lambda engine, report: print("called after", report.step)]


@pytest.mark.unit
def test_autos_trials_call_no_callback_and_outlast_a_bad_first_sample(capfd):
    settings = {"batch_size": 4, "shuffle": False, "steps": 2, "max_skipped_steps": 2}
    assert oarlock.train(Spoilt, micro_batch_size="auto", **settings).steps == 2
    assert capfd.readouterr().out.count("called after") == 2


@pytest.mark.unit
def test_settings_that_an_older_run_lacks_do_not_differ_from_their_defaults(capfd):
    oarlock.train(Regression, output_dir="new", steps=1)
    shutil.copytree("new", "old")
    edit("old/config.json", lambda config: [config.pop(key) for key in ("ema", "tf32")])
    assert cli.run(["compare", "old", "new"]) == 0
    assert "Settings that differ" not in capfd.readouterr().out


class Fetches(Regression):
    def __init__(self, model: str = ""):
        super().__init__()
        self.folder = fetching.from_hub(model)


@pytest.mark.unit
def test_only_the_user_can_have_a_model_downloaded(monkeypatch, capfd):
    from huggingface_hub.errors import LocalEntryNotFoundError

    cached = set()

    def download(name, local_files_only):
        if local_files_only and name not in cached:
            raise LocalEntryNotFoundError(name)
        cached.add(name)
        return name

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    oarlock.train(Fetches, output_dir="run", set={"model": "crew/tiny"}, steps=1)
    assert cli.run(["replay", "run", "--step=1"]) == 0
    cached.clear()
    for words in ("eval run", "predict run", "train --resume run", "replay run --step=1"):
        assert cli.run(words.split()) == 2 and not cached
        advice = capfd.readouterr().err.partition("if you trust it, add ")[2]
    assert cli.run([*words.split(), *shlex.split(advice)]) == 0 and cached


@pytest.mark.unit
def test_a_folder_cannot_switch_on_wandb():
    oarlock.train(Regression, output_dir="run", steps=1)
    shutil.rmtree("run/checkpoints")
    edit("run/config.json", lambda config: config["recipe"]["settings"].update(wandb="theirs"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        oarlock.train(resume=True, output_dir="run")
    assert json.loads(Path("run/config.json").read_text())["wandb"] is None


class Greedy(Regression):
    def loss(self, output, batch):
        return torch.empty(2**45).sum()


@pytest.mark.long
def test_a_rank_that_runs_out_of_memory_names_the_place_in_one_line():
    with pytest.raises(
        oarlock.TrainingFailed, match=rf"^rank \d: out of memory: .* at {__file__}, line .*auto"
    ):
        oarlock.train(Greedy, nproc=2, batch_size=4)
