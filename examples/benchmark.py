"""Time mlefit beside its peers, from NumPy data to estimates and standard errors.

    python examples/benchmark.py [workload ...] [--scale 0.01]

Every model is written here as a user would write it, and fitted with default settings and, unless
stated, no start. Peers get a vectorised NumPy likelihood and a start. Times count only once the
answers agree. Needs iminuit and statsmodels.
"""

import os

# Where these are set they pin OpenBLAS to slower kernels, which would flatter mlefit.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import statsmodels.api as sm
from iminuit import Minuit
from jax.scipy.special import gammaln
from statsmodels.base.model import GenericLikelihoodModel

import mlefit as ml

TREES = [150, 124, 100, 107, 170, 144, 113, 108, 92, 129, 123, 118]


@ml.model(shape=ml.positive(), scale=ml.positive())
def weibull(y, shape, scale):
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape


@ml.model(beta=ml.real("X"), alpha=ml.positive())
def negative_binomial(y, X, beta, alpha):
    mu, k = jnp.exp(X @ beta), 1 / alpha
    choose = gammaln(y + k) - gammaln(k) - gammaln(y + 1)
    return choose + k * jnp.log(k / (k + mu)) + y * jnp.log(mu / (k + mu))


@ml.model(beta=ml.real("X"))
def logit(y, X, beta):
    return y * (X @ beta) - jnp.logaddexp(0, X @ beta)


def numpy_weibull(y, shape, scale):
    return np.log(shape / scale) + (shape - 1) * np.log(y / scale) - (y / scale) ** shape


def with_mlefit(model, data, fit=ml.fit, **options):
    result = fit(model, data, **options)
    assert np.all(result.ok)
    parts = result.estimates, result.standard_errors
    join = np.hstack if fit is ml.fit else np.column_stack
    return [join(list(part.values())) for part in parts]


def with_iminuit(y):
    minuit = Minuit(lambda shape, scale: -numpy_weibull(y, shape, scale).sum(), 1.0, 1.0)
    minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, [(1e-9, None)] * 2
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def with_scipy(y):
    """BFGS on the mean, in logs. Its inverse Hessian is taken as it comes, at no extra cost."""
    found = scipy.optimize.minimize(lambda u: -numpy_weibull(y, *np.exp(u)).mean(), [0.0, 0.0])
    return np.exp(found.x), np.exp(found.x) * np.sqrt(found.hess_inv.diagonal() / len(y))


class GenericWeibull(GenericLikelihoodModel):
    def loglikeobs(self, params):
        return numpy_weibull(self.endog, *params)


def with_statsmodels(model, **options):
    result = model.fit(disp=0, **options)
    return result.params, result.bse


def timed(function, repeats):
    """The answer, the time of the first call, and the median time of the later ones."""
    times = []
    for call in range(1 + repeats):
        start = time.perf_counter()
        answer = function(call)
        times.append(time.perf_counter() - start)
    return answer, times[0], float(np.median(times[1:]))


def race(title, own, peers, repeats=5, peer_repeats=3):
    """Print mlefit's times beside those of the fastest peer that gives the same answer."""
    (estimates, errors), first, repeat = timed(own, repeats)
    times = {}
    for name, peer in peers.items():
        (their_estimates, their_errors), _, seconds = timed(peer, peer_repeats)
        distance = np.max(np.abs(their_estimates - estimates) / errors)
        mismatch = np.max(np.abs(their_errors / errors - 1))
        agrees = distance < 0.1 and mismatch < 0.05
        print(
            f"  {name}: {seconds:.4f} s, {distance:.1g} errors off, errors differ by {mismatch:.1g}"
        )
        times |= {name: seconds} if agrees else {}
    name = min(times, key=times.get)
    print(
        f"{title}: first {first:.3f} s ({times[name] / first:.2g}x), repeat {repeat:.4f} s "
        f"({times[name] / repeat:.3g}x), as speed-ups over {name} at {times[name]:.4f} s"
    )


