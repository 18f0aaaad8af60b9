"""Choose the number of nodes with which latent values are integrated."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._errors import ModelError
from mlefit._likelihood.marginal.integral import MOST_IN_QUADRATURE
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._verdict.solution import Solution

_MOST_NODES = 300, 100, 30  # for groups of one, two and three values
_STABLE_SHIFT, _UNRESOLVED_SHIFT = 0.01, 0.1  # standard errors
_STABLE_HEIGHT, _FEW_GROUPS = 7e-4, 300  # in log-likelihood, growing as the root of more groups
_UNRESOLVED_HEIGHT = 0.005  # for each root of a group
_REACH = 1.3  # standard deviations that are well covered, for each root of a node


def marginals(likelihood: RowLikelihood) -> Iterator[MarginalLikelihood]:
    return (part for part in likelihood.parts.values() if isinstance(part, MarginalLikelihood))


def choose_nodes(likelihood: RowLikelihood, nodes: int | None) -> None:
    """Take the user's number, or else the fewest that are tried."""
    if nodes is not None and not list(marginals(likelihood)):
        raise ModelError(f"nodes= is for latent values, and {likelihood.model.name} has none.")
    for part in marginals(likelihood):
        width, part.chosen = part.width, nodes is not None
        if nodes is None:
            part.use(part.ladder[0])
        elif whole_number(nodes, "nodes", 1) > 1 and width > MOST_IN_QUADRATURE:
            raise ModelError(
                f"Quadrature takes independent groups of up to {MOST_IN_QUADRATURE} latent values, "
                f"and here {width:,} are tied together. Leave nodes= out, or pass nodes=1."
            )
        else:
            part.use(whole_number(nodes, "nodes", 1, _MOST_NODES[min(width, len(_MOST_NODES)) - 1]))


def largest_move(shift: Array, basis: Array) -> float:
    """The largest move of a coordinate, in its own standard errors."""
    lengths = np.linalg.norm(basis, axis=1)
    moves = np.abs(basis @ shift)[lengths > 0] / lengths[lengths > 0]
    return float(np.nan_to_num(moves, nan=np.inf).max(initial=0))


def _changes(
    part: MarginalLikelihood, point: Array, basis: Array, ladder: Sequence[int]
) -> Iterator[tuple[float, float]]:
    """How far the maximum and its height move, from each number of nodes to the next."""
    each = (part.marginal.totals(point[None], nodes, sloped=True)[0] for nodes in ladder)
    for coarse, fine in pairwise(each):
        yield largest_move((fine - coarse)[1:] @ basis, basis), abs(fine[0] - coarse[0])


def _refine(part: MarginalLikelihood, point: Array, basis: Array) -> None:
    """Add nodes until more change nothing at a point."""
    ladder = [nodes for nodes in part.ladder if nodes >= part.nodes]
    enough = _STABLE_HEIGHT * np.sqrt(max(1, part.n_groups / _FEW_GROUPS))
    for finer, (shift, gap) in zip(ladder[1:], _changes(part, point, basis, ladder)):
        if shift < _STABLE_SHIFT and not gap > enough:
            break
        part.use(finer)


def refine_at(likelihood: RowLikelihood, point: Array, basis: Array | None = None) -> bool:
    """Whether more nodes were needed. Without a basis, only the value is looked at."""
    basis = np.zeros((len(point), 0)) if basis is None else basis
    before = [part.nodes for part in marginals(likelihood)]
    for part in marginals(likelihood):
        if not part.chosen and part.nodes > 1:
            _refine(part, point, basis)
    return before != [part.nodes for part in marginals(likelihood)]


def is_unresolved(part: MarginalLikelihood, solution: Solution) -> bool:
    """Whether even the most nodes leave the integral in doubt."""
    if part.chosen or part.nodes == 1 or part.nodes < (last := part.ladder[-2:])[1]:
        return False
    shift, gap = next(_changes(part, solution.point, solution.basis, last))
    return shift > _UNRESOLVED_SHIFT or gap > _UNRESOLVED_HEIGHT * np.sqrt(part.n_groups)


def reach(part: MarginalLikelihood, distance: float) -> bool:
    """Add nodes until they cover a place so far from the mode. False if they cannot."""
    enough = [k for k in part.ladder if k > 1 and _REACH * np.sqrt(k) > distance + 1]
    if enough and enough[0] > part.nodes:
        part.use(enough[0])
    return bool(enough)
