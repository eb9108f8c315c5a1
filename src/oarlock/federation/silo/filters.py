"""From a silo's trained weights to what may leave it: checked, clipped, noised and packed, as the plan says."""

import math
from pathlib import Path

from oarlock.federation.coordinator import update_checks
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.privacy import clipping
from oarlock.federation.privacy.secure.masks import FixedPoint
from oarlock.federation.protocol import Plan, differences


def prepare(plan: Plan, model: FlatFile, update: FlatFile, earlier: Path | None) -> str | None:
    """Changes the update's file. Returns why it cannot be sent, if it cannot."""
    if not (plan.clipping or plan.packed_updates or plan.secure_range):
        return None
    # Masks would hide such faults from the coordinator, and the norm and the residual would spread them.
    if complaint := differences(model.forms, update.forms) or update_checks.of_values(
        update, model, plan.outline.of("buffer"), math.inf
    ):
        return complaint
    if plan.clipping:
        clipping.clip_in_place(update, model, plan.outline, plan.clipping)
    if packer := update_checks.packer_of(plan):
        packer.pack(model, update, update.path.with_suffix(".packed"), earlier).path.replace(update.path)
    return FixedPoint(plan).out_of_range(update, model) if plan.secure_range else None
