"""The audit log, audit.jsonl, which the coordinator and each silo keep in their folders.

An entry's last field, `chain`, is the SHA-256 of all bytes of the file from the previous entry's `chain` value up to
its own. So it also covers lines that have none: those of an older Oarlock, and one that a crash cut short.

The chain has no key. It shows an edit unless all later entries were rewritten or removed too, and that changes the
head, which is the last entry's `chain`.
"""

import fcntl
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from oarlock.checkpoint.files import writing
from oarlock.errors import BadInput
from oarlock.federation.protocol import printable
from oarlock.federation.stored import FORMAT, JsonLine, read_lines
from oarlock.strict_json import with_nulls

LOG = "audit.jsonl"
_CHAIN = re.compile(rb', "chain": "([0-9a-f]{64})"\}\n?\Z')
_TAIL_BYTES = 80
_NO_BYTES = hashlib.sha256().hexdigest()


class Audit:
    """Appends to a folder's audit log. Any number of threads and processes may do so at once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG

    def write(self, event: str, **details: Any) -> None:
        """Append an entry, which is on the disk when this returns."""
        with writing(self.path), self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                now = datetime.now(UTC).isoformat(timespec="seconds")
                entry = json.dumps(with_nulls({"format": FORMAT, "time": now, "event": event, **details}))
                uncovered = _since_last_chain(file)
                is_cut_short = bool(uncovered) and not uncovered.endswith(b"\n")
                start = b"\n" * is_cut_short + entry[:-1].encode() + b', "chain": "'
                file.write(start + hashlib.sha256(uncovered + start).hexdigest().encode() + b'"}\n')
                file.flush()
            finally:
                # Closing would not unlock it while a process that was forked meanwhile lives.
                fcntl.flock(file, fcntl.LOCK_UN)
            os.fsync(file.fileno())

    def entries(self) -> list[JsonLine]:
        return read_lines(self.path)


def _chain_in(line: bytes) -> re.Match[bytes] | None:
    return _CHAIN.search(line, max(0, len(line) - _TAIL_BYTES))


def _since_last_chain(file: BinaryIO) -> bytes:
    """The file from its last `chain` value on. All of it is read only if the last line has none."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    if found := _chain_in(tail := file.read()):
        return tail[found.start(1) :]
    file.seek(0)
    parts: list[bytes] = []
    for line in file:
        if found := _chain_in(line):
            parts = [line[found.start(1) :]]
        else:
            parts.append(line)
    return b"".join(parts)


@dataclass(frozen=True)
class Verdict:
    """What a check of one audit log found."""

    entries: int
    """How many entries it has, or how many come before the fault."""
    head: str
    """The last sound entry's `chain`, or empty if none has one."""
    fault: str | None
    """Names the first bad line."""


def _lines(path: Path) -> Iterator[tuple[int, bytes, JsonLine | None]]:
    """Each line's number, its bytes, and its entry if it is one."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = None
                yield number, line, entry if isinstance(entry, dict) else None
    except OSError as error:
        raise BadInput(
            f"cannot read {path}: {error.strerror}; name the folder of a coordinator or of a silo"
        ) from None


def verify(folder: str | os.PathLike[str]) -> Verdict:
    """Check the chain of a folder's audit log."""
    path = Path(folder).expanduser() / LOG
    digest, head, entries, sound_entries, sound_lines, whole_lines = hashlib.sha256(), "", 0, 0, 0, 0
    for number, line, entry in _lines(path):
        entries += entry is not None
        whole_lines += line.endswith(b"\n")
        if not (found := _chain_in(line)):
            digest.update(line)
            continue
        digest.update(line[: found.start(1)])
        if digest.hexdigest() != found[1].decode():
            place = f"line {number}"
            if number > sound_lines + 1:
                place = f"one of lines {sound_lines + 1} to {number}"
            fault = f"{place} of {path} was changed or added, or a line before it was removed"
            return Verdict(sound_entries, head, fault)
        head, sound_entries, sound_lines = found[1].decode(), entries, number
        digest = hashlib.sha256(line[found.start(1) :])
    if head and whole_lines > sound_lines:
        fault = (
            f"line {sound_lines + 1} of {path} is not chained: it was edited, or an older Oarlock added it"
        )
        return Verdict(sound_entries, head, fault)
    return Verdict(entries, head, None)


@dataclass(frozen=True)
class Findings:
    """What `audit` found."""

    logs: dict[Path, Verdict]
    """The verdict on each folder's log."""
    matched: dict[str, int]
    """For each silo whose folder was given, how many of its counted updates are in its own log."""
    faults: list[str]
    """Broken chains, and updates that were counted and not sent. Empty if all is well."""


def audit(folder: str | os.PathLike[str], /, *silo_folders: str | os.PathLike[str]) -> Findings:
    """Verify the audit log of each folder.

    Given a coordinator's folder and silos' folders, also check that each update which the coordinator counted from
    one of those silos is one that the silo logged as sent.
    """
    first, *others = (Path(each).expanduser() for each in (folder, *silo_folders))
    logs = {each: verify(each) for each in (first, *others)}
    faults = [each.fault for each in logs.values() if each.fault]
    if not others:
        return Findings(logs, {}, faults)
    sent = _updates_sent(first, others)
    matched = dict.fromkeys(sent, 0)
    for number, _, entry in _lines(first / LOG):
        # An entry without a chain is from an Oarlock whose silos kept no log.
        if not (entry and entry.get("event") == "round" and "chain" in entry):
            continue
        if not isinstance(counted := entry.get("silos"), dict):
            continue
        for silo, source in counted.items():
            update = str(source.get("update") if isinstance(source, dict) else source)
            if silo not in sent or update == _NO_BYTES:
                continue
            if update in sent[silo]:
                matched[silo] += 1
            else:
                fault = (
                    f"line {number} of {first / LOG} counts update {update[:16]} of {silo} in round "
                    f"{entry.get('round')}, and the log of {silo} does not have it as sent"
                )
                faults.append(printable(fault))
    return Findings(logs, matched, faults)


def _updates_sent(coordinator: Path, folders: Sequence[Path]) -> dict[str, set[str]]:
    """The digests of the files that each silo sent. A silo may have had several folders."""
    # The roster's module imports this one.
    from oarlock.federation.pki.roster import ROSTER, Roster

    if not (coordinator / ROSTER).is_file():
        raise BadInput(f"{coordinator} is not a coordinator's folder; name that first, and then the silos'")
    federation, sent = Roster(coordinator).current(), defaultdict[str, set[str]](set)
    for folder in folders:
        entries = [entry for _, _, entry in _lines(folder / LOG) if entry]
        silo = next(
            (str(each.get("silo")) for each in entries if each.get("federation") == federation.id), ""
        )
        if silo not in federation.silos or (folder / ROSTER).exists():
            raise BadInput(
                f"{folder} is not the folder of a silo of federation {federation.id}; name a silo's --output-dir"
            )
        sent[silo] |= {str(each.get("update")) for each in entries if each.get("event") == "sent"}
    return sent
