"""`oarlock generate`: rebuild a language model from what a run has stored, and hand it to the text tasks' sampler."""

import tempfile
from pathlib import Path

from oarlock import extras
from oarlock.checkpoint import adapters, export, merging
from oarlock.checkpoint.tensor_files import read_whole
from oarlock.config import resolve
from oarlock.errors import BadInput
from oarlock.launch import api
from oarlock.launch.exporting import Trained
from oarlock.launch.task_loading import TaskSource
from oarlock.tasks.text import generation
from oarlock.tasks.text.generation import Request
from oarlock.training import resolved_config


def answer(path: Path, best: bool, base: Path | None, request: Request) -> str:
    if (path / adapters.CONFIG).is_file():
        raise BadInput(
            f"{path} holds only an adapter; name the folder of its run, or export that with --merge"
        )
    if (
        (path / "config.json").is_file()
        and not (path / "metrics.jsonl").exists()
        and not (path / "checkpoints").exists()
    ):
        if best or base:
            raise BadInput(
                f"{'--best' if best else '--base'} is for a run, and {path} is one model; leave it out"
            )
        extras.require("huggingface", "generate")
        return generation.of_folder(path, None, request, is_chat=None)
    trained = Trained.open(path, best, base, api.say)
    task = trained.training.get("task") if trained.training.get("built_in") else None
    tensors, aliases, assets = trained.merged()
    if assets:
        extras.require("huggingface", "generate")
        if not (trained.training or (trained.assets and trained.assets.is_adapter)):
            return generation.of_folder(path / "model", None, request, is_chat=None)
        merging.class_of(merging.config_of(assets.files["config.json"]))
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            for name, content in assets.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            state = export.as_in_folder(tensors, aliases, assets)
            return generation.of_folder(
                Path(folder), state, request, is_chat=False if task == "Text" else None
            )
    if task != "Text":
        raise BadInput(
            f"{path} is not a run of chat or text, nor of a Hugging Face language model; try oarlock predict"
        )
    arguments = resolve.only(resolved_config.saved_layers(trained.training)[0], frozenset({"set"}))
    model = TaskSource("text").make(arguments).model()
    model.load_state_dict({key: read_whole(tensors, aliases.get(key, key)) for key in model.state_dict()})
    return generation.of_bytes(model, request)
