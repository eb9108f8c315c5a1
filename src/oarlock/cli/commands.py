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
from oarlock.cli.flags import Json, explicit, with_settings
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
    help="Distributed PyTorch training that gives the same model on any hardware.",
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
Switch = Annotated[bool, Parameter(negative=())]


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
    """Train a task.

    Parameters
    ----------
    task
        A built-in task (chat, digits, images, table, text), file.py:Class, module:Class, or a YAML settings file.
        Class may be a LightningModule. With --help, the task's own arguments are shown.
        Default: the task of the run that --resume continues, or else digits.
    """
    values = explicit(flags)
    from oarlock.launch import api

    api.train(task, **values)


@app.command(name="eval", sort_key=2)
@with_settings(*OF_EVALUATION, without=NOT_FOR_EVALUATION)
def evaluate(
    task: str, /, checkpoint: Path | None = None, *, split: str = "val", best: Switch = False, **flags: Any
) -> None:
    """Score a run, a checkpoint or the untrained model, and print the metrics as JSON.

    Parameters
    ----------
    task
        A run's folder, or a task as for train. A task without a checkpoint is scored untrained, as a baseline.
    checkpoint
        After a task: a checkpoint, a run's folder (its newest checkpoint), or a weights file.
    split
        What the task's dataset() is asked for: val, train, or a name of its own such as test.
    best
        Take the weights of the run's best validation.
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
    """Write the model's outputs for a data set or for new files, in their order, each sample once.

    Parameters
    ----------
    task
        A run's folder, or a task as for train.
    checkpoint
        After a task: a checkpoint, a run's folder (its newest checkpoint), or a weights file.
    split
        What the task's dataset() is asked for: val, train, or a name of its own such as test. Default: val, or
        everything in a --data-dir that has no val.
    best
        Take the weights of the run's best validation.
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
    """Write plain weights, which load into the model without Oarlock.

    Parameters
    ----------
    checkpoint
        A checkpoint, or the folder of a run (its newest checkpoint) or of a federation.
    output
        The .safetensors file to write, or for a Hugging Face model a folder. Default: step-N, here.
    best
        Take the weights of the run's best validation.
    merge
        Add a peft adapter to its base, and write the whole model.
    dtype
        Of the floating-point tensors. Default: that of the master weights.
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
    """Print a language model's answer to a prompt, or its continuation of a text.

    Parameters
    ----------
    run
        A checkpoint, the folder of a run or a federation, or a whole model's exported folder.
    prompt
        The user's message. For a model of the text task, or without a chat template, the text to continue.
    system
        A system message to put before it.
    max_new_tokens
        The longest answer.
    temperature
        Above 0, tokens are sampled at this temperature. At 0 the likeliest is taken.
    seed
        Of the sampling.
    best
        Take the weights of the run's best validation.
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
    """Run a few steps (3, or --steps) in a layout, in one process and in a plain loop. Exit 1 if they differ.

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
    """Estimate each layout's memory, traffic and time, for a task or a bare size, and choose one.

    Parameters
    ----------
    task
        As for train. Its model is built from fake tensors, so it need not fit here.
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
    """Print Trainer's or TRL's arguments, or a DeepSpeed or FedML file, as settings. Remarks go to standard error.

    Parameters
    ----------
    file
        Trainer's or TRL's .json, .yaml or training_args.bin, a DeepSpeed .json file, or a FedML .yaml file.
    nproc
        For Trainer and DeepSpeed: the ranks, on which its batch sizes depend. Default: what those sizes imply, or 1.
    rank
        For FedML: whose own files to lay over it. 0 is the coordinator, and silos count from 1.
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
    """Check versions, devices, shared memory and links, here or on --hosts. Exit 1 if there is a problem.

    With --output-dir, also check that all hosts share that folder.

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
