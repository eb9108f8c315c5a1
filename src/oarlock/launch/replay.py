"""`oarlock replay`: run the built-in loop again up to one step of a run, and look at that step's samples.

The loop writes into a scratch folder. Afterwards its metrics.jsonl is compared with the run's, which shows whether the
replay was faithful.
"""

import bdb
import io
import math
import pdb
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import preprocessing
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm import debugger, host
from oarlock.comm.world import World, launched_size
from oarlock.config import resolve
from oarlock.config.layout import Layout
from oarlock.config.resuming import SAVED
from oarlock.config.training import Values
from oarlock.data.batch import Batch, MicroBatch, to_device
from oarlock.data.samples import Sample, file_of
from oarlock.data.stream import StreamLoader
from oarlock.errors import BadInput, Diverged, Interrupted, OarlockError, TrainingFailed, trace_of
from oarlock.launch import api, callback_loading, launcher, remembered
from oarlock.launch.replay_record import Line, RunRecord, training_lines
from oarlock.launch.task_loading import TaskSource
from oarlock.training import checkpointer, consistency
from oarlock.training.loop import Loop
from oarlock.training.replaying import Arrived, ReplayTrainer
from oarlock.training.resolved_config import Resolved, ResolvedConfig, saved_layers
from oarlock.training.sample_gradients import SampleGradients
from oarlock.training.trainer import Trainer, join
from oarlock.training.weight_loading import first_preprocessing

Findings = dict[str, Any]
"""What `--json` prints."""
Show = Callable[[Findings], None]
_OF_RANKS = frozenset({"layout", "nproc", "towers", "nnodes", "hosts", "hostfile"})
_MOST_RANKS_UNASKED = 8
_TOLERANCES = {"fp64": 1e-7, "fp32": 1e-4, "bf16": 5e-2, "fp16": 2e-2}


def replay(run: Path, step: int, task: str | None, explicit: Values, debug: Show | None = None) -> Findings:
    """Replay a step. With `debug`, which is shown the samples first, rank 0 stops in pdb before it."""
    host.ask_for_huge_pages()
    (record := RunRecord.read(run)).check(step)
    words = ["replay", str(run.absolute()), f"--step={step}", *([f"--task={task}"] if task else [])]
    advice = f"oarlock replay {{run}} --step {step} --task {{task}}"
    source = api.resolve(task)[0] if task else remembered.Run.at(run).task_source(advice)
    if (name := source.task_class().__name__) != record.config.get("task"):
        raise BadInput(f"{run} is a run of {record.config.get('task')}, not of {name}; name that task")
    if debug and explicit.keys() & {"hosts", "hostfile"}:
        raise BadInput("--pdb needs rank 0 on this terminal; leave out --hosts")
    explicit = _as_the_run(record, explicit) | explicit
    findings: Findings = api.on_ranks(
        partial(_on_rank, source, explicit, run, step, debug), source, explicit, words
    )
    return findings


def _as_the_run(record: RunRecord, explicit: Values) -> Values:
    """The run's own choices of hardware that change its result, where this machine can follow them."""
    config = record.config
    gpus = torch.cuda.device_count() if explicit.get("device") != "cpu" else 0
    values: Values = {"deterministic": True} if config.get("deterministic") else {}
    if config.get("tf32") and gpus and torch.cuda.get_device_capability() >= (8, 0):
        values["tf32"] = True
    is_free = not explicit.keys() & _OF_RANKS and not launched_size()
    # Dropout inside a split layer has other masks.
    tie = record.tie_to_ranks or Layout.parse(config["layout"]).own_dropout
    if tie and is_free and config["world_size"] <= (gpus or _MOST_RANKS_UNASKED):
        api.say(f"the run had {tie}, so this replay has its layout, {config['layout']}")
        values |= {"layout": config["layout"], "nproc": config["world_size"]}
        values |= {"sequence_parallel": True} if config.get("sequence_parallel") else {}
        values |= {"rank_shares": config["rank_shares"]} if config.get("rank_shares") else {}
    if config["device"] == "cpu" and not explicit.keys() & {"device", "towers"}:
        values["device"] = "cpu"  # a GPU draws other dropout masks
    values = resolve.checked(values, "the run's config.json")
    # Threads split sums in other places, and training a deep model magnifies that rounding within a few steps.
    if config["device"] == "cpu" and (threads := config.get("threads")) and "threads" not in explicit:
        as_run = resolve.checked({"threads": threads}, "the run's config.json")
        in_all = as_run["threads"] * launcher.planned_ranks(values | explicit)
        values |= as_run if in_all <= max(host.cores(), _MOST_RANKS_UNASKED) else {}
    return values


