"""A small decoder-only transformer, in plain PyTorch. Only `GPT.tensor_plan` concerns parallelism."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    """Causal self-attention. The output of `qkv` is all queries, then all keys, then all values."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        batch, length, _ = hidden.shape
        # The head count follows from qkv's output, since a tensor-parallel rank has only some of the heads.
        query, key, value = self.qkv(hidden).view(batch, length, 3, -1, self.head_dim).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down(functional.gelu(self.up(hidden)))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.norm1(hidden)))
        output: Tensor = hidden + self.dropout(self.mlp(self.norm2(hidden)))
        return output


class GPT(nn.Module):
    """Maps token ids (batch x length) to the logits of each next token (batch x length x vocabulary)."""

    # How tensor parallelism splits each layer. "column:3" is three fused outputs, each split on its own.
    tensor_plan: ClassVar[dict[str, str]] = {
        "tokens": "embedding",
        "blocks.*.attention.qkv": "column:3",
        "blocks.*.attention.out": "row",
        "blocks.*.mlp.up": "column",
        "blocks.*.mlp.down": "row",
        "head": "head",
    }

    def __init__(
        self, vocabulary: int, context: int, layers: int, width: int, heads: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"heads={heads} does not divide width={width}")
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        self.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise one module's own parameters, so that a meta-device model can be filled module by module."""
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        elif isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def forward(self, ids: Tensor) -> Tensor:
        # Positions are expanded over the batch, because DP-SGD needs per-sample gradients.
        hidden = self.tokens(ids) + self.positions(
            torch.arange(ids.shape[1], device=ids.device).expand(ids.shape)
        )
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(self.norm(hidden))
        return logits
