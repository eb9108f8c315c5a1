"""torch's process-wide switches for --tf32 and --deterministic. They are set for a job, and put back after it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from oarlock.config.resolve import flag
from oarlock.config.training import Settings
from oarlock.errors import BadInput

_FIRST_WITH_TF32 = (8, 0)


def check(settings: Settings, device: torch.device) -> None:
    for name in ("tf32", "cuda_graphs"):
        if getattr(settings, name) and device.type != "cuda":
            raise BadInput(f"{flag(name)} needs a GPU, and this run is on the CPU; leave it out")
    if settings.tf32 and torch.cuda.get_device_capability(device) < _FIRST_WITH_TF32:
        raise BadInput(
            f"--tf32 needs an Ampere GPU or newer, not {torch.cuda.get_device_name(device)}; leave it out"
        )
    if settings.tf32 and settings.precision == "fp64":
        raise BadInput("--tf32 applies to float32, and this run is in fp64; leave it out")


@contextmanager
def configured(settings: Settings) -> Iterator[None]:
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
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
        yield


@contextmanager
def naming_nondeterminism() -> Iterator[None]:
    """Around a pass: torch's own message names a switch that the user did not touch."""
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise BadInput(
            f"torch has no deterministic kernel for {operation}; leave out --deterministic, or avoid that operation"
        ) from error
