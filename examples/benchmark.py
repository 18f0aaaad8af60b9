"""Time mlefit beside its peers, from NumPy data to estimates and standard errors.

    python examples/benchmark.py [workload ...] [--scale 0.01]

mlefit has default settings and, unless stated, no start. Its models are written as a user would
write them, or are ready ones where the peer's is ready too. Peers get a vectorised likelihood and
a start. Times count only once the answers agree. Needs the benchmark extra.
"""

import os

# Where these are set they pin OpenBLAS to slower kernels, which would flatter mlefit.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import math
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.integrate
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from iminuit import Minuit, cost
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


def with_iminuit(y, loglik=lambda *a: numpy_weibull(*a).sum()):
    minuit = Minuit(lambda shape, scale: -loglik(y, shape, scale), 1.0, 1.0)
    minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, [(1e-9, None)] * 2
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def on_all_cores(term):
    """A log-likelihood of a shape and a scale, which numba compiles from one row's term."""
    import numba

    term = numba.njit(fastmath=True)(term)

    @numba.njit(fastmath=True, parallel=True)
    def loglik(y, shape, scale):
        total = 0.0
        for row in numba.prange(len(y)):
            total += term(y[row], shape, scale)
        return total

    return loglik


def with_scikit_learn(X, y):
    from sklearn.linear_model import LogisticRegression

    beta = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-7).fit(X, y).coef_[0]
    weighted = X / (2 * np.cosh(X @ beta / 2))[:, None]
    return beta, np.sqrt(np.linalg.inv(weighted.T @ weighted).diagonal())


def with_glum(X, y):
    from glum import GeneralizedLinearRegressor

    found = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, robust=False)
    found.fit(X, y, store_covariance_matrix=True)
    return np.r_[found.intercept_, found.coef_], np.sqrt(found.covariance_matrix_.diagonal())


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
        mismatch = 0 if their_errors is None else np.max(np.abs(their_errors / errors - 1))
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
    compiled = on_all_cores(numpy_weibull)
    peers = {
        "iminuit with numba": lambda _: with_iminuit(y, compiled),
        "SciPy BFGS": lambda _: with_scipy(y),
        "statsmodels generic": lambda _: with_statsmodels(GenericWeibull(y), start_params=[1, 1]),
    }
    race(f"Weibull, {len(y):,} rows", lambda _: with_mlefit(weibull, y), peers, repeats=9)


def ready_gamma(scale):
    y = np.random.default_rng(0).gamma(2.5, 4, int(1e6 * scale))
    varying = on_all_cores(lambda y, shape, scale: (shape - 1) * math.log(y) - y / scale)

    def loglik(y, shape, scale):
        return varying(y, shape, scale) - len(y) * (math.lgamma(shape) + shape * math.log(scale))

    race(
        f"Gamma, {len(y):,} rows",
        lambda _: with_mlefit(ml.distributions.gamma, y),
        {"iminuit with numba": lambda _: with_iminuit(y, loglik)},
        repeats=9,
    )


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
        {
            "scikit-learn": lambda _: with_scikit_learn(X, y),
            "statsmodels": lambda _: with_statsmodels(sm.Logit(y, X)),
        },
        repeats=3,
        peer_repeats=2,
    )


def visits(rows, clinics):
    rng = np.random.default_rng(0)
    clinic, age = rng.integers(clinics, size=rows), rng.normal(size=rows)
    mean = np.exp(1 + 0.2 * age + rng.normal(0, 0.3, clinics)[clinic])
    data = pd.DataFrame({"age": age, "clinic": pd.Categorical(clinic), "y": rng.poisson(mean)})
    return data.assign(spread=rng.poisson(mean * rng.gamma(2, 0.5, rows)))


def many_levels(scale):
    data = visits(int(2e5 * scale), max(int(1000 * scale), 2))
    model = ml.regression(ml.distributions.poisson, mu="age + clinic")
    race(
        f"Poisson, {len(data):,} rows and {data.clinic.nunique():,} levels",
        lambda _: with_mlefit(model, data),
        {"glum": lambda _: with_glum(data[["age", "clinic"]], data.y)},
    )


def formula(_):
    data, terms = visits(2000, 6), "clinic + age"
    race(
        "Poisson by formula, 2,000 rows",
        lambda _: with_mlefit(ml.regression(ml.distributions.poisson, mu=terms), data),
        {"statsmodels": lambda _: with_statsmodels(smf.poisson(f"y ~ {terms}", data))},
        repeats=15,
        peer_repeats=15,
    )


def edited_formula(_):
    data = visits(2000, 6)
    data = data.assign(**{f"wave{k}": np.sin(k * data.age) for k in range(1, 10)})
    terms = [" + ".join(["clinic", *data.columns[4 : 5 + k]]) for k in range(9)]
    family = ml.distributions.negative_binomial

    def peer(call):
        return with_statsmodels(smf.negativebinomial(f"spread ~ {terms[call]}", data), maxiter=200)

    race(
        "Negative binomial, 2,000 rows, a new formula each time",
        lambda call: with_mlefit(ml.regression(family, "spread", mu=terms[call]), data),
        {"statsmodels": peer},
        repeats=8,
        peer_repeats=8,
    )


