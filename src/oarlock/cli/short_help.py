"""`--help` lists the settings that most users need, and `--help-all` every setting that a command takes."""

import re
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

from cyclopts import App
from cyclopts.help import DefaultFormatter, HelpPanel

from oarlock.cli.flags import TITLES
from oarlock.config.resolve import flag

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions

ALL = "--help-all"


class Page(NamedTuple):
    settings: str
    """The names of those to list. A command's own options are always listed."""
    others: str
    """What the rest are for."""


_TASK = "data_dir set"
_ROUNDS = f"{_TASK} rounds local_epochs algorithm secure_aggregation batch_size optimizer lr"
_OF_ROUNDS = "differential privacy, robust aggregation, compression, schedules, FedML files"
_SCORING = Page(f"{_TASK} batch_size precision nproc device", "parallel layouts, several machines, speed")
PAGES = {
    "train": Page(
        f"{_TASK} batch_size micro_batch_size precision seed epochs steps optimizer lr weight_decay clip_norm "
        "schedule warmup_steps layout output_dir resume init_from overwrite eval_steps best_metric patience "
        "nproc device compile recompute hosts",
        "optimizer details, logging, checkpoints, clusters, differential privacy, DeepSpeed files",
    ),
    "eval": _SCORING,
    "predict": _SCORING,
    "replay": Page(f"{_TASK} layout nproc device", "moved files, callbacks, threads, several machines"),
    "verify": Page(
        f"{_TASK} batch_size micro_batch_size precision steps layout nproc device compile",
        "train's optimizer, schedule, layout and speed settings",
    ),
    "plan": Page(
        f"{_TASK} params context devices device_memory gpu network batch_size precision optimizer layout",
        "measured speeds, the run's length, train's other settings",
    ),
    "doctor": Page("output_dir nproc device hosts hostfile", "ssh, the rendezvous, the network interface"),
    "fed check": Page(f"{_TASK} batch_size init_from", "the other settings of fed serve, for the trial step"),
    "fed serve": Page(
        f"{_ROUNDS} quorum round_timeout baselines run listen init_from best_metric", _OF_ROUNDS
    ),
    "fed join": Page(
        f"{_TASK} require_secure_aggregation own_privacy_budget evaluate_only stay "
        "micro_batch_size layout output_dir nproc device",
        "the rest of the silo's policy, several machines, speed, FedML files",
    ),
    "fed simulate": Page(f"{_ROUNDS} silos partition baselines output_dir nproc device", _OF_ROUNDS),
    "fed mpi": Page(f"{_ROUNDS} partition output_dir device", f"silo policy, {_OF_ROUNDS}"),
}


class _Formatter(DefaultFormatter):
    """Lists only the settings with these `flags`, or all of them."""

    def __init__(self, flags: Set[str] | None = None) -> None:
        super().__init__()
        self._flags = flags

    def render_description(self, console: "Console", options: "ConsoleOptions", description: Any) -> None:
        _join_lines(description)
        super().render_description(console, options, description)

    def __call__(self, console: "Console", options: "ConsoleOptions", panel: HelpPanel) -> None:
        entries = panel.entries
        if self._flags is not None and panel.title in TITLES.values():
            # The listed switches are off by default, so their --no- forms are left out.
            entries = [each.copy(negative_names=()) for each in entries if self._flags & set(each.names)]
        for entry in entries:
            _join_lines(entry.description)
        if entries:
            super().__call__(console, options, panel.copy(entries=entries))


def _join_lines(description: Any) -> None:
    """Let the terminal wrap a docstring's paragraphs. As Markdown they would, but importing that slows the help."""
    if text := getattr(description, "primary_renderable", None):
        text.plain = re.sub(r"(?<=\S)\n(?=\S)", " ", text.plain)


def choose(app: App, words: Sequence[str]) -> list[str]:
    """Set `app` up for the short or the full help. Returns `words` with `--help` in place of `--help-all`."""
    names = [word for word in words if word not in app.help_flags]
    command = " ".join(names[: 2 if names[:1] == ["fed"] else 1])
    app.help_formatter, app.help_epilogue = _Formatter(), None
    if ALL not in words and (page := PAGES.get(command)):
        app.help_formatter = _Formatter(set(map(flag, page.settings.split())))
        app.help_epilogue = f"For all settings, run: oarlock {command} {ALL}\nIt adds {page.others}."
    return ["--help" if word == ALL else word for word in words]
