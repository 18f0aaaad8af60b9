"""Refuse to set likelihoods of different things against each other."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._display.report import tally
from mlefit._errors import DataError, ModelError, listing, warn
from mlefit._inference.comparison.curves import SAME_MASS
from mlefit._inference.comparison.footing import Footing, footing_of
from mlefit._inference.comparison.ingredients import ingredients
from mlefit._inference.comparison.normalization import (
    CONSTANT,
    DISCRETE,
    IMPROPER,
    NORMALIZED,
    SOME_ROWS,
)
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model
from mlefit._result.record import Record


class Entrant(NamedTuple):
    name: str
    fit: Record
    footing: Footing


def checked_fit(candidate: Any) -> Record:
    """The fit, or an error for anything else."""
    if not isinstance(candidate, Record):
        raise ModelError(f"Expected the result of ml.fit; got {type(candidate).__name__}.")
    return candidate


def check_likelihood(candidate: Any, purpose: str) -> Record:
    """The fit, unless its objective is no likelihood."""
    if checked_fit(candidate)._sampling:
        raise ModelError(
            f"{purpose} needs a likelihood, which sampling weights do not give. Use wald_test()."
        )
    return candidate


def comparable_logliks(
    fits: Sequence[Record], names: Sequence[str], purpose: str
) -> tuple[Array, list[str]]:
    """The fits' log-likelihoods on one footing, with remarks; or an error if they have none."""
    remarks = []
    for fit in fits:
        check_likelihood(fit, purpose)
    for name, fit in zip(names[1:], fits[1:]):
        remarks += _check_columns(fits[0], fit, f"{names[0]} and {name}", purpose)
    remarks, logliks = list(dict.fromkeys(remarks)), np.array([fit.loglik for fit in fits])
    entrants = [
        Entrant(name, fit, footing)
        for name, fit in zip(names, fits)
        if (footing := footing_of(fit)) is not None
    ]
    for first, second in combinations(entrants, 2):
        _check_rows(first, second, purpose)
        _check_censoring(first, second, purpose)
    one_density = _one_density(fits)
    if len(entrants) < 2 or (one_density and not _fixed_differently(fits)):
        return logliks, remarks
    for first, second in combinations(entrants, 2):
        _check_measure(first, second, purpose)
    if not one_density:
        _check_complete(entrants, purpose)
    findings = [entrant.footing.normalization for entrant in entrants]
    if unchecked := [e.name for e, found in zip(entrants, findings) if found.response is None]:
        remarks.append(
            f"The constants are unchecked: {listing(unchecked)} could not be shown to integrate "
            "to 1. The result holds only "
            "if every model keeps its constants, or all lack the same ones."
        )
    if len(entrants) == len(fits) and (correction := _correction(entrants)):
        warn(correction)
        return logliks - [found.excess for found in findings], [*remarks, correction]
    return logliks, remarks


def _different_data(purpose: str, pair: str, reason: str) -> DataError:
    return DataError(
        f"{purpose} needs fits to the same data, but {pair} have {reason}. Fit both to the same "
        "rows and the same response, untransformed; if rows were dropped as missing, drop them "
        "from both."
    )


def _check_columns(first: Record, other: Record, pair: str, purpose: str) -> list[str]:
    if len(forms := {fit._composition.form or "of plain rows" for fit in (first, other)}) > 1:
        raise ModelError(
            f"{purpose} needs likelihoods of the same thing, but of {pair}, one is "
            f"{' and the other is '.join(sorted(forms))}. Build both models in the same way."
        )
    ours, theirs = first._digests, other._digests
    response, their_response = next(iter(ours)), next(iter(theirs))
    changed = [k for k, v in ours.items() if v[0] == "1" and theirs.get(k, v) not in ours.values()]
    same_response = ours[response] in theirs.values() and theirs[their_response] in ours.values()
    # Beside a response known by its name, a changed column is a different predictor.
    predictors_only = response == their_response == "y"
    if first.n_observations != other.n_observations:
        reason = f"{first.n_observations:,} and {other.n_observations:,} observations"
    elif not same_response or (changed and not predictors_only):
        reason = f"different values or weights in {listing(map(repr, changed or [response]))}"
    else:
        return [f"Column {name!r} differs between the fits." for name in changed]
    raise _different_data(purpose, pair, reason)


def _check_rows(first: Entrant, second: Entrant, purpose: str) -> None:
    if all(
        one.fit._source and _uses_every_row(one.fit._source.likelihood) for one in (first, second)
    ):
        return
    ours, theirs = first.footing.witnesses, second.footing.witnesses
    differ = any(theirs.get(whole, kept) != kept for whole, kept in ours.items())
    if differ and first.fit._digests != second.fit._digests:
        pair = f"{first.name} and {second.name}"
        raise _different_data(purpose, pair, "dropped or weighted different rows")


def _uses_every_row(likelihood: RowLikelihood) -> bool:
    return all(not p.n_dropped and p.table.weights is None for p in likelihood.parts.values())


