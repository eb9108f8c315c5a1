"""`--layout auto`: the running ranks measure their hardware, and rank 0 asks the planner for a layout.

This is apart from `plan.py`, which imports `api.py`, because the entry points use it.
"""

import torch

from oarlock.checkpoint.folder import Checkpoint
from oarlock.comm import host
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.planner import dry_run, microbenchmarks, search
from oarlock.planner.hardware import Hardware
from oarlock.planner.search import LayoutPlan
from oarlock.task import Task
from oarlock.training import resolved_config


def planned_for(task: Task, explicit: Values, hardware: Hardware) -> LayoutPlan:
    """Estimate every layout of the task on this hardware."""
    settings = Settings(**resolve.layered(resolved_config.defaults_of(task), explicit))
    return search.plan(dry_run.workload_of(task, settings, hardware.devices), hardware, settings)


def chosen(task: Task, explicit: Values, world: World, resumed: Checkpoint | None) -> Values:
    """The settings of the planner's choice, on every rank.

    A resumed run keeps its batch sizes, which decide its result.
    """
    threads = torch.get_num_threads()
    host.share_cores(world.local_size, explicit.get("threads"), world.cores)
    hardware = microbenchmarks.measure(world)
    torch.set_num_threads(threads)
    if resumed:
        kept = resolve.only(resumed.training["resolved"], frozenset({"batch_size", "micro_batch_size"}))
        explicit = resolve.layered(resolved_config.saved_layers(resumed.training)[0], kept, explicit)

    def choose() -> Values:
        if (plan := planned_for(task, explicit, hardware)).chosen is None:
            raise BadInput(
                f"no layout is estimated to fit: the smallest needs {plan.estimates[0].memory.peak / 1e9:,.1f} GB "
                f"of each device's {hardware.memory / 1e9:,.1f}; add devices, or see oarlock plan and give --layout"
            )
        values = search.settings_of(plan.chosen)
        flags = " ".join(
            resolve.flag(name) + ("" if value is True else f" {value}") for name, value in values.items()
        )
        # Whoever asks for sequence parallelism has accepted its dropout masks, and vouched for the blocks.
        if (caveat := plan.caveat(plan.chosen)) and not explicit.get("sequence_parallel"):
            raise BadInput(
                f"only a layout that may change the result is estimated to fit, as {caveat}; add devices, or give "
                f"{flags} to take it all the same"
            )
        world.say(
            f"--layout auto takes {flags.removeprefix('--layout ')}, at an estimated {plan.chosen.seconds:.3g} s a step"
        )
        return values

    values: Values = world.on_first_rank(choose)
    return values
