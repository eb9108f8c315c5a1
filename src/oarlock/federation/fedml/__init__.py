"""Run code written for FedML: its `ClientTrainer` and `ServerAggregator` classes, and its sampling of partitions."""
