"""Show a run to people: as `fed status` text, as the status page, and as `fed report`'s file.

All three read only what `coordinator.status.status` returns. `results`, `baselines` and `oversight` turn that into
sentences and tables (`blocks`), so the three say the same; `sections` and `curves` turn those into HTML.
"""

from oarlock.federation.report.document import report

__all__ = ["report"]
