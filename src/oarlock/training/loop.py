"""The training loop: when to report, validate, save and stop."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from oarlock.checkpoint import folder
from oarlock.errors import Interrupted, TrainingFailed
from oarlock.training import consistency, signals
from oarlock.training.engine import Engine, engine_over
from oarlock.training.logging.display import Display, Pace, duration, format_metrics
from oarlock.training.logging.metrics_log import Best, MetricsLog, Window, report_of
from oarlock.training.reports import Report, Result
from oarlock.training.trainer import Trainer

Callback = Callable[[Engine, Report], object]
_GO_ON, _STOP, _INTERRUPT = range(3)


class Loop:
    """Drives an `Engine` to the end of a run, with logging, callbacks, validation and checkpoints."""

    def __init__(self, trainer: Trainer, run: Path, callbacks: Sequence[Callback], saved: bool) -> None:
        """`saved` says that the run's folder already holds a checkpoint of the trainer's current state."""
        self._state, self._profiler = trainer.state, trainer.profiler
        self._trainer, self._run, self._callbacks = trainer, run, callbacks
        self._engine, self._settings, self._world = engine_over(trainer), trainer.settings, trainer.world
        self._window, self._pace = Window(trainer.loop_state.setdefault("window", {})), Pace()
        self._signal = signals.Request()
        self._saved_step = self._state.steps if saved else None
        self._log: MetricsLog | None = None
        self._display: Display | None = None

        def open_log() -> None:
            self._log = MetricsLog(run, self._state.steps, trainer.settings.wandb)

        self._world.on_first_rank(open_log)
        if self._world.rank == 0:
            # Towers are for debuggers, whose prompt a live bar would draw over.
            self._display = Display(self._state.steps, trainer.total_steps, live=not trainer.settings.towers)
        line = self._world.on_first_rank(lambda: self._log and self._log.last_validation)
        self._validation = report_of(line) if line else None
        self._best = Best(self._settings.best_metric)
        if saved:
            recalled = self._world.on_first_rank(lambda: self._best.recall(run / "best.safetensors"))
            self._best.value, self._best.step = recalled

    def run(self) -> Result:
        """Train, save, and export the final model. After a signal, save and raise `Interrupted`."""
        started = time.monotonic()
        try:
            with signals.handled(self._signal):
                if self._settings.profile:
                    self._profiler.profile_into(self._run / "logs")
                decision = self._train()
                self._save()
                self._profiler.finish()
                self._trainer.checkpointer.wait()
                if decision == _INTERRUPT:
                    raise Interrupted(
                        f"interrupted, and saved at step {self._state.steps}; "
                        f"to go on, train with --resume --output-dir {self._run}"
                    )
                self._finish()
        finally:
            if self._display and self._log:
                self._display.close()
                self._log.close()
        result = Result(self._run, self._state.steps, self._validation, stopped=decision == _STOP)
        self._summarise(result, time.monotonic() - started)
        return result

    def _finish(self) -> None:
        self._validate()
        if not self._state.updates and self._state.bad_steps_in_a_row:
            raise TrainingFailed(
                "no step was finite, so nothing was learnt; look for NaN in the data and the loss"
            )
        self._trainer.export(self._run / "model.safetensors")
        if self._trainer.assets:
            self._trainer.export(self._run / "model")

    def _train(self) -> int:
        trainer, settings = self._trainer, self._settings
        # Saving comes before validating, so a crash can leave a checkpoint whose validation is still due.
        if self._state.steps and self._validation_is_due():
            self._validate()
        if trainer.finished():
            return _GO_ON
        if (decision := self._decide()) != _GO_ON:
            return decision
        asked = time.perf_counter()
        for batch in self._profiler.batches(self._engine.batches()):
            arrived = time.perf_counter()
            report = self._engine.step(batch)
            self._pace.add(report.samples, time.perf_counter() - asked, arrived - asked)
            self._profiler.stepped()
            self._call_back(report)
            decision = self._decide()
            self._record(report, last=decision == _STOP or trainer.finished())
            if decision != _GO_ON:
                return decision
            at_epoch = batch.ends_epoch and _is_multiple(self._state.epochs_done, settings.save_freq)
            if at_epoch or _is_multiple(report.step, settings.save_steps) or trainer.finished():
                self._save()
            if self._validation_is_due():
                self._validate()
                if (decision := self._decide()) != _GO_ON and not trainer.finished():
                    return decision
            asked = time.perf_counter()
        return _GO_ON

    def _validation_is_due(self) -> bool:
        state = self._state
        return state.steps_in_epoch == 0 or _is_multiple(state.steps, self._settings.eval_steps)

    def _call_back(self, report: Report) -> None:
        for callback in self._callbacks:
            callback(self._engine, report)

    def _decide(self) -> int:
        """Agree on whether to go on: all ranks stop if any got a signal or a callback's request."""
        mine = _INTERRUPT if self._signal.received else _STOP if self._engine.stop_wanted else _GO_ON
        return consistency.highest_vote(self._world.everyone, mine)

    def _record(self, report: Report, last: bool) -> None:
        self._window.add(report)
        if self._display:
            self._display.step(report, self._pace)
        if last or _is_multiple(report.step, self._settings.print_freq):
            line = self._window.close(report) | self._pace.lap()
            if self._trainer.precision.scales_loss:
                line["loss_scale"] = self._state.loss_scale
            self._record_privacy()
            if self._log and self._display:
                self._log.write(line)
                self._display.training_line(line)

    def _record_privacy(self) -> None:
        if self._trainer.account:
            self._trainer.account.record()

    def _save(self) -> None:
        step, best_step = self._state.steps, self._best.step

        def prune() -> None:
            if self._world.rank == 0:
                folder.prune(self._run, self._settings.keep_checkpoints, best_step)

        if step != self._saved_step:
            self._trainer.save(folder.step_folder(self._run, step), then=prune)
            self._saved_step = step

    def _validate(self) -> None:
        step, state = self._state.steps, self._trainer.loop_state
        if not (self._validation and self._validation.step == step):
            self._score()
        # A checkpoint from before the callbacks lacks what they changed, so a resume calls them again.
        if self._validation and state.get("called_back_at") != step:
            state["called_back_at"] = step
            self._call_back(self._validation)

    def _score(self) -> None:
        if (report := self._engine.evaluate()) is None:
            return
        self._record_privacy()
        self._validation = report
        if record := self._best.improved_by(report):
            self._trainer.export(self._run / "best.safetensors", record)
        if self._log and self._display:
            self._log.write(report.as_dict())
            self._display.validation(report, best=record is not None)

    def _summarise(self, result: Result, seconds: float) -> None:
        if not self._display:
            return
        state = self._state
        ending = "Stopped by a callback" if result.stopped else "Finished"
        skipped = f", {state.steps - state.updates} of them skipped" if state.updates < state.steps else ""
        lines = [f"{ending} after {state.steps:,} steps{skipped}, in {duration(seconds)}."]
        if account := self._trainer.account:
            spent = "" if account.affords() else ", which is all that --privacy-budget allows"
            lines.append(
                f"Privacy:    epsilon {account.epsilon:.3g} at delta {self._settings.privacy_delta:g}{spent}"
            )
        if result.validation:
            lines.append(f"Validation: {format_metrics(result.validation.as_dict())}")
        lines.append(f"Model:      {result.model_path}")
        if self._trainer.assets:
            lines.append(f"            {self._run / 'model'}, for from_pretrained")
        if self._best.value is not None:
            best = f"{self._best.name} {self._best.value:.4g} at step {self._best.step}"
            lines.append(f"Best model: {self._run / 'best.safetensors'} ({best})")
        lines.append(f"Metrics:    {self._run / 'metrics.jsonl'}, and for TensorBoard {self._run / 'logs'}")
        self._display.print("\n".join(lines))


def _is_multiple(number: int, period: int | None) -> bool:
    return bool(period) and number % (period or 1) == 0
