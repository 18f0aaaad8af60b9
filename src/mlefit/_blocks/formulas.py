"""Design matrices from formulas, by formulaic, with nothing dropped or recoded in silence."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import aligned_copy, encode
from mlefit._declare.model import Column
from mlefit._errors import DataError, ModelError, import_extra, listing

_BACKTICKS = re.compile(r"`([^`]*)`")
_WHOLE_LEVEL = re.compile(r"(\[(?:\w\.)?-?\d+)\.0\]")  # numbers arrive as floats: [T.2.0]
_CONTEXT = {"offset": lambda values: values}  # never the caller's variables


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a formula, as a `Design`."""

    text: str
    variables: tuple[str, ...]
    offsets: tuple[str, ...]  # the terms that have no coefficient
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)  # of text
    read: tuple[str, ...] | None = None  # the variables that proved to be columns, once learnt
    spec: Any = field(default=None, compare=False, repr=False)

    @property
    def matrix(self) -> str:
        """The name of the design matrix. Parameters with one formula share it."""
        return f"~ {self.text}"

    @property
    def offset(self) -> str | None:
        """The name of the column of offsets, if there are any."""
        return f"offset in ~ {self.text}" if self.offsets else None

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.matrix, self.offset) if self.offset else (self.matrix,)

    def inputs(self, available: Collection[str]) -> tuple[str, ...]:
        if self.read is not None:
            return self.read
        # A bare `Sum` in C(site, Sum) is formulaic's, unless the data have such a column.
        own = import_extra("formulaic.transforms", "formula").TRANSFORMS
        own = {name for name in own if name[0].isupper() and len(name) > 1} | {"np", "contr"}
        return tuple(name for name in self.variables if name in available or name not in own)

    def learn(self, columns: Mapping[str, Column]) -> "Formula":
        if self.read is not None:
            return self
        read = self.inputs(columns)
        # Only levels that occur: an unused one would make the matrix collinear.
        levels = {name: encode(columns[name])[1] for name in read if columns[name].kind == "text"}
        learnt = replace(self, read=read, levels=levels)
        frame = learnt._frame(columns)
        spec = _formulaic().ModelSpec(formula=_terms(self.text), output="pandas")
        learnt = replace(learnt, spec=spec)
        matrix = learnt._evaluate(frame)
        learnt = replace(learnt, spec=matrix.model_spec)
        if len(matrix.columns) <= len(self.offsets):
            raise ModelError(f"The formula {self.text!r} has no term with a coefficient. Add 1.")
        learnt._check_rowwise(frame, matrix.to_numpy(float))
        return learnt

    def build(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        frame = self._frame(columns)
        matrix = self._evaluate(frame)
        if len(matrix) == len(frame):
            values = matrix.to_numpy(float)
        else:
            # Leave NaN for the caller to report, also where a NaN level became the baseline.
            lost = ~frame.index.isin(matrix.index)
            values = self._evaluate(frame, keep_missing=True).to_numpy(float, copy=True)
            values[lost & np.isfinite(values).all(axis=1)] = np.nan
        is_offset = matrix.columns.isin(self.offsets)
        if is_offset.sum() != len(self.offsets):
            raise DataError(f"An offset must be a number, unlike {listing(self.offsets)}.")
        labels = tuple(_WHOLE_LEVEL.sub(r"\1]", label) for label in matrix.columns[~is_offset])
        built = {self.matrix: Column(aligned_copy(values[:, ~is_offset]), labels=labels)}
        if self.offset:
            built[self.offset] = Column(aligned_copy(values[:, is_offset].sum(axis=1)))
        return built

    def _frame(self, columns: Mapping[str, Column]) -> Any:
        """A pandas frame of floats and categoricals with a plain index, whatever the data were."""
        pandas, data = import_extra("pandas", "formula"), {}
        for name in self.read or ():
            column = columns[name]
            if column.values.ndim != 1:
                raise DataError(
                    f"Column {name!r} of the formula {self.text!r} has shape "
                    f"{column.values.shape}. Give each variable a 1-D column of its own."
                )
            if name in self.levels:
                data[name] = pandas.Categorical.from_codes(
                    _codes(name, column, self.levels[name]), self.levels[name]
                )
            elif column.kind == "text":
                raise DataError(f"Column {name!r} held numbers in the fit, but now holds text.")
            else:
                data[name] = column.values.astype(float)
        length = next((len(column.values) for column in columns.values()), 1)
        return pandas.DataFrame(data, index=pandas.RangeIndex(length))

    def _evaluate(self, frame: Any, keep_missing: bool = False) -> Any:
        errors = import_extra("formulaic.errors", "formula")
        spec = self.spec.update(na_action="ignore" if keep_missing else "drop")
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                action: Any = "ignore" if keep_missing else "error"
                warnings.simplefilter(action, errors.DataMismatchWarning)
                return spec.get_model_matrix(frame, _CONTEXT)
        except errors.DataMismatchWarning as mismatch:
            found = re.search(r"\{(.*)\}", str(mismatch))
            raise DataError(
                f"The formula {self.text!r} met levels that it was not set up with: "
                f"{found[1] if found else mismatch}. Remove those rows, or fit with their levels."
            ) from None
        except (errors.FormulaicError, ValueError, TypeError) as error:
            raise DataError(
                f"The formula {self.text!r} cannot be evaluated on these data. {error}"
            ) from error

    def _check_rowwise(self, frame: Any, matrix: Array) -> None:
        """Refuse terms such as x - x.mean(), which would mean something else on new rows."""
        if len(matrix) < len(frame) or not np.isfinite(matrix).all():
            return  # reported with its rows once the matrix is built
        for row in {0, len(frame) - 1}:
            alone = self._evaluate(frame.iloc[[row]].reset_index(drop=True), keep_missing=True)
            gaps = np.abs(alone.to_numpy(float)[0] - matrix[row])
            same = gaps <= 1e-8 * np.abs(matrix).max(axis=0)
            if not same.all():
                raise ModelError(
                    f"The term {listing(alone.columns[~same])} depends on other rows, so it "
                    "would change on new data. Use center() or scale(), which remember the "
                    "fitted data, or compute it as a column first."
                )


def _codes(name: str, column: Column, levels: tuple[str, ...]) -> Array:
    codes, found = encode(column)
    position = {level: index for index, level in enumerate(levels)}
    if unseen := [level for level in found if str(level) not in position]:
        raise DataError(
            f"Column {name!r} has levels that the fit never saw: {listing(unseen)}. "
            f"Use only {listing(levels)}."
        )
    return np.array([position[str(level)] for level in found], dtype=int)[codes]


def _formulaic() -> Any:
    return import_extra("formulaic", "formula")


def _terms(text: str) -> Any:
    # Coefficients follow the order in which the terms are written.
    return _formulaic().Formula(text, _ordering="none")


def parse(parameter: str, text: object) -> Formula:
    """The design of a parameter's formula, not yet fitted to any data."""
    example = f'as in {parameter}="x + C(site)"'
    if not isinstance(text, str) or not text.strip(" ~"):
        raise ModelError(
            f"The formula for {parameter!r} must be text, {example}; got {text!r:.60}. To hold "
            "the parameter at a value, pass fixed= to ml.fit."
        )
    text = text.strip().removeprefix("~").strip()
    formulaic = _formulaic()
    try:
        terms = _terms(text)
        if not isinstance(terms, formulaic.SimpleFormula):
            raise ModelError(
                f"The formula for {parameter!r} must be one right-hand side, {example}; got "
                f"{text!r}. Name the response after the model, and give each parameter its own."
            )
        factors = [factor for term in terms for factor in term.factors]
        variables = tuple(dict.fromkeys(name for factor in factors for name in _variables(factor)))
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise ModelError(
            f"The formula for {parameter!r}, {text!r}, is not valid. {reason}"
        ) from None
    offsets = [term for term in terms if any("offset(" in f.expr for f in term.factors)]
    for term in offsets:
        if len(term.factors) > 1 or not _is_offset(term.factors[0].expr):
            raise ModelError(f"An offset must be a term of its own, unlike {term} in {text!r}.")
    return Formula(text, variables, tuple(term.factors[0].expr for term in offsets))


def _syntax(expression: str) -> ast.expr:
    quoted = _BACKTICKS.sub(lambda name: f"Q({name[1]!r})", expression)
    return ast.parse(quoted.strip(), mode="eval").body


def _calls(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == function


def _is_offset(expression: str) -> bool:
    return _calls(_syntax(expression), "offset")


def _variables(factor: Any) -> Iterator[str]:
    """The names that a factor reads. formulaic's own list omits columns called `scale` or `log`."""
    if factor.eval_method.value == "lookup":
        yield factor.expr
    elif factor.eval_method.value == "python":
        nodes: list[Any] = list(ast.walk(_syntax(factor.expr)))
        functions = [node.func for node in nodes if isinstance(node, ast.Call)]
        for node in nodes:
            if _calls(node, "Q") and node.args and isinstance(node.args[0], ast.Constant):
                yield str(node.args[0].value)
            elif isinstance(node, ast.Name) and node not in functions:
                yield node.id
