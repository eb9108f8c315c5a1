"""Read a Hugging Face folder's tensors under the keys, and in the shapes, that its model has in memory."""

from functools import partial

import torch
from torch import Tensor

from oarlock.checkpoint.rearrangement import Expression, NotRearranged, record
from oarlock.checkpoint.tensor_files import Tensors, read_whole
from oarlock.shards import Region
from oarlock.transformers_private import Conversion, LoadRules


class ConvertedTensors:
    """A renamed tensor is read shard by shard. A converted one is made whole and then cut, one at a time."""

    def __init__(self, stored: Tensors, rules: LoadRules) -> None:
        self._stored = stored
        self._made: dict[str, Tensor] = {}
        meta = {
            key: torch.empty(tuple(shape), dtype=dtype, device="meta")
            for key, (dtype, shape) in stored.specs.items()
        }
        self._meta, sources = meta, rules.sources(meta)
        self._origins = {key: source.origin for key, source in sources.items()}
        used = {
            key
            for origin in self._origins.values()
            for key in (origin.patterns if isinstance(origin, Conversion) else [origin])
        }
        self.specs = {key: spec for key, spec in stored.specs.items() if key not in used}
        self.specs |= {key: (source.like.dtype, source.like.shape) for key, source in sources.items()}

    def origin(self, key: str) -> Expression | None:
        """How it is made from the stored tensors. None if that is more than a rearrangement."""
        if isinstance(origin := self._origins.get(key, key), str):
            return origin
        try:
            needed = {each: self._meta[each] for each in origin.patterns}
            return record(lambda stored: origin.run(stored.__getitem__), needed)[key]
        except NotRearranged:
            return None

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        origin = self._origins.get(key, key)
        if isinstance(origin, str):
            self._stored.read_into(origin, region, local)
            return
        if key not in self._made:
            self._made = origin.run(partial(read_whole, self._stored))
        whole = self._made.pop(key)
        for in_full, in_local in region.boxes():
            local.detach()[in_local].copy_(whole[in_full])
