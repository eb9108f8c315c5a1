"""The addresses of an MQTT federation's broker and S3 bucket. They go into invites, so they hold no secret."""

import os
import re
import ssl
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from oarlock.errors import BadInput

_PLACE = r"([A-Za-z0-9_][A-Za-z0-9_.-]{0,252}|\[[0-9a-fA-F:.]+\])(?::([1-9]\d{0,4}))?"
_BROKER = rf"^mqtts://{_PLACE}/?$"
_BUCKET = rf"^https://{_PLACE}/([A-Za-z0-9][A-Za-z0-9_.-]{{1,254}})((?:/[A-Za-z0-9_=-][A-Za-z0-9_.=-]*)*)/?$"
_REGION = r"^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?$"
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"


class Endpoints(BaseModel):
    broker: Annotated[str, Field(pattern=_BROKER)]
    bucket: Annotated[str, Field(pattern=_BUCKET)]
    region: Annotated[str, Field(pattern=_REGION)]
    ca: str | None = None
    """CA certificates for the broker and the bucket, trusted beside the system's."""

    def broker_address(self) -> tuple[str, int]:
        found = re.match(_BROKER, self.broker)
        assert found
        return found[1].strip("[]"), int(found[2] or 8883)

    def bucket_parts(self) -> tuple[str, str, str]:
        """The server's address, the bucket's name, and a prefix that is empty or ends in a slash."""
        found = re.match(_BUCKET, self.bucket)
        assert found
        return self.bucket[: found.start(3) - 1], found[3], f"{found[4]}/".lstrip("/")


def _certificates_in(path: Path) -> str:
    try:
        # A key in the same file must not reach the invites.
        found = "\n".join(re.findall(_CERTIFICATE, path.read_text(errors="replace")))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=found)
    except (ssl.SSLError, ValueError):
        raise BadInput(f"{path} holds no certificate; give --ca-file the authority's, as PEM") from None
    except OSError as error:
        raise BadInput(f"cannot read --ca-file {path}: {error.strerror}") from None
    return found


def chosen(
    broker: str | None, bucket: str | None, region: str | None, ca_file: str | os.PathLike[str] | None
) -> Endpoints | None:
    """Validate the MQTT flags of `fed init`. Returns None for a federation on HTTPS."""
    if broker is None and bucket is None and region is None and ca_file is None:
        return None
    if broker is None or bucket is None:
        raise BadInput(
            "a federation on MQTT needs both --broker and --bucket; give both, or neither for HTTPS"
        )
    for flag, value, pattern, spec in (
        ("--broker", broker, _BROKER, "mqtts://HOST[:PORT]"),
        ("--bucket", bucket, _BUCKET, "https://HOST[:PORT]/BUCKET[/PREFIX]"),
    ):
        # The value is not quoted, since it may hold a password.
        if not (found := re.fullmatch(pattern, value)) or int(found[2] or 1) > 65535:
            raise BadInput(f"{flag} should be {spec}, with TLS and with no user or password in it")
    if region is not None and not re.fullmatch(_REGION, region):
        raise BadInput(f"--region should be a name such as eu-west-1, not {region!r}")
    ca = None if ca_file is None else _certificates_in(Path(ca_file).expanduser())
    return Endpoints(broker=broker, bucket=bucket, region=region or "us-east-1", ca=ca)


def changed(
    old: Endpoints | None,
    broker: str | None,
    bucket: str | None,
    region: str | None,
    ca_file: str | os.PathLike[str] | None,
) -> Endpoints:
    """Validate the MQTT flags of `fed move`, of which at least one is given. The others keep their `old` values."""
    if old:
        broker, bucket = old.broker if broker is None else broker, old.bucket if bucket is None else bucket
        region = old.region if region is None else region
    new = chosen(broker, bucket, region, ca_file)
    assert new
    return new.model_copy(update={"ca": old.ca}) if old and ca_file is None else new
