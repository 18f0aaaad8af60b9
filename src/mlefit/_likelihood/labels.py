"""Find a formula's terms among its coefficients' labels, which are all that a stored fit has."""

import re
from collections.abc import Sequence

_LEVEL_END = re.compile(r"\](?=:|$)")  # a level may hold brackets of its own, as "(0, 5]" does
_CATEGORY = re.compile(r"C\(([^,()]+)[,)]")


def places_of(key: str, labels: Sequence[str]) -> list[int]:
    """The labels that are `key`, or else of the term `key`, however it is spaced or ordered.

    Failing those, `site` stands for `C(site)`.
    """
    key, labels = "".join(key.split()), ["".join(label.split()) for label in labels]
    wanted, terms = _factors(key), list(map(_factors, labels))
    if key in labels or "]" in key[-1:] or "]:" in key:
        return [labels.index(key)] if labels.count(key) == 1 else []
    bare = [sorted(found[1] if (found := _CATEGORY.match(f)) else f for f in own) for own in terms]
    each = ([k for k, term in enumerate(own) if term == wanted] for own in (terms, bare))
    return next(filter(None, each), [])


def _factors(label: str) -> list[str]:
    """The factors of a product, without their levels."""
    factors, depth, at = [""], 0, 0
    while at < len(label):
        letter = label[at]
        if letter == "[" and not depth and (end := _LEVEL_END.search(label, at)):
            at = end.start()
        elif letter == ":" and not depth:
            factors.append("")
        else:
            factors[-1] += letter
            depth += (letter in "({") - (letter in ")}")
        at += 1
    return sorted(factors)
