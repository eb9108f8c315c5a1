"""Train each architecture in each column, compare it with plain PyTorch, and write the table in docs/models.md.

python tests/architectures/table.py                  # every cell
python tests/architectures/table.py tp pp Llama      # these columns, of the rows whose names contain Llama
"""

import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import chdir, nullcontext, suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

sys.path.append(str(Path(__file__).parents[1]))  # pytest does that, and a script does not

from architectures import reference
from architectures.models import MODELS, task_class
from counting import graphs
from warm_up import warm_up

import oarlock
from oarlock import fed
from oarlock.launch import local
from oarlock.parallel import fsdp

PAGE = Path(__file__).parents[2] / "docs/models.md"
LAYOUTS = {"dp": "dp=2", "zero=3": "zero=3", "tp": "tp=2", "pp": "pp=2", "cp": "cp=2"}
COLUMNS = [*LAYOUTS, "compile", "federation"]
SILOS = ("north", "south")
RECIPE = reference.SGD | {"batch_size": reference.BATCH, "micro_batch_size": reference.MICRO_BATCH}
RECIPE |= {"shuffle": False, "precision": "fp64", "device": "cpu", "threads": 1}
EQUAL, FAILED, NOT_RUN = "=", "FAILED", "not run"
FLOAT64_BOUND, FLOAT32_BOUND, SECONDS_A_CELL = 1e-9, 1e-6, 280
# A cell quotes these words of its refusal. A BadInput that has none of them fails, until somebody has read it.
REASONS = (
    "no rules",
    "collects from every layer",
    "no stage can begin",
    "mixes or counts positions",
    "fails on a part of a sequence",
    "finds no blocks",
    "finds no [batch, length, width] tensor",
)


class Outcome(NamedTuple):
    cell: str
    detail: str
    """The difference, the refusal's message, or what went wrong."""


class Expected(NamedTuple):
    weights: dict
    validation_loss: float | None
    bound: float


class _FindFloat32(TorchFunctionMode):
    found = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.found |= (
            isinstance(result, torch.Tensor) and result.requires_grad and result.dtype == torch.float32
        )
        return result


@cache
def expected(name, multiple=1):
    task, watch = task_class(name)(name, pad_to_multiple_of=multiple), _FindFloat32()
    model = reference.first_model(task)
    first = [each.detach().clone() for each in model.parameters()]
    with watch:
        reference.train(task, MODELS[name], model)
    bound = FLOAT32_BOUND if watch.found else FLOAT64_BOUND
    moves = torch.stack([(new - old).abs().max() for new, old in zip(model.parameters(), first, strict=True)])
    assert moves.median() > 100 * bound, f"{name} learns too little to compare: {moves.median():.1e}"
    return Expected(model.state_dict(), reference.validation_loss(task, MODELS[name], model), bound)


def _expected_of_federation(name):
    model = reference.federated_average([task_class(name)(name, silo) for silo in SILOS], MODELS[name])
    return Expected(model.state_dict(), None, expected(name).bound)


def _has_applied(column, engine, made):
    """A layout that left the model as it was would agree too."""
    laid_out = engine._trainer.model
    if column == "compile":
        return bool(made.calls) and not laid_out.compiler._is_off
    if column == "cp":
        return bool(laid_out.context._were_split)
    if column == "dp":
        return laid_out.replicas == 2
    held = sum(fsdp.local(each).numel() for each in engine.model.parameters())
    return held < sum(each.numel() for each in reference.first_model(engine._trainer.task).parameters())


def _multiple(backend):
    """Graphs for any length take twice as long again, so only the runs under Inductor have them."""
    return 16 if backend == "aot_eager" else 1


def _train(name, column, backend=None):
    task = task_class(name)(name, pad_to_multiple_of=_multiple(backend))
    settings = {"compile": True} if backend else {"layout": LAYOUTS[column]}
    with (
        graphs(backend) if backend else nullcontext() as made,
        oarlock.Engine(task, **RECIPE | settings) as engine,
    ):
        for batch in engine.batches():
            engine.step(batch)
        loss = engine.evaluate().loss if task.dataset("val") else None
        path = engine.export("weights.safetensors")
        assert _has_applied(column, engine, made), f"{column} has left the model as it was"
        return str(path), loss


def _federate(name):
    options = {"silos": ",".join(SILOS), "rounds": reference.ROUNDS, "set": {"name": name, "silo": "{silo}"}}
    return fed.simulate(task_class(name), output_dir="run", **options, **RECIPE).model_path, None