def _on_rank(source: TaskSource, explicit: Values, run: Path, step: int, debug: Show | None) -> Findings:
    world = join(explicit)
    with tempfile.TemporaryDirectory(prefix="oarlock-replay-") as own:
        scratch = Path(world.on_first_rank(lambda: own))
        try:
            return _Replay(source, explicit, RunRecord.read(run), step, debug, world, scratch).run()
        except Interrupted:
            raise Interrupted(f"interrupted; {run} is as it was") from None


@dataclass
class _Replay:
    source: TaskSource
    explicit: Values
    record: RunRecord
    step: int
    debug: Show | None
    world: World
    scratch: Path

    def __post_init__(self) -> None:
        self._findings: Findings = {}
        self._stdout, self._has_loaded = sys.stdout, False
        # A live run's file grows, so rank 0 decides.
        self._line = self.world.on_first_rank(lambda: self.record.line_covering(self.step))

    def run(self) -> Findings:
        """Replay from the nearest checkpoint, or from an earlier one if the run, still training, removes it."""
        world = self.world
        while True:
            resumed = checkpointer.agreed(world, lambda: self.record.checkpoint_before(self.step, world.say))
            try:
                return self._from(resumed)
            except BadInput:
                if not resumed or self._has_loaded or resumed.path.exists():
                    raise
                gone = f"the run has removed {resumed.path} meanwhile"
                if world.size > 1:  # the others may have read their parts
                    raise BadInput(f"{gone}; give the command again") from None
                world.say(gone)

    def _from(self, resumed: Checkpoint | None) -> Findings:
        record, world, last = self.record, self.world, self._line or self.step
        self._first = first = int(resumed.training["progress"]["steps"]) if resumed else 0
        world.say(f"replaying from {resumed.path if resumed else 'the start'} to step {self.step}")
        if world.rank == 0 and record.lines:
            shutil.copyfile(record.path / "metrics.jsonl", self.scratch / "metrics.jsonl")
        for until, recipe in (each for each in record.recipes if each[0] > first):
            hand_over = self.scratch / "checkpoints" / f"step-{until}" if until < last else None
            # The loop's lines are only progress here.
            with redirect_stdout(sys.stderr), closing(self._trainer(recipe, resumed)) as trainer:
                self._has_loaded = True
                trainer.last_step, trainer.hands_over_to = min(until, last), hand_over
                self._drive(trainer, saved=resumed is not None)
            if not hand_over or trainer.state.steps < until:
                break
            resumed = Checkpoint.open(hand_over)
        if not self._findings:
            raise BadInput(f"the run ends at step {trainer.state.steps}, so it has no step {self.step}")
        compared: Findings = world.on_first_rank(lambda: self._compared(trainer))
        return self._findings | compared

    def _trainer(self, recipe: dict[str, Any], resumed: Checkpoint | None) -> ReplayTrainer:
        """As the run's own, when it began or resumed with `recipe`."""
        if not (resumed or "init_from" in self.explicit):
            recipe = self.record.from_the_start(recipe)
        run, settings = remembered.Run.at(self.record.path), saved_layers(recipe)[0]
        before = saved_layers(resumed.training)[0] if resumed else settings
        changes = {key: value for key, value in settings.items() if key in SAVED and before.get(key) != value}
        task = run.make_task(self.source, self.explicit, recipe, preprocessing.in_checkpoint(resumed))
        if not resumed:
            preprocessing.restore(task, first_preprocessing(task, settings | self.explicit, self.world))
        explicit = resolve.layered(changes, self.explicit, run.vetted_settings(recipe, self.explicit))
        explicit |= {"output_dir": self.scratch, "wandb": None}
        config = ResolvedConfig(
            task, explicit, resumed, begun=None if resumed else recipe, pinned=Resolved(**recipe["resolved"])
        )
        callbacks = callback_loading.named(explicit, recipe)
        trainer = ReplayTrainer(task, config, self.world, resumed)
        trainer.named_callbacks = callbacks
        return trainer

    def _drive(self, trainer: ReplayTrainer, saved: bool) -> None:
        if isinstance(loader := trainer.loaders.train(), StreamLoader):
            loader.keep_samples()
        self._check_ranks(trainer)
        trainer.before_step = partial(self._before_step, trainer)
        # Made where it sees no terminal, so that no progress bar draws over the debugger.
        with redirect_stdout(io.StringIO()):
            loop = Loop(trainer, self.scratch, trainer.named_callbacks, saved, notices_spikes=False)
        try:
            loop.run()
        except (Arrived, bdb.BdbQuit):
            return
        except Diverged as error:
            if not self._findings:
                raise TrainingFailed(f"the run cannot reach step {self.step}: {error}") from None
        except Exception as error:
            if self.debug and self.world.size == 1 and not isinstance(error, OarlockError):
                print(trace_of(error), file=sys.stderr)
                with redirect_stdout(self._stdout):
                    pdb.post_mortem(error.__traceback__)
            raise

    def _check_ranks(self, trainer: ReplayTrainer) -> None:
        record, layout = self.record, self.record.config["layout"]
        if trainer.loaders.train_streams != record.streams > 1:
            raise BadInput(
                f"each of the run's {record.streams} data-parallel ranks read its own stream, so other ranks "
                f"cannot replay it; give --layout {layout}"
            )
        if record.tie_to_ranks and Layout.parse(layout).dp != trainer.mesh.layout.dp:
            self.world.say_once(
                f"warning: with {record.tie_to_ranks}, the steps depend on the ranks; the run's were --layout {layout}"
            )
        elif (
            record.tie_to_ranks
            and (shares := record.config.get("rank_shares")) != trainer.settings.rank_shares
        ):
            self.world.say_once(
                f"warning: with {record.tie_to_ranks}, the steps depend on the ranks' shares; the run had "
                + (f"--rank-shares {shares}" if shares else "equal ones")
            )
        if trainer.hands_over_to:
            try:
                consistency.check_shared_folder(self.world, self.scratch)
            except BadInput:
                raise BadInput(
                    "a resume changed the run's settings, so the replay needs a scratch folder that all hosts "
                    "share; set TMPDIR to one"
                ) from None

    def _before_step(self, trainer: Trainer, batch: Batch) -> None:
        if trainer.state.steps + 1 != self.step:
            return
        self.world.say(f"measuring each of the step's {batch.samples:,} samples")
        # Samples are measured turn by turn on all ranks, and under unequal shares some have fewer turns.
        missing = max(trainer.mesh.data.all_gather_json(len(batch.rounds))) - len(batch.rounds)
        batch = replace(batch, rounds=batch.rounds + [MicroBatch(0, 0, None)] * missing)
        samples = trainer.loaders.train().samples_of(batch)
        self._findings = {"run": str(self.record.path), "from_step": self._first}
        self._findings |= _findings(trainer, batch, samples)
        if not self.debug:
            if not self._line:
                raise Arrived
            return
        wants_out = False
        with redirect_stdout(self._stdout):
            if self.world.rank == 0:
                self.debug(self._findings)
            try:
                _debug(trainer, batch, samples, self._findings)
            except bdb.BdbQuit:
                wants_out = True
        if any(self.world.everyone.announce(wants_out)()):
            raise Arrived

    def _compared(self, trainer: Trainer) -> Findings:
        """The first line that differs from the run's, or else the last that agrees."""
        record, tolerance = self.record, _TOLERANCES[trainer.config.resolved.precision]
        pairs = [
            (line, record.lines[step])
            for step, line in training_lines(self.scratch).items()
            if step > self._first and step in record.lines
        ]
        if not pairs:
            return {"matches": None, "check": None}
        wrong = [pair for pair in pairs if not _agree(*pair, tolerance)]
        replayed, recorded = wrong[0] if wrong else pairs[-1]
        sides = {
            name: {key: line.get(key) for key in ("loss", "grad_norm", "samples")}
            for name, line in (("replayed", replayed), ("recorded", recorded))
        }
        since = max([0, *(step for step in record.lines if step < recorded["step"])])
        if wrong:
            self.world.say(self._warning(trainer, recorded["step"]))
        return {"matches": not wrong, "check": {"steps": [since + 1, recorded["step"]], **sides}}

    def _warning(self, trainer: Trainer, step: int) -> str:
        config = self.record.config
        here: dict[str, str | int] = {"layout": str(trainer.mesh.layout), "device": self.world.device.type}
        here |= {"threads": torch.get_num_threads()} if config["device"] == "cpu" else {}
        theirs = {name: config.get(name) or ours for name, ours in here.items()}
        causes = []
        if flags := [f"--{name} {value}" for name, value in theirs.items() if value != here[name]]:
            causes.append(
                f"the run had {' '.join(flags)}, and other hardware rounds differently, which training magnifies"
            )
        if config["device"] == "cuda" and not config.get("deterministic"):
            causes.append("without --deterministic, a GPU rounds differently each time")
        if "source" not in config:
            causes.append("the run's release recorded neither its --threads nor the settings before a resume")
        causes.append(
            "the data or the task's code has changed, or the run had callbacks that were given from Python"
        )
        return (
            f"warning: the replay differs from metrics.jsonl at step {step}, so these may not be the run's "
            f"values. Likely causes: {'; or '.join(causes)}"
        )


