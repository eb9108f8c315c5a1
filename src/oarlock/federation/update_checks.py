"""Why an update cannot be used. Each check returns its complaint, or None."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from oarlock.config.federation import Weighting
from oarlock.federation import flat_files
from oarlock.federation.compression import Packer, Unpacked
from oarlock.federation.flat_files import FlatFile, Readable
from oarlock.federation.protocol import Form, Offer, Parcel, Plan, Work, differences

_HEADER_BYTES, _HEADER_BYTES_A_TENSOR = 1 << 16, 256


def weight_of(work: Work, weighting: Weighting) -> float:
    return {"size": work.size, "counted": work.counted, "uniform": 1.0}[weighting]


def of_offer(offer: Offer, plan: Plan, max_weight: float) -> str | None:
    """Before any of its bytes are taken."""
    if offer.work.failure:
        return offer.work.failure
    if not 0 < (weight := weight_of(offer.work, plan.weighting)) <= max_weight:
        return f"it claims a weight of {weight:g}, which should be above 0 and at most --max-weight, {max_weight:g}"
    if plan.local_rule == "fednova" and not 0 <= offer.work.distance <= max_weight:
        return f"it claims that its steps add up to {offer.work.distance:g}"
    if plan.secure_range:
        return None
    due = packer.forms if (packer := packer_of(plan)) else plan.outline.travelling(plan.local_rule)
    return differences(due, offer.forms) or of_size(offer.parcel, due)


def of_size(parcel: Parcel, due: Mapping[str, Form]) -> str | None:
    header = _HEADER_BYTES + sum(6 * len(name) + _HEADER_BYTES_A_TENSOR for name in due)
    if parcel.bytes > (most := flat_files.size_of(due) + header):
        return f"it has {parcel.bytes:,} bytes, and its tensors need {most:,} at most"
    return None


def packer_of(plan: Plan, upward: bool = True) -> Packer | None:
    packing, outline = plan.packed_updates if upward else plan.packed_models, plan.outline
    return (
        Packer(packing, outline.travelling(plan.local_rule), outline.of("buffer"), upward)
        if packing
        else None
    )


def readable(path: Path, model: FlatFile, plan: Plan) -> Readable:
    packer = packer_of(plan)
    return Unpacked(packer, model, FlatFile(path)) if packer else FlatFile(path)


def of_forms(path: Path, due: Mapping[str, Form]) -> str | None:
    try:
        return differences(due, FlatFile(path).forms)
    except ValueError as error:
        return f"it is not a safetensors file ({error})"


def of_file(path: Path, model: FlatFile, plan: Plan, max_value: float) -> str | None:
    if complaint := of_forms(path, packer.forms if (packer := packer_of(plan)) else model.forms):
        return complaint
    try:
        return of_values(readable(path, model, plan), model, plan.outline.of("buffer"), max_value)
    except ValueError as error:
        return str(error)


def of_values(update: Readable, model: FlatFile, buffers: Mapping[str, Form], max_value: float) -> str | None:
    for name, form in model.forms.items():
        limit = math.inf if name in buffers else max_value
        for block in flat_files.blocks(form):
            values = _real(update.read(name, block))
            if not values.is_floating_point() or all(abs(float(each)) < limit for each in values.aminmax()):
                continue
            # A mask may hold infinities, as long as it is the model's own.
            before = _real(model.read(name, block))
            changed = values[(values != before) & ~(values.isnan() & before.isnan())]
            if not changed.isfinite().all():
                return f"{name} holds {'a NaN' if changed.isnan().any() else 'an infinity'}"
            if len(changed) and (largest := float(changed.abs().max())) > limit:
                return f"{name} holds a value of magnitude {largest:.3g}, beyond --max-value, {limit:g}"
    return None


def _real(values: Tensor) -> Tensor:
    if values.is_complex():
        return torch.view_as_real(values)
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values
