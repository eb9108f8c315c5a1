"""`fed join --coordinator`: a silo dials, and remembers, another address than its invite has."""

import json
import re
from pathlib import Path

from oarlock.errors import BadInput
from oarlock.federation import stored
from oarlock.federation.pki.membership import ADDRESS, MOST_INVITE_BYTES, checked_host
from oarlock.federation.pki.roster import Address, Invite, hash_of

_REMEMBERED = "coordinator.json"


class _Remembered(Address):
    invite: str
    """A hash of the invite whose address this replaces."""


def redirected(invite: Invite, address: str | None, folder: Path) -> Invite:
    """The invite that a silo dials: with `address` from `--coordinator`, or else the one remembered in its `folder`.

    An address is remembered for that invite only, so a newer invite wins. Nothing is written into a folder that holds
    anything but this silo's work.
    """
    path, old_place = folder / _REMEMBERED, invite.mqtt.model_dump_json() if invite.mqtt else ""
    stamp, is_ours = (
        hash_of(f"{invite.token} {invite.host} {invite.port} {old_place}"),
        _is_free_for(invite, folder),
    )
    if is_ours and path.exists():
        try:
            known = stored.read(path, _Remembered, "the address from an earlier --coordinator")
            invite = known.put_into(invite) if known.invite == stamp else invite
        except BadInput as error:
            if address is None:
                raise BadInput(f"{error}; give --coordinator again") from None
    if address is None:
        return invite
    given = _given_address(address, invite)
    if is_ours:
        stored.write(path, _Remembered(**given.model_dump(), invite=stamp))
    return given.put_into(invite)


def _is_free_for(invite: Invite, folder: Path) -> bool:
    """Whether the folder is this silo's, or is new."""
    try:
        if (record := folder / "silo.json").exists():
            owner = json.loads(record.read_bytes())
            return bool((owner["federation"], owner["silo"]) == (invite.federation, invite.silo))
        return not folder.exists() or all(each.name == _REMEMBERED for each in folder.iterdir())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _given_address(text: str, invite: Invite) -> Address:
    """Parse `--coordinator`, which is HOST[:PORT] or the file that `move` wrote."""
    if text.endswith(".json"):
        found = stored.read(
            Path(text).expanduser(), Address, "an address from oarlock fed move", MOST_INVITE_BYTES
        )
        if found.federation != invite.federation:
            raise BadInput(
                f"{text} is the address of federation {found.federation}, and this invite is to "
                f"{invite.federation}; ask for the right {ADDRESS}"
            )
        return found
    if invite.mqtt:
        raise BadInput(
            f"this federation meets at a broker; give --coordinator the {ADDRESS} that oarlock fed move wrote"
        )
    # The value is not quoted, since it may hold a password.
    wrong = BadInput(
        f"--coordinator should be HOST[:PORT], with no scheme and an IPv6 address in brackets, or the {ADDRESS} "
        "that oarlock fed move wrote"
    )
    parts = re.fullmatch(r"(\[.*\]|[^:]*)(?::([1-9][0-9]{0,4}))?", text)
    if not parts or (port := int(parts[2] or invite.port)) > 65535:
        raise wrong
    try:
        return Address(federation=invite.federation, host=checked_host(parts[1]), port=port)
    except BadInput:
        raise wrong from None
