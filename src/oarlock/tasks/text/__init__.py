"""The built-in task `text`: train or fine-tune a causal language model on text files.

`files` reads the text, `tokens` turns it into ids, and `task` holds the task.
"""

from oarlock.tasks.gpt import GPT
from oarlock.tasks.text.files import read_splits
from oarlock.tasks.text.task import HELD_OUT, IGNORED, Text, Windows
from oarlock.tasks.text.tokens import Ids, byte_ids, token_ids

__all__ = ["GPT", "HELD_OUT", "IGNORED", "Ids", "Text", "Windows", "byte_ids", "read_splits", "token_ids"]
