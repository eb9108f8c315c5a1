"""Convert the arguments of transformers' Trainer, and of TRL's trainers, to settings.

Where the file is silent, Trainer's or TRL's default is written out, since Oarlock's own would train another model.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.compat import trl_arguments
from oarlock.compat.deepspeed import config as deepspeed
from oarlock.compat.keys import Conversion, Keys, flattened
from oarlock.config import files, resolve
from oarlock.config.training import MOST_PROCESSES, Values
from oarlock.errors import BadInput

_WITHOUT_EFFECT = """
    bf16_full_eval fp16_full_eval activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_compile_backend
    torch_compile_mode use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps logging_first_step
    logging_strategy log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica
    disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_delay
    per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_on_each_node
    enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    ignore_data_skip restore_callback_states_from_checkpoint data_seed accelerator_config dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    remove_unused_columns label_names length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb
    ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp_config debug skip_memory_metrics do_train
    do_eval do_predict local_rank overwrite_output_dir logging_dir save_safetensors use_mps_device jit_mode_eval
    use_ipex fp16_opt_level half_precision_backend fp16_backend tpu_metrics_debug fsdp_min_num_params
    fsdp_transformer_layer_cls_to_wrap use_legacy_prediction_loop include_inputs_for_metrics push_to_hub_model_id
    push_to_hub_organization push_to_hub_token mp_parameters torchdynamo ray_scope dispatch_batches
    include_tokens_per_second predict_with_generate generation_max_length generation_num_beams generation_config
"""
_ONLY_IF = {
    "label_smoothing_factor": (0, "which belongs in the task's loss(); remove it here"),
    "neftune_noise_alpha": (0, "and Oarlock adds no noise to embeddings; remove it"),
    "auto_find_batch_size": (False, "which changes the batch; remove it, and give --micro-batch-size auto"),
    "group_by_length": (False, "and Oarlock shuffles; remove it, or give the task a sampler()"),
    "sortish_sampler": (False, "and Oarlock shuffles; remove it, or give the task a sampler()"),
    "adafactor": (False, "which belongs in the task's optimizer(); remove it here"),
    "optim_args": ("", "which belongs in the task's optimizer(); remove it here"),
    "past_index": (-1, "and Oarlock carries no state between batches; remove it"),
    "tp_size": (0, "which also decides the batch size; remove it, and give --layout"),
    "resume_from_checkpoint": (
        False,
        "and Oarlock cannot resume Trainer's run; remove it, and give --init-from",
    ),
    "split_batches": (False, "which changes what the batch size means; remove it, and give each device's"),
    "accelerator_config.split_batches": (
        False,
        "which changes what the batch size means; give each device's",
    ),
}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_TELLING = """
    per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type optim max_grad_norm
    adam_beta1 adam_beta2 logging_steps eval_strategy evaluation_strategy save_strategy gradient_checkpointing
    model_name_or_path output_dir
"""
_OF_THE_PROCESS = (
    "distributed_state",
    "deepspeed_plugin",
    "hf_deepspeed_config",
    "fsdp_plugin_args",
    "mixed_precision",
)


def content_of(path: Path) -> dict[str, Any] | None:
    """The file's arguments, or None if they are another tool's."""
    if path.suffix.lower() == ".bin":
        return _unpickled(path)
    is_yaml = path.suffix.lower() in files.SUFFIXES
    content = files.parse_settings(path) if is_yaml else deepspeed.parse(path)
    if not isinstance(content, dict) or "task" in content:
        return None
    return content if content.keys() & {*_TELLING.split(), *trl_arguments.TELLING} else None


class _Inert:
    """Stands in for every class and function that a pickle names. It keeps their data, and runs nothing."""

    def __new__(cls, *arguments: Any) -> Any:
        # An enum's member is pickled as a call with its value.
        return arguments[-1] if arguments else super().__new__(cls)


def _unpickled(path: Path) -> dict[str, Any]:
    """training_args.bin, through torch's restricted unpickler."""
    import torch

    advice = "convert what TrainingArguments.to_json_string() writes instead"
    if not path.is_file():
        raise BadInput(f"{path} is not a file")
    if path.stat().st_size > files.MOST_BYTES:
        raise BadInput(f"{path} is over 1 MiB, too large for a training_args.bin")
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            stored = torch.load(path, weights_only=True)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        LookupError,
        OSError,
    ):
        raise BadInput(f"{path} cannot be read safely as a training_args.bin; {advice}") from None
    if not isinstance(stored, _Inert) or "learning_rate" not in vars(stored):
        raise BadInput(f"{path} does not hold Trainer's arguments; name its training_args.bin")
    content = {
        name: vars(value) if isinstance(value, _Inert) else value
        for name, value in vars(stored).items()
        if not str(name).startswith("_") and name not in _OF_THE_PROCESS
    }
    files.check_nesting(content, path)
    processes = getattr(vars(stored).get("distributed_state"), "num_processes", 1)
    return content | {"world_size": max(1, vars(stored).get("_n_gpu", 1)) if processes == 1 else processes}


