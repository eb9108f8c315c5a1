"""`oarlock verify`: check on the user's own task that a layout gives the model that plain PyTorch would.

It trains a few steps in the layout and again in this process, and compares losses, gradients, weights and buffers step
by step. `verify_plain.py` then compares this process with a plain loop, so a difference shows which side has it.
"""

import dataclasses
import shutil
import tempfile
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.comm.world import launched_size
from oarlock.config import resolve
from oarlock.config.training import (
    LayoutSettings,
    LinkSettings,
    LoopSettings,
    MachineSettings,
    Settings,
    Values,
)
from oarlock.errors import BadInput, TrainingFailed
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource
from oarlock.launch.verify_plain import PlainComparison
from oarlock.training import resolved_config, verification
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.trainer import Trainer, join
from oarlock.training.verification import Difference

_USED = (
    resolve.names(Settings)
    - resolve.names(LoopSettings)
    - resolve.names(MachineSettings)
    - {"output_dir", "resume"}
)
_OF_THE_LAYOUT = resolve.names(LayoutSettings, LinkSettings) | {
    "nproc",
    "compile",
    "cuda_graphs",
    "recompute",
    "activation_checkpointing",
}
STEPS = 3


@dataclass(frozen=True)
class Verdict:
    """The differences between the runs, and the tolerances that they are held to."""

    layout: str
    precision: str
    tolerance: float
    differences: list[Difference]
    """Between the layout and one process."""
    is_lossy: bool
    plain_tolerance: float
    from_plain: list[Difference]
    """Between one process and a plain loop, on batches of `sizes[0]`."""
    of_halves: list[Difference] | str
    """The same with micro-batches of `sizes[1]`, or why the model does not allow that."""
    sizes: tuple[int, int]
    cuts_batches: bool
    """The layout's run has several micro-batches, so `of_halves` concerns it."""

    def over(self, differences: list[Difference] | str) -> list[Difference]:
        """Those of one of the three comparisons that exceed its tolerance."""
        tolerance = self.tolerance if differences is self.differences else self.plain_tolerance
        return (
            []
            if isinstance(differences, str)
            else [each for each in differences if each.relative > tolerance]
        )

    @property
    def off(self) -> list[Difference]:
        halves = self.over(self.of_halves) if self.cuts_batches else []
        return [*self.over(self.differences), *self.over(self.from_plain), *halves]


def verify(task: api.Named, tolerance: float | None, flags: Values) -> Verdict:
    """Run all and compare them, in float64 unless `flags` name a precision or the task cannot run in it."""
    if (launched_size() or 1) > 1:
        raise BadInput(
            "verify starts its own ranks, and then one process; run it with --nproc, not under torchrun"
        )
    source, from_file = api.resolve(task)
    explicit = resolve.only(
        api.with_files(resolve.layered(resolve.only(from_file, _USED), flags), source), _USED
    )
    if of_the_loop := sorted(from_file.keys() & {"callbacks", "patience"}):
        api.say(f"verify leaves out the file's {' and '.join(of_the_loop)}")
    if explicit.get("compress") == "powersgd":
        explicit = {"powersgd_start": 0} | explicit
    steps = flags.get("steps", STEPS)
    # Half precision hides small mistakes, so it is checked only if the flags ask for it.
    in_float64 = not flags.keys() & {"precision", "amp"}
    with tempfile.TemporaryDirectory(prefix="oarlock-verify-") as scratch:
        ours, theirs = Path(scratch, "layout"), Path(scratch, "one")

        def in_layout(precision: str | None) -> tuple[Values, Any]:
            values = resolve.layered(explicit, {"precision": precision} if precision else {})
            return values, api.on_ranks(partial(_record, source, values, ours, steps, None), source, values)

        try:
            values, our_record = in_layout("fp64" if in_float64 else None)
        except (TrainingFailed, RuntimeError) as error:
            if not (in_float64 and "double" in str(error).lower()):
                raise
            api.say("this task does not run in float64, so the comparison is in float32")
            values, our_record = in_layout("fp32")
        if our_record["has_muon"]:
            api.say(
                "Muon orthogonalises in the weights' precision here; in training it does so in bfloat16, where "
                "rounding alone can change an update by 0.4%"
            )
        alone = {key: value for key, value in values.items() if key not in _OF_THE_LAYOUT}
        if "towers" in values:
            alone["device"] = Settings(**values).first_device
        their_record = _record(source, alone, theirs, steps, our_record)
        differences = verification.compare(ours, theirs, our_record, their_record)
        for folder in (ours, theirs):
            shutil.rmtree(folder)
        resolved = resolved_config.Resolved(**our_record["resolved"])
        plain = PlainComparison(source, alone, resolved, steps, Path(scratch))
        from_plain, of_halves = plain.with_whole_batches(), plain.with_halves()
    precision = resolved.precision
    return Verdict(
        our_record["layout"],
        precision,
        tolerance or verification.TOLERANCES[precision],
        differences,
        "compress" in values,
        tolerance or verification.TOLERANCES[plain.precision],
        from_plain,
        str(plain.why_no_halves) if of_halves is None else of_halves,
        (plain.whole, plain.half),
        resolved.micro_batch_size < resolved.batch_size,
    )