def _agree(replayed: Line, recorded: Line, tolerance: float) -> bool:
    def is_close(key: str, tolerance: float) -> bool:
        ours, theirs = replayed.get(key), recorded.get(key)
        if ours is None or not isinstance(theirs, int | float):
            return ours == theirs
        return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance * 1e-4)

    return is_close("samples", 0) and is_close("loss", tolerance) and is_close("grad_norm", 10 * tolerance)


def _findings(trainer: Trainer, batch: Batch, samples: list[list[Sample]]) -> Findings:
    measured = SampleGradients(trainer, batch, samples).measure()
    dataset, group = trainer.loaders.dataset("train"), trainer.mesh.data
    is_stream = isinstance(trainer.loaders.train(), StreamLoader)
    names = group.all_gather_json(
        [
            [[each.index, None if is_stream else file_of(dataset, each.index)] for each in micro]
            for micro in samples
        ]
    )
    rows = []
    for (turn, rank, row), measure in measured.samples.items():
        index, file = names[rank][turn][row]
        rows.append(
            {"index": index, "loss": measure.loss, "grad_norm": measure.grad_norm, "count": measure.counted}
        )
        rows[-1] |= {"file": file} if file else {}
        rows[-1] |= {"rank": rank} if trainer.loaders.train_streams > 1 else {}
    left_out = group.all_gather_json([each for micro in batch.rounds for each in micro.bad_samples])
    return {
        "step": trainer.state.steps + 1,
        "epoch": batch.epoch + 1,
        "loss": measured.step.loss,
        "grad_norm": measured.step.grad_norm,
        "method": measured.method,
        "adds_up": measured.adds_up,
        "samples": sorted(rows, key=_order),
        "left_out": [each for theirs in left_out for each in theirs],
    }


