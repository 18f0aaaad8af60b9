"""A formula as `Regressors`: it learns a coding from the first data, and keeps it for the rest."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from mlefit._base import Array
from mlefit._blocks.formulas import matrices
from mlefit._blocks.formulas.coding import (
    Coded,
    Numbers,
    code_categories,
    code_numbers,
    contrasts_of,
    has_few_entries,
)
from mlefit._blocks.formulas.evaluation import Factor, States, check_finite, evaluate
from mlefit._blocks.formulas.expressions import categorized, names_in, plain_name, remembers
from mlefit._blocks.formulas.terms import Coding, Term, Terms, codings, read_terms
from mlefit._data.columns import aligned_copy
from mlefit._data.levels import Finder, Levels, encode, first_of_each, recode
from mlefit._data.sparse import Matrix, check_cells, is_sparse, most_parameters
from mlefit._errors import DataError, ModelError, listing
from mlefit._model.designs import Column, Evidence, Rows, TextUse

# Inside a term these mean what they do in formulaic and Python, unless there is such a column.
_KNOWN = {
    "np",
    "contr",
    "Treatment",
    "Sum",
    "Helmert",
    "Diff",
    "Poly",
    "int",
    "float",
    "str",
    "bool",
}


@dataclass(frozen=True, eq=False)
class Learnt:
    """What the fitted data settled."""

    columns: dict[str, Levels | None] = field(default_factory=dict)  # with levels, for text
    levels: dict[str, Levels] = field(default_factory=dict)  # of categorical factors
    states: States = field(default_factory=dict)
    baselines: dict[str, Hashable] = field(default_factory=dict)  # where the formula names one
    layout: dict[Coding, tuple[float, slice]] = field(default_factory=dict)  # multipliers, places


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a formula."""

    text: str
    terms: Terms = field(compare=False, repr=False)
    learnt: Learnt | None = field(default=None, repr=False)
    absorbed: bool = False  # whether other parameters stand in for the intercept

    def without_level(self) -> "Formula":
        """Coded as with an intercept, which is then left out, unless it is the only term."""
        others = tuple(term for term in self.terms.fitted if term.factors)
        terms = self.terms._replace(fitted=(Term((), 1), *others))
        return replace(self, terms=terms, absorbed=bool(others))

    @property
    def matrix(self) -> str:
        """The name of the design matrix. Parameters with one formula share it."""
        return f"~ {self.text}" + ", less its intercept" * self.absorbed

    @property
    def offset(self) -> str | None:
        """The name of the column of offsets, if there are any."""
        return f"offset in ~ {self.text}" if self.terms.offsets else None

    @property
    def intercept(self) -> bool:
        """Whether the matrix starts with a column of ones."""
        return self.terms.fitted[:1] == (Term((), 1),) and not self.absorbed

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.matrix, self.offset) if self.offset else (self.matrix,)

    @property
    def constants(self) -> Mapping[str, object]:
        return {k: v for k, v in self.learnt.states.items() if v} if self.learnt else {}

    def inputs(self, available: Collection[str]) -> dict[str, TextUse]:
        if self.learnt:  # text is then checked against the fitted levels
            known = self.learnt.columns.items()
            return {k: TextUse.AS_WRITTEN if levels else TextUse.UNSAID for k, levels in known}
        uses: dict[str, TextUse] = {}
        for source in self.terms.sources.values():
            for name, use in names_in(source):
                if name not in _KNOWN or name in available or plain_name(source):
                    uses[name] = max(use, uses.get(name, use))
        return uses

    def categories(self, column: str) -> Levels | None:
        assert self.learnt is not None
        for name, source in self.terms.sources.items():
            if categorized(source) == column and (levels := self.learnt.levels.get(name)):
                return tuple(dict.fromkeys([self.learnt.baselines.get(name, levels[0]), *levels]))
        return self.learnt.columns.get(column)

    @np.errstate(all="ignore")  # what is not finite is reported by row
    def build(
        self, columns: Mapping[str, Column], rows: Rows
    ) -> tuple["Formula", dict[str, Column]]:
        learnt = self.learnt or Learnt()
        factors = self._factors(self.terms.sources, columns, rows, learnt)
        offsets = [factors.pop(name) for name in self.terms.offsets]
        if any(factor.categorical or factor.column.values.ndim > 1 for factor in offsets):
            raise DataError(f"An offset must be a number, unlike {listing(self.terms.offsets)}.")
        built = {self.matrix: self._matrix(factors, rows, learnt)}
        if self.offset:
            built[self.offset] = Column(aligned_copy(np.sum([f.column.values for f in offsets], 0)))
        return replace(self, learnt=learnt), built

    @np.errstate(all="ignore")
    def varied(
        self, name: str, column: Callable[[str], Column], rows: Rows, built: Mapping[str, Matrix]
    ) -> dict[str, Matrix]:
        learnt, sources = self.learnt, self.terms.sources
        assert learnt is not None
        moved = {own for own, source in sources.items() if name in dict(names_in(source))}
        layout = {k: v for k, v in learnt.layout.items() if moved.intersection(dict(k))}
        whole = is_sparse(built[self.matrix]) or moved.intersection(self.terms.offsets)
        needed = list(sources if whole else dict.fromkeys(own for k in layout for own, _ in k))
        inputs = {k for own in needed for k, _ in names_in(sources[own]) if k in learnt.columns}
        columns = {key: column(key) for key in inputs}
        if whole:
            return {key: own.values for key, own in self.build(columns, rows)[1].items()}
        factors, matrix = self._factors(needed, columns, rows, learnt), np.array(built[self.matrix])
        blocks = self._blocks(factors, [(k, own[0]) for k, own in layout.items()], rows, learnt)
        for coding, block in blocks.items():
            matrix[:, layout[coding][1]] = matrices.dense_block(block, slice(None))
        return {self.matrix: matrix}

    def _factors(
        self, names: Iterable[str], columns: Mapping[str, Column], rows: Rows, learnt: Learnt
    ) -> dict[str, Factor]:
        inputs = (name for name in self.inputs(columns) if name in columns)
        read = {name: self._variable(name, columns[name], learnt) for name in inputs}
        sources = ((name, self.terms.sources[name]) for name in names)
        return {k: evaluate(k, own, _read_by(own, read), rows, learnt.states) for k, own in sources}

    @np.errstate(all="ignore")
    def evidence(self, columns: Mapping[str, Column], rows: Rows) -> dict[str, Evidence]:
        """For each factor, a row of each level, or every row if it has a transform to teach."""
        inputs, found = {name: columns[name] for name in self.inputs(columns)}, {}
        read = {name: self._variable(name, column, Learnt()) for name, column in inputs.items()}
        for name, source in self.terms.sources.items():
            own = _read_by(source, inputs)
            if remembers(source):
                found[name] = Evidence(own, rows.frequencies)
                continue
            factor = evaluate(name, source, _read_by(source, read), rows, {})
            levelled = [column for column in own.values() if column.kind == "category"]
            firsts = (
                first_of_each(name, c) for c in levelled + [factor.column] * factor.categorical
            )
            picks = np.unique(np.concatenate([[0], *firsts]))
            found[name] = Evidence({key: column.take(picks) for key, column in own.items()}, None)
        return found

    @np.errstate(all="ignore")
    def taught(self, evidence: Mapping[str, Evidence]) -> "Formula":
        learnt = Learnt()
        for name, (columns, frequencies) in evidence.items():
            own = {key: self._variable(key, column, learnt) for key, column in columns.items()}
            count = max(map(len, own.values()), default=1)
            rows = Rows(count, frequencies, lambda _: "some rows", frozenset())
            factor = evaluate(name, self.terms.sources[name], own, rows, learnt.states)
            if factor.categorical:
                self._codes(name, factor, learnt)
        return replace(self, learnt=learnt)

    def _variable(self, name: str, column: Column, learnt: Learnt) -> Column:
        """A column whose text, if any, has the fitted levels: only those that occurred."""
        if column.values.ndim != 1:
            raise DataError(
                f"Column {name!r} of the formula {self.text!r} has shape "
                f"{column.values.shape}. Give each variable a 1-D column of its own."
            )
        if name not in learnt.columns and column.kind == "category":
            codes, found = encode(name, column)
            learnt.columns[name] = found
            return Column(codes, "category", levels=found)
        if levels := learnt.columns.setdefault(name, None):
            return Column(recode(name, column, levels), "category", levels=levels)
        if column.kind == "category":
            raise DataError(f"Column {name!r} held numbers in the fit, but now holds text.")
        return column

    def _blocks(
        self,
        factors: Mapping[str, Factor],
        layout: Sequence[tuple[Coding, float]],
        rows: Rows,
        learnt: Learnt,
    ) -> dict[Coding, matrices.Block]:
        """The products that make up the matrix."""
        codes = {k: self._codes(k, f, learnt) for k, f in factors.items() if f.categorical}

        def code(name: str, reduced: bool) -> Coded:
            if name not in codes:
                return code_numbers(name, factors[name], reduced)
            contrasts, levels = contrasts_of(factors[name]), learnt.levels[name]
            if (base := Finder(levels)(getattr(contrasts, "base", None))) is not None:
                learnt.baselines[name] = levels[base]
            self._check_width(len(levels) - reduced, name, has_few_entries(contrasts))
            return code_categories(name, contrasts, codes[name], levels, reduced)

        coded = {part: code(*part) for part in {part for coding, _ in layout for part in coding}}

        def block(coding: Coding, multiplier: float) -> matrices.Block:
            if coding and multiplier == 1:
                return [coded[part] for part in coding]
            constant = np.broadcast_to(float(multiplier), (rows.count, 1))
            return [
                Numbers(["" if coding else "Intercept"], constant),
                *map(coded.__getitem__, coding),
            ]

        return {coding: block(coding, multiplier) for coding, multiplier in layout}

    def _codes(self, name: str, factor: Factor, learnt: Learnt) -> Array:
        if factor.levels is not None:
            learnt.levels[name] = factor.levels
            return recode(name, factor.column, factor.levels, "the formula does not list")
        if name in learnt.levels:
            return recode(name, factor.column, learnt.levels[name])
        codes, learnt.levels[name] = encode(name, factor.column)
        return codes

    def _matrix(self, factors: Mapping[str, Factor], rows: Rows, learnt: Learnt) -> Column:
        spanning = frozenset(name for name, factor in factors.items() if factor.spans_intercept)
        layout = codings(self.terms.fitted, spanning)[self.absorbed :]
        named = self._blocks(factors, layout, rows, learnt)
        widths = {coding: matrices.width_of(block) for coding, block in named.items()}
        if not (width := sum(widths.values())):
            raise ModelError(f"The formula {self.text!r} has no term with a coefficient. Add 1.")
        for (coding, multiplier), end in zip(layout, accumulate(widths.values())):
            learnt.layout[coding] = multiplier, slice(end - widths[coding], end)
        blocks = [block for coding, block in named.items() if widths[coding]]
        sparse = matrices.will_be_sparse(blocks, rows.count)
        widest = ":".join(name for name, _ in max(widths, key=widths.__getitem__))
        self._check_width(width, widest, sparse)
        if sparse:
            matrix = matrices.sparse_matrix(blocks)
        else:
            check_cells(f"The formula {self.text!r}", (rows.count, width))
            matrix = matrices.dense_matrix(blocks, rows.count)
        column = Column(matrix, labels=matrices.labels_of(blocks))
        # Products can overflow; a plain column is infinite only where the model admits that.
        if any(len(block) > 1 for block in blocks) or rows.infinite.intersection(factors):
            check_finite(f"A term of {self.text!r}", column, rows)
        return column

    def _check_width(self, width: int, widest: str, sparse: bool) -> None:
        if width > (limit := most_parameters(sparse)) and not self.learnt:
            raise ModelError(
                f"The formula {self.text!r} needs at least {width:,} coefficients, the most for "
                f"{widest}; the limit is {limit:,} parameters. If that term is an identifier or "
                "was meant as numbers, remove or convert it. Otherwise merge its rare levels."
            )


def _read_by(source: str, columns: Mapping[str, Column]) -> dict[str, Column]:
    return {name: columns[name] for name, _ in names_in(source) if name in columns}


def parse(parameter: str, text: object) -> Formula:
    """The design of a parameter's formula, not yet fitted to any data."""
    if not isinstance(text, str) or not text.strip(" ~"):
        raise ModelError(
            f'The formula for {parameter!r} must be text, as in {parameter}="x + C(site)"; got '
            f"{text!r:.60}. To hold the parameter at a value, pass fixed= to ml.fit."
        )
    text = text.strip().removeprefix("~").strip()
    try:
        return Formula(text, read_terms(text))
    except SyntaxError as error:
        reason = str(error).splitlines()[0]
        raise ModelError(
            f"The formula for {parameter!r}, {text!r}, is not valid. {reason}"
        ) from None
