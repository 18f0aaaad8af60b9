"""A fit as JSON-ready values. Pickles hold the same dict, so there is one stored format."""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from mlefit._base import Array, read_only
from mlefit._errors import DataError
from mlefit._likelihood.entries import Entries
from mlefit._result.composition import Composition
from mlefit._result.covariance import Estimator
from mlefit._result.freedom import Freedom
from mlefit._result.latent import LatentRecord
from mlefit._result.record import Point, Record, StageResult
from mlefit._result.verdict import FitProblem

FORMAT = 2


def _plain(item: Any) -> Any:
    """Lists, dicts and finite numbers, with None for the rest, as strict JSON requires."""
    if isinstance(item, np.ndarray):
        return np.where(np.isfinite(item), item.astype(object), None).tolist()  # type: ignore[call-overload]
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [_plain(element) for element in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _freedom_to_dict(freedom: Freedom) -> dict[str, Any]:
    return {field.name: getattr(freedom, field.name) for field in fields(freedom)}


def _freedom_from(stored: Mapping[str, Any]) -> Freedom:
    arrays = {k: np.array(v, dtype=float) for k, v in stored.items() if isinstance(v, list)}
    edges = arrays["edges"] = arrays["edges"].astype(int)
    if not arrays["shares"].size:  # an empty list has lost its other axes
        arrays["shares"] = np.zeros((0, 0, edges[-1]))
    return Freedom(**{**stored, **arrays})


def to_dict(fit: Record, footing: Mapping[str, Any] | None) -> dict[str, Any]:
    shown = ("ok", "estimates", "standard_errors", "labels", "covariance", "loglik", "aic", "bic")
    kept = ("n_observations", "n_parameters", "n_dropped", "notes", "stages", "other_maxima")
    return _plain(
        {
            "format": FORMAT,
            "model": fit.model_name,
            **{name: getattr(fit, name) for name in shown + kept},
            "problems": [asdict(problem) for problem in fit.problems],
            "covariance_method": asdict(fit._estimator),
            "sampling_weights": fit._sampling,
            "coefficients": fit._entries.coefficients,
            "fixed": fit._fixed,
            "low": fit._entries.low,
            "high": fit._entries.high,
            "covariance_root": fit._root,
            "equivalent_estimates": fit._alternatives,
            "data_digests": list(fit._digests.items()),
            "footing": footing,
            "composition": fit._composition.to_dict(),
            "latent": fit._latent and vars(fit._latent),
            "leverage": fit._freedom and _freedom_to_dict(fit._freedom),
        }
    )


def _unbounded(entries: Entries) -> list[str]:
    """A format that does not list the coefficients shows them by having no bounds."""
    bounded = np.isfinite(entries.low) | np.isfinite(entries.high)
    names = [name for name, at in entries.slices.items() if not bounded[at].any()]
    by_formula = [name for name in names if f"{name}[Intercept]" in entries.labels]
    return [name for name in names if entries.shapes[name] or not by_formula]


def fields_from(stored: Mapping[str, Any]) -> tuple[Any, ...]:
    """The fields of the `Record` that `to_dict` was given."""
    if stored.get("format") not in range(1, FORMAT + 1):
        raise DataError(
            f"This is not a fit in a format that this mlefit knows (format "
            f"{stored.get('format')!r}, not 1 to {FORMAT}). If a later release wrote it, upgrade."
        )

    def numbers(values: Any, missing: float = np.nan) -> Array:
        array = np.array(values, dtype=float)
        return np.where(np.isnan(array), missing, array)

    # The labels give the order, which a JSON tool may not have kept among the dict's keys.
    names = dict.fromkeys(label.partition("[")[0] for label in stored["labels"])
    shapes = {name: np.shape(stored["estimates"][name]) for name in names}
    ends = numbers(stored["low"], -np.inf), numbers(stored["high"], np.inf)
    entries = Entries(shapes, tuple(stored["labels"]), *ends)
    entries = replace(entries, coefficients=tuple(stored.get("coefficients", _unbounded(entries))))

    def flat(estimates: Mapping[str, Any]) -> Array:
        return read_only(np.concatenate([numbers(estimates[name]).ravel() for name in shapes]))

    def point(item: Mapping[str, Any]) -> Point:
        return Point(
            entries.split(flat(item["estimates"])), float(numbers(item["loglik"], -np.inf))
        )

    return (
        stored["model"],
        point(stored).loglik,
        stored["n_observations"],
        stored["n_parameters"],
        stored["n_dropped"],
        tuple(
            FitProblem(**{**p, "parameters": tuple(p["parameters"])}) for p in stored["problems"]
        ),
        tuple(stored["notes"]),
        tuple(StageResult(s["optimizer"], *point(s), s["evaluations"]) for s in stored["stages"]),
        tuple(map(point, stored["other_maxima"])),
        entries,
        flat(stored["estimates"]),
        np.array(stored["fixed"], dtype=bool),
        numbers(stored["covariance_root"]),
        numbers(stored["equivalent_estimates"]).reshape(-1, len(entries.labels)),
        Estimator(**stored["covariance_method"]),
        stored["sampling_weights"],
        dict(stored["data_digests"]),
        _plain(stored.get("footing")),
        _freedom_from(stored["leverage"]) if stored.get("leverage") else None,
        Composition.from_dict(stored["composition"]) if "composition" in stored else Composition(),
        LatentRecord.from_dict(stored["latent"]) if stored.get("latent") else None,
    )
