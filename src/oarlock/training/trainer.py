"""A task, set up on this rank: its settings, its laid-out model, its data and its optimizer."""

import logging
import os
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from oarlock import seeds, torch_private
from oarlock.checkpoint import hugging_face
from oarlock.checkpoint.background import Background
from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm import host
from oarlock.comm import world as worlds
from oarlock.comm.api import scope
from oarlock.comm.group import Group
from oarlock.comm.init import InitConfig
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.layout import AUTO, Layout
from oarlock.config.training import Settings, Values
from oarlock.data.batch import to_device
from oarlock.data.order import Batching
from oarlock.errors import BadInput
from oarlock.parallel import precision as build
from oarlock.parallel import sync_batchnorm
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.model import LaidOut
from oarlock.parallel.parallelize import Example, Options, Placement
from oarlock.privacy_ledger import Mechanism
from oarlock.task import Mean, Splits, Task, near_misses
from oarlock.training import consistency, layout_options, resolved_config
from oarlock.training.forward import Passes, autocast_calls
from oarlock.training.loaders import Loaders
from oarlock.training.logging.profiler import Profiler
from oarlock.training.optim import factory
from oarlock.training.optim.group import Updater
from oarlock.training.privacy import account, gradients
from oarlock.training.privacy.gradients import PrivateGradients
from oarlock.training.reducer import ScalarReducer
from oarlock.training.state import TrainState

# Freed blocks that the allocator keeps make a step faster, and cost a few times the size of a sharding unit.
# From this many parameters on, that would undo what sharding is asked for.
LARGE_MODEL = 2**25
_OF_FP16 = {"loss_scale", "loss_scale_window", "loss_scale_hysteresis", "least_loss_scale"}


