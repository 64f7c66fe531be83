"""Draws speed-ups as an SVG bar chart."""

from collections.abc import Mapping
from html import escape

WIDTH, ROW, TOP, LEFT, RIGHT = 640, 26, 44, 110, 60


def draw(title: str, speedups: Mapping[str, float]) -> str:
    height = TOP + ROW * len(speedups) + 28
    unit = (WIDTH - LEFT - RIGHT) / max(1, *speedups.values())
    shapes = [f'<text x="16" y="26" font-weight="600">{escape(title)}</text>']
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
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'font-family="sans-serif" font-size="13" fill="#222">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
