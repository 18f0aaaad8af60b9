"""What a fit's likelihood is made of, where it is more than one density on one table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlefit._base import Array
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import SATURATED, Model


class Part(NamedTuple):
    """One data set's share in a combined fit."""

    n_observations: float
    loglik: float


@dataclass(frozen=True)
class Composition:
    """Likelihoods of different `form` are of different things."""

    form: str = ""
    parts: Mapping[str, Part] = field(default_factory=dict)
    penalty: float | None = None
    deviance: float | None = None
    deviance_df: float | None = None

    @classmethod
    def of(cls, likelihood: RowLikelihood, point: Array, loglik: float, k: float) -> "Composition":
        """For a fit with `k` parameters."""
        model, scale = likelihood.model, likelihood.weight_scale
        found: dict[str, Any] = {"form": form_of(model), "parts": {}}
        for name, part in likelihood.parts.items() if model.parts else ():
            value = float(part.values(point[None])[0] - part.penalty(point))
            found["parts"][name] = Part(count_observations(part), value)
        if model.is_penalized:
            found["penalty"] = likelihood.penalty(point) * scale
        if model.histogram_of:
            table = likelihood.table
            saturated = float(table.row_weights @ table.columns[SATURATED]) * scale
            found["deviance"] = 2 * (saturated - loglik)
            found["deviance_df"] = table.n_observations - k - (not model.yields)
        return cls(**found)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Composition":
        parts = {p["name"]: Part(p["n_observations"], p["loglik"]) for p in stored["parts"]}
        return cls(**{**stored, "parts": parts})

    def to_dict(self) -> dict[str, Any]:
        parts = [{"name": name, **part._asdict()} for name, part in self.parts.items()]
        return {**vars(self), "parts": parts}


def form_of(model: Model) -> str:
    """In words, and empty for plain rows."""
    if model.parts:
        each = (
            f"{name} ({form_of(part) or 'rows'})"
            for name, part in sorted(dict(model.parts).items())
        )
        return f"of the parts {', '.join(each)}"
    return " and ".join(["extended"] * bool(model.yields) + ["binned"] * bool(model.histogram_of))


def count_observations(likelihood: RowLikelihood) -> float:
    """Those of a histogram are its events."""
    if likelihood.model.parts:
        return sum(map(count_observations, likelihood.parts.values()))
    if not likelihood.model.histogram_of:
        return likelihood.n_observations
    table = likelihood.table
    total = float(table.row_weights @ table.columns[likelihood.model.response])
    return int(total) if total % 1 == 0 else total
