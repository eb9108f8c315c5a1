"""A real MQTT broker and a real S3 server, with TLS and passwords, on loopback."""

import atexit
import contextlib
import functools
import getpass
import json
import os
import queue
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import wait_until

from oarlock.errors import BadInput
from oarlock.federation.pki import certificates
from oarlock.federation.protocol import Unreachable
from oarlock.federation.transport import endpoints

_PROGRAMS = os.pathsep.join(
    [str(Path(__file__).parents[1] / ".programs/bin"), os.environ["PATH"], "/usr/sbin"]
)
_TO_GRPC = 10_000
LOGIN = {
    "OARLOCK_MQTT_USER": "party",
    "OARLOCK_MQTT_PASSWORD": "password-of-the-broker",
    "OARLOCK_S3_ACCESS_KEY": "party",
    "OARLOCK_S3_SECRET_KEY": "secret-of-the-bucket",
}


def _program(name):
    return shutil.which(name, path=_PROGRAMS) or pytest.skip(f"needs {name}, which .ci/run installs")


def _free_ports(count):
    """Each with the one 10,000 above it, where seaweedfs looks for gRPC. All lie below those that the kernel picks."""
    found = []
    for port in random.SystemRandom().sample(range(12_000, 20_000), 200):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + _TO_GRPC)),
        ):
            found.append(port)
    return found[:count]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def authority_in(folder):
    """Writes ca.pem, and server.pem and server.key for 127.0.0.1."""
    authority = certificates.Authority(certificates.new_key(folder / "ca.key"), "rig")
    key = certificates.new_key(folder / "server.key")
    (folder / "server.pem").write_text(authority.for_coordinator(["127.0.0.1"], key.public_key()))
    (folder / "ca.pem").write_text(authority.own_certificate())
    return folder / "ca.pem"


class Services:
    def __init__(self):
        mosquitto, weed = _program("mosquitto"), _program("weed")
        self._folder, self._running = Path(tempfile.mkdtemp(prefix="oarlock-rig-")), {}
        atexit.register(self._close)
        self.ca = authority_in(self._folder)
        (self._folder / "unrelated").mkdir()
        self._unrelated = authority_in(self._folder / "unrelated")
        self.broker_port, self.bucket_port, *self._other_ports = _free_ports(5)
        self._mosquitto = [mosquitto, "-c", "mosquitto.conf"]
        self._configure_broker()
        self.start_broker()
        self._start_bucket(weed)

    def _start(self, name, words):
        # Neither may find a proxy or anybody's keys. A new seaweedfs pauses between volumes, so it makes one.
        variables = {"HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self._folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                words, cwd=self._folder, env=variables, stdout=log, stderr=log
            )

    def _configure_broker(self):
        login = [LOGIN["OARLOCK_MQTT_USER"], LOGIN["OARLOCK_MQTT_PASSWORD"]]
        subprocess.run(
            [_program("mosquitto_passwd"), "-b", "-c", self._folder / "passwords", *login], check=True
        )
        lines = [f"listener {self.broker_port} 127.0.0.1", "certfile server.pem", "keyfile server.key"]
        lines += ["password_file passwords", f"user {getpass.getuser()}", "set_tcp_nodelay true"]
        # The limit of AWS IoT.
        (self._folder / "mosquitto.conf").write_text("\n".join([*lines, "max_packet_size 131072", ""]))

    def start_broker(self):
        self._start("broker", self._mosquitto)
        wait_until(lambda: _listens(self.broker_port))

    def kill_broker(self):
        self._running["broker"].kill()
        self._running["broker"].wait()

    def _start_bucket(self, weed):
        keys = {"accessKey": LOGIN["OARLOCK_S3_ACCESS_KEY"], "secretKey": LOGIN["OARLOCK_S3_SECRET_KEY"]}
        party = {"name": "party", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [party]}))
        flags = dict(zip(["master.port", "volume.port", "filer.port"], self._other_ports, strict=True)) | {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": self._folder / "filer.sock",
            "s3": "true",
            "s3.port": self.bucket_port,
            "s3.port.iceberg": 0,
            "s3.localSocket": self._folder / "s3.sock",
            "s3.config": "s3.json",
            "s3.cert.file": "server.pem",
            "s3.key.file": "server.key",
        }
        self._start("bucket", [weed, "server", *(f"-{name}={value}" for name, value in flags.items())])
        wait_until(lambda: _listens(self.bucket_port))
        from oarlock.federation.transport.mqtt.bucket import S3Bucket

        with pytest.MonkeyPatch.context() as patch:
            self.log_in(patch)
            bucket = S3Bucket(endpoints.chosen(region=None, **self.options()), "rig", self._folder)
        self.s3 = bucket._client
        self.s3.create_bucket(Bucket="models")

        def takes_objects():
            with contextlib.suppress(Unreachable, BadInput):
                bucket.put("first", bytes(1 << 17))
                return True

        wait_until(takes_objects)

    def log_in(self, monkeypatch):
        # Reading the system's authorities would take most of each test's time.
        for name, value in (LOGIN | {"SSL_CERT_FILE": str(self._unrelated)}).items():
            monkeypatch.setenv(name, value)

    def options(self):
        """Those of fed.init."""
        return {
            "broker": f"mqtts://127.0.0.1:{self.broker_port}",
            "bucket": f"https://127.0.0.1:{self.bucket_port}/models/trials",
            "ca_file": self.ca,
        }

    def objects(self, federation):
        found = self.s3.list_objects_v2(Bucket="models", Prefix=f"trials/oarlock-{federation}/")
        return [each["Key"] for each in found.get("Contents", [])]

    @contextlib.contextmanager
    def tapped(self, federation):
        """A client that sees and can publish all that the broker's owner could. Gives it and what it hears."""
        from oarlock.federation.transport.mqtt.broker import Broker

        heard, where = queue.SimpleQueue(), endpoints.chosen(region=None, **self.options())
        tap = Broker(where, [f"oarlock/{federation}/#"], lambda *message: heard.put(message), lambda: None)
        with contextlib.closing(tap):
            tap.connect()
            yield tap, heard

    def _close(self):
        for process in self._running.values():
            process.kill()
            process.wait()
        shutil.rmtree(self._folder)
        # seaweedfs has no flag for where these go.
        for port in (self.bucket_port, *self._other_ports):
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port + _TO_GRPC}.sock"):
                path.unlink()


@functools.cache
def services():
    """Started on first use, and stopped when the tests end."""
    pytest.importorskip("paho"), pytest.importorskip("boto3")
    return Services()


def warm_up():
    """For its first 15 s, seaweedfs stalls all uploads but the first. A long test before its use hides that."""
    with contextlib.suppress(pytest.skip.Exception):
        services()
