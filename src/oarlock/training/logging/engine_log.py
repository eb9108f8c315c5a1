"""metrics.jsonl and the progress bar for a loop of the user's own, as the built-in loop writes them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from oarlock.checkpoint.files import writing
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.training import Values
from oarlock.data.batch import Batch, MicroBatch
from oarlock.errors import BadInput
from oarlock.training.logging import loggers
from oarlock.training.logging.display import Display, format_metrics
from oarlock.training.logging.gauges import Gauges
from oarlock.training.logging.metrics_log import MetricsLog, Window
from oarlock.training.reports import Report
from oarlock.training.run_folder import RunFolder
from oarlock.training.trainer import Trainer
from oarlock.version import __version__


class EngineLog:
    """Every rank has one, and rank 0's writes."""

    def __init__(self, trainer: Trainer, run: RunFolder) -> None:
        self._trainer, self._run, self._window = trainer, run, Window({})
        self._gauges = Gauges(trainer.model, trainer.mesh, trainer.profiler)
        self._unwritten: Report | None = None
        self._log: MetricsLog | None = None
        self._display: Display | None = None
        self._total = trainer.settings.steps
        self.rewind()

    def rewind(self) -> None:
        """Continue from the trainer's step, and drop the lines after it."""
        self._close_files()
        self._window = Window({})

        def open_log() -> None:
            self._log = MetricsLog(self._run.path, self._trainer.state.steps, self._trainer.settings.wandb)

        self._trainer.world.on_first_rank(open_log)

    @property
    def _shown(self) -> Display:
        self._display = self._display or Display(self._trainer.state.steps, self._total)
        return self._display

    def timed(self, batches: Iterable[Any], last_step: int | None) -> Iterator[Any]:
        """Yield `batches`, and note the wait for each. The bar runs to `last_step`."""
        self._total = last_step
        try:
            yield from self._gauges.timed(batches)
        finally:
            self.pause()
            self._total = self._trainer.settings.steps

    def step(self, report: Report, batch: Batch | None) -> None:
        if batch is None or batch.samples != report.samples:
            # The gauges add up the ranks' samples, so one of them counts all.
            mine = MicroBatch(0, report.samples * (self._trainer.mesh.data.rank == 0), None)
            batch = Batch(0, 0, report.samples, False, [mine], 0, lambda: None)
        self._gauges.stepped(batch)
        self._window.add(report)
        self._unwritten = report
        if self._log:
            self._shown.step(report, self._gauges.so_far)
        if report.step % self._trainer.settings.print_freq == 0:
            self._write(self._gauges.lap())

    def _write(self, gauges: Mapping[str, float]) -> None:
        assert self._unwritten
        line, self._unwritten = self._window.close(self._unwritten), None
        if self._log:
            self._log.write(line | {name: value for name, value in gauges.items() if name not in line})
            self._shown.training_line(line, gauges)

    def pause(self) -> None:
        """Write the steps since the last line, and take the bar down. It needs no other rank."""
        if self._unwritten:
            self._write(self._gauges.so_far())
        if self._display:
            self._display.close()
            self._display = None

    def validation(self, line: dict[str, Any]) -> None:
        self.pause()
        if self._log:
            self._log.write(line)
            print(
                f"epoch {line['epoch']}  step {line['step']}  validation  {format_metrics(line)}", flush=True
            )

    def close(self) -> None:
        self._close_files()
        self._run.release()

    def _close_files(self) -> None:
        self.pause()
        if self._log:
            self._log.close()
            self._log = None


@contextmanager
def claimed_folder(
    world: World, name: str, explicit: Values
) -> Iterator[Callable[[Trainer, bool], EngineLog]]:
    """Lock the output folder. Nothing in it changes until the result is called, with whether the trainer resumes."""
    loggers.check(explicit.get("wandb"))
    run, overwrite = RunFolder(explicit["output_dir"], name, world.say), explicit.get("overwrite", False)

    def claim() -> None:
        try:
            run.claim(explicit.get("resume", False), overwrite)
        except BadInput as error:
            spelled = re.sub(r"--(resume|overwrite)\b", r"\1=True", str(error))
            raise BadInput(spelled.replace("--output-dir", "output_dir")) from None

    def begin(trainer: Trainer, resumes: bool) -> EngineLog:
        used = {"layout": str(trainer.mesh.layout), "world_size": world.size, "device": world.device.type}
        config = {"oarlock": __version__, **resolve.as_json(trainer.config.values), **used}

        def write() -> None:
            with writing(run.path):
                run.begin(config, trainer.state.steps if resumes else None, overwrite)
            print(
                f"Training {name} on {world.size} {world.device.type} rank{'s' * (world.size > 1)}, into {run.path}"
            )

        world.on_first_rank(write)
        return EngineLog(trainer, run)

    try:
        world.on_first_rank(claim)
        yield begin
    except BaseException:
        run.release()
        raise
