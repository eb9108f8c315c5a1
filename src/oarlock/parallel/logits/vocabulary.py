"""Reduce logits of which each rank has a slice of the vocabulary. Only a few numbers for each token are sent."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.comm import traceable
from oarlock.comm.group import Group
from oarlock.parallel.tensor import ops


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary of `words` entries that `tp` divides among `group`.

    `mine` is this rank's slice, on the last axis.
    """

    group: Group
    words: int

    @property
    def span(self) -> tuple[int, int]:
        return traceable.span_of(self.words, self.group)

    def locate(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Each word's place in this rank's slice, or else 0; and whether it is there.

        One that is beyond the vocabulary is out of range on the first or last rank, so that it fails as in one process.
        """
        start, stop = self.span
        is_mine = ((words >= start) | (start == 0)) & ((words < stop) | (stop == self.words))
        return (words - start) * is_mine, is_mine

    def sum(self, partial: Tensor) -> Tensor:
        total: Tensor = ops.Sum.apply(partial, self.group)
        return total

    def join(self, mine: Tensor) -> Tensor:
        whole: Tensor = ops.Join.apply(mine, self.group, -1, self.words)
        return whole

    def side_by_side(self, values: Tensor) -> Tensor:
        """All ranks' `values`, along a new first axis."""
        stacked: Tensor = ops.Join.apply(values[None], self.group, 0, self.group.size)
        return stacked

    def logsumexp(self, mine: Tensor) -> Tensor:
        return self.side_by_side(mine.logsumexp(-1)).logsumexp(0)

    def log_softmax(self, mine: Tensor) -> Tensor:
        """Return this rank's slice of the log-softmax over the whole vocabulary."""
        highest = _highest(mine.detach())
        every = self.side_by_side(torch.stack([highest, (mine - highest).logsumexp(-1, keepdim=True)]))
        shift, log_mass = _combined(every[:, 0].detach(), every[:, 1])
        copied: Tensor = ops.Copy.apply(log_mass, self.group)
        return mine - shift - copied

    def gather(self, mine: Tensor, words: Tensor) -> Tensor:
        places, is_mine = self.locate(words)
        return self.sum(mine.gather(-1, places).where(is_mine, 0))

    def argmax(self, mine: Tensor) -> Tensor:
        """Return the argmax over the whole vocabulary. Ties go to the first, as in torch."""
        best, places = mine.detach().max(-1)
        # A float64 holds any word exactly, so one collective carries both.
        pairs = self.side_by_side(torch.stack([best.double(), (places + self.span[0]).double()]))
        return pairs[:, 1].gather(0, pairs[:, 0].argmax(0, keepdim=True))[0].long()

    def nll_loss(
        self, mine: Tensor, labels: Tensor, weight: Tensor | None = None, label_smoothing: float = 0
    ) -> Tensor:
        """Each token's loss, from its log-probabilities."""
        if weight is not None:
            mine = mine * weight[slice(*self.span)]
        places, is_mine = self.locate(labels[:, None])
        term = mine.gather(1, places).where(is_mine, 0)[:, 0] * (label_smoothing - 1)
        return self.sum(term - mine.sum(1) * (label_smoothing / self.words) if label_smoothing else term)

    def loss_and_gradient(self, mine: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy, with one collective. Its gradient overwrites `mine`."""
        places, is_mine = self.locate(labels[:, None])
        aimed = mine.gather(1, places).where(is_mine, 0) * (1 - smoothing)
        if smoothing:
            aimed += mine.sum(1, keepdim=True) * (smoothing / self.words)
        highest = _highest(mine)
        mass = mine.sub_(highest).exp_().sum(1, keepdim=True)
        every = traceable.all_gather(torch.stack([highest, mass.log(), aimed])[None], self.group, 0)
        shift, log_mass = _combined(every[:, 0], every[:, 1])
        gradient = mine.mul_((highest - shift - log_mass).exp())
        gradient.scatter_add_(1, places, is_mine.to(mine.dtype) * (smoothing - 1))
        if smoothing:
            gradient -= smoothing / self.words
        return (shift - every[:, 2].sum(0) + log_mass).sum(), gradient


def _highest(mine: Tensor) -> Tensor:
    # A slice may have only masked words.
    return mine.amax(-1, keepdim=True).clamp(min=torch.finfo(mine.dtype).min)


def _combined(highest: Tensor, log_mass: Tensor) -> tuple[Tensor, Tensor]:
    """From each rank's highest logit and its logsumexp above that, the same two for the whole vocabulary.

    They stay apart, as in torch's softmax: GPT-2's logits lie near -100, where their sum would lose two digits.
    """
    shift = highest.amax(0)
    return shift, (highest - shift + log_mass).logsumexp(0)
