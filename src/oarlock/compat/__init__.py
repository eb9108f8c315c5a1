"""Bring work over from other tools: DeepSpeed's and FedML's configuration files, FedML's classes, and Keras models."""
