"""The silo's side of a round's protocol: send an update as it is, or masked, under secure aggregation."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.checkpoint.files import writing
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.plan import RunConfig
from oarlock.federation.privacy.secure.client import Declined, SecAggClient
from oarlock.federation.protocol import FileManifest, Instruction, Refused, UpdateHeader, UploadAck, parsed
from oarlock.federation.silo.learner import UPDATE
from oarlock.federation.transport.chunks import manifest_of
from oarlock.federation.transport.client import ClientTransport


class PlainUpload:
    def __init__(self, transport: ClientTransport, run_config: RunConfig, say: Callable[[str], None]) -> None:
        self._transport, self._run_config, self._say = transport, run_config, say

    def offer(self, instruction: Instruction, header: UpdateHeader, folder: Path) -> None:
        """Send the update that is in the round's `folder`."""
        self._send("offer", header.model_dump(), header.parcel, folder / UPDATE)

    def answer_phase(
        self, instruction: Instruction, header: UpdateHeader | None, folder: Path, model: Callable[[], str]
    ) -> None:
        """Answer a later phase of the round. `header` is None if the update is lost. `model` fetches the global one."""
        raise Refused("invalid", "its instruction does not fit its run's settings")

    def _send(self, request: str, content: Any, manifest: FileManifest, path: Path) -> None:
        """Announce a file, and upload the chunks that the coordinator asks for until it wants no more."""
        while (chunk := parsed(UploadAck, self._transport.ask(request, content)).next_chunk) is not None:
            if not manifest.chunks:
                raise Refused("invalid", "it asks for an update that was not announced")
            self._transport.send(manifest, path, chunk)


class SecureUpload(PlainUpload):
    def _client(self, instruction: Instruction, header: UpdateHeader, folder: Path) -> SecAggClient:
        if instruction.briefing is None:
            raise Refused("invalid", "its instruction lacks the round's keys")
        credentials = self._transport.credentials()
        return SecAggClient(self._run_config, credentials, folder, header, instruction.briefing.attempt)

    def offer(self, instruction: Instruction, header: UpdateHeader, folder: Path) -> None:
        """Only the keys are sent for now. Not even the unmasked update's checksums leave the silo."""
        advert = None if header.work.failure else self._client(instruction, header, folder).advertise()
        bare = UpdateHeader(
            round=header.round, model=header.model, recipe=header.recipe, work=header.work, advert=advert
        )
        super().offer(instruction, bare, folder)

    def answer_phase(
        self, instruction: Instruction, header: UpdateHeader | None, folder: Path, model: Callable[[], str]
    ) -> None:
        """The share, mask or unmask phase. If it cannot be answered, the silo drops out of the round."""
        if (briefing := instruction.briefing) is None:
            raise Refused("invalid", "its instruction lacks the round's keys")
        about = {"round": instruction.model + 1, "attempt": briefing.attempt}
        try:
            if header is None:
                raise Declined("it has lost its update for this round")
            client = self._client(instruction, header, folder)
            if instruction.do == "share":
                self._transport.ask("shares", about | {"sealed": client.share(briefing)})
            elif instruction.do == "unmask":
                record = folder.parents[1] / "survivors" / f"{header.round}.json"
                self._transport.ask("reveal", about | {"shares": client.reveal(briefing, record)})
            else:
                before = FlatFile(Path(model()))
                with writing(folder), on_one_thread():
                    manifest = manifest_of(path := client.mask(briefing, FlatFile(folder / UPDATE), before))
                self._send("masked", about | {"parcel": manifest.model_dump()}, manifest, path)
        except Declined as declined:
            self._say(f"this silo drops out of round {instruction.model + 1}: {declined}")
            self._transport.ask("decline", about | {"reason": str(declined)})
