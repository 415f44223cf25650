"""Draw a benchmark's rates as an SVG bar chart."""

from html import escape

from cpullm_ipex.bench.report import PATCHED_LABEL, ROOFLINE_LABEL
from cpullm_ipex.bench.throughput import Rates

LABEL_WIDTH, PANEL_WIDTH, ROW_HEIGHT, TOP_MARGIN = 110, 200, 24, 60


def draw_chart(title: str, results: dict[str, Rates]) -> str:
    rows = {name.split()[0]: rates for name, rates in results.items() if name != ROOFLINE_LABEL}
    width, height = (
        LABEL_WIDTH + PANEL_WIDTH * len(Rates._fields),
        TOP_MARGIN + ROW_HEIGHT * len(rows) + 6,
    )

    def format_text(x: float, y: float, content: str, weight: str = "normal") -> str:
        return f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{escape(content)}</text>'

    elements = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        format_text(10, 22, title, "bold"),
    ]
    elements += [
        format_text(10, TOP_MARGIN + ROW_HEIGHT * row + 13, name) for row, name in enumerate(rows)
    ]
    for column, field in enumerate(Rates._fields):
        left, max_rate = (
            LABEL_WIDTH + PANEL_WIDTH * column,
            max(rates[column] for rates in rows.values()),
        )
        elements.append(format_text(left, TOP_MARGIN - 10, field.capitalize()))
        for row, (name, rates) in enumerate(rows.items()):
            length, top = (
                (PANEL_WIDTH - 50) * rates[column] / max_rate,
                TOP_MARGIN + ROW_HEIGHT * row,
            )
            color = "#2563eb" if name == PATCHED_LABEL else "#9ca3af"
            elements.append(
                f'<rect x="{left}" y="{top}" width="{length:.0f}" height="17" fill="{color}"/>'
            )
            elements.append(format_text(left + length + 5, top + 13, f"{rates[column]:.0f}"))
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    return "\n".join(
        [f'{opening_tag} font-family="sans-serif" font-size="13">', *elements, "</svg>\n"]
    )
