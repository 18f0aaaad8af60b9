"""Random effects in a linear predictor: their parameters, latent values and starts."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlefit._blocks.formulas.design import Formula, parse
from mlefit._blocks.formulas.groups import Groups, RandomTerm
from mlefit._blocks.rules import Row
from mlefit._data.sparse import dense_rows
from mlefit._errors import ModelError
from mlefit._model.constraints import Constraint, positive
from mlefit._model.latent import Latent
from mlefit._model.matrices import correlation_matrix

_ROWS, _RIDGE = 4096, 1e-10  # for a start


@dataclass(frozen=True)
class Effects:
    """Standard normals by group, times their scales. Without `terms` they shift the intercept."""

    name: str
    groups: Groups
    terms: Formula | None
    correlated: bool

    @classmethod
    def of(cls, parameter: str, term: RandomTerm) -> "Effects":
        terms = None if term.terms == "1" else parse(parameter, term.terms)
        if terms and terms.offset:
            raise ModelError(
                f"An offset cannot vary by group. Move it out of ({term.terms} | ...)."
            )
        name = "_".join([parameter, *term.groups.names]).replace("[", "_")
        return cls(name, term.groups, terms, term.correlated and terms is not None)

    @property
    def designs(self) -> tuple[Groups | Formula, ...]:
        return (self.groups, self.terms) if self.terms else (self.groups,)

    @property
    def scales(self) -> tuple[str, ...]:
        return (f"{self.name}_sd", f"{self.name}_correlation")[: 1 + self.correlated]

    @property
    def parameters(self) -> dict[str, Constraint]:
        width = (self.terms.matrix,) if self.terms else ()
        constraints = [positive(width), *map(correlation_matrix, width)]
        latent = Latent((self.groups.codes, *width), scales=self.scales)
        return dict(zip(self.scales, constraints)) | {self.name: latent}

    def value(self, row: Row) -> Any:
        values, (sd, *correlation) = row[self.name][row[self.groups.codes]], self.scales
        if self.terms is None:
            return row[sd] * values
        root = row[sd][:, None] * (
            jnp.linalg.cholesky(row[correlation[0]]) if correlation else np.eye(len(values))
        )
        # In this order, what the latent values are multiplied by is worked out once for a point.
        loadings = (row[self.terms.matrix][:, None] * root).sum(axis=0)
        return (loadings * values).sum()

    def start(self, spread: float, columns: Row) -> Row:
        """Each effect moves the predictor by about `spread`, wherever the terms have their zero."""
        if self.terms is None:
            return {self.scales[0]: spread}
        matrix = columns[self.terms.matrix]
        (matrix,) = dense_rows(
            {"": matrix}, slice(None, None, 1 + matrix.shape[0] // _ROWS)
        ).values()
        sizes = np.sqrt((matrix**2).mean(axis=0))
        matrix = matrix / (sizes := np.where(sizes > 0, sizes, 1))
        moments = matrix.T @ matrix / len(matrix) if self.correlated else np.eye(len(sizes))
        covariance = np.linalg.inv(moments + _RIDGE * np.eye(len(sizes)))
        sd = np.sqrt(covariance.diagonal())
        return dict(zip(self.scales, (spread * sd / sizes, covariance / np.outer(sd, sd))))
