"""The summary of a silo's data. Field names are the wire format, and None stands for what is withheld."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from oarlock.config.federation import Disclosure
from oarlock.federation.protocol import Text, Unsigned

MOST_COLUMNS, MOST_NAMES, LARGEST = 50_000, 10_000, 1e100

Kind = Literal["number", "category", "empty", "id", "date", "text", "mixed"]
"""Only a pooled column is "mixed": numbers at one silo, and words at another."""
Count = Unsigned | Literal["few", "many"] | None
""""few" is from 1 to `least` - 1. "many" is `least` or more, and hidden so that no subtraction gives a "few"."""
Counts = Annotated[dict[Text, Count], Field(max_length=MOST_NAMES)]


class Column(BaseModel):
    """A table's column, an image's channel, or another input."""

    name: Text
    kind: Kind
    count: Count = None
    """The samples that have a value."""
    missing: Count = None
    zeros: Count = None
    mean: Annotated[float, Field(ge=-LARGEST, le=LARGEST)] | None = None
    spread: Annotated[float, Field(ge=0, le=LARGEST)] | None = None
    """The standard deviation, without Bessel's correction."""
    categories: Counts = {}
    """Also of a table's column of a few whole numbers, which may stand for categories."""
    unnamed: Count = None
    """The samples of categories that are too rare to name."""
    rarest: Unsigned | None = None
    """The smallest count that mean and standard deviation reveal, as in a 0/1 column. `disclosed` drops it."""


class Split(BaseModel):
    samples: Count = None
    """0 if there is no such split. None also for a stream that was not read to its end."""
    measured: Count = None
    """If the classes were counted in only some of the samples, in how many."""
    classes: Counts = {}
    unlabelled: Count = None


class DataStatistics(BaseModel):
    format: Literal[1] = 1
    level: Disclosure = "all"
    least: Unsigned = 0
    """Smaller counts are suppressed."""
    train: Split | None = None
    """None at a site that only evaluates."""
    val: Split | None = None
    rows: Count = None
    """The samples that `columns` and `target` describe: training samples, if there are any."""
    is_sample: bool = False
    """Whether those are only some of the split."""
    columns: Annotated[list[Column], Field(max_length=MOST_COLUMNS)] = []
    target: Column | None = None
    """If it is a number, and not classes."""
