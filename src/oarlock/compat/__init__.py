"""Bring work over from other tools: configs of DeepSpeed, FedML, Trainer and TRL, and Lightning and Keras models."""
