"""The training loop: when to report, validate, save and stop."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.checkpoint import folder
from oarlock.errors import Interrupted, TrainingFailed
from oarlock.training import checkpointer, consistency, signals
from oarlock.training.engine import Engine, engine_over
from oarlock.training.logging.display import Display, Pace, duration, figures
from oarlock.training.logging.metrics_log import Best, MetricsLog, Window, report_of
from oarlock.training.reports import Report, Result
from oarlock.training.trainer import Job

Callback = Callable[[Engine, Report], object]
_GO_ON, _STOP, _INTERRUPT = range(3)


class Loop:
    def __init__(self, job: Job, run: Path, callbacks: Sequence[Callback], saved: bool) -> None:
        """`saved` tells that the run's folder holds a checkpoint of the job as it is now."""
        self._job, self._run, self._callbacks = job, run, callbacks
        self._engine, self._settings, self._world = engine_over(job), job.settings, job.world
        self._window, self._pace = Window(job.loop_state.setdefault("window", {})), Pace()
        self._interruption = signals.Request()
        self._saved_step = job.progress.steps if saved else None
        self._history: MetricsLog | None = None
        self._display: Display | None = None

        def open_history() -> None:
            self._history = MetricsLog(run, job.progress.steps, job.settings.wandb)

        self._world.on_first_rank(open_history)
        if self._world.rank == 0:
            # Towers are for debuggers, whose prompt a live bar would draw over.
            self._display = Display(job.progress.steps, job.total_steps, live=not job.settings.towers)
        line = self._world.on_first_rank(lambda: self._history and self._history.last_validation)
        self._validation = report_of(line) if line else None
        self._best = Best(self._settings.best_metric)
        if saved:
            recalled = self._world.on_first_rank(lambda: self._best.recall(run / "best.safetensors"))
            self._best.value, self._best.step = recalled

    def run(self) -> Result:
        started = time.monotonic()
        try:
            with signals.handled(self._interruption):
                if self._settings.profile:
                    self._job.timing.profile_into(self._run / "logs")
                decision = self._train()
                self._save()
                self._job.timing.finish()
                self._job.saving.wait()
                if decision == _INTERRUPT:
                    raise Interrupted(
                        f"interrupted, and saved at step {self._job.progress.steps}; "
                        f"to go on, train with --resume --output-dir {self._run}"
                    )
                self._finish()
        finally:
            if self._display and self._history:
                self._display.close()
                self._history.close()
        result = Result(self._run, self._job.progress.steps, self._validation, stopped=decision == _STOP)
        self._summarise(result, time.monotonic() - started)
        return result

    def _finish(self) -> None:
        self._validate()
        if not self._job.progress.updates and self._job.progress.bad_steps_in_a_row:
            raise TrainingFailed(
                "no step was finite, so nothing was learnt; look for NaN in the data and the loss"
            )
        checkpointer.export_weights(self._job, self._run / "model.safetensors")
        if self._job.assets:
            checkpointer.export_weights(self._job, self._run / "model")

    def _train(self) -> int:
        job, settings = self._job, self._settings
        # Saving comes before validating, so a crash can leave a checkpoint whose validation is still due.
        if job.progress.steps and self._validation_is_due():
            self._validate()
        if job.finished():
            return _GO_ON
        if (decision := self._decide()) != _GO_ON:
            return decision
        asked = time.perf_counter()
        for batch in job.timing.batches(self._engine.batches()):
            arrived = time.perf_counter()
            report = self._engine.step(batch)
            self._pace.add(report.samples, time.perf_counter() - asked, arrived - asked)
            job.timing.stepped()
            self._call_back(report)
            decision = self._decide()
            self._record(report, last=decision == _STOP or job.finished())
            if decision != _GO_ON:
                return decision
            at_epoch = batch.ends_epoch and _is_multiple(job.progress.epochs_done, settings.save_freq)
            if at_epoch or _is_multiple(report.step, settings.save_steps) or job.finished():
                self._save()
            if self._validation_is_due():
                self._validate()
                if (decision := self._decide()) != _GO_ON and not job.finished():
                    return decision
            asked = time.perf_counter()
        return _GO_ON

    def _validation_is_due(self) -> bool:
        progress = self._job.progress
        return progress.steps_in_epoch == 0 or _is_multiple(progress.steps, self._settings.eval_steps)

    def _call_back(self, report: Report) -> None:
        for callback in self._callbacks:
            callback(self._engine, report)

    def _decide(self) -> int:
        """All ranks stop together, whichever of them was asked to."""
        mine = _INTERRUPT if self._interruption.received else _STOP if self._engine.stop_wanted else _GO_ON
        return consistency.highest_vote(self._world.everyone, mine)

    def _record(self, report: Report, last: bool) -> None:
        self._window.add(report)
        if self._display:
            self._display.step(report, self._pace)
        if last or _is_multiple(report.step, self._settings.print_freq):
            line = self._window.close(report) | self._pace.lap()
            if self._job.resolved.precision == "fp16":
                line["loss_scale"] = self._job.progress.loss_scale
            checkpointer.record_privacy(self._job)
            if self._history and self._display:
                self._history.write(line)
                self._display.training_line(line)

    def _save(self) -> None:
        step, best_step = self._job.progress.steps, self._best.step

        def prune() -> None:
            if self._world.rank == 0:
                folder.prune(self._run, self._settings.keep_checkpoints, best_step)

        if step != self._saved_step:
            checkpointer.save(self._job, folder.step_folder(self._run, step), then=prune)
            self._saved_step = step

    def _validate(self) -> None:
        step, state = self._job.progress.steps, self._job.loop_state
        if not (self._validation and self._validation.step == step):
            self._score()
        # A checkpoint from before the callbacks lacks what they changed, so a resume calls them again.
        if self._validation and state.get("called_back_at") != step:
            state["called_back_at"] = step
            self._call_back(self._validation)

    def _score(self) -> None:
        if (report := self._engine.evaluate()) is None:
            return
        checkpointer.record_privacy(self._job)
        self._validation = report
        if record := self._best.improved_by(report):
            checkpointer.export_weights(self._job, self._run / "best.safetensors", record)
        if self._history and self._display:
            self._history.write(report.as_dict())
            self._display.validation(report, best=record is not None)

    def _summarise(self, result: Result, seconds: float) -> None:
        if not self._display:
            return
        progress = self._job.progress
        ending = "Stopped by a callback" if result.stopped else "Finished"
        skipped = (
            f", {progress.steps - progress.updates} of them skipped"
            if progress.updates < progress.steps
            else ""
        )
        lines = [f"{ending} after {progress.steps:,} steps{skipped}, in {duration(seconds)}."]
        if account := self._job.account:
            spent = "" if account.affords() else ", which is all that --privacy-budget allows"
            lines.append(
                f"Privacy:    epsilon {account.epsilon:.3g} at delta {self._settings.privacy_delta:g}{spent}"
            )
        if result.validation:
            lines.append(f"Validation: {figures(result.validation.as_dict())}")
        lines.append(f"Model:      {result.model_path}")
        if self._job.assets:
            lines.append(f"            {self._run / 'model'}, for from_pretrained")
        if self._best.value is not None:
            best = f"{self._best.name} {self._best.value:.4g} at step {self._best.step}"
            lines.append(f"Best model: {self._run / 'best.safetensors'} ({best})")
        lines.append(f"Metrics:    {self._run / 'metrics.jsonl'}, and for TensorBoard {self._run / 'logs'}")
        self._display.print("\n".join(lines))


def _is_multiple(number: int, period: int | None) -> bool:
    return bool(period) and number % (period or 1) == 0
