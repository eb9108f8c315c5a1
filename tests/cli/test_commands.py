import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import difference, final_weights, lines
from safetensors.torch import load_file

from oarlock import cli

TASK = """
import torch, oarlock
from helper import WIDTH

class Mine(oarlock.Task):
    def __init__(self, fault: str = "", size: int = 8):
        self.fault, self.size = fault, size

    def model(self):
        return torch.nn.Linear(WIDTH, 1)

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.ones(self.size, WIDTH))

    def loss(self, output, batch):
        if self.fault == "raise" and oarlock.comm.rank() == 1:
            raise KeyError("my own mistake")
        return {"shape": output, "detached": output.mean().item()}.get(self.fault, output.mean())

class Named(Mine):
    def dataset(self, split):
        return [{"input": torch.ones(WIDTH), "label": 1}] * 4

class Hiding(Mine):
    def __init__(self):
        self.model = torch.nn.Linear(WIDTH, 1)

class Cycling(Mine):
    def schedule(self, optimizer, total_steps):
        rate = optimizer.param_groups[0]["lr"] if self.fault == "reads" else 0.01
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps)

    def metric(self, output, batch):
        return {}
"""


@pytest.fixture(autouse=True)
def files(in_scratch_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("my code").mkdir()
    Path("my code/mine.py").write_text(TASK)
    Path("my code/helper.py").write_text("WIDTH = 2")
    Path("broken.py").write_text("x = 1\nimport absent_module")
    Path("typo.yaml").write_text("task: digits\nbatchsize: 3")
    Path("twice.yaml").write_text("task: digits\nbatch_size: 3\nbatch-size: 4")
    Path("bad.yaml").write_text("task: digits\nlr: [1")
    Path("empty").mkdir()


def run(line):
    return cli.run(shlex.split(line))


def test_the_demo_trains_and_its_result_can_be_scored_and_exported(capfd):
    assert run("train digits --nproc 2") == 0
    printed = capfd.readouterr()
    assert printed.err.count("runs on the CPU") == 1
    last = lines("runs/digits")[-1]
    assert last["accuracy"] > 0.96
    for arguments in [
        "runs/digits",
        "digits runs/digits --nproc 3",
        "digits --checkpoint runs/digits/model.safetensors",
    ]:
        assert run(f"eval {arguments}") == 0
        scored = json.loads(capfd.readouterr().out)
        assert (scored["accuracy"], scored["samples"]) == (last["accuracy"], last["samples"])
    assert run("export runs/digits") == 0
    assert difference(load_file(f"step-{last['step']}.safetensors"), final_weights("runs/digits")) == 0
    assert run("export runs/digits") == 2


@pytest.mark.unit
def test_flags_override_a_settings_file_which_overrides_the_task():
    text = "\ufefftask: mine.py:Mine  # beside this file\r\n"
    text += "batch-size: '2'\r\nlr: 1e-3\r\nepochs: 9\r\nset: {size: 4}\r\n"
    Path("my code/job.yaml").write_text(text)
    assert (
        run("train 'my code/job.yaml' --resume --steps 3 --no-shuffle --print-freq 1 --output-dir 'my [run]'")
        == 0
    )
    assert [(line["epoch"], line["lr"]) for line in lines("my [run]", "train")] == [
        (1, 1e-3),
        (1, 1e-3),
        (2, 1e-3),
    ]
    assert run("train digits --steps 2 --optimizer sgd --batch-size 8 --output-dir run") == 0
    config = json.loads(Path("run/config.json").read_text())
    assert (config["epochs"], config["optimizer"], config["micro_batch_size"]) == (None, "sgd", 8)


MINE = "train 'my code/mine.py:Mine' --nproc 2"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("train digits --batchsize 3", "--batch-size"),
        ("train typo.yaml", "unknown setting batchsize; did you mean batch_size?"),
        ("train twice.yaml", "line 3: batch-size is given twice"),
        ("train bad.yaml", "bad.yaml, line 2"),
        ("train absent.yaml", "No such file"),
        ("train digits --lr fast", "--lr should be a valid number, not 'fast'"),
        ("train digits --lr nan", "finite"),
        ("train digits --batch-size 0", "--batch-size should be greater than 0"),
        ("train digits --precision fp8", "'bf16'"),
        ("train digits --epochs 1 --steps 1", "exclude each other"),
        ("train digits --decay-steps 2", "add --schedule step"),
        ("train digits --device cuda --nproc 2", "no GPU"),
        ("train digits --best-metric acuracy:max --steps 1", "did you mean accuracy?"),
        ("train digits --data-dir empty", "no argument named data_dir"),
        ("train digits --resume absent", "does not exist"),
        ("train digits --output-dir broken.py", "cannot write to"),
        ("train digit", "did you mean digits?"),
        ("train images --nproc 2 --data-dir absent", "absent"),
        ("train images --nproc 2 --data-dir empty", "empty"),
        ("train text --nproc 2 --data-dir empty", "empty"),
        ("train broken.py:Task --nproc 2", "line 2: ModuleNotFoundError: No module named 'absent_module'"),
        ("train absent.py:Task", "does not exist"),
        ("train 'my code/mine.py:Mien'", "did you mean Mine?"),
        ("train 'my code/mine.py'", "has the tasks Mine, Named, Hiding, Cycling; name one"),
        ("train 'my code/helper.py'", "has no subclass of oarlock.Task"),
        (
            "train 'my code/mine.py:Named'",
            "the batch's input, label by name; choose its arguments in the task's inputs",
        ),
        ("train 'my code/mine.py:Hiding'", "sets self.model, which hides its model()"),
        ("train digits --layout zero3", "as zero=3"),
        ("train digits --learning-rate 1", "--lr"),
        ("train json:loads", "not a task"),
        (f"{MINE} --set sise=3", "did you mean size?"),
        (f"{MINE} --set lr=3", "did you mean --lr?"),
        (f"{MINE} --set size=many", "--set size should be a valid integer, not 'many'"),
        (f"{MINE} --set size", "key=value"),
        (f"{MINE} --set fault=shape --batch-size 4", "not a tensor of shape [2, 1]"),
        (f"{MINE} --set fault=detached", "does not depend on any trainable parameter"),
        ("predict digits", "say which weights"),
        ("eval digits --best", "say which weights"),
        ("eval runs/gone", "neither a task nor a run"),
        ("eval digits empty --nproc 2", "no checkpoint.json"),
        ("eval digits empty --lr 1", "--lr"),
        ("export empty", "incomplete or damaged"),
        ("trian", "train"),
    ],
)
def test_bad_input_gives_one_message_and_exit_code_2(line, complaint, capfd):
    assert run(line) == 2
    errors = [line for line in capfd.readouterr().err.splitlines() if "runs on the CPU" not in line]
    assert len(errors) == 1 and errors[0].startswith("oarlock: error: ")
    assert complaint in errors[0]


