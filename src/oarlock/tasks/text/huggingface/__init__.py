"""Hugging Face language models for the text task. Import its modules late: they need the extra."""
