"""Every optimizer climbs by itself, and mlefit alone judges where it got to."""

import warnings

import jax
import numpy as np
import optax
import pytest
import scipy.optimize
import statsmodels.api as sm
from common import (
    TREES,
    assert_right,
    design,
    logit,
    normal,
    normal_truth,
    rng,
    weibull,
    weibull_truth,
)

import mlefit as ml

START = {"mu": 100, "sigma": 10}


def problems():
    times = rng(0).weibull(1.7, 80) * 3e4
    x = rng(1).normal(size=(2, 150))
    y, X = (rng(2).random(150) < 1 / (1 + np.exp(x[1] - x[0]))) * 1.0, design(x[0] * 1e6, x[1])
    reference = sm.Logit(y, X).fit(disp=0)
    return {
        "trees": (normal, TREES, START, *normal_truth(TREES)),
        "weibull": (weibull, times, {"shape": 1, "scale": 1e4}, *weibull_truth(times)),
        "logit": (
            logit,
            {"y": y, "X": X},
            {"beta": 0},
            {"beta": reference.params},
            {"beta": reference.bse},
        ),
    }


PROBLEMS = problems()
OPTIMIZERS = {
    **{name: (name, 1e-4) for name in ("newton", "Nelder-Mead", "BFGS", "cg", "l-bfgs-b")},
    "sann": ("sann", 0.25),
    "optax.lbfgs": (optax.lbfgs(), 1e-4),
    "optax.adam": (optax.adam(0.1), 1e-3),
}


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
@pytest.mark.parametrize(("optimizer", "within"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_climbs_by_itself(optimizer, within, problem):
    model, data, start, estimates, errors = problem
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if optimizer == "sann" else "error")
        fit = ml.fit(model, data, start=start, optimizer=optimizer, finish=False)
    (stage,) = fit.stages
    assert stage.evaluations > 3 and fit.ok == (optimizer != "sann")
    for name, value in estimates.items():
        assert np.all(np.abs(fit.estimates[name] - value) < within * errors[name])


@pytest.mark.parametrize("name", ["nelder-mead", "bfgs", "cg", "l-bfgs-b"])
def test_each_backs_off_from_impossible_points(name):
    model = ml.model(mu=ml.real(), sigma=ml.real())(normal)
    fit = ml.fit(model, TREES, start={"mu": 123, "sigma": 36}, optimizer=name, finish=False)
    assert_right(fit, *normal_truth(TREES), within=1e-4, rtol=1e-4)


def test_newton_finishes_and_both_stages_are_reported():
    fit = ml.fit(normal, TREES, start=START, optimizer=ml.optimizers.BFGS(max_iterations=1))
    assert_right(fit, *normal_truth(TREES), within=1e-7)
    first, second = fit.stages
    assert (first.optimizer, second.optimizer) == (
        "BFGS",
        "Newton",
    ) and first.loglik < second.loglik - 0.1


def test_an_optimizer_that_walks_downhill_is_harmless():
    assert_right(ml.fit(normal, TREES, optimizer=optax.scale(5.0)), *normal_truth(TREES))


def test_annealing_is_seeded():
    def own(seed):
        sann = ml.optimizers.SANN(max_evaluations=200, seed=seed)
        return ml.fit(normal, TREES, start=START, optimizer=sann).stages[0]

    assert own(1) == own(1) != own(2) and own(1).evaluations == 200


@pytest.mark.parametrize(
    "method",
    [
        lambda f, x: scipy.optimize.minimize(f, x, method="Powell", tol=1e-12),
        lambda f, x: (
            scipy.optimize.minimize(f, x, method="trust-exact", jac=f.gradient, hess=f.hessian).x
        ),
        lambda f, x: scipy.optimize.minimize(f, x, jac=jax.jit(jax.grad(f))),
    ],
    ids=["values", "derivatives", "traced"],
)
def test_a_users_own_optimizer(method):
    own = type("Own", (), {"minimize": staticmethod(method)})()
    fit = ml.fit(normal, TREES, start=START, optimizer=own, finish=False)
    assert_right(fit, *normal_truth(TREES), within=1e-3, rtol=1e-3)
    assert fit.stages[0].optimizer == "Own"


def test_an_optimizer_must_return_a_point():
    own = type("Own", (), {"minimize": lambda *_: None})()
    with pytest.raises(ml.ModelError, match="Own.minimize must return a vector of length 2"):
        ml.fit(normal, TREES, optimizer=own)