def _check_censoring(first: Entrant, second: Entrant, purpose: str) -> None:
    if first.footing.censoring.digest == second.footing.censoring.digest:
        return
    censored, other = sorted((first, second), key=lambda one: -one.footing.censoring.count)
    ours, theirs = censored.footing.censoring, other.footing.censoring
    if not theirs.count:
        # A density may do its own censoring, or have an atom where the other has its limit.
        found, digests = other.footing.normalization, censored.fit._digests
        informed = all(digests[name] in other.fit._digests.values() for name in ours.columns)
        if found.probabilities or (informed and found.status not in (NORMALIZED, CONSTANT)):
            return
    how = f"censors {tally(theirs.count)} in another way" if theirs.count else "takes all as exact"
    raise DataError(
        f"{purpose} needs likelihoods of the same observations, but {censored.name} has "
        f"{tally(ours.count)} censored rows and {other.name} {how}. Give both models the same "
        "ml.censored."
    )


def _one_density(fits: Sequence[Record]) -> bool:
    """Whether all are built from the same functions, and so lack the same constants."""
    found = {fit._source and ingredients(fit._source.likelihood.model) for fit in fits}
    readings = {fit._source and _reading(fit._source.likelihood.model, fit) for fit in fits}
    return len(found) == len(readings) == 1 and None not in found


def _reading(model: Model, fit: Record) -> tuple[bool | None, str]:
    return model.discrete, next(iter(fit._digests.values()))


def _fixed_differently(fits: Sequence[Record]) -> bool:
    """Whether some entry is held at two values, on which a missing constant might depend."""
    held = {
        (label, value)
        for fit in fits
        for label, value, fixed in zip(fit.labels, fit._values, fit._fixed)
        if fixed
    }
    return len(held) > len(dict(held))


def _responses(entrant: Entrant) -> set[str]:
    found = entrant.footing.normalization
    return {entrant.fit._digests[name] for name in (found.response, *found.alternatives) if name}


def _check_measure(first: Entrant, second: Entrant, purpose: str) -> None:
    ours, theirs = first.footing.normalization, second.footing.normalization
    if not set(ours.kinds) & set(theirs.kinds):
        counts, other = (first, second) if DISCRETE in ours.kinds else (second, first)
        raise ModelError(
            f"{purpose} cannot set probabilities against densities, whose size depends on the "
            f"units: {counts.name} is discrete and {other.name} is continuous. Use models of one "
            "kind, or give the continuous one the probability of each whole number, as "
            "F(y + 0.5) - F(y - 0.5)."
        )
    if ours.response is None or theirs.response is None:
        return
    if _responses(first).isdisjoint(_responses(second)):
        reason = f"the responses {ours.response!r} and {theirs.response!r}"
        raise _different_data(purpose, f"{first.name} and {second.name}", reason)
    marked = [ours.probabilities, theirs.probabilities]
    censored_alike = first.footing.censoring.digest == second.footing.censoring.digest
    if DISCRETE in set(ours.kinds) & set(theirs.kinds) and censored_alike:
        marked = [digest if digest == SOME_ROWS else None for digest in marked]
    if marked[0] != marked[1] and not (all(marked) and SOME_ROWS in marked):
        atomic, other = (first, second) if marked[0] else (second, first)
        raise ModelError(
            f"{purpose} cannot set probabilities against densities, whose size depends on the "
            f"units: {atomic.name} gives a probability to some rows, such as zeros or censored "
            f"ones, and {other.name} does not to the same ones. Give both the same ml.hurdle or "
            "ml.censored."
        )


def _check_complete(entrants: Sequence[Entrant], purpose: str) -> None:
    """Refuse a density that no constant can mend, beside one that is known to be sound."""
    sound = [one for one in entrants if one.footing.normalization.response is not None]
    for one in entrants:
        # Its own way of censoring, as between two columns, would not integrate to one.
        rivals = [other.name for other in sound if not other.footing.censoring.columns]
        if one.footing.normalization.status == IMPROPER and rivals:
            raise ModelError(
                f"{purpose} needs whole densities, but {one.name} does not sum or integrate to 1 "
                f"over its response, so it cannot be set against {rivals[0]}. Restore the terms "
                "that were left out, such as a factorial or the Jacobian of a transformation, or "
                "make it -inf outside its support."
            )


def _correction(entrants: Sequence[Entrant]) -> str | None:
    """What to say of constants that differ between the densities, and can be put back."""
    findings = {one.name: one.footing.normalization for one in entrants}
    # A density that could not be checked may lack the same constant, or none.
    constants = [found.log_constant for found in findings.values() if found.response is not None]
    if not constants or np.ptp(constants) < SAME_MASS:
        return None
    bare = [
        f"{name} integrates to {np.exp(found.log_constant):.6g}"
        for name, found in findings.items()
        if found.status == CONSTANT
    ]
    return (
        f"Not every density has its constant: {listing(bare)}, not to 1. The log-likelihoods "
        "here are corrected for that, and differ from the fits' own. Write the constant in."
    )
