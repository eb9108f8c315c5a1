"""Which modules tensor parallelism splits, and how: from the task's `splits()`, or from a plan."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from oarlock.config.layout import choices, divisors
from oarlock.errors import BadInput, listing, suggest
from oarlock.parallel.blocks import matching
from oarlock.parallel.spec import is_within
from oarlock.parallel.tensor import plans

KINDS = ("column", "row", "head", "row-whole", "embedding", "partial")
_OTHER_NAMES = {
    "colwise": "column",
    "rowwise": "row",
    "packed_colwise": "column:2",
    "colwise_gather_output": "head",
    "colwise_rep": "head",
    "rowwise_split_input": "row-whole",
    "rowwise_rep": "row-whole",
    "embedding_rowwise": "embedding",
    "replicated_with_grad_allreduce": "partial",
}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim")
_HEAD_COUNTS = ("heads", "n_head", "n_heads", "nhead", "num_heads", "num_attention_heads")
_ALSO_DIVIDED = (
    "kv_heads",
    "n_kv_head",
    "n_kv_heads",
    "num_kv_heads",
    "num_key_value_heads",
    "split_size",
    "all_head_size",
    "attn_dim",
)


@dataclass(frozen=True)
class Rule:
    """How one module is split. `kind` is one of `KINDS`."""

    kind: str
    shares: tuple[int, ...] = (1,)
    """The proportions of a fused layer's parts, such as queries, keys and values. Each is split by itself."""


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """Return whether this is GPT-2's Conv1D, a linear layer that stores its weight transposed."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def base_of(module: nn.Module) -> nn.Module:
    """Return the layer inside a LoRA wrapper, or the module itself."""
    return getattr(module, "base_layer", module)


def features(module: nn.Module) -> tuple[int, int]:
    """Return a layer's (output, input) feature counts."""
    first, second = base_of(module).get_parameter("weight").shape
    return (second, first) if is_transposed(base_of(module)) else (first, second)


def find_rules(model: nn.Module, explicit: Mapping[str, Any] | None, ranks: int) -> dict[str, Rule]:
    """Return the rule of each module to split, by name, having checked that `ranks` divides its size."""
    rules = _inferred(model) if explicit is None else _explicit(model, explicit, "splits()")
    if not rules:
        raise BadInput(
            f"tp={ranks} has no rules for splitting {type(model).__name__}; return them from splits() as "
            "oarlock.Splits(tensor={'layers.*.up': 'column', 'layers.*.down': 'row'}), "
            "or use --layout zero=3, which takes any model"
        )
    _check_sizes(model, rules, ranks)
    return rules


def _explicit(model: nn.Module, plan: Mapping[str, Any], source: str, prefix: str = "") -> dict[str, Rule]:
    rules = {}
    for pattern, style in plan.items():
        if not (names := matching(model, prefix + pattern)):
            hint = suggest(pattern, (name for name, _ in model.named_modules() if name))
            raise BadInput(f"{source} has a rule for {pattern}, but the model has no such module{hint}")
        for name in names:
            if isinstance(rule := _rule(style, model.get_submodule(name)), str):
                raise BadInput(f"{source} cannot split {name} as {style}: {rule}")
            rules[name] = rule
    return rules


def _rule(style: Any, module: nn.Module) -> Rule | str:
    """Parse a style, Oarlock's, Hugging Face's or torch's. Returns the rule, or a string that says what is wrong."""
    if isinstance(style, ColwiseParallel):
        style = "head" if style.output_layouts[0].is_replicate() else "column"
    elif isinstance(style, RowwiseParallel):
        style = "row-whole" if style.input_layouts[0].is_replicate() else "row"
    kind, _, shares = _OTHER_NAMES.get(str(style), str(style)).partition(":")
    layer = base_of(module)
    if kind not in KINDS or not re.fullmatch(r"([1-9]\d*(,[1-9]\d*)*)?" if kind == "column" else "", shares):
        return f"the rules are {', '.join(KINDS)}, and column:3 or column:4,1,1 for a fused layer"
    if (
        kind != "partial"
        and hasattr(layer, "weight")
        and "weight" not in dict(layer.named_parameters(recurse=False))
    ):
        return (
            "its weight is computed from others, as by weight_norm or pruning; drop its rule, or use zero=3"
        )
    if isinstance(layer, nn.Embedding) and kind in ("embedding", "row", "row-whole", "column") and not shares:
        return (
            Rule("column" if kind == "column" else "embedding")
            if layer is module and layer.max_norm is None
            else "LoRA and max_norm need it whole"
        )
    if kind != "partial" and (kind == "embedding" or not is_linear(layer)):
        wanted = "nn.Embedding" if kind == "embedding" else "nn.Linear"
        return f"it is a {type(layer).__name__}, and the rule is for an {wanted}"
    if (
        kind.startswith("row")
        and isinstance(layer, nn.Linear)
        and type(layer).forward is not nn.Linear.forward
        and layer.bias is not None
    ):
        return "its own forward() would add the bias once on each rank"
    numbers = tuple(map(int, shares.split(","))) if shares else (1,)
    return Rule(kind, (1,) * numbers[0] if len(numbers) == 1 else numbers)


