"""What a silo's loop needs of whatever trains: a `Task` on any number of ranks, an `ArraySilo`, or FedML's classes.

The loop runs in a thread of rank 0, and calls its learner through `remote.proxy`. Weights come and go as the paths
of safetensors files.
"""

from typing import Literal, Protocol

from pydantic import BaseModel

from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import JoinRequest, Metrics, TrainResult
from oarlock.federation.statistics.messages import DataStatistics

UPDATE, LOCAL = "update.safetensors", "local.safetensors"
Files = dict[str, str]
"""The "frozen", the "model" and any "local" tensors, which together are a whole model."""
Role = Literal["train", "evaluate", "train alone"]


class Prepared(BaseModel):
    join: JoinRequest
    scores: bool
    """Whether there is validation data."""
    sampling: tuple[float, int] | None = None
    """DP-SGD's sampling rate, and its steps in a round."""


class RunLearner(Protocol):
    """Trains and evaluates for one `RunConfig`."""

    def describe(self) -> Prepared: ...

    def write_frozen(self, path: str) -> bool:
        """Write the task's own frozen weights as the coordinator would. False if it has none, or has trained."""

    def score(self, files: Files) -> Metrics | None:
        """Evaluate a model on the validation data."""

    def train(
        self, files: Files, number: int, before: str | None, folder: str, is_dry: bool = False
    ) -> TrainResult:
        """Train round `number` from the model in `files`, or only one step if it `is_dry`.

        `before` is the folder of the last round in which this silo's update counted. `UPDATE`, `LOCAL` and the state
        that the next round starts from are written into `folder`.
        """

    def publish(self, files: Files, path: str, notes: dict[str, str]) -> None:
        """Export a final model."""

    def close(self) -> None: ...


class Learner(RunLearner, Protocol):
    def prepare(self, run_config: RunConfig, role: Role) -> Prepared:
        """Build the model and the loaders, unless they are built already. The other calls are for this run."""

    def survey(self, seed: int, role: Role) -> DataStatistics | None:
        """Measure the data, with nothing withheld yet."""