def regression_data(rows, width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, width))
    X[:, 0] = 1
    return rng, X, X @ (rng.normal(size=width) / np.sqrt(width))


def many_rows(scale):
    y = 3 * np.random.default_rng(0).weibull(1.7, int(1e6 * scale))
    peers = {
        "iminuit": lambda _: with_iminuit(y),
        "SciPy BFGS": lambda _: with_scipy(y),
        "statsmodels generic": lambda _: with_statsmodels(GenericWeibull(y), start_params=[1, 1]),
    }
    race(f"Weibull, {len(y):,} rows", lambda _: with_mlefit(weibull, y), peers, repeats=9)


def counts(scale):
    rng, X, eta = regression_data(int(2e5 * scale), 20)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(eta))) * 1.0
    race(
        f"Negative binomial, {len(y):,} x 20",
        lambda _: with_mlefit(negative_binomial, {"y": y, "X": X}),
        {"statsmodels": lambda _: with_statsmodels(sm.NegativeBinomial(y, X), maxiter=200)},
    )


def binary(scale):
    rng, X, eta = regression_data(int(1e6 * scale), 50)
    y = (rng.logistic(size=len(X)) < eta) * 1.0
    race(
        f"Logit, {len(y):,} x 50",
        lambda _: with_mlefit(logit, {"y": y, "X": X}),
        {"statsmodels": lambda _: with_statsmodels(sm.Logit(y, X))},
        repeats=3,
        peer_repeats=2,
    )


def many_fits(scale):
    y = 3 * np.random.default_rng(0).weibull(1.7, (int(1e4 * scale), 200))
    race(
        f"{len(y):,} Weibull fits of 200 rows",
        lambda _: with_mlefit(weibull, y, ml.fit_many),
        {"iminuit loop": lambda _: np.swapaxes([with_iminuit(row) for row in y], 0, 1)},
        peer_repeats=1,
    )


def small(scale):
    rng, count = np.random.default_rng(0), max(int(200 * scale), 3)
    sets = [3 * rng.weibull(1.7, n) for n in rng.integers(150, 251, count + 1)]
    compilations = []
    with_mlefit(weibull, sets[0], start={"shape": 1, "scale": 1})
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append("compile" in event)
    )
    race(
        "Weibull, about 200 rows, new length, start given",
        lambda call: with_mlefit(weibull, sets[call], start={"shape": 1, "scale": 1}),
        {"iminuit": lambda call: with_iminuit(sets[call])},
        count,
        count,
    )
    print(f"  compilations after the first fit: {sum(compilations)}")


FIRST_CALL = f"""
import time, jax, jax.numpy as jnp, numpy as np, mlefit as ml
def normal(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * jnp.log(2 * jnp.pi)
y = np.array({TREES}, float)
total = lambda u, y: normal(y, u[0], jnp.exp(u[1])).sum()
start = time.perf_counter()
%s
print(time.perf_counter() - start)
"""


def first_fit(scale):
    program = "lambda *a: (*jax.value_and_grad(total)(*a), jax.hessian(total)(*a))"
    statements = [
        "ml.fit(ml.model(mu=ml.real(), sigma=ml.positive())(normal), y)",
        f"jax.jit({program}).lower(np.ones(2), y).compile()",
    ]
    times = [
        [float(subprocess.check_output([sys.executable, "-c", FIRST_CALL % s])) for s in statements]
        for _ in range(1 + int(4 * scale))
    ]
    own, bare = np.median(times, axis=0)
    print(f"First tree fit: {own:.3f} s, {own / bare:.2g}x one compilation of {bare:.3f} s")


WORKLOADS = {f.__name__: f for f in (many_rows, counts, binary, many_fits, small, first_fit)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the data by this factor")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="statsmodels|__main__")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for workload in arguments.workloads or WORKLOADS:
        WORKLOADS[workload](arguments.scale)
