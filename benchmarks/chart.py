"""Draws the README's chart, docs/speed.svg, from the tables of layers in docs/performance.md. It measures nothing."""

import math
import pathlib
import re

DOCS = pathlib.Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"

WIDTH, LEFT, RIGHT, TOP, PITCH = 860, 190, 830, 78, 24  # in pixels
BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#e08214", "#1b9e77", "#777"

# Each column's name in the legend, and its marker around the origin. Later ones are drawn on top.
CONTESTANTS = {
    "Eager": ("Eager PyTorch", f'<circle r="4.5" fill="white" stroke="{GREY}" stroke-width="1.5"/>'),
    "PyTorch's own": ("PyTorch's quantised kernel", f'<path d="M0 -10l8 15h-16z" fill="{GREEN}"/>'),
    "torch.compile": ("torch.compile", f'<path d="M0 -8l8 8l-8 8l-8 -8z" fill="{ORANGE}"/>'),
    "Postlude": ("Postlude", f'<circle r="5" fill="{BLUE}" stroke="white"/>'),
}

Ratios = dict[str, float]  # by contestant


def read_layers(page: str) -> dict[str, Ratios]:
    """The layers that were timed on Hopper beside a peer."""
    section = page.partition("\n## Hopper\n")[2].partition("\n## ")[0]
    layers = {}
    for table in re.findall(r"^\| Layer .*\n(?:\|.*\n)+", section, re.MULTILINE):
        header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            cells = dict(zip(header, row, strict=True))
            ratios = {name: float(cells[name]) for name in CONTESTANTS if cells.get(name)}
            if "Postlude" in ratios and len(ratios) > 1:
                layers[cells["Layer"]] = ratios
    if not layers:
        raise ValueError("under '## Hopper', performance.md has no table of layers with a peer's column")
    return layers


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:g}"{style}>{words}</text>'


def marker(contestant: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.1f} {y:g})">{CONTESTANTS[contestant][1]}</g>'


def legend(y: float) -> list[str]:
    shapes, x = [], LEFT
    for contestant, (label, _) in reversed(CONTESTANTS.items()):
        shapes += [marker(contestant, x, y), text(x + 12, y, label)]
        x += 44 + 6 * len(label)
    return shapes


def plot(layers: dict[str, Ratios], bottom: int) -> list[str]:
    """The axis is logarithmic, since the peers' times span two orders of magnitude."""
    powers = [math.log2(ratio) for ratios in layers.values() for ratio in ratios.values()]
    low, high = math.floor(min(powers)), max(powers)

    def position(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    shapes = []
    for power in range(low, math.floor(high) + 1):
        x = position(2**power)
        shapes.append(f'<path d="M{x:.1f} {TOP - 12}V{bottom}" stroke="{"#ddd" if power else "black"}"/>')
        shapes.append(text(x, bottom + 10, f"{2**power:g}" if power else "1 (bare matmuls)", ' text-anchor="middle"'))
    for index, (layer, ratios) in enumerate(layers.items()):
        y = TOP + PITCH * index
        shapes.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#eee"/>')
        shapes.append(text(LEFT - 48, y, layer, ' text-anchor="end"'))
        shapes.append(text(LEFT - 40, y, f"{ratios['Postlude']:.2f}", f' fill="{BLUE}" font-weight="bold"'))
        shapes += [marker(contestant, position(ratio), y) for contestant, ratio in ratios.items()]
    return shapes


def draw() -> str:
    layers = read_layers((DOCS / "performance.md").read_text())
    bottom = TOP + PITCH * len(layers) - 10
    height = bottom + 28
    title = "Time of a whole layer on Hopper, relative to its bare matmuls. Further left is faster."
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        'font-family="Helvetica, Arial, Liberation Sans, sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 20, title, ' font-size="15"'),
        *legend(48),
        *plot(layers, bottom),
    ]
    return "\n".join([*shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw())