def join(explicit: Values, remark_on_device: bool = True) -> World:
    settings, running = Settings(**explicit), worlds.launched_size() or 1
    if running > 1 and Layout.parse(settings.layout).zero >= 2:
        host.ask_for_huge_pages()
    init_config = InitConfig(settings.arrival_timeout, settings.rdzv_endpoint, settings.interface)
    layout_options.check_towers(settings, running)
    world = worlds.join(settings.first_device, settings.shared_memory, settings.timeout, init_config)
    consistency.check_settings(world, explicit)
    if settings.nproc not in (None, running, world.local_size, int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
        raise BadInput(
            f"nproc is {settings.nproc}, but {running} running; leave it out under torchrun, and with Engine, "
            "which starts no processes"
        )
    if world.rank > 0:
        # A built-in task's warnings are the same on every rank.
        logging.getLogger("oarlock.tasks").setLevel(logging.ERROR)
    if world.device_remark and remark_on_device:
        world.say_once(world.device_remark)
    return world


def _unshare(model: nn.Module) -> None:
    """A model that the task made beforehand reaches spawned ranks in shared memory, where each would update it."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared():
            tensor.data = tensor.data.clone()


class Job:
    updater: Updater
    """Absent until `prepare_updates`."""

    def __init__(
        self,
        task: Task,
        explicit: Values,
        world: World,
        resumed: Checkpoint | None = None,
        resolved: resolved_config.Resolved | None = None,
        scores_only: bool = False,
        begun: dict[str, Any] | None = None,
        defaults: Values | None = None,
        weights_follow: bool = False,
    ) -> None:
        """`begun` is the recipe of an earlier attempt that ended before its first checkpoint. `defaults` stand in
        for the task's own."""
        self.task, self.world, self._scores_only = task, world, scores_only
        earlier = resumed.training if resumed else begun
        saved, given_before = resolved_config.saved_layers(earlier) if earlier else ({}, {})
        self.values = resolve.layered(
            resolved_config.defaults_of(task) if defaults is None else defaults, saved, explicit
        )
        self.explicit = frozenset(resolve.layered(given_before, explicit))
        """The settings that came from the user, not from the task."""
        self.settings = settings = Settings(**self.values)
        self.progress = TrainState(loss_scale=settings.loss_scale)
        self.draw_seed = settings.seed
        """Of the draws in training passes, such as dropout's."""
        self.loop_state: dict[str, Any] = {}
        self.saving = Background()
        self.private_gradients: PrivateGradients | None = None
        self.account: account.Account | None = None
        """Both are there under DP-SGD."""
        if settings.layout == AUTO:
            raise BadInput(
                "--layout auto is for oarlock train; here, give the layout that oarlock plan prints"
            )
        self.mesh = Mesh(world, Layout.parse(settings.layout))
        self.tally = ScalarReducer(world.everyone, world.device)
        weights_follow |= bool(resumed or scores_only or (settings.init_from and not settings.init_partial))
        options = layout_options.of(settings, self.explicit, self.mesh, weights_follow)
        if not scores_only:
            account.check_settings(settings, self.explicit, self.mesh.layout)
        if "bucket_mb" in self.explicit and self.mesh.layout.zero >= 2:
            world.say_once(
                "zero=2 and zero=3 reduce block by block; --bucket-mb applies only to what they replicate"
            )
        if self.mesh.layout.pp > 1 and type(task).forward is not Task.forward:
            raise BadInput("a pipeline cannot run the task's own forward(); use inputs(), or --layout zero=3")
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(worlds.in_use())
            self._tune_process()
            self.timing = Profiler(self.mesh)
            self._cleanup.callback(self.timing.close)
            self.scope = self._cleanup.enter_context(scope.entered(scope.Scope(self.mesh.data)))
            self._lay_out(self._build(resumed, resolved, begun), options)
            self._cleanup = self._cleanup.pop_all()

    def _tune_process(self) -> None:
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        host.share_cores(self.world.local_size, self.settings.threads)
        if self.world.device.type == "cuda":
            # The current device is each thread's own, and the world may be from an earlier job.
            torch.cuda.set_device(self.world.device)
        else:
            host.return_freed_memory(smallest=1 << 20)
            self._cleanup.callback(host.return_freed_memory)
            if self.settings.offload:
                self.world.say_once("--offload saves nothing on a CPU, whose memory is the host's")

    def _build(
        self,
        resumed: Checkpoint | None,
        resolved: resolved_config.Resolved | None,
        begun: dict[str, Any] | None,
    ) -> nn.Module:
        """The plain model, and all that depends on it."""
        settings, device = self.settings, self.world.device
        model = build.build_model(self.task, settings.seed, device)
        if self.world.size > 1:
            _unshare(model)
        if any(
            kind.__module__.startswith("keras.") for each in model.modules() for kind in type(each).__mro__
        ):
            self.world.say_once(
                "warning: Keras layers ignore train(), and ranks do not share their statistics; "
                "wrap them in oarlock.compat.keras.KerasModule"
            )
        batch_norm = any(isinstance(module, torch_private.BatchNorm) for module in model.modules())
        self.synchronised = sync_batchnorm.synchronise(model, all_layers=settings.sync_batch_norm)
        if settings.sync_batch_norm and not batch_norm:
            self.world.say_once("the model has no BatchNorm for --sync-batch-norm to act on")
        own = resolved or resolved_config.resolve(
            settings, self.mesh.layout, device, build.own_precision(model), 1 + batch_norm
        )
        # With no work to lose, settings that contradict the earlier attempt simply replace it.
        with suppress(BadInput):
            own = resolved_config.continued(own, settings, begun) if begun else own
        self.resolved = own = resolved_config.continued(own, settings, resumed.training) if resumed else own
        for name in sorted(self.explicit & _OF_FP16) if own.precision != "fp16" and not settings.amp else ():
            self.world.say_once(f"{resolve.flag(name)} applies to fp16, and this run is in {own.precision}")
        batching = Batching(own.batch_size, own.micro_batch_size, settings.drop_last, batch_norm)
        self.loaders = Loaders(self.task, settings, self.mesh, batching)
        self._cleanup.callback(self.loaders.close)
        self.half_tensors = {} if settings.precision in ("fp32", "fp64") else build.half_tensors(model)
        build.set_precision(model, own.precision)
        build.switch_off_nested_tensors(model)
        self.assets = hugging_face.assets_of(
            model, self.task.save_assets if self.world.rank == 0 else lambda _: None
        )
        # Pretrained models arrive in evaluation mode. A part that the task froze by itself stays frozen.
        model = model if model.training else model.train()
        if settings.sample_noise and not self._scores_only:
            gradients.check_model(model)
            if own.precision == "fp16":
                raise BadInput("--amp is fp16 on this GPU, which DP-SGD cannot go with; leave it out")
        return model

    def _lay_out(self, model: nn.Module, options: Options) -> None:
        precision, everyone, collectives = self.resolved.precision, self.world.everyone, []

        def example() -> Example | None:
            split = "val" if self._scores_only and self.loaders.of("val") else "train"
            if (data := self.loaders.example(split)) is None:
                return None
            data = to_device(data, torch.device("cpu"), build.master_dtype(precision))

            # A pipeline's trial run is this rank's alone, and shows whether the task has collectives.
            alone = scope.Scope(Group(), before_collective=lambda: collectives.append(True))

            def forward() -> Any:
                with scope.entered(alone):
                    return self.task.forward(model, data)

            def score(output: Any) -> Any:
                with scope.entered(alone):
                    loss = self.task.loss(output, data)
                return loss.total if isinstance(loss, Mean) else loss

            return Example(forward, score)

        splits = self.task.splits(model) or Splits()
        if not isinstance(splits, Splits):
            raise BadInput(f"splits() should return oarlock.Splits, not {type(splits).__name__}")
        placement = Placement(model, splits, self.mesh, options, example)
        self.laid_out = LaidOut(model, placement, self.mesh, options)
        self._cleanup.callback(self.laid_out.close)
        keeps_step = any(everyone.announce(bool(collectives))()) or self.synchronised
        self.passes = Passes(self.task, self.laid_out, self.scope, self.world.device, precision, keeps_step)
        for handle in autocast_calls(model, self.passes.autocast) if precision in build.HALF else ():
            self._cleanup.callback(handle.remove)

    def prepare_updates(self) -> None:
        if not self.laid_out.plain.trainable:
            raise BadInput("the model has no trainable parameters; set requires_grad on some in model()")
        for near, meant in near_misses(type(self.task)).items():
            self.world.say_once(f"Oarlock does not call the task's {near}(); did you mean {meant}()?")
        with seeds.seeded(self.settings.seed, self.world.device):
            optimizer = factory.make_optimizer(self.task, self.laid_out.model, self.settings, self.explicit)
        self.laid_out.adopt(optimizer, built_in=type(self.task).optimizer is Task.optimizer)
        self.updater = Updater(optimizer, self.laid_out.optimized)
        self.start_schedule()
        if noise := self.settings.sample_noise:
            self.private_gradients = PrivateGradients(self.laid_out.model, self.settings.sample_clip, noise)
            self._cleanup.callback(self.private_gradients.remove)
            self.account = account.Account(self.settings, Mechanism(noise, self.loaders.sampling_rate))
        lean = self.laid_out.sharding and self.laid_out.plain.parameter_count >= LARGE_MODEL
        if self.world.device.type == "cpu" and not lean:
            host.keep_freed_memory()
        sharding, count = self.laid_out.sharding, self.laid_out.plain.parameter_count
        if lean and sharding and self.mesh.layout.zero == 3 and sharding.root_size > count / 2:
            self.world.say_once(
                f"{sharding.root_size / count:.0%} of the parameters are in no block, so zero=3 gathers them "
                "all at once; name the model's blocks in splits()"
            )

    def start_schedule(self) -> None:
        lengths = (self.total_steps, self.loaders.steps_per_epoch)
        self.updater.start_schedule(
            self.task, self.settings, self.explicit, self.resolved.lr_factor, lengths, self.progress.updates
        )
        for name in self.updater.overridden(self.settings, self.explicit):
            self.world.say_once(
                f"the task's schedule() sets its own {name}, so --{name} counts only if schedule() reads it from "
                "the optimizer's groups"
            )

    @property
    def total_steps(self) -> int | None:
        per_epoch = self.loaders.steps_per_epoch
        return self.settings.steps or (
            per_epoch and per_epoch * (self.settings.epochs or 1) + self.progress.steps_over
        )

    def finished(self, epochs_by_default: int = 1) -> bool:
        if self.account and not self.account.affords():
            return True
        if self.settings.steps:
            return self.progress.steps >= self.settings.steps
        return self.progress.epochs_done >= (self.settings.epochs or epochs_by_default)

    def close(self) -> None:
        with self._cleanup:
            self.saving.wait()
