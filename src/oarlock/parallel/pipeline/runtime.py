"""Run one pipeline stage of a model, without splitting the model's code.

Every rank calls the model's own forward on the micro-batch, so masks and positions are computed wherever they
are needed. Top-level modules before the stage are stubs that return zeros, the stage's first module takes what the
stage before has sent, and the call is abandoned on reaching the next stage. The logits of a mixture's routers go
along from stage to stage, so that the last one computes the model's own balancing loss.

torch.distributed.pipelining is not used: it needs a model that is split by hand or traced by torch.export, and all
micro-batches must have the shapes of the first.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from oarlock import transformers_private
from oarlock.comm.world import together
from oarlock.errors import BadInput, OarlockError
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.pipeline import schedules, stages, trace
from oarlock.parallel.pipeline.p2p import Channel, Order
from oarlock.parallel.pipeline.stages import Stage
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.rng import ModuleSeeds
from oarlock.parallel.spec import is_within
from oarlock.torch_private import tree_flatten, tree_unflatten


@dataclass(frozen=True)
class Example:
    """The task's forward pass and its loss on a few samples, for tracing the model."""

    forward: Callable[[], Any]
    score: Callable[[Any], Any]


class _NextStage(Exception):
    """Raised to leave the model's forward at the next stage's first module."""


class Pipeline:
    """A model's stages, and this rank's channels to its neighbours."""

    def __init__(
        self,
        model: nn.Module,
        top_level: Sequence[str],
        mesh: Mesh,
        stages_per_rank: int,
        starts: Sequence[str | Sequence[str]] | None,
        example: Callable[[], Example | None],
    ) -> None:
        """Trace the model, and begin stages where the user's `starts` say, or else so that their costs balance."""
        self._model, self._top_level, self._device = model, top_level, mesh.world.device
        self.rank, self.ranks = mesh.place["pp"], mesh.layout.pp
        self._stubs = Stubs(model, top_level)

        def plan() -> Any:
            if (sample := example()) is None:
                return None
            traced = self._trace(sample)
            planned = stages.plan(traced, top_level, self.ranks * stages_per_rank, starts)
            if warning := stages.imbalance(traced, planned):
                mesh.world.say_once(warning)
            return [list(map(dataclasses.asdict, planned)), sorted(traced.used_outside)]

        if (planned := next(filter(None, together(mesh.world.everyone, plan)), None)) is None:
            raise BadInput(
                "a pipeline finds its stages by running the model on some data, and the task has none"
            )
        self.stages = [Stage(**stage) for stage in planned[0]]
        self._used_outside: set[str] = set(planned[1])
        self._keeps_order, self._order = mesh.policy.fixed_order, Order()
        self.downstream, self.upstream = Channel(mesh, 1, self._order), Channel(mesh, -1, self._order)
        self._stubs.interceptor = _refuse_call

    def begin(self, micro_batches: int, gpipe: bool, training: bool) -> list[schedules.Action]:
        """Return this rank's actions for a batch, and prepare the channels for them."""
        shape = (self.rank, self.ranks, len(self.stages) // self.ranks, micro_batches, gpipe)
        self._order.clear()
        if self._keeps_order:
            self._order.extend(
                (self.upstream if backward else self.downstream, sends)
                for backward, sends in schedules.transfers(*shape, training)
            )
        return schedules.actions(*shape)

    def _trace(self, sample: Example) -> trace.Trace:
        try:
            return trace.probe(self._model, self._stubs, sample.forward, sample.score)
        except OarlockError:
            raise
        except Exception as error:
            raise BadInput(
                f"{type(self._model).__name__} cannot be cut into stages: with zeros in place of its layers' "
                f"outputs it fails with {type(error).__name__}: {error}; check that it trains without pp, "
                "and then use --layout zero=3, which takes any model"
            ) from error

    def holders(self, first_name: Mapping[str, str]) -> dict[str, list[int]]:
        """Return the pipeline ranks that need each tensor. All need one that is read outside its own module."""
        ranks: dict[str, set[int]] = {}
        for name, first in first_name.items():
            module = next((module for module in self._top_level if is_within(name, module)), None)
            everywhere = module is None or first in self._used_outside
            ranks.setdefault(first, set()).update(
                index % self.ranks
                for index, stage in enumerate(self.stages)
                if everywhere or module in stage.modules
            )
        return {first: sorted(each) for first, each in ranks.items()}

    @property
    def modules_elsewhere(self) -> set[str]:
        """The top-level modules that only other ranks run."""
        return set(self._top_level).difference(
            *(stage.modules for stage in self.stages[self.rank :: self.ranks])
        )

    def stage(self, index: int, received: Sequence[Tensor], rng: ModuleSeeds) -> Any:
        """Return a callable that takes the model's place and runs only stage `index`, on the `received` tensors.

        It returns the tensors for the next stage or, in the last stage, the model's output.
        """
        stage, following = self.stages[index], next(iter(self.stages[index + 1 :]), None)
        started = index == 0
        sent: list[Tensor] = []

        def intercept(name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal started
            if not started and name != stage.first:
                rng.pass_over(name)
                return self._stubs.output(name, args, kwargs, self._device).returned
            if not started:
                leaves, structure = tree_flatten((args, kwargs))
                # Copies, because the module may work in place, which a leaf of the graph cannot.
                copies = [each.clone() for each in received]
                for place in stage.inputs:
                    leaves[place] = copies.pop(0)
                if (collected := transformers_private.router_logits()) is not None:
                    collected += copies
                elif copies:
                    raise _order_changed(name, "ran without the routers' logits of the stage before")
                started, (args, kwargs) = True, tree_unflatten(leaves, structure)
            if following and name == following.first:
                leaves = tree_flatten((args, kwargs))[0]
                sent.extend(leaves[place] for place in following.inputs)
                sent.extend(transformers_private.router_logits() or ())
                raise _NextStage
            if name not in stage.modules:
                raise _order_changed(name, "ran out of order")
            return call(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            self._stubs.interceptor = intercept
            try:
                output = self._model(*args, **kwargs)
            except _NextStage:
                return sent
            finally:
                self._stubs.interceptor = _refuse_call
            if following or not started:
                raise _order_changed((following if started and following else stage).first, "did not run")
            return output

        # `Task.forward` reads its signature to explain wrong arguments.
        vars(run)["forward"] = self._model.forward
        return run

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Let modules be called during backward, as a model that uses `checkpoint` itself does."""
        self._stubs.interceptor = None
        try:
            yield
        finally:
            self._stubs.interceptor = _refuse_call


def _refuse_call(*_: Any) -> None:
    raise BadInput(
        "under a pipeline no rank holds the whole model, so it cannot be called; use engine.step(batch)"
    )


def _order_changed(name: str, what: str) -> BadInput:
    return BadInput(
        f"{name} {what}, and a pipeline needs the same modules in the same order each time; use --layout zero=1"
    )
