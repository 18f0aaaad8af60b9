"""A formula's random effects, written as in lme4: `(1 + x | g)`, `(x || g)` and `(1 | a/b)`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._data.levels import Levels, encode, recode
from mlefit._errors import DataError, ModelError
from mlefit._model.designs import Column, Rows, TextUse

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_NAME = re.compile(r"`([^`]+)`|([^\W\d][\w.]*)")


@dataclass(frozen=True, eq=False)
class _Learnt:
    levels: list[Levels]  # of each column
    seen: list[Array]  # the sorted keys that occur, of the first column, the first two, and so on
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Groups:
    """A `Design` that codes the combinations of some columns. One unseen gets the code -1."""

    names: tuple[str, ...]
    learnt: _Learnt | None = field(default=None, repr=False)

    @property
    def codes(self) -> str:
        return f"| {':'.join(self.names)}"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.codes,)

    @property
    def constants(self) -> Mapping[str, object]:
        return {}

    def inputs(self, available: Collection[str]) -> dict[str, TextUse]:
        return dict.fromkeys(self.names, TextUse.LABELS)

    def build(
        self, columns: Mapping[str, Column], rows: Rows
    ) -> tuple["Groups", dict[str, Column]]:
        if wide := [name for name in self.names if columns[name].values.ndim != 1]:
            raise DataError(f"Column {wide[0]!r} must have one group label in each row.")
        learnt = self.learnt or _learn([encode(name, columns[name]) for name in self.names])
        codes = np.zeros(rows.count, dtype=np.int64)
        for name, levels, seen in zip(self.names, learnt.levels, learnt.seen):
            own = recode(name, columns[name], levels, source="")
            keys = np.where((codes < 0) | (own < 0), -1, codes * len(levels) + own)
            codes = np.searchsorted(seen, keys)
            codes[seen.take(codes, mode="clip") != keys] = -1
        return replace(self, learnt=learnt), {self.codes: Column(codes, labels=learnt.labels)}


def _learn(each: list[tuple[Array, Levels]]) -> _Learnt:
    (codes, levels), *rest = each
    seen, labels = [np.arange(len(levels))], list(map(str, levels))
    for own, levels in rest:
        keys, codes = np.unique(codes * len(levels) + own, return_inverse=True)
        labels = [f"{labels[k // len(levels)]}:{levels[k % len(levels)]}" for k in keys.tolist()]
        seen.append(keys)
    return _Learnt([levels for _, levels in each], seen, tuple(labels))


class RandomTerm(NamedTuple):
    """The coefficients of some `terms` vary between groups."""

    terms: str
    groups: Groups
    correlated: bool


def _outermost(text: str, pattern: str) -> list[re.Match[str]]:
    """Matches that lie outside all brackets and quotes."""
    bare = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text)
    depths = np.cumsum([(letter in "([{") - (letter in ")]}") for letter in bare])
    return [match for match in re.finditer(pattern, bare) if not depths[match.start()]]


def _pieces(text: str, separators: str) -> list[str]:
    """Each but the first starts with its separator."""
    starts = [match.start() for match in _outermost(text, separators)]
    return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


def _groups(text: str, term: str) -> Iterator[Groups]:
    names: tuple[str, ...] = ()
    for level in _pieces(text, "/"):
        for piece in _pieces(level.removeprefix("/"), ":"):
            if not (found := _NAME.fullmatch(piece.removeprefix(":").strip())):
                raise ModelError(
                    f"In {term}, the bar must be followed by a column's name, or by names joined "
                    "with / or :. Write a term for each crossed factor, as (1 | a) + (1 | b)."
                )
            names += (found[1] or found[2],)
        yield Groups(names)


def split_random(text: str) -> tuple[str, list[RandomTerm]]:
    """A formula without its random effects, and those."""
    fixed, found = "", dict[Groups, RandomTerm]()
    for piece in _pieces(text, "[+-]"):
        term = piece.removeprefix("+").strip()
        enclosed = term.startswith("(") and len(_outermost(term, r"[^\s]")) == 1
        if not (bars := _outermost(term[1:-1], r"\|\|?") if enclosed else []):
            fixed += piece
            continue
        terms, correlated = term[1 : bars[0].start() + 1].strip(), bars[0][0] == "|"
        for groups in _groups(term[bars[0].end() + 1 : -1], term):
            own = RandomTerm(terms, groups, correlated)
            found[groups] = _joined(found[groups], own, text) if groups in found else own
    if not found:
        return text, []
    fixed = fixed.strip().removeprefix("+").strip()
    return f"1 {fixed}".strip() if fixed[:1] in ("", "-") else fixed, list(found.values())


def _joined(first: RandomTerm, second: RandomTerm, text: str) -> RandomTerm:
    """`(1 | g) + (0 + x | g)` is `(1 + x || g)`."""
    slope = re.fullmatch(r"0\s*\+([^+*]+)|([^+*]+)-\s*1", second.terms)
    if slope is None or (first.correlated and first.terms != "1"):
        raise ModelError(
            f"{text!r} has several terms for {first.groups.codes[2:]}. Join them, as (1 + x | g), "
            "or as (1 + x || g) if they are to be uncorrelated."
        )
    return RandomTerm(f"{first.terms} + {(slope[1] or slope[2]).strip()}", first.groups, False)
