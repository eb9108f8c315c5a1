"""Reduce gradients over a slow link, in fewer bytes."""
