"""Run a bootstrap, and say what its replicates cannot show."""

from collections import Counter
from itertools import compress
from typing import Any

import numpy as np

from mlefit._base import Array, whole_number
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.functions.derived import checked_method
from mlefit._inference.profiling.calibration import on_support_edge
from mlefit._inference.resampling import resampling
from mlefit._inference.resampling.influence import Influence
from mlefit._inference.resampling.partitioned import partition_draws
from mlefit._inference.resampling.replicates import Bootstrap, Evidence, assembled
from mlefit._inference.resampling.simulation import histogram_draws, model_draws
from mlefit._likelihood.partitioned import PartitionedLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._progress import progress_bar
from mlefit._result.covariance import Estimator
from mlefit._result.leverage import measure_freedom
from mlefit._result.record import Record
from mlefit._result.verdict import FEW_CLUSTERS
from mlefit._verdict.solution import AT_BOUND, NOT_IDENTIFIED, NOT_SMOOTH

_DEFAULT_KINDS = {"cluster": "clusters", "hac": "blocks"}
_PENALTY_NOTE = (
    "The penalty is the same in every replicate, so the spread leaves out its bias and its own "
    "uncertainty. An outside measurement is resampled if it is a part, by ml.combine."
)


def bootstrap(
    fit: Record, n: int, kind: str | None, cluster: Any, seed: int, progress: bool | None
) -> Bootstrap:
    """See `Fit.bootstrap`."""
    likelihood, solution, _ = fit._live("The bootstrap")
    n = whole_number(n, "n", 2, resampling.MAX_REPLICATES)
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    if grave := [p for p in fit.problems if p.kind not in (AT_BOUND, NOT_SMOOTH, FEW_CLUSTERS)]:
        raise ModelError(f"The bootstrap needs an estimate to resample round. {grave[0]}")
    by_groups = bool(likelihood.model.latents)
    if by_groups and kind == "rows":
        raise ModelError('Rows that share latent values go together. Use kind="clusters".')
    if by_groups and kind is None and not likelihood.has_scores:
        kind = "parametric"
    kind = _checked_kind(fit, kind, cluster is not None or (by_groups and kind != "parametric"))
    likelihood = likelihood if cluster is None else likelihood.with_groups(cluster)
    likelihood = likelihood.by_independent_groups() if kind == "clusters" else likelihood

    def draws(part: RowLikelihood) -> resampling.Draw:
        if isinstance(part, PartitionedLikelihood):
            return partition_draws(part, kind, solution.point, rng)
        if kind != "parametric" and part.model.histogram_of:
            return histogram_draws(part, None, rng, "The bootstrap")
        if kind == "parametric" or (part is not likelihood and part.is_one_unit):
            return model_draws(part, solution.point, rng, "The parametric bootstrap")
        if kind == "blocks":
            return resampling.block_draws(part, rng, (fit.lags or 0) + 1)
        return resampling.row_draws(part, rng, kind == "clusters")

    draw = resampling.by_parts(likelihood, draws)
    evidence = _evidence(fit, likelihood, kind)
    if notes := _cautions(fit, kind, evidence):
        warn(" ".join(notes))
    notes += (_PENALTY_NOTE,) * (fit.penalty is not None)
    # A resample that lacks the one unit behind an entry still estimates all the others.
    excused = set(np.flatnonzero(evidence.withheld).tolist())

    replicates, failures = [], Counter[str]()
    size = resampling.numbers_per_set(likelihood, repeated=kind in ("parametric", "blocks"))
    start = solution.foothold
    with progress_bar(progress, "Bootstrap", "fits", n) as advance:
        for _, solutions, causes in resampling.refits(draw, size, start, n, advance):
            for index, refit in solutions.special.items():
                loose = {k for f in refit.findings if f.kind == NOT_IDENTIFIED for k in f.entries}
                if causes[index] == NOT_IDENTIFIED and loose <= excused:
                    causes[index] = ""
            failures.update(filter(None, causes))
            failed = np.array([bool(cause) for cause in causes])[:, None]
            replicates.append(np.where(failed, np.nan, likelihood.layout.natural(solutions.points)))
    found = np.concatenate(replicates), evidence, Influence.of(likelihood, solution)
    return assembled(kind, dict(failures), notes, fit._entries, fit._values, *found)


def _checked_kind(fit: Record, kind: str | None, labelled: bool) -> str:
    default = "clusters" if labelled else _DEFAULT_KINDS.get(fit.covariance_kind, "rows")
    kind = checked_method(kind or default, "rows", "clusters", "blocks", "parametric", what="kind")
    if (kind == "clusters" != default) or (kind != "clusters" and labelled):
        raise ModelError('kind="clusters" and cluster= go together, unless the fit has clusters.')
    if kind == "blocks" != default:
        raise ModelError(
            'kind="blocks" takes its length from the lags of HAC errors. Bootstrap the fit that '
            'with_covariance("hac", lags=...) gives.'
        )
    modelled = kind == "parametric" and fit._live("The bootstrap").likelihood.model.joint
    if fit._estimator.dependent and kind != default and not modelled:
        raise ModelError(
            f"kind={kind!r} draws independent rows, but this fit's {fit._estimator} errors say "
            f"that they are not, so its intervals would be too narrow. Use kind={default!r}, or "
            'bootstrap with_covariance("hessian") if the rows are independent after all.'
        )
    return kind


def _evidence(fit: Record, likelihood: RowLikelihood, kind: str) -> Evidence:
    """Leverage is measured as for the sandwich whose units are the ones resampled."""
    binned = any(part.model.histogram_of for part in likelihood.parts.values())
    modelled = kind == "parametric" or binned or not likelihood.has_scores
    estimator, most_df = Estimator("hessian" if modelled else "sandwich"), np.inf
    if kind == "clusters":
        sampled = (part for part in likelihood.parts.values() if not part.is_one_unit)
        labels = [k for part in sampled for k in set().union(*part.map(_cluster_labels))]
        if (count := len(labels)) > len(set(labels)):
            raise ModelError(
                "Some clusters have rows in several parts, which are resampled one by one. Use the "
                "cluster errors, or give the parts different labels if they are independent."
            )
        strata = len({label[0] for label in labels}) if likelihood.has_strata else None
        estimator, most_df = Estimator("cluster", None, count, strata), count - (strata or 1)
    elif kind == "blocks":
        estimator, most_df = fit._estimator, (likelihood.n_observations - 1) / fit._estimator.span
    freedom = measure_freedom(likelihood, fit._live("The bootstrap").solution, estimator)
    irregular = fit._involved_in(AT_BOUND) | on_support_edge(fit)
    return Evidence(np.diag(1.0 * ~fit._fixed), irregular, freedom, most_df)


def _cluster_labels(likelihood: RowLikelihood) -> list[Any]:
    table = likelihood.table
    return [table.group_levels[code] for code in np.unique(np.asarray(table.groups))]


def _cautions(fit: Record, kind: str, evidence: Evidence) -> tuple[str, ...]:
    def named(entries: Array) -> str:
        return listing(compress(fit.labels, entries))

    notes, unit = [], "cluster" if kind == "clusters" else "row"
    if evidence.irregular.any():
        notes.append(
            f"No error or interval for {named(evidence.irregular)}: at a bound or at the edge of "
            "the support, replicates stay on one side of the truth or pile up on the estimate. "
            'Use confint(method="profile").'
        )
    if (lone := evidence.withheld & ~evidence.irregular).any():
        notes.append(
            f"No error or interval for {named(lone)}, which would not be identified without one "
            f"{unit}: resampling cannot show that {unit}'s noise."
        )
    return tuple(notes)
