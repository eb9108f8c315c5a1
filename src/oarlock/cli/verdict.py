"""Print what `oarlock verify` has found: which side differs, where first, and the likely cause."""

from oarlock.errors import TrainingFailed
from oarlock.launch.verify import Verdict
from oarlock.training.verification import Difference

_COLUMNS = {
    "loss": ("loss", "validation loss"),
    "gradients": ("gradient", "gradient norm"),
    "weights": ("weight", "frozen weight", "average"),
    "buffers": ("buffer",),
}
_OF_LAYOUT = {
    "weight": "Its gradient is right, so check the optimizer, which may have only a share of it",
    "buffer": "Check how the model updates that buffer: each rank sees only its own samples",
    "frozen weight": "Check what changes that weight in place: each rank may have only a shard of it",
    "validation loss": "Check what the model's eval() does, and what it keeps outside its state dict",
}
_OF_HALVES = {
    "buffer": "That buffer is averaged over the micro-batches, and is no mean of theirs; update it from "
    "oarlock.comm.all_gather of the samples",
}


def print_verdict(verdict: Verdict) -> None:
    """Raises `TrainingFailed` if a difference exceeds its tolerance."""
    whole, half = verdict.sizes
    print(f"{verdict.layout} against one process, in {verdict.precision}. Largest relative differences:\n")
    _print_steps(verdict.differences)
    print(f"One process against a plain PyTorch loop, on batches of {whole}: {_largest(verdict.from_plain)}")
    print(f"The same with micro-batches of {half}: {_largest(verdict.of_halves)}\n", flush=True)
    if off := verdict.over(verdict.from_plain):
        raise TrainingFailed(
            f"Oarlock's one process does not give a plain loop's result; {_first(off, verdict.plain_tolerance)}. Check "
            "the task for state that neither the model's state dict nor the optimizer's has, and for random numbers "
            "from a generator of its own; otherwise this is a fault of Oarlock's"
        )
    if off := verdict.over(verdict.differences):
        advice = _OF_LAYOUT.get(
            _cause(off).what,
            "Check the rules in splits(), any use of the rank, and state that a module keeps outside its state dict",
        )
        raise TrainingFailed(
            f"{verdict.layout} does not give the one-process result, which is a plain loop's; "
            f"{_first(off, verdict.tolerance)}. "
            + ("Compression is lossy; give the --tolerance that you accept" if verdict.is_lossy else advice)
        )
    if off := verdict.over(verdict.of_halves):
        advice = _OF_HALVES.get(
            off[0].what,
            "If the loss is a mean over tokens or other things than samples, return oarlock.Mean(total, count); if "
            "it compares samples, take them from oarlock.comm.all_gather; or give the --tolerance that you accept",
        )
        finding = (
            f"the result depends on the micro-batch size; {_first(off, verdict.plain_tolerance)}. {advice}"
        )
        if verdict.cuts_batches:
            raise TrainingFailed(f"{verdict.layout} does not give a plain loop's result, since {finding}")
        print(f"This run has one micro-batch, but {finding}.")
    print(
        f"The layout gives the one-process result, within {verdict.tolerance:g}, and that is a plain loop's."
    )


def _print_steps(differences: list[Difference]) -> None:
    print(f"step  {'  '.join(f'{title:>9}' for title in _COLUMNS)}  furthest off")
    for step in sorted({each.step for each in differences}):
        found = [each for each in differences if each.step == step]
        columns = ([each.relative for each in found if each.what in kinds] for kinds in _COLUMNS.values())
        cells = "  ".join(f"{max(sizes):9.1e}" if sizes else f"{'-':>9}" for sizes in columns)
        worst = max((each for each in found if each.tensor), key=lambda each: each.relative)
        print(f"{step:>4}  {cells}  {worst.tensor if worst.relative else '-'}")
    print()


def _largest(differences: list[Difference] | str) -> str:
    if isinstance(differences, str):
        return f"not compared, since {differences}"
    worst = max(differences, key=lambda each: each.relative)
    return f"{worst.relative:.1e}" + f", in {worst.tensor or f'the {worst.what}'}" * bool(worst.relative)


def _cause(off: list[Difference]) -> Difference:
    return next((each for each in off if each.tensor and each.step == off[0].step), off[0])


def _first(off: list[Difference], tolerance: float) -> str:
    first = _cause(off)
    if first.what == "buffer":
        what = f"the first buffer that is off is {first.tensor}: it"
    elif first.tensor:
        what = f"the first parameter that is off is {first.tensor}: its {first.what}"
    else:
        what = f"the {first.what}"
    return f"{what} differs by {first.relative:.1e} at step {first.step}, over the tolerance of {tolerance:g}"
