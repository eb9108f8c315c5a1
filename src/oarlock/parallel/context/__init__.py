"""Context parallelism: within a model's blocks, each rank has a part of every sequence.

Everything else (embeddings, masks, positions, the head, the loss) runs on whole sequences on every rank, as the
model's own code expects. Each rank scales that loss by 1/cp, and gradients are summed as in data parallelism.
"""
