"""Accuracy, F1 and AUC, for a task's `metrics()` to return."""
