"""Let the coordinator's task take its preprocessing from the pooled statistics. Of the built-in ones, `table` does."""

from oarlock.federation.statistics.messages import DataStatistics


def needs_statistics(task: object) -> bool:
    """Whether the task cannot build its model until `fit` has run."""
    ask = getattr(type(task), "_needs_statistics", None)
    return bool(ask and ask(task))


def fit(task: object, pooled: DataStatistics) -> None:
    """Fit a fresh task's preprocessing to the statistics. A state that is loaded afterwards replaces the result."""
    if take := getattr(type(task), "_fit_to_statistics", None):
        take(task, pooled.model_dump())
