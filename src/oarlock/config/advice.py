"""What to tell somebody who gives a setting that does not exist: a typo, or another tool's name for it."""

import difflib
from collections.abc import Callable, Collection

# Names from transformers, Lightning, torchrun and common scripts, each with the settings that do its job here.
_ELSEWHERE = {
    "max_steps max_iters num_steps total_steps train_steps iterations": "steps local_steps",
    "max_epochs num_epochs num_train_epochs n_epochs": "epochs local_epochs",
    "learning_rate": "lr",
    "warmup warmup_iters num_warmup_steps": "warmup_steps warmup_epochs warmup_ratio",
    "scheduler lr_scheduler lr_scheduler_type": "schedule",
    "min_lr": "decay_to",
    "optim opt": "optimizer",
    "wd": "weight_decay",
    "beta1 adam_beta1": "momentum",
    "adam_beta2": "beta2",
    "eps": "adam_epsilon",
    "max_grad_norm grad_clip clip_grad gradient_clipping gradient_clip_val": "clip_norm",
    "global_batch_size train_batch_size": "batch_size",
    "per_device_train_batch_size per_device_eval_batch_size eval_batch_size": "micro_batch_size",
    "gradient_accumulation_steps accumulate_grad_batches grad_accum auto_find_batch_size": "micro_batch_size",
    "dataloader_drop_last": "drop_last",
    "data_seed": "seed",
    "train_sampling_strategy shuffle_dataset": "shuffle",
    "early_stopping early_stopping_patience": "patience",
    "ema_decay model_ema model_ema_decay": "ema",
    "lr_scheduler_kwargs": "decay_to decay_factor",
    "full_determinism": "deterministic",
    "use_cpu no_cuda accelerator": "device",
    "sync_batchnorm": "sync_batch_norm",
    "ddp_timeout": "timeout",
    "ddp_bucket_cap_mb": "bucket_mb",
    "save_strategy": "save_freq save_steps",
    "logging_dir run_name default_root_dir": "output_dir",
    "report_to": "wandb",
    "dataset_name train_file validation_file test_file input input_file file": "data_dir",
    "profiler": "profile",
    "bf16 fp16 dtype mixed_precision": "precision",
    "gradient_checkpointing": "recompute",
    "torch_compile": "compile",
    "logging_steps logging_strategy log_steps log_every_n_steps log_interval": "print_freq",
    "eval_interval val_check_interval eval_strategy evaluation_strategy": "eval_steps",
    "save_total_limit save_top_k": "keep_checkpoints",
    "metric_for_best_model greater_is_better load_best_model_at_end monitor": "best_metric",
    "resume_from resume_from_checkpoint ckpt_path": "resume",
    "overwrite_output_dir": "overwrite",
    "num_workers dataloader_num_workers": "workers",
    "nproc_per_node num_gpus gpus devices num_processes world_size": "nproc",
    "num_nodes num_machines": "nnodes",
    "master_addr master_port": "rdzv_endpoint",
    "zero zero_stage dp tp pp cp ep fsdp fsdp_config": "layout",
    "num_rounds comm_round": "rounds",
    "host port": "listen",
}
_MEANT = {name: ours.split() for theirs, ours in _ELSEWHERE.items() for name in theirs.split()}
# Those that are a task's argument here.
_OF_TASKS = {
    "model model_name_or_path model_name": "model",
    "target target_column label_column label_column_name": "target",
    "text text_column text_column_names": "text",
    "max_length max_seq_length block_size": "context",
    "use_peft lora_r": "lora",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "lora_targets",
    "load_in_4bit": "quantize",
    "chat_template_path": "template",
    "packing": "packing",
    "beta": "beta",
    "label_smoothing_factor label_smoothing": "label_smoothing",
}
_ARGUMENTS = {name: ours for theirs, ours in _OF_TASKS.items() for name in theirs.split()}
_BATCH = ", with {} for a whole update over all devices"
_NOTES = dict.fromkeys(
    ["per_device_train_batch_size", "gradient_accumulation_steps", "accumulate_grad_batches"], _BATCH
)
# Below this, names that only share a word match, such as save_steps for eval_steps.
_TYPO = 0.82


def for_unknown(name: str, offered: Collection[str], spell: Callable[[str], str] = str) -> str:
    """The end of the message about `name`. It suggests only among `offered`, and nothing if none is close."""
    if meant := [each for each in _MEANT.get(name, ()) if each in offered]:
        note = _NOTES.get(name, "") if "batch_size" in offered else ""
        return f"; here that is set by {' or '.join(map(spell, meant))}{note.format(spell('batch_size'))}"
    if name in _ARGUMENTS and "set" in offered:
        return f"; that is a task's argument, as in --set {_ARGUMENTS[name]}=VALUE (see oarlock train TASK --help)"
    longer = [each for each in offered if each.startswith(f"{name}_")]
    if near := longer[:1] or difflib.get_close_matches(name, offered, n=1, cutoff=_TYPO):
        return f"; did you mean {spell(near[0])}?"
    return ""


def for_argument(
    name: str, arguments: Collection[str], settings: Collection[str], spell: Callable[[str], str]
) -> str:
    """The same for another tool's name that was given as a task's argument. Empty for any other name."""
    if _ARGUMENTS.get(name) in arguments:
        return f"; here that is {_ARGUMENTS[name]}"
    return for_unknown(name, settings, spell) if name in _MEANT else ""
