"""A standalone cluster in network namespaces: `python -m tests.deployed.hosts COMMAND...`.

The command runs on the master's host. Each of two workers has a host of its own, sees no other's
temporary folder, and has a name that only Java can look up. All three see the folder `shared`.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyspark

MASTER = "10.200.0.1"
HOSTS = {"master": MASTER, "worker1": "10.200.0.11", "worker2": "10.200.0.12"}
WORKERS = ("worker1", "worker2")
# For short runs: no optimizing compiler, and no full collections while classes load. Without that
# compiler the cache for compiled code would shrink to 48 MB, which a long lane can fill.
QUICK_JAVA = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:MetaspaceSize=256m -XX:ReservedCodeCacheSize=240m"
)

SETTINGS = {
    "spark.master": f"spark://{MASTER}:7077",
    "spark.driver.host": MASTER,
    "spark.executor.memory": "600m",
    "spark.executor.heartbeatInterval": "2s",
    "spark.network.timeout": "30s",
    "spark.network.timeoutInterval": "5s",
}


@dataclass(frozen=True)
class Hosts:
    root: Path

    @classmethod
    def running(cls):
        root = os.environ.get("TEST_HOSTS")
        return root and cls(Path(root))

    @property
    def shared(self):
        return self.root / "shared"

    def namespace(self, host):
        return f"{self.root.name}-{host}"

    def ip(self, host, command):
        return subprocess.check_output(["ip", "-n", self.namespace(host), *command.split()])

    def link(self, worker, state):
        self.ip("master", f"link set {worker} {state}")

    def bytes_sent(self, worker, interface):
        (link,) = json.loads(self.ip(worker, f"-json -stats link show {interface}"))
        return link["stats64"]["tx"]["bytes"]

    def processes(self, *hosts):
        command = ["ip", "netns", "pids"]
        found = [subprocess.check_output([*command, self.namespace(host)]) for host in hosts]
        for pid in b" ".join(found).split():
            with suppress(psutil.Error):
                yield psutil.Process(int(pid))

    def leftovers(self):
        """Folders of a fit, and processes on the workers that are frozen or still hold a port."""
        folders = [p for p, _, _ in os.walk(self.root) if Path(p).name.startswith("spark-dl-ml-")]
        stray = []
        for process in self.processes(*WORKERS):
            with suppress(psutil.Error):
                ours = "janitor" in (words := process.cmdline()) or "server.serve" in str(words)
                ports = {each.laddr.ip for each in process.net_connections("tcp")}
                talks = process.name() != "java" and any(ip.startswith("10.") for ip in ports)
                if ours or talks or process.status() == psutil.STATUS_STOPPED:
                    stray.append(words)
        return folders + stray

    def _connect(self):
        self.ip("master", "link add switch type bridge")
        self.ip("master", f"address add {MASTER}/24 dev switch")
        self.ip("master", "link set switch up")
        # A second network between the workers, which comes first in their lists of interfaces.
        self.ip("worker1", f"link add fast type veth peer fast netns {self.namespace('worker2')}")
        for number, worker in enumerate(WORKERS, 1):
            self.ip(
                "master", f"link add {worker} type veth peer eth netns {self.namespace(worker)}"
            )
            self.ip("master", f"link set {worker} master switch up")
            for interface, address in (("eth", HOSTS[worker]), ("fast", f"10.201.0.{number}")):
                self.ip(worker, f"address add {address}/24 dev {interface}")
                self.ip(worker, f"link set {interface} up")
        names = [f"{address} {host}" for host, address in HOSTS.items()]
        names += [f"127.0.0.1 localhost {socket.gethostname()}"]
        (self.root / "hosts").write_text("\n".join(names))

    def _start(self, host, command, **options):
        home, spark_home = self.root / host, Path(pyspark.__file__).parent
        java = f"{QUICK_JAVA} -Djdk.net.hosts.file={self.root}/hosts -Djava.io.tmpdir={home}"
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
            "JAVA_TOOL_OPTIONS": java,
            "PYTHONPATH": os.getcwd(),
            "SPARK_HOME": str(spark_home),
            "SPARK_LOCAL_DIRS": str(home),
            "SPARK_LOCAL_HOSTNAME": MASTER if host == "master" else host,
            "SPARK_SCALA_VERSION": "2.13",
            "TEST_HOSTS": str(self.root),
            "TMPDIR": str(home),
        }
        environment.pop("SPARK_LOCAL_IP", None)
        hidden = " ".join(other for other in HOSTS if other != host != "master")
        hide = f'for each in {hidden}; do mount -t tmpfs none "$TEST_HOSTS/$each"; done; exec "$@"'
        inside = ["ip", "netns", "exec", self.namespace(host), "sh", "-ec", hide, "sh"]
        return subprocess.Popen([*inside, *command], env=environment, **options)

    def _start_spark(self):
        spark_class = str(Path(pyspark.__file__).parent / "bin" / "spark-class")
        for host in HOSTS:
            role = ["org.apache.spark.deploy.master.Master", "--host", MASTER]
            if host in WORKERS:
                role = ["org.apache.spark.deploy.worker.Worker", SETTINGS["spark.master"]]
                role += ["--cores", "1", "--memory", "1g", "--work-dir", f"{self.root}/{host}/work"]
            log = self.root / f"{host}.log"
            with log.open("w") as file:
                process = self._start(host, [spark_class, *role], stdout=file, stderr=file)
            while not any(sign in log.read_text() for sign in ("ALIVE", "Successfully registered")):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)

    def _remove(self, host):
        while processes := list(self.processes(host)):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.1)
        subprocess.run(["ip", "netns", "delete", self.namespace(host)], check=True)


def main(command):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        hosts = Hosts(Path(tempfile.mkdtemp(prefix="hosts")))
        stack.callback(shutil.rmtree, hosts.root)
        hosts.shared.mkdir()
        for host in HOSTS:
            try:
                subprocess.run(["ip", "netns", "add", hosts.namespace(host)], check=True)
            except (OSError, subprocess.CalledProcessError):
                return subprocess.call(command)  # The tests skip, and say why.
            stack.callback(hosts._remove, host)
            hosts.ip(host, "link set lo up")
            (hosts.root / host).mkdir()
        hosts._connect()
        hosts._start_spark()
        return hosts._start("master", command).wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
