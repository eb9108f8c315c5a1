"""Jobs of several nodes, and jobs that restart, in the manner of torchelastic.

Each node runs an agent (`agent.py`). One agent also hosts the rendezvous server (`server.py`), whose state machine
(`rendezvous.py`) decides which nodes run and when they restart. They talk in JSON over TCP (`connection.py`).
"""
