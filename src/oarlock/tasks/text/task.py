"""The text task: a small GPT over bytes, or a Hugging Face model with its tokenizer."""

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

import oarlock
from oarlock.tasks.arguments import check_counts, check_encoding, check_shares, refuse
from oarlock.tasks.contracts import compared
from oarlock.tasks.gpt import GPT
from oarlock.tasks.text import lora_settings, mixing, next_token, store, tokens
from oarlock.tasks.text.files import Corpus, corpora, other_corpus
from oarlock.tasks.text.tokens import Ids
from oarlock.tasks.text.windows import Windows, separated

if TYPE_CHECKING:
    from oarlock.tasks.text.huggingface.model import LanguageModel

HELD_OUT = 0.1
_BATCHES_A_BLOCK = 8
_SEE_LOGITS = ("model", "forward", "loss", "metrics", "predictions")


class Text(oarlock.Task):
    """Predict the next byte or token of text.

    Args:
        data_dir: A file of text, records or token ids, or a folder of them, optionally split into train and val.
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
        quantize: nf4 holds the frozen linear layers in 4 bits, under LoRA.
        mix: Files or folders in data_dir with their weights, as in books:3,code:1.
        separate_documents: True keeps a Hugging Face model from attending from one document to another.
    """

    logits_on_demand = reports_perplexity = True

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
        quantize: str | None = None,
        mix: str | dict[str, float] | None = None,
        separate_documents: bool = False,
    ) -> None:
        if logits_on_demand is not None:
            self.logits_on_demand = logits_on_demand
        sizes = {"layers": layers, "width": width, "heads": heads}
        check_counts(**sizes, context=context)
        check_shares(dropout=dropout, val_fraction=val_fraction)
        check_encoding(encoding)
        if model == "":
            raise oarlock.BadInput("model is empty; give a Hugging Face name or folder, or leave it out")
        if model is None:
            refuse(
                "for the byte-level GPT; add --set model=NAME",
                lora=lora,
                pretrained=pretrained or None,
                separate_documents=separate_documents or None,
            )
        else:
            refuse(f"as {model} has its own size; leave it out", **sizes)
        self._lora = lora_settings.lora_of(lora, lora_alpha, lora_targets, quantize)
        self.exports_frozen = quantize is None
        if pretrained is False:
            refuse("with pretrained=false, as it would freeze random weights; drop one of them", lora=lora)
        layers, width, heads = layers or 4, width or 128, heads or 4
        if width % heads:
            raise oarlock.BadInput(
                f"heads={heads} does not divide width={width}; use width={math.ceil(width / heads) * heads} "
                "or change heads"
            )
        self._path = Path(data_dir).expanduser() if data_dir else None
        self._size = (layers, width, heads)
        self._explicit_context = context
        self._dropout = dropout
        self._val_fraction = val_fraction
        self._encoding = encoding
        self._field = field
        self._name = model
        self._pretrained = pretrained is not False
        self._mix, self._is_separated = mix, separate_documents

    def __init_subclass__(cls, **options: Any) -> None:
        """Give full logits to a subclass that overrides a method that sees them, unless it opts in."""
        super().__init_subclass__(**options)
        own_code = (getattr(cls, name) is not getattr(Text, name) for name in _SEE_LOGITS)
        if any(own_code) and not any(
            "logits_on_demand" in vars(each) for each in cls.__mro__[: cls.__mro__.index(Text)]
        ):
            cls.logits_on_demand = False
        if cls.loss is not Text.loss and "reports_perplexity" not in vars(cls):
            cls.reports_perplexity = False

    def model(self) -> nn.Module:
        context = self._context
        if self._huggingface is None:
            return GPT(256, context, *self._size, self._dropout or 0.0)
        model = self._huggingface.build(frozen=self._lora is not None)
        if self._is_separated:
            from oarlock.tasks.text.huggingface import packing

            if reason := self._huggingface.why_not_packed(context):
                raise oarlock.BadInput(
                    f"separate_documents cannot work for {self._name}, as {reason}; leave it out"
                )
            packing.switch_on(model, context)
        return self._huggingface.adapted(model, self._lora)

    def dataset(self, split: str) -> Any:
        start = self._huggingface.special_tokens[0] if self._huggingface else ()
        parts = [
            Windows(each[split], self._context, start, str(path))
            for path, each in zip(self._weights, self._tokens, strict=True)
            if split in each
        ]
        if split not in ("train", "val"):
            found = (other_corpus(path, split, self._encoding, self._field) for path in self._weights)
            parts = [
                Windows(self._stored(each), self._context, start, str(each.root)) for each in found if each
            ]
        return mixing.joined(parts, list(self._weights.values()) if split == "train" else None)

    def collate(self, samples: list[Any]) -> Any:
        batch = super().collate(samples)
        if self._is_separated and self._huggingface:
            return separated(batch[0], batch[1], self._huggingface.end_of_text())
        return batch

    def loss(self, output: Any, batch: tuple[Any, Tensor]) -> oarlock.Mean:
        loss = next_token.loss(_logits(output), batch[1])
        return next_token.balanced(
            loss, output, self._huggingface.balancing_weight if self._huggingface else 0
        )

    def metrics(self, output: Any, batch: tuple[Any, Tensor]) -> dict[str, oarlock.Mean]:
        return next_token.metrics(_logits(output), batch[1]) | next_token.balancing_metric(output, batch[1])

    def predictions(self, output: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the likeliest next token at each position. The logits would be thousands of times as large."""
        guesses = _logits(output).argmax(-1)
        return guesses.view(-1, self._context) if self._is_separated else guesses

    def contract(self) -> oarlock.Contract:
        # Not `model`, which may be a folder of each silo's own. Its tensors are compared instead.
        sizes, adapters = (
            ("layers", "width", "heads", "context"),
            ("lora", "lora_alpha", "lora_targets", "quantize"),
        )
        return oarlock.Contract(
            arguments=compared(self, Text, *sizes, *adapters, "dropout", "separate_documents")
        )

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
        lora_settings.require_packages(self._lora)
        from oarlock.tasks.text.huggingface.model import LanguageModel

        return LanguageModel(self._name, self._pretrained, self._dropout)

    @cached_property
    def _context(self) -> int:
        explicit = self._explicit_context
        return self._huggingface.context(explicit, 512) if self._huggingface else explicit or 128

    @cached_property
    def _weights(self) -> dict[Path, float]:
        return mixing.sources(self._path, self._mix, "text")

    @cached_property
    def _tokens(self) -> list[dict[str, Ids]]:
        """The token ids of each source, by split."""
        return list(map(self._splits_of, self._weights))

    def _stored(self, corpus: Corpus) -> Ids:
        if (model := self._huggingface) is None:
            blocks = tokens.grouped(corpus.passages(), 1 << 20)
            return store.tokenized(
                corpus, "bytes", {"tokens": "uint8"}, blocks, lambda each: {"tokens": tokens.byte_ids(each)}
            )["tokens"]
        batches = tokens.batches(corpus.passages(model.vocabulary, as_documents=self._is_separated))
        return store.tokenized(
            corpus,
            ["text", model.fingerprint, self._is_separated],
            {"tokens": tokens.dtype_for(model.vocabulary)},
            tokens.in_blocks(batches, _BATCHES_A_BLOCK),
            lambda block: {"tokens": tokens.ids_of(block, model, *model.special_tokens)},
        )["tokens"]

    def _splits_of(self, path: Path) -> dict[str, Ids]:
        splits = corpora(path, self._encoding, self._field)
        if "val" in splits:
            refuse(f"as {path} has validation files; leave it out", val_fraction=self._val_fraction)
        context, tokenizer = self._context, self._huggingface
        ids = {split: self._stored(corpus) for split, corpus in splits.items()}
        fraction = HELD_OUT if self._val_fraction is None else self._val_fraction
        if fraction and "val" not in ids:
            whole = ids["train"]
            cut = len(whole) - round(len(whole) * fraction)
            ids = {"train": whole[:cut], "val": whole[cut:]}
        if len(ids["train"]) <= context:
            raise oarlock.BadInput(
                f"{path} has too little text: {len(ids['train'])} {'tokens' if tokenizer else 'bytes'} "
                f"to train on, and one sample needs {context + 1}; add text, or shorten samples with "
                "--set context=N"
            )
        if "val" in ids and len(ids["val"]) < 2:
            raise oarlock.BadInput(
                f"{path} has too little text to validate on; add text, or set val_fraction "
                "higher, or to 0 for no validation"
            )
        return ids


def _logits(output: Any) -> Tensor:
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits
