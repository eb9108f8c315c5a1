"""The built-in task `text`: train or fine-tune a causal language model on text files.

`files` reads the text, `tokens` turns it into ids, `store` keeps those, and `task` holds the task.
"""

from oarlock.tasks.gpt import GPT
from oarlock.tasks.text.files import read_splits
from oarlock.tasks.text.task import HELD_OUT, Text
from oarlock.tasks.text.tokens import IGNORED, Ids, byte_ids, token_ids
from oarlock.tasks.text.windows import Windows

__all__ = ["GPT", "HELD_OUT", "IGNORED", "Ids", "Text", "Windows", "byte_ids", "read_splits", "token_ids"]
