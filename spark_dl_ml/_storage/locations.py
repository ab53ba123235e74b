"""A path or URL with its options, which keeps their secrets out of errors."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyarrow import fs

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._storage import filesystems

# Before an @, these have a container's or a user's name. In any other, that is a key or a token.
_NAME_BEFORE_HOST = (
    *("abfs", "abfss", "wasb", "wasbs", "hdfs", "webhdfs"),
    *("ftp", "sftp", "ssh", "smb"),
)
_NOT_SECRET = ("endpoint", "region", "scheme")
_FULL = re.compile(r"no space|quota|insufficient ?storage|storage ?full", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    """A folder or file. Each process that is sent one connects by itself."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    inherited: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The options that follow from Spark's own settings."""
    encrypted_by: str | None = None
    """The setting by which Spark encrypts what it writes here. pyarrow cannot follow it."""

    @classmethod
    def of(cls, given: str, options: Mapping[str, Any]) -> "Location":
        """Parse a path or URL. A local path is made absolute, as workers run elsewhere."""
        check_no_credentials(given)
        if scheme := re.match(r"[a-z][a-z0-9+.-]+(?=:/)", given, re.IGNORECASE):
            given = scheme[0].lower() + given[scheme.end() :]
        elif "://" in given or re.match(r"(s3a?|gs|hdfs|abfss?):", given, re.IGNORECASE):
            raise ConfigError(
                f"{given!r} is neither a path nor a plain URL such as 's3://bucket/folder'. Give "
                "the store's own URL, with no cache or other file system chained before it."
            )
        if given.startswith("dbfs:"):
            given = _mounted(given, options)
        if scheme and not given.startswith(("file:", "/")):
            return cls(given.rstrip("/"), filesystems.options_for(given, options))
        path = re.sub(r"^file:(//(localhost)?(?=/))?", "", given)
        return cls(f"file://{os.path.abspath(os.path.expanduser(path))}")

    def child(self, name: str) -> "Location":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def filesystem(self) -> fs.FileSystem:
        return self._connection[0]

    @property
    def path(self) -> str:
        """The path as `filesystem` knows it."""
        return self._connection[1]

    @contextmanager
    def explain_errors(self, action: str, remedy: str) -> Iterator[None]:
        """Turns the file system's errors into ours. `action` is such as "write to storePath"."""
        try:
            yield
        except OSError as error:
            problem = self._quote(error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT) or _FULL.search(problem):
                remedy = "It is full. Free some space there, or choose a larger place."
            raise ConfigError(f"Cannot {action} {self.url!r}. {remedy} {problem}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.url, self.options, self.inherited, self.encrypted_by)

    @cached_property
    def _connection(self) -> tuple[fs.FileSystem, str]:
        try:
            options = {**self.inherited, **self.options}
            if "extra_conf" in self.inherited:
                options["extra_conf"] = self.inherited["extra_conf"] | options["extra_conf"]
            return filesystems.connect(self.url, options)
        except ConfigError:
            raise
        except (ImportError, TypeError, ValueError) as error:
            raise ConfigError(
                f"Cannot open {self.url!r}. Check storageOptions, and that pyarrow or an fsspec "
                f"package for this scheme is installed. {self._quote(error)}"
            ) from None

    def _quote(self, error: Exception) -> str:
        text = f"{error}"
        keys = {**self.inherited, "extra_conf": None, "user": None}
        secrets = [*_secrets_in(self.options), *_secrets_in(keys)]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "<redacted>")
        return f"{type(error).__name__}: {text[:600]}"


def check_no_credentials(url: str) -> None:
    found = re.finditer(r"(\w+)://(?=(.*))", url, re.DOTALL)  # Also further down a chain.
    if any(_has_credentials(each[1].lower(), each[2]) for each in found):
        raise ConfigError(
            "A URL cannot hold a password, a token or a query, since it is logged and saved. Put "
            "credentials and settings into storageOptions."
        )


def _has_credentials(scheme: str, rest: str) -> bool:
    """Whether a URL holds a secret. That may have slashes, so the first need not end the host."""
    if scheme == "file":
        return False
    if scheme in ("http", "https"):
        return bool(re.search(r"[@?#]", rest))
    before_host = r"[^/:@]*:(?!\d+/).*@" if scheme in _NAME_BEFORE_HOST else r"[^/]*(@|:.*@)"
    return bool(re.match(before_host, rest) or re.search(r"\?[\w-]+=", rest))


def _mounted(url: str, options: Mapping[str, Any]) -> str:
    """Return the folder at which Databricks mounts a `dbfs:` URL, or else the URL."""
    path = f"/{url.removeprefix('dbfs:').lstrip('/')}"
    if path.startswith("/Volumes/"):
        return path if os.path.isdir("/Volumes") else url
    return f"/dbfs{path}" if os.path.isdir("/dbfs") and not options else url


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if name.startswith(_NOT_SECRET):
            continue
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and value:
            yield value
