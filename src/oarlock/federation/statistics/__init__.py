"""What silos tell of their data before training, and what the coordinator makes of it.

A silo measures its data (measure.py) and sends what its policy allows (disclosure.py). The coordinator pools the
statistics, shows them side by side and looks for a silo that stands out (compare.py), and a task may take its
preprocessing from the pooled ones (fitting.py).
"""
