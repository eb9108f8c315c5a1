"""The lines that rank 0 prints before the first step."""

import math

from oarlock.checkpoint.folder import Checkpoint
from oarlock.config.layout import AUTO
from oarlock.training.trainer import Trainer


def banner(trainer: Trainer, name: str, resumed: Checkpoint | None) -> str:
    world, resolved = trainer.world, trainer.config.resolved
    where = (
        f"{world.size} {world.device.type} ranks ({world.transport})" if world.size > 1 else str(world.device)
    )
    if trainer.settings.towers:
        where = f"the towers {trainer.settings.towers}"
    steps = f"{trainer.total_steps:,} steps" if trainer.total_steps else "steps"
    lines = [
        f"Training {name} on {where} in {resolved.precision}, into {trainer.settings.output_dir}",
        f"{trainer.model.spec.parameter_count + trainer.frozen.quantized_count:,} parameters{_trainable(trainer)}; "
        f"{steps} at batch size {resolved.batch_size}, "
        f"micro-batch size {resolved.micro_batch_size}",
        _recipe(trainer),
        *trainer.optimizers.describe(),
    ]
    if trainer.settings.layout:
        lines.append(f"Layout {trainer.mesh.layout}{_stages(trainer)}")
    if trainer.mesh.layout.zero and trainer.mesh.gradients.size == 1:
        lines.append("ZeRO shards nothing on one data-parallel rank; start more with --nproc")
    if assigner := trainer.loaders.assigner:
        counts = assigner.shares.counts(trainer.loaders.micro_batches_a_step)
        at_first = " at first" * (trainer.settings.rank_shares == AUTO)
        lines.append(
            f"Rank shares {trainer.settings.rank_shares}; micro-batches a step{at_first}: {','.join(map(str, counts))}"
        )
    elif (
        (busy := math.ceil(resolved.batch_size / resolved.micro_batch_size))
        < (ranks := trainer.mesh.data.size)
        <= resolved.batch_size
    ):
        lines.append(
            f"Only {busy} of {ranks} data-parallel ranks can get a micro-batch; "
            f"to use all, give --micro-batch-size {resolved.batch_size // ranks}"
        )
    if trainer.account and trainer.total_steps:
        lines.append(trainer.account.forecast(max(0, trainer.total_steps - trainer.state.steps)))
    if resumed:
        lines.append(f"Resuming from {resumed.path}")
    return "\n".join(lines)


def _recipe(trainer: Trainer) -> str:
    optimizers, settings = trainer.optimizers, trainer.settings
    rates = optimizers.peak_rates(trainer.config.resolved.lr_factor)
    low, high = f"{min(rates):.3g}", f"{max(rates):.3g}"
    parts = [f"{optimizers.kind} at learning rate {high if low == high else f'{low} to {high}'}"]
    if own := optimizers.own_schedulers:
        parts.append(f"the task's {' and '.join(own)}")
    elif settings.schedule != "constant":
        parts.append(f"{settings.schedule} schedule")
    if settings.ema:
        parts.append(f"scoring a moving average of decay {settings.ema:g}")
    return ", ".join(parts)


def _trainable(trainer: Trainer) -> str:
    spec = trainer.model.spec
    count = sum(math.prod(spec.shapes[name]) for name in spec.trainable)
    return f", {count:,} of them trainable" if spec.frozen else ""


def _stages(trainer: Trainer) -> str:
    if (pipeline := trainer.model.pipeline) is None:
        return ""
    resolved = trainer.config.resolved
    micro_batches = math.ceil(resolved.batch_size / resolved.micro_batch_size / trainer.mesh.data.size)
    schedule = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "interleaved 1F1B"}[
        trainer.settings.pipeline_schedule
    ]
    if micro_batches < pipeline.ranks:
        schedule = "GPipe, as there are too few for 1F1B" if micro_batches > 1 else "one stage after another"
    starts = ", ".join(stage.first for stage in pipeline.stages)
    return f"; stages begin at {starts}; micro-batches a step: {micro_batches} ({schedule})"
