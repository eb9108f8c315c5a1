"""MQTT with S3: restarts, cut links, old objects, and a broker and a bucket that do not behave."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import brokers
import pytest
import torch
import transport_contract as contract
from federations import EXACT, Federation, Site, passes, plain_federation
from harness import difference, wait_until
from relay import Relay

from oarlock import BadInput, fed
from oarlock.federation.coordinator import listening
from oarlock.federation.pki import certificates, membership
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.silo import join

envelopes = pytest.importorskip("oarlock.federation.transport.mqtt.envelopes")
pytestmark = pytest.mark.slow


@pytest.fixture
def services(monkeypatch):
    brokers.services().log_in(monkeypatch)
    return brokers.services()


class OnMqtt(Federation):
    def __init__(self, silos, options):
        self.folder, self.processes = Path("f"), []
        fed.init("f", silos, **options)
        self.id = membership.Roster("f").current().id

    def reroute(self, silo, **changes):
        self.change_invite(silo, mqtt=json.loads(self.invite(silo).read_text())["mqtt"] | changes)


@pytest.fixture
def on_mqtt(services):
    with contextlib.ExitStack() as cleanup:
        yield lambda silos: cleanup.enter_context(contextlib.closing(OnMqtt(silos, services.options())))


@pytest.fixture
def connected(on_mqtt):
    """In this process: a federation, a known service that answers for it, and a silo's transport."""
    made, auth = on_mqtt(f"{contract.SILO},other"), contract.auth_in("f")
    transport = join.transport_for(membership.read_invite(made.invite(contract.SILO)), Path("silo"))
    with listening.accepting_silos(auth), contextlib.closing(transport):
        yield made, auth.service, transport


def heard_until(heard, topic, kind):
    """All messages up to the first of that kind on such a topic."""
    messages = [heard.get(timeout=20)]
    while not (topic in messages[-1][0] and messages[-1][1][1:2] == kind):
        messages.append(heard.get(timeout=20))
    return messages


@pytest.mark.slow
def test_mqtt_gives_the_model_of_plain_pytorch(on_mqtt):
    made = on_mqtt("a,b")
    made.serve("Site", rounds=2, **EXACT)
    made.join("a", "Site", set={"site": 1}), made.join("b", "Site", set={"site": 2}, nproc=2)
    assert difference(made.finish(), plain_federation([Site(1), Site(2)], 2)) < 1e-12


def test_restarts_of_the_broker_and_the_coordinator_lose_nothing_and_leave_no_object(on_mqtt, services):
    made, size = on_mqtt("a,b"), {"size": 100_000}
    Path("a.hold-1").touch(), Path("a.hold-2").touch()
    coordinator = made.serve("Adder", rounds=3, set=size)
    (
        made.join("a", "Adder", set=size | {"watched": "a"}),
        made.join("b", "Adder", set=size | {"step": 3, "watched": "b"}),
    )
    wait_until(lambda: passes("a") == 1 and Path("f/inbox/1/b.accepted").exists())
    services.kill_broker()
    try:
        Path("a.hold-1").unlink()
        made.wait_for("lost the broker")
        wait_until(lambda: list(Path("f-a").glob("run-*/rounds/1/offer.json")))
    finally:
        services.start_broker()
    wait_until(lambda: passes("a") == 2)
    made.kill(coordinator)
    for key in (f"trials/oarlock-{made.id}/a/left-by-a-crash", f"trials/oarlock-{made.id}-not-ours/kept"):
        services.s3.put_object(Bucket="models", Key=key, Body=b"old")
    Path("a.hold-2").unlink()
    made.serve("Adder")
    assert made.finish()["w"][0, 0] == 6 and (passes("a"), passes("b")) == (3, 3)
    assert [list(line["silos"]) for line in made.rounds()] == [["a", "b"]] * 3
    assert not services.objects(made.id) and services.objects(f"{made.id}-not-ours")
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert not any(
        brokers.LOGIN[name].encode() in written for name in ("OARLOCK_MQTT_PASSWORD", "OARLOCK_S3_SECRET_KEY")
    )


