"""Find, during a trace, what would make a layout refuse the model at its first step, or change its result."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.config.layout import Layout
from oarlock.planner.lifetimes import Storage
from oarlock.planner.positions import is_position_wise
from oarlock.planner.workload import Cut
from oarlock.torch_private import changed_in_place, draws

Operand = tuple[Storage, Tensor]


class Caveats:
    def __init__(self, split: Collection[str], partial: Collection[str], experts: Collection[str]) -> None:
        """Take the names of the parameters that `tp` splits, that may act on its slices, and that `ep` splits."""
        self._split, self._partial, self._experts = split, partial, experts
        self._reasons: dict[str, str] = {}
        self._draws: set[Cut] = set()
        self._hidden: torch.Size | None = None
        self._block, self._attends = "", False
        self._heads: list[tuple[int, bool]] = []
        self._inner: set[Storage] = set()
        """What the blocks have made, and not returned."""
        self._shortest = float("inf")
        self.split_layers = self.expert_layers = 0
        """How many of them are running."""

    def note(self, axes: str, reason: str) -> None:
        for axis in axes.split():
            self._reasons.setdefault(axis, reason)

    def enter_block(self, name: str, inputs: Sequence[Tensor]) -> None:
        self._block, self._attends = name, False
        if inputs and inputs[0].ndim == 3:
            self._hidden, self._shortest = inputs[0].shape, min(self._shortest, inputs[0].shape[1])
        else:
            self.note("cp sequence", f"{name} does not take batch x sequence x width")

    def leave_block(self, outputs: Sequence[Operand]) -> None:
        """Check a block's `outputs`: its hidden state, then anything that transformers has recorded."""
        if outputs and outputs[0][0].is_sharded:
            self.note("tp", f"{self._block} returns a slice that no row layer has joined")
        if not (outputs and outputs[0][1].shape == self._hidden):
            self.note("cp sequence", f"{self._block} changes the shape of its hidden state")
        if not self._attends:
            self.note("cp", f"{self._block} does not call scaled_dot_product_attention")
        self._hidden = None
        self._inner -= {storage for storage, _ in outputs}

    def note_result(self, storage: Storage) -> None:
        if self._hidden is not None and storage.is_activation and not storage.is_constant:
            self._inner.add(storage)

    def watch_weights(self, inputs: Sequence[Operand]) -> None:
        """Check the weights that an operation of the forward pass reads."""
        names = [storage.weight for storage, _ in inputs if storage.weight]
        # A row layer adds its whole bias itself.
        acts_on_slices = any(storage.is_sharded for storage, _ in inputs) and not any(
            name in self._split for name in names
        )
        for name in names:
            if name in self._experts and not self.expert_layers:
                self.note("ep", f"the model reads {name} outside its experts")
            if name in self._split:
                if not self.split_layers:
                    self.note("tp", f"the model reads {name} outside its layer")
            elif name not in self._partial and acts_on_slices:
                self.note("tp", f"{name} has no rule, and acts on slices")

    def watch(
        self,
        operation: Any,
        args: Any,
        kwargs: Any,
        inputs: Sequence[Operand],
        outputs: Sequence[Tensor],
        cut: Cut,
    ) -> None:
        """Check an operation of the forward pass, whose result has this `cut`."""
        name = operation.overloadpacket.__name__
        if draws(operation, args, kwargs):
            self._draws.add(cut)
        if self._hidden is None and any(storage in self._inner for storage, _ in inputs):
            self.note("cp sequence", "a hook or an attribute takes a tensor out of a block")
        if self._hidden is None or self.expert_layers:
            return
        what = f"{self._block} calls {name}, which may mix or count positions"
        if "scaled_dot_product" in name:
            self._attends = True
            self._heads.append((args[0].shape[1], inputs[0][0].is_sharded))
        changed = changed_in_place(operation, args, kwargs)
        if any(not storage.is_made for storage, each in inputs if any(each is other for other in changed)):
            self.note("cp sequence", f"{self._block} changes a buffer or a weight")
        if not any(storage.is_activation and not storage.is_constant for storage, _ in inputs):
            # Positions may come as arguments. Those that a block makes, or takes from a table, would start at 0.
            is_own = not inputs or any(storage.weight or storage.is_buffer for storage, _ in inputs)
            if name == "arange" or (is_own and name == "slice" and outputs[0].shape != args[0].shape):
                self.note("cp", what)
        elif not is_position_wise(operation, args, outputs, self._hidden):
            self.note("cp sequence" if cut == Cut.CP_AND_SEQUENCE else "cp", what)
        elif cut == Cut.CP_AND_SEQUENCE:
            # Sequence parallelism cuts only the hidden state.
            uncut = (each for storage, each in inputs if storage.is_constant or storage.weight)
            is_reshaped = any(each.shape[:2] != self._hidden[:2] for each in outputs)
            if is_reshaped or any(each.shape[-2:-1].numel() > 1 for each in uncut):
                self.note("sequence", what)

    def about(self, layout: Layout, sequence_parallel: bool) -> str | None:
        """Why the model may not work in this layout."""
        used = {"tp": layout.tp > 1, "cp": layout.cp > 1, "ep": layout.ep > 1, "sequence": sequence_parallel}
        if reason := next(
            (self._reasons[axis] for axis in used if used[axis] and axis in self._reasons), None
        ):
            return reason
        if layout.cp > 1 and self._shortest < 2 * layout.cp:
            return f"sequences of {self._shortest} are too short to be split"
        for heads, is_split in self._heads:
            if (mine := heads // layout.tp if is_split else heads) % layout.cp and layout.cp > 1:
                return f"cp={layout.cp} does not divide the {mine} attention heads of a rank"
        return None

    def changes_dropout(self, layout: Layout, sequence_parallel: bool) -> bool:
        """Whether dropout acts on a tensor that the layout cuts. Each rank then draws for its own part."""
        return any(
            (layout.tp > 1 and cut in (Cut.TP, Cut.CP_AND_TP))
            or (layout.cp > 1 and cut >= Cut.CP)
            or (sequence_parallel and cut == Cut.CP_AND_SEQUENCE)
            for cut in self._draws
        )