def read(path: Path, content: Mapping[str, Any], nproc: int | None, task: str | None) -> Conversion:
    keys = Keys(str(path), dict(flattened(content)))
    is_trl = task == "chat" or bool(content.keys() & trl_arguments.TELLING)
    defaults, arguments = trl_arguments.read(keys, task) if is_trl else ({}, {})
    if model := keys.take("model_name_or_path", str):
        arguments = {"model": model} | arguments
    stored_ranks = keys.take("world_size", int)
    if not (ranks := nproc or stored_ranks):
        keys.remarks.append("the batch size is that for one device; for more, give --nproc")
    values: Values = {"set": arguments or None, "nproc": nproc if nproc and nproc <= MOST_PROCESSES else None}
    values |= _batches(keys, ranks or 1) | _optimizer(keys, defaults.get("learning_rate", 5e-5))
    values |= _schedule(keys, values["lr"]) | _hardware(keys, defaults) | _reports(keys)
    for key, (harmless, reason) in _ONLY_IF.items():
        keys.only_if(key, harmless, reason)
    if keys.left.get("push_to_hub"):
        keys.remarks.append("push_to_hub is not followed: Oarlock uploads nothing")
    if "wandb" in str(keys.left.get("report_to")):
        keys.remarks.append("for report_to wandb, give --wandb PROJECT")
    keys.no_effect(*_WITHOUT_EFFECT.split(), *(key for key, value in keys.left.items() if value is None))
    keys.remarks.insert(0, f"what it does not set has {'TRL' if is_trl else 'Trainer'}'s default")
    remarks = keys.finish("is not a key that Oarlock knows; remove it, if it does not change the result")
    return Conversion(resolve.checked(values, str(path)), remarks, "chat" if is_trl else None)


def _batches(keys: Keys, ranks: int) -> Values:
    micro, passes = (
        keys.take_or(name, int, default)
        for name, default in [("per_device_train_batch_size", 8), ("gradient_accumulation_steps", 1)]
    )
    if min(micro, passes) < 1:
        keys.refuse("per_device_train_batch_size", "and gradient_accumulation_steps should be 1 or more")
    values: Values = {"batch_size": micro * passes * ranks, "micro_batch_size": micro}
    epochs, steps = keys.take_or("num_train_epochs", float, 3.0), keys.take_or("max_steps", int, -1)
    if steps > 0:
        values["steps"] = steps
    elif epochs >= 1 and epochs.is_integer():
        values["epochs"] = int(epochs)
    else:
        keys.refuse("num_train_epochs", f"is {epochs:g}, and Oarlock counts whole epochs; give max_steps")
    if (order := keys.take_or("train_sampling_strategy", str, "random")) not in ("random", "sequential"):
        keys.refuse("train_sampling_strategy", f"is {order!r}; remove it, or give the task a sampler()")
    if keys.take("average_tokens_across_devices", bool) is False and ranks > 1:
        keys.remarks.append(
            "differs: average_tokens_across_devices is false, and here all tokens weigh the same"
        )
    return values | {
        "shuffle": False if order == "sequential" else None,
        "drop_last": keys.take("dataloader_drop_last", bool) or None,
        "seed": keys.take_or("seed", int, 42),
    }


def _optimizer(keys: Keys, rate: float) -> Values:
    name, decay = keys.take_or("optim", str, _ADAMW[0]), keys.take_or("weight_decay", float, 0.0)
    values = {
        "optimizer": "sgd" if name == "sgd" else "adamw",
        "lr": keys.take_or("learning_rate", float, rate),
        "weight_decay": decay,
        "no_decay": "transformers" if decay else None,
        "clip_norm": max(0.0, keys.take_or("max_grad_norm", float, 1.0)),
    }
    if name == "sgd":
        keys.no_effect("adam_beta1", "adam_beta2", "adam_epsilon")
        return values | {"momentum": 0.0}
    if name not in _ADAMW:
        keys.refuse(
            "optim", f"is {name!r}; use adamw_torch or sgd, or make that one in the task's optimizer()"
        )
    return values | {
        "momentum": keys.take_or("adam_beta1", float, 0.9),
        "beta2": keys.take_or("adam_beta2", float, 0.999),
        "adam_epsilon": keys.take_or("adam_epsilon", float, 1e-8),
    }


