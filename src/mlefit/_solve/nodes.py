"""Choose how latent values are integrated, and refine that until a maximum stands."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._errors import ModelError
from mlefit._likelihood.marginal.checks import count_second_modes, laplace_shift, share_with_kinks
from mlefit._likelihood.marginal.integral import MOST_IN_QUADRATURE
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._solve.candidates import Candidates
from mlefit._verdict.solution import (
    APPROXIMATE,
    AT_BOUND,
    NO_MAXIMUM,
    NOT_IDENTIFIED,
    Finding,
    Solution,
)

# The numbers of nodes that are tried, for groups of one, two and three values.
_LADDERS = (5, 9, 17, 33, 65, 129, 257), (3, 5, 9, 15, 25, 41, 65), (3, 5, 9, 15, 23)
_MOST_NODES = 300, 100, 30
_STABLE_SHIFT, _UNRESOLVED_SHIFT, _LAPLACE_SHIFT = 0.01, 0.1, 0.5  # standard errors
_STABLE_HEIGHT, _FEW_GROUPS = 7e-4, 300  # in log-likelihood, growing as the root of more groups
_UNRESOLVED_HEIGHT = 0.005  # for each root of a group
_HARMLESS_KINKS = 0.2  # a share of the rows, as from a guard far out in a tail
_DEPENDENT = 1e-8  # a singular value of the scores
_WORTH_SAYING = 0.1  # standard errors

_KINK = (
    "{name} has a kink or a step in its latent values, as from abs, maximum or where, and their "
    "integral needs three derivatives. Round it off, as with jax.nn.softplus in place of maximum, "
    "or student_t in place of laplace."
)
_ONE_LEVEL = (
    "Not identified: {name!r} has only one level in these data, which cannot show how levels vary. "
    "Drop that term."
)
_SECOND_MODE = (
    "Approximate: the latent values have more than one mode in {count:,} of {groups:,} groups, and "
    "an integral around one misses the others. Make the density tell them apart, as by exp(u) in "
    "place of u**2, or give nodes= to accept the integral."
)
_UNRESOLVED = (
    "Approximate: the integral over the latent values still changes at {nodes} nodes. Their spread "
    "is very large, and may have no maximum, as when each group's rows are all alike. Simplify the "
    "model, or give nodes= to accept the integral."
)
_LAPLACE = (
    "Approximate: the error of Laplace's approximation could move an estimate by about {shift:.2g} "
    "standard errors, as when groups have few binary rows. Groups of up to three latent values are "
    "integrated exactly, so make a factor with few levels a fixed term; or accept it with nodes=1."
)


def _marginals(likelihood: RowLikelihood) -> Iterator[MarginalLikelihood]:
    return (part for part in likelihood.parts.values() if isinstance(part, MarginalLikelihood))


def _ladder(part: MarginalLikelihood) -> tuple[int, ...]:
    width = int(part.joint.sizes.max())
    return (1,) if part.is_exact or width > MOST_IN_QUADRATURE else _LADDERS[width - 1]


def choose_nodes(likelihood: RowLikelihood, nodes: int | None) -> None:
    """Take the user's number, or else the fewest that are tried."""
    if nodes is not None and not list(_marginals(likelihood)):
        raise ModelError(f"nodes= is for latent values, and {likelihood.model.name} has none.")
    for part in _marginals(likelihood):
        width, part.chosen = int(part.joint.sizes.max()), nodes is not None
        if nodes is None:
            part.use(_ladder(part)[0])
        elif whole_number(nodes, "nodes", 1) > 1 and width > MOST_IN_QUADRATURE:
            raise ModelError(
                f"Quadrature takes independent groups of up to {MOST_IN_QUADRATURE} latent values, "
                f"and here {width:,} are tied together. Leave nodes= out, or pass nodes=1."
            )
        else:
            part.use(whole_number(nodes, "nodes", 1, _MOST_NODES[min(width, len(_LADDERS)) - 1]))


def _most(shift: Array, basis: Array) -> float:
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
        yield _most((fine - coarse)[1:] @ basis, basis), abs(fine[0] - coarse[0])


def _refine(part: MarginalLikelihood, point: Array, basis: Array) -> None:
    """Add nodes until more change nothing at a point."""
    ladder = [nodes for nodes in _ladder(part) if nodes >= part.nodes]
    enough = _STABLE_HEIGHT * np.sqrt(max(1, part.n_groups / _FEW_GROUPS))
    for finer, (shift, gap) in zip(ladder[1:], _changes(part, point, basis, ladder)):
        if shift < _STABLE_SHIFT and not gap > enough:
            break
        part.use(finer)


def refine_at(likelihood: RowLikelihood, point: Array, basis: Array | None = None) -> bool:
    """Whether more nodes were needed. Without a basis, only the value is looked at."""
    basis = np.zeros((len(point), 0)) if basis is None else basis
    before = [part.nodes for part in _marginals(likelihood)]
    for part in _marginals(likelihood):
        if not part.chosen and part.nodes > 1:
            _refine(part, point, basis)
    return before != [part.nodes for part in _marginals(likelihood)]


