"""Gradient compression: all-reduce over a slow link in fewer bytes. Start with `compressor.py`."""
