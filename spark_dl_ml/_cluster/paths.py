"""Reads a user's path or URL as Spark would, with the file system and the keys that Spark has."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from glob import glob
from typing import Any

import psutil
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._log import log
from spark_dl_ml._storage.locations import Location, split

# By kind of store, the names of the settings that matter.
_PATTERNS = {
    "s3": r"^fs\.s3a?\.",
    "gs": r"^fs\.gs\.encryption\.",
    "abfs": r"^fs\.azure\.(account\.key|encryption)\.",
    "hdfs": r"^(fs\.(defaultFS$|viewfs\.mounttable\.)|dfs\.(replication$|nameservices$|ha\.namen"
    r"odes\.|namenode\.rpc-address|client\.(failover\.proxy\.provider|use\.datanode\.hostname)))",
}
_IDENTITIES = {"access_key", "anonymous", "role_arn"}
_S3_KEYS = {
    "access.key": "access_key",
    "secret.key": "secret_key",
    "session.token": "session_token",
}
_S3A_ENCRYPTION = ("encryption.algorithm", "server-side-encryption-algorithm")
# The same for the other connectors: EMR's, Google's and Azure's.
_ENCRYPTION = (
    r"fs\.(s3\.(serverSideEncryption\.kms\.keyId|cse\.enabled)|gs\.encryption\.key"
    r"|azure\.encryption\.(encoded\.client-provided-key|context\.provider\.type))"
)
_SHARED_MOUNTS = re.compile("nfs|autofs|fuse|lustre|cifs|smb|gpfs|ceph|beegfs|weka|panfs|virtiofs")


def locate(spark: SparkSession, given: str, options: Mapping[str, Any]) -> Location:
    """Locate a URL, or a path, which is on Hadoop's default file system or a shared mount."""
    location = with_settings(spark, Location.of(given, options))
    if re.match(r"[a-z][a-z0-9+.-]+:/|~", given, re.IGNORECASE):
        return location
    default = context.hadoop_settings(spark, r"^fs\.defaultFS$").get("fs.defaultFS", "file:")
    if default.startswith("file:") or (given.startswith("/") and _is_on_a_shared_mount(given)):
        return location
    folder = "" if given.startswith("/") else _working_folder(spark, default) + "/"
    url = f"{default.removesuffix('/')}{folder}{given}"
    choice = f"For Spark, {given!r} is {url!r}. If you mean the local path, write {location.url!r}."
    if os.path.exists(location.path) or glob(location.path):
        raise ConfigError(f"{choice} It exists on this machine, so write one of these URLs.")
    there = with_settings(spark, Location.of(url, options))
    try:
        with there.explain_errors("reach", "It is on Spark's default file system."):
            assert there.filesystem
    except ConfigError as error:
        raise ConfigError(f"{choice} {error}") from None
    log.info("%r is %s, on Spark's default file system", given, there.url)
    return there


def with_settings(spark: SparkSession, location: Location) -> Location:
    """Add what Spark's settings say of this store: keys, endpoint, user and encryption."""
    url, store = location.url, split(location.url)[0]
    if not (pattern := _PATTERNS.get(store)):
        return location
    settings = context.hadoop_settings(spark, pattern)
    options = inherited_options(url, settings, location.options)
    if store == "hdfs" and "kerb_ticket" not in location.options and not _has_kerberos(spark):
        # As in Spark's own tasks. libhdfs would be the process's user, which on YARN is `yarn`.
        options["user"] = _user(spark)
    encrypted_by = encrypting_setting(url, settings)
    return replace(location, inherited=options, encrypted_by=encrypted_by)


def inherited_options(
    url: str, settings: Mapping[str, str], own: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options that the settings add to the user's `own`."""
    store, authority, _ = split(url)
    if store == "gs":
        return {}
    if store == "hdfs":  # The driver and the workers are one user there, so nobody else need read.
        return {"extra_conf": {**settings, "fs.permissions.umask-mode": "077"}}
    if store == "abfs":
        key = settings.get(f"fs.azure.account.key.{authority.partition('@')[2]}")
        has_credentials = own.keys() & {"account_name", "account_key", "sas_token", "client_id"}
        return {"account_key": key} if key and not has_credentials else {}
    has_own_keys = url.startswith("s3:") and own.keys() & _IDENTITIES
    # Spark's keys must not go to an endpoint that the user names.
    has_endpoint = "endpoint_override" in own or any(
        n.startswith("AWS_ENDPOINT") for n in os.environ
    )
    is_sparks = _is_s3a(url, settings) and not has_own_keys and not has_endpoint
    return _for_s3(authority, settings, own) if is_sparks else {}


def encrypting_setting(url: str, settings: Mapping[str, str]) -> str | None:
    """Name the setting by which Spark encrypts what it writes there, beyond the store's default."""
    authority = split(url)[1]
    pattern = rf"{_ENCRYPTION}(\.{re.escape(authority.partition('@')[2])})?"
    names = [name for name in settings if re.fullmatch(pattern, name)]
    harmless = {"", "false"}
    if _is_s3a(url, settings):
        of_bucket = settings.keys() & {f"fs.s3a.bucket.{authority}.{n}" for n in _S3A_ENCRYPTION}
        names += sorted(of_bucket) or [f"fs.s3a.{name}" for name in _S3A_ENCRYPTION]
        endpoint = _for_s3(authority, settings, {}).get("endpoint_override", "amazonaws.com")
        if endpoint.endswith("amazonaws.com"):  # It encrypts every object at least so.
            harmless.add("AES256")
    return next((name for name in names if settings.get(name, "") not in harmless), None)


def _is_s3a(url: str, settings: Mapping[str, str]) -> bool:
    stands_for_s3a = url.startswith("s3:") and "S3A" in settings.get("fs.s3.impl", "S3A")
    return url.startswith("s3a:") or stands_for_s3a


def _for_s3(bucket: str, settings: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Any]:
    def setting(name: str) -> str:
        return settings.get(f"fs.s3a.bucket.{bucket}.{name}", settings.get(f"fs.s3a.{name}", ""))

    options = {"region": setting("endpoint.region")}
    if not own.keys() & _IDENTITIES:
        options |= {option: setting(name) for name, option in _S3_KEYS.items()}
    if setting("endpoint") not in ("", "s3.amazonaws.com"):
        options["endpoint_override"] = setting("endpoint")
        options["scheme"] = "http" if setting("connection.ssl.enabled") == "false" else ""
    return {name: value for name, value in options.items() if value}


def _has_kerberos(spark: SparkSession) -> bool:
    # Unlike `spark.conf`, this statement also shows what Hadoop's own files say.
    return spark.sql("set hadoop.security.authentication").collect()[0][1].lower() == "kerberos"


def _user(spark: SparkSession) -> str:
    if context.is_classic(spark):
        return spark.sparkContext.sparkUser()
    return spark.sql("select current_user()").collect()[0][0]


def _working_folder(spark: SparkSession, default: str) -> str:
    """Return the folder in which Hadoop looks for a relative path."""
    if not context.is_classic(spark):
        return f"/user/{_user(spark)}"
    jvm, settings = internals.hadoop(spark)
    root = jvm.org.apache.hadoop.fs.Path(f"{default.removesuffix('/')}/")
    return root.getFileSystem(settings).getWorkingDirectory().toUri().getPath().rstrip("/")


def _is_on_a_shared_mount(path: str) -> bool:
    mounts = (each for each in psutil.disk_partitions(True) if _SHARED_MOUNTS.match(each.fstype))
    return any(f"{os.path.realpath(path)}/".startswith(f"{each.mountpoint}/") for each in mounts)
