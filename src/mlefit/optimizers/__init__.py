"""Optimizers. Each minimises an `Objective`; none knows any statistics or judges its own result."""

from mlefit.optimizers._annealing import SANN
from mlefit.optimizers._line_search import CG
from mlefit.optimizers._newton import Newton
from mlefit.optimizers._objective import Objective, Optimizer
from mlefit.optimizers._optax import Optax
from mlefit.optimizers._scipy import BFGS, LBFGSB, NelderMead

__all__ = [
    "BFGS",
    "CG",
    "LBFGSB",
    "SANN",
    "NelderMead",
    "Newton",
    "Objective",
    "Optax",
    "Optimizer",
]
