"""Export a federation's last or best model as plain weights, on either side."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.checkpoint import export, preprocessing, references, weights
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.federation.protocol import CONTROL, ModelSchema, TaskIdentity

if TYPE_CHECKING:
    from oarlock.training.evaluator import Evaluator

FINAL_MODEL, BEST_MODEL = "model.safetensors", "best.safetensors"


def notes_for(number: int, task: TaskIdentity | None, state: preprocessing.State | None) -> dict[str, str]:
    """The file's metadata: its round, the contract, and the task's preprocessing."""
    columns = {"columns": json.dumps(task.columns)} if task and task.columns else {}
    return {"step": str(number), **weights.metadata_for(task.classes if task else None, state), **columns}


@dataclass(frozen=True)
class Export:
    """Writes a final or best model from a run's files."""

    files: Mapping[str, str]
    """Together they hold all tensors."""
    schema: ModelSchema
    path: Path
    notes: Mapping[str, str]

    def write(self, assets: Assets | None = None, named: list[Any] | None = None) -> None:
        """With `named` references, the file has those in place of the frozen tensors. Control variates are left out."""
        tensors, schema = TensorFiles(map(Path, self.files.values())), self.schema
        tensors.specs = {key: spec for key, spec in tensors.specs.items() if not key.startswith(CONTROL)}
        if assets and self.path.name == FINAL_MODEL:
            export.export_stored(tensors, schema.aliases, assets, self.path.with_name("model"), self.notes)
        if named:
            frozen = schema.of("frozen")
            tensors.specs = {key: spec for key, spec in tensors.specs.items() if key not in frozen}
        aliases = {alias: key for alias, key in schema.aliases.items() if key in tensors.specs}
        metadata = {**self.notes, **weights.metadata_of(named or [], schema.aliases)}
        export.export_stored(tensors, aliases, assets, self.path, metadata=metadata)

    def write_for(self, evaluator: "Evaluator") -> None:
        """Write it with the task's assets. If the task exports no frozen weights, refer to the federation's copy."""
        named = None
        if not evaluator.task.exports_frozen and self.schema.of("frozen"):
            frozen = Path(self.files["frozen"])
            tensors = {key: (key, spec) for key, spec in TensorFiles([frozen]).specs.items()}
            digests = references.digests_of(references.stamp_of(frozen))
            named = [references.described(frozen, digests, tensors, self.path)]
            named += evaluator.frozen.of_quantized(self.path)
        self.write(evaluator.assets, named)
