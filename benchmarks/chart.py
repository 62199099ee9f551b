"""Draw the README's chart from the table in docs/speed.md: python -m benchmarks.chart"""

import re
from html import escape

from modules.core.paths import SHIPPED

SERIES = {"Prefill": "#8c959f", "Decode, prose": "#4f6bed", "Decode, code": "#1a9f7a", "Decode, editing": "#d4871a"}
LEFT, TOP, UNIT, BAR, ROW = 330, 64, 120, 10, 54  # pixels; UNIT is llama.cpp's speed


def ratios() -> dict[str, list[float]]:
    table = (SHIPPED / "docs" / "speed.md").read_text(encoding="utf-8").split("## ")[1]
    rows = {line.split("|")[1].strip(): re.findall(r"= ([\d.]+)×", line) for line in table.splitlines() if "|" in line}
    return {name: list(map(float, found)) for name, found in rows.items() if found}


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def chart() -> str:
    rows = ratios()
    width, height = LEFT + round(max(map(max, rows.values())) * UNIT) + 56, TOP + len(rows) * ROW + 22
    parts = [f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>']
    parts.append(
        text(
            16,
            26,
            "Tokenloom's speed over llama.cpp's, on the same file and two CPU cores",
            'font-weight="bold"',
        )
    )
    for index, (name, colour) in enumerate(SERIES.items()):
        parts.append(f'<rect x="{LEFT + 120 * index}" y="38" width="{BAR}" height="{BAR}" fill="{colour}"/>')
        parts.append(text(LEFT + 120 * index + 16, 48, name))
    for row, (name, values) in enumerate(rows.items()):
        parts.append(text(LEFT - 10, TOP + row * ROW + 26, name, 'text-anchor="end"'))
        for index, (value, colour) in enumerate(zip(values, SERIES.values(), strict=True)):
            y = TOP + row * ROW + index * (BAR + 1)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{value * UNIT:.0f}" height="{BAR}" fill="{colour}"/>')
            parts.append(text(LEFT + value * UNIT + 5, y + 9, f"{value:.2f}×", 'font-size="11"'))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{height - 26}" stroke="#1f2328" stroke-dasharray="4 3"/>')
    parts.append(text(LEFT + UNIT, height - 11, "llama.cpp", 'text-anchor="middle"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="13" fill="#1f2328">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (SHIPPED / "docs" / "speed.svg").write_text(chart(), encoding="utf-8")
