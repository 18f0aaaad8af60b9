"""The sparse factorisation, against dense linear algebra."""

import numpy as np
import pytest
from common import rng

from mlefit._backend.elimination import Factorization, Pattern


def grid(side):
    at = np.arange(side**2).reshape(side, side)
    return np.hstack([[at[1:].ravel(), at[:-1].ravel()], [at[:, 1:].ravel(), at[:, :-1].ravel()]])


TIES = {
    "none": lambda g: np.zeros((2, 0), dtype=int),
    "pairs": lambda g: np.arange(400).reshape(-1, 2).T,
    "chain": lambda g: np.array([np.arange(399), np.arange(1, 400)]),
    "band": lambda g: np.hstack([[np.arange(400 - k), np.arange(k, 400)] for k in (1, 2, 3)]),
    "nested": lambda g: np.array([np.arange(40, 400), g.integers(40, size=360)]),
    "crossed": lambda g: np.array([g.integers(60, 400, 2000), g.integers(60, size=2000)]),
    "lattice": lambda g: grid(20),
    "anyhow": lambda g: g.integers(400, size=(2, 700)),
    "dense": lambda g: g.integers(400, size=(2, 50_000)),
}


def matrices(ties, g):
    """Three definite ones, as dense matrices and as a pattern's entries."""
    pattern = Pattern(400, ties)
    dense, entries = np.zeros((3, 400, 400)), np.zeros((3, pattern.length))
    dense[:, *ties] = g.normal(size=(3, ties.shape[1]))
    dense += dense.mT
    dense[:, *np.diag_indices(400)] = np.abs(dense).sum(axis=2) + g.uniform(0.1, 1, (3, 400))
    entries[:, pattern.entries], entries[:, :400] = dense[:, *ties], dense.diagonal(0, 1, 2)
    return pattern, dense, entries


@pytest.mark.parametrize("kind", TIES)
def test_against_numpy(kind):
    ties, vectors = TIES[kind](g := rng(0)), g.normal(size=(3, 400))
    pattern, dense, entries = matrices(ties, g)
    found, inverse = Factorization(pattern, entries), np.linalg.inv(dense)
    assert found.definite.all()
    np.testing.assert_allclose(found.log_det, np.linalg.slogdet(dense)[1])
    np.testing.assert_allclose(found.solve(vectors), np.matvec(inverse, vectors), atol=1e-12)
    np.testing.assert_allclose(found.inverse()[:, pattern.entries], inverse[:, *ties], atol=1e-12)
    np.testing.assert_allclose(found.inverse()[:, :400], inverse.diagonal(0, 1, 2))
    root = np.stack([found.coloured(unit) for unit in np.eye(400)], axis=2)
    np.testing.assert_allclose(root @ root.mT, inverse, atol=1e-12)


@pytest.mark.parametrize("kind", TIES)
def test_an_indefinite_matrix_still_points_uphill(kind):
    pattern, _, entries = matrices(TIES[kind](g := rng(1)), g)
    entries[1, :400:7] *= -1
    found, vectors = Factorization(pattern, entries), g.normal(size=(3, 400))
    assert found.definite.all(axis=1).tolist() == [True, False, True]
    assert (np.vecdot(found.solve(vectors), vectors) > 0).all()
