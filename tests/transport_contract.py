"""What every transport promises, as checks that a silo runs against a coordinator service whose answers are known.

Run as a program under mpirun, rank 1 writes the outcomes to outcomes.json.
"""

import contextlib
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from oarlock.federation.audit import Audit, verify
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.pki import membership
from oarlock.federation.pki.signatures import signer_of
from oarlock.federation.protocol import CHUNK_BYTES, FileManifest, Refused
from oarlock.federation.transport import chunks

SILO = "silo-1"
CONTENT = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)


class KnownService:
    """None of its requests but "order" is one of the real service's, so a transport cannot depend on those."""

    def __init__(self, folder):
        self.listeners, self.asked, self._folder = [], [], Path(folder)
        self._has_work, self._released, self._stalled = False, threading.Event(), threading.Event()
        self._file, self._sent = self._folder / "outgoing", []
        self._file.write_bytes(CONTENT)
        self._manifest = chunks.manifest_of(self._file)

    def answer(self, silo, session, request, content):
        self.asked.append(request)
        return getattr(self, f"_{request}")(content) | {"silo": silo, "session": session}

    def _echo(self, content):
        return {"content": content}

    def _fail(self, reason):
        raise Refused(reason, f"because of {reason}")

    def _order(self, _content):
        return {"do": "anything" if self._has_work else "wait"}

    def _heartbeat(self, _content):
        return {"stalled": self._stalled.is_set()}

    def _announce(self, _content):
        self._has_work = True
        for listener in self.listeners:
            listener()
        return {}

    def _stall(self, _content):
        self._stalled.set()
        return {"released": self._released.wait(20)}

    def _release(self, _content):
        self._released.set()
        return {}

    def _facts(self, _content):
        federation = membership.Roster(self._folder).current()
        known = {"parcel": self._manifest.model_dump(), "sent": self._sent, "asked": self.asked}
        return known | {"authority": federation.authority, "key": federation.silos[SILO].key}

    def _expect(self, manifest):
        self._incoming = chunks.IncomingFile(self._folder / "incoming", FileManifest(**manifest))
        return {"next": self._incoming.next_chunk}

    def chunk_to_send(self, silo, session, digest, chunk):
        if digest != self._manifest.digest:
            raise Refused("stale", "no such file")
        self._sent.append(chunk)
        return self._file, *self._manifest.span(chunk)

    def chunk_to_receive(self, silo, session, digest, chunk):
        assert digest == self._incoming.manifest.digest
        return self._incoming.begin(chunk)


def auth_in(folder):
    return Authenticator(KnownService(folder), membership.Roster(folder), print)


def any_request_passes_unchanged_and_the_service_learns_who_asks(transport, _folder):
    contents = [None, {"π": [1.5, 2**62, "\n"]}, "x" * 90_000, "y" * 1_000_000]
    answers = [transport.ask("echo", content) for content in contents]
    assert [answer["content"] for answer in answers] == contents
    ((silo, session),) = {(answer["silo"], answer["session"]) for answer in answers}
    assert silo == SILO and session


def each_refusal_keeps_its_reason_and_its_words(transport, _folder):
    for reason in ("denied", "invalid", "rejoin", "stale", "update", "again"):
        with pytest.raises(Refused, match=f"^because of {reason}$") as caught:
            transport.ask("fail", reason)
        assert caught.value.reason == reason


def _asking(transport, *request):
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(transport.disconnect)
        return transport.ask(*request)


def threads_get_their_own_answers(transport, _folder):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: _asking(transport, "echo", n)["content"], range(24))) == list(
            range(24)
        )


def a_slow_request_holds_up_no_other(transport, _folder):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(_asking, transport, "stall", {})
        while not transport.ask("heartbeat", {})["stalled"]:
            assert not slow.done()
        transport.ask("release", {})
        assert slow.result()["released"]


def an_instruction_to_wait_is_held_until_there_is_news(transport, _folder):
    with ThreadPoolExecutor(1) as pool:
        instruction = pool.submit(_asking, transport, "order", {})
        while "order" not in transport.ask("facts", {})["asked"]:
            assert not instruction.done()
        transport.ask("announce", {})
        assert instruction.result(5)["do"] == "anything"


def waiting_takes_no_processor(transport, _folder):
    transport.ask("echo", {})
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


