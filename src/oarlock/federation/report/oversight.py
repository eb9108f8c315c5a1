"""What those who answer for a study look at: alarms, members, privacy, the data check, settings and the audit log."""

import json
import time
from collections import Counter
from typing import Any

from oarlock.errors import listing
from oarlock.federation.metrics import EPSILONS, format_metrics
from oarlock.federation.report import results
from oarlock.federation.report.blocks import (
    MISSING,
    Block,
    Found,
    Row,
    Table,
    Text,
    count,
    metric_text,
    moment,
    number,
    sentence,
    size,
)

_TROUBLE = {
    "not answering",
    "refused",
    "refuses",
    "failed",
    "turned away",
    "left",
    "revoked",
    "invite expired",
}
_DAY, _WARNING_DAYS = 86_400, 30
_MOST_ALARMS = 5
_REFUSALS = {"declined": "did not take part", "refused": "was refused", "denied": "was denied entry"}
_PROTECTED = {"sample_epsilon": "each sample", "update_epsilon": "the whole silo"}


def alarms(found: Found) -> list[str]:
    """Signs that an invite has leaked or that the audit log was changed. The latest for each silo is shown."""
    every, said = found.get("alarms", ()), []
    times, latest = Counter(each["silo"] for each in every), {each["silo"]: each for each in every}
    for silo, each in list(latest.items())[:_MOST_ALARMS]:
        source = f", from {each['address']}" if each.get("address") else ""
        again = f"; {times[silo]:,} times in all" if times[silo] > 1 else ""
        said.append(f"{silo}: {each['reason']} ({moment(each['time'])}{source}{again}).")
    if rest := list(latest)[_MOST_ALARMS:]:
        said.append(f"There are also alarms for {listing(rest, 40)}.")
    if every:
        said.append(
            "Either use of the invite may be an impostor's. Unless the silo confirms both, run oarlock fed revoke, "
            "then oarlock fed renew, and send the new invite by a safer way."
        )
    if fault := (found.get("audit") or {}).get("fault"):
        said.append(sentence(f"The audit log does not verify: {fault}"))
    return said


def certificates(found: Found) -> list[Block]:
    """Warn of certificates that have expired, or soon will."""
    now, said = time.time(), list[Block]()
    ends = {
        name: silo["certificate_expires"]
        for name, silo in found["silos"].items()
        if silo.get("certificate_expires") and silo["state"] != "revoked"
    }
    for is_past, verb, advice in (
        (True, "expired", "Give the silo a new invite with oarlock fed renew."),
        (False, "expiring", "A silo renews its certificate when it connects."),
    ):
        due = [
            f"{name} ({moment(end)})"
            for name, end in sorted(ends.items(), key=lambda each: each[1])
            if (end <= now) == is_past and end <= now + _WARNING_DAYS * _DAY
        ]
        if due:
            noun = f"Certificate{'s' * (len(due) > 1)}"
            said.append(Text(f"{noun} {verb}: {listing(due, results.MOST_NAMES)}.", advice, "bad"))
    return said


def remarks(silo: dict[str, Any]) -> str:
    """Why a silo is in its state, and how it differs from the others."""
    note, setting = silo.get("note") or "", silo.get("setting")
    said = [f"{note} (setting: {setting})".lstrip() if setting else note]
    if silo.get("evaluate_only"):
        said.append("it only evaluates")
    if differences := silo.get("task_differences"):
        said.append(f"its task differs: {'; '.join(differences)}")
    return "; ".join(filter(None, said))


def _needs_attention(silo: dict[str, Any]) -> bool:
    return silo["state"] in _TROUBLE or bool(silo.get("task_differences"))


def troubled_first(found: Found) -> list[tuple[str, dict[str, Any]]]:
    """The silos, with those that need attention first, so that a truncated table still has them."""
    return sorted(found["silos"].items(), key=lambda each: not _needs_attention(each[1]))


