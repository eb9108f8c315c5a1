"""Context parallelism: within a model's blocks, each rank has a part of every sequence.

All else (embeddings, masks, positions, the head, the loss) runs on whole sequences on every rank, as the model's own
code expects. Each rank weighs that loss by 1/cp, and gradients are summed over the ranks like those of other samples.
"""