def the_silo_signs_with_a_key_that_the_service_knows(transport, _folder):
    own, facts = transport.credentials(), transport.ask("facts", {})
    signer = signer_of("test", b"words", own.sign("test", b"words"), own.certificate, facts["authority"])
    assert (signer.name, signer.fingerprint, own.authority) == (SILO, facts["key"], facts["authority"])
    assert transport.ask("prolong", {})["certificate"] not in ("", own.certificate)


def a_download_goes_on_after_its_last_whole_chunk(transport, folder):
    (path := folder / "model").write_bytes(CONTENT[: CHUNK_BYTES + 100])
    transport.fetch(FileManifest(**transport.ask("facts", {})["parcel"]), path)
    assert path.read_bytes() == CONTENT and transport.ask("facts", {})["sent"] == [1, 2]
    with pytest.raises(Refused, match="no such file"):
        transport.fetch(FileManifest(bytes=1, chunks=["0" * 64]), folder / "unknown")


def an_upload_refuses_a_wrong_chunk_and_goes_on_from_there(transport, folder):
    (path := folder / "update").write_bytes(CONTENT)
    manifest = chunks.manifest_of(path)
    transport.ask("expect", manifest.model_dump())
    path.write_bytes(CONTENT[:-1] + bytes([CONTENT[-1] ^ 1]))
    with pytest.raises(Refused, match="chunk 2 does not match"):
        transport.send(manifest, path, 0)
    path.write_bytes(CONTENT)
    assert transport.ask("expect", manifest.model_dump())["next"] == 2
    transport.send(manifest, path, 2)
    assert transport.ask("expect", manifest.model_dump())["next"] == 3


def the_silo_logs_all_that_it_sends(transport, folder):
    (path := folder / "logged").write_bytes(CONTENT[::-1][: CHUNK_BYTES + 1])
    manifest = chunks.manifest_of(path)
    transport.ask("expect", manifest.model_dump())
    start = len(Audit(folder).entries())
    transport.send(manifest, path, 0)
    transport.ask("heartbeat", {}), transport.ask("heartbeat", [1])
    transport.ask("echo", "words")
    update, request = Audit(folder).entries()[start:]
    assert (update["event"], update["update"], update["bytes"]) == ("sent", manifest.digest, CHUNK_BYTES + 1)
    assert (request["request"], request["bytes"]) == ("echo", 7)
    assert request["sha256"] == hashlib.sha256(b'"words"').hexdigest()
    polls = hashlib.sha256(b"heartbeat {}\nheartbeat [1]\n").hexdigest()
    assert request["polls"] == {"count": 2, "bytes": 5, "sha256": polls}
    assert Audit(folder).entries()[0]["address"] == transport.address and verify(folder).fault is None


CHECKS = [
    any_request_passes_unchanged_and_the_service_learns_who_asks,
    each_refusal_keeps_its_reason_and_its_words,
    threads_get_their_own_answers,
    a_slow_request_holds_up_no_other,
    an_instruction_to_wait_is_held_until_there_is_news,
    waiting_takes_no_processor,
    the_silo_signs_with_a_key_that_the_service_knows,
    a_download_goes_on_after_its_last_whole_chunk,
    an_upload_refuses_a_wrong_chunk_and_goes_on_from_there,
    the_silo_logs_all_that_it_sends,
]


def outcomes_on(transport, folder):
    """For each check, its failure or an empty text."""
    transport.authenticate()
    outcomes = dict.fromkeys((check.__name__ for check in CHECKS), "")
    for check in CHECKS:
        try:
            check(transport, folder)
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    return outcomes


def mpirun(*words, folder="."):
    """Python with these words, on this machine's loopback and shared memory only. Gives the exit code and output."""
    pytest.importorskip("mpi4py")
    if not shutil.which("ompi_info"):
        pytest.skip("needs Open MPI, which .ci/run installs")
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1"
    options += " --mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0 --timeout 120"
    done = subprocess.run(
        ["mpirun", *options.split(), *map(str, words)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def _as_rank():
    from oarlock.federation.transport.mpi.client import MpiConnection, MpiTransport
    from oarlock.federation.transport.mpi.ranks import Ranks
    from oarlock.federation.transport.mpi.server import MpiServer

    ranks, home = Ranks(), Path("silo")
    with ranks.together():
        if ranks.rank == 0:
            membership.init("f", SILO)
            with MpiServer(ranks, auth_in("f"), {}):
                return
        with MpiConnection(ranks) as connection:
            outcomes = outcomes_on(MpiTransport(connection, connection.invite_for(home), home), home)
            Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _as_rank()
