"""The package's logger. At INFO it tells of each phase, its time, and each decision."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("spark_dl_ml")


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Log when a block or a decorated function starts, and how long it took."""
    started = time.perf_counter()
    log.info("%s: started", name)
    yield
    log.info("%s: took %.1f s", name, time.perf_counter() - started)


@contextmanager
def muted_logging() -> Iterator[None]:
    """Mute a library for a block, as it logs pages of advice that is not meant for our users."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
