"""Convert DeepSpeed's precision, optimizer and scheduler sections, with its defaults, which differ from Oarlock's."""

from collections.abc import Collection

from oarlock.compat.keys import Keys
from oarlock.config.training import Values

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), "bf16"),
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
}
_OPTIMIZER, _SCHEDULER = "optimizer.params.", "scheduler.params."
_OF_MUON = (
    ", whose learning rate means another step size in DeepSpeed; remove the optimizer section and give "
    "--optimizer muon with the --lr that AdamW would have"
)
_OF_FP16 = """
    loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale
    fp16_master_weights_and_grads
"""


def precision(keys: Keys, flags: Values) -> Values:
    """Convert the `fp16`, `bf16` and `torch_autocast` sections, with their loss scaling."""
    fp16 = keys.take("fp16.enabled", bool)
    bf16 = any([keys.take(f"{name}.enabled", bool) for name in ("bf16", "bfloat16")])  # noqa: C419 (takes both)
    if fp16 and bf16:
        keys.refuse("bf16.enabled", "and fp16.enabled exclude each other; switch one off")
    values: Values = {"precision": "fp16" if fp16 else "bf16" if bf16 else None}
    if values["precision"]:
        keys.remarks.append(
            "half precision is autocast over float32 weights, so it rounds less than DeepSpeed's"
        )
    keys.no_effect("fp16.auto_cast", "bf16.immediate_grad_update", "bf16.check_grad_overflow")
    scales = flags.get("precision", None if flags.get("amp") else values["precision"]) == "fp16"
    values |= _autocast(keys, values["precision"])
    if not scales:
        keys.no_effect(*(f"fp16.{name}" for name in _OF_FP16.split()))
        return values
    keys.only_if("fp16.fp16_master_weights_and_grads", False, "and Oarlock keeps float32 master weights")
    if fixed := keys.take("fp16.loss_scale", float):
        keys.no_effect(
            *(f"fp16.{name}" for name in ("initial_scale_power", "loss_scale_window", "hysteresis"))
        )
        keys.no_effect("fp16.min_loss_scale", "fp16.consecutive_hysteresis")
        return values | {"loss_scale": fixed, "loss_scale_window": 0}
    keys.only_if("fp16.consecutive_hysteresis", False, "and Oarlock restores it only when the scale grows")
    return values | {
        "loss_scale": 2.0 ** min(64, keys.take_or("fp16.initial_scale_power", int, 16)),
        "loss_scale_window": keys.take_or("fp16.loss_scale_window", int, 1000),
        "loss_scale_hysteresis": keys.take_or("fp16.hysteresis", int, 2),
        "least_loss_scale": keys.take("fp16.min_loss_scale", float) or None,
    }


def _autocast(keys: Keys, other: str | None) -> Values:
    """Convert `torch_autocast`. `other` is the precision of the `fp16` or `bf16` section."""
    if not keys.take("torch_autocast.enabled", bool):
        keys.no_effect("torch_autocast")
        return {}
    keys.no_effect("torch_autocast.lower_precision_safe_modules")
    if (dtype := keys.take("torch_autocast.dtype", str)) is None:
        if not other:
            keys.remarks.append("torch_autocast has no dtype, so it is the device's best half precision")
        return {} if other else {"amp": True}
    if (chosen := _DTYPES.get(dtype.lower().removeprefix("torch."))) is None:
        keys.refuse("torch_autocast.dtype", f"is {dtype!r}; use bfloat16 or float16")
    elif other not in (None, chosen):
        keys.refuse("torch_autocast.dtype", f"is {dtype!r}, and {other} is enabled too; switch one off")
    return {"precision": chosen}


def optimizer_and_schedule(
    keys: Keys, flags: Values, automatic: Collection[str], owns: tuple[bool, bool]
) -> Values:
    """Convert the `optimizer` and `scheduler` sections. `automatic` lists the keys that are "auto"."""
    for section, own in zip(("optimizer", "scheduler"), owns, strict=True):
        if own and keys.within(section):
            keys.remarks.append(
                f"the task has its own {section}, which wins over the file's, as it would in DeepSpeed"
            )
            keys.no_effect(section)
    values = {name: value for name, value in _optimizer(keys).items() if not _is_automatic(name, automatic)}
    values |= _schedule(keys, flags.get("lr", values.get("lr")), automatic)
    return {name: value for name, value in values.items() if value is not None}


def _is_automatic(setting: str, automatic: Collection[str]) -> bool:
    key = {"momentum": "betas", "beta2": "betas", "adam_epsilon": "eps"}.get(setting, setting)
    return _OPTIMIZER + key in automatic or _OPTIMIZER + setting in automatic


