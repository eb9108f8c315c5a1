"""Every setting, changed on a resume, takes effect and is announced, or is refused."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine
from safetensors.torch import load_file
from torch.utils.data import Dataset
from toys import Masked, plain_loop

import oarlock
from oarlock import cli
from oarlock.config import resuming
from oarlock.config.resolve import flag
from oarlock.config.training import Settings


class Spoilt(Dataset):
    def __init__(self, plain, how):
        self.plain, self.how = plain, how

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        if self.how == "unreadable" and index == 0:
            raise oarlock.BadSample("unreadable")
        inputs, labels = self.plain[index]
        return inputs * (torch.nan if self.how == "nan" else 1), labels


class Small(Masked):
    def __init__(self, dropout: float = 0.2, spoilt: str = "", data_dir: str = ""):
        super().__init__(8 + len(data_dir), dropout, blocks=0)
        self.spoilt = spoilt

    def dataset(self, split):
        return Spoilt(super().dataset(split), self.spoilt)


def stop(engine, report):
    engine.stop()


FIRST = {"batch_size": 4, "epochs": 1, "print_freq": 1, "lr": 0.1}
ADAM = {"optimizer": "adam"}
STEP = {"schedule": "step", "decay_steps": 3}
COSINE = {"schedule": "cosine"}
WARM = {"warmup_steps": 6}
FP16 = {"precision": "fp16", "loss_scale": 2.0**16, "loss_scale_window": 1}
PRIVATE = {"sample_noise": 1.0}
# For each setting: its new value, and the settings of the first run that it needs.
TAKE_EFFECT = {
    "set": ({"dropout": 0.5}, {}),
    "data_dir": ("more", {}),
    "micro_batch_size": (2, {}),
    "precision": ("fp64", {}),
    "amp": (True, {}),
    "epochs": (4, {}),
    "steps": (5, {}),
    "lr": (0.5, {}),
    "momentum": (0.5, {}),
    "nesterov": (True, {"momentum": 0.5}),
    "beta2": (0.5, ADAM),
    "adam_epsilon": (0.1, ADAM),
    "weight_decay": (0.1, {}),
    "clip_norm": (0.01, {}),
    "schedule": ("cosine", STEP),
    "warmup_steps": (6, {}),
    "warmup_epochs": (3.0, {}),
    "warmup_shape": ("deepspeed-log", WARM),
    "warmup_from": (0.5, WARM),
    "decay_to": (0.5, COSINE),
    "schedule_steps": (9, COSINE),
    "decay_steps": (1, STEP),
    "decay_epochs": (1, STEP),
    "decay_factor": (0.5, STEP),
    "loss_scale": (8.0, FP16),
    "loss_scale_window": (0, FP16),
    "loss_scale_hysteresis": (5, FP16),
    "least_loss_scale": (2.0**30, FP16),
    "print_freq": (2, {}),
    "save_freq": (0, {}),
    "save_steps": (1, {}),
    "keep_checkpoints": (1, {}),
    "eval_steps": (1, {}),
    "best_metric": ("accuracy:max", {}),
    "ema": (0.5, {}),
    "warmup_ratio": (1.0, {}),
    "plateau_patience": (0, {"schedule": "plateau"}),
    "patience": (1, {}),
    "callbacks": (f"{__file__}:stop", {}),
}
# For these, a resume fails without the change, or with it.
DECIDE_AN_ERROR = {"skip_bad_samples", "max_skipped_steps"}
OF_PRIVACY = {"sample_noise": 2.0, "sample_clip": 1e-6, "privacy_budget": 0.1, "privacy_delta": 0.01}
NEED_RANKS = {"lr_scaling": "linear", "sync_batch_norm": True}
REFUSED = {
    "seed": (1, {}),
    "shuffle": (False, {}),
    "drop_last": (True, {}),
    "batch_size": (3, {}),
    "batch_size_per_rank": (3, {}),
    "optimizer": ("adam", {}),
    "amsgrad": (True, ADAM),
    "no_decay": ("bias", {}),
    "bias_correction": (False, ADAM),
}
TAKEN_OVER = {"compress", "powersgd_rank", "powersgd_start"}
AS_IN_THIS_COMMAND = """
    shared_memory threads workers bucket_mb compile cuda_graphs tf32 deterministic recompute activation_checkpointing
    save_in_background timeout sequence_parallel pipeline_schedule stages_per_rank offload towers all_reduce wandb
    rank_shares
"""
SAY_HOW_TO_START = """
    deepspeed nproc device layout nnodes node_rank rdzv_endpoint max_restarts join_timeout interface hosts hostfile
    remote_shell ssh_options export output_dir resume init_from init_partial overwrite profile
