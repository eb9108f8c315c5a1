"""A language model on text files."""

from oarlock.tasks.text.task import HELD_OUT, IGNORED, Text, Windows

__all__ = ["HELD_OUT", "IGNORED", "Text", "Windows"]
