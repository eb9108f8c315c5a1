"""The ways of running a step's micro-batches."""
