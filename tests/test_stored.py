"""What users stored with a released Oarlock opens whole. stored/write.py wrote these files with each release's code.

If one of these tests fails, mend the code, never the files. The stored certificates and invites last a century, since
write.py lengthens their lives, so none of them needs renewing.
"""

import json
import shutil
from pathlib import Path

import pytest
from federations import Federation, free_port
from harness import command_in_background, difference, final_weights
from safetensors.torch import load_file

from oarlock import cli
from oarlock.checkpoint.tensor_files import read_whole
from oarlock.checkpoint.weights import open_weights
from oarlock.federation.coordinator import check_results
from oarlock.federation.pki import certificates, membership
from oarlock.federation.pki.roster import Roster

STORED = Path(__file__).parent / "stored"
TASK = "stored_task:Waves"


def each_stored(pattern):
    found = sorted(path.relative_to(STORED).with_suffix("").as_posix() for path in STORED.glob(pattern))
    assert found
    return pytest.mark.parametrize("name", found, indirect=True)


@pytest.fixture
def name(request, monkeypatch):
    """Copy a release's files to the scratch folder, and return the name of one run or federation in it."""
    release, name = request.param.split("/")
    shutil.copytree(STORED / release, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(STORED)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return name


class StoredFederation(Federation):
    """Listens on a port that is free now, in place of the stored one."""

    def __init__(self, folder):
        self.folder, self.port, self.processes = Path(folder), free_port(), []
        for invite in self.folder.glob("invites/*.json"):
            self.change_invite(invite.stem, port=self.port)

    def serve(self):
        flags = {"rounds": 3, "listen": f"127.0.0.1:{self.port}"}
        return self._start("coordinator", ["serve", self.folder, TASK], flags)

    def join(self, silo, site):
        flags = {"output_dir": f"{self.folder}-{silo}", "set": {"site": site}}
        return self._start(silo, ["join", self.invite(silo), TASK], flags)


@pytest.fixture
def federation(name):
    yield (made := StoredFederation(name))
    made.close()


@pytest.fixture
def resume(name, capfd):
    def resume(*words):
        process = command_in_background("train", *words, "--output-dir", name, "--resume")
        process.join()
        printed = "".join(capfd.readouterr())
        # A run that skipped the checkpoint and began afresh would end at the same weights.
        assert process.exitcode == 0 and f"Resuming from {name}/checkpoints/step-5" in printed, printed
        return final_weights(name)

    return resume


@each_stored("*/run*.yaml")
def test_a_run_resumes_from_its_settings_file_to_the_weights_of_its_release(name, resume):
    assert difference(resume(f"{name}.yaml"), load_file(f"{name}.safetensors")) < 1e-9


@each_stored("*/run.yaml")
def test_a_sharded_run_resumes_in_one_process_with_the_settings_that_it_saved(name, resume):
    weights = resume(TASK, "--steps", 11, "--nproc", 1)
    assert difference(weights, load_file(f"{name}.safetensors")) < 1e-9


@each_stored("*/federation*.yaml")
def test_a_federation_and_its_silos_go_on_to_the_weights_of_their_release(name, federation):
    (first,) = federation.rounds()
    federation.serve(), federation.join("a", 0), federation.join("b", 1)
    assert difference(federation.finish(), load_file(f"{name}.safetensors")) < 1e-9
    assert federation.rounds()[0] == first and len(federation.rounds()) == 3
    assert len(federation.audit("enrolled")) == 2


@each_stored("*/federation.yaml")
def test_an_unused_invite_still_admits_its_silo(federation):
    federation.serve()
    transport = federation.transport("late")
    transport.authenticate()
    assert transport.ask("plan", {})["rounds"] == 3
    transport.disconnect()


def is_within(stored, read):
    """A later release may add fields."""
    if isinstance(stored, dict):
        return all(key in read and is_within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_within, stored, read))
    return stored == read


@pytest.mark.unit
@each_stored("*/mqtt")
def test_an_mqtt_roster_and_invite_open_with_all_their_fields(name):
    roster, invite = Roster(name), membership.read_invite("mqtt/invites/a.json")
    for path, read in (("mqtt/federation.json", roster.current()), ("mqtt/invites/a.json", invite)):
        stored = json.loads(Path(path).read_text())
        assert stored.pop("format") >= 2 and is_within(stored, read.model_dump())
        assert read.mqtt.broker_address() == ("broker.invalid", 8884)
        assert read.mqtt.bucket_parts() == ("https://s3.invalid:9000", "models", "trial/")
        assert read.mqtt.region == "eu-west-1" and "BEGIN CERTIFICATE" in read.mqtt.ca
    assert roster.expected() == ["a"] and roster.current().silos["b"].revoked
    request = certificates.request_for(certificates.new_key(Path("key.pem")))
    assert roster.identify(certificates.as_der(roster.enrol("a", invite.token, request))) == "a"


@pytest.mark.unit
@each_stored("*/check.json")
def test_a_data_check_opens_with_all_its_fields_and_gives_its_findings_and_pooled_statistics(name):
    stored, read = json.loads(Path("check.json").read_text()), check_results.read(Path())
    assert stored.pop("format") == 1 and is_within(stored, read.model_dump())
    shown = read.view()
    assert ["train class 1", "<5", "<5", "withheld", "2+"] in shown["table"]
    assert [each["is_fault"] for each in shown["findings"] if "1,000 times" in each["text"]] == [True]
    assert [each["silo"] for each in shown["findings"] if "--most-rounds 3" in each["text"]] == ["c"]
    (dose,) = (each for each in read.pooled().columns if each.name == "dose")
    assert dose.mean == pytest.approx((29.5 + 29_500) / 2)


def test_a_checkpoint_and_a_weights_file_that_name_their_frozen_weights_open():
    """Of format 2. It is Waves with a frozen first layer, after one step."""
    shutil.copytree(STORED / "references", ".", dirs_exist_ok=True)
    base = load_file("base.safetensors")
    assert cli.run(["export", "step-1", "a.safetensors"]) == 0
    stored = open_weights(Path("adapter.safetensors")).tensors
    whole = {key: read_whole(stored, key) for key in stored.specs}
    assert difference(whole, load_file("a.safetensors")) == 0 and whole["0.weight"].equal(base["0.weight"])
    assert whole.keys() == base.keys() != load_file("adapter.safetensors").keys()
