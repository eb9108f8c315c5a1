"""A model in its layout: what this rank holds of it, and what surrounds its forward and backward passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import torch_private
from oarlock.comm import serialization
from oarlock.comm.group import Group
from oarlock.errors import BadInput, listing
from oarlock.parallel import unshard
from oarlock.parallel.arrivals import Arrivals
from oarlock.parallel.buffers import Buffers
from oarlock.parallel.compile import Compiler
from oarlock.parallel.context.blocks import ContextParallel
from oarlock.parallel.convolutions import KernelSearch
from oarlock.parallel.expert.dispatch import check_in_step
from oarlock.parallel.expert.load import ExpertLoad
from oarlock.parallel.expert.reads import ExpertReads
from oarlock.parallel.fsdp import FSDP, local
from oarlock.parallel.grad_sync import GradSync
from oarlock.parallel.gradient_hooks import GradientHooks, Tables
from oarlock.parallel.logits.head import Head
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.pipeline.runtime import Pipeline
from oarlock.parallel.precision import PrecisionPolicy, WeightCasts, autocast_grouped_mm
from oarlock.parallel.rng import ModuleSeeds
from oarlock.parallel.sharding import Sharding
from oarlock.parallel.spec import ModelSpec, first_names, is_within, tensors_of
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.towers import Towers
from oarlock.parallel.usage_check import UsageCheck
from oarlock.parallel.weight_writes import WeightWrites
from oarlock.parallel.whole_weights import WholeWeights
from oarlock.parallel.wrapping import Forward, ModuleChanges, wrap_forward
from oarlock.shards import ModelState, Part, Region


class ParallelModel:
    """The result of `parallelize`. `module` is the user's own model, changed in place, with its plain names."""

    def __init__(
        self,
        module: nn.Module,
        spec: ModelSpec,
        mesh: Mesh,
        precision: PrecisionPolicy,
        *,
        holders: Mapping[str, Sequence[int]],
        shardings: Mapping[str, Sharding],
        pipeline: Pipeline | None,
        head: Head | None,
        tensor: TensorParallel | None,
        context: ContextParallel | None,
        fsdp: FSDP | None,
        compiler: Compiler | None,
        casts: WeightCasts | None,
        arrivals: Arrivals | None,
        expert_load: ExpertLoad,
        rng: ModuleSeeds,
        changes: ModuleChanges,
        hooks: Mapping[str, Tables],
        syncs_batch_norm: bool,
        towers: Sequence[torch.device],
        bucket_bytes: float,
    ) -> None:
        self.module, self.spec, self.mesh, self.precision = module, spec, mesh, precision
        self.pipeline, self.tensor, self.fsdp, self.compiler, self.rng = pipeline, tensor, fsdp, compiler, rng
        self.arrivals, self.head, self.context = arrivals, head, context
        self.expert_load = expert_load
        self.replicas = mesh.data.size
        """How many ranks run micro-batches side by side."""
        self.holders = holders
        """For each tensor's first name, the pipeline ranks that hold it."""
        self.shardings = shardings
        self.split = {name for name, each in shardings.items() if each.split_along}
        """The tensors of which `tp` or `ep` leave this rank a part."""
        self.syncs_batch_norm, self._changes, self._casts = syncs_batch_norm, changes, casts
        self._keys = [key for key in spec.shapes if key not in spec.aliases and self._holds(key)]
        self._owners = self._assign_replicated_tensors()
        parameters = {name: each for name, each in module.named_parameters() if self._holds(name)}
        self.trainable = {name: each for name, each in parameters.items() if each.requires_grad}
        self._frozen = {name: each for name, each in parameters.items() if not each.requires_grad}
        tied = {name: holders[name] for name in spec.trainable if len(holders[name]) > 1}
        self.grad_sync = GradSync(self.trainable, tied, shardings, mesh, tensor, fsdp, bucket_bytes)
        sharded = fsdp.parameters if fsdp else {}
        self.hooks = GradientHooks(self.trainable, hooks, {*sharded, *self.split})
        self.buffers = Buffers(module, set(self._keys), mesh.data, mesh.say_for_stage)
        self.towers = Towers(module, towers, set(self._keys), self.buffers) if towers else None
        self._writes = WeightWrites({name: each for name, each in parameters.items() if name not in sharded})
        self._written: set[str] = set()
        self._note_writes(
            name for name in _renormalised(module) if name in parameters and name not in sharded
        )
        self.whole_weights = (
            WholeWeights(module, tensor, fsdp, mesh.copies, self.grad_sync.note_use)
            if tensor or fsdp
            else None
        )
        experts = {name: each.region for name, each in shardings.items() if "ep" in each.split_along}
        self.expert_reads = ExpertReads(module, experts, fsdp, mesh.experts) if experts else None
        self.kernel_search = KernelSearch(module)
        self._usage_check = UsageCheck(module, tensor, fsdp) if tensor else None
        self._grouped_mm_rule = autocast_grouped_mm(mesh.world.device) if precision.half else None
        self.has_trained = self._has_evaluated = self.in_pass = self.is_plain = False
        self._is_checking = True
        if fsdp or compiler or precision.half or self.buffers.others:
            wrap_forward(module, self._for_direct_calls)
        changes.record()

    def _holds(self, name: str) -> bool:
        return self.mesh.place["pp"] in self.holders[name]

    def _note_writes(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._written]:
            if experts := [name for name in new if "ep" in self.shardings[name].split_along]:
                raise BadInput(
                    f"the forward pass changes {listing(experts)} in place, and under ep the ranks hold different "
                    "experts; make the change in a callback, or leave ep out"
                )
            self._written.update(new)
            for buffers in (self.buffers, *(self.towers.other_buffers if self.towers else ())):
                buffers.add_weights(new)

    @property
    def written_weights(self) -> set[str]:
        """The weights that this rank has seen a forward pass change in place."""
        return self._written | (self.whole_weights.writes.written if self.whole_weights else set())

    def _assign_replicated_tensors(self) -> dict[str, int]:
        """Choose which of a tensor's copies saves it, so that all write about as much."""
        tensors, owners = tensors_of(self.module), {}
        loads: dict[Group, list[int]] = {}
        for key in self._keys:
            if not (self.fsdp and key in self.fsdp.parameters):
                copies = self.shardings[key].copies
                load = loads.setdefault(copies, [0] * copies.size)
                owners[key] = owner = load.index(min(load))
                load[owner] += tensors[key].numel()
        return owners

    def has_first_copy(self, name: str) -> bool:
        """Return whether this rank speaks for a tensor's values among its copies along `tp` and `pp`."""
        place = self.mesh.place
        along_tensor = place["tp"] == 0 or "tp" in self.shardings[name].split_along
        return along_tensor and place["pp"] == self.holders[name][-1]

    def part(self, name: str, tensor: Tensor) -> Part:
        """Where this rank's values of a tensor lie in the unsharded one, and whether it owns them."""
        mesh, sharding, whole = self.mesh, self.shardings[name], Region.whole(self.spec.all_shapes[name])
        if self.is_plain:
            return Part(tensor, whole, mesh.world.rank == 0)
        region = sharding.region or whole
        if self.fsdp and name in self.fsdp.parameters:
            owned = self.has_first_copy(name) and mesh.replicas.rank == 0
            return Part(local(self.fsdp.parameters[name]), region.take(0, [self.fsdp.rows(name)]), owned)
        is_assigned = self._owners.get(name, 0) == sharding.copies.rank
        return Part(tensor, region, self.has_first_copy(name) and is_assigned)

    def state(self) -> ModelState:
        """This rank's parts of the state dict. They are the live tensors, so loading can write into them."""
        self.reshard()
        tensors = tensors_of(self.module)
        parts = {key: self.part(key, tensors[key]) for key in self._keys}
        return ModelState(self.spec.shapes, self.spec.aliases, parts, self._extra_state())

    def share_shapes(self) -> None:
        """Tell all ranks the new shapes of buffers that were resized, as an observer's are by the first batch."""
        tensors, shapes = dict(self.module.named_buffers()), self.spec.shapes
        mine = {
            key: tensors[key].shape
            for key in self._keys
            if key in tensors and tensors[key].shape != shapes[key]
        }
        for reshaped in self.mesh.world.everyone.all_gather_json(mine):
            self.spec.reshape(reshaped)

    def reshape_buffers(self, stored: Mapping[str, Sequence[int]], any_module: bool) -> None:
        """Before loading, give buffers their stored shapes: if they are empty, or their modules would do so."""
        for name, buffer in self.module.named_buffers():
            owner = self.module.get_submodule(name.rpartition(".")[0])
            if (
                name not in self.spec.shapes
                or tuple(stored.get(name, self.spec.shapes[name])) == self.spec.shapes[name]
            ):
                continue
            is_free = any_module or 0 in self.spec.shapes[name] or torch_private.loads_in_its_own_way(owner)
            if is_free and not isinstance(owner, torch_private.NormWithStatistics):
                self.spec.reshape({name: stored[name]})
                if self._holds(name):
                    buffer.data = buffer.new_zeros(tuple(stored[name]))

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        elsewhere = self.pipeline.modules_elsewhere if self.pipeline else ()
        return {
            key: self.module.get_submodule(key.rpartition(".")[0])
            for key in self.spec.extra_keys
            if not any(is_within(key, name) for name in elsewhere)
        }

    def _extra_state(self) -> dict[str, Any]:
        return {key: module.get_extra_state() for key, module in self._modules_with_extra_state().items()}

    def load_extra_state(self, extra: Mapping[str, Any]) -> None:
        for key, module in self._modules_with_extra_state().items():
            if key in extra:
                module.set_extra_state(extra[key])

    def reshard(self) -> None:
        """Wait for pending all-gathers and free gathered weights, so that `state` finds each rank's own part."""
        if self.arrivals:
            self.arrivals.wait_for_all()
        if self.fsdp:
            self.fsdp.release()

    def begin_step(self) -> None:
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise BadInput(
                f"{listing(thawed)} became trainable after the model was laid out, so no rank would share their "
                "gradients; leave them trainable in model() and freeze them afterwards, or start a new run"
            )
        self.hooks.find()
        self.grad_sync.begin_step()

    def remember_weights(self) -> None:
        """Record the weights' versions, so that later changes are attributed to the passes."""
        self._writes.remember()

    def finish_gradients(self) -> None:
        self.grad_sync.finish()
        if self.whole_weights and self.fsdp:
            self.whole_weights.check_writes()

    def end_step(self, updated: bool = False) -> None:
        """Forget what recomputation needed. The usage check ends with the first update."""
        self.rng.end_step()
        if self.tensor:
            self.tensor.end_step()
        if self.context:
            self.context.end_step()
        if self.compiler:
            self.compiler.end_step()
        if updated:
            self._usage_check, self._is_checking = None, False

    def is_first_pass(self) -> bool:
        """Whether the next micro-batch is the first of training or, without gradients, of evaluation."""
        return not (self.has_trained if torch.is_grad_enabled() else self._has_evaluated)

    def end_first_pass(self, training: bool) -> None:
        self.has_trained |= training
        self._has_evaluated |= not training
        if self.head:
            self.head.warn_if_unused()
        if training and self.compiler and not self.is_plain:
            self.compiler.enabled, self._usage_check, self._is_checking = None, None, False
        if self.compiler and any(
            each and each.was_needed for each in (self.whole_weights, self.expert_reads)
        ):
            self.compiler.switch_off("the task reads sharded weights outside their own modules")

    @contextmanager
    def _compiling(self, enabled: bool) -> Iterator[None]:
        assert self.compiler
        before, self.compiler.enabled = self.compiler.enabled, enabled
        try:
            yield
        finally:
            self.compiler.enabled = before

    def forward(self, function: Callable[..., Any], *args: Any, first: bool, direct: bool = False) -> Any:
        """Call `function(*args)`, which runs the model and perhaps the loss, with all that the layout needs.

        The `first` pass is eager, so that the checks see each operation. A `direct` one is the user's own call.
        """
        with ExitStack() as contexts:
            self.in_pass = True
            contexts.callback(setattr, self, "in_pass", False)
            # FSDP refills the same tensors, so autocast's cached copies of them would be stale.
            contexts.enter_context(self.precision.autocast(self.mesh.world.device, cache=not self.fsdp))
            if first and self.fsdp and self._casts:
                contexts.enter_context(self._casts.watching(self.fsdp.gathered_in_half))
            if self.compiler:
                # Sampling changes shapes and caches at every call, so it is never compiled.
                is_compiled = not first and (torch.is_grad_enabled() or not direct)
                contexts.enter_context(self._compiling(is_compiled))
                if first or is_compiled:
                    contexts.enter_context(
                        self.compiler.watching() if first else self.compiler.without_caches()
                    )
            if self.head and not direct:
                contexts.enter_context(self.head.on_demand(first))
            is_training = torch.is_grad_enabled() and not direct
            is_checked = is_training and self._is_checking and (first or not self.compiler)
            if check := self._usage_check if is_checked else None:
                contexts.enter_context(check.watching())
                function = partial(check.checked, function)
            if self.context and not direct:
                function = partial(self.context.run_pass, is_checked, function)
            if is_checked:
                contexts.enter_context(self._writes.watching())
            if self.whole_weights:
                contexts.enter_context(self.whole_weights.in_pass(first or is_checked))
            if self.expert_reads and first and is_training:
                contexts.enter_context(self.expert_reads.refusing())
            result = self.fsdp.run(function, *args) if self.fsdp else function(*args)
        if self.expert_reads:
            check_in_step("the end of the forward pass", self.mesh.experts)
        if is_training:
            self._writes.look()
            self._note_writes(self._writes.written)
        return result

    def watching_buffers(self, buffers: Buffers, samples: int) -> AbstractContextManager[None]:
        """Return a context for `forward` that traces buffer updates. Compiled code cannot be traced."""
        is_eager = not (self.compiler and self.has_trained)
        return buffers.watching(samples) if is_eager and torch.is_grad_enabled() else nullcontext()

    def _for_direct_calls(self, forward: Forward) -> Forward:
        """Make `model(x)` work in a callback, or in a loop of the user's own."""

        def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.in_pass or self.is_plain:
                return forward(module, *args, **kwargs)
            rows = (len(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.ndim)
            with (
                self.watching_buffers(self.buffers, next(rows, 1)) if module is self.module else nullcontext()
            ):
                output = self.forward(
                    partial(forward, module, *args, **kwargs), first=self.is_first_pass(), direct=True
                )
            if not torch.is_grad_enabled():
                self.end_first_pass(training=False)
            return output

        return run

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], first: bool) -> None:
        """Run backward. A recomputed block runs as it did forward: eagerly in the `first` pass, and else compiled."""
        with (
            self._compiling(not first) if self.compiler else nullcontext(),
            self.pipeline.in_backward() if self.pipeline else nullcontext(),
        ):
            GradSync.passes_running += 1
            try:
                torch.autograd.backward(list(outputs), list(gradients))
            finally:
                GradSync.passes_running -= 1

    @property
    def is_sharded(self) -> bool:
        return bool(self.fsdp or self.split or self.tensor or self.pipeline)

    def unshard(self) -> bool:
        """Give every rank the whole model, if all have room for it. All ranks call it together, before `close`."""
        everyone, device = self.mesh.world.everyone, self.mesh.world.device
        self.reshard()
        self.share_shapes()
        tensors, shapes = tensors_of(self.module), self.spec.all_shapes
        needed = sum(math.prod(shape) * tensors[name].element_size() for name, shape in shapes.items())
        if not unshard.all_have_room(2 * needed, self.mesh.world):
            return False
        extra = everyone.all_gather_bytes(serialization.encode(self._extra_state()))
        # A buffer that the state dict leaves out is a cache, which a rank that has it can keep.
        lacking = (name for name in shapes if len(self.holders[name]) < self.mesh.layout.pp)
        gathered = {
            name: self._gather(name, tensors[name])
            for name in dict.fromkeys([*(key for key in self.spec.shapes if key in shapes), *lacking])
        }
        with torch_private.recurrent_weights_replaced(self.module):
            self._changes.undo()
            unshard.assign(self.module, gathered, self.spec.first_name)
        self.pipeline = self.tensor = self.fsdp = self.head = self._usage_check = self.whole_weights = None
        self.split, self.context, self.expert_reads = set(), None, None
        self._keys, self.is_plain = [key for key in self.spec.shapes if key in shapes], True
        for message in extra:
            self.load_extra_state(serialization.decode(message, device))
        return True

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        world, shape = self.mesh.world, self.spec.all_shapes[name]
        part = self.part(name, tensor) if self._holds(name) else None
        owned = part if part and part.owned else None
        if name not in self.spec.shapes:
            # A cache may have grown.
            shapes = world.everyone.all_gather_json(list(tensor.shape) if owned else None)
            shape = next(each for each in shapes if each is not None)
            owned = owned and Part(tensor, Region.whole(shape), True)
        return unshard.gather(owned, shape, tensor.dtype, world)

    def close(self) -> None:
        """Make `module` the plain model again. One that is still sharded keeps what it needs to run."""
        self.grad_sync.remove()
        self.hooks.remove()
        self.rng.remove()
        self._grouped_mm_rule = None
        if self.compiler:
            self.compiler.enabled = False
            self.compiler = None
        if not (self.is_sharded or self.is_plain):
            with torch_private.recurrent_weights_replaced(self.module):
                self._changes.undo()
            self.is_plain = True

    def own_storage(self) -> None:
        """Move weights and gradients out of the buckets, all of which `pickle` would write with each of them."""
        self.reshard()
        for parameter in self.module.parameters():
            parameter.grad = None
            if self.grad_sync.has_buckets and parameter.untyped_storage().nbytes() > parameter.nbytes:
                parameter.data = parameter.data.clone()


def _renormalised(model: nn.Module) -> Iterator[str]:
    """Yield the weights of embeddings with `max_norm`, which rescale the rows that they look up in place."""
    first = first_names(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            yield first.get(f"{name}.weight".lstrip("."), "")
