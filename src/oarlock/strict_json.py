"""Make values fit for strict JSON parsers, such as a browser's."""

import math
from typing import Any


def with_nulls(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None throughout nested dicts and lists."""
    if isinstance(value, dict):
        return {key: with_nulls(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
