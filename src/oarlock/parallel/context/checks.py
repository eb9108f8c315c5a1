"""Refuse a block that would compute anything else on a part of a sequence than on all of it.

Before its first use, a block runs twice without gradients, on two different divisions of the same sequences. Whatever
mixes or counts positions outside attention then gives other values beside the cuts. No rank runs a whole sequence, and
the inputs of all layers are compared, since an output layer that starts at zero would hide a difference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import seeds, torch_private
from oarlock.errors import BadInput, OarlockError, listing
from oarlock.parallel.context.attention import BlockAttention, Kind
from oarlock.parallel.context.sequence import ADVICE, Gather, Parts
from oarlock.parallel.drift import checksum
from oarlock.parallel.expert.modules import find_experts
from oarlock.parallel.fsdp import local
from oarlock.parallel.torch_functions import tensors_in

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_VALUES_PER_POSITION, _PRIME = 64, 7919
_KEEP_COUNTS = {"getitem", "unsqueeze", "view", "reshape", "expand", "to", "type_as", "float", "double"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "floordiv", "remainder", "outer"}
Rows = dict[str, list[float]]
"""Some values of a tensor at each sampled position."""


def is_convolutional(block: nn.Module) -> bool:
    """Return whether all of the block's weight matrices belong to convolutions."""
    with_matrices = [
        layer for layer in block.modules() if any(each.ndim > 1 for each in layer.parameters(recurse=False))
    ]
    return bool(with_matrices) and all(isinstance(layer, _CONVOLUTIONS) for layer in with_matrices)


def check_layers(name: str, block: nn.Module) -> None:
    """Refuse layers that mix positions whatever their weights are: wide convolutions, RNNs and some norms."""
    for path, layer in block.named_modules(prefix=name):
        is_wide = isinstance(layer, _CONVOLUTIONS) and max(layer.kernel_size) > 1
        uses_batch = isinstance(layer, torch_private.NormWithStatistics) and (
            layer.training or not layer.track_running_stats
        )
        if is_wide or uses_batch or isinstance(layer, nn.RNNBase | nn.GroupNorm):
            raise _mixes(f"{path} ({type(layer).__name__})")


def _mixes(culprit: str) -> BadInput:
    return BadInput(
        f"{culprit} mixes or counts positions outside attention, and under cp a rank has only some of them; {ADVICE}. "
        "If that is attention, call scaled_dot_product_attention, and give the block its positions as an argument"
    )


