"""Which of a built-in task's arguments the silos of a federation must agree on."""

import inspect


def compared(task: object, built_in: type, *names: str) -> list[str]:
    """Return those of `names` that the task's constructor takes, plus a subclass's new arguments except paths."""
    known, own = inspect.signature(built_in).parameters, inspect.signature(type(task)).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
    added = [
        name
        for name, each in own.items()
        if name not in known
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and "Path" not in str(each.annotation)
    ]
    return [name for name in names if passes_on or name in own] + added
