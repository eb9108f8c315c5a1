"""Where a silo's final models go. No run overwrites another's."""

from pathlib import Path

from pydantic import BaseModel

from oarlock.federation import stored
from oarlock.federation.final_model import FINAL_MODEL
from oarlock.federation.plan import RunConfig

_OWNER = "silo-run.json"


class _Owner(BaseModel):
    run: str


def claim(home: Path, run_config: RunConfig) -> Path:
    """The silo's folder itself, or runs/NAME in it, as at the coordinator. If that is taken, one with the run's id."""
    run, name = run_config.run, run_config.study and run_config.study.name
    folder = home / "runs" / name if name else home
    if (folder / _OWNER).exists():
        is_free = stored.read(folder / _OWNER, _Owner, "the record of a model's run").run == run
    else:
        # Older releases did not note whose model it is.
        is_free = not (folder / FINAL_MODEL).exists() or all(
            each.name == f"run-{run}" for each in home.glob("run-*")
        )
    folder = folder if is_free else home / "runs" / f"{name or 'run'}-{run}"
    stored.write(folder / _OWNER, _Owner(run=run))
    return folder
