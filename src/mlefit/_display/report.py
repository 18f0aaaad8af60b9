"""One description of a result, rendered as text or as HTML."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import pairwise
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import import_extra

WIDTH = 80
_MOST_ROWS = 60
_STATUS_EDGE = 62  # the column at which a status ends, if the title leaves room
_LEAST_LABEL = 12  # columns kept for labels when a table has to be folded

Header = Sequence[str | None]  # None continues the heading on its left


@dataclass(frozen=True)
class Report:
    """A title with its status, sentences, a table, and sentences again."""

    title: str
    status: str = ""
    above: Sequence[str] = ()
    header: Header = ()
    rows: Sequence[Sequence[str]] = ()
    below: Sequence[str] = ()
    most_rows: int = _MOST_ROWS

    @property
    def _rows(self) -> list[list[str]]:
        return [[printable(cell) for cell in row] for row in self.rows[: self.most_rows]]

    @property
    def _headings(self) -> list[tuple[str, range]]:
        """Each heading with the columns that it covers."""
        starts = [k for k, heading in enumerate(self.header) if heading is not None]
        spans = pairwise([*starts, len(self.header)])
        return [(printable(self.header[start] or ""), range(start, end)) for start, end in spans]

    @property
    def _below(self) -> list[str]:
        hidden = len(self.rows) - self.most_rows
        return [f"{hidden:,} more rows are in to_frame()."] * (hidden > 0) + list(self.below)

    def text(self) -> str:
        title = textwrap.wrap(printable(self.title), WIDTH - len(self.status) - 2)
        title[0] = (f"{title[0]}  ".ljust(_STATUS_EDGE - len(self.status)) + self.status).rstrip()
        tables = _aligned(self._headings, self._rows) if self.rows else []
        blocks = [title + _wrapped(self.above), *tables, _wrapped(self._below)]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def html(self) -> str:
        def lines(sentences: Sequence[str]) -> str:
            text = "<br>".join(escape(line).replace("    ", " &emsp; ") for line in sentences)
            return f"<p>{text}</p>" if text else ""

        def cell(tag: str, text: str, align: str = "right", span: int = 1) -> str:
            return f'<{tag} colspan="{span}" style="text-align:{align}">{escape(text)}</{tag}>'

        rows = [[cell("th", text, span=len(at)) for text, at in self._headings if self.rows]]
        for label, *figures in self._rows:
            rows.append([cell("th", label, "left"), *(cell("td", text) for text in figures)])
        table = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        status = f" &mdash; <strong>{escape(self.status)}</strong>" if self.status else ""
        return (
            # These classes keep notebooks from reading dollar signs in names as mathematics.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{escape(self.title)}</strong>{status}</p>"
            f"{lines(self.above)}<table>{table}</table>{lines(self._below)}</div>"
        )


def printable(text: str) -> str:
    """Text with its line breaks and other control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _wrapped(sentences: Sequence[str]) -> list[str]:
    return [
        line
        for sentence in sentences
        for line in textwrap.wrap(printable(sentence), WIDTH, subsequent_indent="  ")
    ]


def _column(heading: str, rows: Sequence[Sequence[str]]) -> list[str]:
    """A heading over its figures, all of one width. Remarks have no heading, and align left."""
    widths = [max(map(len, cells)) for cells in zip(*rows)]
    justify = str.rjust if heading else str.ljust
    lines = [heading, *("   ".join(map(justify, row, widths)) for row in rows)]
    width = max(map(len, lines))
    return [justify(line, width) for line in lines]


def _aligned(headings: list[tuple[str, range]], rows: list[list[str]]) -> list[list[str]]:
    """The table, folded into as many blocks as it takes to fit the width."""
    labels = [headings[0][0], *(row[0] for row in rows)]
    room = WIDTH - min(max(map(len, labels)), _LEAST_LABEL)
    blocks: list[list[list[str]]] = [[]]
    for heading, span in headings[1:]:
        column = _column(heading, [[row[k] for k in span] for row in rows])
        if blocks[-1] and sum(len(c[0]) + 2 for c in (*blocks[-1], column)) > room:
            blocks.append([])
        blocks[-1] += [column] if column[0] else []
    return [_block(labels, columns) for columns in blocks if columns]


def _block(labels: list[str], columns: list[list[str]]) -> list[str]:
    longest, filled = max(map(len, labels)), sum(len(column[0]) for column in columns)
    gap = " " * (3 if longest + filled + 3 * len(columns) <= WIDTH else 2)
    room = min(longest, max(WIDTH - filled - len(gap) * len(columns), 0))
    lines = []
    for label, *cells in zip(labels, *columns):
        if len(label) > room:  # a long label keeps all its letters, on a line of its own
            lines += textwrap.wrap(label, WIDTH)
            label = ""
        line = gap.join([label.ljust(room), *cells]).rstrip()
        lines += [line] if len(line) <= WIDTH else textwrap.wrap(line, WIDTH)
    return [line for line in lines if line]


def to_error(value: float, error: float) -> str:
    """A value rounded to the second digit of an error; to five digits if there is no error."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else f"{value}"
    if not 0 < error < math.inf:
        return f"{value:.5g}"
    place = int(f"{error:.1e}".partition("e")[2]) - 1
    magnitude = math.floor(math.log10(abs(value))) if value else place
    if -7 <= place <= 5 and magnitude < 16:
        return f"{value:z.{max(-place, 0)}f}"
    return f"{value:z.{min(max(magnitude - place, 1), 15)}e}"


def p_text(p: float, digits: int = 3) -> str:
    """A p-value, which is never shown as zero."""
    least = 10.0**-digits
    return "" if math.isnan(p) else f"<{least:.{digits}f}" if p < least else f"{p:.{digits}f}"


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after any that repeats."""
    seen, distinct = Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return distinct


def tally(count: float) -> str:
    """A count of observations, which fractional weights make fractional."""
    return f"{count:,.2f}".removesuffix(".00") if count >= 1 else f"{count:.3g}"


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


def estimate_header(level: float = 0.95) -> Header:
    return ["", "Estimate", "Std. error", f"{100 * level:g}% interval", None]


def df_column(df: Array, name: str = "df") -> dict[str, Array]:
    """Degrees of freedom for a table, unless all its intervals are normal-based."""
    return {name: df} if np.isfinite(df).any() else {}


def with_df(report: Report, df: Array) -> Report:
    """A table of intervals, with the degrees of freedom after them if they come from t."""
    if not df_column(df):
        return report
    at = list(report.header).index(None) + 1
    cells = ("-" if math.isnan(x) else f"{x:.1f}" if x < 99.95 else f"{x:,.0f}" for x in df)
    return replace(
        report,
        header=[*report.header[:at], "df", *report.header[at:]],
        rows=[[*row[:at], cell, *row[at:]] for row, cell in zip(report.rows, cells)],
        below=[*report.below, "df: Bell and McCaffrey's degrees of freedom, for Student's t"],
    )
