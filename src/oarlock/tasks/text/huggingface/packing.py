"""Run several sequences as one row, with no padding, and so that none attends to another.

The model's attention function is called for each sequence by itself, or on a GPU one variable-length kernel for all.
`why_not` first checks, on a small copy of the model, that nothing else in it mixes the sequences.
"""

import copy
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as MASKS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as ATTENTIONS

from oarlock.tasks.text.huggingface.files import quiet

_log = logging.getLogger(__name__)
_LENGTHS = "packed_lengths"
_PROBE = (5, 3, 6)
_SHRUNK = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "intermediate_size": 16,
    "intermediate_size_mlp": 16,
}
_SHRUNK |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_CHANGES_ATTENTION = ("softcap", "s_aux", "position_bias")


def packed(sequences: Sequence[Tensor]) -> dict[str, Any]:
    """The model's arguments for these token ids."""
    lengths = tuple(map(len, sequences))
    positions = torch.cat([torch.arange(length) for length in lengths])
    return {"input_ids": torch.cat(list(sequences))[None], "position_ids": positions[None], _LENGTHS: lengths}


def switch_on(model: Any, longest: int) -> None:
    """Let the model take packed sequences of up to `longest` tokens. Unpacked calls work as before."""
    own = model.config.get_text_config()._attn_implementation
    # transformers gives a meaning to names that contain its own.
    name = f"packed_{'fused' if own == 'sdpa' else 'plain'}_{longest}"
    transformers.AttentionInterface.register(name, _Attention(own))
    transformers.AttentionMaskInterface.register(name, partial(_mask, own, longest))
    model.config.get_text_config()._attn_implementation = name


def _mask(own: str, longest: int, **arguments: Any) -> Any:
    """Return the attention mask, or None where each sequence is plainly causal, as a full mask is quadratic."""
    is_causal = arguments["attention_mask"] is None and (arguments.get("local_size") or longest) >= longest
    # transformers forbids skipping the mask when it finds positions that restart.
    is_packed = (
        not arguments.get("allow_is_causal_skip") and arguments.get("q_length") == arguments["kv_length"]
    )
    return (
        None
        if own == "sdpa" and is_causal and is_packed and not arguments.get("use_vmap")
        else MASKS[own](**arguments)
    )


class _Attention:
    def __init__(self, own: str) -> None:
        self._own = own
        self._kernel_works: bool | None = None

    def __call__(self, module: nn.Module, *tensors: Any, **options: Any) -> Any:
        own = (
            ATTENTIONS["sdpa"]
            if self._own == "sdpa"
            else sys.modules[type(module).__module__].eager_attention_forward
        )
        if (lengths := options.pop(_LENGTHS, None)) is None:
            return own(module, *tensors, **options)
        return self._packed(partial(own, module, **options), lengths, options, *tensors), None

    # Traced, each new set of lengths would cost a graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _packed(
        self, own: Callable[..., Any], lengths: Sequence[int], options: dict[str, Any], *tensors: Any
    ) -> Tensor:
        *states, mask = tensors
        if self._kernel_works is not False and mask is None and _suits_kernel(states[0], options):
            if self._kernel_works is None:
                self._kernel_works = _agrees(own, lengths, options.get("scaling"), states)
            if self._kernel_works:
                return _at_once(lengths, options.get("scaling"), *states)
        return _one_by_one(own, lengths, states, mask)


def _one_by_one(
    own: Callable[..., Any], lengths: Sequence[int], states: Sequence[Tensor], mask: Any
) -> Tensor:
    """Attend within each sequence, from [1, heads, tokens, features] to [1, tokens, heads, features]."""
    spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)]))
    pieces = zip(*(each.split(list(lengths), 2) for each in states), spans, strict=True)
    return torch.cat(
        [own(*each, None if mask is None else mask[..., span, span])[0] for *each, span in pieces], 1
    )


def _suits_kernel(query: Tensor, options: dict[str, Any]) -> bool:
    is_plain = not options.get("dropout") and all(options.get(name) is None for name in _CHANGES_ATTENTION)
    return (
        query.is_cuda
        and torch.is_autocast_enabled("cuda")
        and is_plain
        and not torch.are_deterministic_algorithms_enabled()
    )


def _at_once(lengths: Sequence[int], scale: float | None, *states: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    device = states[0].device
    query, key, value = (each[0].transpose(0, 1).to(torch.get_autocast_dtype(device.type)) for each in states)
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    output: Any = varlen_attn(
        query, key, value, ends, ends, max(lengths), max(lengths), scale=scale, window_size=(-1, 0)
    )
    return torch.unsqueeze(output, 0)


@torch.no_grad()
def _agrees(
    own: Callable[..., Any], lengths: Sequence[int], scale: float | None, states: Sequence[Tensor]
) -> bool:
    """Check torch's variable-length kernel against plain attention. Not every GPU or head size supports it."""
    try:
        ours, right = (
            _at_once(lengths, scale, *states).float(),
            _one_by_one(own, lengths, states, None).float(),
        )
        reason = None if (ours - right).norm() <= 0.02 * right.norm() else "its result differs"
    except (ImportError, TypeError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
    if reason:
        _log.warning(
            "attention runs sequence by sequence, as torch's variable-length kernel fails here: %s", reason
        )
    return reason is None


def why_not(model: Any, longest: int) -> str | None:
    """Why packing would change this model's result. None if it would not. The model may be on the meta device."""
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row"  # only from thousands of tokens on
    with quiet(), torch.random.fork_rng([]), torch.no_grad():
        try:
            small = _small_copy(model)
            sequences = [torch.randint(1, 64, (length,)) for length in _PROBE]
            alone = torch.cat([small(input_ids=each[None]).logits for each in sequences], 1)
            switch_on(small, longest)
            together = small(**packed(sequences)).logits
            # Its last sequence is cut in two only for attention, so an equal result means that lengths are ignored.
            recut = small(**packed(sequences) | {_LENGTHS: (*_PROBE[:-1], 2, _PROBE[-1] - 2)}).logits
        except Exception as error:  # any model's code may run here
            return f"it does not run on packed sequences ({type(error).__name__})"
    if not (together - alone).norm() <= 1e-4 * alone.norm():
        return "its result for one sequence depends on those packed before it"
    return "its attention cannot be told where sequences end" if torch.equal(recut, together) else None


def _small_copy(model: Any) -> Any:
    """Build a small model like this one: a layer of each kind, a tiny vocabulary, and no zero weights."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    depth = text.num_hidden_layers
    stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == depth)
    types = getattr(text, "layer_types", None) or [None] * depth
    kinds = [(types[place], *map(type, layer.modules())) for place, layer in enumerate(next(stacks))]
    text.num_hidden_layers = kept = max(map(kinds.index, kinds)) + 1
    for name, value in list(vars(text).items()):
        if name in _SHRUNK and isinstance(value, int):
            setattr(text, name, _SHRUNK[name])
        elif name.endswith("token_id") and value is not None:
            setattr(text, name, 0)
        elif isinstance(value, list) and len(value) == depth and name != "architectures":
            setattr(text, name, value[:kept])
    with torch.device("cpu"):
        small = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    for weight in small.parameters():
        weight.normal_(0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.normal_(0.5, 0.1)
    return small.eval()
