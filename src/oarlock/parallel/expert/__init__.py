"""Mixtures of experts: expert parallelism, and the load of the experts in any layout."""
