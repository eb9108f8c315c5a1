"""Run what was written for FedML: its files' partitions, and classes with its methods."""
