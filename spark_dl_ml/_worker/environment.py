"""A worker's environment variables, such as where its libraries keep their caches."""

import getpass
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from spark_dl_ml._storage.lazy_files import scratch_folder


@contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a block."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


@cache
def make_writable() -> None:
    """Move the caches that a worker cannot write into its container's folder, unless they are set.

    On YARN a worker may have the driver's user name, but another id and no home. Call this when a
    task begins, before a framework is imported.
    """
    if (scratch := scratch_folder()) is None:
        return
    home = Path(os.path.expanduser("~"))
    shared = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    compiled = {"TRITON_CACHE_DIR": home / ".triton", "CUDA_CACHE_PATH": home / ".nv"}
    downloads = {
        "HF_HOME": shared / "huggingface",
        "KERAS_HOME": home / ".keras",
        "TORCH_HOME": shared / "torch",
    }
    moved = [name for name, usual in compiled.items() if not _can_write(usual)]
    # A folder that is only readable stays: someone may have put models or settings there.
    moved += [n for n, usual in downloads.items() if not (_can_write(usual) or _can_read(usual))]
    with suppress(KeyError, OSError):  # A user without a name gets a folder named for its id.
        if not _can_write(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")):
            moved.append("TORCHINDUCTOR_CACHE_DIR")
            # These would go to that folder whatever the cache is set to.
            os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    for name in moved:
        os.environ.setdefault(name, os.path.join(scratch, "caches", name.lower()))


def _can_read(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _can_write(folder: Path) -> bool:
    """Whether files can be made there, once the folder has been made."""
    nearest = next(filter(os.path.exists, [folder, *folder.parents]))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
