"""Tables for terminals and for notebooks. Every cell is text, never markup."""

from collections.abc import Sequence
from typing import NamedTuple


def printable(text: str) -> str:
    """Escape control characters. Names come from files, and must not send the terminal commands."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class Shown(str):
    """A table's text, which a prompt shows without quotes and a notebook as HTML."""

    table: "Table"
    __repr__ = str.__str__

    def _repr_html_(self) -> str:
        return self.table.html()


class Table(NamedTuple):
    """A title, rows of text and notes. A heading that starts with `>` is of a column that is aligned to the right."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        cells = [[x.lstrip(">") for x in self.headings], *([*map(printable, row)] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in self.headings]
        lines = ("  ".join(f(x, n) for f, x, n in zip(aligns, row, widths, strict=True)).rstrip() for row in cells)
        return "\n".join([printable(self.title), *(lines if self.rows else ()), *map(printable, self.notes)])

    def shown(self) -> Shown:
        """Give the text, as a string that a notebook shows as HTML."""
        shown = Shown(self.text())
        shown.table = self
        return shown

    def html(self) -> str:
        from html import escape

        sides = ["right" if heading.startswith(">") else "left" for heading in self.headings]

        def row(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(sides, cells, strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:{side}">{escape(x)}</{tag}>' for side, x in pairs) + "</tr>"
            )

        body = row("th", [x.lstrip(">") for x in self.headings]) + "".join(row("td", cells) for cells in self.rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The class keeps Jupyter from reading a dollar sign as mathematics.
        return f'<div class="tex2jax_ignore"><p><b>{escape(self.title)}</b></p><table>{body}</table>{notes}</div>'


def counted(number: int, noun: str) -> str:
    """Format a number and its noun, as in "1 kernel" or "2,048 kernels"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def first_line(error: BaseException) -> str:
    """Give the start of another library's error, to quote in one of ours. A line that ends in a colon gets the next."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.rstrip().endswith(":") else first)[:300]


def first_lines(lines: Sequence[str], limit: int = 20) -> str:
    """Indent the first lines of a list for an error's message, and count the rest."""
    shown = [*lines[:limit], f"and {len(lines) - limit} more"] if len(lines) > limit else lines
    return "\n".join(f"  {line}" for line in shown)
