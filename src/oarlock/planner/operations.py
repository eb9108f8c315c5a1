"""Count the floating-point operations of an ATen operation."""

from typing import Any

from torch.utils.flop_counter import flop_registry


def flops(operation: Any, args: Any, kwargs: Any, output: Any) -> float:
    """Count one operation's FLOPs: by torch's formula, or by ours where torch's is missing or wrong."""
    name = operation.overloadpacket.__name__
    if "scaled_dot_product" in name:
        # torch's counter lacks the CPU's kernel, and counts the half that a causal mask skips.
        backward = "backward" in name
        query, key = args[backward], args[backward + 1]
        causal = kwargs.get("is_causal") or any(each is True for each in args)
        return float((10 if backward else 4) * query.numel() * key.shape[-2] / (2 if causal else 1))
    if name.startswith("mkldnn_rnn_layer"):
        values, from_input, from_state = args[:3]
        steps = values.numel() // values.shape[-1]
        return float((4 if "backward" in name else 2) * steps * (from_input.numel() + from_state.numel()))
    if name in ("_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward"):
        # Each row meets one group's matrix.
        return float((4 if "backward" in name else 2) * args[0].shape[-2:].numel() * args[1].shape[-1])
    formula = flop_registry.get(operation.overloadpacket)
    return float(formula(*args, **kwargs, out_val=output)) if formula else 0.0
