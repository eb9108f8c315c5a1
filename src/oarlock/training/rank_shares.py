"""Check `--rank-shares` against the run's other settings, and say what it does to a batch."""

import math
from collections.abc import Callable
from dataclasses import replace

from oarlock.config.layout import AUTO, Layout
from oarlock.config.training import Settings
from oarlock.data.auto_shares import AutoDealer
from oarlock.data.order import Batching
from oarlock.data.shares import Dealer, Shares
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh

MICRO_BATCHES_A_RANK = 4
"""On average, by default. It is the same for any shares, since the result may depend on the micro-batch size."""
_EFFICIENT = 0.85


def check(settings: Settings, ranks: int) -> None:
    if not (shares := settings.rank_shares):
        return
    if settings.towers:
        raise BadInput("--rank-shares cannot go with --towers; use --nproc in its place, or leave it out")
    if settings.layout == AUTO:
        raise BadInput(
            "--layout auto plans for equal devices, so it cannot go with --rank-shares; leave it out, or give "
            "--layout zero=1"
        )
    if not (layout := Layout.parse(settings.layout)).keeps_whole_model:
        raise BadInput(
            f"--rank-shares cannot go with {layout}, which keeps the ranks in step in every micro-batch; "
            "use dp or zero=1 alone in --layout, or give --rank-shares none"
        )
    fewest, _, most = (settings.nnodes or "").partition(":")
    is_elastic = most not in ("", fewest)
    if shares == AUTO:
        _check_auto(settings)
    elif is_elastic:
        raise BadInput(
            f"--rank-shares {shares} is for one number of ranks, and --nnodes {settings.nnodes} lets that change; "
            "give --rank-shares auto"
        )
    elif (count := len(_fixed(shares).weights)) != ranks:
        raise BadInput(
            f"--rank-shares {shares} is for {count} rank{'s' * (count > 1)}, and there "
            f"{'is' if ranks == 1 else 'are'} {ranks}; give a share for each rank of the job, or auto"
            + f", or --nproc {count}"
            * (ranks == 1)
        )
    if ranks == 1 and not is_elastic:
        raise BadInput(
            "--rank-shares acts between data-parallel ranks, and there is one; add ranks, or leave it out"
        )


def _check_auto(settings: Settings) -> None:
    if settings.compress:
        raise BadInput(
            f"--compress {settings.compress} rounds each rank's sum, so under --rank-shares auto the model would "
            "depend on timing; give fixed shares, such as 3,1, or --compress none"
        )
    if settings.deterministic:
        raise BadInput(
            "--rank-shares auto changes the order of sums with timing, so it cannot be --deterministic; "
            "give fixed shares, such as 3,1, or --no-deterministic"
        )


def _fixed(shares: str) -> Shares:
    return Shares(tuple(map(float, shares.split(","))))


def dealer_for(settings: Settings, mesh: Mesh) -> Dealer | None:
    """None if the ranks take equal turns. The settings have passed `check`."""
    shares, world = settings.rank_shares, mesh.world
    if not shares:
        return None
    if mesh.data.size == 1:
        world.say_once("--rank-shares has no effect while the job is down to one rank")
        return None
    if shares == AUTO:
        gathers_late = mesh.layout.zero == 1 and mesh.policy.overlap_gather
        return AutoDealer(mesh.data, world.device, gathers_late, world.say)
    if settings.compress:
        world.say_once(
            f"--compress {settings.compress} rounds each rank's sum, so the result depends on --rank-shares"
        )
    is_by_arrival = settings.node_rank is None and not (settings.hosts or settings.hostfile)
    if settings.nnodes and is_by_arrival and len(set(world.hosts)) > 1:
        world.say_once(
            f"--rank-shares {shares} goes by rank, and nodes may get theirs in the order of arrival; "
            "give each its --node-rank"
        )
    return Dealer(_fixed(shares))


def warn_if_coarse(
    dealer: Dealer, spelled: str, batching: Batching, samples: int | None, say: Callable[[str], None]
) -> None:
    """Warn if a batch has too few micro-batches to follow the shares. `samples` is the dataset's length, if known."""
    shares, batch_size = dealer.shares, min(batching.batch_size, samples or math.inf)

    def count(size: int) -> int:
        return len(replace(batching, micro_batch_size=size).cut(int(batch_size)))

    def is_enough(size: int) -> bool:
        if spelled == AUTO:
            return count(size) >= 2 * len(shares.weights)
        return shares.efficiency(count(size)) >= _EFFICIENT

    if is_enough(size := batching.micro_batch_size):
        return
    dealt = f"; they go {','.join(map(str, shares.counts(count(size))))}" * (spelled != AUTO)
    total, least = count(size), 1 + batching.join_lone_sample
    while size > least and not is_enough(size):
        size = max(least, size // 2)
    advice = (
        f"give --micro-batch-size {size}" if is_enough(size) else "raise --batch-size over --micro-batch-size"
    )
    say(
        f"a batch has {total} micro-batch{'es' * (total > 1)}, too few to divide by --rank-shares {spelled}{dealt}; "
        f"{advice}"
    )
