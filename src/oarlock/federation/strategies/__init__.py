"""The federated algorithms: what the coordinator does with updates, and what silos add to their steps."""
