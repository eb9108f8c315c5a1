"""The ways of running a batch's micro-batches: in order, through a pipeline, on towers, or sample by sample."""
