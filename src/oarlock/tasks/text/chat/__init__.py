"""The built-in task `chat`: fine-tune a Hugging Face model on conversations, or on preferences between answers.

`formats` reads the records, `template` finds the assistant's tokens, `samples` stores them, and `task` trains on them.
"""
