"""A bar chart of speed-ups, as SVG."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

WIDTH, ROW_HEIGHT, BAR_HEIGHT = 860, 22, 14
PLOT_LEFT, PLOT_WIDTH, PLOT_TOP = 170, 400, 44
INK, FAINT, GRID, FASTER, SLOWER = "#1f2328", "#59636e", "#d1d9e0", "#2f6fb3", "#c4622d"


@dataclass(frozen=True)
class Bar:
    name: str
    speedup: float
    note: str


def add_element(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: str | float) -> None:
    written = {key.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}" for key, v in attributes.items()}
    ElementTree.SubElement(parent, tag, written).text = text


def draw_chart(title: str, bars: list[Bar]) -> str:
    max_speedup = math.ceil(max(1, *(bar.speedup for bar in bars)))
    pixels_per_speedup = PLOT_WIDTH / max_speedup
    bottom = PLOT_TOP + ROW_HEIGHT * len(bars)
    height = bottom + 30
    frame = {"viewBox": f"0 0 {WIDTH} {height}", "width": str(WIDTH), "font-family": "sans-serif", "font-size": "12"}
    svg = ElementTree.Element("svg", frame, xmlns="http://www.w3.org/2000/svg", role="img")
    add_element(svg, "title", title)
    add_element(svg, "rect", width=WIDTH, height=height, fill="white")
    add_element(svg, "text", title, x=16, y=26, fill=INK, font_size=15, font_weight="bold")

    for tick in range(0, max_speedup + 1, math.ceil(max_speedup / 10)):
        x = PLOT_LEFT + tick * pixels_per_speedup
        add_element(svg, "line", x1=x, x2=x, y1=PLOT_TOP, y2=bottom, stroke=GRID)
        add_element(svg, "text", f"{tick}x", x=x, y=bottom + 16, fill=FAINT, text_anchor="middle")

    for row, bar in enumerate(bars):
        top = PLOT_TOP + row * ROW_HEIGHT + (ROW_HEIGHT - BAR_HEIGHT) / 2
        baseline, right = top + BAR_HEIGHT - 3, PLOT_LEFT + PLOT_WIDTH
        colour = FASTER if bar.speedup >= 1 else SLOWER
        add_element(svg, "text", bar.name, x=PLOT_LEFT - 8, y=baseline, fill=INK, text_anchor="end")
        add_element(
            svg, "rect", x=PLOT_LEFT, y=top, width=bar.speedup * pixels_per_speedup, height=BAR_HEIGHT, fill=colour
        )
        add_element(svg, "text", f"{bar.speedup:.2f}x", x=right + 50, y=baseline, fill=INK, text_anchor="end")
        add_element(svg, "text", bar.note, x=right + 62, y=baseline, fill=FAINT)

    parity = PLOT_LEFT + pixels_per_speedup
    add_element(svg, "line", x1=parity, x2=parity, y1=PLOT_TOP, y2=bottom, stroke=INK, stroke_dasharray="4 3")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
