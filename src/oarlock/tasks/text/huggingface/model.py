"""Build a Hugging Face causal language model: on the meta device, if each rank can load its own shards later."""

import copy
import hashlib
import itertools
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import oarlock
from oarlock.tasks.text.huggingface import packing
from oarlock.tasks.text.huggingface.files import (
    LOCAL,
    ModelFiles,
    are_equal,
    load_tokenizer,
    locate,
    quiet,
    read_config,
    refusing,
    stored_tensors,
)
from oarlock.tasks.text.lora_settings import Lora
from oarlock.transformers_private import LoadRules, declared_ties, kept_in_float32

_log = logging.getLogger(__name__)
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class LanguageModel:
    """A model by hub name or folder. Its config is read at once, its tokenizer and weights on first use."""

    def __init__(
        self, model: str | Path, pretrained: bool, dropout: float | None, name: str | None = None
    ) -> None:
        self._files = locate(model)
        self._pretrained = pretrained
        self._config = _causal_config(self._files)
        self.name = name or self._files.name
        if dropout is not None:
            _set_dropout(self._config, dropout, self.name)
        self.balancing_weight = _balancing_weight(self._config.get_text_config())
        """Of a mixture's balancing loss, which its model computes if the config has `output_router_logits`."""

    @property
    def context_limit(self) -> int | None:
        limits = (getattr(self._config.get_text_config(), name, None) for name in _LIMITS)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def context(self, explicit: int | None, default: int) -> int:
        limit = self.context_limit
        if explicit and limit and explicit > limit:
            raise oarlock.BadInput(
                f"context={explicit} is more than the {limit} tokens that {self.name} takes; use {limit} or less"
            )
        return explicit or min(default, limit or default)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides a text's token ids."""
        tokenizer: Any = self.tokenizer
        facts = [self.special_tokens, self.vocabulary, tokenizer.special_tokens_map, type(tokenizer).__name__]
        facts += [tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()]
        return hashlib.sha256(
            json.dumps([*facts, tokenizer.split_special_tokens], sort_keys=True).encode()
        ).hexdigest()

    @property
    def vocabulary(self) -> int:
        return int(self._config.get_text_config().vocab_size)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self._files.folder, self.name)

    def encode(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self.tokenizer
        with quiet():
            encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids: list[list[int]] = encoded["input_ids"]
        self.check_ids(ids)
        return ids

    def check_ids(self, ids: list[list[int]]) -> None:
        if (highest := max(max(each, default=0) for each in ids)) >= self.vocabulary:
            raise self._outside_vocabulary(highest)

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and those that it puts after."""
        with quiet():
            encoded = self.tokenizer("a 1", return_special_tokens_mask=True)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        first = [*added, 0].index(0)
        before, after = ids[:first], list(itertools.compress(ids[first:], added[first:]))
        if (highest := max([*before, *after], default=0)) >= self.vocabulary:
            raise self._outside_vocabulary(highest)
        return before, after

    def end_of_text(self) -> int:
        token: int | None = self.tokenizer.eos_token_id
        if token is None:
            raise oarlock.BadInput(
                f"the tokenizer of {self.name} has no end-of-text token to separate documents; "
                "set eos_token in its tokenizer_config.json"
            )
        if token >= self.vocabulary:
            raise self._outside_vocabulary(token)
        return token

    @property
    def init_from(self) -> Path | None:
        """The folder to load the meta model from. None from scratch, or if transformers must load it."""
        return self._files.folder if self._stored else None

    @cached_property
    def _stored(self) -> "_Stored | None":
        if not self._pretrained:
            return None
        weights = self._files.weights()
        if not weights:
            raise oarlock.BadInput(
                f"{self.name} has no weights (model.safetensors or pytorch_model.bin); add them, or train "
                "this architecture from scratch with --set pretrained=false"
            )
        if any(path.suffix != ".safetensors" for path in weights):
            return None
        return _inspected(self._empty(torch.float32), weights)

    def build(self, frozen: bool) -> PreTrainedModel:
        """Build the model in float32 or, if it is to be `frozen`, in its stored precision."""
        dtype = (
            self._config.dtype if frozen and isinstance(self._config.dtype, torch.dtype) else torch.float32
        )
        model = self._loaded(dtype) if self._pretrained and not self._stored else self._empty(dtype)
        if self._stored:
            self._stored.prepare(model, dtype)
        state = model.state_dict(keep_vars=True)
        for key, other in declared_ties(model).items():
            if state.get(key) is not state.get(other):
                _log.warning(
                    "the config of %s ties %s to %s, but its files hold different values, so they stay untied",
                    *(self.name, key, other),
                )
        model.name_or_path = model.config.name_or_path = self.name
        # Training has no use for a key-value cache, and a recomputed block would append to it twice.
        for config in (model.config, model.config.get_text_config()):
            if hasattr(config, "use_cache"):
                config.use_cache = False
        model.train()
        return model

    def adapted(self, model: PreTrainedModel, lora: Lora | None) -> nn.Module:
        if lora is None:
            return model
        from oarlock.tasks.text.huggingface.lora import adapt

        adapted = adapt(model, lora.rank, lora.alpha, lora.targets)
        if lora.quantize:
            from oarlock.tasks.text.huggingface.quantized import quantize

            if not self._stored:
                raise oarlock.BadInput(
                    f"quantize needs the weights of {self.name} as safetensors; save it again with save_pretrained"
                )
            quantize(model)
        return adapted

    def stop_at(self, model: Any, token: int) -> None:
        """Make generation end at this token too."""
        ends = model.generation_config.eos_token_id
        if token not in (ends := [] if ends is None else [ends] if isinstance(ends, int) else list(ends)):
            model.generation_config.eos_token_id = [*ends, token]

    def why_not_packed(self, longest: int) -> str | None:
        return packing.why_not(self._empty(torch.float32), longest)

    def for_generation(self, state: dict[str, Tensor] | None) -> PreTrainedModel:
        """The plain model with its stored weights, or with `state` in place of its files."""
        if state is None:
            self._files.weights()
            return self._loaded("auto")
        with refusing(f"cannot load {self.name}", "export it, and load that in Python"):
            kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
            if kind.__name__ not in (self._config.architectures or [kind.__name__]):
                raise oarlock.BadInput(
                    f"{self.name} is a {self._config.architectures}, which generates no text; try oarlock predict"
                )
            model: PreTrainedModel = kind.from_pretrained(
                None, config=copy.deepcopy(self._config), state_dict=state
            )
            self._add_generation_config(model)
        return model

    def _add_generation_config(self, model: PreTrainedModel) -> None:
        if (self._files.folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                self._files.folder, local_files_only=True
            )

    def _empty(self, dtype: torch.dtype) -> PreTrainedModel:
        with refusing(f"cannot build {self.name}", "check its config.json and generation_config.json"):
            with torch.device("meta"):
                model: PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                    copy.deepcopy(self._config), dtype=dtype, trust_remote_code=False
                )
            self._add_generation_config(model)
        return model

    def _loaded(self, dtype: torch.dtype | str) -> PreTrainedModel:
        with refusing(f"cannot load the weights of {self.name}", "they must be whole files of plain tensors"):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self._files.folder,
                config=copy.deepcopy(self._config),
                dtype=dtype,
                weights_only=True,
                ignore_mismatched_sizes=True,  # refused below, by name
                output_loading_info=True,
                **LOCAL,
            )
        model: PreTrainedModel = loaded[0]
        report = loaded[1]
        if unfilled := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
            raise oarlock.BadInput(
                f"the weights of {self.name} do not fit its config.json: {unfilled[0]} is missing or has "
                f"another shape ({len(unfilled)} in all); give a causal language model's own files"
            )
        return model

    def _outside_vocabulary(self, token: int) -> oarlock.BadInput:
        return oarlock.BadInput(
            f"the tokenizer of {self.name} gives id {token}, and the model has only {self.vocabulary} "
            "tokens; use the model's own tokenizer, or resize its embeddings"
        )


def _causal_config(files: ModelFiles) -> PreTrainedConfig:
    config = read_config(files)
    if not _is_causal(config):
        raise oarlock.BadInput(
            f"{files.name} is a {config.model_type} model, not a causal language model; use one such as "
            "distilbert/distilgpt2"
        )
    return config


def _balancing_weight(config: PreTrainedConfig) -> float:
    weights = (
        getattr(config, "router_aux_loss_coef", None),
        getattr(config, "aux_loss_coef", None),  # JetMoE
        getattr(getattr(config, "ffn_config", None), "moe_loss_weight", None),  # DBRX
    )
    return next((float(each) for each in weights if each is not None), 0.0)


def _is_causal(config: PreTrainedConfig) -> bool:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    # BERT and its kin have a causal class too, but it sees the labels unless the config says otherwise.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation":
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    return config.model_type != "xlnet"


def _set_dropout(config: PreTrainedConfig, probability: float, name: str) -> None:
    text = config.get_text_config()
    keys = [
        key
        for key, value in vars(text).items()
        if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float)
    ]
    if probability and not keys:
        raise oarlock.BadInput(f"dropout={probability} has no use, as {name} has no dropout; leave it out")
    for key in keys:
        setattr(text, key, float(probability))


@dataclass(frozen=True)
class _Stored:
    """What `from_pretrained` would make of a model's files, found without loading them."""

    rules: LoadRules
    untied: list[str]
    """Keys that the config ties to another, and whose stored values differ from that one's."""

    def prepare(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """Make a meta model as `from_pretrained` would leave it."""
        self.rules.save_alike(model)
        state = model.state_dict(keep_vars=True)
        for key in self.untied:
            _put(model, key, torch.empty_like(state[key]))
        for key in kept_in_float32(model, dtype):
            if state[key].dtype == dtype != torch.float32:
                _put(model, key, state[key].detach().float())


def _put(model: nn.Module, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    old = getattr(module := model.get_submodule(path), name)
    setattr(
        module, name, nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
    )


def _inspected(model: PreTrainedModel, weights: list[Path]) -> _Stored | None:
    """Return None unless the files give every tensor in its shape, under one of its keys."""
    rules, state = LoadRules(model), model.state_dict(keep_vars=True)
    sources = rules.sources(stored_tensors(weights))
    if any(source.like.shape != state[key].shape for key, source in sources.items() if key in state):
        return None
    if {id(tensor) for tensor in state.values()} - {id(state.get(key)) for key in sources}:
        return None
    untied = []
    for key, other in declared_ties(model).items():
        if key in sources and other in sources:
            first, second = sources[key].origin, sources[other].origin
            if not (isinstance(first, str) and isinstance(second, str) and are_equal(weights, first, second)):
                untied.append(key)
    return _Stored(rules, untied)
