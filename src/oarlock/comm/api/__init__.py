"""The public collectives, which `oarlock.comm` exports.

A call goes from `collectives.py` or `objects.py` through `consistency.py`, which compares the ranks' arguments. For
tensors, `ops.py` then builds the forward and backward functions, `autograd.py` runs them, and `functional.py` moves
the data.
"""
