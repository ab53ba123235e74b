"""Connects to HDFS through libhdfs, whose JVM needs Hadoop's jars and must leave signals alone."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pyarrow import fs

from spark_dl_ml._errors import ConfigError

# libhdfs itself calls commons-lang, and Hadoop 3's crashes the process without it.
_CLIENT_JARS = ("hadoop-client*", "slf4j-api*", "jcl-over*", "commons-lang*")


def connect(scheme: str, authority: str, options: dict[str, Any]) -> fs.FileSystem:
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
        return [
            settings,
            subprocess.check_output([hadoop, "classpath", "--glob"], text=True).strip(),
        ]
    homes = [os.environ.get("SPARK_HOME")]
    homes += getattr(find_spec("pyspark"), "submodule_search_locations", ())
    for folder in (Path(home, "jars") for home in homes if home):
        if any(folder.glob(_CLIENT_JARS[0])):
            return [settings, *(str(jar) for name in _CLIENT_JARS for jar in folder.glob(name))]
    raise ConfigError(
        "HDFS needs Hadoop's jars on the driver and all executors. Set HADOOP_HOME, or CLASSPATH "
        "to what `hadoop classpath --glob` prints."
    )
