"""Secure aggregation, after Bonawitz et al. (2017): the coordinator learns only the weighted sum of the updates."""
