"""Count how often a default fit finds the highest maximum, on families with many or with none.

    python examples/maxima.py [family ...] [--count 100]

The reference is brute force that shares nothing with mlefit but the density: SciPy's L-BFGS-B,
from the 60 most promising of 4,000 random points in a box, and from the truth. Where a ridge
leads to another family, SciPy fits that too.

    right    ok and as high as the reference; or, where that is no clear maximum, as high and
             flagged as at a bound or as having no maximum
    flagged  any other fit with a problem
    wrong    ok, but lower than the reference
"""

import argparse
import time
import warnings
from collections import Counter
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr, logsumexp
from scipy import optimize, stats

import mlefit as ml

REAL, POSITIVE, SHARE = ml.real(), ml.positive(), ml.unit_interval()
TOLERANCE = 0.01  # in log-likelihood


class Family(NamedTuple):
    density: object
    constraints: dict
    box: dict  # the range of each parameter that brute force covers
    simulate: object  # from a generator, to the data and the true values
    limit: object = None  # the SciPy family at the end of a ridge
    spikes: tuple = ()  # parameters whose lower end only keeps off an unbounded spike


FAMILIES = {}


def family(simulate, limit=None, spikes=(), **parameters):
    """Each parameter is given as its constraint, and the two ends of its box."""

    def register(density):
        constraints = {name: spec[0] for name, spec in parameters.items()}
        box = {name: spec[1:] for name, spec in parameters.items()}
        FAMILIES[density.__name__] = Family(density, constraints, box, simulate, limit, spikes)

    return register


