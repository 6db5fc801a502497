"""Draws docs/performance.svg from the first table of docs/performance.md, so that the figures stand in one place."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
LABEL_WIDTH, PIXELS_PER_DOUBLING, ROW_HEIGHT, LOWEST, HIGHEST = 400, 56, 24, 0.5, 64


def speed_ups() -> list[tuple[str, float, float, bool]]:
    """Each row's work, speed-up and target, and whether it marks a miss."""
    table = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    rows = [([cell.strip(" *") for cell in line.split("|")[1:-1]], "**" in line) for line in table.splitlines()[2:]]
    return [(row[0].replace("`", ""), float(row[2]), float(row[4]), misses) for row, misses in rows]


def x_of(ratio: float) -> int:
    return round(LABEL_WIDTH + PIXELS_PER_DOUBLING * math.log2(ratio / LOWEST))


def main() -> None:
    rows = speed_ups()
    width, bottom = x_of(HIGHEST) + 20, ROW_HEIGHT * (len(rows) + 1)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="20" y="16">Speed-up over the peer. Black is the target; orange misses it somewhere.</text>',
    ]
    for tick in (2**power for power in range(int(math.log2(HIGHEST)) + 1)):
        shapes.append(f'<path d="M{x_of(tick)} {ROW_HEIGHT}V{bottom}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x_of(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for index, (work, ratio, target, misses) in enumerate(rows, start=1):
        top, colour = ROW_HEIGHT * index, "#e08a1e" if misses else "#3b7dd8"
        shapes.append(f'<text x="{LABEL_WIDTH - 8}" y="{top + 16}" text-anchor="end">{escape(work)}</text>')
        shapes.append(f'<path d="M{x_of(LOWEST)} {top + 12}H{x_of(ratio)}" stroke="{colour}" stroke-width="14"/>')
        shapes.append(f'<path d="M{x_of(target)} {top + 2}v20" stroke="black" stroke-width="2"/>')
    size = f'width="{width}" height="{bottom + ROW_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "performance.svg").write_text("\n".join([opening, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
