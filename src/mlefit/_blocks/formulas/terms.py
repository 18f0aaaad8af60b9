"""A formula's terms, and which of their factors lose a baseline to keep the matrix full rank."""

import ast
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlefit._blocks.formulas.expressions import calls, syntax
from mlefit._errors import ModelError, import_extra


class Term(NamedTuple):
    """A product of factors; of none, for the intercept."""

    factors: tuple[str, ...]
    multiplier: float


class Terms(NamedTuple):
    """What a formula says, before there are data."""

    fitted: tuple[Term, ...]  # in the order of their coefficients
    offsets: tuple[str, ...]
    sources: dict[str, str]  # the Python expression of each factor and offset


Coding = tuple[tuple[str, bool], ...]  # factors, and whether each leaves out its baseline


@functools.lru_cache(maxsize=256)
def read_terms(text: str) -> Terms:
    """Parse a right-hand side, or raise `SyntaxError` with the reason."""
    formulaic = import_extra("formulaic", "formula")
    try:
        parsed = formulaic.Formula(text, _ordering="none")
    except formulaic.errors.FormulaicError as error:
        raise SyntaxError(str(error)) from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise SyntaxError(
            "It must be one right-hand side. Name the response after the model, and give each "
            "parameter a formula of its own."
        )
    fitted, offsets, sources = [], [], {}
    for term in parsed:
        names, numbers = [], []
        for factor in term.factors:
            if factor.eval_method.value == "literal":
                numbers.append(float(factor.expr))
                continue
            names.append(factor.expr)
            is_column = factor.eval_method.value == "lookup"
            sources[factor.expr] = f"Q({factor.expr!r})" if is_column else factor.expr
        if not any(_count_offsets(sources[name]) for name in names):
            fitted.append(Term(tuple(names), math.prod(numbers)))
        elif len(term.factors) == 1 and calls(syntax(sources[names[0]]), "offset"):
            offsets.append(names[0])
        else:
            raise ModelError(f"An offset must be a term of its own, unlike {term} in {text!r}.")
    if "offset" in text:
        tokens = import_extra("formulaic.parser.algos", "formula").tokenize(text)
        if sum(_count_offsets(t.token) for t in tokens if t.kind.value == "python") > len(offsets):
            raise ModelError(
                f"{text!r} subtracts or repeats an offset, and a formula would only leave that "
                "term out. Put the arithmetic inside, as in + offset(-z) or + offset(2 * z)."
            )
    return Terms(_after_their_parts(fitted), tuple(offsets), sources)


def _count_offsets(source: str) -> int:
    return sum(calls(node, "offset") for node in ast.walk(syntax(source)))


def _after_their_parts(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The order as written, except that `a:b` waits for `a` and `b`."""
    sets = [frozenset(term.factors) for term in terms]
    places = [
        (max(at for at, other in enumerate(sets) if other <= own) if own else -1, len(own))
        for own in sets
    ]
    return tuple(terms[at] for at in sorted(range(len(terms)), key=places.__getitem__))


@functools.lru_cache(maxsize=256)
def codings(terms: tuple[Term, ...], spanning: frozenset[str]) -> tuple[tuple[Coding, float], ...]:
    """The blocks of columns, each with its multiplier. `spanning` factors' columns sum to one.

    Such a factor is a constant plus its contrasts, so a term is a sum of products of contrasts.
    Each product goes to the first term that has it, taking low orders first, as R does.
    """
    taken: set[frozenset[str]] = set()
    blocks = {}
    for term in sorted(terms, key=lambda term: len(term.factors)):
        choices = [[(f,), ()] if f in spanning else [(f,)] for f in term.factors]
        products = [sum(choice, ()) for choice in itertools.product(*choices)]
        new = [product for product in products if frozenset(product) not in taken]
        taken.update(map(frozenset, new))
        blocks[term] = _merged(tuple((f, f in spanning) for f in product) for product in new)
    return tuple((coding, term.multiplier) for term in terms for coding in blocks[term])


def _merged(products: Iterable[Coding]) -> list[Coding]:
    """Join a product and the same times a factor's contrasts into one with all its levels."""
    kept: list[Coding] = []
    for product in sorted(products, key=len):
        for smaller in kept:
            extra = set(product) - set(smaller)
            if len(smaller) + 1 == len(product) and len(extra) == 1 and min(extra)[1]:
                whole = tuple((f, reduced and (f, reduced) not in extra) for f, reduced in product)
                kept = _merged([*(other for other in kept if other != smaller), whole])
                break
        else:
            kept.append(product)
    return kept
