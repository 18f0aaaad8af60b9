"""Maximum-likelihood estimation that is right by default, or says why not."""

from mlefit import optimizers
from mlefit._api.evaluation import information, loglik, score, surface
from mlefit._api.fitting import fit
from mlefit._api.result import Fit
from mlefit._declare.constraints import Constraint, interval, positive, real, unit_interval
from mlefit._declare.matrices import correlation_matrix, covariance_matrix
from mlefit._declare.model import Model, joint_model, model
from mlefit._declare.vectors import ordered, simplex
from mlefit._errors import DataError, FitWarning, ModelError

__version__ = "0.1.0"

__all__ = [
    "Constraint",
    "DataError",
    "Fit",
    "FitWarning",
    "Model",
    "ModelError",
    "correlation_matrix",
    "covariance_matrix",
    "fit",
    "information",
    "interval",
    "joint_model",
    "loglik",
    "model",
    "optimizers",
    "ordered",
    "positive",
    "real",
    "score",
    "simplex",
    "surface",
    "unit_interval",
]
