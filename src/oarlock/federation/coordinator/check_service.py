"""Answer the silos for one step of `fed check`, until each has reported or failed."""

import secrets
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Generic

from oarlock.errors import listing
from oarlock.federation.audit import Audit
from oarlock.federation.check_messages import CheckPlan
from oarlock.federation.coordinator.aggregation import MODEL
from oarlock.federation.coordinator.store import Store
from oarlock.federation.protocol import Message, Refusal, Refused, parsed
from oarlock.federation.transport.chunks import ChunkWriter

_REMINDER_SECONDS = 20.0


class CheckService(Generic[Message]):
    def __init__(
        self, request: str, kind: type[Message], audit: Audit, store: Store | None = None, **plan: Any
    ) -> None:
        """Each silo is to send one `request` of this `kind`. `store` has the model that the plan names."""
        self._request, self._kind, self._audit, self._store = request, kind, audit, store
        self._plan = CheckPlan(check=secrets.token_hex(8), **plan)
        self._changed = threading.Condition()
        self.listeners: list[Callable[[], object]] = []
        self.answers: dict[str, Message] = {}
        self.failures: dict[str, str] = {}

    def answer(self, silo: str, session_id: str, request: str, content: Any) -> dict[str, Any]:
        if request == "plan":
            return self._plan.model_dump()
        with self._changed:
            if request == self._request:
                self.answers[silo] = parsed(self._kind, content)
                self.failures.pop(silo, None)
                self._audit.write(request, silo=silo)
            elif request == "refuse":
                self.failures[silo] = reason = parsed(Refusal, content).reason
                self._audit.write("declined", silo=silo, reason=reason, run="check")
            else:
                raise Refused("rejoin", "the coordinator is checking the silos")
            self._changed.notify_all()
        return {}

    def wait_for(
        self, silos: Callable[[], Collection[str]], timeout: float | None, say: Callable[[str], None]
    ) -> None:
        """Wait until each silo has answered or failed. Those still missing after `timeout` count as failed."""
        started, told = time.monotonic(), None
        with self._changed:
            while missing := [
                silo for silo in silos() if silo not in self.answers and silo not in self.failures
            ]:
                waited = time.monotonic() - started
                if timeout and waited > timeout:
                    self.failures |= dict.fromkeys(missing, f"it did not answer within {timeout:g} s")
                elif waited > _REMINDER_SECONDS and missing != told:
                    told = missing
                    say(
                        f"waiting for {listing(missing, 12)} to run fed join; --round-timeout would skip them"
                    )
                self._changed.wait(0.1)

    def chunk_to_send(self, silo: str, session_id: str, digest: str, chunk: int) -> tuple[Path, int, int]:
        if not (self._store and self._plan.run_config and self._plan.model):
            raise Refused("rejoin", "the coordinator is checking the silos")
        first = {self._store.round_folder(0) / MODEL: self._plan.model}
        return self._store.chunk_of(self._plan.run_config, first, digest, chunk)

    def chunk_to_receive(self, silo: str, session_id: str, digest: str, chunk: int) -> ChunkWriter:
        raise Refused("rejoin", "the coordinator is checking the silos")
