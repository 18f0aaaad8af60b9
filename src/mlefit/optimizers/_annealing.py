"""Simulated annealing."""

import math
from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit.optimizers._objective import Objective


@dataclass(frozen=True)
class SANN:
    """Belisle's (1992) annealing, with the schedule and defaults of R's `optim`.

    The temperature falls as `temperature / log(k + e)`, after every `per_temperature` proposals.
    Proposals are normal, with a spread that starts at `step` (R's `parscale`) and falls in
    proportion. The best point seen is returned.
    """

    max_evaluations: int = 10_000
    temperature: float = 10.0
    per_temperature: int = 10
    step: float = 5.0
    seed: int = 0
    name = "SANN"

    def minimize(self, objective: Objective, start: Array) -> Array:
        rng = np.random.default_rng(self.seed)
        best = point = start
        lowest = value = objective(start)
        for count in range(self.max_evaluations - 1):
            cooling = math.log(count - count % self.per_temperature + math.e)
            trial = point + self.step * rng.normal(size=len(start)) / cooling
            trial_value = objective(trial)
            if trial_value - value <= rng.exponential(self.temperature / cooling):
                point, value = trial, trial_value
            if value < lowest:
                best, lowest = point, value
        return best
