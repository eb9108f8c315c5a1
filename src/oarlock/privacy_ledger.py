"""Differential privacy accounting: count noisy steps, and compute epsilon with Opacus's Rényi accountant."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from oarlock import extras


def check_installed() -> None:
    extras.require("privacy", "differential privacy")


@dataclass(frozen=True)
class Mechanism:
    """One subsampled Gaussian mechanism. The unit of privacy is a sample in DP-SGD, or a silo in a federation."""

    noise: float
    """The noise multiplier: the standard deviation over the most that one unit can change the sum."""
    rate: float = 1.0
    """The probability with which each unit, independently, is in a step."""


Entries = list[tuple[float, float, int]]
"""A ledger as it is stored: noise multiplier, sampling rate, and the number of such steps."""


def _orders() -> list[float]:
    from opacus.accountants import RDPAccountant

    return [*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 256, 512]


@functools.cache
def _rdp_of_a_step(mechanism: Mechanism) -> Any:
    from opacus.accountants.analysis import rdp

    return rdp.compute_rdp(q=mechanism.rate, noise_multiplier=mechanism.noise, steps=1, orders=_orders())


class Ledger:
    """An immutable count of the steps taken with each mechanism."""

    def __init__(self, entries: Iterable[tuple[float, float, int]] = ()) -> None:
        self._steps = {Mechanism(noise, rate): steps for noise, rate, steps in entries}

    @property
    def entries(self) -> Entries:
        return [(each.noise, each.rate, steps) for each, steps in self._steps.items()]

    def plus(self, mechanism: Mechanism, steps: int = 1) -> "Ledger":
        return Ledger(
            [*self.entries, (mechanism.noise, mechanism.rate, self._steps.get(mechanism, 0) + steps)]
        )

    def at_least(self, other: "Ledger") -> "Ledger":
        """Merge two records of one run, taking the higher count for each mechanism."""
        return Ledger(sorted([*self.entries, *other.entries], key=lambda entry: entry[2]))

    def epsilon(self, delta: float) -> float:
        from opacus.accountants.analysis import rdp

        if not any(self._steps.values()):
            return 0.0
        cost = sum(steps * _rdp_of_a_step(each) for each, steps in self._steps.items())
        with warnings.catch_warnings():
            # That the best order lies at an end of the range makes the bound looser, never wrong.
            warnings.simplefilter("ignore")
            return max(0.0, float(rdp.get_privacy_spent(orders=_orders(), rdp=cost, delta=delta)[0]))
