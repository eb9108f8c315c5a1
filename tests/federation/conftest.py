import pytest
from federations import Federation


@pytest.fixture(autouse=True)
def quick_pulse_and_no_proxy(monkeypatch):
    monkeypatch.setattr("oarlock.federation.coordinator.sessions.DEAD_AFTER", 3.0)
    monkeypatch.setattr("oarlock.federation.silo.join.HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr("oarlock.federation.silo.loop.IDLE_SECONDS", 0.1)
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def federation():
    made = []

    def make(silos, **options):
        made.append(Federation(silos, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
