"""Secure aggregation, after Bonawitz et al. (2017): the coordinator learns only the weighted sum of the updates.

Silos first announce signed public keys; those that do are the cohort. Three phases follow:

- share: each silo sends the others encrypted Shamir shares of its seed and of its mask key.
- mask: each uploads its update under a mask from its own seed, and pairwise masks that cancel in the sum. Those
  that do are the survivors.
- unmask: survivors reveal shares of each survivor's seed, and of the mask key of each silo that dropped out.
"""
