"""A back end for CPU ranks on one host, which reduce through shared memory.

It needs Linux, and is not chosen elsewhere.
"""
