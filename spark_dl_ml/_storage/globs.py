"""Hadoop's patterns in a path: `*`, `?`, `[a-c]`, `[^a]` and `{a,b}`, each within one name."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pyarrow import fs

from spark_dl_ml._storage import listing
from spark_dl_ml._storage.locations import Location


@dataclass(frozen=True)
class Matches:
    base: Location
    """The last folder before any wildcard."""
    depth: int
    """How far below that the matches are."""
    found: list[fs.FileInfo]

    def data_files(self) -> tuple[str, ...]:
        """List the files with rows in all matches, by what follows the base's path."""
        names, folders = list[str](), dict[str, set[str]]()
        for each in self.found:
            below = each.path.removeprefix(self.base.path)
            if each.is_file:
                folders.setdefault(below.rpartition("/")[0], set()).add(below)
            else:
                names += self._rows_in(below)
        # A file's folder tells whether a table format or a writer has withdrawn it.
        for below, wanted in folders.items():
            names += wanted.intersection(self._rows_in(below, recursive=False))
        return listing.at_least_one(self.base, sorted(names))

    def _rows_in(self, below: str, recursive: bool = True) -> list[str]:
        folder = replace(self.base, url=self.base.url + below)
        sizes = listing.list_files(folder)
        if not recursive:
            sizes = {
                n: size for n, size in sizes.items() if n.count("/") == 1 or listing.is_hidden(n)
            }
        return [below + name for name in listing.files_with_rows(folder, sizes)]


def expand(pattern: Location) -> Matches | None:
    """Find the files and folders that match. None if there are none, or it is no pattern."""
    if not (parts := re.fullmatch(r"(\w+:/+[^*?[{]*?|file://)/([^/]*[*?[{].*)", pattern.url)):
        return None
    base, names = replace(pattern, url=parts[1]), parts[2].split("/")
    with listing.explain_errors(pattern):
        found = [fs.FileInfo(base.path, fs.FileType.Directory)]
        for name in names:
            folders = [
                fs.FileSelector(f.path, allow_not_found=True) for f in found if not f.is_file
            ]
            below = [each for folder in folders for each in base.filesystem.get_file_info(folder)]
            found = [each for each in below if _matches(each.base_name, name)]
    return Matches(base, len(names), found) if found else None


def _matches(name: str, pattern: str) -> bool:
    if choice := re.search(r"\{([^{}]*)\}", pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return any(_matches(name, before + each + after) for each in choice[1].split(","))
    return name == pattern or (
        fnmatchcase(name, pattern.replace("[^", "[!")) and not listing.is_hidden(name)
    )