def _order(row: dict[str, Any]) -> tuple[float, int]:
    """What is not finite comes first. A sample in which nothing counts has no loss, and comes last."""
    is_finite = math.isfinite(row["grad_norm"]) and (math.isfinite(row["loss"]) or not row["count"])
    return -row["grad_norm"] if is_finite else -math.inf, row["index"]


def _debug(trainer: Trainer, step_data: Batch, mine: list[list[Sample]], findings: Findings) -> None:
    """Stop in the debugger. The local names are for the user."""
    move = partial(to_device, device=trainer.world.device, dtype=trainer.precision.master)
    by_index = {each.index: each for micro in mine for each in micro}

    def sample(index: int) -> Any:
        """One of this rank's samples, as a batch of one."""
        return move(by_index[index].collated(1))

    model, task, samples = trainer.model.module, trainer.task, findings["samples"]  # noqa: F841
    optimizer = trainer.optimizers.optimizers[0]  # noqa: F841
    batches = [move(micro.data) for micro in step_data.rounds if micro.samples]
    batch = batches[0] if batches else None  # noqa: F841
    trainer.world.say(
        f"before step {findings['step']}, with model, task, optimizer, samples, batches (this rank's micro-batches), "
        "batch (the first) and sample(INDEX); c runs the step, and q ends"
    )
    debugger.breakpoint()
    return
