"""Run one stage of a model that has not been cut up.

Every rank calls the model's own forward on the micro-batch, so masks and positions are computed wherever they
are needed. Pieces before the stage give zeros at no cost, the stage's first piece takes what the stage before
has sent, and the call is abandoned on reaching the next stage.

torch.distributed.pipelining is not used: it fixes shapes for a whole step, and sends them between ranks as pickles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.pipeline.p2p import Channel
from oarlock.parallel.pipeline.stages import Stage
from oarlock.parallel.pipeline.stubs import Stubs
from oarlock.parallel.rng import BlockSeeds
from oarlock.torch_private import tree_flatten, tree_unflatten


class _NextStage(Exception):
    pass


class Pipeline:
    def __init__(self, stages: Sequence[Stage], stubs: Stubs, mesh: Mesh, gpipe: bool) -> None:
        self.stages, self.gpipe = stages, gpipe
        self.rank, self.ranks = mesh.place["pp"], mesh.layout.pp
        self._stand_ins, self._device = stubs, mesh.world.device
        self.downstream, self.upstream = Channel(mesh, 1), Channel(mesh, -1)
        stubs.interceptor = self._refuse_call

    def _refuse_call(self, *_: Any) -> None:
        raise BadInput(
            "under a pipeline no rank holds the whole model, so it cannot be called; use engine.step(batch)"
        )

    def run_stage(
        self, index: int, forward: Callable[[], Any], received: Sequence[Tensor], seeds: BlockSeeds
    ) -> Any:
        """The tensors for the next stage; or from the last, the model's output."""
        stage, following = self.stages[index], next(iter(self.stages[index + 1 :]), None)
        started = index == 0
        sent: list[Tensor] = []

        def intercept(name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal started
            if not started and name != stage.first:
                seeds.pass_over(name)
                return self._stand_ins.output(name, args, kwargs, self._device).returned
            if not started:
                leaves, structure = tree_flatten((args, kwargs))
                # Copies, because the piece may work in place, which a leaf of the graph cannot.
                for place, tensor in zip(stage.inputs, received, strict=True):
                    leaves[place] = tensor.clone()
                started, (args, kwargs) = True, tree_unflatten(leaves, structure)
            if following and name == following.first:
                leaves = tree_flatten((args, kwargs))[0]
                sent.extend(leaves[place] for place in following.inputs)
                raise _NextStage
            if name not in stage.pieces:
                raise _changed_course(name, "ran out of its place")
            return call(*args, **kwargs)

        self._stand_ins.interceptor = intercept
        try:
            output = forward()
        except _NextStage:
            return sent
        finally:
            self._stand_ins.interceptor = self._refuse_call
        if following or not started:
            raise _changed_course((following if started and following else stage).first, "did not run")
        return output

    def backward_stage(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        # The model's own recomputation calls its pieces again.
        self._stand_ins.interceptor = None
        try:
            torch.autograd.backward(list(outputs), list(gradients))
        finally:
            self._stand_ins.interceptor = self._refuse_call


def _changed_course(name: str, what: str) -> BadInput:
    return BadInput(
        f"{name} {what}, and a pipeline needs the same modules in the same order each time; use --layout zero=1"
    )
