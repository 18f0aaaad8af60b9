"""A peak on a falling background, with a side measurement of the detector's resolution.

The events are simulated: 120 in a peak at 125 GeV, and about 4,000 others from 100 to 160 GeV.
"""

import numpy as np

import mlefit as ml
from mlefit.distributions import exponential, normal

random = np.random.default_rng(3)
mass = np.r_[random.normal(125, 1.7, 120), 100 + random.exponential(30, 4600)]
data = {"search": {"mass": mass[mass < 160]}, "calibration": random.normal(91.19, 1.7, 200)}

window = {"lower": 100, "upper": 160}
spectrum = ml.extended(
    signal=ml.truncated(normal, **window), background=ml.truncated(exponential, **window)
)
# The two parts share sigma, so the calibration line says how wide the peak must be.
model = ml.combine(search=ml.rename(spectrum, y="mass"), calibration=ml.rename(normal, mu="line"))

fit = ml.fit(model, data)
print(fit, end="\n\n")
print(fit.confint(method="profile", parameters=["signal_yield", "mu"]), end="\n\n")
print(fit.confint(side="upper", parameters="signal_yield"))
fit.plot(part="search").savefig("peak.png")
