"""`oarlock plan`: measure or look up the hardware, run the planner, and write the `oarlock train` command it chose."""

import contextlib
import dataclasses
import json
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from oarlock.comm import host
from oarlock.config import files, resolve
from oarlock.config.gpus import WITHOUT_BF16
from oarlock.config.layout import Layout
from oarlock.config.planner import QuestionSettings
from oarlock.config.resolve import flag
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.launch import api, launcher, ssh
from oarlock.launch.auto_layout import planned_for
from oarlock.planner import hardware, microbenchmarks, optimizers, search, workload
from oarlock.planner.costs import Estimate
from oarlock.planner.hardware import Hardware
from oarlock.planner.search import LayoutPlan
from oarlock.training.trainer import join

_OF_TRAINING = resolve.names(Settings)
_MOST_CPU_RANKS = 16


def plan(task: str | None, flags: Values) -> tuple[LayoutPlan, str | None]:
    """Plan for a task or for `--params`.

    Returns the plan, and the command that trains in its chosen layout if any fits.
    """
    asked = QuestionSettings(**resolve.only(flags, resolve.names(QuestionSettings)))
    own = resolve.only(flags, _OF_TRAINING)
    if (task is None) == (asked.params is None):
        raise BadInput("name a task, or give a bare size such as --params 7e9; one of the two")
    for name in ("context", "tokens") if task else ("set", "data_dir", "deepspeed", "epochs"):
        if name in flags:
            raise BadInput(f"{flag(name)} applies to {'--params' if task else 'a task'}; leave it out")
    lacks_bf16 = (asked.gpu or "").lower() in WITHOUT_BF16
    if task is None:
        own = resolve.layered({"precision": "fp16"} if lacks_bf16 else {}, own)
        machines = _hardware(asked, own, may_measure=False)
        found = _of_size(asked, own, machines)
    else:
        source, from_file = api.resolve(task)
        source.arguments(explicit := resolve.layered(from_file, own))
        machines = _hardware(asked, explicit | {"layout": own.get("layout", "")}, may_measure=True)
        explicit = api.with_files(explicit, source, machines.devices)
        if "layout" not in own:
            explicit.pop("layout", None)
        if "deepspeed" in own:
            # Spelled out, since the file's batch and stage would follow the ranks of another layout.
            own = {name: value for name, value in explicit.items() if name in own or name not in from_file}
        found = planned_for(source.make(explicit), explicit, machines)
    if own.get("recompute") == "selective":
        print(
            "oarlock: --recompute selective is estimated as none, so it will need less memory",
            file=sys.stderr,
        )
    if lacks_bf16 and found.workload.precision == "bf16" and not own.get("amp"):
        raise BadInput(f"--gpu {asked.gpu} has no bf16; give --precision fp16")
    return found, _command(task, own, found.hardware, found.chosen) if found.chosen else None


def _of_size(asked: QuestionSettings, own: Values, machines: Hardware) -> LayoutPlan:
    """Plan for a generic transformer of `--params` parameters."""
    assert asked.params
    settings = Settings(**resolve.layered({"optimizer": "adamw", "batch_size": machines.devices}, own))
    batch_size = (
        settings.batch_size_per_rank * machines.devices
        if settings.batch_size_per_rank
        else settings.batch_size
    )
    made = workload.transformer(
        asked.params,
        asked.context,
        settings.precision or "bf16",
        optimizers.states_of(settings),
        batch_size,
        settings.optimizer == "muon",
    )
    steps = settings.steps or (asked.tokens and max(1, round(asked.tokens / batch_size / asked.context)))
    return search.plan(
        dataclasses.replace(made, total_steps=int(steps) if steps else None), machines, settings
    )


def _hardware(asked: QuestionSettings, explicit: Values, may_measure: bool) -> Hardware:
    """The hardware to plan for: from `--speeds`, measured on this machine, or from the table of GPUs."""
    gpus = 0 if explicit.get("device") == "cpu" else torch.cuda.device_count()
    devices, per_host = asked.devices or explicit.get("nproc"), asked.devices_per_host
    if (hosts := int(explicit.get("nnodes", "1").rpartition(":")[2])) > 1:
        devices = asked.devices or hosts * (explicit.get("nproc") or per_host or 8)
        per_host = per_host or max(1, devices // hosts)
    if not devices and (layout := Layout.parse(explicit.get("layout", ""))).least_ranks > 1:
        usual = (gpus or 1) if may_measure and not (asked.gpu or per_host) else 8
        devices = (
            layout.least_ranks if layout.dp or (usual % layout.least_ranks and not asked.speeds) else None
        )
    if asked.gpu and asked.speeds:
        raise BadInput("--gpu and --speeds exclude each other; give one of them")
    is_here = (devices or 1) <= (gpus or _MOST_CPU_RANKS) and not per_host
    if asked.speeds:
        found = _read_speeds(asked.speeds)
        found = dataclasses.replace(found, devices=devices or found.devices)
        if (
            found.devices > found.per_host
            and not asked.network
            and found.speeds.between_hosts == found.speeds.within_host
        ):
            raise BadInput(
                f"{asked.speeds} was measured on one host; for {found.devices} devices, add --network"
            )
    elif may_measure and is_here and not asked.gpu:
        ranks = {"nproc": devices or gpus or 1} | resolve.only(explicit, frozenset({"device", "threads"}))
        found = _HARDWARE.validate_python(launcher.start(partial(_measure, ranks), ranks, None))
    else:
        per_host = per_host or max(size for size in range(1, 9) if (devices or 8) % size == 0)
        found = hardware.from_table(asked.gpu or "h100", devices or 8, per_host)
    found = dataclasses.replace(
        found,
        memory=float(asked.device_memory or found.memory),
        per_host=per_host or found.per_host,
    )
    if found.devices > found.per_host and found.devices % found.per_host:
        raise BadInput(
            f"{found.devices} devices do not fill hosts of {found.per_host}; change --devices or --devices-per-host"
        )
    return hardware.on_network(found, asked.network) if asked.network else found


_HARDWARE = TypeAdapter(Hardware)


def _measure(explicit: Values) -> dict[str, Any]:
    world = join(explicit, remark_on_device=False)
    host.share_cores(world.local_size, explicit.get("threads"), world.cores)
    return dataclasses.asdict(microbenchmarks.measure(world))


def _read_speeds(path: Path) -> Hardware:
    with contextlib.suppress(ValidationError, json.JSONDecodeError, KeyError, TypeError):
        found = _HARDWARE.validate_python(json.loads(files.text_of(path, "file of speeds"))["hardware"])
        speeds = found.speeds
        rates = (speeds.flops, speeds.half_flops, speeds.bandwidth, speeds.within_host, speeds.between_hosts)
        if all(each > 0 for each in (found.devices, found.per_host, found.memory, *rates)):
            return found
    raise BadInput(f"{path} should hold what oarlock doctor --json printed")


def _command(task: str | None, own: Values, machines: Hardware, chosen: Estimate) -> str:
    hosts = -(-machines.devices // machines.per_host)
    where: Values = {"nproc": min(machines.devices, machines.per_host)}
    where |= (
        {"nnodes": str(hosts), "rdzv_endpoint": own.get("rdzv_endpoint", "FIRST_HOST")} if hosts > 1 else {}
    )
    recipe = {} if task else {"batch_size": chosen.batch_size, "optimizer": "adamw", "precision": "bf16"}
    values = resolve.layered(recipe, own, where, search.settings_of(chosen))
    return shlex.join(["oarlock", "train", task or "TASK", *ssh.flags_for(values)])
