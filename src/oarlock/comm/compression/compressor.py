"""All-reduce gradients in fewer bytes: as fp16, bf16 or int8 on the ring, or as PowerSGD's low-rank factors.

int8 and PowerSGD use error feedback: what one step's compression leaves out is kept as a residual, and added to the
next step's gradient.
"""

from collections.abc import Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock import torch_private
from oarlock.comm.compression import codecs, powersgd, ring
from oarlock.comm.group import Group, Wait, all_reduce_coalesced, done
from oarlock.comm.stats import communicating


@dataclass(frozen=True)
class Method:
    """The compression settings."""

    name: str | None
    """The value of `--compress`. None is lossless."""
    on_ring: bool
    powersgd_rank: int
    powersgd_start: int
    seed: int


def bytes_of_all_reduce(size: float, ranks: int) -> float:
    """The bytes that each rank sends, on average, in a bandwidth-optimal all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) / ranks


class Compressor:
    """Reduces sets of gradients, such as buckets, and keeps their residuals.

    A set has the same members in every step. Register each set with `add_set`. A step is `begin_step`, `start` for
    each set, and `end_step`.
    """

    def __init__(self, group: Group, method: Method, device: torch.device) -> None:
        self.group, self.method = group, method
        self.residuals: dict[str, Tensor] = {}
        """What this rank has not yet sent of each gradient, in units of the true gradient."""
        self.bases: dict[str, Tensor] = {}
        self.sent = 0.0
        self._exact: set[str] = set()
        self._flat_residuals: dict[tuple[str, ...], Tensor] = {}
        self._step, self._units = 0, 1.0
        # NCCL may deadlock if two threads use it.
        self._thread = (
            ThreadPoolExecutor(1, "oarlock-compress", torch.set_grad_enabled, (False,))
            if device.type == "cpu"
            else None
        )

    @property
    def works_in_background(self) -> bool:
        return self._thread is not None

    def add_set(self, gradients: Mapping[str, Tensor], exact: Set[str]) -> None:
        """Allocate a set's state, from tensors with its gradients' shapes and dtypes.

        The `exact` names are not compressed.
        """
        method = self.method
        self._exact |= {name for name, each in gradients.items() if name in exact or each.is_complex()}
        kept = {name: each for name, each in gradients.items() if name not in self._exact}
        if method.name == "powersgd":
            rank = method.powersgd_rank
            kept = {name: each for name, each in kept.items() if powersgd.is_worth_factoring(each, rank)}
            self.bases |= {
                name: powersgd.first_basis(name, each, rank, method.seed) for name, each in kept.items()
            }
        if kept and method.name in ("int8", "powersgd"):
            sizes = [each.numel() for each in kept.values()]
            flat = self._flat_residuals[tuple(gradients)] = next(iter(kept.values())).new_zeros(sum(sizes))
            for (name, gradient), part in zip(kept.items(), flat.split(sizes), strict=True):
                self.residuals[name] = part.view(gradient.shape)

    def begin_step(self, step: int, units: float) -> None:
        """Begin a step whose gradients will be about `units` times the true ones, as under loss scaling."""
        self._step, self._units, self.sent = step, units, 0.0

    def start(self, gradients: Mapping[str, Tensor]) -> Wait:
        """Start summing a set over the ranks, in place. On CPUs this runs in a background thread."""
        if self._thread is None:
            self._sum(gradients)
            return done
        return communicating(self._thread.submit(self._sum, gradients).result, "the gradients' sum")

    @torch.no_grad()
    def _sum(self, gradients: Mapping[str, Tensor]) -> None:
        name, residual = self.method.name, self._flat_residuals.get(tuple(gradients))
        if residual is not None and self._units != 1:
            residual.mul_(self._units)
        if name == "powersgd" and self._step >= self.method.powersgd_start:
            bases = {key: self.bases[key] for key in gradients if key in self.bases}
            powersgd.sum_low_rank(gradients, self.residuals, bases, self._sum_exactly)
            return
        narrow = {key for key in gradients if name in codecs.BY_NAME and key not in self._exact}
        all_reduce_coalesced(
            [each for key, each in gradients.items() if key not in narrow], self._sum_exactly
        )
        all_reduce_coalesced(
            [each for key, each in gradients.items() if key in narrow],
            lambda flat: self._sum_on_ring(flat, codecs.BY_NAME[str(name)], residual),
        )

    def _sum_on_ring(self, flat: Tensor, codec: codecs.Codec, residual: Tensor | None = None) -> None:
        self.sent += ring.all_reduce(self.group, flat, codec, residual)

    def _sum_exactly(self, flat: Tensor) -> None:
        if self.method.on_ring:
            self._sum_on_ring(flat, codecs.EXACT)
        else:
            self.group.all_reduce(flat)
            self.sent += bytes_of_all_reduce(flat.nbytes, self.group.size)

    def take_back(self, name: str, unused_sum: Tensor) -> None:
        """Return to the residual what was sent for a parameter that no rank used, since it will not be updated."""
        self.residuals[name].add_(unused_sum, alpha=1 / self.group.size)

    def end_step(self, correction: float | None) -> None:
        """Rescale the residuals by `correction`, the factor that turns the step's sums into true gradients.

        None means that the step was skipped. The residuals may then hold NaN, and are zeroed.
        """
        if correction is None:
            self._forget_residuals()
        elif self._flat_residuals:
            torch_private.multiply_all(list(self._flat_residuals.values()), correction)

    def start_afresh(self) -> None:
        """Reset the residuals and PowerSGD's bases to those of a new run."""
        self._forget_residuals()
        for name, basis in self.bases.items():
            basis.copy_(
                powersgd.first_basis(name, self.residuals[name], self.method.powersgd_rank, self.method.seed)
            )

    def _forget_residuals(self) -> None:
        for residual in self._flat_residuals.values():
            residual.zero_()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False)
