"""Validate a silo's update, and open it for reading. Each check returns a complaint, or None if all is well.

The coordinator checks what it receives. A silo checks its own update before clipping, compressing or masking it.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from oarlock.config.federation import Weighting
from oarlock.federation import flat_files
from oarlock.federation.compression import Decompressed, DeltaCompressor
from oarlock.federation.flat_files import FlatFile, Readable
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import FileManifest, TensorSpec, TrainResult, UpdateHeader, differences

_HEADER_BYTES, _HEADER_BYTES_A_TENSOR = 1 << 16, 256


def weight_of(result: TrainResult, weighting: Weighting) -> float:
    """The silo's weight in the mean, before normalising."""
    return {"size": result.size, "counted": result.counted, "uniform": 1.0}[weighting]


def check_header(header: UpdateHeader, run_config: RunConfig, max_weight: float) -> str | None:
    """Check what the silo announces, before receiving any of the update's bytes."""
    if header.work.failure:
        return header.work.failure
    if not 0 < (weight := weight_of(header.work, run_config.weighting)) <= max_weight:
        return f"it claims a weight of {weight:g}, which should be above 0 and at most --max-weight, {max_weight:g}"
    if run_config.is_normalised and not 0 <= header.work.distance <= max_weight:
        return f"it claims that its steps add up to {header.work.distance:g}"
    if run_config.secure_range:
        return None
    due = (
        compressor.specs
        if (compressor := compressor_of(run_config))
        else run_config.outline.round_tensors(run_config.local_rule)
    )
    return differences(due, header.forms) or check_size(header.parcel, due)


def check_size(manifest: FileManifest, due: Mapping[str, TensorSpec]) -> str | None:
    """Refuse a file that is larger than its tensors and a generous safetensors header."""
    header = _HEADER_BYTES + sum(6 * len(name) + _HEADER_BYTES_A_TENSOR for name in due)
    if manifest.bytes > (most := flat_files.size_of(due) + header):
        return f"it has {manifest.bytes:,} bytes, and its tensors need {most:,} at most"
    return None


def compressor_of(run_config: RunConfig, upward: bool = True) -> DeltaCompressor | None:
    """The compressor for updates, or for global models if not `upward`. None if that direction is uncompressed."""
    compression, schema = (
        run_config.packed_updates if upward else run_config.packed_models,
        run_config.outline,
    )
    return (
        DeltaCompressor(compression, schema.round_tensors(run_config.local_rule), schema.of("buffer"), upward)
        if compression
        else None
    )


def readable(path: Path, model: FlatFile, run_config: RunConfig) -> Readable:
    """Open an update, decompressing it if need be."""
    compressor = compressor_of(run_config)
    return Decompressed(compressor, model, FlatFile(path)) if compressor else FlatFile(path)


def check_specs(path: Path, due: Mapping[str, TensorSpec]) -> str | None:
    try:
        return differences(due, FlatFile(path).specs)
    except ValueError as error:
        return f"it is not a safetensors file ({error})"


def check_file(path: Path, model: FlatFile, run_config: RunConfig, max_value: float) -> str | None:
    """Check a received update's tensors and values."""
    if complaint := check_specs(
        path, compressor.specs if (compressor := compressor_of(run_config)) else model.specs
    ):
        return complaint
    try:
        return check_values(
            readable(path, model, run_config), model, run_config.outline.of("buffer"), max_value
        )
    except ValueError as error:
        return str(error)


def check_values(
    update: Readable, model: FlatFile, buffers: Mapping[str, TensorSpec], max_value: float
) -> str | None:
    """Refuse changed values that are not finite, or that exceed `max_value` outside buffers."""
    limits, doubtful = dict.fromkeys(model.specs, max_value) | dict.fromkeys(buffers, math.inf), set[str]()
    for bucket in flat_files.buckets(model.specs, limits.get):
        if not _is_within(_real(flat_files.read_bucket(update, bucket)), limits[next(iter(bucket))]):
            doubtful.update(bucket)
    for name in filter(doubtful.__contains__, model.specs):
        limit = limits[name]
        for block in flat_files.blocks(model.specs[name]):
            if _is_within(values := _real(update.read(name, block)), limit):
                continue
            # An attention mask may hold infinities, so values that equal the global model's pass.
            before = _real(model.read(name, block))
            changed = values[(values != before) & ~(values.isnan() & before.isnan())]
            if not changed.isfinite().all():
                return f"{name} holds {'a NaN' if changed.isnan().any() else 'an infinity'}"
            if len(changed) and (largest := float(changed.abs().max())) > limit:
                return f"{name} holds a value of magnitude {largest:.3g}, beyond --max-value, {limit:g}"
    return None


def _is_within(values: Tensor, limit: float) -> bool:
    return not values.is_floating_point() or all(abs(float(each)) < limit for each in values.aminmax())


def _real(values: Tensor) -> Tensor:
    if values.is_complex():
        return torch.view_as_real(values)
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values
