"""Record where a run's task and callbacks came from, and decide whether such a record may be followed.

The record may be a stranger's, so it counts only for a file outside the run's folder that has the recorded hash.
"""

import ast
import hashlib
import importlib.util
import sys
from pathlib import Path

from pydantic import BaseModel

from oarlock.launch.import_guard import is_inside


class Untrusted(Exception):
    """Its text says why recorded code is not loaded."""


class Code(BaseModel):
    """What `file.py:name` or `module:name` meant when the run began."""

    file: Path
    sha256: str
    name: str = ""
    module: str | None = None
    """Set if it has to be imported by this name, as a package's module has."""

    @classmethod
    def of(cls, spec: str) -> "Code | None":
        """None if it is in no source file. A module must be imported already."""
        place, name = parts_of(spec)
        module = None if place.endswith(".py") else place
        file = getattr(sys.modules.get(module), "__file__", None) if module else place
        if not (file and (path := Path(file).expanduser().resolve()).suffix == ".py" and path.is_file()):
            return None
        try:
            return cls(file=path, sha256=_digest(path), name=name, module=module)
        except Untrusted:
            return None

    def trusted(self, folder: Path) -> str:
        """How to name this code from any directory. Raises `Untrusted` unless the run in `folder` may load it."""
        file = self.file
        if file.suffix != ".py" or not (self.name.isidentifier() or not self.name) or not file.is_file():
            raise Untrusted(f"{file} is not there")
        if is_inside(file, folder):
            raise Untrusted(f"{file} lies in the run's folder, from which no code is loaded")
        # Through a link or a relative path, a stranger could reach files that came along with the folder.
        if file.resolve() != file:
            raise Untrusted(f"{file} is now reached through a link or a relative path")
        if _digest(file) != self.sha256:
            raise Untrusted(f"{file} has changed since the run began")
        place = self._importable(self.module) if self.module else str(file)
        return f"{place}:{self.name}" if self.name else place

    def _importable(self, module: str) -> str:
        """Make `module` lead to the file, with no import on the way."""
        words = module.split(".")
        place = self.file.parent if self.file.name == "__init__.py" else self.file.with_suffix("")
        if all(map(str.isidentifier, words)) and list(place.parts[-len(words) :]) == words:
            root = place.parents[len(words) - 1]
            if str(root) not in sys.path:
                sys.path.append(str(root))
            # A package of the same name would be imported in place of the file.
            is_shadowed = self.file.name != "__init__.py" and (place / "__init__.py").exists()
            if not is_shadowed and any(
                is_inside(each, root / words[0]) or each == self.file for each in _places(words[0])
            ):
                return module
        raise Untrusted(f"the module {module} is no longer {self.file}")


def _places(top_level: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # imported already, without a spec
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(each).resolve() for each in places if each][:1]


def parts_of(spec: str) -> tuple[str, str]:
    """The file or module, and the name in it, which may be empty."""
    place, colon, name = spec.rpartition(":")
    return (place, name) if colon and not spec.endswith(".py") else (spec, "")


def spec_of(kind: type) -> str | None:
    """How the command line would name a class. None if importing cannot give it, or would train again."""
    module = sys.modules.get(kind.__module__)
    if getattr(module, kind.__name__, None) is not kind or not (file := getattr(module, "__file__", None)):
        return None
    if kind.__module__ in ("__main__", "__mp_main__"):
        return f"{file}:{kind.__name__}" if _has_main_guard(Path(file)) else None
    return f"{kind.__module__ if getattr(module, '__package__', '') else file}:{kind.__name__}"


def _has_main_guard(script: Path) -> bool:
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    return any(isinstance(each, ast.If) and "'__main__'" in ast.unparse(each.test) for each in statements)


def _digest(file: Path) -> str:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise Untrusted(f"{file} cannot be read ({error.strerror})") from None
