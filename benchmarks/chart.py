"""Draws each case's ratio as a dot on a logarithmic axis, family by family."""

import math
from pathlib import Path

_COLOURS = {"1MB": "#d95f02", "64MB": "#1b6ca8"}
_FONT = 'font-family="sans-serif" font-size="13"'
_LEFT, _PER_DOUBLING, _ROW, _LOWEST, _HIGHEST = 110, 80, 30, -2, 5


def _x(ratio: float) -> float:
    return round(_LEFT + (min(max(math.log2(ratio), _LOWEST), _HIGHEST) - _LOWEST) * _PER_DOUBLING, 1)


def draw(path: Path, points: list[tuple[str, str, float]]) -> None:
    """Each point is a family, a size and a ratio."""
    rows = {family: 60 + _ROW * at for at, family in enumerate(dict.fromkeys(family for family, _, _ in points))}
    bottom, width = 50 + _ROW * len(rows), _x(2**_HIGHEST) + 30
    shapes = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    shapes.append('<text x="10" y="22">Speed as a multiple of the fastest peer, one dot for each case</text>')
    for at, (size, colour) in enumerate(_COLOURS.items()):
        shapes.append(f'<text x="{width - 150 + 70 * at}" y="22" fill="{colour}">&#9679; {size}</text>')
    for ratio in (2.0**power for power in range(_LOWEST, _HIGHEST + 1)):
        shapes.append(f'<path d="M{_x(ratio)} 40V{bottom}" stroke="{"#333" if ratio == 1 else "#ddd"}"/>')
        shapes.append(f'<text x="{_x(ratio)}" y="{bottom + 18}" text-anchor="middle">{ratio:g}x</text>')
    shapes += [f'<text x="10" y="{y + 4}">{family}</text>' for family, y in rows.items()]
    for family, size, ratio in points:
        y = rows[family] + (5 if size == "64MB" else -5)
        shapes.append(f'<circle cx="{_x(ratio)}" cy="{y}" r="4" fill="{_COLOURS[size]}" opacity="0.6"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" {_FONT}>'
    path.write_text("\n".join([head, *shapes, "</svg>\n"]))
