"""Check that the ranks still hold one model, and that a checkpoint would have all of it.

It reads each weight once, so it runs only in the first steps and before anything is written.
"""

from collections.abc import Mapping

from torch import Tensor

from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.comm.world import together
from oarlock.errors import BadInput, listing
from oarlock.parallel.drift import drifted
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.spec import tensors_of


def check(model: ParallelModel) -> None:
    """All ranks call it together, between steps."""
    if model.is_plain:
        return
    mesh = model.mesh
    model.reshard()
    together(mesh.world.everyone, lambda: _check_same_tensors(model))
    held = {key: part.tensor for key, part in model.state().parts.items()}
    together(mesh.world.everyone, lambda: _check_copies(model, mesh, held))
    model.share_shapes()


def _check_same_tensors(model: ParallelModel) -> None:
    tensors, spec = tensors_of(model.module), model.spec
    saved = [name for name in tensors if torch_private.is_persistent(model.module, name)]
    if new := [name for name in saved if name not in spec.first_name]:
        raise BadInput(
            f"the model has gained {listing(new)} since model() returned it, so no rank would share or save that; "
            "give it a value in model(), or register a cache with persistent=False"
        )
    if lost := [key for key in spec.shapes if key not in tensors]:
        raise BadInput(
            f"the model has lost {listing(lost)} since model() returned it; remove that in model()"
        )
    if replaced := [name for name, each in model.trainable.items() if tensors[name] is not each]:
        raise BadInput(
            f"{listing(replaced)} was replaced by a new Parameter, which no optimizer holds; "
            "change it in place, with copy_() under torch.no_grad()"
        )


def _check_copies(model: ParallelModel, mesh: Mesh, held: Mapping[str, Tensor]) -> None:
    sharded = model.fsdp.parameters if model.fsdp else {}
    buffers = {key: held[key] for key, _ in model.module.named_buffers() if key in held}
    if split := drifted(buffers, mesh.context):
        raise BadInput(
            f"under cp, the ranks changed {listing(split)} each by its own part of the sequences; make the change "
            "outside the blocks, or leave out cp"
        )
    by_copies: dict[Group, dict[str, Tensor]] = {}
    for key in (key for key in held if key not in sharded):
        by_copies.setdefault(model.shardings[key].copies, {})[key] = held[key]
    apart = [name for copies, tensors in by_copies.items() for name in drifted(tensors, copies)]
    parameters = {*model.spec.trainable, *model.spec.frozen}
    for name in (name for name in apart if name not in parameters):
        # As torch's DDP does. It is what a plain loop has if only the first rank, say, drew samples in training mode.
        copies = model.shardings[name].copies
        first = copies.all_gather_json(list(held[name].shape))[0]
        copies.broadcast(value := held[name].clone() if copies.rank == 0 else held[name].new_empty(first))
        held[name].data = value
        mesh.world.say_once(
            f"the ranks changed {name} differently between steps, and all now have the first's"
        )
    apart = [name for name in apart if name in parameters]
    apart += drifted({key: each for key, each in held.items() if key in sharded}, mesh.replicas)
    # A GPU's kernels may add in any order, so copies that each compute their own gradient do drift there.
    if model.tensor and mesh.world.device.type == "cpu":
        apart += drifted({key: held[key] for key in held if key not in model.tensor.regions}, mesh.tensor)
    if apart:
        raise BadInput(
            f"the ranks' copies of {listing(dict.fromkeys(apart))} have drifted apart, so they no longer train one "
            "model: a forward pass, hook or callback changes that differently on each; make the same change on every "
            "rank, from oarlock.comm.all_gather or broadcast, or train on one rank"
        )
