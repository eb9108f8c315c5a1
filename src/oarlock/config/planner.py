"""The settings of `oarlock plan`: the model size and the hardware to plan for."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field

from oarlock.config.training import MOST_PROCESSES, Count, Section, Settings, Text

_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def _spelled_out(value: Any) -> Any:
    found = re.fullmatch(r"(\d+\.?\d*)([kmbt])", value.lower()) if isinstance(value, str) else None
    return float(found[1]) * _MULTIPLES[found[2]] if found else value


Large = Annotated[float, Field(ge=1000, le=1e15), BeforeValidator(_spelled_out)]


class QuestionSettings(Section):
    params: Large | None = None
    """In place of a task, plan for a transformer of this many parameters, such as 7.5e9 or 70B."""
    context: Count = 2048
    """With --params: the sequence length, in tokens."""
    tokens: Large | None = None
    """With --params: the total number of training tokens."""
    devices: Annotated[Count, Field(le=2**17)] | None = None
    """The number of devices over all hosts. Default: this machine's for a task, and otherwise 8."""
    devices_per_host: Annotated[Count, Field(le=MOST_PROCESSES)] | None = None
    """The number of devices on each host. Default: as measured, or 8."""
    device_memory: Annotated[ByteSize, Field(ge=1e6)] | None = None
    """Memory per device, such as 80GB. Default: as measured, or that of --gpu."""
    gpu: str | None = None
    """The GPU model: b200, h200, h100, a100, a100-40gb, v100, l40s, a10, l4, t4, rtx4090, rtx3090.
    Default: measure this machine if the task's devices are here, and otherwise h100."""
    network: Text | None = None
    """The network between hosts: Gbit/s per host, or ndr, hdr, 400gbe, 100gbe, 25gbe, 10gbe, 1gbe."""
    speeds: Path | None = None
    """A file of measured speeds, from oarlock doctor --json."""


class PlanSettings(QuestionSettings, Settings):
    """The planner's own settings, with those of the run that it plans."""


WITHOUT_ESTIMATE = (
    *("towers", "rank_shares"),
    *("shared_memory", "workers", "bucket_mb", "compile", "save_in_background", "timeout"),
    *("cuda_graphs", "tf32", "deterministic"),
)
"""Settings that the estimates do not model, so `plan` has no flags for them."""
