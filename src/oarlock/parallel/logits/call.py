"""One call of the head: its inputs, and the reductions of its logits. Tokens go by their row in its flattened input."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oarlock import torch_private
from oarlock.comm import traceable
from oarlock.comm.group import Group
from oarlock.comm.host import start_copy
from oarlock.errors import BadInput
from oarlock.parallel.logits import chunks
from oarlock.parallel.logits.chunks import CrossEntropy, Projection, Transform
from oarlock.parallel.logits.host_copies import HostCopies
from oarlock.parallel.logits.vocabulary import Vocabulary

ADVICE = "set logits_on_demand = False in the task"


@dataclass
class Shared:
    """What a head's calls have in common."""

    head: str
    say: Callable[[str], None]
    gradients_in_forward: bool
    """Not under fp16, whose loss scale comes later, nor under GPipe, which would keep one for each micro-batch."""
    kernel: Callable[..., Any] = chunks.loss_and_gradient
    host_copies: HostCopies = field(default_factory=HostCopies)
    wants_argmax: bool = False
    """The task has asked for an argmax, so from now on the loss finds it on its way."""
    is_first_pass: bool = True
    flops: float = 0
    """The FLOPs of all calls so far, forward and backward, had they made whole logits."""
    context: Group = field(default_factory=Group)
    """Ranks that make the same calls and sum their gradients afterwards. Each computes its part of the tokens."""


@dataclass(frozen=True)
class Selection:
    """Some of a call's tokens, with what has been done to each one's logits."""

    tokens: Tensor
    """On the host, in the shape of the logits without their words."""
    words: int
    transforms: tuple[Transform, ...] = ()
    learns: bool = False
    """A transform holds a tensor that needs a gradient, such as a learnt temperature."""
    vocabulary: Vocabulary | None = None
    """If set, the transforms leave this rank with its slice of the words."""

    def joined(self) -> "Selection":
        """Return the selection with the ranks' slices gathered, for an operation that needs the whole vocabulary."""
        if not self.vocabulary:
            return self
        return replace(self, transforms=(*self.transforms, self.vocabulary.join), vocabulary=None)


