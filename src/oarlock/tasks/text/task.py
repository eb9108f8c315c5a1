"""The text task: a small GPT over bytes, or a Hugging Face model with its tokenizer."""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.gpt import GPT
from oarlock.tasks.text.files import read_splits
from oarlock.tasks.text.tokens import Ids, byte_ids, token_ids

if TYPE_CHECKING:
    from oarlock.tasks.text.huggingface.model import LanguageModel

IGNORED = -100
HELD_OUT = 0.1
_SEE_LOGITS = ("model", "forward", "loss", "metrics", "predictions")


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Consecutive (ids, next ids) windows. Every token but the first is a label exactly once.

    Each window begins with the tokens `start`, since a model such as Gemma has never seen a sequence without them.
    """

    def __init__(self, tokens: Ids, context: int, start: Sequence[int] = ()) -> None:
        self.tokens = tokens
        self.context = context
        self._start = torch.tensor(start[:context], dtype=torch.int64)
        self._stride = context + 1 - max(1, len(self._start))
        self._first_label = len(self._start) * self._has_start(self._span(0, context)) if start else 1

    def __len__(self) -> int:
        return math.ceil((len(self.tokens) - self._first_label) / self._stride)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        first = self._first_label + range(len(self))[position] * self._stride
        window = self._span(first, first + self._stride)
        if not len(self._start):
            window = self._span(first - 1, first + self._stride)
        elif not self._has_start(window) or len(window) == len(self._start):
            window = torch.cat([self._start, window])
        padding = (0, self.context + 1 - len(window))
        return functional.pad(window[:-1], padding), functional.pad(window[1:], padding, value=IGNORED)

    def _span(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.tokens[start:stop].astype("int64"))

    def _has_start(self, window: Tensor) -> bool:
        return torch.equal(window[: len(self._start)], self._start)


class Text(oarlock.Task):
    """Predict the next byte or token of text.

    Args:
        data_dir: A text, JSON Lines or CSV file or a folder of them, optionally split into train and val.
        layers: The byte-level GPT's transformer blocks. Unset, 4.
        width: The size of each of its tokens' vectors. Unset, 128.
        heads: The attention heads in each of its blocks. They must divide the width. Unset, 4.
        context: The tokens in each sample. Unset, 128 bytes, or 512 tokens or the model's limit if lower.
        dropout: The dropout probability. Unset, 0, or a Hugging Face model's own.
        val_fraction: The tail of the text to validate on, where there are no files for it. Unset, 0.1.
        encoding: The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252.
        field: The field or column of each record that holds its text. Unset, "text".
        model: A Hugging Face causal language model, by hub name or folder. Unset, the byte-level GPT.
        pretrained: False trains that model's architecture from scratch.
        lora: The rank of LoRA adapters to train, in place of that model's own weights.
        lora_alpha: The adapters' output is scaled by lora_alpha / lora. Unset, twice the rank.
        lora_targets: The layers to adapt, separated by commas, or all-linear. Unset, peft's choice.
        logits_on_demand: False computes whole logits, where the default is a chunk of tokens at a time.
    """

    logits_on_demand = True

    def __init__(
        self,
        data_dir: str | Path | None = None,
        layers: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        context: int | None = None,
        dropout: float | None = None,
        val_fraction: float | None = None,
        encoding: str | None = None,
        field: str | None = None,
        model: str | Path | None = None,
        pretrained: bool | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: str | list[str] | None = None,
        logits_on_demand: bool | None = None,
    ) -> None:
        if logits_on_demand is not None:
            self.logits_on_demand = logits_on_demand
        sizes = {"layers": layers, "width": width, "heads": heads}
        for name, count in {**sizes, "context": context, "lora": lora}.items():
            if count is not None and count < 1:
                raise oarlock.BadInput(f"{name}={count} is too small; use 1 or more")
        for name, share in {"dropout": dropout, "val_fraction": val_fraction}.items():
            if share is not None and not 0 <= share < 1:
                raise oarlock.BadInput(f"{name}={share} is out of range; use at least 0 and less than 1")
        if lora_alpha is not None and not 0 < lora_alpha < math.inf:
            raise oarlock.BadInput(f"lora_alpha={lora_alpha} is out of range; use more than 0")
        if model == "":
            raise oarlock.BadInput("model is empty; give a Hugging Face name or folder, or leave it out")
        if model is None:
            _refuse("for the byte-level GPT; add --set model=NAME", lora=lora, pretrained=pretrained or None)
        else:
            _refuse(f"as {model} has its own size; leave it out", **sizes)
        if lora is None:
            _refuse("without LoRA; add --set lora=RANK", lora_alpha=lora_alpha, lora_targets=lora_targets)
        if pretrained is False:
            _refuse("with pretrained=false, as it would freeze random weights; drop one of them", lora=lora)
        layers, width, heads = layers or 4, width or 128, heads or 4
        if width % heads:
            raise oarlock.BadInput(
                f"heads={heads} does not divide width={width}; use width={math.ceil(width / heads) * heads} "
                "or change heads"
            )
        if encoding is not None:
            try:
                "text".encode(encoding)
            except (LookupError, ValueError):
                raise oarlock.BadInput(f"encoding={encoding} is unknown; use a name such as cp1252") from None
        self._path = Path(data_dir).expanduser() if data_dir else None
        self._size = (layers, width, heads)
        self._explicit_context = context
        self._dropout = dropout
        self._val_fraction = val_fraction
        self._encoding = encoding
        self._field = field
        self._name = model
        self._pretrained = pretrained is not False
        self._lora = None if lora is None else (lora, lora_alpha or 2 * lora, _layer_names(lora_targets))

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass's own code gets whole logits, unless it asks."""
        super().__init_subclass__(**options)
        own_code = (getattr(cls, name) is not getattr(Text, name) for name in _SEE_LOGITS)
        if any(own_code) and not any(
            "logits_on_demand" in vars(each) for each in cls.__mro__[: cls.__mro__.index(Text)]
        ):
            cls.logits_on_demand = False

    def model(self) -> nn.Module:
        context = self._context
        if self._huggingface is None:
            return GPT(256, context, *self._size, self._dropout or 0.0)
        model = self._huggingface.build(frozen=self._lora is not None)
        if self._lora is None:
            return model
        from oarlock.tasks.text.huggingface.lora import adapt

        return adapt(model, *self._lora)

    def dataset(self, split: str) -> Windows | None:
        tokens = self._tokens.get(split)
        start = self._huggingface.special_tokens[0] if self._huggingface else ()
        return None if tokens is None else Windows(tokens, self._context, start)

    def loss(self, output: Any, batch: tuple[Tensor, Tensor]) -> oarlock.Mean:
        logits, labels = _logits(output).flatten(0, 1), batch[1].flatten()
        # A sum over thousands of tokens overflows half precision.
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        total = functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
        return oarlock.Mean(total, (labels != IGNORED).sum())

    def metrics(self, output: Any, batch: tuple[Tensor, Tensor]) -> dict[str, oarlock.Mean]:
        guesses, labels = _logits(output).argmax(-1), batch[1]
        return {"accuracy": oarlock.Mean((guesses == labels).sum(), (labels != IGNORED).sum())}

    def predictions(self, output: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the likeliest next token at each position. The logits would be thousands of times as large."""
        return _logits(output).argmax(-1)

    def defaults(self) -> dict[str, Any]:
        recipe: dict[str, Any] = {"epochs": 3, "optimizer": "adamw", "clip_norm": 1.0}
        if self._huggingface is None:
            return recipe | {"batch_size": 16, "lr": 2e-3, "schedule": "one-cycle"}
        if not self._pretrained:
            return recipe | {"batch_size": 16, "lr": 6e-4, "schedule": "one-cycle"}
        if folder := self._huggingface.init_from:
            recipe["init_from"] = folder
        return recipe | {"batch_size": 8, "lr": 2e-4 if self._lora else 5e-5, "schedule": "linear"}

    def save_assets(self, folder: Path) -> None:
        if self._huggingface is not None:
            self._huggingface.tokenizer.save_pretrained(folder)

    @cached_property
    def _huggingface(self) -> "LanguageModel | None":
        if self._name is None:
            return None
        for package in ("transformers", "peft") if self._lora else ("transformers",):
            if find_spec(package) is None:
                raise oarlock.BadInput(
                    f"{'lora' if package == 'peft' else 'model'} needs {package}, which is not installed; "
                    "run pip install '.[huggingface]' in Oarlock's folder"
                )
        from oarlock.tasks.text.huggingface.model import LanguageModel

        return LanguageModel(self._name, self._pretrained, self._dropout)

    @cached_property
    def _context(self) -> int:
        explicit = self._explicit_context
        if self._huggingface is None:
            return explicit or 128
        limit = self._huggingface.context_limit
        if explicit and limit and explicit > limit:
            raise oarlock.BadInput(
                f"context={explicit} is more than the {limit} tokens that {self._name} takes; use {limit} or less"
            )
        return explicit or min(512, limit or 512)

    @cached_property
    def _tokens(self) -> dict[str, Ids]:
        if self._path is None:
            raise oarlock.BadInput("text needs data; give --data-dir a text file or a folder of them")
        splits = read_splits(self._path, self._encoding, self._field)
        if "val" in splits:
            _refuse(f"as {self._path} has validation files; leave it out", val_fraction=self._val_fraction)
        context, tokenizer = self._context, self._huggingface
        ids = {
            split: byte_ids(passages)
            if tokenizer is None
            else token_ids(passages, tokenizer, *tokenizer.special_tokens)
            for split, passages in splits.items()
        }
        fraction = HELD_OUT if self._val_fraction is None else self._val_fraction
        if fraction and "val" not in ids:
            tokens = ids["train"]
            cut = len(tokens) - round(len(tokens) * fraction)
            ids = {"train": tokens[:cut], "val": tokens[cut:]}
        if len(ids["train"]) <= context:
            raise oarlock.BadInput(
                f"{self._path} has too little text: {len(ids['train'])} {'tokens' if tokenizer else 'bytes'} "
                f"to train on, and one sample needs {context + 1}; add text, or shorten samples with "
                "--set context=N"
            )
        if "val" in ids and len(ids["val"]) < 2:
            raise oarlock.BadInput(
                f"{self._path} has too little text to validate on; add text, or set val_fraction "
                "higher, or to 0 for no validation"
            )
        return ids


def _logits(output: Any) -> Tensor:
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits


def _refuse(reason: str, **settings: object) -> None:
    """Raise for the first of `settings` that is set, since it would have no effect."""
    for name, value in settings.items():
        if value is not None:
            raise oarlock.BadInput(f"{name}={value} has no use {reason}")


def _layer_names(targets: str | list[str] | None) -> list[str] | None:
    if targets is None:
        return None
    names = targets.replace(",", " ").split() if isinstance(targets, str) else list(targets)
    if not names:
        raise oarlock.BadInput("lora_targets is empty; name layers, as in q_proj,v_proj, or leave it out")
    return names
