"""The coordinator: it runs the rounds, and aggregates the silos' updates as named tensors."""
