"""Draws the charts of the docs as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
COLORS = "#b5533c", "#2f7d6d", "#888"
WIDTH, ROW, TOP, LEFT, RIGHT = 640, 26, 44, 110, 60


def draw_bars(title: str, speedups: Mapping[str, float]) -> str:
    height = TOP + ROW * len(speedups) + 28
    unit = (WIDTH - LEFT - RIGHT) / max(1, *speedups.values())
    shapes = []
    for row, (name, speedup) in enumerate(sorted(speedups.items(), key=lambda item: -item[1])):
        y, length = TOP + ROW * row, unit * speedup
        shapes += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{ROW - 8}" rx="2" fill="#2f7d6d"/>',
            f'<text x="{LEFT + max(length, unit) + 6:.1f}" y="{y + 14}">{speedup:.2f}x</text>',
        ]
    shapes += [
        f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{height - 26}" stroke="#222" stroke-dasharray="3 3"/>',
        f'<text x="{LEFT + unit:.1f}" y="{height - 10}" text-anchor="middle">llama-server</text>',
    ]
    return _picture(title, height, shapes)


def draw_lines(title: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Draws each named list of points, on axes that start at zero."""
    height, left, right, bottom = 320, 50, WIDTH - 160, 290
    most_x, most_y = (max(point[axis] for line in lines.values() for point in line) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[int, int]:
        return round(left + (right - left) * x / most_x), round(bottom - (bottom - TOP) * y / most_y)

    shapes = []
    for y in _ticks(most_y):
        _, level = place(0, y)
        shapes += [
            f'<path d="M{left} {level}H{right}" stroke="#ddd"/>',
            f'<text x="{left - 8}" y="{level + 4}" text-anchor="end">{y}</text>',
        ]
    shapes += [
        f'<text x="{place(x, 0)[0]}" y="{bottom + 20}" text-anchor="middle">{x:,}</text>' for x in _ticks(most_x)
    ]
    label_level = 0
    for (name, line), color in zip(lines.items(), COLORS, strict=True):
        points = " ".join("{},{}".format(*place(*point)) for point in line)
        label_level = max(place(*line[-1])[1], label_level + 16)
        shapes += [
            f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2.5"/>',
            f'<text x="{right + 8}" y="{label_level + 4}" fill="{color}">{escape(name)}: {line[-1][1]:.0f}</text>',
        ]
    return _picture(title, height, shapes)


def _ticks(most: float) -> range:
    """Returns at most nine round numbers, from zero up to `most`."""
    power = 10 ** max(0, math.floor(math.log10(most / 8)))
    return range(0, int(most) + 1, next(power * step for step in (1, 2, 5, 10) if most <= 8 * power * step))


def _picture(title: str, height: int, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'font-family="sans-serif" font-size="13" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="16" y="26" font-weight="600">{escape(title)}</text>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
