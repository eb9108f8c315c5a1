"""The model for numbers and categories: a residual MLP that starts as a linear model."""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

_DROPOUT = 0.5


class Inputs(nn.Module):
    """One linear layer over the numbers and the one-hot categories."""

    def __init__(self, numbers: int, categories: int, columns: int, width: int) -> None:
        super().__init__()
        self.numbers = nn.Linear(numbers, width) if numbers else None
        # Row 0 stays zero: an unknown category adds nothing.
        self.categories = nn.Embedding(1 + categories, width, padding_idx=0) if categories else None
        if self.categories is not None:
            # Small, so that a rare category keeps little of its first values.
            nn.init.normal_(self.categories.weight[1:], std=0.1 * columns**-0.5)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        hidden: Tensor = 0 if self.numbers is None else self.numbers(numbers)  # type: ignore[assignment]
        return hidden if self.categories is None else hidden + self.categories(categories).sum(1)


class Block(nn.Module):
    tensor_plan: ClassVar = {"up": "column", "down": "row"}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(_DROPOUT)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        change: Tensor = self.dropout(self.down(functional.gelu(self.up(hidden))))
        return hidden + change


class TableNetwork(nn.Module):
    def __init__(self, inputs: Inputs, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, outputs)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        hidden = self.inputs(numbers, categories)  # [rows, width]
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(hidden)
        return logits
