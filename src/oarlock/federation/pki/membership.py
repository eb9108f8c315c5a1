"""`oarlock fed init`, `invite`, `renew`, `revoke` and `move`: make a federation, and change its members or address."""

import ipaddress
import re
import secrets
import time
from collections.abc import Sequence, Set
from pathlib import Path

from oarlock.config.federation import INVITE_HOURS, MOST_SILOS, NAME
from oarlock.errors import BadInput, suggest
from oarlock.federation import stored
from oarlock.federation.audit import Audit
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import (
    AUTHORITY_KEY,
    HOST,
    ROSTER,
    Address,
    Federation,
    Invite,
    Roster,
    RosterEntry,
    StrPath,
    hash_of,
)
from oarlock.federation.transport import endpoints

PORT = 8443
ADDRESS = "address.json"
"""Where `move` writes the new address, for the silos. It holds no secret."""
MOST_INVITE_BYTES = 1 << 20
_NO_HOST_ON_MQTT = "with --broker nobody dials the coordinator; leave out --host and --port"


def _words(explicit: str | Sequence[str]) -> list[str]:
    return [word.strip() for word in (explicit.split(",") if isinstance(explicit, str) else explicit)]


def _check_name(name: str, taken: Set[str]) -> None:
    """Refuse an invalid name, or one among `taken`, which is in lower case."""
    if not re.fullmatch(NAME, name):
        raise BadInput(f"{name!r} cannot name a silo; use up to 63 ASCII letters, digits, dots, - and _")
    # Names become file names, and some file systems ignore case.
    if name.lower() in taken:
        raise BadInput(f"there is a silo named {name} already; choose another name, or renew its invite")
    if len(taken) >= MOST_SILOS:
        raise BadInput(f"a federation may have at most {MOST_SILOS:,} silos")


def _check_port(port: int) -> None:
    if not 0 < port < 65536:
        raise BadInput(f"--port should be from 1 to 65535, not {port}")


def _check_hours(hours: float) -> None:
    if not 0 < hours < 1e6:
        raise BadInput(f"--invite-hours should be above 0 and below a million, not {hours:g}")


def checked_host(host: str) -> str:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        if re.fullmatch(HOST, host) and ":" not in host:
            return host.lower()
    else:
        if not address.is_unspecified and re.fullmatch(HOST, str(address)):
            return str(address)
    raise BadInput(
        f"--host is the name or IP address that silos dial, without a scheme or port, not {host!r}"
    )


def _checked_hosts(host: str | Sequence[str]) -> list[str]:
    hosts = list(map(checked_host, _words(host) or [""]))
    if hosts[0] in ("localhost", "127.0.0.1"):
        return list(dict.fromkeys([*hosts, "localhost", "127.0.0.1"]))
    return hosts


def invite_path(folder: Path, silo: str) -> Path:
    return folder / "invites" / f"{silo}.json"


def _write_invite(folder: Path, federation: Federation, silo: str, hours: float) -> Path:
    """Write an invite with a new one-time token. The roster keeps only the token's hash."""
    _check_hours(hours)
    token, member = secrets.token_urlsafe(32), federation.silos[silo]
    member.token_hash, member.expires = hash_of(token), time.time() + hours * 3600
    member.token_used = member.revoked = False
    content = Invite(
        federation=federation.id,
        silo=silo,
        host=federation.hosts[0],
        port=federation.port,
        authority=federation.authority,
        token=token,
        expires=member.expires,
        mqtt=federation.mqtt,
    )
    stored.write(path := invite_path(folder, silo), content, private=True)
    Audit(folder).write("invited", silo=silo)
    return path


def init(
    folder: StrPath,
    /,
    silos: str | Sequence[str],
    host: str | Sequence[str] | None = None,
    port: int | None = None,
    invite_hours: float = INVITE_HOURS,
    *,
    broker: str | None = None,
    bucket: str | None = None,
    region: str | None = None,
    ca_file: StrPath | None = None,
) -> list[Path]:
    """Create a federation, and return its invites. They name the first host; the certificate covers all."""
    if mqtt := endpoints.chosen(broker, bucket, region, ca_file):
        if host is not None or port is not None:
            raise BadInput(_NO_HOST_ON_MQTT)
        host, port = mqtt.broker_address()
    host, port = "localhost" if host is None else host, PORT if port is None else port
    path, names, hosts = Path(folder).expanduser(), _words(silos), _checked_hosts(host)
    taken: set[str] = set()
    for name in names or [""]:
        _check_name(name, taken)
        taken.add(name.lower())
    _check_port(port)
    _check_hours(invite_hours)
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        what = "a federation; add silos with oarlock fed invite, or" if (path / ROSTER).exists() else "files;"
        raise BadInput(f"{path} already holds {what} name a new folder")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make {path}: {error.strerror}; name another folder") from None
    identifier = secrets.token_hex(4)
    authority = certificates.Authority(certificates.new_key(path / AUTHORITY_KEY), identifier)
    federation = Federation(
        id=identifier,
        hosts=hosts,
        port=port,
        authority=authority.own_certificate(),
        silos={name: RosterEntry(expected=True) for name in names},
        mqtt=mqtt,
    )
    invites = [_write_invite(path, federation, name, invite_hours) for name in names]
    stored.write(path / ROSTER, federation)
    return invites


