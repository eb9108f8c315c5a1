"""A CUDA stream and its events, simulated."""

from types import SimpleNamespace

import torch


def simulated_stream(monkeypatch):
    """A test queues work by adding to `milliseconds`. The GPU has passed the events up to `done`."""
    stream = SimpleNamespace(milliseconds=0, done=0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, on):
            self.at = on.milliseconds

        def query(self):
            return self.at <= stream.done

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    return stream
