"""Invites, certificates, proxies and cut links."""

import http.client
import json
import os
import socket
import stat
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from federations import Adder, passes
from harness import in_background, wait_until
from relay import Relay

import oarlock
from oarlock import fed
from oarlock.federation.pki import certificates, membership
from oarlock.federation.protocol import FileManifest, Refused


def test_an_invite_works_once_and_the_key_stays_in_the_silo(federation):
    made = federation("a,b")
    made.serve("Adder")
    made.transport("a").authenticate()
    (key,) = Path("f-a").glob("identity/*/key.pem")
    assert {
        stat.S_IMODE(path.stat().st_mode) for path in (key, made.invite("a"), Path("f/authority.key"))
    } == {0o600}
    secret = key.read_text().splitlines()[1].encode()
    assert not any(secret in path.read_bytes() for path in Path("f").rglob("*") if path.is_file())
    assert json.loads(made.invite("a").read_text())["token"] not in Path("f/federation.json").read_text()

    # As if the answer had been lost.
    key.with_name("certificate.pem").unlink()
    (again := made.transport("a")).authenticate()
    assert again.ask("plan", {})["rounds"] == 10
    with pytest.raises(Refused, match="has been used"):
        made.transport("a", "elsewhere").authenticate()
    made.change_invite("b", token="guess")
    with pytest.raises(Refused, match="unknown"):
        made.transport("b").authenticate()
    fed.renew("f", "b", invite_hours=1e-9)
    with pytest.raises(Refused, match="has expired; ask for a new one, from oarlock fed renew DIR b"):
        made.transport("b").authenticate()
    assert fed.status("f")["silos"]["b"]["state"] == "invite expired"


