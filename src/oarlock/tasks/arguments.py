"""Check the constructor arguments that several built-in tasks share."""

import oarlock


def check_counts(**counts: int | None) -> None:
    """Raise for a count below 1. None means unset."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise oarlock.BadInput(f"{name}={count} is too small; use 1 or more")


def check_shares(**shares: float | None) -> None:
    """Raise for a fraction outside [0, 1). None means unset."""
    for name, share in shares.items():
        if share is not None and not 0 <= share < 1:
            raise oarlock.BadInput(f"{name}={share} is out of range; use at least 0 and less than 1")


def check_encoding(encoding: str | None) -> None:
    try:
        "text".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise oarlock.BadInput(f"encoding={encoding} is unknown; use a name such as cp1252") from None


def refuse(reason: str, **settings: object) -> None:
    """Raise for the first of `settings` that is set, since it would have no effect."""
    for name, value in settings.items():
        if value is not None:
            raise oarlock.BadInput(f"{name}={value} has no use {reason}")
