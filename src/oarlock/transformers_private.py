"""How transformers converts between a model's tensors and those in its files, runs experts and records outputs.

It has no public API for that, so all private imports are in this one file. transformers is imported only for a
model that is already one of its own.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def models_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the `PreTrainedModel`s among a model's modules, outermost first, without importing transformers."""
    return [each for each in model.modules() if hasattr(type(each), "can_generate")]


def without_peft(key: str) -> str:
    """Return the key that a tensor had before peft wrapped its model."""
    return _PEFT_WRAPPERS.sub("", key.removeprefix("base_model.model."))


@dataclass
class Conversion:
    """Makes some of a model's tensors from stored ones, such as one layer's stacked experts from each expert's."""

    converter: Any
    first_key: str
    model: "LoadRules"
    patterns: dict[str, str] = field(default_factory=dict)
    """The stored keys that it needs, each with the converter's pattern that it matches."""

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.first_key, key, pattern, read(key))
        made = converter.convert(self.first_key, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


@dataclass(frozen=True)
class Source:
    """Where one of a model's tensors comes from: a stored key, or a conversion."""

    origin: str | Conversion
    like: Tensor
    """A meta tensor with its stored dtype and shape."""


class LoadRules:
    """What `from_pretrained` would do with a model's stored tensors. Converters get it in the model's place."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.config, self._prefix = model.config, model.base_model_prefix
        self._transforms = get_model_conversion_mapping(model)
        self._state = {without_peft(key): each for key, each in meta_state(model).items()}

    def get_parameter(self, key: str) -> Tensor:
        return self._state[key]

    def sources(self, stored: Mapping[str, Tensor]) -> dict[str, Source]:
        """Find the source of each of the model's keys that has one. `stored` has meta tensors."""
        from transformers import core_model_loading as loading

        renamings = [each for each in self._transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in self._transforms if isinstance(each, loading.WeightConverter)]
        converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
        sources: dict[str, Source] = {}
        conversions: dict[str, Conversion] = {}
        # Experts are stacked in this order, in which 10 comes after 9.
        for key in sorted(stored, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(key, renamings, converters, self._prefix, self._state)
            if target not in self._state:
                target, pattern = loading.rename_source_key(key, [], [], self._prefix, self._state)
            if target in self._state and pattern is None:
                sources.setdefault(target, Source(key, stored[key]))
            elif target in self._state and pattern:
                conversion = conversions.setdefault(target, Conversion(converter_of[pattern], target, self))
                conversion.patterns[key] = pattern
        for conversion in conversions.values():
            try:
                made = conversion.run(stored.__getitem__)
            except (RuntimeError, ValueError, KeyError):
                continue  # the stored pieces do not fit together, so the caller finds their tensor missing
            sources |= {key: Source(conversion, each) for key, each in made.items()}
        return sources

    def save_alike(self, model: Any) -> None:
        """Make `model` save under the keys that `sources` has seen, as it would after `from_pretrained`."""
        model._weight_conversions = [
            each for each in self._transforms if not hasattr(each, "was_used") or each.was_used()
        ]


def meta_state(model: Any) -> dict[str, Tensor]:
    """The state dict's tensors as contiguous meta tensors, none of them tied."""
    return {
        key: torch.empty(each.shape, dtype=each.dtype, device="meta")
        for key, each in model.state_dict().items()
        if isinstance(each, Tensor)
    }


def declared_ties(model: Any) -> dict[str, str]:
    """Map each key that the model's config ties to another, such as its head's, to that other key."""
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def as_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn a state dict into the tensors that `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    own = model.state_dict(keep_vars=True)
    tied = [key for key, other in declared_ties(model).items() if own.get(key) is own.get(other)]
    left_out = {*tied, *(model._keys_to_ignore_on_save or ())}
    kept = {key: each for key, each in state.items() if key not in left_out}
    return dict(revert_weight_conversion(model, kept))


def kept_in_float32(model: Any, dtype: torch.dtype) -> list[str]:
    """The keys that `from_pretrained` loads in float32 when it is asked for `dtype`."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    patterns += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return [
        key for key in model.state_dict() if any(re.search(each.replace("*", ".*"), key) for each in patterns)
    ]


def recorded_outputs() -> dict[str, list[Any]]:
    """What the running model has collected so far for `output_hidden_states`, `output_router_logits` and the like."""
    collected = _capturing() and _capturing()._active_collector.get()
    return {key: each for key, each in (collected or {}).items() if isinstance(each, list)}


def prepare_for_context_parallelism(
    model: torch.nn.Module, around: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Pass every attention function that a model looks up, its own eager one included, through `around`."""
    if not (own := models_in(model)):
        return
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    # It would add them at their first use, outside of the hooks that split a block's input and gather its output.
    install_recorders(own[0])
    look_up = partial(type(functions).get_interface, functions)
    vars(functions)["get_interface"] = lambda *args, **kwargs: around(look_up(*args, **kwargs))


def is_experts_forward(forward: Any) -> bool:
    """Whether `use_experts_implementation` made it, which promises what its grouped implementation computes."""
    return getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    gated: Tensor = experts._apply_gate(gate_up)
    return gated


def apply_post_norm(experts: Any, rows: Tensor, owners: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(rows, owners) if has_norm else rows


def loop_over_experts(experts: Any) -> None:
    if hasattr(experts, "config"):
        experts.config._experts_implementation_internal = "eager"


def _capturing() -> Any:
    return sys.modules.get("transformers.utils.output_capturing")


def router_logits() -> list[Tensor] | None:
    """The list that the running model collects its routers' logits in. None if it collects none."""
    return recorded_outputs().get("router_logits")


def records_router_logits(module: Any) -> bool:
    """Whether it is a model that collects them by hooks, when it is asked to."""
    return bool(_capturing()) and "router_logits" in (getattr(module, "_can_record_outputs", None) or ())


def install_recorders(model: Any) -> None:
    """Add the hooks that `model` would add when it is first asked for its layers' outputs."""
    _capturing().maybe_install_capturing_hooks(model)


@contextmanager
def recording_apart() -> Iterator[list[Tensor]]:
    """Within it, routers' logits go into the yielded list, and the running model's collections get nothing."""
    logits: list[Tensor] = []
    if not _capturing():
        yield logits
        return
    token = _capturing()._active_collector.set({"router_logits": logits})
    try:
        yield logits
    finally:
        _capturing()._active_collector.reset(token)
