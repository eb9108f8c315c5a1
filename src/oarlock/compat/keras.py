"""Wrap a Keras 3 model as a plain PyTorch module.

On the torch backend a Keras model is an `nn.Module` already, but it cannot be trained as one: it ignores
`train()`, its moving statistics and seeds count as parameters, and its names change with each model built.
"""

from typing import Any

import torch
from torch import Tensor, nn

from oarlock import extras
from oarlock.errors import BadInput

__all__ = ["KerasModule"]


class KerasModule(nn.Module):
    """Return this from a task's `model()`. It shares its tensors with `model`, which must be built.

    Keys are the place in `model.weights` and the variable's own name: `0_kernel`, `1_bias` and so on.
    With `with_losses`, a call returns the output and the sum of `model.losses`, for `loss()` to add.
    """

    keras_model: Any

    def __init__(self, model: Any, with_losses: bool = False) -> None:
        super().__init__()
        _check_model(model)
        vars(self)["keras_model"] = model  # as a child, it would add its own names to the state dict
        self._with_losses = with_losses
        self._names: list[str] = []
        frozen = {id(each) for layer in _layers(model) if not layer.trainable for each in layer.weights}
        trainable = {id(each) for each in model.trainable_weights}
        for place, variable in enumerate(model.weights):
            self._names.append(name := f"{place}_{variable.name}".replace(".", "_"))
            if id(variable) in trainable or id(variable) in frozen:
                self.register_parameter(name, variable.value.requires_grad_(id(variable) in trainable))
            else:
                self.register_buffer(name, variable.value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Several arguments reach Keras as a list, and named ones as a dict."""
        import keras

        if inputs and named:
            raise BadInput("a Keras model takes its inputs in order or by name; let inputs() give one kind")
        model, tensors = self.keras_model, [getattr(self, name) for name in self._names]
        weights = list(zip(model.weights, tensors, strict=True))
        _check_precision(weights)
        if any(hasattr(tensor, "grad_sample") for tensor in tensors):
            raise BadInput("DP-SGD cannot see into Keras's layers; use torch's, or leave out --sample-noise")
        # Sharding may have replaced the variables' tensors, so Keras is given this module's.
        with (
            keras.device(str(tensors[0].device)),
            keras.StatelessScope([*weights, *_seeds(model)], collect_losses=True) as scope,
        ):
            before = dict(scope.state_mapping)
            output = model(named or (inputs[0] if len(inputs) == 1 else list(inputs)), training=self.training)
            losses = model.losses
        self._keep_changes(before, scope.state_mapping)
        if self._with_losses:
            return output, sum((each.sum() for each in losses), torch.zeros((), device=tensors[0].device))
        if losses:
            raise BadInput(
                f"{model.name} has regularizers or add_loss() terms, which would be left out; "
                "use KerasModule(model, with_losses=True), and add its second output in loss()"
            )
        return output

    def _keep_changes(self, before: dict[int, Tensor], after: dict[int, Tensor]) -> None:
        """Copy what the stateless call assigned, such as moving statistics, into this module's buffers."""
        if after.keys() - before.keys():
            raise BadInput(
                f"{self.keras_model.name} draws random numbers or changes variables outside its layers; "
                "give each layer that draws a keras.random.SeedGenerator as an attribute, and pass it as seed="
            )
        buffers = dict(self.named_buffers())
        for name, variable in zip(self._names, self.keras_model.weights, strict=True):
            if (value := after[id(variable)]) is before[id(variable)]:
                continue
            if name not in buffers:
                raise BadInput(
                    f"a layer assigns to the weight {variable.path} when called, so the ranks would drift "
                    "apart; keep such state in a variable made with trainable=False, in a layer that is not frozen"
                )
            buffers[name].data.copy_(value.detach())


def _layers(model: Any) -> list[Any]:
    # `model.layers` stops at layers that are not models, and torch's `modules()` misses those in lists.
    return list(model._flatten_layers())


def _seeds(model: Any) -> list[tuple[Any, Tensor]]:
    """Return this call's state for each Keras seed generator: its own seed, and a counter drawn from torch's RNG.

    Oarlock seeds torch's RNG, so Keras's draws do not depend on the rank.
    """
    weights = {id(each) for each in model.weights}
    states = [each for each in model.variables if id(each) not in weights]
    start = int(torch.randint(2**30, ())) if states else 0
    return [(state, state.value + state.value.new_tensor([0, start])) for state in states]


def _check_precision(weights: list[tuple[Any, Tensor]]) -> None:
    import keras

    for variable, tensor in weights:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype == "float64" and (variable.dtype != dtype or keras.config.x64_mode() == "off"):
            raise BadInput(
                "Keras would compute in float32; use --precision fp32, or begin model() with "
                'keras.config.set_x64_mode("explicit_x64") and keras.config.set_dtype_policy("float64")'
            )
        if tensor.is_floating_point() and dtype != variable.dtype:
            raise BadInput(
                f"the run keeps its weights in {dtype}, but {variable.path} is in {variable.dtype}; "
                f"build the model in {dtype}, and choose the precision with --precision"
            )


def _check_model(model: Any) -> None:
    extras.require("keras", "KerasModule")
    import keras

    if (backend := keras.config.backend()) != "torch":
        raise BadInput(f"Keras runs on {backend}; set KERAS_BACKEND=torch before keras is imported")
    if not isinstance(model, keras.Layer):
        raise BadInput(f"KerasModule takes a Keras model, not {type(model).__name__}")
    if not (model.built and model.weights):
        raise BadInput(f"{model.name} has no weights yet; begin it with keras.Input, or call it once")
    for variable in model.trainable_weights:
        if variable.constraint is not None:
            raise BadInput(
                f"{variable.path} has a constraint, which only Keras's optimizers apply; remove it"
            )
    for layer in _layers(model):
        if fault := _fault(layer):
            raise BadInput(f"the layer {layer.name} {fault}")


def _fault(layer: Any) -> str | None:
    """Return why this layer cannot be trained here, or None if it can."""
    import keras

    if getattr(layer, "stateful", False):
        return "carries state from batch to batch, but batches are divided among ranks; set stateful=False"
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        return "is a torch module, whose state Keras hides; put it beside the KerasModule in an nn.Module"
    if layer.dtype_policy.name == "mixed_float16":
        return "is in mixed_float16, which needs loss scaling; remove the policy, and use --precision fp16"
    if layer.dtype_policy.quantization_mode:
        return "is quantised; train the model before quantize()"
    return None
