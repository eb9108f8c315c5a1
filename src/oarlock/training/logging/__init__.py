"""A run's output: the console, metrics.jsonl, TensorBoard, Weights & Biases, rank logs and profiles."""
