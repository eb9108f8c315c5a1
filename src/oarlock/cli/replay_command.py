"""`oarlock replay`: its flags, and its table or JSON."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from oarlock.cli.flags import Json, Switch, explicit, with_settings
from oarlock.config.resolve import names
from oarlock.config.training import (
    HardwareSettings,
    LayoutSettings,
    LoopSettings,
    MachineSettings,
    StartSettings,
    TaskSettings,
)
from oarlock.markup import printable
from oarlock.strict_json import with_nulls

_METHODS = {
    ("alone", True): "",
    (
        "in batch",
        True,
    ): "Each sample was measured within its micro-batch, with the step's dropout and statistics.",
    ("alone", False): (
        "Each sample was measured alone, with BatchNorm's running statistics and with dropout masks of its own, "
        "so the losses need not add up to the step's."
    ),
    (
        "in batch",
        False,
    ): "Each sample was measured within its micro-batch; the losses do not add up to the step's.",
}


@with_settings(
    TaskSettings,
    LayoutSettings,
    StartSettings,
    LoopSettings,
    HardwareSettings,
    MachineSettings,
    without={*names(StartSettings, LoopSettings), "save_in_background", "max_restarts"}
    - {"init_from", "callbacks"},
)
def replay(
    run: Path,
    /,
    *,
    step: int,
    task: str | None = None,
    as_json: Json = False,
    pdb: Switch = False,
    **flags: Any,
) -> None:
    """Rerun one step of a run, and show each sample's loss and gradient norm.

    It starts from the nearest checkpoint, or from the start, and changes nothing in the run's folder.

    Parameters
    ----------
    run
        The output folder of oarlock train.
    step
        The step's number, as in metrics.jsonl. The first is 1.
    task
        As for train. Default: the task that the run remembers.
    as_json
        Print only JSON. NaN and infinity become null.
    pdb
        Stop in the debugger before the step.
    """
    values = explicit(flags)
    with ExitStack() as contexts:
        contexts.enter_context(_without_bytecode())
        if as_json:
            contexts.enter_context(_stdout_to_stderr())
        from oarlock.launch import api
        from oarlock.launch import replay as replaying

        found = replaying.replay(run, step, task, values, _print_samples if pdb else None)
    if not api.is_first_rank():
        return
    if as_json:
        print(json.dumps(with_nulls(found), indent=1))
        return
    if not pdb:
        _print_samples(found)
    print(_verdict(found))


@contextmanager
def _without_bytecode() -> Iterator[None]:
    """Write no __pycache__, since the task's file may lie in the run's folder."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor too, to which ranks, loader workers and extensions write."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


def _number(value: float | None) -> str:
    return f"{value:.6g}" if isinstance(value, int | float) else "not finite"


def _print_samples(found: dict[str, Any]) -> None:
    samples = found["samples"]
    print(
        f"Step {found['step']}, in epoch {found['epoch']}: {len(samples):,} samples, "
        f"loss {_number(found['loss'])}, gradient norm {_number(found['grad_norm'])}\n"
    )
    columns = [
        name for name in ("rank", "index", "loss", "grad_norm") if any(name in each for each in samples)
    ]
    columns += ["count"] * any(each["count"] != 1 for each in samples)
    has_files = any("file" in each for each in samples)
    print("".join(f"{name:>13}" for name in columns) + "  file" * has_files)
    for each in samples:
        cells = (each[name] if isinstance(each[name], int) else _number(each[name]) for name in columns)
        print(("".join(f"{cell:>13}" for cell in cells) + f"  {printable(each.get('file', ''))}").rstrip())
    notes = [f"Left out: {printable(each)}" for each in found["left_out"]]
    print("", *notes, *filter(None, [_METHODS[found["method"], found["adds_up"]]]), sep="\n", flush=True)


def _verdict(found: dict[str, Any]) -> str:
    if not (check := found["check"]):
        return "The replay met no line of metrics.jsonl, so it could not be checked against the run."
    first, last = check["steps"]
    steps = f"step {last}" if first == last else f"steps {first} to {last}"
    ours, theirs = (
        f"loss {_number(line['loss'])}, gradient norm {_number(line['grad_norm'])}"
        for line in (check["replayed"], check["recorded"])
    )
    if found["matches"]:
        return f"The replay matches metrics.jsonl on {steps}: {ours}."
    return f"The replay DIFFERS from metrics.jsonl on {steps}: {ours}, where the run had {theirs}."
