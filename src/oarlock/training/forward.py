"""Run a micro-batch through the task, and keep ranks without one in step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.comm import stats
from oarlock.comm.api.scope import Scope
from oarlock.config.training import Precision
from oarlock.data.batch import Batch, MicroBatch, to_device
from oarlock.errors import BadInput
from oarlock.parallel import half_copies
from oarlock.parallel import precision as build
from oarlock.parallel.model import LaidOut
from oarlock.task import Mean, Task, WholeSet
from oarlock.torch_private import tree_flatten
from oarlock.training.metrics import MetricAccumulator, as_mean

Through = Callable[[Callable[[], Any]], Any]
"""Runs the task's forward pass: all of it, or one stage."""
LastPass = Callable[[MicroBatch, Through], Any]
"""Runs a micro-batch where the model's output appears."""


def whole(forward: Callable[[], Any]) -> Any:
    return forward()


class Passes:
    def __init__(
        self,
        task: Task,
        laid_out: LaidOut,
        scope: Scope,
        device: torch.device,
        precision: Precision,
        keeps_step: bool,
    ) -> None:
        self._task, self._laid_out, self._scope = task, laid_out, scope
        self._device, self._precision = device, precision
        self.keeps_step = keeps_step or laid_out.sharding is not None
        """A rank without samples runs a filler. Unless it is known beforehand, the first collective tells."""
        self._undecided = False
        self.saw_collective = False
        self.loss_was_constant = False

    @contextmanager
    def autocast(self) -> Iterator[None]:
        half, sharding = build.HALF.get(self._precision), self._laid_out.sharding
        with ExitStack() as contexts:
            if half:
                contexts.enter_context(torch.autocast(self._device.type, half, cache_enabled=not sharding))
            if half and sharding:
                contexts.enter_context(half_copies.made_again_for_backward(sharding.gathered.values()))
            yield

    def on_device(self, micro: MicroBatch, batch: Batch) -> MicroBatch:
        data = micro.data if micro.samples else batch.dummy()
        device = self._laid_out.device_of(micro.index)
        return replace(micro, data=to_device(data, device, build.master_dtype(self._precision)))

    def each(self, batch: Batch) -> Iterator[tuple[MicroBatch, bool]]:
        """This rank's micro-batches, with fillers if ranks must keep step, and whether its round is the last."""
        for turn, micro in enumerate(batch.rounds):
            self._undecided = turn >= batch.full_rounds and not self.keeps_step
            if not micro.samples:
                self._decide(False)
            if micro.samples or self.keeps_step:
                yield self.on_device(micro, batch), turn == len(batch.rounds) - 1

    def _decide(self, entering_collective: bool) -> None:
        """A rank with no samples waits here, to hear whether the others need it in a collective."""
        if self._undecided:
            self._undecided = False
            self.keeps_step = any(self._scope.group.announce(entering_collective)())

    def _before_collective(self) -> None:
        if self._laid_out.towers and len(self._laid_out.towers.devices) > 1:
            raise BadInput(
                "towers run one after another, so a collective or a synchronised BatchNorm cannot span them; "
                "use --nproc in place of --towers"
            )
        self.saw_collective = True
        self._decide(True)

    def forward(
        self, measures: MetricAccumulator, micro: MicroBatch, through: Through = whole
    ) -> tuple[Mean, dict[str, WholeSet]]:
        """The loss, and the metrics that cannot be summed. The others go into `measures`."""
        task, unsummed, counts = self._task, {}, []

        def score() -> Any:
            output = through(lambda: task.forward(self._laid_out.model, micro.data))
            self._laid_out.seeds.seed("loss")
            loss = as_mean(task.loss(output, micro.data), micro.samples, "the loss")
            with torch.no_grad():
                metrics = task.metrics(output, micro.data)
            unsummed.update(measures.add_metrics(metrics, micro.samples))
            counts.append(loss.count)
            learns = isinstance(loss.total, Tensor) and loss.total.requires_grad
            self.loss_was_constant = torch.is_grad_enabled() and not learns
            if self.loss_was_constant and self.keeps_step:
                # The other ranks need this one in their backward pass.
                tensors = (leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor))
                return sum((each.reshape(-1)[:0].sum() for each in tensors if each.requires_grad), loss.total)
            return loss.total

        return Mean(self._run(micro, score), counts[0]), unsummed

    def forward_only(
        self, micro: MicroBatch, through: Through, then: Callable[[Any], Any] = lambda output: output
    ) -> Any:
        return self._run(
            micro, lambda: then(through(lambda: self._task.forward(self._laid_out.model, micro.data)))
        )

    @contextmanager
    def backward_of(self, samples: int) -> Iterator[None]:
        """A block that is recomputed must be the filler that it was."""
        before, self._scope.dummy = self._scope.dummy, not samples
        try:
            yield
        finally:
            self._scope.dummy = before

    def _run(self, micro: MicroBatch, work: Callable[[], Any]) -> Any:
        sharding = self._laid_out.sharding
        self._laid_out.seeds.seed("task")
        stats.current().progress += 1
        self._scope.dummy, self._scope.before_collective = not micro.samples, self._before_collective
        watch = self._laid_out.first_pass if torch.is_grad_enabled() else None

        def watched() -> Any:
            with watch.watching() if watch else nullcontext():
                result = work()
            if watch:
                watch.refuse_slices(result, "the loss, or the next stage,")
            return result

        try:
            with self.autocast():
                result = sharding.run(watched) if sharding else watched()
        finally:
            self._scope.dummy, self._scope.before_collective = False, None
        self._decide(False)
        return result


def autocast_calls(model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]) -> list[Any]:
    """Make `model(x)` use the run's precision in a loop of the user's own too. Returns the hooks' handles."""
    entered: list[AbstractContextManager[Any]] = []

    def enter(*_: Any) -> None:
        entered.append(autocast())
        entered[-1].__enter__()

    def leave(*_: Any) -> None:
        if entered:
            entered.pop().__exit__(None, None, None)

    return [model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True)]
