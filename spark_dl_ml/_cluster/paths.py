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
from spark_dl_ml._storage import filesystems, hadoop_settings
from spark_dl_ml._storage.locations import Location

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
    url, store = location.url, filesystems.split(location.url)[0]
    if not (pattern := hadoop_settings.PATTERNS.get(store)):
        return location
    settings = context.hadoop_settings(spark, pattern)
    options = hadoop_settings.inherited(url, settings, location.options)
    if store == "hdfs" and "kerb_ticket" not in location.options and not _has_kerberos(spark):
        # As in Spark's own tasks. libhdfs would be the process's user, which on YARN is `yarn`.
        options["user"] = _user(spark)
    encrypted_by = hadoop_settings.encrypting_setting(url, settings)
    return replace(location, inherited=options, encrypted_by=encrypted_by)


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
    filesystem = jvm.org.apache.hadoop.fs.Path(f"{default.removesuffix('/')}/").getFileSystem(
        settings
    )
    return filesystem.getWorkingDirectory().toUri().getPath().rstrip("/")


def _is_on_a_shared_mount(path: str) -> bool:
    mounts = (each for each in psutil.disk_partitions(True) if _SHARED_MOUNTS.match(each.fstype))
    return any(f"{os.path.realpath(path)}/".startswith(f"{each.mountpoint}/") for each in mounts)
