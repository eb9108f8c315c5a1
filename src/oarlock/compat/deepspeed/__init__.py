"""Read a DeepSpeed configuration as Oarlock's settings."""