def check_values(
    name: str,
    block: nn.Module,
    parts: Parts,
    known: BlockAttention,
    run: Callable[[Parts], Any],
    dtype: torch.dtype,
) -> None:
    """Refuse a block whose values depend on where the sequence is cut, and record its attention calls in `known`.

    `run` calls the block on the given parts, and `dtype` is what it computes in.
    """
    first, *middle, last = parts.lengths
    # An odd shift breaks up windows and pairs of positions too.
    shift = min(first - 1, first // 3 | 1)
    shifted = Parts(parts.group, (first - shift, *middle, last + shift))
    cuts = [cut for each in (parts, shifted) for cut in accumulate(each.lengths[:-1])]
    positions = sorted({cut - side for cut in cuts for side in (0, 1)})
    known.kinds, known.calls_torch, records, counters = [], True, [], list[set[str]]()
    modes = [(module, module.training) for module in block.modules()]
    try:
        for module, _ in modes:
            module.training = False
        # Only with unequal parts can the lengths tell cross-attention from self-attention, so those come first.
        for each in (shifted, parts):
            recorder = _Recorder(name, each, positions, known, stops_at_routing=dtype.itemsize < 4)
            counting = _Counting(each.length, recorder)
            with torch.no_grad(), seeds.generators_preserved(), recorder.on(block), counting:
                run(each)
            counters += map(set, parts.group.all_gather_json(sorted(counting.modules)))
            records.append(recorder.of_all_ranks())
    except OarlockError:
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise BadInput(
            f"{recorder.innermost} fails on a part of a sequence ({cause}), and under cp only transformers' attention "
            f"interface and torch's own attention see all positions; {ADVICE}"
        ) from error
    finally:
        known.observer = None
        for module, training in modes:
            module.training = training
    is_tf32 = dtype == torch.float32 and torch.cuda.is_initialized()
    tolerance = max(1e-3, torch.finfo(torch.float16 if is_tf32 else dtype).eps ** 0.5)
    culprits = [
        place.partition(" ")[0]
        for place, ours in records[0].items()
        if place in records[1] and _differ(ours, records[1][place], tolerance)
    ]
    if culprits := culprits or sorted(set.intersection(*counters)):
        module = block.get_submodule(culprits[0].removeprefix(name).lstrip("."))
        raise _mixes(f"{culprits[0]} ({type(module).__name__})")


def _differ(ours: Rows, theirs: Rows, tolerance: float) -> bool:
    if [len(ours[each]) for each in ours] != [len(theirs[each]) for each in ours]:
        return False  # another dimension than the sequence's had its length
    first, second = (
        torch.tensor([rows[each] for each in ours], dtype=torch.float64) for rows in (ours, theirs)
    )
    sizes = first.norm(dim=1)
    return bool(((first - second).norm(dim=1) > tolerance * sizes.clamp(min=float(sizes.mean()))).any())


class _Recorder:
    """Samples what passes between a block's layers, in order, under the name of the module that computed it."""

    def __init__(
        self, name: str, parts: Parts, positions: Sequence[int], known: BlockAttention, stops_at_routing: bool
    ) -> None:
        self._parts, self._positions, self._known = parts, positions, known
        self._stops_at_routing, self._has_stopped = stops_at_routing, False
        self._running, self._attentions = [name], 0
        self._rows: dict[str, Rows] = {}
        self._visits: dict[str, int] = {}

    @property
    def innermost(self) -> str:
        return self._running[-1]

    @contextmanager
    def on(self, block: nn.Module) -> Iterator[None]:
        self._known.observer = self._attention
        # Inside experts, rows are sorted by expert, and may be as many as the positions by chance.
        experts = map(block.get_submodule, find_experts(block))
        unseen = {inner for each in experts for inner in each.modules() if inner is not each}
        with ExitStack() as hooks:
            for path, module in block.named_modules(prefix=self._running[0]):
                if module in unseen:
                    continue
                if module is not block:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, path), prepend=True))
            yield

    def _enter(self, path: str, _: nn.Module, args: Any) -> None:
        self._note(f"into {path}", args[:1], -2)
        self._running.append(path)

    def _leave(self, path: str, _: nn.Module, _args: Any, output: Any) -> None:
        tensors = tensors_in(output)
        self._note("out", tensors[:1], -2)
        # In half precision, mere rounding can send a token to another expert.
        self._has_stopped |= self._stops_at_routing and not all(each.is_floating_point() for each in tensors)
        if len(self._running) > 1:
            self._running.pop()

    def _attention(self, query: Tensor, key: Tensor, dim: int) -> Kind:
        if self._attentions == len(self._known.kinds):
            are_parts = [
                all(self._parts.group.announce(each.shape[dim] == self._parts.length)())
                for each in (query, key)
            ]
            self._known.kinds.append("self" if all(are_parts) else "cross" if are_parts[0] else "other")
        self._attentions += 1
        self._note("attention", [query, key], dim)
        return self._known.kinds[self._attentions - 1]

    def _note(self, where: str, tensors: Iterable[Any], dim: int) -> None:
        start, length = self._parts.start, self._parts.length
        for tensor in tensors:
            place = f"{self.innermost} {where}"
            visit = self._visits[place] = self._visits.get(place, 0) + 1
            is_part = isinstance(tensor, Tensor) and tensor.ndim > 1 and tensor.shape[dim] == length
            if is_part and tensor.is_floating_point() and tensor.numel() and not self._has_stopped:
                mine = [each for each in self._positions if start <= each < start + length]
                with torch_private.without_torch_function():
                    rows = tensor.movedim(dim, 0)[[each - start for each in mine]].flatten(1)
                    width = rows.shape[1]
                    sampled = rows[
                        :, [each * _PRIME % width for each in range(min(width, _VALUES_PER_POSITION))]
                    ]
                    self._rows[f"{place} {visit}"] = dict(zip(map(str, mine), sampled.tolist(), strict=False))

    def of_all_ranks(self) -> dict[str, Rows]:
        first, *others = self._parts.group.all_gather_json(self._rows)
        joined = {
            place: rows | {position: row for other in others for position, row in other[place].items()}
            for place, rows in first.items()
            if all(place in other for other in others)
        }
        return {place: rows for place, rows in joined.items() if len(set(map(len, rows.values()))) == 1}


