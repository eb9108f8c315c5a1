"""Start a job's ranks, and report how they ended.

Read `api.py` first: it resolves the task and the settings. `launcher.py` then chooses how to start the ranks
(`local.py`, `ssh.py` or `elastic/`), and each rank runs a function from `entry_points.py`.
"""
