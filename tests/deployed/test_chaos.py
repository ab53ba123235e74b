"""Seeded faults on separate hosts: one in CI, and more in `make test-all` and `make chaos`."""

import json
import os
import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.dataframes import wait_for
from tests.deployed.chaos_driver import EPOCHS, STEPS
from tests.deployed.hosts import WORKERS

pytestmark = pytest.mark.spark

KINDS = (
    *("kill_driver", "torn_checkpoint", "ctrl_c", "freeze_rank"),
    *("kill_rank", "kill_executor", "cut_link", "freeze_executor"),
)
FAULTS = [
    pytest.param(seed, KINDS[seed % len(KINDS)], marks=[pytest.mark.slow] * (seed > 0))
    for seed in range(int(os.getenv("CHAOS_FAULTS", "3")))
]
HANG_SECONDS = 300


class Driver:
    process = None

    def order(self, folder, store, victim):
        if self.process is None:
            command = [sys.executable, "-m", "tests.deployed.chaos_driver"]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            self.process = subprocess.Popen(command, text=True, **pipes)
        order = {"folder": str(folder), "store": store, "victim": victim}
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def answer(self):
        alarm = threading.Timer(HANG_SECONDS, self.process.kill)
        alarm.start()
        line = next((each for each in self.process.stdout if each.startswith("answer ")), "")
        alarm.cancel()
        if not line:
            self.kill()
            pytest.fail("The fit failed or hung.")
        return json.loads(line.removeprefix("answer "))

    def kill(self):
        with self.process:
            self.process.kill()
        self.process = None


@pytest.fixture(scope="module")
def driver(hosts):
    driver = Driver()
    yield driver
    if driver.process:
        driver.kill()
    wait_for(lambda: len(list(hosts.processes(*WORKERS))) == 2)  # Spark's own two daemons.


@pytest.fixture(scope="module")
def undisturbed(hosts, driver):
    driver.order(hosts.shared / "undisturbed", store=True, victim=None)
    return driver.answer()


def strike(kind, rank, hosts, driver, folder):
    executor = next(each for each in rank.parents() if each.name() == "java")
    if kind == "torn_checkpoint":
        newest = max(folder.glob("checkpoints/*.checkpoint"), key=lambda f: f.stat().st_mtime_ns)
        newest.write_bytes(newest.read_bytes()[:-100])
    if kind in ("kill_rank", "torn_checkpoint"):
        rank.kill()
    elif kind == "kill_executor":
        executor.kill()
    elif kind == "kill_driver":
        driver.kill()
    elif kind == "freeze_rank":
        rank.suspend()
    elif kind == "freeze_executor":
        executor.suspend()
    elif kind == "ctrl_c":
        driver.process.send_signal(signal.SIGINT)
        assert driver.answer() == "interrupted"
    elif kind == "cut_link":
        worker = next(each for each in WORKERS if rank in hosts.processes(each))
        hosts.link(worker, "down")
        threading.Timer(25, hosts.link, (worker, "up")).start()


@pytest.mark.parametrize(("seed", "kind"), FAULTS)
def test_a_fit_survives(hosts, driver, undisturbed, seed, kind):
    draw, folder = random.Random(seed), hosts.shared / f"fault-{seed}"
    order = folder, draw.random() < 0.5, [draw.randrange(2), draw.randrange(3, EPOCHS * STEPS)]
    driver.order(*order)
    wait_for((folder / "victim").exists)
    strike(kind, psutil.Process(int((folder / "victim").read_text())), hosts, driver, folder)
    (folder / "struck").touch()
    if kind in ("kill_driver", "ctrl_c"):
        wait_for(lambda: not hosts.leftovers())
        driver.order(*order)

    answer = driver.answer()
    print(f"\n{kind}, {order[1:]}:", *(each[:90] for each in answer["warnings"]), sep="\n  ")
    assert answer["rows"] == undisturbed["rows"]
    if not any("restarts on 1 worker" in each for each in answer["warnings"]):
        assert answer["weights"] == undisturbed["weights"]
    else:
        assert kind in ("cut_link", "freeze_executor", "kill_executor")
    wait_for(lambda: not hosts.leftovers())
