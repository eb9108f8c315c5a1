"""Byzantine-robust rules, which replace the weighted mean.

Under them all silos weigh the same, since a faulty one can claim any weight.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def least_robust_silos(rule: str, faulty: int) -> int:
    """The fewest updates with which a robust rule withstands `faulty` silos."""
    return 2 * faulty + (3 if rule == "krum" else 1)


def trimmed_mean(rule: str, values: Sequence[Tensor], faulty: int) -> Tensor:
    """The coordinate-wise mean without the `faulty` highest and lowest values.

    The "median" rule trims all but the middle.
    """
    cut = (len(values) - 1) // 2 if rule == "median" else faulty
    return torch.stack(list(values), -1).sort(-1).values[..., cut : len(values) - cut].mean(-1)


def krum(blocks: Iterable[Tensor], silos: int, faulty: int) -> int:
    """The index of the silo nearest to its neighbours (Blanchard et al., 2017). Each block has a row for each silo."""
    distances = torch.zeros(silos, silos, dtype=torch.float64)
    for block in blocks:
        products = block @ block.T
        distances += products.diag()[:, None] + products.diag() - 2 * products
    nearest = distances.fill_diagonal_(torch.inf).sort(1).values[:, : silos - faulty - 2]
    return int(nearest.sum(1).argmin())
