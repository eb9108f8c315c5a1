"""What the coordinator logs of its callers, what a silo logs of its route, and moving the coordinator."""

import contextlib
import json
import time
from datetime import timedelta
from pathlib import Path

import pytest
import transport_contract as contract
from federations import free_port
from harness import wait_until

from oarlock import BadInput, fed
from oarlock.cli import fed_members
from oarlock.federation.audit import Audit, verify
from oarlock.federation.coordinator import access_log, listening
from oarlock.federation.pki import certificates, membership, redirect
from oarlock.federation.pki.roster import Denied, InviteReused, Roster
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.transport.https.client import HttpsTransport

pytestmark = pytest.mark.unit
MQTT = {"broker": "mqtts://127.0.0.1:1", "bucket": "https://127.0.0.1:2/models"}


def invite_of(silo):
    return membership.read_invite(f"f/invites/{silo}.json")


def logged(event, *fields, folder="f"):
    entries = Audit(Path(folder)).entries()
    return [tuple(each[name] for name in fields) for each in entries if each["event"] == event]


@pytest.fixture
def dial():
    fed.init("f", "a,b", port=free_port())
    with contextlib.ExitStack() as cleanup:

        def authenticated(invite, folder):
            transport = cleanup.enter_context(contextlib.closing(HttpsTransport(invite, Path(folder))))
            transport.authenticate()
            return transport

        yield authenticated


def serving():
    return listening.accepting_silos(contract.auth_in("f"))


def test_a_second_use_of_an_invite_is_an_alarm_whose_advice_works(dial, capsys):
    with serving():
        first = dial(invite_of("a"), "thief")
        for _ in range(2):
            with pytest.raises(Refused, match="has been used"):
                dial(invite_of("a"), "a")
        assert logged("alarm", "silo", "address") == [("a", "127.0.0.1")] and not logged("denied")
        (line,) = capsys.readouterr().out.splitlines()
        assert line.startswith("ALARM") and "oarlock fed revoke f a, then oarlock fed renew f a" in line
        fed.revoke("f", "a"), fed.renew("f", "a")
        assert dial(invite_of("a"), "a").ask("echo", 1)["silo"] == "a"
        with pytest.raises(Refused, match="revoked or replaced"):
            first.ask("echo", 1)
        with pytest.raises(Refused, match="has been used"):
            dial(invite_of("a"), "thief")
    assert len(logged("alarm")) == 2 and verify("f").fault is None


def test_each_denial_is_logged_and_shown_once_with_its_address(dial, capsys):
    fed.renew("f", "b", invite_hours=1e-9)
    with serving():
        member, wrong = dial(invite_of("a"), "a"), invite_of("a").model_copy(update={"token": "guess"})
        attempts = [
            lambda: dial(wrong, "x"),
            lambda: dial(wrong.model_copy(update={"silo": "nobody"}), "x"),
            lambda: dial(invite_of("b"), "b"),
            lambda: member.ask("fail", "denied"),
            lambda: (fed.revoke("f", "a"), member.ask("echo", 1)),
        ]
        for attempt in attempts:
            for _ in range(2):
                with pytest.raises(Refused):
                    attempt()
    assert logged("denied", "silo", "reason") == [
        ("a", "its invite is unknown, revoked or replaced"),
        (None, "its invite is unknown, revoked or replaced"),
        ("b", "its invite has expired"),
        ("a", "because of denied"),
        ("a", "its key was revoked"),
    ]
    assert logged("denied", "address") == [("127.0.0.1",)] * 5
    assert capsys.readouterr().out.count("from 127.0.0.1") == 5


def test_strangers_fill_neither_log_nor_screen_and_crowd_out_no_alarm(monkeypatch):
    said = []
    log = access_log.AccessLog(Path(), said.append)
    for number in range(1000):
        log.denied(Denied("", f"silo-{number % 7}", "unknown"), f"address {number}")
        log.seen("a", f"address {number % 2}")
    log.denied(InviteReused("", "a", "used again", "token"), None)
    assert [len(logged(event, folder=".")) for event in ("denied", "address", "alarm")] == [20, 20, 1]
    assert len(said) == 40 and sum("no more of this kind" in line for line in said) == 2
    monkeypatch.setattr(access_log, "DAY_SECONDS", -1)
    log.denied(Denied("", None, "unknown"), None)
    assert len(logged("denied", folder=".")) == 21


def test_an_address_is_logged_when_it_is_new_and_not_at_each_start(dial):
    for _ in range(2):
        with serving():
            dial(invite_of("a"), "a").ask("echo", 1)
    access_log.AccessLog(Path("f"), print).seen("a", "127.0.0.2")
    assert logged("address", "silo", "address") == [("a", "127.0.0.1"), ("a", "127.0.0.2")]


def test_the_roster_keeps_each_expiry_and_tells_of_a_silo_that_no_longer_dials(dial, monkeypatch, capsys):
    def days_left():
        return round((Roster("f").current().silos["a"].certificate_expires - time.time()) / 86_400)

    monkeypatch.setattr("oarlock.federation.transport.https.server.EXPIRY_SECONDS", 0.02)
    with serving():
        with monkeypatch.context() as patch:
            patch.setattr(certificates, "LIFE", timedelta(days=30))
            dial(invite_of("a"), "a")
            assert days_left() == 30
            patch.setattr(certificates, "LIFE", timedelta(days=-1))
            dial(invite_of("b"), "b")
        transport = dial(invite_of("a"), "a")
        assert days_left() == 365
        with Roster("f").changing() as as_released:
            as_released.silos["a"].certificate_expires = None
        transport.ask("echo", 1)
        assert days_left() == 365
        wait_until(lambda: logged("denied"))
    assert logged("denied", "silo", "reason", "address") == [("b", "its certificate has expired", None)]
    assert "run oarlock fed renew f b" in capsys.readouterr().out
    with pytest.raises(Denied, match="has expired"):
        Roster("f").identify(certificates.as_der(next(Path("b").rglob("certificate.pem")).read_text()))


