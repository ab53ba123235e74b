"""Makes Ctrl-C during a Spark job arrive as a plain `KeyboardInterrupt`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def plain_ctrl_c() -> Iterator[None]:
    """Set PySpark's handler aside: it calls the JVM during a read, and Py4J loses the interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    is_sparks = str(getattr(handler, "__module__", "")).startswith("pyspark")
    replaces = is_sparks and threading.current_thread() is threading.main_thread()
    if replaces:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except Exception as error:
        if _follows_ctrl_c(error):  # Py4J may raise an error of its own while it cleans up.
            raise KeyboardInterrupt from None
        raise
    finally:
        if replaces:
            signal.signal(signal.SIGINT, handler)


def _follows_ctrl_c(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _follows_ctrl_c(error.__context__)
    )
