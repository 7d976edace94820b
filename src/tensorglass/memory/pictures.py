"""Draws a memory plan as SVG."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

WIDTH, HEIGHT = 1200, 640
LEFT, RIGHT, TOP, BOTTOM = 90, 20, 44, 46
FONT = 11
LETTER = 0.62 * FONT  # The width of a character in a fixed-width font.
INK, FAINT, PLAIN, AT_PEAK = "#1f2933", "#d9dee3", "#b7d3ee", "#f4b678"


class Box(NamedTuple):
    name: str
    first: int
    end: int
    offset: int
    size: int
    at_peak: bool


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{size:.0f} B"


def draw(boxes: Sequence[Box], size: int, lower_bound: int, peak_step: int) -> str:
    start, end = min((box.first for box in boxes), default=0), max((box.end for box in boxes), default=1)
    per_step, per_byte = (WIDTH - LEFT - RIGHT) / max(end - start, 1), (HEIGHT - TOP - BOTTOM) / max(size, 1)
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {HEIGHT}")
    svg.attrib |= {"width": str(WIDTH), "font-family": "monospace", "font-size": str(FONT), "fill": INK}

    def add(tag: str, text: str = "", parent: ElementTree.Element = svg, **attributes: object) -> ElementTree.Element:
        values = {
            name.replace("_", "-"): f"{x:.2f}" if isinstance(x, float) else str(x) for name, x in attributes.items()
        }
        element = ElementTree.SubElement(parent, tag, values)
        element.text = "".join(letter if letter.isprintable() else "?" for letter in text)
        return element

    def x_of(step: float) -> float:
        return LEFT + (step - start) * per_step

    def y_of(offset: float) -> float:
        return HEIGHT - BOTTOM - offset * per_byte

    add("rect", width=WIDTH, height=HEIGHT, fill="white")
    title = (
        f"{size:,} bytes in {len(boxes)} buffers. Orange: the {lower_bound:,} bytes that are live at step {peak_step}."
    )
    add("text", title, x=LEFT, y=24, font_size=14)
    for offset in (size * n / 4 for n in range(5)):
        add("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y_of(offset), y2=y_of(offset), stroke=FAINT)
        add("text", format_bytes(offset), x=LEFT - 8, y=y_of(offset) + 4, text_anchor="end")
    for step in range(start, end, max(1, -((start - end) // 16))):
        add("text", str(step), x=x_of(step + 0.5), y=HEIGHT - BOTTOM + 16, text_anchor="middle")
    add("text", "step", x=x_of((start + end) / 2), y=HEIGHT - 10, text_anchor="middle")
    for box in boxes:
        x, y = x_of(box.first), y_of(box.offset + box.size)
        width, height = (box.end - box.first) * per_step, box.size * per_byte
        shape = add(
            "rect",
            x=x,
            y=y,
            width=width,
            height=height,
            fill=AT_PEAK if box.at_peak else PLAIN,
            stroke=INK,
            stroke_width=0.4,
        )
        add("title", f"{box.name}: {box.size:,} bytes at {box.offset:,}, steps {box.first}-{box.end - 1}", shape)
        if min(width, height) >= FONT and (room := int(max(width, height) / LETTER) - 1) > 3:
            centre = {"x": x + width / 2, "y": y + height / 2}
            turn = "rotate({} {x:.2f} {y:.2f})".format(-90 if height > width else 0, **centre)
            label = box.name if len(box.name) <= room else "…" + box.name[1 - room :]
            add("text", label, svg, **centre, dy=4, text_anchor="middle", transform=turn, pointer_events="none")
    return ElementTree.tostring(svg, encoding="unicode")
