"""How often 95% intervals hold the true value, over many simulated data sets."""

import argparse
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.special import expit, ndtr

import mlefit as ml
from mlefit.distributions import bernoulli, lognormal, normal, poisson


@ml.model(a=ml.real(), b=ml.real(), sigma=ml.positive())
def line(y, x, a, b, sigma):
    return normal(y, a + b * x, sigma)


@ml.model(a=ml.real(), b=ml.real())
def counts(y, x, a, b):
    return poisson(y, jnp.exp(a + b * x))


@ml.model(beta=ml.real("X"), sigma=ml.positive())
def linear(y, X, beta, sigma):
    return normal(y, X @ beta, sigma)


@ml.model(beta=ml.real("X"))
def logit(y, X, beta):
    return y * (X @ beta) - jnp.logaddexp(0, X @ beta)


def covers(result, truth):
    """Whether the fit's own interval does, and the one of 1.96 errors. NaN covers nothing."""
    low, high = result.confint()
    return low <= truth <= high, abs(result.estimate - truth) <= 1.96 * result.standard_error


def skewed(random):
    """The mean of a lognormal distribution, from 50 values, by its profile."""
    fit, truth = ml.fit(lognormal, random.lognormal(0, 1.5, 50)), np.exp(1.5**2 / 2)
    mean = fit.derive(lambda p: jnp.exp(p["mu"] + p["sigma"] ** 2 / 2))
    low, high = mean.confint(method="profile")
    return {"mean": (low <= truth <= high, covers(mean, truth)[1])}


def unequal_variances(random):
    """A slope from 500 rows, whose noise grows with |x| though the model holds it constant."""
    x = random.normal(size=500)
    data = {"x": x, "y": 1 + 2 * x + random.normal(0, 0.5 + np.abs(x))}
    return {"slope": covers(ml.fit(line, data, covariance="sandwich").derive(lambda p: p["b"]), 2)}


def shared_rates(random):
    """A treatment given to half of 100 clusters of 5 counts, each cluster with its own rate."""
    cluster = np.arange(100).repeat(5)
    rates = np.exp(1 + 0.5 * (cluster % 2)) * random.gamma(4, 1 / 4, 100)[cluster]
    fit = ml.fit(counts, {"x": cluster % 2, "y": random.poisson(rates)}, cluster=cluster)
    return {"treatment": covers(fit.derive(lambda p: p["b"]), 0.5)}


def few_clusters(model, count, treated, rows, random):
    """Whole clusters are treated. The covariate and the noise each correlate 0.2 within one."""
    cluster = np.arange(count).repeat(rows)
    x, noise = (
        np.sqrt(0.2) * random.normal(size=count)[cluster]
        + np.sqrt(0.8) * random.normal(size=len(cluster))
        for _ in range(2)
    )
    X, truth = np.c_[np.ones(len(x)), cluster < treated, x], np.array([-0.25, 0.5, 0.3])
    # The noise's CDF is uniform, so each row follows the logit model exactly.
    y = X @ truth + noise if model is linear else ndtr(noise) < expit(X @ truth)
    fit = ml.fit(model, {"X": X, "y": y}, cluster=cluster)
    return {
        "treatment": covers(fit.derive(lambda p: p["beta"][1]), truth[1]),
        "covariate": covers(fit.derive(lambda p: p["beta"][2]), truth[2]),
    }


def random_effects(family, count, rows, random):
    """Half of the groups are treated. Their own levels have a standard deviation of 1."""
    group, x = np.arange(count).repeat(rows), random.normal(size=count * rows)
    eta = -0.25 + 0.5 * (group % 2) + 0.3 * x + random.normal(size=count)[group]
    name, draw = {
        normal: ("mu", random.normal),
        bernoulli: ("p", lambda eta: random.logistic(size=len(eta)) < eta),
        poisson: ("mu", lambda eta: random.poisson(np.exp(eta))),
    }[family]
    model = ml.regression(family, **{name: "treated + x + (1 | group)"})
    fit = ml.fit(model, {"y": draw(eta), "treated": group % 2, "x": x, "group": group})
    return {
        "intercept": covers(fit.derive(lambda p: p[name][0]), -0.25),
        "treatment": covers(fit.derive(lambda p: p[name][1]), 0.5),
        "covariate": covers(fit.derive(lambda p: p[name][2]), 0.3),
    }


CASES = {
    "linear, 3 treated of 40": partial(few_clusters, linear, 40, 3, 20),
    "logit, 3 treated of 40": partial(few_clusters, logit, 40, 3, 20),
    "linear, 5 clusters": partial(few_clusters, linear, 5, 2, 40),
    "logit, 5 clusters": partial(few_clusters, logit, 5, 2, 40),
    "Poisson, 100 clusters": shared_rates,
    "unequal variances": unequal_variances,
    "lognormal": skewed,
    "mixed, normal": partial(random_effects, normal, 60, 6),
    "mixed, binary": partial(random_effects, bernoulli, 60, 6),
    "mixed, counts": partial(random_effects, poisson, 60, 6),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=1000, help="data sets for each case")
parser.add_argument("--only", default="", help="cases whose names start with this")
arguments = parser.parse_args()
if (sets := arguments.sets) < 1:
    parser.error(f"--sets must be at least 1; got {sets}")

print(f"Coverage of 95% intervals over {sets:,} data sets each")
print(f"{'Case':26}{'Quantity':10}{'Coverage':>10}{'1.96 errors':>13}")
for case, simulate in CASES.items():
    if not case.startswith(arguments.only):
        continue
    random = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore", category=ml.FitWarning):
        results = [simulate(random) for _ in range(sets)]
    for quantity in results[0]:
        own, plain = np.mean([result[quantity] for result in results], axis=0)
        print(f"{case:26}{quantity:10}{own:10.1%}{plain:13.1%}", flush=True)
print(f"The simulation's standard error at 95% is {np.sqrt(0.95 * 0.05 / sets):.1%}.")