def _record(
    source: TaskSource,
    explicit: Values,
    folder: Path,
    steps: int,
    like: dict[str, Any] | None,
    gathers: bool = False,
) -> dict[str, Any]:
    """Train `steps` steps, saving each one's gradients and weights in `folder`. Returns a record of the run.

    For the one-process run, `like` is the record of the layout's run, whose batch sizes it must take. `gathers`
    says that the ranks' micro-batches act as one: through a collective, or by changing the model once between them.
    """
    world = join(explicit, remark_on_device=not (like or gathers))
    pinned = resolved_config.Resolved(**like["resolved"]) if like else None
    gathers = like["gathers"] if like else gathers
    config = ResolvedConfig(task := source.make(explicit), explicit, pinned=pinned)
    if config.settings.sample_noise:
        raise BadInput(
            "DP-SGD's batches and noise are secret, so no two runs agree; verify without sample_noise"
        )
    with closing(Trainer(task, config, world)) as trainer:
        if trainer.callbacks and not (like or gathers):
            world.say(
                "verify does not call the task's callbacks(), since a plain loop has no engine for them"
            )
        no_dropout = like["no_dropout"] if like else gathers or bool(trainer.mesh.layout.own_dropout)
        if gathers and not trainer.settings.sync_batch_norm:
            verification.freeze_batch_norm(trainer.model.module)
        if trainer.loaders.train_streams > 1:
            raise BadInput("each rank reads a stream of its own, so no one-process run sees the same batches")
        with verification.without_dropout() if no_dropout else nullcontext():
            record, resolved = verification.record(trainer, folder, steps), trainer.config.resolved
        width = len(trainer.model.towers.devices) if trainer.model.towers else trainer.mesh.data.size
        gathered = width > 1 and (record["has_collective"] or record["is_in_order"])
    if gathered and not gathers:
        cause = (
            "the task has a collective" if record["has_collective"] else "the forward pass changes the model"
        )
        world.say(
            f"{cause}, so one process takes the ranks' micro-batches as one; "
            "dropout is switched off, and BatchNorm frozen unless it is synchronised"
        )
        return _record(source, explicit, folder, steps, None, gathers=True)
    if gathered:
        resolved = dataclasses.replace(resolved, micro_batch_size=resolved.micro_batch_size * width)
    elif no_dropout and not like:
        world.say(
            f"any dropout is switched off, because {trainer.mesh.layout.own_dropout} draws other masks than one process"
        )
    return record | {
        "resolved": dataclasses.asdict(resolved),
        "layout": f"towers {trainer.settings.towers}"
        if trainer.settings.towers
        else str(trainer.mesh.layout),
        "no_dropout": no_dropout,
        "gathers": gathers,
    }
