"""What to tell somebody who gives a setting that does not exist: a typo, or another tool's name for it."""

import difflib
from collections.abc import Callable, Collection

# Names from transformers, Lightning, torchrun and common scripts, each with the settings that do its job here.
_ELSEWHERE = {
    "max_steps max_iters num_steps total_steps train_steps iterations": "steps local_steps",
    "max_epochs num_epochs num_train_epochs n_epochs": "epochs local_epochs",
    "learning_rate": "lr",
    "warmup warmup_ratio warmup_iters num_warmup_steps": "warmup_steps warmup_epochs",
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
    "gradient_accumulation_steps accumulate_grad_batches grad_accum": "micro_batch_size",
    "bf16 fp16 dtype mixed_precision": "precision",
    "gradient_checkpointing": "recompute",
    "torch_compile": "compile",
    "logging_steps log_steps log_every_n_steps log_interval": "print_freq",
    "eval_interval val_check_interval": "eval_steps",
    "save_total_limit": "keep_checkpoints",
    "metric_for_best_model monitor": "best_metric",
    "resume_from resume_from_checkpoint": "resume",
    "overwrite_output_dir": "overwrite",
    "num_workers dataloader_num_workers": "workers",
    "nproc_per_node num_gpus gpus num_processes world_size": "nproc",
    "num_nodes num_machines": "nnodes",
    "master_addr master_port": "rdzv_endpoint",
    "zero zero_stage dp tp pp": "layout",
    "num_rounds comm_round": "rounds",
    "host port": "listen",
}
_MEANT = {name: ours.split() for theirs, ours in _ELSEWHERE.items() for name in theirs.split()}
# Below this, names that only share a word match, such as save_steps for eval_steps.
_TYPO = 0.82


def for_unknown(name: str, offered: Collection[str], spell: Callable[[str], str] = str) -> str:
    """The end of the message about `name`. It suggests only among `offered`, and nothing if none is close."""
    if meant := [each for each in _MEANT.get(name, ()) if each in offered]:
        return f"; here that is set by {' or '.join(map(spell, meant))}"
    longer = [each for each in offered if each.startswith(f"{name}_")]
    if near := longer[:1] or difflib.get_close_matches(name, offered, n=1, cutoff=_TYPO):
        return f"; did you mean {spell(near[0])}?"
    return ""