def _schedule(keys: Keys, rate: float) -> Values:
    def option(name: str, default: float) -> float:
        return keys.take_or(f"lr_scheduler_kwargs.{name}", float, default)

    kind, rate = keys.take_or("lr_scheduler_type", str, "linear"), rate or 1
    values: Values = {"schedule": kind}
    if kind == "constant_with_warmup":
        values = {"schedule": "constant"}
    elif kind == "cosine_with_min_lr":
        values = {"schedule": "cosine", "decay_to": option("min_lr", 0) / rate or option("min_lr_rate", 0)}
    elif kind == "polynomial":
        keys.only_if(
            "lr_scheduler_kwargs.power", 1, "and Oarlock's decay is linear; write the task's schedule()"
        )
        values = {"schedule": "linear", "decay_to": option("lr_end", 1e-7) / rate}
    elif kind == "reduce_lr_on_plateau":
        values = {
            "schedule": "plateau",
            "decay_factor": option("factor", 0.1),
            "decay_to": option("min_lr", 0) / rate,
        }
        values["plateau_patience"] = option("patience", 10)
        is_max = _best_metric_rises(keys)
        keys.only_if("lr_scheduler_kwargs.mode", "max" if is_max else "min", "against greater_is_better")
    elif kind not in ("linear", "cosine", "constant"):
        keys.refuse("lr_scheduler_type", f"is {kind!r}; use linear or cosine, or write the task's schedule()")
    keys.only_if(
        "lr_scheduler_kwargs.num_cycles", 0.5, "and Oarlock's cosine falls once; write the task's schedule()"
    )
    if kind in ("constant", "reduce_lr_on_plateau"):  # Trainer's have no warm-up
        keys.no_effect("warmup_steps", "warmup_ratio")
        return values
    steps, ratio = keys.take_or("warmup_steps", float, 0), keys.take_or("warmup_ratio", float, 0)
    if not (steps or ratio):
        return values | {"warmup_steps": 0}
    length = {"warmup_steps": int(steps)} if steps >= 1 else {"warmup_ratio": steps or ratio}
    return values | length | {"warmup_shape": "transformers"}


def _hardware(keys: Keys, defaults: Mapping[str, Any]) -> Values:
    fp16 = keys.take("fp16", bool)
    bf16 = keys.take_or("bf16", bool, defaults.get("bf16", False) and not fp16)
    recomputes = [keys.take(name, bool) for name in ("gradient_checkpointing", "activation_checkpointing")]
    is_recomputed = defaults.get("gradient_checkpointing") if recomputes == [None, None] else any(recomputes)
    sharding = str(keys.left.pop("fsdp", None) or "").lower()
    stage = (
        0
        if "no_shard" in sharding or not sharding
        else 2
        if "grad_op" in sharding or "zero2" in sharding
        else 3
    )
    if inline := [key for key in keys.within("deepspeed") if key != "deepspeed"]:
        keys.no_effect(*inline)
        keys.refuse("deepspeed", "holds a configuration; save that as a file, and give its path")
    return {
        "precision": "bf16" if bf16 else "fp16" if fp16 else None,
        "tf32": keys.take("tf32", bool) or None,
        "recompute": "full" if is_recomputed else None,
        "compile": keys.take("torch_compile", bool) or None,
        "deterministic": keys.take("full_determinism", bool) or None,
        "device": "cpu" if any([keys.take("use_cpu", bool), keys.take("no_cuda", bool)]) else None,
        "workers": keys.take("dataloader_num_workers", int) or None,
        "layout": f"zero={stage}" if stage else None,
        "deepspeed": keys.take("deepspeed", str) or None,
    }


def _best_metric_rises(keys: Keys) -> bool:
    rises, name = keys.left.get("greater_is_better"), keys.left.get("metric_for_best_model")
    return not str(name or "loss").endswith("loss") if rises is None else str(rises).lower() == "true"


def _reports(keys: Keys) -> Values:
    def period(name: str) -> int | None:
        """One below 1 is a fraction of the run, whose length is not known here."""
        if (steps := keys.take(name, float)) and steps < 1:
            keys.remarks.append(
                f"{name} is a fraction of the run, and is left out; Oarlock takes a number of steps"
            )
        return int(steps or 0) or None

    def strategy(*names: str) -> str | None:
        # YAML reads `no` as false.
        given = [keys.left.pop(name, None) for name in names]
        return next((str(each or "no") for each in given if each is not None), None)

    lines, saves, validates = period("logging_steps"), period("save_steps"), period("eval_steps")
    values: Values = {"output_dir": keys.take("output_dir", str), "print_freq": lines}
    if (saving := strategy("save_strategy") or (saves and "steps")) in ("steps", "no"):
        values |= {"save_freq": 0, "save_steps": saves or 500 if saving == "steps" else None}
    if strategy("eval_strategy", "evaluation_strategy") == "steps":
        values["eval_steps"] = validates or lines or 500
    if "save_total_limit" in keys.left:
        values["keep_checkpoints"] = keys.take("save_total_limit", int) or 0
    direction = "max" if _best_metric_rises(keys) else "min"
    keys.take("greater_is_better", bool)
    if name := keys.take("metric_for_best_model", str):
        values["best_metric"] = f"{name.removeprefix('eval_')}:{direction}"
    if keys.take("load_best_model_at_end", bool):
        keys.remarks.append(
            "for load_best_model_at_end, take the run's best.safetensors, or give --best to export"
        )
    return values