class HeadCall:
    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, shared: Shared
    ):
        self.shared, self.device, self._dtype = shared, hidden.device, dtype
        # Views keep their values if the model assigns other ones to `.data`.
        bias = None if bias is None else bias.view_as(bias)
        self._inputs: tuple[Tensor, Tensor, Tensor | None] | None = hidden, weight.view_as(weight), bias
        self._versions, self._count = self._versions_now(), hidden.shape[:-1].numel()
        # A write through `.data` has no version. Comparing waits for the device, so only first passes do.
        self._first_row = weight[0].detach().clone() if shared.is_first_pass else None
        self.saved_tensors_hooks = torch_private.saved_tensors_hooks()
        self.has_loss = False
        """A result that needs a gradient has come from chunks."""
        self._predictions: dict[tuple[Transform, ...], tuple[Tensor, Tensor]] = {}
        """Each token's argmax, and on the host whether it is known."""

    def end(self) -> None:
        """Drop the inputs at the end of the micro-batch, after which the weights may be sharded or updated."""
        self._inputs = None

    def inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self._inputs is None:
            raise BadInput(
                f"logits on demand were used after their micro-batch; keep logits.clone() instead, or {ADVICE}"
            )
        is_same = self._first_row is None or self._first_row.allclose(
            self._inputs[1][0], 0, 0, equal_nan=True
        )
        if self._versions_now() != self._versions or not is_same:
            raise BadInput(f"the head's input or weights were changed before its logits were used; {ADVICE}")
        return self._inputs

    def _versions_now(self) -> list[int]:
        tensors = (each for each in self._inputs or () if each is not None and not each.is_inference())
        return list(map(torch_private.version, tensors))

    def _projection(self, selection: Selection, tokens: Tensor) -> Projection:
        """Return the projection of this rank's part of `tokens`, which is flat."""
        hidden, weight, bias = self.inputs()
        self.has_loss |= torch.is_grad_enabled()
        hidden, tokens = hidden.reshape(self._count, hidden.shape[-1]), self._part(tokens)
        if not torch.equal(tokens, torch.arange(self._count)):
            hidden = hidden.index_select(0, start_copy(tokens, self.device))
        return Projection(
            hidden.to(self._dtype), weight, bias, selection.transforms, selection.words, selection.vocabulary
        )

    def _part(self, rows: Tensor) -> Tensor:
        return rows[slice(*traceable.span_of(len(rows), self.shared.context))]

    def _all_parts(self, mine: Tensor, rows: int) -> Tensor:
        return traceable.all_gather(mine, self.shared.context, 0, rows)

    def map(self, selection: Selection, function: Callable[..., Any], *columns: Tensor) -> Any:
        """Apply `function` to each chunk.

        It gets this rank's slice of the vocabulary, unless the selection is `joined`.
        """
        tokens = selection.tokens.flatten()
        mine = chunks.map_chunks(self._projection(selection, tokens), function, *map(self._part, columns))
        return torch_private.tree_map_only(Tensor, lambda each: self._all_parts(each, len(tokens)), mine)

    def loss(
        self,
        selection: Selection,
        function: Any,
        labels: Tensor,
        ignored: int,
        reduction: str,
        **options: Any,
    ) -> Tensor:
        """Compute `cross_entropy` or `nll_loss` in chunks. Tokens with the `ignored` label get no logits."""
        places = (self.shared.host_copies.of(labels).flatten() != ignored).nonzero().flatten()
        tokens, on_device = selection.tokens.flatten()[places], start_copy(places, self.device)
        kept, projection = labels.flatten()[on_device], self._projection(selection, tokens)
        predictions: list[Tensor] | None = [] if self.shared.wants_argmax else None
        is_plain = function is functional.cross_entropy and options["weight"] is None and not selection.learns
        if is_plain and reduction != "none" and self.shared.gradients_in_forward and torch.is_grad_enabled():
            loss = CrossEntropy(self._part(kept), options["label_smoothing"], self.shared.kernel, predictions)
            total = traceable.all_reduce(loss.summed(projection), self.shared.context)
        else:

            def of_chunk(logits: Tensor, labels: Tensor) -> Tensor:
                if predictions is not None and not torch_private.in_backward():
                    predictions.append(projection.argmax(logits))
                return projection.losses(function, logits, labels, ignored, **options)

            losses = self._all_parts(chunks.map_chunks(projection, of_chunk, self._part(kept)), len(kept))
            total = (
                losses.new_zeros(labels.numel()).index_copy(0, on_device, losses).view(labels.shape)
                if reduction == "none"
                else losses.sum()
            )
        if predictions:
            self._keep_predictions(selection, tokens, self._all_parts(torch.cat(predictions), len(tokens)))
        if reduction != "mean":
            return total
        return total / (len(kept) if options["weight"] is None else options["weight"][kept].sum())

    @torch.no_grad()
    def argmax(self, selection: Selection, wanted: Tensor | None = None) -> Tensor:
        """Each token's likeliest word. Only where `wanted`, a mask on the host, is it sure to be right."""
        self.shared.wants_argmax = True
        tokens = selection.tokens.flatten()
        needed = tokens if wanted is None else tokens[wanted.flatten()]
        predictions, known = self._predictions_of(selection)
        if len(missing := needed[~known[needed]]):
            projection = self._projection(selection, missing)
            found = self._all_parts(chunks.map_chunks(projection, projection.argmax), len(missing))
            self._keep_predictions(selection, missing, found)
        return predictions[start_copy(tokens, self.device)].view(selection.tokens.shape)

    @torch.inference_mode(False)
    def _predictions_of(self, selection: Selection) -> tuple[Tensor, Tensor]:
        if selection.transforms not in self._predictions:
            predictions = torch.zeros(self._count, dtype=torch.int64, device=self.device)
            self._predictions[selection.transforms] = predictions, torch.zeros(self._count, dtype=torch.bool)
        return self._predictions[selection.transforms]

    def _keep_predictions(self, selection: Selection, tokens: Tensor, found: Tensor) -> None:
        predictions, known = self._predictions_of(selection)
        predictions[start_copy(tokens, self.device)], known[tokens] = found, True
