"""Print a plan."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.planner.choice import Plan
    from oarlock.planner.costs import Estimate

_PARTS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "a", "working": "+"}
_BAR = 24


def as_json(plan: "Plan") -> list[dict[str, Any]]:
    return [_row(plan, each) for each in plan.estimates]


def _row(plan: "Plan", each: "Estimate") -> dict[str, Any]:
    layout, memory, work = each.variant.layout, each.memory, plan.workload
    # Under --batch-size-per-rank, a layout with fewer data-parallel ranks takes more steps.
    epoch = work.steps_per_epoch and work.steps_per_epoch * work.batch_size / each.batch_size * each.seconds
    epochs = work.total_steps and work.steps_per_epoch and work.total_steps / work.steps_per_epoch
    return {
        **{axis: getattr(layout, axis) for axis in ("dp", "tp", "pp", "zero")},
        "layout": str(layout),
        "batch_size": each.batch_size,
        "micro_batch_size": each.variant.micro_batch_size,
        "activation_checkpointing": each.variant.recomputes,
        **{f"{part}_bytes": round(getattr(memory, part)) for part in (*_PARTS, "model_state", "peak")},
        "zero_paper_bytes": round(each.zero_paper_bytes),
        "traffic_bytes": round(each.traffic),
        "bubble": each.bubble,
        "step_seconds": each.seconds,
        "epoch_seconds": epoch,
        "total_seconds": epoch * epochs
        if epoch and epochs
        else work.total_steps and work.total_steps * each.seconds,
        "tokens_per_second_per_device": work.tokens
        and work.tokens * each.batch_size / each.seconds / plan.hardware.devices,
        "fits": each.fits,
        "chosen": each is plan.chosen,
    }


def _size(count: float) -> str:
    unit, name = next(
        (each for each in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB")
    )
    return f"{count / unit:.{0 if count >= 100 * unit or not count else 1}f} {name}"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    units = ((2 * 86400, 86400, "days"), (7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (0, 1e-3, "ms"))
    unit, name = next((unit, name) for least, unit, name in units if seconds >= least)
    return f"{seconds / unit:,.{0 if seconds >= 100 * unit else 1}f} {name}"


def _bar(row: dict[str, Any], full: float) -> str:
    bar, filled = "", 0.0
    for part, letter in _PARTS.items():
        filled += row[f"{part}_bytes"]
        bar += letter * (min(_BAR + 1, round(filled / full * _BAR)) - len(bar))
    return f"{bar[:_BAR]:<{_BAR}}{'>' if len(bar) > _BAR else '|'}"


def as_text(plan: "Plan", command: str | None) -> str:
    rows, machines, work = as_json(plan), plan.hardware, plan.workload
    full = min(machines.memory, max(row["peak_bytes"] for row in rows))
    wide = max(len(row["layout"]) for row in rows)
    lines = [
        f"Estimates for {work.description}, in {work.precision}, at batch size {rows[0]['batch_size']:,}",
        f"{machines.devices:,} devices of {_size(machines.memory)}, {machines.per_host} a host; "
        f"speeds: {machines.source}",
        f"Bars are of {_size(full)}: {', '.join(f'{letter} {part}' for part, letter in _PARTS.items())}. "
        "r is --activation-checkpointing.",
        "",
        f"  {'layout':<{wide}} {'micro':>6}  {'memory a device':<{_BAR + 1}} {'state':>8} {'peak':>8} {'traffic':>8}"
        f" {'bubble':>6} {'step':>8} {'epoch':>9} {'in all':>10}",
    ]
    for row in rows:
        micro = f"{row['micro_batch_size']}{'r' * row['activation_checkpointing']}"
        sizes = " ".join(f"{_size(row[f'{name}_bytes']):>8}" for name in ("model_state", "peak", "traffic"))
        times = f"{_time(row['step_seconds']):>8} {_time(row['epoch_seconds']):>9} {_time(row['total_seconds']):>10}"
        lines.append(
            f"{'*' if row['chosen'] else ' '} {row['layout']:<{wide}} {micro:>6}  {_bar(row, full)} {sizes}"
            f" {row['bubble']:>6.0%} {times}{'' if row['fits'] else '  does not fit'}"
        )
    if command is None:
        return "\n".join([*lines, "", "No layout is estimated to fit. Add devices, or shorten the samples."])
    speed = next(row["tokens_per_second_per_device"] for row in rows if row["chosen"])
    tokens = f", at an estimated {speed:,.0f} tokens a second a device" if speed else ""
    hosts = " On each host:" if machines.devices > machines.per_host else ""
    return "\n".join(
        [
            *lines,
            "",
            f"* is the plainest layout within 10% of the fastest that fits{tokens}.{hosts}",
            f"  {command}",
        ]
    )
