"""Write reference.md from the code: python docs/write_reference.py"""

import dataclasses
import inspect
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from oarlock.cli.commands import app
from oarlock.cli.flags import TITLES, choices_of
from oarlock.config.resolve import aliases_of, flag, names

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    "oarlock",
    "oarlock.metrics",
    "oarlock.fed",
    "oarlock.compat.fedml",
    "oarlock.compat.keras",
    "oarlock.compat.lightning",
)
TABLED_ELSEWHERE = {
    "Task": "[Tasks](tasks.md) has its methods.",
    "LightningTask": "See [Migration](migration.md).",
}
OPENING = """# Reference

[Commands](#commands), [settings](#settings) and [Python](#python).
A command's `--help` lists its common settings, and `oarlock COMMAND --help-all` all that this page has.
`python docs/write_reference.py` writes this page from the code.
"""
OF_SETTINGS = """## Settings

In a [settings file](training.md#settings) and in Python, `--batch-size` is `batch_size`. A switch is turned off as in
`--no-shuffle`. A task's `defaults()` win over the defaults here. Where a setting has two names, either works in all of
these places; the first is the one that runs store.
"""


def table(heading, rows):
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:], ""])


def summary(text):
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())


def codes(words):
    return ", ".join(f"`{word}`" for word in words)


def default_and_meaning(value, description):
    """A default that depends on other things is the description's sentence `Default: ...`."""
    text = summary(description)
    if stated := re.search(r"Default: (.+?)\.(?: |$)", text):
        return stated[1], text.replace(stated[0], "").strip()
    if isinstance(value, bool):
        return "on" if value else "off", text
    return f"{value:g}" if isinstance(value, float) else "" if value in (None, {}) else str(value), text


def commands(group=app, prefix=""):
    """Each command's name, its help, and the arguments that its --help-all shows."""
    for name in sorted((name for name in group if name[0] != "-"), key=lambda name: group[name].sort_key):
        if (command := group[name]).default_command is None:
            yield from commands(command, f"{name} ")
        else:
            arguments = command.assemble_argument_collection(parse_docstring=True)
            yield prefix + name, command.help, [each for each in arguments if each.show]


def is_setting(argument):
    return any(group.name in TITLES.values() for group in argument.parameter.group)


def of_commands():
    jobs, options = [], []
    for name, text, arguments in commands():
        words = ["oarlock", name]
        for argument in (each for each in arguments if not is_setting(each)):
            field = argument.field_info
            if field.kind is field.VAR_POSITIONAL:
                words.append("...")
                continue
            if field.kind is not field.POSITIONAL_ONLY:
                default = None if argument.required else field.default
                meaning = default_and_meaning(default, argument.parameter.help)
                options.append([f"`{name}`", f"`{argument.name}`", *meaning])
            if field.kind is field.KEYWORD_ONLY:
                words += [argument.name, field.name.upper()] * argument.required
            else:
                words.append(field.name.upper() if argument.required else f"[{field.name.upper()}]")
        jobs.append([f"`{' '.join(words)}`", summary(text)])
    return [
        "## Commands\n",
        table(["Command", "Job"], jobs),
        "These options are not settings, and so have no key in a file.\n",
        table(["Command", "Option", "Default", "Meaning"], options),
    ]


def takers_of(section, settings_by_command):
    every, alike = list(section.model_fields), defaultdict(list)
    for command, settings in settings_by_command.items():
        if taken := tuple(name for name in every if name in settings):
            alike[taken].append(command)
    lines = []
    for taken, takers in sorted(alike.items(), key=lambda item: -len(item[0])):
        left = [name for name in every if name not in taken]
        which = f"only {codes(map(flag, taken))}"
        if len(left) < len(taken):
            which = f"all but {codes(map(flag, left))}" if left else "all"
        lines.append(f"- {codes(takers)}: {which}\n")
    return "".join(lines)


def of_settings():
    by_command = {
        name: {each.field_info.name for each in arguments if is_setting(each)}
        for name, _, arguments in commands()
    }
    parts = [OF_SETTINGS]
    for section in sorted(TITLES, key=lambda section: not names(section) <= by_command["train"]):
        rows = []
        for name, field in section.model_fields.items():
            default, meaning = default_and_meaning(field.default, field.description)
            choices = f" One of {codes(known)}." if (known := choices_of(field.annotation)) else ""
            negation = [f"no_{name}"] if field.annotation is bool else []
            rows.append([codes(map(flag, [name, *aliases_of(name), *negation])), default, meaning + choices])
        heading = ["Setting", "Default", "Meaning"]
        parts += [f"### {TITLES[section]}\n", takers_of(section, by_command), table(heading, rows)]
    return parts


def call_of(name, function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return f"`{name}{inspect.Signature(bare)}`"


def rows_of(name, thing):
    meaning = f"{summary(thing.__doc__)} {TABLED_ELSEWHERE.get(name, '')}".strip()
    if inspect.isfunction(thing):
        return [[call_of(name, thing), meaning]]
    if issubclass(thing, Exception):
        return [[f"`{name}`", f"{meaning} Exit code {thing.exit_code}."]]
    is_record = dataclasses.is_dataclass(thing)
    if is_record:
        meaning = "" if meaning.startswith(f"{name}(") else f"{meaning} "
        meaning += f"Fields: {codes(field.name for field in dataclasses.fields(thing))}."
    ours = [kind for kind in reversed(thing.__mro__) if kind.__module__.startswith("oarlock")]
    members = {key: member for kind in ours for key, member in vars(kind).items()}
    attributes = [key for kind in ours if not is_record for key in inspect.get_annotations(kind)]
    attributes += [key for key, member in members.items() if isinstance(member, property)]
    attributes = [key for key in attributes if key[0] != "_"]
    meaning += f" Attributes: {codes(attributes)}." if attributes else ""
    methods = {
        key: member
        for key, member in members.items()
        if inspect.isfunction(member) and key[0] != "_" and name not in TABLED_ELSEWHERE
    }
    undescribed = [call_of(key, method) for key, method in methods.items() if not method.__doc__]
    meaning += f" Methods: {', '.join(undescribed)}." if undescribed else ""
    return [
        [call_of(name, thing) if "__init__" in members and not is_record else f"`{name}`", meaning],
        *(
            [call_of(f"{name}.{key}", each), summary(each.__doc__)]
            for key, each in methods.items()
            if each.__doc__
        ),
    ]


def of_python():
    calls = codes(import_module("oarlock.comm").__all__)
    parts = ["## Python\n"]
    for module in map(import_module, MODULES):
        public = {name: getattr(module, name) for name in module.__all__}
        rows = [row for name, thing in public.items() if callable(thing) for row in rows_of(name, thing)]
        parts += [
            f"### {module.__name__}\n",
            summary(module.__doc__) + "\n",
            table(["Name", "Meaning"], rows),
        ]
    return [*parts, "### oarlock.comm\n", f"[Collectives](collectives.md#calls) describes {calls}.\n"]


def text():
    return "\n".join([OPENING, *of_commands(), *of_settings(), *of_python()])


if __name__ == "__main__":
    PAGE.write_text(text())
