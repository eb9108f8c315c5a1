"""The built-in task `table`: classes or a number, from the columns of a CSV, TSV or Parquet file."""

from oarlock.tasks.table.task import Table

__all__ = ["Table"]
