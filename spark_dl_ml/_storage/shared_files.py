"""Keeps one copy of large weights on an executor's disk, which all of its workers map."""

import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spark_dl_ml._storage.lazy_files import LocalFile, scratch_folder

# Deleting a file takes nothing from the workers that have mapped it.
_KEPT_SECONDS = 600


def open_shared(name: str, chunks: Iterable[bytes]) -> LocalFile:
    """Open the file of this unique name. The first worker to ask for it writes its `chunks`."""
    import fcntl  # Windows lacks it, and keeps no weights on disk.

    if (scratch := scratch_folder()) is None:  # Nobody would remove it.
        with tempfile.TemporaryDirectory() as folder:
            return _written(Path(folder, name), chunks)
    (shared := Path(scratch, "spark-dl-ml-weights")).mkdir(0o700, exist_ok=True)
    with (shared / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            return LocalFile.open(shared / name)
        for file in shared.glob("*.safetensors"):
            if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                file.unlink()
        return _written(shared / name, chunks)


def _written(path: Path, chunks: Iterable[bytes]) -> LocalFile:
    with (draft := path.with_name("draft")).open("wb") as file:
        file.writelines(chunks)
    return LocalFile.open(draft.rename(path))