def test_links_that_are_cut_in_the_middle_of_an_upload_lose_nothing(on_mqtt, services, monkeypatch):
    for module in ("protocol", "transport.chunks"):
        monkeypatch.setattr(f"oarlock.federation.{module}.CHUNK_BYTES", 1 << 18)
    made, size = on_mqtt("a"), 500_000
    # Every third chunk is cut short, whichever way it goes.
    bucket, broker = (
        Relay(services.bucket_port, cut_after=650_000),
        Relay(services.broker_port, cut_after=40_000),
    )
    made.reroute(
        "a",
        broker=f"mqtts://127.0.0.1:{broker.port}",
        bucket=f"https://127.0.0.1:{bucket.port}/models/trials",
    )
    (
        made.serve("Adder", rounds=1, set={"size": size}),
        made.join("a", "Adder", set={"size": size, "watched": "a"}),
    )
    with bucket, broker:
        weights = made.finish()
    assert torch.equal(weights["long"], torch.arange(float(size))) and weights["w"][0, 0] == 1
    assert passes("a") == 1 and bucket.cuts >= 8 and broker.cuts and bucket.bytes < 2 * 3 * 4 * size
    assert not services.objects(made.id)


def test_objects_go_once_they_are_read_and_orphans_while_the_run_goes_on(request, services, monkeypatch):
    monkeypatch.setattr("oarlock.federation.transport.mqtt.server.SWEEP_SECONDS", 0.05)
    made, _, transport = request.getfixturevalue("connected")
    transport.authenticate()
    services.s3.put_object(Bucket="models", Key=(orphan := f"trials/oarlock-{made.id}/a/orphan"), Body=b"old")
    assert transport.ask("echo", "x" * 200_000) and services.objects(made.id) == [orphan]
    monkeypatch.setattr("oarlock.federation.transport.mqtt.server.OBJECT_SECONDS", 0.1)
    wait_until(lambda: not services.objects(made.id))


@pytest.mark.parametrize("way", ["request", "answer"])
def test_the_bucket_can_neither_read_nor_change_an_object(connected, way, monkeypatch):
    _, service, transport = connected
    transport.authenticate()
    put, stored, content = envelopes.S3Bucket.put, [], "confidential " * 10_000

    def changed(bucket, name, body):
        stored.append(body)
        put(bucket, name, body[:99] + bytes([body[99] ^ name.endswith(way)]) + body[100:])

    with (
        monkeypatch.context() as patch,
        pytest.raises(Refused, match="not the one that its sender signed") as caught,
    ):
        patch.setattr(envelopes.S3Bucket, "put", changed)
        transport.ask("echo", content)
    assert caught.value.reason == "again" and service.asked == ["echo"] * (way == "answer")
    assert stored and not any(b"confidential" in body for body in stored)
    assert transport.ask("echo", content)["content"] == content


def test_the_broker_reads_no_token_and_what_it_plays_again_does_nothing(connected, services):
    made, service, transport = connected
    with services.tapped(made.id) as (tap, heard), ThreadPoolExecutor(1) as pool:
        transport.authenticate(), transport.ask("echo", "confidential")
        recorded = heard_until(heard, "down", envelopes.ANSWER) + heard_until(heard, "down", envelopes.ANSWER)
        token = membership.read_invite(made.invite(contract.SILO)).token.encode()
        assert not any(token in packet or b"confidential" in packet for _, packet in recorded)

        instruction = pool.submit(transport.ask, "order", {})
        waiting = envelopes.parts_of(heard_until(heard, "up", envelopes.REQUEST)[-1][1])[2]
        for topic, packet in recorded:
            tap.publish(topic, packet)
            tap.publish(topic, packet[:2] + waiting + packet[34:])
            tap.publish(topic, packet[:40])
            tap.publish(topic.replace(contract.SILO, "other"), packet)
        tap.publish(f"oarlock/{made.id}/end", envelopes.packet(envelopes.NOTICE))
        heard_until(heard, "end", envelopes.NOTICE)
        transport.ask("announce", {})
        assert instruction.result()["do"] == "anything"
    assert (
        sorted(service.asked) == ["announce", "echo", "order", "order"] and len(made.audit("enrolled")) == 1
    )


