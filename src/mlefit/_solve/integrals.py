"""Refine the integrals over latent values until a maximum stands, or say why it cannot."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mlefit._errors import ModelError
from mlefit._likelihood.marginal.checks import farthest_second_mode, laplace_shift, share_with_kinks
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._solve.candidates import Candidates
from mlefit._solve.nodes import is_unresolved, largest_move, marginals, reach, refine_at
from mlefit._verdict.solution import (
    APPROXIMATE,
    AT_BOUND,
    NO_MAXIMUM,
    NOT_IDENTIFIED,
    Finding,
    Solution,
)

_LAPLACE_SHIFT, _WORTH_SAYING = 0.5, 0.1  # standard errors
_HARMLESS_KINKS = 0.2  # a share of the rows, as from a guard far out in a tail
_DEPENDENT = 1e-8  # a singular value of the scores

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
    "Approximate: the latent values have more than one mode, and an integral around one misses "
    "the others. Make the density tell them apart, as by exp(u) in place of u**2, or give nodes= "
    "to accept the integral."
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


def check_smoothness(likelihood: RowLikelihood, seed: int) -> None:
    """Refuse a kink in the latent values, on which a search for their modes would stall."""
    for part in marginals(likelihood):
        if any(factor.kernel.branches for factor in part.joint.factors):
            sketch = part.sketch()
            if (point := Candidates(sketch, np.full(part.size, np.nan), seed).first()) is None:
                continue
            kinks = share_with_kinks(sketch.marginal.integrals[0], point, part.layout.fixed)
            if kinks > _HARMLESS_KINKS:
                raise ModelError(_KINK.format(name=part.model.name))


def with_enough_nodes(
    likelihood: RowLikelihood, solution: Solution, again: Callable[[Solution], Solution]
) -> Solution:
    """Solve `again` while more nodes are needed, and then judge the integrals."""
    checked = [part for part in marginals(likelihood) if not (part.chosen or part.is_exact)]
    while checked and np.isfinite(solution.value):
        nodes = [part.nodes for part in checked]
        refine_at(likelihood, solution.point, solution.basis)
        for part, before in zip(checked, nodes):
            if (lost := is_unresolved(part, solution)) or part.nodes == before:
                distance = farthest_second_mode(part.marginal, solution.point)
                if distance and (lost or not reach(part, distance)):
                    return _approximate(likelihood, solution, _SECOND_MODE)
            if lost:
                return _approximate(likelihood, solution, _UNRESOLVED.format(nodes=part.nodes))
        if nodes == [part.nodes for part in checked]:
            break
        solution = again(solution)
    if isinstance(likelihood, MarginalLikelihood) and (entries := _aliased(likelihood, solution)):
        return replace(solution, findings=(Finding(NOT_IDENTIFIED, entries),))
    for part in checked:
        if part.nodes == 1 and solution.trustworthy_value:
            solution = _with_laplace_checked(part, solution)
    alone = (own for part in marginals(likelihood) for own in _one_level(part, solution))
    return (
        replace(solution, findings=(*alone, *solution.findings))
        if likelihood.model.latents
        else solution
    )


def _approximate(likelihood: RowLikelihood, solution: Solution, message: str) -> Solution:
    """Nothing else that was found can then be trusted."""
    free = likelihood.layout.free_entries
    return replace(solution, findings=(Finding(APPROXIMATE, free, message=message),))


def _with_laplace_checked(part: MarginalLikelihood, solution: Solution) -> Solution:
    basis = solution.basis[:, solution.basis.any(axis=0)]
    shift = largest_move(laplace_shift(part.marginal, solution.point, basis), basis)
    if shift > _LAPLACE_SHIFT:
        return _approximate(part, solution, _LAPLACE.format(shift=shift))
    note = f"Laplace's approximation may move an estimate by {shift:.1g} standard errors."
    return replace(solution, notes=(*solution.notes, *[note] * (shift > _WORTH_SAYING)))


def _aliased(likelihood: MarginalLikelihood, solution: Solution) -> tuple[int, ...]:
    """The entries on a level ridge that the integral's own error has tilted.

    The groups' scores show it, as for binary rows that are each a group of their own.
    """
    tilted = any(finding.kind in (AT_BOUND, NO_MAXIMUM) for finding in solution.findings)
    if not tilted or likelihood.nodes == 1 or likelihood.n_groups < 2 * likelihood.size:
        return ()
    layout, finer = likelihood.layout, likelihood.with_nodes(likelihood.ladder[-3])
    held = layout.logarithmic & ~solution.basis.any(axis=1)
    point = np.where(held, 0.0, solution.foothold)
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