def _optimizer(keys: Keys) -> Values:
    if not keys.within("optimizer"):
        return {}
    kind = keys.take("optimizer.type", str) or ""
    if kind.lower() not in ("adam", "adamw", "sgd"):
        keys.no_effect("optimizer")
        advice = _OF_MUON if kind.lower() == "muon" else "; use Adam, AdamW or SGD"
        keys.refuse("optimizer.type", f"is {kind!r}{advice}, or return it from the task's optimizer()")
        return {}
    keys.no_effect(
        "optimizer.legacy_fusion", _OPTIMIZER + "fused", _OPTIMIZER + "foreach", _OPTIMIZER + "set_grad_none"
    )
    if _OPTIMIZER + "max_grad_norm" in keys.left:
        keys.refuse(_OPTIMIZER + "max_grad_norm", "is an error in DeepSpeed too; use gradient_clipping")
    values: Values = {"lr": keys.take_or(_OPTIMIZER + "lr", float, 1e-3)}
    decay = keys.take(_OPTIMIZER + "weight_decay", float)
    if kind.lower() == "sgd":
        keys.only_if(_OPTIMIZER + "dampening", 0, "and Oarlock's SGD has none")
        momentum = keys.take(_OPTIMIZER + "momentum", float)
        nesterov = keys.take(_OPTIMIZER + "nesterov", bool)
        return values | {
            "optimizer": "sgd",
            "weight_decay": decay or 0,
            "momentum": momentum or 0,
            "nesterov": nesterov,
        }
    decoupled = keys.take_or(_OPTIMIZER + "adam_w_mode", bool, True) or kind.lower() == "adamw"
    if decoupled and kind.lower() == "adam":
        keys.remarks.append('the type "Adam" is AdamW in DeepSpeed, unless adam_w_mode is false')
    torchs_default = 0.01 if keys.take(_OPTIMIZER + "torch_adam", bool) and decoupled else 0.0
    first, second = keys.take(_OPTIMIZER + "betas", tuple[float, float]) or (0.9, None)
    return values | {
        "optimizer": "adamw" if decoupled else "adam",
        "weight_decay": torchs_default if decay is None else decay,
        "momentum": first,
        "beta2": second,
        "adam_epsilon": keys.take(_OPTIMIZER + "eps", float),
        "amsgrad": keys.take(_OPTIMIZER + "amsgrad", bool) or None,
        "bias_correction": keys.take(_OPTIMIZER + "bias_correction", bool),
    }


def _schedule(keys: Keys, lr: float | None, automatic: Collection[str]) -> Values:
    if not keys.within("scheduler"):
        return {}
    if (kind := keys.take("scheduler.type", str)) not in _SCHEDULES:
        keys.no_effect("scheduler")
        keys.refuse(
            "scheduler.type",
            f"is {kind!r}; use {', '.join(_SCHEDULES)}, --schedule, or the task's schedule()",
        )
        return {}
    keys.only_if(_SCHEDULER + "last_batch_iteration", -1, "and Oarlock takes its place from the checkpoint")
    warmup = None if _SCHEDULER + "warmup_num_steps" in automatic else 1000
    values: Values = {
        "schedule": _SCHEDULES[kind],
        "warmup_shape": f"deepspeed-{'linear' if keys.take(_SCHEDULER + 'warmup_type', str) == 'linear' else 'log'}",
        "warmup_steps": keys.take_or(_SCHEDULER + "warmup_num_steps", int, warmup),
        "schedule_steps": keys.take(_SCHEDULER + "total_num_steps", int) if kind != "WarmupLR" else None,
    }
    if (
        kind != "WarmupLR"
        and not values["schedule_steps"]
        and _SCHEDULER + "total_num_steps" not in automatic
    ):
        keys.remarks.append("total_num_steps is absent, so the schedule ends with the run")
    if kind == "WarmupCosineLR":
        low, last = (keys.take(_SCHEDULER + name, float) for name in ("warmup_min_ratio", "cos_min_ratio"))
        return values | {"warmup_from": low or None, "decay_to": 1e-4 if last is None else last}
    own_peak = 1e-3 if kind == "WarmupDecayLR" and _SCHEDULER + "warmup_max_lr" not in automatic else None
    if (peak := keys.take_or(_SCHEDULER + "warmup_max_lr", float, own_peak)) is not None:
        values["lr"] = lr = peak
    if low := keys.take(_SCHEDULER + "warmup_min_lr", float):
        if not lr:
            keys.refuse(_SCHEDULER + "warmup_min_lr", "needs a peak learning rate to go with it; give --lr")
        values |= {
            "warmup_from": low / (lr or low),
            "decay_to": low / (lr or low) if kind != "WarmupLR" else None,
        }
    return values
