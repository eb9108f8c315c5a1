"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): all-reduce two low-rank factors in place of each gradient."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from oarlock import seeds
from oarlock.comm.group import all_reduce_coalesced


def is_worth_factoring(gradient: Tensor, rank: int) -> bool:
    """Whether the factors have at most half as many values as the gradient."""
    if gradient.ndim < 2 or not gradient.numel():
        return False
    return 2 * rank * (len(gradient) + gradient[0].numel()) <= gradient.numel()


def first_basis(name: str, gradient: Tensor, rank: int, seed: int) -> Tensor:
    """The random right factor that the power iteration starts from. It is the same on every rank."""
    generator = torch.Generator().manual_seed(seeds.derive(seed, "powersgd", name))
    return torch.randn(gradient[0].numel(), rank, generator=generator).to(gradient)


def sum_low_rank(
    gradients: Mapping[str, Tensor],
    residuals: Mapping[str, Tensor],
    bases: Mapping[str, Tensor],
    all_reduce: Callable[[Tensor], object],
) -> None:
    """Replace each gradient with a low-rank estimate of its sum, by one power iteration from `bases`.

    Updates `residuals` and `bases` in place. Gradients without a basis are summed exactly.
    """
    matrices = {name: residuals[name].add_(gradients[name]).view(len(gradients[name]), -1) for name in bases}
    lefts = {name: matrices[name] @ basis for name, basis in bases.items()}
    all_reduce_coalesced(
        [*lefts.values(), *(each for name, each in gradients.items() if name not in bases)], all_reduce
    )
    lefts = {name: torch.linalg.qr(left).Q for name, left in lefts.items()}
    rights = {name: left.T @ matrices[name] for name, left in lefts.items()}
    for name, matrix in matrices.items():
        matrix.addmm_(lefts[name], rights[name], alpha=-1)
    all_reduce_coalesced(list(rights.values()), all_reduce)
    for name, right in rights.items():
        if (gradient := gradients[name]).is_contiguous():
            torch.mm(lefts[name], right, out=gradient.view(matrices[name].shape))
        else:
            gradient.copy_((lefts[name] @ right).view(gradient.shape))
        # A direction of zeros or NaN would never recover, so the old one stays.
        directions = right.T / right.norm(dim=1)
        bases[name].copy_(torch.where(directions.isfinite().all(0), directions, bases[name]))