def invite(folder: StrPath, silo: str, /, invite_hours: float = INVITE_HOURS) -> Path:
    """Add a silo. It takes part from the round after it joins."""
    with (roster := Roster(folder)).changing() as federation:
        _check_name(silo, set(map(str.lower, federation.silos)))
        federation.silos[silo] = RosterEntry(expected=False)
        return _write_invite(roster.folder, federation, silo, invite_hours)


def _member(federation: Federation, silo: str) -> RosterEntry:
    if silo not in federation.silos:
        raise BadInput(f"the federation has no silo {silo}{suggest(silo, federation.silos)}")
    return federation.silos[silo]


def renew(folder: StrPath, silo: str, /, invite_hours: float = INVITE_HOURS) -> Path:
    """Write a new invite for a known silo. Its old key, unless revoked, works until the invite is used."""
    with (roster := Roster(folder)).changing() as federation:
        _member(federation, silo)
        return _write_invite(roster.folder, federation, silo, invite_hours)


def revoke(folder: StrPath, silo: str, /) -> None:
    """Revoke a silo's key at once. Its update in the open round no longer counts."""
    with (roster := Roster(folder)).changing() as federation:
        _member(federation, silo)
        federation.silos[silo] = RosterEntry(expected=False, revoked=True)
    invite_path(roster.folder, silo).unlink(missing_ok=True)
    Audit(roster.folder).write("revoked", silo=silo)


def read_invite(path: StrPath) -> Invite:
    found = stored.read(Path(path).expanduser(), Invite, "an invite from oarlock fed init", MOST_INVITE_BYTES)
    try:
        certificates.time_left(found.authority)
    except ValueError:
        raise BadInput(f"the certificate in {path} is damaged; ask for the invite again") from None
    return found


def move(
    folder: StrPath,
    /,
    host: str | Sequence[str] | None = None,
    port: int | None = None,
    *,
    broker: str | None = None,
    bucket: str | None = None,
    region: str | None = None,
    ca_file: StrPath | None = None,
) -> str:
    """Change where the silos reach the coordinator, and return what each must give `fed join --coordinator`.

    What is not given stays, as do all keys. A coordinator that is running must be started again.
    """
    at_broker = any(each is not None for each in (broker, bucket, region, ca_file))
    if at_broker and (host is not None or port is not None):
        raise BadInput(_NO_HOST_ON_MQTT)
    if not at_broker and host is None and port is None:
        raise BadInput(
            "say where to: give --host or --port, or on MQTT --broker, --bucket, --region or --ca-file"
        )
    if port is not None:
        _check_port(port)
    with (roster := Roster(folder)).changing() as federation:
        before, old = _address_of(federation), federation.mqtt
        if at_broker:
            federation.mqtt = endpoints.changed(old, broker, bucket, region, ca_file)
            host, port = federation.mqtt.broker_address()
        elif old:
            if host is None:
                raise BadInput(
                    f"{roster.folder} meets at a broker; give --broker, or --host to leave MQTT for HTTPS"
                )
            federation.mqtt, port = None, port or PORT
        federation.hosts = federation.hosts if host is None else _checked_hosts(host)
        federation.port = port or federation.port
        address = _address_of(federation)
        for silo, member in federation.silos.items():
            if not member.token_used and (path := invite_path(roster.folder, silo)).exists():
                stored.write(path, address.put_into(read_invite(path)), private=True)
        stored.write(roster.folder / ADDRESS, address)
    bucket = federation.mqtt.bucket if federation.mqtt else None
    Audit(roster.folder).write("moved", address=str(address), bucket=bucket, before=str(before))
    return str(roster.folder / ADDRESS) if old or federation.mqtt else str(address)


def _address_of(federation: Federation) -> Address:
    return Address(
        federation=federation.id, host=federation.hosts[0], port=federation.port, mqtt=federation.mqtt
    )
