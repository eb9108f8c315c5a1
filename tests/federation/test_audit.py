"""The hash chain of the audit log, what each side writes into it, and `fed audit`."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import in_background

from oarlock import BadInput, fed
from oarlock.cli import fed_members
from oarlock.errors import OarlockError
from oarlock.federation import audit
from oarlock.federation.audit import Audit, Verdict, verify

LOG = Path("audit.jsonl")
RELEASED = b'{"format": 1, "time": "2026-01-01T00:00:00+00:00", "event": "invited", "silo": "a"}\n'


def written(count):
    for number in range(count):
        Audit(Path()).write("round", round=number, note="π\n")
    return LOG.read_bytes().splitlines(keepends=True)


@pytest.mark.unit
def test_numbers_that_json_lacks_become_null_at_any_depth():
    Audit(Path()).write("round", losses=[1.0, {"a": float("nan")}, float("inf")])
    assert json.loads(LOG.read_bytes())["losses"] == [1.0, {"a": None}, None]


@pytest.mark.unit
def test_each_chain_value_is_the_sha256_of_the_file_since_the_one_before():
    LOG.write_bytes(RELEASED)
    content, start = b"".join(written(3)), 0
    for entry in Audit(Path()).entries()[1:]:
        end = content.index(entry["chain"].encode())
        assert hashlib.sha256(content[start:end]).hexdigest() == entry["chain"]
        start = end
    assert verify(".") == Verdict(4, entry["chain"], None)


@pytest.mark.unit
def test_any_changed_byte_is_found_on_its_line():
    lines = written(3)
    content = b"".join(lines)
    # Without its last newline, the last entry could be one that a crash cut short.
    for place in range(len(content) - 1):
        LOG.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        found, number = verify("."), content[:place].count(b"\n") + 1
        assert found.entries == number - 1
        assert found.fault.startswith((f"line {number} of", f"one of lines {number} to")), place


@pytest.mark.unit
@pytest.mark.parametrize(
    ("order", "place"),
    [
        ("123", "line 1"),
        ("013", "line 3"),
        ("0213", "line 2"),
        ("01x23", "one of lines 3 to 4"),
        ("0123x", "line 5"),
    ],
)
def test_a_line_that_is_removed_moved_or_added_is_found(order, place):
    lines = dict(zip("0123x", [*written(4), RELEASED], strict=True))
    LOG.write_bytes(b"".join(lines[each] for each in order))
    assert verify(".").fault.startswith(f"{place} of audit.jsonl")


@pytest.mark.unit
def test_the_first_chained_entry_covers_a_released_log(capsys):
    LOG.write_bytes(RELEASED * 2)
    fed_members.audit(Path())
    assert verify(".") == Verdict(2, "", None) and "not chained yet" in capsys.readouterr().out
    LOG.write_bytes(b"".join(written(1)).replace(b'"a"', b'"b"', 1))
    assert verify(".").fault.startswith("one of lines 1 to 3")


@pytest.mark.unit
def test_the_log_goes_on_after_a_crash_at_any_byte(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    first, last = written(2)
    for length in range(len(last)):
        LOG.write_bytes(first + last[:length])
        before = verify(".")
        assert (before.entries, before.fault) == (1 + (length == len(last) - 1), None)
        written(1)
        assert (verify(".").entries, verify(".").fault) == (before.entries + 1, None)


@pytest.mark.unit
def test_a_write_looks_at_the_end_of_the_log_only(monkeypatch):
    written(20)
    seen, chain_in = [], audit._chain_in
    monkeypatch.setattr(audit, "_chain_in", lambda line: seen.append(len(line)) or chain_in(line))
    written(1)
    assert seen == [80]


def test_threads_and_processes_write_one_chain():
    def work():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: Audit(Path()).write("round", round=number), range(30)))

    for process in [in_background(work) for _ in range(3)]:
        process.join()
    assert (verify(".").entries, verify(".").fault) == (90, None)


def test_each_update_that_was_counted_is_one_that_its_silo_logged(federation, capsys):
    made = federation("a,b")
    made.serve("Adder", rounds=2), made.join("a", "Adder"), made.join("b", "Adder", set={"step": 5})
    made.finish()
    fed_members.audit(Path("f"), Path("f-a"), Path("f-b"))
    shown = capsys.readouterr().out
    assert all(verify(each).head in shown for each in ("f", "f-a", "f-b"))
    assert "a: 2 counted updates" in shown and "b: 2 counted updates" in shown
    entries = Audit(Path("f-a")).entries()
    assert (entries[0]["event"], entries[0]["address"]) == ("address", f"localhost:{made.port}")
    assert {"enrol", "join", "offer", "leave"} <= {each.get("request") for each in entries}
    assert json.loads(made.invite("a").read_text())["token"] not in json.dumps(entries)

    theirs = made.audit("round")[0]["silos"]["b"]["update"]
    Audit(Path("f")).write("round", round=3, silos={"a": {"weight": 1, "update": theirs}})
    with pytest.raises(
        OarlockError, match=f"line {verify('f').entries} of f/audit.jsonl counts update .* of a"
    ):
        fed_members.audit(Path("f"), Path("f-a"), Path("f-b"))
    shutil.copytree("f-b", "edited")
    Path("edited", LOG).write_text(Path("f-b", LOG).read_text().replace("localhost", "elsewhere", 1))
    with pytest.raises(OarlockError, match=r"line 1 of edited/audit\.jsonl was changed"):
        fed_members.audit(Path("edited"))

    fed.init("other", "a")
    for folders, complaint in [
        (["nowhere"], "cannot read nowhere/audit.jsonl"),
        (["f-a", "f"], "f-a is not a coordinator's folder"),
        (["other", "f-a"], "f-a is not the folder of a silo of federation"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            audit.audit(*folders)
