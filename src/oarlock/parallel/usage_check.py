"""Under `tp`, refuse uses of split weights and of activation slices that would be silently wrong.

A `TorchFunctionMode` sees every operation of the first forward passes, which run eagerly. Later passes pay nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock.errors import BadInput
from oarlock.parallel.fsdp import FSDP
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.torch_functions import tensors_in


class UsageCheck(TorchFunctionMode):
    """Raises if the model reads a sharded weight outside its layer, or takes an activation slice for all of it."""

    def __init__(self, model: nn.Module, split: TensorParallel, fsdp: FSDP | None) -> None:
        super().__init__()
        self._model, self._layers, self._inside_layers = model, split.layers, 0
        self._forbidden: dict[int, str] = {}
        # Each maps a tensor to the name of the column layer, or the replicated parameter, that it comes from.
        self._slices: Any = WeakTensorKeyDictionary()
        self._replicated: Any = WeakTensorKeyDictionary()
        self._classify({**dict(model.named_parameters()), **(fsdp.gathered if fsdp else {})}, split)

    def _classify(self, parameters: Mapping[str, Tensor], split: TensorParallel) -> None:
        for name, parameter in parameters.items():
            if name in split.regions:
                self._forbidden[id(parameter)] = (
                    f"{name} is read outside its layer, and is whole on no rank under tp; call its module, "
                    "or drop that module's rule, or use zero=3"
                )
            elif name not in split.partial and parameter.requires_grad:
                self._replicated[parameter] = name

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check every operation in the context, except those inside tensor-parallel layers."""
        with ExitStack() as cleanup:
            for name, rule in self._layers.items():
                if rule.kind != "partial":
                    layer = self._model.get_submodule(name)
                    cleanup.enter_context(
                        layer.register_forward_pre_hook(partial(self._enter, name, rule.kind))
                    )
                    cleanup.enter_context(layer.register_forward_hook(partial(self._leave, name, rule.kind)))
            with self:
                yield

    def checked(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, and refuse slices in its result, which goes to backward or to another rank."""
        self.refuse_slices(result := function(*args), "the loss, or the next stage,")
        return result

    def _enter(self, name: str, kind: str, _: nn.Module, inputs: Any) -> None:
        self._inside_layers += 1
        if kind != "row":
            self.refuse_slices(inputs, name)

    def _leave(self, name: str, kind: str, _: nn.Module, _inputs: Any, output: Tensor) -> None:
        self._inside_layers -= 1
        if kind == "column":
            self._slices[output] = name

    def refuse_slices(self, value: Any, reader: str) -> None:
        """Raise if `value` holds a slice of a column layer's output. `reader` names its consumer in the error."""
        if source := self._source(self._slices, tensors_in(value)):
            raise BadInput(
                f"{reader} gets a slice of the output of {source}, which no row layer has joined; give "
                f"{source} the rule head, or the layer after it the rule row"
            )

    @staticmethod
    def _source(known: Any, tensors: Sequence[Tensor]) -> str | None:
        return next((known[tensor] for tensor in tensors if tensor in known), None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A gradient is a slice only if what it is taken for is one.
        if self._inside_layers or function is torch.autograd.grad:
            return function(*args, **kwargs or {})
        inputs = tensors_in((args, kwargs))
        if getattr(function, "__name__", "") in ("to", "type_as", "expand_as", "view_as"):
            inputs = inputs[:1]
        complaint = next((self._forbidden[id(each)] for each in inputs if id(each) in self._forbidden), None)
        layer, weight = self._source(self._slices, inputs), self._source(self._replicated, inputs)
        try:
            result = function(*args, **kwargs or {})
        except RuntimeError as error:
            if type(error) is not RuntimeError or not (complaint or layer):
                raise
            raise BadInput(
                complaint
                or f"the code after {layer} fails on a slice of its features ({error}); reshape with -1, "
                f"or give {layer} the rule head and its row layer the rule row-whole"
            ) from error
        computed = [each for each in tensors_in(result) if each.grad_fn is not None]
        if computed and complaint:
            raise BadInput(complaint)
        if computed and layer and weight:
            raise BadInput(
                f"{weight} acts on a slice of the output of {layer}, so each rank has only a part of its "
                "gradient; give its module the rule partial"
            )
        only_weights = weight and all(each in self._replicated for each in inputs)
        for each in computed:
            if layer:
                self._slices[each] = layer
            elif only_weights:
                self._replicated[each] = weight
        return result
