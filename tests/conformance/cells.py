"""Run each habit in each layout, and compare it with a plain PyTorch loop.

Running this file rewrites the table in docs/layouts.md.
"""

import json
import os
import re
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import torch
from habits import HABITS, VARIANT
from safetensors.torch import load_file

import oarlock
from oarlock import fed
from oarlock.launch import local
from oarlock.parallel import fsdp

PAGE = Path(__file__).parents[2] / "docs/layouts.md"
EQUAL, REFUSED = "=", "refused"
RECIPE = {"batch_size": 8, "shuffle": False, "device": "cpu"}
HALVES = {"micro_batch_size": 4}
COLUMNS = {
    "one": (1, {}),
    "accumulated": (1, HALVES),
    "recomputed": (1, {"recompute": "full"}),
    "towers": (1, {"towers": "cpu,cpu", "device": None, **HALVES}),
    "dp": (2, HALVES),
    "shares": (2, {"rank_shares": "3,1", "micro_batch_size": 2}),
    "zero=1": (2, {"layout": "zero=1", **HALVES}),
    "zero=2": (2, {"layout": "zero=2", **HALVES}),
    "zero=3": (2, {"layout": "zero=3", **HALVES}),
    "whole tensors": (2, {"layout": "zero=3", **HALVES}),
    "tp": (2, {"layout": "tp=2"}),
    "pp": (2, {"layout": "pp=2", **HALVES}),
    "cp": (2, {"layout": "cp=2"}),
    "ep": (2, {"layout": "ep=2", **HALVES}),
    "3D": (8, {"layout": "tp=2,pp=2,zero=3", **HALVES}),
    "resumed": (1, {}),
    "one silo": (1, {}),
}
VARIANTS = {"ep": {"experts"}, "whole tensors": {"whole tensors"}}
_NAMES_A_CAUSE = r"(first|last|layers|teacher|student)\.\w|begin at first|forward\(\)|collective"
_NAMES_A_CAUSE += "|LBFGS|the hook clip"


@cache
def plain(name, micro_batch_size, validates, _variant):
    """The final weights and validation loss, by none of Oarlock's code."""
    torch.manual_seed(0)
    model = (task := HABITS[name]()).model()
    data, made = task.dataset("train"), task.optimizer(model)
    optimizers = made if isinstance(made, list) else [made]
    schedulers = filter(None, [task.schedule(each, 6) for each in optimizers])
    schedulers, step = list(schedulers), 0

    def switch(mode):
        for each in (each for each in optimizers if hasattr(each, "eval")):
            each.train() if mode else each.eval()

    for _ in range(2):
        switch(True)
        for start in range(0, len(data), 8):
            model.zero_grad()
            size = min(8, len(data) - start)
            for first in range(start, start + size, micro_batch_size):
                batch = data[first : min(first + micro_batch_size, start + size)]
                (task.loss(task.forward(model, batch), batch) * len(batch[0]) / size).backward()
            if limit := getattr(task, "clip_norm", 0.5):
                held = [each for group in optimizers[0].param_groups for each in group["params"]]
                torch.nn.utils.clip_grad_norm_(held, limit)
            for each in (*optimizers, *schedulers):
                each.step()
            if task.callback:
                task.callback(model, made, step + 1)
            step += 1
        switch(False)
        model.eval()
        with torch.no_grad():
            batch = task.dataset("val")[:]
            loss = task.loss(task.forward(model, batch), batch) if validates else None
        getattr(task, "train", lambda model: model.train())(model)
    return model.state_dict() | {"validation loss": loss}


def _train(name, column):
    task = HABITS[name]()
    settings = RECIPE | {"clip_norm": getattr(task, "clip_norm", 0.5)} | COLUMNS[column][1]
    settings = {key: value for key, value in settings.items() if value is not None} | {"output_dir": name}
    if column == "one silo":
        options = {"silos": 1, "rounds": 2, "keep_optimizer": True, "partition": "iid"}
        return fed.simulate(f"habits:{name}", **options, **settings).model_path, None

    def callbacks(task, stop_at=None):
        def call(engine, report):
            if task.callback and report.split == "train":
                task.callback(engine.model, engine.optimizer, report.step)
            if report.step == stop_at:
                engine.stop()

        return [call]

    if column == "resumed":
        oarlock.train(task, epochs=2, callbacks=callbacks(task, stop_at=3), **settings)
        task, settings = HABITS[name](), settings | {"resume": True}
    result = oarlock.train(task, epochs=2, callbacks=callbacks(task), **settings)
    return result.model_path, result.validation.loss


