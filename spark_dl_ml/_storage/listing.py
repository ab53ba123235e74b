"""Which files in a folder hold the rows that Spark would read there."""

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from urllib.parse import unquote

from pyarrow import fs

from spark_dl_ml._errors import DataError
from spark_dl_ml._storage.locations import Location

# Such a table's folder also holds the files of rows that were deleted or replaced.
_TABLE_LOGS = {
    "a Delta": r"/_delta_log/",
    "a Hudi": r"/\.hoodie/",
    "an Iceberg": r"/metadata/[^/]*metadata\.json",
}
_LOG_FOLDERS = ("_delta_log", ".hoodie", "metadata")
_REMEDY = "Read it with Spark, and call fit."


def explain_errors(location: Location) -> AbstractContextManager[None]:
    remedy = "The driver and all executors must reach it. Check the path, and storageOptions."
    return location.explain_errors("read", remedy)


def list_files(location: Location) -> dict[str, int]:
    """Return the files' sizes, by what follows the location's path, which is empty for a file."""
    with explain_errors(location):
        root = location.filesystem.get_file_info(location.path)
        if root.type != fs.FileType.Directory:
            return {"": root.size} if root.is_file else {}
        found = location.filesystem.get_file_info(fs.FileSelector(location.path, recursive=True))
    return {each.path.removeprefix(location.path): each.size for each in found if each.is_file}


def data_files(location: Location, sizes: dict[str, int]) -> list[str]:
    """List the files with rows, in order. Refuse a folder whose rows only a table format knows."""
    names = [*sizes, *(_logs_above(location) if "" not in sizes else ())]
    for kind, log in _TABLE_LOGS.items():
        if any(re.search(log, name) for name in names):
            raise DataError(
                f"{location.url!r} is {kind} table or a part of one, whose files are not its "
                f"rows. {_REMEDY}"
            )
    files = sorted(name for name, size in sizes.items() if size and not _is_hidden(name))
    if any(name.startswith("/_spark_metadata/") for name in sizes):
        committed = _committed_by_stream(location, list(sizes))
        files = [name for name in files if PurePosixPath(name).name in committed]
    if not files:
        return []
    keys = _partition_keys(files[0])
    misplaced = next((name for name in files if _partition_keys(name) != keys), None)
    if stray := _uncommitted(location, list(sizes), files) or misplaced:
        raise DataError(
            f"{location.url!r} has files that Spark may not read with the others, such as "
            f"{stray.lstrip('/')!r}. {_REMEDY}"
        )
    if None in keys:
        raise DataError(
            f"{location.url!r} has subfolders that are no partitions, as for {files[0][1:]!r}. "
            "Name the one to train on, or end the path in '/*' to train on all of them."
        )
    return files


def _is_hidden(name: str) -> bool:
    """Whether Spark passes over this file."""
    parts = name.split("/")
    hidden = any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts)
    return hidden or name.endswith("._COPYING_")


def _logs_above(location: Location) -> list[str]:
    """List the log files of a table of which this folder is a partition, or Iceberg's `data`."""
    folder, found = PurePosixPath(location.path), list[str]()
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        for log in _LOG_FOLDERS:
            with suppress(OSError):  # The user's keys may end at the folder that they named.
                selector = fs.FileSelector(str(folder / log), allow_not_found=True)
                listed = location.filesystem.get_file_info(selector)
                found += [f"/{log}/{each.base_name}" for each in listed]
    return found


def _committed_by_stream(location: Location, names: Sequence[str]) -> set[str]:
    """Read the file names in a streaming sink's log. A `.compact` entry repeats all before it."""
    entries = (re.fullmatch(r"/_spark_metadata/(\d+)(\.compact)?", name) for name in names)
    committed: set[str] = set()
    for entry in sorted(filter(None, entries), key=lambda each: -int(each[1])):
        _version, *lines = _read(location, entry[0]).splitlines()
        committed |= {unquote(json.loads(line)["path"].rpartition("/")[2]) for line in lines}
        if entry[2]:
            break
    return committed


def _uncommitted(location: Location, names: Sequence[str], files: Sequence[str]) -> str | None:
    """Find a file that Databricks' commit markers hide, or a marker that cannot be read."""
    started, added, removed = set[str](), set[str](), set[str]()
    for marker in filter(None, (re.fullmatch(r"(.*)/_(started|committed)_(.*)", n) for n in names)):
        folder, kind, transaction = marker.groups()
        started.add(transaction)
        if kind == "committed":
            try:
                commit = json.loads(_read(location, marker[0]))
                added |= {f"{folder}/{name}" for name in commit["added"]}
                removed |= {f"{folder}/{name}" for name in commit["removed"]}
            except (KeyError, TypeError, ValueError):
                return marker[0]
    for name in files:
        transaction = re.search(r"-tid-(\d+)-", name)
        if name in removed or (transaction and transaction[1] in started and name not in added):
            return name
    return None


def _partition_keys(name: str) -> list[str | None]:
    """List the column that each of a file's folders stands for, or None if it is no partition."""
    return [part.partition("=")[0] if "=" in part else None for part in name.split("/")[1:-1]]


def _read(location: Location, name: str) -> str:
    with (
        explain_errors(location),
        location.filesystem.open_input_file(location.path + name) as stream,
    ):
        return stream.read().decode()


def expand_glob(pattern: Location) -> tuple[Location, list[str], int] | None:
    """Return the last folder before any wildcard, the data files below it, and the glob's depth.

    None if nothing matches. Spark's `inputFiles()` would list by Hadoop's file systems, which lack
    `storageOptions` and fsspec's schemes.
    """
    if not (parts := re.fullmatch(r"(\w+:/+[^*?[{]*?|file://)/([^/]*[*?[{].*)", pattern.url)):
        return None
    base, levels = replace(pattern, url=parts[1]), parts[2].split("/")
    with explain_errors(pattern):
        found = [fs.FileInfo(base.path, fs.FileType.Directory)]
        for level in levels:
            folders = (
                fs.FileSelector(f.path, allow_not_found=True) for f in found if not f.is_file
            )
            below = [each for folder in folders for each in base.filesystem.get_file_info(folder)]
            found = [each for each in below if _matches(each.base_name, level)]
    matches = {each.path.removeprefix(base.path): each.is_file for each in found}
    files = [name for match in matches if not matches[match] for name in _files_in(base, match)]
    # A file's folder tells whether a table format or a writer has withdrawn it.
    for folder in sorted({match.rpartition("/")[0] for match in matches if matches[match]}):
        files += filter(matches.get, _files_in(base, folder, recursive=False))
    return (base, sorted(files), len(levels)) if found else None


def _files_in(base: Location, below: str, recursive: bool = True) -> list[str]:
    folder = replace(base, url=base.url + below)
    sizes = list_files(folder)
    if not recursive:
        sizes = {n: size for n, size in sizes.items() if n.count("/") == 1 or _is_hidden(n)}
    return [below + name for name in data_files(folder, sizes)]


def _matches(name: str, pattern: str) -> bool:
    if choice := re.search(r"\{([^{}]*)\}", pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return any(_matches(name, before + each + after) for each in choice[1].split(","))
    return name == pattern or (
        fnmatchcase(name, pattern.replace("[^", "[!")) and not _is_hidden(name)
    )
