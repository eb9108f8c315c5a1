"""Find a model's files in a local folder or on the hub, and download no more than is needed.

Every rank calls the Hugging Face libraries at once, so `quiet` and `refusing` keep their logs and tracebacks
off the screen.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import utils as hub
from safetensors import safe_open
from transformers.utils import logging

import oarlock
from oarlock import fetching
from oarlock.tasks.library_errors import as_bad_input

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
"""Options for `from_pretrained`: download nothing, and run none of the model's own code."""
_CONFIGS = ["config.json", "generation_config.json", "adapter_config.json"]
_TOKENIZER = [
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tekken.json",
    "*.model",
    "*.tiktoken",
]
# In the order that transformers prefers them.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ROWS = 1024


@dataclass(frozen=True)
class ModelFiles:
    """A model's local folder. For a hub model it is a snapshot, into which weights are downloaded on demand."""

    name: str
    """The hub name, or the absolute folder."""
    folder: Path
    on_hub: bool

    def weights(self) -> list[Path]:
        """Return the weight files in the best format that the model has: none if it has no weights."""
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
    """Find or download a model's config and tokenizer, but not its weights. A folder wins over a hub name."""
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
        raise oarlock.BadInput(
            f"{files.name} holds a peft adapter; give its base as the model and the adapter to --init-from, "
            "or merge the two with oarlock export --merge"
        )
    if not (files.folder / "config.json").is_file():
        raise oarlock.BadInput(f"{files.name} has no config.json; give a model that save_pretrained wrote")
    return files


def read_config(files: ModelFiles) -> transformers.PreTrainedConfig:
    """Load the model's config. A quantised model is refused."""
    with refusing(
        f"cannot read the config.json of {files.name}",
        "use an architecture that transformers knows, since a model's own code is never run",
    ):
        # A config may name an attention kernel to download and run. None leaves it to transformers.
        config: transformers.PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            files.folder, attn_implementation=None, return_dict=True, **LOCAL
        )
    # Its keys may well fit, and its numbers would then be read without their scales.
    if getattr(config, "quantization_config", None):
        raise oarlock.BadInput(f"{files.name} is quantised; use the model that it was made from")
    return config


def load_tokenizer(folder: Path, name: str) -> transformers.PreTrainedTokenizerBase:
    """Load the tokenizer in a model's folder. `name` names the model in errors."""
    fix = "save one beside the model with the tokenizer's save_pretrained"
    with refusing(f"cannot load the tokenizer of {name}", fix):
        tokenizer: transformers.PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            folder, **LOCAL
        )
    # Where the files are missing, transformers makes an all but empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise oarlock.BadInput(f"{name} has no tokenizer; {fix}")
    return tokenizer


def stored_tensors(weights: list[Path]) -> dict[str, torch.Tensor]:
    """Read the headers of safetensors files, as meta tensors of the right shapes."""
    tensors: dict[str, torch.Tensor] = {}
    for path in weights:
        with refusing(f"cannot read {path}", "copy or download it again"), safe_open(path, "pt") as file:
            keys = file.keys()
            tensors |= {key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in keys}
    return tensors


def are_equal(weights: list[Path], first: str, second: str) -> bool:
    """Compare two stored tensors of one shape, some rows at a time."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weights]
        file_of = {key: file for file in files for key in list(file.keys())}
        ours, theirs = (file_of[key].get_slice(key) for key in (first, second))
        if not (shape := ours.get_shape()):
            return torch.equal(ours[...], theirs[...])
        blocks = (slice(row, min(row + _ROWS, shape[0])) for row in range(0, shape[0], _ROWS))
        return all(torch.equal(ours[rows], theirs[rows]) for rows in blocks)


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    with refusing(
        f"model={name} is not a folder, and cannot be fetched from the Hugging Face hub",
        "check the name and the connection, and for a gated model run `hf auth login`",
    ):
        # Sub-folders hold the same model for other runtimes.
        return fetching.from_hub(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")


@contextmanager
def quiet() -> Iterator[None]:
    """Turn off the libraries' progress bars and warnings, and restore the user's settings afterwards."""
    with ExitStack() as undo:
        for library in (logging, hub.logging):
            undo.callback(library.set_verbosity, library.get_verbosity())
            library.set_verbosity_error()
        if logging.is_progress_bar_enabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            if not hub.are_progress_bars_disabled():
                undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        # Each rank would start a thread for every core, and warn when it forks loader workers.
        if "TOKENIZERS_PARALLELISM" not in os.environ:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            undo.callback(os.environ.pop, "TOKENIZERS_PARALLELISM")
        yield


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    """Run quietly, and turn any failure into a one-line `BadInput`."""
    with as_bad_input(what, fix), quiet():
        yield
