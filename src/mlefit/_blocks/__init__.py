"""Building blocks: functions that make a new model out of any others."""

from mlefit._blocks.censoring import censored
from mlefit._blocks.mixtures import mixture
from mlefit._blocks.naming import rename
from mlefit._blocks.predictors import regression
from mlefit._blocks.truncation import truncated
from mlefit._blocks.zeros import hurdle, zero_inflated

__all__ = ["censored", "hurdle", "mixture", "regression", "rename", "truncated", "zero_inflated"]
