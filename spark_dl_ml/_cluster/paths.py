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
from spark_dl_ml._errors import warn
from spark_dl_ml._log import log
from spark_dl_ml._storage import filesystems, hadoop_settings
from spark_dl_ml._storage.hdfs import NoClient
from spark_dl_ml._storage.locations import Location

_SHARED_MOUNTS = re.compile("nfs|autofs|fuse|lustre|cifs|smb|gpfs|ceph|beegfs|weka|panfs|virtiofs")


def locate(spark: SparkSession, given: str, options: Mapping[str, Any]) -> Location:
    """Locate a URL, or a path, which is on Hadoop's default file system unless it is here."""
    location = with_settings(spark, Location.of(given, options))
    if re.match(r"[a-z][a-z0-9+.-]+:/|~", given, re.IGNORECASE):
        return location
    default = context.hadoop_settings(spark, r"^fs\.defaultFS$").get("fs.defaultFS", "file:")
    if default.startswith("file:") or (given.startswith("/") and _is_on_a_shared_mount(given)):
        return location
    problem = "it exists on this machine"
    if not (os.path.exists(location.path) or glob(location.path)):
        folder = "" if given.startswith("/") else _working_folder(spark, default) + "/"
        root = default.removesuffix("/")
        there = with_settings(spark, Location.of(f"{root}{folder}{given}", options))
        try:
            with there.explain_errors("reach", "It is on Spark's default file system."):
                assert there.filesystem
            log.info("%r is %s, on Spark's default file system", given, there.url)
            return there
        except NoClient as error:
            problem = str(error).rstrip(".")
    warn(
        f"{given!r} is taken for a local path, though Spark's default file system is {default}: "
        f"{problem}. Write the whole URL, such as {location.url!r}, to choose."
    )
    return location


def with_settings(spark: SparkSession, location: Location) -> Location:
    if not (pattern := hadoop_settings.PATTERNS.get(filesystems.split(location.url)[0])):
        return location
    settings = context.hadoop_settings(spark, pattern)
    options = hadoop_settings.inherited(location.url, settings, location.options)
    return replace(location, inherited=options)


def _working_folder(spark: SparkSession, default: str) -> str:
    """Return the folder in which Hadoop looks for a relative path."""
    if not context.is_classic(spark):
        return f"/user/{spark.sql('select current_user()').collect()[0][0]}"
    jvm, settings = internals.hadoop(spark)
    filesystem = jvm.org.apache.hadoop.fs.Path(f"{default.removesuffix('/')}/").getFileSystem(
        settings
    )
    return filesystem.getWorkingDirectory().toUri().getPath().rstrip("/")


def _is_on_a_shared_mount(path: str) -> bool:
    mounts = (each for each in psutil.disk_partitions(True) if _SHARED_MOUNTS.match(each.fstype))
    return any(f"{os.path.realpath(path)}/".startswith(f"{each.mountpoint}/") for each in mounts)
