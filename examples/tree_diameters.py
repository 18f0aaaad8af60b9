"""Maximum likelihood from first principles: a normal distribution for twelve tree diameters."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax

import mlefit as ml

diameters = np.array([150, 124, 100, 107, 170, 144, 113, 108, 92, 129, 123, 118])
n = len(diameters)


@ml.model(mu=ml.real(), sigma=ml.positive())
def normal(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * jnp.log(2 * jnp.pi)


print("The likelihood")
densities = np.exp(normal(diameters, mu=120, sigma=20))
print(f"  density of the first tree at mu 120, sigma 20   {densities[0]:.6f}")
print(f"  product over the twelve trees                   {densities.prod():.5e}")
print(f"  product over 240 such trees, which underflows   {np.tile(densities, 20).prod()}")
loglik = ml.loglik(normal, diameters, {"mu": 122, "sigma": 20})
print(f"  log-likelihood at mu 122, sigma 20              {loglik:.6f}")

print("\nThe closed form")
mu, sigma = diameters.mean(), diameters.std()
highest = -n / 2 * (np.log(2 * np.pi * sigma**2) + 1)
print(f"  mu     {mu:10.6f}   standard error {sigma / np.sqrt(n):.6f}")
print(f"  sigma  {sigma:10.6f}   standard error {sigma / np.sqrt(2 * n):.6f}")
print(f"  sigma with the divisor n - 1  {diameters.std(ddof=1):.6f}")
print(f"  log-likelihood  {highest:.6f}\n")

wide = ml.surface(normal, diameters, {"mu": np.arange(50, 201), "sigma": np.arange(10, 41)})
wide.plot().figure.savefig("tree_surface.png")
grids = {"mu": np.linspace(120, 126, 601), "sigma": np.linspace(18, 25, 71)}
zoomed = ml.surface(normal, diameters, grids)
zoomed.plot(filled=True).figure.savefig("tree_surface_zoomed.png")
print(wide, zoomed, sep="\n\n", end="\n\n")

start = {"mu": 100, "sigma": 10}
print(ml.fit(normal, diameters, start=start))

print("\nEach optimizer by itself")
print(f"{'':12}{'mu':>12}{'sigma':>12}{'log-lik.':>12}{'evaluations':>13}  verdict")
print(f"{'closed form':12}{mu:12.6f}{sigma:12.6f}{highest:12.6f}")
optimizers = {name: name for name in ("Newton", "Nelder-Mead", "BFGS", "CG", "L-BFGS-B", "SANN")}
for name, optimizer in (optimizers | {"optax Adam": optax.adam(0.1)}).items():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.FitWarning)  # the table shows the verdict
        fit = ml.fit(normal, diameters, start=start, optimizer=optimizer, finish=False)
    figures = "".join(f"{value:12.6f}" for value in (*fit.estimates.values(), fit.loglik))
    verdict = "converged" if fit.ok else fit.problems[0].kind.replace("_", " ")
    print(f"{name:12}{figures}{fit.stages[0].evaluations:13,}  {verdict}")

print("\nSaved tree_surface.png and tree_surface_zoomed.png")
