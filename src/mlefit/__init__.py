"""Maximum-likelihood estimation that is right by default, or says why not."""

from mlefit import distributions, optimizers, special
from mlefit._api.evaluation import information, loglik, score, surface
from mlefit._api.fits import Fits
from mlefit._api.fitting import compare, fit, table
from mlefit._api.many import fit_many
from mlefit._api.result import Fit
from mlefit._blocks import (
    binned,
    censored,
    combine,
    extended,
    hurdle,
    mixture,
    normalized,
    ordinal,
    penalized,
    regression,
    rename,
    truncated,
    zero_inflated,
)
from mlefit._errors import DataError, FitWarning, ModelError
from mlefit._inference.hypotheses.likelihood_ratio import lr_test
from mlefit._inference.hypotheses.score_test import score_test
from mlefit._model.constraints import Constraint, interval, positive, real, unit_interval
from mlefit._model.latent import latent
from mlefit._model.matrices import correlation_matrix, covariance_matrix
from mlefit._model.model import Model, joint_model, model
from mlefit._model.vectors import ordered, simplex

__version__ = "0.2.0"

__all__ = [
    "Constraint",
    "DataError",
    "Fit",
    "FitWarning",
    "Fits",
    "Model",
    "ModelError",
    "binned",
    "censored",
    "combine",
    "compare",
    "correlation_matrix",
    "covariance_matrix",
    "distributions",
    "extended",
    "fit",
    "fit_many",
    "hurdle",
    "information",
    "interval",
    "joint_model",
    "latent",
    "loglik",
    "lr_test",
    "mixture",
    "model",
    "normalized",
    "optimizers",
    "ordered",
    "ordinal",
    "penalized",
    "positive",
    "real",
    "regression",
    "rename",
    "score",
    "score_test",
    "simplex",
    "special",
    "surface",
    "table",
    "truncated",
    "unit_interval",
    "zero_inflated",
]
