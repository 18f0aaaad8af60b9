"""NIST's 27 nonlinear regressions as normal likelihoods, each fitted from both official starts.

    python examples/nist.py [problem ...] [--folder nist]

Data: the Statistical Reference Datasets of the National Institute of Standards and Technology.
Files that the folder lacks are downloaded into it.
"""

import argparse
import re
import urllib.request
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import mlefit as ml

SOURCE = "https://www.itl.nist.gov/div898/strd/nls/data/LINKS/DATA"
PROBLEMS = """
    Misra1a Chwirut2 Chwirut1 Lanczos3 Gauss1 Gauss2 DanWood Misra1b Kirby2 Hahn1 Nelson MGH17
    Lanczos1 Lanczos2 Gauss3 Misra1c Misra1d Roszman1 ENSO MGH09 Thurber BoxBOD Rat42 MGH10
    Eckerle4 Rat43 Bennett5
""".split()  # noqa: SIM905
KNOWN = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
ARITHMETIC = re.compile(rf"([-+*/() \d]|\.\d|\b({'|'.join(KNOWN)}|[bxy]\d?)\b)+")
DIGITS = 6


def read(text):
    """The residual as an expression, each coefficient's starts and certified value, and data."""
    equation = re.search(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.DOTALL | re.MULTILINE)
    residual = " ".join(f"{equation[1]} - ({equation[2]})".split())
    residual = residual.replace("[", "(").replace("]", ")")
    if not ARITHMETIC.fullmatch(residual):
        raise ValueError(f"This is more than arithmetic: {residual}")
    rows = re.findall(r"^\s*(b\d) =\s+(\S+)\s+(\S+)\s+(\S+)", text, re.MULTILINE)
    names, *lines = text.rpartition("Data:")[2].strip().splitlines()
    data = dict(zip(names.split(), np.loadtxt(lines, unpack=True)))
    return residual, {name: list(map(float, values)) for name, *values in rows}, data


def correct_digits(text):
    """From each start, the fewest digits in which a coefficient agrees with its certified value."""
    residual, coefficients, data = read(text)

    def log_density(row, sigma, **b):
        values = KNOWN | b | dict(zip(data, row))
        return ml.distributions.normal(eval(residual, {"__builtins__": {}}, values), 0, sigma)

    parameters = dict.fromkeys(coefficients, ml.real()) | {"sigma": ml.positive()}
    model, rows = ml.model(**parameters)(log_density), np.column_stack(list(data.values()))
    for k in (0, 1):
        fit = ml.fit(model, rows, start={name: own[k] for name, own in coefficients.items()})
        errors = [abs(fit.estimates[name] / own[2] - 1) for name, own in coefficients.items()]
        yield -np.log10(max(*errors, 1e-11)), fit.ok


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--folder", type=Path, default=Path("nist"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ml.FitWarning)  # the table shows them
    arguments.folder.mkdir(exist_ok=True)
    matches = []
    for problem in arguments.problems:
        if not (path := arguments.folder / f"{problem}.dat").exists():
            urllib.request.urlretrieve(f"{SOURCE}/{path.name}", path)
        runs = list(correct_digits(path.read_text()))
        print(
            f"{problem:10}",
            *(f"{digits:5.1f} digits{' (not ok)' * (not ok)}" for digits, ok in runs),
        )
        matches += [digits >= DIGITS for digits, _ in runs]
    print(f"{sum(matches)} of {len(matches)} runs match every coefficient to {DIGITS} digits")
