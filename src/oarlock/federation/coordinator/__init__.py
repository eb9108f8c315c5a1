"""The coordinator: it runs the rounds, and sees named tensors only."""
