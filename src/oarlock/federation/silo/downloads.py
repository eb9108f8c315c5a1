"""Fetch the models that a silo is told to use, and no bytes that it has already."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from oarlock.checkpoint.files import writing
from oarlock.federation import update_checks
from oarlock.federation.compression import COMPRESSED, Decompressed
from oarlock.federation.flat_files import FlatFile, on_one_thread
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import CompressedModel, FileManifest
from oarlock.federation.silo.learner import LOCAL, Files, Learner
from oarlock.federation.transport.chunks import manifest_of
from oarlock.federation.transport.client import ClientTransport


class Downloads:
    def __init__(
        self,
        transport: ClientTransport,
        learner: Learner,
        run_config: RunConfig,
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        self._transport, self._learner, self._run_config = transport, learner, run_config
        self._folder, self._say = folder, say
        self._held: dict[Path, FileManifest] = {}

    def files(
        self,
        model: FileManifest,
        last_counted: int = 0,
        packed: CompressedModel | None = None,
        name: str = "model",
    ) -> Files:
        """A whole model: the global one, in a file of this `name`, with the local tensors of round `last_counted`."""
        files = {
            "frozen": self._fetch("frozen", self._run_config.frozen, self._own_frozen),
            "model": self._fetch(name, model, lambda path, held: self._decompress(packed, path, held)),
        }
        if first := self._run_config.first_local:
            own = self._folder / "rounds" / str(last_counted) / LOCAL
            if last_counted and not own.exists():
                self._say(f"{own} is missing, so this silo's local tensors have their initial values")
            files["local"] = str(own) if own.exists() else self._fetch("first-local", first, lambda *_: None)
        return files

    def _fetch(
        self,
        name: str,
        manifest: FileManifest,
        make: Callable[[Path, FileManifest | None], FileManifest | None],
    ) -> str:
        """`make` may write the file here, from what is `held` at its path, and then returns its manifest."""
        held = self._held.pop(path := self._folder / f"{name}.safetensors", None)
        if held != manifest and make(path, held) != manifest:
            self._transport.fetch(manifest, path)
        self._held[path] = manifest
        return str(path)

    def _own_frozen(self, path: Path, _held: FileManifest | None) -> FileManifest | None:
        """Write the frozen weights from the silo's own base model, if that gives the coordinator's file."""
        if path.exists() or not (
            self._run_config.outline.of("frozen") and self._learner.write_frozen(str(path))
        ):
            return None
        if (manifest := manifest_of(path)) == self._run_config.frozen:
            self._say("this silo holds the frozen weights, so it does not download them")
            return manifest
        path.unlink()
        return None

    def _decompress(
        self, packed: CompressedModel | None, path: Path, held: FileManifest | None
    ) -> FileManifest | None:
        """Try to build the new global model from the previous one and a compressed change."""
        compressor = update_checks.compressor_of(self._run_config, upward=False)
        if not (
            compressor and packed and path.exists() and (held or manifest_of(path)).digest == packed.before
        ):
            return None
        self._transport.fetch(packed.parcel, source := path.with_name(COMPRESSED))
        with writing(path), on_one_thread(), contextlib.suppress(ValueError):
            if not update_checks.check_specs(source, compressor.specs):
                Decompressed(compressor, FlatFile(path), FlatFile(source)).write_to(
                    made := path.with_suffix(".next")
                )
                return manifest_of(made.replace(path))
        return None
