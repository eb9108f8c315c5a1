"""Estimate each layout's memory, traffic and step time, before any machine is rented.

`dry_run` traces a task into a `Workload`; `hardware` and `microbenchmarks` describe the machines; `stage` divides the
workload as a layout does; `memory` and `costs` estimate that layout; and `search` tries every layout and chooses one.
"""
