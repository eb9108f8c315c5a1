"""Console output during a run: a progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from oarlock.training.reports import RESERVED_NAMES, Report

_BAR = 20
_NOT_METRICS = RESERVED_NAMES - {"loss"} | {"bytes_sent"}


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def format_metrics(line: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in line.items() if name not in _NOT_METRICS)


def _rate(value: float, unit: str) -> str:
    return f"{value:,.{0 if value >= 100 else 2}f} {unit}/s"


class Display:
    """Prints a run's progress. Only rank 0 has one."""

    def __init__(self, first_step: int, total_steps: int | None, live: bool = True) -> None:
        self._first, self._total = first_step, total_steps
        self._started = self._drawn = time.monotonic()
        self._bar: Progress | None = None
        console = Console(highlight=False)
        self._in_notebook, self._width = live and console.is_jupyter, 0
        if live and not console.is_jupyter and sys.stdout.isatty() and console.is_interactive:
            columns = (BarColumn(_BAR), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
            # Redrawn by `step`: a drawing thread would be forked into the loader's workers.
            self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
            self._row = self._bar.add_task("", total=total_steps, completed=first_step)
            self._bar.start()

    def _status(self, step: int, gauges: Mapping[str, float]) -> str:
        status = f"{_rate(gauges['samples_per_second'], 'samples')}  data {gauges['data_wait']:.0%}"
        if "tokens_per_second" in gauges:
            status += f"  {_rate(gauges['tokens_per_second'], 'tokens')}"
        if "mfu" in gauges:
            status += f"  MFU {gauges['mfu']:.0%}"
        status += f"  peak {gauges['peak_memory'] / 2**30:.2f} GiB"
        if self._total and step > self._first:
            left = (time.monotonic() - self._started) / (step - self._first) * max(0, self._total - step)
            status += f"  {duration(left)} left"
        return status

    def step(self, report: Report, gauges: Callable[[], Mapping[str, float]]) -> None:
        if not (self._bar or self._in_notebook) or time.monotonic() - self._drawn < 0.1:
            return
        self._drawn = time.monotonic()
        status = f"loss {report.loss:.4f}  {self._status(report.step, gauges())}"
        if self._bar:
            self._bar.update(self._row, completed=report.step, description=status, refresh=True)
        elif self._total:
            done = _BAR * min(report.step, self._total) // self._total
            self._redraw(f"{'█' * done:░<{_BAR}} {report.step}/{self._total} {status}")
        else:
            self._redraw(f"step {report.step} {status}")

    def _redraw(self, line: str) -> None:
        """A notebook's bar is plain text: that reaches the cell from a forked rank, which a widget would not."""
        print(f"\r{line:{self._width}}\r", end="", flush=True)
        self._width = len(line)

    def training_line(self, line: Mapping[str, Any], gauges: Mapping[str, float]) -> None:
        if not (self._bar or self._in_notebook):
            place = f"epoch {line['epoch']}  step {line['step']}{f'/{self._total}' if self._total else ''}"
            skipped = f"  {line['skipped_steps']} skipped" if "skipped_steps" in line else ""
            status = self._status(line["step"], gauges)
            self.print(f"{place}  {format_metrics(line)}  lr {line['lr']:.3g}  {status}{skipped}")

    def validation(self, report: Report, best: bool) -> None:
        note = "  (best so far)" if best else ""
        self.print(
            f"epoch {report.epoch}  step {report.step}  validation  {format_metrics(report.as_dict())}{note}"
        )

    def print(self, text: str) -> None:
        self._clear()
        print(text, flush=True)

    def _clear(self) -> None:
        if self._width:
            self._redraw("")

    def close(self) -> None:
        self._clear()
        if self._bar:
            self._bar.stop()
            self._bar = None