"""


@pytest.mark.unit
def test_each_setting_has_a_decided_behaviour():
    """A new setting fails here until it has a row above."""
    assert {*TAKE_EFFECT, *DECIDE_AN_ERROR, *OF_PRIVACY, *NEED_RANKS, *REFUSED} == resuming.SAVED
    assert {*TAKEN_OVER, *AS_IN_THIS_COMMAND.split()} == resuming.OF_THE_JOB
    assert set(SAY_HOW_TO_START.split()) == resuming.OF_THE_LAUNCH
    assert Settings.model_fields.keys() == resuming.SAVED | resuming.OF_THE_JOB | resuming.OF_THE_LAUNCH


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """Gives a run of one epoch with these settings, which tests copy."""

    @cache
    def train(settings):
        folder = tmp_path_factory.mktemp("begun")
        return oarlock.train(Small, output_dir=folder, **FIRST | dict(settings)).output_dir

    return lambda settings: train(tuple(settings.items()))


def resumed(first, **changes):
    """What a user sees of a resume of the run `first` to 3 epochs."""
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(first, "run")
    length = {} if "steps" in changes else {"epochs": 3}
    oarlock.train(Small, output_dir="run", resume=True, **length | changes)
    logged = [[line.get(key) for key in ("step", "loss", "lr", "loss_scale")] for line in lines("run")]
    weights = [each.tolist() for each in final_weights("run").values()]
    return json.dumps([logged, weights, sorted(os.listdir("run")), sorted(os.listdir("run/checkpoints"))])


@pytest.fixture(scope="module")
def unchanged():
    return cache(resumed)


def announced(capsys):
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "this resume continues with" in line)
    return line


@pytest.mark.unit
@pytest.mark.parametrize("name", TAKE_EFFECT)
def test_a_changed_setting_takes_effect_and_is_announced(name, begun, unchanged, capsys):
    value, needs = TAKE_EFFECT[name]
    expected = unchanged(first := begun(needs))
    capsys.readouterr()
    assert resumed(first, **{name: value}) != expected
    assert f"{flag(name)} " in announced(capsys)


@pytest.mark.unit
def test_a_resume_that_repeats_its_command_is_the_same_as_one_that_leaves_it_out(begun, capsys):
    first = begun(ADAM | STEP)
    assert resumed(first, **FIRST | ADAM | STEP | {"epochs": 3}) == resumed(first)
    assert capsys.readouterr().err.count("this resume continues with --epochs 3 (was 1)\n") == 2


@pytest.mark.unit
def test_what_stops_a_run_can_be_changed(begun, capsys):
    with pytest.raises(oarlock.BadSample):
        resumed(begun({}), set={"spoilt": "unreadable"})
    capsys.readouterr()
    resumed(begun({}), set={"spoilt": "unreadable"}, skip_bad_samples=True)
    assert "--skip-bad-samples (was off)" in announced(capsys)
    with pytest.raises(oarlock.TrainingFailed, match="2 steps"):
        resumed(begun({}), set={"spoilt": "nan"}, max_skipped_steps=2)
    assert "--max-skipped-steps 2 (was 10)" in announced(capsys)


@pytest.mark.slow
@pytest.mark.long
def test_privacy_settings_take_effect(begun, capsys):
    def outcome(**changes):
        resumed(first, **changes)
        return lines("run")[-1]["step"], lines("run", "train")[-1]["epsilon"]

    first = begun(PRIVATE)
    steps, epsilon = outcome()
    for name, value in OF_PRIVACY.items():
        capsys.readouterr()
        found = outcome(**{name: value})
        assert f"{flag(name)} " in announced(capsys)
        if name == "sample_clip":
            assert difference(final_weights("run"), final_weights(first)) < 1e-5
        else:
            assert found[1] < epsilon and (found[0] < steps) == (name == "privacy_budget")
    with pytest.raises(oarlock.BadInput, match="without DP-SGD"):
        resumed(begun({}), sample_noise=1)


def test_what_needs_ranks_takes_effect_and_compression_is_taken_over(capfd):
    recipe = {"batch_size": 8, "micro_batch_size": 4, "epochs": 2, "precision": "fp64"}
    powersgd = {"compress": "powersgd", "powersgd_rank": 1, "powersgd_start": 1}

    def work():
        task = Masked(16, batch_norm=True, blocks=1)
        with oarlock.Engine(task, **recipe | powersgd) as engine:
            for batch in engine.batches():
                if engine.step(batch).step == 2:
                    engine.save("saved")
            unbroken = load_file(engine.export("unbroken.safetensors"))
        others = [*NEED_RANKS.items(), ("compress", "none"), ("compress", "int8"), ("powersgd_rank", 2)]
        changes = [{}, *({name: value} for name, value in others)]
        return [difference(run_engine(task, resume="saved", **each)[0], unbroken) for each in changes]

    same, *changed = on_ranks(2, work)[0]
    assert same == 0 and min(changed) > 1e-6
    said = capfd.readouterr().err
    assert said.count("this resume continues with") == 5 and "--powersgd-rank 2 (was 1)" in said


@pytest.mark.unit
@pytest.mark.parametrize("name", REFUSED)
def test_what_the_saved_state_cannot_follow_is_refused_by_its_flag(name, begun):
    value, needs = REFUSED[name]
    typed = flag(name if value else f"no_{name}")
    with pytest.raises(oarlock.BadInput, match=f"cannot continue with {typed}.*--init-from"):
        resumed(begun(needs), **{name: value})


@pytest.mark.unit
@pytest.mark.parametrize("name", ["steps", "epochs"])
def test_a_length_that_the_run_has_passed_is_refused(name, begun):
    with pytest.raises(oarlock.BadInput, match=f"past --{name} 1; give [24] or more"):
        resumed(begun({"epochs": 2}), **{name: 1})


@pytest.mark.unit
@pytest.mark.parametrize(
    ("before", "change"),
    [
        (COSINE | {"decay_to": 0.5, "schedule_steps": 9}, {"schedule": "constant"}),
        (WARM | {"warmup_from": 0.5}, {"warmup_steps": 0}),
        ({"momentum": 0.5, "nesterov": True}, {"momentum": 0}),
    ],
)
def test_an_earlier_flag_that_no_longer_applies_is_not_blamed(before, change, begun):
    resumed(begun(before), **change)
    assert lines("run", "train")[-1]["lr"] == 0.1


@pytest.mark.unit
def test_new_hyperparameters_give_the_weights_of_a_plain_loop_that_changes_them():
    def change_after_two_steps(optimizer):
        def hook(*_):
            if next(iter(optimizer.state.values()))["step"] == 2:
                new = {"lr": 0.02, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": False}
                optimizer.param_groups[0].update(new)

        optimizer.register_step_post_hook(hook)

    def by_hand(engine, report):
        if report.step == 2:
            engine.optimizer.param_groups[0].update(betas=(0.9, 0.99), eps=1e-6)

    expected, _ = plain_loop(
        Masked(8),
        4,
        2,
        lambda model: torch.optim.AdamW(model.parameters(), 0.1, amsgrad=True),
        schedule=change_after_two_steps,
    )
    first = FIRST | {"optimizer": "adamw", "amsgrad": True, "shuffle": False, "precision": "fp64"}
    oarlock.train(Masked(8), output_dir="run", callbacks=[by_hand], **first)
    new = {"lr": 0.02, "momentum": 0.5, "beta2": 0.6, "adam_epsilon": 0.1, "weight_decay": 0.3}
    oarlock.train(Masked(8), output_dir="run", resume=True, epochs=2, amsgrad=False, **new)
    assert difference(final_weights("run"), expected) < 1e-12


@pytest.mark.unit
def test_another_best_metric_keeps_the_earlier_best_model_and_a_mistyped_one_moves_nothing(begun):
    before = (begun({}) / "best.safetensors").read_bytes()
    with pytest.raises(oarlock.BadInput, match="did you mean accuracy"):
        resumed(begun({}), best_metric="acuracy:max")
    assert Path("run/best.safetensors").read_bytes() == before
    resumed(begun({}), best_metric="accuracy:min")
    assert Path("run/old-best.safetensors").read_bytes() == before
    lowest = min(line["accuracy"] for line in lines("run", "val"))
    assert oarlock.evaluate(Small, "run/best.safetensors").metrics["accuracy"] == lowest


@pytest.mark.unit
def test_the_jobs_own_settings_are_not_taken_over_and_that_is_said(begun, capsys):
    resumed(begun({"deterministic": True, "recompute": "full"}), threads=1, init_from="absent.pt")
    said = capsys.readouterr().err
    assert "--no-deterministic (was on)" in said and "the default --recompute (was full)" in said
    assert "--threads 1 (was not set)" in said and "--init-from is not used" in said


@pytest.mark.unit
def test_an_argument_is_the_same_from_a_flag_and_from_a_file():
    assert not resuming.changes({"set": {"a_b": 8, "c": None}}, {"set": {"a-b": "8", "c": "null"}}, {"set"})


def test_a_federation_announces_changes_and_refuses_what_kept_optimizers_cannot_follow(capfd):
    words = ["fed", "simulate", "toys:Masked", "--output-dir=run", "--nproc=1"]
    assert cli.run([*words, "--silos=1", "--rounds=1", "--algorithm=diloco", "--optimizer=adam"]) == 0
    assert cli.run([*words, "--rounds=2", "--amsgrad"]) == 2
    assert "cannot resume with --amsgrad" in capfd.readouterr().err
    assert cli.run([*words, "--rounds=2", "--amsgrad", "--no-keep-optimizer"]) == 0
    assert "resumes with --amsgrad (was off)" in capfd.readouterr().err
