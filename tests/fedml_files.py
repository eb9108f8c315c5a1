"""Write FedML's configuration files, and convert them."""

from pathlib import Path

import yaml

from oarlock import cli

EXAMPLES = Path(__file__).parents[1] / "examples"


def config(path="fedml.yaml", **sections):
    content = yaml.safe_load((EXAMPLES / "fedml_config.yaml").read_text())
    for section, keys in sections.items():
        content[section] = content.get(section, {}) | keys
    Path(path).write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def converted(capfd, *words):
    code, (out, err) = cli.run(["convert", *map(str, words)]), capfd.readouterr()
    return yaml.safe_load(out) if code == 0 else code, err
