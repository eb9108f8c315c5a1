"""What a resume does with each setting. The tests fail for a setting that none of these sets has."""

import json
from collections.abc import Set
from typing import Any

from oarlock.config.resolve import as_json, flag, names
from oarlock.config.training import (
    BatchSettings,
    FileSettings,
    HardwareSettings,
    LayoutSettings,
    LinkSettings,
    LoopSettings,
    MachineSettings,
    PrivacySettings,
    Settings,
    StartSettings,
    TaskSettings,
    TrainingSettings,
    Values,
)

OF_THE_LAUNCH = names(FileSettings, MachineSettings, StartSettings) | {
    *("overwrite", "profile"),
    *("nproc", "device", "layout"),
}
"""They say how and where to start. A checkpoint does not hold them."""
OF_THE_JOB = (names(HardwareSettings, LayoutSettings, LinkSettings) | {"wandb"}) - OF_THE_LAUNCH
"""A checkpoint holds them so that a resume can say what differs. It takes over only `OF_COMPRESSION`."""
OF_COMPRESSION = frozenset({"compress", "powersgd_rank", "powersgd_start"})
SAVED = (
    names(TaskSettings, BatchSettings, TrainingSettings, PrivacySettings, LoopSettings)
    - OF_THE_LAUNCH
    - OF_THE_JOB
)
"""A resume takes them from its checkpoint, unless the user sets them again."""
_FIXED = ("seed", "shuffle", "drop_last", "optimizer", "bias_correction", "no_decay")


def conflicts(before: Settings, now: Settings) -> list[str]:
    """The changed settings under which the data position or the optimizer's state would mean nothing."""
    changed = [name for name in _FIXED if getattr(before, name) != getattr(now, name)]
    # AMSGrad's maximum can be dropped, but not made up afterwards.
    return [*changed, "amsgrad"] if now.amsgrad and not before.amsgrad else changed


def spelled(name: str, value: Any) -> str:
    """A setting as it is typed."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"the default {flag(name)}" if value is None else f"{flag(name)} {value}"


def changes(before: Values, now: Values, among: Set[str], kind: type[Settings] = Settings) -> list[str]:
    """Describe each of the settings `among` that differs, with its new value and its old one."""
    old, new = kind(**before), kind(**now)
    found = [
        f"{spelled(name, getattr(new, name))} (was {_shown(getattr(old, name))})"
        for name in sorted(among - {"set"})
        if getattr(old, name) != getattr(new, name)
    ]
    old_arguments = _arguments(before, kind)
    return found + [
        f"--set {key}={text} (was {old_arguments.get(key, 'not set')})"
        for key, text in _arguments(now, kind).items()
        if "set" in among and text != old_arguments.get(key)
    ]


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else str(value)


def _arguments(values: Values, kind: type[Settings]) -> dict[str, str]:
    """As text, since a flag gives "8" where a file gives 8."""
    return {
        key.replace("-", "_"): value if isinstance(value, str) else json.dumps(value)
        for key, value in as_json({"set": values.get("set", {})}, kind)["set"].items()
    }