def _train_all(names, column):
    for name in names:
        path, loss = _train(name, column)
        if os.environ.get("RANK", "0") == "0":
            Path(f"{name}.json").write_text(json.dumps([str(path), loss]))
        oarlock.comm.barrier()


def _compared(name, column):
    path, loss = json.loads(Path(f"{name}.json").read_text())
    found, habit = (
        load_file(path) | ({} if loss is None else {"validation loss": torch.tensor(loss, dtype=float)}),
        HABITS[name],
    )
    gaps = []
    for size in (8, COLUMNS[column][1].get("micro_batch_size", 4)) if habit.in_order else (8,):
        # A silo scores a copy of the global model, so what that does to the weights does not last.
        right = plain(name, size, loss is not None, frozenset(VARIANT))
        if lacking := right.keys() - found.keys() - {"validation loss"}:
            return f"lacks {lacking}"
        gaps.append(
            max(
                (float((found[key].double() - right[key].double()).abs().nan_to_num(9).max()), key)
                for key in found
            )
        )
    return EQUAL if min(gaps)[0] < getattr(habit, "tolerance", 1e-10) else f"off by {min(gaps)}"


def outcomes(column, names=None):
    """Each habit's cell, and the refusals' messages. The ranks are started again only after a refusal."""
    names = [name for name in names or HABITS if not (column == "one silo" and HABITS[name].callback)]
    cells, messages, ranks = {}, {}, COLUMNS[column][0]
    VARIANT.clear()
    VARIANT.update(VARIANTS.get(column, ()))
    while left := [name for name in names if name not in cells]:
        error = None
        try:
            with warnings.catch_warnings(action="ignore"):
                work = partial(_train_all, left, column)
                work() if ranks == 1 else local.run(work, ranks)
        except Exception as raised:
            error = raised
        with warnings.catch_warnings(action="ignore"):
            cells |= {name: _compared(name, column) for name in left if Path(f"{name}.json").exists()}
        if error:
            name = next(name for name in left if name not in cells)
            is_refusal = isinstance(error, oarlock.BadInput) and re.search(_NAMES_A_CAUSE, str(error))
            cells[name], messages[name] = (
                REFUSED if is_refusal else f"{type(error).__name__}: {error}",
                str(error),
            )
    return cells, messages


def documented():
    """The manual's cells, by column and habit."""
    rows = [line.strip("| ").split(" | ") for line in _table().group().splitlines()]
    by_title = {habit.__doc__: name for name, habit in HABITS.items()}
    return {
        column: {by_title[row[0]]: row[place] for row in rows[2:] if row[place] != "-"}
        for place, column in enumerate(rows[0][1:], 1)
    }


def _table():
    return re.search(r"^\| Pattern \|.*\n(\|.*\n)*", PAGE.read_text(), re.MULTILINE)


def main():
    """With columns and habits as arguments, it only prints those."""
    fsdp._LEAST_BLOCK = 0
    torch.set_num_threads(1)
    columns, names = ([word for word in sys.argv[1:] if word in known] for known in (COLUMNS, HABITS))
    table, report = {}, os.fdopen(os.dup(1), "w", buffering=1)
    for column in columns or COLUMNS:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
            os.chdir(folder)
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
            try:
                table[column], messages = outcomes(column, names)
            finally:
                sys.stdout.flush()
                for stream in (1, 2):
                    os.dup2(report.fileno(), stream)
        for name, cell in table[column].items():
            if cell != EQUAL:
                print(
                    f"{column}, {name}: {messages[name] if cell == REFUSED else f'WRONG: {cell}'}",
                    file=report,
                )
    if any(cell not in (EQUAL, REFUSED) for cells in table.values() for cell in cells.values()):
        sys.exit(1)
    if not sys.argv[1:]:
        rows = [["Pattern", *table], ["---"] * (len(table) + 1)]
        rows += [
            [habit.__doc__, *(cells.get(name, "-") for cells in table.values())]
            for name, habit in HABITS.items()
        ]
        text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        PAGE.write_text(PAGE.read_text().replace(_table().group(), text))


if __name__ == "__main__":
    main()
