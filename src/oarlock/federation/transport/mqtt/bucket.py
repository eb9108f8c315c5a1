"""The federation's prefix in an S3 bucket, for frames too large for MQTT.

An object is written once, and deleted by its reader.
"""

import contextlib
import os
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

import boto3
import botocore.exceptions as failures
import botocore.session
from botocore.config import Config
from botocore.configprovider import BOTOCORE_DEFAUT_SESSION_VARIABLES
from urllib3.exceptions import HTTPError

from oarlock.checkpoint.files import replace_file, writing
from oarlock.errors import BadInput
from oarlock.federation.protocol import Refused, Unreachable, printable
from oarlock.federation.transport.endpoints import Endpoints

ACCESS_KEY, SECRET_KEY, TOKEN = "OARLOCK_S3_ACCESS_KEY", "OARLOCK_S3_SECRET_KEY", "OARLOCK_S3_SESSION_TOKEN"
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "OperationAborted")


def _isolated_session() -> boto3.Session:
    """A session that ignores AWS_ variables and ~/.aws, either of which could send it to another host."""
    variables = {
        name: (None, None, os.devnull if name in ("config_file", "credentials_file") else default, convert)
        for name, (_, _, default, convert) in BOTOCORE_DEFAUT_SESSION_VARIABLES.items()
    }
    return boto3.Session(botocore_session=botocore.session.Session(variables))


def _trusted(endpoints: Endpoints, folder: Path) -> str | bool:
    """boto3's `verify` argument. It takes one CA file, so the system's and the federation's certificates are joined."""
    system = ssl.get_default_verify_paths().cafile
    if not endpoints.ca:
        return system or True
    with writing(path := folder.absolute() / "bucket-authorities.pem"):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(path, [Path(system).read_bytes() if system else b"", f"\n{endpoints.ca}\n".encode()])
    return str(path)


class S3Bucket:
    def __init__(self, endpoints: Endpoints, federation: str, folder: Path) -> None:
        if not (os.environ.get(ACCESS_KEY) and os.environ.get(SECRET_KEY)):
            raise BadInput(f"set {ACCESS_KEY} and {SECRET_KEY} to your own keys for {endpoints.bucket}")
        server, self._name, prefix = endpoints.bucket_parts()
        self._url, self._prefix = endpoints.bucket, f"{prefix}oarlock-{federation}/"
        self._first_seen: dict[str, float] = {}
        self._client = _isolated_session().client(
            "s3",
            endpoint_url=server,
            region_name=endpoints.region,
            aws_access_key_id=os.environ[ACCESS_KEY],
            aws_secret_access_key=os.environ[SECRET_KEY],
            aws_session_token=os.environ.get(TOKEN) or None,
            verify=_trusted(endpoints, folder),
            config=Config(
                proxies={},
                s3={"addressing_style": "path"},
                connect_timeout=15,
                read_timeout=60,
                # The silo tries again by itself.
                retries={"total_max_attempts": 1},
                # Many servers other than Amazon's refuse the newer checksums, and the signed one covers all.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Translate boto3's errors into `BadInput`, `Unreachable` or `Refused`."""
        try:
            yield
        except failures.ClientError as error:
            code = printable(error.response.get("Error", {}).get("Code", ""))
            raise self._trouble(code, error.response["ResponseMetadata"]["HTTPStatusCode"]) from None
        except (failures.BotoCoreError, HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error) or "doesn't match" in str(error):
                raise BadInput(
                    f"the certificate of the bucket {self._url} is not trusted; "
                    "check the address, or give fed init its authority with --ca-file"
                ) from None
            raise Unreachable(f"the bucket {self._url} does not answer: {type(error).__name__}") from None

    def _trouble(self, code: str, status: int) -> Exception:
        if code == "NoSuchKey":
            return Refused("again", "an object has gone from the bucket before it was read")
        if code == "NoSuchBucket":
            return BadInput(f"there is no bucket {self._name} at {self._url}; create it first")
        if status >= 500 or status in (408, 429) or code in _PASSING:
            return Unreachable(f"the bucket {self._url} answers {code}")
        return BadInput(
            f"the bucket {self._url} refuses this request ({code}); check {ACCESS_KEY}, {SECRET_KEY} and the region, "
            f"and that the keys may list, read, write and delete under {self._prefix}"
        )

    def check(self, silo: str) -> None:
        """Try the access keys now. Small models never use the bucket, so wrong keys could otherwise go unnoticed."""
        with self._explained():
            self._client.list_objects_v2(Bucket=self._name, Prefix=f"{self._prefix}{silo}/", MaxKeys=1)

    def put(self, name: str, content: bytes) -> None:
        with self._explained():
            self._client.put_object(Bucket=self._name, Key=self._prefix + name, Body=content)

    def take(self, name: str, most: int) -> bytes:
        """Read an object, stopping once it exceeds `most` bytes, and delete it."""
        key = self._prefix + name
        try:
            with self._explained():
                stream = self._client.get_object(Bucket=self._name, Key=key)["Body"]
                with contextlib.closing(stream):
                    content = bytearray()
                    while len(content) <= most and (data := stream.read(most + 1 - len(content))):
                        content += data
                    return bytes(content)
        finally:
            # What cannot be removed now is left to the sweep.
            with contextlib.suppress(Unreachable, Refused, BadInput):
                self._remove(key)

    def _remove(self, key: str) -> None:
        with self._explained():
            self._client.delete_object(Bucket=self._name, Key=key)

    def sweep(self, age: float) -> None:
        """Delete objects that this process first saw at least `age` seconds ago, so that no two clocks need agree."""
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._name, Prefix=self._prefix
            )
            keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        now = time.monotonic()
        self._first_seen = {
            key: self._first_seen.get(key, now) for key in keys if key.startswith(self._prefix)
        }
        for key, seen in self._first_seen.items():
            if now - seen >= age:
                with contextlib.suppress(Refused):
                    self._remove(key)
