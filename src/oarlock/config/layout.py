"""`Layout`: the size of each axis of parallelism, as in `dp=2,tp=2,pp=2,zero=3`, and each rank's coordinates."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from oarlock.errors import BadInput, suggest

RankGroups = list[list[int]]
MOST_RANKS = 2**20
DATA_AXES = ("dp_replicate", "dp_shard", "ep")
"""Ranks that differ along these load other samples. Together they are `dp`."""
AUTO = "auto"
"""Asks the planner for a layout. Until it has chosen, this parses as plain data parallelism."""


@dataclass(frozen=True)
class Layout:
    """The sizes of data, tensor, pipeline, context and expert parallelism, and the ZeRO stage."""

    dp: int | None = None
    """Data-parallel ranks. None takes all that the other axes leave."""
    tp: int = 1
    pp: int = 1
    zero: int = 0
    shard: int | None = None
    """ZeRO shards within groups of this many data-parallel ranks, and replicates across them. None is dp."""
    cp: int = 1
    ep: int = 1
    """The experts are divided among this many of the data-parallel ranks."""

    @classmethod
    def parse(cls, spec: str | Mapping[str, object]) -> "Layout":
        """Read the flag's text, or a settings file's mapping."""
        if spec == AUTO:
            return cls()
        if isinstance(spec, str):
            words = re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", spec))
            pairs: list[tuple[str, object]] = [(word.partition("=")[::2]) for word in words if word]
        else:
            pairs = list(spec.items())
        axes, known = {}, [field.name for field in fields(cls)]
        for name, value in pairs:
            if joined := re.fullmatch(rf"({'|'.join(known)}):?(\d+)", str(name)):
                raise BadInput(f"write the layout's {name} as {joined[1]}={joined[2]}")
            if name not in known:
                raise BadInput(f"the layout has no axis {name}{suggest(str(name), known)}")
            if name in axes:
                raise BadInput(f"the layout gives {name} twice")
            if not re.fullmatch(r"[0-3]" if name == "zero" else r"[1-9][0-9]{0,6}", str(value)):
                expected = "0, 1, 2 or 3" if name == "zero" else f"a whole number from 1 to {MOST_RANKS:,}"
                raise BadInput(
                    f"the layout's {name} should be {expected}, not {str(value)!r}; write it as {name}=2"
                )
            axes[name] = int(str(value))
        if "shard" in axes and not axes.get("zero"):
            raise BadInput("the layout's shard is the size of a ZeRO group; add zero=1, 2 or 3")
        if (layout := cls(**axes)).least_ranks > MOST_RANKS:
            raise BadInput(
                f"the layout {layout} needs {layout.least_ranks:,} ranks, and a job may have at most {MOST_RANKS:,}"
            )
        return layout

    def __str__(self) -> str:
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed)

    @property
    def least_ranks(self) -> int:
        return (self.dp or self.shard or self.ep) * self.ranks_per_sample

    @property
    def ranks_per_sample(self) -> int:
        """How many ranks work on the same samples."""
        return self.tp * self.pp * self.cp

    @property
    def keeps_whole_model(self) -> bool:
        """Whether each rank runs the whole model on its samples by itself, as under dp and zero=1."""
        return self.ranks_per_sample == self.ep == 1 and self.zero < 2

    @property
    def own_dropout(self) -> str | None:
        """The kind of parallelism whose ranks draw other dropout masks than one process would, if it has any."""
        return "tensor parallelism" if self.tp > 1 else "context parallelism" if self.cp > 1 else None

    def over(self, ranks: int) -> "Layout":
        """This layout with `dp` filled in for so many ranks. Raises if it does not fit them."""
        dp = self.dp or max(self.ep, ranks // self.ranks_per_sample)
        if dp * self.ranks_per_sample != ranks:
            needed = f"{self.least_ranks}" if self.dp else f"a multiple of {self.ranks_per_sample * self.ep}"
            raise BadInput(
                f"the layout {self} needs {needed} ranks, and there {'is' if ranks == 1 else 'are'} {ranks}; "
                f"use --nproc {self.least_ranks}, or --layout dp={ranks}"
            )
        if self.shard and dp % self.shard:
            raise BadInput(f"shard={self.shard} does not divide dp={dp}; use shard={choices(divisors(dp))}")
        if (among := self.shard or dp) % self.ep:
            raise BadInput(
                f"ep={self.ep} does not divide {'shard' if self.shard else 'dp'}={among}, the ranks that share the "
                f"experts; use ep={choices(divisors(among))}"
            )
        return replace(self, dp=dp)

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh's axes from outermost to innermost, so that the busiest ones join neighbouring ranks."""
        dp = self.dp or self.ep
        shard = (self.shard or dp) if self.zero else self.ep
        return {
            "pp": self.pp,
            "dp_replicate": dp // shard,
            "dp_shard": shard // self.ep,
            "ep": self.ep,
            "cp": self.cp,
            "tp": self.tp,
        }

    def size(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def gradient_axes(self, of_experts: bool = False) -> tuple[str, ...]:
        """Those along which a gradient is summed during backward. ZeRO shards along the same."""
        return ("dp_shard" if self.zero else "dp_replicate", *(() if of_experts else ("ep",)), "cp")

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """Those along which hybrid sharding keeps copies of its shards."""
        return ("dp_replicate",) if self.zero else ()

    @property
    def copies(self) -> int:
        """How many replicas there are of the model, or of its shards. They all-reduce their gradients once a step."""
        return self.size(*(self.replica_axes or self.gradient_axes()))

    def place(self, rank: int) -> dict[str, int]:
        """A rank's coordinate on each axis of the mesh."""
        place = {}
        for axis, size in reversed(self.sizes.items()):
            rank, place[axis] = divmod(rank, size)
        return place

    def rank_groups(self, *axes: str) -> RankGroups:
        """Partition the ranks into groups whose members differ only along these axes."""
        rank_groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(math.prod(self.sizes.values())):
            others = tuple(index for axis, index in self.place(rank).items() if axis not in axes)
            rank_groups.setdefault(others, []).append(rank)
        return list(rank_groups.values())


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choices(sizes: list[int]) -> str:
    """The first few sizes, for an error message: "1, 2 or 4"."""
    *first, last = sizes[:6]
    return f"{', '.join(map(str, first))} or {last}" if first else str(last)
