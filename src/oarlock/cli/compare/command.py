"""The command. Its docstring is its `--help`."""

from pathlib import Path

from oarlock import markup


def compare(run: Path, /, *runs: Path, output: Path = Path("compare.html")) -> None:
    """Compare runs: their settings, metrics, speed and memory.

    Parameters
    ----------
    run
        The folder of a run or a federation, finished or not.
    runs
        More such folders.
    output
        The HTML file to write, with the same table and the curves.
    """
    from oarlock.cli.compare import page, table
    from oarlock.cli.compare.runs import read_all

    read = read_all([folder.expanduser() for folder in (run, *runs)])
    output = output.expanduser()
    markup.save(output, page.html(read), "oarlock compare")
    table.show(read)
    print(f"Curves: {output}")
