"""Keeps local files from other users: only who may write in a folder may read what is in it.

Executors may run as another user than the driver. Then they write by a right that the umask, a
group or an ACL gives, and so keep that.
"""

import os
import stat
from contextlib import suppress


def restrict(path: str, folder: str) -> None:
    """Close `path` to the group and to others, unless they may write in `folder`."""
    with suppress(OSError):  # A mounted object store has no modes to change.
        status = os.stat(folder)
        # In another user's folder, that user must read what this one writes.
        if os.name == "posix" and status.st_uid == os.geteuid():
            closed = 0 if status.st_mode & stat.S_IWGRP else stat.S_IRWXG
            closed |= 0 if status.st_mode & stat.S_IWOTH else stat.S_IRWXO
            os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~closed)
