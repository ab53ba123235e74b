"""Real HDFS, MinIO and Azurite on loopback, from the folder that `scripts/install-stores` fills."""

import base64
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from pyarrow import fs

from spark_dl_ml._storage.locations import Location
from tests.dataframes import wait_for
from tests.deployed.hosts import QUICK_JAVA

INSTALLED = Path(os.environ.get("STORES", "unset")).absolute()
HDFS_USER = "alice"


@dataclass
class Store:
    url: str
    filesystem: fs.FileSystem
    path: str
    server: int
    """The id of the process that serves it."""
    options: dict = field(default_factory=dict)
    """For `storageOptions`."""
    settings: dict = field(default_factory=dict)
    """For Spark."""
    secrets: list = field(default_factory=list)

    def files(self, folder):
        selector = fs.FileSelector(f"{self.path}/{folder}", allow_not_found=True, recursive=True)
        return [each.path for each in self.filesystem.get_file_info(selector) if each.is_file]


def installed(name):
    if not (INSTALLED / name / ".installed").exists():
        log = INSTALLED / f"{name}.log"
        pytest.skip(f"no {name}: {log.read_text()[-300:] if log.exists() else 'make test-stores'}")
    return INSTALLED / name


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def serving(command, port, log, **environment):
    def answers():
        assert server.poll() is None, log.read_text()[-3000:]
        with socket.socket() as knock:
            return knock.connect_ex(("127.0.0.1", port)) == 0

    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment) as server,
    ):
        try:
            wait_for(answers)
            yield server.pid
        finally:
            server.send_signal(signal.SIGKILL)


@contextmanager
def minio(folder):
    """Its keys reach only one prefix, and come from Spark's settings."""
    import boto3

    port, console = free_ports(2)
    endpoint = f"http://127.0.0.1:{port}"
    command = [installed("minio") / "bin/minio", "server", folder / "data"]
    command += [f"--address=127.0.0.1:{port}", f"--console-address=127.0.0.1:{console}"]
    command += [f"--certs-dir={folder / 'certs'}"]
    root = {"MINIO_ROOT_USER": "admin", "MINIO_ROOT_PASSWORD": "not-a-real-secret"}
    with serving(command, port, folder / "log", MINIO_UPDATE="off", **root) as server:
        admin = boto3.Session(*root.values(), region_name="us-east-1")
        admin.client("s3", endpoint_url=endpoint).create_bucket(Bucket="shared")
        objects = {"Action": "s3:*Object", "Resource": "arn:aws:s3:::shared/mine/*"}
        uploads = objects | {"Action": ["s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"]}
        listing = {"Action": "s3:ListBucket", "Resource": "arn:aws:s3:::shared"}
        listing["Condition"] = {"StringLike": {"s3:prefix": "mine/*"}}
        allowed = [each | {"Effect": "Allow"} for each in (objects, uploads, listing)]
        keys = admin.client("sts", endpoint_url=endpoint).assume_role(
            RoleArn="arn:aws:iam::0:role/limited",
            RoleSessionName="limited",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": allowed}),
        )["Credentials"]
        secrets = [keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]]
        named = dict(zip(("access.key", "secret.key", "session.token"), secrets, strict=True))
        named |= {"endpoint": endpoint, "endpoint.region": "us-east-1"}
        settings = {f"spark.hadoop.fs.s3a.{name}": value for name, value in named.items()}
        as_admin = dict(zip(("access_key", "secret_key"), root.values(), strict=True))
        filesystem = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", **as_admin)
        yield Store("s3a://shared/mine", filesystem, "shared/mine", server, {}, settings, secrets)


@contextmanager
def azurite(folder):
    (port,) = free_ports(1)
    key = base64.b64encode(b"not-a-real-secret").decode()
    command = [installed("azurite") / "node_modules/.bin/azurite-blob", f"--location={folder}"]
    command += ["--blobHost=127.0.0.1", f"--blobPort={port}"]
    command += ["--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    options = {"account_name": "account", "account_key": key}
    for kind in ("blob", "dfs"):
        options |= {
            f"{kind}_storage_authority": f"127.0.0.1:{port}",
            f"{kind}_storage_scheme": "http",
        }
    with serving(command, port, folder / "log", AZURITE_ACCOUNTS=f"account:{key}") as server:
        (filesystem := fs.AzureFileSystem(**options)).create_dir("box")
        yield Store("abfs://box@account/mine", filesystem, "box/mine", server, options, {}, [key])


@contextmanager
def hdfs(folder):
    """It is Spark's default file system, so its paths have no scheme.

    Only Spark's user may write there. As in a YARN container, the processes have another one.
    """
    home, (port, data_port) = installed("hdfs"), free_ports(2)
    address = f"hdfs://127.0.0.1:{port}"
    client = {"fs.defaultFS": address, "dfs.replication": 1, "ipc.client.connect.max.retries": 1}
    own = {"hadoop.tmp.dir": folder, "dfs.webhdfs.enabled": "false"}
    own["dfs.datanode.address"] = f"127.0.0.1:{data_port}"
    for name in ("namenode.http-address", "datanode.http.address", "datanode.ipc.address"):
        own[f"dfs.{name}"] = "127.0.0.1:0"
    for name in ("conf", "server/webapps/hdfs", "server/webapps/datanode", "server/webapps/static"):
        (folder / name).mkdir(parents=True)
    _write_settings(folder / "conf/core-site.xml", client)
    _write_settings(folder / "server/hdfs-site.xml", client | own)
    logging = ["rootLogger=INFO,out", "appender.out=org.apache.log4j.ConsoleAppender"]
    logging.append("appender.out.layout=org.apache.log4j.SimpleLayout")
    (folder / "server/log4j.properties").write_text("".join(f"log4j.{n}\n" for n in logging))
    jars = next(home.glob("spark/**/hadoop-hdfs-*.jar")).parent
    java = [home / "java/bin/java", "-Xmx256m", "-cp", f"{folder}/conf:{folder}/server:{jars}/*"]
    owner = {"HADOOP_USER_NAME": HDFS_USER}
    name_node = [*java, "org.apache.hadoop.hdfs.server.namenode.NameNode"]
    data_node = [*java, "org.apache.hadoop.hdfs.server.datanode.DataNode"]
    subprocess.run([*name_node, "-format"], check=True, capture_output=True, env=os.environ | owner)
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(name_node, port, folder / "name.log", **owner) as server,
        serving(data_node, data_port, folder / "data.log", **owner),
    ):
        patch.setenv("ARROW_LIBHDFS_DIR", str(home))
        patch.setenv("HADOOP_CONF_DIR", str(folder / "conf"))
        wait_for(lambda: "Successfully sent block report" in (folder / "data.log").read_text())
        links = {"spark.hadoop.fs.viewfs.mounttable.all.link./linked": f"{address}/mine"}
        user = {"spark.driver.extraJavaOptions": f"{QUICK_JAVA} -DHADOOP_USER_NAME={HDFS_USER}"}
        filesystem = Location.of(address, {"user": HDFS_USER}).filesystem
        yield Store("/mine", filesystem, "/mine", server, {}, links | user)


def _write_settings(file, settings):
    entries = (
        f"<property><name>{n}</name><value>{v}</value></property>" for n, v in settings.items()
    )
    file.write_text(f"<configuration>{''.join(entries)}</configuration>")