def _compare(name, column, backend):
    try:
        if column in LAYOUTS:
            path, loss = local.run(partial(_train, name, column), 2)[0]
        else:
            path, loss = _train(name, column, backend) if column == "compile" else _federate(name)
    except oarlock.BadInput as error:
        return Outcome(next((each for each in REASONS if each in str(error)), FAILED), str(error))
    right = _expected_of_federation(name) if column == "federation" else expected(name)
    if column == "compile" and MODELS[name].couples_samples:
        right = expected(name, _multiple(backend))
    found = load_file(path)
    assert {key: each.shape for key, each in found.items()} == {
        key: each.shape for key, each in right.weights.items()
    }
    gaps = {
        key: float((found[key] - each).double().abs().nan_to_num(9).max())
        for key, each in right.weights.items()
    }
    if right.validation_loss is not None:
        gaps["the validation loss"] = abs(loss / right.validation_loss - 1)
    worst = max(gaps, key=gaps.get)
    agrees = all(gap < right.bound for gap in gaps.values())
    return Outcome(EQUAL if agrees else FAILED, f"{worst} is off by {gaps[worst]:.1e}")


def _in_child(name, column, backend):
    with Path("log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        # Otherwise blocks this small would be gathered together with the rest of the model.
        with mock.patch.object(fsdp, "_LEAST_BLOCK", 0):
            result = _compare(name, column, backend)
    except Exception:
        result = Outcome(FAILED, traceback.format_exc())
    Path("outcome.json").write_text(json.dumps(result))


def outcome(name, column, backend="aot_eager"):
    """A cell runs in a forked process, so that no crash, hang or leftover state reaches the next."""
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected(name)
        child = multiprocessing.get_context("fork").Process(target=_in_child, args=(name, column, backend))
        gc.freeze()  # or the child's collector would copy every page
        child.start()
        child.join(SECONDS_A_CELL)
        if child.is_alive():
            for process in (*psutil.Process(child.pid).children(recursive=True), child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            child.join()
        if not Path("outcome.json").exists():
            return Outcome(FAILED, f"it hung or died, with code {child.exitcode}:\n{Path('log').read_text()}")
        return Outcome(*json.loads(Path("outcome.json").read_text()))


_TABLE = re.compile(r"^\| Library \|.*\n(\|.*\n)*", re.MULTILINE)
_REFUSALS = re.compile(r"^\| Refusal \|.*\n(\|.*\n)*", re.MULTILINE)


def _rows(pattern):
    return [line[2:-2].split(" | ") for line in pattern.search(PAGE.read_text()).group().splitlines()[2:]]


def documented():
    """The page's cells, by model and column."""
    return {
        (f"{library} {model}", column): cell
        for library, model, _bound, *cells in _rows(_TABLE)
        for column, cell in zip(COLUMNS, cells, strict=True)
    }


def _markdown(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def write(outcomes):
    """Merge these into the page. Each kind of refusal is shown with the message of its first cell."""
    cells = documented() | {place: each.cell for place, each in outcomes.items()}
    bounds = {f"{library} {model}": bound for library, model, bound, *_ in _rows(_TABLE)}
    bounds |= {name: f"{expected(name).bound:.0e}".replace("e-0", "e-") for name, _ in outcomes}
    old, refusals = {row[0]: row for row in _rows(_REFUSALS)}, {}
    for place in ((name, column) for name in MODELS for column in COLUMNS):
        if (cell := cells.get(place, EQUAL)) not in (EQUAL, NOT_RUN, *refusals):
            is_new = place in outcomes
            refusals[cell] = [cell, ", ".join(place), f"`{outcomes[place].detail}`"] if is_new else old[cell]
    rows = [
        [*name.split(" ", 1), bounds[name], *(cells.get((name, column), NOT_RUN) for column in COLUMNS)]
        for name in MODELS
        if name in bounds
    ]
    libraries = ("torch", "transformers", "timm", "torchvision")
    versions = ", ".join(f"{each} {version(each).partition('+')[0]}" for each in libraries)
    text = _TABLE.sub(lambda _: _markdown(["Library", "Model", "Bound", *COLUMNS], rows), PAGE.read_text())
    text = _REFUSALS.sub(lambda _: _markdown(["Refusal", "Example", "Its message"], refusals.values()), text)
    PAGE.write_text(re.sub(r"(?m)^(The table was made with ).*", rf"\g<1>{versions}.", text))


def main(words):
    parts = [word for word in words if word not in COLUMNS]
    if unknown := [part for part in parts if not any(part in name for name in MODELS)]:
        sys.exit(f"{unknown[0]} is neither a column ({', '.join(COLUMNS)}) nor part of a model's name")
    columns = [column for column in COLUMNS if column in words] or COLUMNS
    torch.set_num_threads(1)
    warm_up()
    if "compile" in columns:
        torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
    has_failed = False
    for name in (name for name in MODELS if not parts or any(part in name for part in parts)):
        for column in columns:
            start = time.monotonic()
            result = outcome(name, column)
            print(
                f"{name}, {column} ({time.monotonic() - start:.1f} s): {result.cell}: {result.detail}",
                flush=True,
            )
            if result.cell == FAILED:
                has_failed = True
            else:
                write({(name, column): result})
    sys.exit(has_failed)


if __name__ == "__main__":
    main(sys.argv[1:])
