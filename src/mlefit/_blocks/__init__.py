"""Building blocks: functions that make a new model out of any others."""

from mlefit._blocks.censoring import censored
from mlefit._blocks.histograms import binned
from mlefit._blocks.mixtures import mixture
from mlefit._blocks.naming import rename
from mlefit._blocks.ordinal import ordinal
from mlefit._blocks.predictors import regression
from mlefit._blocks.sums import combine, penalized
from mlefit._blocks.truncation import normalized, truncated
from mlefit._blocks.yields import extended
from mlefit._blocks.zeros import hurdle, zero_inflated

__all__ = [
    "binned",
    "censored",
    "combine",
    "extended",
    "hurdle",
    "mixture",
    "normalized",
    "ordinal",
    "penalized",
    "regression",
    "rename",
    "truncated",
    "zero_inflated",
]
