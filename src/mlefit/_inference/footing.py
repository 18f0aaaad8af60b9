"""What a fit's likelihood is of, which decides what it can be compared with."""

from typing import Any

from mlefit._result.record import Record


def stored_footing(fit: Record) -> dict[str, Any] | None:
    """The part of a stored fit that comparisons read. A fit from format 1 has none."""
    return fit._stored_footing and dict(fit._stored_footing)
