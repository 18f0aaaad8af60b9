"""Where a restricted fit lies in a full one, which decides the likelihood ratio's distribution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._inference.comparison.faces import Face
from mlefit._inference.comparison.footing import Footing, footing_of
from mlefit._result.record import Record
from mlefit._verdict.solution import AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED

_SAME_LOGLIK = 0.02  # to within which a climb on a face finds its maximum
_PROPORTIONS = "proportions"  # of ml.mixture


class Null(NamedTuple):
    """Both are empty for a regular null."""

    edges: dict[str, int]  # the entries that it puts on a bound: -1 for the lower, 1 the upper
    lost: Sequence[str] = ()  # those that it leaves without effect


def fixed_on_edge(fit: Record) -> dict[str, int]:
    """The entries that a fit holds on a bound, each with its side."""
    sides = 1 * (fit._values == fit._entries.high) - (fit._values == fit._entries.low)
    return {fit.labels[entry]: int(sides[entry]) for entry in np.flatnonzero(fit._fixed * sides)}


def redundancy(fit: Record) -> int:
    """How many of the free parameters do not count."""
    footing = footing_of(fit)
    return footing.n_free - int(fit.n_parameters) if footing else 0


def locate(restricted: Record, full: Record, loglik: float, footings: Sequence[Footing]) -> Null:
    """`loglik` is the restricted fit's, on the full one's scale."""
    small, large = footings
    free = set(np.array(full.labels)[~full._fixed].tolist())
    held = {
        k: v
        for k, v, fixed in zip(restricted.labels, restricted._values, restricted._fixed)
        if fixed
    }
    edges = {label: side for label, side in fixed_on_edge(restricted).items() if label in free}
    if lost := _telling(full, _newly_flat(restricted, full, free, bool(free & held.keys()))):
        return Null(edges, lost)
    if lost := _absent_components(restricted, full):
        return Null(edges, lost)

    def is_stated(face: Face) -> bool:
        if face.side:
            return edges.get(face.labels[0]) == face.side
        return all(held.get(label) == 0 for label in face.labels)

    def is_implied(face: Face) -> bool:
        """Whether the restricted model has none of the face's entries, and fits inside it."""
        room = full.n_parameters - len(face.labels) - len(face.lost) - restricted.n_parameters
        if room < 0 or not all(_is_new(restricted, full, k, face.side) for k in face.labels):
            return False
        if face.lost:
            # Among several peaks, a climb on the face need not find the best ones to keep.
            return face.loglik > loglik - _SAME_LOGLIK or any(own.lost for own in small.faces)
        return loglik - _SAME_LOGLIK < face.loglik and (
            room > 0 or face.loglik < loglik + _SAME_LOGLIK
        )

    faces = (replace(face, lost=_telling(full, face.lost)) for face in large.faces)
    holding = [face for face in faces if is_stated(face) or is_implied(face)]
    if losing := [face for face in holding if face.lost]:
        return Null(edges, max(losing, key=lambda face: face.loglik).lost)
    for face in holding:
        # A null that lies at both ends of a range lies all along it, as for a change of no size.
        if edges.setdefault(face.labels[0], face.side) != face.side:
            return Null({}, face.labels)
    return Null(edges)


def _telling(full: Record, lost: Sequence[str]) -> list[str]:
    """All but the correlations of random effects, which as covariances are simply zero."""
    entries = full._entries

    def is_correlation(label: str) -> bool:
        entry, shape = full.labels.index(label), entries.shapes[label.partition("[")[0]]
        return len(shape) == 2 and (entries.low[entry], entries.high[entry]) == (-1, 1)

    return [label for label in lost if not (full._latent and is_correlation(label))]


def _is_new(restricted: Record, full: Record, label: str, side: int) -> bool:
    """Whether the restricted model lacks an entry, and could have it at this side of its range."""
    name, entry, entries = label.partition("[")[0], full.labels.index(label), full._entries
    shape, is_first = restricted._entries.shapes.get(name), entry == entries.slices[name].start
    if side and np.isinf(entries.low[entry]) and np.isinf(entries.high[entry]):
        # A coefficient that is left out is zero, though under separation it has a limit too.
        return shape is None and is_first
    # A formula's intercept takes the place of a scalar.
    return label not in restricted.labels and not (shape == () and is_first)


def _newly_flat(restricted: Record, full: Record, free: set[str], by_fixing: bool) -> list[str]:
    """Entries that fixing others has made redundant."""
    if not by_fixing or redundancy(restricted) <= redundancy(full):
        return []
    flat = restricted._involved_in(NOT_IDENTIFIED, NO_MAXIMUM, AT_BOUND)
    named = [label for label in np.array(restricted.labels)[flat].tolist() if label in free]
    aliased = np.array(full.labels)[full._involved_in(NOT_IDENTIFIED)]
    return [label for label in named if label not in aliased] or named


def _absent_components(restricted: Record, full: Record) -> list[str]:
    """An added component that has more than its weight to estimate, as the shapes tell."""
    ours, theirs = (fit._entries.shapes.get(_PROPORTIONS, (1,)) for fit in (restricted, full))
    added = theirs[0] - ours[0] if ours and theirs else 0
    if "mixture(" in full.model_name and 0 < added < full.n_parameters - restricted.n_parameters:
        return ["the parameters of the added component"]
    return []


def edge_covariance(edges: dict[str, int], footing: Footing) -> Array | None:
    """Up to scale, with each entry signed to rise into its range; None if it is not known."""
    known = footing.edge_correlation if len(edges) > 1 else {}
    if not known or not edges.keys() <= known.keys():
        return None
    matrix = np.array([[known[a][b] * edges[a] * edges[b] for b in edges] for a in edges], float)
    return matrix if np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] > 1e-9 else None
