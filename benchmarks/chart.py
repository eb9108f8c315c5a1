"""Draw the README's chart from the tables of docs/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
# A label, and where its ratio stands: the first cell of a row, and a column.
BARS = [
    ("Data parallel, ResNet: stock DDP", "Stock DDP", 2),
    ("Data parallel, GPT: stock DDP", "Stock DDP", 5),
    ("zero=3, ResNet: stock FSDP2", "`zero=3`", 1),
    ("zero=3, GPT: stock FSDP2", "`zero=3`", 3),
    ("zero=3, ResNet: DeepSpeed", "`zero=3`", 2),
    ("zero=3, GPT: DeepSpeed", "`zero=3`", 4),
    ("tp=2, GPT: stock PyTorch", "`tp=2`", 2),
    ("pp=2, GPT: stock PyTorch", "`pp=2`", 2),
    ("One process, CNN: a plain loop", "A `TensorDataset`", 1),
    ("Federation round: Flower", "Flower", 2),
    ("Federation round: NVFlare", "NVFlare", 2),
]
LEFT, UNIT, TOP, ROW = 250, 100, 40, 24


def ratio(page, first, column):
    """From the first row that begins so."""
    return float(re.search(rf"^\| {re.escape(first)} \|.*", page, re.M)[0].split("|")[column + 1].split()[0])


def chart():
    page, bottom = (DOCS / "benchmarks.md").read_text(), TOP + ROW * len(BARS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Oarlock\'s speed, as a multiple of each peer\'s (2 Zen 4 cores)</text>',
    ]
    for place, (label, *where) in enumerate(BARS):
        times, top = ratio(page, *where), TOP + ROW * place
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{times * UNIT:.0f}" height="{ROW - 6}" fill="#3b7ea1"/>',
            f'<text x="{LEFT + 6 + max(1, times) * UNIT:.0f}" y="{top + 14}">{times:.2f}</text>',
        ]
    lines += [
        f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">the same speed</text>',
    ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
