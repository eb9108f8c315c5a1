"""Notice a loop of the user's own that changes the gradients between `backward` and `update`."""

from torch import Tensor, nn

from oarlock import torch_private
from oarlock.errors import BadInput
from oarlock.parallel.fsdp import local


class GradientWatch:
    """For one step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._remembered: tuple[list[int | None], Tensor] | None = None
        self._shards_changed: Tensor | bool = False

    def remember(self) -> None:
        self._remembered = self._marks()

    def check(self, wait_for_device: bool) -> None:
        """A change to sharded gradients is raised by the next check that waits."""
        if self._remembered is None:
            return
        (versions, norm), (versions_before, norm_before) = self._marks(), self._remembered
        self._shards_changed = self._shards_changed | (norm != norm_before)
        if versions != versions_before or (wait_for_device and self._shards_changed):
            raise BadInput(
                "the gradients were changed between backward() and update(), when each rank has only a part of "
                "them; clip with engine.update(clip_norm=...), and leave out zero_grad()"
            )

    def _marks(self) -> tuple[list[int | None], Tensor]:
        gradients = [each.grad for each in self._model.parameters()]
        versions = [None if each is None else torch_private.version(each) for each in gradients]
        # A sharded gradient's version does not rise when it is clipped, so its values have to tell.
        shards = [local(each) for each in gradients if each is not None and local(each) is not each]
        return versions, nn.utils.get_total_norm(shards).nan_to_num(-1)
