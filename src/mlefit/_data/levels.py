"""Categories as codes and levels, and how a label is found among levels."""

import datetime
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import EXACT_INTEGERS
from mlefit._errors import DataError, listing
from mlefit._model.designs import Column

Levels = tuple[Hashable, ...]

_CROWDED = 1024  # floats between long identifiers, so few that others have probably merged


def categories(
    codes: Array, levels: Sequence[Any], *, declared: bool = False, ordered: bool = False
) -> Column:
    """A column from codes that are -1 where missing. Blank text and None are missing too."""
    if set(map(type, levels)) != {str}:
        any_text = any(isinstance(level, str | bytes) for level in levels)
        levels = [_own_value(level, any_text) for level in levels]
    distinct = [level for level in dict.fromkeys(levels) if level is not None]
    if not ordered:
        distinct = _sorted(distinct)
    if distinct == levels:
        codes = codes.astype(np.intp)
    else:
        position = {level: index for index, level in enumerate(distinct)}
        codes = np.array([*(position.get(level, -1) for level in levels), -1])[codes]
    # Blanks stay among the levels, as a sign that the column may have been meant as numbers.
    blank = [isinstance(level, str) and not level.strip() for level in distinct]
    absent = np.array([*blank, True])[codes] if any(blank) else codes < 0
    gaps = np.asarray(absent) if absent.any() else None
    return Column(
        np.asarray(codes), "category", None, tuple(distinct), declared, gaps, False, ordered
    )


def joined(name: str, parts: Sequence[Column]) -> Column:
    """Parts of one complete column, end to end. Each part may have levels of its own."""
    if len({part.kind == "category" for part in parts}) > 1:
        raise DataError(f"Column {name!r} is text in some partitions only. Give it one type.")
    if parts[0].kind != "category":
        exact = [part.values.dtype for part in parts if part.values.dtype != float]
        values = [part.values.astype(exact[0]) if exact else part.values for part in parts]
        return Column(np.concatenate(values), parts[0].kind)
    each = sorted((part.levels for part in parts), key=len, reverse=True)
    levels = list(dict.fromkeys(level for own in each for level in own))
    if not parts[0].ordered and all(list(own) == _sorted(list(own)) for own in each):
        levels = _sorted(levels)
    position = {level: index for index, level in enumerate(levels)}
    codes = [np.array([position[level] for level in part.levels])[part.values] for part in parts]
    return replace(parts[0], values=np.concatenate(codes), levels=tuple(levels), gaps=None)


def first_of_each(name: str, column: Column) -> Array:
    """The first row of each level."""
    return np.unique(encode(name, column)[0], return_index=True)[1]


def _own_value(level: Any, among_text: bool) -> Hashable:
    if level is None or level != level:
        return None
    if isinstance(level, bytes):
        return level.decode(errors="backslashreplace")
    if among_text:
        return str(level)
    return level.item() if isinstance(level, np.generic) and not _is_time(level) else level


def _sorted(levels: list[Any]) -> list[Any]:
    try:
        return sorted(levels)
    except TypeError:
        return sorted(levels, key=str)


def encode(name: str, column: Column) -> tuple[Array, Levels]:
    """Codes from zero for complete rows, and the levels that occur, in order."""
    values = column.values
    if column.kind == "category":
        codes, used = _renumbered(values, len(column.levels))
        return codes, tuple(column.levels[index] for index in used.tolist())
    floats = values.dtype == float
    if floats and values.size and np.ptp(values) <= values.size and _whole(values):
        lowest = values.min()  # counting is ten times quicker than sorting
        codes, used = _renumbered((values - lowest).astype(np.intp), 0)
        found = used + lowest
    else:
        found, codes = np.unique(values, return_inverse=True)
    levels = found.tolist()
    if column.kind == "boolean":
        return codes, tuple(map(bool, levels))
    if floats and _whole(found):
        _check_not_rounded(name, found)
        return codes, tuple(map(int, levels))
    return codes, tuple(levels)


def _whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _renumbered(codes: Array, count: int) -> tuple[Array, Array]:
    occurs = np.bincount(codes, minlength=count) > 0
    return codes if occurs.all() else (np.cumsum(occurs) - 1)[codes], np.flatnonzero(occurs)


def _check_not_rounded(name: str, found: Array) -> None:
    long = found[np.abs(found) >= EXACT_INTEGERS]
    if (np.diff(long) <= _CROWDED * np.spacing(np.abs(long[1:]))).any():
        raise DataError(
            f"Column {name!r} holds long identifiers as floats, such as {long[0]:.0f}, and floats "
            "round neighbours to one value. Read it as text or as integers, as with "
            f'pandas.read_csv(path, dtype={{{name!r}: "Int64"}}).'
        )


class Finder:
    """Finds labels among levels: by value, whatever type holds it, or else as they are printed."""

    def __init__(self, levels: Iterable[Hashable]) -> None:
        self._levels = tuple(levels)
        self._by_value = {_value(level): index for index, level in enumerate(self._levels)}
        self._by_text: dict[str, int] = {}

    def __call__(self, label: Any) -> int | None:
        """The label's position, or None."""
        if isinstance(label, Hashable) and (at := self._by_value.get(_value(label))) is not None:
            return at
        if not self._by_text:
            numbered = enumerate(self._levels)
            self._by_text = {text: index for index, level in numbered for text in _texts(level)}
        return next((self._by_text[text] for text in _texts(label) if text in self._by_text), None)


def _is_time(label: object) -> bool:
    return isinstance(label, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)


def _value(label: Any) -> Hashable:
    """Equal for equal numbers, instants and durations, from whichever library."""
    if not _is_time(label):
        return _own_value(label, False) if isinstance(label, np.generic | bytes) else label
    if hasattr(label, "to_numpy"):
        label = label.to_numpy()  # pandas' own, which keeps the nanoseconds
    elif isinstance(label, datetime.timedelta):
        label = np.timedelta64(label)
    elif isinstance(label, datetime.datetime) and label.tzinfo:
        label = np.datetime64(label.astimezone(datetime.UTC).replace(tzinfo=None))
    elif isinstance(label, datetime.date):
        label = np.datetime64(label)
    return label.dtype.kind, int(label.astype(f"{label.dtype.kind}8[ns]").astype(np.int64))


def _texts(label: Any) -> tuple[str, ...]:
    if isinstance(label, float) and label.is_integer():
        return str(label), str(int(label))
    if type(label) is int:
        return str(label), f"{label}.0"
    return (str(label).removesuffix(" 00:00:00"), str(label)) if _is_time(label) else (str(label),)


def recode(name: str, column: Column, known: Levels, source: str = "the fit never saw") -> Array:
    """The codes of complete rows among earlier levels. With no `source` to blame, -1 if new."""
    if column.kind == "category" and column.levels == known:
        return column.values
    codes, found = encode(name, column)
    if found == known:
        return codes
    positions = list(map(Finder(known), found))
    if source and (unseen := [level for level, at in zip(found, positions) if at is None]):
        shown = (repr(u) if isinstance(u, str) and u != u.strip() else u for u in unseen)
        raise DataError(
            f"Column {name!r} has levels that {source}: {listing(shown)}. "
            f"Use only {listing(known)}."
        )
    return np.array([-1 if at is None else at for at in positions], dtype=np.intp)[codes]
