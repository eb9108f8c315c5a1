"""One contract on every transport, and choosing a transport."""

import contextlib
import json
import sys
from pathlib import Path

import brokers
import pytest
import transport_contract as contract
from federations import free_port
from transport_contract import mpirun

from oarlock import cli, fed
from oarlock.federation.coordinator import listening
from oarlock.federation.pki import membership
from oarlock.federation.silo import join

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("mqtt", "mpi")]


def options_of(transport, monkeypatch):
    if transport == "https":
        return {"port": free_port()}
    brokers.services().log_in(monkeypatch)
    return brokers.services().options()


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "mpi":
        code, output = mpirun("-n", 2, sys.executable, contract.__file__, folder=folder)
        assert code == 0, output
        return json.loads((folder / "outcomes.json").read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        (invite,) = fed.init(folder / "f", contract.SILO, **options_of(request.param, patch))
        transport = join.transport_for(membership.read_invite(invite), folder)
        with listening.accepting_silos(contract.auth_in(folder / "f")), contextlib.closing(transport):
            return contract.outcomes_on(transport, folder)


@pytest.mark.parametrize("promise", [check.__name__ for check in contract.CHECKS])
@pytest.mark.parametrize("outcomes", ["https", *SLOW], indirect=True)
def test_every_transport_keeps_the_contract(outcomes, promise):
    assert not outcomes[promise], outcomes[promise]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--broker mqtt://127.0.0.1 --bucket https://127.0.0.1/models", "should be mqtts://"),
        ("--broker mqtts://me:hush@127.0.0.1 --bucket https://127.0.0.1/models", "no user or password"),
        ("--broker mqtts://127.0.0.1 --bucket http://127.0.0.1/models", "should be https://"),
        ("--broker mqtts://127.0.0.1 --bucket https://127.0.0.1", "/BUCKET"),
        ("--broker mqtts://127.0.0.1", "both --broker and --bucket"),
        ("--broker mqtts://127.0.0.1 --bucket https://127.0.0.1/models --port 1", "leave out --host"),
        ("--broker mqtts://127.0.0.1 --bucket https://127.0.0.1/models --ca-file none.pem", "cannot read"),
    ],
)
def test_init_refuses_endpoints_that_are_unsafe_or_incomplete(flags, complaint, capsys):
    assert cli.run(["fed", "init", "f", "--silos", "a", *flags.split()]) == 2
    assert complaint in (error := capsys.readouterr().err) and "hush" not in error
    assert not Path("f").exists()


@pytest.mark.unit
def test_only_files_that_an_older_version_would_misread_have_a_newer_format():
    both = brokers.authority_in(Path()).read_text() + Path("ca.key").read_text()
    Path("both.pem").write_text(both)
    fed.init("plain", "a")
    fed.init("f", "a", broker="mqtts://127.0.0.1", bucket="https://127.0.0.1/models", ca_file="both.pem")
    for folder, number in (("plain", 1), ("f", 2)):
        for path in (Path(folder, "federation.json"), fed.invite(folder, "b")):
            assert json.loads(path.read_text())["format"] == number and "PRIVATE" not in path.read_text()
    assert membership.read_invite("f/invites/b.json").mqtt.broker_address() == ("127.0.0.1", 8883)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("paho", "serve f digits", "mqtt"),
        ("boto3", "join f/invites/a.json digits", "mqtt"),
        ("mpi4py", "mpi digits", "mpi"),
    ],
)
def test_a_missing_package_names_its_extra(module, words, extra, monkeypatch, capsys):
    fed.init("f", "a", broker="mqtts://127.0.0.1", bucket="https://127.0.0.1/models")
    monkeypatch.setitem(sys.modules, module, None)
    assert cli.run(["fed", *words.split()]) == 2
    assert f"run pip install '.[{extra}]' in Oarlock's folder" in capsys.readouterr().err
