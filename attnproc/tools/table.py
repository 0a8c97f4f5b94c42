"""One table, as aligned text for a terminal or as HTML for a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

MISSING = "-"


def format_number(value: float | None, pattern: str) -> str:
    """Format `value` with a `str.format` pattern, or return a dash for None."""
    return MISSING if value is None else pattern.format(value)


@dataclass(frozen=True)
class Table:
    """A table of plain-text cells. Numeric columns are right-aligned."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_text(self) -> str:
        """Return the table as lines of aligned columns, with dashes below the headers."""
        lines = [[_escape_control_characters(cell) for cell in row] for row in (self.headers, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        pads = [str.rjust if right else str.ljust for right in self._find_numeric_columns()]
        return "\n".join(
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)).rstrip()
            for line in lines
        )

    def to_html(self) -> str:
        """Return the table as an HTML `<table>`, with its cells escaped."""
        alignments = ["right" if right else "left" for right in self._find_numeric_columns()]

        def format_row(tag: str, row: Sequence[str]) -> str:
            """Return `row` as a `<tr>` whose cells have the element name `tag`."""
            cells = zip(alignments, map(html.escape, row), strict=True)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:{alignment}">{cell}</{tag}>' for alignment, cell in cells)
                + "</tr>"
            )

        body = "".join(format_row("td", row) for row in self.rows)
        return f"<table><thead>{format_row('th', self.headers)}</thead><tbody>{body}</tbody></table>"

    def _find_numeric_columns(self) -> list[bool]:
        """Return for each column whether all its cells start with a digit or are missing."""
        return [
            all(row[column][:1].isdigit() or row[column] == MISSING for row in self.rows)
            for column in range(len(self.headers))
        ]


def _escape_control_characters(cell: str) -> str:
    """Escape line breaks and terminal control codes, so that a layer's name cannot alter the table."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in cell)
