"""From a path or URL to a file system: pyarrow's own where it has one, and else fsspec's."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyarrow import fs

from spark_dl_ml._errors import ConfigError

# The names that fsspec and pandas have taught people, and pyarrow's for the same.
_S3_OPTIONS = {
    "key": "access_key",
    "secret": "secret_key",
    "token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}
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
        if given.startswith("dbfs:") and not options and os.path.isdir("/dbfs"):
            given = f"/dbfs/{given.removeprefix('dbfs:').lstrip('/')}"
        if scheme and not given.startswith(("file:", "/")):
            return cls(given.rstrip("/"), dict(options))
        path = re.sub(r"^file:(//(localhost)?(?=/))?", "", given)
        return cls(f"file://{os.path.abspath(os.path.expanduser(path))}")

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
        return Location, (self.url, self.options)

    @cached_property
    def _connection(self) -> tuple[fs.FileSystem, str]:
        try:
            return _connect(self.url, dict(self.options))
        except (ImportError, TypeError, ValueError) as error:
            raise ConfigError(
                f"Cannot open {self.url!r}. Check storageOptions, and that pyarrow or an fsspec "
                f"package for this scheme is installed. {self._quote(error)}"
            ) from None

    def _quote(self, error: Exception) -> str:
        text = f"{error}"
        for secret in sorted(_secrets_in(self.options), key=len, reverse=True):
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


def _connect(url: str, options: dict[str, Any]) -> tuple[fs.FileSystem, str]:
    scheme, _, rest = url.partition(":")
    authority, _, path = rest.removeprefix("//").partition("/")
    if scheme == "file":
        return fs.LocalFileSystem(), f"/{path}"
    if scheme in ("s3", "s3a"):
        return _s3(authority, options), f"{authority}/{path}".rstrip("/")
    if scheme in ("gs", "gcs"):
        return fs.GcsFileSystem(**options), f"{authority}/{path}".rstrip("/")
    if scheme == "hdfs":
        host, _, port = authority.partition(":")
        return fs.HadoopFileSystem(host or "default", int(port or 0), **options), f"/{path}"
    if scheme in ("abfs", "abfss") and hasattr(fs, "AzureFileSystem"):
        container, _, host = authority.partition("@")
        account = {"account_name": host.partition(".")[0]} if host else {}
        return fs.AzureFileSystem(**account | options), f"{container}/{path}".rstrip("/")
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(f"dbfs:///{path}" if scheme == "dbfs" else url, **options)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def _s3(bucket: str, options: dict[str, Any]) -> fs.FileSystem:
    given = options.pop("client_kwargs", {}) | options
    options = {_S3_OPTIONS.get(name, name): value for name, value in given.items()}
    told = {"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"} & os.environ.keys()
    if not told and not {"region", "endpoint_override"} & options.keys():
        with suppress(OSError):  # The first use will say what is wrong.
            options["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(**options)


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and value and not name.startswith(_NOT_SECRET):
            yield value
