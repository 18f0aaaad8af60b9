"""What the search needs of a marginal likelihood: samples of it, and starts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mlefit._base import Array
from mlefit._likelihood.rows import RowLikelihood

if TYPE_CHECKING:
    from mlefit._likelihood.marginal.likelihood import MarginalLikelihood

_TELLING_STARTS, _FAR_IN_LOGS = 6, 1.8
_FADED = 1e-3  # in log-likelihood
_STRONG = 2.0  # a correlation's coordinate


def some_levels(likelihood: MarginalLikelihood, size: int, fewest: int, seed: int) -> Array:
    """About so many rows: whole groups if there are many, or else some levels of each kind."""
    joint, data = likelihood.joint, likelihood.joint.factors[0]
    if likelihood.n_groups >= 2 * fewest:
        ranks = _ranks(joint.groups[data.reads[0]], fewest, seed)
    elif likelihood.priors:  # what they tie together, as in a chain, is taken from its start
        ranks = (data.reads - data.reads.min(axis=1, keepdims=True)).max(axis=0)
    else:
        ranks = np.max([_ranks(reads, fewest, seed) for reads in data.reads], axis=0)
    return np.sort(data.rows[ranks <= np.partition(ranks, size)[size]])


def _ranks(codes: Array, fewest: int, seed: int) -> Array:
    """From 0 to 1 at random by level, and alike for the several values that one level has."""
    levels, codes = np.unique(codes, return_inverse=True)
    order = np.random.default_rng([seed, len(levels)]).permutation(len(levels))
    return (order * (order >= fewest) / len(levels))[codes]


def _has_one_maximum_given(plain: RowLikelihood, point: Array, scales: Array) -> bool:
    layout, held = plain.layout, plain.layout.fixed.copy()
    for name, at in layout.coordinates.items():
        if scales[at].any():  # a correlation matrix is held whole
            held[layout.entries.slices[name]] = layout.natural(point)[layout.entries.slices[name]]
    rest = plain.with_layout(replace(layout, fixed=held))
    return rest.size == (~scales).sum() and (not rest.size or rest.has_one_maximum(point[~scales]))


def telling_starts(likelihood: MarginalLikelihood, point: Array) -> Array | None:
    """If the rows have one maximum without latent values, only the scales can add more."""
    plain, layout = likelihood.given(np.zeros(likelihood.reading.size)), likelihood.layout
    scales = plain.gradients(point[None])[1][0] == 0
    if likelihood.priors or likelihood.terms or not layout.logarithmic[scales].all():
        return None
    if not _has_one_maximum_given(plain, point, scales):
        return None
    usual = np.vstack([likelihood.suggested_starts(), point * np.nan])[0]
    if (unknown := np.flatnonzero(scales & np.isnan(usual))).size:
        # A scale that has faded away says nothing of where another maximum could lie.
        heights = likelihood.values(np.vstack([point, point - np.eye(likelihood.size)[unknown]]))
        if np.abs(heights[1:] - heights[0]).min() < _FADED:
            return None
    usual = np.where(scales & ~np.isnan(usual), usual, point)
    signs = np.random.default_rng(0).choice([-1, 1], (_TELLING_STARTS, likelihood.size))
    signs[:2], signs[3::2] = [[-1], [1]], -signs[2::2]
    for piece, at in zip(layout.pieces, layout.coordinates.values()):
        # Effects that are nearly collinear lie on a narrow ridge, and keep their proportions.
        if not piece.elementwise and np.abs(usual[at]).max(initial=0) > _STRONG:
            signs = signs[:, :1] * (layout.owners >= 0)
    return np.unique(usual + _FAR_IN_LOGS * signs * scales, axis=0)