def trouble(found: Found) -> list[Block]:
    named = [
        f"{name} ({silo['state'] if silo['state'] in _TROUBLE else 'its task differs'})"
        for name, silo in found["silos"].items()
        if _needs_attention(silo) and silo["state"] != "revoked"
    ]
    return [Text(f"Needs attention: {listing(named, results.MOST_NAMES)}.", tone="bad")] if named else []


def members(found: Found) -> Table:
    rows: list[Row] = [
        [
            name,
            Text(silo["state"], tone="bad" if silo["state"] in _TROUBLE else None),
            f"round {silo['last_counted']}" if silo.get("last_counted") else MISSING,
            remarks(silo) or MISSING,
        ]
        for name, silo in troubled_first(found)
    ]
    return Table(["silo", "state", "last counted", "notes"], rows)


def hardware(found: Found) -> Table:
    def row(name: str, silo: dict[str, Any]) -> Row:
        usage = silo.get("usage") or {}
        return [
            name,
            f"{usage['cpu']:.0f}%" if usage else MISSING,
            f"{size(usage['memory'])} of {size(usage['memory_total'])}" if usage else MISSING,
            MISSING
            if usage.get("gpu") is None
            else f"{usage['gpu']:.0f}%, {size(usage.get('gpu_memory') or 0)}",
            silo.get("layout") or MISSING,
            silo.get("system") or MISSING,
        ]

    return Table(
        ["silo", "CPU", "memory", "GPU", "layout", "system"], [row(*each) for each in troubled_first(found)]
    )


def measures(found: Found) -> list[Block]:
    said: list[Block] = []
    if found.get("measures"):
        said.append(f"Protection: {'; '.join(found['measures'])}.")
    if found.get("settings") and not found["settings"].get("secure_aggregation"):
        said.append("Secure aggregation is off, so the coordinator sees each silo's update.")
    if local := found.get("local_tensors"):
        said.append(f"Kept at each silo and never sent: {count(len(local), 'tensor')} ({listing(local)}).")
    return said


def _account(silo: str, entry: dict[str, Any]) -> Row:
    epsilon, budget = entry["epsilon"], entry.get("budget")
    used = f"{epsilon / budget:.0%} used" if budget and epsilon is not None else ""
    return [
        silo,
        Text("unbounded", "its data was in a run without noise", "bad")
        if epsilon is None
        else Text(number(epsilon), tone="bad" if budget and epsilon > budget else "strong"),
        metric_text(entry, "delta"),
        Text(f"{budget:g}", used) if budget else "none",
        metric_text(entry, "this_run"),
        Text(_PROTECTED.get(entry["name"], entry["name"]), f"noise at the {entry['noise_at']}"),
    ]


def accounts(found: Found) -> list[tuple[str, dict[str, Any]]]:
    """Each silo's epsilons, the highest first."""
    every = {(silo, each["name"]): each for silo, entries in found["privacy"].items() for each in entries}
    # An older silo reports only its totals.
    older = {key: found["settings"].get(f"privacy_{key}") for key in ("delta", "budget")} | {
        "noise_at": "silo"
    }
    for line in results.lines_on(found, None)[::-1]:
        for name in line.keys() & set(EPSILONS):
            for silo, each in line["silos"].items():
                if name in each and (silo, name) not in every:
                    every[silo, name] = older | {"name": name, "epsilon": each[name]}
    spent = [(silo, entry) for (silo, _), entry in every.items()]
    return sorted(spent, key=lambda each: (each[1]["epsilon"] is not None, -(each[1]["epsilon"] or 0)))


def privacy(found: Found) -> list[Block]:
    spent, last, said = accounts(found), results.line_at(found, None) or {}, list[Block]()
    if spent:
        header = ["silo", "epsilon, all runs", "delta", "budget", "epsilon, this run", "protects"]
        said.append(Table(header, [_account(*each) for each in spent]).without_empty_columns())
        said.append(Text("As of each silo's last update in this run; later runs add to it.", tone="faint"))
    # Of its own noise, an older coordinator recorded only this.
    for name in sorted(last.keys() & set(EPSILONS) - {entry["name"] for _, entry in spent}):
        delta = found["settings"].get("privacy_delta")
        said.append(f"The highest of any silo: {format_metrics({name: last[name]})}, at delta {delta}.")
    has_noise = any(found["settings"].get(name) for name in ("sample_noise", "update_noise"))
    if not said and has_noise:
        return ["No silo has reported an epsilon yet."]
    if not said:
        return (
            ["No noise is added, so there is no differential privacy guarantee."] if found["rounds"] else []
        )
    if spent and (rest := sorted(found["privacy"].keys() - dict(spent).keys())):
        names = listing(rest, results.MOST_NAMES)
        said.append(
            f"No update has counted in this run, and so no epsilon is shown, for {names}."
            if has_noise
            else f"No noise, and so no privacy guarantee, for {names}."
        )
    return said


