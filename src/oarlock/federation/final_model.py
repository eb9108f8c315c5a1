"""Put the frozen tensors and the last round's together, as plain weights."""

from collections.abc import Mapping
from pathlib import Path

from oarlock.checkpoint import export
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.federation.protocol import CONTROL, Outline

MODEL = "model.safetensors"


def publish(files: Mapping[str, str], outline: Outline, folder: Path, assets: Assets | None) -> None:
    tensors = TensorFiles(map(Path, files.values()))
    tensors.specs = {key: spec for key, spec in tensors.specs.items() if not key.startswith(CONTROL)}
    for path in [folder / MODEL, *([folder / "model"] if assets else [])]:
        export.export_stored(tensors, outline.aliases, assets, path)
