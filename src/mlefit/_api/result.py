"""The result of a fit, and the way in to everything that can be done with it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mlefit._base import Array, double_precision
from mlefit._display import plots
from mlefit._display.latent import LatentValues
from mlefit._display.predictions import Effects, Prediction
from mlefit._display.report import Displayed, Report, df_column
from mlefit._display.summary import summarize
from mlefit._errors import DataError, ModelError, suggestion, warn
from mlefit._inference.comparison.footing import stored_footing
from mlefit._inference.diagnostics import checking
from mlefit._inference.diagnostics.panel import panel
from mlefit._inference.diagnostics.spectrum import spectrum
from mlefit._inference.functions import prediction
from mlefit._inference.functions.derived import Derived, checked_method
from mlefit._inference.functions.effects import effects
from mlefit._inference.hypotheses.significance import Test
from mlefit._inference.hypotheses.wald_test import wald_test
from mlefit._inference.intervals import Intervals, two_sided
from mlefit._inference.profiling import contours, profiles
from mlefit._inference.profiling.limits import entry_roots, profile_intervals
from mlefit._inference.profiling.quantities import Quantities
from mlefit._inference.resampling.bootstrap import bootstrap
from mlefit._inference.resampling.replicates import Bootstrap
from mlefit._result import storage
from mlefit._result.covariance import choose_estimator, with_units
from mlefit._result.record import Record
from mlefit._result.verdict import FEW_CLUSTERS


class Fit(Record, Displayed):
    """Estimates, their uncertainty, and the verdict on both. Immutable."""

    __module__ = "mlefit"  # pickles name the class by its public path

    @property
    def latent(self) -> LatentValues | None:
        """The latent values' `estimates` and `standard_errors`, if the model has any."""
        return LatentValues(**vars(self._latent)) if self._latent else None

    @double_precision
    def with_covariance(
        self, covariance: str | None = None, *, cluster: Any = None, lags: int | None = None
    ) -> Self:
        """The same estimates under another kind of covariance, with no refit."""
        likelihood, solution, _ = self._live("Another covariance")
        likelihood = likelihood if cluster is None else likelihood.with_groups(cluster)
        clustered = cluster is not None or (covariance == "cluster" and likelihood.has_groups)
        estimator = choose_estimator(likelihood, covariance, lags, clustered)
        fit = self._of(with_units(likelihood, estimator), solution, estimator)
        if new := [p for p in fit.problems if p.kind == FEW_CLUSTERS and p not in self.problems]:
            warn(new[0].message)
        return fit

    @double_precision
    def confint(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        side: str = "both",
        parameters: str | Sequence[str] | None = None,
        progress: bool | None = None,
    ) -> Intervals:
        """Intervals by "wald" or "profile", for the names or labels in `parameters` or for all.

        With `side` "upper" or "lower" there is that one limit, by default from the profile, and
        the other end is the parameter's bound.

        >>> fit = ml.fit(ml.distributions.poisson, [4])
        >>> [round(end, 2) for end in fit.confint()["mu"]]
        [1.5, 10.66]
        """
        if isinstance(level, str):
            raise ModelError(f"The first argument is the level. Write method={level!r}.")
        entries = self._entries
        shown = entries.find_all(list(entries.shapes) if parameters is None else parameters)
        side = checked_method(side, "both", "upper", "lower", what="side")
        method = method or ("wald" if side == "both" else "profile")
        if checked_method(method, "wald", "profile") == "profile":
            return profile_intervals(self, shown, level, side, progress)
        ends = np.transpose(self._wald(two_sided(level, side)))
        title = f"Wald, {self._estimator}"
        return Intervals(entries, self._values, ends, shown, level, title, df=self._df, side=side)

    @double_precision
    def profile(
        self, name: str, level: float = 0.95, *, points: int = 41, progress: bool | None = None
    ) -> profiles.Profile:
        """The profile likelihood of a scalar parameter, or of an entry such as "beta[2]"."""
        entry = self._free_entry(name)
        quantities, (root,) = Quantities.entries_of(self), entry_roots(self, [entry], level)
        return profiles.profile_curve(self, quantities, entry, level, root, points, progress)

    @double_precision
    def contour(
        self,
        a: str,
        b: str,
        levels: float | Sequence[float] = (0.68, 0.95),
        *,
        points: int = 60,
        progress: bool | None = None,
    ) -> contours.Contour:
        """Joint confidence regions for two entries, with the others maximised out."""
        pair = self._free_entry(a), self._free_entry(b)
        return contours.profile_regions(self, pair, levels, points, progress)

    @double_precision
    def derive(self, function: Callable[[dict[str, Any]], Any] | str | Sequence[str]) -> Derived:
        """A `jax.numpy` function of the estimates dict: a number, an array, or a dict of them.

        The dict also gives an entry by its label, as `p["mu[x]"]`, and all those of a term.

        >>> fit = ml.fit(ml.distributions.exponential, [1.0, 2.0, 3.0, 2.0])
        >>> mean = fit.derive(lambda p: 1 / p["rate"])
        >>> round(mean.estimate, 3), round(mean.standard_error, 3)
        (2.0, 1.0)
        """
        return Derived.of(self, function, hold_bounds=True)

    @double_precision
    def wald_test(self, function: Callable[[dict[str, Any]], Any] | str | Sequence[str]) -> Test:
        """Test that `function(estimates)` is zero, or all the entries of some labels or terms.

        >>> visits = {"y": [1, 3, 5, 7, 2, 4], "site": list("aabbcc")}
        >>> fit = ml.fit(ml.regression(ml.distributions.poisson, mu="site"), visits)
        >>> test = fit.wald_test("mu[site]")
        >>> test.df, round(test.p_value, 3)
        (2, 0.112)
        """
        return wald_test(self, function)

    @double_precision
    def bootstrap(
        self,
        n: int = 1000,
        *,
        kind: str | None = None,
        cluster: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit `n` new data sets, of `kind` "rows", "clusters", "blocks" or "parametric".

        The default is "clusters" if the fit or this call has cluster labels, "blocks" if the fit
        has HAC errors, and otherwise "rows". Under latent values the clusters are their independent
        groups; if there is only one, the default is "parametric".

        >>> fit = ml.fit(ml.distributions.normal, [0.0, 2.0] * 50)
        >>> round(fit.bootstrap(500).standard_errors["mu"], 1)
        0.1
        """
        return bootstrap(self, n, kind, cluster, seed, progress)

    @double_precision
    def predict(
        self,
        data: Any = None,
        function: Callable[..., Any] | str | Sequence[str] | None = None,
        *,
        quantile: float | Sequence[float] | None = None,
        average: bool = False,
        by: Any = None,
        level: float = 0.95,
        method: str = "wald",
        groups: str = "known",
        part: str | None = None,
    ) -> Prediction:
        """Each row's parameters with intervals, for new `data` or for the rows fitted.

        Args:
            function: "mean" or "sd" of the response; its "cdf", "survival" or "hazard" at the value
                in the data; a parameter's name; a list of those; or a function of one row that
                names the parameters and columns it needs.
            quantile: one probability, or a list of them.
            average: whether to give one average over the rows, under the fit's weights.
            by: columns whose groups each get an average.
            method: of the intervals, "wald" or "profile".
            groups: latent values are those of a row's group if that is "known", and otherwise
                averaged over, as they all are with "average", and in averages over rows.

        >>> fit = ml.fit(ml.distributions.exponential, [1.0, 2.0, 3.0])
        >>> fit.predict({"y": [2.0]}, "survival").estimates["survival"].round(3)
        array([0.368])
        """
        options = level, method, groups, average, by
        return prediction.predict(self._part(part), self, data, function, quantile, *options)

    @double_precision
    def effects(
        self,
        *variables: str,
        of: Callable[..., Any] | str = "mean",
        by: Any = None,
        data: Any = None,
        level: float = 0.95,
        part: str | None = None,
    ) -> Effects:
        """The average slope in a column of numbers, or each level's contrast with the baseline.

        They are `of` anything that `predict` takes, and are averaged over the rows fitted or those
        of `data`, overall or `by` group.

        >>> visits = {"y": [1, 3, 5, 7], "site": ["a", "a", "b", "b"]}
        >>> fit = ml.fit(ml.regression(ml.distributions.poisson, mu="site"), visits)
        >>> round(fit.effects("site").estimates["site[b]"], 3)
        4.0
        """
        return effects(self._part(part), variables, of, data, by, level)

    @double_precision
    def membership(self, data: Any = None, *, part: str | None = None) -> Array:
        """The probability that each row came from each component of a mixture."""
        return prediction.membership(self._part(part), data)

    @double_precision
    def simulate(self, n: int | None = None, *, seed: int = 0) -> dict[str, Any]:
        """The model's columns with a new response; with `n`, that many data sets, stacked.

        A combined fit gives a dict of those by part. An extended one draws the number of events
        too, so its data sets lie end to end, and a column `data_set` numbers them.
        """
        return checking.simulate(self, n, seed)

    @double_precision
    def residuals(self, *, seed: int = 0, part: str | None = None) -> Array:
        """Quantile residuals, standard normal under the model.

        Those of discrete or censored rows are drawn from the range that the row allows.
        """
        return checking.residuals(self._part(part), seed)

    @double_precision
    def goodness_of_fit(
        self, n: int = 999, *, seed: int = 0, progress: bool | None = None
    ) -> checking.GoodnessOfFit:
        """Kolmogorov-Smirnov and Anderson-Darling tests, with p-values from `n` refits."""
        return checking.goodness_of_fit(self, n, seed, progress)

    @double_precision
    def plot(self, *, by: Any = None, seed: int = 0, part: str | None = None) -> Any:
        """A matplotlib figure of density, CDF or survival, Q-Q and P-P plots.

        With `by`, each group's survival curve over its Kaplan-Meier one, or if uncensored, its CDF.
        For an extended or binned fit, the histogram with the components and the pulls; for latent
        values, those with their intervals. Without a distribution of one response and the data to
        set it against, the estimates and intervals.
        """
        fit = self._part(part)
        if fit.latent and by is not None:
            raise ModelError("Latent values take no by=. Plot a prediction with average=True.")
        if by is not None:
            return panel(fit, seed, by)
        if fit.latent:
            return fit.latent.plot()
        if (model := fit._source and fit._source.likelihood.model) and not model.parts:
            if model.log_counts and not model.multivariate:
                return spectrum(fit)
            if not model.joint and (model.log_cdf or model.log_survival):
                return panel(fit, seed)
            with suppress(ModelError, DataError):  # a bare density may turn out to have no CDF
                return panel(fit, seed)
        return plots.intervals(None, self.labels, self._values, *self._wald(0.95)).figure

    @double_precision
    def to_dict(self) -> dict[str, Any]:
        """Everything but the model and data, ready for JSON. NaN becomes None."""
        return storage.to_dict(self, stored_footing(self))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The fit that `to_dict` was called on, without its model and data."""
        return cls(*storage.fields_from(stored))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit.from_dict, (self.to_dict(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _part(self, name: str | None) -> Self:
        """The fit as one part's rows see it, for the calls that do not refit."""
        if name is None:
            return self
        source = self._live("A part")
        if name not in self.parts:
            known = suggestion(name, list(self.parts)) if self.parts else "It is not combined."
            raise ModelError(f"{self.model_name} has no part {name!r}. {known}")
        part = source.likelihood.parts[name]
        return replace(self, model_name=part.model.name, _source=source._replace(likelihood=part))

    def _free_entry(self, name: str) -> int:
        if not isinstance(name, str):
            raise ModelError(f"Expected one name, such as {self.labels[0]!r}; got {name!r}.")
        entry = self._entries.find_one(name)
        if self._errors[entry] == 0:
            raise ModelError(f"{name!r} is fixed, so it has no profile. Fit with it free.")
        return entry

    def _report(self) -> Report:
        return summarize(self)

    def _columns(self) -> dict[str, Any]:
        names = ("parameter", "estimate", "standard_error", "low", "high", "fixed")
        columns = self.labels, self._values, self._errors, *self._wald(0.95), self._fixed
        return dict(zip(names, columns)) | df_column(self._df)
