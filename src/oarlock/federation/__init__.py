"""Cross-silo federated learning: one coordinator, and silos that train on data that they cannot share.

In each round the silos fetch the global model, train it locally and upload their updates, and the coordinator
aggregates those into the next global model. Read protocol.py for the messages, then silo/loop.py,
coordinator/service.py and coordinator/loop.py.

`coordinator` and `silo` do not import each other; what both need is in the modules beside them.
"""