def test_an_error_in_the_users_code_shows_that_ranks_traceback_and_exits_1(capfd):
    assert run(f"{MINE} --set fault=raise --batch-size 4 --device cpu") == 1
    printed = capfd.readouterr().err
    assert printed.startswith("oarlock: error: rank 1 failed:\nTraceback")
    assert printed.count("KeyError: 'my own mistake'") == 1
    assert printed.count('File "') == 1 and "mine.py" in printed


@pytest.mark.unit
@pytest.mark.parametrize("fault", ["reads", "fixed"])
def test_what_a_task_leaves_without_effect_is_remarked_on(fault, capfd):
    assert run(f"train 'my code/mine.py:Cycling' --batch-size 2 --lr 0.5 --set fault={fault}") == 0
    printed = capfd.readouterr().err
    assert ("sets its own lr" in printed) == (fault == "fixed")
    assert "does not call the task's metric(); did you mean metrics()?" in printed


@pytest.mark.parametrize("size", [4, 24])
def test_a_schedule_ends_with_a_run_that_was_resumed_on_other_data(size):
    line = "train 'my code/mine.py:Cycling' --batch-size 2 --output-dir run --print-freq 1"
    assert run(f"{line} --epochs 2 --set size=12") == 0
    assert run(f"{line} --epochs 4 --set size={size} --resume") == 0
    assert lines("run", "train")[-1]["step"] == 12 + size
    assert lines("run", "train")[-1]["lr"] == pytest.approx(0.01 / 25 / 1e4)


def test_help_does_not_import_torch():
    code = (
        "import sys; from oarlock import cli; cli.run(['train', '--help']); assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--micro-batch-size" in shown


def test_convert_does_not_import_torch(tmp_path):
    (file := tmp_path / "fedml.yaml").write_text("data_args: {dataset: mnist}\nmodel_args: {model: lr}\n")
    code = "import sys; from oarlock import cli; cli.run(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "convert", file]
    assert "Logistic" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
