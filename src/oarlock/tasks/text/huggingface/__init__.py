"""Hugging Face models for the text task. Import these modules lazily: they need the `huggingface` extra."""
