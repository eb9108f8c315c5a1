"""The command. Its docstring is its `--help`."""

from pathlib import Path

from oarlock.errors import BadInput


def compare(run: Path, /, *runs: Path, output: Path = Path("compare.html")) -> None:
    """Show runs side by side: the settings that differ, the best and last figures, speed and memory.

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
    try:
        if output.exists() and not output.read_bytes().startswith(page.SIGNATURE.encode()):
            raise BadInput(f"{output} is not an earlier comparison, and would be lost; give another --output")
        table.show(read)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page.html(read).encode())
    except OSError as error:
        raise BadInput(f"cannot write {output}: {error.strerror}; give another --output") from None
    print(f"Curves: {output}")