def answer(made, identity, method, route, body=b"{}", **headers):
    tls = certificates.tls(membership.Roster(made.folder).current().authority, identity)
    connection = http.client.HTTPSConnection("localhost", made.port, context=tls, timeout=20)
    try:
        connection.request(method, route, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except OSError:
        return None, ""
    finally:
        connection.close()


def identity_in(folder):
    (key,) = Path(folder).glob("identity/*/key.pem")
    return key.with_name("certificate.pem"), key


def test_unknown_and_revoked_certificates_get_nothing_and_requests_have_limits(federation, monkeypatch):
    monkeypatch.setattr("oarlock.federation.transport.https.server.IDLE_SECONDS", 0.6)
    made, other = federation("a,b"), federation("a", folder="other")
    made.serve("Adder"), other.serve("Adder")
    for transport in (made.transport("a"), made.transport("b"), other.transport("a")):
        transport.authenticate()
    fed.revoke("f", "b")
    model = json.loads(Path("f/rounds/0/round.json").read_text())["model"]
    chunk = f"{FileManifest(**model).digest}/0"
    routes = [("GET", f"/v1/models/{chunk}"), ("PUT", f"/v1/updates/{chunk}")]
    routes += [("POST", f"/v1/{name}") for name in ("plan", "join", "order", "offer", "score", "prolong")]
    for identity, status in [(None, 403), (identity_in("f-b"), 403), (identity_in("other-a"), None)]:
        assert {answer(made, identity, *route)[0] for route in routes} == {status}

    mine = identity_in("f-a")
    assert answer(made, mine, "POST", "/v1/plan")[0] == 200
    assert (
        "16,384 bytes at most"
        in answer(made, None, "POST", "/v1/enrol", b"", **{"Content-Length": "20000"})[1]
    )
    assert "bytes at most" in answer(made, mine, "POST", "/v1/join", b"", **{"Content-Length": "99999999"})[1]
    assert "not JSON" in answer(made, mine, "POST", "/v1/join", b"\xff")[1]
    assert "speaks protocol 1" in answer(made, mine, "POST", "/v2/plan")[1]
    tls = certificates.tls(membership.Roster("f").current().authority, None)
    with tls.wrap_socket(
        socket.create_connection(("127.0.0.1", made.port), 20), server_hostname="localhost"
    ) as idle:
        assert idle.recv(1) == b""
    assert "Traceback" not in made.log()


def test_certificates_cover_names_and_addresses_and_a_wrong_or_expired_one_fails_at_once(
    federation, monkeypatch
):
    made, by_address = (
        federation("a,b", host="localhost,127.0.0.1"),
        federation("a", folder="g", host="127.0.0.2"),
    )
    made.serve("Adder"), by_address.serve("Adder", listen=f"127.0.0.1:{by_address.port}")
    made.change_invite("b", host="127.0.0.1")
    made.transport("a").authenticate(), made.transport("b").authenticate()
    by_address.change_invite("a", host="localhost")
    assert by_address.exit_code(by_address.join("a", "Adder")) == 2
    assert "Hostname mismatch" in by_address.log("a")

    with monkeypatch.context() as patch:
        patch.setattr(certificates, "LIFE", timedelta(days=-1))
        (expired := federation("a", folder="old")).serve("Adder")
    with pytest.raises(oarlock.BadInput, match="certificate has expired"):
        expired.transport("a").authenticate()


def test_a_silos_certificate_is_prolonged_in_time_and_an_expired_one_says_what_to_do(federation):
    made = federation("a")
    made.serve("Adder")
    made.transport("a").authenticate()
    certificate, key = identity_in("f-a")
    authority = certificates.Authority(
        certificates.read_key(Path("f/authority.key")), membership.Roster("f").current().id
    )

    def with_days_left(days):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(certificates, "LIFE", timedelta(days=days))
            certificate.write_text(authority.for_silo("a", certificates.read_key(key).public_key()))
        made.transport("a").authenticate()

    with_days_left(30)
    assert certificates.time_left(certificate.read_text()).days > 360
    with pytest.raises(Refused, match=r"certificate has expired.*fed renew"):
        with_days_left(-1)


def test_silos_are_invited_revoked_and_renewed_while_rounds_go_on(federation):
    for number in (1, 3, 4):
        Path(f"a.hold-{number}").touch()
    made = federation("a")
    made.serve("Adder", rounds=5), made.join("a", "Adder", set={"watched": "a"})
    wait_until(lambda: passes("a") == 1)
    fed.invite("f", "b"), fed.invite("f", "never")
    late = made.join("b", "Adder")
    made.wait_for("b has joined")
    Path("a.hold-1").unlink()
    wait_until(Path("f/inbox/3/b.accepted").exists)
    fed.revoke("f", "b")
    Path("a.hold-3").unlink()
    assert made.exit_code(late) == 2 and "revoked" in made.log("b")
    wait_until(lambda: passes("a") == 4)
    fed.renew("f", "b"), made.join("b", "Adder")
    wait_until(lambda: made.log().count("b has joined") == 2)
    Path("a.hold-4").unlink()
    made.finish()
    assert ["".join(line["silos"]) for line in made.rounds()] == ["a", "ab", "a", "a", "ab"]


def test_a_model_that_differs_is_refused_on_both_sides_and_one_identity_runs_once(federation):
    made = federation("a,b")
    made.serve("Adder")
    assert made.exit_code(made.join("a", "Adder", set={"size": 5})) == 2
    assert all("long is F32 [5] where F32 [4] is expected" in log for log in (made.log(), made.log("a")))
    first = made.join("a", "Adder")
    made.wait_for("a has joined")
    second = made.transport("a")
    second.authenticate()
    second.ask("join", {"outline": second.ask("plan", {})["outline"], "system": "", "layout": ""})
    fed.revoke("f", "b")
    assert made.exit_code(first) == 2 and "another process has joined as a" in made.log("a")


@pytest.mark.slow
def test_silos_behind_one_proxy_that_cuts_idle_links_are_told_apart_and_count_once(federation, monkeypatch):
    made = federation("a,b")
    made.serve("Adder", rounds=1)
    monkeypatch.setattr("oarlock.federation.silo.join.HEARTBEAT_SECONDS", 0.6)
    relay = Relay(made.port, proxy=True, idle=0.4)
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:p%40ss@127.0.0.1:{relay.port}")
    made.join("a", "Adder", set={"pause": 2}), made.join("b", "Adder", set={"step": 3})
    with relay:
        assert made.finish()["w"][0, 0] == 2
    assert relay.cuts and list(made.rounds()[0]["silos"]) == ["a", "b"]
    assert all(
        each.startswith(f"CONNECT localhost:{made.port} ") and "Basic dXNlcjpwQHNz" in each
        for each in relay.requests
    )


@pytest.mark.slow
def test_a_transfer_that_is_cut_again_and_again_goes_on_where_it_was(federation, monkeypatch):
    for module in ("protocol", "transport.chunks"):
        monkeypatch.setattr(f"oarlock.federation.{module}.CHUNK_BYTES", 1 << 18)
    made, size = federation("a"), 2_000_000
    made.serve("Adder", rounds=1, set={"size": size})
    relay = Relay(made.port, cut_after=1 << 20)
    made.change_invite("a", port=relay.port)
    made.join("a", "Adder", set={"size": size})
    with relay:
        assert torch.equal(made.finish()["long"], torch.arange(float(size)))
    # It is sent three times: out, back, and out as the final model.
    assert relay.cuts > 20 and relay.bytes < 1.5 * 3 * 4 * size


def test_a_round_contacts_the_coordinator_and_nothing_else(federation):
    def alone(work):
        def guard(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
                address = arguments[1][0] if event in ("socket.connect", "socket.sendto") else arguments[0]
                if address not in ("localhost", "127.0.0.1", "::1"):
                    os._exit(9)

        sys.addaudithook(guard)
        work()

    made = federation("a")
    for work in (
        lambda: fed.serve("f", Adder(), rounds=1),
        lambda: fed.join(made.invite("a"), Adder(step=2)),
    ):
        made.processes.append(in_background(alone, work))
    assert made.finish()["w"][0, 0] == 2
    assert len(list(Path("runs").glob("a-*/model.safetensors"))) == 1


@pytest.mark.long
def test_a_tensor_of_over_2_gigabytes_arrives_intact(federation, monkeypatch):
    monkeypatch.setattr("oarlock.federation.coordinator.sessions.DEAD_AFTER", 20.0)
    made, size = federation("a"), 2**29 + 2**23
    made.serve("Adder", rounds=1, set={"size": size}), made.join("a", "Adder", set={"size": size})
    try:
        weights = made.finish()
        assert weights["w"][0, 0] == 1
        assert torch.equal(weights["long"], torch.from_numpy(Adder(size=size).arrays()["long"]))
    finally:
        for path in Path().rglob("*.safetensors"):
            path.unlink()
