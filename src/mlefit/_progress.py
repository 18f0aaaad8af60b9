"""Progress bars that appear for long work in a terminal or notebook, and never in logs."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_DELAY = 2.0  # seconds


@contextlib.contextmanager
def progress_bar(
    progress: bool | None, description: str, unit: str, total: int | None = None
) -> Iterator[Callable[..., object]]:
    """Yield a function that advances the bar. `progress` forces it on or off."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        yield lambda count=1: None
        return
    from tqdm import tqdm

    delay = 0 if progress else _DELAY
    with tqdm(desc=description, unit=f" {unit}", total=total, delay=delay, leave=False) as bar:
        yield bar.update
