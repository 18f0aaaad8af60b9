"""The bootstrap, with percentile and BCa intervals."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlefit._base import Array, Value, double_precision, read_only, whole_number
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing, warn
from mlefit._inference import resampling
from mlefit._inference.derived import Formula, checked_method
from mlefit._inference.influence import Influence
from mlefit._inference.intervals import Intervals
from mlefit._problem.entries import Entries
from mlefit._progress import progress_bar
from mlefit._result.record import Record, row_lengths
from mlefit._result.wald import normal_quantile
from mlefit._solve.solution import AT_BOUND, NOT_SMOOTH


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Displayed):
    """Refits to resampled data. Failed replicates are NaN, and `failures` counts them by cause."""

    kind: str
    failures: Mapping[str, int]
    notes: tuple[str, ...]
    _entries: Entries
    _values: Array
    _replicates: Array
    _accelerations: Array | None
    _influence: Influence | None

    @property
    def n(self) -> int:
        return len(self._replicates)

    @property
    def n_failed(self) -> int:
        return sum(self.failures.values())

    @property
    def estimates(self) -> dict[str, Value]:
        return self._entries.split(self._values)

    @property
    def replicates(self) -> dict[str, Array]:
        """Each parameter with a leading axis of length `n`."""
        return self._entries.split(self._replicates)

    @property
    def _used(self) -> Array:
        return self._replicates[~np.isnan(self._replicates).any(axis=1)]

    @property
    def covariance(self) -> Array:
        centered = self._used - self._used.mean(axis=0)
        return centered.T @ centered / (len(centered) - 1)

    @property
    def standard_errors(self) -> dict[str, Value]:
        return self._entries.split(self._errors)

    @property
    def _errors(self) -> Array:
        centered = self._used - self._used[0]  # exact for a fixed entry
        return row_lengths((centered - centered.mean(axis=0)).T) / np.sqrt(len(centered) - 1)

    @double_precision
    def confint(self, level: float = 0.95, method: str = "percentile") -> Intervals:
        """Intervals by "percentile" or "bca"."""
        from scipy.special import ndtr, ndtri  # slow to import

        used, z = self._used, normal_quantile(level) * np.array([-1, 1])
        shares = np.tile(ndtr(z), (len(self._values), 1))
        if (method := checked_method(method, "percentile", "bca")) == "bca":
            if self._accelerations is None:
                raise ModelError(
                    "BCa needs the score of each row, which a total or a stored bootstrap does "
                    'not give. Use method="percentile".'
                )
            # Refits of an unchanged statistic differ from it by their convergence error alone.
            side = (used - self._values) / self._errors
            bias = ndtri(((side < -1e-6).mean(axis=0) + (side <= 1e-6).mean(axis=0)) / 2)[:, None]
            shares = ndtr(bias + (bias + z) / (1 - self._accelerations[:, None] * (bias + z)))
            shares[np.ptp(used, axis=0) == 0] = 0.5
        ends = np.full(shares.shape, np.nan)
        lost = np.isnan(shares).any(axis=1)
        for entry in np.flatnonzero(~lost):
            ends[entry] = np.quantile(used[:, entry], shares[entry])
        if lost.any():
            labels = listing(np.compress(lost, self._entries.labels))
            warn(f'Every replicate of {labels} is on one side, so BCa fails. Use "percentile".')
        title = f"{method.replace('bca', 'BCa')} bootstrap"
        shown, notes = range(len(ends)), (self._count(), *self.notes)
        return Intervals(self._entries, self._values, ends, shown, level, title, notes=notes)

    @double_precision
    def derive(self, function: Any) -> "Bootstrap":
        """The bootstrap of a function of the estimates dict, from the same replicates."""
        formula = Formula.of(function, self._entries, self._values, truths=True)
        values, jacobian = formula.at(self._values)
        replicates = np.array([formula.at(replicate)[0] for replicate in self._replicates])
        failed = np.isnan(self._replicates).any(axis=1)
        undefined = ~np.isfinite(replicates).all(axis=1) & ~failed
        replicates[failed | undefined] = np.nan
        failures = dict(Counter(self.failures) + Counter(not_finite=int(undefined.sum())))
        influence = self._influence
        if influence is not None:
            influence = influence._replace(root=jacobian @ influence.root)
        return _assembled(
            self.kind, failures, self.notes, formula.entries, values, replicates, influence
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Bootstrap, tuple(vars(replace(self, _influence=None)).values())

    def _count(self) -> str:
        causes = listing(f"{words(kind)} {count:,}" for kind, count in self.failures.items())
        failed = f"{self.n_failed:,} failed" + (f" ({causes})" if causes else "")
        return f"Replicates: {self.n - self.n_failed:,} used, {failed}"

    def _columns(self) -> dict[str, Any]:
        low, high = np.quantile(self._used, [0.025, 0.975], axis=0)
        names = ("parameter", "estimate", "standard_error", "low", "high")
        return dict(zip(names, (self._entries.labels, self._values, self._errors, low, high)))

    def _report(self) -> Report:
        rows = estimate_rows(*self._columns().values())
        below = ["Standard errors: spread of the replicates", "Intervals: percentile"]
        above = [self._count(), *self.notes]
        return Report(f"Bootstrap: {self.kind}", "", above, estimate_header(), rows, below)


def _assembled(
    kind: str,
    failures: Mapping[str, int],
    notes: tuple[str, ...],
    entries: Entries,
    values: Array,
    replicates: Array,
    influence: Influence | None,
) -> Bootstrap:
    accelerations = None if influence is None else influence.accelerations(kind == "clusters")
    arrays = read_only(values.copy()), read_only(replicates), accelerations
    result = Bootstrap(kind, failures, notes, entries, *arrays, influence)
    if result.n - result.n_failed < 2:
        raise DataError(
            f"The bootstrap has nothing to go on. {result._count()}. Simplify the model."
        )
    if failures:
        warn(f"{result._count()}. The results leave those out, so they may be too narrow.")
    return result


def _cautions(fit: Record, kind: str) -> tuple[str, ...]:
    notes = []
    if fit.covariance_kind == "hac" or (fit.covariance_kind == "cluster" and kind != "clusters"):
        unit = "clusters" if kind == "clusters" else "rows"
        notes.append(
            f"This bootstrap takes {unit} to be independent, unlike the {fit._estimator} errors."
        )
    if edge := [label for p in fit.problems if p.kind == AT_BOUND for label in p.parameters]:
        notes.append(f"The bootstrap is unreliable at a bound, as for {listing(edge)}; profile it.")
    return tuple(notes)


def bootstrap(
    fit: Record, n: int, kind: str | None, cluster: Any, seed: int, progress: bool | None
) -> Bootstrap:
    """See `Fit.bootstrap`."""
    problem, solution, _ = fit._live("The bootstrap")
    problem.need_memory("The bootstrap")
    n = whole_number(n, "n", 2, resampling.MAX_REPLICATES)
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    if grave := [p for p in fit.problems if p.kind not in (AT_BOUND, NOT_SMOOTH)]:
        raise ModelError(f"The bootstrap needs an estimate to resample round. {grave[0]}")
    clustered = cluster is not None or fit.covariance_kind == "cluster"
    kind = kind or ("clusters" if clustered else "rows")
    kind = checked_method(kind, "rows", "clusters", "parametric", what="kind")
    if (kind == "clusters" and not clustered) or (kind != "clusters" and cluster is not None):
        raise ModelError('kind="clusters" and cluster= go together, unless the fit has clusters.')
    problem = problem if cluster is None else problem.with_groups(cluster)
    if kind == "parametric":
        draw = resampling.model_draws(problem, solution.point, rng, "The parametric bootstrap")
    else:
        draw = resampling.row_draws(problem, rng, kind == "clusters")

    if notes := _cautions(fit, kind):
        warn(" ".join(notes))

    replicates, failures = [], Counter[str]()
    size = resampling.numbers_per_set(problem, repeated=kind == "parametric")
    start = solution.point if solution.inland is None else solution.inland
    with progress_bar(progress, "Bootstrap", "fits", n) as advance:
        for _, solutions, causes in resampling.refits(draw, size, start, n, advance):
            failures.update(filter(None, causes))
            failed = np.array([bool(cause) for cause in causes])[:, None]
            replicates.append(np.where(failed, np.nan, problem.layout.natural(solutions.points)))
    found = np.concatenate(replicates), Influence.of(problem, solution)
    return _assembled(kind, dict(failures), notes, fit._entries, fit._values, *found)