def normal(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * np.log(2 * np.pi)


@family(lambda g: ({"y": 3 * g.standard_cauchy(7)}, [0]), m=(REAL, -40, 40))
def cauchy_location(y, m):
    return -jnp.log1p((y - m) ** 2)


def simulate_wave(g):
    t, w, phase = np.sort(g.uniform(0, 10, 100)), g.uniform(1, 15), g.uniform(-3, 3)
    truth = [np.cos(phase), np.sin(phase), w, 1]
    return {"t": t, "y": np.sin(w * t + phase) + g.normal(size=100)}, truth


@family(
    simulate_wave, a=(REAL, -2, 2), b=(REAL, -2, 2), w=(POSITIVE, 0.2, 30), s=(POSITIVE, 0.5, 2)
)
def frequency(y, t, a, b, w, s):
    return normal(y, a * jnp.sin(w * t) + b * jnp.cos(w * t), s)


def peak_among(rows, share):
    def simulate(g):
        centre, count = g.uniform(1, 9), int(rows * share)
        y = np.r_[g.uniform(0, 10, rows - count), g.normal(centre, 0.1, count)]
        return {"y": g.permutation(y)}, [share, centre]

    return simulate


def peak_on_flat(y, share, m):
    return jnp.log((1 - share) / 10 + share * jnp.exp(normal(y, m, 0.1)))


@family(peak_among(500, 0.02), share=(SHARE, 1e-3, 0.1), m=(ml.interval(0, 10), 0.001, 9.999))
def faint_peak(y, share, m):
    return peak_on_flat(y, share, m)


@family(peak_among(20_000, 0.006), share=(SHARE, 1e-3, 0.02), m=(REAL, 0, 10))
def peak_in_many_rows(y, share, m):
    return peak_on_flat(y, share, m)


def simulate_clumps(g):
    centres = np.sort(g.uniform(0, 12, 4))
    y = g.normal(g.choice(centres, 200, p=g.dirichlet(np.full(4, 3))))
    return {"y": y}, [*centres[:3], 0.3, 0.5, 1]


@family(
    simulate_clumps,
    **dict.fromkeys("abc", (REAL, -3, 15)),
    p=(SHARE, 0.002, 0.998),
    q=(SHARE, 0.002, 0.998),
    s=(POSITIVE, 0.3, 5),
)
def three_normals(y, a, b, c, p, q, s):
    shares = jnp.array([p, (1 - p) * q, (1 - p) * (1 - q)])
    return logsumexp(jnp.log(shares) + normal(y, jnp.array([a, b, c]), s))


def simulate_lines(g):
    x, lines = g.uniform(-2, 2, 120), g.normal(size=(3, 2))
    own = lines[g.choice(3, 120, p=[0.5, 0.3, 0.2])]
    y = own[:, 0] + own[:, 1] * x + g.normal(0, 0.4, 120)
    return {"x": x, "y": y}, [*lines[:2].ravel(), 0.6, 0.5]


@family(
    simulate_lines,
    **dict.fromkeys("abcd", (REAL, -6, 6)),
    p=(SHARE, 0.002, 0.998),
    s=(POSITIVE, 0.1, 4),
)
def two_lines(y, x, a, b, c, d, p, s):
    first, second = normal(y, a + b * x, s), normal(y, c + d * x, s)
    return jnp.logaddexp(jnp.log(p) + first, jnp.log1p(-p) + second)


def simulate_core(g):
    y = g.normal(size=100) * np.where(g.random(100) < g.uniform(0.4, 0.7), 0.1, 1)
    return {"y": y}, [0, 0.1]


@family(simulate_core, m=(REAL, -2, 2), s=(POSITIVE, 0.01, 3))
def contaminated_normal(y, m, s):
    return jnp.logaddexp(np.log(0.9) + normal(y, m, s), np.log(0.1) + normal(y, m, 10 * s))


def simulate_outliers(g):
    x = np.r_[g.normal(size=28), g.normal(4, 0.5, 12)]
    return {"x": x, "y": np.r_[x[:28], np.full(12, -2)] + g.normal(0, 0.4, 40)}, [0, 1, 0.4]


@family(simulate_outliers, a=(REAL, -5, 5), b=(REAL, -3, 3), s=(POSITIVE, 0.05, 5))
def cauchy_regression(y, x, a, b, s):
    return -jnp.log1p(((y - a - b * x) / s) ** 2) - jnp.log(s)


def simulate_selection(g):
    x, u, v = g.normal(size=(3, 400))
    seen = 0.3 + 0.5 * x + u > 0
    y = np.exp(0.5 + 0.3 * x + 0.5 * (0.3 * u + v))  # skewed, as wages are
    return {"x": x, "seen": 1.0 * seen, "y": y * seen}, [0.3, 0.5, 2, 0.6, 1.2, 0.3]


@family(
    simulate_selection,
    **dict.fromkeys("abcd", (REAL, -4, 4)),
    s=(POSITIVE, 0.3, 5),
    rho=(ml.interval(-1, 1), -0.9999, 0.9999),
)
def selection(y, seen, x, a, b, c, d, s, rho):
    index, z = a + b * x, (y - c - d * x) / s
    both = normal(z, 0, 1) - jnp.log(s) + log_ndtr((index + rho * z) / jnp.sqrt(1 - rho**2))
    return jnp.where(seen == 1, both, log_ndtr(-index))


@family(
    lambda g: ({"y": 10 * g.weibull(12, 80)}, [12, 0, 10]),
    stats.gumbel_l,
    ("shape",),
    shape=(POSITIVE, 1.2, 200),
    loc=(REAL, -150, 8),
    scale=(POSITIVE, 1, 160),
)
def three_parameter_weibull(y, shape, loc, scale):
    z = jnp.where(y > loc, (y - loc) / scale, 1.0)
    return jnp.where(
        y > loc, jnp.log(shape / scale) + (shape - 1) * jnp.log(z) - z**shape, -jnp.inf
    )


@family(
    lambda g: ({"y": 2000 / g.gamma(200, size=100)}, [200, 0, 2000]),
    stats.norm,
    shape=(POSITIVE, 2, 1e4),
    loc=(REAL, -70, 8),
    scale=(POSITIVE, 3, 1e6),
)
def three_parameter_inverse_gamma(y, shape, loc, scale):
    z = jnp.where(y > loc, (y - loc) / scale, 1.0)
    inside = -(shape + 1) * jnp.log(z) - gammaln(shape) - 1 / z - jnp.log(scale)
    return jnp.where(y > loc, inside, -jnp.inf)


@family(
    lambda g: ({"y": stats.skewnorm.rvs(4, size=40, random_state=g)}, [0, 1, 4]),
    loc=(REAL, -2, 4),
    scale=(POSITIVE, 0.2, 4),
    slant=(REAL, -1e4, 1e4),
)
def skew_normal(y, loc, scale, slant):
    return np.log(2) + normal(y, loc, scale) + log_ndtr(slant * (y - loc) / scale)


def simulate_frontier(g):
    x = g.normal(size=80)
    return {"x": x, "y": x + g.normal(size=80) - np.abs(g.normal(size=80))}, [0, 1, 1, 1]


@family(
    simulate_frontier, a=(REAL, -3, 3), b=(REAL, 0, 2), u=(POSITIVE, 1e-4, 4), v=(POSITIVE, 1e-4, 3)
)
def stochastic_frontier(y, x, a, b, u, v):
    residual, both = y - a - b * x, jnp.hypot(u, v)
    return np.log(2) + normal(residual, 0, both) + log_ndtr(-residual * u / v / both)


class BruteForce:
    """Searches in the logs of positive parameters."""

    def __init__(self, family):
        self.family, ends = family, np.array(list(family.box.values()), dtype=float)
        self.logs = np.array([constraint == POSITIVE for constraint in family.constraints.values()])
        self.ends = self.free(ends.T)

        def cost(point, data):
            values = jnp.where(self.logs, jnp.exp(point * self.logs), point)
            row = lambda columns: family.density(**columns, **dict(zip(family.box, values)))
            return -jax.vmap(row)(data).sum()

        self.costs = jax.jit(lambda points, data: jax.lax.map(lambda p: cost(p, data), points))
        self.sloped, self.bent = jax.jit(jax.value_and_grad(cost)), jax.jit(jax.hessian(cost))

    def free(self, values):
        return np.where(self.logs, np.log(np.abs(values) + 1e-300), values)

    def __call__(self, data, truth, rng):
        """The highest log-likelihood, and whether it is at a clear maximum."""
        y, data = data["y"], jax.device_put(data)

        def objective(point):
            value, slope = map(np.asarray, self.sloped(point, data))
            return (value, slope) if np.isfinite(value + slope.sum()) else (1e10, 0 * point)

        draws = rng.uniform(*self.ends, (4000, len(truth)))
        order = np.argsort(np.nan_to_num(self.costs(draws, data), nan=np.inf))
        starts = [self.free(np.array(truth)), *draws[order[:30]], *draws[order[30:1530:50]]]
        climb = partial(optimize.minimize, objective, jac=True, bounds=self.ends.T)
        guarded = np.isin(list(self.family.box), self.family.spikes)
        ends = [climb(start, options={"maxiter": 100}) for start in starts]
        ends = sorted(ends, key=lambda end: ((guarded & (end.x == self.ends[0])).any(), end.fun))
        best = min((climb(end.x, options={"ftol": 1e-14}) for end in ends[:3]), key=lambda e: e.fun)
        bowl = np.asarray(self.bent(best.x, data))
        inside = ((best.x > self.ends[0]) & (best.x < self.ends[1])).all()
        clear = inside and np.linalg.eigvalsh(bowl)[0] > 1e-6
        clear = clear and best.jac @ np.linalg.solve(bowl, best.jac) < 1e-6
        if limit := self.family.limit:
            height = -limit.nnlf(limit.fit(y), y)
            if height > -best.fun:
                return height, False
        return -float(best.fun), bool(clear)


def outcome(fit, reference, clear):
    if fit.ok:
        return "right" if fit.loglik > reference - TOLERANCE else "wrong"
    limiting = all(p.kind in ("at_bound", "no_maximum") and not p.unbounded for p in fit.problems)
    margin = 1e-4 if clear else -TOLERANCE
    return "right" if limiting and fit.loglik > reference + margin else "flagged"


def study(name, count, first_seed):
    own, tally, seconds = FAMILIES[name], Counter(), []
    model, brute_force = ml.model(**own.constraints)(own.density), BruteForce(own)
    for seed in range(first_seed, first_seed + count):
        rng = np.random.default_rng(seed)
        data, truth = own.simulate(rng)
        began = time.perf_counter()
        fit = ml.fit(model, data)
        seconds.append(time.perf_counter() - began)
        tally[outcome(fit, *brute_force(data, truth, rng))] += 1
        tally["limits"] += not fit.ok
    return tally, max(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--count", type=int, default=100, help="data sets for each family")
    parser.add_argument("--first-seed", type=int, default=2000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{'':32} right flagged wrong  not ok  slowest, s")
    for name in arguments.families or FAMILIES:
        tally, slowest = study(name, arguments.count, arguments.first_seed)
        counts = (tally[key] for key in ("right", "flagged", "wrong", "limits"))
        print(f"{name:32}{''.join(f'{n:7}' for n in counts)}{slowest:10.2f}", flush=True)
