"""Draws a memory plan as SVG."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

WIDTH = 1200
HEIGHT = 640
# The margins around the plot.
LEFT = 90
RIGHT = 20
TOP = 44
BOTTOM = 46
FONT_SIZE = 11
CHARACTER_WIDTH = 0.62 * FONT_SIZE  # In a fixed-width font.
TEXT_COLOUR = "#1f2933"
GRID_COLOUR = "#d9dee3"
BUFFER_COLOUR = "#b7d3ee"
PEAK_COLOUR = "#f4b678"
MAX_STEP_LABELS = 16


class Box(NamedTuple):
    """One buffer's rectangle: from step `first` to just before `end`, and `size` bytes up from `offset`."""

    name: str
    first: int
    end: int
    offset: int
    size: int
    at_peak: bool


def format_bytes(size: float) -> str:
    """Format a number of bytes in B, KiB, MiB or GiB."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{size:.0f} B"


def draw(boxes: Sequence[Box], size: int, lower_bound: int, peak_step: int) -> str:
    """Return an SVG image of the buffers in an arena of `size` bytes, highlighting those that are live at the peak."""
    first_step = min((box.first for box in boxes), default=0)
    end_step = max((box.end for box in boxes), default=1)
    plot = _MemoryPlot(first_step, end_step, size)
    title = (
        f"{size:,} bytes in {len(boxes)} buffers. Orange: the {lower_bound:,} bytes that are live at step {peak_step}."
    )
    _add_element(plot.svg, "text", title, x=LEFT, y=24, font_size=14)
    plot.draw_axes()
    for box in boxes:
        plot.draw_box(box)
    return ElementTree.tostring(plot.svg, encoding="unicode")


def _add_element(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    """Append an SVG element to `parent`. Underscores in attribute names become hyphens."""
    element = ElementTree.SubElement(parent, tag)
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), f"{value:.2f}" if isinstance(value, float) else str(value))
    element.text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return element


class _MemoryPlot:
    """An SVG canvas whose x axis is steps and whose y axis is offsets in an arena of `size` bytes."""

    def __init__(self, first_step: int, end_step: int, size: int) -> None:
        self.first_step = first_step
        self.end_step = end_step
        self.size = size
        self.step_width = (WIDTH - LEFT - RIGHT) / max(end_step - first_step, 1)
        self.byte_height = (HEIGHT - TOP - BOTTOM) / max(size, 1)
        self.svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {HEIGHT}")
        self.svg.attrib |= {
            "width": str(WIDTH),
            "font-family": "monospace",
            "font-size": str(FONT_SIZE),
            "fill": TEXT_COLOUR,
        }
        _add_element(self.svg, "rect", width=WIDTH, height=HEIGHT, fill="white")

    def x_of(self, step: float) -> float:
        return LEFT + (step - self.first_step) * self.step_width

    def y_of(self, offset: float) -> float:
        return HEIGHT - BOTTOM - offset * self.byte_height

    def draw_axes(self) -> None:
        """Draw a labelled grid line at each quarter of the arena, and the step numbers below the plot."""
        for quarter in range(5):
            offset = self.size * quarter / 4
            y = self.y_of(offset)
            _add_element(self.svg, "line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y, stroke=GRID_COLOUR)
            _add_element(self.svg, "text", format_bytes(offset), x=LEFT - 8, y=y + 4, text_anchor="end")
        steps_per_label = max(1, (self.end_step - self.first_step + MAX_STEP_LABELS - 1) // MAX_STEP_LABELS)
        for step in range(self.first_step, self.end_step, steps_per_label):
            x = self.x_of(step + 0.5)
            _add_element(self.svg, "text", str(step), x=x, y=HEIGHT - BOTTOM + 16, text_anchor="middle")
        middle = self.x_of((self.first_step + self.end_step) / 2)
        _add_element(self.svg, "text", "step", x=middle, y=HEIGHT - 10, text_anchor="middle")

    def draw_box(self, box: Box) -> None:
        """Draw a buffer's rectangle with a tooltip, and as much of its name as fits along the longer side."""
        x = self.x_of(box.first)
        y = self.y_of(box.offset + box.size)
        width = (box.end - box.first) * self.step_width
        height = box.size * self.byte_height
        fill = PEAK_COLOUR if box.at_peak else BUFFER_COLOUR
        rectangle = _add_element(
            self.svg, "rect", x=x, y=y, width=width, height=height, fill=fill, stroke=TEXT_COLOUR, stroke_width=0.4
        )
        tooltip = f"{box.name}: {box.size:,} bytes at {box.offset:,}, steps {box.first}-{box.end - 1}"
        _add_element(rectangle, "title", tooltip)
        max_characters = int(max(width, height) / CHARACTER_WIDTH) - 1
        if min(width, height) < FONT_SIZE or max_characters <= 3:
            return
        centre_x = x + width / 2
        centre_y = y + height / 2
        angle = -90 if height > width else 0
        label = box.name if len(box.name) <= max_characters else "…" + box.name[1 - max_characters :]
        _add_element(
            self.svg,
            "text",
            label,
            x=centre_x,
            y=centre_y,
            dy=4,
            text_anchor="middle",
            transform=f"rotate({angle} {centre_x:.2f} {centre_y:.2f})",
            pointer_events="none",
        )
