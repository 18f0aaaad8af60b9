"""Special functions and their first two derivatives, against mpmath."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special

from mlefit import special


def quickly_compiled(function):
    """Compiling takes most of these tests' time. The tests of fits use the full optimiser."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def derivatives(function, points, constants=0):
    """Values, gradients and forward-over-reverse Hessians at each point, from one program."""

    def slope(point, data):
        value, gradient = jax.value_and_grad(lambda at: function(*data, *at))(point)
        return gradient, (value, gradient)

    run = quickly_compiled(jax.vmap(jax.jacfwd(slope, has_aux=True)))
    points = np.array(points, dtype=float)
    hessian, (value, gradient) = run(points[:, constants:], points[:, :constants])
    return np.array(value), np.array(gradient), np.array(hessian)


def exact_derivatives(function, point, digits=60):
    """The same by central differences in high precision, with steps in proportion to the point."""
    with mp.workdps(digits):
        point = [mp.mpf(float(x)) for x in point]
        steps = [mp.mpf(10) ** (-digits // 4) * (abs(x) or 1) for x in point]
        unit = np.eye(len(point), dtype=int)

        def at(move):
            return function(*(x + int(m) * h for x, m, h in zip(point, move, steps)))

        value, hessian = at(0 * unit[0]), np.zeros(unit.shape)
        ahead, behind = [at(u) for u in unit], [at(-u) for u in unit]
        bends = [a + b - 2 * value for a, b in zip(ahead, behind)]
        for i, j in itertools.combinations_with_replacement(range(len(point)), 2):
            bend = bends[i]
            if i != j:
                both = at(unit[i] + unit[j]) + at(-unit[i] - unit[j]) - 2 * value
                bend = (both - bends[i] - bends[j]) / 2
            hessian[i, j] = hessian[j, i] = bend / (steps[i] * steps[j])
        gradient = [float((a - b) / (2 * h)) for a, b, h in zip(ahead, behind, steps)]
        return float(value), np.array(gradient), hessian


def check_derivatives(function, reference, points, digits=60, constants=0):
    """Eleven digits in values, nine in gradients and eight in Hessians.

    An entry that nearly vanishes is judged against the largest one, in relative coordinates.
    The first `constants` arguments are not differentiated.
    """
    for whole, *found in zip(points, *derivatives(function, points, constants)):
        data, point = map(mp.mpf, whole[:constants]), whole[constants:]
        units = np.where(np.array(point) == 0, 1.0, np.abs(point))
        scales = (1.0, units, np.outer(units, units))
        wanted = exact_derivatives(functools.partial(reference, *data), point, digits)
        for got, want, scale, tolerance in zip(found, wanted, scales, (1e-11, 1e-9, 1e-8)):
            floor = 1e-5 * tolerance * np.abs(want * scale).max()
            np.testing.assert_allclose(
                got * scale, want * scale, rtol=tolerance, atol=floor, err_msg=f"at {whole}"
            )


def gamma_tails(a, x):
    """log P and log Q, each through the smaller tail."""
    if x < a:
        series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        lower = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series
        return mp.log(lower), mp.log1p(-lower)
    upper = mp.gammainc(a, x, regularized=True)
    return mp.log1p(-upper), mp.log(upper)


def beta_tails(a, b, x):
    """log I and its complement, from the hypergeometric series of positive terms."""
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, 1 - x)[::-1]
    front = mp.exp(a * mp.log(x) + b * mp.log1p(-x) - log_beta(a, b)) / a
    lower = front * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6, maxprec=10**5)
    return mp.log(lower), mp.log1p(-lower)


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def log_normal_cdf(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


GAMMA_POINTS = [
    *[(0.01, 1e-30), (0.01, 0.9), (0.01, 1.1), (0.5, 1e-8), (1, 2), (2, 3), (2, 2.999), (2.5, 800)],
    *[(1.9, 2.46), (10, 10), (30.5, 1e-3), (3.3, 1e9), (400.5, 380), (1e4, 5e3), (1e6, 999_000)],
]
BETA_POINTS = [
    *[(0.01, 0.02, 0.3), (0.5, 0.5, 1e-20), (2, 2, 0.5), (2, 5, 0.9), (3, 0.05, 1 - 2**-30)],
    *[(1.5, 1e9, 2e-9), (0.5, 1e4, 0.01), (200, 300, 0.41), (200, 3, 0.01), (1e4, 2e4, 0.33)],
]
NEAR_ZERO = [(x,) for x in (0, 1e-9, -1e-4, 0.0199, 0.0201, -0.0201, -0.9, 3, 200)]
CASES = {
    "log1mexp": (
        lambda x: mp.log1p(-mp.exp(x)),
        [(-1e-20,), (-1e-5,), (-0.69,), (-0.7,), (-40,), (-600,)],
    ),
    "log1p_ratio": (lambda x: mp.log1p(x) / x if x else mp.mpf(1), NEAR_ZERO),
    "expm1_ratio": (lambda x: mp.expm1(x) / x if x else mp.mpf(1), NEAR_ZERO),
    "log_normal_cdf": (
        log_normal_cdf,
        [(x,) for x in (-1e8, -1e4, -39, -15.01, -14.99, -3, 0, 0.5, 7.9, 30)],
    ),
    "log_beta": (
        log_beta,
        [(2, 2), (1e-8, 3), (8, 9), (0.5, 1e15), (1e6, 12), (1e9, 1e9), (10.5, 10.5)],
    ),
    "log_gamma_ratio": (
        lambda x, step: mp.loggamma(x + step) - mp.loggamma(x),
        [(0.1, 0.5), (9, 4), (11, 1e-3), (1e15, 0.5), (1e8, -3), (20, 1e12), (50, -49.5)],
    ),
    "log_gamma_lower": (lambda a, x: gamma_tails(a, x)[0], GAMMA_POINTS),
    "log_gamma_upper": (lambda a, x: gamma_tails(a, x)[1], GAMMA_POINTS),
    "log_beta_lower": (lambda a, b, x: beta_tails(a, b, x)[0], BETA_POINTS),
    "log_beta_upper": (lambda a, b, x: beta_tails(a, b, x)[1], BETA_POINTS),
}


@pytest.mark.parametrize("name", special.__all__)
def test_values_and_derivatives_match_mpmath(name):
    reference, points = CASES[name]
    check_derivatives(getattr(special, name), reference, points, digits=100)


def test_forward_over_forward_matches_mpmath():
    point = np.array([1.9, 2.46])
    hessian = quickly_compiled(jax.jacfwd(jax.jacfwd(lambda at: special.log_gamma_upper(*at))))(
        point
    )
    wanted = exact_derivatives(lambda a, x: gamma_tails(a, x)[1], point)[2]
    np.testing.assert_allclose(hessian, wanted, rtol=1e-10)


def test_incomplete_functions_match_scipy_over_ten_decades_of_shapes():
    random = np.random.default_rng(0)
    a, b = 10 ** random.uniform(-3, 7, (2, 2000))
    level = scipy.special.expit(random.normal(0, 8, 2000))
    x = np.maximum(scipy.special.gammaincinv(a, level), 1e-100)
    share = np.clip(scipy.special.betaincinv(a, b, level), 1e-100, 1 - 1e-15)
    for function, reference, arguments in [
        (special.log_gamma_upper, scipy.special.gammaincc, (a, x)),
        (special.log_beta_lower, scipy.special.betainc, (a, b, share)),
    ]:
        # At the largest shapes SciPy's gammaincc strays from mpmath by up to 4e-9.
        rows = (a < 1e5) | (len(arguments) == 3)
        found = np.exp(jax.jit(function)(*arguments))
        np.testing.assert_allclose(found[rows], reference(*arguments)[rows], rtol=1e-10)


def test_ends_of_the_range_are_exact_and_flat():
    value, gradient, hessian = derivatives(special.log_gamma_upper, [(0.3, 0), (2, np.inf)])
    assert value.tolist() == [0, -np.inf]
    assert not gradient.any() and not hessian.any()
    ends = jax.jit(special.log_beta_lower)(2, 3, np.array([0, 1]))
    assert ends.tolist() == [-np.inf, 0]


def test_wild_arguments_give_a_log_probability_or_nan():
    wild = [0, 1e-300, 1e-30, 1e-8, 1, 1e8, 1e30, 1e300, np.inf, np.nan, -1]
    a, x = np.array(list(itertools.product(wild, wild))).T
    found = np.array(jax.jit(special.log_gamma_upper)(a, x))
    assert np.isnan(found[~((a > 0) & (x >= 0))]).all()
    known = ~np.isnan(found) & np.isfinite(a)
    assert (found[known] <= 0).all()
    wanted = scipy.special.gammaincc(a[known], x[known])
    np.testing.assert_allclose(np.exp(found[known]), wanted, rtol=1e-5, atol=1e-300)


def test_narrow_inputs_are_computed_in_float64():
    found = special.log_beta(jnp.int32(3), jnp.float32(4))
    assert found.dtype == np.float64
    assert found == pytest.approx(np.log(1 / 60), rel=1e-14)