class _Counting(TorchFunctionMode):
    """Finds the modules that compute with `arange(length)`. Indexing with it does no harm.

    The values alone may not show that: Llama 4 scales its queries by their position only from the 8192nd on.
    """

    def __init__(self, length: int, recorder: _Recorder) -> None:
        super().__init__()
        self._length, self._recorder, self.modules = length, recorder, set[str]()
        self._counts: Any = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "").strip("_")
        operands = args[:2] if name in _ARITHMETIC else args[:1] if name in _KEEP_COUNTS else ()
        if (function is torch.arange and len(result) == self._length) or any(
            isinstance(each, Tensor) and each in self._counts for each in operands
        ):
            self._counts[result] = True
            if result.is_floating_point():
                self.modules.add(self._recorder.innermost)
        return result


def state_of(name: str, block: nn.Module) -> dict[str, Any]:
    """Return a checksum of each of the block's unsharded tensors, and its int and float attributes."""
    with torch_private.without_torch_function():
        named = (*block.named_parameters(name), *block.named_buffers(name))
        tensors = {path: each for path, each in named if local(each) is each}
        state: dict[str, Any] = dict(zip(tensors, checksum(tensors.values()), strict=True))
    for path, module in block.named_modules(prefix=name):
        state |= {
            f"{path}.{key}": value
            for key, value in vars(module).items()
            if type(value) in (int, float) and value == value
        }
    return state


def check_state(name: str, block: nn.Module, before: dict[str, Any], parts: Parts) -> None:
    """Refuse a block whose forward pass has changed its state on any rank."""
    now = state_of(name, block)
    mine = [path for path, value in before.items() if now.get(path, value) != value]
    if changed := sorted({path for paths in parts.group.all_gather_json(mine) for path in paths}):
        raise BadInput(
            f"the forward pass changes {listing(changed)}, and under cp that block sees only a part of each "
            f"sequence; make the change outside the blocks, or {ADVICE}"
        )


def check_escapes(result: Any, spans: Sequence[tuple[str, range]]) -> None:
    """Refuse a result that depends on a block's inner tensors. `spans` numbers each block's autograd nodes."""

    def block_of(node: Any) -> str | None:
        number = torch_private.number_of(node)
        return next((name for name, span in spans if number in span), None)

    leaves = torch_private.tree_flatten(result)[0]
    waiting = [(each.grad_fn, "outside") for each in leaves if type(each) is Tensor and each.grad_fn]
    seen = set()
    while waiting:
        node, place = entry = waiting.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if node.name() == f"{Gather.__name__}Backward":
            place = "gathered"
        elif not (block := block_of(node)):
            place = "outside" if place == "inside" else place
        elif place != "outside":
            place = "inside"
        else:
            raise BadInput(
                f"the loss uses a tensor that a hook or an attribute takes out of {block}, where under cp a rank has "
                f"only a part of each sequence; return it from the block, with the positions in its last dimension "
                f"but one, or {ADVICE}"
            )
        waiting += [(before, place) for before, _ in node.next_functions if before]
