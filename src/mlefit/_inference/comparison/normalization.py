"""Find out whether a fitted density is of probabilities or densities, and if it is complete."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from mlefit._base import Array
from mlefit._inference.comparison.curves import SAME_MASS, Curves
from mlefit._inference.comparison.ingredients import is_ready
from mlefit._inference.comparison.masses import SPARE_COUNTS, Atom, Masses, masses_of
from mlefit._inference.comparison.observations import censored_rows, digest_rows
from mlefit._likelihood.marginal.conditional import modes_at
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._verdict.solution import Solution

NORMALIZED = "normalized"
CONSTANT = "constant"  # normalised but for one factor, the same in every row
IMPROPER = "improper"  # lacks a term that depends on the data or the parameters
UNCHECKED = "unchecked"
DISCRETE, CONTINUOUS = "discrete", "continuous"
SOME_ROWS = "some"  # in place of a digest, where it is not known which

_BEST_FIRST = (NORMALIZED, CONSTANT, UNCHECKED, IMPROPER)
_MOST_RESPONSES, _MOST_READINGS = 4, 256
_NEARLY_ONE = 1e-3  # an approximate density, such as a series cut short, comes this close
_FEW_VALUES = 20  # whole numbers that span no more than this are taken for counts
_NATURAL_RANGES = ((-np.inf, np.inf), (0.0, np.inf), (1.0, np.inf), (0.0, 1.0))


@dataclass(frozen=True)
class Normalization:
    """What integrating a density over its response showed.

    Attributes:
        kinds: those under which it is a density. One of whole numbers that is smooth and wide
            both sums and integrates to one.
        response: the column that it is a density of, if that is known.
        alternatives: other columns that it is one of, as f(y - x) is of both x and y.
        log_constant: the log of the integral, if the status is "constant".
        excess: what that adds to the log-likelihood.
        probabilities: a digest of the rows that give a probability where others give a density.
    """

    status: str
    kinds: Sequence[str]
    response: str | None = None
    log_constant: float = 0.0
    excess: float = 0.0
    probabilities: str | None = None
    alternatives: Sequence[str] = ()


def normalization_of(likelihood: RowLikelihood, solution: Solution) -> Normalization:
    """Integrate the density of a spread of rows, unless it is a ready one."""
    if likelihood.model.parts:
        return _of_parts(likelihood, solution)
    model, columns = likelihood.model, likelihood.table.columns
    kinds = {True: [DISCRETE], False: [CONTINUOUS], None: [DISCRETE, CONTINUOUS]}[model.discrete]
    found = [Normalization(UNCHECKED, kinds)]
    if model.histogram_of or (model.yields and len(columns) == 1):  # checked as they were fitted
        return Normalization(NORMALIZED, kinds, model.response)
    if is_ready(model) and model.discrete is not None:
        found = [Normalization(NORMALIZED, kinds, model.response)]
        return _with_rows(likelihood, found[0], set())
    if isinstance(likelihood, MarginalLikelihood):  # whole if it is so given the latent values
        likelihood = likelihood.given(modes_at(likelihood, solution.point))
    exact = np.flatnonzero(~censored_rows(likelihood))
    if model.joint or model.yields or not len(exact) or not solution.trustworthy_value:
        return found[0]
    # A response that is not called y is only the first argument, which may be a predictor.
    certain = model.response == "y" or model.uncensored or model.designs
    names = dict.fromkeys([model.response, *(() if certain else model.columns)])
    scalars = [name for name in names if columns[name].ndim == 1][:_MOST_RESPONSES]
    found = found if len(scalars) < len(names) else []
    for name in scalars:
        try:
            curves = Curves(likelihood, name, exact)
            judged, atoms = _judge(curves, solution, kinds, likelihood.n_observations)
        except Exception:  # a callback may raise anything at values that its author never meant
            return Normalization(UNCHECKED, kinds)
        found.append(_with_rows(likelihood, judged, atoms))
    best, *rest = sorted(found, key=lambda one: _BEST_FIRST.index(one.status))
    alike = [one for one in rest if one.status == best.status]
    kinds = sorted({kind for one in (best, *alike) for kind in one.kinds})
    return replace(best, kinds=kinds, alternatives=[one.response for one in alike if one.response])


def _of_parts(likelihood: RowLikelihood, solution: Solution) -> Normalization:
    """As for the first part's response, with a kind that spells out each part's."""
    each = {name: normalization_of(p, solution) for name, p in sorted(likelihood.parts.items())}
    status = max((own.status for own in each.values()), key=_BEST_FIRST.index)
    readings = islice(product(*(own.kinds for own in each.values())), _MOST_READINGS)
    kinds = [" and ".join(reading) for reading in readings]
    if status not in (NORMALIZED, CONSTANT):
        return Normalization(status, kinds)
    (name, first), excess = next(iter(each.items())), sum(own.excess for own in each.values())
    marked = "".join(own.probabilities or "" for own in each.values()) or None
    constant = sum(own.log_constant for own in each.values())
    return Normalization(status, kinds, f"{name}.{first.response}", constant, excess, marked)


def _with_rows(likelihood: RowLikelihood, found: Normalization, atoms: set[Atom]) -> Normalization:
    """Add what depends on all the rows."""
    if found.status not in (NORMALIZED, CONSTANT) or found.probabilities:
        return found
    marked = functools.partial(_probability_rows, str(found.response), atoms)
    count, digest = (
        digest_rows(likelihood, marked) if atoms or likelihood.model.uncensored else (0, None)
    )
    excess = found.log_constant * (likelihood.n_observations - count)
    return replace(found, excess=excess, probabilities=digest)


def _probability_rows(response: str, atoms: set[Atom], part: RowLikelihood) -> tuple[Array, Array]:
    columns, marked = part.table.columns, censored_rows(part)
    for atom in atoms:
        marked = marked | (columns[response] == (columns[atom] if isinstance(atom, str) else atom))
    return marked, columns[response]


def _judge(
    curves: Curves, solution: Solution, kinds: list[str], n_observations: float
) -> tuple[Normalization, set[Atom]]:
    point = solution.point
    if len(kinds) > 1:
        kinds = [DISCRETE] if curves.indexes else kinds if curves.whole else [CONTINUOUS]
    if not np.isfinite(curves.at(point, curves.observed[:, None])).all():
        return Normalization(UNCHECKED, kinds), set()
    masses = {kind: masses_of(curves, point, kind == DISCRETE) for kind in kinds}
    complete = {
        kind: np.array([row.completion(with_atoms=False) is not None for row in rows])
        for kind, rows in masses.items()
    }
    if passed := [kind for kind in kinds if complete[kind].all()]:
        return Normalization(NORMALIZED, passed, curves.column), set()
    if CONTINUOUS in kinds:
        atoms = [row.completion(with_atoms=True) for row in masses[CONTINUOUS]]
        if None not in atoms:
            every = {atom for own in atoms for atom in own or ()}
            return Normalization(NORMALIZED, [CONTINUOUS], curves.column), every
    tails = curves.are_tails(point)
    if passed := [k for k in kinds if complete[k].any() and (complete[k] | tails).all()]:
        return Normalization(NORMALIZED, passed, curves.column, probabilities=SOME_ROWS), set()

    doubtful = kinds
    if curves.whole and curves.most - curves.least <= _FEW_VALUES:
        doubtful = kinds[:1]
    if curves.reach < np.inf or any(_may_be_complete(masses[k], n_observations) for k in doubtful):
        return Normalization(UNCHECKED, kinds), set()
    elsewhere = _elsewhere(curves, solution, n_observations)
    constants = {
        kind: constant
        for kind in kinds[::-1]
        if (constant := _constant(masses[kind], masses_of(curves, elsewhere, kind == DISCRETE)))
    }
    for constant in constants.values():
        passed = [k for k, other in constants.items() if abs(other / constant - 1) < SAME_MASS]
        return Normalization(CONSTANT, passed, curves.column, float(np.log(constant))), set()
    return Normalization(UNCHECKED if tails.any() and curves.others else IMPROPER, kinds), set()


def _may_be_complete(rows: Sequence[Masses], n_observations: float) -> bool:
    """Whether it could be a density on a range that only its author knows, or a rough one."""
    curves, discrete = rows[0].curves, rows[0].discrete
    lowest = 0.0 if discrete and curves.least >= 0 else -np.inf

    def each(low: float | None, high: float | None) -> Array:
        ends = ([row.observed if end is None else end for end in (low, high)] for row in rows)
        return np.array([row.between(*pair) for row, pair in zip(rows, ends)])

    total, over_data = each(lowest, np.inf), each(curves.least, curves.most)
    if np.isnan(over_data).any() or (np.abs(total - 1) < _NEARLY_ONE).all():
        return True
    if (total < 1).any():
        return False
    # The data fill a true range, unless they are few. The counts next to them have been tried.
    filled = over_data > 1 - max(0.5, 10 / n_observations)
    tried = each(curves.least, curves.most + SPARE_COUNTS) if discrete else over_data
    if (filled & (tried <= 1)).all():
        return True
    # Each row may have a limit of its own, as under late entry.
    one_sided = (each(None, np.inf) <= 1).all() or (each(-np.inf, None) <= 1).all()
    return bool(curves.varies and not discrete and one_sided)


def _elsewhere(curves: Curves, solution: Solution, n_observations: float) -> Array:
    """Parameter values that differ from the estimates by enough for one row to notice."""
    size = len(solution.point)
    step = solution.basis @ np.random.default_rng(0).normal(size=size)
    step *= 0.3 * np.sqrt(n_observations / max(size, 1))
    return solution.point + np.where(
        curves.likelihood.layout.logarithmic, step.clip(-0.5, 0.5), step
    )


def _constant(here: Sequence[Masses], there: Sequence[Masses]) -> float | None:
    """The mass of a natural range, if it is the same in all rows and at both points."""
    curves, found = here[0].curves, []
    for low, high in _NATURAL_RANGES:
        if low <= curves.least and curves.most <= high:
            masses = np.array([row.between(low, high) for row in (*here, *there)])
            if masses.min() > 0 and masses.max() / masses.min() - 1 < SAME_MASS:
                found.append(float(masses[0]))
    # A half-normal has a constant mass on the whole line too. With nothing to vary, all have.
    return (found[-1] if curves.likelihood.layout.size else found[0]) if found else None
