"""The latest results of the contests, as bars."""

import json
from html import escape

from contest import BUILD, OURS, RESULTS

_LEFT, _UNIT, _ROW = 250, 380, 17


def draw(titles: dict[str, str]) -> None:
    parts, y = [], 4
    for name, title in titles.items():
        limit, *others = json.loads((RESULTS / f"{name}.json").read_text()).items()
        parts.append(f'<text x="8" y="{(y := y + _ROW + 8)}" font-weight="bold">{escape(title)}</text>')
        parts.append(f'<text x="{_LEFT + _UNIT}" y="{y}" text-anchor="end" fill="#777">{limit[0]} = 1</text>')
        shown = [(label, share) for label, share in others if label == OURS or not label.startswith(OURS)]
        for label, share in sorted(shown, key=lambda side: -side[1]):
            y, colour = y + _ROW, "#1f77b4" if label == OURS else "#aaa"
            parts += [
                f'<text x="{_LEFT - 6}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_LEFT}" y="{y - 11}" width="{_UNIT}" height="13" fill="#f2f2f2"/>',
                f'<rect x="{_LEFT}" y="{y - 11}" width="{share * _UNIT:.0f}" height="13" fill="{colour}"/>',
                f'<text x="{_LEFT + share * _UNIT + 4:.0f}" y="{y}">{share:.2f}</text>',
            ]
    size = f'width="{_LEFT + _UNIT + 40}" height="{y + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    (BUILD / "speed.svg").write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))
