"""`oarlock fed move` and `oarlock fed audit`. As in `commands.py`, their docstrings are their `--help`."""

import shlex
from pathlib import Path

from oarlock.errors import OarlockError

_MOST_FAULTS = 10


def move(
    folder: Path,
    /,
    *,
    host: str | None = None,
    port: int | None = None,
    broker: str | None = None,
    bucket: str | None = None,
    region: str | None = None,
    ca_file: Path | None = None,
) -> None:
    """Give the coordinator a new address. Keys and other options stay as they are.

    Parameters
    ----------
    folder
        From fed init, or a copy of it on the new machine.
    host
        The coordinator's new name or IP address, as the silos reach it. After commas, others for its certificate.
    port
        The port that the silos connect to.
    broker
        mqtts://HOST:PORT of an MQTT broker, in place of --host.
    bucket
        https://HOST:PORT/BUCKET/PREFIX of an S3 bucket.
    region
        The bucket's region.
    ca_file
        The CA certificate of the broker or the bucket, if that is a private CA.
    """
    from oarlock.federation.pki import membership

    address = membership.move(
        folder, host, port, broker=broker, bucket=bucket, region=region, ca_file=ca_file
    )
    print("Moved. Start oarlock fed serve again; the unused invites in its folder have the new address.")
    if address.endswith(membership.ADDRESS):
        print(f"Send each silo {address}, which holds no secret.")
        address = membership.ADDRESS
    print("Each silo that has its invite already adds this to its command, once:")
    print(f"  oarlock fed join INVITE TASK --coordinator {shlex.quote(address)}")


def audit(folder: Path, /, *silo_folders: Path) -> None:
    """Verify an audit log's hash chain, and print its latest hash.

    Keep that hash elsewhere: it shows any later change to the entries so far.

    Parameters
    ----------
    folder
        The coordinator's folder, or a silo's.
    silo_folders
        With the coordinator's: silos' folders. Each update that it counted must be one that the silo logged as sent.
    """
    from oarlock.federation import audit as auditing

    found = auditing.audit(folder, *silo_folders)
    for path, log in found.logs.items():
        count = f"{log.entries:,} {'entry' if log.entries == 1 else 'entries'}"
        if log.fault:
            print(f"{path}: BROKEN after {count}")
        elif log.head:
            print(f"{path}: {count}, chain intact, head {log.head}")
        else:
            print(
                f"{path}: {count}, not chained yet, so nothing can be checked; the next entry will cover them"
            )
    for silo, matched in found.matched.items():
        print(f"{silo}: {matched:,} counted update{' is' if matched == 1 else 's are'} in its own log")
    if found.faults:
        more = [f"and {rest:,} more"] if (rest := len(found.faults) - _MOST_FAULTS) > 0 else []
        raise OarlockError("\n  ".join(["the audit fails:", *found.faults[:_MOST_FAULTS], *more]))
