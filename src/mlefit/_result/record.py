"""The numbers of a fit. Everything here survives pickling, but for the model and its data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from mlefit._base import Array, Value, double_precision, read_only, row_lengths
from mlefit._errors import ModelError
from mlefit._likelihood.entries import Entries
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.composition import Composition, Part, count_observations
from mlefit._result.covariance import Estimator, covariance_root
from mlefit._result.freedom import Freedom
from mlefit._result.latent import LatentRecord
from mlefit._result.leverage import may_rest_on_one_unit, measure_freedom
from mlefit._result.redundancy import count_parameters
from mlefit._result.verdict import FitProblem, describe, few_clusters
from mlefit._result.wald import wald_interval
from mlefit._verdict.solution import Solution


class Source(NamedTuple):
    """What a fit needs in order to refit. `root` is its covariance's, in free coordinates."""

    likelihood: RowLikelihood
    solution: Solution
    root: Array


class Point(NamedTuple):
    """Parameter values with their log-likelihood."""

    estimates: dict[str, Value]
    loglik: float


class StageResult(NamedTuple):
    """What one optimizer reached by itself, and how many evaluations it made."""

    optimizer: str
    estimates: dict[str, Value]
    loglik: float
    evaluations: int


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The state of a `Fit`, which is all that inference and display depend on."""

    model_name: str
    loglik: float
    n_observations: float
    n_parameters: float  # free and not redundant; whole, unless a penalty makes some count less
    n_dropped: int
    problems: tuple[FitProblem, ...]
    notes: tuple[str, ...]
    stages: tuple[StageResult, ...]
    other_maxima: tuple[Point, ...]
    _entries: Entries
    _values: Array
    _fixed: Array  # a mask
    _root: Array  # the covariance is this times its transpose, where it has a meaning
    _alternatives: Array  # rows of entries that fit as well as the estimates
    _estimator: Estimator
    _sampling: bool
    _stored_digests: Mapping[str, str] = field(default_factory=dict)
    _stored_footing: dict[str, Any] | None = None  # what the likelihood is of; not in format 1
    _freedom: Freedom | None = None  # of a robust covariance; not in format 1
    _composition: Composition = field(default_factory=Composition)
    _stored_latent: LatentRecord | None = None
    _source: Source | None = None

    @classmethod
    def _of(
        cls,
        likelihood: RowLikelihood,
        solution: Solution,
        estimator: Estimator,
        errors_only: bool = False,
    ) -> Self:
        """With `errors_only` the problems and errors are right, but intervals may not be."""
        layout = likelihood.layout
        entries, values = layout.entries, read_only(layout.natural(solution.point))
        root, estimator = covariance_root(likelihood, solution, estimator)

        def at(point: Array, value: float) -> Point:
            natural = values if point is solution.point else read_only(layout.natural(point))
            loglik = (value - likelihood.penalty(point)) * likelihood.weight_scale
            return Point(entries.split(natural), loglik)

        problems = [describe(finding, entries, values) for finding in solution.findings]
        wanted = estimator.robust and (not errors_only or may_rest_on_one_unit(solution, root))
        if freedom := measure_freedom(likelihood, solution, estimator) if wanted else None:
            named = {label for other in problems for label in other.parameters}
            lost = compress(entries.labels, freedom.unsupported(np.eye(len(values))))
            if labels := tuple(label for label in lost if label not in named):
                problems.append(few_clusters(labels, clustered=estimator.kind == "cluster"))
        alternatives = [other for finding in solution.findings for other in finding.alternatives]
        loglik = at(solution.point, solution.value).loglik
        count = count_parameters(likelihood, solution)
        return cls(
            likelihood.model.name,
            loglik,
            count_observations(likelihood),
            count,
            likelihood.n_dropped,
            tuple(problems),
            solution.notes + _cautions(likelihood, estimator),
            tuple(
                StageResult(stage.optimizer, *at(stage.point, stage.value), stage.evaluations)
                for stage in solution.stages
            ),
            tuple(at(*other) for other in solution.others),
            entries,
            values,
            ~np.isnan(layout.fixed),
            layout.push(solution.point, root),
            np.reshape(alternatives, (-1, len(values))),
            estimator,
            likelihood.sampling,
            _freedom=freedom,
            _composition=Composition.of(likelihood, solution.point, loglik, count),
            _source=Source(likelihood, solution, root),
        )

    @property
    def ok(self) -> bool:
        """Whether the fit is a regular maximum with standard errors that can be believed."""
        return not self.problems

    @property
    def labels(self) -> list[str]:
        """The flattened entries, such as `beta[2]`, in the order of `covariance`."""
        return list(self._entries.labels)

    @property
    def estimates(self) -> dict[str, Value]:
        return self._entries.split(self._values)

    @property
    def standard_errors(self) -> dict[str, Value]:
        """NaN for entries involved in a problem, and zero for fixed ones."""
        return self._entries.split(self._errors)

    @cached_property
    def covariance(self) -> Array:
        root = np.where(self._affected[:, None], np.nan, self._root)
        matrix = root @ root.T
        matrix[self._affected], matrix[:, self._affected] = np.nan, np.nan
        return read_only(matrix)

    @cached_property
    def correlation(self) -> Array:
        root = self._root / np.where(self._errors > 0, self._errors, np.nan)[:, None]
        return read_only(np.where(np.isnan(self.covariance), np.nan, (root @ root.T).clip(-1, 1)))

    @property
    def covariance_kind(self) -> str:
        """One of "hessian", "opg", "sandwich", "cluster" and "hac"."""
        return self._estimator.kind

    @property
    def lags(self) -> int | None:
        """The number of lags in a HAC covariance."""
        return self._estimator.lags

    @property
    def aic(self) -> float:
        """NaN under sampling weights, whose objective is no likelihood."""
        return math.nan if self._sampling else 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        return self.aic + self.n_parameters * (math.log(max(self.n_observations, 1)) - 2)

    @property
    def parts(self) -> dict[str, Part]:
        """Each part's `n_observations` and `loglik`, in a combined fit."""
        return dict(self._composition.parts)

    @property
    def penalty(self) -> float | None:
        """What a penalised fit adds to `loglik`, to give the sum that it maximised."""
        return self._composition.penalty

    @property
    def deviance(self) -> float | None:
        """Twice the gap between a binned fit and a perfect one."""
        return self._composition.deviance

    @property
    def deviance_df(self) -> float | None:
        """The degrees of freedom of its chi-square distribution, where no count is small."""
        return self._composition.deviance_df

    @cached_property
    def _latent(self) -> LatentRecord | None:
        if self._source is None:
            return self._stored_latent
        return double_precision(LatentRecord.of)(
            self._source.likelihood, self._source.solution.point
        )

    @property
    def _height(self) -> float:
        return self.loglik + (self.penalty or 0)

    @property
    def _unbounded(self) -> bool:
        return any(problem.unbounded for problem in self.problems)

    @cached_property
    def _affected(self) -> Array:
        return self._involved_in(*(problem.kind for problem in self.problems))

    def _involved_in(self, *kinds: str) -> Array:
        named = {label for p in self.problems if p.kind in kinds for label in p.parameters}
        involved = np.array([label in named for label in self._entries.labels], dtype=bool)
        # A spike leaves nothing to stand on, whichever parameter caused it.
        return involved | (~self._fixed & self._unbounded)

    @cached_property
    def _errors(self) -> Array:
        return read_only(np.where(self._affected, np.nan, row_lengths(self._root)))

    @cached_property
    def _df(self) -> Array:
        """Each entry's degrees of freedom; NaN if it has no error."""
        return self._df_of(np.eye(len(self._values)), self._errors)

    def _df_of(self, gradients: Array, errors: Array) -> Array:
        """The same for quantities with these gradients in the entries."""
        df, known = np.full(len(errors), np.nan), errors > 0
        df[known] = self._freedom.each(gradients[known]) if self._freedom else np.inf
        return read_only(df)

    def _wald(self, level: float) -> tuple[Array, Array]:
        entries = self._entries
        return wald_interval(self._values, self._errors, self._df, level, entries.low, entries.high)

    @property
    def _digests(self) -> Mapping[str, str]:
        return self._source.likelihood.digests() if self._source else self._stored_digests

    def _live(self, purpose: str) -> Source:
        if self._source is None:
            raise ModelError(
                f"{purpose} needs the model and data, which a stored fit does not hold. Get them "
                "back with ml.fit(model, data, start=fit.estimates)."
            )
        return self._source


def _cautions(likelihood: RowLikelihood, estimator: Estimator) -> tuple[str, ...]:
    weights = [part.table.weights for part in likelihood.parts.values()]
    cautions = []
    if estimator.kind == "hac" and likelihood.n_dropped:
        cautions.append("HAC treats the rows on either side of a dropped one as neighbours.")
    if (likelihood.sampling or likelihood.has_strata) and not estimator.robust:
        cautions.append("These errors ignore the sampling design; the sandwich allows for it.")
    if not likelihood.sampling and any(w is not None and (w % 1).any() for w in weights):
        cautions.append(
            "The weights count as frequencies though they are not whole numbers. For survey or "
            "inverse-probability weights, use sampling_weights=."
        )
    return tuple(cautions)
