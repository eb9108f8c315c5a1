"""The chat task: a Hugging Face model, its conversations, and a loss on the assistant's tokens."""

import logging
import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import oarlock
from oarlock.tasks.arguments import check_encoding, check_shares, refuse
from oarlock.tasks.contracts import compared
from oarlock.tasks.text import lora_settings, mixing, next_token
from oarlock.tasks.text.chat import formats, preferences
from oarlock.tasks.text.files import Corpus, corpora, other_corpus
from oarlock.tasks.text.tokens import IGNORED

if TYPE_CHECKING:
    from oarlock.tasks.text.chat.samples import Conversations, Sample
    from oarlock.tasks.text.chat.template import Template
    from oarlock.tasks.text.huggingface.model import LanguageModel

_log = logging.getLogger(__name__)
_CONTEXT, _MOST_HELD_OUT = 2048, 1000


class Chat(oarlock.Task):
    """Fine-tune a language model on conversations, or by DPO on chosen and rejected answers.

    Args:
        data_dir: A JSON Lines, JSON, CSV or Parquet file or a folder of them, optionally split into train and val.
        model: A Hugging Face causal language model, by hub name or folder.
        template: A Jinja chat template or its file, or plain. Unset, the model's own.
        context: The tokens to keep of each conversation. Unset, 2048 or the model's limit if lower.
        packing: False pads a micro-batch's conversations, where the default joins them.
        lora: The rank of LoRA adapters to train, in place of the model's own weights.
        lora_alpha: The adapters' output is scaled by lora_alpha / lora. Unset, twice the rank.
        lora_targets: The layers to adapt, separated by commas, or all-linear. Unset, peft's choice.
        quantize: nf4 holds the frozen linear layers in 4 bits.
        dropout: The dropout probability. Unset, the model's own, or 0 for DPO.
        beta: For DPO, how closely to keep to the reference. Unset, 0.1.
        reference: For DPO, the reference model's name or folder. Unset, the model as it was.
        mix: Files or folders in data_dir with their weights, as in talk:3,code:1.
        val_fraction: The tail to validate on, where there are no files for it. Unset, 0.1, and 1000 at most.
        encoding: The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252.
    """

    logits_on_demand = True

    def __init__(
        self,
        data_dir: str | Path | None = None,
        model: str | Path | None = None,
        template: str | None = None,
        context: int | None = None,
        packing: bool = True,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: str | list[str] | None = None,
        quantize: str | None = None,
        dropout: float | None = None,
        beta: float | None = None,
        reference: str | Path | None = None,
        mix: str | dict[str, float] | None = None,
        val_fraction: float | None = None,
        encoding: str | None = None,
    ) -> None:
        if not model:
            raise oarlock.BadInput(
                "chat needs a model; add one, as in --set model=HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        if context is not None and context < 2:
            raise oarlock.BadInput(f"context={context} is too small; use 2 or more")
        if beta is not None and not 0 < beta < math.inf:
            raise oarlock.BadInput(f"beta={beta} is out of range; use more than 0")
        check_shares(dropout=dropout, val_fraction=val_fraction)
        check_encoding(encoding)
        self._lora = lora_settings.lora_of(lora, lora_alpha, lora_targets, quantize)
        self.exports_frozen = self._lora is None
        self._path, self._mix = Path(data_dir).expanduser() if data_dir else None, mix
        self._name, self._given_template, self._given_context = model, template, context
        self._wants_packing, self._dropout, self._beta, self._reference_name = (
            packing,
            dropout,
            beta,
            reference,
        )
        self._val_fraction, self._encoding = val_fraction, encoding

    def model(self) -> nn.Module:
        from oarlock.tasks.text.huggingface import packing

        base = self._files.build(frozen=self._lora is not None)
        self._files.stop_at(base, self._template.end_of_turn)
        if self._packs:
            packing.switch_on(base, self._context)
        self.reports_perplexity = not self._has_preferences and type(self).loss is Chat.loss
        self._built = self._files.adapted(base, self._lora)
        return self._built

    def dataset(self, split: str) -> Any:
        parts = [each[split] for each in self._sources if split in each]
        if split not in ("train", "val"):
            found = (other_corpus(path, split, self._encoding, None, True) for path in self._weights)
            parts = [self._read(each) for each in found if each]
        return mixing.joined(parts, list(self._weights.values()) if split == "train" else None)

    def collate(self, samples: list["Sample"]) -> dict[str, Any]:
        from oarlock.tasks.text.huggingface import packing

        ids, labels = zip(*(sequence for sample in samples for sequence in sample), strict=True)
        sizes = {"sizes": tuple(map(len, ids))}
        if self._packs:
            return (
                packing.packed(ids) | sizes | {"labels": torch.cat(labels)[None], "lengths": sizes["sizes"]}
            )
        # Padding comes last, where no real token attends to it, so its id does not matter.
        padded = pad_sequence(list(ids), batch_first=True)
        return sizes | {
            "input_ids": padded,
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            "labels": pad_sequence(list(labels), batch_first=True, padding_value=IGNORED),
            "lengths": (padded.shape[1],) * len(ids),
        }

    def inputs(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in batch.items() if key not in ("labels", "lengths", "sizes")}

    def loss(self, output: Any, batch: dict[str, Any]) -> oarlock.Mean:
        return next_token.balanced(self._of_answers(output, batch), output, self._files.balancing_weight)

    def _of_answers(self, output: Any, batch: dict[str, Any]) -> oarlock.Mean:
        if not self._has_preferences:
            return next_token.loss(output.logits, batch["labels"])
        with torch.no_grad():
            before = self._of_reference(batch, output.logits.dtype)
        rewards = (self._beta or 0.1) * (preferences.log_likelihoods(output.logits, batch) - before)
        margins = rewards[:, 0] - rewards[:, 1]
        output["margins"] = margins.detach()
        return oarlock.Mean(-functional.logsigmoid(margins).sum(), len(margins))

    def metrics(self, output: Any, batch: dict[str, Any]) -> dict[str, Any]:
        balancing = next_token.balancing_metric(output, batch["labels"])
        if not self._has_preferences:
            return next_token.metrics(output.logits, batch["labels"]) | balancing
        margins = output["margins"]
        return balancing | {
            "accuracy": oarlock.Mean((margins > 0).sum(), len(margins)),
            "margin": oarlock.Mean(margins.sum(), len(margins)),
        }

    def predictions(self, output: Any, batch: dict[str, Any]) -> Any:
        """The likeliest next token at each position. For DPO, the log-likelihoods of the two answers."""
        if self._has_preferences:
            return preferences.log_likelihoods(output.logits, batch)
        guesses = output.logits.argmax(-1).flatten().split(list(batch["lengths"]))
        return [each[:size].tolist() for each, size in zip(guesses, batch["sizes"], strict=True)]

    def contract(self) -> oarlock.Contract:
        # Not `model`, which may be a folder of each silo's own. Its tensors are compared instead.
        adapters = "lora", "lora_alpha", "lora_targets", "quantize"
        names = "template", "context", "dropout", "beta", "reference"
        return oarlock.Contract(arguments=compared(self, Chat, *adapters, *names))

    def defaults(self) -> dict[str, Any]:
        rates = (5e-5, 1e-6) if self._has_preferences else (2e-4, 2e-5)
        recipe: dict[str, Any] = {"epochs": 3, "optimizer": "adamw", "clip_norm": 1.0, "batch_size": 8}
        recipe |= {"lr": rates[self._lora is None], "schedule": "linear"}
        return recipe | ({"init_from": self._files.init_from} if self._files.init_from else {})

    def save_assets(self, folder: Path) -> None:
        self._files.tokenizer.save_pretrained(folder)

    def _of_reference(self, batch: dict[str, Any], dtype: torch.dtype) -> Tensor:
        if self._lora and self._reference_name is None:
            with preferences.without_adapters(self._built), torch.compiler.set_stance("force_eager"):
                return preferences.log_likelihoods(self._built(**self.inputs(batch)).logits, batch)
        return preferences.of_plain_model(self._reference.to(batch["labels"].device, dtype), batch)

    @cached_property
    def _reference(self) -> Any:
        from oarlock.tasks.text.huggingface.model import LanguageModel

        files = LanguageModel(self._reference_name, True, None) if self._reference_name else self._files
        if files.tokenizer.get_vocab() != self._files.tokenizer.get_vocab():
            raise oarlock.BadInput(
                f"reference={files.name} has another tokenizer than {self._files.name}; name one that shares it"
            )
        return files.for_generation(None).requires_grad_(False)

    @cached_property
    def _files(self) -> "LanguageModel":
        lora_settings.require_packages(self._lora)
        from oarlock.tasks.text.huggingface.model import LanguageModel

        dropout = 0.0 if self._dropout is None and self._has_preferences else self._dropout
        return LanguageModel(self._name, True, dropout)

    @cached_property
    def _template(self) -> "Template":
        from oarlock.tasks.text.chat.template import Template

        return Template(self._files, self._given_template)

    @cached_property
    def _context(self) -> int:
        return self._files.context(self._given_context, _CONTEXT)

    @cached_property
    def _packs(self) -> bool:
        if self._wants_packing and (reason := self._files.why_not_packed(self._context)):
            _log.warning("conversations are padded, not packed, for %s: %s", self._files.name, reason)
            return False
        return self._wants_packing

    @cached_property
    def _weights(self) -> dict[Path, float]:
        return mixing.sources(self._path, self._mix, "chat")

    @cached_property
    def _corpora(self) -> list[dict[str, Corpus]]:
        return [corpora(path, self._encoding, None, are_records=True) for path in self._weights]

    @cached_property
    def _has_preferences(self) -> bool:
        """Whether to train by DPO. The first record decides, or the arguments at a coordinator without data."""
        if not (self._path or self._mix):
            return self._beta is not None or self._reference_name is not None
        if not (found := formats.is_preference(next(self._corpora[0]["train"].records())[0])):
            refuse(
                'for data without "chosen" and "rejected"; leave it out',
                beta=self._beta,
                reference=self._reference_name,
            )
        return found

    @cached_property
    def _sources(self) -> list[dict[str, "Conversations"]]:
        from oarlock.tasks.text.chat import samples

        found, first = [], next(self._corpora[0]["train"].records())[0]
        for splits in self._corpora:
            data = {split: self._read(corpus) for split, corpus in splits.items()}
            if "val" in data:
                refuse(f"as {splits['val'].root} is there; leave it out", val_fraction=self._val_fraction)
            elif held := self._held_out(len(data["train"])):
                _log.warning("validating on the last %s of them", f"{held:,}")
                data = {
                    "train": data["train"].part(slice(-held)),
                    "val": data["train"].part(slice(-held, None)),
                }
            found.append(data)
        if unread := formats.unread(first):
            _log.warning("these fields are not read: %s", ", ".join(unread[:8]))
        _log.warning(
            "the first sample, with its ⟦trained tokens⟧:\n%s", samples.shown(found[0]["train"], self._files)
        )
        return found

    def _held_out(self, count: int) -> int:
        if self._val_fraction is None:
            return min(count // 10, _MOST_HELD_OUT)
        return min(count - 1, math.ceil(count * self._val_fraction))

    def _read(self, corpus: Corpus) -> "Conversations":
        from oarlock.tasks.text.chat import samples

        data = samples.read(corpus, self._files, self._template, self._context, 1 + self._has_preferences)
        truncated, empty, trained = data.counts
        if not data:
            raise oarlock.BadInput(
                f"none of the {empty:,} records in {corpus.root} has an assistant's turn within its first "
                f"{self._context} tokens; add such turns, or raise --set context=N"
            )
        _log.warning(
            "%s: %s, with %s tokens, %s of them trained; %s truncated at %s tokens; %s left out with nothing to learn",
            corpus.root,
            f"{len(data):,} {'pairs' if self._has_preferences else 'conversations'}",
            *(f"{each:,}" for each in (len(data.arrays["tokens"]), trained, truncated, self._context, empty)),
        )
        return data
