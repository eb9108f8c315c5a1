"""A Hugging Face model with a head for the table's classes, and its tokenizer."""

import copy
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

import oarlock
from oarlock.tasks.table.files import Cells, folded, shown
from oarlock.tasks.text.huggingface.files import LOCAL, load_tokenizer, locate, quiet, read_config, refusing

_CONTEXT, _ROWS_AT_ONCE = 512, 2048


class Classifier:
    def __init__(self, model: str | Path) -> None:
        self._files = files = locate(model)
        self._config: Any = read_config(files)
        kind = self._config.model_type
        # XLNet classifies by its last position, which padding on the right would fill.
        if (
            type(self._config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            or kind == "xlnet"
        ):
            raise oarlock.BadInput(
                f"{files.name} is a {kind} model, which cannot classify a table's text; "
                "use one such as distilbert/distilbert-base-uncased"
            )

    @cached_property
    def tokenizer(self) -> Any:
        name = self._files.name
        tokenizer: Any = load_tokenizer(self._files.folder, name)
        if tokenizer.pad_token is None:
            if tokenizer.eos_token is None:
                raise oarlock.BadInput(
                    f"{name} has no token to pad with; set pad_token in tokenizer_config.json"
                )
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "right"
        return tokenizer

    @cached_property
    def vocabulary(self) -> str:
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()

    def context(self, explicit: int | None) -> int:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if positions and "roberta" in self._config.model_type:
            positions -= self.tokenizer.pad_token_id + 1  # its positions start behind that id
        limit = min(positions or np.inf, self.tokenizer.model_max_length)
        least = self.tokenizer.num_special_tokens_to_add() + 1
        if explicit and not least <= explicit <= limit:
            raise oarlock.BadInput(
                f"context={explicit} does not suit {self._files.name}; use from {least} to {limit} tokens"
            )
        return explicit or int(min(limit, _CONTEXT))

    def in_own_order(self, classes: list[str]) -> list[str]:
        """Order the classes as the model's head has them, if it was trained on the same ones."""
        own = [folded(str(name)) for _, name in sorted(self._config.id2label.items())]
        if sorted(own) != sorted(map(folded, classes)):
            return classes
        return sorted(classes, key=lambda name: own.index(folded(name)))

    def build(self, classes: list[str] | None, target: str) -> nn.Module:
        name, config, labels = self._files.name, copy.deepcopy(self._config), classes or [target]
        config.id2label, config.label2id = dict(enumerate(labels)), {each: n for n, each in enumerate(labels)}
        config.problem_type = "single_label_classification" if classes else "regression"
        for part in (config, config.get_text_config()):
            part.pad_token_id = self.tokenizer.pad_token_id
            if hasattr(part, "use_cache"):
                part.use_cache = False
        if not self._files.weights():
            raise oarlock.BadInput(
                f"{name} has no weights (model.safetensors or pytorch_model.bin); add them"
            )
        with refusing(f"cannot load the weights of {name}", "they must be whole files of plain tensors"):
            loaded: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
                self._files.folder,
                config=config,
                dtype=torch.float32,
                weights_only=True,
                ignore_mismatched_sizes=True,  # a head for other classes
                output_loading_info=True,
                **LOCAL,
            )
        model, report = loaded
        unfilled = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        inside = [
            key for key in unfilled if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key
        ]
        if inside:
            raise oarlock.BadInput(
                f"the weights of {name} do not fit its config.json: they lack {shown(sorted(inside), 2)}; "
                "give the model's own files"
            )
        model.name_or_path = model.config.name_or_path = name
        trainable: nn.Module = model.train()
        return trainable

    def tokens(self, texts: Cells, context: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids [rows, longest], padded on the right, and each row's length."""
        tokenizer, rows = self.tokenizer, list[NDArray[np.int32]]()
        with quiet():
            for start in range(0, len(texts), _ROWS_AT_ONCE):
                some = texts[start : start + _ROWS_AT_ONCE].to_pylist()
                encoded = tokenizer(some, truncation=True, max_length=context, return_attention_mask=False)
                # A model needs one token, also for an empty text.
                rows += [np.array(ids or [tokenizer.pad_token_id], np.int32) for ids in encoded["input_ids"]]
        lengths = np.array(list(map(len, rows)))
        ids = np.full((len(rows), lengths.max()), tokenizer.pad_token_id, np.int32)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = np.concatenate(rows)
        if ids.max() >= (size := self._config.get_text_config().vocab_size):
            raise oarlock.BadInput(
                f"the tokenizer of {self._files.name} gives id {ids.max()}, and the model has only {size} tokens; "
                "use the model's own tokenizer"
            )
        return ids, lengths

    def save_tokenizer(self, folder: Path, context: int) -> None:
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.model_max_length = context
        with quiet():
            tokenizer.save_pretrained(folder)


def arguments(ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """Make the model's inputs, trimmed to the micro-batch's longest text."""
    longest = int(lengths.max())
    mask = torch.arange(longest, device=ids.device) < lengths[:, None]
    return {"input_ids": ids[:, :longest].long(), "attention_mask": mask.long()}