def refusals(found: Found) -> Table:
    """The table of refusals, the latest first. A silo that tries again and again has one row."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for each in found.get("refusals", ())[::-1]:
        alike.setdefault((each["silo"], each["event"], each["reason"], each.get("setting")), []).append(
            each["time"]
        )
    rows: list[Row] = [
        [
            silo or "(unknown)",
            Text(_REFUSALS.get(event, event), f"{len(times):,} times" if len(times) > 1 else ""),
            Text(reason, f"setting: {setting}" if setting else ""),
            moment(times[0]),
        ]
        for (silo, event, reason, setting), times in alike.items()
    ]
    return Table(["silo", "what", "why", "when"], rows)


def findings(found: Found) -> list[Block]:
    """What the data check found, faults first."""
    if not (check := found.get("check")):
        return []
    every = [(each["is_fault"], each["silo"], each["text"]) for each in check["findings"]]
    for silo, step in check["dry_steps"].items():
        if step.get("failure") and not any(step["failure"] in text for _, at, text in every if at == silo):
            every.append((True, silo, f"its dry step failed: {step['failure']}"))
    faults = sum(is_fault for is_fault, _, _ in every)
    outcome = (
        f"{count(faults, 'fault')} and {count(len(every) - faults, 'warning')}" if every else "no problems"
    )
    said: list[Block] = [f"The data check of {moment(check['time'])} found {outcome}."]
    for is_fault, silo, text in sorted(every, key=lambda each: not each[0]):
        whose = f"{silo}: " if silo and not text.startswith((f"{silo} ", f"{silo}:", f"{silo}'")) else ""
        said.append(Text(sentence(whose + text), tone="bad" if is_fault else None))
    return said


def check_tables(found: Found) -> list[Block]:
    if not (check := found.get("check")):
        return []
    said: list[Block] = [Table(check["table"][0], check["table"][1:])] if check["table"] else []
    rows: list[Row] = [
        [silo, Text("failed", tone="bad"), MISSING]
        if step.get("failure")
        else [silo, *(MISSING if step.get(key) is None else number(step[key]) for key in ("loss", "seconds"))]
        for silo, step in check["dry_steps"].items()
    ]
    return [*said, Table(["silo", "loss", "seconds"], rows, "One dry step at each silo")] if rows else said


def _setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def settings(found: Found) -> list[Block]:
    every, given = found.get("settings") or {}, found.get("given", ())
    rows = [["task", found["task"]]] if found.get("task") else []
    rows += [[name, _setting(value)] for name, value in every.items() if name in given]
    rest = [
        f"{name}={_setting(value)}"
        for name, value in sorted(every.items())
        if name not in given and value not in (None, {}, [], ())
    ]
    said: list[Block] = [Table(["setting", "as given"], rows)] if rows else []
    return [*said, Text(f"By default: {', '.join(rest)}", tone="faint")] if rest else said


def audit(found: Found) -> list[Block]:
    if not (log := found.get("audit")) or not log["entries"]:
        return []
    entries = f"{log['entries']:,} entr{'y' if log['entries'] == 1 else 'ies'}"
    head = f"Head: {log['head']}" if log.get("head") else ""
    if log.get("fault"):
        return [
            Text(sentence(f"The audit log has {entries}, and does not verify: {log['fault']}"), head, "bad")
        ]
    return [Text(f"The audit log has {entries}{', and its hash chain is whole' * bool(head)}.", head)]
