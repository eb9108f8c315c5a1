"""Find a model's files, in a local folder or on the hub, and download no more than is needed."""

import json
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from safetensors import safe_open

import oarlock
from oarlock.tasks.text.huggingface.quiet import refusing

_CONFIGS = ["config.json", "generation_config.json", "adapter_config.json"]
_TOKENIZER = [
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tekken.json",
    "*.model",
    "*.tiktoken",
]
# In the order that transformers prefers them.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """The hub name, or the absolute folder."""
    folder: Path
    on_hub: bool

    def weights(self) -> list[Path]:
        """The files of the best format that the model has. There are none if it has no weights."""
        for single in _WEIGHTS:
            index = f"{single}.index.json"
            self._fetch([single, index])
            if (self.folder / single).is_file():
                return [self.folder / single]
            if (self.folder / index).is_file():
                with refusing(f"cannot read {self.folder / index}", "copy or download it again"):
                    shards = sorted(
                        set(json.loads((self.folder / index).read_bytes())["weight_map"].values())
                    )
                self._fetch(shards)
                for shard in shards:
                    if not (self.folder / shard).is_file():
                        raise oarlock.BadInput(f"{self.name} lacks {shard}, which {index} lists; add it")
                return [self.folder / shard for shard in shards]
        return []

    def _fetch(self, patterns: list[str]) -> None:
        if self.on_hub:
            # A snapshot is named for its commit. Pinned, all files land in one folder.
            _download(self.name, patterns, revision=self.folder.name)


def locate(model: str | Path) -> ModelFiles:
    """The config and the tokenizer, without the weights. A folder wins over a hub name."""
    name, path = str(model), Path(model).expanduser()
    if path.is_dir():
        files = ModelFiles(str(path.absolute()), path.absolute(), on_hub=False)
    elif isinstance(model, Path) or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise oarlock.BadInput(
            f"model={name} is not a folder; give the folder that holds config.json, or a name on the "
            "Hugging Face hub"
        )
    else:
        files = ModelFiles(name, _download(name, _CONFIGS + _TOKENIZER), on_hub=True)
    if (files.folder / "adapter_config.json").exists():
        raise oarlock.BadInput(f"{files.name} holds a peft adapter; give its base model, or merge the two")
    if not (files.folder / "config.json").is_file():
        raise oarlock.BadInput(f"{files.name} has no config.json; give a model that save_pretrained wrote")
    return files


def stored_shapes(weights: list[Path]) -> dict[str, tuple[int, ...]]:
    """What safetensors files hold, from their headers alone."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in weights:
        with refusing(f"cannot read {path}", "copy or download it again"), safe_open(path, "pt") as file:
            keys = file.keys()
            shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
    return shapes


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    with refusing(
        f"model={name} is not a folder, and cannot be fetched from the Hugging Face hub",
        "check the name and the connection, and for a gated model run `hf auth login`",
    ):
        # Sub-folders hold the same model for other runtimes.
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
