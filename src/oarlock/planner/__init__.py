"""Estimate each layout's memory, traffic and step time, before any machine is rented.

`dry_run` traces a task into a `Workload`; `hardware` and `microbenchmarks` describe the machines; `costs`
estimates one layout from the two; and `search` tries every layout and chooses one.
"""
