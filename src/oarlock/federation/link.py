"""What a silo needs of a transport. The coordinator's side of each calls `desk.Desk`."""

from pathlib import Path
from typing import Any, Protocol

from oarlock.federation.messages import Parcel
from oarlock.federation.signatures import Credentials


class Link(Protocol):
    """Any call may raise `Unreachable`, or the coordinator's `Refused`."""

    address: str
    chunks_moved: int

    def authenticate(self) -> None: ...
    def credentials(self) -> Credentials: ...
    def ask(self, request: str, content: Any) -> dict[str, Any]: ...
    def fetch(self, parcel: Parcel, path: Path) -> None: ...
    def send(self, parcel: Parcel, path: Path, first_chunk: int) -> None: ...
