"""Print what `oarlock verify` found."""

from typing import TYPE_CHECKING

from oarlock.errors import TrainingFailed

if TYPE_CHECKING:
    from oarlock.launch.verify import Verdict


def show(verdict: "Verdict") -> None:
    """Raises if the layout is off."""
    print(f"{verdict.layout} against one process, in {verdict.precision}. Largest relative differences:\n")
    print(f"{'step':>4}  {'loss':>8}  {'gradients':>9}  {'weights':>8}  furthest off")
    for step in sorted({each.step for each in verdict.differences}):
        found = [each for each in verdict.differences if each.step == step]
        loss, gradients, weights = (
            f"{max(sizes):.1e}"
            if (sizes := [each.relative for each in found if each.what.startswith(what)])
            else "-"
            for what in ("loss", "gradient", "weight")
        )
        worst = max((each for each in found if each.tensor), key=lambda each: each.relative)
        print(
            f"{step:>4}  {loss:>8}  {gradients:>9}  {weights:>8}  {worst.tensor if worst.relative else '-'}"
        )
    print(flush=True)
    if not verdict.off:
        print(f"The layout gives the one-process result, within {verdict.tolerance:g}.")
        return
    first = next((each for each in verdict.off if each.tensor), verdict.off[0])
    what = (
        f"the first parameter that is off is {first.tensor}: its {first.what}"
        if first.tensor
        else f"the {first.what}"
    )
    advice = (
        "Compression is lossy; give the --tolerance that you accept"
        if verdict.is_lossy
        else "Check the rules in splits(), and any use of the rank or of weights outside the model's own forward"
    )
    raise TrainingFailed(
        f"{verdict.layout} does not give the one-process result; {what} differs by {first.relative:.1e} at step "
        f"{first.step}, over the tolerance of {verdict.tolerance:g}. {advice}"
    )
