"""What a fit says of its latent values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mlefit._base import Array, read_only
from mlefit._likelihood.marginal.conditional import posterior
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood


@dataclass(frozen=True, eq=False, repr=False)
class LatentRecord:
    """By array: the conditional modes, their spread, and the labels along each axis."""

    estimates: Mapping[str, Array]
    standard_errors: Mapping[str, Array]
    labels: Mapping[str, Sequence[Sequence[str] | None]]
    grouped: Sequence[str]  # those whose first axis is a column's levels
    method: str

    @classmethod
    def of(cls, likelihood: RowLikelihood, point: Array) -> Self | None:
        parts = [p for p in likelihood.parts.values() if isinstance(p, MarginalLikelihood)]
        estimates, errors, labels, grouped = {}, {}, {}, []
        for part in parts:
            natural = part.layout.entries.split(part.layout.natural(point))
            for name, own in part.model.latents.items():
                places = part.reading.places(name)
                root = _root([natural[scale] for scale in own.scales])
                estimates[name], errors[name] = map(read_only, _moments(part, point, places, root))
                labels[name] = [part.table.labels.get(length) for length in own.shape]
                grouped += [name] * any(isinstance(length, str) for length in own.shape[:1])
        method = "; ".join(map(_method, parts))
        return cls(estimates, errors, labels, grouped, method) if parts else None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        arrays = (
            {name: read_only(np.array(own, dtype=float)) for name, own in stored[key].items()}
            for key in ("estimates", "standard_errors")
        )
        return cls(
            next(arrays), next(arrays), stored["labels"], stored["grouped"], stored["method"]
        )


def _root(scales: Sequence[Array]) -> Array:
    """The matrix that turns a group's standard normals into its effects."""
    sd, *correlation = scales or [np.ones(())]
    # A correlation that has reached one has no Cholesky factor of its own.
    shrunk = [own + 1e-12 * np.eye(len(own)) for own in correlation]
    return np.reshape(sd, (-1, 1)) * np.linalg.cholesky(*shrunk or [np.eye(np.size(sd))])


def _moments(part: MarginalLikelihood, point: Array, places: Array, root: Array) -> list[Array]:
    modes, covariances = posterior(part, point, places.reshape(-1, len(root)).T)
    variances = np.einsum("ia,abg,ib->gi", root, covariances, root)
    return [own.reshape(places.shape) for own in (modes.T @ root.T, np.sqrt(variances))]


def _method(part: MarginalLikelihood) -> str:
    how = f"adaptive quadrature with {part.nodes} nodes"
    how = how if part.nodes > 1 else "Laplace's approximation"
    how = "integrated exactly" if part.is_exact else how + (", as chosen" if part.chosen else "")
    groups = f"{part.n_groups:,} independent groups" if part.n_groups > 1 else "one group"
    return f"{len(part.joint.groups):,} in {groups}, {how}"
