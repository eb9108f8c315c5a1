"""Initialise a model that was built on the meta device, one block at a time, with its own initialisers."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import seeds
from oarlock.errors import BadInput
from oarlock.parallel.spec import is_within, tensors_of

_UNFILLED_BYTE = 0xA5


class MetaInit:
    """Runs the initialisers on a copy of the model in which one block is real and the rest stays on meta."""

    def __init__(self, model: nn.Module, blocks: Sequence[str], seed: int) -> None:
        self._template, self._blocks, self._seed = copy.deepcopy(model), blocks, seed
        self._meta = {name: each for name, each in tensors_of(self._template).items() if each.is_meta}
        self._made: dict[str, Tensor] = {}

    @property
    def has_own_initialiser(self) -> bool:
        methods = [("_init_weights", 1), ("_init_weights", 0), ("init_weights", 0)]
        own = list(self._template.modules())
        return any(_method(module, *method) for module in own for method in methods) or bool(
            _method(self._template, "reset_parameters", 0)
        )

    def unsharded(self, name: str) -> Tensor:
        """Return a tensor's unsharded initial values. Ask for a block's tensors in a row: one block is cached."""
        if name not in self._made:
            self._made = {}
            self._made = self._make(*self._group_of(name))
        values = self._made.pop(name)
        if values.is_meta or values.shape != self._meta[name].shape or _is_unfilled(values):
            module = type(self._template.get_submodule(name.rpartition(".")[0])).__name__
            raise BadInput(
                f"{name} is on the meta device, and no initialiser fills it; give {module} a "
                "reset_parameters() that does, or build that module on the CPU"
            )
        return values.detach().to(self._meta[name].dtype)

    def _group_of(self, name: str) -> tuple[str, list[str]]:
        """Return the block that a tensor is in, or else its module, and the tensors initialised with it."""
        owner = name.rpartition(".")[0]
        if block := next((block for block in self._blocks if is_within(owner, block)), None):
            return block, [each for each in self._meta if is_within(each, block)]
        return owner, [each for each in self._meta if each.rpartition(".")[0] == owner]

    def _make(self, path: str, names: list[str]) -> dict[str, Tensor]:
        before = tensors_of(self._template)
        unfilled = {id(self._meta[name]): _unfilled_like(self._meta[name]) for name in names}
        self._put({name: unfilled[id(self._meta[name])] for name in names})
        # Tensors that are real already must not draw numbers, or be changed.
        self._put({name: _like(each, each.to("meta")) for name, each in before.items() if not each.is_meta})
        try:
            with seeds.seeded(seeds.derive(self._seed, "first weights", path)), torch.no_grad():
                for initialise in self._initialisers(path, is_block=path in self._blocks):
                    initialise()
            made = tensors_of(self._template)
            return {name: made[name] for name in names}
        finally:
            self._put(before)

    def _put(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            setattr(self._template.get_submodule(path), attribute, tensor)

    def _initialisers(self, path: str, is_block: bool) -> Iterator[Callable[[], object]]:
        """Yield the initialisers for `path`, inner modules first, so that outer ones override them as usual."""
        module = self._template.get_submodule(path)
        inner = [name for name, _ in module.named_modules(prefix=path)] if is_block else [path]
        parts = path.split(".") if path else []
        outer = [".".join(parts[:depth]) for depth in range(len(parts))]
        paths = sorted([*outer, *inner], key=lambda name: -len(name.split(".")) if name else 0)
        modules = {name: self._template.get_submodule(name) for name in paths}
        for each in modules.values():
            yield from filter(
                None, (_method(each, name, 0) for name in ("reset_parameters", "_reset_parameters"))
            )
        for name, each in modules.items():
            nearest = (
                _method(modules[other], "_init_weights", 1) for other in paths if is_within(name, other)
            )
            if initialise := next(filter(None, nearest), None):
                yield partial(initialise, each)
        for each in modules.values():
            # Hugging Face's init_weights only calls _init_weights, and marks modules as done.
            if not _method(each, "_init_weights", 1):
                yield from filter(
                    None, (_method(each, name, 0) for name in ("init_weights", "_init_weights"))
                )
        for each in modules.values():
            if reset := _method(each, "reset_lora_parameters", 2):
                for adapter, config in getattr(self._template, "peft_config", {}).items():
                    yield partial(reset, adapter, _lora_method(config.init_lora_weights))


def _lora_method(method: object) -> object:
    if method not in (True, False, "gaussian"):
        raise BadInput(f"init_lora_weights={method!r} needs the base weights; build the model on the CPU")
    return method


def _method(module: nn.Module, name: str, arguments: int) -> Callable[..., Any] | None:
    """Return a method of the module's class that takes that many arguments, not one that a wrapper forwards."""
    method = getattr(module, name) if callable(getattr(type(module), name, None)) else None
    try:
        inspect.signature(method).bind(*[None] * arguments)  # type: ignore[arg-type]
    except TypeError:
        return None
    return method


def _like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _unfilled_like(meta: Tensor) -> Tensor:
    """Allocate a tensor full of a sentinel, which shows afterwards whether an initialiser wrote to it."""
    # Drawn in float32, so that every precision starts from the same values.
    if meta.is_floating_point():
        return _like(meta, torch.full(meta.shape, torch.nan, dtype=torch.float32))
    values = torch.empty(meta.shape, dtype=meta.dtype)
    values.view(-1).view(torch.uint8).fill_(_UNFILLED_BYTE)
    return _like(meta, values)


def _is_unfilled(values: Tensor) -> bool:
    if values.is_floating_point():
        return bool(values.isnan().any())
    return values.numel() > 0 and bool((values.reshape(-1).view(torch.uint8) == _UNFILLED_BYTE).all())
