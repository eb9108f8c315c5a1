"""Read FedML's YAML files as FedML does: sections are flattened, and the last key of a name wins."""

from pathlib import Path
from typing import Any

from oarlock.config import files
from oarlock.errors import BadInput

_SECTIONS = {"common_args", "train_args", "data_args", "model_args"}
OF_OWN_FILES = ("server_config_path", "client_silo_config_paths", "data_silo_config")


def is_one(path: Path) -> bool:
    """Return whether the file is a FedML configuration, and not an Oarlock settings file."""
    content = files.parse(path)
    return isinstance(content, dict) and "task" not in content and bool(_SECTIONS & content.keys())


def _flat(path: Path, remarks: list[str]) -> dict[str, Any]:
    content, flat = files.parse(path), dict[str, Any]()
    if not isinstance(content, dict) or not all(isinstance(each, dict | None) for each in content.values()):
        raise BadInput(
            f"{path} should hold sections such as train_args:, each with its keys indented below it"
        )
    for section, keys in content.items():
        for key, value in (keys or {}).items():
            if flat.get(str(key), value) != value:
                remarks.append(f"{section}.{key} replaces an earlier {key}, as it does in FedML")
            flat[str(key)] = value
    return flat


def beside(config: Path, named: Any) -> Path | None:
    """Find a file that `config` names. FedML's paths are relative to the current folder, usually one above it."""
    folder = config.resolve().parent
    places = (start / Path(str(named)).expanduser() for start in (Path(), folder.parent, folder))
    return next((place for place in places if place.is_file()), None)


def keys_of(config: Path, rank: int | None, remarks: list[str]) -> dict[str, Any]:
    """Return the flat keys, overlaid with this rank's own files. 0 is the coordinator; silos count from 1."""
    flat = _flat(config, remarks)
    wanted = [("server_config_path", flat.get("server_config_path"))] if rank == 0 else []
    for key in OF_OWN_FILES[1:]:
        if rank and (listed := flat.get(key)):
            if not isinstance(listed, list) or rank > len(listed):
                raise BadInput(f"{config}: {key} has no entry for --rank {rank}; silos count from 1")
            wanted.append((key, listed[rank - 1]))
    for key, named in (each for each in wanted if each[1]):
        if (path := beside(config, named)) is None:
            raise BadInput(
                f"{config}: {key} names {named}, which is not there; run from the folder that it starts from"
            )
        flat |= _flat(path, remarks)
    return flat


def own_keys(config: Path, rank: int | None) -> dict[str, Any]:
    """Return the keys that this rank's own files change."""
    base = _flat(config, [])
    return {key: value for key, value in keys_of(config, rank, []).items() if value != base.get(key)}


def changes_by_file(config: Path) -> dict[str, set[str]]:
    """Return the keys that each rank's own file changes. Files that are not on this machine are skipped."""
    base, changes = _flat(config, []), {}
    for listed in filter(None, map(base.get, OF_OWN_FILES)):
        for named in listed if isinstance(listed, list) else [listed]:
            if str(named) not in changes and (path := beside(config, named)):
                changes[str(named)] = {
                    key for key, value in _flat(path, []).items() if value != base.get(key)
                }
    return changes


def mapped_processes(config: Path, flat: dict[str, Any]) -> int | None:
    """Count the processes on a silo's first host, from its GPU mapping file."""
    if (path := beside(config, flat.get("gpu_mapping_file"))) is None:
        return None
    try:
        return int(sum(next(iter(files.parse(path)[flat["gpu_mapping_key"]].values())))) or None
    except (KeyError, TypeError, AttributeError, StopIteration):
        return None