def check_smoothness(likelihood: RowLikelihood, seed: int) -> None:
    """Refuse a kink in the latent values, on which a search for their modes would stall."""
    for part in _marginals(likelihood):
        if any(factor.kernel.branches for factor in part.joint.factors):
            sketch = part.sketch()
            point = Candidates(sketch, np.full(part.size, np.nan), seed).first()
            given = sketch.marginal.integrals[0], point, part.layout.fixed
            if point is not None and share_with_kinks(*given) > _HARMLESS_KINKS:
                raise ModelError(_KINK.format(name=part.model.name))


def with_enough_nodes(
    likelihood: RowLikelihood, solution: Solution, again: Callable[[Solution], Solution]
) -> Solution:
    """Solve `again` while more nodes are needed, and then judge the integrals."""
    while refine_at(likelihood, solution.point, solution.basis):
        if any(_unresolved(part, solution) for part in _marginals(likelihood)):
            break
        solution = again(solution)
    if isinstance(likelihood, MarginalLikelihood) and (entries := _aliased(likelihood, solution)):
        return replace(solution, findings=(Finding(NOT_IDENTIFIED, entries),))
    free = tuple(np.flatnonzero(np.isnan(likelihood.layout.fixed)).tolist())
    for part in _marginals(likelihood):
        solution = replace(solution, findings=(*_one_level(part, solution), *solution.findings))
        if part.chosen or part.is_exact or not np.isfinite(solution.value):
            continue
        fault, note = _judged(part, solution)
        if fault:  # and so nothing else that was found can be trusted
            return replace(solution, findings=(Finding(APPROXIMATE, free, message=fault),))
        solution = replace(solution, notes=(*solution.notes, *[note] * bool(note)))
    return solution


def _unresolved(part: MarginalLikelihood, solution: Solution) -> bool:
    """Whether even the most nodes leave the integral in doubt."""
    if part.chosen or part.nodes == 1 or part.nodes < (last := _ladder(part)[-2:])[1]:
        return False
    shift, gap = next(_changes(part, solution.point, solution.basis, last))
    return shift > _UNRESOLVED_SHIFT or gap > _UNRESOLVED_HEIGHT * np.sqrt(part.n_groups)


def _aliased(likelihood: MarginalLikelihood, solution: Solution) -> tuple[int, ...]:
    """The entries on a level ridge that the integral's own error has tilted.

    The groups' scores show it, as for binary rows that are each a group of their own.
    """
    tilted = any(finding.kind in (AT_BOUND, NO_MAXIMUM) for finding in solution.findings)
    if not tilted or likelihood.nodes == 1 or likelihood.n_groups < 2 * likelihood.size:
        return ()
    layout, finer = likelihood.layout, copy.copy(likelihood)
    finer.use(_ladder(likelihood)[-3])
    held = layout.logarithmic & ~solution.basis.any(axis=1)
    point = np.where(held, 0.0, solution.point if solution.inland is None else solution.inland)
    scores = finer.group_scores(point)
    if not np.isfinite(scores := scores / np.linalg.norm(scores, axis=0)).all():
        return ()
    _, lengths, axes = np.linalg.svd(scores, full_matrices=False)
    moved = np.flatnonzero(np.linalg.norm(axes[lengths < _DEPENDENT], axis=0) > _DEPENDENT**0.5)
    entries = {k for coordinate in moved.tolist() for k in layout.entries_of(coordinate, point)}
    named = {k for finding in solution.findings for k in finding.entries}
    return tuple(sorted(entries)) if named <= entries else ()


def _one_level(part: MarginalLikelihood, solution: Solution) -> Iterator[Finding]:
    """Its spread ends at zero, since the mean takes the one level's place."""
    for name, own in part.model.latents.items():
        codes = part.table.columns.get(own.shape[0]) if own.shape else None
        if codes is not None and codes.ndim == 1 and not np.ptp(codes):
            scales = [k for scale in own.scales for k in part.layout.entries.find(scale)]
            entries = scales or [k for finding in solution.findings for k in finding.entries]
            if free := tuple(k for k in entries if np.isnan(part.layout.fixed[k])):
                yield Finding(NOT_IDENTIFIED, free, message=_ONE_LEVEL.format(name=name))


def _judged(part: MarginalLikelihood, solution: Solution) -> tuple[str, str]:
    """What is wrong with an integral, or else what is worth a note."""
    point, basis = solution.point, solution.basis[:, solution.basis.any(axis=0)]
    if count := count_second_modes(part.marginal, point):
        return _SECOND_MODE.format(count=count, groups=part.n_groups), ""
    if part.nodes > 1:
        return _UNRESOLVED.format(nodes=part.nodes) * _unresolved(part, solution), ""
    if not solution.trustworthy_value:
        return "", ""
    if (shift := _most(laplace_shift(part.marginal, point, basis), basis)) > _LAPLACE_SHIFT:
        return _LAPLACE.format(shift=shift), ""
    note = f"Laplace's approximation may move an estimate by {shift:.1g} standard errors."
    return "", note * (shift > _WORTH_SAYING)
