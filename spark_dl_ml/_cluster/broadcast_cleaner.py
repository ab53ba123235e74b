"""Deletes the file that PySpark keeps for a broadcast, once nothing can use that any more.

A lazy DataFrame may outlive the model that made it, so only the JVM's collector knows when that is.
Spark then frees its own copies, and leaves this file until the application ends.
"""

import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spark_dl_ml._cluster import internals

# A full collection pauses the JVM. So it is asked for only for this much, and ever more rarely.
_WORTH_A_COLLECTION = 1 << 23


@dataclass(eq=False)
class _Watched:
    file: Path
    bytes: int
    jvm: Any
    in_python: weakref.ref[Any]
    in_java: Any
    seconds_dropped: int = 0


_watched: set[_Watched] = set()
_lock = threading.Lock()


def watch(broadcast: Any, jvm: Any) -> None:
    path, held = internals.broadcast_parts(broadcast)
    file, in_java = Path(path), jvm.java.lang.ref.WeakReference(held)
    with _lock:
        if not _watched:
            threading.Thread(target=_sweep, daemon=True).start()
        _watched.add(_Watched(file, file.stat().st_size, jvm, weakref.ref(broadcast), in_java))


def _sweep() -> None:
    while True:
        time.sleep(1)
        with _lock:
            dropped = [each for each in _watched if each.in_python() is None]
        try:
            done = _delete_unused(dropped)
        except Exception:  # Spark has stopped, and has deleted its folder.
            done = dropped
        with _lock:
            _watched.difference_update(done)
            if not _watched:
                return


def _delete_unused(dropped: list[_Watched]) -> list[_Watched]:
    for each in dropped:
        each.seconds_dropped += 1
    if not any(each.seconds_dropped.bit_count() == 1 for each in dropped):
        return []
    left = [each for each in dropped if each.file.exists()]
    if sum(each.bytes for each in left) >= _WORTH_A_COLLECTION:
        left[0].jvm.System.gc()
    for each in left:
        if each.in_java.get() is None:
            each.file.unlink(missing_ok=True)
    return [each for each in dropped if not each.file.exists()]
