"""DP-SGD's gradient: clip the per-sample gradients from Opacus, sum them, and add Gaussian noise."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import secret_random
from oarlock.errors import BadInput
from oarlock.torch_private import BatchNorm

_NOISE_AT_A_TIME = 1 << 20


def check_model(model: nn.Module) -> None:
    """Refuse layers that mix samples or leak them past the noise, and those that Opacus rejects."""
    from opacus.validators import ModuleValidator

    for name, module in model.named_modules():
        if isinstance(module, BatchNorm):
            if module.training or not module.track_running_stats:
                raise BadInput(
                    f"{name} is a BatchNorm, which mixes the samples of a batch, so DP-SGD cannot bound what one "
                    "of them does; use GroupNorm (opacus.validators.ModuleValidator.fix does), or freeze it with eval()"
                )
        elif getattr(module, "max_norm", None) is not None:
            raise BadInput(
                f"{name} has a max_norm, which marks the rows that samples use, past DP-SGD's noise; drop it"
            )
        elif type(module) in ModuleValidator.VALIDATORS and any(
            each.requires_grad for each in module.parameters()
        ):
            faults = ModuleValidator.VALIDATORS[type(module)](module)
            if faults:
                raise BadInput(f"DP-SGD cannot train {name}: {faults[0]}")


class NotBySample(Exception):
    """Opacus's hooks cannot give each sample's gradient of this parameter."""


class PrivateGradients:
    """Puts Opacus's per-sample hooks on a model, until `remove`."""

    def __init__(self, model: nn.Module, clip: float, noise: float) -> None:
        from opacus import GradSampleModule

        self._model, self._clip, self._noise = model, clip, noise
        # Opacus's hooks forbid a change in place to a layer's output.
        self._changed_in_place = [
            module for module in model.modules() if getattr(module, "inplace", False) is True
        ]
        for module in self._changed_in_place:
            setattr(module, "inplace", False)  # noqa: B010
        self._hooks = GradSampleModule(model, loss_reduction="sum", strict=False)
        self._hooks.disable_hooks()
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._checked: set[str] = set()
        self._with_hooks = True

    def _trainable(self) -> dict[str, Any]:
        return {name: each for name, each in self._parameters.items() if each.requires_grad}

    @contextmanager
    def recording(self, with_hooks: bool) -> Iterator[None]:
        """Around one micro-batch's forward pass and `clipped_sum`. That of a single sample needs no hooks."""
        self._with_hooks = with_hooks
        if with_hooks:
            self._hooks.enable_hooks()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                yield
        except RuntimeError as error:
            if "BackwardHookFunction" not in str(error):
                raise
            raise NotBySample("the model changes a layer's output in place") from None
        finally:
            self._hooks.disable_hooks()
            self._forget()

    def _forget(self) -> None:
        for parameter in self._parameters.values():
            vars(parameter).update(grad_sample=None, _forward_counter=0)
            vars(parameter).pop("_current_grad_sample", None)
        for module in self._model.modules():
            if hasattr(module, "ft_compute_sample_grad") or type(module) in self._hooks.GRAD_SAMPLERS:
                vars(module).pop("activations", None)
                vars(module).pop("max_batch_len", None)

    def clipped_sum(self, total: Tensor, samples: int) -> dict[Tensor, Tensor]:
        """Return each parameter's sum of clipped per-sample gradients. `total` is the sum of the samples' losses."""
        parameters = self._trainable()
        plain = dict(
            zip(
                parameters,
                torch.autograd.grad(total, list(parameters.values()), allow_unused=True),
                strict=True,
            )
        )
        rows = {
            name: self._rows(name, vars(parameters[name]).get("grad_sample"), gradient, samples)
            for name, gradient in plain.items()
            if gradient is not None
        }
        if not rows:
            return {}
        norms = torch.stack(
            [torch.linalg.vector_norm(each.reshape(samples, -1), dim=1) for each in rows.values()]
        ).norm(dim=0)
        factors = (self._clip / (norms + 1e-6)).clamp_(max=1)
        # A non-finite sample adds nothing: skipping the step would reveal that it was in the batch.
        if not norms.isfinite().all():
            factors = factors.nan_to_num_(0)
            rows = {name: each.nan_to_num(0, 0, 0) for name, each in rows.items()}
        return {
            parameters[name]: torch.tensordot(factors.to(each.dtype), each, 1) for name, each in rows.items()
        }

    def _rows(self, name: str, found: Any, plain: Tensor, samples: int) -> Tensor:
        """Return a parameter's per-sample gradients. The first time, check that they add up to autograd's."""
        if not self._with_hooks:
            return plain.to_dense()[None]
        if not isinstance(found, Tensor) or found.shape != (samples, *plain.shape):
            raise NotBySample(
                f"the layer of {name} is in evaluation mode, or does not get one row for each sample"
            )
        rows = found.to(plain.dtype)
        if name not in self._checked:
            self._checked.add(name)
            if (rows.sum(0) - plain.to_dense()).norm() > 0.05 * rows.reshape(samples, -1).norm(
                dim=1
            ).sum() + 1e-5:
                raise NotBySample(f"{name} is also used outside its own layer")
        return rows

    def noise(self, ranks: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (parameter, noise), with this rank's share of the variance.

        Unused parameters get noise too, because which ones were used depends on the data.
        """
        deviation = self._noise * self._clip / math.sqrt(ranks)
        for parameter in self._trainable().values():
            noise = parameter.new_empty(parameter.numel())
            for chunk in noise.split(_NOISE_AT_A_TIME):
                chunk.copy_(secret_random.normal(len(chunk), chunk.device).mul_(deviation))
            yield parameter, noise.view(parameter.shape)

    def remove(self) -> None:
        self._hooks.remove_hooks()
        for parameter in self._model.parameters():
            for name in ("grad_sample", "_forward_counter"):
                vars(parameter).pop(name, None)
        for module in self._changed_in_place:
            setattr(module, "inplace", True)  # noqa: B010
