"""Refuse text that would give other categories than were meant."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import rows_where
from mlefit._errors import DataError
from mlefit._model.designs import Column, TextUse

# These only recognise numbers, to say what is amiss. Reading them is left to the file's reader.
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LOCAL = re.compile(
    r"\s*[+\-\u2212]?\s*(\d*[.,]?\d+([eE][+-]?\d+)?|\d{1,3}([.,'\u2019\s]\d{3})+([.,]\d+)?)\s*"
)
_WITH_UNIT = re.compile(r"[\s(+\-\u2212]*[$€£¥]?\s*-?\d[\d.,]*\s*[%$€£¥]?[\s)]*")
_GAP = re.compile(r"[\W_]*(n\W?a\W?n?|n\W?d|null|none|nil|missing|unknown|#\S+|\\n)?[\W_]*", re.I)
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\u00ad"))

_FEW_LEVELS = 12  # as many as doses or grades might have
_RARE = 0.1  # a share of the rows that makes a word among numbers a slip, not a class of its own

NameRows = Callable[[Array], str]


def folded(text: str) -> str:
    """Text without its differences of spacing, accent form and letter case."""
    if not text.isascii():
        text = unicodedata.normalize("NFD", text.translate(_INVISIBLE))
    return " ".join(text.casefold().split())


def check_text(name: str, column: Column, use: TextUse, name_rows: NameRows) -> None:
    """Refuse numbers that have turned into text, and levels that are spelled in two ways."""
    if column.kind != "category" or column.declared or use is TextUse.AS_WRITTEN:
        return
    if not column.levels or not isinstance(column.levels[0], str):
        return

    def where(level: Hashable) -> str:
        return name_rows(rows_where(column.values == column.levels.index(level))[:1])

    if use >= TextUse.LABELS and (stray := _stray(column, use)) is not None:
        categorical = "give it a categorical type"
        raise DataError(
            f"Column {name!r} looks like numbers but is text, such as {stray!r} in {where(stray)}, "
            "so each value would become a category. Convert it, or tell the file's reader how "
            "gaps and numbers are written: pandas.read_csv has na_values=, decimal= and "
            "thousands=; polars.read_csv has null_values= and decimal_comma=. If categories are "
            f"meant, {f'write C({name}) or ' * (use is TextUse.UNSAID)}{categorical}."
        )
    check_spelling(name, column.levels, lambda level: f" in {where(level)}")


def check_spelling(
    name: str, levels: Iterable[Hashable], where: Callable[[Hashable], str] = lambda _: ""
) -> None:
    """Refuse distinct levels that a reader would take for one."""
    seen: dict[str, str] = {}
    for level in levels:
        if not isinstance(level, str) or not (key := folded(level)):
            continue
        if (other := seen.setdefault(key, level)) != level:
            same_look = unicodedata.normalize("NFC", other) == unicodedata.normalize("NFC", level)
            show = ascii if same_look else repr
            raise DataError(
                f"Column {name!r} has {show(other)}{where(other)} and {show(level)}{where(level)}, "
                "which differ only in spaces, accent form or letter case. Spell them alike, as "
                'with pandas\' .str.strip().str.lower().str.normalize("NFC"). If they do differ, '
                "give the column a categorical type."
            )


def _stray(column: Column, use: TextUse) -> str | None:
    """The value that keeps a column from being numbers, or None if it seems meant as text."""
    levels = [str(level) for level in column.levels]
    numeric = [bool(_LOCAL.fullmatch(level) or _WITH_UNIT.fullmatch(level)) for level in levels]
    if not any(numeric):
        return None
    counts = np.bincount(column.values.ravel() + 1, minlength=len(levels) + 1)[1:]
    share = counts[numeric].sum() / counts.sum()
    numbers = [level for level, is_number in zip(levels, numeric) if is_number]
    words = [level for level, is_number in zip(levels, numeric) if not is_number]
    if words and all(_GAP.fullmatch(word) for word in words):
        # Blanks among labels are already known to be missing.
        marks = words if use is TextUse.UNSAID else [word for word in words if word.strip()]
        return marks[-1] if marks and (len(numbers) > 1 or share > 0.5) else None
    if use is not TextUse.UNSAID:
        return None
    many = len(numbers) > _FEW_LEVELS
    if words:
        mostly_numbers = share >= 1 - _RARE or (many and len(numbers) > len(words))
        return words[-1] if mostly_numbers and len(numbers) > 1 else None
    odd = [level for level in numbers if not _PLAIN.fullmatch(level)]
    if odd and (many or len(odd) < len(numbers) or any(map(_LOCAL.fullmatch, odd))):
        return odd[0]
    # Whole numbers or a few doses as text are a common way to ask for categories.
    return next((level for level in numbers if "." in level), None) if many else None


def first_non_number(column: Column) -> tuple[Hashable, int]:
    """A value that shows a column not to be numbers, and its row."""
    numeric = np.array([bool(_PLAIN.fullmatch(str(level))) for level in column.levels] + [True])
    codes = column.values.reshape(len(column), -1)
    present = codes >= 0
    at = np.argmax(present.astype(int) + ~numeric[codes])
    return column.levels[codes.flat[at]], int(at // codes.shape[1])
