"""Keeps a second fit out of a folder of checkpoints for as long as the first one runs.

The holder rewrites a file of its own every few seconds. One that stops changing was left by a
driver that died. No clocks are compared, and no store needs to lock anything.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from spark_dl_ml._cluster import heartbeat
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._log import log
from spark_dl_ml._storage.store import FileStore

_PREFIX = "_running-"
_RENEWAL_SECONDS = 2
_PATIENCE_SECONDS = 10
# Spark looks for cancelled tasks every 2 seconds, and kills their Python 2 seconds later. A rank
# in a process of its own takes another second to notice.
_KILL_SECONDS = 6


@contextmanager
def lease(store: FileStore) -> Iterator[None]:
    name, written = f"{_PREFIX}{time.time_ns()}-{uuid.uuid4().hex[:8]}", b""

    def renew() -> None:
        nonlocal written
        if (now := b"%d" % (time.monotonic() // _RENEWAL_SECONDS)) != written:
            store.write({name: now})
            written = now

    def leases() -> set[str]:
        return {each for each in store.names() if each.startswith(_PREFIX)}

    earlier = leases()
    try:
        renew()
        with heartbeat.every_second(renew):
            # Of two fits that start at the same moment, the one with the lower name goes first.
            _outwait(store, sorted(earlier | {each for each in leases() if each < name}))
            yield
    finally:
        store.discard([name])


def outlast_cancelled_workers() -> None:
    """Wait, with the lease held, until a cancelled job's workers can write no more checkpoints."""
    log.info("Waiting %d seconds for Spark to stop the workers", _KILL_SECONDS)
    time.sleep(_KILL_SECONDS)


def _outwait(store: FileStore, earlier: list[str]) -> None:
    def look() -> dict[str, bytes | None]:
        return {name: _read(store, name) for name in earlier}

    first, deadline = look(), time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and set((now := look()).values()) - {None}:
        if any(now[name] not in (None, first[name]) for name in earlier):
            raise ConfigError(
                f"checkpointPath {store.location.url!r} is in use by another fit, which is still "
                "running. Give each fit a folder of its own."
            )
        time.sleep(0.25)
    store.discard(earlier)


def _read(store: FileStore, name: str) -> bytes | None:
    try:
        return bytes(store.get({name: name})[name])
    except ConfigError:  # Its fit has just ended.
        return None
