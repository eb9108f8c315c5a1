"""The top-level commands. Their docstrings are their `--help`, and `with_settings` adds their flags.

Each imports what it runs inside its body, to keep torch out of `--help`.
"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter
from cyclopts.validators import Number

from oarlock.cli import printing
from oarlock.cli.compare.command import compare
from oarlock.cli.fed_commands import fed
from oarlock.cli.flags import Json, Switch, explicit, with_settings
from oarlock.cli.replay_command import replay
from oarlock.config import planner
from oarlock.config.training import (
    NOT_FOR_EVALUATION,
    OF_EVALUATION,
    BatchSettings,
    FileSettings,
    HardwareSettings,
    LayoutSettings,
    LinkSettings,
    LoopSettings,
    MachineSettings,
    PrivacySettings,
    StartSettings,
    TaskSettings,
    TrainingSettings,
)
from oarlock.errors import TrainingFailed
from oarlock.training.reports import json_line
from oarlock.version import __version__

app = App(
    name="oarlock",
    help="Distributed PyTorch training that gives the same model on any hardware.\n\nTry: oarlock train digits",
    version=__version__,
    help_format="plaintext",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
    result_action="return_none",
)
app.command(fed)
app.command(replay, sort_key=3.5)
app.command(compare, sort_key=3.6)


@app.command(sort_key=1)
@with_settings(
    TaskSettings,
    FileSettings,
    BatchSettings,
    TrainingSettings,
    PrivacySettings,
    LayoutSettings,
    LinkSettings,
    StartSettings,
    LoopSettings,
    HardwareSettings,
    MachineSettings,
)
def train(task: str | None = None, /, **flags: Any) -> None:
    """Train or fine-tune a model, on one process or many.

    Parameters
    ----------
    task
        The model, data and loss: a built-in task (chat, digits, images, table, text), your own Task or
        LightningModule as file.py:Class or module:Class, or a YAML settings file. oarlock train TASK --help
        lists a task's own arguments. Default: that of the run that --resume continues, or else digits.
    """
    values = explicit(flags)
    from oarlock.launch import api

    api.train(task, **values)


@app.command(name="eval", sort_key=2)
@with_settings(*OF_EVALUATION, without=NOT_FOR_EVALUATION)
def evaluate(
    task: str, /, checkpoint: Path | None = None, *, split: str = "val", best: Switch = False, **flags: Any
) -> None:
    """Evaluate a run, a checkpoint or the untrained model. Prints JSON.

    Parameters
    ----------
    task
        A run's folder, or a task as for train. A task without a checkpoint is evaluated untrained, as a baseline.
    checkpoint
        After a task: a checkpoint, a run's folder (its newest checkpoint), or a weights file.
    split
        The dataset split: val, train, or another that the task has, such as test.
    best
        Use the weights with the best validation result.
    """
    values = explicit(flags)
    from oarlock.launch import api

    line = api.evaluate(task, checkpoint, split=split, best=best, **values).as_dict()
    if api.is_first_rank():
        print(json_line(line))


@app.command(sort_key=2.5)
@with_settings(*OF_EVALUATION, without=(*NOT_FOR_EVALUATION, "skip_bad_samples"))
def predict(
    task: str,
    /,
    checkpoint: Path | None = None,
    *,
    split: str | None = None,
    best: Switch = False,
    output: Path = Path("predictions.jsonl"),
    **flags: Any,
) -> None:
    """Write a trained model's predictions for a dataset or for new files.

    Parameters
    ----------
    task
        A run's folder, or a task as for train.
    checkpoint
        After a task: a checkpoint, a run's folder (its newest checkpoint), or a weights file.
    split
        The dataset split: val, train, or another that the task has, such as test. Default: val, or
        everything in a --data-dir that has no val.
    best
        Use the weights with the best validation result.
    output
        A .csv or .jsonl file, with a line for each sample, or a .safetensors file, with a row for each.
    """
    values = explicit(flags)
    from oarlock.launch import api

    samples = api.predict(task, checkpoint, split=split, best=best, output=output, **values)
    if api.is_first_rank():
        print(f"Wrote {samples:,} predictions to {output}")


@app.command(sort_key=3)
def export(
    checkpoint: Path,
    /,
    output: Path | None = None,
    *,
    best: Switch = False,
    merge: Switch = False,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    base: Path | None = None,
) -> None:
    """Write weights that load without Oarlock: safetensors or a Hugging Face folder.

    Parameters
    ----------
    checkpoint
        A checkpoint, or the folder of a run (its newest checkpoint) or of a federation.
    output
        The .safetensors file to write, or for a Hugging Face model a folder. Default: step-N, here.
    best
        Use the weights with the best validation result.
    merge
        Merge a LoRA or other peft adapter into its base model, and write the full model.
    dtype
        Cast the floating-point tensors to this. Default: that of the master weights.
    base
        The file or folder that the frozen weights came from, if it has moved.
    """
    from oarlock.launch import api, exporting

    print(f"Wrote {exporting.export_trained(checkpoint, output, api.say, best, merge, dtype, base)}")


@app.command(sort_key=2.7)
def generate(
    run: Path,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    max_new_tokens: Annotated[int, Parameter(validator=Number(gt=0))] = 256,
    temperature: Annotated[float, Parameter(validator=Number(gte=0, lte=100))] = 0,
    seed: Annotated[int, Parameter(validator=Number(gte=0, lt=2**63))] = 0,
    best: Switch = False,
    base: Path | None = None,
) -> None:
    """Generate text with a trained language model.

    Parameters
    ----------
    run
        A checkpoint, the folder of a run or a federation, or an exported full model's folder.
    prompt
        The user's message. For a model of the text task, or without a chat template, the text to continue.
    system
        A system message to put before it.
    max_new_tokens
        The most tokens to generate.
    temperature
        Above 0, tokens are sampled at this temperature. 0 is greedy decoding.
    seed
        The random seed for sampling.
    best
        Use the weights with the best validation result.
    base
        The file or folder that the frozen weights came from, if it has moved.
    """
    from oarlock.cli.generating import answer
    from oarlock.tasks.text.generation import Request

    print(answer(run, best, base, Request(prompt, system, max_new_tokens, temperature, seed)))


@app.command(sort_key=4)
@with_settings(
    TaskSettings,
    FileSettings,
    BatchSettings,
    TrainingSettings,
    LayoutSettings,
    LinkSettings,
    StartSettings,
    HardwareSettings,
    without=("output_dir", "resume", "epochs", "save_in_background"),
)
def verify(
    task: str,
    /,
    *,
    tolerance: Annotated[float | None, Parameter(validator=Number(gt=0))] = None,
    **flags: Any,
) -> None:
    """Check that a parallel layout trains the same model as plain PyTorch.

    It runs 3 steps (or --steps) in the layout, in one process and in a plain loop, and exits with 1 if they differ.

    Parameters
    ----------
    task
        As for train.
    tolerance
        The largest relative difference that passes. Default: 1e-6 in float64, which is used unless
        --precision is given.
    """
    values = explicit(flags)
    from oarlock.cli.verdict import print_verdict
    from oarlock.launch import verify

    print_verdict(verify.verify(task, tolerance, values))


@app.command(sort_key=4.5)
@with_settings(
    planner.QuestionSettings,
    TaskSettings,
    FileSettings,
    BatchSettings,
    TrainingSettings,
    LayoutSettings,
    HardwareSettings,
    without=planner.WITHOUT_ESTIMATE,
)
def plan(task: str | None = None, /, *, as_json: Json = False, **flags: Any) -> None:
    """Estimate memory and speed for each parallel layout, and recommend one.

    Parameters
    ----------
    task
        As for train, or leave it out and give --params. The model need not fit this machine.
    as_json
        Print a JSON list, with an object for each layout, in bytes and seconds.
    """
    values = explicit(flags, planner.PlanSettings)
    from oarlock.launch import plan as planning

    found, command = planning.plan(task, values)
    print(json.dumps(printing.plan_json(found), indent=1) if as_json else printing.plan_text(found, command))


@app.command(sort_key=7)
def convert(
    file: Path,
    /,
    *,
    nproc: Annotated[int | None, Parameter(validator=Number(gt=0))] = None,
    rank: Annotated[int | None, Parameter(validator=Number(gte=0))] = None,
    task: str | None = None,
) -> None:
    """Convert a Trainer, TRL, DeepSpeed or FedML configuration to a settings file.

    The settings go to standard output, and notes on what differs to standard error.

    Parameters
    ----------
    file
        Trainer's or TRL's .json, .yaml or training_args.bin, a DeepSpeed .json file, or a FedML .yaml file.
    nproc
        For Trainer and DeepSpeed: the number of ranks, for the batch sizes. Default: what those sizes imply, or 1.
    rank
        For FedML: the party whose override files apply. 0 is the coordinator, and silos count from 1.
    task
        What to train, for the task line of the settings.
    """
    from oarlock.compat import convert as converting

    conversion = converting.convert(file, nproc, rank, task)
    for remark in conversion.remarks:
        print(f"oarlock: {remark}", file=sys.stderr)
    print(converting.as_yaml(conversion, task), end="")


@app.command(sort_key=6)
@with_settings(
    HardwareSettings,
    MachineSettings,
    StartSettings,
    without=(
        *NOT_FOR_EVALUATION,
        "workers",
        "compile",
        "cuda_graphs",
        "tf32",
        "deterministic",
        "max_restarts",
        "resume",
        "init_from",
        "init_partial",
    ),
)
def doctor(*, as_json: Json = False, **flags: Any) -> None:
    """Check versions, devices and network speed, here or on --hosts.

    It exits with 1 if it finds a problem. With --output-dir, it also checks that all hosts share that folder.

    Parameters
    ----------
    as_json
        Print JSON, in bytes and seconds.
    """
    values = explicit(flags)
    from oarlock.launch import api, doctor

    found = doctor.examine(values)
    if api.is_first_rank():
        print(json.dumps(found) if as_json else printing.doctor_text(found), flush=True)
        if found["problems"]:
            raise TrainingFailed("\n".join(found["problems"]))
