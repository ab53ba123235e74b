"""From a URL to a file system: pyarrow's own where it has one, and else fsspec's."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pyarrow import fs

from spark_dl_ml._storage import hdfs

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


def split(url: str) -> tuple[str, str, str]:
    """Return a URL's kind of store, its authority, and its path without the first slash."""
    scheme, _, rest = url.partition(":")
    authority, _, path = rest.removeprefix("//").partition("/")
    return _STORES.get(scheme, scheme), authority, path


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options of other stores. One that no store knows stays, to be refused."""
    if (store := split(url)[0]) not in _OPTIONS:
        return dict(options)
    others = set().union(*_OPTIONS.values()) - _OPTIONS[store]
    others -= {"token", "anon"} if store == "gs" else set()  # They may be meant as for gcsfs.
    own = {name: value for name, value in options.items() if name not in others}
    if store != "s3":
        return own
    own = own.pop("client_kwargs", {}) | own
    return {_S3_OPTIONS.get(name, name): value for name, value in own.items()}


def connect(url: str, options: dict[str, Any]) -> tuple[fs.FileSystem, str]:
    """Return the file system, and the path as that knows it."""
    store, authority, path = split(url)
    if store == "file":
        return fs.LocalFileSystem(), f"/{path}"
    if store == "s3":
        return _s3(authority, options), f"{authority}/{path}".rstrip("/")
    if store == "gs":
        return fs.GcsFileSystem(**options), f"{authority}/{path}".rstrip("/")
    if store == "hdfs":
        return hdfs.connect(url.partition(":")[0], authority, options), f"/{path}"
    if store == "abfs" and hasattr(fs, "AzureFileSystem"):
        container, _, host = authority.partition("@")
        return fs.AzureFileSystem(**_azure_account(host) | options), f"{container}/{path}".rstrip(
            "/"
        )
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(f"dbfs:///{path}" if store == "dbfs" else url, **options)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def _s3(bucket: str, options: dict[str, Any]) -> fs.FileSystem:
    told = {"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"} & os.environ.keys()
    if not told and not {"region", "endpoint_override"} & options.keys():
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
