"""The summary of a fit."""

from dataclasses import replace
from itertools import compress

import numpy as np

from mlefit._base import Array
from mlefit._display.report import Report, estimate_header, estimate_rows, tally, with_df
from mlefit._errors import listing
from mlefit._result.record import Record

_EXTREME_CORRELATION = 0.999


def words(kind: str) -> str:
    """A problem's kind, for a table."""
    return kind.replace("_", " ")


def summarize(fit: Record) -> Report:
    rows = estimate_rows(fit.labels, fit._values, fit._errors, *fit._wald(0.95))
    reasons = {label: words(p.kind) for p in reversed(fit.problems) for label in p.parameters}
    for row, error in zip(rows, fit._errors):
        if error == 0:
            row[2:] = "---"
        row.append("fixed" if error == 0 else reasons.get(row[0], ""))

    kind, k = "Free" if fit.penalty is None else "Effective", round(fit.n_parameters, 2)
    count = f"Observations {tally(fit.n_observations)}    {kind} parameters {k}"
    if fit.n_dropped:
        count += f"    Incomplete rows dropped {fit.n_dropped:,}"
    height = f"Log-likelihood {fit.loglik:z.2f}    AIC {fit.aic:z.2f}    BIC {fit.bic:z.2f}"
    if fit._sampling:
        height = f"Pseudo-log-likelihood {fit.loglik:z.2f} (sampling weights)"
    report = Report(
        f"Maximum-likelihood fit: {fit.model_name}",
        "Converged" if fit.ok else words(fit.problems[0].kind).upper(),
        [*(problem.message for problem in fit.problems), count, height, *_composition(fit)],
        [*estimate_header(), ""],
        rows,
        _methods(fit),
    )
    report, shown = with_df(report, fit._df), informative(fit)
    return replace(
        report, rows=list(compress(report.rows, shown)), below=[*report.below, *_remarks(fit)]
    )


def informative(fit: Record) -> Array:
    """All entries but those that their constraint settles, as a baseline's zeros or a mirror's."""
    shown = fit._root.any(axis=1) | fit._fixed | fit._affected
    for name, at in fit._entries.slices.items():
        values = fit.estimates[name]
        if np.ndim(values) == 2 and np.array_equal(values, values.T):
            errors = fit.standard_errors[name]
            if np.allclose(errors, errors.T, rtol=1e-9, atol=0, equal_nan=True):
                shown[at] &= np.tri(len(values), dtype=bool).T.ravel()
    return shown


def _composition(fit: Record) -> list[str]:
    lines = [
        f"Part {name}: observations {tally(part.n_observations)}, log-likelihood {part.loglik:z.2f}"
        for name, part in fit.parts.items()
    ]
    if fit._latent:
        lines.append(f"Latent values: {fit._latent.method}")
    if fit.deviance is not None:
        lines.append(f"Deviance {fit.deviance:z.2f} on {fit.deviance_df:.4g} degrees of freedom")
    if fit.penalty is not None:
        lines.append(
            f"Penalised: the errors include a penalty of {fit.penalty:z.2f}, and the "
            "log-likelihood leaves it out."
        )
    return lines


def _methods(fit: Record) -> list[str]:
    entries, scales = fit._entries, []
    bounds = np.isfinite(entries.low) * 1 + np.isfinite(entries.high)
    for count, scale in ((1, "log"), (2, "logit")):
        used = (bounds == count) & (fit._errors > 0)
        if names := [name for name, at in entries.slices.items() if used[at].any()]:
            scales.append(f"{listing(names)} on the {scale} scale")
    stages = [f"{stage.optimizer}, {stage.evaluations:,} evaluations" for stage in fit.stages]
    return [
        f"Standard errors: {fit._estimator}",
        "Intervals: Wald" + (f" ({'; '.join(scales)})" if scales else ""),
        f"Optimizer: {'; then '.join(stages) or 'none needed'}",
    ]


def _remarks(fit: Record) -> list[str]:
    remarks = list(fit.notes)
    if fit.other_maxima:
        heights = listing((f"{other.loglik:z.2f}" for other in fit.other_maxima), 4)
        remarks.append(f"Other maxima were found, at log-likelihood {heights}: see other_maxima.")
    entries, correlation = fit._entries, fit.correlation
    # Entries of one simplex or symmetric matrix are tied by construction.
    tied = np.abs(correlation) > 1 - 1e-13
    extreme = np.argwhere(np.triu((np.abs(correlation) > _EXTREME_CORRELATION) & ~tied, 1))
    if len(extreme):
        pairs = (f"{entries.labels[i]} with {entries.labels[j]}" for i, j in extreme)
        remarks.append(f"Correlation beyond {_EXTREME_CORRELATION}: {listing(pairs, 3)}.")
    return remarks
