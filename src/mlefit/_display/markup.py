"""Rows of text as LaTeX and as Markdown, in which every character stands for itself."""

import re
from collections.abc import Sequence
from html import escape

from mlefit._display.report import printable

Rows = Sequence[Sequence[str]]

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)
_LIGATURE = re.compile(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)")
_OPTION = re.compile(r"^(?=[\[*])")  # which the end of the line before would take for its own
_MINUS = re.compile(r"(?<![\w.])-(?=\d)")
_MARKDOWN = re.compile(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|(?<=\[)\^|:(?=//)")


def _latex(text: str) -> str:
    return _LIGATURE.sub("{}", printable(text).translate(_LATEX))


def latex(titles: Sequence[str], blocks: Sequence[Rows], notes: Sequence[str]) -> str:
    """A tabular that needs no package. The titles share the columns after the first."""
    span = ((width := len(blocks[0][0])) - 1) // len(titles)

    def line(label: str, *cells: str) -> str:
        figures = (_MINUS.sub("$-$", _latex(cell)) for cell in cells)
        return " & ".join([_OPTION.sub("{}", _latex(label)), *figures]) + r" \\"

    top = "".join(rf" & \multicolumn{{{span}}}{{c}}{{{_latex(title)}}}" for title in titles)
    lines = [rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", r"\hline", top + r" \\"]
    for block in blocks:
        lines += [*(line(*row) for row in block), r"\hline"]
    foot = rf"\multicolumn{{{width}}}{{p{{0.8\linewidth}}}}"
    lines += [rf"{foot}{{\footnotesize {_latex(note)}}} \\" for note in notes]
    return "\n".join([*lines, r"\end{tabular}"])


def _markdown(text: str) -> str:
    return escape(_MARKDOWN.sub(r"\\\g<0>", printable(text)), quote=False)


def markdown(rows: Rows, notes: Sequence[str]) -> str:
    """A pipe table whose first row is its header."""
    cells = [list(map(_markdown, row)) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, [":".ljust(widths[0], "-"), *(":".rjust(w, "-") for w in widths[1:])])
    lines = [
        " | ".join([label.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for label, *rest in cells
    ]
    return "\n\n".join(["\n".join(f"| {line} |" for line in lines), *map(_markdown, notes)])
