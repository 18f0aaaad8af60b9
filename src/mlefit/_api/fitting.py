"""Fit one data set."""

from collections.abc import Mapping
from typing import Any

from mlefit._api.result import Fit
from mlefit._base import double_precision, whole_number
from mlefit._display.table import Table
from mlefit._errors import ModelError, warn
from mlefit._inference.comparison.comparability import checked_fit
from mlefit._inference.comparison.ranking import Comparison
from mlefit._inference.diagnostics.spectrum import check_components
from mlefit._inference.functions.derived import checked_method
from mlefit._likelihood.assembly import make_likelihood
from mlefit._model.model import Model
from mlefit._progress import progress_bar
from mlefit._result.covariance import choose_estimator, with_units
from mlefit._solve.nodes import choose_nodes
from mlefit._solve.solver import solve
from mlefit.optimizers._choice import choose


@double_precision
def fit(
    model: Model,
    data: Any,
    *,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    optimizer: Any = "newton",
    finish: bool = True,
    search: bool = True,
    weights: Any = None,
    sampling_weights: Any = None,
    covariance: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    lags: int | None = None,
    nodes: int | None = None,
    missing: str = "raise",
    seed: int = 0,
    progress: bool | None = None,
) -> Fit:
    """Maximise a model's likelihood, and judge the result.

    Args:
        model: from `model`, `joint_model`, `distributions` or a building block.
        data: a mapping of columns, a pandas, polars, Arrow or Dask table, or one bare column. For
            a combined model, a dict of those by part, as `weights` and `cluster` may then be.
        start: values to climb from, for any of the parameters. A higher maximum elsewhere wins.
        fixed: values to hold, by name or by an entry's label such as "beta[2]".
        optimizer: a name, an object from `optimizers`, an optax transformation, or your own.
        finish: whether Newton steps follow another optimizer.
        search: whether to look for the highest maximum, or only to climb from the start.
        weights: frequencies, as an array or a column name.
        sampling_weights: survey weights, which make the sandwich the default covariance.
        covariance: "hessian", "opg", "sandwich" or "hac".
        cluster: labels for the cluster sandwich, as an array or a column name.
        strata: labels of a stratified sample, within which any clusters are nested.
        lags: of the HAC covariance; by default floor(4 (n / 100)^(2/9)).
        nodes: for each latent value, of which 1 is Laplace's approximation. By default there are
            as many as it takes, or where values are tied together, one that is checked.
        missing: "raise", or "drop" to leave out rows with a missing or infinite value.
        seed: for the search and for SANN.
        progress: whether to show a bar; by default only for long work that someone is watching.

    Warns:
        FitWarning: once, if the result has problems.

    >>> fit = ml.fit(ml.distributions.normal, [1.0, 2.0, 3.0, 6.0])
    >>> round(fit.estimates["mu"], 3), round(fit.standard_errors["mu"], 3)
    (3.0, 0.935)
    """
    seed = whole_number(seed, "seed", 0)
    method = choose(optimizer, seed)
    likelihood = make_likelihood(
        model,
        data,
        fixed,
        weights=weights,
        sampling_weights=sampling_weights,
        groups=cluster,
        strata=strata,
        missing=missing,
    )
    choose_nodes(likelihood, nodes)
    estimator = choose_estimator(likelihood, covariance, lags, clustered=cluster is not None)
    if strata is not None and not estimator.robust:
        raise ModelError(
            f"strata= gives the sandwich, not covariance={covariance!r}. Leave one out."
        )
    likelihood = with_units(likelihood, estimator)
    given = likelihood.layout.read_start(start)
    with likelihood.reporting(progress_bar(progress, f"Fitting {model.name}", "passes")):
        solution = solve(likelihood, given, method, finish, search, seed)
        check_components(likelihood, solution.point)
        result = Fit._of(likelihood, solution, estimator)
    if not result.ok:
        warn(" ".join(problem.message for problem in result.problems))
    return result


@double_precision
def compare(*fits: Any, data: Any = None, criterion: str = "aic", **named: Any) -> Comparison:
    """Rank fits to the same data by "aic", "aicc" or "bic". Keywords give them names.

    With `data`, models may stand in for fits, and are fitted first.

    >>> waits = [0.1, 0.3, 0.5, 1.2, 2.0, 6.1]
    >>> ml.compare(ml.distributions.normal, ml.distributions.exponential, data=waits).names
    ('exponential', 'normal')
    """
    criterion = checked_method(criterion, "aic", "aicc", "bic", what="criterion")
    if not fits and not named:
        raise ModelError("compare needs at least one fit, or models and data=.")

    def fitted(item: Any) -> Any:
        return (
            fit(item, data) if isinstance(item, Model) and data is not None else checked_fit(item)
        )

    unnamed = [(result.model_name, result) for result in map(fitted, fits)]
    return Comparison.of(
        unnamed + [(name, fitted(item)) for name, item in named.items()], criterion
    )


@double_precision
def table(
    *fits: Fit, exp: bool = False, digits: int = 3, level: float = 0.95, **named: Fit
) -> Table:
    """Fits side by side, as text, HTML, LaTeX, Markdown or a frame. Keywords give them names.

    Coefficients get a p-value, and with `exp` become ratios. They are the parameters that have a
    formula, and those declared `real`, except for single numbers beside a formula.

    >>> visits = {"y": [1, 3, 5, 7], "site": ["a", "a", "b", "b"]}
    >>> fit = ml.fit(ml.regression(ml.distributions.poisson, mu="site"), visits)
    >>> ml.table(visits=fit, exp=True).to_frame().round(2).values[1].tolist()
    ['visits', 'mu[site[T.b]]', 3.0, 1.73, 0.97, 9.3, 0.06]
    """
    every = [(getattr(own, "model_name", ""), own) for own in fits] + list(named.items())
    if not every:
        raise ModelError("table needs at least one fit.")
    if isinstance(exp, Fit):
        raise ModelError("exp= asks for ratios, so it cannot name a fit. Choose another name.")
    for name, own in every:
        if not isinstance(own, Fit):
            given = f"{name}=" * (name in named) + type(own).__name__
            raise ModelError(f"table takes results of ml.fit, each as one argument; got {given}.")
    return Table.of(every, bool(exp), whole_number(digits, "digits", 0, 15), level)
