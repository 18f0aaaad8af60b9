"""Fit one model to many data sets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlefit._api.fits import Fits
from mlefit._api.groups import Options, fit_groups
from mlefit._api.partitioned_groups import fit_partitions
from mlefit._base import double_precision, whole_number
from mlefit._data.partitions import is_lazy
from mlefit._errors import DataError, ModelError, warn
from mlefit._model.model import Model, checked_model


@double_precision
def fit_many(
    model: Model,
    data: Any,
    *,
    by: Any = None,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    search: bool = True,
    weights: Any = None,
    covariance: str | None = None,
    missing: str = "raise",
    seed: int = 0,
    progress: bool | None = None,
) -> Fits:
    """Fit a model to data sets stacked along the first axis, or to the groups that `by` labels.

    `by` is a column name or an array. In stacked data, a 1-D column is shared by all data sets.
    The other arguments are those of `fit`, and hold for every data set.

    Warns:
        FitWarning: once, if any of the fits has problems.

    >>> plots = {"y": [1, 3, 5, 7], "site": ["a", "a", "b", "b"]}
    >>> ml.fit_many(ml.distributions.poisson, plots, by="site").estimates["mu"].round(3)
    array([2., 6.])
    """
    options = Options(start, fixed, search, covariance, whole_number(seed, "seed", 0))
    if checked_model(model).parts:
        raise ModelError(f"fit_many takes one table, unlike {model.name}. Call ml.fit in a loop.")
    if model.latents:
        raise ModelError("fit_many takes no latent values. Call ml.fit in a loop.")
    reading = {"weights": weights, "groups": by, "missing": missing}
    if is_lazy(data):
        fits = fit_partitions(model, data, reading, options)
    else:
        fits = fit_groups(model, data, reading | {"stacked": by is None}, options, progress)
    if np.isnan(fits.loglik).all():
        raise DataError(f"None of the data sets could be fitted. The first: {fits.problems[0][0]}")
    if any(fits.problems):
        warn(f"{fits._tally()} The first: {next(filter(None, fits.problems))[0]}")
    return fits
