"""The federated algorithms. Each is a `Strategy`, with its coordinator side and its silo side in one file."""
