"""Refuse what a round changes in the model and the federation would not carry, such as a frozen teacher's weights."""

import torch

from oarlock.checkpoint.tensor_files import TensorFiles
from oarlock.comm.world import together
from oarlock.errors import BadInput, listing
from oarlock.federation.protocol import ModelSchema
from oarlock.parallel.drift import checksum
from oarlock.parallel.model import ParallelModel
from oarlock.shards import Part

_ROUNDINGS = 32


class UnsentCheck:
    """Checks after each round that frozen weights and shapes are unchanged. Make it once `frozen` is loaded."""

    def __init__(self, model: ParallelModel, schema: ModelSchema, frozen: TensorFiles) -> None:
        self._model, self._schema, self._frozen = model, schema, frozen
        self._first = checksum(part.tensor for part in self._parts().values())

    def _parts(self) -> dict[str, Part]:
        if not self._frozen.specs:
            return {}
        return {name: part for name, part in self._model.state().parts.items() if name in self._frozen.specs}

    def after_round(self) -> None:
        """Raise if the round changed what is never sent. All ranks call it together."""
        together(self._model.mesh.world.everyone, self._check)
        if names := self._model.buffers.in_place.not_averages:
            self._model.mesh.say_for_stage(
                f"{listing(names)} is a count, an extreme or a queue, and the coordinator combines it as any other "
                "buffer; register it with persistent=False to keep it at this silo"
            )

    def _check(self) -> None:
        parts, shapes = self._parts(), self._model.spec.shapes
        bits = zip(parts, checksum(part.tensor for part in parts.values()), self._first, strict=True)
        if changed := [
            name for name, now, first in bits if now != first and not self._put_back(name, parts[name])
        ]:
            raise BadInput(
                f"training changes {listing(changed)}, which is frozen, and so is never sent to the coordinator; "
                "register it as a buffer, or leave requires_grad on and use it under torch.no_grad()"
            )
        if reshaped := [
            name for name, form in self._schema.forms.items() if tuple(form.shape) != shapes[name]
        ]:
            raise BadInput(
                f"training changes the shape of {listing(reshaped)}, which a federation fixes at its start; "
                "call the model once in model(), so that it has its final shape"
            )

    def _put_back(self, name: str, part: Part) -> bool:
        """Restore a frozen weight that was only rounded, as by an adapter that is merged and unmerged."""
        now, first = part.tensor.detach(), torch.empty_like(part.tensor, requires_grad=False)
        self._frozen.read_into(name, part.region, first)
        if (
            not now.is_floating_point()
            or (now - first).abs().max() > _ROUNDINGS * torch.finfo(now.dtype).eps * first.abs().max()
        ):
            return False
        now.copy_(first)
        return True
