"""From what the user passed as `optimizer=` to an object with `minimize`."""

from collections.abc import Callable
from typing import Any

from mlefit._errors import ModelError, suggestion
from mlefit.optimizers._annealing import SANN
from mlefit.optimizers._line_search import CG
from mlefit.optimizers._newton import Newton
from mlefit.optimizers._objective import Optimizer
from mlefit.optimizers._optax import Optax
from mlefit.optimizers._scipy import BFGS, LBFGSB, NelderMead

_NAMED: dict[str, Callable[[], Optimizer]] = {
    kind.name.lower(): kind for kind in (Newton, NelderMead, BFGS, CG, LBFGSB, SANN)
}


def choose(optimizer: Any, seed: int) -> Optimizer:
    """The optimizer meant by a name, an optax transformation, or an object."""
    if isinstance(optimizer, str):
        name = optimizer.lower()
        if name not in _NAMED:
            raise ModelError(f"Unknown optimizer {optimizer!r}. {suggestion(name, list(_NAMED))}")
        return SANN(seed=seed) if name == "sann" else _NAMED[name]()
    if not isinstance(optimizer, type):
        if hasattr(optimizer, "minimize"):
            return optimizer
        if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
            return Optax(optimizer)
    raise ModelError(
        "optimizer must be a name, an optax transformation such as optax.adam(0.1), or an "
        f"instance with a minimize(objective, start) method; got {optimizer!r}."
    )
