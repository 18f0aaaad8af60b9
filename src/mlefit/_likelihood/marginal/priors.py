"""A latent array's own log-density, as batches of terms that each read a few values."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlefit._errors import ModelError
from mlefit._likelihood.density import explained
from mlefit._likelihood.reading import Reading, Shapes, freeze_reading
from mlefit._model.latent import Latent
from mlefit._model.model import Model
from mlefit._trace.fingerprint import fingerprint
from mlefit._trace.latent_reads import Reader, terms_of
from mlefit._trace.places import Places
from mlefit._trace.reuse import Frozen, remembered


class Prior(NamedTuple):
    """Terms of one form, which are treated as so many rows."""

    name: str
    frozen: Frozen
    reading: Reading
    length: int


def priors_of(model: Model, parameters: Shapes, latent: Shapes) -> list[Prior]:
    """Those of the arrays that are not standard normal."""
    found = []
    for name, own in model.latents.items():
        if own.log_density is not None:
            known = fingerprint(own.log_density)
            key = known and (known, name, own.arguments, *parameters.items(), *latent.items())
            given = name, own, parameters, latent, known is not None
            try:
                found += remembered(key, partial(lambda *a: list(_batches(*a)), *given))
            except Exception as error:
                context = f"It takes the whole array, of shape {latent[name]}, and then parameters."
                raise explained(f"The log_density of {name!r}", error, context) from error
    return found


def _batches(
    name: str, own: Latent, parameters: Shapes, latent: Shapes, transparent: bool
) -> Iterator[Prior]:
    assert own.log_density is not None
    log_density, batches, counts = own.log_density, 1, dict[int, int]()

    def term(index: int, values: dict[str, Any], reader: Reader) -> Any:
        nonlocal batches
        given = {key: values[meant] for key, meant in own.arguments if meant in values}
        results, _ = reader.trace(
            lambda **named: log_density(named.pop(""), **named), (), {"": values[name], **given}
        )
        if len(results) != 1:
            raise ModelError(f"The log_density of {name!r} must return one number or one array.")
        terms = list(terms_of(results[0]))
        batches, (counts[index], entry) = len(terms), terms[index]
        value = entry(reader, Places.of(np.arange(counts[index])))
        if not reader.reads.latent:  # a constant is shared out, so that groups can be sampled
            rows, counts[index] = counts[index], math.prod(latent[name])
            reader.entry(values[name].flow, Places.of(np.arange(counts[index])))
            reader.reads.looked_up.clear()
            shares = (entry(reader, Places.of(np.array([k]))) for k in range(rows))
            value = sum(shares) / counts[index]
        return jnp.asarray(value, float)

    index = 0
    while index < batches:
        frozen, reading = freeze_reading(partial(term, index), parameters, (), latent, transparent)
        assert reading is not None
        yield Prior(name, frozen, reading, counts[index])
        index += 1
