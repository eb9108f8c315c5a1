"""The federated algorithms. Each is a `Strategy`, with the coordinator's half and the silos' in one file."""
