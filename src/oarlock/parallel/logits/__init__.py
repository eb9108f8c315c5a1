"""Logits on demand: a language model's loss, accuracy and log-probabilities without its whole tensor of logits.

`head.py` makes the model's head return a lazy tensor (`lazy.py`), `rules.py` records what the model and the task do
with it, and `chunks.py` computes the result from a chunk of tokens at a time. Under `tp`, each rank keeps its
slice of the vocabulary (`vocabulary.py`); under `cp`, it takes its part of the tokens (`call.py`).
"""