def _inferred(model: nn.Module) -> dict[str, Rule]:
    """Collect rules from `tensor_plan` attributes, Hugging Face's `_tp_plan`, and the built-in plans."""
    rules: dict[str, Rule] = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if plan := getattr(type(module), "tensor_plan", None):
            rules |= _explicit(model, plan, f"{type(module).__name__}.tensor_plan", prefix)
        elif plan := plans.of_gpt2(module) or vars(module).get("_tp_plan"):
            rules |= _from_hugging_face(model, plan, prefix)
    # A model that splits its own layers has said what it wants.
    is_planned = any(rule.kind in ("column", "row", "row-whole") for rule in rules.values())
    return rules if is_planned else _of_known_parts(model) | rules


def _of_known_parts(model: nn.Module) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for path, module in model.named_modules():
        found = {
            f"{path}.{name}".lstrip("."): _rule(style, module.get_submodule(name))
            for pattern, style in plans.of_part(module).items()
            for name in matching(module, pattern)
        }
        usable = {name: rule for name, rule in found.items() if isinstance(rule, Rule)}
        if len(usable) == len(found):
            rules |= usable
    return rules


def _from_hugging_face(model: nn.Module, plan: Mapping[str, str], prefix: str) -> dict[str, Rule]:
    """Convert a Hugging Face plan. Where rules cannot express it, layers take and return replicated tensors."""
    families: dict[str, dict[str, Rule]] = defaultdict(dict)
    for pattern, style in plan.items():
        for name in matching(model, prefix + pattern):
            rule = _rule(style, layer := model.get_submodule(name))
            # A plan's `colwise` embedding may be meant to give whole rows.
            if isinstance(rule, Rule) and not (rule.kind == "column" and isinstance(layer, nn.Embedding)):
                families[name.rpartition(".")[0]][name] = rule
    rules: dict[str, Rule] = {}
    for parent, family in families.items():
        tensors = model.get_submodule(parent).named_parameters(prefix=parent)
        covered = all(any(is_within(tensor, name) for name in family) for tensor, _ in tensors)
        if covered and {"column", "row"} <= {rule.kind for rule in family.values()}:
            rules |= family
        else:
            replicated = {"column": "head", "row": "row-whole"}
            rules |= {
                name: Rule(replicated.get(rule.kind, rule.kind))
                for name, rule in family.items()
                if rule.kind != "partial"
            }
    return rules


def _number(module: nn.Module, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := getattr(module, name, None)) is int), None)


def _check_sizes(model: nn.Module, rules: Mapping[str, Rule], ranks: int) -> None:
    counts = {}
    for name, rule in rules.items():
        if rule.kind not in ("column", "row"):
            continue
        path = name.rpartition(".")[0]
        is_lookup = isinstance(layer := model.get_submodule(name), nn.Embedding)
        size = features(layer)[rule.kind == "row" or is_lookup]
        if size % sum(rule.shares):
            raise BadInput(
                f"the {size} outputs of {name} do not fall into {sum(rule.shares)} equal shares; fix its rule"
            )
        parent = model.get_submodule(path)
        head = None if is_lookup else _number(parent, _HEAD_SIZES)
        if heads := _number(parent, _HEAD_COUNTS):
            counts[f"{heads} heads of {path or 'the model'}"] = heads
        for part in (size // sum(rule.shares) * share for share in rule.shares):
            if head and part % head == 0:
                counts[f"{part // head} heads of {name}"] = part // head
            else:
                counts[f"{part} features of {name}"] = part
    for what, count in counts.items():
        if count % ranks:
            sizes = divisors(math.gcd(*counts.values()))[1:]
            advice = f"tp={choices(sizes)}" if sizes else "--layout zero=3"
            raise BadInput(f"tp={ranks} does not divide the {what}; use {advice}")
    kinds = {rule.kind for rule in rules.values()}
    if ("column" in kinds) != ("row" in kinds):
        lone = listing(name for name, rule in rules.items() if rule.kind in ("column", "row"))
        raise BadInput(
            f"a column layer gives each rank a part of its output, which only a row layer takes, and {lone} has no "
            "such partner; add one, or use head and row-whole, which take and give whole tensors"
        )


def divide_head_counts(model: nn.Module, rules: Mapping[str, Rule], ranks: int) -> None:
    """Divide the head counts that attention modules store, since each rank reshapes only its own heads."""
    for path in {name.rpartition(".")[0] for name, rule in rules.items() if rule.kind == "column"}:
        parent = model.get_submodule(path)
        for attribute in (*_HEAD_COUNTS, *_ALSO_DIVIDED):
            if type(count := vars(parent).get(attribute)) is int and count % ranks == 0:
                setattr(parent, attribute, count // ranks)


def through_adapters(model: nn.Module, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Move each LoRA wrapper's rule to the linear layers inside it."""
    inner = {}
    for name, rule in rules.items():
        module = model.get_submodule(name)
        if base_of(module) is module or rule.kind == "partial":
            inner[name] = rule
            continue
        if not hasattr(module, "lora_A") or getattr(module, "lora_variant", None):
            raise BadInput(
                f"tensor parallelism splits plain LoRA only, and {name} is another adapter; use zero=3"
            )
        inner[f"{name}.base_layer"] = rule
        for adapter in dict(module.get_submodule("lora_A").named_children()):
            inner[f"{name}.lora_{'A' if rule.kind.startswith('row') else 'B'}.{adapter}"] = rule
    return inner
