"""One description of a result, rendered as text or as HTML."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from mlefit._errors import import_extra

WIDTH = 80
_MOST_ROWS = 60


@dataclass(frozen=True)
class Report:
    """A title with its status, sentences, a table, and sentences again."""

    title: str
    status: str = ""
    above: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    below: Sequence[str] = ()

    @property
    def _table(self) -> list[Sequence[str]]:
        table = [self.header, *self.rows[:_MOST_ROWS]] if self.rows else []
        return [[_printable(cell) for cell in row] for row in table]

    @property
    def _below(self) -> list[str]:
        hidden = len(self.rows) - _MOST_ROWS
        return [f"{hidden:,} more rows are in to_frame()."] * (hidden > 0) + list(self.below)

    def text(self) -> str:
        title = textwrap.wrap(_printable(self.title), WIDTH - len(self.status) - 2)
        title[0] = f"{title[0]}  {self.status:>{max(62 - len(title[0]), 0)}}".rstrip()
        blocks = [title + _wrapped(self.above), _aligned(self._table), _wrapped(self._below)]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        def lines(sentences: Sequence[str]) -> str:
            text = "<br>".join(escape(line).replace("    ", " &emsp; ") for line in sentences)
            return f"<p>{text}</p>" if text else ""

        rows = []
        for index, (first, *rest) in enumerate(self._table):
            tag = "td" if index else "th"
            cells = "".join(f'<{tag} style="text-align:right">{escape(c)}</{tag}>' for c in rest)
            rows.append(f'<tr><th style="text-align:left">{escape(first)}</th>{cells}</tr>')
        status = f" &mdash; <strong>{escape(self.status)}</strong>" if self.status else ""
        return (
            # These classes keep notebooks from reading dollar signs in names as mathematics.
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(self.title)}</strong>'
            f"{status}</p>{lines(self.above)}<table>{''.join(rows)}</table>{lines(self._below)}</div>"
        )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _wrapped(sentences: Sequence[str]) -> list[str]:
    return [
        line
        for sentence in sentences
        for line in textwrap.wrap(_printable(sentence), WIDTH, subsequent_indent="  ")
    ]


def _aligned(table: list[Sequence[str]]) -> list[str]:
    if not table:
        return []
    first, *widths = (max(map(len, column)) for column in zip(*table))
    gap = 3 if first + sum(widths) + 3 * len(widths) <= WIDTH else 2
    room = min(first, max(WIDTH - sum(widths) - gap * len(widths), 0))
    lines = []
    for label, *cells in table:
        if len(label) > room:  # a long label keeps all its letters, on a line of its own
            lines += textwrap.wrap(label, WIDTH)
            label = ""
        figures = "".join(
            cell.rjust(width + gap * bool(width)) for cell, width in zip(cells, widths)
        )
        lines.append((label.ljust(room) + figures).rstrip())
    return lines


def to_error(value: float, error: float) -> str:
    """A value rounded to the second digit of an error; to five digits if there is no error."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else f"{value}"
    if not 0 < error < math.inf:
        return f"{value:.5g}"
    place = int(f"{error:.1e}".partition("e")[2]) - 1
    magnitude = math.floor(math.log10(abs(value))) if value else place
    if -7 <= place <= 5 and magnitude < 16:
        return f"{value:z.{max(-place, 0)}f}" if place > 0 else f"{value:z.{-place}f}"
    return f"{value:.{min(max(magnitude - place, 1), 15)}e}"


class Displayed:
    """Prints in a terminal and in a notebook, and converts to a table."""

    def _report(self) -> Report:
        raise NotImplementedError

    def _columns(self) -> Mapping[str, Any]:
        """The table's columns, of which the first labels the rows."""
        raise NotImplementedError

    def to_frame(self) -> Any:
        """The result as a pandas DataFrame."""
        columns = self._columns()
        return import_extra("pandas", "table").DataFrame(columns).set_index(next(iter(columns)))

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()


def estimate_rows(labels: Sequence[str], *columns: Any) -> list[list[str]]:
    """Rows of an estimate, its error and further figures, all rounded to that error."""
    return [[label, *(to_error(x, row[1]) for x in row)] for label, *row in zip(labels, *columns)]


def estimate_header(level: float = 0.95) -> list[str]:
    return ["", "Estimate", "Std. error", f"{100 * level:g}% low", f"{100 * level:g}% high"]
