"""A path or URL, and its file system: pyarrow's own where it has one, and else fsspec's."""

import errno
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pyarrow import fs

from spark_dl_ml._errors import ConfigError

_STORES = {"s3a": "s3", "gcs": "gs", "abfss": "abfs", "viewfs": "hdfs"}
# The names that fsspec and pandas have taught people, and pyarrow's for the same.
_S3_OPTIONS = {
    "key": "access_key",
    "secret": "secret_key",
    "token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}
# One `storageOptions` serves all of a fit's paths, which may be in different stores.
_OPTIONS = {
    "s3": {*_S3_OPTIONS, *_S3_OPTIONS.values(), "client_kwargs", "scheme", "proxy_options"}
    | {"role_arn", "session_name", "external_id", "load_frequency", "retry_strategy"}
    | {"request_timeout", "connect_timeout", "force_virtual_addressing", "tls_ca_file_path"}
    | {"background_writes", "default_metadata", "allow_bucket_creation"},
    "gs": {"anonymous", "access_token", "credential_token_expiration", "target_service_account"}
    | {"project_id", "scheme", "endpoint_override", "default_metadata", "retry_time_limit"},
    "abfs": {"account_name", "account_key", "sas_token", "client_id", "client_secret", "tenant_id"}
    | {f"{kind}_storage_{part}" for kind in ("blob", "dfs") for part in ("authority", "scheme")},
    "hdfs": {"user", "replication", "buffer_size", "default_block_size", "kerb_ticket"}
    | {"extra_conf"},
}
# libhdfs itself calls commons-lang, and Hadoop 3's crashes the process without it.
_CLIENT_JARS = ("hadoop-client*", "slf4j-api*", "jcl-over*", "commons-lang*")
# In these schemes an @ follows a container's or a user's name. In others it follows a secret.
_NAME_BEFORE_HOST = (
    *("abfs", "abfss", "wasb", "wasbs", "hdfs", "webhdfs"),
    *("ftp", "sftp", "ssh", "smb"),
)
_NOT_SECRET = ("endpoint", "region", "scheme")
_FULL = re.compile(r"no space|quota|insufficient ?storage|storage ?full", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    """A folder or file. It is pickled without its connection, which each process makes anew."""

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
            return cls(given.rstrip("/"), _options_for(given, options))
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
        """Turn the file system's errors into ours. `action` is such as "write to storePath"."""
        try:
            yield
        except OSError as error:
            problem = self._without_secrets(error)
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
            return _connect(self.url, options)
        except ConfigError:
            raise
        except (ImportError, TypeError, ValueError) as error:
            raise ConfigError(
                f"Cannot open {self.url!r}. Check storageOptions, and that pyarrow or an fsspec "
                f"package for this scheme is installed. {self._without_secrets(error)}"
            ) from None

    def _without_secrets(self, error: Exception) -> str:
        """Return an error's text without the secrets in the options."""
        text = f"{error}"
        keys = {**self.inherited, "extra_conf": None, "user": None}
        secrets = [*_secrets_in(self.options), *_secrets_in(keys)]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "<redacted>")
        return f"{type(error).__name__}: {text[:600]}"


def split(url: str) -> tuple[str, str, str]:
    """Return a URL's kind of store, its authority, and its path without the first slash."""
    scheme, _, rest = url.partition(":")
    authority, _, path = rest.removeprefix("//").partition("/")
    return _STORES.get(scheme, scheme), authority, path


def check_no_credentials(url: str) -> None:
    found = re.finditer(r"(\w+)://(?=(.*))", url, re.DOTALL)  # Also further down a chain.
    if any(_has_credentials(each[1].lower(), each[2]) for each in found):
        raise ConfigError(
            "Paths are saved and logged, so a URL cannot hold a password, a token or a query. Put "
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


def _options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options of other stores. An unknown option stays, so that it is refused."""
    if (store := split(url)[0]) not in _OPTIONS:
        return dict(options)
    others = set().union(*_OPTIONS.values()) - _OPTIONS[store]
    others -= {"token", "anon"} if store == "gs" else set()  # They may be meant as for gcsfs.
    own = {name: value for name, value in options.items() if name not in others}
    if store != "s3":
        return own
    own = own.pop("client_kwargs", {}) | own
    return {_S3_OPTIONS.get(name, name): value for name, value in own.items()}


def _connect(url: str, options: dict[str, Any]) -> tuple[fs.FileSystem, str]:
    """Return the file system, and the path as that knows it."""
    store, authority, path = split(url)
    if store == "file":
        return fs.LocalFileSystem(), f"/{path}"
    if store == "s3":
        return _s3(authority, options), f"{authority}/{path}".rstrip("/")
    if store == "gs":
        return fs.GcsFileSystem(**options), f"{authority}/{path}".rstrip("/")
    if store == "hdfs":
        return connect_to_hdfs(url.partition(":")[0], authority, options), f"/{path}"
    if store == "abfs" and hasattr(fs, "AzureFileSystem"):
        container, _, host = authority.partition("@")
        filesystem = fs.AzureFileSystem(**_azure_account(host) | options)
        return filesystem, f"{container}/{path}".rstrip("/")
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(f"dbfs:///{path}" if store == "dbfs" else url, **options)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def _s3(bucket: str, options: dict[str, Any]) -> fs.FileSystem:
    in_environment = {"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"} & os.environ.keys()
    if not in_environment and not {"region", "endpoint_override"} & options.keys():
        with suppress(OSError):  # The first use will say what is wrong.
            options["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(**options)


def _azure_account(host: str) -> dict[str, str]:
    """Read a host such as `account.dfs.core.windows.net`, whose domain names the cloud."""
    account, dot, domain = host.partition(".")
    if not dot:
        return {"account_name": account} if account else {}
    return {"account_name": account} | {
        f"{kind}_storage_authority": "." + re.sub(r"\b(blob|dfs)\.", f"{kind}.", domain, count=1)
        for kind in ("blob", "dfs")
    }


def connect_to_hdfs(scheme: str, authority: str, options: dict[str, Any]) -> fs.FileSystem:
    java_options = os.environ.get("LIBHDFS_OPTS", "")
    if "-Xrs" not in java_options:  # Or that JVM would take Ctrl-C for itself.
        os.environ["LIBHDFS_OPTS"] = f"{java_options} -Xrs".strip()
    if "hadoop" not in (given := os.environ.get("CLASSPATH", "")):
        os.environ["CLASSPATH"] = os.pathsep.join(filter(None, [given, *_class_path()]))
    host, _, port = authority.partition(":")
    host = f"viewfs://{host}" if scheme == "viewfs" else host or "default"
    try:
        # With no replication, it is the cluster's own. pyarrow would ask for three copies.
        return fs.HadoopFileSystem(host, int(port or 0), **{"replication": 0} | options)
    except OSError as error:
        if "Unable to load" not in str(error):
            raise
        raise ConfigError(
            "HDFS needs libhdfs.so and Java on the driver and all executors. Set HADOOP_HOME, or "
            f"ARROW_LIBHDFS_DIR to the folder that has it, and JAVA_HOME. {error}"
        ) from None


def _class_path() -> list[str]:
    """List the folder with Hadoop's settings, and its jars or else those that come with Spark."""
    settings = os.environ.get("HADOOP_CONF_DIR", "")
    places = [f"{os.environ.get('HADOOP_HOME', '/usr')}/bin", os.environ.get("PATH", "")]
    if hadoop := shutil.which("hadoop", path=os.pathsep.join(places)):
        jars = subprocess.check_output([hadoop, "classpath", "--glob"], text=True)
        return [settings, jars.strip()]
    homes = [os.environ.get("SPARK_HOME")]
    homes += getattr(find_spec("pyspark"), "submodule_search_locations", ())
    for folder in (Path(home, "jars") for home in homes if home):
        if any(folder.glob(_CLIENT_JARS[0])):
            return [settings, *(str(jar) for name in _CLIENT_JARS for jar in folder.glob(name))]
    raise ConfigError(
        "HDFS needs Hadoop's jars on the driver and all executors. Set HADOOP_HOME, or CLASSPATH "
        "to what `hadoop classpath --glob` prints."
    )
