"""Turn settings into the `Options` of `parallelize()`, refusing those that the layout cannot honour."""

from collections.abc import Set

from oarlock.comm.compression.compressor import Method
from oarlock.config.layout import Layout
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.parallel import towers
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.parallelize import Options
from oarlock.task import Task


def of(settings: Settings, explicit: Set[str], mesh: Mesh, weights_follow: bool, task: Task) -> Options:
    """Build the options. `weights_follow` says that the initial weights will be replaced by loaded ones."""
    layout, interleaved = mesh.layout, settings.pipeline_schedule == "interleaved"
    for wanted, name, met, need in [
        (settings.sequence_parallel, "--sequence-parallel", layout.tp > 1, "tp=2 or more in --layout"),
        ("pipeline_schedule" in explicit, "--pipeline-schedule", layout.pp > 1, "pp=2 or more in --layout"),
        (settings.stages_per_rank, "--stages-per-rank", interleaved, "--pipeline-schedule interleaved"),
        (
            settings.offload == "parameters",
            "--offload parameters",
            layout.zero >= 2 and mesh.gradients.size > 1,
            "zero=2 or zero=3 over several ranks in --layout",
        ),
        (
            "powersgd_rank" in explicit,
            "--powersgd-rank",
            settings.compress == "powersgd",
            "--compress powersgd",
        ),
        (
            "powersgd_start" in explicit,
            "--powersgd-start",
            settings.compress == "powersgd",
            "--compress powersgd",
        ),
    ]:
        if wanted and not met:
            raise BadInput(f"{name} needs {need}; add that, or leave it out")
    if settings.cuda_graphs:
        _check_cuda_graphs(settings, explicit, layout)
    if task.logits_on_demand and settings.sample_noise:
        mesh.world.say_once(
            "logits on demand are off: DP-SGD needs each sample's gradient of the whole logits"
        )
    return Options(
        settings.seed,
        weights_follow,
        settings.bucket_mb,
        settings.compile or settings.cuda_graphs,
        settings.cuda_graphs,
        settings.recomputation,
        False if settings.sample_noise else task.logits_on_demand,
        type(task).forward is not Task.forward,
        settings.sync_batch_norm,
        settings.sequence_parallel,
        gpipe=settings.pipeline_schedule == "gpipe",
        stages_per_rank=settings.stages_per_rank or (2 if interleaved else 1),
        offload=settings.offload,
        compression=_compression(settings, explicit, mesh),
        towers=towers.devices_of(settings.towers) if settings.towers else (),
    )


def _check_cuda_graphs(settings: Settings, explicit: Set[str], layout: Layout) -> None:
    """A graph replays kernels on fixed addresses, in one forward and then one backward pass."""
    for used, what in [
        (not layout.keeps_whole_model, f"the layout {layout}, only with dp and zero=1"),
        (settings.towers, "--towers"),
        (settings.recomputation != "none", "recomputation"),
        ("compile" in explicit and not settings.compile, "--no-compile"),
    ]:
        if used:
            raise BadInput(
                f"--cuda-graphs cannot go with {what}; leave it out, or use --compile in its place"
            )


def _compression(settings: Settings, explicit: Set[str], mesh: Mesh) -> Method | None:
    layout, on_ring = mesh.layout, settings.all_reduce == "ring"
    if not (settings.compress or on_ring):
        return None
    name = f"--compress {settings.compress}" if settings.compress else "--all-reduce ring"
    is_from_checkpoint = not on_ring and "compress" not in explicit
    if layout.copies == 1 and (is_from_checkpoint or ":" in (settings.nnodes or "")):
        mesh.world.say_once(f"{name} has no effect while the job is down to one copy of the model")
        return None
    if layout.ep > 1 and not layout.zero:
        raise BadInput(
            f"{name} acts between copies of the model, and under ep={layout.ep} the ranks hold different experts; "
            f"add zero=1,shard={layout.ep} to --layout, with more data-parallel ranks than that, or leave it out"
        )
    if layout.copies == 1 and layout.zero and mesh.gradients.size > 1:
        raise BadInput(
            f"{name} acts between copies of the model, and zero={layout.zero} shards a single one over all ranks; "
            "add shard=N to --layout, with the ranks of one host as N, or leave out zero"
        )
    if layout.copies == 1:
        raise BadInput(
            f"{name} acts between data-parallel ranks, and there is one; add ranks, or leave it out"
        )
    if len(set(mesh.world.hosts)) == 1:
        mesh.world.say_once(f"{name} is for slow links; all these ranks share a host, where it saves no time")
    return Method(settings.compress, on_ring, settings.powersgd_rank, settings.powersgd_start, settings.seed)


def check_towers(settings: Settings, ranks: int) -> None:
    """Refuse --towers together with several ranks, a layout, or a conflicting --device."""
    if not settings.towers:
        return
    if ranks > 1 or Layout.parse(settings.layout).least_ranks > 1 or Layout.parse(settings.layout).zero:
        raise BadInput(
            "--towers is data parallelism inside one process; leave out --nproc and --layout, or --towers"
        )
    if settings.device not in ("auto", settings.first_device, settings.first_device.partition(":")[0]):
        raise BadInput(f"--towers {settings.towers} names the devices; leave out --device {settings.device}")
    towers.devices_of(settings.towers)
