"""Read the manual's pages: their code blocks, their commands and their links."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {name: ROOT / name for name in ("README.md", "CONTRIBUTING.md")}
PAGES |= {path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: Path
    lines_before: int
    text: str

    def run(self, **context):
        """The names that it defines. A traceback points at the page's own lines."""
        names = {"__name__": "manual", **context}
        exec(compile("\n" * self.lines_before + self.text, self.page, "exec"), names)
        return names


def blocks(page, language="python"):
    """Unpack all of the result, so that a new block fails its page's test until that runs it."""
    text = PAGES[page].read_text()
    return [
        Block(PAGES[page], text.count("\n", 0, found.start(2)), found[2])
        for found in _FENCED.finditer(text)
        if found[1] == language
    ]


def write_files(page):
    """Save each block that begins with its file's name, as its reader would."""
    for block in blocks(page) + blocks(page, "yaml"):
        Path(block.text.splitlines()[0].removeprefix("# ")).write_text(block.text)


def prose(path):
    return _FENCED.sub("", path.read_text())


def commands(text):
    """The words after each `oarlock` of a shell script, also behind srun, mpirun or torchrun."""
    for line in text.replace("\\\n", " ").splitlines():
        for program in line.partition(" > ")[0].split(" : "):
            if found := re.search(r"(?:^|\s)oarlock (?!import )(.*)", program):
                yield shlex.split(found[1], comments=True)


def links(path):
    return re.findall(r"\]\(([^)\s]+)\)", prose(path))


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
