"""What a fit's likelihood is of, which decides what it can be compared with.

A live fit works out each part when it is first needed. A stored fit holds them all.
"""

import weakref
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlefit._inference.comparison.faces import Face, edge_correlation, faces_of
from mlefit._inference.comparison.normalization import Normalization, normalization_of
from mlefit._inference.comparison.observations import Censoring, censoring_of, witnesses_of
from mlefit._result.record import Record, Source


class Footing:
    """The facts of one fit that comparisons and tests need, beyond its printed numbers."""

    _source: Source

    @classmethod
    def of(cls, source: Source) -> Self:
        footing = cls()
        footing._source = source
        return footing

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        footing = cls()
        vars(footing).update(
            stored,
            censoring=Censoring(**stored["censoring"]),
            normalization=Normalization(**stored["normalization"]),
            faces=[Face(**face) for face in stored["faces"]],
        )
        return footing

    def to_dict(self) -> dict[str, Any]:
        return {
            "n_free": self.n_free,
            "witnesses": self.witnesses,
            "censoring": asdict(self.censoring),
            "normalization": asdict(self.normalization),
            "inflation": self.inflation,
            "faces": [asdict(face) for face in self.faces],
            "edge_correlation": self.edge_correlation,
        }

    @cached_property
    def n_free(self) -> int:
        """The number of free parameters, with the redundant ones."""
        return self._source.likelihood.size

    @cached_property
    def witnesses(self) -> dict[str, str]:
        return witnesses_of(self._source.likelihood)

    @cached_property
    def censoring(self) -> Censoring:
        return censoring_of(self._source.likelihood)

    @cached_property
    def normalization(self) -> Normalization:
        return normalization_of(self._source.likelihood, self._source.solution)

    @cached_property
    def inflation(self) -> float:
        """The trace of the covariance times the information, less the number of its directions."""
        _, solution, root = self._source
        basis = solution.basis[:, solution.basis.any(axis=0)]
        if np.array_equal(basis, root):
            return 0.0
        scale = np.abs(basis).max(axis=1, keepdims=True) + np.finfo(float).tiny
        whitened = np.linalg.lstsq(basis / scale, root / scale, rcond=0)[0]
        return float((whitened**2).sum() - basis.shape[1])

    @cached_property
    def faces(self) -> list[Face]:
        return faces_of(self._source.likelihood, self._source.solution)

    @cached_property
    def edge_correlation(self) -> dict[str, dict[str, float]]:
        return edge_correlation(self._source.likelihood, self._source.solution, self.faces)


_footings: weakref.WeakKeyDictionary[Record, Footing] = weakref.WeakKeyDictionary()


def footing_of(fit: Record) -> Footing | None:
    """None for a fit that was stored in format 1."""
    if fit._source is None:
        return Footing.from_dict(fit._stored_footing) if fit._stored_footing else None
    return _footings.setdefault(fit, Footing.of(fit._source))


def stored_footing(fit: Record) -> dict[str, Any] | None:
    """The part of a stored fit that comparisons read. Sampling weights allow none."""
    footing = None if fit._sampling else footing_of(fit)
    return footing.to_dict() if footing else None
