"""Print what `oarlock fed status` found."""

from typing import Any

from oarlock.federation.coordinator.records import spelled


def as_text(found: dict[str, Any]) -> str:
    progress = (
        f": {found['algorithm']}, {found['rounds_done']} of {found['rounds']} rounds"
        if found["rounds"]
        else ""
    )
    lines = [found["state"].capitalize() + progress]
    if hindrance := found["hindrance"]:
        lines.append(hindrance[0].upper() + hindrance[1:])
    rows = [("silo", "state", "last counted", "CPU", "memory", "GPU", "layout", "system")]
    rows += [_row(name, silo) for name, silo in found["silos"].items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    lines += [f"{name}: {silo['note']}" for name, silo in found["silos"].items() if silo.get("note")]
    titles = {
        None: "Training",
        "silos": "Validation on the silos",
        "coordinator": "Validation at the coordinator",
    }
    for on, line in {line.get("on"): line for line in found["lines"]}.items():
        lines.append(f"{titles[on]}, round {line['round']}: {spelled(line)}")
    if found["lines"]:
        down, up = (
            sum(line.get(way, 0) for line in found["lines"]) / 1e6 for way in ("bytes_down", "bytes_up")
        )
        lines.append(f"Traffic: {down:,.1f} MB to the silos, {up:,.1f} MB from them")
    if found["page"]:
        lines.append(f"Status page: {found['page']}")
    return "\n".join(lines).rstrip()


def _row(name: str, silo: dict[str, Any]) -> tuple[Any, ...]:
    usage = silo.get("usage") or {}
    return (
        name,
        silo["state"],
        f"round {silo['last_counted']}" if silo.get("last_counted") else "-",
        f"{usage['cpu']:.0f}%" if usage else "-",
        f"{usage['memory'] / 1e9:.1f} GB" if usage else "-",
        "-" if usage.get("gpu") is None else f"{usage['gpu']:.0f}%",
        silo.get("layout") or "-",
        silo.get("system") or "-",
    )