def test_a_silo_logs_its_proxy_without_the_password_and_nothing_that_could_not_leave(dial, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:hush@127.0.0.1:{(port := free_port())}")
    with pytest.raises(Unreachable):
        dial(invite_of("a"), "a")
    (entry,) = Audit(Path("a")).entries()
    assert entry["proxy"] == f"127.0.0.1:{port}" and "hush" not in json.dumps(entry)


def test_a_request_that_cannot_be_logged_does_not_leave(dial):
    with listening.accepting_silos(auth := contract.auth_in("f")):
        transport = dial(invite_of("a"), "a")
        Path("a/audit.jsonl").unlink(), Path("a/audit.jsonl").mkdir()
        with pytest.raises(RuntimeError, match=r"cannot write a/audit\.jsonl"):
            transport.ask("echo", 1)
    assert not auth.service.asked


def test_a_coordinator_moves_and_every_key_stays(dial, capsys):
    with serving():
        key = dial(old := invite_of("a"), "a").credentials().certificate
    Path("a/silo.json").write_text(json.dumps({"format": 1, "federation": old.federation, "silo": "a"}))
    fed_members.move(Path("f"), host="127.0.0.2", port=(port := free_port()))
    assert capsys.readouterr().out.split()[-2:] == ["--coordinator", f"127.0.0.2:{port}"]
    assert logged("moved", "before", "address") == [(f"localhost:{old.port}", f"127.0.0.2:{port}")]
    with serving():
        for given in (f"127.0.0.2:{port}", None):
            transport = dial(redirect.redirected(old, given, Path("a")), "a")
            assert transport.ask("echo", 1) and transport.credentials().certificate == key
        assert dial(invite_of("b"), "b").ask("echo", 1)["silo"] == "b"
    assert Path("f/invites/b.json").stat().st_mode & 0o777 == 0o600
    membership.move("f", port=1), fed.renew("f", "a")
    assert redirect.redirected(invite_of("a"), None, Path("a")).port == 1


def test_a_federation_moves_to_a_broker_and_back_and_keeps_what_is_not_given():
    fed.init("f", "a", port=1)
    old = invite_of("a")
    Path("ca.pem").write_text(old.authority)
    membership.move("f", **MQTT, region="eu-west-1", ca_file="ca.pem")
    redirect.redirected(old, membership.move("f", broker="mqtts://127.0.0.2:3"), Path("a"))
    moved = redirect.redirected(old, None, Path("a"))
    assert moved == invite_of("a") and moved.mqtt.broker_address() == ("127.0.0.2", 3)
    assert (moved.mqtt.bucket, moved.mqtt.region, moved.mqtt.ca) == (
        MQTT["bucket"],
        "eu-west-1",
        old.authority.strip(),
    )
    with pytest.raises(BadInput, match=r"give --coordinator the address\.json"):
        redirect.redirected(old, "127.0.0.1", Path("a"))
    with pytest.raises(BadInput, match="--host to leave MQTT"):
        membership.move("f", port=5)
    back = redirect.redirected(old, membership.move("f", host="::1"), Path("a"))
    assert (back.host, back.port, back.mqtt) == ("::1", 8443, None)
    assert redirect.redirected(old, membership.move("f", port=5), Path("a")) == invite_of("a")


def test_an_address_is_remembered_in_no_folder_of_another():
    fed.init("f", "a,b", port=1)
    Path("b").mkdir()
    Path("b/silo.json").write_text(json.dumps({"federation": invite_of("b").federation, "silo": "b"}))
    for folder in (Path("f"), Path("b")):
        before = set(folder.iterdir())
        found = redirect.redirected(invite_of("a"), "127.0.0.2", folder)
        assert (found.host, found.port) == ("127.0.0.2", 1) and set(folder.iterdir()) == before


def test_a_wrong_address_is_refused_and_changes_nothing():
    fed.init("f", "a"), fed.init("other", "a"), membership.move("other", port=1)
    before = Path("f/federation.json").read_bytes(), invite_of("a")
    for flags, complaint in [
        ({}, "say where to"),
        ({"port": 0}, "from 1 to 65535"),
        ({"host": "https://localhost"}, "without a scheme"),
        ({"host": "localhost", **MQTT}, "leave out --host"),
        ({"broker": MQTT["broker"]}, "both --broker and --bucket"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            membership.move("f", **flags)
    for given in ("", "https://localhost", "localhost:0", "localhost:65536", "::1", "me:hush@localhost"):
        with pytest.raises(BadInput, match=r"should be HOST\[:PORT\]") as caught:
            redirect.redirected(invite_of("a"), given, Path("a"))
        assert "hush" not in str(caught.value)
    with pytest.raises(BadInput, match="is the address of federation"):
        redirect.redirected(invite_of("a"), "other/address.json", Path("a"))
    assert (Path("f/federation.json").read_bytes(), invite_of("a")) == before and not Path("a").exists()
