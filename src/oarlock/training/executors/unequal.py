"""What surrounds a micro-batch under `--rank-shares`: its timing, and refusals of what would depend on who runs it.

Ranks then run unequal numbers of passes, each at its own pace. So no pass can have a collective, and none may leave
state behind for the rank's next one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm.api.scope import Scope
from oarlock.data.shares import Dealer
from oarlock.errors import BadInput, listing
from oarlock.parallel.drift import checksum
from oarlock.parallel.model import ParallelModel
from oarlock.training.module_state import attributes_of

_WATCHED_PASSES, _MOST_ELEMENTS = 2, 1 << 14
_OF_TASK = "the task's "
_WAY_OUT = "leave out --rank-shares"


class UnequalPasses:
    def __init__(self, model: ParallelModel, scope: Scope) -> None:
        self._model, self._scope = model, scope
        self._changed: list[dict[str, str]] = []
        """The attributes that each of this rank's first passes has changed, with their new values."""
        self.is_in_pass = False

    @contextmanager
    def running(self, dealer: Dealer, samples: int, task: object = None) -> Iterator[None]:
        """Around a micro-batch's passes. For those of training, give the `task`."""
        is_watched = task is not None and samples and len(self._changed) < _WATCHED_PASSES
        before = self._attributes(task) if is_watched else {}
        self._scope.before_collective, self.is_in_pass = self._refuse_collective, True
        # Only the task uses the default group. Its calls there come unannounced, and would hang in a later pass.
        direct_calls = torch_private.default_group_calls()
        try:
            with dealer.timing(samples):
                yield
        finally:
            self._scope.before_collective, self.is_in_pass = None, False
        if torch_private.default_group_calls() != direct_calls:
            self._refuse_collective()
        if is_watched:
            now = self._attributes(task)
            self._changed.append({name: value for name, value in now.items() if before.get(name) != value})

    def _refuse_collective(self) -> NoReturn:
        is_norm = self._model.syncs_batch_norm and torch.is_grad_enabled()
        what = "a synchronised BatchNorm" if is_norm else "a collective in the task"
        raise BadInput(
            f"{what} spans the micro-batches that run at the same time, and --rank-shares would change which those "
            f"are; {_WAY_OUT}" + ", or leave BatchNorm unsynchronised" * is_norm
        )

    def _attributes(self, task: object) -> dict[str, str]:
        """Numbers and small tensors outside the state dict."""
        found = {f"{_OF_TASK}{name}": value for name, value in vars(task).items()}
        for path, module in self._model.module.named_modules():
            found |= {f"{path}.{name}".lstrip("."): each for name, each in attributes_of(module).items()}
        tensors = {name: each for name, each in found.items() if _is_small(each)}
        numbers = {name: each for name, each in found.items() if type(each) in (int, float)}
        numbers |= zip(tensors, checksum(tensors.values()), strict=True)
        return {name: repr(number) for name, number in numbers.items()}

    def check(self) -> None:
        """Refuse a model that each pass changes for the next. All ranks call it together, between steps."""
        model, in_place = self._model, self._model.buffers.in_place
        carried = model.written_weights.union(in_place.ordered, in_place.unknown) - self._lookup_tables()
        counted = None
        if len(self._changed) == _WATCHED_PASSES:
            first, second = self._changed
            counted = [f"{name}\n{first[name]}\n{second[name]}" for name in first.keys() & second.keys()]
        everyones = model.mesh.data.all_gather_json([sorted(carried), counted])
        carried = {name for theirs, _ in everyones for name in theirs}
        # What changes alike on other samples counts the passes. The rest records the data, as on any ranks.
        if len(watched := [set(theirs) for _, theirs in everyones if theirs is not None]) > 1:
            carried |= {each.partition("\n")[0] for each in set.intersection(*watched)}
        if of_model := sorted(name for name in carried if not name.startswith(_OF_TASK)):
            raise BadInput(
                f"each pass changes {listing(of_model)} for the next one on its rank, so the model would depend on "
                f"who runs which; {_WAY_OUT}, or make that change once a step, in a callback"
            )
        if carried:
            model.mesh.world.say_once(
                f"warning: each pass changes {listing(sorted(carried))}, and ranks run unequal numbers of passes; "
                f"if the loss depends on that, {_WAY_OUT}"
            )

    def _lookup_tables(self) -> set[str]:
        """`max_norm` rescales a row once, to the same values on whichever rank."""
        return {
            f"{path}.weight".lstrip(".")
            for path, each in self._model.module.named_modules()
            if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None
        }


def _is_small(value: object) -> bool:
    if type(value) is not Tensor or value.requires_grad or value.is_meta:
        return False
    return value.layout == torch.strided and 0 < value.numel() <= _MOST_ELEMENTS
