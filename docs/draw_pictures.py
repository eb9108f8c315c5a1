"""Draw run.svg and report.png from the guides' own commands. It needs Chromium, and downloads the chat guide's model."""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent / "tests"))

import manual  # noqa: E402
from browser import Browser  # noqa: E402


def printed_by(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"PATH": path}}
    return subprocess.run(line, shell=True, check=True, text=True, **options).stdout


def draw_run():
    manual.write_files("guides/chat-model.md")
    write_data, *commands = re.split(
        r"(?<!\\)\n", manual.blocks("guides/chat-model.md", "sh")[0].text.strip()
    )
    printed_by(write_data)
    console = Console(record=True, width=124, file=io.StringIO())
    for command in commands:
        console.print(Text(f"$ {command}", "bold green"))
        output = Text(printed_by(command).rstrip())
        output.highlight_regex("⟦.*⟧", "yellow")
        console.print(output)
    # rich would have the reader's browser fetch a font.
    (DOCS / "run.svg").write_text(re.sub(r"(?s)@font-face {.*?}", "", console.export_svg(title="")))


def draw_report():
    printed_by(manual.blocks("guides/study.md", "sh")[0].text)
    with Browser() as browser:
        browser.resize(1000, 700)
        browser.open(Path("first.html").resolve().as_uri())
        (DOCS / "report.png").write_bytes(browser.screenshot())


if __name__ == "__main__":
    pictures = {"run": draw_run, "report": draw_report}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("examples").symlink_to(DOCS.parent / "examples")
        for name in sys.argv[1:] or pictures:
            pictures[name]()