def extremes(_):
    y = np.random.default_rng(0).gumbel(30, 8, 80)

    def peer(_):
        shape, loc, scale = scipy.stats.genextreme.fit(y)
        return np.array([loc, scale, -shape]), None

    own = lambda _: with_mlefit(ml.distributions.gev, y)
    race("Extreme values, 80 rows", own, {"SciPy, without errors": peer}, 15, 15)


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


def peak_on_a_background(events):
    rng = np.random.default_rng(0)
    mass = np.r_[rng.normal(5.28, 0.025, events // 6), 5 + rng.exponential(1 / 3, events)]
    window = {"lower": 5, "upper": 5.6}
    model = ml.extended(
        signal=ml.truncated(ml.distributions.normal, **window),
        background=ml.truncated(ml.distributions.exponential, **window),
    )
    return model, rng.permutation(mass[mass < 5.6])


def from_cost(objective, positive, **start):
    minuit = Minuit(objective, **start)
    minuit.limits[positive] = (1e-9, None)
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def peak_by_iminuit(make_cost, rule, events):
    from numba_stats import truncexpon, truncnorm

    def total(y, signal, background, mu, sigma, rate):
        peak = getattr(truncnorm, rule)(y, 5, 5.6, mu, sigma)
        found = signal * peak + background * getattr(truncexpon, rule)(y, 5, 5.6, 5, 1 / rate)
        return (signal + background, found) if rule == "pdf" else found

    start = {"signal": 0.1 * events, "background": 0.9 * events, "mu": 5.3, "sigma": 0.04}
    return from_cost(make_cost(total), ["sigma", "rate"], **start, rate=2)


def extended(scale):
    model, y = peak_on_a_background(int(1e6 * scale))
    peer = lambda _: peak_by_iminuit(partial(cost.ExtendedUnbinnedNLL, y), "pdf", len(y))
    own = lambda _: with_mlefit(model, y)
    race(f"Extended, {len(y):,} events", own, {"iminuit with numba-stats": peer}, 3, 2)


def binned(_):
    model, y = peak_on_a_background(20_000)
    count, edges = np.histogram(y, 200, (5, 5.6))
    data = {"low": edges[:-1], "high": edges[1:], "count": count}
    peer = lambda _: peak_by_iminuit(partial(cost.ExtendedBinnedNLL, count, edges), "cdf", len(y))
    own = lambda _: with_mlefit(ml.binned(model), data)
    race("Extended, 200 bins", own, {"iminuit with numba-stats": peer}, 9, 9)


def two_parts(scale):
    from numba_stats import norm

    rng = np.random.default_rng(0)
    data = {"a": rng.normal(91, 2, int(5e5 * scale)), "b": rng.normal(91, 5, int(5e5 * scale))}
    normal = ml.distributions.normal
    model = ml.combine(a=normal, b=ml.rename(normal, sigma="other"))

    def peer(_):
        first = cost.UnbinnedNLL(
            data["a"], lambda y, mu, sigma: norm.logpdf(y, mu, sigma), log=True
        )
        second = cost.UnbinnedNLL(
            data["b"], lambda y, mu, other: norm.logpdf(y, mu, other), log=True
        )
        return from_cost(first + second, ["sigma", "other"], mu=90, sigma=3, other=3)

    own = lambda _: with_mlefit(model, data)
    race(f"Two parts of {len(data['a']):,} rows", own, {"iminuit with numba-stats": peer}, 9, 5)


def quartic(y, a, b, c, d):
    return y * (a + y * (b + y * (c - d * y)))


def normalized(scale):
    rng, rows = np.random.default_rng(0), max(int(1e4 * scale), 200)
    y = rng.normal(rng.choice([-1.4, 0.8], rows), 0.45)
    model = ml.model(**dict.fromkeys("abc", ml.real()), d=ml.positive())(quartic)

    def deviance(a, b, c, d):
        mass = scipy.integrate.quad(lambda t: np.exp(quartic(t, a, b, c, d)), -np.inf, np.inf)[0]
        return 2 * (rows * np.log(mass) - quartic(y, a, b, c, d).sum())

    race(
        f"A normalised kernel, {rows:,} rows",
        lambda _: with_mlefit(ml.normalized(model), y),
        {"iminuit with quad": lambda _: from_cost(deviance, ["d"], a=0, b=0, c=0, d=1)},
        9,
        9,
    )


def reporting(scale):
    data = visits(int(1e6 * scale), 3)
    model = ml.regression(ml.distributions.poisson, mu="clinic + age + I(age**2)")
    fit, _, fitting = timed(lambda _: ml.fit(model, data), 5)
    for title, call in {
        "predict": lambda _: fit.predict(data, "mean"),
        "predict by group": lambda _: fit.predict(data, "mean", by="clinic"),
        "effects": lambda _: fit.effects("age", "clinic"),
    }.items():
        seconds = timed(call, 5)[2]
        print(f"{title}: {seconds:.3f} s, or {seconds / fitting:.2f} of the fit's {fitting:.3f} s")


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


EVERYDAY = first_fit, small, extremes, formula, edited_formula
LARGE = many_rows, ready_gamma, counts, binary, many_levels, many_fits, reporting
COMPOSED = extended, two_parts, binned, normalized
WORKLOADS = {workload.__name__: workload for workload in EVERYDAY + LARGE + COMPOSED}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the data by this factor")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="statsmodels|sklearn|__main__")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for workload in arguments.workloads or WORKLOADS:
        WORKLOADS[workload](arguments.scale)
