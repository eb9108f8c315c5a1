"""The training loop: when to report, validate, save and stop."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from oarlock.checkpoint import folder, hugging_face
from oarlock.checkpoint.files import writing
from oarlock.compat.lightning import scoring_hooks
from oarlock.data.batch import Batch
from oarlock.errors import Diverged, Interrupted, TrainingFailed, dead_loader_worker, listing
from oarlock.training import consistency, signals
from oarlock.training.engine import Engine, engine_over
from oarlock.training.logging.display import Display, duration, format_metrics
from oarlock.training.logging.gauges import Gauges
from oarlock.training.logging.metrics_log import Best, MetricsLog, Window, report_of
from oarlock.training.logging.spikes import Spikes
from oarlock.training.metrics import perplexity
from oarlock.training.patience import Patience
from oarlock.training.reports import Report, Result, check_best_metric
from oarlock.training.step import PendingReport
from oarlock.training.trainer import Trainer

Callback = Callable[[Engine, Report], object]
_CONTINUE, _STOP, _INTERRUPT = range(3)


class _ValidationInterrupted(Exception):
    """All ranks raise it together."""


class Loop:
    """Drives an `Engine` to the end of a run, with logging, callbacks, validation and checkpoints."""

    def __init__(
        self,
        trainer: Trainer,
        run: Path,
        callbacks: Sequence[Callback],
        saved: bool,
        notices_spikes: bool = True,
    ) -> None:
        """`saved` says that the run's folder already holds a checkpoint of the trainer's current state."""
        self._state, self._profiler = trainer.state, trainer.profiler
        self._trainer, self._run, self._callbacks = trainer, run, trainer.callbacks
        self._callbacks.add(callbacks)
        (self._engine, self._start_step), self._settings = engine_over(trainer), trainer.settings
        self._world, self._gauges = trainer.world, Gauges(trainer.model, trainer.mesh, trainer.profiler)
        self._gauges.earlier_tokens = trainer.loop_state.get("tokens_seen", 0)
        self._window = Window(trainer.loop_state.setdefault("window", {}))
        self._patience = Patience(
            self._settings.patience, self._settings.best_metric, trainer.loop_state.setdefault("patience", {})
        )
        self._signal = signals.Request()
        self._spikes = Spikes(run, self._state.steps, self._world.say) if notices_spikes else None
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
        self._best, self._best_path = Best(self._settings.best_metric), run / "best.safetensors"
        self._best_is_checked = self._best.name == "loss"
        if saved:
            recalled = self._world.on_first_rank(lambda: self._best.recall(self._best_path))
            self._best.value, self._best.step = recalled

    def run(self) -> Result:
        """Train, save, and export the final model. After a signal, save and raise `Interrupted`."""
        started = time.monotonic()
        try:
            with signals.handled(self._signal):
                if self._settings.profile:
                    self._profiler.profile_into(self._run / "logs")
                try:
                    decision = self._train()
                    self._wind_up()
                    if decision != _INTERRUPT:
                        self._finish()
                except _ValidationInterrupted:
                    decision = _INTERRUPT
                    self._wind_up()
            if decision == _INTERRUPT:
                raise Interrupted(
                    f"interrupted, and saved at step {self._state.steps}; "
                    f"to continue, train with --resume --output-dir {shlex.quote(str(self._run))}"
                )
        except Diverged:
            if self._spikes and not self._trainer.account:
                self._spikes.diverged(self._state.steps)
            raise
        except RuntimeError as error:
            if failure := dead_loader_worker(error):
                raise failure from None
            raise
        finally:
            if self._display and self._log:
                self._display.close()
                self._log.close()
        result = Result(
            self._run,
            self._state.steps,
            self._validation,
            stopped=decision == _STOP,
            best_step=self._best.step,
        )
        self._summarise(result, time.monotonic() - started)
        return result

    def _wind_up(self) -> None:
        self._save()
        self._profiler.finish()
        self._trainer.checkpointer.wait()

    def _finish(self) -> None:
        self._validate()
        if not self._state.updates and self._state.bad_steps_in_a_row:
            raise TrainingFailed(
                "no step was finite, so nothing was learnt; look for NaN in the data and the loss"
            )
        if spoilt := self._trainer.not_finite_weights():
            raise TrainingFailed(
                f"training has left {listing(spoilt)} not finite; lower --lr, or add --clip-norm"
            )
        self._trainer.export(self._run / "model.safetensors")
        if self._trainer.assets:
            self._trainer.export(self._run / "model")

    def _train(self) -> int:
        trainer = self._trainer
        if self._validation and self._validation.step == self._state.steps and self._best.value is None:
            # The rule is new, and the weights of the last validation are still at hand.
            self._keep_if_best(self._validation)
        # Saving comes before validating, so a crash can leave a checkpoint whose validation is still due.
        if self._state.steps and self._validation_is_due():
            self._validate()
        if trainer.finished():
            return _CONTINUE
        if (decision := self._decide()) != _CONTINUE:
            return decision
        unread: PendingReport | None = None
        for batch in self._profiler.batches(self._gauges.timed(self._engine.batches())):
            earlier, unread = unread, self._start_step(batch)
            if earlier:
                self._record(earlier())
            # Reading a report waits for the device, so that is left until the next step has given it work.
            if is_read := bool(self._callbacks) or self._is_due(batch) or not self._best_is_checked:
                unread()
            self._gauges.stepped(batch)
            self._profiler.stepped()
            if not self._best_is_checked:
                self._check_best_metric(unread())
            if self._callbacks:
                trainer.react(self._engine, unread())
            decision = self._decide()
            if decision == _CONTINUE and not is_read:
                continue
            self._record(unread(), last=decision == _STOP or trainer.finished())
            unread = None
            if decision != _CONTINUE:
                return decision
            if self._save_is_due(batch):
                self._save()
            if self._validation_is_due():
                self._validate()
                if (decision := self._decide()) != _CONTINUE and not trainer.finished():
                    return decision
            self._gauges.resume()
        if unread:
            self._record(unread())
        return _CONTINUE

    def _is_due(self, batch: Batch) -> bool:
        """Whether a line, a checkpoint or a validation follows this step."""
        prints = _is_multiple(self._state.steps, self._settings.print_freq)
        return prints or self._save_is_due(batch) or self._validation_is_due()

    def _save_is_due(self, batch: Batch) -> bool:
        state, settings = self._state, self._settings
        at_epoch = batch.ends_epoch and _is_multiple(state.epochs_done, settings.save_freq)
        return at_epoch or _is_multiple(state.steps, settings.save_steps) or self._trainer.finished()

    def _validation_is_due(self) -> bool:
        state = self._state
        return state.steps_in_epoch == 0 or _is_multiple(state.steps, self._settings.eval_steps)

    def _check_best_metric(self, first: Report) -> None:
        """Refuse an unknown `--best-metric`. Not before the first step, since a model may initialise itself then."""
        self._best_is_checked = True
        if self._best.name in first.metrics or self._trainer.loaders.of("val") is None:
            return
        # A signal ends the search, and the loop then saves as after any step.
        with suppress(_ValidationInterrupted), self._trainer.interruptible(self._stop_on_signal):
            check_best_metric(self._best.name, self._trainer.metric_names(self._best.name))
        self._gauges.resume()

    def _stop_on_signal(self) -> None:
        if self._decide() == _INTERRUPT:
            raise _ValidationInterrupted

    def _decide(self) -> int:
        """Agree on whether to continue: all ranks stop if any got a signal or a callback's request."""
        stops = self._engine.stop_wanted or self._patience.has_run_out
        mine = _INTERRUPT if self._signal.received else _STOP if stops else _CONTINUE
        return consistency.highest_vote(self._world.everyone, mine)

    def _record(self, report: Report, last: bool = False) -> None:
        if self._spikes:
            self._spikes.add(report)
        self._window.add(report)
        if self._display:
            self._display.step(report, self._gauges.so_far)
        if last or _is_multiple(report.step, self._settings.print_freq):
            line, gauges = self._window.close(report), self._gauges.lap()
            if self._trainer.task.reports_perplexity:
                line.setdefault("perplexity", perplexity(line["loss"]))
            if self._trainer.precision.scales_loss:
                line["loss_scale"] = self._state.loss_scale
            self._record_privacy()
            if self._log and self._display:
                # A task's own metric keeps its name.
                self._log.write(line | {name: value for name, value in gauges.items() if name not in line})
                self._display.training_line(line, gauges)

    def _record_privacy(self) -> None:
        if self._trainer.account:
            self._trainer.account.record()

    def _save(self) -> None:
        step, best_step = self._state.steps, self._best.step

        def prune() -> None:
            if self._world.rank == 0:
                folder.prune(self._run, self._settings.keep_checkpoints, best_step)

        if step != self._saved_step:
            self._trainer.loop_state["tokens_seen"] = self._gauges.tokens_seen()
            self._trainer.save(folder.step_folder(self._run, step), then=prune)
            self._saved_step = step

    def _validate(self) -> None:
        if not (self._validation and self._validation.step == self._state.steps):
            self._score()
        elif not self._trainer.has_reacted_to(self._validation) and scoring_hooks(self._trainer.task, "val"):
            # The checkpoint lacks what those changed in the module.
            with self._trainer.interruptible(self._stop_on_signal), self._callbacks.paused():
                self._engine.evaluate()
        if (report := self._validation) and not self._trainer.has_reacted_to(report):
            before = dict(report.metrics)
            self._patience.count(report)
            self._trainer.react(self._engine, report)
            if self._log and (added := {name for name, _ in report.metrics.items() - before.items()}):
                self._log.amend(report.as_dict(), added)

    def _score(self) -> None:
        with self._trainer.interruptible(self._stop_on_signal), self._callbacks.paused():
            report = self._engine.evaluate()
        if report is None:
            return
        self._record_privacy()
        self._validation, is_best = report, self._keep_if_best(report)
        if self._log and self._display:
            self._log.write(report.as_dict())
            self._display.validation(report, best=is_best)

    def _keep_if_best(self, report: Report) -> bool:
        is_first = self._best.value is None
        if not (record := self._best.improved_by(report)):
            return False
        if is_first:
            self._world.on_first_rank(self._set_aside_best)
        self._trainer.export(self._best_path, record)
        return True

    def _set_aside_best(self) -> None:
        """Rename a best model that another `--best-metric` chose before a resume."""
        if self._best_path.exists():
            with writing(self._best_path):
                moved = folder.set_aside(self._best_path)
            self._world.say(
                f"moved {self._best_path} to {moved.name}; --best-metric {self._best.rule} chooses "
                f"from step {self._state.steps} on"
            )

    def _summarise(self, result: Result, seconds: float) -> None:
        if not self._display:
            return
        state = self._state
        ending = "Finished"
        if result.stopped:
            ending = "Stopped early" if self._patience.has_run_out else "Stopped by a callback"
        skipped = f", {state.steps - state.updates} of them skipped" if state.updates < state.steps else ""
        lines = [f"{ending} after {state.steps:,} steps{skipped}, in {duration(seconds)}."]
        if result.stopped and self._patience.has_run_out:
            lines.append(f"Patience:   {self._patience}; to continue, resume with a higher --patience")
        if account := self._trainer.account:
            spent = "" if account.affords() else ", which is all that --privacy-budget allows"
            lines.append(
                f"Privacy:    epsilon {account.epsilon:.3g} at delta {self._settings.privacy_delta:g}{spent}"
            )
        if tokens := self._trainer.loop_state.get("tokens_seen"):
            lines[0] = lines[0].replace(", in ", f" and {tokens:,} tokens, in ")
        if (dealer := self._trainer.loaders.dealer) and dealer.measured:
            lines.append(
                f"Shares:     {','.join(map(str, dealer.measured))} micro-batches a step, at the end"
            )
        if result.validation:
            lines.append(f"Validation: {format_metrics(result.validation.as_dict())}")
        lines.append(f"Model:      {result.model_path}")
        if assets := self._trainer.assets:
            lines.append(f"            {self._run / 'model'}, for from_pretrained")
            if not assets.has_preprocessor:
                lines.append(f"            ({hugging_face.NO_PREPROCESSOR})")
        if self._best.value is not None:
            best = f"{self._best.name} {self._best.value:.4g} at step {self._best.step}"
            lines.append(f"Best model: {self._best_path} ({best})")
        lines.append(f"Metrics:    {self._run / 'metrics.jsonl'}, and for TensorBoard {self._run / 'logs'}")
        self._display.print("\n".join(lines))


def _is_multiple(number: int, period: int | None) -> bool:
    return bool(period) and number % (period or 1) == 0
