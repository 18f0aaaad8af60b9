"""Time and memory of fits that are large, wide, latent, or larger than a memory cap.

    python examples/large_data.py [rows] [wide] [latent] [streamed] [--scale 0.01]

Each measurement runs in a process of its own. Memory is the peak resident size, on Linux or macOS.
"streamed" writes Parquet files to a temporary folder, and needs the dask extra.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax.numpy as jnp
import numpy as np
from scipy.signal import lfilter

import mlefit as ml

WIDTH, FILE_ROWS, CAP = 20, 200_000, 2.0e9


@ml.model(beta=ml.real("X"))
def logit(y, X, beta):
    return y * (X @ beta) - jnp.logaddexp(0, X @ beta)


def make_data(rows, width, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, width))
    return {"X": X, "y": (rng.logistic(size=rows) < X @ np.full(width, width**-0.5)) * 1.0}


def measure(data, repeats):
    """The first and the best time of a fit, and this process's peak memory in bytes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        fit = ml.fit(logit, data)
        times.append(time.perf_counter() - start)
        beta, errors = fit.estimates["beta"], fit.standard_errors["beta"]
        assert fit.ok and np.abs((beta - len(beta) ** -0.5) / errors).max() < 6
        del fit
    return times[0], min(times), peak_bytes()


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def in_memory(rows, width, repeats):
    first, best, peak = measure(make_data(rows, width), repeats)
    size = rows * (width + 1) * 8
    print(
        f"{rows:,} x {width:,}: first {first:.1f} s, best {best:.2f} s, "
        f"data {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB"
    )


def in_groups(rows):
    rng = np.random.default_rng(0)
    group, x = rng.integers(rows // 10, size=rows), rng.normal(size=rows)
    y = rng.logistic(size=rows) < x + rng.normal(size=rows // 10)[group]
    model = ml.regression(ml.distributions.bernoulli, p="x + (1 | group)")
    report(
        f"{rows:,} binary rows in {rows // 10:,} groups", model, {"y": y, "x": x, "group": group}
    )


def in_a_chain(states):
    normal, rng = ml.distributions.normal, np.random.default_rng(0)

    def autoregression(h, phi, sigma):
        first = normal(h[0], 0, sigma / jnp.sqrt(1 - phi**2))
        return first + normal(h[1:], phi * h[:-1], sigma).sum()

    scales = {"scale": ml.positive(), "phi": ml.interval(-1, 1), "sigma": ml.positive()}
    model = ml.model(**scales, h=ml.latent(states, log_density=autoregression))(
        lambda y, day, scale, h: normal(y, 0, scale * jnp.exp(h[day] / 2))
    )
    y = rng.normal(0, np.exp(lfilter([0.2], [1, -0.95], rng.normal(size=states)) / 2))
    report(f"Stochastic volatility, {states:,} states", model, {"y": y, "day": np.arange(states)})


def report(title, model, data):
    start = time.perf_counter()
    assert ml.fit(model, data).ok
    print(f"{title}: first {time.perf_counter() - start:.1f} s, peak {peak_bytes() / 1e9:.2f} GB")


def write_files(folder, count):
    import pandas as pd

    for index in range(count):
        data = make_data(FILE_ROWS, WIDTH, seed=index)
        frame = pd.DataFrame(data["X"]).add_prefix("x").assign(y=data["y"])
        frame.to_parquet(f"{folder}/part.{index}.parquet", compression=None, use_dictionary=False)


def from_files(folder, count):
    import dask.dataframe as dd

    frame = dd.read_parquet(folder)
    seconds, _, peak = measure({"y": frame["y"], "X": frame.drop(columns="y")}, repeats=1)
    rows = count * FILE_ROWS
    print(
        f"{rows:,} x {WIDTH} from Parquet: {seconds:.0f} s, data {rows * (WIDTH + 1) * 8e-9:.2f} "
        f"GB, peak {peak / 1e9:.2f} GB, cap {CAP / 1e9:g} GB"
    )
    assert peak < CAP


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["rows", "wide", "latent", "streamed"])
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the data by this factor")
    options = parser.parse_args()
    if "rows" in options.parts:
        for rows in (1e6, 1e7):
            alone(in_memory, int(rows * options.scale), WIDTH, 4)
    if "wide" in options.parts:
        alone(in_memory, int(20_000 * options.scale), int(1000 * options.scale), 1)
    for size in (1e5, 1e6) if "latent" in options.parts else ():
        alone(in_groups, int(size * options.scale))
        alone(in_a_chain, int(size / 10 * options.scale))
    if "streamed" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            files = max(1, int(90 * options.scale))
            alone(write_files, folder, files)
            alone(from_files, folder, files)
