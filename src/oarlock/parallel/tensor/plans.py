"""Tensor-parallel plans for well-known modules that have none. Layer names are relative to that module."""

import re

from torch import nn

_GPT2 = {
    "wte": "embedding",
    "h.*.attn.c_attn": "column:3",
    "h.*.attn.c_proj": "row",
    "h.*.mlp.c_fc": "column",
    "h.*.mlp.c_proj": "row",
}
_T5, _BERT = "(T5|MT5|UMT5)", "(Bert|Roberta|XLMRoberta|Camembert|Electra)"
_TRANSFORMERS = {
    f"{_T5}Stack": {"embed_tokens": "embedding"},
    # The bias has a feature for each head.
    f"{_T5}Attention": dict.fromkeys(("q", "k", "v", "relative_attention_bias"), "column") | {"o": "row"},
    f"{_T5}Dense(Gated)?ActDense": {"wi*": "column", "wo": "row"},
    f"{_T5}ForConditionalGeneration": {"lm_head": "head"},
    f"{_BERT}Embeddings": {"word_embeddings": "embedding"},
    f"{_BERT}Attention": dict.fromkeys(("self.query", "self.key", "self.value"), "column")
    | {"output.dense": "row"},
    f"{_BERT}Layer": {"intermediate.dense": "column", "output.dense": "row"},
    "BertLMPredictionHead|(Roberta|XLMRoberta|Camembert)LMHead": {"decoder": "head"},
    "DistilBertSelfAttention": {"[qkv]_lin": "column", "out_lin": "row"},
    "DistilBertModel": {"transformer.layer.*.ffn.lin1": "column", "transformer.layer.*.ffn.lin2": "row"},
    "AlbertAttention": dict.fromkeys(("query", "key", "value"), "column") | {"dense": "row"},
    "AlbertLayer": {"ffn": "column", "ffn_output": "row"},
    "ModernBertAttention": {"Wqkv": "column:3", "Wo": "row"},
    "ModernBertMLP": {"Wi": "column:2", "Wo": "row"},
    "(ViT|DeiT|Dinov2)Attention": {"[qkv]_proj": "column", "o_proj": "row"},
    "(OPT|Bart|Whisper|Wav2Vec2|CLIP)Attention": {"[qkv]_proj": "column", "out_proj": "row"},
    "(ViT|DeiT|Dinov2|CLIP)MLP|(OPT|Bart|Whisper)(En|De)coderLayer": {"fc1": "column", "fc2": "row"},
    "Wav2Vec2FeedForward": {"intermediate_dense": "column", "output_dense": "row"},
    # Their attention stays whole: Falcon's heads may share one key, and DeBERTa's projections also act on positions.
    "FalconMLP": {"dense_h_to_4h": "column", "dense_4h_to_h": "row"},
    "DebertaV2Layer": {"intermediate.dense": "column", "output.dense": "row"},
}
_OTHERS = {
    "timm.Attention": {"qkv": "column:3", "gate": "column", "[qk]_norm": "partial", "proj": "row"},
    "timm.Mlp": {"fc1": "column", "fc2": "row"},
    # Its attention is an nn.MultiheadAttention, which reads its weights whole.
    "torchvision.MLPBlock": {"0": "column", "3": "row"},
}
_TIMM_HOMES = ("timm.layers.attention", "timm.layers.mlp", "timm.models.vision_transformer")
_RESIDUAL = re.compile(f"{_T5}Layer(SelfAttention|CrossAttention|FF)|{_BERT}(Attention|SelfOutput|Output)")


def _name_in_transformers(module: nn.Module) -> str:
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def of_gpt2(module: nn.Module) -> dict[str, str]:
    """Return the plan for a GPT-2 module, in the form of Hugging Face's `_tp_plan`; empty for other modules."""
    if type(module).__name__ == "GPT2Model" and not getattr(module.config, "add_cross_attention", False):
        return _GPT2
    return {"lm_head": "head"} if type(module).__name__ == "GPT2LMHeadModel" else {}


def of_part(module: nn.Module) -> dict[str, str]:
    """Return the plan for a part of a well-known model. It applies to all of the layers that it names, or to none."""
    if name := _name_in_transformers(module):
        return next((plan for pattern, plan in _TRANSFORMERS.items() if re.fullmatch(pattern, name)), {})
    home = type(module).__module__
    # Some of timm's have a norm over all features before their row layer.
    is_timms = home in _TIMM_HOMES and isinstance(getattr(module, "norm", None), nn.Identity)
    if is_timms or home == "torchvision.models.vision_transformer":
        return _OTHERS.get(f"{home.partition('.')[0]}.{type(module).__name__}", {})
    return {}


def is_residual(module: nn.Module) -> bool:
    """Return whether this part of a block has its own norm and residual connection around its children."""
    return bool(_RESIDUAL.fullmatch(_name_in_transformers(module)))
