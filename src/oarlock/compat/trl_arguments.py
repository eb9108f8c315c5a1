"""The arguments that TRL's SFT and DPO trainers and scripts add to Trainer's, as those of the `chat` task."""

from typing import Any

from oarlock.compat.keys import Keys

_OF_DPO = {"beta", "f_divergence_type", "precompute_ref_log_probs", "sync_ref_model"}
TELLING = _OF_DPO | set(
    "packing dataset_text_field assistant_only_loss completion_only_loss use_peft lora_r max_length loss_type".split()  # noqa: SIM905
)
_WITHOUT_EFFECT = """
    dataset_num_proc dataset_kwargs.skip_prepare_dataset shuffle_dataset packing_strategy padding_free eval_packing
    pad_to_multiple_of activation_offloading pad_token precompute_ref_log_probs precompute_ref_batch_size
    f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps dtype torch_dtype
    attn_implementation model_init_kwargs.dtype model_init_kwargs.torch_dtype model_init_kwargs.attn_implementation
    model_init_kwargs.use_cache use_bnb_nested_quant bnb_4bit_quant_storage dataset_streaming ignore_bias_buffers
    dataset_batch_size num_of_sequences chars_per_token use_liger use_liger_loss generate_during_eval
    use_logits_to_keep
"""
_OF_LORA = """
    lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters lora_modules_to_save lora_task_type
    use_rslora use_dora
"""
_AS_IN_CHAT = {
    "trust_remote_code": False,
    "model_revision": "main",
    "dataset_text_field": "text",
    "truncation_mode": "keep_start",
    "f_divergence_type": "reverse_kl",
    "label_smoothing": 0,
    "label_pad_token_id": -100,
    "use_weighting": False,
    "reference_free": False,
    "sync_ref_model": False,
    "load_in_8bit": False,
    "use_rslora": False,
    "use_dora": False,
    "lora_task_type": "CAUSAL_LM",
    "bnb_4bit_quant_type": "nf4",
    **dict.fromkeys(
        "eos_token router_aux_loss_coef loss_weights ld_alpha rpo_alpha max_prompt_length max_completion_length "  # noqa: SIM905
        "lora_target_parameters lora_modules_to_save".split()
    ),
}
_OF_DATA = (
    "dataset_name dataset_config dataset_train_split dataset_test_split datasets streaming test_split_size"
)


def read(keys: Keys, task: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Consume TRL's own keys. Returns its defaults where they are not Trainer's, and the arguments of `chat`."""
    losses = keys.left.pop("loss_type", None) or []
    losses = losses if isinstance(losses, list) else [losses]
    is_dpo = "sigmoid" in losses or bool(keys.left.keys() & _OF_DPO)
    if losses not in ([], ["sigmoid"], ["nll"], ["chunked_nll"]):
        keys.refuse("loss_type", f"is {losses}, and chat has the plain losses of SFT and DPO; remove it")
    if task not in (None, "chat"):
        keys.remarks.append(f"the arguments under `set` are those of chat; see that {task} takes them")
    is_unlimited = "max_length" in keys.left and keys.left["max_length"] is None
    lengths = [keys.take(name, int) for name in ("max_length", "max_seq_length")]
    arguments: dict[str, Any] = {
        "context": next(filter(None, lengths), None if is_unlimited else 1024),
        "template": keys.take("chat_template_path", str),
        "quantize": "nf4" if keys.take("load_in_4bit", bool) else None,
    }
    if arguments["context"] is None:
        keys.remarks.append(
            "differs: max_length is null, and chat keeps 2048 tokens; for more, --set context="
        )
    if is_dpo:
        arguments["beta"] = keys.take_or("beta", float, 0.1)
        keys.only_if("disable_dropout", True, "and chat's DPO has none; remove it, and --set dropout=")
    else:
        _remark_on_counted_tokens(keys)
    arguments |= _lora(keys)
    if named := [key for key in _OF_DATA.split() if keys.left.pop(key, None)]:
        keys.remarks.append(
            f"chat reads files: save the data of {named[0]} as JSON Lines, and give --data-dir"
        )
    if keys.left.get("eos_token") == "<EOS_TOKEN>":  # to_json_string() takes it for a secret, even if unset
        keys.no_effect("eos_token")
    for key, harmless in _AS_IN_CHAT.items():
        keys.only_if(key, harmless, "which chat cannot follow; remove it")
    keys.no_effect(*_WITHOUT_EFFECT.split())
    defaults = {"learning_rate": 1e-6 if is_dpo else 2e-5, "bf16": True, "gradient_checkpointing": True}
    return defaults, {name: value for name, value in arguments.items() if value is not None}


def _remark_on_counted_tokens(keys: Keys) -> None:
    """Warn where TRL may count other tokens than `chat`. That depends on data which is not known here."""
    if not any([keys.take("assistant_only_loss", bool), keys.take("completion_only_loss", bool)]):
        keys.remarks.append(
            "differs: without assistant_only_loss, TRL learns every token of a conversation, and chat the assistant's"
        )
    if keys.take("packing", bool):
        keys.remarks.append(
            "differs: with packing, TRL's batch counts rows of max_length tokens, and batch_size counts conversations; "
            "multiply it by how many fit into a row"
        )


def _lora(keys: Keys) -> dict[str, Any]:
    if not keys.take("use_peft", bool):
        keys.no_effect(*_OF_LORA.split())
        return {}
    if dropout := keys.take_or("lora_dropout", float, 0.05):
        keys.remarks.append(f"differs: lora_dropout is {dropout:g}, and chat's adapters have no dropout")
    targets = keys.left.pop("lora_target_modules", None)
    return {
        "lora": keys.take_or("lora_r", int, 16),
        "lora_alpha": keys.take_or("lora_alpha", float, 32.0),
        "lora_targets": ",".join(map(str, targets)) if isinstance(targets, list) else targets,
    }