def drained(tap, heard, made):
    """All messages so far. The broker keeps one client's in order."""
    tap.publish(f"oarlock/{made.id}/end", envelopes.packet(envelopes.NOTICE))
    return heard_until(heard, "end", envelopes.NOTICE)


def test_only_a_new_notice_of_the_coordinator_makes_a_silo_ask_again(connected, services):
    made, service, transport = connected
    transport.authenticate()
    name, topic = os.urandom(32), f"oarlock/{made.id}/notice"

    def notice_of(party):
        signature = envelopes.signed(party, envelopes.notice_context(made.id, name), "")
        return envelopes.packet(envelopes.NOTICE, name, signature)

    genuine = notice_of(membership.Roster("f").coordinator_credentials())
    with services.tapped(made.id) as (tap, heard), ThreadPoolExecutor(1) as pool:
        instruction = pool.submit(transport.ask, "order", {})
        wait_until(lambda: "order" in service.asked)
        tap.publish(topic, genuine)
        with pytest.raises(Unreachable, match="has left the broker"):
            instruction.result()
        instruction = pool.submit(transport.ask, "order", {})
        wait_until(lambda: service.asked.count("order") == 2)
        name, renamed = os.urandom(32), genuine[:2] + os.urandom(32) + genuine[34:]
        for packet in (genuine, renamed, notice_of(transport.credentials()), b"\1N", b"\2N"):
            tap.publish(topic, packet)
        drained(tap, heard, made)
        transport.ask("announce", {})
        assert instruction.result()["do"] == "anything"


def test_unsigned_hellos_get_few_answers_and_keep_no_silo_out(connected, services, monkeypatch):
    monkeypatch.setattr("oarlock.federation.transport.mqtt.server.UNSIGNED_SECONDS", 1e9)
    made, _, transport = connected
    with services.tapped(made.id) as (tap, heard):
        for silo in [contract.SILO, "nobody"] * 50:
            tap.publish(f"oarlock/{made.id}/up/{silo}", envelopes.packet(envelopes.HELLO, os.urandom(32)))
        messages = drained(tap, heard, made)
        # One hello with the invite's token, and then one with the key.
        transport.authenticate()
        transport._give_up("as after a cut link")
        assert transport.ask("echo", 1)["content"] == 1
        messages += drained(tap, heard, made)
        for topic, packet in messages:
            if packet[1:2] == envelopes.HELLO and packet[34:]:
                tap.publish(topic, packet)
        messages += drained(tap, heard, made)
        transport.ask("echo", 2)
        messages += drained(tap, heard, made)
    welcomed = [topic for topic, packet in messages if packet[1:2] == envelopes.WELCOME]
    assert welcomed == [f"oarlock/{made.id}/down/{contract.SILO}"] * (20 + 2)


def test_a_silo_heeds_the_unsigned_notices_of_a_released_coordinator(connected, services, monkeypatch):
    made, service, transport = connected
    signed = envelopes.signed
    monkeypatch.setattr(
        envelopes, "signed", lambda own, why, text, *rest: signed(own, why, text.strip(), *rest)
    )
    transport.authenticate()
    with services.tapped(made.id) as (tap, _), ThreadPoolExecutor(1) as pool:
        instruction = pool.submit(transport.ask, "order", {})
        wait_until(lambda: "order" in service.asked)
        tap.publish(f"oarlock/{made.id}/notice", envelopes.packet(envelopes.NOTICE))
        with pytest.raises(Unreachable, match="has left the broker"):
            instruction.result()


def test_only_a_members_own_signature_reaches_the_service(connected):
    made, service, transport = connected
    transport.authenticate()
    own, stranger = transport.credentials(), certificates.new_key(Path("stranger.key"))
    look_alike = certificates.Authority(stranger, made.id).for_silo(contract.SILO, stranger.public_key())
    with contextlib.closing(
        join.transport_for(membership.read_invite(made.invite("other")), Path("other"))
    ) as other:
        other.authenticate()
    for forged in (
        None,
        Credentials(stranger, own.certificate, own.authority),
        Credentials(stranger, look_alike, own.authority),
        other.credentials(),
    ):
        transport._identity.credentials = forged
        with pytest.raises(Refused, match="certificate is unknown"):
            transport.ask("echo", {})
    transport._identity.credentials = own
    fed.revoke("f", contract.SILO)
    with pytest.raises(Refused, match="revoked"):
        transport.ask("echo", {})
    assert not service.asked
    assert [(each["silo"], each["reason"]) for each in made.audit("denied")] == [
        (None, "it has no valid certificate"),
        (contract.SILO, "its key was revoked"),
    ]


