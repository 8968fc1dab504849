"""The logger and the progress bars of a run."""

import logging
import sys
from functools import partial
from math import inf

from tqdm import tqdm

logger = logging.getLogger("deepshap")

_LOG_INTERVAL_SECONDS = 30


def create_progress_bar(description: str, total: int, shown: bool) -> tqdm:
    """Return a progress bar in a terminal, or else one that logs a line every 30 seconds."""
    create_bar = partial(
        tqdm, desc=description, total=total, unit="image", leave=False, disable=not shown
    )
    if sys.stderr.isatty():
        return create_bar()
    interval = _LOG_INTERVAL_SECONDS
    return create_bar(
        file=_LineWriter(),
        ncols=0,
        position=0,
        mininterval=interval,
        maxinterval=inf,
        delay=interval,
    )


class _LineWriter:
    """Writes each update of a progress bar as a complete line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)
