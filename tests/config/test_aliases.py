import json
from pathlib import Path

import pytest
from toys import Regression

import oarlock
from oarlock import cli, fed
from oarlock.cli import flags
from oarlock.cli.commands import app
from oarlock.config import files
from oarlock.config.federation import FederationSettings

PAIRS = {
    "min_loss_scale": "least_loss_scale",
    "noise_multiplier": "sample_noise",
    "max_sample_grad_norm": "sample_clip",
}
FED = ["fed serve DIR", "fed join INVITE", "fed simulate", "fed mpi"]
COMMANDS = {
    "min_loss_scale": ["train", "verify TASK", "plan", *FED],
    "noise_multiplier": ["train", *FED],
    "max_sample_grad_norm": ["train", *FED],
}
each_pair = pytest.mark.parametrize(("alias", "name"), PAIRS.items())


def flag(name):
    return "--" + name.replace("_", "-")


def settings_of(line):
    return flags.explicit(app.parse_args(line.split())[1].kwargs, FederationSettings)


@each_pair
def test_either_flag_gives_the_setting_in_every_command_that_has_it(alias, name):
    for command in COMMANDS[alias]:
        assert (
            settings_of(f"{command} {flag(alias)} 2") == settings_of(f"{command} {flag(name)} 2") == {name: 2}
        )


@each_pair
def test_an_alias_is_a_key_in_a_settings_file(alias, name):
    for key in (alias, alias.replace("_", "-")):
        Path("run.yaml").write_text(f"task: digits\n{key}: 2")
        assert files.read(Path("run.yaml")) == ("digits", {name: 2})


@each_pair
def test_both_spellings_at_once_are_refused_by_name(alias, name, capsys):
    assert cli.run(["train", flag(name), "2", flag(alias), "2"]) == 2
    assert f"{flag(name)} and {flag(alias)} are the same setting" in capsys.readouterr().err
    Path("run.yaml").write_text(f"task: digits\n{alias}: 2\n{name}: 3")
    with pytest.raises(oarlock.BadInput, match=f"run.yaml: {alias} and {name} are the same setting"):
        oarlock.train("run.yaml")
    both = {alias: 2, name: 2}
    for call in (oarlock.train, oarlock.Engine, fed.simulate):
        with pytest.raises(oarlock.BadInput, match=f"{flag(alias)} and {flag(name)} are the same setting"):
            call(Regression(), **both)
    with pytest.raises(oarlock.BadInput, match=rf"defaults\(\): {alias} and {name} are the same setting"):
        oarlock.Engine(type("Both", (Regression,), {"defaults": lambda _: both})())


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("train --noise-multiplier 0", "--noise-multiplier should be greater"),
        ("train --set noise_multiplier=1", "did you mean --noise-multiplier?"),
        ("train typo.yaml", "did you mean noise_multiplier?"),
    ],
)
def test_errors_use_the_spelling_that_was_typed(line, complaint, capsys):
    Path("typo.yaml").write_text("task: digits\nnoise_multipler: 1")
    assert cli.run(line.split()) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "fed serve", "fed simulate", "fed mpi"])
def test_help_shows_both_spellings(command, capsys):
    assert cli.run([*command.split(), "--help-all"]) == 0
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    for alias, name in PAIRS.items():
        assert flag(name) in text and f"Alias: {flag(alias)}" in text


class Private(Regression):
    def defaults(self):
        return {"noise_multiplier": 3.0, "sample_clip": 5.0}


@pytest.mark.parametrize(
    ("run", "length"), [(oarlock.train, {"steps": 1}), (fed.simulate, {"rounds": 1, "silos": 1})]
)
def test_a_run_stores_the_first_names_and_a_keyword_wins_over_either_in_defaults(run, length):
    folder = run(Private, max_sample_grad_norm=0.5, batch_size=4, **length).output_dir
    stored = "".join(json.dumps(json.loads(path.read_text())) for path in folder.rglob("*.json"))
    assert '"sample_noise": 3.0' in stored and '"sample_clip": 0.5' in stored
    assert [alias for alias in PAIRS if alias in stored] == []
