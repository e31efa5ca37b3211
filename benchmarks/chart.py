"""Draws each case's ratio as a dot on a logarithmic axis, family by family."""

import math
from pathlib import Path

_COLOURS = {"1MB": "#d95f02", "64MB": "#1b6ca8"}
_FONT = 'font-family="sans-serif" font-size="13"'
_LEFT_MARGIN = 110
_PIXELS_PER_DOUBLING = 80
_ROW_HEIGHT = 30
_LOWEST_POWER = -2  # The axis runs between these powers of two.
_HIGHEST_POWER = 5


def _x(ratio: float) -> float:
    power = min(max(math.log2(ratio), _LOWEST_POWER), _HIGHEST_POWER)
    return round(_LEFT_MARGIN + (power - _LOWEST_POWER) * _PIXELS_PER_DOUBLING, 1)


def draw(path: Path, points: list[tuple[str, str, float]]) -> None:
    """Write the chart as an SVG file. Each point is a family, a size and a ratio."""
    families = dict.fromkeys(family for family, _, _ in points)
    rows = {family: 60 + _ROW_HEIGHT * position for position, family in enumerate(families)}
    bottom = 50 + _ROW_HEIGHT * len(rows)
    width = _x(2**_HIGHEST_POWER) + 30
    shapes = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    shapes.append('<text x="10" y="22">Speed as a multiple of the fastest peer, one dot for each case</text>')
    for position, (size, colour) in enumerate(_COLOURS.items()):
        shapes.append(f'<text x="{width - 150 + 70 * position}" y="22" fill="{colour}">&#9679; {size}</text>')
    for power in range(_LOWEST_POWER, _HIGHEST_POWER + 1):
        ratio = 2.0**power
        stroke = "#333" if ratio == 1 else "#ddd"
        shapes.append(f'<path d="M{_x(ratio)} 40V{bottom}" stroke="{stroke}"/>')
        shapes.append(f'<text x="{_x(ratio)}" y="{bottom + 18}" text-anchor="middle">{ratio:g}x</text>')
    shapes += [f'<text x="10" y="{y + 4}">{family}</text>' for family, y in rows.items()]
    for family, size, ratio in points:
        y = rows[family] + (5 if size == "64MB" else -5)
        shapes.append(f'<circle cx="{_x(ratio)}" cy="{y}" r="4" fill="{_COLOURS[size]}" opacity="0.6"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" {_FONT}>'
    path.write_text("\n".join([head, *shapes, "</svg>\n"]))
