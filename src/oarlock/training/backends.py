"""torch's process-wide switches for --tf32 and --deterministic. They are set for a job, and put back after it."""

import os
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager

import torch

from oarlock.config.resolve import flag
from oarlock.config.training import Precision, Settings
from oarlock.errors import BadInput

_FIRST_WITH_TF32 = (8, 0)
_ways_to_switch_off = ["give warn_only=True to your torch.use_deterministic_algorithms()"]
"""The last is for whoever switched determinism on. Like torch's switch, it is the whole process's."""


def check(settings: Settings, device: torch.device) -> None:
    for name in ("tf32", "cuda_graphs"):
        if getattr(settings, name) and device.type != "cuda":
            raise BadInput(f"{flag(name)} needs a GPU, and this run is on the CPU; leave it out")
    if settings.tf32 and torch.cuda.get_device_capability(device) < _FIRST_WITH_TF32:
        raise BadInput(
            f"--tf32 needs an Ampere GPU or newer, not {torch.cuda.get_device_name(device)}; leave it out"
        )


def check_precision(settings: Settings, precision: Precision) -> None:
    """`precision` is the run's, which may come from the model or from a checkpoint."""
    if settings.tf32 and precision == "fp64":
        raise BadInput("--tf32 applies to float32, and this run is in fp64; leave it out")


@contextmanager
def configured(settings: Settings, explicit: Set[str]) -> Iterator[None]:
    with ExitStack() as undo:
        if settings.tf32:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        if settings.deterministic:
            # cuBLAS reads it when it is first used, so it stays.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            was_on, only_warned = (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            if only_warned or not was_on:
                is_flag = "deterministic" in explicit
                _ways_to_switch_off.append(
                    "leave out --deterministic" if is_flag else "add --no-deterministic"
                )
                undo.callback(_ways_to_switch_off.pop)
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
        yield


@contextmanager
def naming_nondeterminism() -> Iterator[None]:
    """Around a pass: say who asked for determinism, which torch's own message cannot know."""
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise BadInput(
            f"torch has no deterministic kernel for {operation}; {_ways_to_switch_off[-1]}, or avoid that operation"
        ) from error