def test_a_silo_tells_nothing_to_a_member_that_poses_as_the_coordinator(on_mqtt, services, monkeypatch):
    monkeypatch.setattr("oarlock.federation.transport.mqtt.client._HELLO_SECONDS", 1.0)
    made, key = on_mqtt("a"), certificates.new_key(Path("member.key"))
    authority = certificates.Authority(certificates.read_key(Path("f/authority.key")), made.id)
    member = Credentials(key, authority.for_silo("coordinator", key.public_key()), "")
    transport = join.transport_for(membership.read_invite(made.invite("a")), Path("silo"))
    with services.tapped(made.id) as (tap, heard), contextlib.closing(transport):

        def pose():
            name = envelopes.parts_of(heard.get(timeout=20)[1])[2]
            welcome = envelopes.signed(member, envelopes.welcome_context(made.id, name), "09" * 32)
            tap.publish(f"oarlock/{made.id}/down/a", envelopes.packet(envelopes.WELCOME, name, welcome))

        threading.Thread(target=pose).start()
        with pytest.raises(Unreachable, match="lacked the valid signature"):
            transport.authenticate()
        assert heard.get()[1][1:2] == envelopes.WELCOME and heard.empty()


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("OARLOCK_MQTT_PASSWORD", "wrong", "refuses this login; check OARLOCK_MQTT_USER"),
        ("OARLOCK_S3_SECRET_KEY", "wrong", "SignatureDoesNotMatch.*check OARLOCK_S3_ACCESS_KEY"),
        ("OARLOCK_S3_SECRET_KEY", "", "set OARLOCK_S3_ACCESS_KEY and OARLOCK_S3_SECRET_KEY"),
        ("ca_file", None, "is not trusted.*--ca-file"),
        ("bucket", "absent", "there is no bucket absent"),
    ],
)
def test_a_wrong_login_authority_or_bucket_fails_at_once_on_both_sides(
    services, variable, value, complaint, monkeypatch
):
    options = services.options()
    if variable == "bucket":
        options["bucket"] = options["bucket"].replace("models", value)
    elif variable == "ca_file":
        options["ca_file"] = brokers.authority_in(Path())
    else:
        monkeypatch.setenv(variable, value)
    (invite,) = fed.init("f", "a", **options)
    with pytest.raises(BadInput, match=complaint), listening.accepting_silos(contract.auth_in("f")):
        pytest.fail("it serves")
    with (
        pytest.raises(BadInput, match=complaint),
        contextlib.closing(join.transport_for(membership.read_invite(invite), Path("silo"))) as transport,
    ):
        transport.authenticate()


def test_the_settings_of_other_aws_programs_and_proxies_have_no_effect(request, services, monkeypatch):
    Path("aws-config").write_text("not a file that boto3 could read")
    with Relay(services.bucket_port) as elsewhere:
        for name in (
            "AWS_ENDPOINT_URL",
            "AWS_ENDPOINT_URL_S3",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "HTTPS_PROXY",
        ):
            monkeypatch.setenv(name, f"http://127.0.0.1:{elsewhere.port}")
        for name in (
            "AWS_CONFIG_FILE",
            "AWS_SHARED_CREDENTIALS_FILE",
            "AWS_PROFILE",
            "AWS_DEFAULTS_MODE",
            "AWS_CA_BUNDLE",
        ):
            monkeypatch.setenv(name, "aws-config")
        (transport := request.getfixturevalue("connected")[2]).authenticate()
        assert len(transport.ask("echo", "x" * 200_000)["content"]) == 200_000 and not elsewhere.bytes
