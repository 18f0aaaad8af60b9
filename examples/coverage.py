"""How often 95% intervals hold the true value, over many simulated data sets."""

import argparse
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import mlefit as ml
from mlefit.distributions import lognormal, normal


@ml.model(a=ml.real(), b=ml.real(), sigma=ml.positive())
def line(y, x, a, b, sigma):
    return normal(y, a + b * x, sigma)


@ml.model(a=ml.real(), b=ml.real())
def counts(y, x, a, b):
    return y * (a + b * x) - jnp.exp(a + b * x) - gammaln(y + 1)


def skewed(random):
    """The mean of a lognormal distribution, from 50 values."""
    fit = ml.fit(lognormal, random.lognormal(0, 1.5, 50))
    mean = fit.derive(lambda p: jnp.exp(p["mu"] + p["sigma"] ** 2 / 2))
    return np.exp(1.5**2 / 2), mean.confint(method="profile"), mean.confint()


def unequal_variances(random):
    """A slope from 500 rows, whose noise grows with |x| though the model holds it constant."""
    x = random.normal(size=500)
    fit = ml.fit(line, {"x": x, "y": 1 + 2 * x + random.normal(0, 0.5 + np.abs(x))})
    return 2, fit.with_covariance("sandwich").confint()["b"], fit.confint()["b"]


def clustered_counts(random, count):
    """A treatment given to half of the clusters of 5 counts, each cluster with its own rate."""
    cluster = np.arange(count).repeat(5)
    rates = np.exp(1 + 0.5 * (cluster % 2)) * random.gamma(4, 1 / 4, count)[cluster]
    return {"cluster": cluster, "x": cluster % 2, "y": random.poisson(rates)}


def shared_rates(random, count):
    fit = ml.fit(counts, clustered_counts(random, count))
    return 0.5, fit.with_covariance(cluster="cluster").confint()["b"], fit.confint()["b"]


def closed_form_covers(y):
    """The same cluster interval without mlefit, which is quick enough to repeat far more often."""
    totals = y.reshape(50, 2, 5).sum(axis=2)
    means = totals.mean(axis=0)
    error = np.sqrt(100 / 99 * (totals.var(axis=0) / means**2).sum() / 50)
    return abs(np.log(means[1] / means[0]) - 0.5) <= NormalDist().inv_cdf(0.975) * error


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=2000, help="data sets for each case")
sets = parser.parse_args().sets
if sets < 1:
    parser.error(f"--sets must be at least 1; got {sets}")

print(f"Coverage of 95% intervals over {sets:,} data sets each")
print(f"{'Case':24}{'Method':10}{'Coverage':>10}{'Plain Wald':>12}")
for case, method, simulate in [
    ("lognormal mean", "profile", skewed),
    ("unequal variances", "sandwich", unequal_variances),
    ("100 clusters", "cluster", lambda random: shared_rates(random, 100)),
    ("400 clusters", "cluster", lambda random: shared_rates(random, 400)),
]:
    random, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(sets):
        truth, *intervals = simulate(random)
        covered += [low <= truth <= high for low, high in intervals]
    print(f"{case:24}{method:10}{covered[0] / sets:10.2%}{covered[1] / sets:12.2%}", flush=True)
print(f"The simulation's standard error at 95% is {np.sqrt(0.95 * 0.05 / sets):.2%}.")

random = np.random.default_rng(0)
hits = [closed_form_covers(clustered_counts(random, 100)["y"]) for _ in range(50 * sets)]
print(
    f"In closed form, 100 clusters cover {np.mean(hits[:sets]):.2%} of the same data sets, "
    f"and {np.mean(hits):.2%} of {len(hits):,}."
)
