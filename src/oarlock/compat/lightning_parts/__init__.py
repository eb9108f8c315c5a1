"""The parts of `compat/lightning.py`. None of them imports Lightning, which the user's own file has done."""
