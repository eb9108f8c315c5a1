"""Format what `verify`, `plan` and `doctor` found, for the terminal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.planner.costs import Estimate
    from oarlock.planner.search import LayoutPlan

_PARTS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "a", "working": "+"}
_BAR, _MOST_ROWS, _FASTEST_ROWS = 24, 24, 6


def plan_json(plan: "LayoutPlan") -> list[dict[str, Any]]:
    """One dict for each layout, in bytes and seconds."""
    return [_plan_row(plan, each) for each in plan.estimates]


def _plan_row(plan: "LayoutPlan", each: "Estimate") -> dict[str, Any]:
    layout, memory, work = each.variant.layout, each.memory, plan.workload
    # Under --batch-size-per-rank, a layout with fewer data-parallel ranks takes more steps.
    epoch = work.steps_per_epoch and work.steps_per_epoch * work.batch_size / each.batch_size * each.seconds
    epochs = work.total_steps and work.steps_per_epoch and work.total_steps / work.steps_per_epoch
    return {
        **{axis: getattr(layout, axis) for axis in ("dp", "tp", "pp", "cp", "ep", "zero", "shard")},
        "layout": str(layout),
        "batch_size": each.batch_size,
        "micro_batch_size": each.variant.micro_batch_size,
        "activation_checkpointing": each.variant.recomputes,
        "sequence_parallel": each.variant.sequence_parallel,
        "offload": each.variant.offload,
        **{f"{part}_bytes": round(getattr(memory, part)) for part in (*_PARTS, "model_state", "peak")},
        "host_bytes": round(memory.on_host),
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
        "caveat": plan.caveat(each),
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
    """A stacked bar of a layout's memory, with a letter for each part, on a scale of `full` bytes."""
    bar, filled = "", 0.0
    for part, letter in _PARTS.items():
        filled += row[f"{part}_bytes"]
        bar += letter * (min(_BAR + 1, round(filled / full * _BAR)) - len(bar))
    return f"{bar[:_BAR]:<{_BAR}}{'>' if len(bar) > _BAR else '|'}"


def _shown(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of many: the choice, the fastest few, data parallelism alone, and the first with each other set of axes."""
    kinds, kept, firsts = set(), [], []
    for place, row in enumerate(rows):
        kind = tuple(row[axis] > 1 for axis in ("tp", "pp", "cp", "ep"))
        if row["chosen"] or place < _FASTEST_ROWS or not any(kind):
            kept.append(place)
        elif kind not in kinds:
            firsts.append(place)
        kinds.add(kind)
    places = sorted([*kept, *firsts][:_MOST_ROWS])
    return rows if len(rows) <= _MOST_ROWS else [rows[place] for place in places]


def _marks(row: dict[str, Any]) -> dict[str, str]:
    """The letters after its micro-batch size, with the flags that they stand for."""
    marks = {
        "r": row["activation_checkpointing"] and "--activation-checkpointing",
        "s": row["sequence_parallel"] and "--sequence-parallel",
        "o": row["offload"] == "optimizer" and "--offload optimizer",
        "p": row["offload"] == "parameters" and "--offload parameters",
    }
    return {letter: flag for letter, flag in marks.items() if flag}


def plan_text(plan: "LayoutPlan", command: str | None) -> str:
    """The table of layouts, and the command that trains in the chosen one."""
    rows, machines, work = _shown(plan_json(plan)), plan.hardware, plan.workload
    full = min(machines.memory, max(row["peak_bytes"] for row in rows))
    wide = max(len(row["layout"]) for row in rows)
    legend = {letter: flag for row in rows for letter, flag in _marks(row).items()}
    lines = [
        f"Estimates for {work.description}, in {work.precision}, at batch size {rows[0]['batch_size']:,}",
        f"{machines.devices:,} devices of {_size(machines.memory)}, {machines.per_host} a host; "
        f"speeds: {machines.source}",
        f"Bars are of {_size(full)}: {', '.join(f'{letter} {part}' for part, letter in _PARTS.items())}."
        + "".join(f" {letter} is {flag}." for letter, flag in legend.items()),
        "",
        f"  {'layout':<{wide}} {'micro':>6}  {'memory a device':<{_BAR + 1}} {'state':>8} {'peak':>8} {'traffic':>8}"
        f" {'bubble':>6} {'step':>8} {'epoch':>9} {'in all':>10}",
    ]
    for row in rows:
        micro = f"{row['micro_batch_size']}{''.join(_marks(row))}"
        sizes = " ".join(f"{_size(row[f'{name}_bytes']):>8}" for name in ("model_state", "peak", "traffic"))
        times = f"{_time(row['step_seconds']):>8} {_time(row['epoch_seconds']):>9} {_time(row['total_seconds']):>10}"
        lines.append(
            f"{'*' if row['chosen'] else ' '} {row['layout']:<{wide}} {micro:>6}  {_bar(row, full)} {sizes}"
            f" {row['bubble']:>6.0%} {times}{'  ?' * bool(row['caveat'])}{'' if row['fits'] else '  does not fit'}"
        )
    if more := len(plan.estimates) - len(rows):
        lines.append(f"  and {more:,} more layouts; --json lists all, and --layout shows one")
    for caveat in dict.fromkeys(row["caveat"] for row in rows if row["caveat"]):
        lines.append(f"? is chosen only if nothing else fits, and never by --layout auto: {caveat}.")
    if on_host := next((row["host_bytes"] for row in rows if row["chosen"]), 0):
        lines.append(f"For * each device also needs {_size(on_host)} of its host's memory.")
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


def _gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def _speed(measured: dict[str, float]) -> str:
    return f"{measured['latency'] * 1e6:,.0f} µs, {measured['bytes_per_second'] / 1e6:,.0f} MB/s"


def doctor_text(found: dict[str, Any]) -> str:
    """Each machine and link. The caller reports any problems, as an error."""
    lines = []
    for machine in found["machines"]:
        gpu = f" with {_gib(machine['device_memory'])}, NCCL {machine['nccl']}" if machine["nccl"] else ""
        free = machine["shared_memory"]
        shared = "" if free is None else f"{_gib(free)} of shared memory free, "
        lines += [
            f"{machine['name']}: {machine['ranks']} rank(s) from rank {machine['first_rank']}, "
            f"on {machine['device']}{gpu}",
            f"  Python {machine['python']}, torch {machine['torch']}, Oarlock {machine['oarlock']}",
            f"  {machine['cores']} cores, {_gib(machine['memory'])} of memory, {shared}"
            f"interface {machine['interface'] or 'not used'}",
        ]
    lines += [f"Rank 0 to rank {link['peer']}: {_speed(link)}" for link in found["links"]]
    if found["all_reduce"]:
        lines.append(f"All-reduce ({found['transport']}): {_speed(found['all_reduce'])}")
    return "\n".join(lines + ["No problem found."] * (not found["problems"]))
