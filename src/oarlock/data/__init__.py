"""Load a task's data, so that each step has the same samples on any number of ranks.

`order` splits an epoch into steps and micro-batches. A loader (`MapLoader`, `PoissonLoader` or `StreamLoader`)
gives micro-batch i to data-parallel rank i mod n, or by unequal `shares`, and yields one `Batch` for each step.
"""
