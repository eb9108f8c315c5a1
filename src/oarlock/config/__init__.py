"""Settings: their definitions, the files that hold them, and how layers of them combine.

Nothing here imports torch.
"""
